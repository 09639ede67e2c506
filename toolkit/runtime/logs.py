"""Where metrics go: metrics.jsonl, Accelerate's trackers and the terminal."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext

from accelerate import Accelerator
from tqdm import tqdm

from toolkit.console import count, interactive, log, progress_bar
from toolkit.core.config import LogConfig
from toolkit.core.step import Step
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.lock import locked
from toolkit.experiment.metrics_file import MetricsFile
from toolkit.experiment.record import config_text
from toolkit.files import write_atomically
from toolkit.metric_keys import is_test
from toolkit.runtime.tracked_run import Outcome
from toolkit.runtime.trackers import Trackers
from toolkit.settings import Settings
from toolkit.side_channels import say_losses


class Logs:
    """Only the main process writes. Each destination is a side channel."""

    def __init__(
        self,
        config: LogConfig,
        settings: Settings,
        folder: RunFolder | None,
        accelerator: Accelerator,
        tracking: Callable[[], Mapping[str, str]],
    ) -> None:
        """`settings` are all those of the run, which are recorded with its metrics."""
        self.settings = settings
        self.folder = folder if accelerator.is_main_process else None
        self._file: MetricsFile | None = None
        self._trackers = Trackers(config, settings, self.folder.path if self.folder else None, accelerator, tracking)
        self._is_open = False
        self._bar: tqdm | None = None
        self._began = (0, time.monotonic())
        self._last_step: int | None = None

    def open(self, step: int) -> None:
        """Start writing after `step`. What an earlier launch logged beyond it is dropped."""
        self._is_open = True
        if self.folder and not self._file:
            self._file = MetricsFile(self.folder.metrics)
        self.rewind(step)
        self._trackers.open(step)

    def rewind(self, step: int) -> None:
        self._began = (step, time.monotonic())
        if self._file:
            self._file.rewind(step)
        self._trackers.rewind(step)

    def write(self, metrics: Mapping[str, float]) -> None:
        """Add a step's record."""
        if self._file:
            self._file.write(metrics)
        self._trackers.log({key: value for key, value in metrics.items() if key != "step"}, int(metrics["step"]))

    def write_first(self, metrics: Mapping[str, float]) -> None:
        """The record from before the first step. It replaces one that a launch which saved nothing has left."""
        step = int(metrics["step"])
        if self._file:
            self._file.rewind(step - 1)
        self.write(metrics)
        self._began = (step, time.monotonic())

    def amend(self, logged: Mapping[str, float], more: Mapping[str, float]) -> None:
        """Add to the last step's record, which may be from an earlier launch."""
        step = int(logged["step"])
        if not self._is_open:
            self.open(step)
        if self._file:
            self._file.amend({**logged, **more})
        self._trackers.log(more, step)

    def write_alone(self, metrics: Mapping[str, float]) -> None:
        """Record an evaluation without training, unless the folder is that of a training run."""
        folder = self.folder
        if folder and folder.has_trained():
            log.info("%s holds a training run, and is left untouched.", folder.path)
            return
        with locked(folder) if folder else nullcontext():
            if folder:
                text = config_text(self.settings)
                folder.keep_trying(folder.config.name, lambda: write_atomically(folder.config, text))
            self.open(-1)
            self.write(metrics)
            self.close("finished")
            say_losses()

    def show_progress(self, step: int, last_step: int | None) -> None:
        self._began, self._last_step = (step, time.monotonic()), last_step
        self._bar = progress_bar(total=last_step, initial=step, bar_format=_bar_format(last_step))

    def tick(self, step: Step, speed: float, last_step: int | None) -> None:
        self._last_step = last_step
        if step.reason:
            level = logging.DEBUG if step.kind == "overflow" else logging.WARNING
            log.log(level, "Step %d was skipped: %s.", step.number, step.reason)
        if self._bar is not None and not self._bar.disable:
            self._bar.total, self._bar.bar_format = last_step, _bar_format(last_step)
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

    def close(self, outcome: Outcome | None) -> None:
        """A loop that is only paused has no outcome."""
        self.hide_progress()
        self._is_open = False
        if self._file:
            self._file.flush()
        self._trackers.close(outcome)


def _bar_format(last_step: int | None) -> str:
    if last_step:
        return "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix}, {remaining} left"
    return "step {n}{postfix}"


def say_scores(step: int, scores: Mapping[str, float], export_step: int | None = None) -> None:
    """A test set is scored with the weights of `export_step`, where the run ends with earlier ones."""
    sets: dict[str, list[str]] = {}
    for key, value in scores.items():
        if key.startswith("eval/"):
            name, _, metric = key.removeprefix("eval/").partition("/")
            sets.setdefault(name, []).append(f"{metric} {_spelt(value)}")
    for name, values in sets.items():
        scored_step = export_step if export_step and is_test(name) else step
        log.info("%s at step %d: %s", name, scored_step, ", ".join(values))


def _spelt(score: float) -> str:
    if isinstance(score, int):
        return str(score)
    return f"{score:.4f}" if abs(score) < 100 else f"{score:.1f}"
