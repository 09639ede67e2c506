"""`--eval.at_start`: the scores before a run's first step."""

from collections.abc import Mapping
from dataclasses import dataclass

from toolkit.console import log
from toolkit.evaluation.evaluator import Evaluator
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.metrics_file import first_record
from toolkit.recovery.checkpointer import Checkpointer
from toolkit.runtime.logs import Logs, say_scores
from toolkit.runtime.meter import Meter


@dataclass
class Baseline:
    """It is only logged: it is never the best score, and it uses up no patience. Every rank makes the same calls."""

    folder: RunFolder | None
    evaluator: Evaluator
    meter: Meter
    logs: Logs
    checkpointer: Checkpointer

    def take(self, step: int, logged: Mapping[str, float]) -> dict[str, float]:
        """Score the run at `step`, if that is due. Returns the last record, which so far is `logged`.

        Call it before the start is saved, so that a rollback or a resume finds hooks that have seen it.
        """
        evaluator = self.evaluator
        if not (evaluator.config.at_start and (evaluator.regular or evaluator.hooks.evaluate)):
            return dict(logged)
        if step != self.checkpointer.state.start_step or "train/loss" in logged:
            self._say_if_missed(step)
            return dict(logged)
        if self.checkpointer.saved_step == step and "train/tokens" in logged:
            return dict(logged)

        with self.meter.apart() as recorded:
            scores = evaluator.evaluate(evaluator.regular, step)
        scores = {key: value if isinstance(value, int) else float(value) for key, value in (recorded | scores).items()}
        record = {"step": step, **self.meter.spent(), **scores}
        self.logs.write_first(record)
        say_scores(step, record)
        return record

    def _say_if_missed(self, step: int) -> None:
        if self.folder and self.evaluator.world.is_main and "train/loss" in first_record(self.folder.metrics):
            log.warning(
                "--eval.at_start comes too late for a run at step %d. To score the starting model, run the command "
                "with --eval.only and another --output_dir.",
                step,
            )
