"""Load a model's files. Its own code runs only if trusted, and nothing prompts on stdin.

One process of the job asks the Hub, which limits how often it may be asked.
"""

import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import transformers
from huggingface_hub import constants, hf_hub_download

from toolkit.distributed.once import download_once, once
from toolkit.errors import UsageError
from toolkit.experiment.stored import current

T = TypeVar("T")

_COMMIT = re.compile("[0-9a-f]{40}")


class _Snapshot(NamedTuple):
    """What the Hub's cache has of a repository."""

    commit: str
    files: list[str]


@dataclass(frozen=True)
class Repository:
    """Where a model's files are: a name on the Hub, or a folder."""

    name: str
    revision: str | None = None
    trusted: bool = False
    """Whether its own code may run."""
    trust_flag: str = "--model.trust_remote_code"
    """How the user says so, in this command."""

    def pinned(self, commits: dict[str, str] | None = None) -> "Repository":
        """At the commit that the run began with, or else at today's, which is then added to `commits`.

        Those are by default the running recipe's. Where the Hub names no commit, the revision stays as it is.
        """
        if is_path(self.name):
            return self
        if commits is None:
            commits = stored.commits if (stored := current()) else {}
        revision = self.revision or "main"
        key = f"{self.name}@{revision}"
        if key not in commits and (commit := once(["commit", key], lambda: _newest_commit(self.name, revision))):
            commits[key] = commit
        return replace(self, revision=commits.get(key, self.revision))

    def config(self) -> Any:
        return self.from_pretrained("config", transformers.AutoConfig)

    def tokenizer(self) -> Any:
        return self.from_pretrained("tokenizer", transformers.AutoTokenizer)

    def generation_config(self) -> Any:
        return self.load("generation", transformers.GenerationConfig.from_pretrained)

    def from_pretrained(self, part: str, cls: Any, **options: Any) -> Any:
        """Of a class that takes `trust_remote_code`, such as an auto class."""
        return self.load(part, cls.from_pretrained, trust_remote_code=self.trusted, **options)

    def from_config(self, auto_class: Any, config: Any, **options: Any) -> Any:
        """A new model. `config` came from here, and may name a class in this repository's code."""
        if self.trusted and self.revision and _takes_code_from_repository(auto_class, config):
            options["code_revision"] = self.revision
        with self._naming_the_flag():
            return auto_class.from_config(config, trust_remote_code=self.trusted, **options)

    @contextmanager
    def _naming_the_flag(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if self.trusted or "`trust_remote_code=True`" not in str(error):
                raise
            raise UsageError(
                f"{self.name} needs Python code of its own, which would run with your permissions. Read that code, and "
                f"if you trust it, add {self.trust_flag}."
            ) from None

    def load(self, part: str, load: Callable[..., T], **options: Any) -> T:
        """`load(name, revision=..., **options)`. Every rank gets the same commit.

        `part` says which files that takes, such as "tokenizer". A `load` that can run the model's code must be given
        `trust_remote_code=trusted`.
        """
        return self._load(part, self._naming_the_flag()(load), **options)

    def _load(self, part: str, load: Callable[..., T], **options: Any) -> T:
        name = self.name
        if Path(name).is_dir():
            return self._from_disk(part, lambda: load(name, **options))
        if constants.HF_HUB_OFFLINE:
            return self._from_disk(part, lambda: load(name, revision=self.revision, **options))
        cache, commit = _cache_of(name), ""

        def download(wanted: _Snapshot | None) -> T:
            nonlocal commit
            if wanted and wanted.commit:
                commit = wanted.commit
                return load(name, revision=commit, **options)
            loaded = load(name, revision=self.revision, **options)
            commit = _cached_commit(name, self.revision or "main") or ""
            return loaded

        def describe(loaded: T) -> _Snapshot:
            folder = cache / "snapshots" / commit
            return _Snapshot(commit, [str(path.relative_to(folder)) for path in folder.rglob("*")])

        def reuse(snapshot: _Snapshot) -> T | None:
            folder = cache / "snapshots" / snapshot.commit
            if snapshot.commit and all((folder / file).exists() for file in snapshot.files):
                return load(name, revision=snapshot.commit, local_files_only=True, **options)
            return None

        return download_once(["model", name, self.revision, part], download, describe, reuse)

    def _from_disk(self, part: str, load: Callable[[], T]) -> T:
        """transformers copies a model's code into a cache, where a second rank could import half a file."""
        if not self.trusted:
            return load()
        host = socket.gethostname()

        def first(wanted: str | None) -> T:
            return load()

        def after(first_host: str) -> T | None:
            return load() if first_host == host else None

        return download_once(["code", self.name, part], first, lambda loaded: host, after)


def is_path(name: str) -> bool:
    """Whether it is meant as a folder, even one that is not there."""
    return name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name.partition("/")[0]).exists()


def _cache_of(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def _cached_commit(name: str, revision: str) -> str | None:
    """What the revision was when the Hub was last asked."""
    reference = _cache_of(name) / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return commit if _COMMIT.fullmatch(commit) else None


def _newest_commit(name: str, revision: str) -> str | None:
    """By a download, which leaves the answer in the cache for a later launch without a network."""
    if not (constants.HF_HUB_OFFLINE or _COMMIT.fullmatch(revision)):
        with suppress(Exception):  # Loading will say what is wrong. A tokenizer's repository may lack this file.
            hf_hub_download(name, "config.json", revision=revision)
    return _cached_commit(name, revision)


def _takes_code_from_repository(auto_class: Any, config: Any) -> bool:
    """transformers does not for a class from another repository, or one that it has loaded before."""
    reference = getattr(config, "auto_map", {}).get(auto_class.__name__)
    if reference is None or "--" in reference:
        return False
    known = auto_class._model_mapping
    return type(config) not in known or known[type(config)].__module__.startswith("transformers.")
