"""Weights that several layers share."""

from typing import Any

from torch import nn


def has_tied_head(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def shared_parameters(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each place of a parameter but its first."""
    seen, found = set(), []
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter in seen:
                found.append((module, name))
            seen.add(parameter)
    return found


def untie(model: Any) -> None:
    """Give each layer a copy of its own, and say so in the config, or loading would tie them again."""
    for module, name in shared_parameters(model):
        shared = getattr(module, name)
        setattr(module, name, nn.Parameter(shared.detach().clone(), shared.requires_grad))
    model.all_tied_weights_keys = {}
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
