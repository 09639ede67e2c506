"""What disks and people do to files."""

import random
from pathlib import Path

KINDS = ("flip", "zeros", "truncate", "empty", "delete")


def damage(path, kind="flip", seed=0):
    """Returns whether that changed anything."""
    path, rng = Path(path), random.Random(f"{Path(path).name} {seed}")
    before = path.read_bytes()
    if kind == "delete":
        path.unlink()
        return True
    if not before:
        return False
    after, at = bytearray(before), rng.randrange(len(before))
    if kind == "flip":
        after[at] ^= 1 << rng.randrange(8)
    elif kind == "zeros":
        after[at : at + 512] = bytes(len(after[at : at + 512]))
    else:
        del after[at if kind == "truncate" else 0 :]
    with path.open("r+b") as file:  # In place, as a mapping of it would see.
        file.write(after)
        file.truncate()
    return after != before


def files_in(folder):
    return sorted(path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
