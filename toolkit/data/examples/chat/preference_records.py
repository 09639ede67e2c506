"""A preference pair from a record, whose prompt is a column of its own or the start that both sides share."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

from toolkit.data.config import SourceConfig
from toolkit.data.examples.chat.messages import Conversation, Message
from toolkit.data.examples.chat.records import BESIDE_A_PROMPT, completed, other_fields, read_prompt, read_side
from toolkit.data.examples.forms import Broken, Dropped, Notes
from toolkit.data.readers.records import Schema, Values

EQUAL = "pair| whose answers are equal"

_PROMPTS = ("prompt", "instruction", "question", "query", "input", "conversations", "messages")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # As in Anthropic's HH-RLHF.
_NO_PROMPT = "it has no prompt, and its two sides do not begin with the same one. Name it with --data.prompt_column."


class Pair(NamedTuple):
    chosen: Conversation
    rejected: Conversation
    continues_text: bool
    """Whether the sides are two endings of one plain text, which goes into no template."""

    @property
    def prompt(self) -> list[Message]:
        """Up to the first answer that is compared."""
        messages = self.chosen.messages
        return messages[: next(index for index, message in enumerate(messages) if message.is_target)]


def preference_schema(config: SourceConfig) -> Schema:
    config.refuse_unused("prompt", "messages", "chosen", "rejected")
    sides = (config.chosen_column or "chosen", config.rejected_column or "rejected")
    choices: list[tuple[str, ...]]
    if named := config.prompt_column or config.messages_column:
        choices = [(*sides, named)]
    else:
        choices = [*((*sides, prompt) for prompt in _PROMPTS), sides]
    choices += [tuple(name.partition(".")[0] for name in choice) for choice in choices]
    flags = "--data.chosen_column, --data.rejected_column and --data.prompt_column"
    return Schema(list(dict.fromkeys(choices)), flags, BESIDE_A_PROMPT, shown=choices[0] if named else sides)


def read_pair(values: Values, config: SourceConfig, notes: Notes, has_template: bool) -> Pair:
    columns = [config.chosen_column or "chosen", config.rejected_column or "rejected"]
    prompt_column = config.prompt_column or config.messages_column or next(filter(values.__contains__, _PROMPTS), None)
    fields = other_fields(values, [*columns, prompt_column] if prompt_column else columns)
    chosen, rejected = (read_side(values, column, "assistant", notes) for column in columns)
    if not (chosen and rejected):
        raise Dropped("pair| with an empty answer")
    if chosen == rejected:
        raise Dropped(EQUAL)

    continues_text = False
    if prompt_column:
        prompt = read_prompt(values, prompt_column, fields, config, notes)
        chosen, rejected = (_after(prompt, side, prompt_column) for side in (chosen, rejected))
    elif len(chosen) == len(rejected) == 1:
        texts = chosen[0].content, rejected[0].content
        continues_text = not (has_template and all(map(_SPEAKER.match, texts)))
        chosen, rejected = _endings(*texts) if continues_text else map(_dialogue, texts)
    first, second = (completed(side, dict(fields), notes) for side in (chosen, rejected))
    chosen, rejected = _with_shared_prompt(first.messages, second.messages)
    return Pair(replace(first, messages=chosen), replace(second, messages=rejected), continues_text)


def _after(prompt: list[Message], side: list[Message], column: str) -> list[Message]:
    """A side may be the whole conversation, with the prompt repeated in a column, as in UltraFeedback."""
    asked = [message.content.strip() for message in prompt if message.role == "user"]
    if side[0].role != "assistant" and any(message.role == "user" for message in side):
        said = {message.content.strip() for message in side}
        if asked and said.issuperset(asked):
            lacks_system = prompt[0].role == "system" and side[0].role != "system"
            return [prompt[0], *side] if lacks_system else side
        if not any(asked):
            return [message for message in prompt if message.role != "user"] + side
        if prompt[-1].role == "user":
            raise Broken(f'its sides are whole conversations, and do not hold its "{column}". Rename that column.')
    if prompt and prompt[-1].role == side[0].role == "assistant":
        raise Broken(f'its "{column}" ends with an answer, and should end where the two answers begin.')
    return prompt + side


def _endings(chosen: str, rejected: str) -> tuple[list[Message], list[Message]]:
    """The prompt ends with the last whole word that the texts share. In a script without spaces, with any letter."""
    shared = os.path.commonprefix([chosen.rstrip()[:-1], rejected.rstrip()[:-1]])  # noqa: RUF071 (texts, not paths)
    end = len(shared)
    while end and shared[end - 1].isascii() and shared[end - 1].isalnum():
        end -= 1
    if not (prompt := shared[:end].rstrip()):
        raise Broken(_NO_PROMPT)
    asked = Message("user", prompt)
    return [asked, Message("assistant", chosen[len(prompt) :])], [asked, Message("assistant", rejected[len(prompt) :])]


def _dialogue(text: str) -> list[Message]:
    _, *parts = _SPEAKER.split(text)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [Message("user" if speaker == "Human" else "assistant", said) for speaker, said in turns]


def _with_shared_prompt(chosen: list[Message], rejected: list[Message]) -> list[list[Message]]:
    """The messages with which both sides begin are their prompt, so no answer among those is a target."""
    count = 0
    while count < min(len(chosen), len(rejected)) - 1 and chosen[count] == rejected[count]:
        count += 1
    if not count:
        raise Broken(_NO_PROMPT)
    if chosen[count].role != "assistant" or rejected[count].role != "assistant":
        raise Broken(f"its two sides part at message {count + 1}, which must be the assistant's in both.")
    if not all(any(message.is_target for message in side[count:]) for side in (chosen, rejected)):
        raise Dropped("pair| with an empty answer")
    prompt = [replace(message, in_prompt=True) for message in chosen[:count]]
    return [prompt + side[count:] for side in (chosen, rejected)]
