"""Write on from a batch of prompts.

It uses transformers' `generate` and not the toolkit's sampler, since the harness's scores follow the model's own
generation settings, such as a repetition penalty.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.models.utils_hf import stop_sequences_criteria
from torch import Tensor

from toolkit.data.examples.generation import stop_ids
from toolkit.harness.requests import (
    Generation,
    Prompt,
    as_ids,
)

_FIXED = {
    "max_length": None,
    "num_return_sequences": 1,
    "pad_token_id": 0,  # It follows a row's end, where nothing is read.
    "return_dict_in_generate": False,
    "stop_strings": None,
    "use_cache": True,
}


class _Stops(transformers.StoppingCriteria):
    """Ends each row where the harness would end it alone in its batch, and notes how many tokens it had by then."""

    def __init__(self, tokenizer: Any, texts: list[str], ids: Sequence[int], width: int) -> None:
        self.tokenizer, self.ids, self.width = tokenizer, ids, width
        self.spans = {each.sequence: each.sequence_id_len for each in stop_sequences_criteria(tokenizer, texts, 0, 1)}
        self.lengths: dict[int, int] = {}

    def ends(self, tokens: list[int]) -> bool:
        return tokens[-1] in self.ids or any(
            text in self.tokenizer.decode(tokens[-span:]) for text, span in self.spans.items()
        )

    def __call__(self, input_ids: Tensor, scores: Any, **others: Any) -> Tensor:
        written = input_ids[:, self.width :]
        for row, tokens in enumerate(written[:, -max(self.spans.values()) :].tolist()):
            if row not in self.lengths and self.ends(tokens):
                self.lengths[row] = written.shape[1]
        return torch.tensor([row in self.lengths for row in range(len(written))], device=input_ids.device)


def generate(model: Any, tokenizer: Any, batch: list[Prompt], device: torch.device) -> list[Generation]:
    first, width = batch[0], max(len(prompt.inputs) for prompt in batch)
    # A row is padded with its own first token, so that a repetition penalty finds no other among them.
    ids = np.stack([np.pad(prompt.inputs, (width - len(prompt.inputs), 0), mode="edge") for prompt in batch])
    mask = np.stack([np.arange(width) >= width - len(prompt.inputs) for prompt in batch])
    ends = np.atleast_1d(first.options.get("eos_token_id", stop_ids(model.generation_config))).tolist()
    stops = _Stops(tokenizer, first.stops, ends, width)
    has_beams = first.options["num_beams"] > 1  # Their rows change places, and the batch has one prompt.
    criteria = stop_sequences_criteria(tokenizer, first.stops, width, 1) if has_beams else [stops]
    output = model.generate(
        input_ids=as_ids(ids, device),
        attention_mask=as_ids(mask, device),
        stopping_criteria=transformers.StoppingCriteriaList(criteria),
        synced_gpus=False,
        **first.options | _FIXED | {"max_new_tokens": first.new_tokens},
    )
    generations = []
    for row, tokens in enumerate(output[:, width:].tolist()):
        tokens = tokens[: stops.lengths.get(row)]
        text = postprocess_generated_text(tokenizer.decode(tokens, skip_special_tokens=True), first.stops, None)
        generations.append(Generation(text, cut_off=len(tokens) == first.new_tokens and not stops.ends(tokens)))
    return generations
