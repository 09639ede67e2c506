"""Accelerate's wandb tracker, which carries one run on through resumes and rollbacks."""

import os
from typing import Any

import wandb
from accelerate.tracking import WandBTracker

from toolkit.runtime.tracked_run import TrackedRun

_started: set[str] = set()  # The ids of the runs that this module has started.


class WandB(WandBTracker):
    """wandb drops a record whose own step goes backwards. So the step is a value, and the axis of every chart."""

    def __init__(self, tracked: TrackedRun, seconds_to_finish: float) -> None:
        self.tracked = tracked
        settings = {}
        if "finish_timeout" in dir(wandb.Settings()) and "WANDB_FINISH_TIMEOUT" not in os.environ:
            # Or Python's exit waits for as long as the server is down.
            settings = {"finish_timeout": seconds_to_finish, "finish_timeout_raises": True}
        super().__init__(
            self._choose("project", tracked.project),
            id=os.environ.get("WANDB_RUN_ID") or tracked.id,
            name=self._choose("name", tracked.name),
            resume=os.environ.get("WANDB_RESUME") or "allow",
            settings=settings,
        )

    def _choose(self, what: str, ours: str) -> str:
        return ours if what in self.tracked.given else os.environ.get(f"WANDB_{what.upper()}") or ours

    def start(self) -> None:
        active = wandb.run
        if active and active.id in _started and active.id != self.init_kwargs["id"]:
            self.init_kwargs["reinit"] = "create_new"  # That one is of a Trainer whose loop is paused.
        super().start()
        _started.add(self.init_kwargs["id"])
        self.run.define_metric("step", hidden=True)
        self.run.define_metric("*", step_metric="step")

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self.run.config.update(values, allow_val_change=True)

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self.run.log(values if step is None else {**values, "step": step}, **kwargs)

    def finish(self) -> None:
        try:
            self.run.finish(exit_code=int(self.tracked.outcome == "failed"))
        except TimeoutError:
            raise RuntimeError("not all is uploaded. `wandb sync --include-online` sends the rest") from None
