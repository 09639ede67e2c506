"""Read what format 1 stored, into today's form. No other module knows which release made a run."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit.files import fingerprint
from toolkit.settings import plain

ANY_SOURCE = "*"
BY_PLACE = {"places": {ANY_SOURCE: None}}  # The holdouts that divide every source as format 1 did.
STREAM_START = 2_000_000  # The tokens that a stream's holdout was a fraction of.


# Runs


def run_state(state: dict[str, Any], version: int) -> dict[str, Any]:
    """A checkpoint's state."""
    if version > 1:
        return state
    settings, parts, data = plain(state["settings"]), state["parts"], state["identity"]["data"]
    places: dict[str, int | None] = {}
    for index, source in enumerate(data.get("sources", []) if "weighted" in data else []):
        if counted := re.fullmatch(r"([\d,]+) (?:tokens|examples), (\w+)", source):
            data["sources"][index] = {"size": int(counted[1].replace(",", "")), "digest": counted[2]}
            places[counted[2]] = data["sources"][index]["size"]
        else:  # A stream's.
            places[source] = None
    files: dict[str, bytes] = next((part["model files"] for part in parts.values() if "model files" in part), {})
    decisions = _decisions(settings, places, files.get("tokenizer.json", b"").decode())

    if settings.get("teacher.cache") and (parts["best"]["key"] or "").endswith("/divergence"):
        settings["checkpoint.best"] = settings["checkpoint.best"].replace("divergence", "top_k_divergence")
    parts["best"] |= {"basis": None, "loss": None}  # Its basis was a wording, so the best is scored again.
    return state | {"settings": settings, "record": _record(settings, state["start"]), "decisions": decisions}


def record_of_config(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The record of a run that has only its config.yaml. None where that is of an evaluation."""
    settings: dict[str, Any] = {}
    for key, value in config.items():
        settings |= {f"{key}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
    return None if settings["eval.only"] else _record(plain(settings), 0)


def export_decisions(settings: Mapping[str, Any], model: Path) -> dict[str, Any]:
    """The decisions of a finished run whose checkpoints are gone."""
    tokenizer = model / "tokenizer.json"
    return _decisions(settings, {ANY_SOURCE: None}, tokenizer.read_text("utf-8") if tokenizer.exists() else "")


def _decisions(settings: Mapping[str, Any], places: dict[str, int | None], tokenizer: str) -> dict[str, Any]:
    """Format 1 held rows out by their place, learnt `bpe` from all the text, and forgot what it trained on."""
    holdout: dict[str, Any] = {"places": places, "unconfirmed": list(places), "bound": 0}
    if "data.holdout" in settings:
        holdout["fraction"] = settings["data.holdout"]
    is_bpe = (settings.get("model.tokenizer") or settings.get("model.name") or "bpe").lower() == "bpe"
    learnt = {
        "json": tokenizer,
        "saw held-out text": settings.get("data.validation") is None and settings.get("data.holdout") != 0,
    }
    return {"holdout": holdout, **({"tokenizer": learnt} if is_bpe and tokenizer else {})}


def _record(settings: Mapping[str, Any], step: int) -> dict[str, Any]:
    settings = json.loads(json.dumps(settings))
    left = _left_unset(settings)
    given = {name: value for name, value in settings.items() if name not in left or value != left[name]}
    launch = {"step": step, "settings": settings, "given": given}
    return {"id": fingerprint(settings["output_dir"]), "launches": [launch]}


def _left_unset(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What the released recipes made of a setting that was not given, wherever today's default is something else.

    Format 1 does not say what was given, so a value other than these counts as given.
    """
    left: dict[str, Any] = {"precision": "fp32"}
    if "lora.rank" in settings:
        left |= {"data.seq_len": 1024, "optim.lr": 3e-4 if settings["lora.rank"] else 2e-5}
    elif "data.target_len" in settings:
        left |= {"data.seq_len": 512, "data.target_len": 128}
        if settings.get("eval.metrics"):
            first = settings["eval.metrics"][0].lower()
            left["checkpoint.best"] = {"rouge": "rougeL", "sacrebleu": "bleu"}.get(first, settings["checkpoint.best"])
    elif "data.labels" in settings:
        left["data.seq_len"] = 256
    elif "teacher.name" in settings:
        left["data.seq_len"] = 512
    elif "model.from_scratch" in settings:
        rates = (3e-3, 6e-4 if settings["model.from_scratch"] else 5e-5)
        left["optim.lr"] = rates[1] if settings["model.name"] else rates[0]
        left |= {"max_steps": 300} if settings.get("data.train") is None else {}
    return left


def export_note(note: Any, model: Path) -> dict[str, Any]:
    """The note of a run's export. Format 1 did not list its files, so they are told by their names."""
    if isinstance(note, dict):
        return note
    weights = r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    ours = rf"{weights}|\w*config\.json|tokenizer\.json|chat_template\.jinja"
    files = [path.name for path in model.glob("*") if re.fullmatch(ours, path.name)]
    step, last, lora = note or (None, None, None)
    return {"step": step, "last step": last, "lora": lora and json.loads(lora), "files": files}


def sampled_weights(model: Any, loaded_as: Any = None) -> str:
    """How format 1 knows pretrained weights: by 64 values of each matrix below the head."""
    digest = hashlib.sha256()
    for name, parameter in sorted(getattr(model, "base_model", model).named_parameters()):
        if parameter.ndim > 1 and "pooler" not in name:
            sample = parameter.detach().flatten()[:: max(1, parameter.numel() // 64)]
            digest.update(sample.to(loaded_as).bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:12]


# What format 1 held out of a source


def held_size(total: int, fraction: float | None, of_tokens: bool) -> int:
    least, most = (2, 1_000_000) if of_tokens else (1, 2000)
    return max(least, round(total * fraction) if fraction else min(round(total * 0.05), most))


def read_every_file(holdout: Mapping[str, Any] | None) -> bool:
    """Whether these are the holdouts of a format 1 run, which trained on a folder's test files too."""
    return "unconfirmed" in (holdout or {})


def misread(notices: Mapping[str, int]) -> bool:
    """Whether a source has examples that format 1 gave other tokens: it took spelt tokens, and ended cut targets."""
    return any("stays text" in notice or "a target that is cut" in notice for notice in notices)


def training_tokens(starts: Any, total: int, fraction: float | None) -> int:
    """Where the held-out end of a corpus began: at the nearest document's start, if one was near."""
    held = held_size(total, fraction, of_tokens=True)
    cut = total - held
    return _nearest(starts, cut, max(2, cut - held // 2), cut + held // 2)


def stream_head(starts: Any, total: int, fraction: float | None) -> tuple[int, int]:
    """The size that was asked of a stream's held-out start, and where it ended."""
    size = held_size(total, fraction, of_tokens=True)
    return size, _nearest(starts, size, max(2, size // 2), size * 3 // 2)


def _nearest(starts: Any, wanted: int, low: int, high: int) -> int:
    near = starts[starts.searchsorted(low) : starts.searchsorted(high, "right")]
    return int(near[abs(near - wanted).argmin()]) if len(near) else wanted


# Teacher caches


def sampled_files(folder: Path) -> str:
    """How format 1 knows a teacher's folder: by 256 samples of each file of weights."""
    samples = []
    for path in sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin")):
        size, pieces = path.stat().st_size, []
        with path.open("rb") as file:
            for offset in range(0, size, max(1, size // 256)):
                file.seek(offset)
                pieces.append(file.read(64).hex())
        samples.append(pieces)
    return fingerprint(samples)


def training_rows_digest(identity: Mapping[str, Any]) -> str:
    """The name that a teacher cache of format 1 has for a set of training rows."""
    unit = "tokens" if "seq_len" in identity else "examples"
    sources = [f"{source['size']:,} {unit}, {source['digest']}" for source in identity["sources"]]
    return fingerprint({**{key: identity[key] for key in identity.keys() & {"seq_len"}}, "sources": sources})
