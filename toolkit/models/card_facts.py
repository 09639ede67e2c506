"""What a model card may say of a checkpoint: nothing that tells where a file is, and no score of other weights."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants

from toolkit.checkpoint.saved import Saved
from toolkit.core.config import TrainConfig
from toolkit.data.examples.chat.setup import is_shareable
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.metrics_file import read_records
from toolkit.experiment.record import Record, noted_record
from toolkit.experiment.stored import COMMITS
from toolkit.metric_keys import is_test

HIDDEN = "(not shown)"

# The recipes' sections. Of the first kind all settings are shown, and of the second those that were given.
_OBJECTIVES = ("lora.", "kd.", "dpo.", "student.")
_INPUTS = ("model.", "teacher.", "data.", "loss.", "eval.", "generate.", "guard.", "ramp.")
_UPKEEP = ("sample.", "monitor.", "alerts.", "lora.export", "teacher.cache", "data.cache_dir")
_SHOWN_ELSEWHERE = ("model.name", "teacher.name", "data.train", "data.validation", "data.test")
_FILES = ("model.tokenizer", "data.chat_template", "eval.metrics", "eval.tasks", "optim.name", "schedule.name")
_COUNTS = ("answers_cut", "answers_unmatched", "references_unmatched")
_SECRET_NAME = re.compile(r"key|secret|passw|credential|auth|token(?!s|_id|_dtype|izer)|url|webhook", re.IGNORECASE)
_MAY_BE_PRIVATE = re.compile(r"[/~@]|\w:\\|\\\\|\bhf_\w{20}|\bsk-[\w-]{16}")


class Named(NamedTuple):
    """A model or some data."""

    name: str
    """Its whole name on the Hub, or else the last part of its path."""
    is_on_hub: bool = False
    commit: str | None = None


class Facts:
    def __init__(self, saved: Saved) -> None:
        state = saved.state
        self.step: int = state["step"]
        self._settings: dict[str, Any] = state["settings"]
        self._commits: dict[str, str] = state["decisions"].get(COMMITS, {})
        self.student: dict[str, Any] | None = state["decisions"].get("student")
        """What was kept of the teacher, by importance."""
        self._record = Record.from_dict(state["record"])
        run = RunFolder(saved.folder.absolute().parent.parent)
        noted = noted_record(run)
        is_its_run = noted is not None and noted.id == self._record.id
        self._logged = read_records(run.metrics) if is_its_run else []
        self._all_launches = noted.launches if noted and is_its_run else self._record.launches

    @property
    def recipe(self) -> str | None:
        return next((name for launch in self._record.launches for name in launch.code or ()), None)

    @property
    def has_changed(self) -> bool:
        return any(launch.changed for launch in self._record.launches)

    @property
    def is_branch(self) -> bool:
        return bool(self._record.launches and self._record.origin[0])

    @property
    def is_from_scratch(self) -> bool:
        if self._settings.get("model.from_scratch"):
            return True
        return "model.name" in self._settings and self.given_base is None

    @property
    def given_base(self) -> str | None:
        """As it was typed, and so not for the card. A student that is cut from its teacher starts from that."""
        is_cut = self._settings.get("student.layers") or self._settings.get("student.size")
        if "model.name" not in self._settings and len(self._commits) == 1:  # A script of the user's own.
            return next(iter(self._commits)).rpartition("@")[0]
        return self._settings.get("model.name") or (self._settings.get("teacher.name") if is_cut else None)

    @property
    def base(self) -> Named | None:
        return self._model(self.given_base) if self.given_base else None

    @property
    def is_distilled(self) -> bool:
        """A recipe may have the settings of a teacher, and run without one."""
        has_flags = "teacher.name" in self._settings
        return (
            any(map(self._settings.get, ("teacher.name", "teacher.cache")))
            if has_flags
            else "kd.weight" in self._settings
        )

    @property
    def teacher(self) -> Named | None:
        return self._model(name) if (name := self._settings.get("teacher.name")) else None

    def _model(self, name: str) -> Named:
        """A relative path may look like a name on the Hub, and only the latter has a commit."""
        commit = next((commit for key, commit in self._commits.items() if key.rpartition("@")[0] == name), None)
        return Named(name, True, commit) if commit else Named(last_part(name))

    def data(self, role: str) -> list[Named]:
        """Of every launch, since a run may have changed its data. A test set may have come after the checkpoint."""
        launches = self._all_launches if role == "test" else self._record.launches
        given = [settings.get(f"data.{role}") for settings in (*(each.settings for each in launches), self._settings)]
        return list(dict.fromkeys(_data(path) for value in given for path in _paths(value)))

    @property
    def tokens(self) -> int | None:
        found = next((record.get("train/tokens") for record in self._logged if record["step"] == self.step), None)
        return int(found) if found and math.isfinite(found) else None

    @cached_property
    def scores(self) -> dict[str, dict[str, float]]:
        """By set and metric."""
        return self._evaluated(counts=False)

    @property
    def counts(self) -> dict[str, dict[str, float]]:
        """Of the answers that were cut or did not match a pattern, which a reader of the scores should know of."""
        return self._evaluated(counts=True)

    def _evaluated(self, counts: bool) -> dict[str, dict[str, float]]:
        """A run's last record may have the test scores of an earlier step, which it ended with."""
        found: dict[str, dict[str, float]] = {}
        for record in self._logged:
            export_step = record.get("export_step", record["step"])
            for key, value in record.items():
                group, _, rest = key.partition("/")
                name, _, metric = rest.partition("/")
                if group != "eval" or not math.isfinite(value) or (metric in _COUNTS) != counts:
                    continue
                if not is_test(name) and export_step != record["step"] and f"eval/{name}/loss" not in record:
                    continue  # A hook has seen both steps' weights, and may have scored either.
                if is_test(name) and self._tests_may_be_mixed:
                    continue
                if self.step == (export_step if is_test(name) else record["step"]):
                    found.setdefault(name, {})[metric or name] = value
        return found

    @property
    def _tests_may_be_mixed(self) -> bool:
        """A record names one step for all test sets, though a later launch may have scored one with other weights."""
        tested = [launch.settings for launch in self._all_launches if launch.settings.get("data.test")]
        return all(len({repr(each.get(name)) for each in tested}) > 1 for name in ("data.test", "checkpoint.export"))

    def settings(self) -> dict[str, Any]:
        """Those that shaped the weights or the scores. Of a user's own settings, no text is shown."""
        given = {name for launch in self._record.launches for name in launch.given}
        kinds = {leaf.name: leaf.kind for leaf in TrainConfig().leaves()}
        shown = {}
        for name, value in self._settings.items():
            is_upkeep = kinds.get(name, "experiment") != "experiment" and name != "eval.max_rows"
            if is_upkeep or name.startswith(_UPKEEP) or name in _SHOWN_ELSEWHERE or value in (None, "", [], {}):
                continue
            if name.startswith("kd.") and not self.is_distilled:
                continue
            if name == "student.prune" and not self._settings.get("student.size"):
                continue
            if name not in (*given, "seed") and (not value or name.startswith(_INPUTS)):
                continue
            is_ours = name in kinds or name.startswith((*_OBJECTIVES, *_INPUTS))
            shown[name] = _public(name, value) if is_ours or _is_plain_number(name, value) else HIDDEN
        return shown


def last_part(path: str) -> str:
    """Of a path or a URL. A run's `model` folder goes by the run's name."""
    if "://" in path:
        path = re.split(r"[?#]", path.partition("://")[2])[0].partition("/")[2]
    parts = [part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..")]
    if len(parts) > 1 and parts[-1] == "model":
        parts.pop()
    is_home = not parts or parts[-1].startswith("~") or parts[-1] == Path.home().name
    return HIDDEN if is_home else parts[-1]


def _paths(given: object) -> Iterator[str]:
    if isinstance(given, Mapping):
        given = [given["path"]] if "path" in given else list(given.values())
    if isinstance(given, list):
        for each in given:
            yield from _paths(each)
    elif given is not None:
        yield str(given)


def _data(path: str) -> Named:
    """Only the Hub's cache tells a data set's name from a relative path."""
    is_shaped = re.fullmatch(r"\w[\w.-]{0,95}/[\w.-]{1,96}", path)
    if is_shaped and Path(constants.HF_HUB_CACHE, f"datasets--{path.replace('/', '--')}").is_dir():
        return Named(path, is_on_hub=True)
    return Named(last_part(path))


def _is_plain_number(name: str, value: object) -> bool:
    return isinstance(value, int | float) and not _SECRET_NAME.search(name)


def _public(name: str, value: Any) -> Any:
    if name == "data.template_args":
        value = {key: item if is_shareable(key, item) else HIDDEN for key, item in value.items()}
    if isinstance(value, Mapping):
        return {_public("", str(key)): _public(str(key), item) for key, item in value.items()}
    if isinstance(value, list):
        return [_public(name, item) for item in value]
    if not isinstance(value, str):
        return value
    if name == "checkpoint.best":  # A metric's name, whose slashes are no path's.
        return value
    if name in _FILES:
        return last_part(value)
    return HIDDEN if _SECRET_NAME.search(name) or _MAY_BE_PRIVATE.search(value) else value
