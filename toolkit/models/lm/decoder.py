"""Run a causal language model on packed documents, up to its head."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from toolkit.devices import send
from toolkit.losses.head import Logits
from toolkit.models.lm.attention import without_mask
from toolkit.models.lm.packing import Packing, document_lengths, lay_out
from toolkit.models.lm.rotary import own_frequencies, switching_length
from toolkit.models.trained_rows import head_shift


class Head(NamedTuple):
    """What the model does to the output of its last linear layer."""

    scale: float = 1.0
    cap: float | None = None


@dataclass(frozen=True)
class Decoder:
    """The shortcuts that hold for one model. The defaults are the slower ways, which hold for all."""

    packing: Packing = Packing.APART
    head: Head | None = None
    one_call: bool = False
    """FSDP2 needs every rank to run the model's blocks equally often."""

    def __call__(self, model: Any, batch: Mapping[str, Tensor], wanted: Tensor) -> tuple[Logits, Tensor | None]:
        """The logits at the `wanted` positions, in order, and a mixture of experts' weighted auxiliary loss."""
        device = model.get_input_embeddings().weight.device
        config = model.config.get_text_config()
        routes = model.training and hasattr(config, "output_router_logits")
        options = {"use_cache": False, **({"output_router_logits": True} if routes else {})}
        states, places, auxiliary = [], [], None
        switch = switching_length(model)
        for call in lay_out(batch, self.packing, device, self.one_call):
            with (
                without_mask() if "documents" in call.inputs else nullcontext(),
                own_frequencies(model, document_lengths(batch, call), switch) if switch else nullcontext(),
                self._stopping(model) as caught,
            ):
                output = model(**call.inputs, **options)
            keep = wanted.flatten()[call.tokens]
            flat = (caught[0] if self.head else output.logits).flatten(0, 1)
            whole = bool(keep.all()) and len(keep) == len(flat)
            states.append(flat if whole else flat.index_select(0, send(call.slots[keep], device)))
            places.append(call.tokens[keep])
            if routes and isinstance(loss := getattr(output, "aux_loss", None), Tensor):
                share = _router_weight(model) * len(call.tokens) / int(batch["length"].sum())
                auxiliary = share * loss + (0 if auxiliary is None else auxiliary)
        joined = states[0] if len(states) == 1 else torch.cat(states)[torch.cat(places).argsort().to(device)]
        return (head_logits(model, joined, self.head) if self.head else Logits(joined)), auxiliary

    def _stopping(self, model: Any) -> Any:
        return head_input(model) if self.head else nullcontext()


def head_logits(model: Any, states: Tensor, head: Head) -> Logits:
    layer = model.get_output_embeddings()
    weight, bias = (each.full_tensor() if isinstance(each, DTensor) else each for each in (layer.weight, layer.bias))
    return Logits(states, weight, bias, head.scale, head.cap, head_shift(layer, states))


@contextmanager
def head_input(model: Any) -> Iterator[list[Tensor]]:
    """Catch what goes into the model's head, and let the rest of its forward pass run on no positions."""
    layer, caught = model.get_output_embeddings(), []

    def catch(states: Tensor) -> Tensor:
        caught.append(states)
        return states.new_zeros(len(states), 0, layer.out_features)

    own = vars(layer).get("forward")
    layer.forward = catch
    try:
        yield caught
    finally:
        del layer.forward
        if own:
            layer.forward = own


def _router_weight(model: Any) -> float:
    config = model.config.get_text_config()
    places = [(owner, name) for owner in (model, config) for name in ("router_aux_loss_coef", "aux_loss_coef")]
    return next((getattr(owner, name) for owner, name in places if hasattr(owner, name)), 0.0)
