"""The output head and its loss, a chunk of positions at a time, so that the full logits never exist."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.devices import compute_dtype
from toolkit.distributed.team import Team

# Logits per matrix product, and per pass of elementwise work. On a CPU the latter should stay in the cache.
CHUNK = {"cpu": 2**25, "other": 2**27}
BLOCK = {"cpu": 2**19, "other": 2**27}
# Each chunk adds a whole product to the weight's gradient. On a GPU, that costs as much as multiplying 500 positions.
_FEWEST_ROWS = {"cpu": 1, "other": 4096}
_TILE = 2048  # Rows of the weight's gradient that a CPU adds at a time, for the same reason.


def _kind(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "other"


def padded_width(width: int, on_cpu: bool) -> int:
    """How far apart a chunk's rows of logits lie."""
    if on_cpu:  # Rows a round number of bytes apart would evict each other.
        return width if width % 128 else width + 16
    return 8 * math.ceil(width / 8)  # Tensor cores are several times slower on GPT-2's 50,257.


class Shift(NamedTuple):
    """What is added to some classes along with the bias."""

    classes: Tensor
    values: Tensor
    """(positions, classes)"""


class Repeats(NamedTuple):
    """Positions that have the same logits and the same target, and so the same loss."""

    firsts: Tensor
    """The first position of each distinct kind."""
    kinds: Tensor
    """For each position, the number of its kind."""
    counts: Tensor


@dataclass
class Logits:
    """Logits yet to be computed: `cap * tanh(scale * (states @ weight.T + bias) / cap)`.

    Without a `weight`, `states` are the logits themselves.
    """

    states: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None
    shift: Shift | None = None
    team: Team = Team()
    """Processes that have these same logits, and divide the positions. Their gradients are right on average."""

    @property
    def width(self) -> int:
        return self.states.shape[1] if self.weight is None else self.weight.shape[0]

    @property
    def dtype(self) -> torch.dtype:
        """The type that autocast would multiply in."""
        return self.states.dtype if self.weight is None else compute_dtype(self.states)

    def cast(self) -> "Logits":
        """Detached, and in that type."""
        dtype = self.dtype
        weight, bias = (None if tensor is None else tensor.detach().to(dtype) for tensor in (self.weight, self.bias))
        shift = Shift(self.shift.classes, self.shift.values.detach().to(dtype)) if self.shift else None
        return replace(self, states=self.states.detach().to(dtype), weight=weight, bias=bias, shift=shift)

    def at(self, positions: Tensor) -> "Logits":
        shift = Shift(self.shift.classes, self.shift.values[positions]) if self.shift else None
        return replace(self, states=self.states.index_select(0, positions), shift=shift)

    def at_temperature(self, temperature: float) -> "Logits":
        return replace(self, scale=self.scale / temperature, cap=self.cap / temperature if self.cap else None)

    def new_chunk(self, rows: int) -> Tensor:
        """Room for `project` to write to."""
        stride = padded_width(self.width, on_cpu=_kind(self.states.device) == "cpu")
        return self.states.new_empty(rows, stride)[:, : self.width]

    def project(self, rows: slice, out: Tensor) -> Tensor:
        states = self.states[rows]
        out = out[: len(states)]
        if self.weight is None:
            return out.copy_(states)
        if self.bias is None:
            torch.mm(states, self.weight.T, out=out)
        else:
            torch.addmm(self.bias, states, self.weight.T, out=out)
        return out.index_add_(1, self.shift.classes, self.shift.values[rows]) if self.shift else out

    def finish(self, projected: Tensor) -> Tensor:
        """The logits in fp32 or better. They may share memory with `projected`."""
        logits = projected.to(torch.promote_types(projected.dtype, torch.float32))
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


class Objective:
    """A loss for each position, which also gives its own gradient."""

    def kept(self) -> list[Tensor]:
        """What it fills in for each position."""
        raise NotImplementedError

    def begin(self, rows: slice) -> None:
        """Called before the blocks of each chunk."""

    def __call__(self, logits: Tensor, rows: slice, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        """The summed loss of these rows, and if asked its gradient with respect to `logits`, which it leaves intact."""
        raise NotImplementedError


class CrossEntropy(Objective):
    """With label smoothing and z-loss. Each position's plain loss, log partition and top class are kept."""

    def __init__(self, targets: Tensor, smoothing: float = 0.0, z_loss: float = 0.0) -> None:
        self.targets, self.smoothing, self.z_loss = targets, smoothing, z_loss
        self.losses, self.partitions = (torch.empty_like(targets, dtype=torch.float32) for _ in range(2))
        self.predictions = torch.empty_like(targets)
        self.counted: Tensor | None = None
        """Where it is set, the positions that are false in it have no loss."""
        self.counts: Tensor | None = None
        """Where it is set, how many times each position is in the sum."""

    def kept(self) -> list[Tensor]:
        return [self.losses, self.partitions, self.predictions]

    def __call__(self, logits: Tensor, rows: slice, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        targets, top = self.targets[rows, None], top_class(logits)[:, None]
        probabilities = logits.softmax(dim=1)
        # The top class has a probability of at least 1 / width, so this is the log-sum-exp without a second pass.
        partition = logits.gather(1, top) - probabilities.gather(1, top).log()
        loss = partition - logits.gather(1, targets)
        self.losses[rows], self.partitions[rows], self.predictions[rows] = loss[:, 0], partition[:, 0], top[:, 0]
        if self.smoothing:
            loss = (1 - self.smoothing) * loss + self.smoothing * (partition - logits.mean(dim=1, keepdim=True))
        if self.z_loss:
            loss = loss + self.z_loss * partition.square()
        if self.counted is not None:
            loss, self.losses[rows] = loss.where(self.counted[rows, None], 0), self.losses[rows] * self.counted[rows]
        total = loss.sum() if self.counts is None else (loss * self.counts[rows, None]).sum()
        if not differentiate:
            return total, None
        gradient = probabilities.mul_(1 + 2 * self.z_loss * partition) if self.z_loss else probabilities
        if self.smoothing:
            gradient.sub_(self.smoothing / logits.shape[1])
        gradient.scatter_add_(1, targets, torch.full_like(loss, self.smoothing - 1))
        for factors in (self.counted, self.counts):
            if factors is not None:
                gradient.mul_(factors[rows, None])
        return total, gradient


def top_class(logits: Tensor) -> Tensor:
    if logits.device.type == "cpu" and not torch.compiler.is_compiling():
        return torch.from_numpy(logits.numpy().argmax(axis=1))  # It uses vector instructions, and torch's does not.
    return logits.argmax(dim=1)


class _Wanted(NamedTuple):
    """Which gradients to compute."""

    states: bool = False
    weight: bool = False
    bias: bool = False
    shift: bool = False


def _inputs(logits: Logits) -> tuple[list[Tensor | None], _Wanted]:
    """The tensors that gradients go to."""
    inputs = [logits.states, logits.weight, logits.bias, logits.shift.values if logits.shift else None]
    if not torch.is_grad_enabled():
        return inputs, _Wanted()
    return inputs, _Wanted(*(tensor is not None and tensor.requires_grad for tensor in inputs))


def summed_loss(logits: Logits, objective: Objective, compiled: bool = False) -> Tensor:
    """The objective summed over all positions, differentiable with respect to the states, weight, bias and shift."""
    inputs, wanted = _inputs(logits)
    sweep = partial(_sweep, logits.cast(), objective, compiled)
    if logits.dtype == torch.float16:  # Gradients would underflow without the loss scale, which only backward knows.
        return _Recomputed.apply(sweep(_Wanted())[0], partial(sweep, wanted), *inputs)
    total, gradients = sweep(wanted)
    return _Precomputed.apply(total, gradients, *inputs)


def summed_entropy(logits: Logits, entropy: CrossEntropy, repeats: Repeats | None, compiled: bool = False) -> Tensor:
    """`summed_loss`, for which the head runs once for positions that repeat each other."""
    if repeats is None or type(entropy) is not CrossEntropy:
        return summed_loss(logits, entropy, compiled)
    distinct = CrossEntropy(entropy.targets[repeats.firsts], entropy.smoothing, entropy.z_loss)
    distinct.counts = repeats.counts
    total = summed_loss(logits.at(repeats.firsts), distinct, compiled)
    entropy.losses, entropy.partitions = distinct.losses[repeats.kinds], distinct.partitions[repeats.kinds]
    entropy.predictions = distinct.predictions[repeats.kinds]
    return total


def target_log_probs(logits: Logits, targets: Tensor, repeats: Repeats | None = None) -> Tensor:
    """The log-probability of each position's target. For a head that is trained, backward computes the chunks again."""
    if repeats is not None:
        return target_log_probs(logits.at(repeats.firsts), targets[repeats.firsts]).index_select(0, repeats.kinds)
    inputs, wanted = _inputs(logits)
    entropy = CrossEntropy(targets)
    sweep = partial(_sweep, logits.cast(), entropy, False)
    if wanted.weight or wanted.bias or logits.dtype == torch.float16:
        sweep(_Wanted())
        return -_Recomputed.apply(entropy.losses, partial(sweep, wanted), *inputs)
    _, gradients = sweep(wanted)  # Each of their rows belongs to one position, so it can be scaled later.
    return -_Precomputed.apply(entropy.losses, gradients, *inputs)


class _Precomputed(torch.autograd.Function):
    """A sum, or a loss for each position, whose gradients were computed with it, while the logits were at hand."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, gradients: list[Tensor | None], *inputs: Tensor | None) -> Tensor:
        ctx.gradients = gradients
        return total.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        factor = incoming[:, None] if incoming.ndim else incoming
        return (None, None, *(None if each is None else each.mul_(factor) for each in gradients))


class _Recomputed(torch.autograd.Function):
    """Losses whose gradients take a second sweep, once the incoming gradient is known."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, sweep: Callable[[Tensor], Any], *inputs: Tensor | None) -> Tensor:
        ctx.sweep = sweep
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        _, gradients = ctx.sweep(incoming)
        return (None, None, *gradients)


@torch.no_grad()
def _sweep(
    logits: Logits, objective: Objective, compiled: bool, wanted: _Wanted, factor: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """The summed loss and the wanted gradients. Those are multiplied by `factor`: one number, or one for each row."""
    states, weight, width = logits.states, logits.weight, logits.width
    kind = _kind(states.device)
    exact = torch.promote_types(states.dtype, torch.float32)
    most_rows = max(CHUNK[kind] / width, _FEWEST_ROWS[kind] if wanted.weight else 1)
    own = logits.team.share(len(states))
    chunks = max(1, math.ceil(len(own) / most_rows))
    size = max(1, math.ceil(len(own) / chunks))
    # On a CPU, blocks that stay in the cache are faster than a compiled chunk, and need no second one.
    score = _compiled_score() if compiled and kind != "cpu" else _score
    block = max(1, BLOCK[kind] // width)
    buffer, sums = logits.new_chunk(size), [states.new_zeros((), dtype=exact)]
    new_rows = torch.empty_like if len(own) == len(states) else torch.zeros_like
    d_states = new_rows(states, dtype=exact) if wanted.states else None
    new_total = torch.empty_like if own else torch.zeros_like  # The first chunk writes all of it.
    d_weight = new_total(weight, dtype=exact) if wanted.weight and weight is not None else None
    d_bias = states.new_zeros(width, dtype=exact) if wanted.bias else None
    d_shift = new_rows(logits.shift.values, dtype=exact) if wanted.shift and logits.shift else None

    with torch.autocast(states.device.type, enabled=False):
        for start in range(own.start, own.stop, size):
            rows = slice(start, min(start + size, own.stop))
            chunk = logits.project(rows, buffer)
            objective.begin(rows)
            for offset in range(0, len(chunk), block):
                part = chunk[offset : offset + block]
                sums.append(score(logits, objective, part, start + offset, any(wanted), factor))
            if d_states is not None:
                d_states[rows] = chunk if weight is None else chunk @ weight
            if d_weight is not None:
                _accumulate(d_weight, chunk, states[rows], is_first=start == own.start)
            if d_bias is not None:
                d_bias += chunk.sum(dim=0, dtype=exact)
            if d_shift is not None and logits.shift:
                d_shift[rows] = chunk[:, logits.shift.classes]
    total, gradients = torch.stack(sums).sum(), [d_states, d_weight, d_bias, d_shift]
    return (total, gradients) if logits.team.size == 1 else _joined(logits.team, own, objective, total, gradients)


def _joined(
    team: Team, own: range, objective: Objective, total: Tensor, gradients: list[Tensor | None]
) -> tuple[Tensor, list[Tensor | None]]:
    """Give each member the whole loss, and what the objective has kept of the others' positions."""
    for values in objective.kept():
        values[: own.start], values[own.stop :] = 0, 0
        values.copy_(team.sum(values))
    return team.sum(total), [None if each is None else each.mul_(team.size) for each in gradients]


def _score(
    logits: Logits, objective: Objective, part: Tensor, first: int, differentiate: bool, factor: Tensor | None
) -> Tensor:
    """The summed loss of a block of projected states, which turn into their own gradient."""
    values, rows = logits.finish(part), slice(first, first + len(part))
    loss, gradient = objective(values, rows, differentiate)
    if gradient is not None:
        if logits.cap:
            gradient.mul_(values.div_(logits.cap).square_().neg_().add_(1))
        if factor is not None:
            gradient.mul_(logits.scale * (factor[rows, None] if factor.ndim else factor))
        elif logits.scale != 1:
            gradient.mul_(logits.scale)
        part.copy_(gradient)
    return loss


@cache
def _compiled_score() -> Callable[..., Tensor]:
    return torch.compile(_score, dynamic=True)  # The number of targets differs in every batch.


def _accumulate(total: Tensor, chunk: Tensor, states: Tensor, is_first: bool) -> None:
    """total += chunk.T @ states, or the first time =, where `total` may be more precise than the product."""
    if total.dtype == chunk.dtype:
        total.addmm_(chunk.T, states, beta=0 if is_first else 1)
        return
    tile = _TILE if _kind(total.device) == "cpu" else len(total)
    for rows, columns in zip(total.split(tile), chunk.split(tile, dim=1), strict=True):
        if is_first:
            rows.copy_(columns.T @ states)
        else:
            rows.add_(columns.T @ states)
