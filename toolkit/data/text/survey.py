"""Divide a corpus into training text and held-out text, before any tokenizer has seen it."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np

from toolkit import liveness
from toolkit.console import progress_bar
from toolkit.data.cache import cached, content_key
from toolkit.data.holdout import Holdouts, fill_room
from toolkit.data.ids import kept
from toolkit.data.readers.records import Omissions
from toolkit.data.readers.shards import Shard
from toolkit.data.readers.sources import Source, reading
from toolkit.data.text.documents import Document, blocks_of, documents
from toolkit.data.vocabulary import Vocabulary
from toolkit.errors import UsageError
from toolkit.files import fingerprint

MOST_CHARACTERS, MOST_IDS = 4_000_000, 1_000_000  # The default holdout's bounds, which are about equal.
_STRETCH = 2**24  # Keys that are compared at a time.
_DOCUMENT = [("key", "<u8"), ("end", "<i8")]

T = TypeVar("T")


def source_documents(
    source: Source, vocabulary: Vocabulary | None, omitted: Omissions, tick: Callable[[int], object] = lambda _: None
) -> Iterator[Document]:
    """`tick` is told now and then how many bytes have been read."""

    def read(shard: Shard, blocks: Iterator[T], every: int) -> Iterator[T]:
        with reading(shard, source.config):  # A document's errors come up in whoever takes its blocks.
            for number, block in enumerate(blocks, 1):
                liveness.progress()
                if number % every == 0:
                    tick(done + shard.position())
                yield block

    done = 0
    for shard in source.shards:
        for value, where in read(shard, documents(shard, source.config, vocabulary, omitted), every=16):
            yield Document(read(shard, value, every=2) if isinstance(value, Iterator) else value, where)
        done += shard.size
        tick(done)


def shown_documents(source: Source, vocabulary: Vocabulary | None, omitted: Omissions, work: str) -> Iterator[Document]:
    """The same, with a bar."""
    total = sum(shard.size for shard in source.shards)
    options = {"desc": f"{work} {source.name}", "unit": "B", "unit_scale": True, "leave": False, "delay": 0.5}
    with progress_bar(total=total or None, **options) as bar:
        yield from source_documents(source, vocabulary, omitted, lambda done: bar.update(done - bar.n))


def kept_documents(found: Iterable[Document], on_change: Callable[[], None] = lambda: None) -> Iterator[Document]:
    """The documents as they are trained on. `on_change` is called where that differs."""

    def own(block: str | np.ndarray) -> str | np.ndarray:
        ids = block if isinstance(block, str) else kept(block)
        if len(ids) < len(block):
            on_change()
        return ids

    for value, where in found:
        if isinstance(value, Iterator):
            yield Document(map(own, value), where)
        elif len(value := own(value)):
            yield Document(value, where)


def refuse_empty(source: Source, omitted: Omissions) -> UsageError:
    return UsageError(f"{source.flag}: {source.label} is empty: it holds no text{omitted.only()}. Check the file.")


@dataclass
class Split:
    """By each affected document's number, the character or id from which it is not trained on."""

    scored: dict[int, int] = field(default_factory=dict)
    copies: dict[int, int] = field(default_factory=dict)
    """The further copies of those, which are not scored again."""
    starts: dict[int, int] = field(default_factory=dict)
    """In a stream, how much of a document's start is held out."""

    def apply(self, found: Iterable[Document]) -> Iterator[tuple[Document, bool]]:
        """Each document or piece of one, and whether it is held out."""
        for number, document in enumerate(found):
            start = self.scored.get(number, self.copies.get(number))
            if number in self.starts:
                first, document = _cut(document, self.starts[number])
                yield Document("".join(first.value), first.where), True
            if start is None:
                yield document, False
                continue
            if start:
                first, document = _cut(document, start)
                yield first, False
            if number in self.scored:
                yield document, True


def _cut(document: Document, size: int) -> tuple[Document, Document]:
    """Its first `size` characters or ids, and the rest. They must be read in that order."""
    blocks, rest = blocks_of(document.value), []

    def first(wanted: int) -> Iterator[str | np.ndarray]:
        for block in blocks:
            yield block[:wanted]
            if len(block) > wanted:
                rest.append(block[wanted:])
            if (wanted := wanted - len(block)) <= 0:
                return

    return Document(first(size), document.where), Document(chain(rest, blocks), document.where)


class Survey:
    """The size and the key of each of a source's documents."""

    def __init__(self, source: Source, vocabulary: Vocabulary | None, cache: Path) -> None:
        self.source, self.cache = source, cache
        for known in (None, vocabulary):  # Text is the same for every tokenizer, and ids are not.
            self.key = fingerprint(content_key(source, cache), known)
            entry = cached(cache / "surveys" / self.key, partial(self._build, vocabulary), [source], cache)
            if entry.meta.get("read with") in ("any", fingerprint(vocabulary)):
                break
        self.holds_ids = entry.meta["ids"]
        self.keys, self.ends = (entry.array("documents", _DOCUMENT, name) for name in ("key", "end"))

    def _build(self, vocabulary: Vocabulary | None, draft: Path) -> dict[str, object]:
        omitted, end, holds_ids = Omissions(self.source.config.skip_broken), 0, False
        kinds = set[bool]()
        with (draft / "documents.bin").open("wb") as file:
            for value, _ in kept_documents(shown_documents(self.source, vocabulary, omitted, "reading")):
                digest = hashlib.blake2b(digest_size=8)
                for block in blocks_of(value):
                    holds_ids = not isinstance(block, str)
                    digest.update(block.astype("<u4").tobytes() if holds_ids else block.encode())
                    end += len(block)
                kinds.add(holds_ids)
                file.write(digest.digest() + end.to_bytes(8, "little"))
        if not end:
            raise refuse_empty(self.source, omitted)
        return {"ids": holds_ids, "read with": fingerprint(vocabulary) if any(kinds) else "any"}

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The numbers of the documents that have one of `keys`. A large corpus is searched only once."""

        def search(draft: Path) -> dict[str, object]:
            starts = range(0, len(self.keys), _STRETCH)
            found = [start + np.flatnonzero(np.isin(self.keys[start : start + _STRETCH], keys)) for start in starts]
            (draft / "found.bin").write_bytes(np.concatenate(found).astype("<i8").tobytes())
            return {}

        if len(self.keys) <= _STRETCH // 16:
            return np.flatnonzero(np.isin(self.keys[:], keys))
        name = fingerprint(self.key, hashlib.sha256(keys.tobytes()).hexdigest())
        return cached(self.cache / "surveys" / name, search, [self.source], self.cache).array("found", "<i8")[:]

    def split(self, holdouts: Holdouts) -> Split:
        """What is held out of this source, whichever source it was chosen from."""
        split, seen = Split(), set()
        keys = np.concatenate([holdouts.keys, np.array(list(map(int, holdouts.cuts)), np.uint64)])
        whole = set(holdouts.keys.tolist())
        for number in self.find(keys).tolist():
            key = self.keys.item(number)
            side = split.copies if key in seen else split.scored
            side[number] = 0 if key in whole else holdouts.cuts[str(key)]
            seen.add(key)
        return split

    def hold_out_end(self, holdouts: Holdouts, earlier: Iterable["Survey"]) -> None:
        """From a document's start if one is near, or else from inside one.

        It passes over the documents that `earlier` sources have too, since the run has been training on those.
        """
        total = self.ends.item(-1)
        size = holdouts.size(total, 2, MOST_IDS if self.holds_ids else MOST_CHARACTERS)
        if total - size < 2:
            raise too_little(self.source)
        inside = int(self.ends.searchsorted((total - size + 1,))[0])
        start, end = self._start(inside), self.ends.item(inside)
        first, border = min((inside, start), (inside + 1, end), key=lambda each: abs(total - size - each[1]))
        is_cut = border < 2 or abs(total - size - border) > size // 2
        whole = self.keys[inside + 1 if is_cut else first :]
        chosen = self._with_their_copies(whole[::-1], size * 3 // 2)
        shared = [other.keys.item(number) for other in earlier for number in other.find(chosen).tolist()]
        if len(own := np.setdiff1d(chosen, np.array(shared, np.uint64))):
            chosen = own
        holdouts.keys = np.union1d(holdouts.keys, chosen)
        if is_cut and np.isin(whole, chosen).all():
            # Where an earlier cut's document was edited, the margin keeps this one clear of what was trained on.
            margin = min(size // 10, (end - total + size) // 2) if holdouts.has_cut_before else 0
            holdouts.cuts[str(self.keys.item(inside))] = total - size - start + margin

    def _start(self, number: int) -> int:
        return self.ends.item(number - 1) if number else 0

    def _with_their_copies(self, keys: np.ndarray, room: int) -> np.ndarray:
        """As many of `keys`, in their order, as fit into `room` together with their copies; at least one."""
        numbers = self.find(keys)
        if len(numbers) == len(keys):
            return keys
        sizes: Counter[int] = Counter()
        for number in numbers.tolist():
            sizes[self.keys.item(number)] += self.ends.item(number) - self._start(number)
        chosen = fill_room({key: sizes[key] for key in keys.tolist()}, room)
        return np.array(chosen or [min(sizes, key=sizes.__getitem__)], np.uint64)

    def describe(self, split: Split) -> str:
        """Where the held-out part is, for someone who wants to make the same split."""
        number, start = min(split.scored.items())
        unit = "ids" if self.holds_ids else "characters"
        if len(self.ends) == 1:
            return f"all after the first {start:,} {unit}"
        parts = []
        if sorted(split.scored) == list(range(number, len(self.ends))):
            parts.append(f"from document {number + 1:,}")
            if start:
                parts.append(f"after {start:,} {unit}")
        if split.copies:
            parts.append(f"with {len(split.copies):,} more that repeat them and are left out")
        return ", ".join(parts)


def too_little(source: Source) -> UsageError:
    return UsageError(
        f"{source.flag}: {source.label} has too little distinct text to hold a part out. Give more text, "
        "or --data.validation, or --data.holdout 0."
    )
