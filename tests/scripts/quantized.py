"""Short QLoRA runs under one launch, for comparison with one process: quantized.py OUT [REFERENCE]"""

import json
import shutil
import sys
from pathlib import Path

import torch

from tests.scripts.layouts import SGD, ragged
from toolkit import TrainConfig, Trainer
from toolkit.data import collate_rows
from toolkit.distributed.pieces import local
from toolkit.distributed.world import join
from toolkit.models import (
    Export,
    LoraConfig,
    ModelConfig,
    TeacherConfig,
    add_lora,
    load_model,
    load_teacher,
    load_tokenizer,
)
from toolkit.recipe import reporting
from toolkit.tasks import CausalLM, Distillation


def run(out, name, deferred=True, **settings):
    """A mixture of experts, which has linear layers too. It also learns from a quantised teacher."""
    base = {"max_steps": 3, "batch_size": 4, "optim": SGD, "log.every": 1, "log.tensorboard": False}
    config = TrainConfig.from_dict({**base, "output_dir": out / name, **settings})
    chosen = ModelConfig(str(out.parent / "base"), quantize="nf4")
    tokenizer = load_tokenizer(chosen)
    model = load_model(chosen, tokenizer, config, frozen=True, deferred=deferred)
    add_lora(model, LoraConfig(rank=2), chosen)
    teacher = TeacherConfig(str(out.parent / "teacher"), quantize="nf4")
    teacher = load_teacher(teacher, tokenizer, config, deferred=deferred)
    task = Distillation(CausalLM(), teacher)
    hooks = [Export(tokenizer)] if name == "fp32" else []
    Trainer(model, task, ragged(16, 0), config, collate=collate_rows, hooks=hooks).fit()
    packed = [each for module in (model, teacher) for each in module.parameters() if each.dtype == torch.uint8]
    return sum(local(each).numel() for each in packed) / sum(each.numel() for each in packed)


def run_all(out, reference=None):
    held = run(out, "fp32", precision="fp32")
    run(out, "bf16", precision="bf16", activation_checkpointing=True)
    if reference:
        run(out, "stopped", precision="bf16", activation_checkpointing=True, stop_after=1, deferred=False)
        run(out, "stopped", precision="bf16", activation_checkpointing=True)
        join().on_main(lambda: shutil.copytree(reference / "half", out / "moved"))
        run(out, "moved", precision="fp32")
    else:
        run(out, "half", precision="fp32", stop_after=1)
    (out / f"held-{join().rank}.json").write_text(json.dumps(held))


if __name__ == "__main__":
    with reporting():
        run_all(*map(Path, sys.argv[1:]))
