"""fp16 with its loss scale. On a CPU, which refuses fp16, the recipes run in bf16 in its place."""

import pytest

from tests.gpu.recipes import CASES, Case
from tests.gpu.support import (
    FP16,
    PRETRAIN,
    NoWaiting,
    assert_same_run,
    only_on_cuda,
    overflowed_steps,
    precision_in,
    write_data,
)
from tests.support import final_weights, records


@pytest.mark.parametrize("name", CASES)
def test_every_recipe_follows_fp32(recipe, said, name):
    case = Case(name)
    assert recipe(case.flags("half", f"--max_steps 10 --precision {FP16}"), case.recipe) == 0
    assert precision_in(said()) == FP16 and records("half")[-1]["train/skipped"] == 0
    assert recipe(case.flags("full", f"--max_steps 10 --precision fp32 {overflowed_steps('half')}"), case.recipe) == 0
    assert_same_run("half", "full")


def test_the_scaler_makes_no_micro_batch_wait(recipe, hooks):
    write_data()
    hooks.append(NoWaiting())
    assert recipe(f"{PRETRAIN} --precision {FP16} --max_steps 8 --output_dir run") == 0
    assert hooks[0].watched_steps == 6


@only_on_cuda("the loss scale")
def test_a_real_overflow_lowers_the_scale_and_training_goes_on(recipe):
    write_data()
    flags = f"{PRETRAIN} --loss.z_loss 1000 --optim.max_grad_norm 1 --guard.spikes false --monitor.health"
    assert recipe(f"{flags} --precision fp16 --max_steps 40 --output_dir run") == 0
    *_, before, last = records("run")
    assert 0 < last["train/overflows"] < 30 and last["train/skipped"] == 0
    assert last["health/loss_scale"] == 2 ** (16 - before["train/overflows"])  # The scale that the last step used.
    assert last["train/loss"] < records("run")[0]["train/loss"] and final_weights("run").isfinite().all()
