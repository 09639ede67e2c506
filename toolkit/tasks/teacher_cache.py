"""A teacher's top tokens for every target, computed once. docs/distillation.md describes the format."""

import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from toolkit.console import count, log, progress_bar
from toolkit.core.config import TrainConfig
from toolkit.core.parallel.layout import Layout
from toolkit.core.parallel.world import join
from toolkit.core.passes import explaining_memory
from toolkit.data.prepared import Prepared
from toolkit.data.rows import IGNORE, collate_rows
from toolkit.errors import UsageError
from toolkit.files import fingerprint, whole_file, write_atomically
from toolkit.models.students import TeacherConfig, load_teacher, teacher_files
from toolkit.tasks.causal_lm import CausalLM
from toolkit.tasks.distillation import Frozen
from toolkit.tasks.divergences import TINY
from toolkit.tasks.head import CrossEntropy, summed_loss

FORMAT = 1
PART_TARGETS, MAX_PARTS = 2**14, 20_000  # A kill loses at most the part that each rank is working on.


class Shelf:
    """The answers for one set of rows, in parts that each appear whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.meta = folder, json.loads((folder / "rows.json").read_bytes())
        self.size, self.ends = self.meta["rows per part"], np.load(folder / "ends.npy", mmap_mode="r")
        self.parts = range(-(-(len(self.ends) - 1) // self.size))

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, (self.folder,)

    def path(self, part: int) -> Path:
        return self.folder / f"part-{part:06d}.npy"

    def rows(self, part: int) -> range:
        return range(part * self.size, min((part + 1) * self.size, len(self.ends) - 1))

    def missing(self, entry: np.dtype) -> list[int]:
        sizes = {path.name: path.stat().st_size for path in self.folder.glob("part-*.npy")}
        needed = (int(self.ends[self.rows(part).stop] - self.ends[self.rows(part).start]) for part in self.parts)
        return [
            p
            for p, n in zip(self.parts, needed, strict=True)
            if sizes.get(self.path(p).name, 0) < 128 + n * entry.itemsize
        ]

    def __getitem__(self, row: int) -> np.ndarray:
        first = self.ends[row // self.size * self.size]
        return _mapped(self.path(row // self.size), self.meta["digest"])[
            self.ends[row] - first : self.ends[row + 1] - first
        ]


@lru_cache(maxsize=256)
def _mapped(path: Path, digest: str) -> np.ndarray:
    return np.load(path, mmap_mode="r")


class TaughtRows:
    """Rows with the teacher's answers. In all else it is the data that it wraps."""

    def __init__(self, data: Any, shelf: Shelf) -> None:
        self.data, self.shelf = data, shelf

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "data":
            raise AttributeError(name)
        return getattr(self.data, name)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row, answers = self.data[index], self.shelf[index]
        taught = {"teacher_log_probs": answers["log_probs"], "teacher_losses": answers["loss"]}
        return {**row, **taught, "teacher_ids": answers["ids"].astype(np.int32)}

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return [self[index] for index in indices]


class TeacherCache:
    """A teacher's stored answers. Every rank makes the same calls. The teacher is loaded only for missing ones."""

    def __init__(self, config: TeacherConfig, tokenizer: Any, temperature: float, run: TrainConfig) -> None:
        self.config, self.tokenizer, self.run, self.world = config, tokenizer, run, join()
        self.folder = Path(config.cache or "").expanduser()
        self.vocabulary = max(tokenizer.get_vocab().values()) + 1
        self._teacher: Frozen | None = None
        self.meta = self.world.on_main(lambda: self._open(temperature))
        self.identity = {"files": self.meta["teacher"], "top_k": self.meta["top_k"]}
        k, id_type = self.meta["top_k"], "<u2" if self.vocabulary <= 2**16 else "<u4"
        self.entry = np.dtype([("ids", id_type, (k,)), ("log_probs", "<f2", (k + 1,)), ("loss", "<f4")])

    def _open(self, temperature: float) -> dict[str, Any]:
        config, path = self.config, self.folder / "teacher.json"
        wanted = {
            "teacher": config.name and teacher_files(config.name),
            "tokenizer": fingerprint(self.tokenizer.get_vocab()),
            "temperature": temperature,
            "top_k": config.top_k and min(config.top_k, self.vocabulary),
        }
        if not path.exists():
            if not (config.name and config.top_k):
                raise UsageError(
                    f"{self.folder} holds no teacher cache. Make one with --teacher.name and --teacher.top_k."
                )
            if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.iterdir())):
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
            if value and value != meta[key]:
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
        sets = {**({} if data.train is None else {"": data.train}), **data.evals}
        if not (self.folder / "teacher.json").exists():
            self._load()  # A teacher that does not fit must leave nothing behind.
        folders = {name: self.world.on_main(lambda: self._shelve(name, rows)) for name, rows in sets.items()}  # noqa: B023
        shelves = {name: Shelf(folder) for name, folder in folders.items()}
        missing = self.world.on_main(lambda: {name: shelf.missing(self.entry) for name, shelf in shelves.items()})
        if any(missing.values()):
            self._load()
            targets = sum(int(shelf.ends[-1]) for shelf in shelves.values())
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
                    self._fill(sets[name], shelves[name], parts)
        self._teacher, self._measured = None, next(iter(shelves.values()))
        taught = {name: TaughtRows(rows, shelves[name]) for name, rows in sets.items()}
        return data._replace(train=taught.pop("", None), evals=taught)

    def summary(self) -> str:
        shelf = self._measured
        parts = shelf.parts[:: max(1, len(shelf.parts) // 16)]
        rest = np.concatenate(
            [_mapped(shelf.path(part), shelf.meta["digest"])["log_probs"][: 2**16, -1] for part in parts]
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
            self._teacher = Frozen(model, CausalLM(), Layout(self.run.parallel, self.run.precision), self.config.shard)
        return self._teacher

    def _shelve(self, name: str, rows: Any) -> Path:
        """The folder for a set of rows. There is one training set, and any number of evaluation sets."""
        digest = _digest(rows)
        folder = self.folder / (f"eval-{digest}" if name else "train")
        if (folder / "rows.json").exists():
            if Shelf(folder).meta["digest"] != digest:
                raise UsageError(
                    f"{self.folder} was made for other rows. Give the same data, --data.seq_len and holdout as then, "
                    "or a new --teacher.cache."
                )
            return folder
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / "teacher.json", json.dumps(self.meta, indent=1))
        folder.mkdir(exist_ok=True)
        counts = np.fromiter(
            ((rows[index]["targets"] != IGNORE).sum() for index in range(len(rows))), np.int64, len(rows)
        )
        _save(folder / "ends.npy", np.concatenate([[0], counts.cumsum()]))
        size = max(1, len(rows) * PART_TARGETS // max(1, int(counts.sum())), len(rows) // MAX_PARTS)
        write_atomically(folder / "rows.json", json.dumps({"digest": digest, "rows per part": size}))
        return folder

    def _fill(self, rows: Any, shelf: Shelf, parts: list[int]) -> None:
        teacher, world = self._load(), self.world
        size = self.run.rows_per_pass or teacher.layout.share(self.run.batch_size)
        with progress_bar(total=len(parts), desc="teacher", unit="part", leave=False) as bar:
            for first in range(0, len(parts), world.size):
                turn = parts[first : first + world.size]
                mine = shelf.rows(turn[world.rank]) if world.rank < len(turn) else range(0)
                answers = []
                for at in range(0, max(len(shelf.rows(part)) for part in turn), size):
                    # A sharded teacher needs every rank in every pass.
                    if (indices := mine[at : at + size]) or teacher.layout.fsdp:
                        batch = collate_rows([rows[index] for index in indices or [0]])
                        answers += [self._answer(teacher, batch)][: len(indices)]
                if mine:
                    _save(shelf.path(turn[world.rank]), np.concatenate(answers))
                bar.update(len(turn))
                if bar.disable and (first + len(turn)) * 10 // len(parts) > first * 10 // len(parts):
                    log.info("teacher: %d of %d parts", first + len(turn), len(parts))
        world.barrier()

    def _answer(self, teacher: Frozen, batch: dict[str, Tensor]) -> np.ndarray:
        logits = teacher.logits(batch)
        keep = _Keeping(batch["targets"][batch["targets"] != IGNORE].to(logits.states.device), self)
        summed_loss(logits, keep)
        answers = np.empty(len(keep.targets), self.entry)
        for name, values in (("ids", keep.ids), ("log_probs", keep.log_probs), ("loss", keep.losses)):
            answers[name] = values.cpu().numpy()
        if not np.isfinite(answers["log_probs"]).all():
            raise UsageError("The teacher's outputs are not finite. Try --precision bf16 or fp32.")
        return answers


class _Keeping(CrossEntropy):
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


def _digest(rows: Any) -> str:
    if hasattr(rows, "identity"):  # Weights choose among the rows, and do not change them.
        return fingerprint({key: value for key, value in rows.identity.items() if key != "weighted"})
    digest = hashlib.sha256()
    for index in range(len(rows)):
        digest.update(
            b"".join(np.asarray(rows[index][key]).tobytes() for key in ("input_ids", "targets", "position_ids"))
        )
    return digest.hexdigest()[:24]


def _save(path: Path, values: np.ndarray) -> None:
    try:
        with whole_file(path) as draft, draft.open("wb") as file:
            np.save(file, values)
    except OSError as error:
        raise UsageError(
            f"{path} cannot be written: {error}. Make room and run again; finished parts are kept."
        ) from None
