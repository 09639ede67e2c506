"""Put peft's adapters on what `--lora.targets` names. Every target must match something."""

import copy
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import transformers
from torch import nn

from toolkit import lazy_bitsandbytes, lazy_torchao
from toolkit.console import log
from toolkit.errors import UsageError, suggest

ALL = "all-linear"
_LINEAR = (nn.Linear, transformers.Conv1D)
_LAYERS = (*_LINEAR, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)


def means_all(targets: Sequence[str]) -> bool:
    return not targets or any(target.lower() == ALL for target in targets)


def inject(model: Any, adapters: Any, targets: Sequence[str]) -> None:
    """Complete peft's config `adapters` with the targets, and add them to the model."""
    import peft

    adapters.target_modules, adapters.target_parameters = set(), set()
    if named := [target for target in targets if target.lower() != ALL]:
        _add_named(model, adapters, named)
    if means_all(targets):
        _add_all(model, adapters)
    if "mamba" in model.config.model_type and all(name.endswith("dt_proj") for name in targets or [ALL]):
        raise UsageError("--lora.targets: Mamba reads the weight of dt_proj directly, past any adapter. Add in_proj.")
    adapters.fan_in_fan_out = any(isinstance(module, transformers.Conv1D) for module in model.modules())
    dropout = adapters.lora_dropout
    if adapters.target_parameters:  # peft has no dropout for these, and then refuses it for all.
        adapters.lora_dropout = 0.0
    else:
        adapters.target_parameters = None
    try:
        with quietly():
            peft.inject_adapter_in_model(adapters, model)
    except ValueError as error:
        raise UsageError(f"--lora.targets does not fit: {str(error)[:300]} {_choices(model)}") from None
    if dropout != adapters.lora_dropout:
        _add_dropout(model, dropout)


@contextmanager
def quietly() -> Iterator[None]:
    """Without peft's warnings of what is seen to: a tied layer is untied to merge, and it turns Conv1D by itself."""
    with warnings.catch_warnings(), lazy_torchao.adding_adapters(), lazy_bitsandbytes.adding_adapters():
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|fan_in_fan_out)")
        yield


def adapt_embedding(model: Any, adapters: Any, name: str) -> None:
    """Add one more target to a model that has its adapters."""
    from peft.tuners.lora import Embedding

    layer = Embedding(model.get_submodule(name), "default", adapters, r=adapters.r, lora_alpha=adapters.lora_alpha)
    model.set_submodule(name, layer)
    adapters.target_modules = {*adapters.target_modules, name}


def _add_named(model: Any, adapters: Any, targets: Sequence[str]) -> None:
    layers, matrices, older = _layers(model), _matrices(model), _older_expert_names(model, adapters)
    for target in targets:
        is_pattern = not re.fullmatch(r"[\w.-]*", target)
        names = _matching_pattern(target, [*layers, *matrices, *older]) if is_pattern else [target]
        if not names:
            raise UsageError(
                f"--lora.targets: the pattern {target} matches nothing. It must match a whole name, such as "
                f"{layers[len(layers) // 2]}."
            )
        adapters.target_modules.update(names)
    _convert(model, adapters)
    weights = [f"{layer}.weight" for layer in layers]
    for name in sorted(adapters.target_modules):
        if _named(name, matrices) or (_named(name, weights) and not _named(name, layers)):
            adapters.target_parameters.add(name)
            if not _named(name, layers):
                adapters.target_modules.remove(name)
    unmatched = [name for name in adapters.target_modules if not _named(name, layers)]
    unmatched += [name for name in adapters.target_parameters if not _named(name, [*matrices, *weights])]
    if unmatched:
        near = suggest(min(unmatched), _short_names(model))
        raise UsageError(
            f"--lora.targets: {type(model).__name__} has nothing to adapt by the name of "
            f"{', '.join(map(repr, sorted(unmatched)))}. {near if near.endswith('?') else ''} {_choices(model)}"
        )


def _add_all(model: Any, adapters: Any) -> None:
    """Every linear layer but the head, and the experts, which transformers keeps as stacks of matrices."""
    named, adapters.target_modules = adapters.target_modules, ALL
    _convert(model, adapters)  # For some mixtures of experts, peft has its own reading: routers too, and double ranks.
    head = model.get_output_embeddings()
    linear = {name: module for name, module in model.named_modules() if isinstance(module, _LINEAR)}
    # A router that is a kind of linear layer returns its choices too, which an adapter cannot add to.
    unfit = {name for name, module in linear.items() if module is head or "Router" in type(module).__name__}
    unfit |= {name for name in linear if _is_refused_by_peft(model, adapters, name)}
    short = {name.rpartition(".")[2] for name in unfit}
    fit = {name if name.rpartition(".")[2] in short else name.rpartition(".")[2] for name in linear.keys() - unfit}
    others = [name for name, _ in model.named_modules() if name not in linear]
    if any(_named(name, others) for name in fit):
        fit = linear.keys() - unfit
    adapters.target_modules = named | fit
    stacks = [name for name in _matrices(model) if _is_of_experts(model, name)]
    adapters.target_parameters |= {".".join(name.split(".")[-2:]) for name in stacks}
    if frozen := [name for name in _matrices(model) if ".experts." in name and name not in stacks]:
        log.warning("peft cannot adapt experts in the form of %s, so they stay frozen.", frozen[0])


def _is_of_experts(model: Any, name: str) -> bool:
    owner = name.rpartition(".")[0]
    is_named_so = owner.endswith(".experts") or type(model.get_submodule(owner)).__name__.endswith("Experts")
    return is_named_so and model.get_parameter(name).ndim == 3


def _convert(model: Any, adapters: Any) -> None:
    """Turn the names that experts had as separate layers, such as w1 or up_proj, into those of their stacks."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    try:
        convert_peft_config_for_transformers(adapters, model, None)
    except ValueError as error:
        raise UsageError(f"--lora.targets: {error} Name both, or neither.") from None


def _older_expert_names(model: Any, adapters: Any) -> list[str]:
    """Those that peft converts for this model, so that a pattern which was written for them still matches."""
    owners = [name for name, _ in model.named_modules() if name.endswith(".experts")]
    for names in (("w1", "w2", "w3"), ("gate_proj", "up_proj")):
        trial = copy.deepcopy(adapters)
        trial.target_modules = set(names)
        _convert(model, trial)
        if trial.target_parameters:
            return [f"{owner}.{name}" for owner in owners for name in names]
    return []


def _is_refused_by_peft(model: Any, adapters: Any, name: str) -> bool:
    """Such as Mamba's out_proj, whose weight goes straight into a fused kernel."""
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    with suppress(ValueError):
        _check_lora_target_modules_mamba(adapters, model, name.rpartition(".")[2])
        return False
    return True


def _add_dropout(model: Any, dropout: float) -> None:
    from peft.tuners.lora import LoraLayer, ParamWrapper

    layers = [each for each in model.modules() if isinstance(each, LoraLayer) and not isinstance(each, ParamWrapper)]
    if not layers:
        raise UsageError("--lora.dropout cannot act on experts, and nothing else is a target. Drop it.")
    for layer in layers:
        layer.lora_dropout["default"] = nn.Dropout(dropout)
    log.info("--lora.dropout acts on the adapters of layers, and not on those of experts.")


def _layers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, _LAYERS)]


def _matrices(model: nn.Module) -> list[str]:
    """The weights that belong to no layer that peft can wrap."""
    layers = set(_layers(model))
    found = [name for name, parameter in model.named_parameters() if parameter.ndim in (2, 3)]
    return [name for name in found if name.rpartition(".")[0] not in layers and not name.endswith("bias")]


def _named(target: str, names: Iterable[str]) -> bool:
    return any(name == target or name.endswith(f".{target}") for name in names)


def _matching_pattern(pattern: str, names: Iterable[str]) -> list[str]:
    try:
        return [name for name in names if re.fullmatch(pattern, name)]
    except re.error as error:
        raise UsageError(
            f"--lora.targets: {pattern} is no name and no regular expression ({error}). Any text is written .*, and a "
            """pattern with a comma goes in a list: "['PATTERN']"."""
        ) from None


def _short_names(model: nn.Module) -> list[str]:
    names = [name.split(".")[-1] for name in _layers(model)]
    return sorted({*names, *(".".join(name.split(".")[-2:]) for name in _matrices(model))})


def _choices(model: nn.Module) -> str:
    return f"It has: {', '.join(_short_names(model))}."
