"""Run code on tensors that have shapes and no values, and note when each takes and frees its memory."""

import logging
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_FAKE_LOG = logging.getLogger(FakeTensor.__module__)
_MOST_REAL = 2**22  # Values. What depends on no weight, such as positions, is computed for real up to this size.


Origin = Literal["cast weight", "sum", "other"]


@dataclass
class Allocation:
    size: int
    shape: torch.Size
    origin: Origin
    made: int
    """On the tracer's clock."""
    freed: int | None = None


class Tracer(TorchDispatchMode):
    """Models and tasks branch on their batch, so that keeps its values. Whatever a weight touches has none."""

    def __init__(self) -> None:
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.allocations: list[Allocation] = []
        self.now = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._weights: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __enter__(self) -> "Tracer":
        _FAKE_LOG.disabled = True  # It would print a traceback for each error that is handled here.
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _FAKE_LOG.disabled = False
        super().__exit__(*error)

    def weight(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        """A tensor that is not noted."""
        with self.fake:
            tensor = torch.empty(shape, dtype=dtype)
        self._known.add(tensor.untyped_storage())
        self._weights.add(tensor.untyped_storage())
        return tensor

    def tick(self) -> int:
        self.now += 1
        return self.now

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if function is torch.ops.prim.device.default:
            return function(*args)
        if not any(isinstance(each, FakeTensor) for each in inputs):
            result = self._real_if_small(function, lambda: function(*args, **(kwargs or {})))
        elif function is torch.ops.aten._local_scalar_dense.default:
            return 1.0 if args[0].is_floating_point() else 1
        elif function is torch.ops.aten._grouped_mm.default:  # Its rule for shapes takes only bf16.
            result = function(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **(kwargs or {})).to(args[0].dtype)
        else:
            result = function(*args, **(kwargs or {}))
        self._known.update(each.untyped_storage() for each in inputs)
        origin: Origin = "sum" if function is torch.ops.aten.add.Tensor else "other"
        if function is torch.ops.aten._to_copy.default and inputs[0].untyped_storage() in self._weights:
            origin = "cast weight"
        tree_map_only(Tensor, lambda tensor: self._note(tensor, origin), result)
        return result

    def _real_if_small(self, function: Any, call: Callable[[], Any]) -> Any:
        if not (function.is_view or function._schema.is_mutable):
            with suppress(RuntimeError), self.fake:  # Its shape may depend on the values.
                result = call()
                if any(isinstance(each, Tensor) and each.numel() > _MOST_REAL for each in tree_leaves(result)):
                    return result
        return call()

    def _note(self, tensor: Tensor, origin: Origin) -> None:
        if (storage := tensor.untyped_storage()) not in self._known:
            self._known.add(storage)
            allocation = Allocation(storage.nbytes(), tensor.shape, origin, self.tick())
            self.allocations.append(allocation)
            weakref.finalize(storage, self._free, allocation).atexit = False

    def _free(self, allocation: Allocation) -> None:
        allocation.freed = self.tick()


def first_line(error: Exception) -> str:
    """Why something could not be traced."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:160]}"
