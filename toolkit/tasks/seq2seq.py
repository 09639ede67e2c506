"""From one text to another, with an encoder-decoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.console import plural
from toolkit.core.engine import Engine
from toolkit.core.runner import Runner
from toolkit.data.examples.decoding import decoded
from toolkit.data.examples.generation import most_new_tokens
from toolkit.data.rows import IGNORE
from toolkit.errors import UsageError
from toolkit.loader.costs import Sides
from toolkit.models.generation import describe_generation, set_beams
from toolkit.models.generator import generate_ids
from toolkit.models.inputs import input_names, other_fields, refuse_unused
from toolkit.models.limits import describe_limits
from toolkit.models.lm.checks import choose_head
from toolkit.models.lm.head import Head, head_logits, run_to_head
from toolkit.models.lm.hidden import Hidden, asking_for, states_after
from toolkit.models.lm.masks import unread_masks
from toolkit.models.lm.plain import is_plain, name_of
from toolkit.models.versions import require_transformers
from toolkit.settings import Settings, setting
from toolkit.tasks.scoring import LossConfig, Scores, ScoringTask

_KNOWN = ("input_ids", "attention_mask", "labels", "decoded", "places", "references", "written")


@dataclass
class GenerateConfig(Settings):
    """How an encoder-decoder generates the texts that are scored."""

    beams: int | None = setting(None, minimum=1)
    """Beams in the search for each generated text; 1 takes the likeliest token each time. Unset: the model's own."""


class Seq2Seq(ScoringTask):
    """An encoder-decoder on batches from `Pairs`.

    In evaluation it also generates up to `max_tokens`, and gives metrics the `inputs`, `texts` and `references`.
    The search follows the model's own generation settings, with `beams` in place of its own where that is given.
    """

    def __init__(
        self, tokenizer: Any, max_tokens: int, beams: int | None = None, config: LossConfig | None = None
    ) -> None:
        super().__init__(config)
        self.tokenizer, self.max_tokens, self.beams = tokenizer, max_tokens, beams
        # What scoring changes in the model's own settings, to get one text that is the same each time.
        self.search: dict[str, Any] = {"max_length": max_tokens + 1, "max_new_tokens": None, "do_sample": False}
        self.search |= {"num_return_sequences": 1, "return_dict_in_generate": False}
        self.heads: dict[nn.Module, Head | None] = {}
        self._sharded = False

    def choose_shortcuts(self, runner: Runner) -> Mapping[str, str]:
        if is_plain(runner.model) or not runner.model.config.is_encoder_decoder:
            raise UsageError(f"Seq2Seq needs a transformers encoder-decoder, and {name_of(runner.model)} is not one.")
        if runner.model.config.model_type == "switch_transformers":  # Older ones have no working router loss.
            require_transformers("5.27", "Switch Transformers")
        self.heads[runner.model], about = choose_head(runner, self.config.chunked)
        return {"fast path": about, **describe_limits(runner.model)}

    def setup(self, engine: Engine) -> Mapping[str, str]:
        shortcuts = super().setup(engine)
        self._sharded = engine.sharded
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
        return {**shortcuts, **lines}

    def weight(self, batch: Mapping[str, Any]) -> float:
        return int((batch["labels"] != IGNORE).sum())

    def padded_tokens(self, batch: Mapping[str, Any]) -> Sides:
        return super().padded_tokens(batch)[0], batch["labels"].numel()

    def to_device(self, batch: Mapping[str, Any], device: torch.device) -> Mapping[str, Any]:
        # Found here, since on the device it would make the host wait.
        places = (batch["labels"].flatten() != IGNORE).nonzero()[:, 0]
        return super().to_device({**batch, "places": places}, device)

    def scores(self, model: Any, batch: Mapping[str, Any]) -> Scores:
        inputs = {**self._inputs(model, batch), "use_cache": False, **asking_for(self.hidden_layers)}
        if "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = _shifted(model, batch.get("decoded", batch["labels"]))
        routes = model.training and hasattr(model.config, "router_aux_loss_coef")
        if routes:
            inputs["output_router_logits"] = True
            _restore_expert_capacity(model)
        head = self.heads.get(model)
        with unread_masks():
            states, output = run_to_head(model, head, inputs)
        logits = head_logits(model, head, states.flatten(0, 1)[batch["places"]])
        auxiliary = _router_loss(model.config, output, batch["attention_mask"]) if routes else None
        hidden = None
        if self.hidden_layers:
            hidden = Hidden(states_after(output, self.hidden_layers).flatten(0, 1)[batch["places"]])
        return Scores(logits, batch["labels"].flatten()[batch["places"]], auxiliary=auxiliary, hidden=hidden)

    def evaluation_outputs(self, model: Any, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        inputs = {name: value for name, value in self._inputs(model, batch).items() if not name.startswith("decoder_")}
        written = generate_ids(model, inputs, self._sharded, **self.search)
        masks = batch["attention_mask"].bool()
        given = [ids[mask].tolist() for ids, mask in zip(batch["input_ids"], masks, strict=True)]
        kept = batch.get("written", ())
        return {
            "inputs": [decoded(self.tokenizer, ids, kept) for ids in given],
            "texts": [decoded(self.tokenizer, ids, kept).strip() for ids in written],
            "references": batch["references"],
        }

    def _inputs(self, model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The batch's fields that the model takes."""
        others = other_fields(batch, _KNOWN)
        if not self.has_own_loss:
            refuse_unused(model, others)
        taken = {name: value for name, value in others.items() if name in input_names(model)}
        return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], **taken}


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
