"""A corpus's tokens in the cache."""

import hashlib
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from toolkit import liveness
from toolkit.data.cache import cached, content_key
from toolkit.data.entry import Entry, StoredArray
from toolkit.data.holdout import Sample
from toolkit.data.ids import Chunk, has_marks, kept
from toolkit.data.readers.records import Omissions
from toolkit.data.readers.sources import Source
from toolkit.data.text.encoder import Encoder, Part, batched
from toolkit.data.text.packing import Span
from toolkit.data.text.survey import Split, kept_documents, refuse_empty, shown_documents, too_little
from toolkit.files import fingerprint

T = TypeVar("T")
U = TypeVar("U")

_PASSAGE = range(32, 10_000)  # Bytes. A shorter one recurs by nature, and a longer one is cut wherever a part ends.


class Tokens:
    """One side of a source, `train` or `held`, with its documents end to end."""

    def __init__(self, entry: Entry, side: str = "train") -> None:
        self._entry, self._side, self._own = entry, side, entry.meta[side]
        self.size: int = self._own["tokens"]
        self.digest: str = self._own["digest"]
        self.has_marks: bool = entry.meta["marked"]
        """Whether the source has tokens that are not trained on."""
        self.omitted = Omissions.from_dict(entry.meta)
        self.ids: StoredArray = entry.array(f"{side}-tokens", self._own["dtype"])
        self.starts: StoredArray = entry.array(f"{side}-starts", "<i8")

    def held(self) -> "Tokens":
        return Tokens(self._entry, "held")

    def span(self) -> Span:
        return Span(self, 0, self.size)

    def sample(self, kind: str) -> Sample:
        """Of the keys of its `records` or its `passages`."""
        return Sample(self._entry.array(f"{self._side}-{kind}", "<u8")[:].copy(), self._own["bounds"][kind])


def tokenized(source: Source, encoder: Encoder, cache: Path, split: Split, in_place: bool = False) -> Tokens:
    """With `in_place`, the tokens that are left out keep their places, and rows drop them as they are cut."""
    reading = encoder.cache_key, encoder.vocabulary, in_place
    key = fingerprint(content_key(source, cache), reading, split.scored, split.copies)
    build = partial(_build, source, encoder, split, in_place)
    return Tokens(cached(cache / "tokens" / key, build, [source], cache))


def text_keys(parts: Iterable[Part], bound: int = 2**64) -> dict[str, np.ndarray]:
    """Keys of the whole documents and of the sentences, by which text is recognised later. None is above `bound`."""
    records, passages = [], []
    for body, first, last, _ in parts:
        data = body.encode() if isinstance(body, str) else kept(body).astype("<u4").tobytes()
        if first and last:
            records.append(data)
        if isinstance(body, str):
            pieces = data.replace(b". ", b"\n").replace("。".encode(), b"\n").split(b"\n")
            passages += [piece for piece in pieces if len(piece) in _PASSAGE]

    def keys(pieces: list[bytes]) -> np.ndarray:
        tops = zip(map(zlib.crc32, pieces), pieces, strict=True)
        return np.array([top << 32 | zlib.adler32(piece) for top, piece in tops if top << 32 < bound], np.uint64)

    return {"records": keys(records), "passages": keys(passages)}


class _Writer:
    def __init__(self, draft: Path, side: str, dtype: str, stack: ExitStack) -> None:
        self.draft, self.side, self.dtype, self.stack = draft, side, dtype, stack
        self.files = [stack.enter_context((draft / f"{side}-{kind}.bin").open("wb")) for kind in ("tokens", "starts")]
        self.digests, self.tokens, self.documents = (hashlib.sha256(), hashlib.sha256()), 0, 0
        self.samples = {"records": Sample(), "passages": Sample()}

    def write(self, parts: list[Part], chunk: Chunk) -> None:
        if self.dtype == "<u2" and has_marks(chunk.ids):
            self._widen()
        arrays = chunk.ids.astype(self.dtype), (chunk.starts + self.tokens).astype("<i8")
        for file, digest, values in zip(self.files, self.digests, arrays, strict=True):
            file.write(values.data)
            digest.update(values.data)
        self.tokens += len(chunk.ids)
        self.documents += len(chunk.starts)
        for kind, keys in text_keys(parts, max(sample.bound for sample in self.samples.values())).items():
            self.samples[kind].add(keys)

    def _widen(self) -> None:
        """Make room for marks in what is written so far."""
        self.files[0].close()
        path = Path(self.files[0].name)
        narrow = path.rename(path.with_suffix(".narrow"))
        self.dtype, self.files[0] = "<u4", self.stack.enter_context(path.open("wb"))
        self.digests = hashlib.sha256(), self.digests[1]
        with narrow.open("rb") as file:
            for data in iter(lambda: file.read(2**22), b""):
                wide = np.frombuffer(data, "<u2").astype("<u4")
                self.files[0].write(wide.data)
                self.digests[0].update(wide.data)
                liveness.progress()
        narrow.unlink()

    def finish(self) -> dict[str, Any]:
        for kind, sample in self.samples.items():
            (self.draft / f"{self.side}-{kind}.bin").write_bytes(sample.keys.astype("<u8").tobytes())
        # A resume compares the tokens themselves, which outlast a new format of file or version of the tokenizer.
        digest = fingerprint([digest.hexdigest() for digest in self.digests])[:12]
        bounds = {kind: sample.bound for kind, sample in self.samples.items()}
        counts = {"tokens": self.tokens, "documents": self.documents}
        return {**counts, "dtype": self.dtype, "digest": digest, "bounds": bounds}


def _build(source: Source, encoder: Encoder, split: Split, in_place: bool, draft: Path) -> dict[str, Any]:
    omitted, is_marked = Omissions(source.config.skip_broken), False

    def note_marks() -> None:
        nonlocal is_marked
        is_marked = True

    def batches() -> Iterator[tuple[str, list[Part]]]:
        found = shown_documents(source, encoder.vocabulary, omitted, "tokenizing")
        if not in_place:
            found = kept_documents(found, note_marks)
        for is_held, run in groupby(split.apply(found), key=lambda each: each[1]):
            for parts in batched(encoder.parts(document for document, _ in run)):
                yield "held" if is_held else "train", parts

    def encode(batch: tuple[str, list[Part]]) -> tuple[str, list[Part], Chunk]:
        side, parts = batch
        chunk = encoder.encode(parts)
        if has_marks(chunk.ids):
            note_marks()
        return side, parts, chunk if in_place else chunk.kept()

    dtype = np.dtype(encoder.vocabulary.dtype).str
    with ExitStack() as stack:
        writers = {side: _Writer(draft, side, dtype, stack) for side in ("train", "held")}
        for side, parts, chunk in overlapped(encode, batches()):
            writers[side].write(parts, chunk)
            liveness.progress()
    empty = [side for side, writer in writers.items() if writer.tokens == writer.documents]
    if split.scored and empty:
        raise too_little(source)
    if "train" in empty:
        raise refuse_empty(source, omitted)
    sides = {side: writer.finish() for side, writer in writers.items()}
    return {"marked": is_marked, **sides, **omitted.to_dict()}


def overlapped(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, two items at a time: the tokenizer's own threads work on one while Python reads or converts another."""
    with ThreadPoolExecutor(2, "tokenize") as pool:
        waiting: deque[Future[U]] = deque()
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
