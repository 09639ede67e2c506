"""Pruning by importance, on-policy samples and rows without labels."""

import pytest
import torch

from tests.distillation.support import SGD, loaded, save_pair, write_pairs, write_texts
from tests.gpu.support import BF16, only_on_cuda
from tests.recipes.support import tokenizer
from tests.support import records
from toolkit import TrainConfig
from toolkit.data import Corpus, DataConfig
from toolkit.models import ModelConfig, StudentConfig, TeacherConfig, load_student

COMMON = f"--teacher.name teacher {SGD} --max_steps 2 --eval.metrics []"


def test_bf16_keeps_nearly_the_neurons_that_fp32_does(recipe):
    save_pair("distill")
    flags = f"{COMMON} --student.size 0.8 --student.prune width --data.train prose.txt --data.seq_len 64 --optim.lr 0"
    assert recipe(f"{flags} {BF16} --output_dir half", "distill") == 0
    assert recipe(f"{flags} --precision fp32 --output_dir full", "distill") == 0
    half, full = (
        {tuple(row) for layer in loaded(f"{run}/model").model.layers for row in layer.mlp.up_proj.weight.tolist()}
        for run in ("half", "full")
    )
    assert len(half & full) > 0.95 * len(full)


@only_on_cuda("the device's memory")
def test_choosing_a_student_leaves_no_weights_on_the_device(recipe):
    save_pair("distill", intermediate_size=8192)
    data = Corpus(DataConfig(train="prose.txt", seq_len=64)).prepare(tokenizer())
    how = ModelConfig(), StudentConfig(size=0.5), TeacherConfig("teacher"), tokenizer(), TrainConfig()
    load_student(*how, data=data, deferred=True)  # cuBLAS keeps a workspace from its first call.
    before = torch.cuda.memory_allocated()
    load_student(*how, data=data, deferred=True)
    assert torch.cuda.memory_allocated() - before < 2**20


@pytest.mark.parametrize("name", ["distill", "seq2seq", "classify"])
def test_the_split_changes_nothing_in_fp32_and_bf16_begins_alike(recipe, name):
    save_pair(name)
    write_pairs(count=40, answered=lambda number: number % 3), write_texts(count=40, labelled=lambda number: number % 4)
    data = "texts.jsonl" if name == "classify" else "pairs.jsonl --kd.on_policy 0.5 --kd.max_new_tokens 8"
    flags = f"{COMMON} --model.name student --kd.hidden_weight 1 --batch_size 16 --data.train {data}"
    for run, more in {
        "whole": "--precision fp32",
        "split": "--precision fp32 --micro_batch_size 3",
        "half": BF16,
    }.items():
        assert recipe(f"{flags} {more} --output_dir {run}", name) == 0
    for key in ("train/kd_loss", "train/ce_loss", "train/hidden_loss"):
        assert records("split")[-1][key] == pytest.approx(records("whole")[-1][key], rel=1e-3)
        assert records("half")[0][key] == pytest.approx(records("whole")[0][key], rel=0.1)
