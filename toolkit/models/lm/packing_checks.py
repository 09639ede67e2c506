"""Find the fastest way to pack documents that is exact for a model."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from toolkit.core.runner import Runner
from toolkit.data.rows import collate_rows, make_row
from toolkit.loaded_info import loaded_info
from toolkit.models.inputs import own_input_names
from toolkit.models.lm import attention
from toolkit.models.lm.attention import Documents, Options, Unserved
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.packing import Packing
from toolkit.models.lm.probes import Fails, attempt, probe_ids, relative_error

_LENGTHS = (5, 3, 6)


def choose_packing(runner: Runner, decoder: Decoder, wanted: bool) -> tuple[Decoder, str]:
    """The decoder with that packing, and a line that says which it is, and why it is no faster one."""
    if not wanted:
        return decoder, f"{decoder.packing.value}, not packed: it was turned off"
    model = runner.model
    usual = model.config._attn_implementation
    if "flash" in usual:
        trial, reason = _try(runner, decoder, Packing.JOINED)
        about = trial.packing.value
    else:
        if not (why_not_flat := _why_not_flat(runner)):
            model.set_attn_implementation(attention.NAME)
            trial, why_not_flat = _try(runner, decoder, Packing.FLAT)
            if not why_not_flat:
                return trial, trial.packing.value
            model.set_attn_implementation("sdpa" if usual == attention.NAME else usual)
        trial, reason = _try(runner, decoder, Packing.MASKED)
        about = f"{trial.packing.value}, not by variable-length attention: {why_not_flat}"
    return (decoder, f"{decoder.packing.value}, not packed: {reason}") if reason else (trial, about)


def _why_not_flat(runner: Runner) -> str | None:
    """What is known without trying."""
    model = runner.model
    implementation = model.config._attn_implementation
    if loaded_info(model).attention_is_chosen:
        return f"--model.attention is {implementation}"
    if implementation not in ("sdpa", attention.NAME):
        return f"this model's attention is {implementation}"
    if not model._can_set_attn_implementation():
        return "transformers cannot replace this model's attention"
    if getattr(model.config.get_text_config(), "attention_chunk_size", None):  # A short probe would not show chunks.
        return "its attention is in chunks"
    return next(filter(None, runner.gather(attention.why_no_kernel(runner.device, runner.dtype))), None)


def _try(runner: Runner, decoder: Decoder, packing: Packing) -> tuple[Decoder, str]:
    trial = replace(decoder, packing=packing)
    _, reason = attempt(runner, partial(_check_packing, decoder=trial))
    if packing is Packing.FLAT and attention.takes_flash(runner.device) and not reason:
        _, reason = attempt(runner, partial(check_kernel, documents=Documents(list(_LENGTHS), runner.device)))
    return trial, reason


def _check_packing(model: Any, decoder: Decoder, tolerance: float) -> None:
    if "position_ids" not in own_input_names(model):
        raise Fails("it takes no position_ids")

    def outputs(decoder: Decoder, first_seeds: tuple[int, int]) -> Tensor:
        rows = []
        for row, first_seed in enumerate(first_seeds):
            seeds = (first_seed, 10 + row, 20 + row)
            ids = torch.cat([probe_ids(model, size, seed)[0] for size, seed in zip(_LENGTHS, seeds, strict=True)])
            rows.append(make_row(ids.cpu().numpy(), np.cumsum(_LENGTHS[:-1])))
        batch = collate_rows(rows)
        try:
            logits, _ = decoder(model, batch, torch.ones_like(batch["input_ids"], dtype=torch.bool))
        except Unserved as error:
            raise Fails(str(error)) from error
        return logits.states.unflatten(0, (2, -1))

    packed = outputs(decoder, (0, 1))
    # The rows swap their first documents. Every product keeps its shape, an expert's too, and so its rounding.
    if relative_error(outputs(decoder, (1, 0))[:, _LENGTHS[0] :], packed[:, _LENGTHS[0] :]) > 1e-4:
        raise Fails("one document would leak into the next")
    if relative_error(packed, outputs(replace(decoder, packing=Packing.APART, one_call=True), (0, 1))) > tolerance:
        raise Fails("packed documents give other outputs than separate ones")


class _Layer(NamedTuple):
    shapes: tuple[torch.Size, ...]
    """Of the query, the key and the value."""
    dtype: torch.dtype
    has_window: bool


class _Survey(Documents):
    """Notes each kind of layer that attends."""

    def __init__(self, length: int, device: torch.device) -> None:
        super().__init__([length], device)
        self.layers: set[_Layer] = set()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        self.layers.add(_Layer((query.shape, key.shape, value.shape), query.dtype, options.window is not None))
        return super().attend(query, key, value, options)


def check_kernel(model: Any, documents: Documents, tolerance: float) -> None:
    """What a short forward pass cannot show: gradients, a window's edge, and whether this GPU takes dropout."""
    ids, config = probe_ids(model, sum(documents.query_lengths), 0), model.config.get_text_config()
    survey, generator = _Survey(ids.shape[1], ids.device), torch.Generator().manual_seed(0)
    with attention.without_mask():
        model(input_ids=ids, attention_mask=torch.ones_like(ids), documents=survey, use_cache=False)
    dropout = getattr(config, "attention_dropout", None) or getattr(config, "attn_pdrop", None)

    for layer in survey.layers:
        inputs = [torch.randn(shape, generator=generator).to(ids.device, layer.dtype) for shape in layer.shapes]
        options = Options(scale=layer.shapes[0][3] ** -0.5, window=3 if layer.has_window else None)
        found = _with_gradients(documents.all_at_once, inputs, options)
        if max(map(relative_error, found, _with_gradients(documents.one_by_one, inputs, options))) > tolerance:
            raise Fails("the kernel gives other values or gradients than plain attention")
        if dropout:
            _with_gradients(documents.all_at_once, inputs, options._replace(dropout=dropout))


@torch.enable_grad()
def _with_gradients(attend: Any, inputs: list[Tensor], options: Options) -> list[Tensor]:
    leaves = [each.detach().requires_grad_() for each in inputs]
    output = attend(*leaves, options)
    return [output.detach(), *torch.autograd.grad(output.square().sum(), leaves)]
