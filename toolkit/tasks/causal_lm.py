"""Next-token prediction."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.core.engine import Engine
from toolkit.core.runner import Runner
from toolkit.data.rows import IGNORE, TEACHER_FIELDS, TOKEN_FIELDS
from toolkit.devices import send
from toolkit.distributed.cuts import Cuts
from toolkit.distributed.features import Feature
from toolkit.errors import UsageError
from toolkit.loaded_info import loaded_info
from toolkit.loader.costs import Costing, Sides
from toolkit.losses.head import target_log_probs
from toolkit.models.generation import describe_generation
from toolkit.models.inputs import input_names, other_fields, refuse_unused
from toolkit.models.limits import describe_limits
from toolkit.models.lm.checks import unchecked_decoder
from toolkit.models.lm.decoder import Decoded, Decoder, has_router_loss
from toolkit.models.lm.layouts import choose_for_layout
from toolkit.models.lm.packing import Packing
from toolkit.models.lm.plain import PlainDecoder, is_plain, name_of
from toolkit.models.lm.rotary import depends_on_length
from toolkit.models.lm.staging import choose_cuts
from toolkit.tasks.scoring import LossConfig, Scores, ScoringTask

Batch = Mapping[str, Any]

_REQUIRED = (*TOKEN_FIELDS, "length")
_ON_THE_CPU = (*_REQUIRED, "source")  # The documents are laid out there, and only what the model needs is sent.
_DISTINCT = 8  # With fewer kinds of token, targets may equal their inputs by chance or in a run of one token.


class CausalLM(ScoringTask):
    """A causal transformers model, or any module that maps ids to logits, on batches from `collate_rows`.

    Metrics also receive each target's row, as `rows`.
    """

    uses_training_mode = True
    """False for a loss that turns the model's dropout and its router's loss off."""

    def __init__(self, config: LossConfig | None = None) -> None:
        super().__init__(config)
        self.decoders: dict[nn.Module, Decoder | PlainDecoder] = {}

    def setup(self, engine: Engine) -> Mapping[str, str]:
        lines = super().setup(engine)
        for extra in self.extra_modules().values():
            if not extra.trained and _is_causal_lm(extra.module):
                self.choose_shortcuts(engine.runner(extra.module))
        return lines

    def layout_needs(self, model: Any) -> Sequence[Feature]:
        if is_plain(model):
            return [Feature.PLAIN_MODULE]
        calls_model = ("scores", "evaluation_outputs")
        needs = {
            Feature.OWN_STEP: self.has_own_loss
            or any(getattr(type(self), n) is not getattr(CausalLM, n) for n in calls_model),
            Feature.QUANTIZED: loaded_info(model).quantization,
            Feature.ROUTER_LOSS: has_router_loss(model),
            Feature.LENGTH_DEPENDENT_ROPE: depends_on_length(model),
        }
        return [feature for feature, is_needed in needs.items() if is_needed]

    def choose_cuts(self, whole: Any, count: int, device: torch.device) -> Cuts:
        return choose_cuts(whole, count, device)

    def choose_shortcuts(self, runner: Runner) -> Mapping[str, str]:
        is_trained = isinstance(runner, Engine)
        training = is_trained and self.uses_training_mode
        decoder, lines = choose_for_layout(runner, self.config.chunked, self.config.packed, training, is_trained)
        self.decoders[runner.model] = decoder
        if is_trained and isinstance(decoder, Decoder):
            self.costing = decoder.costing(training)
            runner.advice.can_slice = decoder.packing is Packing.FLAT and not depends_on_length(runner.model)
        return {**lines, **describe_limits(runner.model), **describe_generation(runner.model)}

    def weight(self, batch: Batch) -> float:
        _require_rows(batch)
        return int((batch["targets"] != IGNORE).sum())

    def tokens(self, batch: Batch) -> int:
        _require_rows(batch)
        return int(batch["length"].sum())

    def padded_tokens(self, batch: Batch) -> Sides:
        return super().padded_tokens(batch) if self.costing is Costing.PADDED else (self.tokens(batch), 0)

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        _require_rows(batch)
        return {**batch, **super().to_device(other_fields(batch, (*_ON_THE_CPU, "attention_mask")), device)}

    def scores(self, model: Any, batch: Batch) -> Scores:
        self._refuse_inputs(model, batch)
        if model not in self.decoders:
            self.decoders[model] = unchecked_decoder(model)
        wanted = batch["targets"] != IGNORE
        _check_targets(batch["input_ids"][wanted], batch["targets"][wanted])
        decoder = self.decoders[model]
        if isinstance(decoder, Decoder):
            logits, auxiliary, hidden, repeats = decoder.decode(model, batch, wanted, self.hidden_layers)
        else:
            logits, auxiliary, hidden, repeats = Decoded(*decoder(model, batch, wanted))
        if type(self).scores is not CausalLM.scores:  # It may change some positions' logits or targets.
            repeats = None
        targets = send(batch["targets"][wanted], logits.states.device)
        return Scores(logits, targets, {"rows": wanted.nonzero()[:, 0]}, auxiliary, hidden, repeats)

    def log_probs(self, model: Any, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Each target's log-probability, in the shape of `batch["targets"]` and 0 where that is ignored.

        It is differentiable, and runs the head in chunks. `model` is the trained one, or a frozen extra module.
        """
        if not temperature > 0:
            raise UsageError(f"log_probs needs a temperature above 0, not {temperature!r}.")
        scores, targets = self.scores(model, batch), batch["targets"]
        values = target_log_probs(scores.logits.at_temperature(temperature), scores.targets, scores.repeats)
        places = send((targets.flatten() != IGNORE).nonzero()[:, 0], values.device)
        return values.new_zeros(targets.numel()).index_copy(0, places, values).view(targets.shape)

    def _refuse_inputs(self, model: nn.Module, batch: Batch) -> None:
        """Documents are laid out anew for the model, and nothing tells how another input would follow them."""
        others = other_fields(batch, (*_ON_THE_CPU, *TEACHER_FIELDS))
        if "attention_mask" in others and _only_marks_padding(others["attention_mask"], batch["length"]):
            del others["attention_mask"]
        if others and (taken := others.keys() & input_names(model)):
            raise UsageError(
                f'The batch has "{min(taken)}", and CausalLM gives {name_of(model)} only token ids. Remove or rename '
                "it, or write a Task whose loss calls the model with it."
            )
        if not self.has_own_loss and type(self).scores is CausalLM.scores:
            refuse_unused(model, others, harmless=())


def _require_rows(batch: object) -> None:
    if not isinstance(batch, Mapping) or not batch.keys() >= set(_REQUIRED):
        raise UsageError(
            "CausalLM needs batches with input_ids, targets, position_ids and length. Give the Trainer "
            "collate=toolkit.data.collate_rows, and rows from Corpus, Examples or toolkit.data.answer_row."
        )


def _check_targets(inputs: Tensor, targets: Tensor) -> None:
    if len(targets) and (lowest := int(targets.min())) < 0:
        raise UsageError(f"A row has the target {lowest}. Mark a position that has no target with {IGNORE}.")
    if torch.equal(inputs, targets) and len(targets.unique()) >= _DISTINCT:
        raise UsageError(
            "Each target in a batch is its own input token, so the model would learn to copy. Shift them: a "
            "position's target is the token that follows it."
        )


def _only_marks_padding(mask: object, lengths: Tensor) -> bool:
    """As a tokenizer's does. It tells nothing that `length` does not."""
    if not (isinstance(mask, Tensor) and mask.ndim == 2):
        return False
    return torch.equal(mask.cpu().bool(), torch.arange(mask.shape[1]) < lengths[:, None])


def _is_causal_lm(module: Any) -> bool:
    """As opposed to a reward model, say. A plain module has no shortcuts to choose."""
    return not is_plain(module) and module.can_generate() and not module.config.is_encoder_decoder
