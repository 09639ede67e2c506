"""The columns beside an input and its answer that mean something in the usual formats."""

from collections.abc import Iterable
from contextlib import suppress

from toolkit.data.examples.forms import Broken, Dropped, Notes, parsed, text_of
from toolkit.data.readers.records import Values, as_text
from toolkit.migration.examples import Trait

MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def truth(value: object) -> bool | None:
    """None for a value that is neither true nor false."""
    return _TRUTH.get(as_text(value).strip().lower())


def refuse_media(fields: Values, names: Iterable[str] = MEDIA) -> None:
    for name in names:
        if name in fields and _word(fields[name]) not in ("", "[]", "{}", "null"):
            raise Broken(f'it has "{name}", and only text is trained on. If the text will do alone, remove that field.')


def drop_unwanted(fields: Values, marks: Iterable[str], heading: str) -> None:
    """Leave out a record that one of `marks` says is not to be learnt. Those that are read are taken from `fields`."""
    for name in marks:
        word = _word(fields.get(name))
        if name == "label" and word not in ("true", "false"):  # Anything else there is more likely a class.
            continue
        if truth(word) is False:
            raise Dropped(heading, Trait.MARKED_UNWANTED)
        if not truth(word) and word not in ("", "default"):
            raise Broken(f'its "{name}" is {word}, and only 0 and 1 are honoured. Rename or remove that column.')
        fields.pop(name, None)


def refuse_label_of_zero(fields: Values) -> None:
    """That is how TRL's unpaired preferences stand in a table."""
    if _word(fields.get("label")) in ("0", "0.0"):
        raise Broken("its label 0 may mark a bad answer, or be a class. Write false, or rename the column.")


def _word(value: object) -> str:
    return as_text(value).strip()[:40].lower()


# The rest is for the forms that have no template, and so make one text of all their input.

TEXTS = ("system", "history", "input", "context")
MARKS = ("kto_tag", "weight", "loss_scale", "loss")
NOT_TEXT = (*MEDIA, "tools")


def other_than(columns: Iterable[str], named: Iterable[str | None]) -> list[str]:
    """Those of `columns` that are not read under a name of their own."""
    taken = {name.partition(".")[0].strip().casefold() for name in named if name}
    return [column for column in columns if column not in taken]


def check_extras(extras: Values, notes: Notes, also_read: Iterable[str]) -> None:
    """Leave out a record that is not to be learnt, and refuse one that cannot be honoured."""
    rest = {name: value for name, value in extras.items() if value is not None}
    drop_unwanted(rest, ("label", *MARKS), "example| marked as bad or of weight 0")
    refuse_media(rest, NOT_TEXT)
    notes.unread += rest.keys() - {*NOT_TEXT, *also_read}


def whole_input(text: str, extras: Values, notes: Notes) -> str:
    """The system prompt, the earlier turns, the text, and then its input or context, a blank line apart."""
    before = [text_of(extras, "system"), *_history(extras)]
    after = [text_of(extras, "input"), text_of(extras, "context")]
    if not any(part.strip() for part in (*before, *after)):
        return text
    notes.traits |= Trait.CONTEXT_COLUMN if text.strip() else Trait.NO_PLAIN_TEXT
    return "\n\n".join(part for part in (*before, text, *after) if part.strip())


def _history(extras: Values) -> list[str]:
    """From pairs of a question and its answer, as in Alpaca; from messages; or from plain text."""
    turns = extras.get("history")
    with suppress(Broken):
        turns = parsed(turns)
    if not isinstance(turns, list):
        return [text_of(extras, "history")]
    texts = []
    for turn in turns:
        if isinstance(turn, dict):
            texts.append(turn.get("content", turn.get("value")))
        else:
            texts += turn if isinstance(turn, list) else [turn]
    if not all(isinstance(text, str) for text in texts):
        raise Broken('"history" is neither pairs of texts nor messages.')
    return [text_of({"history": text}, "history") for text in texts]
