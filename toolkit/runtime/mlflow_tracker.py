"""Accelerate's MLflow tracker, which carries one run on through resumes and rollbacks."""

import os
import re
from contextlib import suppress
from typing import Any

import mlflow
from accelerate.tracking import MLflowTracker
from mlflow.exceptions import MlflowException
from mlflow.tracking import fluent

from toolkit.runtime.tracked_run import TrackedRun

ID_TAG = "toolkit.run"
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_RETRIES = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"


class MLflow(MLflowTracker):
    """The server gives a run its id, so a later launch finds it by a tag.

    It is made, and left, on the thread that trains. All else happens on another.
    """

    def __init__(self, tracked: TrackedRun) -> None:
        super().__init__(tracked.project, run_name=tracked.name)
        self.tracked = tracked
        if "project" in tracked.given:
            self.experiment_name = tracked.project
        # Each thread has its own active run, and a hook's `mlflow.log_artifact` must find this one.
        self._runs_of_training: list[Any] = []
        with suppress(AttributeError):
            self._runs_of_training = fluent._active_run_stack.get()
        active = mlflow.active_run()
        self._parent = active if active and ID_TAG not in active.data.tags else None  # The user's own.
        self.active_run: Any = None
        # The client's own retries would hide an outage for minutes, and draw from the generator that training seeds.
        self._limits_retries = _RETRIES not in os.environ
        os.environ.setdefault(_RETRIES, "0")

    def start(self) -> None:
        client, tags = mlflow.MlflowClient(), {**(self.tags or {}), ID_TAG: self.tracked.id}
        experiment = self._experiment(client)
        earlier = client.search_runs([experiment], f"tags.`{ID_TAG}` = '{self.tracked.id}'", max_results=1)
        if self._parent:
            tags["mlflow.parentRunId"] = self._parent.info.run_id
        run_id = self.run_id or (earlier[0].info.run_id if earlier else None)
        self.active_run = mlflow.start_run(run_id, experiment, self.run_name, tags=tags)
        if not self.tracked.is_over:
            self._runs_of_training.append(self.active_run)

    def _experiment(self, client: mlflow.MlflowClient) -> str:
        if found := client.get_experiment_by_name(self.experiment_name):
            return found.experiment_id
        try:
            return client.create_experiment(self.experiment_name)
        except MlflowException:
            if found := client.get_experiment_by_name(self.experiment_name):  # Another run of the sweep was quicker.
                return found.experiment_id
            raise

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        """A parameter cannot change, so a later value becomes a tag."""
        data, now = self.active_run.data, {name: str(value) for name, value in values.items()}
        super().store_init_configuration({name: value for name, value in now.items() if name not in data.params})
        changes = {}
        for name in now.keys() & data.params:
            last = data.tags.get(f"changed.{name}", data.params[name]).partition(" (after step ")[0]
            if last != now[name]:
                changes[f"changed.{name}"] = f"{now[name]} (after step {self.tracked.step})"
        if changes:
            mlflow.set_tags(changes)

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """One name with a character that MLflow refuses would cost the whole record."""
        super().log({re.sub(r"[^/\w.\- :]", "_", name): value for name, value in values.items()}, step, **kwargs)

    def finish(self) -> None:
        status = _STATUSES[self.tracked.outcome]
        if mlflow.active_run():
            mlflow.end_run(status)
        else:  # A second try.
            mlflow.MlflowClient().set_terminated(self.active_run.info.run_id, status)

    def leave(self) -> None:
        if self.active_run in self._runs_of_training:
            self._runs_of_training.remove(self.active_run)
        if self._limits_retries:
            os.environ.pop(_RETRIES, None)
