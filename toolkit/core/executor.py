"""Turn a rank's share of a step into micro-batches, and run them through the task, in step with the other ranks.

Training, evaluation and dry runs all go through this.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from operator import call, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from toolkit import seeds
from toolkit.core.clock import Clock
from toolkit.core.context import StepContext, computing_loss
from toolkit.core.engine import Engine
from toolkit.core.task import Task
from toolkit.errors import UsageError
from toolkit.loader.rows import MicroBatch, Row, Share
from toolkit.loader.splitter import Splitter
from toolkit.metrics.recorder import Recorder

Alter = Callable[[MicroBatch], Any]
"""Gives the batch to use in place of a micro-batch's own."""
Around = Callable[[Callable[[], Tensor]], Tensor]
"""Calls what computes the loss. It may end that early, and give something else."""


@dataclass
class Executor:
    """One micro-batch after another."""

    engine: Engine
    task: Task
    clock: Clock

    @property
    def least_passes(self) -> int:
        return self.engine.layout.sizes.least_passes

    def micro_batches(
        self, context: StepContext, share: Share, splitter: Splitter, recorder: Recorder, alter: Alter | None = None
    ) -> list[MicroBatch]:
        """Those that have weight, and fillers of weight zero where other ranks would wait for a pass."""
        if not splitter.collates:
            groups = self.prepare(context, share.rows, recorder)
            weighed = self._weigh(splitter.collate_groups(share.step, groups, self.task.padded_tokens), alter)
            return weighed + self._agreed_fillers(weighed)
        weighed = self._weigh(share.micro_batches, alter)
        if not splitter.has_peers or len(weighed) == share.passes:
            return weighed
        if weighed:
            batch = weighed[-1].batch
        else:
            spare = splitter.load([splitter.spare(share.step, share.dealt.spares, self.task.weight)], share.step)
            batch = alter(MicroBatch.filler(spare)) if alter else spare
        return weighed + [MicroBatch.filler(batch)] * (share.passes - len(weighed))

    def _agreed_fillers(self, weighed: list[MicroBatch]) -> list[MicroBatch]:
        """Where only the ranks know how many micro-batches they have. One that has none borrows a batch."""
        fewest, most, lender = self.engine.combine(len(weighed), _fewest_and_most)
        if fewest == most:
            return []
        spare = weighed[-1] if weighed else None
        if fewest == 0:
            lent = self.engine.combine(spare if self.engine.data_rank == lender else None, itemgetter(lender))
            spare = spare or lent
        return [MicroBatch.filler(spare.batch)] * (most - len(weighed)) if spare else []

    def prepare(self, context: StepContext, rows: list[Row], recorder: Recorder) -> list[list[Row]]:
        """The groups of rows that the task makes of this rank's."""
        if not self.task.prepares_steps:
            return [[row] for row in rows]
        self.engine.share_buffers()
        first_place = rows[0].place if rows else -1
        seed = seeds.derive(context.seed, context.step, "prepare", first_place)
        with seeds.seeded(seed, self.engine.device), recorder.listening(weight=None):
            prepared = self.task.prepare_step(context, rows)
        groups = [each if isinstance(each, list) else [each] for each in prepared or ()]
        if prepared is None or not all(isinstance(row, Row) for group in groups for row in group):
            raise UsageError("prepare_step must return a list of Row(place, data), or of lists of them.")
        return [group for group in groups if group]

    def _weigh(self, micro_batches: Sequence[MicroBatch], alter: Alter | None) -> list[MicroBatch]:
        weighed = []
        for micro_batch in micro_batches:
            batch = alter(micro_batch) if alter else micro_batch.batch
            if (weight := float(self.task.weight(batch))) > 0:
                weighed.append(replace(micro_batch, batch=batch, weight=weight))
        return weighed

    def forward_each(
        self, context: StepContext, micro_batches: Sequence[MicroBatch], recorder: Recorder, seed: int
    ) -> Iterator[tuple[MicroBatch, Tensor]]:
        """Yields each with its mean loss. What the task records and the metrics measure goes to `recorder`."""
        for micro_batch in micro_batches:
            yield micro_batch, self._forward(context, micro_batch, recorder, seed)

    def forward_backward(
        self, context: StepContext, micro_batches: Sequence[MicroBatch], total_weight: Tensor, recorder: Recorder
    ) -> Iterator[tuple[MicroBatch, Tensor]]:
        """Accumulate each loss's gradient by its share of the whole step's weight. Yields each with its loss."""
        seed = seeds.derive(context.seed, context.step)
        for number, micro_batch in enumerate(micro_batches, 1):
            with nullcontext() if number == len(micro_batches) else self.engine.accumulating():
                with self.clock("forward"):
                    loss = self._forward(context, micro_batch, recorder, seed)
                with self.clock("backward"):
                    self.engine.backward(self._weighted(loss, micro_batch, total_weight))
            yield micro_batch, loss.detach()

    def _weighted(self, loss: Tensor, micro_batch: MicroBatch, total_weight: Tensor) -> Tensor:
        """Gradients are averaged over data ranks, so multiply back to get the sum."""
        return loss * (micro_batch.weight * self.engine.data_size / total_weight).to(loss.dtype)

    def _forward(
        self, context: StepContext, micro_batch: MicroBatch, recorder: Recorder, seed: int, around: Around = call
    ) -> Tensor:
        seeds.reseed(seeds.derive(seed, *micro_batch.key), self.engine.device)
        outputs: dict[str, Any] = {"weight": micro_batch.weight}
        with recorder.listening(micro_batch.weight), computing_loss(context):
            batch = self.task.to_device(micro_batch.batch, self.engine.device)
            result = self.engine.run(lambda model: around(lambda: self._loss(model, batch, outputs)))
        if micro_batch.weight and "loss" in outputs:
            recorder.measure(outputs, micro_batch.places[0])
        return result

    def _loss(self, model: nn.Module, batch: Any, outputs: dict[str, Any]) -> Tensor:
        """The task's other outputs go into `outputs`, past the wrappers that would copy or trace them."""
        result = self.task.loss(model, batch)
        loss, extra = result if isinstance(result, tuple) else (result, {})
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise UsageError(f"The task must return its mean loss as a tensor of one value, and returned {found}.")
        outputs.update({name: value.detach() if isinstance(value, Tensor) else value for name, value in extra.items()})
        outputs.update(loss=loss.detach().reshape(()), batch=batch)
        return loss.sum(dtype=torch.promote_types(loss.dtype, torch.float32))  # Not a view, which FSDP2 warns of.


def _fewest_and_most(counts: list[int]) -> tuple[int, int, int]:
    """And the first data rank that has the most."""
    return min(counts), max(counts), counts.index(max(counts))
