"""A teacher's top tokens for every target, computed once. docs/distillation.md describes the format."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from torch.utils.data import Subset
from tqdm import tqdm

from toolkit import migration
from toolkit.console import count, log, progress_bar, quietly
from toolkit.core.config import TrainConfig
from toolkit.data.prepared import Prepared
from toolkit.data.rows import IGNORE, collate_rows
from toolkit.distributed.device import explaining_memory
from toolkit.distributed.layout import Layout
from toolkit.distributed.world import join
from toolkit.errors import UsageError
from toolkit.files import Access, fingerprint, make_folder, whole_file, write_atomically
from toolkit.loaded_info import loaded_info
from toolkit.losses.divergences import TINY
from toolkit.losses.head import CrossEntropy, summed_loss
from toolkit.models.lm.checks import choose_decoder
from toolkit.models.lm.frozen import Frozen
from toolkit.models.students import TeacherConfig, load_teacher, teacher_files
from toolkit.models.teacher_answers import (
    AnswerStore,
    RowsWithAnswers,
    digest_of_rows,
    digest_of_training_rows,
    mapped,
    row_key,
)

FORMAT = 2
_LOCK = ".lock"
PART_TARGETS, MAX_PARTS = 2**14, 20_000  # A kill loses at most the part that each rank is working on.


class _CachedSet(NamedTuple):
    rows: Any
    store: AnswerStore
    right: np.ndarray | None = None
    """Where the store was filled for rows that now read otherwise: which of its answers hold. It is never added to."""

    def usable(self) -> list[int]:
        return [n for n in range(len(self.rows)) if self.right is None or self.right[n]]


class TeacherCache:
    """A teacher's stored answers. Every rank makes the same calls. The teacher is loaded only for missing ones."""

    def __init__(self, config: TeacherConfig, tokenizer: Any, temperature: float, run: TrainConfig) -> None:
        self.config, self.tokenizer, self.run, self.world = config, tokenizer, run, join()
        self.folder = Path(config.cache or "").expanduser()
        self.vocabulary = max(tokenizer.get_vocab().values()) + 1
        self._teacher: Frozen | None = None
        self._misread = False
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
        origin = getattr(data.train, "origin", None)
        self._access = origin.access if origin else Access()
        if not (self.folder / "teacher.json").exists():
            self._load()  # A teacher that does not fit must leave nothing behind.
        cached: list[_CachedSet] = []
        if self.meta["format"] == 1 and data.train is not None:
            data, cached = self._as_in_format_1(data)
        sets = {**({} if data.train is None else {"": data.train}), **data.evals}
        answered = {name: self._with_answers(name, rows, cached) for name, rows in sets.items()}
        stores = {str(each.store.folder): each.store for each in cached if each.right is None}
        sets = {str(each.store.folder): each.rows for each in cached}
        missing = self.world.on_main(lambda: {name: store.missing(self.entry) for name, store in stores.items()})
        if any(missing.values()):
            self._load()
            targets = sum(int(store.ends[-1]) for store in stores.values())
            size = tqdm.format_sizeof(targets * self.entry.itemsize, "B")
            log.info(
                "Caching the teacher's top %d for %s targets: %s in %s.",
                self.meta["top_k"],
                count(targets),
                size,
                self.folder,
            )
            for name, parts in missing.items():
                with explaining_memory("--micro_batch_size"):
                    self._fill(sets[name], stores[name], parts)
        self._teacher, self._measured = None, next(iter(stores.values()), cached[0].store)
        return data._replace(train=answered.pop("", None), evals=answered)

    def _as_in_format_1(self, data: Prepared) -> tuple[Prepared, list[_CachedSet]]:
        """The data to train on, and the sets of rows that such a cache has answers for.

        Those may be divided or read otherwise than today's. Examples keep today's form and are looked up one by one.
        Text is divided as the cache has it, since another cut would change all rows after it. Where it was misread,
        its rows are looked up one by one too.
        """
        if not (self.folder / "train/rows.json").exists():
            return data, []
        store, origin = AnswerStore(self.folder / "train"), getattr(data.train, "origin", None)
        then, is_text = data, getattr(data.train, "seq_len", None) is not None
        if origin and not (is_text and origin.holdouts.places):
            with quietly():
                then = origin.again(migration.BY_PLACE, **({} if is_text else {"special_tokens": True}))
        digest = migration.training_rows_digest(then.train.identity) if origin else digest_of_rows(then.train)
        right = None
        if store.meta["digest"] != digest:
            if is_text or not origin or (right := migration.rows_read_right(then.train, store.ends)) is None:
                raise self._other_rows()
            for part in store.missing(self.entry):
                right[store.rows(part)] = False
        if is_text:
            data = then
            if origin and then.train.origin.misread:
                then, self._misread = then.train.origin.misread(), True
        folders = [(rows, self.folder / f"eval-{digest_of_rows(rows)}") for rows in then.evals.values()]
        cached = [_CachedSet(then.train, store, right)]
        cached += [_CachedSet(rows, AnswerStore(each)) for rows, each in folders if (each / "rows.json").exists()]
        return data, cached

    def _with_answers(self, name: str, rows: Any, cached: list[_CachedSet]) -> RowsWithAnswers:
        """A set with its answers. Rows that no store has get a new one, which is added to `cached`."""
        if own := next((each.store for each in cached if each.rows is rows), None):
            return RowsWithAnswers(rows, [own])
        if self.meta["format"] > 1 or not cached or (hasattr(rows, "borders") and not self._misread):
            digest = digest_of_rows(rows) if name else digest_of_training_rows(rows)
            cached.append(_CachedSet(rows, self._store_for(f"eval-{digest}" if name else "train", digest, rows)))
            return RowsWithAnswers(rows, [cached[-1].store])
        known = {_short_key(each.rows[n]): (index, n) for index, each in enumerate(cached) for n in each.usable()}
        places = np.array([known.get(_short_key(rows[n]), (-1, 0)) for n in range(len(rows))])
        if len(new := np.flatnonzero(places[:, 0] < 0)):
            places[new] = np.stack([np.full(len(new), len(cached)), np.arange(len(new))], axis=1)
            digest = digest_of_rows(more := Subset(rows, new.tolist()))
            cached.append(_CachedSet(more, self._store_for(f"{'eval' if name else 'more'}-{digest}", digest, more)))
        return RowsWithAnswers(rows, [each.store for each in cached], places)

    def _other_rows(self) -> UsageError:
        return UsageError(
            f"{self.folder} was made for other rows. Give the same data, --data.seq_len and holdout as then, "
            "or a new --teacher.cache."
        )

    def summary(self) -> str:
        store = self._measured
        whole = sorted(set(store.parts) - set(store.missing(self.entry)))
        parts = whole[:: max(1, len(whole) // 16)]
        rest = np.concatenate(
            [mapped(store.path(part), store.meta["digest"])["log_probs"][: 2**16, -1] for part in parts]
        )
        covered = 1 - np.exp(rest.astype(np.float64)).mean()
        return f"{self.meta['name']}, cached: its top {self.meta['top_k']} cover {covered:.1%} of the probability"

    def _load(self) -> Frozen:
        if self._teacher is None:
            if self.run.dry_run:
                raise UsageError("--dry_run writes nothing, and the teacher cache is not complete. Try it without one.")
            if self.run.parallel.tensor > 1:
                raise UsageError("--parallel.tensor does not work with distillation. Drop it.")
            model = load_teacher(self.config, self.tokenizer, self.run, self._seq_len)
            self.world.on_main(lambda: self._know_loaded(model))
            self._teacher = Frozen(model, Layout(self.run.parallel, self.run.precision), self.config.shard)
            self._decoder = choose_decoder(self._teacher)[0]
        return self._teacher

    def _know_loaded(self, model: Any) -> None:
        """A name on the Hub may have come to mean other weights since the first answers."""
        identity = loaded_info(model).identity
        loaded = [identity["architecture"], identity["all first weights"]]
        if self.meta.setdefault("loaded", loaded) != loaded:
            raise UsageError(f"{self.folder} was made with another teacher of that name. Use a new --teacher.cache.")

    def _store_for(self, name: str, digest: str, rows: Any) -> AnswerStore:
        """The store for a set of rows. There is one training set, and any number of evaluation sets."""
        folder = self.folder / name

        def make() -> None:
            if not (folder / "rows.json").exists():
                make_folder(self.folder, self._access)
                with FileLock(self.folder / _LOCK):
                    self._begin(folder, digest, rows)

        self.world.on_main(make)
        self.world.on_main(lambda: self._open(self.meta["temperature"]))  # Another run may have been the first here.
        if (store := AnswerStore(folder)).meta["digest"] != digest:
            raise self._other_rows()
        return store

    def _begin(self, folder: Path, digest: str, rows: Any) -> None:
        if (self.folder / "teacher.json").exists():
            self._open(self.meta["temperature"])
        else:
            write_atomically(self.folder / "teacher.json", json.dumps(self.meta, indent=1))
        if (folder / "rows.json").exists():
            return
        make_folder(folder, Access.to_all([self._access, getattr(rows, "access", Access())]))
        counts = np.fromiter(
            ((rows[index]["targets"] != IGNORE).sum() for index in range(len(rows))), np.int64, len(rows)
        )
        _save(folder / "ends.npy", np.concatenate([[0], counts.cumsum()]))
        size = max(1, len(rows) * PART_TARGETS // max(1, int(counts.sum())), len(rows) // MAX_PARTS)
        write_atomically(folder / "rows.json", json.dumps({"digest": digest, "rows per part": size}))

    def _fill(self, rows: Any, store: AnswerStore, parts: list[int]) -> None:
        teacher, world = self._load(), self.world
        size = self.run.rows_per_pass or teacher.layout.share(self.run.batch_size)
        with progress_bar(total=len(parts), desc="teacher", unit="part", leave=False) as bar:
            for first in range(0, len(parts), world.size):
                turn = parts[first : first + world.size]
                mine = store.rows(turn[world.rank]) if world.rank < len(turn) else range(0)
                answers = []
                for at in range(0, max(len(store.rows(part)) for part in turn), size):
                    # A sharded teacher needs every rank in every pass.
                    if (indices := mine[at : at + size]) or teacher.layout.fsdp:
                        batch = collate_rows([rows[index] for index in indices or [0]])
                        answers += [self._answer(teacher, batch)][: len(indices)]
                if mine:
                    _save(store.path(turn[world.rank]), np.concatenate(answers))
                bar.update(len(turn))
        world.barrier()

    def _answer(self, teacher: Frozen, batch: dict[str, Tensor]) -> np.ndarray:
        wanted = batch["targets"] != IGNORE
        logits = teacher.run(lambda model: self._decoder(model, batch, wanted)[0].cast())
        keep = _TopTokens(batch["targets"][wanted].to(logits.states.device), self)
        summed_loss(logits, keep)
        answers = np.empty(len(keep.targets), self.entry)
        for name, values in (("ids", keep.ids), ("log_probs", keep.log_probs), ("loss", keep.losses)):
            answers[name] = values.cpu().numpy()
        if not np.isfinite(answers["log_probs"]).all():
            raise UsageError("The teacher's outputs are not finite. Try --precision bf16 or fp32.")
        return answers


class _TopTokens(CrossEntropy):
    def __init__(self, targets: Tensor, cache: TeacherCache) -> None:
        super().__init__(targets)
        self.k, self.temperature, self.vocabulary = cache.meta["top_k"], cache.meta["temperature"], cache.vocabulary
        self.ids, self.log_probs = (
            targets.new_empty(len(targets), self.k),
            self.losses.new_empty(len(targets), self.k + 1),
        )

    def __call__(self, logits: Tensor, rows: slice, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        log_probs = (logits[:, : self.vocabulary] / self.temperature).log_softmax(dim=1)
        top, self.ids[rows] = log_probs.topk(self.k, dim=1)
        rest = log_probs.exp_().scatter_(1, self.ids[rows], 0.0).sum(dim=1, keepdim=True).clamp(min=TINY)
        self.log_probs[rows] = torch.cat([top.clamp(min=-6e4), rest.log()], dim=1)
        return super().__call__(logits, rows, differentiate)


def _short_key(row: dict[str, Any]) -> bytes:
    return hashlib.blake2b(row_key(row), digest_size=16).digest()


def _save(path: Path, values: np.ndarray) -> None:
    try:
        with whole_file(path) as draft, draft.open("wb") as file:
            np.save(file, values)
    except OSError as error:
        raise UsageError(
            f"{path} cannot be written: {error}. Make room and run again; finished parts are kept."
        ) from None
