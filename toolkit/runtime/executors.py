"""The executors of layouts in which several processes work on the same rows, each on a part of the computation."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from toolkit import seeds
from toolkit.core.clock import Clock
from toolkit.core.context import StepContext
from toolkit.core.engine import Engine
from toolkit.core.executor import Alter, Executor
from toolkit.core.task import Task
from toolkit.distributed.cuts import run_stage
from toolkit.distributed.pipeline import Pipeline
from toolkit.errors import UsageError
from toolkit.loader.digests import rows_digest
from toolkit.loader.rows import MicroBatch, Share
from toolkit.loader.splitter import Splitter
from toolkit.metrics.recorder import Recorder


def choose_executor(engine: Engine, task: Task, clock: Clock) -> Executor:
    if pipeline := engine.layout.pipeline:
        return PipelineExecutor(engine, task, clock, pipeline)
    return PeersExecutor(engine, task, clock) if engine.context.size > 1 else Executor(engine, task, clock)


class PeersExecutor(Executor):
    """Each process loads the rows by itself. Were they to differ, its part would belong to another's tokens."""

    def micro_batches(
        self, context: StepContext, share: Share, splitter: Splitter, recorder: Recorder, alter: Alter | None = None
    ) -> list[MicroBatch]:
        micro_batches = super().micro_batches(context, share, splitter, recorder, alter)
        peers = self.engine.layout.mesh.peers
        own = int(rows_digest((each.batch for each in micro_batches), floats=False)[:12] or "0", 16)
        if int(peers.add_up(torch.tensor(own))) != own * peers.size:
            raise UsageError(
                "Processes that share rows have made different batches of them. Let the data, collate, hooks and "
                "prepare_step draw only from the global generators of torch, NumPy and Python, which are seeded alike."
            )
        return micro_batches


@dataclass
class PipelineExecutor(PeersExecutor):
    """All of a step's micro-batches at once. The last stage runs the loss, and so has what the metrics measure."""

    pipeline: Pipeline

    def forward_each(
        self, context: StepContext, micro_batches: Sequence[MicroBatch], recorder: Recorder, seed: int
    ) -> Iterator[tuple[MicroBatch, Tensor]]:
        yield from zip(micro_batches, self._run(context, micro_batches, recorder, seed, None), strict=True)

    def forward_backward(
        self, context: StepContext, micro_batches: Sequence[MicroBatch], total_weight: Tensor, recorder: Recorder
    ) -> Iterator[tuple[MicroBatch, Tensor]]:
        seed, seconds = seeds.derive(context.seed, context.step), self.clock.seconds
        forward_before = seconds["forward"]
        with self.engine.accumulating(), self.clock("backward"):
            losses = self._run(context, micro_batches, recorder, seed, total_weight)
        seconds["backward"] -= seconds["forward"] - forward_before  # It keeps the waiting for other stages.
        self._record_waste(micro_batches, recorder)
        for micro_batch, loss in zip(micro_batches, losses, strict=True):
            self.engine.count_loss(self._weighted(loss, micro_batch, total_weight))
            yield micro_batch, loss

    def _run(
        self,
        context: StepContext,
        micro_batches: Sequence[MicroBatch],
        recorder: Recorder,
        seed: int,
        total_weight: Tensor | None,
    ) -> Tensor:
        """Each micro-batch's loss, on every stage. With a `total_weight`, backward too."""
        engine, cuts = self.engine, self.pipeline.cuts
        losses = torch.zeros(len(micro_batches), device=engine.device)
        own = recorder if self.pipeline.is_last else Recorder()

        def run_pass(stage: int, number: int, received: Tensor | None) -> Tensor:
            micro_batch, around = micro_batches[number], partial(run_stage, engine.model, cuts, stage, received)
            with nullcontext() if total_weight is None else self.clock("forward"):
                output = self._forward(context, micro_batch, own, seeds.derive(seed, stage), around)
            if stage < cuts.count - 1:
                return output
            losses[number] = output.detach()
            return output if total_weight is None else engine.scaled(self._weighted(output, micro_batch, total_weight))

        if micro_batches:
            self.pipeline.run(run_pass, len(micro_batches), max(map(self._tokens, micro_batches)))
            self.pipeline.from_last(losses)
            self._join_records(own, recorder)
        return losses

    def _join_records(self, own: Recorder, recorder: Recorder) -> None:
        """The last stage takes over what a module or its hook has recorded on an earlier one."""
        mesh = self.engine.layout.mesh
        sends = own is not recorder and mesh.is_first_in_stage and bool(own.totals)
        if mesh.peers.add_up(torch.tensor(int(sends))):
            for totals in mesh.peers.gather(own.on_host() if sends else {}):
                recorder.absorb_from_host(totals)

    def _tokens(self, micro_batch: MicroBatch) -> int:
        """At most so many go from one stage to the next, on this process."""
        return math.ceil(sum(self.task.padded_tokens(micro_batch.batch)) / self.engine.context.size)

    def _record_waste(self, micro_batches: Sequence[MicroBatch], recorder: Recorder) -> None:
        if micro_batches and (shape := self.pipeline.shape):
            real = [each for each in micro_batches if each.weight]
            used = sum(map(self._tokens, real)) / (shape.passes * shape.tokens)
            recorder.record("speed/pipeline_padding", 1 - used)
            recorder.record("speed/pipeline_fillers", 1 - len(real) / shape.passes)
