"""LongRoPE has one set of frequencies for short texts and one for long ones.

transformers chooses by the longest text in a batch. Here each text gets the set that it would get alone.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.devices import send


def switching_length(model: Any) -> int | None:
    """The most tokens that count as short. None for a model whose frequencies are fixed."""
    switching = (part for part in _ropes(model) if part.get("rope_type") == "longrope")
    return next((part["original_max_position_embeddings"] for part in switching), None)


def depends_on_length(model: Any) -> bool:
    """Whether a position's frequencies depend on the highest position beside it."""
    return any(part.get("rope_type") in ("longrope", "dynamic") for part in _ropes(model))


def _ropes(model: Any) -> list[dict[str, Any]]:
    rope = getattr(model.config.get_text_config(), "rope_parameters", None)
    return [part for part in ([rope, *rope.values()] if rope else []) if isinstance(part, dict)]


@contextmanager
def own_frequencies(model: nn.Module, lengths: Tensor, switch: int) -> Iterator[None]:
    """Around one forward pass. `lengths` has the length of the text that each of its (row, position) belongs to."""
    with ExitStack() as hooks:
        if lengths.shape[1] > switch:
            for module in model.modules():
                if hasattr(module, "original_inv_freq") or isinstance(getattr(module, "rope_type", None), dict):
                    hook = partial(_mix, is_long=lengths > switch, switch=switch)
                    hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


def _mix(module: nn.Module, args: Any, kwargs: Any, output: Any, is_long: Tensor, switch: int) -> Any:
    """With no position past the switch, the module gives the short set, and a short text's positions are as before."""
    if "position_ids" in kwargs:
        kwargs = {**kwargs, "position_ids": kwargs["position_ids"].clamp(max=switch - 1)}
    else:
        args = (args[0], args[1].clamp(max=switch - 1), *args[2:])
    short = module.forward(*args, **kwargs)

    def choose(of_long: Tensor, of_short: Tensor) -> Tensor:
        return torch.where(send(is_long, of_long.device)[..., None], of_long, of_short)

    return choose(output, short) if isinstance(output, Tensor) else tuple(map(choose, output, short))
