"""The reader of CSV and TSV files. Every value stays the text that it is."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from toolkit.console import log
from toolkit.data.config import ReadConfig
from toolkit.data.readers.records import BOM, RECORD_LIMIT, Omissions, Record, Schema, fold, lines, too_large
from toolkit.errors import UsageError

HEADER_LINES = 50  # How far down the header may stand, below titles and notes.
_TITLE_LINES = 3
SAMPLE = 8 * 2**20

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")

Lines = Iterable[tuple[int, str]]


class Header(NamedTuple):
    names: list[str]
    separator: str
    line: int
    """0 where the names come from a flag."""


def read_table(
    file: TextIO, name: str, schema: Schema, config: ReadConfig, omitted: Omissions, usual: str = ","
) -> Iterator[Record]:
    csv.field_size_limit(max(RECORD_LIMIT, csv.field_size_limit()))
    rest, sample, size = lines(file, name), [], 0
    while size < SAMPLE and (numbered := next(rest, None)):
        sample.append(numbered)
        size += len(numbered[1])
    if not any(line.strip() for _, line in sample):
        return
    separators = [usual, *(other for other in ",;\t|" if other != usual)]
    if config.columns:
        header = _named_header(sample, separators, schema, config, name)
    else:
        header = _find_header(sample, separators, schema, name)
    places = {wanted: header.names.index(own) for wanted, own in (schema.match(header.names) or {}).items()}
    omitted.leave_unread(header.names, [header.names[place] for place in places.values()])
    width = len(header.names)
    needed = 1 + max(places[wanted] for wanted in schema.choice(header.names))
    quoted = config.quoted
    if quoted is None:
        quoted = header.separator != "\t" or _shows_quoting(sample[max(0, header.line - 1) :], width, size < SAMPLE)

    # A space after every separator, in the header and the first row alike, belongs to the separator.
    top = [line for _, line in sample[max(0, header.line - 1) :][:HEADER_LINES] if line.strip()][:2]
    spaced = width > 1 and all(line.count(f"{header.separator} ") >= width - 1 for line in top) and header.line > 0

    for number, row in _rows(chain(sample[header.line :], rest), header.separator, quoted, spaced):
        where = f"{name}, line {number}"
        if isinstance(row, csv.Error):
            if "field limit" in str(row):
                raise too_large(where)
            omitted.broken(
                where, f"a quote is not closed properly ({row}). If quotes are text, add --data.quoted false."
            )
        elif not any(field.strip() for field in row):
            continue
        elif _repeats(row, header):
            omitted.counts["repeated header"] += 1
        elif any(field.strip() for field in row[width:]) or len(row) < needed:
            problem = f"{len(row)} fields where there are {width} columns, split at {header.separator!r}."
            fix = "Put text that holds the separator or a line break in double quotes."
            if width == 1 and schema.plain_text:
                fix += " Or save one text on each line of a .txt file, for --data.documents line."
            omitted.broken(where, f"{problem} {fix}")
        else:
            yield Record({wanted: row[place] if place < len(row) else "" for wanted, place in places.items()}, where)


def _repeats(row: list[str], header: Header) -> bool:
    """As where tables were joined. In a single column, only a BOM tells the header from a text like it."""
    if len(row) != len(header.names) or not (len(row) > 1 or row[0].startswith(BOM)):
        return False
    return all(fold(field).strip('"') == fold(name) for field, name in zip(row, header.names, strict=True))


def _rows(
    numbered: Lines, separator: str, quoted: bool, spaced: bool = False
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each row with the number of its first line. A broken row costs only that line, whatever its quote swallowed."""
    source, taken = iter(numbered), list[tuple[int, str]]()
    again: deque[tuple[int, str]] = deque()

    def next_lines() -> Iterator[str]:
        size = 0
        while line := again.popleft() if again else next(source, None):
            if (size := len(line[1]) + (size if taken else 0)) > RECORD_LIMIT:
                raise csv.Error("field limit")
            taken.append(line)
            yield line[1]

    dialect: dict[str, Any] = {"delimiter": separator, "strict": True, "skipinitialspace": spaced}
    dialect["quoting"] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    while True:
        try:
            for row in csv.reader(next_lines(), **dialect):
                yield taken[0][0], row
                taken.clear()
            return
        except csv.Error as error:
            yield taken[0][0], error
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_header(sample: list[tuple[int, str]], separators: list[str], schema: Schema, name: str) -> Header:
    """The first line that has the wanted columns, unless it may be a row of data."""
    no_header = "If the table has no header, name its columns with --data.columns, as in --data.columns text,label."
    for number, line in sample[:HEADER_LINES]:
        options = [Header(_split(line, separator), separator, number) for separator in separators]
        if matching := [option for option in options if schema.choice(option.names)]:
            header = max(matching, key=lambda option: len(option.names))
            break
    else:
        top = [_split(line, separator) for _, line in sample[:5] for separator in separators]
        widest = max(top, key=len)
        raise UsageError(f"{name}: {schema.lacking(widest)} {no_header}")
    if earlier := _earlier_header(sample, header, separators):
        raise UsageError(
            f"{name}: {schema.lacking(earlier.names)} Line {number} has that name, but the table seems to begin on "
            f"line {earlier.line}. If the lines above line {number} are only notes, delete them. {no_header}"
        )
    if _looks_like_data(sample, header, schema):
        raise UsageError(
            f"{name}, line {number} has the wanted column's name beside a number or a sentence, so it may be data and "
            "not a header. Name the columns with --data.columns; if that line is the header, give its names."
        )
    return header


def _top_rows(sample: list[tuple[int, str]], separator: str) -> list[Header]:
    rows = islice(_rows(sample, separator, quoted=True), 4 * HEADER_LINES)
    return [Header(row, separator, line) for line, row in rows if isinstance(row, list) and _filled(row)]


def _filled(row: list[str]) -> list[int]:
    """The numbers of the fields that hold something, from 1."""
    return [number for number, field in enumerate(row, 1) if field.strip()]


def _earlier_header(sample: list[tuple[int, str]], header: Header, separators: list[str]) -> Header | None:
    """A line above the header that is as wide as the table, which a title or a note is not."""
    if not any(line.strip() for _, line in sample[: header.line - 1]):
        return None
    own = _top_rows(sample, header.separator)
    fitting = sum(len(row.names) == len(header.names) for row in own) if len(header.names) > 1 else 0
    for separator in dict.fromkeys([header.separator, *separators]):
        rows = _top_rows(sample, separator)
        usual, agreeing = max(
            Counter(len(row.names) for row in rows).items(), key=lambda each: each[::-1], default=(0, 0)
        )
        widths = {usual} if agreeing > max(fitting, len(rows) / 2) else set()
        if separator == header.separator:
            widths |= {len(header.names), _filled(header.names)[-1]}
        for row in rows:
            is_wide = len(filled := _filled(row.names)) > 1 and filled[-1] in widths
            if row.line < header.line and is_wide and not _is_note(sample, row, header):
                return row
    # In a single column, nothing but a blank line sets a title apart.
    above = sample[header.line - 2][1]
    below = "".join(line for _, line in sample[header.line : header.line + 1])
    if len(header.names) == 1 and (above.strip() or not below.strip()):
        return own[0] if own else header
    return None


def _is_note(sample: list[tuple[int, str]], row: Header, header: Header) -> bool:
    """A comment, or prose: it has a space after its commas, and the table has none."""
    line, spaced = sample[row.line - 1][1], f"{row.separator} "
    return line.startswith("# ") or (
        line.count(spaced) >= len(row.names) - 1 and spaced not in sample[header.line - 1][1]
    )


def _looks_like_data(sample: list[tuple[int, str]], header: Header, schema: Schema) -> bool:
    """It starts with a number; or it has a digit or a sentence, and a wanted name stands in its column again."""
    is_number = [bool(_NUMBER.fullmatch(field.strip())) for field in header.names]
    if not any(re.search(r"\d|[.!?]$", field) for field in header.names):
        return False
    wanted = set(map(fold, schema.choice(header.names)))
    rows = [row.names for row in _top_rows(sample[header.line :], header.separator) if not _repeats(row.names, header)]
    pairs = (pair for row in rows for pair in zip(row, header.names, strict=False))
    return is_number[0] or any(fold(field) == fold(name) in wanted for field, name in pairs)


def _named_header(sample: Lines, separators: list[str], schema: Schema, config: ReadConfig, name: str) -> Header:
    if not schema.match(config.columns):
        raise UsageError(f"--data.columns has {schema.lacking(config.columns)}")
    top = [(number, line) for number, line in islice(sample, HEADER_LINES) if line.strip()]
    width = len(config.columns)
    separator = separators[0]
    if width > 1:
        fitting = {each: sum(len(_split(line, each)) == width for _, line in top) for each in separators}
        separator = max(separators, key=fitting.__getitem__)
        has_one_column = separators[0] == "\t" and not any("\t" in line for _, line in top)
        if has_one_column and schema.choice(config.columns[:1]) and 2 * fitting[separator] <= len(top):
            separator = "\t"  # Its commas are text. The other columns are those of another file.
    # The flag may be meant for another file, and this one may have that very header.
    wanted = list(map(fold, config.columns))
    headers = (number for number, line in top if list(map(fold, _split(line, separator))) == wanted)
    line = next(headers, 0)
    # Further down, it is the header of a table that was joined on, or in a single column a text like it.
    is_header = line == top[0][0] or (width > 1 and sum(number < line for number, _ in top) <= _TITLE_LINES)
    if is_header and line > top[0][0]:
        log.info("%s: the table begins at its header, on line %d. What stands above that is not read.", name, line)
    return Header(config.columns, separator, line if is_header else 0)


def _shows_quoting(sample: list[tuple[int, str]], width: int, whole: bool) -> bool:
    """Most tab-separated files use no quoting, and a reader that expects it would merge rows at a stray quote.

    It counts as quoted if it reads cleanly that way, and something in it could not have been written otherwise.
    """
    rows = []
    for _, row in _rows(sample, "\t", quoted=True):
        if isinstance(row, csv.Error) and not whole and "end of data" in str(row):  # The sample ends inside a field.
            break
        if isinstance(row, csv.Error) or any(row[width:]):
            return False
        rows.append(row)
    plain = [line.removesuffix("\n").split("\t") for _, line in sample if line.strip()]
    enclosed = [field for row in plain for field in row if field.startswith('"')]
    if not enclosed:
        return False
    ragged = any(len(row) != width for row in plain) or (width == 1 and len(rows) < len(plain))
    return ragged or any('""' in field[1:] for field in enclosed) or all(row[0].startswith('"') for row in plain[:2])
