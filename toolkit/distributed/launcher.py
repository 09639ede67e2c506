"""What `accelerate launch` asked for, including what it does not pass on."""

import os
import sys
from functools import cache
from typing import NamedTuple

import psutil
import torch

from toolkit.errors import UsageError

FSDP2 = "Use FSDP2, with accelerate_configs/fsdp.yaml."


class Launcher(NamedTuple):
    pid: int
    words: list[str]
    """Its command line, up to the script."""
    environment: dict[str, str]

    def option(self, name: str) -> str | None:
        words = [part for word in self.words for part in word.replace("-", "_").split("=", 1)]
        return words[words.index(f"__{name}") + 1] if f"__{name}" in words[:-1] else None


@cache
def launcher() -> Launcher | None:
    """The `accelerate launch` process that started this one."""
    if "ACCELERATE_DYNAMO_MODE" not in os.environ:  # It sets this for every worker.
        return None
    try:
        parent = psutil.Process(os.getppid())
        words = parent.cmdline()
        if not any("launch" in word for word in words):
            return None
        return Launcher(parent.pid, words[: -len(sys.argv)], parent.environ())
    except psutil.Error:
        return None


def is_set(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes")


def requested_size(name: str) -> int:
    """A size from the `parallelism_config` section of the Accelerate config."""
    return int(os.environ.get(f"PARALLELISM_CONFIG_{name.upper()}_SIZE", "1"))


def requested_replicas(nodes_each: int = 1) -> int:
    """Of a sharded model. `auto` is one for each node, or for so many nodes."""
    asked = os.environ.get("PARALLELISM_CONFIG_DP_REPLICATE_SIZE", "1")
    if asked == "auto":
        return max(1, nodes() // nodes_each)
    if not (asked.isdecimal() and int(asked)):
        raise UsageError(f"parallelism_config_dp_replicate_size is {asked}. Give a number of replicas, or auto.")
    return int(asked)


def nodes() -> int:
    return int(os.environ.get("GROUP_WORLD_SIZE", "1"))


def neighbours() -> int:
    """The processes of this node, with this one."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def asks_to_compile() -> bool:
    return os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"


def asks_to_recompute() -> bool:
    return is_set("FSDP_ACTIVATION_CHECKPOINTING")


def refuse_unsupported() -> None:
    if is_set("ACCELERATE_USE_DEEPSPEED"):
        raise UsageError(f"DeepSpeed is not supported. {FSDP2} It shards as ZeRO stage 3 does.")
    if is_set("ACCELERATE_USE_MEGATRON_LM"):
        raise UsageError(f"Megatron-LM is not supported. {FSDP2} --parallel.tensor and .pipeline add to it.")
    if is_set("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION", "1") != "2":
        raise UsageError(f"FSDP1 is not supported. Set fsdp_version: 2 in the Accelerate config. {FSDP2}")
    if is_set("ACCELERATE_USE_FSDP") and is_set("FSDP_OFFLOAD_PARAMS"):
        raise UsageError("fsdp_offload_params is not supported. Turn it off, and try --activation_checkpointing.")
    if requested_size("sp") > 1:
        raise UsageError("DeepSpeed's sequence parallel is not supported. Use --parallel.context, which does the same.")

    parent = launcher()
    asked = parent.option("gradient_accumulation_steps") if parent else None
    refuse_accumulation(asked or os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1"))
    # For several CPU processes without MPI, the launcher sets the address and then starts only one.
    several = parent and "MASTER_ADDR" in os.environ and "MASTER_ADDR" not in parent.environment
    if several and "WORLD_SIZE" not in os.environ:
        raise UsageError(
            "The launcher was asked for several processes and started one. For several on a CPU, launch with "
            "--config_file accelerate_configs/cpu_ddp.yaml; for GPUs, with accelerate_configs/ddp.yaml."
        )


def refuse_accumulation(steps: int | str) -> None:
    if str(steps) not in ("1", "auto"):
        raise UsageError(
            f"Accelerate was given {steps} gradient accumulation steps, but accumulation is derived here. Remove that "
            "setting, and give --batch_size (rows per step) and --micro_batch_size (rows per forward pass)."
        )


def use_cores(neighbours: int) -> None:
    """Undo the launcher's default of one thread, for a CPU run that shares its host with `neighbours` in all."""
    parent = launcher()
    if parent is None or os.environ.get("OMP_NUM_THREADS") != "1":
        return
    if "OMP_NUM_THREADS" in parent.environment or parent.option("num_cpu_threads_per_process"):
        return
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch.set_num_threads(max(1, min(allowed, psutil.cpu_count(logical=False) or allowed) // neighbours))
