"""Learning-rate and beta2 schedules, as functions of the updates applied, or of the tokens under a budget."""

import inspect
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from toolkit.console import plural
from toolkit.errors import UsageError
from toolkit.optim import lookup
from toolkit.optim.token_budget import TokenBudget
from toolkit.settings import Settings, setting


@dataclass
class ScheduleConfig(Settings):
    """How the learning rate warms up and decays."""

    name: str | None = None
    """cosine, wsd, linear, constant, a torch scheduler, or an import path; or anneal, which falls from a checkpoint's
    rate to zero. null means constant."""
    warmup_steps: int | None = setting(None, minimum=0)
    """Updates of linear warm-up. Wins over warmup_fraction."""
    warmup_fraction: float = setting(0.0, minimum=0, maximum=1)
    """Warm-up as a fraction of the planned steps, or of max_tokens."""
    floor: float = setting(0.0, minimum=0, maximum=1)
    """Where cosine, wsd and linear end, as a fraction of the learning rate."""
    args: dict[str, Any] = setting(dict)
    """The schedule's own arguments, one flag each: --schedule.args.decay_fraction 0.2 for wsd."""


@dataclass
class Beta2Config(Settings):
    """A schedule that raises Adam's beta2 towards 1 as the run goes on."""

    init: float | None = setting(None, minimum=0, below=1)
    """The value that the beta2 schedule starts from. Unset: the optimizer's own."""
    c: float = setting(0.0, minimum=0, maximum=1)
    """After t updates beta2 is max(init, 1 - t**-c); 0.8 is usual, and 0 turns the schedule off."""


class Progress(NamedTuple):
    """Where a run stands, for the built-in shapes, which fall from 1 to 0. It is in updates, or in tokens."""

    done: int
    """Since the warm-up."""
    length: int
    """All that comes after the warm-up."""
    total: int
    """The planned length of the run."""

    @classmethod
    def of(cls, done: int, length: int, total: int) -> "Progress":
        length = max(1, length)
        return cls(min(done, length), length, total)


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
    """Where the rate began to fall, and the step or the tokens at which it reaches zero."""

    step: int
    updates: int
    tokens: int
    rates: list[float]
    total: int
    max_tokens: int | None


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
    With `max_tokens`, call `count` before each update. With both lengths, the rate follows the one that is further on.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total: int | None,
        schedule: ScheduleConfig | None = None,
        beta2: Beta2Config | None = None,
        scheduler: LRScheduler | None = None,
        *,
        max_tokens: int | None = None,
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
        fraction = self.config.warmup_fraction if self.config.warmup_steps is None else 0.0
        if total is None and max_tokens is None and (falls or fraction):
            raise UsageError(
                "The schedule needs the length of the run, and the data does not tell its size. "
                "Give --max_steps or --max_tokens, or --schedule.name constant with --schedule.warmup_steps."
            )
        self.total = total or 0
        self.warmup = self.config.warmup_steps or round(fraction * self.total)
        """In updates. One that is measured in tokens is entered here once it has ended."""
        self.tokens = TokenBudget(max_tokens, warmup=round(fraction * (max_tokens or 0)))
        self._planned_warmup = self.warmup, self.tokens.warmup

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
        began, tokens = self.annealing, self.tokens
        if self.anneals and not (began and (began["total"], began["max_tokens"]) == (self.total, tokens.limit)):
            self.annealing = Annealing(
                step=step,
                updates=self.updates,
                tokens=tokens.at_last_update,
                rates=list(rates),
                total=self.total,
                max_tokens=tokens.limit,
            )
            self._apply()

    def count(self, tokens: int) -> None:
        """Spend a step's tokens, before its update or its skip."""
        self.tokens.spend(tokens)
        if self.tokens.warmup:  # As in a warm-up of steps, a step's rate is that of its own end.
            self._apply()

    def step(self) -> None:
        """Move on by one update."""
        tokens = self.tokens
        tokens.at_last_update = tokens.spent
        if self.updates + 1 == self.warmup or 0 < tokens.warmup <= tokens.spent:
            self.warmup, tokens.warmup, tokens.decay_start = self.updates + 1, 0, tokens.spent
        self._advance()

    def _advance(self) -> None:
        self.updates += 1
        self._apply()
        if self.scheduler and self._is_past_warmup:
            self.scheduler.step()

    @property
    def _is_past_warmup(self) -> bool:
        return self.updates > self.warmup and not self.tokens.warmup

    def current(self) -> dict[str, float]:
        """The first group's values, under their names in the log."""
        group = self.optimizer.param_groups[0]
        values = {"train/lr": float(group["lr"])}
        if "betas" in group:
            values["train/beta2"] = float(group["betas"][1])
        return values

    @property
    def warmup_differs(self) -> bool:
        """Whether a loaded warm-up is another than today's settings would give."""
        return self._planned_warmup != (self.warmup, self.tokens.warmup)

    @property
    def warmup_is_shorter(self) -> bool:
        """Whether that of today's settings would still have to end, and later than the loaded one."""
        loaded = max(self.warmup, self.updates), max(self.tokens.warmup, self.tokens.spent)
        later = [planned > end for planned, end in zip(self._planned_warmup, loaded, strict=True) if planned]
        return bool(later) and all(later)

    def describe_warmup(self) -> str:
        return plural(self.tokens.warmup, "token") if self.tokens.warmup else plural(self.warmup, "update")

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
            factor = min(map(anneal, self._progress(began["step"], began["updates"], began["tokens"])))
            for group, rate in zip(groups, began["rates"], strict=True):
                group["lr"] = rate * factor
        elif self.scheduler is None or not self._is_past_warmup:
            for group, peak in zip(groups, self.peaks, strict=True):
                group["lr"] = peak * self._factor(t)
        for group, init in zip(groups, self._beta2s, strict=False):
            first, _, *rest = group["betas"]
            group["betas"] = (first, max(init, 1 - t**-self.beta2.c) if t else init, *rest)

    def _factor(self, t: int) -> float:
        tokens = self.tokens
        if t < self.warmup or tokens.warmup:
            by_updates = (t + 1) / self.warmup if self.warmup else 0.0
            by_tokens = tokens.spent / tokens.warmup if tokens.warmup else 0.0
            return min(1.0, max(by_updates, by_tokens))
        if self.scheduler:
            return 1.0
        progress = self._progress(self.warmup, self.warmup, tokens.decay_start)
        shape = min(self._shape(each, **self.config.args) for each in progress)
        return self.config.floor + (1 - self.config.floor) * shape

    def _progress(self, step: int, updates: int, tokens: int) -> Iterator[Progress]:
        """Towards each of the run's ends, since it stood at so many steps, updates and tokens."""
        limit = self.tokens.limit
        if self.total or not limit:
            yield Progress.of(self.updates - updates, self.total - step, self.total)
        if limit:
            yield Progress.of(self.tokens.at_last_update - tokens, limit - tokens, limit)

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
        state["tokens"] = self.tokens.state_dict()
        return state | {"annealing": self.annealing} if self.annealing else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to the saved update under today's settings. The warm-up stays as it was first resolved."""
        self.warmup = state["warmup"]
        self.tokens = TokenBudget(self.tokens.limit, **state.get("tokens", {}))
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
                self._advance()
