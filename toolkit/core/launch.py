"""What surrounds the loop: opening a launch, ending it, and the launches that train nothing."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from toolkit.console import log, log_file
from toolkit.core.logs import say_scores
from toolkit.core.parallel.sharing import claim
from toolkit.core.records import find_record
from toolkit.core.rehearsal import Rehearsal
from toolkit.core.summary import say_summary
from toolkit.errors import UsageError

if TYPE_CHECKING:
    from toolkit.core.trainer import Trainer

_REPORT_EVERY = 5.0  # Seconds between notes for `toolkit status`.


class Launch:
    """A launch lasts until the run finishes or is stopped. A `break` out of the loop only pauses it."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.folder, self.world = trainer, trainer.folder, trainer.engine.layout.world
        self.begun, self.steps = False, 0
        self._since, self._reported = (0, 0.0), 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Claim the folder, resume, and open what the loop needs; close it all however the loop is left."""
        trainer, error = self.trainer, None
        with ExitStack() as stack:
            if folder := self.folder:
                stack.enter_context(claim(self.world, folder))
            try:
                trainer._recovery.resume()
                if folder:
                    trainer.metrics = self.world.on_main(lambda: find_record(folder.metrics, trainer.step)[0])
                self._since = (trainer.step, time.monotonic())
                if trainer.finished:
                    log.info("This run finished at step %d. Raise --max_steps or --epochs to train on.", trainer.step)
                    say_scores(trainer.step, trainer.metrics)
                else:
                    self._size_passes(remember=True)
                    self._open(stack)
                if not self.begun:
                    self.begun, self.steps = True, 0
                    trainer._call("on_run_start")
                trainer._recovery.begin()
                yield
            except Exception as raised:
                error = raised
                raise
            finally:
                state = "failed" if error else "finished" if trainer.finished and not self.begun else "stopped"
                if self.begun or not isinstance(error, UsageError):  # A launch that is refused changes nothing.
                    self.report(state, error)
                trainer._call("on_leave", error)

    def _open(self, stack: ExitStack) -> None:
        trainer = self.trainer
        if self.folder:
            stack.enter_context(log_file(self.folder.path / "logs" / f"rank-{self.world.rank}.log"))
        if not self.begun:
            say_summary(trainer)
            trainer.model.train()
        stack.enter_context(trainer._control.listening())
        stack.callback(lambda: trainer._logs.close(for_good=not self.begun))
        stack.callback(trainer._recovery.drain)
        stack.callback(trainer._feed.rest)
        stack.callback(trainer.engine.discard)
        trainer._logs.open(trainer.step)
        trainer._logs.show_progress(trainer.step, trainer.last_step)
        self.report("running")

    def _size_passes(self, remember: bool) -> None:
        """Resolve `--micro_batch_size auto`. The choice is kept, since another would change the rounding."""
        trainer, config, folder = self.trainer, self.trainer.config, self.folder if remember else None
        if config.micro_batch_size != "auto":
            return
        engine = trainer.engine
        shape = config.batch_size, getattr(trainer._feed.data, "seq_len", None), engine.recomputes, engine.compiled
        key = f"{engine.layout.describe()}; {engine.layout.precision}; {shape}"
        known: dict[str, int] = self.world.on_main(lambda: folder.read("micro", {}) if folder else {})
        if key not in known:
            known[key] = Rehearsal(trainer).largest_micro_batch()
            self.world.on_main(lambda: folder.write("micro", known) if folder else None)
        log.info("--micro_batch_size auto is %d here.", known[key])
        config.micro_batch_size = known[key]
        trainer._feed.resize(known[key])

    def count_step(self) -> None:
        self.steps += 1
        if time.monotonic() - self._reported > _REPORT_EVERY:
            self.report("running")

    def report(self, state: str, error: Exception | None = None) -> None:
        """Leave a note for `toolkit status`. Of an error, the first rank to meet one does."""
        trainer, (first, began) = self.trainer, self._since
        self._reported = time.monotonic()
        if self.folder and (self.world.is_first("error note") if error else self.world.is_main):
            note: dict[str, Any] = {"state": state, "step": trainer.step, "last_step": trainer.last_step}
            if error:
                note["error"] = f"{type(error).__name__} on rank {self.world.rank}: {error}"
            if state != "finished" and trainer.step > first:
                note["step_seconds"] = (self._reported - began) / (trainer.step - first)
            with suppress(OSError):  # A full disk is reported by the next save.
                if self.folder.read("status") != note:
                    self.folder.write("status", note)

    def conclude(self, stop: str | None) -> None:
        """End the launch. It does only what is still undone, since a kill may have come after the last checkpoint."""
        trainer = self.trainer
        trainer._logs.hide_progress()
        if trainer._recovery.saved_step != trainer.step:  # A rollback or an interrupt came in the way.
            trainer._recovery.save(last=True)
        if trainer.finished:
            self._score_what_remains()
        else:
            how = "Run the same command again" if self.folder else "Call fit() again"
            log.info("Stopped after step %d, by %s. %s to carry on.", trainer.step, stop, how)
        trainer._tally.say_skips()
        trainer._control.obeyed(trainer.step)
        self.begun = False
        trainer._call("on_run_end")
        trainer._recovery.end()

    def _score_what_remains(self) -> None:
        trainer, evaluator, best, step = self.trainer, self.trainer._evaluator, self.trainer._best, self.trainer.step
        if best.out_of_patience:
            log.info("Finished early: %s has not improved since step %s.", best.key, best.step)
        elif trainer._feed.cursor.get("dry") and step < (trainer.last_step or 0):
            log.warning("The data ran out at step %d, short of the plan, and cannot be read again.", step)
        known = trainer.metrics if trainer.metrics.get("step") == step else {"step": step}
        unscored = [name for name in evaluator.sets if f"eval/{name}/loss" not in known]
        scores = trainer._evaluate([name for name in unscored if name in evaluator.regular])
        if trainer.final_step != step:
            trainer._recovery.load_best()
        scores |= trainer._evaluate([name for name in unscored if name in evaluator.tests])
        if scores:
            trainer.metrics = known | scores
            trainer._logs.write(trainer.metrics, amend=True)
            say_scores(step, scores)

    def only_evaluate(self) -> None:
        trainer = self.trainer
        if not trainer._evaluator.sets:
            raise UsageError("--eval.only has nothing to evaluate. Give --data.validation or --data.test.")
        step = trainer._recovery.load_for_scoring()
        say_summary(trainer)
        trainer.metrics = {"step": step, **trainer._evaluate(list(trainer._evaluator.sets))}
        say_scores(step, trainer.metrics)
        self.world.on_main(lambda: trainer._logs.write_alone(trainer.metrics))

    def dry_run(self) -> None:
        self._size_passes(remember=False)
        say_summary(self.trainer)
        self.trainer.metrics = Rehearsal(self.trainer).dry_run()
