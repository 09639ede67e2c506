"""Most conversations of a data set differ only in their words. Their turns are then found once for all of them.

The template still renders each one, and an outline serves only those that it predicts to the character.
"""

import re
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import jinja2

from toolkit.data.examples.chat.messages import Conversation
from toolkit.data.examples.chat.rendering import Rendering, Span
from toolkit.data.examples.chat.template import Template
from toolkit.data.examples.forms import Broken

_MOST_SHAPES = 1024
_STAND_IN = "Zq7words{}x9J"
_TAG = re.compile("<[^<>]{1,40}>")


class _Outline(NamedTuple):
    pieces: list[str]
    """What the template writes before, between and after the messages' words."""
    stand_ins: list[str]
    found: Rendering
    """With the stand-ins in place of the words."""
    earlier: dict[int, int]
    """For each place in that at which a span starts or ends, how many messages' words precede it."""

    def fill(self, words: list[str]) -> Rendering:
        parts, growth, earlier = [self.pieces[0]], [0], self.earlier
        for own, stand_in, piece in zip(words, self.stand_ins, self.pieces[1:], strict=True):
            parts += [own, piece]
            growth.append(growth[-1] + len(own) - len(stand_in))

        def moved(spans: list[Span]) -> list[Span]:
            return [Span(at + growth[earlier[at]], end + growth[earlier[end]], stop) for at, end, stop in spans]

        text, found = "".join(parts), self.found
        return Rendering(text, text, moved(found.targets), moved(found.excluded), set(found.notices), found.is_plain)


class Outlines:
    """`search` finds any conversation's turns. `stops` are the tokens that end one."""

    def __init__(self, template: Template, stops: list[str], search: Callable[[Conversation], Rendering]) -> None:
        self._template, self._search = template, search
        signs = {*template.tokens, *stops, *_literals(template.source), "zQ7"}  # The last begins the marks.
        self._signs = [sign for sign in signs if not _TAG.search(sign)]
        """What the template or the search may look for among the words, beside tags."""
        self._outlines: dict[Hashable, _Outline | None] = {}
        self._seen_once: set[Hashable] = set()

    def find(self, conversation: Conversation) -> Rendering | None:
        """None for a conversation that needs a search of its own."""
        words, kinds = [], []
        for message in conversation.messages:
            own = message.content.strip()
            if message.calls or message.reasoning or message.other or not own:
                return None
            before, _, after = message.content.partition(own)
            words.append(own)
            kinds.append((message.role, message.trained, message.in_prompt, before, after))
        text = "\n".join(words)
        if _TAG.search(text) or any(map(text.__contains__, self._signs)) or len(set(words)) < len(words):
            return None
        shape = (*kinds, repr(conversation.tools), repr(conversation.arguments))
        if not (outline := self._outline(shape, conversation)):
            return None
        found = outline.fill(words)
        try:
            return found if found.text == self._template.render(conversation) else None
        except Broken:
            return None

    def _outline(self, shape: Hashable, conversation: Conversation) -> _Outline | None:
        """It is made when a shape comes for the second time."""
        if shape in self._outlines or len(self._outlines) >= _MOST_SHAPES:
            return self._outlines.get(shape)
        if shape in self._seen_once:
            self._outlines[shape] = self._made(conversation)
        elif len(self._seen_once) >= _MOST_SHAPES:
            self._seen_once.clear()
        self._seen_once.add(shape)
        return self._outlines.get(shape)

    def _made(self, conversation: Conversation) -> _Outline | None:
        stand_ins = [_STAND_IN.format(number) for number in range(len(conversation.messages))]
        pairs = zip(conversation.messages, stand_ins, strict=True)
        messages = [replace(each, content=each.content.replace(each.content.strip(), own, 1)) for each, own in pairs]
        try:
            found = self._search(replace(conversation, messages=messages))
        except Broken:
            return None
        matches = list(re.finditer(_STAND_IN.format(r"\d+"), found.text))
        if found.follows_words or found.blank != found.text or [match[0] for match in matches] != stand_ins:
            return None
        places = {place for span in (*found.targets, *found.excluded) for place in span[:2]}
        if any(match.start() < place < match.end() for match in matches for place in places):
            return None
        earlier = {place: sum(match.end() <= place for match in matches) for place in places}
        return _Outline(re.split(_STAND_IN.format(r"\d+"), found.text), stand_ins, found, earlier)


def _literals(source: str) -> set[str]:
    """The template's texts that may be a switch, such as /no_think. Its names of fields and roles are none."""
    texts = (text[1:-1].strip() for _, kind, text in jinja2.Environment().lex(source) if kind == "string")
    return {text for text in texts if len(text) > 2 and not re.fullmatch("[a-z_]+", text)}
