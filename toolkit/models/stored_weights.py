"""A pretrained model whose weights stay in its files until a piece is asked for.

transformers loads the model onto `meta`, which settles its types, its ties and what the files lack. Its own renamings
and conversions then say which stored tensors make each weight.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as conversions
from transformers import modeling_utils

from toolkit.distributed import deferred
from toolkit.distributed.deferred import Source
from toolkit.distributed.filling import assign
from toolkit.distributed.pieces import Piece


def weight_files(model: Any, name: str, revision: str | None) -> list[Path]:
    """Those that `from_pretrained` has just chosen."""
    files, _ = modeling_utils._get_resolved_checkpoint_files(
        name,
        variant=None,
        gguf_file=None,
        use_safetensors=None,
        user_agent=None,
        is_remote_code=model.is_remote_code(),
        transformers_explicit_filename=getattr(model.config, "transformers_weights", None),
        download_kwargs={"revision": revision, "local_files_only": True},
    )
    return [Path(file) for file in files]


def stored_sources(model: Any, files: list[Path]) -> dict[Tensor, Source]:
    """Of the model's parameters and buffers that the files give in the right shape."""
    stored: dict[str, Tensor] = {}
    for file in files:
        stored |= modeling_utils.load_state_dict(file)  # Views of the mapped file: nothing is read yet.
    wanted = model.state_dict(keep_vars=True)
    sources: dict[Tensor, Source] = {}
    groups: dict[str, _Conversion] = {}
    for key, name, converter, pattern in _renamed(model, stored, wanted):
        if converter:
            groups.setdefault(name, _Conversion(name, converter)).inputs[pattern].append(stored[key])
        elif stored[key].shape == wanted[name].shape:
            sources.setdefault(wanted[name], deferred.held(stored[key]))
    if groups:
        converting = _Converting(copy.deepcopy(model))  # The model itself will be adapted, cut and sharded.
        for group in groups.values():
            for name, shape in converting.shapes(group).items():
                if name in wanted and shape == wanted[name].shape:
                    sources[wanted[name]] = converting.source(group, name, shape)
    return sources


def _renamed(model: Any, stored: Mapping[str, Tensor], wanted: Any) -> Iterator[tuple[str, str, Any, str]]:
    """Each stored name that has a place: its name in the model, and the converter and pattern that it matches."""
    rules = model._weight_conversions
    renamings = [rule for rule in rules if isinstance(rule, conversions.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, conversions.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    prefix = model.base_model_prefix
    for key in sorted(stored, key=conversions.dot_natural_key):
        name, pattern = conversions.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = conversions.rename_source_key(key, [], [], prefix, wanted)
        if name in wanted:
            yield key, name, by_pattern.get(pattern), pattern


@dataclass(eq=False)
class _Conversion:
    """Stored tensors that become one weight or several, as a layer's experts become a stack."""

    first_name: str
    converter: Any
    inputs: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    def of_member(self, index: int) -> "_Conversion":
        return replace(self, inputs={pattern: [tensors[index]] for pattern, tensors in self.inputs.items()})


class _Converting:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._convert_whole = lru_cache(maxsize=1)(partial(_convert, model))  # A weight may be read in many pieces.

    def shapes(self, conversion: _Conversion) -> dict[str, torch.Size]:
        empty = {pattern: [each.to("meta") for each in tensors] for pattern, tensors in conversion.inputs.items()}
        return {name: each.shape for name, each in _convert(self.model, replace(conversion, inputs=empty)).items()}

    def source(self, conversion: _Conversion, name: str, shape: torch.Size) -> Source:
        stored = [tensor for tensors in conversion.inputs.values() for tensor in tensors]
        first, *others = conversion.converter.operations
        if type(first) is conversions.Transpose and not others and len(stored) == 1:
            is_left = first.check_dims and stored[0].shape == shape
            return deferred.held(stored[0] if is_left else stored[0].transpose(first.dim0, first.dim1))
        if not _has_a_row_for_each_member(conversion, shape[0]):
            return lambda piece: piece.cut(self._convert_whole(conversion)[name])

        def read(piece: Piece) -> Tensor:
            values = torch.empty(piece.sizes, dtype=reduce(torch.promote_types, {each.dtype for each in stored}))
            within = Piece(shape[1:], piece.runs[1:])
            for place, row in enumerate(row for start, stop in piece.runs[0] for row in range(start, stop)):
                values[place] = within.cut(_convert(self.model, conversion.of_member(row))[name][0])
            return values

        return read


def _has_a_row_for_each_member(conversion: _Conversion, rows: int) -> bool:
    """Then a rank converts only its own experts, one at a time."""
    first, *others = conversion.converter.operations
    return (
        type(first) is conversions.MergeModulelist
        and first.dim == 0
        and all(type(each) is conversions.Concatenate and each.dim > 0 for each in others)
        and {len(tensors) for tensors in conversion.inputs.values()} == {rows}
    )


def _convert(model: Any, conversion: _Conversion) -> dict[str, Tensor]:
    converter = copy.deepcopy(conversion.converter)
    for pattern, tensors in conversion.inputs.items():
        for tensor in tensors:
            converter.add_tensor(conversion.first_name, pattern, pattern, tensor)
    outputs = converter.convert(conversion.first_name, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in outputs.items()}


def tie_equal_weights(model: Any, sources: Mapping[Tensor, Source]) -> None:
    """Where the files have both of two tied weights, transformers ties them only if they are equal."""
    for name, first in list(model.all_tied_weights_keys.items()):
        weight, other = model.get_parameter_or_buffer(name), model.get_parameter_or_buffer(first)
        if weight is other or weight not in sources or other not in sources:
            continue
        parts = zip(*(deferred.in_parts(sources[each], each.shape) for each in (weight, other)), strict=False)
        if weight.shape == other.shape and all(torch.equal(a.to(weight.dtype), b.to(other.dtype)) for a, b in parts):
            assign(model, name, other)
        else:
            del model.all_tied_weights_keys[name]


def are_all_traced(model: Any, sources: Mapping[Tensor, Source], new: list[str]) -> bool:
    """Whether the sources have all that transformers would load, and it would compute no other parameter."""
    loaded = [each for each in model.buffers() if getattr(each, "_is_hf_initialized", False)]
    known = sources.keys() | {model.get_parameter_or_buffer(name) for name in new}
    return known.issuperset([*model.parameters(), *loaded])


def fill_buffers(model: Any, sources: Mapping[Tensor, Source]) -> None:
    """Buffers are small, and real from the start. The model computes those that its files do not have."""
    real = {buffer: torch.empty_like(buffer, device="cpu") for buffer in model.buffers()}
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer in sources:
            real[buffer].copy_(sources[buffer](Piece.whole(buffer.shape)))
            real[buffer]._is_hf_initialized = True  # type: ignore[attr-defined]
        assign(model, name, real[buffer])
    for module in model.modules():
        module._is_hf_initialized = next(module.buffers(), None) is None
    model.initialize_weights()
