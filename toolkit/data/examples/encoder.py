"""Encode a source's records into the cache, and count what is left out."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from toolkit import liveness
from toolkit.console import progress_bar
from toolkit.data.config import SourceConfig
from toolkit.data.examples.chat.setup import in_common
from toolkit.data.examples.forms import Broken, Dropped, Form, Notes, refuse_whole_file
from toolkit.data.examples.store import Packed, Writer, packed
from toolkit.data.holdout import key_of
from toolkit.data.processes import map_in_processes
from toolkit.data.readers.records import Omissions, Values, fold
from toolkit.data.readers.sources import Source
from toolkit.errors import UsageError
from toolkit.migration.examples import Trait


class _Kept(NamedTuple):
    """A record that gave examples, in plain values, which are quick to send from another process."""

    where: str
    rows: list[Packed]
    key: int
    prompt_key: int | None
    traits: int
    notices: list[str]
    unread: list[str]
    lacks_column: bool
    setup: dict[str, Any]


class _LeftOut(NamedTuple):
    where: str
    reason: str
    trait: Trait


def encode_all(source: Source, form: Form, draft: Path) -> dict[str, object]:
    """Fills the folder `draft`, and returns its meta."""
    omitted = Omissions(source.config.skip_broken)
    notices: Counter[str] = Counter()
    setup, harmless = None, set[str]()
    encode = partial(_encode, form, source.config, source.role != "train")
    is_ours = type(form).__module__.startswith("toolkit.")  # A user's own may note things as it encodes.
    with ExitStack() as stack:
        writer = Writer(draft, stack)
        bar = stack.enter_context(progress_bar(desc=f"tokenizing {source.name}", unit=" rows", leave=False, delay=0.5))
        records = _Records(source, form, omitted)
        for number, record in enumerate((map_in_processes if is_ours else map)(encode, records)):
            bar.update()
            liveness.progress()
            if isinstance(record, _LeftOut):
                records.count(number, record)
                writer.add([], 0, record.trait.value)
                continue
            omitted.leave_unread(record.unread)
            if record.lacks_column and omitted.unread != harmless:
                _refuse_unread_labels(omitted.unread, source, form, record.where)
                harmless = set(omitted.unread)
            setup = in_common(setup, record.setup)
            for notice in dict.fromkeys(record.notices):
                notices[notice] += 1
            writer.add(record.rows, record.key, record.traits, record.prompt_key)
    if not writer.rows:
        raise UsageError(f"{source.flag}: {source.label} has no usable example{omitted.only()}.")
    return {**writer.meta(), **omitted.to_dict(), "notices": dict(notices), "setup": setup}


class _Records:
    """A source's records, which may be read well before they are encoded."""

    def __init__(self, source: Source, form: Form, omitted: Omissions) -> None:
        self._read, self._omitted = source.records(form.schema(source.config), omitted), omitted
        self._before_any_broken = 0
        """How many were read before the one that `omitted` names as the first broken one."""

    def __iter__(self) -> Iterator[tuple[Values, str]]:
        for values, where in self._read:
            refuse_whole_file(values)
            if not self._omitted.first_broken:
                self._before_any_broken += 1
            yield values, where

    def count(self, number: int, record: _LeftOut) -> None:
        if record.trait is not Trait.BROKEN:
            self._omitted.counts[record.reason] += 1
            return
        if number < self._before_any_broken:
            self._omitted.first_broken, self._before_any_broken = "", number
        self._omitted.broken(record.where, record.reason)


def _encode(form: Form, config: SourceConfig, scored: bool, record: tuple[Values, str]) -> _Kept | _LeftOut:
    (values, where), notes = record, Notes()
    try:
        examples, content, prompt = form.encode(values, config, notes, scored)
    except Broken as problem:
        return _LeftOut(where, str(problem), Trait.BROKEN)
    except Dropped as reason:
        return _LeftOut(where, str(reason), reason.trait)
    rows = [packed(example, form.size(example)) for example in examples]
    keys = _key(content), _key(prompt) if prompt else None
    return _Kept(where, rows, *keys, notes.traits.value, notes.notices, notes.unread, notes.lacks_column, notes.setup)


def _refuse_unread_labels(unread: set[str], source: Source, form: Form, where: str) -> None:
    """A record that may go without a label must not lose one that stands under another name."""
    usual = [*form.label_names, *filter(None, [getattr(source.config, form.label_setting)])]
    for name in sorted(unread):
        if get_close_matches(fold(name), map(fold, usual), cutoff=0.8):
            raise UsageError(
                f'{where}: "{name}" would be ignored, and the row would learn from the teacher alone. Name it with '
                f"--data.{form.label_setting} {name}, or remove that column."
            )


def _key(texts: list[str]) -> int:
    """Letter case and spacing do not tell copies apart, and nor does what follows a text's first million characters."""
    return key_of("\n".join(" ".join(text[: 2**20].casefold().split()) for text in texts))
