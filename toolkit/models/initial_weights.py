"""A new model's first weights. Each depends on the seed and its name alone, and a rank draws only its own rows."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from toolkit import seeds
from toolkit.console import log
from toolkit.data.hub import Repository
from toolkit.distributed import deferred
from toolkit.distributed.pieces import Piece, Runs

BLOCK = 2**16
"""So many values in a row come from one generator."""
_NORMAL, _UNIFORM = torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default


@contextmanager
def _matrices_on_meta() -> Iterator[None]:
    """For building a model. Its vectors and buffers stay real, since only a constructor may know their values."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.ndim < 2 or parameter.is_meta:
            return parameter
        return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def empty_model(auto_class: Any, repository: Repository, architecture: Any, **options: Any) -> Any:
    """Its matrices are on `meta`, and have no sources."""
    with _matrices_on_meta():
        model = repository.from_config(auto_class, architecture, **options)
    model.tie_weights()
    return model


def defer_initialisation(model: Any, names: Iterable[str], seed: int, build_whole: Callable[[], Any]) -> None:
    """Have these parameters initialised by the model's own rules. `build_whole` is for a model that has none."""
    initialiser = _Initialiser(copy.deepcopy(model), seed, build_whole)
    for name in names:
        first = model.all_tied_weights_keys.get(name, name)
        deferred.defer(model, model.get_parameter(name), initialiser.source(first))


class _Initialiser:
    """Runs transformers' initialisation on a copy of the model, in which one module at a time is real."""

    def __init__(self, pattern: Any, seed: int, build_whole: Callable[[], Any]) -> None:
        self.pattern, self.seed, self._build_whole = pattern, seed, build_whole
        self._whole: Any = None
        for each in (*pattern.modules(), *pattern.parameters(), *pattern.buffers()):
            each._is_hf_initialized = True

    def source(self, name: str) -> deferred.Source:
        return lambda piece: self._values(name, piece)

    def _values(self, name: str, piece: Piece) -> Tensor:
        values = self._initialised(name, piece)
        if values is not None and not values.isnan().any():
            return values
        if not (built := self.pattern.get_parameter(name)).is_meta:
            return piece.cut(built.detach())
        if self._whole is None:
            log.info("Only the model's constructor initialises %s, so each process builds the whole model.", name)
            with seeds.seeded(self.seed):
                self._whole = self._build_whole()
        return piece.cut(self._whole.get_parameter(name).detach())

    def _initialised(self, name: str, piece: Piece) -> Tensor | None:
        """NaN where the model's rules set no value, and None where they need the weights of other modules."""
        path, _, attribute = name.rpartition(".")
        module = self.pattern.get_submodule(path)
        empty = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        if not empty[attribute].is_floating_point():
            return None
        real = {key: nn.Parameter(torch.empty(each.shape)) for key, each in empty.items() if each.is_floating_point()}
        draws = _LateDraws({each.detach(): seeds.derive(self.seed, path, key) for key, each in real.items()})
        steps = path.split(".") if path else []
        for depth in range(len(steps) + 1):  # A module may also set the weights of those inside it.
            self.pattern.get_submodule(".".join(steps[:depth]))._is_hf_initialized = False
        module._parameters.update(real)
        try:
            with seeds.seeded(seeds.derive(self.seed, path)), draws:
                self.pattern.initialize_weights()
            values = getattr(module, attribute).detach()
        except (NotImplementedError, RuntimeError):
            return None
        finally:
            module._parameters.update(empty)
        draws.carry_out(values, piece.runs[0] if piece.runs else None)
        return piece.cut(values)


class _Draw(NamedTuple):
    tensor: Tensor
    seed: int
    distribution: Any
    """None for a tensor that nothing has set."""
    first: float = 0.0
    second: float = 1.0


class _LateDraws(TorchDispatchMode):
    """Puts off drawing into the given tensors until something reads them. Untouched pages take no memory."""

    def __init__(self, seeds_by_tensor: dict[Tensor, int]) -> None:
        super().__init__()
        self._tensors = {_storage(tensor): tensor for tensor in seeds_by_tensor}
        self._seeds = {_storage(tensor): seed for tensor, seed in seeds_by_tensor.items()}
        self._due = {key: _Draw(tensor, 0, None) for key, tensor in self._tensors.items()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key = _storage(args[0]) if op in (_NORMAL, _UNIFORM) else 0
        if key in self._tensors and args[0].numel() == self._tensors[key].numel():
            self._seeds[key] = seeds.derive(self._seeds[key])  # A second draw gives other values.
            self._due[key] = _Draw(self._tensors[key], self._seeds[key], op, *args[1:])
            return args[0]
        if not op.is_view:
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, Tensor):
                    self.carry_out(each)
        return op(*args, **(kwargs or {}))

    def carry_out(self, tensor: Tensor, rows: Runs | None = None) -> None:
        """The draw that is due for a tensor, in these rows or in all."""
        if (draw := self._due.pop(_storage(tensor), None)) is None:
            return
        flat, width = draw.tensor.numpy().reshape(-1), math.prod(draw.tensor.shape[1:])
        for start, stop in [(0, len(flat))] if rows is None else [(a * width, b * width) for a, b in rows]:
            for block in range(start // BLOCK, math.ceil(stop / BLOCK)):
                _draw_block(draw, block, flat[block * BLOCK : (block + 1) * BLOCK])


def _draw_block(draw: _Draw, block: int, values: np.ndarray) -> None:
    # NumPy's generators take the whole seed, where torch's takes 32 bits. Their values are the same on every CPU.
    generator = np.random.default_rng([draw.seed, block])
    if draw.distribution is _NORMAL:
        generator.standard_normal(dtype=np.float32, out=values)
        values *= draw.second
    elif draw.distribution is _UNIFORM:
        generator.random(dtype=np.float32, out=values)
        values *= draw.second - draw.first
    else:
        values[:] = np.nan
    values += draw.first


def _storage(tensor: Tensor) -> int:
    return 0 if tensor.is_meta else tensor.untyped_storage().data_ptr()
