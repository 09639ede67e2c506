"""Turn what the user points at into shards."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from glob import has_magic
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import TypeVar

import numpy as np
import pyarrow as pa
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from toolkit.access import Access
from toolkit.console import log, plural
from toolkit.data.config import ReadConfig, SourceConfig
from toolkit.data.readers import folders, library, listing
from toolkit.data.readers.dataset_shards import Dataset, dataset_identity, dataset_shards
from toolkit.data.readers.records import Omissions, Record, Schema
from toolkit.data.readers.shards import FORMATS, TOKENS, FileShard, Shard, suffixes
from toolkit.distributed.once import once
from toolkit.errors import UsageError, some, suggest
from toolkit.file_systems import file_system

T = TypeVar("T")

_NOT_TEXT = {".pdf", ".doc", ".docx", ".xls", ".xlsx", ".ods", ".zip", ".tar", ".7z", ".pt", ".pkl", ".arrow"}
_READ = f"{' '.join(sorted(FORMATS))}, also as .gz, .zst or .xz"


class Source:
    """A named list of shards. `role` is train, validation or test, and `trained` has the training sources' paths."""

    def __init__(
        self,
        name: str,
        role: str,
        config: SourceConfig,
        streaming: bool = False,
        cache: Path | None = None,
        trained: Collection[str] = (),
        flag: str | None = None,
    ) -> None:
        self.name, self.role, self.config, self.streaming = name, role, config, streaming
        self.flag = flag or (f"--data.{role}" if name == role else f"--data.{role}.{name}")
        self.ignored: list[str] = []
        self.unread: set[str] = set()
        """Of a stream, the columns met so far that are not read."""
        self.paths: set[str] = set()
        """What it was given."""
        self.leaves_out = False
        """Whether some of the files that those hold belong to another source or split."""
        self.breadth: dict[str, int] = {}
        """For each file, how many were named along with it by a folder or a glob."""
        self.has_splits = False
        self.is_trained_on = False
        """Of an evaluation set, whether a training source names one of its files too."""
        self._split, self._cache, self._trained = config.split or role, cache, trained
        self._names: list[str | None] = []
        """For each thing that it was given, what other processes know that by, if they can."""
        paths = config.path if isinstance(config.path, list | tuple) else [config.path]
        self.shards = [shard for path in paths for shard in self._resolve(path)]
        self._drop_indexes()
        if not self.shards:
            raise UsageError(f"{self.flag} is an empty list. Give it a file, a folder or a data set.")
        if self.ignored:
            log.warning(
                "%s: ignored %s, hidden or with no supported suffix: %s",
                self.flag,
                plural(len(self.ignored), "file"),
                some(self.ignored),
            )
        self.access = Access.to_all(shard.access for shard in self.shards)

    @property
    def identity(self) -> object | None:
        """The same on every rank that was given this source. None for data that only this process can see."""
        if None in self._names:
            return None
        settings = [repr(getattr(self.config, each.name)) for each in fields(ReadConfig)]
        return [self.flag, self._names, settings, self.streaming]

    def read_once(self, question: object, read: Callable[[], T]) -> T:
        """Something small from its data. Where a server has that, one process reads for all."""
        if self.identity is None or not all(shard.is_remote for shard in self.shards):
            return read()
        return once([self.identity, question], read)

    def records(self, schema: Schema, omitted: Omissions) -> Iterator[Record]:
        for shard in self.shards:
            with reading(shard, self.config):
                yield from shard.records(schema, self.config, omitted)

    def _drop_indexes(self) -> None:
        """An index is read along with its token ids, however it came to be named."""
        files = [shard for shard in self.shards if isinstance(shard, FileShard)]
        is_named = any(suffixes(shard.path) in ((".idx", None), (".csv", "gzip")) for shard in files)
        indexes = {shard.index.path for shard in files if shard.index} if is_named else set()
        self.shards = [shard for shard in self.shards if not (isinstance(shard, FileShard) and shard.path in indexes)]
        for shard in files:
            if shard.format == ".idx" and shard.path not in indexes:
                raise UsageError(f"{self.flag} {shard.name} is an index. Give the .bin file that it belongs to.")

    def refuse_other_dtype(self) -> None:
        """Where a file says the type of its ids, --data.token_dtype must agree. Signed or not makes no difference."""
        if not (given := self.config.token_dtype):
            return
        files = [shard for shard in self.shards if isinstance(shard, FileShard) and shard.format in TOKENS]
        for shard in files[:1] if self.streaming else files:
            with reading(shard, self.config):
                stated = self.read_once(["dtype", shard.name], partial(shard.stated_dtype, self.config))
            if stated is not None and stated.itemsize != np.dtype(given).itemsize:
                raise UsageError(
                    f"{shard.name} holds {stated.name} ids, as its header or index says, and --data.token_dtype is "
                    f"{given}. Drop that. If other files need it, give it in a named source of their own."
                )

    def leave_out(self, files: set[str], flag: str) -> None:
        """Give up files that belong to the source of another flag."""
        lost = [shard for shard in self.shards if isinstance(shard, FileShard) and shard.place in files]
        self.shards = [shard for shard in self.shards if shard not in lost]
        self.breadth = {file: breadth for file, breadth in self.breadth.items() if file not in files}
        self.leaves_out = True
        if not self.shards:
            raise UsageError(f"Every file of {self.flag} is one of {flag} too. Give it some of its own.")
        log.info("%s leaves out what %s names: %s", self.flag, flag, some([shard.name for shard in lost]))

    @property
    def label(self) -> str:
        return self.shards[0].name if len(self.shards) == 1 else plural(len(self.shards), "file")

    @property
    def has_index(self) -> bool:
        """Whether an index says where the documents of one of its token files are."""
        return any(isinstance(shard, FileShard) and shard.index for shard in self.shards)

    def _resolve(self, given: object) -> list[Shard]:
        if isinstance(given, Shard):
            self._names.append(None)
            return [given]
        if hasattr(given, "column_names"):
            self._names.append(dataset_identity(dataset := self._of_own_split(given, f"the {self.name} data set")))
            return dataset_shards(dataset, f"the {self.name} data set", self.streaming)
        if not isinstance(given, str | int | os.PathLike) or not str(given).strip():
            raise UsageError(f"{self.flag} must be a path, a URL or a data set, not {given!r}.")
        text = str(given)
        try:
            fs, path = file_system(text)
            self.paths.add(path)
            self._names.append(text if isinstance(fs, LocalFileSystem) or listing.is_remote(fs) else None)
            if listing.ask(fs, fs.isfile, path):
                return [self._file(fs, path, text, listing.ask(fs, fs.size, path), breadth=1)]
            if listing.ask(fs, fs.isdir, path):
                return self._folder(fs, path, text)
            if has_magic(path) and not re.match(r"https?://[^*]*$", text):  # On the web, `?` starts a query.
                found, root = listing.matching(fs, path), listing.glob_root(path)
                return self._files(fs, found, root, text, any_format=not has_magic(suffixes(path)[0] or "*"))
            if isinstance(fs, LocalFileSystem):
                listing.refuse_unfetched(path, f"{self.flag} {text}")
                if fs.isfile(f"{path}.bin") and fs.isfile(f"{path}.idx"):  # As Megatron names the pair.
                    return self._resolve(f"{text}.bin")
        except (ImportError, OSError, ValueError) as error:
            if isinstance(error, UsageError):
                raise
            library.refuse_unknown_type(error, f"{self.flag} {text}")
            raise UsageError(f"{self.flag} {text} cannot be opened: {error}. Check the path and access.") from None
        if self._is_hub_name(text):
            return self._from_hub(text)
        nearby = [each.name for each in Path(path).parent.glob("*")] if "://" not in text else []
        hint = suggest(Path(path).name, nearby)
        raise UsageError(f"{self.flag} {text} does not exist. {hint if hint.startswith('Did') else 'Check the path.'}")

    def _is_hub_name(self, text: str) -> bool:
        """A mistyped local path must not cause a network call."""
        owner, slash, _ = text.partition("/")
        shaped = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text) and suffixes(text)[0] not in FORMATS | _NOT_TEXT
        return bool(shaped and not Path(owner).exists() and (slash or self.config.config or self.config.split))

    def _file(self, fs: AbstractFileSystem, path: str, name: str, size: int | None, breadth: int) -> Shard:
        if (suffix := suffixes(path)[0]) in _NOT_TEXT:
            raise UsageError(
                f"{self.flag} {name}: {suffix} files cannot be read. Save it as text, CSV, JSON or Parquet."
            )
        shard = FileShard(fs, path, name, size)
        self.breadth[shard.place] = breadth
        return shard

    def _folder(self, fs: AbstractFileSystem, path: str, text: str) -> list[Shard]:
        exists = partial(listing.ask, fs, fs.exists)
        is_saved = exists(f"{path}/state.json") and exists(f"{path}/dataset_info.json")
        if is_saved or exists(f"{path}/dataset_dict.json"):
            return self._loaded(library.import_datasets(f"{self.flag} {text}").load_from_disk(text), text)
        if self.config.config or (self.config.split and _declares_splits(fs, path)):
            return self._configured(text)
        return self._files(fs, listing.in_folder(fs, path), path, text, any_format=False)

    def _files(
        self, fs: AbstractFileSystem, found: listing.Listing, root: str, text: str, any_format: bool
    ) -> list[Shard]:
        paths = {PurePosixPath(path).relative_to(root): path for path in sorted(found)}
        cache = self._cache.resolve() if self._cache else None
        own = folders.of_our_own(paths, PurePosixPath(os.path.relpath(cache, Path(root).resolve())) if cache else None)
        names = [name for name in paths if name not in own]
        usable = [name for name in names if not any(part.startswith(".") for part in name.parts)]
        for name in usable:
            if name.suffix == ".dvc" and isinstance(fs, LocalFileSystem):
                listing.refuse_unfetched(
                    paths[name].removesuffix(".dvc"), f"{self.flag} {text}: {name.with_suffix('')}"
                )
        if not any_format:
            indexes = {name.with_suffix(".idx") for name in usable if name.suffix == ".bin"}
            names = [name for name in names if name not in indexes]  # They are read along with their ids.
            usable, unreadable = folders.data_files(usable)
            if unreadable:
                raise UsageError(
                    f"{self.flag} {text} holds what looks like data and cannot be read: {some(unreadable)}. Save it "
                    f"as one of {_READ}; or name the files to read with a glob, such as '{text.rstrip('/')}/*.jsonl'."
                )
        self.ignored += map(str, sorted(set(names) - set(usable)))
        if not usable:
            raise UsageError(
                f"{self.flag} {text} has no data files among its {plural(len(found), 'file')}. These are read: "
                f"{_READ}. For other text, use a glob such as 'src/**/*.py'."
            )
        shown = (root if has_magic(text) else text).rstrip("/")
        chosen = self._of_split(usable, text, is_trained_on=fs._strip_protocol(text) in self._trained)
        shards = []
        for name in chosen:
            path = paths[name]
            if isinstance(fs, LocalFileSystem):
                listing.refuse_unfetched(path, f"{self.flag} {shown}/{name}")
            size = listing.ask(fs, fs.size, path) if found[path] is None else found[path]
            shards.append(self._file(fs, path, f"{shown}/{name}", size, breadth=len(chosen)))
        return shards

    def _of_split(self, names: list[PurePosixPath], text: str, is_trained_on: bool) -> list[PurePosixPath]:
        """Where the files' names tell splits apart, those of this source's. Training also takes those of none."""
        wanted = folders.usual_split(self._split)
        splits, unclear = folders.split_names(names, self.config.split)
        if unclear:
            raise UsageError(
                f"{self.flag} {text}: {some(unclear)} may be a split that is held back, or only be named so. "
                "Rename it, or list the files to read."
            )
        found = set(splits.values())
        self.has_splits |= found != {None}
        if found == {None} or (len(found) == 1 and not self.config.split):
            return names
        if self.role != "train" and None in found and not ("train" in found or is_trained_on or self.config.split):
            if has_magic(text):
                return names
            unnamed = [name for name in names if not splits[name]]
            raise UsageError(
                f"{self.flag} {text} has files that are named for a split, and {some(unnamed)}, which may or may not "
                f"be meant too. Name the files to score, or all of them as '{text.rstrip('/')}/*'."
            )
        chosen = [name for name in names if (splits[name] or "train") == wanted]
        if not chosen:
            raise _no_split(f"{self.flag} {text}", wanted, sorted(filter(None, found)))
        if others := [name for name in names if (splits[name] or "train") != wanted]:
            self.leaves_out = True
            log.info("%s takes the %s split of %s, and not %s.", self.flag, wanted, text, some(others))
        return chosen

    def _configured(self, folder: str) -> list[Shard]:
        """The files that `datasets` finds for a config and a split. Its own readers would turn 007 into 7."""
        with self._loading(folder) as datasets:
            files = datasets.load_dataset_builder(folder, self.config.config).config.data_files
        self.has_splits = True
        if self._split not in files:
            raise _no_split(folder, self._split, files)
        if any(suffixes(path)[0] not in FORMATS for path in files[self._split]):
            return self._from_library(folder)
        return [shard for path in files[self._split] for shard in self._resolve(path)]

    def _from_library(self, name: str) -> list[Shard]:
        with self._loading(name) as datasets:
            dataset = datasets.load_dataset(name, self.config.config, split=self._split, streaming=self.streaming)
        self.has_splits = True
        return self._loaded(dataset, name)

    def _from_hub(self, name: str) -> list[Shard]:
        with self._loading(name) as datasets:
            dataset = library.load_from_hub(datasets, name, self.config.config, self._split, self.streaming)
        self.has_splits = True
        shards = self._loaded(dataset, name)
        for shard in shards:
            shard.is_remote = self.streaming
        return shards

    @contextmanager
    def _loading(self, name: str) -> Iterator[ModuleType]:
        datasets = library.import_datasets(f"{self.flag} {name} is not a file, and loading it as a data set")
        try:
            yield datasets
        except Exception as error:  # The library has many errors for a wrong name, config or split.
            library.refuse_unknown_type(error, f"{self.flag} {name}")
            raise UsageError(
                f"{self.flag} {name} is not a file, and does not load as a data set: {error} "
                "Check the path, or the name with --data.config and --data.split."
            ) from None

    def _loaded(self, dataset: Dataset, name: str) -> list[Shard]:
        return dataset_shards(self._of_own_split(dataset, name), name, self.streaming, self._split)

    def _of_own_split(self, dataset: Dataset, name: str) -> Dataset:
        if isinstance(dataset, dict):
            if self._split not in dataset:
                raise _no_split(name, self._split, dataset)
            dataset, self.has_splits = dataset[self._split], True
        self.has_splits |= str(dataset.split) == self.config.split
        return dataset


def _no_split(name: str, split: str, known: Iterable[str]) -> UsageError:
    return UsageError(f"{name} has no split {split!r}; name one with `split`. {suggest(split, known)}")


def _declares_splits(fs: AbstractFileSystem, folder: str) -> bool:
    """As a data set's card does, in its front matter."""
    card = f"{folder}/README.md"
    return listing.ask(fs, fs.exists, card) and b"\nconfigs:" in listing.ask(fs, fs.cat_file, card)


@contextmanager
def reading(shard: Shard, config: SourceConfig, passing: bool = False) -> Iterator[None]:
    """Give errors from reading a shard its name. With `passing`, those that a retry may mend go through."""
    try:
        yield
    except UnicodeError as error:
        reason = error.reason if isinstance(error, UnicodeDecodeError | UnicodeEncodeError) else error
        raise UsageError(
            f"{shard.name} is not {config.encoding} text ({reason}). "
            "Save it as UTF-8, or give the encoding that it was saved in as --data.encoding."
        ) from None
    except (OSError, pa.ArrowException) as error:
        if passing:
            raise
        raise UsageError(
            f"{shard.name} cannot be read: {error}. Check that it is whole, and what its name says."
        ) from None
