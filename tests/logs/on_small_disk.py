"""Train on a small file system of this process's own, which is full for some steps and read-only for others."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import flat, records, trainer
from toolkit import Hook, Run
from toolkit.hooks.dumps import Dumps
from toolkit.hooks.profiling import Profile

disk = Path(sys.argv[1])
run = disk / "run"


def fill():
    with suppress(OSError):
        (disk / "filler").write_bytes(bytes(2**22))


def remount(mode):
    subprocess.run(["mount", "-o", f"remount,bind,{mode}", run / "metrics.jsonl"], check=True)


class Faults(Hook):
    def on_step_start(self, trainer):
        if trainer.step == 1:
            fill()
        elif trainer.step == 25:
            (disk / "filler").unlink()
        elif trainer.step == 30:  # A file system that has the run's lock open cannot be made read-only as a whole.
            subprocess.run(["mount", "--bind", run / "metrics.jsonl", run / "metrics.jsonl"], check=True)
            remount("ro")
        elif trainer.step == 35:
            remount("rw")


class FailsWhenFull(Hook):
    def on_update(self, trainer, step):
        fill()
        raise ZeroDivisionError


settings = {"max_steps": 40, "log.tensorboard": True, "checkpoint.background": False}
first = trainer(settings | {"output_dir": run}, hooks=[Faults(), Dumps(3), Profile([(3, 3)])])
first.fit()
with suppress(ZeroDivisionError):
    trainer({"output_dir": disk / "other", "checkpoint.background": False}, hooks=[FailsWhenFull()]).fit()
found = {
    "weights": flat(first.model).tolist(),
    "steps": [record["step"] for record in records(run)],
    "board": [event.step for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")],
    "files": [path.name for folder in ("dumps", "profile") for path in (run / folder).iterdir()],
    "state": Run(run).state,
    "state when full": Run(disk / "other").status().split(None, 1)[1],
}
print(json.dumps(found))
