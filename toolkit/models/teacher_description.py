"""Whose answers a teacher cache holds, and whether a launch asks for the same."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit.errors import UsageError
from toolkit.files import fingerprint
from toolkit.loaded_info import loaded_info
from toolkit.models.config import ModelConfig, files_of
from toolkit.models.teacher_index import FORMAT, Description, is_begun, read_description
from toolkit.models.teachers import TeacherConfig, from_teacher, teacher_files
from toolkit.side_channels import cause_of


def open_description(
    folder: Path, config: TeacherConfig, tokenizer: Any, temperature: float, vocabulary: int
) -> Description:
    """That of the cache, which must agree with these settings. For a new cache, the one to store."""
    wanted = {
        "teacher": None,
        **(teacher_files(config.name) if config.name else {}),
        **({"quantize": config.quantize} if config.quantize else {}),
        "tokenizer": fingerprint(tokenizer.get_vocab()),
        "temperature": temperature,
        "top_k": config.top_k and min(config.top_k, vocabulary),
    }
    proposed = {"format": FORMAT, "name": config.name, **wanted} if config.name and config.top_k else None
    if not is_begun(folder):
        if not proposed:
            raise UsageError(f"{folder} holds no teacher cache. Make one with --teacher.name and --teacher.top_k.")
        is_taken = folder.is_file() or any(folder.glob("[!.]*"))
        if is_taken and not is_begun(folder):  # Another run may have begun the cache since the first look.
            raise UsageError(f"--teacher.cache {folder} holds other files. Name a new or empty folder.")
        return Description.of(proposed)
    with reading(folder):
        description = read_description(folder, proposed, vocabulary)
    meta = description.fields
    if (config.name or config.quantize) and config.quantize != (made_in := meta.get("quantize")):
        step = f"Add --teacher.quantize {made_in}" if made_in else "Drop --teacher.quantize"
        raise UsageError(
            f"{folder} was made with a teacher that was {f'in {made_in}' if made_in else 'not quantised'}, "
            f"whose answers differ. {step}, or use a new --teacher.cache."
        )
    if config.name and not wanted["teacher"] and config.name != meta["name"]:
        wanted["teacher"] = config.name
    for key, value in wanted.items():
        if value and value != meta.get(key, value):
            key = key.removesuffix(" files")
            detail = {"teacher": meta["name"], "tokenizer": f"that of {meta['name']}"}.get(key, meta[key])
            raise UsageError(f"{folder} was made with another {key} ({detail}). Use that, or a new --teacher.cache.")
    return description


def at_stored_commit(config: TeacherConfig, meta: Mapping[str, Any], folder: Path) -> TeacherConfig:
    """Missing answers come from the commit that the first ones did, wherever its branch has moved."""
    commit = meta.get("commit")
    if not (commit and config.name):
        return config
    is_other = config.revision not in (None, meta.get("revision"))
    if is_other and files_of(from_teacher(config, ModelConfig())).base.revision != commit:
        raise UsageError(
            f"{folder} was made with another revision of the teacher ({commit}). Drop --teacher.revision, or "
            "use a new --teacher.cache."
        )
    return replace(config, revision=commit)


def record_loaded(model: Any, config: TeacherConfig, meta: dict[str, Any], folder: Path) -> None:
    """A name on the Hub may have come to mean other weights since the first answers."""
    identity = loaded_info(model).identity
    loaded = [identity["architecture"], identity["all first weights"]]
    if meta.setdefault("loaded", loaded) != loaded:
        raise UsageError(f"{folder} was made with another teacher of that name. Use a new --teacher.cache.")
    if commit := loaded_info(model).revision:
        meta.setdefault("commit", commit)
        meta.setdefault("revision", config.revision or "main")


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{folder} cannot be read: {cause_of(error)}. Check --teacher.cache.") from None
