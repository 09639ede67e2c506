"""recipes/distill.py, which tells the folder $SWITCHES of its steps, and obeys the files there."""

import os
import runpy
import time
from pathlib import Path

from accelerate import tracking

from tests.support import ROOT
from toolkit import Hook, RecipeConfig
from toolkit.checkpoint import client
from toolkit.models import teacher_cache

SWITCHES = Path(os.environ["SWITCHES"])


class Pace(Hook):
    def on_update(self, trainer, step):
        (SWITCHES / f"pid-{trainer.world.rank}").write_text(str(os.getpid()))
        if trainer.world.is_main:
            with (SWITCHES / "steps").open("a") as steps:
                steps.write(".")
        time.sleep(0.05 if (SWITCHES / "slow").exists() else 0)


class Tracker(tracking.GeneralTracker):
    name, requires_logging_directory, tracker = "comet_ml", False, None

    def __init__(self, *args, **kwargs):
        super().__init__()

    def call(self, *args, **kwargs):
        while (SWITCHES / "tracker hangs").exists():
            time.sleep(0.1)
        if (SWITCHES / "tracker fails").exists():
            raise ConnectionResetError(104, "Connection reset by peer")

    start = store_init_configuration = log = finish = call


monitors = RecipeConfig.monitors
RecipeConfig.monitors = lambda self: [*monitors(self), Pace()]
tracking.LOGGER_TYPE_TO_CLASS["comet_ml"] = Tracker
tracking._available_trackers.append(tracking.LoggerType.COMETML)
client.SILENCE, client.PATIENCE, client.PAUSES = 4, 3, (0.2, 0.5)
teacher_cache.PART_TARGETS = 2000
runpy.run_path(str(ROOT / "recipes/distill.py"), run_name="__main__")
