"""Shards of a `datasets` Dataset or IterableDataset."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from toolkit import liveness
from toolkit.data.config import ReadConfig
from toolkit.data.readers import columns
from toolkit.data.readers.records import Omissions, Record, Schema
from toolkit.data.readers.shards import HASHED, FileShard, Mark, Shard
from toolkit.digests import Stamp, while_untouched
from toolkit.errors import UsageError
from toolkit.file_systems import file_system
from toolkit.files import fingerprint

if TYPE_CHECKING:  # It is slow to import, and local files do without it.
    import datasets

Dataset: TypeAlias = "datasets.Dataset | datasets.IterableDataset"

_ROWS_PER_PART = 100_000
_SAMPLED_ROWS = 1024  # Of a streamed table, those that a resume compares.
_ROW_BY_ROW = [f"{kind}ExamplesIterable" for kind in ("RebatchedArrow", "Mapped", "Filtered", "Formatted")]
_ROW_BY_ROW += ["SelectColumnsIterable"]
_ACROSS_ROWS = ("with_indices", "batched", "drop_last_batch")


def dataset_shards(dataset: Dataset, name: str, streaming: bool, split: str | None = None) -> list[Shard]:
    """`split` is given where the data set is that split of its files as they were loaded, with no transform."""
    parts = 1
    if streaming and _is_table(dataset):
        parts = max(1, len(dataset) // _ROWS_PER_PART)
    elif streaming and _has_independent_shards(dataset):
        parts = dataset.num_shards
    return [DatasetShard(dataset, name, part, parts, split) for part in range(parts)]


def dataset_identity(dataset: Dataset) -> str | None:
    """Of one that Python code gave: the same on the ranks that made it alike from files. None for any other."""
    return dataset._fingerprint if _is_table(dataset) and dataset.cache_files else None


class DatasetShard(Shard):
    """One of the `parts` of a data set."""

    def __init__(self, dataset: Dataset, name: str, part: int, parts: int, split: str | None) -> None:
        self.dataset, self.part, self.parts, self._split = dataset, part, parts, split
        self.name = name if parts == 1 else f"{name}, part {part + 1}"
        self.size = dataset.data.nbytes // parts if _is_table(dataset) else 0

    def _own(self) -> Dataset:
        return self.dataset.shard(self.parts, self.part, contiguous=True) if self.parts > 1 else self.dataset

    def records(self, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
        dataset, names = _as_iterated(self._own())
        # Without types, a null cannot be told from Arrow's filler for a missing key. The Json feature has no fillers.
        untyped = partial(columns.plain, keep_nulls="Json(" in repr(dataset.features))
        types = None
        batches: Iterable[Mapping[str, list[object]]]
        if names is None:  # Only its rows can tell, and a transform may need the other columns.
            rows = iter(dataset)
            first: dict[str, object] = next(rows, {})
            match = columns.matched(schema, first, self.name, omitted)
            batches = ({own: [row.get(own)] for own in match.values()} for row in chain([first], rows))
        else:
            match = columns.matched(schema, names, self.name, omitted)
            dataset = dataset.select_columns(list(dict.fromkeys(match.values())))
            if _is_table(dataset):  # As Arrow, so that no image is decoded.
                tables = dataset.with_format("arrow").iter(256)
                slices = (each.slice(at, columns.BATCH) for each in tables for at in range(0, len(each), columns.BATCH))
                batches, types = columns.as_lists(slices, self.name), dataset.features.arrow_schema
            else:
                batches = dataset.iter(256)
        converter = columns.by_type(types, self.name) if types else lambda column: untyped
        yield from columns.column_records(batches, match, converter, self._classes(), self.name, omitted)

    def _classes(self) -> columns.Classes:
        from datasets import ClassLabel

        features = self.dataset.features or {}
        return {column: list(feature.names) for column, feature in features.items() if isinstance(feature, ClassLabel)}

    def digest(self, cache: Path) -> str:
        """The library's own fingerprint changes with the folder, and with how the same rows were made."""
        if not _is_table(self.dataset):
            raise UsageError(f"{self.name} is an IterableDataset, which cannot be prepared. Add --data.streaming.")
        if self._split is None:
            return _rows_digest(self.dataset)
        stamps = [Stamp.of(path) for path in self.local_files()]
        form = repr(self.dataset.features), repr(self.dataset.format), len(self.dataset)
        note = cache / "digests" / fingerprint(stamps, self._split, form)
        return while_untouched(stamps, note, lambda: _rows_digest(self.dataset))

    def mark(self, known: Mark, is_small: bool, cache: Path) -> Mark:
        """A table by its rows, which outlast being saved again; an IterableDataset by the file that it reads."""
        own = self._own()
        if _is_table(own):
            places = np.linspace(0, len(own) - 1, min(max(4, _SAMPLED_ROWS // self.parts), len(own))).astype(int)
            rows = own.with_format("arrow", columns=_as_iterated(own)[1])[places.tolist()].to_pylist()
            return {"size": len(own), "samples": [fingerprint(repr(rows))[:12]]}
        if len(urls := _files_of(own)) != 1:
            return {}
        fs, path = file_system(urls[0])
        file = FileShard(fs, path, self.name, fs.size(path))
        return file.mark(known, file.size <= HASHED // self.parts, cache)

    def local_files(self) -> list[Path]:
        return [Path(file["filename"]) for file in self.dataset.cache_files] if _is_table(self.dataset) else []

    def sample(self, blocks: int) -> object:
        """Rows, and not bytes, since each host may have converted the same data by itself."""
        if not _is_table(self.dataset):
            return None
        places = np.linspace(0, len(self.dataset) - 1, min(blocks, len(self.dataset))).astype(int).tolist()
        return len(self.dataset), places and _rows_digest(self.dataset.select(places, keep_in_memory=True))

    def class_names(self, column: str) -> list[str]:
        return columns.names_of(self._classes(), column)

    def glance(self) -> object:
        return self.parts, repr(next(iter(_as_iterated(self.dataset)[0]), None))


def _rows_digest(dataset: Dataset) -> str:
    content = hashlib.sha256()
    shown, names = _as_iterated(dataset)
    if names is None:
        for row in shown:
            content.update(repr({key: _comparable(value) for key, value in row.items()}).encode())
            liveness.progress()
    elif names:
        for table in shown.select_columns(names).with_format("arrow").iter(1024):
            for batch in table.take(np.arange(len(table))).combine_chunks().to_batches():
                content.update(batch.serialize())
            liveness.progress()
    return fingerprint(repr(dataset.features), content.hexdigest())


def _is_table(dataset: Dataset) -> bool:
    """A Dataset is one, and an IterableDataset is not."""
    return isinstance(dataset, Sized)


def _as_iterated(dataset: Dataset) -> tuple[Dataset, list[str] | None]:
    """A data set that gives plain values, and the columns that iterating it shows, if those are known."""
    form = dataset.format if _is_table(dataset) else {}
    if form.get("type") == "custom":
        return dataset, None
    shown = dataset.column_names if form.get("output_all_columns", True) else form["columns"]
    return dataset.with_format(None), shown


def _comparable(value: object) -> object:
    """An array's `repr` leaves out its middle."""
    try:
        return columns.plain(value)
    except ValueError as problem:  # Reading reports it, if the column is wanted.
        return str(problem)


def _has_independent_shards(iterable: Dataset) -> bool:
    """Whether an IterableDataset's shards, read one by one, give its rows. They do not after `skip` or `take`."""
    kind = type(_first_step(iterable)).__name__
    return kind in ("ExamplesIterable", "ArrowExamplesIterable") and not iterable._distributed


def _files_of(iterable: Dataset) -> list[str]:
    """The paths or URLs that an IterableDataset reads, where one of the library's own loaders made it."""
    if not _has_independent_shards(iterable):
        return []
    given = _first_step(iterable).kwargs
    found: list[str] = []
    for file in given.get("base_files") or given.get("files") or ():
        if isinstance(file, str):
            found.append(file)
        elif type(file).__name__ == "FilesIterable":  # As datasets 4.0 wraps each path.
            found += file
    return found


def _first_step(iterable: Dataset) -> Any:
    """What lies under the steps that go row by row."""
    step = iterable._ex_iterable
    while type(step).__name__ in _ROW_BY_ROW and not any(getattr(step, name, None) for name in _ACROSS_ROWS):
        step = step.ex_iterable
    return step
