"""Selective recomputation gives the gradients of none, on the launcher's layout: recomputing.py TENSOR"""

import sys

import torch

from tests.tasks.test_causal_lm import build, example
from toolkit import Engine, ParallelConfig
from toolkit.distributed.pieces import local
from toolkit.recipe import reporting
from toolkit.tasks import CausalLM


def gradients(how, precision, tensor):
    model, task = build("qwen3"), CausalLM()
    options = {"precision": precision, "parallel": ParallelConfig(tensor=tensor), "split": task.split}
    engine = Engine(model, lambda model: torch.optim.SGD(model.parameters()), activation_checkpointing=how, **options)
    task.setup(engine)
    model.train()
    engine.backward(engine.run(lambda model: task.loss(model, example()[0])[0]) * (1 + engine.data_rank))
    engine.finalize_gradients()
    return [local(parameter.grad) for parameter in model.parameters()]


if __name__ == "__main__":
    with reporting():
        found = [gradients(how, "bf16", int(sys.argv[1])) for how in (False, "selective")]
        torch.testing.assert_close(*found, rtol=0, atol=0)
        print("equal gradients")
