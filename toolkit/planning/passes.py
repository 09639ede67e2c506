"""Trace one micro-batch through the recipe's own task, forward and backward."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from toolkit.core.task import Task
from toolkit.data.rows import IGNORE, TEACHER_FIELDS
from toolkit.distributed.blocks import Recompute, checkpoint_activations
from toolkit.distributed.precision import DTYPES
from toolkit.distributed.team import Team
from toolkit.loaded_info import loaded_info
from toolkit.losses.head import padded_width
from toolkit.metrics.recorder import Recorder
from toolkit.models.lm import attention, experts
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.head import Head
from toolkit.models.lm.packing import Packing
from toolkit.models.lm.plain import is_plain
from toolkit.models.lm.slices import SlicedDecoder
from toolkit.models.trained_rows import is_plain_head
from toolkit.planning.kernels import kernels
from toolkit.planning.skeleton import Skeleton
from toolkit.planning.tracer import Tracer
from toolkit.tasks import CausalLM, Distillation, Seq2Seq


class Way(NamedTuple):
    """All that a pass's own tensors depend on."""

    rows: int
    recompute: Recompute
    gathers_in_bf16: bool
    tensor: int
    context: int


class Moment(NamedTuple):
    """Just after a tensor was made."""

    live: Counter[str]
    """Bytes by kind, without weights and finished gradients."""
    block: nn.Module | None
    """The one that is running, in the model or in a teacher."""
    is_backward: bool
    finished: int
    """How many weights have their gradients by now."""


class Trace(NamedTuple):
    moments: list[Moment]
    order: list[nn.Parameter]
    """In which the weights get their gradients."""


@dataclass
class Subject:
    """What is traced. A model that is not trained is a teacher, which fills its cache."""

    skeleton: Skeleton
    task: Task
    batch: Callable[[int], Any]
    precision: str
    on_cpu: bool
    frozen: list[Skeleton] = field(default_factory=list)
    extra: list[Skeleton] = field(default_factory=list)
    """Trained beside the model."""
    cached_top_k: int = 0
    trains: bool = True

    @property
    def skeletons(self) -> list[Skeleton]:
        return [self.skeleton, *self.extra, *self.frozen]


class _Timeline:
    """Where the pass is at each tick of the tracer's clock."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.blocks: dict[int, nn.Module | None] = {}
        self.teaching: dict[int, bool] = {}
        self.gradients: dict[int, nn.Parameter] = {}
        self.backward_from = math.inf

    def follow(self, original: nn.Module, block: nn.Module, skeleton: Skeleton) -> None:
        def enter(module: nn.Module, args: Any) -> None:
            if self.tracer.now < self.backward_from:
                skeleton.relay.output = None
                self._now_in(original)

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            if self.tracer.now < self.backward_from:
                self._now_in(None)
                skeleton.relay.output = None if block is last else output
                if isinstance(first := tree_leaves(output)[0], Tensor) and first.requires_grad:
                    first.register_hook(lambda gradient: self._now_in(original))

        last = next(reversed(skeleton.counts))
        block.register_forward_pre_hook(enter)
        block.register_forward_hook(leave)

    def _now_in(self, block: nn.Module | None) -> None:
        self.blocks[self.tracer.tick()] = block

    def on_gradient(self, original: nn.Parameter, is_in_block: bool, parameter: Tensor) -> None:
        parameter.grad = None
        self.gradients[self.tracer.tick()] = original
        if not is_in_block:
            self._now_in(None)

    def run(self, teacher: nn.Module, function: Callable[[Any], Any]) -> Any:
        self.teaching[self.tracer.tick()] = True
        with torch.no_grad():
            result = function(teacher)
        self.teaching[self.tracer.tick()] = False
        return result


class _Runner(NamedTuple):
    run: Callable[[Callable[[Any], Any]], Any]


def trace_pass(subject: Subject, way: Way, shapes: Mapping[nn.Parameter, list[int]]) -> Trace:
    """`shapes` has those of the weights that tensor parallel computes with in pieces."""
    tracer = Tracer()
    timeline, copies = _Timeline(tracer), dict[int, Any]()
    for skeleton in subject.skeletons:
        in_blocks = skeleton.block_of()
        for weight in skeleton.model.parameters():
            dtype = torch.bfloat16 if way.gathers_in_bf16 and weight.is_floating_point() else weight.dtype
            trained = weight.requires_grad and skeleton not in subject.frozen and subject.trains
            fake = nn.Parameter(tracer.weight(shapes.get(weight, list(weight.shape)), dtype), trained)
            if trained:
                fake.register_post_accumulate_grad_hook(partial(timeline.on_gradient, weight, weight in in_blocks))
            copies[id(weight)] = fake
    task, skeletons = copy.deepcopy((subject.task, subject.skeletons), copies)
    for original, skeleton in zip(subject.skeletons, skeletons, strict=True):
        skeleton.model.train(subject.trains and original not in subject.frozen)
        for original_block, block in zip(original.counts, skeleton.counts, strict=True):
            timeline.follow(original_block, block, skeleton)
        _take_shortcuts(task, skeleton.model, subject, way.context)
    model = skeletons[0].model
    if way.recompute and subject.trains:
        checkpoint_activations(model, way.recompute)
    if isinstance(task, Distillation) and isinstance(task.teacher, nn.Module):
        vars(task)["_runner"] = _Runner(partial(timeline.run, task.teacher))

    batch = _with_cached_answers(subject.batch(way.rows), subject.cached_top_k)
    with kernels(subject.on_cpu), Recorder().listening(), tracer, torch.set_grad_enabled(subject.trains):
        with _autocast(subject.precision):
            loss = task.loss(model, task.to_device(batch, torch.device("cpu")))
            loss = loss[0] if isinstance(loss, tuple) else loss
            end_of_forward = tracer.tick()
        timeline.backward_from = tracer.tick()
        if subject.trains:
            loss.backward()
    return Trace(list(_moments(subject, timeline, end_of_forward)), list(timeline.gradients.values()))


@contextmanager
def _autocast(precision: str) -> Iterator[None]:
    with torch.autocast("cpu", DTYPES[precision], enabled=precision != "fp32"):
        yield


def _take_shortcuts(task: Task, model: Any, subject: Subject, context: int) -> None:
    """Those that the checks at start-up choose for most models. The checks themselves need real values."""
    scoring = task.task if isinstance(task, Distillation) else task
    if is_plain(model) or not isinstance(model, transformers.PreTrainedModel):
        return
    has_experts = any(type(each).__name__.endswith("Experts") for each in model.modules())
    if has_experts and model.config.get_text_config()._experts_implementation in ("auto", "grouped_mm"):
        model.set_experts_implementation(experts.NAME)
    if not isinstance(scoring, CausalLM | Seq2Seq):
        return
    head = Head() if scoring.config.chunked and is_plain_head(model.get_output_embeddings()) else None
    if isinstance(scoring, Seq2Seq):
        scoring.heads[model] = head
        return
    packing = Packing.MASKED if scoring.config.packed else Packing.APART
    if "flash" in model.config._attn_implementation:
        model.config._attn_implementation = "sdpa"  # It keeps the same tensors as ours.
    elif loaded_info(model).attention_is_chosen or (subject.precision == "fp32" and not subject.on_cpu):
        scoring.decoders[model] = Decoder(packing, head, one_call=True)
        return
    if scoring.config.packed and _attends_by_document(model):
        model.set_attn_implementation(attention.NAME)
        packing = Packing.FLAT
        if context > 1:
            scoring.decoders[model] = SlicedDecoder(packing, head, team=Team(context))
            return
    scoring.decoders[model] = Decoder(packing, head, one_call=True)


def _attends_by_document(model: Any) -> bool:
    config = model.config.get_text_config()
    is_special = any(getattr(config, name, None) for name in ("attention_chunk_size", "attn_logit_softcapping"))
    return model.config._attn_implementation == "sdpa" and model._can_set_attn_implementation() and not is_special


def _with_cached_answers(batch: Any, top_k: int) -> Any:
    if not top_k:
        return batch
    targets = int((batch["targets"] != IGNORE).sum())
    ids, log_probs = torch.zeros(targets, top_k, dtype=torch.int32), torch.zeros(targets, top_k + 1).half()
    return {**batch, **dict(zip(TEACHER_FIELDS, (ids, log_probs, torch.zeros(targets)), strict=True))}


def _moments(subject: Subject, timeline: _Timeline, end_of_forward: int) -> Iterator[Moment]:
    """What a block keeps for the backward pass counts once for each block that it stands for."""
    tracer = timeline.tracer
    counts = {block: count for skeleton in subject.skeletons for block, count in skeleton.counts.items()}
    made = {each.made: each for each in tracer.allocations}
    vocabularies = _vocabularies(subject.skeleton.model, subject.on_cpu)
    freed: dict[int | None, tuple[str, int]] = {}
    live: Counter[str] = Counter()
    block, is_teaching, finished = None, False, 0
    for now in range(tracer.now + 1):
        block, is_teaching = timeline.blocks.get(now, block), timeline.teaching.get(now, is_teaching)
        finished += now in timeline.gradients
        if now in freed:
            kind, size = freed[now]
            live[kind] -= size
        if allocation := made.get(now):
            if is_teaching:
                kind = "teacher"
            elif allocation.origin == "cast weight":
                kind = "cast weights"
            else:
                kind = "head" if vocabularies.intersection(allocation.shape) else "activations"
            count, is_backward = counts[block] if block else 1, now > end_of_forward
            is_kept = not is_backward and (allocation.freed or math.inf) > end_of_forward
            size = allocation.size * (count if is_kept else 1)
            live[kind] += size
            freed[allocation.freed] = kind, size
            # The blocks between are no fuller than the first or the last. Untraced, autograd adds up in place.
            if not is_backward or (count == 1 and allocation.origin != "sum"):
                yield Moment(live.copy(), block, is_backward, finished)


def _vocabularies(model: nn.Module, on_cpu: bool) -> set[int]:
    """The width of the logits, also as the chunked head pads it."""
    head = model.get_output_embeddings() if isinstance(model, transformers.PreTrainedModel) else None
    return set() if head is None else {head.out_features, padded_width(head.out_features, on_cpu)}
