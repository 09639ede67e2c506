"""Which of the files in a folder are data, and of which split."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from pathlib import PurePosixPath

from toolkit.data.readers.shards import FORMATS, TEXT, suffixes
from toolkit.experiment.folder import OWN_NAMES

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
_FILLERS = {"", "of", "part", "shard", "set", "split", "data", "dataset"}
_NOTES = {".md", ".markdown", ".rst"}  # Among these, `dev` and `test` are more often topics than splits.
_ABOUT = re.compile(r"(?i)(readme|licen[sc]e|copying)([-_.]\w+)?")
_HOLDS_RECORDS = {".xls", ".xlsx", ".ods", ".zip", ".tar", ".tgz", ".7z", ".rar", ".arrow", ".feather", ".avro", ".orc"}
_HOLDS_TEXT = {".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".htm", ".html"}
_ACCOMPANIES = {".md5", ".sha1", ".sha256", ".crc", ".idx", ".lock", ".bak", ".orig", ".dvc", ".metadata", ".py"}

Name = PurePosixPath


def of_our_own(names: Iterable[Name], cache: Name | None) -> set[Name]:
    """Those that belong to a run, a model or a cache, which a folder such as `.` may well hold."""
    names = list(names)
    known = set(names)
    runs = {name.parent.parent for name in names if name.parent.name == ".toolkit"}
    runs |= {name.parents[2] for name in names if name.match("checkpoints/step-*/manifest.json")}  # An upload.
    places = {run / own for run in runs for own in OWN_NAMES} | ({cache} if cache else set())
    for name in names:
        is_model = (
            "model" in name.name and name.suffix in (".safetensors", ".bin") and name.with_name("config.json") in known
        )
        if is_model or name.name == "adapter_config.json":
            places.add(name.parent)
        elif name.name == "rows.json" and name.parent.with_name("teacher.json") in known:
            places.add(name.parent.parent)
    places.discard(Name())
    return {name for name in names if name in places or not places.isdisjoint(name.parents)}


def data_files(names: Sequence[Name]) -> tuple[list[Name], list[Name]]:
    """The files to read, and those that look like data and cannot be read."""
    usable = [name for name in names if _format(name) in FORMATS]
    if has_records := any(_format(name) not in TEXT for name in usable):
        usable = [name for name in usable if not (_format(name) in TEXT and _ABOUT.fullmatch(name.stem))]

    def is_unreadable(name: Name) -> bool:
        if (suffix := _format(name)) in FORMATS or suffix in _ACCOMPANIES:
            return False
        is_packed = any(inner.lower() in FORMATS for inner in name.suffixes[-2:-1])
        is_shard = not suffix and name.name[-1].isdigit()
        return is_packed or is_shard or suffix in _HOLDS_RECORDS or (suffix in _HOLDS_TEXT and not has_records)

    return usable, list(filter(is_unreadable, names))


def split_names(names: Sequence[Name], also: str | None = None) -> tuple[dict[Name, str | None], list[Name]]:
    """Each file's split, if its name says one, and the files whose names may or may not. `also` is a further split."""
    words = {name: _words(name, also) for name in names}
    known = {**({also.lower(): also} if also else {}), **_SPLITS}
    said = {name: next((known[word] for word in reversed(words[name]) if word in known), None) for name in names}
    rest = {name: tuple(word for word in words[name] if word not in known) for name in names}
    alike = defaultdict(set)
    for name in names:
        alike[rest[name]].add(said[name])

    splits: dict[Name, str | None] = dict.fromkeys(names)
    unclear = []
    for name in names:
        if not said[name] or _format(name) not in FORMATS:
            continue
        is_record = _format(name) not in TEXT
        top = set(_words(Name(name.parts[0]), also))
        stands_alone = bool(top) and top <= known.keys()
        beside_training = "train" in alike[rest[name]] or (is_record and "train" in said.values())
        if beside_training or (_format(name) not in _NOTES and (stands_alone or len(alike[rest[name]]) > 1)):
            splits[name] = said[name]
        elif (is_record or _ends_in_split(name, words[name], known)) and len(set(said.values())) > 1:
            unclear.append(name)
    return splits, unclear


def _ends_in_split(name: Name, words: list[str], known: Container[str]) -> bool:
    return _format(name) not in _NOTES and words[-1] in known


def usual_split(name: str) -> str:
    return _SPLITS.get(name.lower(), name)


def _format(name: Name) -> str:
    return suffixes(name.name)[0]


def _words(name: Name, also: str | None) -> list[str]:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
    text = re.sub(r"held[-_ ]out", "heldout", re.sub(rf"({'|'.join(_SPLITS)})(data)?(set)?(?![a-z])", r"\1", text))
    text = text[: text.rindex(_format(name))] if _format(name) in FORMATS else text
    whole = rf"(?<![a-z]){re.escape(also.lower())}(?![a-z])|" if also else ""
    return [word for word in re.findall(rf"{whole}[^\W\d_]+", text) if word not in _FILLERS]
