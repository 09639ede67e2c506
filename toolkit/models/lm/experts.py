"""Multiply a mixture's experts in the run's precision.

Autocast has no rule for the grouped product, so transformers would run it in the type of the weights, which is fp32.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface, batched_mm_experts_forward, grouped_mm_experts_forward

from toolkit.core.runner import Runner
from toolkit.models.lm.plain import is_plain
from toolkit.models.lm.probes import attempt, probe_ids

NAME = "grouped_mm_in_autocast"

_MATRICES = ("gate_up_proj", "up_proj", "down_proj")
_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_WITH_GROUPED_KERNEL = (9, 10)  # Hopper and data-centre Blackwell, in bf16 alone.


def choose_experts(runner: Runner) -> dict[str, str]:
    """Returns a line for the summary, if the model has such experts."""
    model = runner.model
    if is_plain(model) or runner.dtype not in _TYPES:
        return {}
    usual = model.config.get_text_config()._experts_implementation
    layers = [each for each in model.modules() if isinstance(getattr(each, "down_proj", None), Tensor)]
    if usual not in ("auto", "grouped_mm", NAME) or not layers:
        return {}
    if any(layer.down_proj.dtype != runner.dtype for layer in layers):
        model.set_experts_implementation(NAME)
        rows = max(len(layer.down_proj) for layer in layers)  # More tokens than experts, as in training.
        _, reason = attempt(runner, lambda model, tolerance: _run(model, rows))
        if reason:
            model.set_experts_implementation(usual)
            return {"experts": f"in the type of their weights, not {_TYPES[runner.dtype]}: {reason}"}
    about = f"in {_TYPES[runner.dtype]}"
    if runner.device.type == "cuda" and not _has_grouped_kernel(runner.device, runner.dtype):
        about += ", one at a time: torch's grouped kernel needs bf16, and Hopper or Blackwell"
    return {"experts": about}


def _run(model: Any, rows: int) -> None:
    """On the base model, since a classifier may take no batch without a padding token."""
    model.base_model(input_ids=probe_ids(model, 2, 0).repeat(rows, 1), use_cache=False)


def _has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in _WITH_GROUPED_KERNEL


class _Cast:
    """The experts, with their matrices in another type."""

    def __init__(self, experts: nn.Module, dtype: torch.dtype) -> None:
        self._experts, self._dtype = experts, dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experts, name)
        return value.to(self._dtype) if name in _MATRICES else value


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    device = hidden_states.device.type
    if not torch.is_autocast_enabled(device):
        return grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    if not torch.is_grad_enabled() and top_k_index.numel() < experts.num_experts:  # Generating: cast only the chosen.
        return batched_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    dtype = torch.get_autocast_dtype(device)
    output = grouped_mm_experts_forward(_Cast(experts, dtype), hidden_states.to(dtype), top_k_index, top_k_weights)
    return output.to(hidden_states.dtype)


ExpertsInterface.register(NAME, _forward)
