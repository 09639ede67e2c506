"""A teacher's top tokens for every target, computed once. docs/reference/formats.md describes the format."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset
from tqdm import tqdm

from toolkit import liveness, migration
from toolkit.access import Access, make_folder
from toolkit.console import count, log, plural, progress_bar
from toolkit.core.config import TrainConfig
from toolkit.core.runner import Runner
from toolkit.data.prepared import Prepared
from toolkit.data.rows import IGNORE, Row
from toolkit.data.text.packing import WindowRows
from toolkit.disks import disk_fault
from toolkit.distributed.precision import resolve_precision
from toolkit.distributed.world import join
from toolkit.drafts import drafting, publish, remove_abandoned
from toolkit.errors import UsageError, some
from toolkit.files import whole_file
from toolkit.loader.data import data_info
from toolkit.models.teacher_answers import (
    Rows,
    RowsWithAnswers,
    digest_of_rows,
    digest_of_training_rows,
    row_bytes,
)
from toolkit.models.teacher_description import at_stored_commit, open_description, reading, record_loaded
from toolkit.models.teacher_index import (
    FORMAT,
    TEACHER,
    Description,
    index_files,
    is_begun,
    lost_index,
    open_store,
    read_index,
    restore,
    with_copies,
)
from toolkit.models.teacher_parts import AnswerStore, RowIndex
from toolkit.models.teacher_scoring import Scorer
from toolkit.models.teachers import TeacherConfig, load_teacher
from toolkit.side_channels import SideChannel

PART_TARGETS, MAX_PARTS = 2**14, 20_000  # A kill loses at most the part that each rank is working on.


class _CachedSet(NamedTuple):
    rows: Rows
    store: AnswerStore
    right: np.ndarray | None = None
    """Where the store was filled for rows that now read otherwise: which of its answers hold. It is never added to."""

    def usable(self) -> list[int]:
        return [number for number in range(len(self.rows)) if self.right is None or self.right[number]]


class TeacherCache:
    """A teacher's stored answers. Every rank makes the same calls. The teacher is loaded only for missing ones."""

    def __init__(self, config: TeacherConfig, tokenizer: Any, temperature: float, run: TrainConfig) -> None:
        self.config, self.tokenizer, self.run, self.world = config, tokenizer, run, join()
        self.folder = Path(config.cache or "").expanduser()
        self.vocabulary = max(tokenizer.get_vocab().values()) + 1
        self._scorer: Scorer | None = None
        self._text_was_misread = False
        self._new_checksums = SideChannel("Adding checksums to the teacher cache", unit="part")
        self._lacking: dict[Path, list[int]] = {}
        """By each store's folder, the parts that are absent or damaged."""
        self.meta = self.world.on_main(lambda: self._open(temperature).fields)
        self.config = at_stored_commit(config, self.meta, self.folder)
        self.identity = {"files": self.meta["teacher"], "top_k": self.meta["top_k"]}
        self.identity["all first weights"] = self.meta.get("teacher files")
        if quantize := self.meta.get("quantize"):
            self.identity["quantization"] = quantize
        self.is_whole = self.meta["top_k"] >= self.vocabulary

    def _open(self, temperature: float) -> Description:
        return open_description(self.folder, self.config, self.tokenizer, temperature, self.vocabulary)

    def attach(self, data: Prepared, seq_len: int | None = None) -> Prepared:
        """The same rows with the teacher's answers, computing those that the cache lacks."""
        self._seq_len = seq_len
        if data.train is not None and not hasattr(data.train, "__len__"):
            raise UsageError(
                "A stream has no fixed rows to cache answers for. Drop --data.streaming or --teacher.cache."
            )
        origin = data_info(data.train).origin
        self._access = origin.access if origin else Access()
        if self.world.on_main(lambda: not is_begun(self.folder)):
            self._load()  # A teacher that does not fit must leave nothing behind.
        cached: list[_CachedSet] = []
        if self.meta["format"] < FORMAT and data.train is not None and any(self.folder.glob("train/[pr]*")):
            data, cached = self._migrated(data)
        train = None if data.train is None else self._with_answers(data.train, cached, is_training=True)
        evals = {name: self._with_answers(rows, cached, is_training=False) for name, rows in data.evals.items()}
        to_complete = list({each.store.folder: each for each in cached if each.right is None}.values())
        self._complete(to_complete)
        self.world.on_main(lambda: self._restore(self.folder, {TEACHER: self._open(self.meta["temperature"]).text}))
        self._scorer, self._measured = None, (to_complete or cached)[0].store
        return data._replace(train=train, evals=evals)

    def _migrated(self, data: Prepared) -> tuple[Prepared, list[_CachedSet]]:
        """The data to train on, and the sets of rows that an earlier format has answers for."""
        folder = self.folder / "train"
        with reading(folder):
            stored = self.world.on_main(lambda: read_index(folder))
        if stored.digest is None:
            raise lost_index(folder)
        if not (found := migration.cached_rows(data, stored.digest, stored.ends, digest_of_rows)):
            raise lost_index(folder) if stored.ends is None else self._other_rows()
        store = self._opened(folder, stored.digest, found.answered.train if found.right is None else None)
        if found.right is not None:
            for part in self._lacking[folder]:
                found.right[store.rows(part)] = False
        self._text_was_misread = found.text_was_misread
        cached = [_CachedSet(found.answered.train, store, found.right)]
        for rows in found.answered.evals.values():
            digest = digest_of_rows(rows)
            if (folder := self.folder / f"eval-{digest}").exists():
                cached.append(_CachedSet(rows, self._opened(folder, digest, rows)))
        return found.data, cached

    def _with_answers(self, rows: Rows, cached: list[_CachedSet], is_training: bool) -> RowsWithAnswers:
        """Rows that no store has get a new one, which is added to `cached`."""
        for each in cached:
            if each.rows is rows:
                return RowsWithAnswers(rows, [each.store])
        is_text_as_before = isinstance(rows, WindowRows) and not self._text_was_misread
        if self.meta["format"] < FORMAT and cached and not is_text_as_before:
            return self._looked_up(rows, cached, "more" if is_training else "eval")
        digest = digest_of_training_rows(rows) if is_training else digest_of_rows(rows)
        store = self._store_for("train" if is_training else f"eval-{digest}", digest, rows)
        cached.append(_CachedSet(rows, store))
        return RowsWithAnswers(rows, [store])

    def _looked_up(self, rows: Rows, cached: list[_CachedSet], prefix: str) -> RowsWithAnswers:
        """Find each row's answers by its tokens, in any store."""
        known: dict[bytes, tuple[int, int]] = {}
        for index, each in enumerate(cached):
            known |= {_short_key(each.rows[number]): (index, number) for number in each.usable()}
        places = np.array([known.get(_short_key(rows[number]), (-1, 0)) for number in range(len(rows))])
        if len(new := np.flatnonzero(places[:, 0] < 0)):
            places[new, 0], places[new, 1] = len(cached), np.arange(len(new))
            more: Rows = Subset(rows, new.tolist())  # type: ignore[arg-type]
            digest = digest_of_rows(more)
            cached.append(_CachedSet(more, self._store_for(f"{prefix}-{digest}", digest, more)))
        return RowsWithAnswers(rows, [each.store for each in cached], places)

    def _complete(self, sets: list[_CachedSet]) -> None:
        if not (lacking := sum(len(self._lacking[each.store.folder]) for each in sets)):
            return
        if not self.config.name:
            raise UsageError(
                f"{self.folder} is not complete: it has no usable answers for {plural(lacking, 'part')} of the rows. "
                f"Add --teacher.name {self.meta['name']}, to score just those."
            )
        self._load()
        stores = [(each.store, self._lacking[each.store.folder]) for each in sets]
        targets = sum(store.targets(part) for store, parts in stores for part in parts)
        size = tqdm.format_sizeof(targets * sets[0].store.entry.itemsize, "B")
        top_k = self.meta["top_k"]
        log.info("Caching the teacher's top %d for %s targets: %s in %s.", top_k, count(targets), size, self.folder)
        for rows, store, _ in sets:
            if parts := self._lacking[store.folder]:
                self.world.on_main(partial(_free_names, store, parts))
                self._load().score(rows, store, parts, self.run, _save)
                self._lacking[store.folder] = []

    def _check(self, store: AnswerStore) -> list[int]:
        """The parts that are absent or damaged. The ranks share the reading, and give checksums to parts without."""
        world = self.world
        with reading(store.folder):
            absent, suspects, unchecked = world.on_main(
                lambda: (store.absent(), store.suspects(), store.without_checksums())
            )
        gaining = set(unchecked)
        if gaining and (self.run.dry_run or not world.on_main(lambda: os.access(store.folder, os.W_OK))):
            log.warning("%s has no checksums and cannot gain them here, so damage to it may go unseen.", store.folder)
            gaining = set()
        elif gaining:
            log.info("Adding checksums to %s, which reads it once.", store.folder)
        mine, found = sorted({*suspects, *gaining})[world.rank :: world.size], []
        with progress_bar(total=len(mine), desc="checking the teacher", unit="part", leave=False, delay=0.5) as bar:
            for part in mine:
                if not store.is_whole(part):
                    found.append(part)
                elif part in gaining:
                    self._new_checksums.attempt(partial(store.add_checksums, part), loses=1)
                bar.update()
                liveness.progress()
        if damaged := sorted(part for of_rank in world.gather(found) for part in of_rank):
            names = some([store.path(part).name for part in damaged])
            log.warning("%s is damaged in %s, which must be scored again.", store.folder, names)
        if not self.run.dry_run:
            world.on_main(lambda: store.note_damaged(damaged))
        return sorted({*absent, *damaged})

    def _restore(self, folder: Path, files: dict[str, bytes]) -> None:
        if not self.run.dry_run:
            restore(folder, files)

    def _other_rows(self) -> UsageError:
        return UsageError(
            f"{self.folder} was made for other rows. Give the same data, --data.seq_len and holdout as then, "
            "or a new --teacher.cache."
        )

    def summary(self) -> str:
        store = self._measured
        whole = sorted(set(store.parts) - set(self._lacking[store.folder]))
        parts = whole[:: max(1, len(whole) // 16)]
        answers = (store.read(part, 0, min(2**16, store.targets(part))) for part in parts)
        rest = np.concatenate([each["log_probs"][:, -1] for each in answers])
        covered = 1 - np.exp(rest.astype(np.float64)).mean()
        name = self.meta["name"] + (f" in {self.meta['quantize']}" if "quantize" in self.meta else "")
        return f"{name}, cached: its top {self.meta['top_k']} cover {covered:.1%} of the probability"

    def _load(self) -> Scorer:
        if self._scorer is None:
            if self.run.dry_run:
                raise UsageError(
                    "--dry_run writes nothing, and the teacher cache is not complete. Fill it first by running without "
                    "--dry_run, or drop --teacher.cache."
                )
            model = load_teacher(self.config, self.tokenizer, self.run, self._seq_len, deferred=True)
            self.world.on_main(lambda: record_loaded(model, self.config, self.meta, self.folder))
            precision = resolve_precision(self.run.precision, self.world)
            teacher = Runner(model, precision=precision, parallel=self.run.parallel, shard=self.config.shard)
            self._scorer = Scorer(teacher, self.meta["top_k"], self.meta["temperature"], self.vocabulary)
        return self._scorer

    def _store_for(self, name: str, digest: str, rows: Rows) -> AnswerStore:
        """The store for a set of rows. There is one training set, and any number of evaluation sets."""
        folder = self.folder / name

        def make() -> None:
            if not folder.exists():
                with _writing(folder):
                    make_folder(self.folder, self._access)
                    self._begin(folder, digest, rows)

        self.world.on_main(make)
        self.world.on_main(lambda: self._open(self.meta["temperature"]))  # Another run may have been the first here.
        return self._opened(folder, digest, rows)

    def _opened(self, folder: Path, digest: str, rows: Rows | None) -> AnswerStore:
        """A store that is there, checked. `rows` are those that it should answer, if they can still be had."""

        def open_on_main() -> AnswerStore:
            with reading(folder):
                counted = None if rows is None else partial(_counted, rows, digest)
                store = open_store(folder, self.meta, self.vocabulary, digest, counted)
            if store.index.digest != digest:
                raise self._other_rows()
            self._restore(folder, index_files(store.index))
            return store

        store = self.world.on_main(open_on_main)
        if folder not in self._lacking:
            self._lacking[folder] = self._check(store)
        return store

    def _begin(self, folder: Path, digest: str, rows: Rows) -> None:
        """Of runs that begin together, the first to finish a file or a folder decides what it holds."""
        remove_abandoned(self.folder)
        if not is_begun(self.folder):
            _save(self.folder / TEACHER, Description.of(self.meta).text)
        self._open(self.meta["temperature"])
        with drafting(folder, folder.exists) as draft:
            if draft is not None:
                Access.to_all([self._access, data_info(rows).access]).restrict(draft)
                for name, content in with_copies(index_files(_counted(rows, digest))).items():
                    (draft / name).write_bytes(content)
                publish(draft, folder)


def _counted(rows: Rows, digest: str) -> RowIndex:
    ends = np.zeros(len(rows) + 1, "<i8")
    for index in range(len(rows)):
        ends[index + 1] = ends[index] + (rows[index]["targets"] != IGNORE).sum()
        liveness.progress()
    return RowIndex(digest, max(1, len(rows) * PART_TARGETS // max(1, int(ends[-1])), len(rows) // MAX_PARTS), ends)


def _short_key(row: Row) -> bytes:
    liveness.progress()
    return hashlib.blake2b(row_bytes(row), digest_size=16).digest()


def _free_names(store: AnswerStore, parts: list[int]) -> None:
    """Of parts that are about to be scored. One that another run may read is never replaced."""
    remove_abandoned(store.folder)
    for part in set(parts) - set(store.absent()):
        if not store.is_whole(part):  # Another run may have just written it.
            with _writing(store.path(part)):
                store.path(part).unlink(missing_ok=True)
                store.checksums_path(part).unlink(missing_ok=True)
    store.note_damaged([])


def _save(path: Path, content: bytes) -> None:
    with _writing(path), whole_file(path, replaces=False) as draft:
        draft.write_bytes(content)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not (fault := disk_fault(error, path.parent)):
            raise
        raise UsageError(
            f"{path} cannot be written: {fault.cause}. {fault.advice}, and run again. Finished parts are kept."
        ) from None
