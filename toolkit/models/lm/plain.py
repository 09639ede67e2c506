"""A language model that is not from transformers: any module that maps (rows, length) ids to logits."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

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


class _Output(NamedTuple):
    logits: Tensor
    aux_loss: Tensor | None


@dataclass(frozen=True)
class PlainDecoder:
    """Gives each document a row of its own, padded on the right. A causal model then needs no mask."""

    vocabulary: int
    only_length: int | None = None
    """For a model that takes rows of this length alone."""
    one_call: bool = False
    """FSDP2 needs every rank to run the model's blocks equally often."""

    def __call__(self, model: nn.Module, batch: Mapping[str, Tensor], wanted: Tensor) -> tuple[Logits, Tensor | None]:
        """The logits at the `wanted` positions, in order, and in training the module's `aux_loss`."""
        if (highest := int(max(batch["input_ids"].max(), batch["targets"].max()))) >= self.vocabulary:
            raise UsageError(
                f"The data has the token id {highest}, and {name_of(model)} gives only {self.vocabulary} logits. "
                "Build it with a vocabulary of len(tokenizer)."
            )
        calls = lay_out(batch, Packing.APART, device_of(model), self.one_call)
        parts, auxiliary = [], []
        for call in calls:
            output = self._call(model, call.inputs["input_ids"])
            parts.append(select(call, output.logits, wanted))
            if model.training and output.aux_loss is not None:
                auxiliary.append(output.aux_loss * len(call.tokens) / int(batch["length"].sum()))
        return Logits(in_batch_order(parts)), torch.stack(auxiliary).sum() if auxiliary else None

    def logits(self, model: nn.Module, ids: Tensor) -> Tensor:
        return self._call(model, ids).logits

    def _call(self, model: nn.Module, ids: Tensor) -> _Output:
        length, limit = ids.shape[1], context_length(model)
        if limit and length > limit:
            raise UsageError(
                f"A document has {length} tokens in its row, and {name_of(model)} takes {limit}. Make the rows "
                "shorter (--data.seq_len), or raise the model's context_length."
            )
        if self.only_length:
            output = _output(model, F.pad(ids, (0, self.only_length - length)))
            return output._replace(logits=output.logits[:, :length])
        return _output(model, ids)


def plain_decoder(model: nn.Module, one_call: bool) -> PlainDecoder:
    """Try the model on a few ids, to learn its vocabulary and whether it takes any length."""
    limit = context_length(model)

    def vocabulary(length: int) -> int:
        return _output(model, torch.zeros(2, length, dtype=torch.long, device=device_of(model))).logits.shape[2]

    try:
        return PlainDecoder(vocabulary(min(PROBE_LENGTH, limit or PROBE_LENGTH)), None, one_call)
    except UsageError:
        raise
    except MODEL_ERRORS as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if limit:
        with suppress(*MODEL_ERRORS):
            return PlainDecoder(vocabulary(limit), limit, one_call)
    hint = "" if limit else " If it takes only one length, give it that as an attribute, context_length."
    raise UsageError(f"{name_of(model)} fails on a few token ids ({reason}). {_CONTRACT}{hint}")


def name_of(model: nn.Module) -> str:
    return type(model).__name__.removeprefix("FSDP")


def _output(model: nn.Module, ids: Tensor) -> _Output:
    """The module may return its logits alone, first in a tuple, or as `logits`."""
    output: Any = model(ids)
    if isinstance(output, Mapping):
        logits, aux_loss = output.get("logits"), output.get("aux_loss")
    else:
        logits = getattr(output, "logits", output[0] if isinstance(output, tuple) else output)
        aux_loss = getattr(output, "aux_loss", None)
    if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != ids.shape:
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(output).__name__}"
        message = f"For ids of shape {tuple(ids.shape)}, {name_of(model)} returns {found}. {_CONTRACT}"
        if isinstance(logits, Tensor) and logits.shape[:2] == (len(ids), 1):
            message += " Let it return every position's, and not only the last one's."
        raise UsageError(message)
    if isinstance(output, tuple) and aux_loss is None and any(map(_is_loss, output[1:])):
        raise UsageError(
            f"{name_of(model)} returns a single number beside its logits. If that is a loss to add, such as a "
            'router\'s, return {"logits": ..., "aux_loss": ...}. Otherwise leave it out.'
        )
    return _Output(logits, aux_loss.sum() if isinstance(aux_loss, Tensor) else None)


def _is_loss(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point() and value.requires_grad
