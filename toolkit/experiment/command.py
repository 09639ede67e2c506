"""Whether a command asks for a stored run, and what it inherits from one."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from toolkit.console import log
from toolkit.experiment.code import Code, edited_files, meaning_of
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.precedence import Displaced, displaced_by
from toolkit.experiment.record import LaunchRecord, Record, as_stored, read_record
from toolkit.files import fingerprint
from toolkit.migration.models import same_overrides
from toolkit.paths import SOURCES, respelt
from toolkit.settings import Kind, Settings, merge, plain

RUNS = Path("runs")

_KEY_BY_KEY = (".args", ".overrides", ".template_args")  # Maps that take a flag for each key, in any order.


@dataclass
class Command:
    """What a launch asks for, before anything is inherited. Settings are by dotted name."""

    given: dict[str, Any]
    defaults: dict[str, Any]
    kinds: dict[str, Kind]
    recipe: list[Path] = field(default_factory=list)
    code: Code | None = None
    resolved: dict[str, Any] = field(default_factory=dict)
    """What `auto`, or an unset value, comes to on this machine."""
    displaced: dict[str, Displaced] = field(default_factory=dict)
    """What its config files or defaults had, and a later setting has done away with."""

    @classmethod
    def of(cls, config: Settings, given: Mapping[str, Any] | None = None) -> "Command":
        """Without `given`, the config itself tells which of its settings were."""
        leaves = list(config.leaves())
        kinds = {leaf.name: leaf.kind for leaf in leaves}
        if given is None:
            given = {leaf.name: leaf.value for leaf in leaves if leaf.given}
        given = {name: plain(value) for name, value in given.items() if name in kinds}
        return cls(as_stored(given), as_stored({leaf.name: leaf.value for leaf in leaves}), kinds)

    def __getitem__(self, name: str) -> Any:
        return self.given.get(name, self.defaults[name])

    def names(self, *kinds: Kind) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def differences(self, record: Record) -> list[str]:
        """What makes this another experiment than a run, in any of the run's launches."""
        found = {}
        knows_given = record.launches[0].asked is not None
        for launch in record.launches:
            kept = {} if knows_given else self.kept(launch)  # It may have had both from this very command.
            for name in self.names("experiment"):
                if name not in kept and not self._agrees(launch, name):
                    before = launch.given.get(name, launch.settings.get(name))
                    found[name] = f"{name} was {before}, is {self[name]}"
            found |= {name: f"{name} was edited" for name in edited_files(launch.code, self.code)}
        resume = respelt("checkpoint.resume", self["checkpoint.resume"], record.origin[0])
        if (resume, self["checkpoint.weights_only"]) != record.origin:
            found["origin"] = (
                f"it began from {record.origin[0] or 'no checkpoint'}" + " (weights only)" * record.origin[1]
            )
        return list(found.values())

    def changes(self, launch: LaunchRecord) -> list[str]:
        """Those of the given settings that would change the experiment of a launch."""
        names = [name for name in self.names("experiment") if name in self.given and not self._agrees(launch, name)]
        return [f"{name} was {launch.settings.get(name)}, is {self[name]}" for name in names]

    def _agrees(self, launch: LaunchRecord, name: str) -> bool:
        """A default that has changed since makes no difference, so an upgrade restarts nothing."""
        if name not in launch.settings:
            return same(name, self.defaults[name], self[name])
        if name not in self.given and name not in launch.given:
            return True
        if self[name] == "auto" and launch.asked is None:
            return True
        if name == "model.overrides" and launch.asked is None and same_overrides(launch.settings[name], self[name]):
            return True
        before = [launch.value(name), *([launch.given[name]] if name in launch.given else [])]
        now = [self[name], self.resolved.get(name, self[name])]
        return any(same(name, old, new) for old in before for new in now)

    def kept(self, launch: LaunchRecord) -> dict[str, Any]:
        """The displaced settings that a launch had beside their cause. The same command does not take them away."""
        return {
            name: launch.value(name)
            for name, (cause, value) in self.displaced.items()
            if name in launch.settings and cause in launch.settings and self.kinds[name] != "launch"
            if same(name, launch.value(name), as_stored(plain(value))) and same(cause, launch.value(cause), self[cause])
        }

    def inherited(self, launch: LaunchRecord) -> dict[str, Any]:
        """The stored settings that fill what this command leaves unset."""
        dropped, values = self.dropped(launch), {}
        for name in self.names("experiment", "upkeep"):
            if name not in launch.settings or name in dropped or re.search(r"'<\w+>'", repr([launch.value(name)])):
                continue  # An object, such as a data set, is stored only as the name of its type.
            if name not in self.given or self.given[name] == "auto":
                values[name] = launch.value(name)
            elif name.endswith(_KEY_BY_KEY) and self.given[name]:
                values[name] = merge(launch.value(name), self.given[name])
        return values

    def dropped(self, launch: LaunchRecord) -> set[str]:
        """The stored settings that what is given does away with."""
        before = {name: launch.value(name) for name in launch.settings}
        dropped = set(displaced_by(self.given, before))
        if self.given.get("data.holdout") == 0:
            dropped.add("data.validation")
        metrics = before.get("eval.metrics")
        has_other_metrics = metrics is not None and self.given.get("eval.metrics", metrics) != metrics
        if has_other_metrics and "checkpoint.best" not in launch.given:  # The recipe chose it among those.
            dropped.add("checkpoint.best")
        if self["eval.only"]:  # It scores all rows of what it names, and needs no other data.
            dropped.add("eval.max_rows")
            if self.given.keys() & SOURCES:
                dropped.update(SOURCES)
            elif launch.settings.get("data.validation") is not None:
                dropped.add("data.train")
        return dropped - self.kept(launch).keys()


def same(name: str, stored: Any, value: Any) -> bool:
    """The order of a mixture's sources shapes a run, and that of a model's fields or of arguments does not."""
    value = respelt(name, value, stored)
    if name.endswith(_KEY_BY_KEY) or not isinstance(stored, dict):
        return stored == value
    return stored == value and list(stored) == list(value)


def default_folder(command: Command, recipe: str) -> str:
    """The folder in runs/ that holds this experiment, or else a new one."""
    others = {}
    for path in sorted(RUNS.glob("*-*")):
        if re.fullmatch(rf"{re.escape(recipe)}-[0-9a-f]{{8}}", path.name) and (record := read_record(RunFolder(path))):
            others[path] = command.differences(record)
    if found := [path for path, differences in others.items() if not differences]:
        return str(max(found, key=lambda path: path.stat().st_mtime))

    unfinished = [path for path in others if RunFolder(path).read("status", {}).get("state") != "finished"]
    if unfinished and not command["eval.only"]:
        nearest = min(unfinished, key=lambda path: len(others[path]))
        log.info(
            "This is a new run. The nearest unfinished one differs: %s. To carry that on instead, add --output_dir %s.",
            *("; ".join(others[nearest]), nearest),
        )
    names = [*command.names("experiment"), "checkpoint.resume", "checkpoint.weights_only", "eval.only"]
    asked = {name: json.dumps(command[name], sort_keys=name.endswith(_KEY_BY_KEY)) for name in names}
    code = meaning_of(command.code)
    paths = (RUNS / f"{recipe}-{fingerprint(asked, code, attempt)[:8]}" for attempt in count())
    return str(next(path for path in paths if path not in others))
