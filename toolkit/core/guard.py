"""Decides which steps are not applied, and when skipping is no longer enough."""

import re
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from toolkit.console import log, plural
from toolkit.core.engine import StepStats
from toolkit.errors import TrainingError
from toolkit.settings import SettingError, Settings, setting

WINDOW, WARM = 128, 64  # A spike is judged against the last WINDOW accepted steps, once there are WARM.
# Rare data looks like a spike. So the first RARE in a row are applied, unless their loss or gradient norm is this many
# times the largest that the run has ever accepted.
RARE, BEYOND_DATA = 2, (4, 20)
MOST_FIRST_SKIPS = 100  # Before the first update.


@dataclass
class GuardConfig(Settings):
    """When to skip a bad step, and when to roll back to a checkpoint."""

    spikes: bool = False
    """Also skip steps whose loss or gradient norm stays far above that of the last 128, or is beyond any seen."""
    sigmas: float = setting(6.0, minimum=0)
    """How many standard deviations above the mean make a spike."""
    patience: int = setting(10, minimum=1, neutral=True)
    """Bad steps in a row that bring a rollback."""
    rollbacks: int = setting(3, minimum=0, neutral=True)
    """Rollbacks after which the run stops with an error; 0 turns rolling back off."""


def parse_ranges(text: str, flag: str) -> list[tuple[int, int]]:
    ranges = []
    for part in filter(str.strip, text.split(",")):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
            raise SettingError(flag, f"cannot use {part!r}. Write step numbers from 1, as in 2-5,9.")
        ranges.append((int(match[1]), int(match[2] or match[1])))
    return ranges


class Verdict(NamedTuple):
    kind: Literal["updated", "overflow", "nonfinite", "spike"]
    """As in `Step`."""
    reason: str = ""
    """Why the step must not be applied, if so."""

    @property
    def should_update(self) -> bool:
        return self.kind == "updated"


class Guard:
    """Sees only numbers that are the same on every rank, so its decisions are too."""

    history: deque[tuple[float, float]]
    spikes: list[int]
    """The steps in the window that were skipped as spikes."""
    streak: int
    """Bad steps since `last_update`; `only_spikes` says whether all of them were finite."""
    only_spikes: bool
    last_update: int
    """The last step that was applied and no spike."""
    peaks: list[float]
    unusual: int
    """Spikes in a row that were applied."""

    def __init__(self, config: GuardConfig, skip_batches: str) -> None:
        self.config, self.requested = config, parse_ranges(skip_batches, "skip_batches")
        self.rollbacks: list[dict[str, Any]] = []
        """Every rollback so far. Unlike the rest of the state, this never rewinds."""
        self.load_state_dict({})

    def excludes(self, step: int) -> str:
        """Why this step's batch is not to be run at all, if so."""
        if any(first <= step <= last for first, last in self.requested):
            return "it is in --skip_batches"
        if any(rollback["first"] <= step <= rollback["at"] for rollback in self.rollbacks):
            return "its batch led to a rollback"
        return ""

    def judge(self, step: int, stats: StepStats) -> Verdict:
        if stats.overflow:
            return Verdict("overflow", "its fp16 gradients overflowed, and the loss scale was lowered")
        if not stats.finite:
            self.streak, self.only_spikes = self.streak + 1, False
            return Verdict("nonfinite", "its loss or gradient is not finite")
        if spike := self._spike(stats):
            if self._may_be_rare_data(stats):
                log.debug("Step %d was applied, although %s.", step, spike)
                self.unusual += 1
                return Verdict("updated")
            if not self._is_new_level(step):
                self.streak += 1
                return Verdict("spike", spike)
        self.history.append((stats.loss, stats.grad_norm))
        self.peaks = np.maximum(self.peaks, self.history[-1]).tolist()
        self.last_update, self.streak, self.unusual, self.only_spikes = step, 0, 0, True
        return Verdict("updated")

    def _spike(self, stats: StepStats) -> str:
        if not self.config.spikes or len(self.history) < WARM:
            return ""
        history = np.array(self.history)
        limits = history.mean(0) + self.config.sigmas * history.std(0)
        values = zip(("loss", "gradient norm"), (stats.loss, stats.grad_norm), limits, strict=True)
        for name, value, limit in values:
            if value > limit:
                return f"its {name} spiked to {value:.4g} (limit {limit:.4g})"
        return ""

    def _may_be_rare_data(self, stats: StepStats) -> bool:
        within = np.less_equal((stats.loss, stats.grad_norm), np.multiply(self.peaks, BEYOND_DATA)).all()
        return bool(within) and not self.streak and self.unusual < RARE

    def _is_new_level(self, step: int) -> bool:
        """Count a spike. Scattered ones make no streak, so only their number can end the skipping."""
        self.spikes = [earlier for earlier in self.spikes if earlier > step - WINDOW] + [step]
        if many := len(self.spikes) >= 3 * self.config.patience:
            self.accept_shift(step)
        return many

    def fails_to_the_end(self, step: int) -> bool:
        """At the last step: whether several have gone by since a good one. A single bad batch is only skipped."""
        return self.streak > 0 and step - self.last_update > 1 and not self.excludes(step)

    def refuse_only_skipping(self, step: int, skipped: int, reason: str, is_last: bool) -> None:
        """For a run that has made no update yet."""
        requested = sum(last - first + 1 for first, last in self.requested)
        if is_last or skipped > requested + MOST_FIRST_SKIPS:
            raise TrainingError(f"All {plural(step, 'step')} were skipped, the last because {reason}.")

    @property
    def bad_steps(self) -> int:
        """In a row, up to the last."""
        return self.streak + self.unusual

    @property
    def in_trouble(self) -> bool:
        return self.streak > 0 and self.bad_steps >= self.config.patience

    @property
    def returns(self) -> list[int]:
        """The step that each rollback went back to."""
        return [rollback["to"] for rollback in self.rollbacks]

    def is_shift(self, step: int) -> bool:
        """Whether these spikes came straight back after a rollback had skipped the batches blamed for them."""
        recent = [r for r in self.rollbacks if r["spikes"] and r["at"] < step <= r["at"] + 3 * self.config.patience]
        if self.only_spikes and recent:
            recent[-1]["shift"] = True
        return self.only_spikes and bool(recent)

    def accept_shift(self, step: int) -> None:
        log.warning("Step %d: the loss has stayed high, so the guard no longer takes it for a spike.", step)
        self.forget()

    def forget(self) -> None:
        self.history.clear()
        self.spikes, self.streak, self.unusual = [], 0, 0

    @property
    def exhausted(self) -> bool:
        """A rollback that turned out to have met a lasting shift does not count towards the limit."""
        return sum(not rollback["shift"] for rollback in self.rollbacks) >= self.config.rollbacks

    def needs_before(self, start: int) -> int:
        """A rollback returns to before this step: the last update may itself be what did the harm."""
        return max(self.last_update, start + 1, *(step + 1 for step in self.returns))

    def decide_rollback(self, step: int, target: int) -> dict[str, Any]:
        first = max(self.last_update, target + 1)
        self.rollbacks.append({"at": step, "to": target, "first": first, "spikes": self.only_spikes, "shift": False})
        return self.rollbacks[-1]

    def state_dict(self) -> dict[str, Any]:
        names = ("spikes", "streak", "only_spikes", "last_update", "peaks", "unusual", "rollbacks")
        return {"history": [list(pair) for pair in self.history], **{name: getattr(self, name) for name in names}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = deque(state.get("history", ()), maxlen=WINDOW)
        self.spikes = state.get("spikes", [])
        self.streak = state.get("streak", 0)
        self.only_spikes = state.get("only_spikes", True)
        self.last_update = state.get("last_update", 0)
        self.peaks = state.get("peaks") or np.max([(0.0, 0.0), *self.history], axis=0).tolist()
        self.unusual = state.get("unusual", 0)
        # The list in the run's folder may be newer than the checkpoint's.
        self.rollbacks = max(state.get("rollbacks", []), self.rollbacks, key=len)
