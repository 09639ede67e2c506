"""What a model tells the loop, beyond being a module."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

_ATTRIBUTE, _WHOLE = "_toolkit_info", "_toolkit_whole"


@dataclass
class ModelInfo:
    """`load_model` gives one to each model. It stays with the module, through a deep copy and inside a wrapper."""

    origin: str = ""
    """Where the model came from, for the summary."""
    remarks: list[str] = field(default_factory=list)
    """Further lines about it, for the summary."""
    identity: dict[str, Any] = field(default_factory=dict)
    """What a resume must find unchanged."""
    meaning: dict[str, Any] = field(default_factory=dict)
    """What its weights are worthless without, such as the tokenizer. Loading them alone compares this."""
    decisions: dict[str, Any] = field(default_factory=dict)
    """What was chosen for it, which the run stores."""
    reloads_frozen_weights: bool = False
    """Whether it gets its frozen weights by itself, so that checkpoints leave them out."""
    optional_weights: dict[str, bool] = field(default_factory=dict)
    """The weights that a run may gain on its way, and so a checkpoint may lack. True for those that start at zero."""
    sources: dict[torch.Tensor, Any] = field(default_factory=dict, repr=False, compare=False)
    """The `Source` of each weight that is still on `meta`."""

    def give_to(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self


class PackedLayer(nn.Module):
    """A layer with frozen parameters that are bytes, each of which stands for a weight."""

    packed_shapes: dict[str, torch.Size]
    """The shape of that weight, by the parameter's name."""


def weight_shapes(module: nn.Module) -> dict[nn.Parameter, torch.Size]:
    """Of a module's own parameters, as the model's architecture has them."""
    packed = module.packed_shapes if isinstance(module, PackedLayer) else {}
    return {each: packed.get(name, each.shape) for name, each in module.named_parameters(recurse=False)}


def note_whole(part: nn.Module, whole: nn.Module) -> None:
    vars(part)[_WHOLE] = whole


def is_staged(model: nn.Module) -> bool:
    """Whether a pipeline has left only a part of it in this process."""
    return _WHOLE in vars(model)


def whole_model(model: nn.Module) -> Any:
    """For its names and shapes: the model, or of one that `is_staged` a whole copy on `meta`."""
    return vars(model).get(_WHOLE, model)


def parameter_count(model: nn.Module) -> int:
    """However they are stored. A tied weight counts once."""
    shapes = {each: shape for module in whole_model(model).modules() for each, shape in weight_shapes(module).items()}
    return sum(shape.numel() for shape in shapes.values())


def own_info(model: nn.Module) -> ModelInfo | None:
    """What was given to this very module. Changes to it last."""
    return vars(model).get(_ATTRIBUTE)


def infos_within(model: nn.Module) -> dict[str, ModelInfo]:
    """The infos of the model and of the models that it wraps, by their modules' names."""
    return {name: info for name, module in model.named_modules() if (info := own_info(module))}


def model_info(model: nn.Module) -> ModelInfo:
    """For reading: all that the model and those inside it tell, under the whole model's names."""
    infos = infos_within(model)
    merged = ModelInfo(origin=", ".join(info.origin for info in infos.values() if info.origin))
    for name, info in infos.items():
        suffix, prefix = (f" of {name}", f"{name}.") if name else ("", "")
        merged.identity |= {key + suffix: value for key, value in info.identity.items()}
        merged.meaning |= {key + suffix: value for key, value in info.meaning.items()}
        merged.remarks += info.remarks
        merged.decisions |= info.decisions
        merged.optional_weights |= {prefix + key: value for key, value in info.optional_weights.items()}
    return merged


def reloaded_weights(model: nn.Module) -> set[nn.Parameter]:
    """The frozen parameters that need no place in a checkpoint."""
    reloaded: set[nn.Parameter] = set()
    for name, info in infos_within(model).items():
        parameters = list(model.get_submodule(name).parameters())
        frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        # A wrapper's wholly frozen copy, such as a moving average, has frozen adapters that nothing loads again.
        is_frozen_copy = name != "" and len(frozen) == len(parameters)
        if info.reloads_frozen_weights and not is_frozen_copy:
            reloaded.update(frozen)
    return reloaded
