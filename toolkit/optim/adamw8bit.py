"""AdamW with its moments in 8 bits, on torchao's update."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from toolkit.devices import send
from toolkit.distributed.pieces import local
from toolkit.errors import UsageError
from toolkit.lazy_torchao import import_torchao
from toolkit.optim import eight_bits
from toolkit.optim.eight_bits import Quantised

_AT_ONCE_ON_A_CPU, _AT_ONCE = 2**17, 2**23  # The values that are updated together, which bounds the temporary tensors.
_PLAIN = ("exp_avg_fp32", "exp_avg_sq_fp32")
_CODES, _SCALES = ("exp_avg_codes", "exp_avg_sq_codes"), ("exp_avg_scales", "exp_avg_sq_scales")


class AdamW8Bit(torch.optim.Optimizer):
    """Vectors, such as biases and norms, keep their moments in fp32."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        require_torchao()
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas}")
        if min(lr, eps, weight_decay) < 0:
            raise ValueError("lr, eps and weight_decay must not be negative")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        for parameter in self._parameters():
            _refuse_cut_blocks(parameter)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """That before the first step, divided among the ranks as the parameter is."""
        state = {"step": torch.tensor(0.0)}
        if not _is_quantised(parameter.shape):
            return state | {key: torch.zeros_like(parameter, dtype=torch.float32) for key in _PLAIN}
        _refuse_cut_blocks(parameter)  # An optimizer that the user made gets its sharded parameters later.
        state |= {key: eight_bits.zero_codes(parameter) for key in _CODES}
        return state | {key: eight_bits.zero_scales(parameter) for key in _SCALES}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch's own would convert the codes to the parameters' type."""
        super().load_state_dict({**state_dict, "state": {}})
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        for index, parameter in zip(indices, self._parameters(), strict=True):
            for key, value in state_dict["state"].get(index, {}).items():
                self.state[parameter][key] = value.to("cpu" if key == "step" else parameter.device, copy=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            settings = [float(each) for each in (group["lr"], *group["betas"], group["weight_decay"], group["eps"])]
            sent: dict[tuple[float, torch.device], Tensor] = {}
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if parameter.grad.is_sparse:
                    raise UsageError("adamw8bit cannot use sparse gradients. Make the embedding with sparse=False.")
                state = self.state[parameter]
                if not state:
                    state.update(self.new_state(parameter))
                state["step"] += 1
                step, device = state["step"].item(), parameter.device
                if (step, device) not in sent:  # As a tensor, since each new number would be compiled anew.
                    sent[step, device] = send(torch.tensor([step, *settings]), device)
                _step(parameter, parameter.grad, state, sent[step, device])


def require_torchao() -> None:
    import_torchao("torchao.optim", "--optim.name adamw8bit")


def is_own_state(keys: Collection[str]) -> bool:
    """Whether a parameter's state with these keys is this optimizer's."""
    return any(key in keys for key in (_CODES[0], _PLAIN[0]))


def state_bytes(shape: Sequence[int]) -> int:
    """For a parameter of this shape, over all its shards."""
    return 2 * (eight_bits.quantised_bytes(shape) if _is_quantised(shape) else 4 * math.prod(shape))


def _is_quantised(shape: Sequence[int]) -> bool:
    return math.prod(shape[1:]) > 1


def _refuse_cut_blocks(parameter: Tensor) -> None:
    if _is_quantised(parameter.shape) and eight_bits.is_cut_through_blocks(parameter):
        raise UsageError(
            f"adamw8bit keeps its state in blocks of {eight_bits.BLOCK} values, and tensor parallel cuts through those "
            f"of a weight of shape {tuple(parameter.shape)}. Lower --parallel.tensor, or use --optim.name adamw."
        )


def _step(parameter: Tensor, gradient: Tensor, state: dict[str, Tensor], numbers: Tensor) -> None:
    if isinstance(parameter, DTensor) and isinstance(gradient, DTensor):
        gradient = gradient.redistribute(placements=parameter.placements)
    weight, gradient = local(parameter), local(gradient)
    if not _is_quantised(parameter.shape):
        means, squares = (local(state[key]) for key in _PLAIN)
        _adamw(weight, gradient, means, squares, numbers)
        return
    if not weight.numel():
        return
    signed, unsigned = eight_bits.code(True, weight.device), eight_bits.code(False, weight.device)
    update = _compiled_update() if weight.is_cuda else _update
    rows = max(1, (_AT_ONCE_ON_A_CPU if weight.is_cpu else _AT_ONCE) // weight[0].numel())
    tensors = [weight, gradient, *(local(state[key]) for key in (*_CODES, *_SCALES))]
    for chunk in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
        weights, gradients, mean_codes, square_codes, mean_scales, square_scales = chunk
        mean, square = Quantised(mean_codes, mean_scales, signed), Quantised(square_codes, square_scales, unsigned)
        update(weights, gradients, mean, square, numbers)


@cache
def _compiled_update() -> Callable[..., None]:
    """One graph for each shape, as in torchao. A CPU goes without, and so needs no C++ compiler."""
    return torch._dynamo.config.patch(recompile_limit=256)(torch.compile(_update, dynamic=False))


def _update(weight: Tensor, gradient: Tensor, mean: Quantised, square: Quantised, numbers: Tensor) -> None:
    means, squares = mean.read(), square.read()
    _adamw(weight, gradient, means, squares, numbers)
    mean.write(means)
    square.write(squares)
    # A square that was rounded to zero would divide its mean by eps alone, and throw the weight far off.
    square.codes.copy_(torch.maximum(square.codes, (squares > 0).to(torch.uint8)))


def _adamw(weight: Tensor, gradient: Tensor, means: Tensor, squares: Tensor, numbers: Tensor) -> None:
    from torchao.optim.adam import single_param_adam

    step, lr, beta1, beta2, decay, eps = numbers.unbind()
    single_param_adam(weight, gradient, step, means, squares, None, lr, beta1, beta2, decay, eps, True, False)
