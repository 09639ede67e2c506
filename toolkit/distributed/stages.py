"""The stages that put a model on its devices, in their one order.

build, adapt    `load_model` and `add_lora`, or the user's own code
cut             into a pipeline's stages, of which a process keeps its own
split           each layer over the tensor dimension
recompute       activation checkpointing
compile
shard           DDP or FSDP2, around the root
fill            each rank's pieces; a model that is not split is filled first, since DDP wraps only real weights
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import get_mixed_precision_context_manager
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from toolkit import liveness
from toolkit.console import log
from toolkit.distributed import internals, weightless
from toolkit.distributed.blocks import Recompute, blocks, checkpoint_activations, compile_model
from toolkit.distributed.buckets import wrap_with_one_copy
from toolkit.distributed.cpu_gather import gather_in_place
from toolkit.distributed.cuts import Cuts, keep_stages
from toolkit.distributed.deferred import fill_whole
from toolkit.distributed.features import Feature, require
from toolkit.distributed.filling import TakenWeights, copy_from_main
from toolkit.distributed.layout import Layout
from toolkit.distributed.pipeline import Pipeline
from toolkit.distributed.process import return_freed_memory
from toolkit.distributed.tables import hidden, whole_tables
from toolkit.errors import UsageError
from toolkit.model_info import is_staged, note_whole

Split = Callable[[Any, DeviceMesh], None]
Cut = Callable[[Any, int, torch.device], Cuts]
"""Of a copy of the model without weights, the number of a pipeline's stages, and a device to try them on."""


class Root(nn.Module):
    """What DDP and FSDP2 wrap: the model, and what is trained beside it. Any function of them runs with hooks live."""

    def __init__(self, model: nn.Module, extra: Mapping[str, nn.Module], accelerator: Accelerator) -> None:
        super().__init__()
        self.model, self.extra = model, nn.ModuleDict(extra)
        self._is_on_cpu = accelerator.device.type == "cpu"  # Only there does waiting leave a thread idle.
        # Taken now: `accelerator.autocast()` would follow the precision of whichever Accelerator was made last.
        self._autocast = get_mixed_precision_context_manager(accelerator.native_amp, accelerator.autocast_handler)
        # A bare layer is no unit: it may return a view, and an in-place activation would then drop FSDP2's hook.
        self._no_split_modules = sorted({type(block).__name__ for block in blocks(model) if list(block.children())})

    def forward(self, function: Callable[[Any], Any]) -> Any:
        liveness.progress()
        computing = liveness.working("running the model") if self._is_on_cpu else nullcontext()
        with computing, copy.copy(self._autocast):  # It keeps what to go back to, so a nested call needs its own.
            return function(self.model)


@dataclass(frozen=True)
class Stages:
    """Which stages a model goes through."""

    trained: bool
    cut: Cut | None = None
    split: Split | None = None
    recompute: Recompute = False
    compile: bool = False
    shard: bool = True


def place(root: Root, layout: Layout, stages: Stages) -> nn.Module:
    """Works in place, and returns the module to call. Weights that are not deferred are the main process's."""
    if is_staged(root.model):
        raise UsageError("This model is already cut into stages by an earlier Trainer. Build it anew for each Trainer.")
    if stages.trained:
        train_in_fp32(root)
    weights = pipeline = None
    if layout.splits_weights:
        if any(isinstance(parameter, DTensor) for parameter in root.parameters()):
            raise UsageError("This model is already sharded by an earlier Trainer. Build it anew for each Trainer.")
        if layout.device.type == "cpu":
            return_freed_memory()
        whole = weightless.on_meta(root.model) if stages.trained and layout.sizes.pipeline > 1 else None
        weights = TakenWeights(root, layout.world)
        if whole is not None:
            pipeline = _cut(root.model, whole, layout, stages.cut)
        if stages.split and layout.splits_layers:
            stages.split(root.model, layout.mesh.along("tensor"))
            weights.tie()
    else:
        fill_whole(root, layout.device)
    if stages.recompute:
        checkpoint_activations(root.model, stages.recompute)
    if stages.compile:
        compile_model(root.model)
    wrapped = _shard(root, layout, stages)
    if weights:
        weights.fill()
    elif not stages.trained and layout.world.size > 1:
        copy_from_main(root, layout.world)
    if pipeline:
        layout.pipeline = pipeline()
    if stages.trained and layout.fsdp and layout.replicas:
        layout.replicas.overlap_with_backward(root.parameters())
    return wrapped


def _cut(model: Any, whole: Any, layout: Layout, cut: Cut | None) -> Callable[[], Pipeline]:
    """Keep this process's stages. Returns what connects them to the others, once their weights are there."""
    if cut is None:
        require(["pipeline"], [Feature.OWN_LOOP])
    assert cut
    cuts, mesh = layout.world.on_main(lambda: cut(whole, layout.sizes.stages, layout.device)), layout.mesh
    gathered = torch.bfloat16 if layout.fsdp and layout.dtype == torch.bfloat16 else None
    dtype = gathered or model.get_input_embeddings().weight.dtype
    own = cuts.stages_of(mesh.place["pipeline"], mesh.sizes["pipeline"])
    keep_stages(model, whole, cuts, own, layout.device, gathered)
    note_whole(model, whole)
    return partial(Pipeline, mesh, model, cuts, dtype)


def _shard(root: Root, layout: Layout, stages: Stages) -> nn.Module:
    if layout.fsdp and stages.shard:
        with hidden(whole_tables(root.model, stages.trained, layout.dtype)):
            internals.prepare_fsdp2(layout.accelerator, root, layout.mesh.devices, layout.dtype)
        if dist.get_backend() == "gloo":
            gather_in_place(root)
        return root
    if layout.splits_weights:
        return root
    if stages.trained:
        return wrap_with_one_copy(root.to(layout.device), layout.world, partial(internals.prepare, layout.accelerator))
    return root.to(layout.device)


def train_in_fp32(model: nn.Module) -> None:
    halves = [p for p in model.parameters() if p.requires_grad and p.dtype in (torch.bfloat16, torch.float16)]
    if halves:
        log.info("Trainable weights were converted from %s to fp32, where small updates are not lost.", halves[0].dtype)
    for parameter in halves:
        parameter.data = parameter.data.float()
