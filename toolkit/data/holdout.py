"""What a run holds out, and a memory of what it has trained on, so that the two stay apart when its data changes."""

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import numpy as np

from toolkit import migration
from toolkit.console import log
from toolkit.data.config import DataConfig
from toolkit.errors import UsageError

FRACTION = 0.05
SAMPLE = 2**17
NO_KEYS = np.empty(0, np.uint64)
_EVERY_KEY = 2**64 - 1
NATURAL = 0.01  # The share of passages that unrelated texts may have in common.


def key_of(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), "little")


def key_of_ids(ids: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(ids.astype("<i4").tobytes(), digest_size=8).digest(), "little")


def fill_room(sizes: Mapping[int, int], room: int) -> list[int]:
    """The keys to hold out: each in turn, if it still fits. Its size counts all its copies."""
    chosen = []
    for key, size in sizes.items():
        if size <= room:
            chosen.append(key)
            room -= size
    return chosen


def _packed(keys: np.ndarray) -> str:
    return base64.b64encode(keys.astype("<u8").tobytes()).decode()


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")


@dataclass
class Sample:
    """Those of a set of keys that are below `bound`. Keys are hashes, so this is a random sample of bounded size."""

    keys: np.ndarray = field(default_factory=NO_KEYS.copy)
    bound: int = _EVERY_KEY

    def add(self, keys: np.ndarray, bound: int = _EVERY_KEY) -> None:
        self.bound = min(self.bound, bound)
        self.keys = np.union1d(self.covered(self.keys), self.covered(keys))
        if len(self.keys) > SAMPLE:
            self.keys, self.bound = self.keys[:SAMPLE], int(self.keys[SAMPLE])

    def covered(self, keys: np.ndarray) -> np.ndarray:
        """The keys of which it can tell whether the set has them."""
        return keys[keys < np.uint64(self.bound)]

    def share_of(self, keys: np.ndarray) -> float:
        return float(np.isin(covered, self.keys).mean()) if len(covered := self.covered(keys)) else 0.0

    def surely_lacks(self, keys: np.ndarray) -> np.ndarray:
        return (keys < np.uint64(self.bound)) & ~np.isin(keys, self.keys)


class Choice(NamedTuple):
    """A held-out part that no earlier launch chose."""

    label: str
    records: np.ndarray
    """The keys of its whole examples or documents, as the trained ones are remembered."""
    passages: np.ndarray | None = None
    """Of a text, those of its sentences."""
    neighbours: np.ndarray = NO_KEYS
    """Those of the rest of its source."""


class Head(TypedDict):
    """A stream's held-out start."""

    cut: int
    """The token at which it ends."""
    size: int
    """Part of the stream's identity."""
    digest: str


class Holdouts:
    """The state is plain data, which each checkpoint keeps."""

    def __init__(self, config: DataConfig, stored: Mapping[str, Any] | None) -> None:
        stored = stored or {}
        self.fraction = config.holdout
        self.wanted = config.validation is None and config.holdout != 0
        self.before = _trained(stored)
        self.trained, self.choices = Sample(), list[Choice]()
        kept = stored if stored.get("fraction", self.fraction) == self.fraction or not self.wanted else {}
        self.keys = _unpacked(kept.get("keys", ""))
        """Of the examples and documents that are held out whole, with all their copies."""
        self.cuts: dict[str, int] = dict(kept.get("cuts", {}))
        """By a document's key, the character or id that its held-out end starts at."""
        self.has_cut_before = bool(self.cuts)
        self.heads: list[Head] = list(kept.get("heads", []))
        """The held-out starts of streams."""
        self.head_keys = _unpacked(kept.get("head keys", ""))
        """Of the whole documents in those, by their signed ids. They outlast a stream that a branch drops."""
        self.places: dict[str, int | None] = dict(kept.get("places", {}))
        """By the digest of a source that is divided by place and not by content, how much of it is trained on."""
        self.aliases: dict[str, str] = dict(stored.get("aliases", {}))
        """By a source's digest, the one that the run knows it by."""
        self._unconfirmed: list[str] = kept.get("unconfirmed", [])

    def size(self, total: int, least: int, most: int) -> int:
        """How much of a source to hold out. `most` bounds only the default."""
        size = round(total * self.fraction) if self.fraction else min(round(total * FRACTION), most)
        return max(least, size)

    def known_as(self, digest: str) -> str:
        """A source's digest in the run's identity."""
        return self.aliases.get(digest, digest)

    def is_placed(self, digest: str) -> bool:
        return digest in self.places or migration.ANY_SOURCE in self.places

    def confirm(self, index: int, label: str, digest: str, size: int) -> None:
        """Take a source that a corrected reader has read for the stored one in its place, if it has as many rows."""
        known = self._unconfirmed[index] if index < len(self._unconfirmed) else None
        if known and digest not in self.places and self.places[known] == size:
            self.places[digest], self.aliases[digest] = size, known
            say_misread(label)

    def alias(self, label: str, digest: str, known: str) -> None:
        """Take a corrected source for the one that the run knows by another digest."""
        if known in self._unconfirmed:
            say_misread(label)
        self.aliases[digest] = known

    def decide(self, before: Mapping[str, Any], other_data: bool) -> dict[str, Any]:
        """The state to store, once the choices are known to be free of what was trained on `before`."""
        trained = _trained(before)
        if other_data:
            for choice in self.choices:
                _refuse_trained(choice, trained)
        trained.add(self.trained.keys, self.trained.bound)
        state = {
            "fraction": self.fraction,
            "aliases": self.aliases,
            "trained": _packed(trained.keys),
            "bound": trained.bound,
        }
        if not self.wanted:  # What was held out is now trained on.
            return state
        state |= {"head keys": _packed(self.head_keys)} if len(self.head_keys) else {}
        places = {digest: size for digest, size in self.places.items() if size is not None}
        return state | {"keys": _packed(self.keys), "cuts": self.cuts, "heads": self.heads, "places": places}


def say_misread(label: str, more: str = "") -> None:
    log.info(
        "Some rows of %s were misread by an earlier version, and are now right. The run goes on from the same row.%s",
        label,
        more,
    )


def _trained(stored: Mapping[str, Any]) -> Sample:
    return Sample(_unpacked(stored.get("trained", "")), stored.get("bound", _EVERY_KEY))


def _refuse_trained(choice: Choice, trained: Sample) -> None:
    if choice.passages is None:
        seen = trained.share_of(choice.records) > 0
        unknown = not trained.surely_lacks(choice.records).all()
    else:
        seen = trained.share_of(choice.records) > 0 or trained.share_of(choice.passages) > NATURAL
        own = np.concatenate([choice.records, choice.passages])
        is_partial = trained.bound < _EVERY_KEY and len(trained.covered(own)) < 1 / NATURAL
        unknown = not trained.bound or (len(trained.keys) > 0 and not len(own))
        unknown = unknown or (is_partial and trained.share_of(choice.neighbours) > NATURAL)
    if seen or unknown:
        raise UsageError(
            f"These weights {'were' if seen else 'may have been'} trained on the part of {choice.label} that would now "
            "be held out, which would inflate its scores. Give --data.validation, or --data.holdout 0."
        )
