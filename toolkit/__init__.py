"""A thin training loop on Hugging Face Accelerate."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toolkit.core.config import TrainConfig
    from toolkit.core.engine import Engine
    from toolkit.core.hook import Hook
    from toolkit.core.parallel.layout import ParallelConfig
    from toolkit.core.task import Task
    from toolkit.core.trainer import Trainer
    from toolkit.errors import TrainingError, UsageError
    from toolkit.metrics.recorder import record
    from toolkit.recipe import RecipeConfig, ScoredEvalConfig, launch
    from toolkit.run import Run
    from toolkit.settings import Settings, setting

__all__ = [
    "Engine",
    "Hook",
    "ParallelConfig",
    "RecipeConfig",
    "Run",
    "ScoredEvalConfig",
    "Settings",
    "Task",
    "TrainConfig",
    "Trainer",
    "TrainingError",
    "UsageError",
    "launch",
    "record",
    "setting",
]

# Imported on first use, so that the `toolkit` command answers without loading torch.
_HOMES = {
    "Engine": "core.engine",
    "Hook": "core.hook",
    "ParallelConfig": "core.parallel.layout",
    "Task": "core.task",
    "TrainConfig": "core.config",
    "Trainer": "core.trainer",
    "TrainingError": "errors",
    "UsageError": "errors",
    "RecipeConfig": "recipe",
    "Run": "run",
    "ScoredEvalConfig": "recipe",
    "Settings": "settings",
    "launch": "recipe",
    "setting": "settings",
    "record": "metrics.recorder",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    return getattr(import_module(f"toolkit.{_HOMES[name]}"), name)
