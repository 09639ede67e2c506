"""The small recipe, in which one rank freezes, dies or is slow, at a chosen place and in its first launch only."""

import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.scripts import small
from tests.support import Tagging, network, rows
from toolkit import Hook, Trainer, launch
from toolkit.checkpoint import snapshot
from toolkit.runtime import control

STEP = 9  # It is evaluated, and the next is saved.


def fault(place, trainer=None):
    """FAULT is `place:how:rank`. The file MARK tells the test that it has happened, and to which process."""
    wanted, how, rank = os.environ.get("FAULT", "::").split(":")
    mark = Path(os.environ.get("MARK", "."))
    if (wanted, rank) != (place, os.environ.get("RANK", "0")) or mark.exists():
        return
    mark.write_text(str(os.getpid()))
    seconds = float(os.environ.get("SECONDS_SLOW", "0"))
    if how in ("stop", "kill"):
        os.kill(os.getpid(), signal.SIGSTOP if how == "stop" else signal.SIGKILL)
    elif how == "quit":
        sys.exit()
    elif how == "sleep":
        time.sleep(10_000)
    elif how == "wait":
        time.sleep(seconds)
    elif how == "declared":
        with trainer.no_timeout():
            time.sleep(seconds)
    else:
        deadline = time.monotonic() + (seconds if how == "compute" else 10_000)
        while time.monotonic() < deadline:
            pass


class Places(Hook):
    def on_update(self, trainer, step):
        time.sleep(trainer.config.pause)
        if step.number == STEP:
            fault("hook", trainer)

    def on_log(self, trainer, metrics):
        if trainer.step == STEP:
            fault("log")

    def on_checkpoint(self, trainer, path):
        if trainer.step > STEP:
            fault("checkpoint", trainer)

    def on_leave(self, trainer, error):
        if error:
            print(f"on_leave got {type(error).__name__}", flush=True)

    def on_run_end(self, trainer):
        trainer.world.on_main(lambda: fault("export"))


class Task(Tagging):
    trainer = None

    def loss(self, model, batch):
        if self.trainer and self.trainer.step >= STEP:
            fault("step" if model.training else "evaluation")
        return super().loss(model, batch)


class Indexed(list):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            self.reads = getattr(self, "reads", 0) + 1
            if self.reads > 20:
                fault("worker")
        return super().__getitem__(index)


class Stream:
    def __iter__(self):
        for index, row in enumerate(rows(400)):
            if index == 60:
                fault("stream")
            yield row


def before(owner, name, place):
    original = getattr(owner, name)

    def faulty(*arguments, **options):
        if Task.trainer.step > STEP:
            fault(place)
        return original(*arguments, **options)

    setattr(owner, name, faulty)


@dataclass
class Config(small.Config):
    stream: bool = False


def main(config):
    data = Stream() if config.stream else Indexed(rows())
    Task.trainer = trainer = Trainer(network(0.2), Task(), data, config, evals=rows(5), hooks=[Places()])
    if os.environ.get("AS_ON_A_GPU"):
        trainer.world.watchdog._orders.reports_a_kill = True
    before(snapshot.Snapshot, "write", "save")
    before(control.Control, "agree", "agreement")
    for step in trainer.steps():
        if step.number == STEP:
            fault("body", trainer)
    fault("exit", trainer)


if __name__ == "__main__":
    launch(main, Config, small.DEFAULTS | {"max_steps": 24})
