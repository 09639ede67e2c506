"""The stored run that a launch goes on from. It is read first, before any data or model."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, NamedTuple

from toolkit import migration
from toolkit.checkpoint.client import StoreError
from toolkit.checkpoint.finder import unlisted
from toolkit.checkpoint.remote import Listing, Remote
from toolkit.checkpoint.store import Manifest, all_returns
from toolkit.console import log
from toolkit.core.config import TrainConfig
from toolkit.distributed.agreement import refuse_other_settings
from toolkit.distributed.world import join
from toolkit.errors import UsageError
from toolkit.experiment.code import meaning_of
from toolkit.experiment.command import Command, same
from toolkit.experiment.effects import Effects
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.record import LaunchRecord, Record, as_stored, newest_state, noted_record, read_record, state_of
from toolkit.files import fingerprint
from toolkit.paths import respelt
from toolkit.settings import S, copied, flat
from toolkit.urls import lacks_secret

COMMITS = "commits"
"""The name of a decision."""


class UncheckedUpload(NamedTuple):
    """The store did not answer, so whose run it holds must be asked once it does."""

    cause: str
    record: Record | None


@dataclass
class StoredRun:
    """What a launch knows before its recipe runs."""

    command: Command
    output_dir: str | None
    inherited: dict[str, Any] = field(default_factory=dict)
    decisions: dict[str, Any] = field(default_factory=dict)
    """What was decided for the weights that it starts from, such as the tokenizer and the held-out rows."""
    has_weights: bool = False
    """Whether the weights will come from a checkpoint or an export."""
    asked: dict[str, Any] = field(default_factory=dict)
    """All settings, as the recipe received them."""
    previous: dict[str, Any] = field(default_factory=dict)
    """The settings of the launch that it goes on from."""
    kept: dict[str, Any] = field(default_factory=dict)
    """Those of them that stay, although the command would displace them in a new run."""
    effects: Effects | None = None
    """For a recipe, what refuses the flags that have no effect."""
    unchecked_upload: UncheckedUpload | None = None

    @cached_property
    def commits(self) -> dict[str, str]:
        """Of each repository on the Hub, by `name@revision`: the stored run's, and those that this launch adds."""
        return dict(self.decisions.get(COMMITS, {}))

    @property
    def settled(self) -> dict[str, Any]:
        """What the run made of the settings that are given as `auto`."""
        return {name: value for name, value in self.inherited.items() if self.command[name] == "auto"}

    @property
    def code_digest(self) -> str:
        """Of the recipe's code, comments aside."""
        return fingerprint(meaning_of(self.command.code))

    def as_before(self, config: S) -> S:
        """With the run's own spelling of each path, so that another spelling changes nothing that it has recorded."""
        changes = dict(self.kept)
        for name in self.previous.keys() & self.command.given.keys() - {"output_dir"}:
            value = reduce(getattr, name.split("."), config)  # With its secrets and objects, unlike the command's.
            if isinstance(value, str | list | dict) and self.command[name] != self.previous[name]:
                changes.setdefault(name, respelt(name, value, self.previous[name]))
        return copied(config, changes)


_current: ContextVar[StoredRun | None] = ContextVar("stored", default=None)


@contextmanager
def launching(stored: StoredRun) -> Iterator[None]:
    token = _current.set(stored)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> StoredRun | None:
    """That of the recipe which is running, if one is."""
    return _current.get()


def effects() -> Effects | None:
    stored = current()
    return stored.effects if stored else None


def decision(name: str) -> Any:
    stored = current()
    return stored.decisions.get(name) if stored else None


def inherit_stored_settings(config: TrainConfig) -> tuple[TrainConfig, StoredRun]:
    """A Trainer's own copy of its config, filled from the stored run unless `launch` has done that.

    Only the run's record is read here. Its weights are loaded when the loop begins.
    """
    config, world = copied(config), join(config.parallel.timeout)
    refuse_other_settings(world, flat(config))
    if (stored := current()) and stored.output_dir == config.output_dir:
        return config, stored
    stored = world.on_main(lambda: read_stored(Command.of(config), config.output_dir, config.checkpoint.upload))
    config = stored.as_before(copied(config, stored.inherited))
    stored.asked = as_stored(flat(config))
    return config, stored


def read_stored(command: Command, output_dir: str | None, upload: str | None) -> StoredRun:
    """From the run's folder, its upload, or the checkpoint that it branches from. Nothing is written."""
    stored, resume = StoredRun(command, output_dir), command["checkpoint.resume"]
    record = None
    if output_dir and not (resume and command["eval.only"]):
        record = _read_own(stored, RunFolder(output_dir), upload)
    source = state_of(Path(resume).expanduser()) if resume and not stored.has_weights else None
    if source:
        stored.decisions, stored.has_weights = source["decisions"], True
    if record:
        _inherit(stored, record.launches[-1])
        stored.previous["checkpoint.resume"] = record.origin[0]
        if stored.inherited.get("checkpoint.upload") and not record.launches[-1].was_in(output_dir):
            # A copy would prune the checkpoints that the original has uploaded.
            log.info("This run was copied or moved, so it uploads only where --checkpoint.upload is given again.")
            del stored.inherited["checkpoint.upload"]
    elif source and not command["checkpoint.weights_only"]:
        _inherit(stored, Record.from_dict(source["record"]).launches[-1])
        for name in ("checkpoint.upload", "log.name"):  # A branch is a run of its own.
            stored.inherited.pop(name, None)
    trains = not (command["eval.only"] or command["dry_run"])
    if not trains and lacks_secret(stored.inherited.get("checkpoint.upload") or ""):
        del stored.inherited["checkpoint.upload"]
    return stored


def _inherit(stored: StoredRun, launch: LaunchRecord) -> None:
    stored.inherited, stored.kept = stored.command.inherited(launch), stored.command.kept(launch)
    stored.previous = {name: launch.value(name) for name in launch.settings}
    if stored.kept:
        log.info("The stored run keeps its %s. In a new run, these flags would override that.", ", ".join(stored.kept))


def _read_own(stored: StoredRun, folder: RunFolder, upload: str | None) -> Record | None:
    command = stored.command
    if not (command["eval.only"] or command["dry_run"]):
        folder.refuse_foreign_files()
    state = newest_state(folder)
    record = _fuller(noted_record(folder), Record.from_dict(state["record"])) if state else read_record(folder)
    if record and "checkpoint.upload" not in command.given and record.launches[-1].was_in(stored.output_dir):
        known = record.launches[-1].settings["checkpoint.upload"]
        upload = known if known and not lacks_secret(known) else upload
    far = _uploaded_state(stored, folder, upload, record if state else None) if upload else None
    if far and (not state or far["step"] > state["step"]):
        state, record = far, Record.from_dict(far["record"])
    if state:
        stored.decisions, stored.has_weights = state["decisions"], True
    elif record and folder.model.exists():
        if folder.has("decisions"):
            stored.decisions = folder.read("decisions", {})
        else:
            stored.decisions = migration.export_decisions(record.launches[-1].settings, folder.model)
        stored.has_weights = True
    return record


def _fuller(noted: Record | None, saved: Record) -> Record:
    """The folder's note also has the launches that saved nothing, unless the disk was full at the time."""
    if noted is None or (noted.id == saved.id and len(noted.launches) < len(saved.launches)):
        return saved
    return noted


def refuse_other_upload(stored: StoredRun, upload: str, ours: Record | None, uploaded_state: dict[str, Any]) -> None:
    """This run would download, continue and prune the one that is there."""
    theirs = Record.from_dict(uploaded_state["record"])
    last = theirs.launches[-1]
    if ours and ours.id != theirs.id:
        found = ["it was started apart from this one"]
    elif ours:
        unknown = [each for each in theirs.launches if each not in ours.launches and not each.was_in(stored.output_dir)]
        found = ["it is a copy of this one that has changed since"] if any(each.changed for each in unknown) else []
    elif last.was_in(stored.output_dir):
        found = []
    elif same("output_dir", last.settings["output_dir"], stored.command["output_dir"]):
        found = stored.command.changes(last)
    else:
        found = stored.command.differences(theirs)
    if found:
        raise UsageError(
            f"{upload} holds another run, that of {last.place or last.settings['output_dir']} ({'; '.join(found)}). "
            "Nothing was changed. Give that --output_dir to carry it on, or another --checkpoint.upload."
        )


def _uploaded_state(stored: StoredRun, folder: RunFolder, upload: str, ours: Record | None) -> dict[str, Any] | None:
    """`ours` is the record of a run that has a checkpoint here, and so can do without the store."""
    remote = Remote(upload, folder.store, lambda: noted_returns(folder))

    def read() -> tuple[Listing, tuple[Manifest, dict[str, Any]] | None]:
        listing = remote.list_folder()
        return listing, remote.newest_state(listing)

    try:
        listing, newest = remote.client.ask(read, is_needed=ours is None)
    except StoreError as error:
        if ours is None:
            raise unlisted(error) from None
        stored.unchecked_upload = UncheckedUpload(str(error), ours)
        return None
    if newest is None:
        return None
    manifest, state = newest
    refuse_other_upload(stored, upload, ours, state)
    if remote.has_diverged(listing):
        return None
    return None if manifest.is_abandoned(all_returns(folder.store.manifests(), noted_returns(folder))) else state


def noted_returns(folder: RunFolder) -> list[int]:
    """The step that each rollback went back to."""
    return [rollback["to"] for rollback in folder.read("rollbacks", [])]


def will_be_restored() -> bool:
    """Whether a stored run's weights will replace those that are loaded now."""
    stored = current()
    return bool(stored and stored.has_weights)


def stored_run(run: TrainConfig) -> StoredRun | None:
    """That which `run` goes on from. Outside a recipe, nothing has read it yet."""
    if current() is None and (run.checkpoint.resume or (run.output_dir and Path(run.output_dir).is_dir())):
        return read_stored(Command.of(run), run.output_dir, None)
    return current()
