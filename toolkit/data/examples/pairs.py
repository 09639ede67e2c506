"""Inputs and the texts that an encoder-decoder should turn them into."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel

from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.examples import extras, generation
from toolkit.data.examples.decoding import Written
from toolkit.data.examples.fitting import Fitter, checked_limit
from toolkit.data.examples.forms import (
    Dropped,
    Encoded,
    Form,
    Notes,
    Sets,
    chosen_pair,
    column_pairs,
    lacks_answer,
    prompt_columns,
    text_of,
    with_empty_answer,
)
from toolkit.data.examples.rows import encoder_inputs, padded
from toolkit.data.examples.store import Example, Stored
from toolkit.data.examples.token_rows import TokenRows, note_highest_id
from toolkit.data.examples.unknown import Unknown
from toolkit.data.previews import show_prompt
from toolkit.data.readers.records import Schema, Values
from toolkit.data.rows import IGNORE, SAMPLED, Row, is_prompt_alone
from toolkit.data.vocabulary import Tokenizer
from toolkit.errors import UsageError
from toolkit.loaded_info import tokenizer_info
from toolkit.loader.costs import size_of
from toolkit.migration.examples import Trait
from toolkit.settings import asked, derive, setting

_USUAL = [("prompt", "completion"), ("prompt", "response"), ("question", "answer")]
_USUAL += [("source", "target"), ("article", "highlights")]
_USUAL += [(name, "summary") for name in ("document", "text", "article", "dialogue")]
_USUAL += [("instruction", "output"), ("instruction", "response"), ("query", "response"), ("input", "output")]
_IDS = ("input_ids", "labels")
_EXTRAS = (*extras.TEXTS, "label", *extras.MARKS, *extras.NOT_TEXT)
_EMPTY = "example| with an empty side"
_SAMPLE = 1000  # Examples of each set, to try the model's generation settings on.
_INPUT, _TARGET, _ONLY_READ = range(3)  # The decoder reads the last kind and never learns it, as after a cut target.


@dataclass
class PairsConfig(DataConfig):
    """Where the inputs and their target texts are, how to read them, and where to cut them."""

    seq_len: int = setting(0, minimum=0)
    """Input tokens per row. A longer example is cut, and counted. 0 means the model's limit."""
    target_len: int = setting(0, minimum=0)
    """Tokens in a target, and in a generated text. A longer target is cut, and counted. 0 means the model's limit; a
    generated text may then be as long as the model's own settings allow, or as the longest target and at least 128."""
    prefix: str = ""
    """Text to put before every input, such as "summarize: " for T5."""
    source_lang: str | None = None
    """For a multilingual translation model, its code for the inputs' language, such as eng_Latn."""
    target_lang: str | None = None
    """Its code for the language to translate into."""


class Pairs(Form):
    """The form of an input and its target text, for an encoder-decoder.

    With `keeps_unlabelled`, a training record that has no target gives a row with only a `prompt`, for a teacher.
    """

    def __init__(self, tokenizer: Tokenizer, config: PairsConfig, *, keeps_unlabelled: bool = False) -> None:
        self.keeps_unlabelled = keeps_unlabelled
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
        self.config, self.prefix, self._end = config, config.prefix, _end_token(tokenizer)
        self.limit, self.target_limit = (checked_limit(tokenizer, config, name) for name in ("seq_len", "target_len"))
        super().__init__(tokenizer, self.limit, self.target_limit, config.prefix, languages, self._end)
        self._fitter, self._token_rows = Fitter(tokenizer), TokenRows(tokenizer, self._end)
        self._unknown = Unknown(self._fitter)
        self._written = Written(self._fitter.tokenizer, self._end)
        self._sets: Sequence[Stored] = ()

    def teach_language(self, model: PreTrainedModel) -> None:
        """Make `generate` able to write the targets: from their language's code to their end token, at their length."""
        generation.set_special_tokens(model, self.tokenizer, self._end)
        if hasattr(self.tokenizer, "src_lang"):
            ids = self._fitter.tokenizer(text_target="a")["input_ids"]
            if self.tokenizer.tgt_lang in self.tokenizer.convert_ids_to_tokens(ids[0]):
                model.generation_config.forced_bos_token_id = ids[0]
            else:
                model.generation_config.decoder_start_token_id = ids[-1]
        if not self._sets:
            return
        lengths = np.concatenate([stored.marked() for stored in self._sets])
        whole = lengths[(lengths > 0) & (lengths < self.target_limit.tokens)]
        answered = [(each, np.flatnonzero(each.marked()).tolist()) for each in self._sets]
        rows = [self.row(each[index]) for each, own in answered for index in own[:: len(own) // _SAMPLE + 1]]
        sample = [(row["input_ids"].tolist(), row["decoded"].tolist()) for row in rows]
        targets = generation.Targets(int(whole.min()) if len(whole) else None, int(lengths.max()), sample)
        room = tokenizer_info(self.tokenizer).position_limits.get("target_len") or 2**31
        enough = min(room, max(generation.LEAST_GENERATED, targets.longest, asked(self.config, "target_len")))
        generation.fit_to_targets(model, targets, enough)
        if not asked(self.config, "target_len"):  # Texts are then scored as the export will generate them.
            derive(self.config, "target_len", min(room, generation.most_new_tokens(model.generation_config) or enough))

    def schema(self, config: SourceConfig) -> Schema:
        config.refuse_unused("prompt", "completion")
        choices = list(dict.fromkeys([*column_pairs(config, _USUAL), *column_pairs(config, [_IDS])]))
        flags, optional = "--data.prompt_column and --data.completion_column", (*_EXTRAS, "attention_mask")
        if not self.keeps_unlabelled:
            return Schema(choices, flags, optional)
        return Schema([*choices, *prompt_columns(config, _USUAL)], flags, optional, config.prompt_column or "prompt")

    def encode(self, values: Values, config: SourceConfig, notes: Notes, scored: bool) -> Encoded:
        if self.keeps_unlabelled and lacks_answer(values, config, self.schema(config)):
            values = with_empty_answer(values, config, notes)
        columns = chosen_pair(values, config)
        others = {name: values[name] for name in extras.other_than(_EXTRAS, columns) if name in values}
        if columns == _IDS:
            extras.check_extras(others, notes, also_read=())
            example = self._from_ids(values, notes)
            return Encoded([example], [str(example.ids.tolist())])

        prompt, completion = (text_of(values, column) for column in columns)
        prompt = extras.whole_input(prompt, others, notes)
        if not prompt.strip() or not (completion.strip() or (self.keeps_unlabelled and not scored)):
            raise Dropped(_EMPTY)
        extras.check_extras(others, notes, also_read=extras.TEXTS)
        if "completion" in values:
            extras.refuse_label_of_zero(values)
        if "attention_mask" in values:
            notes.unread.append("attention_mask")
        example = self._from_texts(prompt, completion, config, notes)
        content = [prompt, completion] if completion.strip() else [prompt]
        return Encoded([example], content, [prompt] if self.keeps_unlabelled else None)

    def _from_texts(self, prompt: str, completion: str, config: SourceConfig, notes: Notes) -> Example:
        inputs = self._fitter.inputs([self.prefix + prompt], self.limit, config, notes)["input_ids"]
        self._unknown.count_input(inputs, [prompt], notes)
        if not completion.strip():
            notes.notices.append("have no target, and get a sampled one")
            return Example(np.array(inputs), np.full(len(inputs), _INPUT))
        encoding = self._fitter.target(completion, self.target_limit, config)
        target = encoding["input_ids"]
        text_end = len(np.trim_zeros(1 - np.array(encoding["special_tokens_mask"]), "b"))
        if self._end not in target:
            target = [*target, self._end]  # Or the model would never learn to stop.
        self._unknown.count_target(target[: self.target_limit.tokens], completion, notes)
        return self._example(inputs, target, text_end, completion, notes)

    def _from_ids(self, values: Values, notes: Notes) -> Example:
        if self.prefix:
            raise UsageError(
                "--data.prefix has no effect on rows that are already input_ids. Drop it: --data.prefix ''."
            )
        inputs = self._token_rows.inputs(values, self.limit, notes)[0]
        target = self._token_rows.labels(values, self.target_limit)
        if not inputs or set(target[: max(1, self.target_limit.tokens - 2)]) <= {IGNORE}:
            raise Dropped(_EMPTY)
        if self._end not in target:
            notes.notices.append("have labels with no end token, which teach nothing about stopping")
        self._unknown.count_input(inputs, [""], notes)
        self._unknown.count_target(target[: self.target_limit.tokens], "", notes)
        reference = self._written.whole_text([token for token in target if token != IGNORE])
        return self._example(inputs, target, len(target) - self._token_rows.closing(target), reference, notes)

    def _example(self, inputs: list[int], target: list[int], text_end: int, reference: str, notes: Notes) -> Example:
        marks = [_ONLY_READ if token == IGNORE else _TARGET for token in target]
        filler = self.tokenizer.pad_token_id or 0
        target = [filler if token == IGNORE else token for token in target]
        if len(target) > self.target_limit.tokens:
            notes.notices.append(f"have a target that is cut at {self.target_limit.cause}")
            notes.traits |= Trait.CUT_TARGET
            closing = target[text_end:]  # Some models start decoding from the last of these.
            kept = max(1, self.target_limit.tokens - len(closing))
            target, marks = target[:kept] + closing, marks[:kept] + [_ONLY_READ] * len(closing)
        return Example(np.array(inputs + target), np.array([_INPUT] * len(inputs) + marks), reference)

    def finish(self, train: Sets, evals: Sets) -> None:
        self._unknown.refuse_too_many(train)
        self._sets = sets = [*train.values(), *evals.values()]
        note_highest_id(self.tokenizer, sets)
        self._written.keep(np.concatenate([stored.distinct_ids()[1] for stored in sets]).tolist())
        inputs = max(int((stored.lengths() - stored.marked()).max()) for stored in sets)
        targets = max(generation.LEAST_GENERATED, *(int(stored.marked().max()) for stored in sets))
        for name, length in (("seq_len", max(2, inputs)), ("target_len", min(targets, self.target_limit.tokens))):
            if not asked(self.config, name):
                derive(self.config, name, length)

    def row(self, example: Example) -> Row:
        ids, marks = example.ids, example.marks
        if not len(decoded := ids[marks != _INPUT]):
            return {"prompt": ids}
        labels = np.where(marks[marks != _INPUT] == _TARGET, decoded, IGNORE)
        is_whole = (labels != IGNORE).all()
        reference = self._written.reference(example.note, decoded.tolist()) if is_whole else example.note
        return {"input_ids": ids[marks == _INPUT], "labels": labels, "decoded": decoded, "reference": reference}

    def size(self, example: Example) -> bytes:
        inputs = int((example.marks == _INPUT).sum())
        return size_of(inputs, len(example.ids) - inputs)

    def blank_row(self) -> Row:
        ids = np.array([self._end])
        return {"input_ids": ids, "labels": np.array([IGNORE]), "decoded": ids, "reference": ""}

    def collate(self, rows: list[Row]) -> dict[str, object]:
        rows = [row for row in rows if (row["labels"] != IGNORE).any()] or rows
        inputs = encoder_inputs(rows, self.tokenizer.pad_token_id or 0)
        targets = {key: padded(rows, key, IGNORE) for key in ("labels", "decoded")}
        references = [row["reference"] for row in rows]
        if SAMPLED in rows[0]:
            inputs[SAMPLED] = torch.tensor([row[SAMPLED] for row in rows])
        return {**inputs, **targets, "references": references, "written": sorted(self._written.kept)}

    def show(self, row: Row) -> tuple[str, str]:
        if is_prompt_alone(row):
            return show_prompt(self.tokenizer, row)
        labels = row["labels"][row["labels"] != IGNORE]
        inputs, target = self.tokenizer.decode(row["input_ids"]), self.tokenizer.decode(labels)
        return f"{len(row['input_ids'])} inputs, {len(labels)} targets", f"───\n{inputs}\n───\n⟦{target}⟧"


def _end_token(tokenizer: Tokenizer) -> int:
    """The tokenizer's, or else the one that the model's config names, as BERT's [SEP] in an encoder-decoder."""
    for token in (tokenizer.eos_token_id, tokenizer_info(tokenizer).model_eos_id, tokenizer.sep_token_id):
        if token is not None:
            return token
    raise UsageError(
        "Neither the tokenizer nor the model names a token that ends a text, so the model could not learn to stop. "
        "Give its id as --model.overrides.eos_token_id."
    )
