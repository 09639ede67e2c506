"""Build a stock model from some of another's layers and MLP neurons."""

import copy
import re
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from toolkit.data.hub import Repository
from toolkit.distributed import deferred
from toolkit.distributed.pieces import Piece
from toolkit.errors import UsageError
from toolkit.loaded_info import loaded_info
from toolkit.models.initial_weights import empty_model


class _Mlp(NamedTuple):
    field: str
    """Of the config, which holds the number of neurons."""
    output: str
    """Within a layer, the matrix that takes the neurons' activations."""


_GATED = ("llama", "mistral", "ministral", "ministral3", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3")
_MLPS = {
    **dict.fromkeys(_GATED, _Mlp("intermediate_size", "mlp.down_proj")),
    "phi": _Mlp("intermediate_size", "mlp.fc2"),
    "gpt2": _Mlp("n_inner", "mlp.c_proj"),
    "bert": _Mlp("intermediate_size", "output.dense"),
    "distilbert": _Mlp("hidden_dim", "ffn.lin2"),
}


class Cut(NamedTuple):
    """What a student keeps, by the teacher's indices."""

    layers: list[int]
    neurons: list[list[int]] | None = None
    """Of each of those layers, and as many in each. None for all."""


class Cutter:
    """`whole` is an `auto_class` model from `repository`. `flag` names the cut in errors."""

    def __init__(self, whole: Any, auto_class: Any, repository: Repository, attention: str | None, flag: str) -> None:
        self.whole, self._flag = whole, flag
        repository = replace(repository, revision=loaded_info(whole).revision)
        self._build = partial(empty_model, auto_class, repository, attn_implementation=attention)
        text = whole.config.get_text_config()
        self.depth: int = text.num_hidden_layers
        self._mlp = _MLPS.get(text.model_type)

    @cached_property
    def _stacks(self) -> list[str]:
        """Another tower, or a layer's experts, may be as many as the layers, but does not follow their number."""
        before, after = _list_lengths(self.whole), _list_lengths(self._empty([0] if self.depth > 1 else [0, 0]))
        return [name for name, length in before.items() if length == self.depth != after.get(name, length)]

    def layers(self, model: Any) -> nn.ModuleList:
        """Of the whole, or of a model that is built like it."""
        if len(self._stacks) != 1 or model.config.is_encoder_decoder:
            raise UsageError(
                f"{self._flag} needs a model with one stack of layers, and {type(self.whole).__name__} is none. Use "
                "--student.layers or --model.name."
            )
        return model.get_submodule(self._stacks[0])

    def mlp_outputs(self, model: Any) -> list[nn.Module]:
        """For each layer, what takes its neurons' activations. Empty where the MLP is not known."""
        return [layer.get_submodule(self._mlp.output) for layer in self.layers(model)] if self._mlp else []

    @cached_property
    def width(self) -> int | None:
        """The neurons in each MLP, where those can be cut."""
        if not self._mlp:
            return None
        output: Any = self.mlp_outputs(self.whole)[0]
        return output.in_features if isinstance(output, nn.Linear) else len(output.weight)  # GPT-2's is transposed.

    @cached_property
    def neuron_share(self) -> float:
        """What all the neurons are of a layer's parameters."""
        assert self.width
        layer, wider = self.layers(self.whole)[0], self.layers(self._empty([0], 2 * self.width))[0]
        return _parameters(wider) / _parameters(layer) - 1

    def share(self, cut: Cut) -> float:
        """Of the parameters in the whole's layers."""
        sizes = [_parameters(layer) for layer in self.layers(self.whole)]
        share = sum(sizes[index] for index in cut.layers) / sum(sizes)
        if cut.neurons and self.width:
            share *= 1 - self.neuron_share * (1 - len(cut.neurons[0]) / self.width)
        return share

    def model(self, cut: Cut) -> Any:
        """It shares with the whole the weights that lose no neuron. Those that are deferred there are so here."""
        try:
            model = self._empty(cut.layers, len(cut.neurons[0]) if cut.neurons else None)
            info = loaded_info(self.whole)
            replace(info, identity=dict(info.identity), sources=dict(info.sources)).give_to(model)
            model.load_state_dict(self._weights(model, cut), assign=True)
        except (IndexError, KeyError, RuntimeError):
            raise UsageError(
                f"{self._flag} cannot cut {type(self.whole).__name__}, whose layers differ by position. Use "
                "--model.name."
            ) from None
        if self.whole.can_generate():
            model.generation_config = self.whole.generation_config
        return model

    def _empty(self, layers: list[int], width: int | None = None) -> Any:
        architecture = copy.deepcopy(self.whole.config)
        text = architecture.get_text_config()
        for name, value in list(vars(text).items()):
            if isinstance(value, list | tuple) and len(value) == self.depth and "layer" in name:
                setattr(text, name, [value[index] for index in layers])
        text.num_hidden_layers = len(layers)
        if hasattr(text, "attention_types"):  # GPT-Neo's short form of its list of layers.
            text.attention_types = [[text.attention_layers, 1]]
        if width and self._mlp:
            setattr(text, self._mlp.field, width)
        return self._build(architecture)

    def _weights(self, model: Any, cut: Cut) -> dict[str, Tensor]:
        theirs, sources, weights = self.whole.state_dict(keep_vars=True), deferred.Sources(self.whole), {}
        for name, empty in model.state_dict().items():
            found = (re.fullmatch(rf"({re.escape(stack)})\.(\d+)\.(.+)", name) for stack in self._stacks)
            if not (match := next(filter(None, found), None)):
                weights[name] = theirs[name]
                continue
            stack, number, rest = match[1], int(match[2]), match[3]
            weights[name] = weight = theirs[f"{stack}.{cut.layers[number]}.{rest}"]
            if cut.neurons and self.width and weight.shape != empty.shape:
                dim = 0 if len(weight) != len(empty) else 1
                starts = range(0, weight.shape[dim], self.width)  # Phi-3 has the gate and the input in one matrix.
                kept = torch.tensor([start + neuron for start in starts for neuron in cut.neurons[number]])
                narrowed = partial(_narrowed, sources[weight], weight.shape, dim, kept)
                weights[name] = nn.Parameter(torch.empty(empty.shape, dtype=weight.dtype, device=weight.device))
                deferred.set_values(model, weights[name], narrowed)
        return weights


def _narrowed(source: deferred.Source, shape: torch.Size, dim: int, kept: Tensor, piece: Piece) -> Tensor:
    return piece.cut(source(Piece.whole(shape)).index_select(dim, kept))


def _list_lengths(model: nn.Module) -> dict[str, int]:
    return {name: len(module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
