"""The README's commands as they are written, through the real launcher, in a folder from `toolkit init`."""

import re
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers

from tests.gpu.support import (
    CHUNKED,
    DEFAULT_PRECISION,
    ON_CUDA,
    VARIABLE_LENGTH,
    launch,
    precision_in,
    traced_operators,
)
from tests.support import ROOT, prose, records
from toolkit.cli import main as toolkit


@pytest.fixture(autouse=True)
def _starter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toolkit(["init", "."])


def assert_fast_path(output):
    assert precision_in(output) == DEFAULT_PRECISION
    assert CHUNKED in output and VARIABLE_LENGTH in output
    if ON_CUDA:
        assert torch.cuda.get_device_name() in output


def test_the_first_command_trains_on_the_fast_path():
    command = re.search(r"(?m)^accelerate launch (recipes/pretrain\.py[^#\n]*)", (ROOT / "README.md").read_text())[1]
    assert "--precision" not in command
    Path("corpus.txt").write_text(prose(400_000 if ON_CUDA else 30_000))
    assert_fast_path(launch(*command.split()))

    (run,) = [path.parent for path in Path("runs").glob("*/metrics.jsonl")]
    last = records(run)[-1]
    assert last["eval/validation/loss"] < 3.5  # It starts above ln 256, and the text has 13 words: ln 13 is 2.6.
    assert last["train/skipped"] < 0.1 * last["step"]

    # On the CPU in fp32, the export scores new text of the same kind as the run scored what it held out.
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    ids = transformers.AutoTokenizer.from_pretrained(run / "model")(prose(10_000, seed=1))["input_ids"]
    rows = torch.tensor(ids[: 16 * 256]).view(16, 256)
    with torch.no_grad():
        assert model(rows, labels=rows).loss.item() == pytest.approx(last["eval/validation/loss"], rel=0.1)


def test_the_demo_runs_the_kernels_that_its_summary_names():
    flags = "--output_dir run --max_steps 12 --monitor.profile 3-8 --monitor.speed --eval.max_rows 16"
    flags += "" if ON_CUDA else " --model.tokenizer bytes --batch_size 1"
    assert_fast_path(launch("recipes/pretrain.py", *flags.split()))
    assert 0 < records("run")[-1]["speed/mfu"] < 1 or not ON_CUDA

    operators = traced_operators("run")
    products = Counter(event["args"]["Input type"][0] for event in operators if event["name"] == "aten::mm")
    assert products["c10::BFloat16" if ON_CUDA else "float"] > 0.9 * products.total(), products
    attention = [event for event in operators if re.search("varlen|attention", event["name"])]
    with_borders = [event for event in attention if "int" in event["args"].get("Input type", ())]
    assert attention and bool(with_borders) == ON_CUDA, {event["name"] for event in attention}
