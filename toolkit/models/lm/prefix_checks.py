"""Find out whether a model's documents may share the tokens that they begin with."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from toolkit import seeds
from toolkit.core.runner import Runner
from toolkit.data.rows import IGNORE, answer_row, collate_rows
from toolkit.models.lm.attention import takes_flash
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.packing import Packing
from toolkit.models.lm.packing_checks import check_kernel
from toolkit.models.lm.prefixes import SHORTEST_PREFIX, lay_out_sharing
from toolkit.models.lm.probes import Fails, attempt, probe_ids, relative_error
from toolkit.models.lm.rotary import switching_length

_ANSWERS = (3, 2, 4)


def choose_sharing(runner: Runner, decoder: Decoder, training: bool) -> tuple[Decoder, str]:
    """The decoder that runs a shared prefix once wherever that is exact, and a line that says where."""
    trial = replace(decoder, shares_prefixes=True)
    if decoder.packing is not Packing.FLAT:
        reason = "sharing it needs variable-length attention"
    elif switching_length(runner.model):
        reason = "its rotary frequencies depend on the document's length"
    else:
        _, reason = attempt(runner, partial(_check_sharing, decoder=trial))
    if reason:
        return decoder, f"a prefix runs again for each row that has it: {reason}"
    if training:
        with seeds.seeded(0, runner.device):
            _, reason = attempt(runner, partial(_check_training_mode, decoder=trial))
    if reason:
        return trial, f"in training, a prefix runs again for each row that has it: {reason}"
    return replace(trial, shares_in_training=training), "a prefix runs once for the rows that share it"


def _probe(model: Any) -> dict[str, Any]:
    prompt = probe_ids(model, SHORTEST_PREFIX, 0)[0].tolist()
    return collate_rows([answer_row(prompt, probe_ids(model, size, size)[0].tolist()) for size in _ANSWERS])


def _check_sharing(model: Any, decoder: Decoder, tolerance: float) -> None:
    batch, device = _probe(model), model.get_input_embeddings().weight.device
    wanted = batch["targets"] != IGNORE
    shared, apart = (
        each(model, batch, wanted)[0].states for each in (decoder, replace(decoder, shares_prefixes=False))
    )
    if relative_error(shared, apart) > tolerance:
        raise Fails("sharing it gives other outputs")
    if takes_flash(device) and (call := lay_out_sharing(batch, device, copies_share=True)):
        check_kernel(model, call.inputs["documents"], tolerance)


def _check_training_mode(model: Any, decoder: Decoder, tolerance: float) -> None:
    """Dropout of any kind shows in the random generators, however seldom it drops."""
    ids = probe_ids(model, 2, 0)
    batch, before = collate_rows([answer_row(ids[0].tolist(), [0])]), _generators(ids.device)
    buffers = {buffer: buffer.clone() for buffer in model.buffers()}  # Such as a router's counts.
    model.train()
    try:
        _, router_loss = decoder(model, batch, batch["targets"] != IGNORE)
    finally:
        for buffer, values in buffers.items():
            if not torch.equal(buffer, values):
                buffer.copy_(values)
    if router_loss is not None:
        raise Fails("the router's loss counts every row's tokens")
    if _generators(ids.device) != before:
        raise Fails("each row needs its own dropout")


def _generators(device: torch.device) -> list[bytes]:
    return [state.numpy().tobytes() for state in seeds.capture(device)[2:] if state is not None]
