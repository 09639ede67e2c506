"""Recipes against a stand-in Hub whose main branch moves. It runs in a folder that holds that Hub's files."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import constants

from tests.support import ROOT, final_weights
from toolkit import TrainConfig, Trainer
from toolkit.cli import main as toolkit
from toolkit.data import collate_rows
from toolkit.data.rows import make_row
from toolkit.loaded_info import loaded_info
from toolkit.models import ModelConfig, load_model, load_tokenizer
from toolkit.tasks import CausalLM

OLD, NEW = "a" * 40, "b" * 40
COMMON = "--data.train rows.jsonl --max_steps 2 --batch_size 2 --workers 0 --sample.tokens 0 --log.tensorboard false"
LORA = "--model.name org/model --lora.rank 2 --lora.export adapter"
TEACHER = "--teacher.name org/model --student.layers 1"
CACHED = "--teacher.name org/model --model.name student --teacher.cache cache --teacher.top_k 4"
OWN_CODE = "--model.name org/coded --model.from_scratch --model.trust_remote_code"


def run(name, flags, out):
    path = str(ROOT / f"recipes/{name}.py")
    sys.argv = [path, *f"{COMMON} {flags} --output_dir {out}".split()]
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as exit:
        return exit.code
    return 0


def same(first, second):
    return torch.equal(final_weights(first), final_weights(second))


def from_python():
    config = TrainConfig.from_dict({"output_dir": "python", "max_steps": 2, "stop_after": 1, "batch_size": 1})
    chosen = ModelConfig("org/model", tokenizer="student")
    model = load_model(chosen, load_tokenizer(ModelConfig("student")), config)
    Trainer(model, CausalLM(), [make_row(np.arange(5), np.arange(0))] * 2, config, collate=collate_rows).fit()
    return loaded_info(model).revision


def move_main():
    """Whatever was downloaded goes too, as on another machine."""
    for name in ("model", "coded"):
        Path(f"hub/{name}/refs/main").write_text(NEW)
    shutil.rmtree(constants.HF_HUB_CACHE)


def main():
    runs = {"lora": ("finetune", LORA), "live": ("distill", TEACHER), "code": ("finetune", OWN_CODE)}
    for out, (name, flags) in runs.items():
        assert run(name, f"{flags} --stop_after 1", out) == 0
    assert run("distill", CACHED, "cached") == 0 and from_python() == OLD
    part = Path("cache/train/part-000000.npy")
    answers = part.read_bytes()
    move_main()

    for out, (name, flags) in runs.items():
        revision = "--teacher.revision" if name == "distill" else "--model.revision"
        assert run(name, flags, out) == run(name, f"{flags} {revision} v1", f"{out}-v1") == 0
        assert same(out, f"{out}-v1"), out
    assert "version = 1" in Path("code/model/halved.py").read_text()
    assert from_python() == OLD
    assert json.loads(Path("lora/model/adapter_config.json").read_bytes())["revision"] == OLD
    toolkit(["generate", "lora", "--tokens", "1"])  # It refuses another base.

    part.unlink()
    assert run("distill", CACHED, "cached-again") == 0 and part.read_bytes() == answers
    assert run("distill", f"{CACHED} --teacher.revision {NEW}", "refused") == 2
    assert run("finetune", f"{LORA} --model.revision absent", "refused") == 2
    assert run("finetune", LORA, "new") == 0 and not same("new", "lora")
    assert json.loads(Path("new/model/adapter_config.json").read_bytes())["revision"] == NEW

    constants.HF_HUB_OFFLINE = True
    assert run("finetune", LORA, "offline") == 0 and same("offline", "new")


if __name__ == "__main__":
    main()
