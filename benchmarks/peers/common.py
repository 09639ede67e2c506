"""What the peers share: their flags, their rows and their optimizer's settings."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DECAY = 0.01


def flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    for name, kind in {"model": str, "data": Path, "rows": int, "length": int, "steps": int, "lr": float}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--precision", choices=("fp32", "bf16"), required=True)
    parser.add_argument("--micro_rows", type=int, help="For Trainer. Default: the whole step.")
    parser.add_argument("--teacher")
    parser.add_argument("--variant", choices=("padded", "flattened", "trl"))
    parser.add_argument("--lora_rank", type=int, default=0)
    parser.add_argument("--precompute", action="store_true", help="For DPOTrainer's reference.")
    parser.add_argument("--recompute", action="store_true", help="Checkpoint activations.")
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args()


def windows(args: argparse.Namespace) -> torch.Tensor:
    """The run's rows in order, each with one token more than its inputs."""
    ids = torch.from_numpy(np.load(args.data).astype(np.int64))
    return ids.unfold(0, args.length + 1, args.length)[: args.rows * args.steps]


def adamw(model: torch.nn.Module, lr: float, decay: float = DECAY, **options: Any) -> torch.optim.AdamW:
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=lr, fused=True, **options)


def autocast(args: argparse.Namespace) -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=args.precision == "bf16")


def update(step: int, loss: torch.Tensor, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.4f}")
