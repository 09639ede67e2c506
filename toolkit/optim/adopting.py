"""Take over an optimizer that the user made."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.errors import UsageError
from toolkit.optim.optimizers import refuse_closure


def follow_parameters(
    optimizer: Optimizer, module: nn.Module, names: Mapping[nn.Parameter, str], sharded: bool
) -> None:
    """Point it at the module's parameters as they are now, moved or sharded. `names` has them as they were."""
    refuse_closure(type(optimizer))
    if sharded and optimizer.state:
        raise UsageError("An optimizer that already has state cannot follow sharded weights. Use --optim.name.")
    if any(isinstance(each, Tensor) and each.is_meta for state in optimizer.state.values() for each in state.values()):
        raise UsageError("The optimizer made its state from deferred weights. Use --optim.name, or drop deferred=True.")
    held = dict(module.named_parameters())  # A pipeline's stage has only some.
    for group in optimizer.param_groups:
        if any(parameter not in names for parameter in group["params"]):
            raise UsageError(
                "The optimizer has parameters that the model lacks. Make them part of the model, or of a trained "
                "module in the task's extra_modules."
            )
        kept = [number for number, parameter in enumerate(group["params"]) if names[parameter] in held]
        group["params"] = [held[names[group["params"][number]]] for number in kept]
        if "param_names" in group:
            group["param_names"] = [group["param_names"][number] for number in kept]
    if optimizer.state:
        groups = optimizer.param_groups
        optimizer.load_state_dict(optimizer.state_dict())  # Moves the state to the parameters' device.
        optimizer.param_groups = groups


def refuse_left_out(optimizer: Optimizer, modules: Mapping[str, nn.Module]) -> None:
    """Each of the modules is meant to be trained."""
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for name, module in modules.items():
        if held.isdisjoint(module.parameters()):
            raise UsageError(
                f"The extra module {name!r} is to be trained, and the optimizer has none of its parameters. "
                "Add them to it, with requires_grad set; or say trained=False."
            )
