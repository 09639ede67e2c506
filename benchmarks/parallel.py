"""What a rank holds and does under pipeline and context parallel, against one process. It starts two CPU ranks."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from measure import ROOT
from torch.utils.flop_counter import FlopCounterMode

from toolkit import Hook, TrainConfig, Trainer
from toolkit.data import answer_row, collate_rows
from toolkit.hooks.profiling import Memory
from toolkit.recipe import reporting
from toolkit.tasks import CausalLM

PASSES, STEPS = 8, 6
JOBS = {  # Hidden size, layers, rows and their tokens.
    "stages": (512, 13, PASSES, 256),
    "slices": (256, 4, 1, 8192),
}


class Busy(Hook):
    """From a step's start to its gradients. gloo waits without spinning, so a thread's CPU time is its work."""

    def __init__(self) -> None:
        self.idle: list[float] = []

    def on_step_start(self, trainer: Trainer) -> None:
        trainer.world.barrier()
        self.began = time.perf_counter(), time.thread_time()

    def on_gradients(self, trainer: Trainer) -> None:
        self.idle.append(1 - (time.thread_time() - self.began[1]) / (time.perf_counter() - self.began[0]))


def measure(job: str, parallel: dict[str, object]) -> None:
    hidden, layers, count, length = JOBS[job]
    torch.set_num_threads(1)
    sizes = {"hidden_size": hidden, "intermediate_size": hidden * 11 // 4, "num_hidden_layers": layers}
    architecture = transformers.LlamaConfig(vocab_size=4096, num_attention_heads=8, num_key_value_heads=4, **sizes)
    architecture.max_position_embeddings, architecture.tie_word_embeddings = length, True
    model = transformers.LlamaForCausalLM(architecture)
    embedding = model.lm_head.weight.numel() / model.num_parameters()
    block = 6 * count * length * sum(each.numel() for each in model.model.layers[0].parameters() if each.ndim == 2)
    ids = np.random.default_rng(0).integers(4096, size=(count, length + 1))
    rows = [answer_row(each[:1], each[1:]) for each in ids]
    steps = STEPS if job == "stages" and parallel else 2
    settings = {"max_steps": steps, "batch_size": count, "micro_batch_size": 1, "tune_allocator": True}
    memory, busy = Memory(), Busy()
    config = TrainConfig.from_dict({**settings, "parallel": parallel})
    trainer = Trainer(model, CausalLM(), rows, config, collate=collate_rows, hooks=[memory, busy])
    loop = trainer.steps()
    next(loop)
    in_place = {torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        next(loop)
    list(loop)
    own = {**memory.sizes, "flops": counter.get_total_flops() / block, "idle": busy.idle[2:], "embedding": embedding}
    ranks = trainer.world.gather(own)
    if trainer.world.is_main:
        print("measured", json.dumps(ranks))


def on_ranks(job: str, **parallel: object) -> list[dict]:
    launcher = [Path(sys.executable).with_name("accelerate"), "launch", "--config_file"]
    start = [*launcher, ROOT / "accelerate_configs/cpu_ddp.yaml"] if parallel else [sys.executable]
    done = subprocess.run([*start, __file__, "--side", job, json.dumps(parallel)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(done.stdout.partition("measured")[2].splitlines()[0])


def report() -> None:
    def state(rank: dict) -> int:
        return rank["parameters"] + rank["optimizer state"]

    (alone,) = on_ranks("stages")
    print(f"A Llama whose tied embedding is {alone['embedding']:.1%} of its weights, in {PASSES} passes on 2 ranks:")
    for schedule, runs in (("1f1b", 1), ("interleaved", 2)):
        ranks = on_ranks("stages", pipeline=2, schedule=schedule)
        shares = " and ".join(f"{state(rank) / state(alone):.2f}" for rank in ranks)
        flops = " and ".join(f"{rank['flops']:.2f}" for rank in ranks)
        idle = np.mean([rank["idle"] for rank in ranks], axis=0)
        print(
            f"{schedule}: weights and optimizer {shares} of one process's; FLOPs of {flops} blocks; idle "
            f"{np.median(idle):.1%} ({idle.min():.1%} to {idle.max():.1%}), in theory {1 / (runs * PASSES + 1):.1%}"
        )
    (alone,), ranks = on_ranks("slices"), on_ranks("slices", context=2)
    shares = " and ".join(f"{rank['activations'] / alone['activations']:.2f}" for rank in ranks)
    print(
        f"A row of 8,192 tokens in 2 slices: activations {shares} of one process's {alone['activations'] / 1e6:,.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    if side := parser.parse_args().side:
        with reporting():
            measure(side[0], json.loads(side[1]))
    else:
        report()
