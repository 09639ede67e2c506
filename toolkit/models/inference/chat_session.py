"""A conversation with a model, whose answers come piece by piece."""

from collections.abc import Callable
from itertools import takewhile
from operator import eq

from toolkit.data.examples.chat.messages import Conversation, Message
from toolkit.data.examples.forms import Broken
from toolkit.models.inference.answerer import Answerer
from toolkit.models.sampling import Draw, Sample

_UNFINISHED = "\ufffd"  # How the first bytes of a character are decoded, until its last has come.
_ROOM_SHARE = 4  # To make room for an answer, the history gives up at most one position in so many.


class ChatSession:
    """A model with no chat template gets each message alone."""

    def __init__(self, answerer: Answerer) -> None:
        self._answerer = answerer
        self.history: list[Message] = []
        """A user's message and its answer, in turn."""
        self._turns = 0

    def prepare(self, text: str) -> tuple[Draw, int]:
        """The answer to come, and how many of the oldest exchanges were dropped for it.

        Raises Broken for a message that cannot be answered, and then drops nothing.
        """
        answerer, asked = self._answerer, Message("user", text)
        alone = answerer.draw(Conversation([asked]), self._turns)
        room = min(answerer.sampling.tokens, (answerer.positions or 0) // _ROOM_SHARE)
        for first in range(0, len(self.history), 2):
            try:
                draw = answerer.draw(Conversation([*self.history[first:], asked]), self._turns)
            except Broken:  # It is too long, or the template refuses an earlier answer.
                continue
            if draw.most_tokens >= room:
                break
        else:
            first, draw = len(self.history), alone
        del self.history[:first]
        return draw, first // 2

    def answer(self, text: str, draw: Draw, show: Callable[[str], object]) -> None:
        """An answer that is interrupted stays in the history as far as it came."""
        answerer, shown = self._answerer, ""

        def show_more(written: str) -> None:
            nonlocal shown
            same = sum(takewhile(bool, map(eq, shown, written)))  # A byte that fits nowhere can spoil earlier ones.
            new, shown = written[same:], written
            show(new)

        def on_token() -> None:
            if not (written := answerer.text(draw.sample)).endswith(_UNFINISHED):
                show_more(written)

        try:
            answerer.stream(draw, on_token)
        finally:
            show_more(written := self._whole_characters(draw.sample))
            self._turns += 1
            if answerer.prompter.has_template and written:
                self.history += [Message("user", text), answerer.prompter.answer(written, {})]

    def _whole_characters(self, sample: Sample) -> str:
        text = self._answerer.text(sample)
        return text.rstrip(_UNFINISHED) if sample.cut_off else text
