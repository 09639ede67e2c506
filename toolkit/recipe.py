"""What every recipe does around its own job: read flags, meet the other processes, and report errors."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from toolkit.console import is_main, printable
from toolkit.core.config import TrainConfig
from toolkit.core.control import time_counts_from_here
from toolkit.core.evaluation import EvalConfig
from toolkit.core.hook import Hook
from toolkit.core.parallel.precision import resolve_precision
from toolkit.core.parallel.world import join, joined
from toolkit.errors import TrainingError, UsageError
from toolkit.files import fingerprint
from toolkit.flags import parse
from toolkit.hooks import AlertConfig, MonitorConfig, monitors
from toolkit.optim.optimizers import resolve_optimizer
from toolkit.optim.schedules import resolve_schedule
from toolkit.settings import Settings, field_types, setting


@dataclass
class RecipeConfig(TrainConfig):
    """The loop's settings and those that every recipe has. A recipe derives from it, and adds its sections."""

    preview: int = setting(0, minimum=0, neutral=True)
    """Print this many rows as the model sees them, and exit."""
    prepare: bool = setting(False, neutral=True)
    """Only build the token cache, which needs no GPU, and exit."""
    monitor: MonitorConfig = setting(MonitorConfig, neutral=True)
    alerts: AlertConfig = setting(AlertConfig, neutral=True)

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
    metrics: list[str] = setting(list, neutral=True)
    """Built-in names (rouge, bleu, exact_match, accuracy, f1), paths of `evaluate` scripts, or names on the Hub."""


C = TypeVar("C", bound=RecipeConfig)


def launch(main: Callable[[C], object], config_class: type[C], defaults: Mapping[str, Any] | None = None) -> None:
    """Call `main` with the config that the command line gives. A mistake ends the process with status 2."""
    with reporting(), time_counts_from_here():
        config = parse(config_class, sys.argv[1:], defaults or {}, main.__globals__.get("__doc__") or "")
        resolve_optimizer(config.optim)
        resolve_schedule(config.schedule)
        world = join(config.parallel.timeout)
        if not (config.preview or config.prepare):
            resolve_precision(config.precision, world)
        config.output_dir = config.output_dir or f"runs/{Path(sys.argv[0]).stem}-{experiment_hash(config)}"
        main(config)


@contextmanager
def reporting() -> Iterator[None]:
    """Around a whole program: the ranks leave together, or an error on any of them ends them all."""
    try:
        yield
        if (world := joined()) and dist.is_initialized():
            world.barrier()
            dist.destroy_process_group()
    except (UsageError, TrainingError) as error:
        _fail(f"error: {printable(str(error))}", 2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        _fail("Interrupted. Run the same command again to carry on from the last checkpoint.", 1)
    except Exception:
        _fail(traceback.format_exc().rstrip(), 1)


def _fail(message: str, status: int) -> None:
    if world := joined():
        world.report_failure(message, status)
    else:  # Before the ranks have met they all find the same mistake, and whichever exits first ends the others.
        print(message if is_main() else f"[rank {os.environ['RANK']}] {message}", file=sys.stderr, flush=True)
    sys.exit(status)


def experiment_hash(config: Settings) -> str:
    """Of the settings that shape the result and differ from their defaults, so that a new setting changes no hash."""
    usual = dict(_defaults(type(config)))
    shaping = {name: value for name, value, neutral in config.leaves() if not neutral and value != usual[name]}
    # The order of sources shapes the run, and that of a model's fields or an optimizer's arguments does not.
    shaping |= {
        name: sorted(value.items()) for name, value in shaping.items() if name.endswith((".overrides", ".args"))
    }
    return fingerprint(repr(sorted(shaping.items())))[:8]


def _defaults(cls: type[Settings], prefix: str = "") -> Any:
    for field in fields(cls):
        kind = field_types(cls)[field.name]
        if isinstance(kind, type) and issubclass(kind, Settings):
            yield from _defaults(kind, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.default_factory() if callable(field.default_factory) else field.default
