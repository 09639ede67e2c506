"""Try each shortcut on the actual model, against its plain forward pass."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.core.runner import Runner, evaluating
from toolkit.data.rows import collate_rows, make_row
from toolkit.errors import UsageError
from toolkit.loaded_info import loaded_info
from toolkit.models.inputs import own_input_names
from toolkit.models.lm import attention
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.head import Head, head_logits, run_to_head
from toolkit.models.lm.packing import Packing
from toolkit.models.lm.plain import PlainDecoder, is_plain, plain_decoder
from toolkit.models.lm.plain_checks import checked_plain_decoder
from toolkit.models.lm.probes import MODEL_ERRORS, probe_ids, relative_error, tolerance_for
from toolkit.models.trained_rows import is_plain_head

_LENGTHS = (5, 3, 6)


class Fails(Exception):
    """Why a shortcut does not hold."""


def choose_decoder(runner: Runner, chunked: bool = True, packed: bool = True) -> tuple[Decoder | PlainDecoder, str]:
    """The fastest decoder that is exact for a causal model, and lines that say which."""
    if is_plain(runner.model):
        return checked_plain_decoder(runner), f"none for a plain module: full logits, and {Packing.APART.value}"
    head, about_head = choose_head(runner, chunked)
    with evaluating(runner.model):
        runner.run(partial(_refuse_lookahead, tolerance=tolerance_for(runner.dtype)))
    decoder, about_packing = _choose_packing(runner, Decoder(head=head, one_call=runner.sharded), packed)
    return decoder, f"{about_head}\n{about_packing}"


def unchecked_decoder(model: nn.Module) -> Decoder | PlainDecoder:
    """One without shortcuts, which works on any layout."""
    if not is_plain(model):
        return Decoder(one_call=True)
    with evaluating(model):
        return plain_decoder(model, one_call=True)


def choose_head(runner: Runner, wanted: bool) -> tuple[Head | None, str]:
    """What follows the model's head, if the chunked loss can reproduce it, and a line that says so."""
    head, reason = _attempt(runner, _fit_head) if wanted else (None, "it was turned off")
    if reason:
        return None, f"full logits, not the chunked head: {reason}"
    return head, "head and loss in chunks"


def _choose_packing(runner: Runner, decoder: Decoder, wanted: bool) -> tuple[Decoder, str]:
    model = runner.model
    usual, reason = model.config._attn_implementation, "it was turned off"
    candidates = _candidates(runner) if wanted else []
    for packing in candidates:
        if packing is Packing.FLAT:
            model.set_attn_implementation(attention.NAME)
        trial = replace(decoder, packing=packing)
        _, reason = _attempt(runner, partial(_check_packing, decoder=trial))
        if not reason:
            return trial, packing.value
        model.set_attn_implementation("sdpa" if usual == attention.NAME else usual)
    return decoder, f"{decoder.packing.value}, not packed: {reason}"


def _attempt(runner: Runner, check: Callable[..., Any]) -> tuple[Any, str]:
    """A check's result, and why it failed if it did on any rank."""

    def guarded(model: Any) -> tuple[Any, str]:
        try:
            return check(model, tolerance=tolerance_for(runner.dtype)), ""
        except Fails as failure:
            return None, str(failure)
        except MODEL_ERRORS as error:
            first_line = str(error).partition("\n")[0]
            return None, f"trying it raised {type(error).__name__}: {first_line[:120]}"

    with evaluating(runner.model):
        result, reason = runner.run(guarded)
    return result, next(filter(None, runner.gather(reason)), "")


def _candidates(runner: Runner) -> list[Packing]:
    """The packings to try, the fastest first."""
    model = runner.model
    implementation, config = model.config._attn_implementation, model.config.get_text_config()
    if "flash" in implementation:
        return [Packing.JOINED]
    # A short probe would not show a window that the model's own masks apply.
    if any(getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")):
        return [Packing.MASKED]
    may_change = implementation in ("sdpa", attention.NAME) and not loaded_info(model).attention_is_chosen
    if may_change and model._can_set_attn_implementation() and attention.has_fast_kernel(runner.device, runner.dtype):
        return [Packing.FLAT, Packing.MASKED]
    return [Packing.MASKED]


def _refuse_lookahead(model: Any, tolerance: float) -> None:
    ids = probe_ids(model, 6, 0)
    other = torch.cat([ids[:, :1], probe_ids(model, 5, 1)], dim=1)
    first, second = (model(input_ids=each, use_cache=False).logits[0, 0] for each in (ids, other))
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

    def substitute(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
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
    if relative_error(chunked.finish(projected), model(**inputs).logits[0]) > tolerance / 4:
        raise Fails("its head does not give the model's own logits")
    return head


def _check_packing(model: Any, decoder: Decoder, tolerance: float) -> None:
    if "position_ids" not in own_input_names(model):
        raise Fails("it takes no position_ids")

    def outputs(decoder: Decoder, first_seed: int) -> Tensor:
        seeds = (first_seed, 1, 2)
        tokens = torch.cat([probe_ids(model, length, seed)[0] for length, seed in zip(_LENGTHS, seeds, strict=True)])
        batch = collate_rows([make_row(tokens.cpu().numpy(), np.cumsum(_LENGTHS[:-1]))] * 2)
        logits, _ = decoder(model, batch, torch.ones_like(batch["input_ids"], dtype=torch.bool))
        return logits.states.unflatten(0, (2, -1))

    packed = outputs(decoder, 0)
    # These two calls have the same shapes and so the same rounding, in any precision.
    if relative_error(outputs(decoder, 3)[:, _LENGTHS[0] :], packed[:, _LENGTHS[0] :]) > 1e-4:
        raise Fails("one document would leak into the next")
    if relative_error(packed, outputs(replace(decoder, packing=Packing.APART), 0)) > tolerance:
        raise Fails("packed documents give other outputs than separate ones")
