"""The columns beside an input and its answer that mean something in the usual formats."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from toolkit.data.examples import forms
from toolkit.data.examples.forms import Broken, Dropped, text_of, unread, used

UNWANTED = "example| marked as bad or of weight 0"

TEXTS = ("system", "history", "input", "context")
MARKS = ("kto_tag", "weight", "loss_scale", "loss")
MEDIA = (*forms.MEDIA, "tools")


def other_than(columns: Iterable[str], named: Iterable[str | None]) -> list[str]:
    """Those of `columns` that are not read under a name of their own."""
    taken = {name.partition(".")[0].strip().casefold() for name in named if name}
    return [column for column in columns if column not in taken]


def check_extras(extras: Mapping[str, Any], notices: Counter[str]) -> None:
    """Leave out a record that is not to be learnt, and refuse one that cannot be honoured."""
    for name, value in extras.items():
        if name in TEXTS or value is None:
            continue
        word = str(value)[:40].strip().lower()
        if name in MEDIA:
            if word not in ("", "[]", "{}", "null"):
                raise Broken(f'it has "{name}", which this recipe cannot give to the model. Remove that column.')
        elif name in MARKS:
            if word in ("0", "0.0", "false"):
                raise Dropped(UNWANTED)
            if word not in ("", "1", "1.0", "true", "default"):
                raise Broken(f'its "{name}" is {word}, and only 0 and 1 are honoured. Rename or remove that column.')
        elif name == "label" and word == "false":  # A number there is more likely a class.
            raise Dropped(UNWANTED)
        elif (name, word) != ("label", "true"):
            unread(notices, name)


def whole_input(text: str, extras: dict[str, Any], notices: Counter[str]) -> str:
    """The system prompt, the earlier turns, the text, and then its input or context, a blank line apart."""
    before = [text_of(extras, "system"), *_history(extras)]
    after = [text_of(extras, "input"), text_of(extras, "context")]
    if not any(part.strip() for part in (*before, *after)):
        return text
    used(notices, "context column" if text.strip() else "only a context column")
    return "\n\n".join(part for part in (*before, text, *after) if part.strip())


def _history(extras: dict[str, Any]) -> list[str]:
    """From pairs of a question and its answer, as in Alpaca; from messages; or from plain text."""
    turns = extras.get("history")
    if isinstance(turns, str) and turns.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):  # A table holds a list as JSON text.
            turns = json.loads(turns)
    if not isinstance(turns, list):
        return [text_of(extras, "history")]
    texts: list[Any] = []
    for turn in turns:
        if isinstance(turn, dict):
            texts.append(turn.get("content", turn.get("value")))
        else:
            texts += turn if isinstance(turn, list) else [turn]
    if not all(isinstance(text, str) for text in texts):
        raise Broken('"history" is neither pairs of texts nor messages.')
    return [text_of({"history": text}, "history") for text in texts]
