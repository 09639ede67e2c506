"""The longest row that a model can take."""

from contextlib import suppress
from typing import Any

import torch
import transformers

from toolkit.models.lm.plain import context_length, is_plain

_SIDES = {"seq_len": "encoder", "target_len": "decoder"}


def length_limits(config: Any, model: Any = None) -> dict[str, int | None]:
    """The longest input and target, under the names of their settings. None for no limit."""
    limits = {}
    for name, side in _SIDES.items():
        own = getattr(config, side, None)
        part = (own if isinstance(own, transformers.PreTrainedConfig) else config).get_text_config()
        fields = (f"max_{side}_position_embeddings", "max_position_embeddings", "max_seq_len", "max_target_positions")
        values = (getattr(part, field, None) for field in fields)
        limit = next((value for value in values if isinstance(value, int) and value > 0), None)
        if limit and not getattr(part, "rope_parameters", None):
            limit -= _reserved_positions(_skeleton(part) if model is None else getattr(model, side, model), limit)
        limits[name] = limit
    return limits


def positions(model: Any) -> int | None:
    """The most tokens in a text that the model writes or classifies."""
    return context_length(model) if is_plain(model) else length_limits(model.config, model)["target_len"]


def describe_limits(model: Any) -> dict[str, str]:
    """A line for the summary of a run whose model was named."""
    if is_plain(model) or not model.config.name_or_path:
        return {}
    inputs, targets = length_limits(model.config, model).values()
    if inputs == targets:
        return {"positions": f"up to {inputs:,} tokens"} if inputs else {}
    inputs_text, targets_text = (f"{limit:,}" if limit else "any number of" for limit in (inputs, targets))
    return {"positions": f"{inputs_text} tokens in an input, {targets_text} in a target"}


def _skeleton(config: Any) -> Any:
    with suppress(Exception), torch.device("meta"):  # Not every config has a model of its own, or can build it empty.
        return transformers.AutoModel.from_config(config, trust_remote_code=False)
    return torch.nn.Module()


def _reserved_positions(model: Any, rows: int) -> int:
    """RoBERTa and its kin count positions on from the id of their padding."""
    for name, module in model.named_modules():
        is_table = name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None
        if is_table and module.weight.shape[0] == rows:
            return module.padding_idx + 1
    return 0
