"""Documents that come as token ids: where they end, what is padding, and which tokens are targets."""

from collections.abc import Iterator
from itertools import chain, groupby

import numpy as np

from toolkit.data.ids import LEFT_OUT, NO_TARGET, whole_numbers
from toolkit.data.readers.records import Omissions, Values
from toolkit.data.readers.token_files import Flat, Indexed, TokenFile
from toolkit.data.rows import IGNORE
from toolkit.data.vocabulary import Vocabulary
from toolkit.errors import UsageError

_RUN_OF_ZEROS = 4


def file_documents(
    found: TokenFile, vocabulary: Vocabulary, where: str, omitted: Omissions
) -> Iterator[np.ndarray | Iterator[np.ndarray]]:
    """Each document, whole or in blocks."""
    if isinstance(found, Indexed):
        for blocks in found.documents:
            if (head := next(blocks, None)) is None:
                omitted.counts["empty document"] += 1
            else:
                yield (_checked(block, vocabulary, where) for block in chain([head], blocks))
    elif isinstance(found, Flat):
        for _, own in groupby(_numbered(found, vocabulary, where), key=lambda piece: piece[0]):
            yield (ids for _, ids in own)
    else:
        fillers, number = set[int](), 0
        for block in found.blocks:
            for row in block:  # A row that lacks just one token shows its padding only by the others.
                _learn_filler(row, vocabulary, fillers)
            for row in block:
                number += 1
                is_padding = _padding(row, vocabulary, fillers)
                if (ids := _marked(row, is_padding, None, vocabulary, f"{where}, row {number}", omitted)) is not None:
                    yield ids


def _numbered(flat: Flat, vocabulary: Vocabulary, where: str) -> Iterator[tuple[int, np.ndarray]]:
    """The pieces of a flat array, each with its document's number.

    A document ends after each EOS. In llm.c's shards one also starts at each BOS, where that is another token.
    """
    header, eos = flat.header, vocabulary.eos
    bos = -1 if header is None or vocabulary.bos in (None, eos) else vocabulary.bos
    number = 0
    for block in flat.blocks:
        block = _checked(block, vocabulary, where)
        for ids in np.split(block, np.union1d(np.flatnonzero(block == eos) + 1, np.flatnonzero(block == bos))):
            if len(ids):
                number += int(ids[0] == bos)
                yield number, ids if header is None else np.concatenate([header | LEFT_OUT, ids])
                number, header = number + int(ids[-1] == eos), None


def row_document(
    listed: list[int],
    values: Values,
    vocabulary: Vocabulary,
    fillers: set[int],
    where: str,
    omitted: Omissions,
) -> np.ndarray | None:
    """A record's ids, marked by its `attention_mask` and `labels`. `fillers` has the ids that earlier ones pad with."""
    mask, labels = values.get("attention_mask"), values.get("labels")
    ids, is_target = whole_numbers(listed), None
    if ids is None:
        omitted.broken(where, "an id that is too large for any tokenizer.")
        return None
    if isinstance(labels, list):
        if (is_target := _targets(ids, whole_numbers(labels), omitted)) is None:
            omitted.broken(where, f"its labels are not its ids, one for one, with {IGNORE} where there is no target.")
            return None
    elif labels is not None:
        omitted.leave_unread(["labels"])
    if mask is None:
        _learn_filler(ids, vocabulary, fillers)
        is_padding = _padding(ids, vocabulary, fillers)
    elif (attended := whole_numbers(mask, is_mask=True)) is not None and len(attended) == len(ids):
        is_attended = attended != 0
        ids = ids[is_attended]
        is_target = None if is_target is None else is_target[is_attended]
        is_padding = np.zeros(len(ids), bool)
    else:
        omitted.broken(where, "its attention_mask is not a number for each of its ids.")
        return None
    return _marked(ids, is_padding, is_target, vocabulary, where, omitted)


def _targets(ids: np.ndarray, labels: np.ndarray | None, omitted: Omissions) -> np.ndarray | None:
    """Which ids are targets. Labels stand at their own ids, as for transformers, or one place before them."""
    if labels is None or len(labels) != len(ids):
        return None
    is_label = labels != IGNORE
    if (labels == ids)[is_label].all():
        return is_label
    if (labels[:-1] == ids[1:])[is_label[:-1]].all():
        omitted.counts["last label| beyond its row's ids"] += int(is_label[-1])
        return np.concatenate([[False], is_label[:-1]])
    return None


def _first_run(ids: np.ndarray) -> int:
    """How many equal ids it begins with."""
    differs = ids != ids[0]
    return int(differs.argmax()) if differs.any() else len(ids)


def _learn_filler(ids: np.ndarray, vocabulary: Vocabulary, fillers: set[int]) -> None:
    """Rows are also padded with 0, or with a special token that the tokenizer does not name as its padding."""
    if len(ids) <= 2:
        return
    opener = vocabulary.bos if vocabulary.bos != vocabulary.eos else None
    for side, border in ((ids, opener), (ids[::-1], vocabulary.eos)):
        edge = int(side[0])
        run = _first_run(side)
        if edge in vocabulary.special and run > 1:
            fillers.add(edge)
        elif edge == 0:  # It is also a word, so a short run proves nothing.
            is_outside = run < len(side) and side[run] == border and (run > 1 or border == vocabulary.eos)
            if is_outside or (run >= _RUN_OF_ZEROS and not (side[run:] == 0).any()):
                fillers.add(0)


def _padding(ids: np.ndarray, vocabulary: Vocabulary, fillers: set[int]) -> np.ndarray:
    """The run of a filler at each end. Where the token that opens or ends documents fills, one of its run is theirs."""
    is_padding = np.zeros(len(ids), bool)
    opener = vocabulary.eos if vocabulary.bos is None else vocabulary.bos
    for side, marks, own in ((ids, is_padding, opener), (ids[::-1], is_padding[::-1], vocabulary.eos)):
        edge = int(side[0])
        if edge < 0 or edge == vocabulary.pad or edge in fillers:
            run = _first_run(side)
            marks[: run - 1 if edge == own else run] = True
    return is_padding


def _marked(
    ids: np.ndarray,
    is_padding: np.ndarray,
    is_target: np.ndarray | None,
    vocabulary: Vocabulary,
    where: str,
    omitted: Omissions,
) -> np.ndarray | None:
    """What follows the last target is left out too, since nothing reads it."""
    if len(ids) < 2:
        omitted.counts["empty document"] += 1
        return None
    if is_target is not None and is_target.all():  # A copy of the ids, which says nothing about padding.
        is_target = None
    if is_target is not None:  # Labels know better than any rule what is padding.
        is_padding = is_padding & ~is_target
    omitted.counts["padding token"] += int(is_padding.sum())
    if is_target is None and not is_padding.any():
        return _checked(ids, vocabulary, where)
    if is_target is not None:
        is_padding[len(np.trim_zeros(is_target, "b")) :] = True
    own = np.flatnonzero(~is_padding)
    marked = np.where(is_padding, ids.astype(np.int64) % LEFT_OUT | LEFT_OUT, 0).astype(np.int32)
    if len(own):
        marked[own] = _checked(ids[own], vocabulary, where)
    if len(own) < 2:
        omitted.counts["empty document" if is_target is None else "document| with no target"] += 1
        return marked | LEFT_OUT
    if is_target is not None:
        marked[own[1:][~is_target[own[1:]]]] |= NO_TARGET
    return marked


def _checked(ids: np.ndarray, vocabulary: Vocabulary, where: str) -> np.ndarray:
    if ids.min() < 0 or int(ids.max()) >= vocabulary.size:
        raise UsageError(
            f"{where} has the id {ids.min() if ids.min() < 0 else ids.max()}, and the tokenizer has "
            f"{vocabulary.size:,} tokens. Give the --model.tokenizer that made the ids, "
            "and for a .bin file its --data.token_dtype."
        )
    return ids.astype(np.int32, copy=False)
