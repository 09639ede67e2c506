"""Load a model's files with one process of the job asking the Hub, which limits how often it may be asked."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from huggingface_hub import constants

from toolkit.distributed.once import download_once

T = TypeVar("T")


class _Snapshot(NamedTuple):
    """What the Hub's cache has of a repository."""

    commit: str
    files: list[str]


def from_hub(name: str, part: str, load: Callable[..., T], **options: Any) -> T:
    """`load(name, **options)`, for a `from_pretrained`. Every rank gets the same commit.

    `part` says which files that takes, such as "tokenizer". `name` may also be a folder.
    """
    if Path(name).is_dir() or constants.HF_HUB_OFFLINE:
        return load(name, **options)
    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    commit = ""

    def download(wanted: _Snapshot | None) -> T:
        nonlocal commit
        if wanted and wanted.commit:
            commit = wanted.commit
            return load(name, revision=commit, **options)
        loaded = load(name, **options)
        if (repository / "refs/main").is_file():
            commit = (repository / "refs/main").read_text()
        return loaded

    def describe(loaded: T) -> _Snapshot:
        folder = repository / "snapshots" / commit
        return _Snapshot(commit, [str(path.relative_to(folder)) for path in folder.rglob("*")])

    def reuse(snapshot: _Snapshot) -> T | None:
        folder = repository / "snapshots" / snapshot.commit
        if snapshot.commit and all((folder / file).exists() for file in snapshot.files):
            return load(name, revision=snapshot.commit, local_files_only=True, **options)
        return None

    return download_once(["model", name, part], download, describe, reuse)
