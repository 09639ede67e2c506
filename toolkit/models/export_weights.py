"""Write the files that `save_file` and `save_pretrained` would, with a few rows in memory at a time."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.core_model_loading import revert_weight_conversion

from toolkit.checkpoint.tensor_file import as_bytes, encoded_header
from toolkit.models.streamed import blocks, whole

SHARD_SIZE = "5GB"
Tensors = Mapping[str, Tensor]


class _File:
    """A safetensors file that is filled in any order. The library writes one only from tensors that are all there."""

    def __init__(self, path: Path, tensors: Tensors) -> None:
        empty = {name: torch.empty(0, dtype=tensor.dtype) for name, tensor in tensors.items()}
        header, end = json.loads(save(empty, {"format": "pt"})[8:]), 0  # In its order, and with its names of types.
        self.path, self._starts = path, {}
        for name in filter(tensors.__contains__, header):
            self._starts[name], end = end, end + tensors[name].numel() * tensors[name].element_size()
            header[name] |= {"shape": list(tensors[name].shape), "data_offsets": [self._starts[name], end]}
        self._header_size = path.write_bytes(encoded_header(header))

    def write(self, name: str, tensor: Tensor) -> None:
        with self.path.open("r+b") as file:
            file.seek(self._header_size + self._starts[name])
            for block in blocks(tensor.shape):
                file.write(as_bytes(tensor[block]))


def write_file(path: Path, tensors: Tensors) -> None:
    file = _File(path, tensors)
    for name, tensor in tensors.items():
        file.write(name, tensor)


def write_model(model: Any, tensors: Tensors, folder: Path) -> None:
    """Write tensors of the model's state under the names, and in the form, that transformers stores them in."""
    shapes = _on_meta(tensors)
    with _Origins(shapes) as origins:
        stored = revert_weight_conversion(model, dict(shapes))
    shards = split_torch_state_dict_into_shards(_on_meta(stored), max_shard_size=SHARD_SIZE)
    files = {
        file: _File(folder / file, {name: stored[name] for name in names})
        for file, names in shards.filename_to_tensors.items()
    }
    by_layer: dict[str, dict[str, Tensor]] = {}
    for name, empty in shapes.items():
        by_layer.setdefault(_layer_of(name), {})[name] = empty
    for inputs, outputs in origins.groups(stored):
        if len(outputs) == 1 and stored[outputs[0]] is shapes[inputs[0]]:  # Only renamed.
            converted = {outputs[0]: tensors[inputs[0]]}
        else:
            beside = by_layer[_layer_of(inputs[0])]  # A conversion may ask for weights that it does not mix with these.
            converted = revert_weight_conversion(model, beside | {name: whole(tensors[name]) for name in inputs})
        for name in outputs:
            files[shards.tensor_to_filename[name]].write(name, converted[name])
        del converted
    if shards.is_sharded:
        metadata = {"total_parameters": model.num_parameters(), **shards.metadata}
        index = json.dumps({"metadata": metadata, "weight_map": shards.tensor_to_filename}, indent=2, sort_keys=True)
        (folder / "model.safetensors.index.json").write_text(index + "\n", encoding="utf-8")


def _layer_of(name: str) -> str:
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else ""


def _on_meta(tensors: Tensors) -> dict[str, Tensor]:
    return {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()}


class _Origins(TorchFunctionMode):
    """Follows which of the named tensors go into each one that is computed."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self._names: dict[Tensor, frozenset[str]] = {tensor: frozenset([name]) for name, tensor in tensors.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        names = frozenset[str]().union(*(self._names.get(each, ()) for each in _tensors_in((args, kwargs))))
        self._names.update(dict.fromkeys(_tensors_in(result), names))
        return result

    def groups(self, computed: Tensors) -> Iterable[tuple[list[str], list[str]]]:
        """The smallest sets of named tensors that can be converted apart, each with the names of what it gives."""
        group_of: dict[str, frozenset[str]] = {}
        for tensor in computed.values():
            joined = self._names[tensor].union(*(group_of.get(name, ()) for name in self._names[tensor]))
            group_of.update(dict.fromkeys(joined, joined))
        outputs: dict[frozenset[str], list[str]] = {}
        for name, tensor in computed.items():
            outputs.setdefault(group_of[min(self._names[tensor])], []).append(name)
        return [(sorted(inputs), names) for inputs, names in outputs.items()]


def _tensors_in(values: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
