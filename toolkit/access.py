"""Who may read some data, so that what is made from it is no more open than it is."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


def take_access(path: Path, like: Path) -> None:
    """Give `path` the group and the mode of `like`, if that exists. Failing the group, the group gets no access."""
    with suppress(FileNotFoundError):
        known, allowed = like.stat(), 0o7777
        try:
            os.chown(path, -1, known.st_gid)
        except PermissionError:
            allowed = 0o5707
        path.chmod(known.st_mode & allowed)


def make_folder(path: Path, access: "Access") -> None:
    """Make a folder, if it is not there, that no one can enter who lacks `access`."""
    if not path.is_dir():
        path.mkdir(parents=True, exist_ok=True)
        access.restrict(path)


@dataclass(frozen=True)
class Access:
    """Who, besides this user, may read some data, and so what is made from it."""

    everyone: bool = True
    group: int | None = None

    @classmethod
    def of(cls, file: Path) -> "Access":
        """Reading a file takes a way through every folder above it."""
        file = file.resolve()
        needs = [(file.stat(), 0o004), *((folder.stat(), 0o001) for folder in file.parents)]
        closed = [(stat, bit) for stat, bit in needs if not stat.st_mode & bit]
        groups = {stat.st_gid if stat.st_mode & (bit << 3) else None for stat, bit in closed}
        return cls(not closed, groups.pop() if len(groups) == 1 else None)

    @classmethod
    def to_all(cls, parts: Iterable["Access"]) -> "Access":
        limits = {part for part in parts if not part.everyone}
        return PRIVATE if len(limits) > 1 else next(iter(limits), cls())

    def restrict(self, folder: Path) -> None:
        if not self.everyone:
            stat = folder.stat()
            folder.chmod(stat.st_mode & (0o7770 if stat.st_gid == self.group else 0o7700))


PRIVATE = Access(everyone=False)
