"""Running out of memory, and finding what fits. These fill the GPU, so nothing else may use it meanwhile."""

import re
import sys
import threading
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import torch

from tests.gpu.support import ON_CUDA, only_on_cuda
from tests.support import ROOT, final_weights, finish, prose, records, start, trainer
from toolkit.distributed.layout import Sizes
from toolkit.planning.job import run_to_trainer
from toolkit.planning.plan import Devices, Plan

# On a GPU, the whole step would take several hundred GB.
HIDDEN, LAYERS, LENGTH, ROWS = (1024, 16, 1024, 768) if ON_CUDA else (64, 2, 64, 16)
RUN = (
    f"--model.tokenizer bytes --model.overrides.hidden_size {HIDDEN} --model.overrides.num_hidden_layers {LAYERS} "
    f"--model.overrides.num_attention_heads {HIDDEN // 64} --data.seq_len {LENGTH} --batch_size {ROWS} "
    "--data.train long.txt --max_steps 2 --sample.tokens 0 --monitor.speed"
)


@pytest.fixture(autouse=True)
def _corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("long.txt").write_text(prose(ROWS * LENGTH))


def pretrain(flags, status=0):
    """In a process of its own, since a traceback would keep its tensors alive in this one."""
    process = start(sys.executable, ROOT / "recipes/pretrain.py", *f"{RUN} {flags}".split())
    output = finish(process, succeeds=None)
    print(output)
    assert process.returncode == status
    return output


@only_on_cuda("an allocation that fails")
def test_running_out_of_memory_names_the_flag():
    output = pretrain("--output_dir run", status=2)
    assert "Out of memory" in output and "--micro_batch_size" in output and "Traceback" not in output


def test_auto_uses_most_of_the_memory_and_a_dry_run_foretells_the_peak():
    size = int(re.search(r"auto is (\d+)", pretrain("--micro_batch_size auto --output_dir run"))[1])
    foretold = re.search(r"Peak memory: ([\d.]+) GB", pretrain(f"--micro_batch_size {size} --dry_run"))[1]
    peak = records("run")[-1]["memory/peak_gb"]
    assert float(foretold) == pytest.approx(peak, rel=0.2)
    if ON_CUDA:
        assert size < ROWS and peak > 0.5 * torch.cuda.get_device_properties(0).total_memory / 1e9


@only_on_cuda("its kernels and its allocator")
@pytest.mark.parametrize("more", ["", "--activation_checkpointing"])
def test_the_plan_foretells_the_peak_of_tensors(more, recipe):
    flags = f"{RUN} --batch_size 16 --micro_batch_size 8 --workers 0 {more}"
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert recipe(flags) == 0
    peak = torch.cuda.max_memory_allocated() - before
    plan = Plan(run_to_trainer(ROOT / "recipes/pretrain.py", flags.split(), on_cpu=False), on_cpu=False)
    assert plan.outcome(Devices(1, 80e9, 1), Sizes()).total == pytest.approx(peak, rel=0.15)


@only_on_cuda("a copy from the device")
def test_a_save_that_is_waited_for_takes_no_copy_on_the_host():
    widths = [6, *[4096] * 17, 4]
    model = torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in pairwise(widths)))
    share = 3 * sum(each.nbytes for each in model.parameters())
    steps = trainer({"output_dir": "run", "max_steps": 3, "checkpoint.every": 0}, model).steps()
    next(steps), next(steps)
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        list(steps)
    finally:
        done.set()
    assert len(sizes) > 10 and max(sizes) - sizes[0] < share / 8
    weights = model.state_dict()
    assert torch.equal(final_weights("run"), torch.cat([weights[name].flatten().cpu() for name in sorted(weights)]))
