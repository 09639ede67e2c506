"""Load a model's files. Its own code runs only if trusted, and nothing prompts on stdin.

One process of the job asks the Hub, which limits how often it may be asked.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import transformers
from huggingface_hub import constants

from toolkit.distributed.once import download_once
from toolkit.errors import UsageError

T = TypeVar("T")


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

    def config(self) -> Any:
        return self.from_pretrained("config", transformers.AutoConfig)

    def tokenizer(self) -> Any:
        return self.from_pretrained("tokenizer", transformers.AutoTokenizer)

    def generation_config(self) -> Any:
        return self.load("generation", transformers.GenerationConfig.from_pretrained)

    def from_pretrained(self, part: str, cls: Any, **options: Any) -> Any:
        """Of a class that takes `trust_remote_code`, such as an auto class."""
        with self._naming_the_flag():
            return self.load(part, cls.from_pretrained, trust_remote_code=self.trusted, **options)

    def from_config(self, auto_class: Any, config: Any, **options: Any) -> Any:
        """A new model. `config` came from here, and may name a class in this repository's code."""
        if self.trusted and self.revision and auto_class.__name__ in getattr(config, "auto_map", {}):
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

        `part` says which files that takes, such as "tokenizer".
        """
        name = self.name
        if Path(name).is_dir():
            return load(name, **options)
        if constants.HF_HUB_OFFLINE:
            return load(name, revision=self.revision, **options)
        cache = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
        commit = ""

        def download(wanted: _Snapshot | None) -> T:
            nonlocal commit
            if wanted and wanted.commit:
                commit = wanted.commit
                return load(name, revision=commit, **options)
            loaded = load(name, revision=self.revision, **options)
            reference = cache / "refs" / (self.revision or "main")
            commit = reference.read_text() if reference.is_file() else self.revision or ""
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


def from_hub(name: str, part: str, load: Callable[..., T], **options: Any) -> T:
    return Repository(name).load(part, load, **options)
