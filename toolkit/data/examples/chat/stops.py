"""Which tokens end the assistant's turn, as a template's renderings show."""

import re
from dataclasses import replace
from typing import NamedTuple

from toolkit.data.examples.chat.messages import Message
from toolkit.data.examples.chat.template import ASKED, CALL, NAME, RESULT, SAID, THOUGHT, USER, VALUE, Template, any_of
from toolkit.data.examples.forms import Broken
from toolkit.errors import UsageError

_OTHER = "Give another with --data.chat_template, such as plain."
_ANSWER, _CALLING = Message("assistant", SAID), Message("assistant", calls=(CALL,))


class Ending(NamedTuple):
    """How one kind of turn ends."""

    token: str
    """What the model must write."""
    open_end: tuple[str, str] | None = None
    """Where a conversation's last turn lacks the token: the text to take off its end, and the text to add."""
    in_history: str = ""
    """Where earlier turns lack the token: what stands in its place."""


class Stops:
    def __init__(self, template: Template) -> None:
        self._template = template
        try:
            opening, said, last = template.render(template.trial(USER, _ANSWER)).partition(SAID)
        except Broken as error:
            raise UsageError(f"The chat template fails on the simplest conversation: {error} {_OTHER}") from None
        if not said:
            raise UsageError(f"The chat template leaves out what the assistant says. {_OTHER}")
        self.inner = self._inner_tokens()
        """Those that stand within a turn, where generation must go on."""
        firsts = [token for token in template.tokens_in(opening) if token != template.tokenizer.bos_token]
        self._opener = firsts[:1]
        self._prompt_end = template.tokens_in(template.probe(USER, prompt=True))[-1:]
        self.tokens: list[str] = []

        followed = _between(template.probe(USER, _ANSWER, Message("user", RESULT), prompt=True), SAID, RESULT)
        if not (answer := self._ending(last, last if followed is None else followed)):
            raise UsageError(
                "The chat template does not end the assistant's turn with one of this tokenizer's special tokens, "
                f"so the model could not learn to stop. {_OTHER}"
            )
        self.answer, self.call = answer, self._call_ending() or answer
        self.pattern = re.compile(any_of(self.tokens))
        self.inner -= set(self.tokens)
        self.is_plain = last.lstrip().startswith(answer.token) and answer == Ending(answer.token)
        self.is_plain &= template.tokens_in(last) in ([answer.token], [answer.token, template.tokenizer.eos_token])

    def _inner_tokens(self) -> set[str]:
        probe = self._template.probe
        second = {**CALL, "id": "e4d3c2b1a", "function": {**CALL["function"], "name": RESULT}}
        gaps = [
            _between(probe(USER, replace(_ANSWER, reasoning=THOUGHT)), THOUGHT, SAID),
            _between(probe(USER, replace(_CALLING, reasoning=THOUGHT)), THOUGHT, NAME),
            _between(probe(USER, replace(_CALLING, content=SAID)), SAID, NAME),
            _between(probe(USER, replace(_CALLING, calls=(CALL, second))), NAME, RESULT),
        ]
        return {token for gap in gaps for token in self._template.tokens_in(gap or "")}

    def _call_ending(self) -> Ending | None:
        probe = self._template.probe
        alone = probe(USER, _CALLING).partition(ASKED)[2]
        if NAME not in alone:
            return None
        final = VALUE if alone.find(VALUE) > alone.find(NAME) else NAME
        result = Message("tool", RESULT, other={"name": NAME, "tool_call_id": CALL["id"]})
        last = alone.partition(final)[2]
        followed = _between(probe(USER, _CALLING, result, prompt=True), final, RESULT)
        return self._ending(last, last if followed is None else followed)

    def _ending(self, last: str, followed: str) -> Ending | None:
        """From the text after a turn's own words: where the conversation ends, and where another message follows."""
        template = self._template
        shared = template.shared_start(last, followed)
        if token := self._closing_token(shared, last):
            self.tokens = list(dict.fromkeys([*self.tokens, token]))
            if any(stop in followed for stop in self.tokens):
                return Ending(token)
            other = followed[len(template.shared_start(last[: last.index(token)], followed)) :]
            first = template.unit.match(other.lstrip())
            if not first or first[0] not in template.tokens:
                return Ending(token, in_history=other)
            if first[0] in self.inner or first[0] in self._opener:
                return Ending(token, in_history=first[0])
            self.tokens.append(first[0])
            return Ending(token)
        # Nothing closes the turn, so it ends where the next message begins.
        rest = followed[len(shared) :]
        closers = [each for each in template.tokens_in(rest) if each in self.tokens or each not in self.inner]
        if not closers or not (self.tokens or (shared + rest).lstrip().startswith(closers[0])):
            return None
        token = next((each for each in closers if each in self.tokens), closers[0])
        self.tokens = list(dict.fromkeys([*self.tokens, token]))
        return Ending(token, (last[len(shared) :], rest[: rest.index(token) + len(token)]))

    def _closing_token(self, shared: str, last: str) -> str | None:
        """The last token that closes a turn whatever follows; or else the first one after a final turn."""
        always, at_the_end = self._template.tokens_in(shared), self._template.tokens_in(last)
        if known := [token for token in at_the_end if token in self.tokens]:
            return known[0]
        if len(always) > 1 and always[-1] in self._opener:  # A template that always adds the next turn's header.
            always.pop()
        if (eos := self._template.tokenizer.eos_token) in always and eos not in self.inner:
            return eos
        if outer := [token for token in always if token not in self.inner]:
            return outer[-1]
        if outer := [token for token in at_the_end if token not in self.inner and [token] != self._prompt_end]:
            return outer[0]
        if eos in at_the_end:
            return eos
        return always[-1] if always and not self.tokens else None


def _between(text: str, first: str, second: str) -> str | None:
    gap, found, _ = text.partition(first)[2].partition(second)
    return gap if found else None
