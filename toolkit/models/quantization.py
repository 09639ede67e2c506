"""A frozen model in 4 bits: which weights are quantised, and how a run and its exports know that."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm

from toolkit.console import count
from toolkit.distributed import deferred
from toolkit.distributed.features import Feature, require
from toolkit.distributed.layout import ParallelConfig, asked_ways
from toolkit.distributed.pieces import Piece
from toolkit.distributed.world import joined
from toolkit.errors import UsageError, some
from toolkit.files import fingerprint
from toolkit.loaded_info import loaded_info
from toolkit.model_info import parameter_count
from toolkit.models import quantized_format
from toolkit.models.pretrained import has_quantized_files
from toolkit.models.quantized_layers import (
    QuantizedExperts,
    QuantizedLayer,
    QuantizedLinear,
    as_packed,
    replace_weights,
)

NOTE = "base_quantization.json"
"""Beside an adapter that was trained on a quantised base."""

_ROUTERS = ("gate", "router")


def refuse_unfit(flag: str, architecture: Any, frozen: bool, parallel: ParallelConfig) -> None:
    """Before any weight is read. `flag` is the one that asks to quantise."""
    if not frozen:
        raise not_frozen(flag)
    require(asked_ways(parallel) & {"tensor"}, [Feature.QUANTIZED])  # A pipeline does not cut a teacher.
    if has_quantized_files(architecture):
        raise UsageError(
            f"{architecture.name_or_path} is quantised already: its config has a quantization_config. {flag} needs "
            "the original weights, so name the model that it was made from."
        )
    quantized_format.bitsandbytes()


def not_frozen(flag: str) -> UsageError:
    return UsageError(
        f"{flag} is for a frozen model, since 4-bit weights cannot be trained. Add --lora.rank in a recipe that has "
        "it, or drop the flag. To quantise a teacher, use --teacher.quantize."
    )


def quantize(model: Any) -> None:
    """Freeze a model that is on `meta`, and pack its matrices. Each is read and quantised when it is filled."""
    info, chosen = loaded_info(model), _choose(model)
    if not chosen:
        raise UsageError(f"{type(model).__name__} has no linear layer or experts to quantise. Drop the flag.")
    if not all(weight.is_meta for weights in chosen.values() for weight in weights.values()):
        raise UsageError(
            f"{info.origin} cannot be quantised from its files, since transformers converts them as it loads them. "
            "Load it with from_pretrained, write it with save_pretrained, and name that copy."
        )
    for layer, weights in chosen.items():
        packed = {}
        for name, weight in weights.items():
            empty = torch.empty(quantized_format.packed_size(weight.shape), dtype=torch.uint8, device="meta")
            packed[name] = nn.Parameter(empty, requires_grad=False)
            if source := info.sources.pop(weight, None):
                deferred.defer(model, packed[name], partial(_read_packed, layer, source, weight.shape))
        replace_weights(layer, packed)
    model.requires_grad_(False)
    info.quantization = "nf4"
    info.identity["quantization"] = f"nf4 ({fingerprint(sorted(_quantized_weights(model)))[:12]})"
    info.remarks.append(_summary(model))


def _choose(model: Any) -> dict[nn.Module, dict[str, nn.Parameter]]:
    """The weights to quantise, by layer and name. They do not depend on the run's precision."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    below_head = set(model.base_model.modules()) - {model.get_output_embeddings()}
    in_fp32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    chosen: dict[nn.Module, dict[str, nn.Parameter]] = defaultdict(dict)
    for path, layer in model.named_modules():
        for name, weight in layer.named_parameters(recurse=False):
            is_sensitive = any(re.search(rf"\.{each}\.", f".{path}.{name}.") for each in in_fp32)
            if layer in below_head and uses[weight] == 1 and not is_sensitive and _is_product(path, layer, weight):
                chosen[layer][name] = weight
    return chosen


def _is_product(path: str, layer: nn.Module, weight: Tensor) -> bool:
    """Whether it is the matrix of a plain linear layer that is no router, or a stack of experts' matrices."""
    kind, last = type(layer), path.rpartition(".")[2]
    if kind in (nn.Linear, transformers.Conv1D) or kind.__name__ == "FalconLinear":
        return weight.ndim == 2 and last not in _ROUTERS
    return weight.ndim == 3 and (last == "experts" or kind.__name__.endswith("Experts"))


def _pack(layer: nn.Module, weight: Tensor) -> Tensor:
    world = joined()
    device = world.device if world else torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return quantized_format.pack(as_packed(layer, weight), device if device.type == "cuda" else torch.device("cpu"))


def _read_packed(layer: nn.Module, source: deferred.Source, shape: torch.Size, piece: Piece) -> Tensor:
    return piece.cut(_pack(layer, source(Piece.whole(shape))))  # The scales' mean is that of the whole.


def _layers(model: nn.Module) -> dict[str, QuantizedLayer]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, QuantizedLayer)}


def _plain_path(path: str) -> str:
    return path.replace(".base_layer", "")


def _quantized_weights(model: nn.Module) -> dict[str, tuple[QuantizedLayer, str]]:
    """By their names in the plain model."""
    layers = _layers(model).items()
    return {f"{_plain_path(path)}.{name}": (layer, name) for path, layer in layers for name in layer.plain_names()}


def _summary(model: Any) -> str:
    shapes = [shape for layer in _layers(model).values() for shape in layer.packed_shapes.values()]
    values, total = sum(shape.numel() for shape in shapes), parameter_count(model)
    size = tqdm.format_sizeof(sum(map(quantized_format.packed_size, shapes)), "B")
    left: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            left[name.removesuffix(".weight").rpartition(".")[2]] += parameter.numel()
    names = [*(name for name, _ in left.most_common()), "norms and biases"]
    return (
        f"{count(values)} weights ({values / total:.1%}) are in nf4 and take {size}; "
        f"{count(total - values)} are not: {some(names, most=5)}"
    )


@contextmanager
def adapting(model: nn.Module) -> Iterator[None]:
    """While peft adds adapters, the quantised layers show it weights of their plain shapes, which take no memory."""
    with ExitStack() as stack:
        for layer in _layers(model).values():
            device = next(layer.parameters()).device
            zero = torch.zeros((), dtype=layer.plain_dtype, device=device)
            weights = {name: zero.expand(layer.plain_shape(name)) for name in layer.plain_names()}
            stack.enter_context(layer.holding(weights))
        yield
    for path, layer in _layers(model).items():
        outermost = model.get_submodule(_plain_path(path))
        if isinstance(layer, QuantizedExperts) and outermost is not layer:
            layer.unpack_around(outermost)
        elif type(outermost).__name__ == "ParamWrapper":
            raise UsageError(
                f"--lora.targets names a parameter of {_plain_path(path)}, which is quantised. Name the layer itself, "
                "without .weight."
            )


def describe(model: nn.Module, folder: Path) -> None:
    """Write what an adapter's users must know of its base, if that is quantised."""
    if not (layers := _layers(model)):
        return
    note: dict[str, Any] = {"about": "This adapter was trained on its base with the `weights` below in nf4."}
    if all(type(layer).__bases__[-1] in (nn.Linear, transformers.Conv1D) for layer in layers.values()):
        plain = [
            _plain_path(path)
            for path, layer in model.named_modules()
            if isinstance(layer, nn.Linear | transformers.Conv1D)
            and not isinstance(layer, QuantizedLinear)
            and ".lora_" not in path
        ]
        note["how to load"] = (
            "Give this folder to `toolkit generate`. Or load the base with quantization_config="
            "transformers.BitsAndBytesConfig(**bitsandbytes), and then the adapter with peft.PeftModel.from_pretrained."
        )
        note["bitsandbytes"] = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "llm_int8_skip_modules": plain,
        }
    else:
        note["how to load"] = (
            "Give this folder to `toolkit generate`. transformers cannot quantise all of these weights, so other "
            "programs need the run's merged export: run it again with --lora.export merged."
        )
    note["weights"] = list(_quantized_weights(model))
    (folder / NOTE).write_text(json.dumps(note, indent=1))


@torch.no_grad()
def round_as_trained(base: nn.Module, folder: Path) -> None:
    """Give a plain fp32 base the values that the adapter in `folder` was trained on. It may be deferred."""
    if not (folder / NOTE).exists():
        return
    quantized_format.bitsandbytes()
    try:
        names = json.loads((folder / NOTE).read_bytes())["weights"]
        weights = {base.get_parameter(name): base.get_submodule(name.rpartition(".")[0]) for name in names}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{folder / NOTE} is damaged, or is for another base ({error}). Put it back, or export the run again."
        ) from None

    @lru_cache(maxsize=1)  # An export reads a weight some rows at a time.
    def rounded(layer: nn.Module, source: deferred.Source, shape: torch.Size) -> Tensor:
        return _rounded(layer, source(Piece.whole(shape)))

    def read(layer: nn.Module, source: deferred.Source, shape: torch.Size, piece: Piece) -> Tensor:
        return piece.cut(rounded(layer, source, shape))

    sources = deferred.sources(base)
    for weight, layer in weights.items():
        if weight.is_meta:
            deferred.defer(base, weight, partial(read, layer, sources[weight], weight.shape))
        else:
            weight.data = _rounded(layer, weight).contiguous()


def _rounded(layer: nn.Module, weight: Tensor) -> Tensor:
    unpacked = quantized_format.unpack(_pack(layer, weight), as_packed(layer, weight).shape, torch.float32)
    return as_packed(layer, unpacked)


def unpacked_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The quantised weights of a model that is not sharded, in fp32 and under their plain names, one at a time."""
    for plain_name, (layer, name) in _quantized_weights(model).items():
        yield plain_name, layer.unpacked(name, torch.float32)
