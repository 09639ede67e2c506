"""Turn what the user points at into shards."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from glob import has_magic
from pathlib import Path, PurePosixPath
from typing import Any

from toolkit.console import log, plural
from toolkit.data.config import SourceConfig
from toolkit.data.shards import FORMATS, TEXT, DatasetShard, FileShard, Shard, suffixes
from toolkit.errors import UsageError, suggest
from toolkit.files import file_system

_NOT_TEXT = {".pdf", ".doc", ".docx", ".xls", ".xlsx", ".ods", ".zip", ".tar", ".xz", ".7z", ".pt", ".pkl", ".arrow"}
_ROWS_PER_PART = 100_000


class Source:
    """A named list of shards. `role` is train, validation or test."""

    def __init__(self, name: str, role: str, config: SourceConfig, streaming: bool = False) -> None:
        self.name, self.role, self.config, self.streaming = name, role, config, streaming
        self.flag = f"--data.{role}" if name == role else f"--data.{role}.{name}"
        self.ignored: list[str] = []
        paths = config.path if isinstance(config.path, list | tuple) else [config.path]
        self.shards = [shard for path in paths for shard in self._resolve(path)]
        if not self.shards:
            raise UsageError(f"{self.flag} is an empty list. Give it a file, a folder or a data set.")
        if self.ignored:
            examples = ", ".join(self.ignored[:3]) + ", ..." * (len(self.ignored) > 3)
            log.warning("%s: ignored %s, not data by name: %s", self.flag, plural(len(self.ignored), "file"), examples)

    @property
    def label(self) -> str:
        return self.shards[0].name if len(self.shards) == 1 else plural(len(self.shards), "file")

    def _resolve(self, given: Any) -> list[Shard]:
        if isinstance(given, Shard):
            return [given]
        if hasattr(given, "column_names"):
            return self._dataset(given, f"the {self.name} data set")
        if not isinstance(given, str | int | os.PathLike) or not str(given).strip():
            raise UsageError(f"{self.flag} must be a path, a URL or a data set, not {given!r}.")
        text = str(given)
        try:
            fs, path = file_system(text)
            if fs.isfile(path):
                return [self._file(fs, path, text, fs.size(path))]
            if fs.isdir(path):
                return self._folder(fs, path, text)
            if has_magic(path):
                found = {name: info for name, info in fs.glob(path, detail=True).items() if info["type"] != "directory"}
                root = str(PurePosixPath(re.split(r"[*?\[]", path)[0] + "x").parent)
                return self._files(fs, found, root, text, any_format=not has_magic(suffixes(path)[0] or "*"))
        except (ImportError, OSError, ValueError) as error:
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"{self.flag} {text} cannot be opened: {error}. Check the path and access.") from None
        if self._is_hub_name(text):
            return self._from_library(text)
        nearby = [each.name for each in Path(path).parent.glob("*")] if "://" not in text else []
        hint = suggest(Path(path).name, nearby)
        raise UsageError(f"{self.flag} {text} does not exist. {hint if hint.startswith('Did') else 'Check the path.'}")

    def _is_hub_name(self, text: str) -> bool:
        """A mistyped local path must not cause a network call."""
        owner, slash, _ = text.partition("/")
        shaped = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text) and suffixes(text)[0] not in FORMATS | _NOT_TEXT
        return bool(shaped and not Path(owner).exists() and (slash or self.config.config or self.config.split))

    def _file(self, fs: Any, path: str, name: str, size: int) -> Shard:
        if (suffix := suffixes(path)[0]) in _NOT_TEXT:
            raise UsageError(
                f"{self.flag} {name}: {suffix} files cannot be read. Save it as text, CSV, JSON or Parquet."
            )
        return FileShard(fs, path, name, size)

    def _folder(self, fs: Any, path: str, text: str) -> list[Shard]:
        if fs.exists(f"{path}/dataset_dict.json") or (
            fs.exists(f"{path}/state.json") and fs.exists(f"{path}/dataset_info.json")
        ):
            import datasets

            return self._dataset(datasets.load_from_disk(text), text)
        if self.config.config or self.config.split:
            return self._from_library(text)
        return self._files(fs, fs.find(path, detail=True), path, text, any_format=False)

    def _files(self, fs: Any, found: dict[str, Any], root: str, text: str, any_format: bool) -> list[Shard]:
        inner = {path: PurePosixPath(path).relative_to(root) for path in sorted(found)}
        visible = [path for path, name in inner.items() if not any(part.startswith(".") for part in name.parts)]
        usable = [path for path in visible if any_format or suffixes(path)[0] in FORMATS]
        if any(suffixes(path)[0] not in TEXT for path in usable):  # Beside records, these describe the data.
            usable = [path for path in usable if not inner[path].name.upper().startswith(("README", "LICENSE"))]
        self.ignored += [str(inner[path]) for path in sorted(inner.keys() - set(usable))]
        if not usable:
            raise UsageError(
                f"{self.flag} {text} has no data files among its {plural(len(found), 'file')}. These are read: "
                f"{' '.join(sorted(FORMATS))}, also as .gz or .zst. For other text, use a glob such as 'src/**/*.py'."
            )
        shown = text if not has_magic(text) else root
        sizes = {path: fs.size(path) if found[path].get("islink") else found[path]["size"] for path in usable}
        return [self._file(fs, path, f"{shown.rstrip('/')}/{inner[path]}", sizes[path]) for path in usable]

    def _from_library(self, name: str) -> list[Shard]:
        import datasets

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        try:
            split = self.config.split or self.role
            dataset = datasets.load_dataset(name, self.config.config, split=split, streaming=self.streaming)
        except Exception as error:  # The library has many errors for a wrong name, config or split.
            raise UsageError(
                f"{self.flag} {name} is not a file, and does not load as a data set: {error} "
                "Check the path, or the name with --data.config and --data.split."
            ) from None
        return self._dataset(dataset, name)

    def _dataset(self, dataset: Any, name: str) -> list[Shard]:
        if isinstance(dataset, dict):
            split = self.config.split or self.role
            if split not in dataset:
                raise UsageError(f"{name} has no split {split!r}; name one with `split`. {suggest(split, dataset)}")
            dataset = dataset[split]
        parts = 1
        if self.streaming:
            parts = max(1, len(dataset) // _ROWS_PER_PART) if hasattr(dataset, "__len__") else dataset.num_shards
        return [DatasetShard(dataset, name, part, parts) for part in range(parts)]


@contextmanager
def reading(shard: Shard, config: SourceConfig, passing: bool = False) -> Iterator[None]:
    """Give errors from reading a shard its name. With `passing`, those that a retry may mend go through."""
    try:
        yield
    except UnicodeError as error:
        raise UsageError(
            f"{shard.name} is not {config.encoding} text ({getattr(error, 'reason', error)}). "
            "Name its encoding with --data.encoding, such as cp1252 or utf-16."
        ) from None
    except OSError as error:
        if passing:
            raise
        raise UsageError(
            f"{shard.name} cannot be read: {error}. Check that it is whole, and what its name says."
        ) from None
