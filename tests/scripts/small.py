"""A recipe that starts quickly, with every source of randomness and history, and faults on request."""

import os
import signal
import time
from dataclasses import dataclass

import torch

from tests.support import Tagging, network, rows
from toolkit import Hook, RecipeConfig, Trainer, launch
from toolkit.metrics import Accuracy

DEFAULTS = {
    "max_steps": 40,
    "batch_size": 7,
    "micro_batch_size": 2,
    "ramp": {"start": 3, "every": 2},
    "optim": {"lr": 0.01},
    "schedule": {"name": "cosine", "warmup_steps": 4},
    "beta2": {"c": 0.8, "init": 0.5},
    "log": {"every": 1, "tensorboard": False},
    "eval": {"every": 9},
    "checkpoint": {"every": 5},
    "guard": {"patience": 3},
}


@dataclass
class Config(RecipeConfig):
    pause: float = 0.0
    poison: str = ""
    """Steps whose batch is NaN, as 3,4,5."""
    fault: str = ""
    """raise or die: what rank 1 does after step 12, in the launcher's first attempt."""


class Faults(Hook):
    def on_batch_start(self, trainer, batch):
        poisoned = str(trainer.step + 1) in trainer.config.poison.split(",")
        return {**batch, "x": batch["x"] * torch.nan} if poisoned else None

    def on_update(self, trainer, step):
        time.sleep(trainer.config.pause)
        if step.number == 12 and (os.environ.get("RANK"), os.environ.get("TORCHELASTIC_RESTART_COUNT")) == ("1", "0"):
            if trainer.config.fault == "raise":
                raise ZeroDivisionError("a fault on one rank")
            if trainer.config.fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)


def main(config):
    Trainer(network(0.2), Tagging(), rows(), config, evals=rows(5), metrics=[Accuracy()], hooks=[Faults()]).fit()


if __name__ == "__main__":
    launch(main, Config, DEFAULTS)
