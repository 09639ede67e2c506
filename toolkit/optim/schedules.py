"""Learning-rate and beta2 schedules, as functions of the number of updates applied."""

import inspect
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from toolkit.console import plural
from toolkit.errors import UsageError
from toolkit.optim import lookup
from toolkit.settings import Settings, setting


@dataclass
class ScheduleConfig(Settings):
    name: str | None = None
    """cosine, wsd, linear, constant, a torch scheduler, or an import path; or anneal, which falls from a checkpoint's
    rate to zero. Unset: constant."""
    warmup_steps: int | None = setting(None, minimum=0)
    """Updates of linear warm-up. Wins over warmup_fraction."""
    warmup_fraction: float = setting(0.0, minimum=0, maximum=1)
    """Warm-up as a fraction of the planned steps."""
    floor: float = setting(0.0, minimum=0, maximum=1)
    """Where cosine, wsd and linear end, as a fraction of the learning rate."""
    args: dict[str, Any] = setting(dict)
    """The schedule's own arguments, one flag each: --schedule.args.decay_fraction 0.2 for wsd."""


@dataclass
class Beta2Config(Settings):
    init: float | None = setting(None, minimum=0, below=1)
    """The value that the beta2 schedule starts from. Unset: the optimizer's own."""
    c: float = setting(0.0, minimum=0, maximum=1)
    """After t updates beta2 is max(init, 1 - t**-c); 0.8 is usual, and 0 turns the schedule off."""


class Progress(NamedTuple):
    """Where a run stands, for the built-in shapes, which fall from 1 to 0."""

    done: int
    """Updates since the warm-up."""
    length: int
    """All the updates after the warm-up."""
    total: int
    """The planned steps."""


def constant(at: Progress) -> float:
    return 1.0


def cosine(at: Progress) -> float:
    return (1 + math.cos(math.pi * at.done / at.length)) / 2


def linear(at: Progress) -> float:
    return 1 - at.done / at.length


def wsd(at: Progress, decay_fraction: float = 0.2) -> float:
    decay = min(at.length, max(1, round(decay_fraction * at.total)))
    return min(1.0, (at.length - at.done) / decay)


def anneal(at: Progress) -> float:
    """Of the rate at which it began, and over the updates since then."""
    return linear(at)


FALLING = (cosine, wsd, linear)
_SHAPES = {shape.__name__: shape for shape in (*FALLING, constant, anneal)}


class Annealing(TypedDict):
    """Where the rate began to fall, and the step at which it reaches zero."""

    step: int
    updates: int
    rates: list[float]
    total: int


def _find(name: str) -> Any:
    known = {**lookup.subclasses(torch.optim.lr_scheduler, LRScheduler), **_SHAPES}
    found = lookup.find("--schedule.name", name, known)
    try:
        inspect.signature(found)
    except (TypeError, ValueError):
        raise UsageError(f"--schedule.name {name} makes no scheduler. Name one, such as cosine.") from None
    return found


def takes_argument(name: str, argument: object) -> bool:
    return lookup.takes(_find(name), argument)


def resolve_schedule(config: ScheduleConfig) -> Any:
    """A built-in shape or a scheduler's factory, checked without an optimizer."""
    found = _find(config.name or "constant")
    _refuse_metric(found)
    lookup.check_arguments("schedule", found, config.args)
    fraction = config.args.get("decay_fraction", 1)
    if found is wsd and not (isinstance(fraction, int | float) and 0 < fraction <= 1):
        raise UsageError(f"--schedule.args.decay_fraction must be above 0 and at most 1, not {fraction!r}.")
    return found


def _refuse_metric(cls: object) -> None:
    if isinstance(cls, type) and issubclass(cls, ReduceLROnPlateau):
        raise UsageError(f"{cls.__name__} needs a metric at every step. Choose another --schedule.name, such as wsd.")


class Schedules:
    """Keeps each parameter group's learning rate and beta2 at their values for the next update.

    `total` is the planned number of steps. A torch scheduler, named or passed, starts where the warm-up ends.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total: int | None,
        schedule: ScheduleConfig | None = None,
        beta2: Beta2Config | None = None,
        scheduler: LRScheduler | None = None,
    ) -> None:
        self.optimizer = optimizer
        self.config = schedule or ScheduleConfig()
        self.beta2 = beta2 or Beta2Config()
        self.updates = 0
        self._shape = resolve_schedule(self.config)
        _refuse_metric(type(scheduler))
        if self._shape not in _SHAPES.values():
            scheduler = lookup.construct("schedule", self._shape, optimizer, self.config.args)
        self.scheduler = scheduler

        falls = scheduler is None and self._shape is not constant
        if total is None and (falls or (self.config.warmup_steps is None and self.config.warmup_fraction)):
            raise UsageError(
                "The schedule needs the length of the run, and the data does not tell its size. "
                "Give --max_steps, or --schedule.name constant with --schedule.warmup_steps."
            )
        self.total = total or 0
        steps = self.config.warmup_steps
        self.warmup = round(self.config.warmup_fraction * self.total) if steps is None else steps

        groups = optimizer.param_groups
        if any(group["lr"] is None for group in groups):
            raise UsageError(
                f"{type(optimizer).__name__} has no learning rate for the schedule to set. Give one with --optim.lr. "
                "transformers' Adafactor also needs --optim.args.relative_step false."
            )
        if (self.beta2.c or self.beta2.init is not None) and any(len(g.get("betas", ())) < 2 for g in groups):
            raise UsageError(f"{type(optimizer).__name__} has no betas. Drop the --beta2 flags, or use adamw.")
        if self.beta2.init is not None and not self.beta2.c:
            raise UsageError("--beta2.init has no effect while --beta2.c is 0. Set it, or use --optim.args.betas.")
        # An optimizer that an earlier run left at a lower rate keeps its peak in `initial_lr`, as with torch's own.
        self.peaks = [g["lr"] if scheduler else g.setdefault("initial_lr", g["lr"]) for g in groups]
        self._beta2s: list[float] = []
        if self.beta2.c:
            self._beta2s = [group["betas"][1] if self.beta2.init is None else self.beta2.init for group in groups]
        self.annealing: Annealing | None = None
        self._start = self._moving_parts()
        self._apply()

    @property
    def anneals(self) -> bool:
        return self._shape is anneal

    def anneal_from(self, step: int, rates: Sequence[float]) -> None:
        """Once a checkpoint is loaded, with its groups' rates. One that was annealing to the same end goes on so."""
        if self.anneals and (self.annealing is None or self.annealing["total"] != self.total):
            self.annealing = {"step": step, "updates": self.updates, "rates": list(rates), "total": self.total}
            self._apply()

    def step(self) -> None:
        """Move on by one update."""
        self.updates += 1
        self._apply()
        if self.scheduler and self.updates > self.warmup:
            self.scheduler.step()

    def current(self) -> dict[str, float]:
        """The first group's values, under their names in the log."""
        group = self.optimizer.param_groups[0]
        values = {"train/lr": float(group["lr"])}
        if "betas" in group:
            values["train/beta2"] = float(group["betas"][1])
        return values

    def describe_beta2(self) -> str:
        """For the summary. From AdamW's 0.999, the schedule takes thousands of updates to catch up."""
        init, c = self._beta2s[0], self.beta2.c
        digits = -math.log10(1 - init) / c if init < 1 else math.inf
        if digits > 12:
            return f"{init:g}, and never moves: lower --beta2.init, or raise --beta2.c"
        waits = math.floor(10**digits)
        text = f"{init:g}, and first moves after {plural(waits, 'update')}"
        if self.total and waits + 1 >= self.total:
            text += ", which is past the end of this run: lower --beta2.init to move it sooner"
        return text

    def _apply(self) -> None:
        t, groups = self.updates, self.optimizer.param_groups
        if began := self.annealing:
            length = max(1, self.total - began["step"])
            factor = anneal(Progress(min(t - began["updates"], length), length, self.total))
            for group, rate in zip(groups, began["rates"], strict=True):
                group["lr"] = rate * factor
        elif self.scheduler is None or t <= self.warmup:
            for group, peak in zip(groups, self.peaks, strict=True):
                group["lr"] = peak * self._factor(t)
        for group, init in zip(groups, self._beta2s, strict=False):
            first, _, *rest = group["betas"]
            group["betas"] = (first, max(init, 1 - t**-self.beta2.c) if t else init, *rest)

    def _factor(self, t: int) -> float:
        if t < self.warmup:
            return (t + 1) / self.warmup
        if self.scheduler:
            return 1.0
        length = max(1, self.total - self.warmup)
        shape = self._shape(Progress(min(t - self.warmup, length), length, self.total), **self.config.args)
        return self.config.floor + (1 - self.config.floor) * shape

    def _moving_parts(self) -> dict[str, Any]:
        """What a torch scheduler changes as it steps. The built-in shapes have no state."""
        if self.scheduler is None:
            return {}
        moved = ("lr", "betas", "momentum")
        groups = [{key: group[key] for key in moved if key in group} for group in self.optimizer.param_groups]
        state = {key: value for key, value in self.scheduler.state_dict().items() if not callable(value)}
        return {"groups": groups, "scheduler": state}

    def state_dict(self) -> dict[str, Any]:
        """Plain values to keep in a checkpoint."""
        state = {"updates": self.updates, "warmup": self.warmup, "start": self._start, "now": self._moving_parts()}
        return state | {"annealing": self.annealing} if self.annealing else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to the saved update under today's settings. The warm-up stays as it was first resolved."""
        self.warmup = state["warmup"]
        self.annealing = state.get("annealing") if self.anneals else None
        if self.annealing and len(self.annealing["rates"]) != len(self.peaks):  # The optimizer has gained a group.
            self.annealing = None
        same = state["start"] == self._start
        if self.scheduler:
            parts = state["now"] if same else self._start
            self.scheduler.load_state_dict(parts["scheduler"])
            for group, values in zip(self.optimizer.param_groups, parts["groups"], strict=True):
                group.update(values)
        self.updates = state["updates"] if same or not self.scheduler else 0
        self._apply()
        with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler that steps before its optimizer.
            while self.updates < state["updates"]:  # A changed torch scheduler has no closed form: replay it.
                self.step()
