"""Which fields of a batch a model takes. A transformers model swallows any other without a word."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import transformers
from torch import Tensor, nn

from toolkit.errors import UsageError
from toolkit.models.lm.plain import name_of

_FROM_TOKENIZERS = ("attention_mask", "token_type_ids")  # They give these also to a model that has no use for them.
_names: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


def input_names(model: nn.Module) -> set[str]:
    """Those that its forward names, or that of a transformers model within it."""
    if model not in _names:
        parts = [model, *(part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))]
        _names[model] = {
            name
            for part in parts
            for name, parameter in inspect.signature(part.forward).parameters.items()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        }
    return _names[model]


def own_input_names(model: nn.Module) -> Collection[str]:
    """Those that the outermost transformers model names, past a wrapper such as peft's."""
    outermost = next((part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)), model)
    return inspect.signature(outermost.forward).parameters


def other_fields(batch: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if name not in known}


def refuse_unused(model: nn.Module, fields: Mapping[str, Any], harmless: Collection[str] = _FROM_TOKENIZERS) -> None:
    """An array that the model does not take. One value for each row may be for a metric, and passes."""
    for name, value in fields.items():
        is_array = isinstance(value, Tensor) and value.ndim > 1
        if is_array and name not in harmless and name not in input_names(model):
            raise UsageError(
                f'The batch has "{name}", which {name_of(model)} does not take and the loss does not read. Remove it '
                "from the rows, or override the task's loss to use it."
            )
