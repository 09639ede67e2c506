"""How much a model multiplies for each token."""

from typing import Any

from torch import nn

from toolkit.model_info import weight_shapes

_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


def multiplied_weights(part: nn.Module, model: Any) -> float:
    """The values of the matrices that a token passes through, in a part of the model."""
    config = _text_config(model)
    experts = next((getattr(config, name) for name in _EXPERTS if getattr(config, name, None)), 1)
    active = (getattr(config, "num_experts_per_tok", None) or experts) / experts
    total = 0.0
    for path, module in part.named_modules():
        if not isinstance(module, nn.Embedding):
            size = sum(shape.numel() for shape in weight_shapes(module).values() if len(shape) > 1)
            total += size * active if "experts" in path.split(".") else size
    return total


def flops_per_token(model: Any, seq_len: float) -> float:
    """6 * (matrix parameters that a token passes through, head included) + 12 * layers * hidden * seq_len."""
    config = _text_config(model)
    attention = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
    return 6 * multiplied_weights(model, model) + 12 * attention * seq_len


def _text_config(model: Any) -> Any:
    return model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
