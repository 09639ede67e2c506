"""Examples to fine-tune on: each record becomes one row, which is never split."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit.console import count, log, plural, progress_bar
from toolkit.core.order import permute
from toolkit.data.cache import META, cached, content_key
from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.documents import as_text, is_unicode
from toolkit.data.mixture import Mixture
from toolkit.data.prepared import HOLDOUT, Prepared, find_sources, set_name
from toolkit.data.records import Omissions, Schema
from toolkit.data.sources import Source, reading
from toolkit.errors import UsageError
from toolkit.files import fingerprint

HOLDOUT_CAP = 2000
_FILES = {"ids": "<u4", "marks": "u1", "notes": "u1", "ends": "<i8"}


class Example(NamedTuple):
    ids: Any
    marks: Any
    """A small number for each token, which means what the form says."""
    note: str = ""


class Broken(Exception):
    """A record that cannot be used. The message says why, as a sentence."""


class Dropped(Exception):
    """A record with nothing to learn from. The message is the heading that it is counted under."""


class Form:
    """How one recipe turns records into examples, and examples into batches."""

    def __init__(self, tokenizer: Any, *settings: Any) -> None:
        self.tokenizer = tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = json.loads(backend.to_str()) if backend else dict(tokenizer.get_vocab())
        self.key = fingerprint(type(self).__name__, {**rules, "truncation": None, "padding": None}, settings)

    def schema(self, config: SourceConfig) -> Schema:
        raise NotImplementedError

    def encode(self, values: dict[str, Any], config: SourceConfig, notices: Counter[str]) -> Example:
        """Counts in `notices` whatever about a kept example the user should hear of."""
        raise NotImplementedError

    def settle(self, train: Sequence["Stored"], evals: Sequence["Stored"]) -> None:
        """Called once all the data is encoded."""

    def row(self, example: Example) -> dict[str, Any]:
        raise NotImplementedError

    def collate(self, rows: list[dict[str, Any]]) -> Any:
        raise NotImplementedError

    def show(self, row: dict[str, Any]) -> tuple[str, str]:
        raise NotImplementedError


def text_of(values: dict[str, Any], column: str) -> str:
    """A column as text. A dot in its name reaches inside it, unless a column has that very name."""
    value = values.get(column)
    if column not in values and "." in column:
        outer, _, inner = column.partition(".")
        if not isinstance(values[outer], dict) or inner not in values[outer]:
            raise Broken(f'"{outer}" has no "{inner}" inside it.')
        value = values[outer][inner]
    if isinstance(value, list | dict | bytes):
        raise Broken(f'"{column}" is a {type(value).__name__} where text should be.')
    if not is_unicode(text := as_text(value)):
        raise Broken("half of a surrogate pair, which is no character.")
    return text


def column_pairs(config: SourceConfig, usual: Sequence[tuple[str, str]]) -> list[tuple[str, ...]]:
    """The (prompt, completion) columns to look for: the flags' names, or else the usual ones."""
    pairs = [(config.prompt_column or first, config.completion_column or second) for first, second in usual]
    outer = [tuple(name.partition(".")[0] for name in pair) for pair in pairs]
    return list(dict.fromkeys([*pairs, *outer]))


def chosen_pair(values: dict[str, Any], config: SourceConfig) -> tuple[str, str]:
    names = list(values)
    return config.prompt_column or names[0], config.completion_column or names[1]


class Stored:
    """A source's examples, memory-mapped."""

    def __init__(self, folder: Path, source: Source | None = None) -> None:
        self.folder, self.meta, self.source = folder, json.loads((folder / META).read_bytes()), source

    def __reduce__(self) -> tuple[Any, ...]:
        return Stored, (self.folder,)

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        filled = {name: dtype for name, dtype in _FILES.items() if self.meta["sizes"][f"{name}.bin"]}
        mapped = {
            name: np.asarray(np.memmap(self.folder / f"{name}.bin", dtype, "r")) for name, dtype in filled.items()
        }
        return {"notes": np.empty(0, "u1"), **mapped, "ends": mapped["ends"].reshape(-1, 2)}

    def __len__(self) -> int:
        return self.meta["examples"]

    def __getitem__(self, index: int) -> Example:
        arrays = self._arrays
        (begin, note_begin), (end, note_end) = arrays["ends"][index : index + 2]
        note = arrays["notes"][note_begin:note_end].tobytes().decode()
        return Example(arrays["ids"][begin:end].astype(np.int64), arrays["marks"][begin:end], note)

    def lengths(self) -> np.ndarray:
        return np.diff(self._arrays["ends"][:, 0])


class ExampleRows:
    """All of a source's examples but those `held` out; or with `only_held`, just those."""

    def __init__(self, stored: Stored, form: Form, held: np.ndarray, only_held: bool) -> None:
        self.stored, self.form, self.held, self.only_held = stored, form, held, only_held
        self._kept_before = held - np.arange(len(held))

    def __len__(self) -> int:
        return len(self.held) if self.only_held else len(self.stored) - len(self.held)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        place = self.held[index] if self.only_held else index + np.searchsorted(self._kept_before, index, side="right")
        return self.form.row(self.stored[int(place)])

    def longest_row(self) -> int:
        lengths = self.stored.lengths()
        return int((lengths[self.held] if self.only_held else np.delete(lengths, self.held)).argmax())

    def summary(self) -> str:
        held = int(self.stored.lengths()[self.held].sum())
        tokens = held if self.only_held else self.stored.meta["tokens"] - held
        return f"{plural(len(self), 'example')}, {count(tokens)} tokens"


class Examples:
    """The examples that a DataConfig points at."""

    def __init__(self, config: DataConfig, *, eval_only: bool = False) -> None:
        if config.streaming:
            raise UsageError(
                "--data.streaming is for documents. Examples are prepared once and memory-mapped; drop it."
            )
        if config.train is None and not eval_only:
            raise UsageError("There is no --data.train. Give it, or add --eval.only to score without training.")
        self.config = config
        self.train, self.evals = find_sources(config)
        self._only_evals = eval_only and bool(self.evals)

    def prepare(self, form: Form) -> Prepared:
        """Rows for `Trainer`, in a form: `Chat`, `Pairs` or `Labelled`."""
        train = [] if self._only_evals else [self._stored(source, form) for source in self.train]
        evals = [self._stored(source, form) for source in self.evals]
        form.settle(train, evals)
        parts, sets, nothing = {}, {}, np.empty(0, np.int64)
        for source, stored in zip(self.train, train, strict=False):
            held = self._held_out(source, len(stored))
            parts[source.name] = ExampleRows(stored, form, held, only_held=False)
            if len(held):
                sets["validation" if len(train) == 1 else source.name] = ExampleRows(stored, form, held, only_held=True)
        for source, stored in zip(self.evals, evals, strict=True):
            sets[set_name(source)] = ExampleRows(stored, form, nothing, only_held=False)
        mixture = None
        if parts:
            weights = [source.config.weights for source in self.train if source.config.weights]
            sources = [f"{len(part):,} examples, {part.stored.meta['digest']}" for part in parts.values()]
            mixture = Mixture(parts, weights, {"sources": sources}, [source.label for source in self.train])
        return Prepared(mixture, sets, [source.name for source in self.train], form.collate, form.show)

    def _held_out(self, source: Source, total: int) -> np.ndarray:
        """Spread over the file, which may be sorted, and the same whatever the run's seed."""
        fraction = self.config.holdout
        if self.config.validation is not None or fraction == 0:
            return np.empty(0, np.int64)
        held = max(1, round(total * fraction) if fraction else min(round(total * HOLDOUT), HOLDOUT_CAP))
        if held >= total:
            raise UsageError(
                f"{source.flag}: {source.label} has {plural(total, 'example')}, too few to hold a part out. "
                "Give more, or --data.validation, or --data.holdout 0."
            )
        return np.sort(permute(np.arange(held), total, seed=0))

    def _stored(self, source: Source, form: Form) -> Stored:
        key = fingerprint(content_key(source, self.config.cache), form.key)
        folder = cached(self.config.cache / "examples" / key, lambda draft: self._build(source, form, draft))
        stored = Stored(folder, source)
        if stored.meta["skipped"]:
            log.warning("%s: skipped %s.", source.label, stored.meta["skipped"])
        for notice, number in stored.meta["notices"].items():
            log.warning("%s: %s of %s %s.", source.label, f"{number:,}", plural(len(stored), "example"), notice)
        return stored

    def _build(self, source: Source, form: Form, draft: Path) -> dict[str, Any]:
        omitted, digest, ends, examples = Omissions(source.config.skip_broken), hashlib.sha256(), np.zeros(2, "<i8"), 0
        notices: Counter[str] = Counter()
        with ExitStack() as stack:
            files = [stack.enter_context((draft / f"{name}.bin").open("wb")) for name in _FILES]
            files[-1].write(ends.data)
            bar = stack.enter_context(
                progress_bar(desc=f"tokenizing {source.name}", unit=" rows", leave=False, delay=0.5)
            )
            for shard in source.shards:
                with reading(shard, source.config):
                    for values, where in shard.records(form.schema(source.config), source.config, omitted):
                        bar.update()
                        try:
                            ids, marks, note = form.encode(values, source.config, notices)
                        except Broken as problem:
                            omitted.broken(where, str(problem))
                        except Dropped as kind:
                            omitted.counts[str(kind)] += 1
                        else:
                            ends, examples = ends + (len(ids), len(note.encode())), examples + 1
                            arrays = (
                                np.asarray(ids, "<u4"),
                                np.asarray(marks, "u1"),
                                np.frombuffer(note.encode(), "u1"),
                                ends,
                            )
                            for file, array in zip(files, arrays, strict=True):
                                file.write(array.data)
                                digest.update(array.data)
        if not examples:
            found = f", only {omitted.describe()}" if omitted.describe() else ""
            raise UsageError(f"{source.flag}: {source.label} has no usable example{found}.")
        counts = {"examples": examples, "tokens": int(ends[0]), "skipped": omitted.describe(), "notices": dict(notices)}
        return {**counts, "digest": digest.hexdigest()[:12]}
