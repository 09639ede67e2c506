"""Inputs and the texts that an encoder-decoder should turn them into."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from toolkit.data.chat import PAIRS
from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.examples import Dropped, Example, Form, chosen_pair, column_pairs, text_of
from toolkit.data.records import Schema
from toolkit.data.rows import IGNORE
from toolkit.errors import UsageError
from toolkit.settings import setting

_USUAL = [*PAIRS[:3], ("source", "target"), ("article", "highlights")]
_USUAL += [(name, "summary") for name in ("document", "text", "article", "dialogue")]


@dataclass
class PairsConfig(DataConfig):
    seq_len: int = setting(512, minimum=2)
    """Input tokens per row. A longer example is cut, and counted."""
    target_len: int = setting(128, minimum=2)
    """Tokens in a target, and in a generated text. A longer target is cut, and counted."""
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


def fitted(tokenizer: Any, limit: int, flag: str, config: SourceConfig, notices: Counter[str], **texts: Any) -> Any:
    """The tokenizer's own encoding, cut to `limit` in its own way where it is longer."""
    options = {"split_special_tokens": not config.special_tokens, "verbose": False, **texts}
    encoding = tokenizer(**options)
    if len(encoding["input_ids"]) <= limit:
        return encoding
    notices[f"are cut at {flag} {limit}"] += 1
    return tokenizer(**options, truncation=True, max_length=limit)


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
        super().__init__(tokenizer, config.seq_len, config.target_len, config.prefix, languages)
        self.seq_len, self.target_len, self.prefix = config.seq_len, config.target_len, config.prefix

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
        inputs = fitted(self.tokenizer, self.seq_len, "--data.seq_len", config, notices, text=self.prefix + prompt)
        target = fitted(self.tokenizer, self.target_len, "--data.target_len", config, notices, text_target=completion)
        inputs, target = inputs["input_ids"], target["input_ids"]
        if target[-1] != self.tokenizer.eos_token_id and self.tokenizer.eos_token_id not in target:
            target = [*target, self.tokenizer.eos_token_id]  # Or the model would never learn to stop.
        return Example(inputs + target, [0] * len(inputs) + [1] * len(target), completion)

    def row(self, example: Example) -> dict[str, Any]:
        ids, is_target = example.ids, example.marks > 0
        return {"input_ids": ids[~is_target], "labels": ids[is_target], "reference": example.note}

    def collate(self, rows: list[dict[str, Any]]) -> Any:
        inputs = encoder_inputs(rows, self.tokenizer.pad_token_id or 0)
        return {**inputs, "labels": padded(rows, "labels", IGNORE), "references": [row["reference"] for row in rows]}

    def show(self, row: dict[str, Any]) -> tuple[str, str]:
        inputs, target = (self.tokenizer.decode(row[key]) for key in ("input_ids", "labels"))
        return f"{len(row['input_ids'])} inputs, {len(row['labels'])} targets", f"───\n{inputs}\n───\n⟦{target}⟧"
