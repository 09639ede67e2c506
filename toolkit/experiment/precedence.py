"""Which setting wins: a flag over a file, a later file over an earlier one, and all of them over defaults."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from toolkit.console import log
from toolkit.optim.optimizers import takes_argument as optimizer_takes
from toolkit.optim.schedules import takes_argument as schedule_takes
from toolkit.settings import merge

_EXAMPLE_COLUMNS = ("data.prompt_column", "data.completion_column", "data.messages_column")
# Giving the first unsets the others, which are other ways to say the same.
_ALTERNATIVES = {
    "epochs": ("max_steps", "max_tokens"),
    "max_steps": ("epochs", "max_tokens"),
    "max_tokens": ("epochs", "max_steps"),
    "micro_batch_size": ("micro_batch_tokens",),
    "micro_batch_tokens": ("micro_batch_size",),
    "data.validation": ("data.holdout",),
    "data.holdout": ("data.validation",),
    "schedule.warmup_fraction": ("schedule.warmup_steps",),  # The steps win by themselves.
    "student.layers": ("model.name", "model.from_scratch", "student.size", "student.prune"),
    "student.size": ("model.name", "model.from_scratch", "student.layers"),
    "model.name": ("student.layers", "student.size", "student.prune"),
    "model.from_scratch": ("student.layers", "student.size", "student.prune"),
    "data.text_column": _EXAMPLE_COLUMNS,
    "data.prompt_column": ("data.text_column", "data.messages_column"),
    "data.completion_column": ("data.text_column", "data.messages_column"),
    "data.messages_column": ("data.text_column", "data.prompt_column", "data.completion_column"),
}
# Turning the first off drops the others, which only adjust it.
_DETAILS = {
    "lora.rank": ("lora.alpha", "lora.dropout", "lora.targets", "lora.export"),
    "ramp.start": ("ramp.increment", "ramp.every"),
    "beta2.c": ("beta2.init",),
    "teacher.cache": ("teacher.top_k",),
    "student.size": ("student.prune",),
    "checkpoint.resume": ("checkpoint.weights_only",),
}
# Another choice of the first drops the second, which was meant for the old one. The third is what unset means.
_CHOICES = [
    ("optim.name", "optim.args", "adamw"),
    ("schedule.name", "schedule.args", "constant"),
    ("checkpoint.best", "checkpoint.best_mode", ""),
    ("model.name", "model.revision", ""),
    ("teacher.name", "teacher.revision", ""),
]
_TAKES = {"optim.name": optimizer_takes, "schedule.name": schedule_takes}


class Whole(dict[Any, Any]):
    """A map that replaces an earlier one. Any other is laid over it key by key."""


@dataclass
class Layer:
    """The settings from one place, by dotted name."""

    values: dict[str, Any]
    path: str | None = None
    is_stored: bool = False
    """Whether it is a run's config.yaml, which has every setting."""

    def holds(self, name: str) -> bool:
        """Whether it has a setting, or an entry in a setting's map."""
        for own, value in self.values.items():
            if f"{name}.".startswith(f"{own}."):
                for key in filter(None, name[len(own) :].split(".")):
                    if not (isinstance(value, Mapping) and key in value):
                        return False
                    value = value[key]
                return True
        return False


class Displaced(NamedTuple):
    cause: str
    """The setting that did away with it."""
    value: Any
    """What it would have been."""


def overlay(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for layer in layers:
        wholes = {name for name, value in values.items() if isinstance(value, Whole)}
        values = merge(values, layer) | {name: value for name, value in layer.items() if isinstance(value, Whole)}
        values |= {name: Whole(values[name]) for name in wholes if isinstance(values[name], dict)}
    return values


def displaced_by(later: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, str]:
    """The `earlier` settings that the `later` ones do away with, each with the name of its cause."""
    found: dict[str, str] = {}
    for name, others in _ALTERNATIVES.items():
        if later.get(name) or (name == "schedule.warmup_fraction" and name in later):
            found |= dict.fromkeys(others, name)
    for name, others in _DETAILS.items():
        if name in later and not later[name]:
            found |= dict.fromkeys(others, name)
    for name, other, unset in _CHOICES:
        choices = {str(layer[name] or unset).lower() for layer in (later, earlier) if name in layer}
        if len(choices) == 2:
            found[other] = name
    if not later.get("checkpoint.best", True) and earlier.get("checkpoint.export") == "best":
        found["checkpoint.export"] = "checkpoint.best"
    if str(later.get("kd.divergence", "jsd")).lower() != "jsd":
        found["kd.beta"] = "kd.divergence"
    size, start = later.get("batch_size"), earlier.get("ramp.start")
    if isinstance(size, int) and isinstance(start, int) and size < start and "ramp.start" not in later:
        found |= dict.fromkeys(("ramp.start", *_DETAILS["ramp.start"]), "batch_size")
    return {name: cause for name, cause in found.items() if name in earlier}


def let_later_win(layers: Sequence[Layer], convert: Callable[[str, Any], Any]) -> dict[str, Displaced]:
    """Take from each layer what a later one does away with. Returns what that has changed."""

    def converted(some: Sequence[Layer]) -> dict[str, Any]:
        return {name: convert(name, value) for name, value in overlay(each.values for each in some).items()}

    before, causes = converted(layers), {}
    for index in reversed(range(len(layers) - 1)):
        layer, later = layers[index], converted(layers[index + 1 :])
        own = converted([layer])
        for name, cause in displaced_by(later, own).items():
            del layer.values[name]
            causes[name] = cause
            if layer.path and own[name]:
                log.info("%s overrides %s of %s.", cause, name, layer.path)
        for choice, name, _ in _CHOICES:  # Arguments with no name beside them are for any class that takes them.
            if choice in _TAKES and later.get(choice) and choice not in own and isinstance(own.get(name), dict):
                for key in [key for key in own[name] if not _TAKES[choice](str(later[choice]), key)]:
                    layer.values[name] = {each: item for each, item in layer.values[name].items() if each != key}
                    causes[name] = choice
                    log.info("%s overrides %s.%s of %s.", choice, name, key, layer.path or "the recipe")
    after = converted(layers)
    return {name: Displaced(causes[name], before[name]) for name in causes if before[name] != after.get(name)}
