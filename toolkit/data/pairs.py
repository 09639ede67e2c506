"""Inputs and the texts that an encoder-decoder should turn them into."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from toolkit.data.chat import PAIRS
from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.example_rows import Stored
from toolkit.data.forms import Dropped, Example, Form, Limit, chosen_pair, column_pairs, length_limit, text_of
from toolkit.data.records import Schema
from toolkit.data.rows import IGNORE
from toolkit.errors import UsageError
from toolkit.settings import asked, derive, setting

_USUAL = [*PAIRS[:3], ("source", "target"), ("article", "highlights")]
_USUAL += [(name, "summary") for name in ("document", "text", "article", "dialogue")]
_LEAST_GENERATED = 128
_INPUT, _TARGET, _CLOSING = range(3)  # The last is what follows a cut target: the model reads it, and never learns it.


@dataclass
class PairsConfig(DataConfig):
    seq_len: int = setting(0, minimum=0)
    """Input tokens per row. A longer example is cut, and counted. 0 means the model's limit."""
    target_len: int = setting(0, minimum=0)
    """Tokens in a target, and in a generated text. A longer target is cut, and counted. 0 means the model's limit; a
    generated text may then be as long as the longest target, and at least 128."""
    prefix: str = ""
    """Text to put before every input, such as "summarize: " for T5."""
    source_lang: str | None = None
    """For a multilingual translation model, its code for the inputs' language, such as eng_Latn."""
    target_lang: str | None = None
    """Its code for the language to translate into."""


def padded(rows: list[dict[str, Any]], key: str, value: int) -> Tensor:
    return pad_sequence([torch.as_tensor(row[key], dtype=torch.long) for row in rows], True, value)


def encoder_inputs(rows: list[dict[str, Any]], pad: int) -> dict[str, Any]:
    ids, lengths = padded(rows, "input_ids", pad), torch.tensor([len(row["input_ids"]) for row in rows])
    return {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1]) < lengths[:, None]).long()}


def fitted(tokenizer: Any, limit: Limit, config: SourceConfig, notices: Counter[str], **texts: Any) -> Any:
    """The tokenizer's own encoding, cut to `limit` in its own way where it is longer."""
    options = {"split_special_tokens": not config.special_tokens, "verbose": False, **texts}
    encoding = tokenizer(**options)
    if len(encoding["input_ids"]) <= limit.tokens:
        return encoding
    notices[f"are cut at {limit.cause}"] += 1
    return tokenizer(**options, truncation=True, max_length=limit.tokens)


class Pairs(Form):
    """The form of an input and its target text, for an encoder-decoder."""

    def __init__(self, tokenizer: Any, config: PairsConfig) -> None:
        languages = [config.source_lang, config.target_lang]
        if hasattr(tokenizer, "src_lang"):
            vocabulary = tokenizer.get_vocab()
            if not all(code and (code in vocabulary or f"__{code}__" in vocabulary) for code in languages):
                raise UsageError(
                    "This model needs --data.source_lang and --data.target_lang, in its own codes. "
                    f"Its tokenizer's default is {tokenizer.src_lang}, for example."
                )
            tokenizer.src_lang, tokenizer.tgt_lang = languages
        elif any(languages):
            raise UsageError("This model has no language codes. Drop --data.source_lang and --data.target_lang.")
        self.config, self.prefix = config, config.prefix
        self.limit, self.target_limit = (length_limit(tokenizer, config, name) for name in ("seq_len", "target_len"))
        super().__init__(tokenizer, self.limit, self.target_limit, config.prefix, languages)

    def teach_language(self, model: Any) -> None:
        """Where targets start with their language's code, make `generate` start with it too."""
        if hasattr(self.tokenizer, "src_lang"):
            ids = self.tokenizer(text_target="a")["input_ids"]
            in_front = self.tokenizer.tgt_lang in self.tokenizer.convert_ids_to_tokens(ids[0])
            place = "forced_bos_token_id" if in_front else "decoder_start_token_id"
            setattr(model.generation_config, place, ids[0 if in_front else -1])

    def schema(self, config: SourceConfig) -> Schema:
        config.refuse_unused("prompt", "completion")
        return Schema(column_pairs(config, _USUAL), "--data.prompt_column and --data.completion_column")

    def encode(self, values: dict[str, Any], config: SourceConfig, notices: Counter[str]) -> Example:
        prompt, completion = (text_of(values, column) for column in chosen_pair(values, config))
        if not (prompt.strip() and completion.strip()):
            raise Dropped("example| with an empty side")
        inputs = fitted(self.tokenizer, self.limit, config, notices, text=self.prefix + prompt)["input_ids"]
        options = {
            "split_special_tokens": not config.special_tokens,
            "return_special_tokens_mask": True,
            "verbose": False,
        }
        encoding = self.tokenizer(text_target=completion, **options)
        target, eos = encoding["input_ids"], self.tokenizer.eos_token_id
        text_end = len(np.trim_zeros(1 - np.array(encoding["special_tokens_mask"]), "b"))
        if eos not in target:
            target = [*target, eos]  # Or the model would never learn to stop.
        marks = [_TARGET] * len(target)
        if len(target) > self.target_limit.tokens:
            notices[f"have a target that is cut at {self.target_limit.cause}"] += 1
            closing = target[text_end:]  # Some models start decoding from the last of these.
            kept = max(1, self.target_limit.tokens - len(closing))
            target, marks = target[:kept] + closing, [_TARGET] * kept + [_CLOSING] * len(closing)
        return Example(inputs + target, [_INPUT] * len(inputs) + marks, completion)

    def content(self, values: dict[str, Any], config: SourceConfig) -> list[str]:
        return [text_of(values, column) for column in chosen_pair(values, config)]

    def settle(self, train: Sequence[Stored], evals: Sequence[Stored]) -> None:
        sets = (*train, *evals)
        inputs = max(int((stored.lengths() - stored.marked()).max()) for stored in sets)
        targets = max(_LEAST_GENERATED, *(int(stored.marked().max()) for stored in sets))
        for name, length in (("seq_len", max(2, inputs)), ("target_len", min(targets, self.target_limit.tokens))):
            if not asked(self.config, name):
                derive(self.config, name, length)

    def row(self, example: Example) -> dict[str, Any]:
        ids, marks = example.ids, example.marks
        labels = np.where(marks == _TARGET, ids, IGNORE)[marks != _INPUT]
        return {
            "input_ids": ids[marks == _INPUT],
            "labels": labels,
            "decoded": ids[marks != _INPUT],
            "reference": example.note,
        }

    def collate(self, rows: list[dict[str, Any]]) -> Any:
        inputs = encoder_inputs(rows, self.tokenizer.pad_token_id or 0)
        targets = {key: padded(rows, key, IGNORE) for key in ("labels", "decoded")}
        return {**inputs, **targets, "references": [row["reference"] for row in rows]}

    def show(self, row: dict[str, Any]) -> tuple[str, str]:
        labels = row["labels"][row["labels"] != IGNORE]
        inputs, target = self.tokenizer.decode(row["input_ids"]), self.tokenizer.decode(labels)
        return f"{len(row['input_ids'])} inputs, {len(labels)} targets", f"───\n{inputs}\n───\n⟦{target}⟧"
