"""A loaded model that answers conversations, with one choice of sampling settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch

from toolkit import seeds
from toolkit.data.examples.chat.messages import Conversation
from toolkit.data.examples.chat.prompting import Prompter
from toolkit.data.examples.forms import Broken
from toolkit.data.examples.generation import stop_ids
from toolkit.distributed.precision import DTYPES
from toolkit.errors import TrainingError
from toolkit.files import fingerprint
from toolkit.models.generator import generate_ids
from toolkit.models.limits import length_limits
from toolkit.models.lm.continuation import choose_continuation
from toolkit.models.pretrained import weights_digest
from toolkit.models.sampling import Draw, Sample, Sampler, fill_batches, in_batches

_LONGEST_TOKEN = 128  # Characters. A text with more than this for each position is refused without being tokenized.
_CONTEXT = 8  # Tokens of a bare text that are decoded with its continuation, whose first space may depend on them.


@dataclass(frozen=True)
class Sampling:
    """The fields are named as the flags are."""

    tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int


class Answerer:
    def __init__(self, model: Any, prompter: Prompter, sampling: Sampling) -> None:
        self.model, self.prompter, self.sampling = model, prompter, sampling
        self.tokenizer, self.is_seq2seq = prompter.tokenizer, model.config.is_encoder_decoder
        self.stops = prompter.stops(stop_ids(model.generation_config))
        self._sampler = Sampler(self.stops, sampling.temperature, sampling.top_k, sampling.top_p)
        limits = length_limits(model.config, model)
        self.positions, self._answer_positions = limits["seq_len"], limits["target_len"]

    def settings(self) -> dict[str, Any]:
        """All that an answer depends on, besides its prompt. It reads every weight, and does not tell their place."""
        config = {
            name: value for name, value in self.model.config.to_diff_dict().items() if _shapes_outputs(name, value)
        }
        template = self.tokenizer.chat_template if self.prompter.has_template else None
        return {
            "model": fingerprint(weights_digest(self.model), config, self.tokenizer.get_vocab())[:12],
            "format": fingerprint(template, sorted(self.stops), self.prompter.reads_special_tokens)[:8],
            "precision": next((name for name, dtype in DTYPES.items() if dtype == self.model.dtype), "other"),
            **asdict(self.sampling),
        }

    def draw(self, conversation: Conversation, number: int) -> Draw:
        """An answer that is yet to be written. Its noise depends on the seed and its `number` alone. Raises Broken."""
        positions = self.positions
        if positions and sum(len(each.content) for each in conversation.messages) > _LONGEST_TOKEN * positions:
            raise Broken(f"its text is far beyond the model's {positions:,} positions.")
        ids = self.prompter.ids(conversation, keeps_end=self.is_seq2seq)
        if positions and len(ids) >= positions:
            raise Broken(f"its {len(ids):,} tokens leave no room in the model's {positions:,} positions.")
        most = self.sampling.tokens
        if self._answer_positions:
            most = min(most, self._answer_positions - (1 if self.is_seq2seq else len(ids)))
        return Draw(Sample(ids), most, seeds.derive(self.sampling.seed, "answer", number))

    def fill(self, draws: list[Draw], batch_size: int) -> None:
        with _generating("Lower --batch_size or --tokens, or give --precision bf16."):
            if not self.is_seq2seq:
                fill_batches(self.model, self._sampler, in_batches(draws, batch_size))
                return
            # transformers samples a whole batch from one generator, so there each answer is drawn alone.
            for batch in in_batches(draws, 1 if self.sampling.temperature else batch_size):
                self._fill_seq2seq(batch)

    def try_cache(self) -> None:
        """Now, and not within the first answer. It may log."""
        with torch.no_grad():
            choose_continuation(self.model)

    def stream(self, draw: Draw, on_token: Callable[[], object]) -> None:
        with _generating("Lower --tokens, or give --precision bf16."):
            self._sampler.fill(choose_continuation(self.model)([draw.sample.prompt]), [draw], before_call=on_token)

    def _fill_seq2seq(self, batch: list[Draw]) -> None:
        """With the model's own settings, such as its beams and its first token."""
        sampling, most, device = self.sampling, batch[0].most_tokens, self.model.device
        rows = [{"input_ids": draw.sample.prompt} for draw in batch]
        inputs = self.tokenizer.pad(rows, padding_side="right", return_tensors="pt").to(device)
        options: dict[str, Any] = {"do_sample": False}
        if sampling.temperature:
            options = {"do_sample": True, "temperature": sampling.temperature}
            options |= {"top_k": sampling.top_k or 0, "top_p": sampling.top_p or 1.0}
        with seeds.seeded(batch[0].seed, device):  # A forced end token would make a cut answer look whole.
            written = generate_ids(self.model, inputs, False, max_new_tokens=most, forced_eos_token_id=None, **options)
        for draw, tokens in zip(batch, written, strict=True):
            draw.sample.tokens, draw.sample.cut_off = tokens, len(tokens) >= most

    def written(self, sample: Sample) -> list[int]:
        """Its tokens so far, without the one that stopped it."""
        return [token for token in sample.tokens if token not in self.stops]

    def text(self, sample: Sample) -> str:
        def decoded(ids: list[int]) -> str:
            return self.tokenizer.decode(ids, skip_special_tokens=self.is_seq2seq, clean_up_tokenization_spaces=False)

        before = [] if self.prompter.has_template or self.is_seq2seq else sample.prompt[-_CONTEXT:]
        return decoded(before + self.written(sample))[len(decoded(before)) :]


def _shapes_outputs(name: str, value: object) -> bool:
    """Of a config's fields. Those of its parts have where they were loaded from."""
    is_part = isinstance(value, dict) and "model_type" in value
    return not (is_part or name.startswith("_") or name in ("transformers_version", "dtype", "torch_dtype"))


@contextmanager
def _generating(advice: str) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except torch.OutOfMemoryError:
        raise TrainingError(f"The device ran out of memory while generating. {advice}") from None
