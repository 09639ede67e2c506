"""Run a causal transformers model on packed documents, up to its head."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.core.context import in_trial
from toolkit.loader.costs import Costing
from toolkit.losses.head import Logits, Repeats
from toolkit.models.lm.attention import without_mask
from toolkit.models.lm.head import Head, head_logits, run_to_head
from toolkit.models.lm.hidden import Hidden, Layers, asking_for, states_after
from toolkit.models.lm.packing import Call, Packing, Selected, document_lengths, in_batch_order, lay_out, select
from toolkit.models.lm.prefixes import lay_out_sharing, repeated_targets
from toolkit.models.lm.rotary import own_frequencies, switching_length


class Decoded(NamedTuple):
    logits: Logits
    auxiliary: Tensor | None
    hidden: Hidden | None = None
    repeats: Repeats | None = None


@dataclass(frozen=True)
class Decoder:
    """The shortcuts that hold for one model. The defaults are the slower ways, which hold for all."""

    packing: Packing = Packing.APART
    head: Head | None = None
    one_call: bool = False
    """FSDP2 needs every rank to run the model's blocks equally often."""
    shares_prefixes: bool = False
    """Only with `Packing.FLAT`."""
    shares_in_training: bool = False
    """False where rows would then share their dropout, or a router would count fewer tokens."""

    def shares(self, training: bool) -> bool:
        return self.shares_prefixes and (self.shares_in_training or not training)

    def costing(self, training: bool) -> Costing:
        if self.packing not in (Packing.FLAT, Packing.JOINED):
            return Costing.PADDED
        return Costing.SHARED if self.shares(training) else Costing.PACKED

    def __call__(self, model: Any, batch: Mapping[str, Tensor], wanted: Tensor) -> tuple[Logits, Tensor | None]:
        """The logits at the `wanted` positions, in order, and a mixture of experts' weighted auxiliary loss."""
        return self.decode(model, batch, wanted, ())[:2]

    def decode(self, model: Any, batch: Mapping[str, Tensor], wanted: Tensor, layers: Layers) -> Decoded:
        """And at those positions the states after `layers`, if there are any."""
        device = model.get_input_embeddings().weight.device
        routes = model.training and has_router_loss(model)
        options = {"use_cache": False, **asking_for(layers)}
        if routes:
            options["output_router_logits"] = True
        parts, hidden_parts, router_losses = [], [], []
        # A trial repeats the longest row, to stand for as many different ones.
        shared = lay_out_sharing(batch, device, copies_share=not in_trial()) if self.shares(model.training) else None
        calls = [shared] if shared else self._lay_out(batch, device)
        for call in calls:
            states, output = self._run(model, batch, call, options)
            parts.append(self._select(call, states, wanted))
            if layers:
                hidden_parts.append(self._select(call, states_after(output, layers), wanted))
            if routes and isinstance(loss := getattr(output, "aux_loss", None), Tensor):
                share = len(call.tokens) / int(batch["length"].sum())
                router_losses.append(router_weight(model) * share * loss)
        auxiliary = sum(router_losses[1:], router_losses[0]) if router_losses else None
        hidden = Hidden(in_batch_order(hidden_parts)) if layers else None
        logits = self._logits(model, in_batch_order(parts))
        return Decoded(logits, auxiliary, hidden, repeated_targets(shared, batch, wanted, device) if shared else None)

    def _lay_out(self, batch: Mapping[str, Tensor], device: torch.device) -> list[Call]:
        return lay_out(batch, self.packing, device, self.one_call)

    def _run(self, model: Any, batch: Mapping[str, Tensor], call: Call, options: dict[str, Any]) -> tuple[Tensor, Any]:
        switch = switching_length(model)
        with (
            without_mask() if "documents" in call.inputs else nullcontext(),
            own_frequencies(model, document_lengths(batch, call), switch) if switch else nullcontext(),
        ):
            return run_to_head(model, self.head, call.inputs | options)

    def _select(self, call: Call, output: Tensor, wanted: Tensor) -> Selected:
        return select(call, output, wanted)

    def _logits(self, model: Any, states: Tensor) -> Logits:
        return head_logits(model, self.head, states)


def has_router_loss(model: Any) -> bool:
    return hasattr(model.config.get_text_config(), "output_router_logits") and bool(router_weight(model))


def router_weight(model: Any) -> float:
    for owner in (model, model.config.get_text_config()):
        for name in ("router_aux_loss_coef", "aux_loss_coef"):
            if hasattr(owner, name):
                return getattr(owner, name)
    return 0.0
