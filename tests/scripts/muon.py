"""Muon's update on any layout, with known gradients: OUT. Each rank writes its FLOPs and its weights."""

import sys
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

from tests.tasks.test_causal_lm import build
from toolkit import Engine
from toolkit.optim import OptimConfig, build_optimizer


def main(out):
    model = build("llama", num_hidden_layers=3)
    engine = Engine(model, lambda model: build_optimizer(model, OptimConfig(name="muon", lr=0.01)))
    generator = torch.Generator().manual_seed(0)
    with FlopCounterMode(display=False) as counter:
        for _ in range(2):
            for each in model.parameters():
                whole = torch.randn(each.shape, generator=generator).to(engine.device)
                is_split = isinstance(each, DTensor)
                each.grad = (
                    distribute_tensor(whole, each.device_mesh, each.placements, src_data_rank=None)
                    if is_split
                    else whole
                )
            engine.optimizer.step()
    weights = [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]
    torch.save((counter.get_total_flops(), [each.detach() for each in weights]), Path(out, f"{engine.world.rank}.pt"))
    engine.world.barrier()


if __name__ == "__main__":
    main(sys.argv[1])
