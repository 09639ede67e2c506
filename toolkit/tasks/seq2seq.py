"""From one text to another, with an encoder-decoder."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.console import plural
from toolkit.core.task import Loss
from toolkit.data.examples.decoding import decoded
from toolkit.data.examples.generation import most_new_tokens, stop_ids
from toolkit.data.rows import IGNORE
from toolkit.losses.head import Logits
from toolkit.models.generation import describe_generation, set_beams
from toolkit.models.limits import describe_limits
from toolkit.models.lm.checks import choose_head
from toolkit.models.lm.decoder import Head, head_input, head_logits
from toolkit.settings import Settings, setting
from toolkit.tasks.scoring import LossConfig, Runner, Scores, ScoringTask


@dataclass
class GenerateConfig(Settings):
    beams: int | None = setting(None, minimum=1)
    """Beams in the search for each generated text; 1 takes the likeliest token each time. Unset: the model's own."""


class Seq2Seq(ScoringTask):
    """An encoder-decoder on batches from `Pairs`.

    In evaluation it also generates up to `max_tokens`, and gives metrics the `inputs`, `texts` and `references`.
    The search follows the model's own generation settings, with `beams` in place of its own where that is given.
    """

    head: Head | None = None
    in_step = False

    def __init__(
        self, tokenizer: Any, max_tokens: int, beams: int | None = None, config: LossConfig | None = None
    ) -> None:
        super().__init__(config)
        self.tokenizer, self.max_tokens, self.beams = tokenizer, max_tokens, beams
        # What scoring changes in the model's own settings, to get one text that is the same each time.
        self.search: dict[str, Any] = {"max_length": max_tokens + 1, "max_new_tokens": None, "do_sample": False}
        self.search |= {"num_return_sequences": 1, "return_dict_in_generate": False}

    def setup(self, engine: Runner) -> Mapping[str, str]:
        self.compiled = engine.compiled
        self.head, about_head = choose_head(engine, self.config.chunked)
        self.in_step = engine.layout.fsdp  # A rank that has finished generating must still lend its shards.
        model, generation = engine.model, engine.model.generation_config
        set_beams(model, self.beams)
        if not most_new_tokens(generation):
            generation.max_length = self.max_tokens + 1
        generation._from_model_config = False
        if generation.pad_token_id is None:
            self.search["pad_token_id"] = self.tokenizer.pad_token_id
        self.scoring = {**generation.to_diff_dict(), "transformers_version": None, **self.search}
        lines = describe_generation(model)
        if self.max_tokens != most_new_tokens(generation):
            lines["generation"] += f"\nscored on up to {plural(self.max_tokens, 'token')}"
        if generation.do_sample:
            lines["generation"] += "\nscored without sampling"
        return {"fast path": about_head, **describe_limits(model), **lines}

    def weight(self, batch: Mapping[str, Any]) -> float:
        return int((batch["labels"] != IGNORE).sum())

    def to_device(self, batch: Mapping[str, Any], device: torch.device) -> Mapping[str, Any]:
        # Found here, since on the device it would make the host wait.
        places = (batch["labels"].flatten() != IGNORE).nonzero()[:, 0]
        return super().to_device({**batch, "places": places}, device)

    def scores(self, model: Any, batch: Mapping[str, Any]) -> Scores:
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
        routes = model.training and hasattr(model.config, "router_aux_loss_coef")
        if routes:
            inputs["output_router_logits"] = True
            _restore_expert_capacity(model)
        stopping: Any = head_input(model) if self.head else nullcontext()
        with stopping as caught:
            output = model(
                **inputs, decoder_input_ids=_shifted(model, batch.get("decoded", batch["labels"])), use_cache=False
            )
        states = (caught[0] if self.head else output.logits).flatten(0, 1)[batch["places"]]
        logits = head_logits(model, states, self.head) if self.head else Logits(states)
        auxiliary = _router_loss(model.config, output, batch["attention_mask"]) if routes else None
        return Scores(logits, batch["labels"].flatten()[batch["places"]], auxiliary=auxiliary)

    def loss(self, model: Any, batch: Mapping[str, Any]) -> Loss:
        loss, outputs = super().loss(model, batch)
        if model.training:
            return loss, outputs
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
        generated = model.generate(**inputs, **self.search, synced_gpus=self.in_step)
        stops = stop_ids(model.generation_config)
        # A batch's rows go on with padding after their end, which need not be a special token.
        texts = [list(takewhile(lambda token: token not in stops, ids[1:])) for ids in generated.tolist()]
        given = [ids[mask.bool()].tolist() for ids, mask in zip(*inputs.values(), strict=True)]
        kept = batch.get("written", ())
        return loss, {
            **outputs,
            "inputs": [decoded(self.tokenizer, ids, kept) for ids in given],
            "texts": [decoded(self.tokenizer, ids, kept).strip() for ids in texts],
            "references": batch["references"],
        }


def _restore_expert_capacity(model: Any) -> None:
    """NLLB-MoE's routers keep the capacity of their last evaluation, and would drop tokens by it in training."""
    for module in model.modules():
        if hasattr(module, "moe_eval_capacity_token_fraction"):
            module.expert_capacity = model.config.expert_capacity


def _router_loss(config: Any, output: Any, attention_mask: Tensor) -> Tensor | None:
    """What transformers adds to the cross-entropy of a mixture of experts, when the model is given the labels."""
    if config.model_type == "nllb-moe":  # Without labels it gives only its routers' logits.
        from transformers.models.nllb_moe.modeling_nllb_moe import load_balancing_loss_func

        stacks = [(output.encoder_router_logits, attention_mask), (output.decoder_router_logits, None)]
        balancing = [load_balancing_loss_func(logits, config.num_experts, 2, mask) for logits, mask in stacks if logits]
        z_losses = []
    else:
        balancing = [output.get("encoder_aux_loss"), output.get("decoder_aux_loss")]
        z_losses = [output.get("encoder_z_loss"), output.get("decoder_z_loss")]
    terms = [config.router_aux_loss_coef * loss for loss in balancing if isinstance(loss, Tensor)]
    terms += [config.router_z_loss_coef * loss for loss in z_losses if isinstance(loss, Tensor)]
    return torch.stack(terms).sum() if terms else None


def _shifted(model: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    shifted = F.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return shifted.masked_fill(shifted == IGNORE, model.config.pad_token_id)
