"""Find where a template puts each message, by rendering it with marks around its words."""

import re
from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace
from typing import Literal

from toolkit.data.examples.chat.messages import Conversation, Message
from toolkit.data.examples.chat.template import Template

Part = Literal["begin", "end", "reasoning"]

_MARK = re.compile(r"zQ7k(\d+)(begin|end|reasoning)X9j")
# Templates trim a text, and test for tags and switches at its ends. So the marks go inside of those.
_LEADING = re.compile(r"(?:\s|<[^<>]{1,40}>|/\w{1,12}\b)*+")
_TRAILING = re.compile(r"(?:\s|<[^<>]{1,40}>|/\w{1,12})*+\Z")


class Places:
    """A rendering without its marks, and where each stood."""

    def __init__(self, marked: str) -> None:
        pieces = _MARK.split(marked)
        self.text, at = "".join(pieces[::3]), 0
        self.of: dict[tuple[int, str], int] = {}
        """By a message's index and the part."""
        for before, index, part in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            at += len(before)
            self.of.setdefault((int(index), part), at)
        self._in_order = [(place, index) for (index, _), place in self.of.items()]

    def own(self, index: int) -> list[int]:
        return [self.of[index, part] for part in ("reasoning", "begin", "end") if (index, part) in self.of]

    def next_message(self, index: int, start: int) -> int:
        """The first place after `start` that belongs to another message; or else the end."""
        for at in range(bisect_left(self._in_order, (start + 1,)), len(self._in_order)):
            if self._in_order[at][1] != index:
                return self._in_order[at][0]
        return len(self.text)


def marked(conversation: Conversation, cautious: bool = False) -> Conversation:
    return replace(conversation, messages=[_marked(each, n, cautious) for n, each in enumerate(conversation.messages)])


def cautious_places(template: Template, conversation: Conversation) -> Places:
    """For a template that compares messages, or tests for empty ones: equal ones stay equal, and empty ones empty."""
    copies = defaultdict[object, list[int]](list)
    messages = []
    for index, message in enumerate(conversation.messages):
        equal = copies[index if message.role == "assistant" else (message.role, message.content)]
        equal.append(index)
        messages.append(_marked(message, equal[0], cautious=True))
    order = {(str(equal[0]), part): iter(equal) for equal in copies.values() for part in ("begin", "end")}

    def renumbered(mark: re.Match[str]) -> str:
        return f"zQ7k{next(order.get((mark[1], mark[2]), iter(())), mark[1])}{mark[2]}X9j"

    return Places(_MARK.sub(renumbered, template.render(replace(conversation, messages=messages))))


def _mark(index: int, part: Part) -> str:
    return f"zQ7k{index}{part}X9j"


def _marked(message: Message, index: int, cautious: bool) -> Message:
    if thought := message.reasoning.lstrip():
        space = message.reasoning.removesuffix(thought)
        message = replace(message, reasoning=space + _mark(index, "reasoning") + thought)
    text = message.content
    words_end = len(text.rstrip())
    begin = _LEADING.match(text).end()  # type: ignore[union-attr]
    end = _TRAILING.search(text, max(0, words_end - 256), words_end).start()  # type: ignore[union-attr]
    if begin >= end:
        if (message.role == "assistant" and not words_end) or (message.role != "assistant" and cautious):
            return message
        begin, end = min(len(text) - len(text.lstrip()), words_end), words_end
    content = text[:begin] + _mark(index, "begin") + text[begin:end] + _mark(index, "end") + text[end:]
    return replace(message, content=content)
