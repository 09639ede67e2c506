"""What a run records of its launches: enough to recognise it, carry it on and repeat it."""

import json
import platform
import tokenize
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from toolkit import migration
from toolkit.access import Access, make_folder
from toolkit.checkpoint.saved import Saved
from toolkit.checkpoint.store import damage
from toolkit.console import warn_once
from toolkit.experiment.code import Code
from toolkit.experiment.folder import RunFolder
from toolkit.files import write_atomically
from toolkit.settings import CHANGED_MARK, CONFIG_FORMAT, CONFIG_HEADER, Settings
from toolkit.urls import without_secrets
from toolkit.yaml_text import dump_yaml, parse_yaml, untyped

_PACKAGES = ("accelerate-toolkit", "torch", "accelerate", "transformers", "tokenizers", "datasets", "peft", "numpy")


@dataclass
class LaunchRecord:
    """Settings are by dotted name."""

    step: int
    """The step that it began after."""
    settings: dict[str, Any]
    """As the Trainer had them."""
    given: dict[str, Any]
    """Those that this command or an earlier one named."""
    asked: dict[str, Any] | None = None
    """What the others were before the recipe or the Trainer changed them. None where that is not known."""
    code: Code | None = None
    place: str | None = None
    """The absolute path of the run's folder."""
    versions: dict[str, str] = field(default_factory=dict)
    changed: bool = False
    """Whether it trained otherwise than the launch before."""

    def was_in(self, output_dir: str | None) -> bool:
        return bool(output_dir) and absolute(output_dir) == (self.place or absolute(self.settings["output_dir"]))

    def value(self, name: str) -> Any:
        """What a resume inherits. A recipe that scales a value will scale it again, so it gets the unscaled one."""
        asked = (self.asked or {}).get(name)
        return self.settings[name] if asked in (None, "auto") else asked


@dataclass
class Record:
    id: str
    launches: list[LaunchRecord]
    tracking: dict[str, str] = field(default_factory=dict)
    """The `id` that trackers know it by, and its `project` there unless one is given."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Record":
        return cls(values["id"], [LaunchRecord(**launch) for launch in values["launches"]], values.get("tracking", {}))

    @property
    def origin(self) -> tuple[str | None, bool]:
        """The checkpoint that the run branched from, if any, and whether it took only the weights."""
        first = self.launches[0].settings
        return first["checkpoint.resume"], first["checkpoint.weights_only"]


def absolute(folder: str | None) -> str:
    return str(Path(folder or "").expanduser().resolve())


@cache
def library_versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found


def as_stored(value: Any) -> Any:
    """A value as it comes back from a record."""
    return json.loads(json.dumps(value))


def state_of(checkpoint: Path) -> dict[str, Any] | None:
    """None for a damaged one, which the resume will report."""
    return None if damage(checkpoint, prefix="state") else Saved(checkpoint).state


def newest_state(folder: RunFolder) -> dict[str, Any] | None:
    return next(filter(None, map(state_of, reversed(folder.store.folders()))), None)


def noted_record(folder: RunFolder) -> Record | None:
    noted = folder.read("record")
    return Record.from_dict(noted) if noted else None


def read_record(folder: RunFolder) -> Record | None:
    """The folder's record, or the copy in a checkpoint. Failing both, its config.yaml may still tell of one launch."""
    if noted := noted_record(folder):
        return noted
    if folder.has("record") and (state := newest_state(folder)):
        return Record.from_dict(state["record"])
    try:
        if not (folder.is_run() and folder.wrote_config()):
            return None
        migrated = migration.record_of_config(untyped(parse_yaml(folder.config.read_bytes(), written=True)))
    except (ValueError, KeyError, TypeError, AttributeError, OSError):
        return None
    if migrated and folder.has("record"):
        warn_once(f"The run's settings are taken from {folder.config}, which has no checksum. Look them over.")
    return Record.from_dict(migrated) if migrated else None


def write_record(folder: RunFolder, record: Record, config: str, recipe: Sequence[Path]) -> None:
    """Store the record, and for people the `config_text`, versions and recipe of its last launch."""
    launch, number = record.launches[-1], len(record.launches)
    folder.write("record", asdict(record))
    place = folder.path / "launches" / f"{number:03d}-after-step-{launch.step}"
    access, files = Access.to_all(map(Access.of, recipe)), {}
    for path in recipe:
        with tokenize.open(path) as file:
            files[path.name] = without_secrets(file.read())
    files |= {"config.yaml": config, "versions.yaml": dump_yaml(launch.versions)}

    def write_launch() -> None:
        make_folder(place, access)
        for name, text in files.items():
            write_atomically(place / name, text)

    folder.keep_trying(place.name, write_launch)


def config_text(config: Settings) -> str:
    return f"{CONFIG_HEADER} {CONFIG_FORMAT}\n{dump_yaml(config.to_dict())}"


def with_changes_noted(config: str, record: Record) -> str:
    """A `config_text` that says so, where the run has not always had these settings."""
    steps = [str(launch.step) for launch in record.launches if launch.changed]
    if not steps:
        return config
    header, _, settings = config.partition("\n")
    changes = f"{CHANGED_MARK} (after step {', '.join(steps)}), so this file alone does not repeat it."
    return "\n".join([header, changes, "# launches/ has the settings and the recipe of each launch.", settings])
