"""DDP and FSDP2 with the shipped configs, through the real launcher, against one process in fp32."""

import pytest
import torch

from tests.gpu.ranks import launch_on_ranks, run_on_ranks, waits_in
from tests.gpu.recipes import Case
from tests.gpu.support import (
    BF16,
    CHUNKED,
    FP16,
    NEEDS_BITSANDBYTES,
    NF4,
    ON_CUDA,
    PRETRAIN,
    VARIABLE_LENGTH,
    assert_same_run,
    launch,
    overflowed_steps,
    precision_in,
    write_data,
)
from tests.support import ROOT


def test_a_run_moves_from_ddp_to_fsdp2(recipe):
    write_data()
    flags = f"{PRETRAIN} --max_steps 8"
    outputs = [run_on_ranks(layout, f"{flags} {BF16} --stop_after 4 --output_dir ranks") for layout in ("ddp", "fsdp")]
    assert recipe(f"{flags} --precision fp32 --output_dir alone") == 0
    assert_same_run("ranks", "alone")
    for output in outputs:
        assert precision_in(output) == "bf16" and CHUNKED in output and VARIABLE_LENGTH in output
        assert not waits_in(output)


def test_fsdp2_in_fp16_across_a_stop(recipe):
    write_data()
    flags = f"{PRETRAIN} --max_steps 8"
    for _ in range(2):
        output = run_on_ranks("fsdp", f"{flags} --precision {FP16} --stop_after 4 --output_dir ranks")
    assert recipe(f"{flags} --precision fp32 {overflowed_steps('ranks')} --output_dir alone") == 0
    assert_same_run("ranks", "alone")
    assert precision_in(output) == FP16 and not waits_in(output)


@pytest.mark.parametrize(
    ("name", "flags"), [("lora", ""), ("distill", ""), pytest.param("lora", NF4, marks=NEEDS_BITSANDBYTES)]
)
def test_fsdp2_with_frozen_weights(recipe, name, flags):
    case = Case(name)
    output = run_on_ranks("fsdp", case.flags("ranks", f"{flags} {BF16} --activation_checkpointing"), case.recipe)
    assert recipe(case.flags("alone", f"{flags} --precision fp32"), case.recipe) == 0
    assert_same_run("ranks", "alone")
    assert VARIABLE_LENGTH in output and not waits_in(output)


@pytest.mark.skipif(ON_CUDA and torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.parametrize("precision", [BF16, f"--precision {FP16}"])
def test_a_run_moves_through_context_and_both_pipelines(recipe, precision):
    write_data()
    flags = f"{PRETRAIN} --model.overrides.num_hidden_layers 4 --max_steps 9"
    for layout, parallel in (
        ("fsdp", "context 2"),
        ("ddp", "pipeline 2"),
        ("ddp", "pipeline 2 --parallel.schedule interleaved"),
    ):
        words = f"{flags} {precision} --parallel.{parallel} --stop_after 3 --output_dir ranks".split()
        config = layout if ON_CUDA else f"cpu_{layout}"
        assert VARIABLE_LENGTH in launch("--num_processes", 2, ROOT / "recipes/pretrain.py", *words, config=config)
    assert recipe(f"{flags} --precision fp32 {overflowed_steps('ranks')} --output_dir alone") == 0
    assert_same_run("ranks", "alone")


def test_the_doctor_joins_and_measures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "All is well" in launch_on_ranks("ddp", "-m", "toolkit.doctor", "--output_dir", "runs")
