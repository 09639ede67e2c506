"""What every recipe does around its own job: read flags, meet the other processes, and report errors."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from toolkit import seeds
from toolkit.collector import keeping_what_exists
from toolkit.console import is_main, printable
from toolkit.core.config import EvalConfig, TrainConfig
from toolkit.core.hook import Hook
from toolkit.distributed.agreement import refuse_other_settings
from toolkit.distributed.precision import resolve_precision
from toolkit.distributed.world import World, join, joined
from toolkit.errors import TrainingError, UsageError
from toolkit.experiment.code import Module, code_of, meaning_of, recipe_modules
from toolkit.experiment.command import Command, default_folder, same
from toolkit.experiment.effects import Effects
from toolkit.experiment.record import as_stored
from toolkit.experiment.stored import StoredRun, launching, read_stored
from toolkit.experiment.usage import Usage
from toolkit.flags import CommandLine
from toolkit.harness import BenchmarkEvalConfig
from toolkit.hooks import AlertConfig, MonitorConfig, monitors
from toolkit.optim.optimizers import resolve_optimizer
from toolkit.optim.schedules import resolve_schedule
from toolkit.runtime.control import time_counts_from_here
from toolkit.settings import copied, flat, setting


@dataclass
class RecipeConfig(TrainConfig):
    """The loop's settings and those that every recipe has. A recipe derives from it, and adds its sections."""

    preview: int = setting(0, minimum=0, per_launch=True)
    """Print this many rows as the model sees them, and exit."""
    prepare: bool = setting(False, per_launch=True)
    """Only build the token cache, which needs no GPU, and exit."""
    monitor: MonitorConfig = setting(MonitorConfig, neutral=True)
    alerts: AlertConfig = setting(AlertConfig, neutral=True)

    @property
    def needs_data(self) -> bool:
        """Whether the launch reads any data. One that only scores `--eval.tasks` does not."""
        scores_tasks = isinstance(self.eval, BenchmarkEvalConfig) and self.eval.tasks and self.eval.only
        return bool(self.preview or self.prepare or not scores_tasks)

    def monitors(self) -> list[Hook]:
        """The diagnostics and alerts that the flags ask for."""
        return monitors(self.monitor, self.alerts)

    def require(self, needs: Mapping[str, object], example: str) -> None:
        """Say what the recipe needs, where one of `needs` (a description, and the setting) is not given."""
        if missing := [description for description, value in needs.items() if not value]:
            command = f"accelerate launch {sys.argv[0]} {example}"
            raise UsageError(f"This recipe needs {', and '.join(missing)}. For example:\n  {command}")


@dataclass
class ScoredEvalConfig(EvalConfig):
    """When to evaluate, on how many rows, and with which metrics."""

    metrics: list[str] = setting(list, neutral=True)
    """Scores of generated texts or of classes: built-in names (rouge, bleu, exact_match, accuracy, f1, macro_f1), paths
    of `evaluate` scripts, Hub names, or functions as file.py:name."""


@dataclass
class CausalEvalConfig(ScoredEvalConfig, BenchmarkEvalConfig):
    """When to evaluate, on how many rows, with which metrics of generated answers, and on which benchmarks."""


C = TypeVar("C", bound=RecipeConfig)


def launch(main: Callable[[C], object], config_class: type[C], defaults: Mapping[str, Any] | None = None) -> None:
    """Call `main` with the command line's config, filled from the stored run. A mistake ends it with status 2."""
    with reporting(), time_counts_from_here(), keeping_what_exists():
        line = CommandLine(config_class, sys.argv[1:], defaults or {}, main.__globals__.get("__doc__") or "")
        given = line.given()
        if not given.keys() & {"output_dir", "checkpoint.resume"}:
            _check(line.config())  # The command is whole, so its mistakes need not wait for the other processes.
        command = Command.of(line.defaults, given)
        files = {Path(name).resolve() for name in (sys.argv[0], main.__globals__.get("__file__")) if name}
        command.recipe = sorted(path for path in files if path.suffix == ".py" and path.is_file())
        modules = recipe_modules(command.recipe, (command.defaults | command.given).values())
        command.code, command.displaced = code_of(modules), line.displaced
        world = join(command["parallel.timeout"])
        refuse_other_settings(world, command.defaults | command.given | meaning_of(command.code))
        stored = _find_run(command, given.get("checkpoint.upload", line.defaults.checkpoint.upload), world)

        config = stored.as_before(copied(line.config(stored.inherited), stored.settled))
        config.output_dir = stored.output_dir
        stored.asked = as_stored(flat(config))
        _check(config)
        stored.effects = _effects(config, line, stored, modules)
        stored.effects.check_settings()
        if not (config.preview or config.prepare):
            resolve_precision(config.precision, world)
        seeds.reseed(config.seed, world.device)  # For a model or data that the recipe makes itself.
        with launching(stored):
            main(config)


def _check(config: RecipeConfig) -> None:
    resolve_optimizer(config.optim)
    resolve_schedule(config.schedule)


def _effects(config: RecipeConfig, line: CommandLine[Any], stored: StoredRun, modules: Mapping[str, Module]) -> Effects:
    command = stored.command

    def is_news(name: str) -> bool:
        """A flag that only repeats what its run has is carried on with it."""
        setting = ".".join(name.split(".")[:2])
        if setting not in stored.previous.keys() & command.given.keys():
            return True
        return not same(setting, stored.previous[setting], command[setting])

    flags = [name for name in (*line.typed.values, *line.typed_names) if is_news(name)]
    files = {
        name: layer.path
        for layer in line.files
        for name in layer.values.keys() & command.given.keys() - line.typed.values.keys()
        if layer.path and not layer.is_stored and command[name] and command[name] != command.defaults[name]
    }
    sections = {name.partition(".")[0] for name in command.kinds if "." in name}
    return Effects(config, flags, files, Usage((each.tree for each in modules.values() if each.tree), sections))


def _find_run(command: Command, upload: str | None, world: World) -> StoredRun:
    if command["precision"] in (None, "auto"):
        command.resolved["precision"] = resolve_precision(command["precision"], world)

    def find() -> StoredRun:
        return read_stored(command, command["output_dir"] or default_folder(command, Path(sys.argv[0]).stem), upload)

    return world.on_main(find)


@contextmanager
def reporting() -> Iterator[None]:
    """Around a whole program: the ranks leave together, or an error on any of them ends them all."""
    try:
        yield
        if world := joined():
            world.leave()
    except (UsageError, TrainingError) as error:
        _fail(f"error: {printable(str(error))}", 2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        _fail("Interrupted. Run the same command again to carry on from the last checkpoint.", 1)
    except Exception:
        _fail(printable(traceback.format_exc().rstrip()), 1)


def _fail(message: str, status: int) -> None:
    if world := joined():
        world.report_failure(message, status)
    else:  # Before the ranks have met they all find the same mistake, and whichever exits first ends the others.
        print(message if is_main() else f"[rank {os.environ['RANK']}] {message}", file=sys.stderr, flush=True)
    sys.exit(status)
