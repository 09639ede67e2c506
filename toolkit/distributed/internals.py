"""Every use of Accelerate's private names, and torch's for process groups. Check this file first after an upgrade."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, ParallelismConfig, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import fsdp2_prepare_model, is_torch_version
from torch import nn
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy


def has_state() -> bool:
    """Whether Accelerate already knows this process's place."""
    return bool(PartialState._shared_state)


def forget_precision() -> None:
    """Accelerate keeps the first precision of a process for good, and a notebook may well want another."""
    AcceleratorState._reset_state()


def precision_in_use() -> str | None:
    """That of the Accelerator which this process made last, if any."""
    return AcceleratorState._shared_state.get("_mixed_precision")


def collectives_begun() -> dict[str, int]:
    """By the name of each process group that this rank is in. The names agree between ranks."""
    counts: dict[str, int] = {}
    for group, name in list(distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError):  # Gloo and NCCL count them, and other backends may not.
            counts[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


class _Prepared(list[Any]):
    beside: list[Any]


def held_as_prepared(accelerator: Accelerator) -> list[Any]:
    """A list that the accelerator keeps as long as the objects that it has prepared: until `free_memory`."""
    if not isinstance(accelerator._dataloaders, _Prepared):
        accelerator._dataloaders = _Prepared(accelerator._dataloaders)
        accelerator._dataloaders.beside = []
    return accelerator._dataloaders.beside


def prepare(accelerator: Accelerator, root: nn.Module) -> nn.Module:
    """`accelerator.prepare`, except that `save_state` leaves this model to the Engine's hook.

    Accelerate would write it in another format for each layout, not at all under tensor parallel, and a teacher too.
    """
    others = list(accelerator._models)
    try:
        return accelerator.prepare(root)
    finally:
        accelerator._models = others


def prepare_fsdp2(accelerator: Accelerator, root: nn.Module, devices: DeviceMesh, dtype: torch.dtype) -> nn.Module:
    """On a CPU, Accelerate turns an FSDP config into DDP without a word. Its FSDP2 path runs once told to."""
    state = accelerator.state
    plugin = getattr(state, "fsdp_plugin", None) or FullyShardedDataParallelPlugin()
    state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
    state.fsdp_plugin, state.device_mesh = plugin, devices
    # It is not told of the replicas, which `Replicas` averages.
    state.parallelism_config = ParallelismConfig(
        dp_replicate_size=1, dp_shard_size=devices["dp_shard_cp"].size(), tp_size=1
    )
    plugin.auto_wrap_policy = plugin.auto_wrap_policy or transformer_auto_wrap_policy
    # Both are stages of `place`. The model's own recomputation keeps dropout's generator, and Accelerate's does not.
    plugin.activation_checkpointing = plugin.cpu_ram_efficient_loading = False
    gathered = dtype if dtype == torch.bfloat16 else None
    plugin.mixed_precision_policy = MixedPrecisionPolicy(param_dtype=gathered, reduce_dtype=torch.float32)
    policy = plugin.auto_wrap_policy, plugin.transformer_cls_names_to_wrap
    try:
        with _sharding_integers(root):
            return fsdp2_prepare_model(accelerator, root)  # Before 1.16, `prepare` refuses a model with no optimizer.
    finally:  # It fills in this model's blocks, and a teacher has others.
        plugin.auto_wrap_policy, plugin.transformer_cls_names_to_wrap = policy


@contextmanager
def _sharding_integers(root: nn.Module) -> Iterator[None]:
    """An older FSDP2 makes each shard a trainable parameter, which integers cannot be, and only then freezes it."""
    new, defaults = nn.Parameter.__new__, nn.Parameter.__new__.__defaults__
    if is_torch_version("<", "2.13") and not all(each.is_floating_point() for each in root.parameters()):
        new.__defaults__ = (None, False)
    try:
        yield
    finally:
        new.__defaults__ = defaults


@contextmanager
def only_registered_objects(accelerator: Accelerator) -> Iterator[None]:
    """Keep `save_state` and `load_state` to the generators and what the user registered.

    A run's checkpoint has the scaler in its own state, so that the precision may change at a resume.
    """
    shown = accelerator._models, accelerator._optimizers, accelerator.scaler
    accelerator._models, accelerator._optimizers, accelerator.scaler = [], [], None
    try:
        yield
    finally:
        accelerator._models, accelerator._optimizers, accelerator.scaler = shown
