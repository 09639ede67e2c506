"""Cut a model into pipeline stages, and run one of them through the model's own forward pass.

Other stages' blocks give way to stand-ins, so masks, positions and scales stay the model's own.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from toolkit.distributed.blocks import LeftOut
from toolkit.errors import UsageError


@dataclass(frozen=True)
class Cuts:
    borders: list[int]
    """Stage n has the blocks from borders[n] to borders[n + 1]. The last may have none beside the head."""
    stack: str = ""
    """The name of the model's list of blocks."""
    users: Mapping[str, Collection[int]] = field(default_factory=dict)
    """The stages that use each parameter outside the blocks, by its first name."""
    width: int = 0
    """The values that a block hands on for each token."""
    outputs: int | None = None
    """The length of the tuple that a block returns, if it does."""

    @property
    def count(self) -> int:
        return len(self.borders) - 1

    def blocks_of(self, stage: int) -> range:
        return range(self.borders[stage], self.borders[stage + 1])

    def stages_of(self, rank: int, ranks: int) -> range:
        return range(rank, self.count, ranks)

    def holders(self, name: str, ranks: int) -> set[int]:
        return {stage % ranks for stage in self.users[name]}

    def describe(self) -> str:
        *firsts, last = (str(len(self.blocks_of(stage))) for stage in range(self.count))
        return f"{self.count} stages, of {', '.join(firsts)} and {last} blocks; the last has the head too"


def keep_stages(
    model: nn.Module, whole: nn.Module, cuts: Cuts, stages: Collection[int], device: torch.device, dtype: Any = None
) -> None:
    """Drop the parameters that these stages do not use. `whole` is a copy of the model.

    Outside the blocks, NaNs that take no memory stand in for them: in `dtype`, or else in their own type.
    """
    unused = {each for name, each in model.named_parameters() if name in cuts.users}
    unused -= {model.get_parameter(name) for name, users in cuts.users.items() if set(users) & set(stages)}
    stack, whole_stack = _stack(model, cuts), _stack(whole, cuts)
    for number in set(range(len(stack))).difference(*map(cuts.blocks_of, stages)):
        stack[number] = LeftOut(whole_stack[number], refuse_use)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in unused:
                delattr(module, name)
                nan = torch.full((), torch.nan, dtype=dtype or parameter.dtype, device=device)
                vars(module)[name] = nan.expand(parameter.shape)


class _Reached(Exception):
    """Ends the forward pass after a stage's last block."""

    def __init__(self, states: Tensor) -> None:
        self.states = states


def run_stage(model: nn.Module, cuts: Cuts, stage: int, received: Tensor | None, call: Callable[[], Tensor]) -> Tensor:
    """What a stage hands on; for the last, the result of `call`, which runs the model once.

    `received` is flat, and begins with what the stage before has handed on.
    """
    stack, own = _stack(model, cuts), cuts.blocks_of(stage)
    blocks = list(stack)

    def as_output(states: Tensor) -> Any:
        return states if cuts.outputs is None else (states, *[None] * (cuts.outputs - 1))

    def pass_on(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return as_output(hidden_states)

    def receive(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        assert received is not None
        return as_output(received[: hidden_states.numel()].view(hidden_states.shape).to(hidden_states.dtype))

    def hand_on(*args: Any, **kwargs: Any) -> NoReturn:
        output = blocks[own[-1]](*args, **kwargs)
        raise _Reached(output if cuts.outputs is None else output[0])

    stand_ins = {number: receive if number == own.start - 1 else pass_on for number in range(own.start)}
    if stage < cuts.count - 1:
        stand_ins[own[-1]] = hand_on
    try:
        for number, forward in stand_ins.items():
            stack[number] = LeftOut(blocks[number], forward)
        return call()
    except _Reached as reached:
        return reached.states
    finally:
        for number in stand_ins:
            stack[number] = blocks[number]


def _stack(model: nn.Module, cuts: Cuts) -> Any:
    return model.get_submodule(cuts.stack)


def refuse_use(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError(
        "Under --parallel.pipeline a process has only a part of the model, and cannot call or save it. Use the "
        "exported model, or FSDP2, with accelerate_configs/fsdp.yaml."
    )
