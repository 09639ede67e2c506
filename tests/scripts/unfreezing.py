"""Train with a first layer that a hook lets go after step 2: too late, or as the refusal advises."""

import sys

import torch
from torch.distributed.tensor import DTensor

from tests.support import Tagging, network, rows, trainer
from toolkit import Hook, UsageError

SETTINGS = {"max_steps": 4, "shuffle": False, "optim.max_grad_norm": 0}


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, weight_decay=0.1)


class Unfreeze(Hook):
    def on_step_start(self, trainer):
        trainer.model[0].requires_grad_(trainer.step >= 2)


class HoldStill(Hook):
    def on_gradients(self, trainer):
        if trainer.step < 2:
            trainer.model[0].zero_grad()


def plain_loop():
    model, data = network(), rows()
    optimizer = sgd(model)
    for step in range(4):
        model[0].requires_grad_(step >= 2)
        Tagging().loss(model, torch.utils.data.default_collate(data[4 * step : 4 * step + 4]))[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def trained(hook, frozen):
    model = network()
    model[0].requires_grad_(not frozen)
    trainer(SETTINGS, model, optimizer=sgd(model), hooks=[hook]).fit()
    weights = model.state_dict()
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in weights.items()}


if __name__ == "__main__":
    torch.testing.assert_close(trained(HoldStill(), frozen=False), plain_loop())
    try:
        trained(Unfreeze(), frozen=True)
    except UsageError as error:
        print(error)
    else:
        sys.exit("It was not refused.")
