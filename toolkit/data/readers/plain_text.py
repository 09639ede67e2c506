"""The reader of plain text."""

from collections.abc import Iterator
from itertools import groupby
from typing import TextIO

from toolkit.data.config import ReadConfig
from toolkit.data.readers.records import RECORD_LIMIT, Omissions, Record, Schema, lines, too_large
from toolkit.errors import UsageError

BLOCK = 2**18


def read_text(file: TextIO, name: str, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
    """A whole file is one document, which comes as an iterator of blocks."""
    column = plain_column(schema, name)
    if config.documents == "file":
        yield Record({column: iter(lambda: file.read(BLOCK), "")}, name)
    elif config.documents == "line":
        for number, line in lines(file, name):
            yield Record({column: line.removesuffix("\n")}, f"{name}, line {number}")
    else:
        for blank, group in groupby(lines(file, name), lambda numbered: numbered[1].isspace()):
            if blank:
                continue
            parts, size = [], 0
            for number, line in group:
                parts.append(line)
                if (size := size + len(line)) > RECORD_LIMIT:
                    raise too_large(f"{name}, line {number}")
            yield Record({column: "".join(parts).removesuffix("\n")}, f"{name}, line {number - len(parts) + 1}")


def plain_column(schema: Schema, where: str) -> str:
    if not schema.plain_text:
        wanted = ", ".join(schema.choices[0])
        raise UsageError(f"{where} is plain text, and this recipe needs named fields ({wanted}). Use JSON or a table.")
    return schema.plain_text
