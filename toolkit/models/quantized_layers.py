"""Layers that hold their weights packed. They unpack them for the forward pass, and again for the backward pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from toolkit.devices import compute_dtype
from toolkit.model_info import PackedLayer
from toolkit.models import quantized_format

_SUFFIX = "_nf4"


class QuantizedLayer(PackedLayer):
    """Mixed into a layer's own class. In place of a parameter `x`, it has the bytes `x_nf4`."""

    plain_dtype: torch.dtype

    def plain_names(self) -> list[str]:
        return [name.removesuffix(_SUFFIX) for name in self.packed_shapes]

    def plain_shape(self, name: str) -> torch.Size:
        return self.packed_shapes[name + _SUFFIX]

    def unpacked(self, name: str, dtype: torch.dtype) -> Tensor:
        """With the shape that the plain layer's weight has."""
        packed, shape = getattr(self, name + _SUFFIX), self.plain_shape(name)
        if isinstance(self, transformers.Conv1D):
            return _unpack(packed, shape[::-1], dtype).T
        return _unpack(packed, shape, dtype)

    @contextmanager
    def holding(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Have these as parameters for a while, under their plain names."""
        self._parameters.update({name: nn.Parameter(each, requires_grad=False) for name, each in weights.items()})
        try:
            yield
        finally:
            for name in weights:
                del self._parameters[name]


class QuantizedLinear(QuantizedLayer):
    @property
    def weight(self) -> Tensor:
        """For a model that reads it past the layer, as Mamba does."""
        held = self._parameters.get("weight")
        return self.unpacked("weight", self.plain_dtype) if held is None else held

    def forward(self, input: Tensor) -> Tensor:
        shape: Sequence[int] = self.plain_shape("weight")
        if isinstance(self, transformers.Conv1D):
            shape = shape[::-1]
        dtype = compute_dtype(input)
        bias: Any = self.bias
        return _linear(input.to(dtype), self.weight_nf4, shape, None if bias is None else bias.to(dtype))


class QuantizedExperts(QuantizedLayer):
    """Stacks of matrices, which each family multiplies in its own way. They exist only during a pass."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _uncompiled()(self, super().forward, *args, **kwargs)

    def unpack_around(self, adapter: nn.Module) -> None:
        """peft's adapter adds to the stacks before it calls the experts, so it needs them too."""
        adapter.forward = partial(_uncompiled(), self, adapter.forward)


def as_packed(layer: nn.Module, weight: Tensor) -> Tensor:
    """A layer's weight in the order in which it is packed, or the other way: Conv1D keeps its matrix transposed."""
    return weight.T if isinstance(layer, transformers.Conv1D) else weight


def replace_weights(layer: Any, packed: Mapping[str, nn.Parameter]) -> None:
    """Turn a plain layer into a quantised one, given the bytes for each weight's name."""
    plain = {name: layer.get_parameter(name) for name in packed}
    for name, parameter in packed.items():
        delattr(layer, name)
        layer.register_parameter(name + _SUFFIX, parameter)
    kind: type = type(layer)
    layer.__class__ = _quantized_class(kind)
    layer.packed_shapes = {name + _SUFFIX: weight.shape for name, weight in plain.items()}
    layer.plain_dtype = next(iter(plain.values())).dtype


@cache
def _quantized_class(kind: type) -> type:
    mixin = QuantizedLinear if issubclass(kind, nn.Linear | transformers.Conv1D) else QuantizedExperts
    return type(f"Quantized{kind.__name__}", (mixin, kind), {})


@cache
def _uncompiled() -> Callable[..., Any]:
    """The compiler cannot follow a module whose parameters come and go."""
    return torch.compiler.disable(_run_unpacked)


def _run_unpacked(experts: QuantizedExperts, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    names = experts.plain_names()
    if hasattr(experts, names[0]):  # An adapter around them has unpacked them.
        return forward(*args, **kwargs)
    dtype = compute_dtype(next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)))

    def run(*inputs: Any) -> Any:
        with experts.holding({name: experts.unpacked(name, dtype) for name in names}):
            return forward(*inputs, **kwargs)

    # Recomputing is the one way to keep the stacks out of the graph, whatever the family and the adapter do with them.
    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)


# Operators, which the compiler cannot look into. It would unpack once for both passes, and keep the result.


@torch.library.custom_op("toolkit::nf4_unpack", mutates_args=())
def _unpack(packed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return quantized_format.unpack(packed, shape, dtype)


@torch.library.custom_op("toolkit::nf4_linear", mutates_args=())
def _linear(input: Tensor, packed: Tensor, shape: Sequence[int], bias: Tensor | None) -> Tensor:
    return F.linear(input, quantized_format.unpack(packed, shape, input.dtype), bias).contiguous()


@torch.library.custom_op("toolkit::nf4_input_gradient", mutates_args=())
def _input_gradient(gradient: Tensor, packed: Tensor, shape: Sequence[int]) -> Tensor:
    return (gradient @ quantized_format.unpack(packed, shape, gradient.dtype)).contiguous()


def _keep_packed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, ctx.shape, bias = inputs
    ctx.trains_bias = bias is not None and bias.requires_grad
    ctx.save_for_backward(packed)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_input = _input_gradient(gradient, ctx.saved_tensors[0], ctx.shape) if ctx.needs_input_grad[0] else None
    of_bias = gradient.reshape(-1, ctx.shape[0]).sum(dim=0) if ctx.trains_bias else None
    return of_input, None, None, of_bias


_linear.register_autograd(_backward, setup_context=_keep_packed)
_unpack.register_fake(lambda packed, shape, dtype: packed.new_empty(shape, dtype=dtype))
_linear.register_fake(lambda input, packed, shape, bias: input.new_empty(*input.shape[:-1], shape[0]))
_input_gradient.register_fake(lambda gradient, packed, shape: gradient.new_empty(*gradient.shape[:-1], shape[1]))
