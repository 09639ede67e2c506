"""Selective activation checkpointing: a block keeps what is small and costly, and recomputes the rest.

It keeps the output of attention, and of each linear layer that does not widen its input.

Compiled blocks use torch's own selective contexts. Elsewhere those would give wrong gradients where a model changes a
layer's output in place, and would fail where autocast has a weight cached in one pass and not in the other.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

_ATTENTION = {
    "aten::_flash_attention_forward",
    "aten::_scaled_dot_product_cudnn_attention",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "toolkit::cpu_attention",
}
_FEATURES: dict[str, Callable[[Sequence[Any]], tuple[int, int]]] = {  # A linear layer's inputs and outputs.
    "aten::mm": lambda args: args[1].shape,
    "aten::addmm": lambda args: args[2].shape,
    "toolkit::nf4_linear": lambda args: (args[2][1], args[2][0]),
}

_watcher: ContextVar[Callable[[Tensor], object] | None] = ContextVar("watcher", default=None)


def contexts() -> tuple[Any, Any]:
    """For `checkpoint`: what surrounds a block's forward pass, and what surrounds its recomputation."""
    if torch.compiler.is_compiling() or get_proxy_mode():  # torch 2.11 tells only the second way, at this stage.
        return create_selective_checkpoint_contexts(_policy)
    kept: dict[object, Any] = {}
    return _Keeping(kept), _Reusing(kept)


@contextmanager
def watching(see: Callable[[Tensor], object]) -> Iterator[None]:
    """Show each tensor that a block keeps. Autograd's hooks for saved tensors miss them."""
    token = _watcher.set(see)
    try:
        yield
    finally:
        _watcher.reset(token)


def _policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if _is_kept(operator, args, kwargs) else CheckpointPolicy.PREFER_RECOMPUTE


def _is_kept(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    name = operator.name()
    if name in _FEATURES:
        inputs, outputs = _FEATURES[name](args)
        return outputs <= inputs
    if name in _ATTENTION:  # With dropout it must run again, or each later dropout would draw other numbers.
        given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False))
        return not {**given, **kwargs}.get("dropout_p")
    return False


class _Pass(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, kept: dict[object, Any]) -> None:
        super().__init__()
        self._kept, self._calls = kept, Counter[object]()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Self:
        self._calls.clear()
        return super().__enter__()

    def _key(self, operator: Any, args: Sequence[Any]) -> object:
        """The same for the same call in both passes."""
        kind = operator, *(each.shape for each in args if isinstance(each, Tensor))
        self._calls[kind] += 1
        return kind, self._calls[kind]


class _Keeping(_Pass):
    _last_layer: object = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, is_layer = operator(*args, **(kwargs or {})), operator.name() in _FEATURES
        key = None
        if _is_kept(operator, args, kwargs or {}):
            key = self._key(operator, args)
            self._kept[key] = output.clone() if is_layer else tree_map_only(Tensor, Tensor.detach, output)
        if is_layer:
            self._last_layer = key
        return output

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._kept.pop(self._last_layer, None)  # Recomputation usually ends before the block's last layer.
        if see := _watcher.get():
            tree_map_only(Tensor, see, list(self._kept.values()))


class _Reusing(_Pass):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_kept(operator, args, kwargs or {}) and (key := self._key(operator, args)) in self._kept:
            return self._kept.pop(key)
        return operator(*args, **(kwargs or {}))
