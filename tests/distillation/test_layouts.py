"""Pruning, sampling and hidden states together, on two ranks."""

import pytest
import torch

from tests.distillation.support import SGD, save_pair, write_pairs, write_texts
from tests.support import ROOT, final_weights, finish, records, start_launcher, without_speed
from tests.versions import TENSOR_PARALLEL

COMMON = f"--teacher.name teacher {SGD} --batch_size 5 --max_steps 3 --kd.hidden_weight 1 --data.holdout 0.1"
SAMPLING = "--data.train pairs.jsonl --kd.on_policy 0.4 --kd.max_new_tokens 40"
FLAGS = {
    "distill": f"{COMMON} --student.size 0.62 {SAMPLING}",
    "classify": f"{COMMON} --student.size 0.62 --data.train texts.jsonl",
    "seq2seq": f"{COMMON} --model.name student {SAMPLING} --data.target_len 16",
}


@pytest.mark.parametrize(
    ("name", "config", "more"),
    [
        pytest.param("distill", "cpu_fsdp", "", marks=pytest.mark.matrix),
        pytest.param("seq2seq", "cpu_fsdp", "", marks=pytest.mark.matrix),
        pytest.param("classify", "cpu_ddp", "", marks=pytest.mark.matrix),
        pytest.param("distill", "cpu_ddp", "", marks=pytest.mark.soak),
        pytest.param("distill", "cpu_fsdp", "--teacher.shard false", marks=pytest.mark.soak),
        pytest.param("distill", "cpu_ddp", "--parallel.tensor 2", marks=[pytest.mark.soak, TENSOR_PARALLEL]),
        pytest.param("seq2seq", "cpu_ddp", "", marks=pytest.mark.soak),
        pytest.param("classify", "cpu_fsdp", "", marks=pytest.mark.soak),
    ],
)
@pytest.mark.slow
def test_two_ranks_equal_one(recipe, tmp_path, name, config, more):
    save_pair(name)
    write_pairs(count=41, answered=lambda number: number % 3), write_texts(count=41, labelled=lambda number: number % 4)
    arguments = f"{FLAGS[name]} --micro_batch_size 2 {more} --output_dir two".split()
    finish(start_launcher(config, ROOT / f"recipes/{name}.py", *arguments, cwd=tmp_path))
    assert recipe(f"{FLAGS[name]} --output_dir one", name) == 0
    torch.testing.assert_close(final_weights("two"), final_weights("one"), atol=1e-5, rtol=1e-4)
    for two, one in zip(without_speed(records("two")), without_speed(records("one")), strict=True):
        assert two == pytest.approx(one, rel=1e-4)
