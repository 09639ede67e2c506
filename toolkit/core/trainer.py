"""The loop."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit import seeds
from toolkit.console import plural
from toolkit.core.blame import blame
from toolkit.core.config import TrainConfig
from toolkit.core.hook import Hook, Step, overrides
from toolkit.core.passes import forward, plan_passes
from toolkit.core.task import FunctionTask, Loss, Task
from toolkit.core.training import Training
from toolkit.distributed.device import explaining_memory
from toolkit.errors import TrainingError, UsageError
from toolkit.files import make_folder
from toolkit.loader.batches import Collate
from toolkit.metrics import Metric
from toolkit.metrics.recorder import Recorder, Reduce
from toolkit.runtime.control import STOPS
from toolkit.runtime.dry_run import Rehearsal
from toolkit.runtime.launch import Launch
from toolkit.runtime.recovery import Recovery
from toolkit.runtime.result import load_for_scoring
from toolkit.runtime.rollback import refuse_failed_end, roll_back
from toolkit.runtime.stored import open_run


class Trainer:
    """Trains `model` in place on `data`, with the loss that `task` gives. With an `output_dir`, it resumes."""

    def __init__(
        self,
        model: nn.Module,
        task: Task | Callable[[Any, Any], Loss],
        data: Any,
        config: TrainConfig,
        *,
        collate: Collate | None = None,
        evals: Any = None,
        metrics: Sequence[Metric] = (),
        hooks: Sequence[Hook] = (),
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        self.config, stored = open_run(config)
        self.model, self.hooks = model, list(hooks)
        self.task = task if isinstance(task, Task) else FunctionTask(task)
        self._training = training = Training(
            self,
            model,
            self.task,
            data,
            self.config,
            collate,
            evals,
            metrics,
            self.hooks,
            optimizer,
            scheduler,
            accelerator,
            stored,
        )
        self.engine, self.folder, self.clock = training.engine, training.folder, training.clock
        self.accelerator, self.optimizer = self.engine.accelerator, self.engine.optimizer
        self._recovery = Recovery(training)
        self._launch = Launch(training, self._recovery)

    @property
    def step(self) -> int:
        """Batches consumed so far."""
        return self._training.step

    @property
    def updates(self) -> int:
        """Steps that changed the weights."""
        return self._training.schedules.updates

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self._training.epoch

    @property
    def last_step(self) -> int | None:
        """The step that the run is planned to end with, where that is known."""
        return self._training.last_step

    @property
    def finished(self) -> bool:
        """Whether the run has reached its end, as opposed to having been stopped on the way."""
        return self._training.finished

    @property
    def export_step(self) -> int:
        """The step whose weights a finished run ends with."""
        return self._training.export_step

    @property
    def metrics(self) -> dict[str, float]:
        """Those of the last logged step."""
        return self._training.metrics

    @property
    def listed(self) -> dict[str, dict[str, list[Any]]]:
        """For each set in the last evaluation, the lists that metrics gathered, in row order."""
        return self._training.evaluator.listed

    def fit(self) -> dict[str, float]:
        """Train until the run finishes or is stopped. Returns the last step's metrics."""
        for _ in self.steps():
            pass
        return self.metrics

    def steps(self) -> Iterator[Step]:
        """The same loop as `fit`, a step at a time. After a `break`, calling it again carries on."""
        if self.config.eval.only or self.config.dry_run:
            (self._launch.only_evaluate if self.config.eval.only else self._launch.dry_run)()
            return
        training, stop = self._training, None
        with self._launch.running():
            while not (self.finished or stop):
                self._reseed("start")
                self.engine.use_training_weights()
                if training.plan.starts_epoch(self.step, training.feed.cursor):
                    training.call("on_epoch_start")
                training.call("on_step_start")
                epoch = self.epoch
                with explaining_memory("--micro_batch_size"):
                    step, stop, save = self._train()
                training.call("on_update" if step.updated else "on_skip", step)
                ruined = self.finished and not self.engine.weights_are_finite()
                if self.finished and self.updates and not ruined and training.guard.fails_to_the_end(self.step):
                    refuse_failed_end(self._recovery, step.reason)
                if not ((training.guard.in_trouble or ruined) and roll_back(self._recovery)):
                    stop = self._after(step, self.epoch > epoch, stop, save)
                yield step
            self._launch.conclude(stop)

    def evaluate(self) -> dict[str, float]:
        """Score the validation sets now, or without those the test sets. Hooks see it; the log and training do not."""
        training = self._training
        if not training.evaluator.sets:
            raise UsageError("There is nothing to evaluate. Give --data.validation, or evals= to the Trainer.")
        load_for_scoring(self._recovery)
        return training.evaluate(training.evaluator.regular or training.evaluator.tests)

    def record(self, name: str, value: Tensor | float, reduce: Reduce = "mean") -> None:
        """Log a value, reduced by mean, sum, max or l2 over all calls and ranks since the last log."""
        self._training.tally.recorder.record(name, value, reduce)

    def stop(self) -> None:
        """Save and leave the loop at the end of this step. A later `fit` carries on."""
        self._training.control.raised.add("trainer.stop()")

    def file(self, name: str) -> Path:
        """Where a hook can write a file of its own in the run's folder."""
        if self.folder is None:
            raise UsageError(f"{name} has nowhere to go. Give the run an output_dir.")
        self.folder.path.mkdir(parents=True, exist_ok=True)
        make_folder((self.folder.path / name).parent, self._training.access)  # It may come to hold rows.
        return self.folder.path / name

    def rehearsal(self) -> Rehearsal:
        """For the toolkit's own diagnostics, which try steps that change nothing."""
        return Rehearsal(self._training)

    def _train(self) -> tuple[Step, str | None, bool]:
        """One step. Returns it, the reason to stop if any rank has one, and whether any wants a checkpoint."""
        training, engine, layout, began = self._training, self.engine, self.engine.layout, time.perf_counter()
        with self.clock("data"):
            share = training.feed.peek()
            barred = training.guard.bars(share.step)
            passes = [] if barred else plan_passes(share, training.feed, self._hooked)
            weight = sum(each.weight for each in passes) / layout.tensor
            tokens = sum(self.task.tokens(each.batch) for each in passes if each.weight) / layout.tensor
        with self.clock("waiting"):  # For the rank whose rows come last.
            total_weight = layout.sum(engine.tensor(weight)).clamp(min=1e-30)

        measured, losses = Recorder(training.tally.metrics), []
        for index, each in enumerate(passes):
            with engine.accumulating() if index + 1 < len(passes) else nullcontext():
                with self.clock("forward"):
                    loss = forward(engine, self.task, each, measured, seeds.derive(self.config.seed, share.step))
                with self.clock("backward"):  # Gradients are averaged over data ranks, so multiply back to get the sum.
                    engine.backward(loss * (each.weight * layout.data_ranks / total_weight).to(loss.dtype))
            losses.append(loss.detach())
            if each.weight:
                training.call("on_batch_end", each.batch, losses[-1])

        self._launch.count_step()
        self._reseed("update")
        with self.clock("optimizer"):
            flags = training.control.flags(share.step, self._launch.steps)
            reading = engine.read([weight, tokens, self._recovery.saving, *flags])
            weight, tokens, saving, *stops, save = reading.extra
            if reason := barred or ("" if weight else "it has no targets"):
                kind, reading = "barred" if barred else "empty", reading._replace(loss=math.nan, grad_norm=math.nan)
            else:
                kind, reason = training.guard.judge(share.step, reading)
            if kind == "nonfinite":
                reason += f" ({blame(engine, share, passes, losses)})"
            used = training.schedules.current()
            engine.settle(reading, apply=not reason)
        if training.feed.advance():
            training.guard.forget()

        step = Step(share.step, reading.loss, reading.grad_norm, not reason, reason, kind)
        training.tally.add(step, used, measured, round(tokens), time.perf_counter() - began)
        training.logs.tick(step, training.tally.speed)
        if not saving:
            self._recovery.collect()
        return step, next((why for why, raised in zip(STOPS, stops, strict=True) if raised), None), bool(save)

    def _reseed(self, *where: int | str) -> None:
        """So that what hooks and optimizers draw depends only on the place in the run, and agrees between ranks."""
        seeds.reseed(seeds.derive(self.config.seed, self.step + 1, *where), self.engine.device)

    def _hooked(self, place: int, batch: Any) -> Any:
        self._reseed("hooks", place)
        for hook in self.hooks:
            with self._training.tally.recorder.listening():
                replacement = hook.on_batch_start(self, batch)
            batch = batch if replacement is None else replacement
        return batch

    def _after(self, step: Step, ends_epoch: bool, stop: str | None, save: bool) -> str | None:
        """Evaluate, log and save, as each is due. Returns the reason to stop, which a hook may have added."""
        training, config, number = self._training, self.config, step.number
        if not self.updates and (self.finished or training.tally.counters.skipped > 100 + training.guard.barred):
            raise TrainingError(f"All {plural(number, 'step')} were skipped, the last because {step.reason}.")
        if ends_epoch:
            training.call("on_epoch_end")

        scores: dict[str, float] = {}
        if self.finished or _due(number, config.eval.every) or (ends_epoch and config.eval.each_epoch):
            scores = training.evaluate(training.evaluator.regular)
        improved = training.best.update(number, scores) and bool(config.checkpoint.best)

        logged = self.finished or bool(scores) or _due(number, config.log.every)
        if logged:
            self._log(scores)
            training.tally.restart()
        # A signal or a hook may have raised a flag since the step's read. Asking again costs a collective.
        if training.world.size == 1 or ends_epoch or logged or overrides(self.hooks, "on_update", "on_skip"):
            stop = stop or min(set().union(*training.world.gather(training.control.raised.copy())), default=None)
        if stop and not logged:
            self._log({})  # Without a restart, so that later averages are those of an unbroken run.

        anchor = _due(number, config.checkpoint.every)
        if anchor or self.finished or stop or save or improved or _due(number, config.checkpoint.milestones):
            with self.clock("saving"):
                self._recovery.save(anchor, last=self.finished or bool(stop))
        elif self._recovery.saver and -number % (config.checkpoint.every or math.inf) <= 8:
            self._recovery.saver.expect()
        return stop

    def _log(self, scores: dict[str, float]) -> None:
        training = self._training
        training.metrics = metrics = training.tally.report() | scores
        training.call("on_log", metrics)
        training.metrics = {key: value if isinstance(value, int) else float(value) for key, value in metrics.items()}
        training.logs.write(training.metrics)
        training.logs.say(training.metrics, last=self.finished)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
