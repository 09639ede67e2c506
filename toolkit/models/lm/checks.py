"""Try each shortcut on the actual model, against its plain forward pass."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.core.runner import Runner, evaluating
from toolkit.errors import UsageError
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.head import Head, head_logits, run_to_head
from toolkit.models.lm.packing import Packing
from toolkit.models.lm.packing_checks import choose_packing
from toolkit.models.lm.plain import PlainDecoder, is_plain, plain_decoder
from toolkit.models.lm.plain_checks import checked_plain_decoder
from toolkit.models.lm.prefix_checks import choose_sharing
from toolkit.models.lm.probes import Fails, attempt, probe_ids, relative_error, tolerance_for
from toolkit.models.trained_rows import is_plain_head


def choose_decoder(
    runner: Runner, chunked: bool = True, packed: bool = True, training: bool = False
) -> tuple[Decoder | PlainDecoder, str]:
    """The fastest decoder that is exact for a causal model, and lines that say which.

    `training` tells whether the model will also run in training mode.
    """
    if is_plain(runner.model):
        return checked_plain_decoder(runner), f"none for a plain module: full logits, and {Packing.APART.value}"
    head, about_head = choose_head(runner, chunked)
    with evaluating(runner.model):
        runner.run(partial(_refuse_lookahead, tolerance=tolerance_for(runner.dtype)))
    decoder, about_packing = choose_packing(runner, Decoder(head=head, one_call=runner.sharded), packed)
    if not packed:
        return decoder, f"{about_head}\n{about_packing}"
    decoder, about_sharing = choose_sharing(runner, decoder, training)
    return decoder, f"{about_head}\n{about_packing}\n{about_sharing}"


def unchecked_decoder(model: nn.Module) -> Decoder | PlainDecoder:
    """One without shortcuts, which works on any layout."""
    if not is_plain(model):
        return Decoder(one_call=True)
    with evaluating(model):
        return plain_decoder(model, one_call=True)


def choose_head(runner: Runner, wanted: bool) -> tuple[Head | None, str]:
    """What follows the model's head, if the chunked loss can reproduce it, and a line that says so."""
    head, reason = attempt(runner, _fit_head) if wanted else (None, "it was turned off")
    if reason:
        return None, f"full logits, not the chunked head: {reason}"
    return head, "head and loss in chunks"


def _refuse_lookahead(model: Any, tolerance: float) -> None:
    ids = probe_ids(model, 6, 0)
    other = torch.cat([ids[:, :1], probe_ids(model, 5, 1)], dim=1)
    first, second = (model(input_ids=each, use_cache=False).logits[0, 0] for each in (ids, other))
    if getattr(model.config, "is_decoder", None) is False:  # A new encoder's lookahead is less than bf16's tolerance.
        tolerance = tolerance_for(torch.float32)
    if tolerance / 4 < relative_error(first, second) < math.inf:
        raise UsageError(
            f"{type(model).__name__} lets a token see later ones, so it would learn to copy its targets. "
            "Use a causal model; a BERT becomes one with --model.overrides.is_decoder true."
        )


def _fit_head(model: Any, tolerance: float) -> Head:
    """Find out what happens after the last linear layer, by sending known values through it."""
    layer = model.get_output_embeddings()
    if not is_plain_head(layer):
        raise Fails("its head is not a plain linear layer")
    ids = probe_ids(model, 2, 0)
    inputs = {"input_ids": ids, "use_cache": False}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    magnitudes = torch.tensor([1e-3, 1e6, *np.geomspace(0.1, 300, layer.out_features - 2)], dtype=torch.float32)
    known = torch.stack([magnitudes, -magnitudes]).to(ids.device)
    own_outputs = []

    def substitute(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        own_outputs.append(output)
        torch.set_grad_enabled(True)  # From here on, any parameter that touches the logits shows in their graph.
        return known[None].clone()

    with torch.no_grad(), layer.register_forward_hook(substitute):
        logits = model(**inputs).logits[0]
    if logits.requires_grad or logits.shape != known.shape:
        raise Fails("more than a scale or a cap follows its head")
    slope, far = float(f"{logits[0, 0] / 1e-3:.6g}"), float(f"{logits[0, 1]:.6g}")
    head = Head(slope, None if math.isclose(far, slope * 1e6, rel_tol=1e-3) else far)

    states, _ = run_to_head(model, head, inputs)
    chunked = head_logits(model, head, states[0]).cast()
    if not torch.allclose(chunked.finish(known.clone()), logits.float(), rtol=1e-4, atol=0):
        raise Fails("more than a scale or a cap follows its head")
    projected = chunked.project(slice(None), chunked.states.new_empty(known.shape))
    if relative_error(projected, own_outputs[-1][0]) > tolerance / 4:
        raise Fails("its head does not give the model's own logits")
    return head
