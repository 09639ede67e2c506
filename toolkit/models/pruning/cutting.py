"""Build a stock model from some of another's layers and MLP neurons."""

import copy
import re
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from huggingface_hub.errors import StrictDataclassError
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


_UNFIT = (IndexError, KeyError, RuntimeError, ValueError, StrictDataclassError)
_MOST_FIXED = 3  # Layers at the start.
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
        """The names of the lists of layers."""
        try:
            return self._resized(self._empty([*range(self.depth), self.depth - 1]))
        except _UNFIT:
            raise self._differs_by_position() from None

    def _resized(self, model: nn.Module) -> list[str]:
        """Another tower, or a layer's experts, may be as many as the layers, but does not follow their number."""
        before, after = _list_lengths(self.whole), _list_lengths(model)
        return [name for name, length in before.items() if length == self.depth != after.get(name, length)]

    def layers(self, model: Any) -> nn.ModuleList:
        """Of the whole, or of a model that is built like it."""
        if len(self._stacks) != 1 or model.config.is_encoder_decoder:
            raise UsageError(
                f"{self._flag} needs a model with one stack of layers, and {type(self.whole).__name__} is not one. "
                "Give a smaller model as --model.name."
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
        if (model := self._attempt(cut)) is None:
            raise self._differs_by_position()
        if self.whole.can_generate():
            model.generation_config = self.whole.generation_config
        return model

    @cached_property
    def fixed_layers(self) -> list[int]:
        """Those that the architecture cannot do without, such as the dense first layers of a mixture of experts."""

        def is_needed(layer: int) -> bool:
            return self._attempt(Cut([other for other in range(self.depth) if other != layer])) is None

        first = list(takewhile(is_needed, range(min(_MOST_FIXED + 1, self.depth))))
        if len(first) == min(_MOST_FIXED + 1, self.depth):
            raise self._differs_by_position()
        return [*first, self.depth - 1] if is_needed(self.depth - 1) else first

    @property
    def attending_layers(self) -> list[int]:
        """A hybrid's that have attention. transformers cannot generate with none of them."""
        kinds = getattr(self.whole.config.get_text_config(), "layer_types", None) or ()
        return [layer for layer, kind in enumerate(kinds) if kind in ("full_attention", "sliding_attention")]

    def _differs_by_position(self) -> UsageError:
        name = type(self.whole).__name__
        return UsageError(f"{self._flag} cannot cut {name}, whose layers differ by position. Use --model.name.")

    def _attempt(self, cut: Cut) -> Any:
        """None where a layer would not be the same in its new place, now or once the model is saved and loaded."""
        try:
            model = self._empty(cut.layers, len(cut.neurons[0]) if cut.neurons else None)
            info = loaded_info(self.whole)
            replace(info, identity=dict(info.identity), sources=dict(info.sources)).give_to(model)
            model.load_state_dict(self._weights(model, cut), assign=True)
            is_alike = self._has_all_weights(model, cut) and _loads_as_it_is(model.config.get_text_config())
        except _UNFIT:
            return None
        return model if is_alike else None

    def _has_all_weights(self, model: Any, cut: Cut) -> bool:
        return all(
            layer.state_dict().keys() == self.whole.get_submodule(stack)[index].state_dict().keys()
            for stack in self._resized(model)
            for index, layer in zip(cut.layers, model.get_submodule(stack), strict=True)
        )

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
        stacks = self._stacks if cut.neurons else self._resized(model)
        for name, empty in model.state_dict().items():
            found = (re.fullmatch(rf"({re.escape(stack)})\.(\d+)\.(.+)", name) for stack in stacks)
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


def _loads_as_it_is(config: Any) -> bool:
    """Gemma 4 makes its last layer one of full attention, whatever it was."""
    kinds = getattr(config, "layer_types", None)
    return not kinds or type(config).from_dict(copy.deepcopy(config.to_dict())).layer_types == kinds


def _narrowed(source: deferred.Source, shape: torch.Size, dim: int, kept: Tensor, piece: Piece) -> Tensor:
    return piece.cut(source(Piece.whole(shape)).index_select(dim, kept))


def _list_lengths(model: nn.Module) -> dict[str, int]:
    return {name: len(module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
