"""The scores of a finished run. Only those still missing are taken, since a kill may come after the last checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass

from toolkit.console import log
from toolkit.errors import TrainingError
from toolkit.evaluation.benchmark import Benchmark
from toolkit.evaluation.best import Best
from toolkit.evaluation.evaluator import Evaluator
from toolkit.experiment.folder import RunFolder
from toolkit.recovery.position import RunPosition
from toolkit.recovery.weights import Weights
from toolkit.runtime.logs import Logs, say_scores


@dataclass
class FinalScores:
    """Every rank makes the same calls."""

    folder: RunFolder | None
    position: RunPosition
    best: Best
    evaluator: Evaluator
    weights: Weights
    logs: Logs

    def complete(self, logged: Mapping[str, float], trained_now: bool) -> dict[str, float]:
        """Leave the model with the weights that the run ends with. Returns the last `logged` record, completed."""
        step, export_step, evaluator = self.position.step, self.position.export_step, self.evaluator
        self._explain_early_end()
        record = dict(logged) if logged.get("step") == step else {"step": step}
        missing = [name for name in evaluator.sets if not self._is_scored(name, record)]
        outdated = [] if trained_now else self._outdated([name for name in evaluator.sets if name not in missing])

        scores: dict[str, float] = {}
        if regular := [name for name in missing if name in evaluator.regular]:
            scores |= evaluator.evaluate(regular, step)
        if export_step != step:
            self.weights.end_with_best(chosen_now=trained_now)
        if tests := [name for name in missing if name in evaluator.tests]:
            scores |= evaluator.evaluate(tests, export_step)
        if scores:
            more = scores if export_step == step else scores | {"export_step": export_step}
            self.logs.amend(record, more)
            record |= more
        self._note_bases(list(evaluator.sets) if trained_now else missing)

        prefixes = tuple(f"eval/{name}/" for name in outdated)
        record = {key: value for key, value in record.items() if not key.startswith(prefixes)}
        say_scores(step, scores if trained_now else record, export_step)
        if outdated:  # The logged scores stay, as the record of the run.
            log.info("The evaluation has changed since the run ended, so its result is scored again.")
            scores = evaluator.score(outdated, export_step)
            say_scores(export_step, scores)
            record |= scores
        return record

    def _is_scored(self, name: str, record: Mapping[str, float]) -> bool:
        if isinstance(self.evaluator.sets[name], Benchmark):
            return any(key.startswith(f"eval/{name}/") for key in record)
        return f"eval/{name}/loss" in record

    def _explain_early_end(self) -> None:
        if self.best.out_of_patience:
            log.info("Finished early: %s has not improved since step %s.", self.best.key, self.best.step)
        elif not self.position.reached_its_length:
            raise TrainingError(
                f"The data ran out at step {self.position.step}, short of the run's length, and cannot be read again. "
                "Pass data that each iter() starts anew, or let it end the run with epochs=1."
            )

    def _outdated(self, names: list[str]) -> list[str]:
        """The sets whose logged scores measured something else than an evaluation would now."""
        if not (folder := self.folder):
            return []
        noted = self.evaluator.world.on_main(lambda: folder.read("scored", {}))
        return [name for name in names if noted.get(name) != self.evaluator.basis(name)]

    def _note_bases(self, names: list[str]) -> None:
        if (folder := self.folder) and names:
            bases = {name: self.evaluator.basis(name) for name in names}
            self.evaluator.world.on_main(lambda: folder.write("scored", folder.read("scored", {}) | bases))
