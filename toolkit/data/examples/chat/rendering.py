"""A conversation as its template writes it, and where its targets stand."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    start: int
    end: int
    stop: str = ""
    """If the text lacks the token that ends the turn: that token, which is the target at `end`."""


@dataclass
class Rendering:
    text: str
    blank: str
    """The text with the special tokens that the record spells overwritten."""
    targets: list[Span] = field(default_factory=list)
    excluded: list[Span] = field(default_factory=list)
    """Messages that are no targets even where all else is."""
    notices: set[str] = field(default_factory=set)
    is_plain: bool = True
    """Whether each turn simply follows its prompt, and ends with the next token."""
    follows_words: bool = False
    """Whether other words in its messages might have moved a turn's start or end."""

    def replace(self, start: int, end: int, text: str, blank: str) -> None:
        self.text = self.text[:start] + text + self.text[end:]
        self.blank = self.blank[:start] + blank + self.blank[end:]
        self.is_plain = False
