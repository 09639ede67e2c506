"""Features that are each tested alone, together."""

from pathlib import Path

import pytest
import torch
import transformers

from tests.recipes.support import QUICK, save_model
from tests.support import TINY, final_weights, flat, prose, records, without_speed
from toolkit import Run
from toolkit.tasks import CausalLM

DISTILL = (
    "--teacher.name teacher --student.layers 1 --data.seq_len 32 --max_steps 4 --optim.name sgd --optim.lr 0.3 "
    f"--log.every 1 {QUICK}"
)


def test_a_weighted_mixture_with_a_cached_teacher_equals_the_live_one(recipe):
    save_model("teacher", noise=0.2)
    Path("a.txt").write_text(prose(200)), Path("b.txt").write_text(prose(90, 1).upper())
    Path("mix.yaml").write_text(
        "data: {train: {a: {path: a.txt, weight: 1}, b: {path: b.txt, weight: {1: 3, 3: 0.5}}}}"
    )
    assert recipe(f"{DISTILL} --config mix.yaml --output_dir live", "distill") == 0
    for _ in range(2):
        cached = "--teacher.top_k 259 --teacher.cache cache --stop_after 2 --output_dir cached"
        assert recipe(f"{DISTILL} --config mix.yaml {cached}", "distill") == 0
    for ours, theirs in zip(without_speed(records("cached")), without_speed(records("live")), strict=True):
        assert ours.keys() == theirs.keys()
        for key in ("train/loss", "train/a/tokens", "train/b/loss", "train/kd_loss"):
            assert ours[key] == pytest.approx(theirs[key], rel=2e-3)


def test_a_stream_that_rolls_back_equals_one_that_skips_those_batches(recipe, monkeypatch):
    flags = (
        f"{TINY} --data.train prose.txt --data.streaming --data.shuffle_buffer 20 --max_steps 14 --checkpoint.every 4"
    )
    assert recipe(f"{flags} --skip_batches 6-8 --output_dir skipping") == 0
    loss, calls = CausalLM.loss, iter(range(1, 1000))

    def poisoned(*given):
        value, outputs = loss(*given)
        return value * (torch.nan if next(calls) in (7, 8) else 1), outputs

    monkeypatch.setattr(CausalLM, "loss", poisoned)
    assert recipe(f"{flags} --guard.patience 2 --output_dir poisoned") == 0
    assert Run("poisoned").rollbacks == [(8, 4)]
    assert torch.equal(final_weights("poisoned"), final_weights("skipping"))


@pytest.mark.parametrize("teacher", ["", "--teacher.top_k 16 --teacher.cache cache"])
@pytest.mark.slow
def test_compiled_distillation_exports_what_eager_does(recipe, teacher):
    torch.compiler.reset()
    save_model("teacher", noise=0.2)
    Path("short.txt").write_text(prose(300))
    flags = f"{DISTILL} --data.train short.txt --data.holdout 0 --kd.temperature 2 --loss.z_loss 0.01 {teacher}"
    assert recipe(f"{flags} --output_dir eager", "distill") == 0
    assert recipe(f"{flags} --compile --output_dir compiled", "distill") == 0
    exported = (transformers.AutoModelForCausalLM.from_pretrained(f"{run}/model") for run in ("eager", "compiled"))
    torch.testing.assert_close(*map(flat, exported))
