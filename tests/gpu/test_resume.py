"""A resumed run equals an unbroken one: bit for bit under `--deterministic`, and up to rounding on another device."""

from importlib.util import find_spec

import pytest
import torch

from tests.gpu.recipes import Case
from tests.gpu.support import BF16, FP16, ON_CUDA, PRETRAIN, TEXT, assert_same_run, launch, precision_in, write_data
from tests.support import ROOT, final_weights, records

DIAGNOSTICS = (
    "--monitor.health --monitor.memory --monitor.profile 2-3 --monitor.dump_batches 1 "
    "--monitor.dump_activations model.layers.*.mlp --monitor.gc_every 2"
)
if ON_CUDA:  # It times a large product, which is slow where bf16 is emulated.
    DIAGNOSTICS += " --monitor.speed"


def assert_identical(run, reference):
    assert torch.equal(final_weights(run), final_weights(reference))
    losses = [[record["train/loss"] for record in records(each)] for each in (run, reference)]
    assert losses[0] == losses[1]


# These come first, since cuBLAS reads its deterministic setting at a process's first product.
@pytest.mark.parametrize(
    ("precision", "optimizer", "dropout"),
    [
        ("bf16", "adamw", 0),
        ("bf16", "muon", 0.1),
        (FP16, "adamw", 0.1),
        ("fp32", "adamw", 0.1),
        pytest.param("bf16", "adamw8bit", 0, marks=pytest.mark.skipif(not find_spec("torchao"), reason="no torchao")),
    ],
)
def test_pretraining_is_bit_identical_with_every_diagnostic_on(recipe, precision, optimizer, dropout):
    write_data()
    # Rows of several tiles, over which attention's usual backward kernel adds in any order.
    flags = f"{TEXT} --data.train prose.txt --model.tokenizer bytes"
    flags += " --data.seq_len 512" if ON_CUDA else " --model.overrides.hidden_size 32 --workers 0"
    flags += " --eval.max_rows 2"
    flags += " --batch_size 4 --micro_batch_size 3 --max_steps 9 --log.every 1 --checkpoint.every 2 --deterministic"
    flags += f" --precision {precision} --optim.name {optimizer} --model.overrides.attention_dropout {dropout}"
    assert recipe(f"{flags} --output_dir whole") == 0
    for _ in range(2):
        assert recipe(f"{flags} {DIAGNOSTICS} --stop_after 5 --output_dir parts") == 0
    assert_identical("parts", "whole")


def test_a_baseline_and_a_resume_leave_a_budget_of_tokens_bit_identical(recipe):
    write_data()
    flags = f"{TEXT} --data.train prose.txt --model.tokenizer bytes --model.overrides.hidden_size 32 --workers 0"
    flags += " --model.overrides.attention_dropout 0.1 --precision bf16 --deterministic --eval.max_rows 2"
    flags += " --data.seq_len 32 --batch_size 4 --max_tokens 700 --schedule.warmup_fraction 0.5 --log.every 1"
    assert recipe(f"{flags} --output_dir whole") == 0
    for stop in ("--stop_after 2", ""):
        assert recipe(f"{flags} --eval.at_start {stop} --output_dir parts") == 0
    assert [record["step"] for record in records("parts")] == list(range(7))
    assert torch.equal(final_weights("parts"), final_weights("whole"))


@pytest.mark.parametrize("name", ["lora", "window", "distill", "classify"])
def test_other_recipes_are_bit_identical(recipe, name):
    case, flags = Case(name), f"{BF16} --deterministic"
    assert recipe(case.flags("whole", flags), case.recipe) == 0
    for _ in range(2):
        assert recipe(case.flags("parts", f"{flags} --stop_after 2"), case.recipe) == 0
    assert_identical("parts", "whole")


def test_a_stored_run_keeps_fp32(recipe, said):
    write_data()
    assert recipe(f"{PRETRAIN} --precision fp32 --stop_after 2 --output_dir run") == 0
    assert recipe(f"{PRETRAIN} --output_dir run") == 0
    assert precision_in(said()) == "fp32" and records("run")[-1]["step"] == 4


def test_a_run_moves_to_a_cpu_and_back(recipe):
    write_data()
    flags = f"{PRETRAIN} {BF16} --max_steps 6 --optim.args.momentum 0.9"
    assert recipe(f"{flags} --output_dir whole") == 0
    flags += " --stop_after 2 --output_dir parts"
    assert recipe(flags) == 0
    output = launch(ROOT / "recipes/pretrain.py", *flags.split(), config="cpu", CUDA_VISIBLE_DEVICES="")
    assert recipe(flags) == 0
    assert_same_run("parts", "whole")
    assert precision_in(output) == "bf16"
