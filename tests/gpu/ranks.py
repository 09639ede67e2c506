"""Launch a recipe under DDP or FSDP2. This file is also the script that each rank runs: the recipe, with two hooks."""

import runpy
import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tests.gpu.support import ON_CUDA, WAIT, NoWaiting, launch
from tests.support import ROOT
from toolkit import Hook, RecipeConfig


def launch_on_ranks(layout, *arguments):
    """On two GPUs where there are two. On a CPU, Accelerate leaves DDP out for a single process."""
    if ON_CUDA:
        return launch("--num_processes", min(2, torch.cuda.device_count()), *arguments, config=layout)
    return launch("--num_processes", 2 if layout == "ddp" else 1, *arguments, config=f"cpu_{layout}")


def run_on_ranks(layout, flags, recipe="pretrain"):
    """Returns what it printed."""
    output = launch_on_ranks(layout, __file__, ROOT / "recipes" / f"{recipe}.py", *flags.split())
    assert f"It runs under {layout} on {'nccl' if ON_CUDA else 'gloo'}." in output
    return output


def waits_in(output):
    return [line for line in output.splitlines() if WAIT in line]


class SayLayout(Hook):
    """With one rank, a run without any wrapper would give the same numbers."""

    def on_run_start(self, trainer):
        layout = "nothing"
        if isinstance(trainer.engine._wrapped, DistributedDataParallel):
            layout = "ddp"
        elif all(isinstance(parameter, DTensor) for parameter in trainer.model.parameters()):
            layout = "fsdp"
        backend = "nccl" if "nccl" in dist.get_backend() else dist.get_backend()
        print(f"It runs under {layout} on {backend}.", flush=True)


if __name__ == "__main__":
    RecipeConfig.monitors = lambda config: [SayLayout(), NoWaiting("warn")]
    del sys.argv[0]
    if not ON_CUDA:
        torch.compiler.set_stance("default", force_backend="aot_eager")
    runpy.run_path(sys.argv[0], run_name="__main__")
