"""Context parallel: each member of a team runs a slice of a micro-batch's tokens.

Around attention the members exchange their tokens for heads, so each attends over all tokens with some of the heads.
All end with the same loss, and the mean of their gradients is that loss's gradient.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit import seeds
from toolkit.devices import send
from toolkit.distributed.team import Team
from toolkit.losses.head import Logits
from toolkit.models.lm.attention import Documents, Options
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.packing import Call, Selected, lay_out_flat


class SlicedDocuments:
    """Of a row of so many `tokens`, which is padded to fill the last slice."""

    def __init__(self, documents: Documents, tokens: int, team: Team) -> None:
        self.documents, self.tokens, self.team = documents, tokens, team

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """From (1, heads, slice, size) to (1, slice, heads, size)."""
        _, heads, length, _ = query.shape
        size = self.team.size
        if heads % size:  # Heads of zeros make up the number.
            query, key, value = (
                F.pad(_repeated(t, heads), (0, 0, 0, 0, 0, -heads % size)) for t in (query, key, value)
            )
        else:
            key, value = (_repeated(each, math.lcm(each.shape[1], size)) for each in (key, value))
        output = self.documents.attend(self._whole(query), self._whole(key), self._whole(value), options)
        parts = F.pad(output[0], (0, 0, 0, 0, 0, size * length - self.tokens)).unflatten(0, (size, length))
        return self.team.exchange(parts).transpose(0, 1).flatten(1, 2)[None, :, :heads].contiguous()

    def _whole(self, tensor: Tensor) -> Tensor:
        """This member's heads, for all tokens."""
        parts = tensor[0].unflatten(0, (self.team.size, -1)).transpose(1, 2)
        return self.team.exchange(parts).flatten(0, 1)[: self.tokens].transpose(0, 1)[None]


def _repeated(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)


@dataclass(frozen=True)
class SlicedDecoder(Decoder):
    """For `Packing.FLAT`. Every member gets all wanted positions' states, and runs the head on a share of them."""

    team: Team = Team()

    @classmethod
    def of(cls, decoder: Decoder, team: Team) -> "SlicedDecoder":
        return cls(**vars(decoder), team=team)

    def _lay_out(self, batch: Mapping[str, Tensor], device: torch.device) -> list[Call]:
        return [lay_out_flat(batch, device)]

    def _run(self, model: Any, batch: Mapping[str, Tensor], call: Call, options: dict[str, Any]) -> tuple[Tensor, Any]:
        tokens = call.inputs["input_ids"].shape[1]
        length = math.ceil(tokens / self.team.size)
        own = slice(self.team.member * length, (self.team.member + 1) * length)
        padding = (0, self.team.size * length - tokens)
        inputs = {name: F.pad(call.inputs[name], padding)[:, own] for name in ("input_ids", "position_ids")}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        sliced = {**inputs, "documents": SlicedDocuments(call.inputs["documents"], tokens, self.team)}
        with ExitStack() as scope:
            if options.get("output_router_logits"):  # The model computes the router's loss over all tokens.
                sliced["attention_mask"] = call.inputs["attention_mask"]
                scope.enter_context(model.base_model.register_forward_hook(partial(self._join_routers, tokens)))
            if model.training:  # The members have one seed, and each slice needs its own dropout.
                seed = seeds.derive(int(torch.randint(2**62, (), device="cpu")), self.team.member)
                scope.enter_context(seeds.seeded(seed, inputs["input_ids"].device))
            return super()._run(model, batch, call._replace(inputs=sliced), options)

    def _join_routers(self, tokens: int, module: Any, args: Any, output: Any) -> None:
        own = torch.stack(output.router_logits)
        before, after = self.team.member * own.shape[1], (self.team.size - 1 - self.team.member) * own.shape[1]
        output.router_logits = self.team.sum(F.pad(own, (0, 0, before, after)))[:, :tokens].unbind()

    def _select(self, call: Call, output: Tensor, wanted: Tensor) -> Selected:
        keep, states = wanted.flatten()[call.tokens], output[0]
        slots = call.slots[keep] - self.team.member * len(states)
        places = ((slots >= 0) & (slots < len(states))).nonzero()[:, 0]
        own = states.index_select(0, send(slots[places], states.device))
        whole = states.new_zeros(len(slots), states.shape[1]).index_add_(0, send(places, states.device), own)
        return Selected(self.team.sum(whole), call.tokens[keep])

    def _logits(self, model: Any, states: Tensor) -> Logits:
        return replace(super()._logits(model, states), team=self.team)
