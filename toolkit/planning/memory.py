"""Lay a traced pass over a layout: what each device holds when it is fullest."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from torch import nn

from toolkit.distributed.blocks import Recompute
from toolkit.distributed.layout import Sizes
from toolkit.model_info import PackedLayer
from toolkit.models.tensor_parallel import checked_plan
from toolkit.planning.optimizer import OptimizerNeeds
from toolkit.planning.passes import Moment, Subject, Trace, Way, trace_pass
from toolkit.planning.skeleton import Skeleton
from toolkit.planning.tracer import first_line

Memory = dict[str, float]
"""Bytes by kind."""


class Batch(NamedTuple):
    rows: int
    """In one pass."""
    accumulates: bool
    recompute: Recompute


class _Weight(NamedTuple):
    """One weight, after tensor parallel and before FSDP2."""

    block: nn.Module | None
    count: int
    """How many blocks have it."""
    values: float
    size: float
    gathered: float
    """Its bytes once FSDP2 has gathered it."""


@dataclass
class Estimator:
    subject: Subject
    optimizer: OptimizerNeeds
    whole: list[Skeleton] = field(default_factory=list)
    """The teachers that FSDP2 leaves whole."""
    failure: str = ""
    """Why the pass could not be traced, if so. Its own tensors are then left out."""
    _traces: dict[Way, Trace] = field(default_factory=dict)

    def peak(self, sizes: Sizes, batch: Batch | None) -> Memory:
        """Without a `batch`, only what stays between the steps."""
        placed = _Placed(self, sizes)
        candidates = [placed.at_the_update()]
        if batch:
            way = Way(batch.rows, batch.recompute, placed.gathers_in_bf16, sizes.tensor)
            candidates += placed.during(self._trace(way, placed), batch.accumulates)
        return max(candidates, key=lambda memory: sum(memory.values()))

    def state_size(self) -> float:
        """The optimizer's, over all ranks."""
        return _Placed(self, Sizes()).fixed["optimizer"]

    def _trace(self, way: Way, placed: "_Placed") -> Trace:
        if way not in self._traces and not self.failure:
            try:
                self._traces[way] = trace_pass(self.subject, way, placed.shapes)
            except Exception as error:  # A user's loss may fail in any way on tensors without values.
                self.failure = first_line(error)
        return self._traces.get(way, Trace([], []))


class _Placed:
    def __init__(self, estimator: Estimator, sizes: Sizes) -> None:
        self.sizes, self.subject, self.optimizer = sizes, estimator.subject, estimator.optimizer
        subject = self.subject
        self.gathers_in_bf16 = sizes.fsdp and subject.precision == "bf16"
        self.shapes: dict[nn.Parameter, list[int]] = {}
        self._pieces: dict[nn.Parameter, int] = {}
        if sizes.tensor > 1 and subject.trains:
            self._split(subject.skeleton.model)
        self.weights: dict[nn.Parameter, _Weight] = {}
        self.fixed: Counter[str] = Counter()
        self.units: Counter[nn.Module | None] = Counter()
        """The gathered bytes of each block."""
        self.teachers_blocks = {block for skeleton in subject.frozen for block in skeleton.counts}
        for skeleton in subject.skeletons:
            self._place(skeleton, is_sharded=sizes.fsdp and skeleton not in estimator.whole)
        self.trained = {each: self.weights[each] for each in self.optimizer.state}
        self.values = sum(each.values * each.count for each in self.trained.values())
        for parameter, weight in self.trained.items():
            pieces = self._pieces.get(parameter, 1) * sizes.shard
            self.fixed["optimizer"] += self.optimizer.state[parameter] * weight.count / pieces

    def _split(self, model: nn.Module) -> None:
        plan = {
            re.sub(r"\.\d+(?=\.|$)", ".*", name): style
            for name, style in checked_plan(model, self.sizes.tensor).items()
        }
        for name, parameter in model.named_parameters():
            style = plan.get(re.sub(r"\.\d+(?=\.)", ".*", name).rpartition(".")[0], "")
            dim = 1 if style.startswith("rowwise") else 0
            if "wise" in style and dim < parameter.ndim:
                self._pieces[parameter] = self.sizes.tensor
                if style in ("colwise", "rowwise"):  # The others take and give whole activations.
                    self.shapes[parameter] = list(parameter.shape)
                    self.shapes[parameter][dim] //= self.sizes.tensor

    def _place(self, skeleton: Skeleton, is_sharded: bool) -> None:
        block_of, is_teacher = skeleton.block_of(), skeleton in self.subject.frozen or not self.subject.trains
        kind = "teacher" if is_teacher else "weights"
        for parameter in skeleton.model.parameters():
            block, values = block_of.get(parameter), parameter.numel() / self._pieces.get(parameter, 1)
            size = values * parameter.element_size()
            gathered = 2 * values if self.gathers_in_bf16 and parameter.is_floating_point() else size
            weight = self.weights[parameter] = _Weight(
                block, skeleton.counts[block] if block else 1, values, size, gathered
            )
            self.fixed[kind] += weight.count * size / (self.sizes.shard if is_sharded else 1)
            if is_sharded:  # What is in no block stays gathered through the pass.
                self.units[block] += gathered
        self.fixed[kind] += sum(each.nbytes for each in skeleton.model.buffers())
        if packed := [each for each in skeleton.model.modules() if isinstance(each, PackedLayer)]:
            shapes = [shape for layer in packed for shape in layer.packed_shapes.values() if len(shape) == 2]
            width = 4 if self.subject.precision == "fp32" else 2
            largest = width * max(
                map(math.prod, shapes), default=0
            )  # Unpacked inside an operator, which is not traced.
            self.fixed["cast weights"] = max(self.fixed["cast weights"], largest)

    def at_the_update(self) -> Memory:
        optimizer, shard = self.optimizer, self.sizes.shard
        temporary = optimizer.per_value * self.values / shard + optimizer.largest / shard + optimizer.unsharded
        memory = {**self.fixed, "gradients": 4 * self.values / shard}
        return {**memory, "optimizer": self.fixed["optimizer"] + temporary}

    def during(self, trace: Trace, accumulates: bool) -> Iterator[Memory]:
        order = [self.weights[each] for each in trace.order]
        # FSDP2 reduces the gradients of what is in no block at the very end.
        stored = [
            0,
            *accumulate(4 * each.values * each.count * bool(each.block or not self.sizes.fsdp) for each in order),
        ]
        waiting = [0, *accumulate(0 if each.block else each.gathered for each in order)]
        trained_in: Counter[nn.Module | None] = Counter()
        for weight in self.trained.values():
            trained_in[weight.block] += weight.values
        for moment in trace.moments:
            memory: Counter[str] = self.fixed + moment.live
            gradients = 4 * self.values if accumulates or self.sizes.is_ddp else stored[moment.finished]
            memory["gradients"] = gradients / self.sizes.shard
            if self.sizes.fsdp:
                own = [each for each in order[: moment.finished] if moment.block and each.block is moment.block]
                unreduced = waiting[moment.finished] + sum(each.gathered for each in own)
                is_after_a_block = any(each.block not in (None, moment.block) for each in order[: moment.finished])
                reducing = 4 * max(values for block, values in trained_in.items() if block) if is_after_a_block else 0
                memory["gathered"] = self._gathered(moment) + unreduced + reducing
            yield memory
        if self.sizes.fsdp and trace.moments:
            yield from self._around_the_root(trained_in[None], waiting[-1], accumulates)

    def _gathered(self, moment: Moment) -> float:
        """A block's weights, and the buffer of the one before or of the next."""
        if moment.block is None:
            return self.units[None]
        return self.units[None] + 2 * self.units[moment.block]

    def _around_the_root(self, values: float, unreduced: float, accumulates: bool) -> Iterator[Memory]:
        gradients = 4 * self.values / self.sizes.shard
        own_share = 4 * values / self.sizes.shard
        yield {**self.fixed, "gradients": gradients * accumulates, "gathered": 2 * self.units[None]}
        before = gradients if accumulates else gradients - own_share
        copies = 2 if self.subject.on_cpu else 1  # Gloo reduces a copy.
        yield {
            **self.fixed,
            "gradients": before,
            "gathered": max(unreduced + 4 * values, copies * 4 * values + own_share),
        }
