"""Cast the weights to half precision once for all the passes of a step. Autocast alone casts them in each."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from toolkit.core.engine import Engine
from toolkit.core.task import Task

_KNOWN = ("toolkit", "transformers")


def keeping_casts(engine: Engine, task: Task, hooks: Sequence[object]) -> AbstractContextManager[Any]:
    """Around a step's passes, between which `hooks` run. Not with a user's code, which might change a weight."""
    packages = {type(each).__module__.partition(".")[0] for each in (task, engine.model, *hooks)}
    is_known = packages.issubset(_KNOWN) and task.couples_rows is False  # A known task may wrap a user's loss.
    saves_memory = engine.recomputes or engine.splits_weights  # The copies would then raise the peak.
    if engine.dtype == torch.float32 or saves_memory or not is_known:
        return nullcontext()
    return torch.autocast(engine.device.type, enabled=False)  # Its cache lasts until the outermost block ends.
