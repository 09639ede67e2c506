"""Render conversations, in the form that a template is seen to expect."""

import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

from toolkit.data.examples.chat.messages import REASONING, Conversation, Message, json_text, reasoning_apart
from toolkit.data.examples.forms import Broken
from toolkit.data.vocabulary import Tokenizer

# Words that stand in for the parts of a conversation, to see where a template puts them.
ASKED, THOUGHT, SAID, NAME, VALUE, RESULT = (
    f"zQ7{part}X9j" for part in ("ask", "think", "say", "name", "value", "get")
)
USER = Message("user", ASKED)
CALL: dict[str, Any] = {"id": "a1b2c3d4e", "type": "function", "function": {"name": NAME, "arguments": {"key": VALUE}}}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
TOOL: dict[str, Any] = {"name": "look_up", "description": "Looks a key up.", "parameters": _PARAMETERS}

_TODAY = datetime(2025, 1, 1)  # For templates that print the date: the same data must give the same tokens on any day.
# transformers hands a template no function of ours, so this macro hides its clock.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}{% for code, text in fixed_date.items() %}"
    "{% set date.text = date.text.replace(code, text) %}{% endfor %}{{ date.text }}{% endmacro %}\n"
)


class Template:
    """One Jinja source with the arguments for all rows. Nothing here knows a family of models."""

    def __init__(self, tokenizer: Tokenizer, source: str, arguments: dict[str, Any], needs_tools: bool = False) -> None:
        self.tokenizer, self.source, self.arguments = tokenizer, source, arguments
        self.words = set(re.findall(r"\w+", source))
        self._reserved = reserved_arguments(tokenizer)
        self._tools = [{"type": "function", "function": TOOL}] if needs_tools else []
        self._options: dict[str, Any] = {"chat_template": source, "tokenize": False}
        if "strftime_now" in self.words:
            dates = {code: _TODAY.strftime(code) for code in re.findall(r"%-?[a-zA-Z]", source)}
            self._options |= {"chat_template": _CLOCK + source, "fixed_date": dates}

        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self.tokens = {token for token in added if token in source or token in tokenizer.all_special_tokens}
        self.tokens |= {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.unit = re.compile(rf"{any_of(self.tokens)}|<[^<>\s]{{1,40}}>|\w+|.", re.DOTALL)
        """What two renderings are compared by: tokens, tags, words and single characters."""

        self._wants_parts = self._wants_text = self._wants_wrapped = self._doubles_reasoning = False
        self._find_form()

    def _find_form(self) -> None:
        answer, call = Message("assistant", SAID), Message("assistant", calls=(CALL,))
        as_text = self.probe(USER, answer)
        if ASKED not in as_text or SAID not in as_text:
            self._wants_parts = True
            self._wants_parts = SAID in self.probe(USER, answer)
        as_object, arguments = self.probe(USER, call), {"key": VALUE}
        if VALUE not in as_object or repr(arguments) in as_object:
            self._wants_text = True
            self._wants_text = json_text(arguments) in self.probe(USER, call)
        self._wants_wrapped = TOOL["name"] not in self.probe(USER, tools=[TOOL], prompt=True)
        inline = self.probe(USER, Message("assistant", f"<think>{THOUGHT}</think>{SAID}"))
        self._doubles_reasoning = max(map(inline.partition(ASKED)[2].count, ("<think>", "</think>"))) > 1

    def render(self, conversation: Conversation, prompt: bool = False) -> str:
        if taken := conversation.arguments.keys() & self._reserved:
            raise Broken(f"{min(taken)} is not an argument that a template can be given.")
        tools = conversation.tools
        if self._wants_wrapped:
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        messages = list(map(self._message, conversation.messages))
        options = {"tools": tools or None, **self.arguments, **conversation.arguments, **self._options}
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=prompt, **options)
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Broken(f"the chat template refuses it ({str(error)[:300].rstrip('.')}).") from None

    def trial(self, *messages: Message, **arguments: Any) -> Conversation:
        return Conversation(list(messages), self._tools, arguments)

    def probe(self, *messages: Message, prompt: bool = False, tools: Any = None, **arguments: Any) -> str:
        """The rendering of a trial conversation; nothing if the template refuses it."""
        try:
            return self.render(replace(self.trial(*messages, **arguments), tools=tools or self._tools), prompt)
        except Broken:
            return ""

    def adapted(self, message: Message) -> Message:
        """A template that writes a <think> block of its own gets the content's as reasoning."""
        return reasoning_apart(message) if self._doubles_reasoning else message

    def _message(self, message: Message) -> dict[str, Any]:
        content = [{"type": "text", "text": message.content}] if self._wants_parts else message.content
        fields = {**message.other, "role": message.role, "content": content}
        if message.reasoning:
            fields |= dict.fromkeys(REASONING, message.reasoning)
        if message.calls:
            fields["tool_calls"] = list(map(_with_text_arguments, message.calls) if self._wants_text else message.calls)
        return fields

    @cached_property
    def switches(self) -> list[dict[str, bool]]:
        """The arguments that turn reasoning on or off, as seen by their effect on the prompt."""
        names = sorted(word for word in self.words - self._reserved if re.search("think|reason", word))
        usual = self.probe(USER, prompt=True).partition(ASKED)[2]
        trials = ({name: value} for name in names for value in (True, False))
        return [each for each in trials if self.probe(USER, prompt=True, **each).partition(ASKED)[2] not in ("", usual)]

    def chosen_mode(self, conversation: Conversation) -> bool | None:
        """Whether the user has turned reasoning on or off; None if neither."""
        names = {"enable_thinking", "thinking", *(name for switch in self.switches for name in switch)} & self.words
        values = [value for name, value in (self.arguments | conversation.arguments).items() if name in names]
        return all(values) if values else None

    def prompts(self, history: Conversation) -> Iterator[str]:
        """What the model is given after `history`; then, unless the user has chosen, the same in its other modes."""
        yield self.render(history, prompt=True)
        if self.chosen_mode(history) is not None:
            return
        for switch in self.switches:
            yield self.render(replace(history, arguments=history.arguments | switch), prompt=True)

    @cached_property
    def reasoning_tags(self) -> tuple[str, str]:
        """What the template puts around reasoning, wherever it writes any; or else the usual tags."""
        for turn in (Message("assistant", SAID), Message("assistant", calls=(CALL,))):
            for switch in ({}, *self.switches):
                bare = self.probe(USER, turn, **switch)
                before, found, after = self.probe(USER, replace(turn, reasoning=THOUGHT), **switch).partition(THOUGHT)
                shared = self.shared_start(before, bare)
                if found and after.endswith(bare[len(shared) :]):
                    tags = before[len(shared) :], after.removesuffix(bare[len(shared) :])
                    if all(tag.strip() for tag in tags):
                        return tags
        return "<think>\n", "\n</think>\n\n"

    def shared_start(self, first: str, second: str) -> str:
        for ours, theirs in zip(self.unit.finditer(first), self.unit.finditer(second), strict=False):
            if ours[0] != theirs[0]:
                return first[: ours.start()]
        return min(first, second, key=len)

    def tokens_in(self, text: str) -> list[str]:
        return [unit for unit in self.unit.findall(text) if unit in self.tokens]


def any_of(tokens: Iterable[str]) -> str:
    """A pattern that takes the longest."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def reserved_arguments(tokenizer: Tokenizer) -> set[str]:
    """The names that transformers keeps for itself."""
    parameters = inspect.signature(tokenizer.apply_chat_template).parameters
    return {"messages", "conversations", *parameters} - {"tools", "documents"}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return {**call, "function": {**call["function"], "arguments": json_text(call["function"]["arguments"])}}
