"""Where metrics go: metrics.jsonl, Accelerate's trackers and the terminal."""

import json
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, TensorBoardTracker, get_available_trackers
from tqdm import tqdm

from toolkit.console import count, interactive, log, progress_bar
from toolkit.core.hook import Step
from toolkit.errors import suggest
from toolkit.files import write_atomically
from toolkit.runtime.folder import RunFolder
from toolkit.runtime.record import config_text
from toolkit.runtime.records import find_record, is_test
from toolkit.settings import SettingError, Settings, flat, setting

if TYPE_CHECKING:
    from toolkit.core.config import TrainConfig


@dataclass
class LogConfig(Settings):
    every: int = setting(10, minimum=0)
    """Steps between logs; 0 means only at the end."""
    tensorboard: bool = True
    """Write to the run's tensorboard/ folder."""
    trackers: list[str] = setting(list)
    """More of Accelerate's trackers, such as wandb or mlflow."""
    project: str | None = None
    """The project's name for those trackers. Unset: the name of the run's folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.trackers:
            if name not in LOGGER_TYPE_TO_CLASS:
                raise SettingError("trackers", f"does not know {name}. {suggest(name, LOGGER_TYPE_TO_CLASS)}")
            if name not in map(str, get_available_trackers()):
                raise SettingError("trackers", f"needs {name}, which is not installed. Run `pip install {name}`.")


class Logs:
    """Only the main process writes."""

    def __init__(self, config: "TrainConfig", folder: RunFolder | None, accelerator: Accelerator) -> None:
        self.config, self.accelerator = config, accelerator
        self.folder = folder if accelerator.is_main_process else None
        self._trackers: list[Any] = []
        self._board: Any = None
        self._bar: tqdm | None = None
        self._began = (0, time.monotonic())
        self._last_step: int | None = None

    def open(self, step: int) -> None:
        """Start writing after `step`. What an earlier launch logged beyond it is dropped."""
        self.rewind(step)
        if self._board:
            self._board.log({"config": f"```yaml\n{config_text(self.config)}```"}, step=step + 1)
        if self.accelerator.is_main_process and not self._trackers:
            project = self.config.log.project or Path(self.config.output_dir or "toolkit").name
            for name in set(self.config.log.trackers) - {"tensorboard"}:
                kind = LOGGER_TYPE_TO_CLASS[name]
                tracker = (
                    kind(project, self.config.output_dir or ".") if kind.requires_logging_directory else kind(project)
                )
                with _without_arguments():
                    tracker.start()
                tracker.store_init_configuration({name: str(value) for name, value in flat(self.config).items()})
                self._trackers.append(tracker)
            self.accelerator.trackers += self._trackers

    def rewind(self, step: int) -> None:
        self._began = (step, time.monotonic())
        if not self.folder:
            return
        if self.folder.metrics.exists():
            os.truncate(self.folder.metrics, find_record(self.folder.metrics, step)[1])
        if self.config.log.tensorboard:
            self._finish([self._board])
            self._board = TensorBoardTracker("tensorboard", self.folder.path, purge_step=step + 1)
            self._board.start()
            self.accelerator.trackers.append(self._board)

    def write(self, metrics: Mapping[str, float], amend: bool = False) -> None:
        """Add a step's record, or with `amend` replace the last one."""
        step = int(metrics["step"])
        if self.folder:
            line = json.dumps({key: value if math.isfinite(value) else None for key, value in metrics.items()}) + "\n"
            path = self.folder.metrics
            if amend and path.exists():
                write_atomically(path, path.read_bytes()[: find_record(path, step - 1)[1]].decode() + line)
            else:
                with path.open("a", encoding="utf-8") as file:
                    file.write(line)
        self.accelerator.log({key: value for key, value in metrics.items() if key != "step"}, step=step)

    def write_alone(self, metrics: Mapping[str, float]) -> None:
        """Record an evaluation without training, unless the folder is that of a training run."""
        folder = self.folder
        if folder and folder.has_trained():
            log.info("%s holds a training run, and is left untouched.", folder.path)
            return
        with folder.claimed() if folder else nullcontext():
            if folder:
                write_atomically(folder.config, config_text(self.config))
            self.open(-1)
            self.write(metrics)
            self.close(for_good=True)

    def show_progress(self, step: int, last_step: int | None) -> None:
        self._began, self._last_step = (step, time.monotonic()), last_step
        shape = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {remaining} left"
        self._bar = progress_bar(total=last_step, initial=step, bar_format=shape if last_step else "step {n}{postfix}")

    def tick(self, step: Step, speed: float) -> None:
        if step.reason:
            (log.debug if step.kind == "overflow" else log.warning)(
                "Step %d was skipped: %s.", step.number, step.reason
            )
        if self._bar is not None and not self._bar.disable:
            self._bar.set_postfix_str(f"loss {step.loss:.4f}, {count(speed)} tokens/s", refresh=False)
            self._bar.update(step.number - self._bar.n)

    def say(self, metrics: Mapping[str, float], last: bool) -> None:
        """A logged step as a plain line, which beside a bar goes to the log file only, and then its scores."""
        step, (first, began) = int(metrics["step"]), self._began
        parts = [f"step {step}" + (f"/{self._last_step}" if self._last_step else "")]
        parts += [f"loss {metrics['train/loss_avg']:.4f}", f"lr {metrics['train/lr']:.3g}"]
        parts.append(f"{count(metrics['speed/tokens_per_second'])} tokens/s")
        if self._last_step and step > first:
            left = (time.monotonic() - began) / (step - first) * max(0, self._last_step - step)
            parts.append(f"{tqdm.format_interval(left)} left")
        (log.debug if interactive() else log.info)("  ".join(parts))
        if last:
            self.hide_progress()
        say_scores(step, metrics)

    def hide_progress(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def close(self, for_good: bool) -> None:
        """A paused loop keeps the trackers that would take its return for a new run."""
        self.hide_progress()
        self._finish([self._board, *(self._trackers if for_good else ())])
        self._board, self._trackers = None, [] if for_good else self._trackers

    def _finish(self, trackers: list[Any]) -> None:
        for tracker in filter(None, trackers):
            tracker.finish()
            self.accelerator.trackers.remove(tracker)


@contextmanager
def _without_arguments() -> Iterator[None]:
    """Some trackers record the command line, with any secrets in it."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments


def say_scores(step: int, scores: Mapping[str, float], export_step: int | None = None) -> None:
    """A test set is scored with the weights of `export_step`, where the run ends with earlier ones."""
    sets: dict[str, list[str]] = {}
    for key, value in scores.items():
        if key.startswith("eval/"):
            name, _, metric = key.removeprefix("eval/").partition("/")
            sets.setdefault(name, []).append(f"{metric} {value:.4f}" if abs(value) < 100 else f"{metric} {value:.1f}")
    for name, values in sets.items():
        log.info("%s at step %d: %s", name, (export_step if is_test(name) else None) or step, ", ".join(values))
