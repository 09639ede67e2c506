"""What surrounds the loop: opening a launch, ending it, and the launches that train nothing."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from toolkit.console import log, log_file, printable
from toolkit.core.training import Training
from toolkit.distributed.agreement import refuse_disagreement
from toolkit.errors import TrainingError, UsageError
from toolkit.runtime import changes, result
from toolkit.runtime.dry_run import Rehearsal
from toolkit.runtime.logs import say_scores
from toolkit.runtime.records import find_record
from toolkit.runtime.recovery import Recovery
from toolkit.runtime.sharing import claim
from toolkit.runtime.summary import say_summary

_REPORT_EVERY = 5.0  # Seconds between notes for `toolkit status`.
_LONG_ROW = 256  # Tokens. Data with a longer example is tried on it before the first step.


class Launch:
    """A launch lasts until the run finishes or is stopped. A `break` out of the loop only pauses it."""

    def __init__(self, training: Training, recovery: Recovery) -> None:
        self.training, self.recovery, self.folder, self.world = training, recovery, training.folder, training.world
        self.begun, self.steps = False, 0
        self._since, self._reported = (0, 0.0), 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Claim the folder, resume, and open what the loop needs; close it all however the loop is left."""
        training, error, accepted = self.training, None, False
        if not self.begun:
            self._compare_ranks()
        with ExitStack() as stack:
            if folder := self.folder:
                stack.enter_context(claim(self.world, folder))
            try:
                self.recovery.resume()
                if folder:
                    training.metrics = self.world.on_main(lambda: find_record(folder.metrics, training.step)[0])
                self._since = (training.step, time.monotonic())
                if training.finished:
                    log.info("This run finished at step %d. Raise --max_steps or --epochs to train on.", training.step)
                else:
                    self._size_passes(remember=True)
                    if not self.begun and self._has_long_rows():
                        Rehearsal(training).try_longest_rows()
                    self._open(stack)
                if not self.begun:
                    training.call("on_run_start")
                    self.begun, self.steps = True, 0
                accepted = True
                if not training.finished:
                    self.report("running")
                self.recovery.begin()
                yield
            except Exception as raised:
                error = raised
                raise
            finally:
                state = "failed" if error else "finished" if training.finished and not self.begun else "stopped"
                if accepted or not isinstance(error, UsageError):
                    self.report(state, error)
                elif self.folder:  # A launch that is refused changes nothing.
                    self.folder.refused = True
                training.call("on_leave", error)

    def _compare_ranks(self) -> None:
        training, config = self.training, self.training.config
        if self.world.size == 1:
            return
        facts: dict[str, Any] = training.evaluator.samples()
        if training.feed.length and (training.origin or not config.eval.only):  # Only rank 0 reads an iterable.
            own = changes.data_identity(training.feed, config.seed, config.shuffle)
            facts |= {f"the training data's {name}": value for name, value in own.items()}
        if not training.engine.layout.splits_weights:  # Or only rank 0 has loaded any weights.
            own = changes.model_identity(training.model, training.task)
            facts |= {f"the model's {name}": value for name, value in own.items()}
        refuse_disagreement(self.world, facts, "Give every node the same files, and seed whatever makes the rows.")

    def _open(self, stack: ExitStack) -> None:
        training = self.training
        if self.folder:
            stack.enter_context(log_file(self.folder.path / "logs" / f"rank-{self.world.rank}.log"))
        if not self.begun:
            say_summary(training)
            training.model.train()
        stack.enter_context(training.control.listening())
        stack.callback(lambda: training.logs.close(for_good=not self.begun))
        stack.callback(self.recovery.drain)
        stack.callback(training.feed.rest)
        stack.callback(training.engine.use_evaluation_weights)
        stack.callback(training.engine.discard)
        training.logs.open(training.step)
        training.logs.show_progress(training.step, training.last_step)

    def _has_long_rows(self) -> bool:
        sets = (self.training.feed.data, *self.training.evaluator.sets.values())
        return any(getattr(data, "longest", 0) > _LONG_ROW for data in sets)

    def _size_passes(self, remember: bool) -> None:
        """Resolve `--micro_batch_size auto`. The choice is kept, since another would change the rounding."""
        training, config, folder = self.training, self.training.config, self.folder if remember else None
        if config.micro_batch_size != "auto":
            return
        engine = training.engine
        shape = config.batch_size, getattr(training.feed.data, "seq_len", None), engine.recomputes, engine.compiled
        key = f"{engine.layout.describe()}; {engine.layout.precision}; {shape}"
        known: dict[str, int] = self.world.on_main(lambda: folder.read("micro", {}) if folder else {})
        if key not in known:
            known[key] = Rehearsal(training).largest_micro_batch()
            self.world.on_main(lambda: folder.write("micro", known) if folder else None)
        log.info("--micro_batch_size auto is %d here.", known[key])
        config.micro_batch_size = known[key]
        training.feed.resize(known[key])

    def count_step(self) -> None:
        self.steps += 1
        if time.monotonic() - self._reported > _REPORT_EVERY:
            self.report("running")

    def report(self, state: str, error: Exception | None = None) -> None:
        """Leave a note for `toolkit status`. Of an error, the first rank to meet one does."""
        training, (first, began) = self.training, self._since
        self._reported = time.monotonic()
        if self.folder and (self.world.is_first("error note") if error else self.world.is_main):
            note: dict[str, Any] = {"state": state, "step": training.step, "last_step": training.last_step}
            if error:
                note["error"] = printable(f"{type(error).__name__} on rank {self.world.rank}: {error}")
            if state != "finished" and training.step > first:
                note["step_seconds"] = (self._reported - began) / (training.step - first)
            with suppress(OSError):  # A full disk is reported by the next save.
                if self.folder.read("status") != note:
                    self.folder.write("status", note)

    def conclude(self, stop: str | None) -> None:
        """End the launch. It does only what is still undone, since a kill may have come after the last checkpoint."""
        training = self.training
        training.logs.hide_progress()
        training.engine.use_evaluation_weights()
        if self.recovery.saved_step != training.step:  # A rollback or an interrupt came in the way.
            self.recovery.save(last=True)
        if training.finished:
            self._score_what_remains()
        else:
            how = "Run the same command again" if self.folder else "Call fit() again"
            log.info("Stopped after step %d, by %s. %s to carry on.", training.step, stop, how)
        training.tally.say_skips()
        training.control.obeyed(training.step)
        self.begun = False
        training.call("on_run_end")
        self.recovery.end()

    def _score_what_remains(self) -> None:
        training, evaluator, best, step = self.training, self.training.evaluator, self.training.best, self.training.step
        if best.out_of_patience:
            log.info("Finished early: %s has not improved since step %s.", best.key, best.step)
        elif training.feed.cursor.get("dry") and not training.plan.is_reached(step, training.feed.cursor):
            raise TrainingError(
                f"The data ran out at step {step}, short of the run's length, and cannot be read again. Pass data "
                "that each iter() starts anew, or let it end the run with epochs=1."
            )
        known = training.metrics if training.metrics.get("step") == step else {"step": step}
        unscored = [name for name in evaluator.sets if f"eval/{name}/loss" not in known]
        outdated = self._outdated([name for name in evaluator.sets if name not in unscored])
        scores = training.evaluate([name for name in unscored if name in evaluator.regular])
        if training.export_step != step:
            result.load_best(self.recovery, chosen_now=bool(self.steps))
        scores |= training.evaluate([name for name in unscored if name in evaluator.tests])
        if scores:
            ends_earlier = {"export_step": training.export_step} if training.export_step != step else {}
            training.metrics = known | scores | ends_earlier
            training.logs.write(training.metrics, amend=True)
        self._note_bases([name for name in evaluator.sets if self.steps or name in unscored])

        current = {key: value for key, value in training.metrics.items() if not _is_of(key, outdated)}
        say_scores(step, scores if self.steps else current, training.export_step)
        if outdated:  # The logged scores stay, as the record of the run.
            log.info("The evaluation has changed since the run ended, so its result is scored again.")
            scores = evaluator.score(outdated)
            say_scores(training.export_step, scores)
            training.metrics = current | scores

    def _outdated(self, names: list[str]) -> list[str]:
        """The sets whose logged scores measured something else than an evaluation would now."""
        if self.steps or not (folder := self.folder):
            return []
        noted = self.world.on_main(lambda: folder.read("scored", {}))
        return [name for name in names if noted.get(name) != self.training.evaluator.basis(name)]

    def _note_bases(self, names: list[str]) -> None:
        if (folder := self.folder) and names:
            bases = {name: self.training.evaluator.basis(name) for name in names}
            self.world.on_main(lambda: folder.write("scored", folder.read("scored", {}) | bases))

    def only_evaluate(self) -> None:
        training = self.training
        if not training.evaluator.sets:
            raise UsageError("--eval.only has nothing to evaluate. Give --data.validation or --data.test.")
        self._compare_ranks()
        step = result.load_for_scoring(self.recovery)
        say_summary(training)
        training.metrics = {"step": step, **training.evaluate(list(training.evaluator.sets))}
        say_scores(step, training.metrics)
        self.world.on_main(lambda: training.logs.write_alone(training.metrics))

    def dry_run(self) -> None:
        self._size_passes(remember=False)
        say_summary(self.training)
        self.training.metrics = Rehearsal(self.training).dry_run()


def _is_of(key: str, sets: list[str]) -> bool:
    return key.startswith(tuple(f"eval/{name}/" for name in sets))
