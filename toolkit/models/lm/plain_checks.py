"""Check that a plain module keeps positions and rows apart, since nothing else does that for it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from toolkit.core.runner import Runner, evaluating
from toolkit.distributed.pieces import local
from toolkit.errors import UsageError
from toolkit.models.lm.plain import PROBE_LENGTH, PlainDecoder, context_length, device_of, name_of, plain_decoder
from toolkit.models.lm.probes import relative_error, tolerance_for

_SAME_SHAPE = 1e-4  # Two calls of one shape have the same rounding, in any precision.


def checked_plain_decoder(runner: Runner) -> PlainDecoder:
    model, name = runner.model, name_of(runner.model)
    is_trained = any(parameter.requires_grad for parameter in model.parameters())
    if is_trained and any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()):
        raise UsageError(
            f"{name} has a batch norm, whose statistics would show each token the later ones and the padding. "
            "Use a layer norm."
        )
    with evaluating(model), _without_zeros(model):
        decoder = runner.run(lambda model: plain_decoder(model, runner.sharded))
        fault = runner.run(lambda model: _fault(model, decoder, tolerance_for(runner.dtype)))
    runner.reshard()  # Or FSDP2 would go on with the gathered copy, which still has the noise.
    if fault := next(filter(None, runner.gather(fault)), None):
        raise UsageError(f"{name} {fault}")
    return decoder


def _fault(model: nn.Module, decoder: PlainDecoder, tolerance: float) -> str | None:
    length = min(PROBE_LENGTH, context_length(model) or PROBE_LENGTH)
    half, kinds = math.ceil(length / 2), min(decoder.vocabulary, 8)
    ids = torch.arange(2 * length, device=device_of(model)).view(2, length) % kinds
    others = (ids + 1) % kinds
    expected = decoder.logits(model, ids)[0, :half]

    def changes(probe: Tensor, allowed: float) -> bool:
        return allowed < relative_error(decoder.logits(model, probe)[0, :half], expected) < math.inf

    # Every rank must run all three, whatever it finds.
    mixes_rows = changes(torch.stack([ids[0], others[1]]), _SAME_SHAPE)
    sees_ahead = changes(torch.cat([ids[:, :half], others[:, half:]], dim=1), _SAME_SHAPE)
    sees_length = changes(ids[:, :half], tolerance)
    if mixes_rows:
        return "lets one row of a batch change another. Check that rows are its first dimension (batch_first=True)."
    if sees_ahead:
        return "lets a token see later ones, so it would learn to copy its targets. Give its attention a causal mask."
    if sees_length:
        return "gives a token other logits in a longer row, so padding would change them. Make it ignore the length."
    return None


@contextmanager
def _without_zeros(model: nn.Module) -> Iterator[None]:
    """A projection or a gate that starts at zero would hide whatever comes before it."""
    zeros = [piece for parameter in model.parameters() if not (piece := local(parameter.detach())).any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for piece in zeros:
            piece.copy_(torch.randn(piece.shape, generator=generator) * 0.1)
        yield
    finally:
        for piece in zeros:
            piece.zero_()
