"""The token cache: built once for a content, tokenizer and settings, then memory-mapped."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import count, pairwise, takewhile
from pathlib import Path
from typing import Any

from toolkit.access import Access
from toolkit.console import log
from toolkit.data.config import ReadConfig
from toolkit.data.digests import shard_digests, verify_copy
from toolkit.data.entry import Entry, add_checksums, open_entry
from toolkit.data.readers.sources import Source
from toolkit.disks import disk_fault
from toolkit.drafts import drafting, publish, remove_abandoned
from toolkit.errors import TrainingError, UsageError
from toolkit.files import fingerprint

FORMAT = 2
MOST_MENDED = 3  # Times that one launch builds one entry again. A disk that goes on damaging it is broken.

Build = Callable[[Path], dict[str, Any]]
"""Fills a draft folder, and returns what to note about it."""


def cached(folder: Path, build: Build, sources: Sequence[Source], cache: Path) -> Entry:
    """What `build` makes from `sources`, if no one has. Ranks and jobs that come at once wait for the first.

    It is shared between users only where everyone may read those sources.
    """
    access = Access.to_all(source.access for source in sources)
    if not access.everyone:
        folder = folder.with_name(f"{folder.name}-{os.getuid()}")

    def verify_and_build(draft: Path) -> dict[str, Any]:
        for source in sources:
            verify_copy(source, cache)
        access.restrict(draft)
        return build(draft)

    builder = _Builder(folder, verify_and_build)
    entry = builder.entry()
    entry.remake = builder.remake
    return entry


@dataclass
class _Builder:
    """A damaged folder is built again under the next name, since a running job may have mapped its files."""

    folder: Path
    build: Build
    damaged: list[Entry] = field(default_factory=list)
    """The versions in which this process has met damage as it read them."""

    def entry(self) -> Entry:
        folder = self.folder
        remove_abandoned(folder.parent)
        try:
            while not (found := self._whole_version()):
                folder.parent.mkdir(parents=True, exist_ok=True)
                with drafting(folder, lambda: self._whole_version() is not None) as draft:
                    if draft and (found := self._built(draft)):
                        break
        except OSError as error:
            if not (fault := disk_fault(error, folder.parent)):
                raise
            state = "is damaged, and cannot be written again" if folder.exists() else "cannot be written"
            raise UsageError(
                f"The cache {folder} {state}: {fault.cause}. {fault.advice}, or choose another --data.cache_dir."
            ) from None
        return found

    def remake(self, damaged: Entry) -> Entry:
        """The same content again, for a run that is under way."""
        self.damaged.append(Entry(damaged.folder, damaged.meta))
        if len(self.damaged) > MOST_MENDED:
            raise TrainingError(
                f"The cache {self.folder} was damaged {len(self.damaged)} times in this launch, so its disk may be "
                "failing. Resume with another --data.cache_dir."
            )
        entry = self.entry()
        self._refuse_other_content(entry.meta)
        return entry

    def _refuse_other_content(self, meta: dict[str, Any]) -> None:
        if any(each.meta["content"] != meta["content"] for each in self.damaged):
            raise TrainingError(
                f"The cache {self.folder} is damaged, and its data now gives other tokens than when this launch began. "
                "Undo any change to the data, and run the same command to resume."
            )

    def _versions(self) -> Iterator[Path]:
        yield self.folder
        yield from (self.folder.with_name(f"{self.folder.name}.{number}") for number in count(1))

    def _usable(self, version: Path) -> Entry | None:
        return None if any(each.folder == version for each in self.damaged) else open_entry(version)

    def _whole_version(self) -> Entry | None:
        """The one after a gap counts too, since the user may have deleted a damaged one."""
        for version, following in pairwise(self._versions()):
            if entry := self._usable(version):
                return entry
            if not (version.exists() or following.exists()):
                break
        return None

    def _built(self, draft: Path) -> Entry | None:
        """None if the draft was deleted, as it is when this process has been stopped for long."""
        if there := [each.folder for each in self.damaged] or list(takewhile(Path.exists, self._versions())):
            message = "The cache in %s is damaged, and is built again. Delete it once no run uses it."
            log.warning(message, there[-1], extra={"from_any_rank": True})
        try:
            meta = add_checksums(draft, {"format": FORMAT, **self.build(draft)})
            self._refuse_other_content(meta)
            for version in self._versions():
                if all(each.folder != version for each in self.damaged) and publish(draft, version):
                    return _read_back(version)
                if entry := self._usable(version):
                    return entry
        except OSError:
            if draft.exists():
                raise
        return None


def _read_back(folder: Path) -> Entry:
    if entry := open_entry(folder):
        return entry
    raise UsageError(f"The cache {folder} does not read back as it was written. Choose another --data.cache_dir.")


def reading_settings(config: ReadConfig) -> dict[str, Any]:
    """Those that differ from the defaults, so that a setting added later leaves every key as it is."""
    usual = ReadConfig()
    names = [each.name for each in fields(ReadConfig) if each.name not in ("config", "split")]
    return {name: getattr(config, name) for name in names if getattr(config, name) != getattr(usual, name)}


def content_key(source: Source, cache: Path) -> str:
    return fingerprint(FORMAT, shard_digests(source, cache), reading_settings(source.config))
