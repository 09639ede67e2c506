"""Cast the weights to half precision once for all the passes of a step. Autocast alone casts them in each."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from toolkit.core.engine import Engine
from toolkit.core.task import Task

_KNOWN = {"torch", "transformers", "peft", "toolkit"}


def keeping_casts(engine: Engine, task: Task, hooks: Sequence[object], passes: int) -> AbstractContextManager[Any]:
    """Around a step's passes, between which `hooks` run. Not with a user's code, which might change a weight."""
    # In these cases, copies that outlive the backward pass would raise the peak.
    if engine.dtype == torch.float32 or passes < 2 or engine.recomputes or engine.splits_weights:
        return nullcontext()
    is_known = _KNOWN.issuperset(map(_package_of, (task, *hooks, *_code_in(engine.model))))
    if not is_known or task.couples_rows is not False:  # A known task may wrap a user's loss.
        return nullcontext()
    return torch.autocast(engine.device.type, enabled=False)  # Its cache lasts until the outermost block ends.


def _code_in(model: nn.Module) -> Iterator[object]:
    for module in model.modules():
        yield from (module, module.forward)
        for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks):
            yield from hooks.values()


def _package_of(code: object) -> str:
    code = code.func if isinstance(code, partial) else code
    return str(getattr(code, "__module__", "")).partition(".")[0]
