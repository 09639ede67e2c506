"""A teacher's top tokens for every target, computed once. docs/distillation.md describes the format."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset
from tqdm import tqdm

from toolkit import migration
from toolkit.console import count, log, progress_bar
from toolkit.core.config import TrainConfig
from toolkit.core.runner import Runner
from toolkit.data.prepared import Prepared
from toolkit.data.rows import IGNORE, Row, collate_rows
from toolkit.data.text.packing import WindowRows
from toolkit.devices import send
from toolkit.distributed.device import explaining_memory
from toolkit.distributed.world import join
from toolkit.drafts import drafting, publish, remove_abandoned
from toolkit.errors import UsageError
from toolkit.files import Access, fingerprint, make_folder, whole_file
from toolkit.loaded_info import loaded_info
from toolkit.loader.data import data_info
from toolkit.losses.divergences import TopTokens
from toolkit.losses.head import summed_loss
from toolkit.models.lm.checks import choose_decoder
from toolkit.models.students import TeacherConfig, load_teacher, teacher_files
from toolkit.models.teacher_answers import (
    AnswerStore,
    Rows,
    RowsWithAnswers,
    digest_of_rows,
    digest_of_training_rows,
    row_bytes,
)

FORMAT = 2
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
        self._teacher: Runner | None = None
        self._text_was_misread = False
        self.meta = self.world.on_main(lambda: self._open(temperature))
        self.identity = {"files": self.meta["teacher"], "top_k": self.meta["top_k"]}
        self.identity["all first weights"] = self.meta.get("teacher files")
        self.is_whole = self.meta["top_k"] >= self.vocabulary
        k, id_type = self.meta["top_k"], "<u2" if self.vocabulary <= 2**16 else "<u4"
        self.entry = np.dtype([("ids", id_type, (k,)), ("log_probs", "<f2", (k + 1,)), ("loss", "<f4")])

    def _open(self, temperature: float) -> dict[str, Any]:
        config, path = self.config, self.folder / "teacher.json"
        wanted = {
            "teacher": None,
            **(teacher_files(config.name) if config.name else {}),
            "tokenizer": fingerprint(self.tokenizer.get_vocab()),
            "temperature": temperature,
            "top_k": config.top_k and min(config.top_k, self.vocabulary),
        }
        if not path.exists():
            if not (config.name and config.top_k):
                raise UsageError(
                    f"{self.folder} holds no teacher cache. Make one with --teacher.name and --teacher.top_k."
                )
            is_taken = self.folder.is_file() or any(self.folder.glob("[!.]*"))
            if is_taken and not path.exists():  # Another run may have begun the cache since the first look.
                raise UsageError(f"--teacher.cache {self.folder} holds other files. Name a new or empty folder.")
            return {"format": FORMAT, "name": config.name, **wanted}
        meta = json.loads(path.read_bytes())
        if meta["format"] > FORMAT:
            raise UsageError(
                f"{self.folder} has teacher cache format {meta['format']}; this version reads {FORMAT}. Upgrade."
            )
        if config.name and not wanted["teacher"] and config.name != meta["name"]:
            wanted["teacher"] = config.name
        for key, value in wanted.items():
            if value and value != meta.get(key, value):
                key = key.removesuffix(" files")
                detail = {"teacher": meta["name"], "tokenizer": f"that of {meta['name']}"}.get(key, meta[key])
                raise UsageError(
                    f"{self.folder} was made with another {key} ({detail}). Use that, or a new --teacher.cache."
                )
        return meta

    def attach(self, data: Prepared, seq_len: int | None = None) -> Prepared:
        """The same rows with the teacher's answers, computing those that the cache lacks."""
        self._seq_len = seq_len
        if data.train is not None and not hasattr(data.train, "__len__"):
            raise UsageError(
                "A stream has no fixed rows to cache answers for. Drop --data.streaming or --teacher.cache."
            )
        origin = data_info(data.train).origin
        self._access = origin.access if origin else Access()
        if not (self.folder / "teacher.json").exists():
            self._load()  # A teacher that does not fit must leave nothing behind.
        cached: list[_CachedSet] = []
        if self.meta["format"] < FORMAT and data.train is not None and (self.folder / "train/rows.json").exists():
            data, cached = self._migrated(data)
        train = None if data.train is None else self._with_answers(data.train, cached, is_training=True)
        evals = {name: self._with_answers(rows, cached, is_training=False) for name, rows in data.evals.items()}
        to_complete = list({each.store.folder: each for each in cached if each.right is None}.values())
        self._complete(to_complete)
        self._teacher, self._measured = None, (to_complete or cached)[0].store
        return data._replace(train=train, evals=evals)

    def _migrated(self, data: Prepared) -> tuple[Prepared, list[_CachedSet]]:
        """The data to train on, and the sets of rows that an earlier format has answers for."""
        store = AnswerStore(self.folder / "train")
        if not (found := migration.cached_rows(data, store.digest, store.ends, digest_of_rows)):
            raise self._other_rows()
        if found.right is not None:
            for part in store.missing(self.entry):
                found.right[store.rows(part)] = False
        self._text_was_misread = found.text_was_misread
        cached = [_CachedSet(found.answered.train, store, found.right)]
        for rows in found.answered.evals.values():
            folder = self.folder / f"eval-{digest_of_rows(rows)}"
            if (folder / "rows.json").exists():
                cached.append(_CachedSet(rows, AnswerStore(folder)))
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
        missing = self.world.on_main(lambda: [self._missing(each.store) for each in sets])
        if not any(missing):
            return
        self._load()
        targets = sum(int(each.store.ends[-1]) for each in sets)
        size = tqdm.format_sizeof(targets * self.entry.itemsize, "B")
        top_k = self.meta["top_k"]
        log.info("Caching the teacher's top %d for %s targets: %s in %s.", top_k, count(targets), size, self.folder)
        for each, parts in zip(sets, missing, strict=True):
            with explaining_memory("--micro_batch_size"):
                self._fill(each.rows, each.store, parts)

    def _missing(self, store: AnswerStore) -> list[int]:
        """The parts to compute. Their names are then free, since a part that another run may read is never replaced."""
        parts = store.missing(self.entry)
        if parts and not self.run.dry_run:
            remove_abandoned(store.folder)
            there = [part for part in parts if store.path(part).exists()]
            for part in set(there).intersection(store.missing(self.entry)):  # Another run may have just written it.
                with _writing(store.path(part)):
                    store.path(part).unlink(missing_ok=True)
        return parts

    def _other_rows(self) -> UsageError:
        return UsageError(
            f"{self.folder} was made for other rows. Give the same data, --data.seq_len and holdout as then, "
            "or a new --teacher.cache."
        )

    def summary(self) -> str:
        store = self._measured
        whole = sorted(set(store.parts) - set(store.missing(self.entry)))
        parts = whole[:: max(1, len(whole) // 16)]
        rest = np.concatenate([store.read(part)["log_probs"][: 2**16, -1] for part in parts])
        covered = 1 - np.exp(rest.astype(np.float64)).mean()
        return f"{self.meta['name']}, cached: its top {self.meta['top_k']} cover {covered:.1%} of the probability"

    def _load(self) -> Runner:
        if self._teacher is None:
            if self.run.dry_run:
                raise UsageError("--dry_run writes nothing, and the teacher cache is not complete. Try it without one.")
            model = load_teacher(self.config, self.tokenizer, self.run, self._seq_len)
            self.world.on_main(lambda: self._know_loaded(model))
            run = self.run
            self._teacher = Runner(model, precision=run.precision, parallel=run.parallel, shard=self.config.shard)
            self._decoder, _ = choose_decoder(self._teacher)
        return self._teacher

    def _know_loaded(self, model: Any) -> None:
        """A name on the Hub may have come to mean other weights since the first answers."""
        identity = loaded_info(model).identity
        loaded = [identity["architecture"], identity["all first weights"]]
        if self.meta.setdefault("loaded", loaded) != loaded:
            raise UsageError(f"{self.folder} was made with another teacher of that name. Use a new --teacher.cache.")

    def _store_for(self, name: str, digest: str, rows: Rows) -> AnswerStore:
        """The store for a set of rows. There is one training set, and any number of evaluation sets."""
        folder = self.folder / name

        def make() -> None:
            if not (folder / "rows.json").exists():
                make_folder(self.folder, self._access)
                self._begin(folder, digest, rows)

        self.world.on_main(make)
        self.world.on_main(lambda: self._open(self.meta["temperature"]))  # Another run may have been the first here.
        if (store := AnswerStore(folder)).digest != digest:
            raise self._other_rows()
        return store

    def _begin(self, folder: Path, digest: str, rows: Rows) -> None:
        """Of runs that begin together, the first to finish a file or a folder decides what it holds."""
        remove_abandoned(self.folder)
        with whole_file(self.folder / "teacher.json", replaces=False) as file:
            file.write_text(json.dumps(self.meta, indent=1), encoding="utf-8")
        self._open(self.meta["temperature"])
        with drafting(folder, (folder / "rows.json").exists) as draft:
            if draft is None:
                return
            Access.to_all([self._access, data_info(rows).access]).restrict(draft)
            counts = np.fromiter(
                ((rows[index]["targets"] != IGNORE).sum() for index in range(len(rows))), np.int64, len(rows)
            )
            _save(draft / "ends.npy", np.concatenate([[0], counts.cumsum()]))
            size = max(1, len(rows) * PART_TARGETS // max(1, int(counts.sum())), len(rows) // MAX_PARTS)
            (draft / "rows.json").write_text(json.dumps({"digest": digest, "rows per part": size}))
            if not publish(draft, folder) and not (folder / "rows.json").exists():
                for name in ("ends.npy", "rows.json"):  # The folder has lost that file, or never got it.
                    (draft / name).replace(folder / name)

    def _fill(self, rows: Rows, store: AnswerStore, parts: list[int]) -> None:
        """In rounds, where each rank answers one part."""
        teacher, world = self._load(), self.world
        size = self.run.rows_per_pass or math.ceil(self.run.batch_size / teacher.data_size)
        with progress_bar(total=len(parts), desc="teacher", unit="part", leave=False) as bar:
            for first in range(0, len(parts), world.size):
                of_round = parts[first : first + world.size]
                mine = store.rows(of_round[world.rank]) if world.rank < len(of_round) else range(0)
                answers = []
                for start in range(0, max(len(store.rows(part)) for part in of_round), size):
                    if indices := mine[start : start + size]:
                        answers.append(self._answer(teacher, [rows[index] for index in indices]))
                    elif teacher.sharded:  # It needs every rank in every call.
                        self._answer(teacher, [rows[0]])
                if mine:
                    _save(store.path(of_round[world.rank]), np.concatenate(answers))
                bar.update(len(of_round))
        world.barrier()

    def _answer(self, teacher: Runner, rows: list[Row]) -> np.ndarray:
        batch = collate_rows(rows)
        wanted = batch["targets"] != IGNORE
        targets = send(batch["targets"][wanted], teacher.device)
        top = TopTokens(targets, self.meta["top_k"], self.meta["temperature"], self.vocabulary)
        teacher.run(lambda model: summed_loss(self._decoder(model, batch, wanted)[0], top))
        answers = np.empty(len(targets), self.entry)
        for name, values in (("ids", top.ids), ("log_probs", top.log_probs), ("loss", top.losses)):
            answers[name] = values.cpu().numpy()
        if not np.isfinite(answers["log_probs"]).all():
            raise UsageError("The teacher's outputs are not finite. Try --precision bf16 or fp32.")
        return answers


def _short_key(row: Row) -> bytes:
    return hashlib.blake2b(row_bytes(row), digest_size=16).digest()


def _save(path: Path, values: np.ndarray) -> None:
    with _writing(path), whole_file(path, replaces=False) as draft, draft.open("wb") as file:
        np.save(file, values)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"{path} cannot be written: {error}. Make room and run again; finished parts are kept."
        ) from None
