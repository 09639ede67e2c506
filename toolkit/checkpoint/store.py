"""A folder of checkpoints, each of which is whole and verifiable or not there at all."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from toolkit import liveness
from toolkit.console import log
from toolkit.errors import UsageError
from toolkit.files import fingerprint, seal, sha256, sync, write_atomically
from toolkit.side_channels import cause_of

FORMAT = 2
MANIFEST = "manifest.json"
NAME = re.compile(r"step-\d{8,}")
_CHECKED_FORMAT = "checked_format"


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Manifest:
    step: int
    anchor: bool = False
    """Whether it is a rollback target. Timed and requested saves are not, so that they cannot change the run."""
    milestone: bool = False
    weights_only: bool = False
    best_step: int | None = None
    rollbacks: int = 0
    """How many the run had made when this was saved."""
    returns: list[int] = field(default_factory=list)
    """The step that each of them went back to."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    format: int = FORMAT
    ancestry: dict[str, int] = field(default_factory=dict)
    """For each launch in its history, how many saves that had made. It includes this one."""

    @property
    def name(self) -> str:
        return f"step-{self.step:08d}"

    def is_abandoned(self, returns: Sequence[int]) -> bool:
        """Whether a later rollback has undone it, given the step that each of the run's went back to."""
        return any(self.step > step for step in returns[self.rollbacks :])

    def to_json(self) -> str:
        """The checksum leaves out `format`, so that is repeated under it. Every later format must keep to both."""
        body = asdict(self)
        body[_CHECKED_FORMAT] = body.pop("format")
        return json.dumps({"format": self.format, **body, "checksum": fingerprint(body)}, indent=1)

    @classmethod
    def from_json(cls, text: bytes, where: str) -> "Manifest":
        """`where` is the path or URL of its folder."""
        try:
            body = json.loads(text)
            version = int(body.pop("format"))
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
            raise Damaged(f"{MANIFEST} is not readable") from None
        checksum = body.pop("checksum", None)
        is_intact = checksum == fingerprint(body) and body.pop(_CHECKED_FORMAT, 1) == version
        has_more_digits = len(str(version)) > len(str(FORMAT))  # Which no flipped bit can give it.
        if version > FORMAT and (is_intact or checksum is None or has_more_digits):
            raise UsageError(
                f"{where} has checkpoint format {version}, and this version of the toolkit reads up to format "
                f"{FORMAT}. Upgrade accelerate-toolkit."
            )
        if not is_intact:
            raise Damaged(f"{MANIFEST} does not match its checksum")
        manifest = cls(**body, format=version)
        # These names are deleted and written, and whoever can write a manifest can also give it a checksum.
        if outside := [name for name in manifest.files if name in ("", ".", "..") or re.search(r"[/\\]", name)]:
            raise Damaged(f"{MANIFEST} names {outside[0]!r}, which is outside its checkpoint")
        if not all(re.fullmatch(r"[\w-]+", launch) for launch in manifest.ancestry):
            raise Damaged(f"{MANIFEST} has an ancestry that is not readable")
        if NAME.fullmatch(folder := where.rpartition("/")[2]) and folder != manifest.name:
            raise Damaged(f"{MANIFEST} is that of step {manifest.step}")
        return manifest

    def without_optimizer(self) -> "Manifest":
        kept = {name: entry for name, entry in self.files.items() if not name.startswith("optimizer-")}
        return replace(self, weights_only=True, files=kept)


def all_returns(manifests: Iterable[Manifest], noted: Sequence[int]) -> Sequence[int]:
    """The step that each of a run's rollbacks went back to. Its checkpoints know them too, should the note be lost."""
    return max([noted, *(manifest.returns for manifest in manifests)], key=len)


def describe_file(path: Path) -> dict[str, Any]:
    """Flush a finished file to the disk, and return its entry in the manifest."""
    seal(path)
    return {"size": path.stat().st_size, "sha256": sha256(path)}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A file that this user may not read is not damaged, and an older checkpoint is no answer to it."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise Damaged(f"{path.name} is missing") from None
    except PermissionError:
        raise UsageError(f"{path} cannot be read: permission is denied. Give this user access to it.") from None
    except OSError as error:
        raise Damaged(f"{path.name} cannot be read: {cause_of(error)}") from None


def read_manifest(folder: Path) -> Manifest:
    with _reading(folder / MANIFEST):
        return Manifest.from_json((folder / MANIFEST).read_bytes(), str(folder))


def damage(folder: Path, prefix: str = "") -> str | None:
    """What is wrong with the manifest, or with the files that start with `prefix`, if anything."""
    try:
        files = read_manifest(folder).files
    except Damaged as error:
        return str(error)
    return damage_of_files(folder, sorted(each for each in files.items() if each[0].startswith(prefix)))


def damage_of_files(folder: Path, files: Iterable[tuple[str, dict[str, Any]]]) -> str | None:
    """Each is given with its entry in the manifest."""
    try:
        for name, entry in files:
            with _reading(folder / name):
                if (size := (folder / name).stat().st_size) != entry["size"]:
                    return f"{name} has {size:,} bytes of {entry['size']:,}"
                if sha256(folder / name) != entry["sha256"]:
                    return f"{name} does not match its checksum"
    except Damaged as error:
        return str(error)
    return None


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, step: int) -> Path:
        return self.root / Manifest(step).name

    def folders(self) -> list[Path]:
        """Oldest first, whole or not."""
        return sorted(path for path in self.root.glob("step-*") if NAME.fullmatch(path.name))

    def manifests(self) -> list[Manifest]:
        found = []
        for folder in self.folders():
            try:
                found.append(read_manifest(folder))
            except Damaged:
                continue  # Reported if a resume comes to need it; until then it is left alone.
        return found

    def draft(self, step: int) -> Path:
        return self.root / f".{Manifest(step).name}.partial"

    def commit(self, manifest: Manifest) -> Path:
        """Seal the draft with its manifest, and give it its name."""
        draft, path = self.draft(manifest.step), self.path(manifest.step)
        write_atomically(draft / MANIFEST, manifest.to_json())
        if path.exists():
            self.set_aside(path, "replaced")
        draft.rename(path)
        sync(self.root)
        return path

    def clear_drafts(self) -> None:
        """Finish what a killed run left half done."""
        for path in self.root.glob(".step-*.partial"):
            shutil.rmtree(path, ignore_errors=True)
        for path in self.root.glob(".step-*.pruned"):
            with suppress(OSError):  # The next launch tries again.
                self._empty(path, [] if damage(path, prefix=MANIFEST) else read_manifest(path).files)

    def remove(self, manifest: Manifest) -> None:
        """It may be called again after an error."""
        pruned = self.root / f".{manifest.name}.pruned"
        if pruned.exists():
            self._empty(pruned, manifest.files)
        if self.path(manifest.step).exists():
            # Renamed first, so that a kill does not leave what looks like a damaged checkpoint.
            self._empty(self.path(manifest.step).rename(pruned), manifest.files)

    def _empty(self, folder: Path, files: Iterable[str]) -> None:
        for name in (*files, MANIFEST):
            (folder / name).unlink(missing_ok=True)
            liveness.progress()
        for leftover in (*folder.glob("optimizer-*.safetensors"), *folder.glob("optimizer-index.json")):
            leftover.unlink()
        if any(folder.iterdir()):
            log.warning("A pruned checkpoint held other files too. They are in %s.", self.set_aside(folder, "kept"))
        else:
            folder.rmdir()

    def strip(self, manifest: Manifest) -> None:
        """Reduce a checkpoint to its weights."""
        folder, stripped = self.path(manifest.step), manifest.without_optimizer()
        write_atomically(folder / MANIFEST, stripped.to_json())
        for name in manifest.files.keys() - stripped.files.keys():
            (folder / name).unlink(missing_ok=True)

    def set_aside(self, folder: Path, why: str) -> Path:
        name = folder.name.strip(".").split(".")[0]
        names = (self.root / f"{name}.{why}{f'-{number}' if number > 1 else ''}" for number in count(1))
        return folder.rename(next(path for path in names if not path.exists()))


def named_checkpoint(given: str) -> Path:
    """The folder that a user gave as a checkpoint, if it is one."""
    path = Path(given).expanduser()
    if not (path / MANIFEST).exists():
        inside = Store(path / "checkpoints").folders() or Store(path).folders() or Store(path.parent).folders()
        hint = inside[-1] if inside else "RUN/checkpoints/step-00000100"
        raise UsageError(f"{given} is not a checkpoint: it has no {MANIFEST}. Give one step's folder, such as {hint}.")
    return path
