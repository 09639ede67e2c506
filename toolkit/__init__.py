"""A thin training loop on Hugging Face Accelerate."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from toolkit.collector import not_collecting

if TYPE_CHECKING:
    from toolkit.checkpoint.config import CheckpointConfig
    from toolkit.core.config import EvalConfig, ExportConfig, LogConfig, TrainConfig
    from toolkit.core.context import StepContext
    from toolkit.core.engine import Engine, ExtraModule
    from toolkit.core.guard import GuardConfig
    from toolkit.core.hook import Hook
    from toolkit.core.runner import Runner
    from toolkit.core.step import Step
    from toolkit.core.task import Task
    from toolkit.core.trainer import Trainer
    from toolkit.distributed.layout import ParallelConfig
    from toolkit.errors import TrainingError, UsageError
    from toolkit.loader.plan import RampConfig
    from toolkit.loader.rows import Row
    from toolkit.metrics.recorder import record
    from toolkit.recipe import CausalEvalConfig, RecipeConfig, ScoredEvalConfig, launch
    from toolkit.run import Run
    from toolkit.settings import Settings, setting

__all__ = [
    "CausalEvalConfig",
    "CheckpointConfig",
    "Engine",
    "EvalConfig",
    "ExportConfig",
    "ExtraModule",
    "GuardConfig",
    "Hook",
    "LogConfig",
    "ParallelConfig",
    "RampConfig",
    "RecipeConfig",
    "Row",
    "Run",
    "Runner",
    "ScoredEvalConfig",
    "Settings",
    "Step",
    "StepContext",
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
    "CausalEvalConfig": "recipe",
    "CheckpointConfig": "checkpoint.config",
    "Engine": "core.engine",
    "EvalConfig": "core.config",
    "ExportConfig": "core.config",
    "ExtraModule": "core.engine",
    "GuardConfig": "core.guard",
    "Hook": "core.hook",
    "LogConfig": "core.config",
    "ParallelConfig": "distributed.layout",
    "RampConfig": "loader.plan",
    "RecipeConfig": "recipe",
    "Row": "loader.rows",
    "Run": "run",
    "Runner": "core.runner",
    "ScoredEvalConfig": "recipe",
    "Settings": "settings",
    "Step": "core.step",
    "StepContext": "core.context",
    "Task": "core.task",
    "TrainConfig": "core.config",
    "Trainer": "core.trainer",
    "TrainingError": "errors",
    "UsageError": "errors",
    "launch": "recipe",
    "record": "metrics.recorder",
    "setting": "settings",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'toolkit' has no attribute {name!r}")
    home = f"toolkit.{_HOMES[name]}"
    if home not in sys.modules:
        with not_collecting():
            import_module(home)
    return getattr(import_module(home), name)
