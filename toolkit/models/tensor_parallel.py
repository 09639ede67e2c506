"""Split a transformers model by its own tensor-parallel plan."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from toolkit.distributed.features import Feature, require
from toolkit.distributed.mesh import sum_over
from toolkit.errors import UsageError
from toolkit.loaded_info import loaded_info
from toolkit.model_info import whole_model
from toolkit.models.lm.plain import is_plain
from toolkit.models.versions import require_transformers

_SUMMED = "replicated_with_grad_allreduce"
_STYLES = {"colwise", "rowwise", "colwise_gather_output", "rowwise_split_input", "embedding_rowwise", _SUMMED}
_INSTEAD = "Use FSDP2 alone, with accelerate_configs/fsdp.yaml."


def checked_plan(model: Any, size: int) -> dict[str, str]:
    """How each layer is split over `size` processes, by patterns of their names."""
    if is_plain(model):
        require(["tensor"], [Feature.PLAIN_MODULE])
    name, config = type(model).__name__, model.config.get_text_config()
    if loaded_info(model).lora:
        require(["tensor"], [Feature.LORA])
    if not getattr(model.base_model, "tp_plan", None):
        raise UsageError(f"--parallel.tensor: transformers has no tensor-parallel plan for {name}. {_INSTEAD}")
    require_transformers("5.27", "--parallel.tensor", _INSTEAD)
    from transformers.distributed import DistributedConfig

    plan = model._resolve_parallel_plans(DistributedConfig(tp_size=size))[0]
    if unknown := set(plan.values()) - _STYLES:
        raise UsageError(
            f"--parallel.tensor: the plan of {name} uses {min(unknown)}, which is not supported. {_INSTEAD}"
        )
    for field in ("num_attention_heads", "num_key_value_heads"):
        if (heads := getattr(config, field, None) or 0) % size:
            raise UsageError(f"--parallel.tensor {size} does not divide the model's {field}, {heads}. Lower it.")
    return plan


def split_model(model: Any, mesh: DeviceMesh) -> None:
    plan = checked_plan(whole_model(model), mesh.size())
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    names = {module: key for key, module in model.named_modules()}
    held = {key for module, key in names.items() if next(module.parameters(), None) is not None}
    held |= {key for key, _ in model.named_parameters(remove_duplicate=False)}
    plan = {key: style for key, style in plan.items() if key in held}  # A pipeline's stage has only some layers.
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is not None and head.weight is embedding.weight:
        head.weight = nn.Parameter(torch.empty_like(head.weight))  # The plan wants two; the layout ties them again.
        if names[embedding] not in plan:
            plan = {key: style for key, style in plan.items() if not key.startswith(names[head])}
    model._mesh_manager = None
    apply_tensor_parallelism(model, mesh, {key: style for key, style in plan.items() if style != _SUMMED})
    for module, key in names.items():
        if plan.get(key) == _SUMMED:
            _sum_gradients(module, mesh)


def _sum_gradients(module: nn.Module, mesh: DeviceMesh) -> None:
    """For a whole parameter that sees only this rank's heads.

    transformers sums the accumulated gradient after every backward pass, which counts the earlier micro-batches again.
    """

    def add_up(gradient: Tensor) -> Tensor:
        gradient = gradient.clone()
        sum_over(mesh, gradient)
        return gradient

    def attach(module: nn.Module, args: Any) -> None:  # At each call, since FSDP2 swaps the parameters.
        for parameter in module.parameters(recurse=False):
            if torch.is_grad_enabled() and parameter.requires_grad and not hasattr(parameter, "summed"):
                parameter.summed = parameter.register_hook(add_up)  # type: ignore[attr-defined]

    module.register_forward_pre_hook(attach)
