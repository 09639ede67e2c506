"""adamw8bit on gradients that are the same on every layout: eight_bits.py OUT TENSOR REFERENCE"""

import sys
from pathlib import Path

import pytest
import transformers

from tests.scripts.layouts import KnownGradients, ragged
from toolkit import TrainConfig, Trainer, UsageError
from toolkit.data import collate_rows
from toolkit.distributed.world import join
from toolkit.models import ModelConfig, load_model, load_tokenizer
from toolkit.recipe import reporting
from toolkit.tasks import CausalLM


def train(folder, tensor=1, head_dim=32, known_gradients=True, **settings):
    """The embedding's 257 rows are shared unevenly, and a row of 80 values ends in part of a block."""
    shape = folder.parent / f"shape-{join().rank}"
    sizes = {"hidden_size": 80, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": head_dim}
    transformers.Qwen3Config(**sizes, num_attention_heads=4, num_key_value_heads=2).save_pretrained(shape)
    config = TrainConfig.from_dict(
        {
            "max_steps": 4,
            "batch_size": 4,
            "optim": {"name": "adamw8bit", "lr": 0.01, "max_grad_norm": 0},
            "schedule.name": "cosine",
            "beta2": {"init": 0.5, "c": 0.8},
            "checkpoint.every": 2,
            "log.tensorboard": False,
            "output_dir": folder,
            "parallel.tensor": tensor,
            **settings,
        }
    )
    chosen = ModelConfig(str(shape), from_scratch=True, tokenizer="bytes")
    model = load_model(chosen, load_tokenizer(chosen), config)
    hooks = [KnownGradients()] if known_gradients else []
    Trainer(model, CausalLM(), ragged(16, 0), config, collate=collate_rows, hooks=hooks).fit()


def main(out, tensor, reference):
    train(out / "whole", tensor)
    train(out / "from-one", tensor, **{"checkpoint.resume": reference / "checkpoints/step-00000002"})
    train(out / "bf16", tensor, known_gradients=False, precision="bf16")
    for _ in range(2):
        train(out / "bf16-parts", tensor, known_gradients=False, precision="bf16", stop_after=2)
    if tensor > 1:
        with pytest.raises(UsageError, match=r"cuts through those of a weight of shape \(80, 96\)"):
            train(out / "refused", tensor, head_dim=24)


if __name__ == "__main__":
    with reporting():
        main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
