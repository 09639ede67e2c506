"""The form of preference pairs: a prompt, a chosen answer and a rejected one."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from toolkit.data.config import SourceConfig
from toolkit.data.examples.chat.form import NO_TEMPLATE, Chat, ChatConfig
from toolkit.data.examples.chat.preference_records import EQUAL, Pair, preference_schema, read_pair
from toolkit.data.examples.chat.rendering import Rendering
from toolkit.data.examples.chat.targets import marked_tokens
from toolkit.data.examples.chat.template import Template
from toolkit.data.examples.chat.turns import Turns
from toolkit.data.examples.forms import Dropped, Encoded, Notes, Question, Sets
from toolkit.data.examples.store import Example
from toolkit.data.readers.records import Schema, Values
from toolkit.data.rows import Row
from toolkit.data.vocabulary import Tokenizer
from toolkit.errors import UsageError
from toolkit.loader.costs import size_of
from toolkit.settings import SettingError, asked, derive, setting


@dataclass
class PreferencesConfig(ChatConfig):
    """Where the preference pairs are, how to read them, and which chat template to use."""

    seq_len: int = setting(0, minimum=0)
    """Input tokens in a prompt and one of its answers. Longer pairs are cut and counted. 0 means the model's limit."""
    train_on: Literal["assistant", "last"] = "assistant"
    """The answers that are compared: every one from where the two sides part, or only each side's last."""


class Preferences(Chat):
    """The form of preference pairs. A row is that of the chosen side, with the other side's as its `rejected`.

    A batch has two rows for each pair: the chosen one, and then the rejected one.
    """

    def __init__(self, tokenizer: Tokenizer, config: ChatConfig) -> None:
        if config.train_on == "all":
            raise SettingError("data.train_on", "must be assistant or last, since only answers are compared.")
        super().__init__(tokenizer, config)

    def schema(self, config: SourceConfig) -> Schema:
        return preference_schema(config)

    def encode(self, values: Values, config: SourceConfig, notes: Notes, scored: bool) -> Encoded:
        pair = read_pair(values, config, notes, self._has_template)
        if not any(message.content.strip() for message in pair.prompt):
            notes.notices.append("have an empty prompt")
        size = self.limit.tokens + 1
        whole = [marked_tokens(self._special, found, False, size) for found in self._renderings(pair, config, notes)]
        chosen, rejected = (Example(ids[:size], marks[:size], note) for ids, marks, note in whole)
        is_cut = any(side.marks[size:].any() for side in whole)
        if not (chosen.marks.any() and rejected.marks.any()):
            raise Dropped(f"pair| whose prompt leaves no room for an answer within {self.limit.cause}")
        if np.array_equal(chosen.ids, rejected.ids):
            raise Dropped(f"pair| whose answers are equal when cut at {self.limit.cause}" if is_cut else EQUAL)
        if is_cut:
            notes.notices.append(f"are cut at {self.limit.cause}")
        # Pairs are known by their prompt, so that none is held out while another of that prompt is trained on.
        return Encoded([_joined(chosen, rejected)], [message.words for message in pair.prompt])

    def question(self, values: Values, config: SourceConfig) -> Question | None:
        """The chosen answer is the one to give."""
        chosen, _ = self._renderings(read_pair(values, config, Notes(), self._has_template), config, Notes())
        return self._question(chosen)

    def _renderings(self, pair: Pair, config: SourceConfig, notes: Notes) -> list[Rendering]:
        sides = (pair.chosen, pair.rejected)
        if not self._has_template and any(len(side.messages) > 2 for side in sides):
            raise UsageError(NO_TEMPLATE)
        if not (pair.continues_text and self._has_template):
            return [self._rendering(side, config, notes) for side in sides]
        notes.notices.append("have no prompt column, and are trained as plain text without the chat template")
        return [self._checked(self._plain_turns.find(side), config, notes) for side in sides]

    @cached_property
    def _plain_turns(self) -> Turns:
        return Turns(Template(self.tokenizer, self._joined, {}), self._special, self.train_on)

    def finish(self, train: Sets, evals: Sets) -> None:
        super().finish(train, evals)
        if not asked(self.config, "seq_len"):  # An example's length is that of both sides.
            derive(self.config, "seq_len", min(self.config.seq_len, self.limit.tokens))

    def row(self, example: Example) -> Row:
        chosen, rejected = map(super().row, _sides(example))
        return {**chosen, "rejected": rejected}

    def size(self, example: Example) -> bytes:
        chosen, rejected = (side.ids[:-1] for side in _sides(example))
        shortest = min(len(chosen), len(rejected))
        repeated = int((chosen[:shortest] == rejected[:shortest]).cumprod().sum())
        return size_of(len(chosen), len(rejected), repeated, ids=chosen[:repeated])

    def blank_row(self) -> Row:
        blank = Example(np.full(2, self.tokenizer.eos_token_id), np.zeros(2, np.uint8))
        return self.row(_joined(blank, blank))

    def collate(self, rows: list[Row]) -> dict[str, Any]:
        sides = []
        for row in rows:
            chosen = {name: value for name, value in row.items() if name != "rejected"}
            sides += [chosen, chosen | row["rejected"]]
        return super().collate(sides)

    def show(self, row: Row) -> tuple[str, str]:
        (chosen, chosen_text), (rejected, rejected_text) = map(super().show, (row, row["rejected"]))
        texts = chosen_text.replace("───", "─── chosen", 1), rejected_text.replace("───", "─── rejected", 1)
        return f"chosen has {chosen}; rejected has {rejected}", "\n".join(texts)


def _joined(chosen: Example, rejected: Example) -> Example:
    note = json.dumps([len(chosen.ids), chosen.note, rejected.note])
    return Example(np.append(chosen.ids, rejected.ids), np.append(chosen.marks, rejected.marks), note)


def _sides(example: Example) -> tuple[Example, Example]:
    (ids, marks, _), (at, chosen_note, rejected_note) = example, json.loads(example.note)
    return Example(ids[:at], marks[:at], chosen_note), Example(ids[at:], marks[at:], rejected_note)
