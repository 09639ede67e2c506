"""A language model that is not from transformers: any module that maps (rows, length) ids to logits."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from toolkit.errors import UsageError
from toolkit.losses.head import Logits
from toolkit.models.lm.packing import Packing, in_batch_order, lay_out, select
from toolkit.models.lm.probes import MODEL_ERRORS

PROBE_LENGTH = 6
_CONTRACT = "A language model maps ids of shape (rows, length) to logits of shape (rows, length, vocabulary)."


def is_plain(model: nn.Module) -> bool:
    """False also for a wrapper that passes on what a transformers model has, as peft's does."""
    has_config = isinstance(getattr(model, "config", None), transformers.PreTrainedConfig)
    return not (has_config and hasattr(model, "get_input_embeddings"))


def context_length(model: nn.Module) -> int | None:
    """The most tokens that a plain module takes, where it or its config says so. nanoGPT's name for it counts too."""
    for name in ("context_length", "block_size"):
        for owner in (model, getattr(model, "config", None)):
            if isinstance(length := getattr(owner, name, None), int):
                return length
    return None


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


@dataclass(frozen=True)
class PlainDecoder:
    """Gives each document a row of its own, padded on the right. A causal model then needs no mask."""

    vocabulary: int
    only_length: int | None = None
    """For a model that takes rows of this length alone."""
    one_call: bool = False
    """FSDP2 needs every rank to run the model's blocks equally often."""

    def __call__(self, model: nn.Module, batch: Mapping[str, Tensor], wanted: Tensor) -> tuple[Logits, None]:
        """The logits at the `wanted` positions, in order."""
        if (highest := int(max(batch["input_ids"].max(), batch["targets"].max()))) >= self.vocabulary:
            raise UsageError(
                f"The data has the token id {highest}, and {name_of(model)} gives only {self.vocabulary} logits. "
                "Build it with a vocabulary of len(tokenizer)."
            )
        calls = lay_out(batch, Packing.APART, device_of(model), self.one_call)
        parts = [select(call, self.logits(model, call.inputs["input_ids"]), wanted) for call in calls]
        return Logits(in_batch_order(parts)), None

    def logits(self, model: nn.Module, ids: Tensor) -> Tensor:
        length, limit = ids.shape[1], context_length(model)
        if limit and length > limit:
            raise UsageError(
                f"A document has {length} tokens in its row, and {name_of(model)} takes {limit}. Make the rows "
                "shorter (--data.seq_len), or raise the model's context_length."
            )
        if self.only_length:
            return _logits(model, F.pad(ids, (0, self.only_length - length)))[:, :length]
        return _logits(model, ids)


def plain_decoder(model: nn.Module, one_call: bool) -> PlainDecoder:
    """Try the model on a few ids, to learn its vocabulary and whether it takes any length."""
    limit = context_length(model)

    def vocabulary(length: int) -> int:
        return _logits(model, torch.zeros(2, length, dtype=torch.long, device=device_of(model))).shape[2]

    try:
        return PlainDecoder(vocabulary(min(PROBE_LENGTH, limit or PROBE_LENGTH)), None, one_call)
    except MODEL_ERRORS as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if limit:
        with suppress(*MODEL_ERRORS):
            return PlainDecoder(vocabulary(limit), limit, one_call)
    hint = "" if limit else " If it takes only one length, give it that as an attribute, context_length."
    raise UsageError(f"{name_of(model)} fails on a few token ids ({reason}). {_CONTRACT}{hint}")


def name_of(model: nn.Module) -> str:
    return type(model).__name__.removeprefix("FSDP")


def _logits(model: nn.Module, ids: Tensor) -> Tensor:
    """The module may return them alone, first in a tuple, or as `logits`."""
    output: Any = model(ids)
    if isinstance(output, Mapping):
        logits = output.get("logits")
    else:
        logits = getattr(output, "logits", output[0] if isinstance(output, tuple) else output)
    if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != ids.shape:
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(output).__name__}"
        raise UsageError(f"For ids of shape {tuple(ids.shape)}, {name_of(model)} returns {found}. {_CONTRACT}")
    return logits
