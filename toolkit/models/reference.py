"""The starting model's log-probability of each answer in a set of pairs, computed once and kept in the cache."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from toolkit import liveness
from toolkit.access import make_folder
from toolkit.checksums import checked_fields, with_checksum
from toolkit.console import log, plural, progress_bar
from toolkit.core.config import TrainConfig
from toolkit.core.engine import Engine
from toolkit.data.config import DataConfig
from toolkit.data.mixture import Mixture
from toolkit.data.prepared import Prepared
from toolkit.data.rows import Row
from toolkit.devices import send
from toolkit.distributed.deferred import sampled_digest
from toolkit.distributed.world import join
from toolkit.errors import UsageError
from toolkit.files import fingerprint, write_atomically
from toolkit.loaded_info import loaded_info
from toolkit.loader.bins import padded_batches
from toolkit.loader.data import data_info
from toolkit.model_info import model_info
from toolkit.side_channels import SideChannel

Batch = Mapping[str, Any]
LogProbs = Callable[..., Tensor]
"""Of a model and a `batch`."""
Scores = dict[int, float]
"""By the key of a row's tokens."""

EXPORT = "To start from a checkpoint, `toolkit export` it and give the folder as --model.name."
PART = 1024  # Pairs in a file. A kill loses at most so many.
BATCH_TOKENS = 4096  # With padding. Without gradients, that takes less memory than a step does.
_DRAWN = re.compile(r"\.lora_(A|embedding_B)\.")  # From the seed. They change nothing while their other halves are 0.


class ReferenceCache:
    """What `model` makes of each pair in `data` before it is trained. Every rank makes the same calls.

    The trained model itself scores the pairs that the cache lacks, before the first step and before a resume.
    """

    def __init__(self, model: nn.Module, data: Prepared, run: TrainConfig) -> None:
        if run.checkpoint.weights_only:
            raise UsageError(f"--checkpoint.weights_only would start from other weights than the reference. {EXPORT}")
        train = data.train.parts if isinstance(data.train, Mixture) else []
        self._sets: list[Any] = [*train, *data.evals.values()]
        if not self._sets or not all(data_info(rows).digest and "rejected" in rows[0] for rows in self._sets):
            raise UsageError("A ReferenceCache needs pairs, as Examples(config).prepare(Preferences(...)) gives them.")
        if run.eval.only:
            self._sets = list(data.evals.values())
        self._collate, self._is_dry = data.collate, run.dry_run and not run.eval.only
        self._folder = getattr(run, "data", DataConfig()).cache / "references"
        left_out = {*model_info(model).optional_weights, *filter(_DRAWN.search, dict(model.named_parameters()))}
        self.digest = join().on_main(lambda: sampled_digest(model, without=left_out))
        """Of the starting weights."""
        self._keys, self._scores = np.empty(0, np.int64), np.empty(0, np.float32)
        self._writing = SideChannel("Caching the reference's scores", unit="part")

    def fill(self, engine: Engine, log_probs: LogProbs) -> str:
        """Read or compute every score. The model must still have its first weights. Returns a line for the summary."""
        if self._is_dry:
            return "the starting model, which a dry run does not score"
        if len(self._keys) or not self._sets:  # For a second Trainer, the model is no longer the reference.
            return "the starting model"
        parts = [(rows, first) for rows in self._sets for first in range(0, len(rows), PART)]
        probes = {rows: list(self._score(engine, log_probs, [[rows[0]]]).values()) for rows in self._sets}
        total, keys, scores = sum(map(len, self._sets)), [], []
        computed, began = 0, time.perf_counter()
        with progress_bar(total=total, desc="reference", unit="pair", leave=False, delay=0.5) as bar:
            for rows, first in parts:
                numbers = range(first, min(first + PART, len(rows)))
                path, done = self._folder_of(engine, rows) / f"{first // PART}.json", bar.n + len(numbers)
                if not (part := engine.world.on_main(partial(_read, path, probes[rows]))):
                    if not computed:
                        log.info("Scoring the pairs with the starting model, which is the reference.")
                    own = _batches(rows[number] for number in numbers[engine.data_rank :: engine.data_size])
                    part = _joined(engine.gather(self._score(engine, log_probs, own, bar)))
                    engine.world.on_main(partial(self._write, path, rows, probes[rows], part))
                    computed += len(numbers)
                keys.append(np.fromiter(part, np.int64))
                scores.append(np.fromiter(part.values(), np.float32))
                bar.update(done - bar.n)
        self._keys, firsts = np.unique(np.concatenate(keys), return_index=True)
        self._scores = np.concatenate(scores)[firsts]
        how = [f"{plural(computed, 'pair')} scored in {time.perf_counter() - began:,.1f} s"] if computed else []
        if computed < total:
            how.append(f"{plural(total - computed, 'pair')} read from the cache")
        return f"the starting model: {', '.join(how)}"

    def scores(self, batch: Batch, own: Tensor) -> Tensor:
        """For each row of a batch. `own` has the trained model's, which in a dry run is the starting one."""
        if self._is_dry:
            return own.detach()
        keys = _keys(batch)
        places = np.searchsorted(self._keys, keys)
        if places.max() == len(self._keys) or (self._keys[places] != keys).any():
            raise UsageError(
                "The reference has not scored a row of this batch. Train on the data that the ReferenceCache was "
                "given, and let no hook change its tokens."
            )
        return send(torch.from_numpy(self._scores[places]), own.device)

    def _folder_of(self, engine: Engine, rows: Any) -> Path:
        model, info = engine.model, data_info(rows)
        weights = model_info(model).identity or self.digest
        types = str(engine.dtype), str(next(model.parameters()).dtype), loaded_info(model).quantization
        name = fingerprint(weights, types, info.digest, PART)
        return self._folder / (name if info.access.everyone else f"{name}-{os.getuid()}")

    def _score(self, engine: Engine, log_probs: LogProbs, batches: list[list[Row]], bar: tqdm | None = None) -> Scores:
        """Every rank calls it, with batches of its own."""
        fillers = max(engine.gather(len(batches))) - len(batches) if engine.sharded else 0
        scores: Scores = {}
        for rows in batches:
            batch = self._collate(rows)
            sums = engine.infer(partial(log_probs, batch=batch)).sum(dim=1)
            scores.update(zip(_keys(batch), sums.tolist(), strict=True))
            if bar is not None:
                bar.update(len(rows) * engine.data_size)
            liveness.progress()
        for _ in range(fillers):
            engine.infer(partial(log_probs, batch=self._collate([self._sets[0][0]])))
            liveness.progress()
        return scores

    def _write(self, path: Path, rows: Any, probe: list[float], part: Scores) -> None:
        def write() -> None:
            make_folder(path.parent, data_info(rows).access)
            write_atomically(path, with_checksum({"probe": probe, "keys": list(part), "scores": list(part.values())}))

        self._writing.attempt(write, loses=1)


def _read(path: Path, probe: list[float]) -> Scores | None:
    """None for a part that is absent or damaged, or that came from a model which scores the set's first pair otherwise.

    That shows what a name cannot: weights that were changed in memory, or other kernels.
    """
    try:
        fields = checked_fields(path.read_bytes())
    except OSError:
        return None
    if not fields or not np.allclose(fields["probe"], probe, rtol=1e-5, atol=1e-4):
        return None
    return dict(zip(fields["keys"], fields["scores"], strict=True))


def _batches(pairs: Iterable[Row]) -> list[list[Row]]:
    """Pairs of like length go together."""
    return padded_batches(sorted(pairs, key=_width), _width, BATCH_TOKENS // 2)


def _width(pair: Row) -> int:
    return max(len(pair["input_ids"]), len(pair["rejected"]["input_ids"]))


def _keys(batch: Batch) -> list[int]:
    rows = zip(batch["input_ids"].numpy(), batch["targets"].numpy(), batch["length"].tolist(), strict=True)
    digests = (hashlib.sha256(ids[:length].tobytes() + targets[:length].tobytes()) for ids, targets, length in rows)
    return [int.from_bytes(digest.digest()[:8], signed=True) for digest in digests]


def _joined(ranks: list[Scores]) -> Scores:
    joined = {key: score for scores in ranks for key, score in scores.items()}
    if not np.isfinite(list(joined.values())).all():
        raise UsageError("The starting model's log-probabilities are not finite. Try --precision bf16 or fp32.")
    return joined
