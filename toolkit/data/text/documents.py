"""From a shard's records to documents, each as text or as ids."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from toolkit.data.config import SourceConfig
from toolkit.data.readers.records import NOT_UNICODE, Omissions, Schema, as_text, is_unicode
from toolkit.data.readers.shards import Shard
from toolkit.data.readers.token_files import TokenFile
from toolkit.data.text.id_documents import file_documents, row_document
from toolkit.data.vocabulary import Vocabulary
from toolkit.errors import UsageError

_MASKS = ("attention_mask", "labels")


class Document(NamedTuple):
    value: Any
    """Text or an array of ids, or an iterator of blocks of either."""
    where: str


def text_schema(config: SourceConfig) -> Schema:
    config.refuse_unused("text")
    choices = [(config.text_column,)] if config.text_column else [("text",), ("input_ids",)]
    return Schema(choices, "--data.text_column", optional=_MASKS, plain_text=choices[0][0])


def blocks_of(value: Any) -> Iterator[Any]:
    return value if isinstance(value, Iterator) else iter([value])


def documents(
    shard: Shard, config: SourceConfig, vocabulary: Vocabulary | None, omitted: Omissions
) -> Iterator[Document]:
    """Without a `vocabulary`, only text will do. Ids come with their marks, and with those that are left out."""
    if vocabulary and not config.token_dtype and shard.format == ".bin":
        config = replace(config, token_dtype=vocabulary.dtype)
    fillers: set[int] = set()
    for values, where in shard.records(text_schema(config), config, omitted):
        column, value = next(iter(values.items()))
        is_row = isinstance(value, list) and set(map(type, value)) <= {int}
        if not (is_row or isinstance(value, TokenFile)):
            if len(values) > 1:
                omitted.leave_unread(values, [column])
            if (text := _text(value, where, omitted)) is not None:
                yield Document(text, where)
        elif is_row and not value:
            omitted.counts["empty document"] += 1
        elif vocabulary is None:
            raise UsageError(f"{where} holds token ids. Give the --model.tokenizer that made them.")
        elif not is_row:
            yield from (Document(ids, where) for ids in file_documents(value, vocabulary, where, omitted))
        elif (ids := row_document(value, values, vocabulary, fillers, where, omitted)) is not None:
            yield Document(ids, where)


def _text(value: Any, where: str, omitted: Omissions) -> str | Iterator[str] | None:
    """A record's text, whole or as an iterator of blocks; None if it has none."""
    if isinstance(value, Iterator):
        head, more = next(value, ""), next(value, None)
        if more is not None:
            return chain([head, more], value)
        value = head
    if isinstance(value, list | dict | bytes):
        omitted.broken(where, f"a {type(value).__name__} where text or token ids should be.")
    elif not (text := as_text(value)) or text.isspace():
        omitted.counts["empty document"] += 1
    elif is_unicode(text):
        return text
    else:
        omitted.broken(where, NOT_UNICODE)
    return None
