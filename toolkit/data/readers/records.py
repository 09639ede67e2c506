"""What every reader shares: the columns wanted, the records found, and the count of what was not used."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TextIO

from toolkit.console import log, plural
from toolkit.errors import UsageError

RECORD_LIMIT = 64 * 2**20
"""Characters in one line, row or array entry: some twenty times War and Peace. A text file may have any size."""
NESTING_LIMIT = 64
"""Lists and objects inside each other, in one field. A tool's schema has about ten."""
MOST_UNREAD = 24
BOM = "\ufeff"
NOT_UNICODE = "half of a surrogate pair, which is no character."

Values = dict[str, Any]
"""A record's fields by name, as JSON would hold them."""


class Record(NamedTuple):
    values: Values
    """By the schema's names."""
    where: str


@dataclass(frozen=True)
class Schema:
    """The columns that a recipe can use. Letter case and padding of a name do not matter."""

    choices: Sequence[Sequence[str]]
    """The first group whose columns are all there is taken."""
    flags: str
    """The flags that name other columns."""
    optional: Sequence[str] = ()
    plain_text: str | None = None
    """The column that bare text counts as, if it will do."""
    shown: Sequence[str] = ()
    """The columns that an error names, where those are not the first choice."""

    def choice(self, names: Iterable[Any]) -> Sequence[str]:
        """The first group that `names` has; empty if there is none."""
        folded = set(map(fold, names))
        return next((choice for choice in self.choices if folded.issuperset(map(fold, choice))), ())

    def match(self, names: Iterable[Any]) -> dict[str, Any] | None:
        """Each wanted column's own spelling among `names`."""
        spellings: dict[str, list[Any]] = {}
        for name in names:
            spellings.setdefault(fold(name), []).append(name)
        if not (choice := self.choice(spellings)):
            return None
        present = [wanted for wanted in (*choice, *self.optional) if fold(wanted) in spellings]
        return {wanted: _only(wanted, spellings[fold(wanted)]) for wanted in present}

    def lacking(self, names: Iterable[Any]) -> str:
        found = list(map(_short, names))
        wanted = " and ".join(f'"{name}"' for name in self.shown or self.choices[0])
        return f"no {wanted} field (found: {', '.join(found[:12]) or 'none'}). Name it with {self.flags}."


def fold(name: Any) -> str:
    """What the spellings of a column's name have in common."""
    return str(name).strip().strip(BOM).casefold()


def as_text(value: object) -> str:
    """A single value as JSON spells it. A missing one is empty."""
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def is_unicode(text: str) -> bool:
    """False for text with half of a surrogate pair, which JSON can spell."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _short(name: Any) -> str:
    return str(name)[:40].encode(errors="replace").decode()


def _only(wanted: str, spellings: list[Any]) -> Any:
    exact = spellings if len(spellings) == 1 else [name for name in spellings if name == wanted]
    if len(exact) != 1:
        raise UsageError(f'{len(spellings)} columns could be "{wanted}" ({spellings[:4]}). Rename all but one.')
    return exact[0]


@dataclass
class Omissions:
    """Counts what a source held and training does not get."""

    skip_broken: bool = False
    counts: Counter[str] = field(default_factory=Counter)
    first_broken: str = ""
    unread: set[str] = field(default_factory=set)
    """The names of the columns that the schema has no use for: the first MOST_UNREAD of them."""

    def to_dict(self) -> dict[str, object]:
        """As the cache keeps it."""
        return {"losses": dict(self.counts), "first_broken": self.first_broken, "unread": sorted(self.unread)}

    @classmethod
    def from_dict(cls, meta: Mapping[str, Any]) -> "Omissions":
        return cls(counts=Counter(meta["losses"]), first_broken=meta["first_broken"], unread=set(meta["unread"]))

    def broken(self, where: str, problem: str) -> None:
        if not self.skip_broken:
            raise UsageError(f"{where}: {problem} To skip such records and count them, add --data.skip_broken.")
        self.counts["broken record"] += 1
        self.first_broken = self.first_broken or f"{where}: {problem}"

    def leave_unread(self, names: Iterable[Any], taken: Collection[Any] = ()) -> None:
        for name in names:
            if len(self.unread) >= MOST_UNREAD:
                return
            if name not in taken and fold(name):
                self.unread.add(_short(name).strip())

    def report(self, label: str) -> None:
        if skipped := self.describe():
            log.warning("%s: skipped %s.", label, skipped)

    def only(self) -> str:
        """To end a sentence which says that a source has nothing of use."""
        return f", only {self.describe()}" if self.describe() else ""

    def describe(self) -> str:
        text = ", ".join(plural(number, kind) for kind, number in self.counts.items() if number)
        return f"{text} (the first broken one: {self.first_broken})" if self.first_broken else text


def unread_note(names: Collection[str]) -> str:
    """For the summary."""
    more = " and perhaps more" if len(names) >= MOST_UNREAD else ""
    return f"unused columns: {', '.join(sorted(names))}{more}" if names else ""


def too_large(where: str) -> UsageError:
    return UsageError(
        f"{where}: a record of more than {RECORD_LIMIT // 2**20} million characters. If it is one document, save it as "
        "a .txt file, which may have any size; if not, look for a missing quote, bracket or line end."
    )


def lines(file: TextIO, name: str) -> Iterator[tuple[int, str]]:
    """Numbered lines. One past the limit is refused without being read whole."""
    for number, line in enumerate(iter(lambda: file.readline(RECORD_LIMIT + 1), ""), 1):
        if len(line) > RECORD_LIMIT:
            raise too_large(f"{name}, line {number}")
        yield number, line
