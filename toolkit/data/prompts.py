"""A file of prompts to answer, and each answer as a row to train on."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.data.config import ReadConfig, SourceConfig
from toolkit.data.examples.chat.messages import Conversation, Message
from toolkit.data.examples.chat.records import BESIDE_A_PROMPT, read_conversation
from toolkit.data.examples.forms import Broken, Dropped, Notes, text_of
from toolkit.data.readers.records import Omissions, Record, Schema, Values
from toolkit.data.readers.sources import Source
from toolkit.errors import UsageError
from toolkit.settings import SettingError, setting

_LISTS = ("messages", "conversations", "conversation")
_TEXTS = ("prompt", "question", "instruction", "query", "input", "text")
_REFERENCES = ("completion", "response", "answer", "output")
_MAY_BE_MESSAGES = re.compile(r'\s*\[.*"(role|from)"', re.DOTALL | re.IGNORECASE)
_EMPTY = "record| with an empty prompt"


@dataclass
class PromptConfig(ReadConfig):
    chat_template: str | None = None
    """plain, a Jinja file, or a model whose template to borrow. Unset: the model's own."""
    template_args: dict[str, Any] = setting(dict)
    """Arguments of the chat template, over those that the model was trained with."""


class Prompt(NamedTuple):
    row: int
    """Its number among the records, from 1."""
    where: str
    conversation: Conversation
    carried: Values
    """The record's `id`, and as `reference` the answer that it had."""


class Prompts:
    """Whatever `--data.train` may be. It is read anew for each pass."""

    def __init__(self, path: str, config: PromptConfig) -> None:
        config.refuse_unused("prompt", "completion", "messages")
        if config.prompt_column and config.messages_column:
            raise SettingError("data.messages_column", "has no effect beside --data.prompt_column. Drop one of them.")
        own = {each.name: getattr(config, each.name) for each in fields(ReadConfig)}
        self._config = SourceConfig(path=path, **own)
        self.source = Source("prompts", "train", self._config, flag="--prompts")

    def refuse_as_output(self, path: Path) -> None:
        """Also a file that a folder of prompts would come to hold, which a restart would read as more prompts."""
        places = [Path(given).resolve() for given in self.source.paths]
        path = path.resolve()
        if any(path.is_relative_to(place) or path.match(str(place)) for place in places):
            raise UsageError(f"--output {path} is among the files of --prompts. Name another.")

    def read(self, omitted: Omissions) -> Iterator[Prompt]:
        for row, (values, where) in enumerate(self._records(omitted), 1):
            try:
                yield Prompt(row, where, *self._parts(values))
            except Broken as problem:
                omitted.broken(where, str(problem))
            except Dropped:
                omitted.counts[_EMPTY] += 1

    def _records(self, omitted: Omissions) -> Iterator[Record]:
        config = self._config
        named = config.prompt_column or config.messages_column
        columns = _with_outer(named) if named else [*_LISTS, *_TEXTS]
        references = _with_outer(config.completion_column) if config.completion_column else _REFERENCES
        schema = Schema(
            [(name,) for name in columns],
            "--data.prompt_column or --data.messages_column",
            optional=(*BESIDE_A_PROMPT, *references, "id"),
            plain_text=None if named else "prompt",
            shown=[named or "prompt"],
        )
        return self.source.records(schema, omitted)

    def _parts(self, values: Values) -> tuple[Conversation, Values]:
        """The record is read as training reads it. Its last answer, if it ends with one, is not part of the prompt."""
        config, column = self._config, next(iter(values))
        prompt = values[column]
        if config.prompt_column and config.prompt_column not in values:
            prompt = text_of(values, config.prompt_column)
        if isinstance(prompt, Iterator):  # A whole text file.
            prompt = "".join(prompt)
        beside = {name: values[name] for name in values.keys() & {*BESIDE_A_PROMPT} - {column}}
        is_list = config.messages_column or (column in _LISTS and not config.prompt_column)
        main = {"messages": prompt} if is_list else {"prompt": prompt, "completion": ""}
        conversation = read_conversation(main | beside, SourceConfig(path=config.path), Notes())

        messages, reference = list(conversation.messages), self._reference(values, column)
        while messages and messages[-1].role == "assistant":
            reference = messages.pop().content or reference
        if not messages or not (messages[-1].is_result or messages[-1].role == "user"):
            raise Dropped(_EMPTY)
        if messages[-1].role == "user" and not messages[-1].content.strip():
            raise Dropped(_EMPTY)
        carried = {"id": values.get("id"), "reference": reference}
        carried = {name: _plain(value) for name, value in carried.items() if value not in (None, "")}
        return replace(conversation, messages=messages), carried

    def _reference(self, values: Values, prompt_column: str) -> object:
        if not (named := self._config.completion_column):
            return next((values[name] for name in _REFERENCES if name in values and name != prompt_column), None)
        if not values.keys() & _with_outer(named):
            raise UsageError(f'--data.completion_column: {self.source.label} has no "{named}" in every record.')
        return values[named] if named in values else text_of(values, named)


def _with_outer(column: str) -> list[str]:
    """A dot in a name may reach inside a column."""
    return list(dict.fromkeys([column, column.partition(".")[0]]))


def _plain(value: object) -> object:
    """As strict JSON holds it."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def prompt_fields(conversation: Conversation) -> Values:
    """Those of a row with a prompt and a completion, from which training reads this conversation again."""
    messages, found = conversation.messages, {}
    if messages[0].role == "system" and messages[0].content and not messages[0].other:
        found["system"], messages = messages[0].content, messages[1:]
    found["prompt"] = as_side(messages, "user")
    optional = {"tools": conversation.tools, "chat_template_kwargs": conversation.arguments}
    return found | {name: value for name, value in optional.items() if value}


def as_side(messages: list[Message], usual_role: str) -> Any:
    """A prompt or a completion: a text where that says all, or else a list of messages."""
    first = messages[0]
    is_bare = len(messages) == 1 and first.role == usual_role and not (first.reasoning or first.calls or first.other)
    if is_bare and not _MAY_BE_MESSAGES.match(first.content):
        return first.content
    return list(map(_as_fields, messages))


def _as_fields(message: Message) -> Values:
    optional = {"reasoning_content": message.reasoning, "tool_calls": list(message.calls)}
    present = {name: value for name, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **present, **message.other}
