"""A run's folder: what is in it, and the notes that outlive its processes."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from toolkit.checkpoint.store import Store
from toolkit.console import warn_once
from toolkit.errors import UsageError
from toolkit.experiment import notes
from toolkit.experiment.heartbeat import Heartbeat
from toolkit.experiment.metrics_file import find_record
from toolkit.files import write_atomically
from toolkit.settings import CONFIG_HEADER
from toolkit.side_channels import SideChannel, cause_of

# What a run writes in its folder. The first kind could replace someone else's files, and the second only adds.
_REPLACED = ("config.yaml", "metrics.jsonl", "checkpoints", "model", "launches", "predictions")
OWN_NAMES = (*_REPLACED, "exports", "logs", "tensorboard", "dumps", "profile", ".toolkit")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.private = self.path / ".toolkit"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model"
        self.store = Store(self.path / "checkpoints")
        self.heartbeat = Heartbeat(self.private / "heartbeat.json")
        self.refused = False
        """Set by a launch that is refused while it holds the folder. A folder that was no run's is then put back."""
        self._channel = SideChannel("Writing the run's .toolkit/ files", "file")
        self._unwritten: dict[str, Callable[[], object]] = {}
        self._unwritten_notes: dict[str, str | None] = {}

    def _path_of(self, note: str) -> Path:
        return self.private / f"{note}.json"

    def read(self, note: str, default: Any = None) -> Any:
        """A note that is damaged or cannot be read counts as absent, with a message."""
        path, content = self._path_of(note), b""
        if note in self._unwritten:
            text = self._unwritten_notes[note]
            return default if text is None else notes.decode(note, text.encode())
        try:
            return notes.decode(note, content := path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            warn_once(f"{path} is ignored, since it cannot be read: {cause_of(error)}.")
        except ValueError:
            warn_once(f"{path} is damaged, and is ignored.", about=(path.absolute(), hash(content)))
        return default

    def has(self, note: str) -> bool:
        """Whole or damaged."""
        if note in self._unwritten:
            return self._unwritten_notes[note] is not None
        return os.path.exists(self._path_of(note))  # noqa: PTH110 (Path's raises at a disk's error.)

    def write(self, note: str, value: Any, in_place: bool = False) -> None:
        """Never fails: see `keep_trying`.

        With `in_place`, a disk that has no room for a new file has the old one overwritten, which a kill could damage.
        """
        path, text = self._path_of(note), notes.encode(value)

        def write() -> None:
            try:
                write_atomically(path, text)
            except OSError:
                if not (in_place and path.exists()):
                    raise
                with path.open("r+b") as file:
                    file.truncate(file.write(text.encode()))

        self._unwritten_notes[note] = text
        self.keep_trying(note, write)

    def erase(self, note: str) -> None:
        if self.has(note):
            self._unwritten_notes[note] = None
            self.keep_trying(note, lambda: self._path_of(note).unlink(missing_ok=True))

    def keep_trying(self, name: str, write: Callable[[], object]) -> None:
        """Write a file that the run can do without. One that fails is tried again with each later one."""
        self._unwritten[name] = write
        self.flush()

    def flush(self) -> None:
        if self._unwritten:
            self._channel.attempt(self._write_all, now=True)
        self._channel.waiting = len(self._unwritten)

    def drop_unwritten(self) -> None:
        self._unwritten.clear()
        self._channel.waiting = 0

    def _write_all(self) -> None:
        errors = []
        for name, write in list(self._unwritten.items()):
            try:
                write()
                del self._unwritten[name]
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def request(self, note: str, value: int) -> None:
        """Ask something of the run, from outside."""
        try:
            write_atomically(self._path_of(note), json.dumps(value))
        except OSError as error:
            raise UsageError(
                f"The request cannot be left in {self.path}: {cause_of(error)}. SIGTERM also makes a run save and stop."
            ) from None

    def is_run(self) -> bool:
        return self.private.is_dir() or bool(self.store.manifests())

    def has_trained(self) -> bool:
        if not self.is_run():
            return False
        return bool(self.store.folders()) or self.has("exported") or "train/loss" in find_record(self.metrics)[0]

    def wrote_config(self) -> bool:
        """Damaged or not: a byte or two of its first line may be wrong, or the file emptied or zeroed."""
        if not self.config.is_file():
            return False
        header = CONFIG_HEADER.encode()
        start = self.config.read_bytes()[: len(header)]
        agreeing = sum(ours == found for ours, found in zip(header, start, strict=False))
        return agreeing >= len(header) - 2 or not start.strip(b"\0")

    def refuse_foreign_files(self) -> None:
        """A run replaces only what a run wrote."""
        if self.is_run():
            taken = ["config.yaml"] if self.config.exists() and not self.wrote_config() else []
        else:
            taken = [name for name in _REPLACED if _used(self.path / name)]
            taken += ["a model's config.json"] if holds_model(self.path) else []
        if taken:
            raise UsageError(
                f"{self.path} already holds {', '.join(taken)}, which no run of this toolkit wrote there. "
                "Nothing was changed. Choose another --output_dir."
            )


def _used(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


def holds_model(path: Path) -> bool:
    return (path / "config.json").is_file() and any(
        each.suffix in (".safetensors", ".bin") for each in path.glob("*model*")
    )
