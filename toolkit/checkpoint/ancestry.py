"""Which checkpoints belong to this disk's history, as a version vector of the saves of each launch."""

import re
import secrets
import threading
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

from toolkit.checkpoint.store import Manifest, Store

Saves = dict[str, int]
"""For each launch, how many saves it had made. A rollback takes none away."""

_UNNAMED = "0"
_MARK = re.compile(r"(.+)\.(\d+)")


def saves_of(manifests: Iterable[Manifest]) -> Saves:
    """Those that name no ancestry count as one launch's, in the order that a run would save them."""
    return _merged(each.ancestry or {_UNNAMED: each.rollbacks * 10**12 + each.step + 1} for each in manifests)


def _merged(vectors: Iterable[Saves]) -> Saves:
    merged: Saves = {}
    for saves in vectors:
        for launch, number in saves.items():
            merged[launch] = max(number, merged.get(launch, 0))
    return merged


def beyond(saves: Saves, other: Saves) -> list[str]:
    """The launches that have a save in `saves` which `other` lacks."""
    return [launch for launch, number in saves.items() if number > other.get(launch, 0)]


class Ancestry:
    """The saves that this disk has made or carried on from. For the main process, from any thread."""

    def __init__(self, store: Store) -> None:
        self.launch = f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(3)}"
        self.saves: Saves = {}
        self._store, self._lock = store, threading.Lock()
        self._marks = store.root.parent / ".toolkit" / "uploaded"

    def read(self) -> None:
        """Learn what is on the disk now."""
        self._add(saves_of(self._store.manifests()), *self._marked())

    def _add(self, *vectors: Saves) -> None:
        with self._lock:
            self.saves = _merged([self.saves, *vectors])

    def count_save(self) -> Saves:
        """Returns the ancestry of the new checkpoint."""
        self._add({self.launch: self.saves.get(self.launch, 0) + 1})
        return self.saves

    def includes(self, manifest: Manifest) -> bool:
        return not beyond(saves_of([manifest]), self.saves)

    def adopt(self, manifests: Iterable[Manifest]) -> None:
        """Know these uploads as this history's, even if their manifests on this disk are damaged later.

        Each mark is the name of an empty file, which has no bit to flip.
        """
        saves, marked = saves_of(manifests), _merged(self._marked())
        self._add(saves)
        with suppress(OSError):  # Without a mark, the upload is at worst left alone as another history's.
            for launch in beyond(saves, marked):
                self._marks.mkdir(parents=True, exist_ok=True)
                (self._marks / f"{launch}.{saves[launch]}").touch()
                (self._marks / f"{launch}.{marked.get(launch, 0)}").unlink(missing_ok=True)

    def _marked(self) -> list[Saves]:
        with suppress(OSError):
            matches = [_MARK.fullmatch(path.name) for path in self._marks.iterdir()]
            return [{match[1]: int(match[2])} for match in matches if match]
        return []
