"""Lay a traced pass over a layout: what each device holds when it is fullest."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn

from toolkit.distributed.blocks import Recompute
from toolkit.distributed.cuts import Cuts
from toolkit.distributed.layout import Sizes
from toolkit.distributed.precision import DTYPES
from toolkit.distributed.tables import whole_tables
from toolkit.model_info import PackedLayer
from toolkit.models.tensor_parallel import checked_plan
from toolkit.planning.optimizer import OptimizerNeeds
from toolkit.planning.passes import Subject, Trace, Way, trace_pass
from toolkit.planning.skeleton import Skeleton
from toolkit.planning.stages import Part, parts
from toolkit.planning.tracer import first_line

Memory = dict[str, float]
"""Bytes by kind."""


class Batch(NamedTuple):
    rows: int
    """In one pass."""
    accumulates: bool
    recompute: Recompute
    passes: int = 1
    tokens: int = 0
    """In one pass."""


class _Weight(NamedTuple):
    """One weight, after tensor parallel and before FSDP2."""

    block: nn.Module | None
    copies: float
    """How many of this process's blocks have it."""
    values: float
    gathered: float
    """Its bytes once FSDP2 has gathered it."""


@dataclass
class Estimator:
    subject: Subject
    optimizer: OptimizerNeeds
    whole: list[Skeleton] = field(default_factory=list)
    """The teachers that FSDP2 leaves whole."""
    cuts: Cuts | None = None
    """Of the job's pipeline."""
    failure: str = ""
    """Why the pass could not be traced, if so. Its own tensors are then left out."""
    _traces: dict[Way, Trace] = field(default_factory=dict)

    def peak(self, sizes: Sizes, batch: Batch | None) -> Memory:
        """Without a `batch`, only what stays between the steps."""
        candidates, passes = [], batch.passes if batch else 1
        for part in set(parts(self.cuts, sizes, passes)) if self.cuts and sizes.pipeline > 1 else [Part()]:
            placed = _Placed(self, sizes, part)
            candidates.append(placed.at_the_update())
            if batch:
                context = sizes.context if self.subject.trains else 1
                way = Way(batch.rows, batch.recompute, placed.gathers_in_bf16, sizes.tensor, context)
                during = placed.during(self._trace(way, placed), batch.accumulates)
                candidates += (memory | placed.buffers(batch.tokens) for memory in during)
        return max(candidates, key=lambda memory: sum(memory.values()))

    def state_size(self) -> float:
        """The optimizer's, over all ranks."""
        return _Placed(self, Sizes(), Part()).fixed["optimizer"]

    def _trace(self, way: Way, placed: "_Placed") -> Trace:
        if way not in self._traces and not self.failure:
            try:
                self._traces[way] = trace_pass(self.subject, way, placed.shapes)
            except Exception as error:  # A user's loss may fail in any way on tensors without values.
                self.failure = first_line(error)
        return self._traces.get(way, Trace([], []))


class _Placed:
    def __init__(self, estimator: Estimator, sizes: Sizes, part: Part) -> None:
        self.part = part
        self.sizes, self.subject, self.optimizer = sizes, estimator.subject, estimator.optimizer
        subject = self.subject
        self.gathers_in_bf16 = sizes.fsdp and subject.precision == "bf16"
        self.shapes: dict[nn.Parameter, list[int]] = {}
        self._pieces: dict[nn.Parameter, int] = {}
        if sizes.tensor > 1 and subject.trains:
            self._split(subject.skeleton.model)
        self.weights: dict[nn.Parameter, _Weight] = {}
        self.fixed: Memory = defaultdict(float)
        self.units: dict[nn.Module | None, float] = defaultdict(float)
        """The gathered bytes of each block."""
        for skeleton in subject.skeletons:
            self._place(skeleton, is_sharded=sizes.fsdp and skeleton not in estimator.whole)
        self.trained = {each: self.weights[each] for each in self.optimizer.state}
        self.values = sum(each.values * each.copies for each in self.trained.values())
        for parameter, weight in self.trained.items():
            pieces = self._pieces.get(parameter, 1) * sizes.shards
            self.fixed["optimizer"] += self.optimizer.state[parameter] * weight.copies / pieces

    def _split(self, model: nn.Module) -> None:
        styles = {_any_layer(name): style for name, style in checked_plan(model, self.sizes.tensor).items()}
        for name, parameter in model.named_parameters():
            style = styles.get(_any_layer(name.rpartition(".")[0]), "")
            dim = 1 if style.startswith("rowwise") else 0
            if "wise" in style and dim < parameter.ndim:
                self._pieces[parameter] = self.sizes.tensor
                if style in ("colwise", "rowwise"):  # The others take and give whole activations.
                    self.shapes[parameter] = list(parameter.shape)
                    self.shapes[parameter][dim] //= self.sizes.tensor

    def _place(self, skeleton: Skeleton, is_sharded: bool) -> None:
        model, block_of = skeleton.model, skeleton.block_of()
        is_teacher = skeleton in self.subject.frozen or not self.subject.trains
        kind = "teacher" if is_teacher else "weights"
        dtype = torch.bfloat16 if self.gathers_in_bf16 else torch.float32
        tables = {table.weight for table in whole_tables(model, not is_teacher, dtype)}
        for parameter in model.parameters():
            block, values = block_of.get(parameter), parameter.numel() / self._pieces.get(parameter, 1)
            size = values * parameter.element_size()
            copies = skeleton.counts[block] * self.part.blocks if block else float(self._holds(model, parameter))
            gathered = 2 * values if self.gathers_in_bf16 and parameter.is_floating_point() else size
            self.weights[parameter] = _Weight(block, copies, values, gathered)
            if is_sharded and parameter not in tables:
                self.fixed[kind] += copies * size / self.sizes.shards
                self.units[block] += gathered if copies else 0
            else:
                self.fixed[kind] += copies * size
        self.fixed[kind] += sum(each.nbytes for each in model.buffers())
        # A quantised matrix is unpacked inside an operator, which the trace does not see into.
        packed = [each for each in model.modules() if isinstance(each, PackedLayer)]
        matrices = [math.prod(shape) for layer in packed for shape in layer.packed_shapes.values() if len(shape) == 2]
        unpacked = max(matrices, default=0) * DTYPES[self.subject.precision].itemsize
        self.fixed["cast weights"] = max(self.fixed["cast weights"], unpacked)

    def _holds(self, model: Any, parameter: nn.Parameter) -> bool:
        """One that is in no block."""
        if self.part.is_first and self.part.is_last:
            return True
        in_embedding, in_head = (
            parameter in set(layer.parameters())
            for layer in (model.get_input_embeddings(), model.get_output_embeddings())
        )
        return (in_embedding and self.part.is_first) or (in_head and self.part.is_last) or not (in_embedding or in_head)

    def buffers(self, tokens: int) -> Memory:
        if not self.part.buffers:
            return {}
        embedding = self.subject.skeleton.model.get_input_embeddings().weight  # type: ignore[operator]
        size = embedding.shape[1] * (2 if self.gathers_in_bf16 else embedding.element_size())
        return {"between stages": self.part.buffers * size * tokens / self.sizes.context}

    def _live(self, live: Counter[str], kept: Counter[str]) -> Memory:
        """A stage keeps its share of what a whole pass does, for each pass in flight."""
        factor, own = self.part.blocks * self.part.in_flight, defaultdict[str, float](float, live)
        for kind in ("activations", "cast weights"):
            own[kind] += (factor - 1) * min(live[kind], kept[kind])
        return own if self.part.is_last else own | {"head": 0}

    def at_the_update(self) -> Memory:
        optimizer, shard = self.optimizer, self.sizes.shards
        temporary = optimizer.per_value * self.values / shard + optimizer.largest / shard + optimizer.unsharded
        return {**self.fixed, "gradients": 4 * self.values / shard, "optimizer": self.fixed["optimizer"] + temporary}

    def during(self, trace: Trace, accumulates: bool) -> Iterator[Memory]:
        order, sizes = [self.weights[each] for each in trace.order], self.sizes
        # FSDP2 reduces the gradients of what is in no block at the very end.
        reduced = (4 * each.values * each.copies if each.block or not sizes.fsdp else 0 for each in order)
        stored = [0, *accumulate(reduced)]
        trained_in: dict[nn.Module | None, float] = defaultdict(float)
        for weight in self.trained.values():
            trained_in[weight.block] += weight.values if weight.copies else 0
        reduced_at_once = 4 * max((values for block, values in trained_in.items() if block), default=0)
        kept = next((each.live for each in reversed(trace.moments) if not each.is_backward), Counter())
        for moment in trace.moments:
            live = self._live(moment.live, kept)
            memory = {kind: self.fixed.get(kind, 0) + live.get(kind, 0) for kind in (*self.fixed, *live)}
            gradients = 4 * self.values if accumulates or sizes.is_ddp else stored[moment.finished]
            memory["gradients"] = gradients / sizes.shards
            if sizes.fsdp:
                memory["gathered"] = self._gathered(moment.block, order[: moment.finished], reduced_at_once)
            yield memory
        if sizes.fsdp and trace.moments:
            yield from self._around_the_root(trained_in[None], accumulates)

    def _gathered(self, block: nn.Module | None, finished: list[_Weight], reduced_at_once: float) -> float:
        """FSDP2's whole tensors. What is in no block stays gathered, and a block has its neighbour's buffer too."""
        weights = self.units[None] + (2 * self.units[block] if block else 0)
        unreduced = sum(each.gathered for each in finished if each.copies and each.block in (None, block))
        is_reducing = any(each.block not in (None, block) for each in finished)
        return weights + unreduced + (reduced_at_once if is_reducing else 0)

    def _around_the_root(self, values: float, accumulates: bool) -> Iterator[Memory]:
        """When what is in no block is gathered, and when the gradients of its trained `values` are reduced."""
        gradients, own_share = 4 * self.values / self.sizes.shards, 4 * values / self.sizes.shards
        yield {**self.fixed, "gradients": gradients if accumulates else 0, "gathered": 2 * self.units[None]}
        unreduced = values * (2 if self.gathers_in_bf16 else 4)
        copies = 2 if self.subject.on_cpu else 1  # Gloo reduces a copy.
        buffers = max(unreduced + 4 * values, copies * 4 * values + own_share)
        yield {**self.fixed, "gradients": gradients if accumulates else gradients - own_share, "gathered": buffers}


def _any_layer(name: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)
