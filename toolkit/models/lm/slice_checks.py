"""Find out whether a model gives the same outputs when a team divides its tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from toolkit.core.runner import Runner
from toolkit.data.rows import IGNORE, answer_row, collate_rows
from toolkit.models.lm.attention import Documents, Options, without_mask
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.head import run_to_head
from toolkit.models.lm.packing import Packing, flat_row
from toolkit.models.lm.probes import Fails, attempt, probe_ids, relative_error
from toolkit.models.lm.slices import SlicedDecoder

_LENGTHS = (5, 11, 3)  # Documents cross borders, and few sizes of a team divide their sum.


def choose_slices(runner: Runner, decoder: Decoder) -> tuple[Decoder, str]:
    """The decoder that divides a row's tokens; or else the same one, and why."""
    if decoder.packing is not Packing.FLAT:
        return decoder, "it needs variable-length attention"
    sliced = SlicedDecoder.of(decoder, runner.context)
    _, reason = attempt(runner, partial(_check_mixing, decoder=decoder))
    if not reason:
        _, reason = attempt(runner, partial(_check_slices, decoder=decoder, sliced=sliced))
    return (decoder, reason) if reason else (sliced, "")


class _Alone(Documents):
    """Each token attends to itself alone."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        return super().attend(query, key, value, options._replace(window=1))


def _check_mixing(model: Any, decoder: Decoder, tolerance: float) -> None:
    """A convolution or a recurrence would miss the slice before it, by less than half precision's rounding."""
    ids = probe_ids(model, 8, 0).cpu().view(2, 4)
    device, positions = model.get_input_embeddings().weight.device, torch.arange(4).repeat(2)

    def later_states(ids: Tensor) -> Tensor:
        inputs = flat_row(ids.flatten(), positions, device) | {"documents": _Alone([4, 4], device), "use_cache": False}
        with without_mask():
            return run_to_head(model, decoder.head, inputs)[0][0].unflatten(0, (2, 4))[:, 1:]

    swapped = torch.cat([ids[:, :1].flip(0), ids[:, 1:]], dim=1)  # Every product keeps its shape, and so its rounding.
    if relative_error(later_states(swapped), later_states(ids)) > 1e-4:
        raise Fails("it mixes tokens outside attention")


def _check_slices(model: Any, decoder: Decoder, sliced: SlicedDecoder, tolerance: float) -> None:
    documents = [probe_ids(model, size + 1, size)[0].tolist() for size in _LENGTHS]
    batch = collate_rows([answer_row(ids[:1], ids[1:]) for ids in documents])
    model.training = True  # For a router's loss. Its layers stay as they are, without dropout.
    (whole, whole_loss), (parts, loss) = (each(model, batch, batch["targets"] != IGNORE) for each in (decoder, sliced))
    if relative_error(parts.states, whole.states) > tolerance:
        raise Fails("slices give other outputs than whole rows")
    if whole_loss is not None and (loss is None or relative_error(loss, whole_loss) > tolerance / 4):
        raise Fails("slices give another router's loss than whole rows")
