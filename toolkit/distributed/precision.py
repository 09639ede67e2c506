"""Choose the run's precision, and make an Accelerator that has it."""

import os
from typing import Literal, cast

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs

from toolkit.devices import has_bf16
from toolkit.distributed import internals, launcher
from toolkit.distributed.world import World
from toolkit.errors import UsageError

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_precision(asked: str | None, world: World, accelerator: Accelerator | None = None) -> Precision:
    told = accelerator.mixed_precision if accelerator else _default(world.device)
    told = "fp32" if told == "no" else told
    if asked == "auto":
        asked = told if accelerator else "bf16" if all(world.gather(has_bf16(world.device))) else "fp32"
    if accelerator and asked not in (None, told):
        raise UsageError(f"--precision is {asked}, but the Accelerator that was passed has {told}. Set only one.")
    if accelerator and accelerator.native_amp != (told != "fp32"):
        raise UsageError(
            "The Accelerator that was passed has lost its precision to a later one, since all in a process share it. "
            "Pass the same Accelerator to every Trainer, Engine and Runner."
        )
    precision = asked or told
    if precision not in DTYPES:
        raise UsageError(f"Precision {precision} is not supported. Use --precision bf16.")
    if precision == "fp16" and world.device.type == "cpu":
        raise UsageError("fp16 does not work on a CPU, where Accelerate would run fp32 instead. Use --precision bf16.")
    return cast(Precision, precision)


def _default(device: torch.device) -> str:
    """Accelerate says "no" when it was told nothing, so that counts only where it was typed."""
    told = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    parent = launcher.launcher()
    if told != "no" or (parent and parent.option("mixed_precision") == "no"):
        return told
    return "bf16" if device.type == "cuda" and has_bf16(device) else "no"


def precision_in_use() -> str | None:
    """That of the Engine or Accelerator which this process made last, if any."""
    used = internals.precision_in_use()
    return "fp32" if used == "no" else used


def make_accelerator(precision: str, world: World) -> Accelerator:
    internals.forget_precision()
    return Accelerator(
        mixed_precision="no" if precision == "fp32" else precision, cpu=world.device.type == "cpu", dynamo_backend="no"
    )


def adopt_accelerator(accelerator: Accelerator) -> None:
    launcher.refuse_accumulation(accelerator.gradient_accumulation_steps)
    if accelerator.ddp_handler is None:
        # Looking for unused parameters also keeps DDP's buckets fixed, and with them the rounding after a resume.
        accelerator.ddp_handler = DistributedDataParallelKwargs(
            find_unused_parameters=True, gradient_as_bucket_view=True
        )
