"""The tokens that a run has taken, which under `--max_tokens` decide its end and its learning rate."""

from dataclasses import asdict, dataclass
from typing import Any

from toolkit.errors import UsageError


@dataclass
class TokenBudget:
    """A run without a limit counts too, since a later launch may give it one."""

    limit: int | None = None
    warmup: int = 0
    """Where the warm-up will end, while one that is measured in tokens lasts."""
    decay_start: int = 0
    """Where the warm-up has ended."""
    spent: int = 0
    at_last_update: int = 0
    """The schedule stands here: a step that is skipped spends tokens, and does not move it."""
    before_last_step: int = 0

    def spend(self, tokens: int) -> None:
        if self.limit and not (self.spent or tokens):
            raise UsageError("--max_tokens would never be reached, since the task's tokens() counts none in a step.")
        self.before_last_step, self.spent = self.spent, self.spent + tokens

    @property
    def is_spent(self) -> bool:
        return self.limit is not None and self.spent >= self.limit

    @property
    def is_passed(self) -> bool:
        """Whether a run with this limit would have ended at an earlier step."""
        return self.limit is not None and self.before_last_step >= self.limit

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "limit"}
