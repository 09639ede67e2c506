"""Two spellings of one path are one setting."""

import os
from collections.abc import Mapping
from glob import has_magic
from pathlib import Path
from typing import Any

from toolkit.settings import SettingError

SOURCES = ("data.train", "data.validation", "data.test")

_OWN_FOLDERS = ("output_dir", "checkpoint.resume", "teacher.cache", "data.cache_dir")
_OPENED_BY_LIBRARIES = ("model.name", "model.tokenizer", "teacher.name", "data.chat_template")
_KEYWORDS = ("", "bpe", "bytes", "plain")  # A folder of such a name is reached only as ./bpe.
_NEVER_PATHS = ("data.prefix", "data.template_args", "sample.prompts")


def in_home(name: str, value: Any) -> Any:
    """A path with its ~ expanded, where what opens it would not. No shell does so in a file, or after `=`."""
    if name not in (*_OWN_FOLDERS, *_OPENED_BY_LIBRARIES) or not isinstance(value, str):
        return value
    if "\0" in value:
        raise SettingError(name, "has a null character, which no path can have.")
    try:
        expanded = str(Path(value).expanduser())
    except (RuntimeError, ValueError):
        raise SettingError(name, f"{value} begins with the home of no known user. Give the whole path.") from None
    return expanded if value.startswith("~") and name in _OPENED_BY_LIBRARIES else value


def respelt(name: str, value: Any, stored: Any) -> Any:
    """A setting's value, with each path in it spelt as in the `stored` value, if that leads to the same place."""
    if name in _NEVER_PATHS:
        return value
    if isinstance(value, Mapping) and isinstance(stored, Mapping):
        return {key: respelt(name, item, stored.get(str(key))) for key, item in value.items()}
    if isinstance(value, list) and isinstance(stored, list) and len(value) == len(stored):
        return [respelt(name, *pair) for pair in zip(value, stored, strict=True)]
    if name in SOURCES:  # A list of one path is that path.
        ours, theirs = (each[0] if isinstance(each, list) and len(each) == 1 else each for each in (value, stored))
        is_same = _is_same_place(ours, theirs) or _is_same_word(ours, theirs)
    else:
        is_same = _is_same_place(value, stored, may_be_gone=name in _OWN_FOLDERS)
        is_same |= name.endswith(".args") and _is_same_word(value, stored)
    return stored if is_same else value


def _is_same_word(text: Any, stored: Any) -> bool:
    """Entries of a map have no declared type, so a run may have stored 2024 as a number, or `yes` as true."""
    if not isinstance(text, str) or not isinstance(stored, int):
        return False
    if isinstance(stored, bool):
        return text.lower() in (("true", "yes", "on") if stored else ("false", "no", "off"))
    return text == str(stored)


def _is_same_place(first: Any, second: Any, may_be_gone: bool = False) -> bool:
    if not (isinstance(first, str) and isinstance(second, str)):
        return False
    texts = [text.removeprefix("file://") for text in (first, second)]
    if any(text.lower() in _KEYWORDS or "://" in text for text in texts):
        return False
    try:
        one, other = (Path(text).expanduser() for text in texts)
        if one.is_file() and one.suffix != other.suffix:
            return False  # A link of another ending is read as another format.
        exists = one.exists() or has_magic(texts[0]) or may_be_gone
        return exists and os.path.realpath(one) == os.path.realpath(other)
    except (OSError, RuntimeError, ValueError):  # Text that can be no path.
        return False
