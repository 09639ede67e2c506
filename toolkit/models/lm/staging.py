"""Choose where a causal transformers model is cut into pipeline stages, and check that on a copy."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from toolkit.distributed.blocks import blocks
from toolkit.distributed.cuts import Cuts, keep_stages, run_stage
from toolkit.distributed.weightless import copy_with, with_made_up_weights
from toolkit.errors import UsageError
from toolkit.models.flops import multiplied_weights
from toolkit.models.lm.probes import MODEL_ERRORS, probe_ids, relative_error

_TOKENS = 6
_ROUNDING = 1e-4


class _Seen(NamedTuple):
    """In the plain forward pass."""

    order: list[nn.Module]
    """The modules as they were called."""
    outputs: dict[nn.Module, Any]
    """Of the blocks."""
    logits: Tensor


@torch.no_grad()
def choose_cuts(whole: Any, count: int, device: torch.device) -> Cuts:
    """`count` stages of about equal work, which together give the model's own logits. `whole` needs no weights."""
    model: Any = with_made_up_weights(whole, device)
    if "flash" in model.config._attn_implementation:  # It takes no fp32.
        model.set_attn_implementation("sdpa")
    try:
        seen = _plain_pass(model)
    except MODEL_ERRORS as error:
        raise _uncuttable(model, f"a copy without its weights raised {type(error).__name__}") from error
    cuts = _balanced(model, seen, count)
    # What runs before the blocks is the first stage's, unless later blocks need it too, as Gemma 4's do.
    for front in ([0], range(count)):
        cuts = replace(cuts, users=_users(model, seen, cuts, front))
        if not (fault := _fault(model, cuts, seen.logits)):
            return cuts
    raise _uncuttable(model, f"its blocks pass on more than hidden states ({fault})")


def _logits(model: Any) -> Tensor:
    return model(input_ids=probe_ids(model, _TOKENS, 0), use_cache=False).logits


def _plain_pass(model: Any) -> _Seen:
    order: list[nn.Module] = []
    outputs: dict[nn.Module, Any] = {}
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, args: order.append(module)))
        for block in blocks(model):
            hooks.enter_context(
                block.register_forward_hook(lambda module, args, output: outputs.update({module: output}))
            )
        logits = _logits(model)
    return _Seen(order, outputs, logits)


def _balanced(model: Any, seen: _Seen, count: int) -> Cuts:
    def runs_in_order(stack: nn.ModuleList) -> bool:
        own = set(stack)
        return bool(own) and own <= seen.outputs.keys() and [each for each in seen.order if each in own] == list(stack)

    stacks = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}
    names = [name for name, stack in stacks.items() if runs_in_order(stack)]
    if len(names) != 1:
        raise _uncuttable(model, "it does not run one list of blocks, each once")
    stack = list(stacks[names[0]])
    cuts, output = replace(cuts_by_cost(model, stack, count), stack=names[0]), seen.outputs[stack[0]]
    if isinstance(output, Tensor):
        return replace(cuts, width=output.numel() // _TOKENS)
    return replace(cuts, width=output[0].numel() // _TOKENS, outputs=len(output))


def cuts_by_cost(model: Any, own_blocks: Sequence[nn.Module], count: int) -> Cuts:
    """Only their borders."""
    if len(own_blocks) < count - 1:
        raise UsageError(f"{len(own_blocks)} blocks and a head do not make {count} stages. Lower --parallel.pipeline.")
    costs = [multiplied_weights(each, model) for each in (*own_blocks, model.get_output_embeddings())]
    return Cuts([min(border, len(own_blocks)) for border in even_borders(costs, count)])


def even_borders(costs: Sequence[float], count: int) -> list[int]:
    """Of `count` runs of the costs, none empty, whose sums have the least variance."""
    totals = [0, *accumulate(costs)]

    @cache
    def best(runs: int, stop: int) -> tuple[float, list[int]]:
        if runs == 1:
            return totals[stop] ** 2, [0, stop]
        tries = ((start, *best(runs - 1, start)) for start in range(runs - 1, stop))
        return min((squares + (totals[stop] - totals[start]) ** 2, [*found, stop]) for start, squares, found in tries)

    return best(count, len(costs))[1]


def _users(model: Any, seen: _Seen, cuts: Cuts, front: Sequence[int]) -> dict[str, list[int]]:
    """A module that is never called, such as a list of parameters, goes with the one that holds it."""
    stack = model.get_submodule(cuts.stack)
    inside, first, last = set(stack.modules()), seen.order.index(stack[0]), seen.order.index(stack[-1])
    by_module: dict[nn.Module, set[int]] = {}
    for time, module in enumerate(seen.order):
        stages = front if time < first else [cuts.count - 1] if time > last else range(cuts.count)
        by_module.setdefault(module, set()).update(stages)

    by_parameter: dict[Tensor, set[int]] = {}

    def visit(module: nn.Module, stages: set[int]) -> None:
        for parameter in module.parameters(recurse=False):
            by_parameter.setdefault(parameter, set()).update(stages)
        for child in module.children():
            if child not in inside:
                visit(child, by_module.get(child, stages))

    visit(model, set(front))
    names = {parameter: name for name, parameter in model.named_parameters()}
    in_blocks = [parameter for block in stack for parameter in block.parameters()]
    if len(set(in_blocks)) < len(in_blocks) or not by_parameter.keys().isdisjoint(in_blocks):
        raise _uncuttable(model, "its blocks share weights")
    return {names[parameter]: sorted(stages) for parameter, stages in by_parameter.items()}


def _fault(model: Any, cuts: Cuts, expected: Tensor) -> str | None:
    """Each stage runs on a copy that has only its own weights."""
    handed, device = None, expected.device
    for stage in range(cuts.count):
        part = copy_with(model, lambda name, tensor: tensor)
        keep_stages(part, model, cuts, [stage], device)
        try:
            handed = run_stage(part, cuts, stage, handed, partial(_logits, part)).flatten()
        except (*MODEL_ERRORS, KeyError) as error:
            return f"a stage alone raised {type(error).__name__}"
    assert handed is not None
    return "the stages give other logits" if relative_error(handed, expected.flatten()) > _ROUNDING else None


def _uncuttable(model: Any, reason: str) -> UsageError:
    return UsageError(
        f"--parallel.pipeline cannot cut {type(model).__name__}: {reason}. "
        "Use FSDP2, with accelerate_configs/fsdp.yaml."
    )
