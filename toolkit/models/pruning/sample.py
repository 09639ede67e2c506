"""A seeded sample of the training rows, and a model's loss on it.

Rows of one length run together, so no padding is measured, and no batch depends on the ranks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice, pairwise
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from toolkit import seeds
from toolkit.core.runner import Runner
from toolkit.data.prepared import Prepared
from toolkit.data.rows import IGNORE, TOKEN_FIELDS, Row, collate_rows, is_prompt_alone, make_row
from toolkit.devices import send
from toolkit.errors import UsageError
from toolkit.loader.bins import padded_batches
from toolkit.loader.data import data_info, indexed_length
from toolkit.loader.iterables import rewind, snapshot
from toolkit.loader.order import Epochs
from toolkit.losses.head import CrossEntropy, summed_loss
from toolkit.models.lm.checks import choose_head
from toolkit.models.lm.decoder import Decoder

T = TypeVar("T")
Batch = Mapping[str, Any]

LEAST_ROWS, LEAST_TOKENS = 32, 8192  # To rank by. Shapes are compared on half as much.
_MOST_ROWS = 4096
_BATCH_TOKENS = 2048


class Scorer(Protocol):
    """How one kind of model is run on rows."""

    def batches(self, rows: list[Row]) -> list[Batch]: ...

    def run(self, model: Any, batch: Batch) -> None:
        """The layers alone matter."""

    def losses(self, runner: Runner) -> Callable[[Any, Batch], Tensor]:
        """Gives each target's loss, for this model. The first that is asked for is the teacher."""


class CausalScorer:
    def batches(self, rows: list[Row]) -> list[Batch]:
        return [collate_rows(group) for group in _by_length([each for row in rows for each in _documents(row)])]

    def run(self, model: Any, batch: Batch) -> None:
        ids = send(batch["input_ids"], model.device)
        with model.get_output_embeddings().register_forward_pre_hook(lambda head, inputs: (inputs[0][:, :1],)):
            model(input_ids=ids, use_cache=False)

    def losses(self, runner: Runner) -> Callable[[Any, Batch], Tensor]:
        decoder = Decoder(head=choose_head(runner, wanted=True)[0], one_call=True)

        def of_batch(model: Any, batch: Batch) -> Tensor:
            wanted = batch["targets"] != IGNORE
            entropy = CrossEntropy(send(batch["targets"][wanted], runner.device))
            summed_loss(decoder(model, batch, wanted)[0], entropy)
            return entropy.losses

        return of_batch


class ClassScorer:
    """A row with no label is given the teacher's."""

    def __init__(self, collate: Callable[[list[Row]], Batch]) -> None:
        self._collate = collate

    def batches(self, rows: list[Row]) -> list[Batch]:
        return [self._collate(group) for group in _by_length([row for row in rows if row["label"] != IGNORE])]

    def run(self, model: Any, batch: Batch) -> Any:
        return model(**{name: send(value, model.device) for name, value in batch.items() if name != "labels"}).logits

    def losses(self, runner: Runner) -> Callable[[Any, Batch], Tensor]:
        def of_batch(model: Any, batch: Batch) -> Tensor:
            logits, labels = self.run(model, batch).float().cpu(), batch["labels"]
            labels.copy_(labels.where(labels >= 0, logits.argmax(dim=1)))
            return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

        return of_batch


def draw_rows(data: Prepared, seed: int) -> tuple[list[Row], list[Row]]:
    """Rows to rank by, and others to compare shapes on. Little data serves for both."""
    if isinstance(data.train, Iterator):
        raise UsageError("--student.size reads some training rows first, and these can be read only once. Use a list.")
    start = snapshot(data.train)
    rows = _in_seeded_order(data.train, seed)
    ranking = _enough(rows, LEAST_ROWS, LEAST_TOKENS)
    comparing = _enough(rows, LEAST_ROWS // 2, LEAST_TOKENS // 2)
    rewind(data.train, start)  # Or training would begin after these rows of a stream.
    return ranking, comparing if len(comparing) >= LEAST_ROWS // 2 else ranking + comparing


def _in_seeded_order(data: Any, seed: int) -> Iterator[Row]:
    """A mixture's sources come by their weights at the first step. A stream has its own order."""
    if not (length := indexed_length(data)):
        return islice(data, _MOST_ROWS)
    seed = seeds.derive(seed, "pruning")
    order = data_info(data).row_order(seed, shuffle=True) or Epochs(length, seed, shuffle=True)
    indices, _ = order.take({"epoch": 0, "offset": 0}, min(length, _MOST_ROWS), step=1)
    return (data[index] for index in indices.tolist())


def _enough(rows: Iterator[Row], least_rows: int, least_tokens: int) -> list[Row]:
    taken, tokens = [], 0
    for row in rows:
        if is_prompt_alone(row):  # It has no answer, so its own tokens are the targets.
            row = make_row(np.array(row["prompt"]), np.array([0]))
        taken.append(row)
        tokens += len(row["input_ids"])
        if len(taken) >= least_rows and tokens >= least_tokens:
            break
    return taken


def _documents(row: Row) -> Iterator[Row]:
    borders = sorted({0, *np.flatnonzero(np.asarray(row["position_ids"]) == 0).tolist(), len(row["input_ids"])})
    for start, stop in pairwise(borders):
        yield {name: row[name][start:stop] for name in TOKEN_FIELDS}


def _by_length(rows: list[Row]) -> Iterator[list[Row]]:
    alike = defaultdict(list)
    for row in rows:
        alike[len(row["input_ids"])].append(row)
    for _, group in sorted(alike.items()):
        yield from padded_batches(group, lambda row: len(row["input_ids"]), _BATCH_TOKENS)


def run_batches(runner: Runner, batches: list[Batch], function: Callable[..., T], bar: tqdm) -> Iterator[T]:
    """`function(model, batch)` for this rank's batches. Every rank calls it, and takes all that it yields."""
    for first in range(0, len(batches), runner.data_size):
        of_round = batches[first : first + runner.data_size]
        if runner.data_rank < len(of_round):
            yield runner.run(partial(function, batch=of_round[runner.data_rank]))
        elif runner.sharded:  # The others need this rank's shards.
            runner.run(partial(function, batch=batches[0]))
        bar.update(sum(batch["input_ids"].numel() for batch in of_round))
