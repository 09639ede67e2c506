"""Where metrics go: metrics.jsonl, Accelerate's trackers and the terminal."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, TensorBoardTracker
from tqdm import tqdm

from toolkit.console import count, interactive, log, progress_bar
from toolkit.core.config import LogConfig
from toolkit.core.step import Step
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.metrics_file import find_record
from toolkit.experiment.record import config_text
from toolkit.files import write_atomically
from toolkit.metric_keys import is_test
from toolkit.settings import Settings, flat


class Logs:
    """Only the main process writes."""

    def __init__(
        self, config: LogConfig, settings: Settings, folder: RunFolder | None, accelerator: Accelerator
    ) -> None:
        """`settings` are all those of the run, which are recorded with its metrics."""
        self.config, self.settings, self.accelerator = config, settings, accelerator
        self.folder = folder if accelerator.is_main_process else None
        self._trackers: list[GeneralTracker] = []
        self._board: GeneralTracker | None = None
        self._bar: tqdm | None = None
        self._began = (0, time.monotonic())
        self._last_step: int | None = None

    def open(self, step: int) -> None:
        """Start writing after `step`. What an earlier launch logged beyond it is dropped."""
        self.rewind(step)
        if self._board:
            self._board.log({"config": f"```yaml\n{config_text(self.settings)}```"}, step=step + 1)
        if self.accelerator.is_main_process and not self._trackers:
            self._trackers = [self._start_tracker(name) for name in set(self.config.trackers) - {"tensorboard"}]
            self.accelerator.trackers += self._trackers

    def _start_tracker(self, name: str) -> GeneralTracker:
        kind, folder = LOGGER_TYPE_TO_CLASS[name], self.folder.path if self.folder else None
        project = self.config.project or (folder.name if folder else "toolkit")
        tracker = kind(project, str(folder or ".")) if kind.requires_logging_directory else kind(project)
        with _without_arguments():
            tracker.start()
        tracker.store_init_configuration({key: str(value) for key, value in flat(self.settings).items()})
        return tracker

    def rewind(self, step: int) -> None:
        self._began = (step, time.monotonic())
        if not self.folder:
            return
        if self.folder.metrics.exists():
            os.truncate(self.folder.metrics, find_record(self.folder.metrics, step)[1])
        if self.config.tensorboard:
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
                write_atomically(folder.config, config_text(self.settings))
            self.open(-1)
            self.write(metrics)
            self.close(for_good=True)

    def show_progress(self, step: int, last_step: int | None) -> None:
        self._began, self._last_step = (step, time.monotonic()), last_step
        shape = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {remaining} left"
        self._bar = progress_bar(total=last_step, initial=step, bar_format=shape if last_step else "step {n}{postfix}")

    def tick(self, step: Step, speed: float) -> None:
        if step.reason:
            level = logging.DEBUG if step.kind == "overflow" else logging.WARNING
            log.log(level, "Step %d was skipped: %s.", step.number, step.reason)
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
        log.log(logging.DEBUG if interactive() else logging.INFO, "  ".join(parts))
        if last:
            self.hide_progress()
        say_scores(step, metrics)

    def hide_progress(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def close(self, for_good: bool) -> None:
        """A paused loop keeps the trackers that would take its return for a new run."""
        self.hide_progress()
        self._finish([self._board])
        self._board = None
        if for_good:
            self._finish([*self._trackers])
            self._trackers = []

    def _finish(self, trackers: list[GeneralTracker | None]) -> None:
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
        scored_step = export_step if export_step and is_test(name) else step
        log.info("%s at step %d: %s", name, scored_step, ", ".join(values))
