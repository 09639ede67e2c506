"""The loop."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.console import plural
from toolkit.core import seeds
from toolkit.core.batches import Collate, Feed
from toolkit.core.best import Best
from toolkit.core.blame import blame
from toolkit.core.clock import Clock
from toolkit.core.config import TrainConfig
from toolkit.core.control import STOPS, Control
from toolkit.core.engine import Engine
from toolkit.core.evaluation import Evaluator
from toolkit.core.folder import RunFolder
from toolkit.core.guard import Guard
from toolkit.core.hook import Hook, Step, overrides
from toolkit.core.launch import Launch
from toolkit.core.logs import Logs
from toolkit.core.parallel import Layout
from toolkit.core.parallel.allocator import keep_freed_memory
from toolkit.core.passes import explaining_memory, forward, plan_passes
from toolkit.core.plan import Plan
from toolkit.core.recovery import Recovery
from toolkit.core.tally import Tally
from toolkit.core.task import FunctionTask, Loss, Task
from toolkit.errors import TrainingError, UsageError
from toolkit.metrics import Metric
from toolkit.metrics.recorder import Recorder, Reduce
from toolkit.optim import Schedules, build_optimizer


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
        self.config = config = replace(config)  # Checks it again, in case it was edited.
        config.refuse_overridden(optimizer, scheduler)
        self.model, self.hooks = model, list(hooks)
        self.task = task if isinstance(task, Task) else FunctionTask(task)
        self.folder = RunFolder(config.output_dir) if config.output_dir else None
        self.metrics: dict[str, float] = {}
        """The last logged step's."""
        if config.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

        layout = Layout(config.parallel, config.precision, accelerator)
        if config.tune_allocator and layout.device.type == "cpu":
            keep_freed_memory()
        self._feed = Feed(
            [None] if data is None and config.eval.only else data,
            collate,
            self.task.weight,
            layout,
            sizes=lambda step: self._plan.batch_size(step),
            micro=config.rows_per_pass,
            seed=config.seed,
            shuffle=config.shuffle,
            workers=config.workers,
        )
        self._plan: Plan = Plan(config, self._feed.length, endless=getattr(data, "endless", False))
        self._passed_optimizer = optimizer is not None
        self.engine = Engine(
            model,
            optimizer or partial(build_optimizer, config=config.optim),
            max_grad_norm=config.optim.max_grad_norm,
            handlers=[lambda _: self._call("on_gradients")],
            compile=config.compile,
            activation_checkpointing=config.activation_checkpointing,
            _layout=layout,
            _split=self.task.split,
        )
        self.accelerator, self.optimizer, self._world = self.engine.accelerator, self.engine.optimizer, layout.world
        total = self._plan.last_step(0, self._feed.cursor)
        self._schedules = self.engine.scheduler = Schedules(
            self.optimizer, total, config.schedule, config.beta2, scheduler
        )
        with seeds.seeded(config.seed, layout.device):
            self._task_summary = self.task.setup(self.engine)
        metrics = [*metrics, *self.task.metrics]
        self._evaluator = Evaluator(self.engine, self.task, evals, collate, metrics, config)
        self._best = Best(config, self._evaluator)
        self._tally = Tally(metrics, layout)
        self._guard = Guard(config.guard, config.skip_batches)
        self._control = Control(config, self.folder, layout.world.is_main)
        self._logs = Logs(config, self.folder, self.accelerator)
        self._recovery = Recovery(self)
        self._launch = Launch(self)
        self.clock = Clock(layout.device)

    @property
    def step(self) -> int:
        """Batches consumed so far."""
        return self._feed.step

    @property
    def updates(self) -> int:
        """Steps that changed the weights."""
        return self._schedules.updates

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self._plan.epochs_done(self.step, self._feed.cursor)

    @property
    def last_step(self) -> int | None:
        """The step that the run is planned to end with, where that is known."""
        return self._schedules.total or None

    @property
    def finished(self) -> bool:
        """Whether the run has reached its end, as opposed to having been stopped on the way."""
        return self._plan.is_over(self.step, self._feed.cursor) or self._best.out_of_patience

    @property
    def final_step(self) -> int:
        """The step whose weights a finished run ends with."""
        return (self._best.step if self.config.checkpoint.ends_with_best and self.folder else None) or self.step

    @property
    def listed(self) -> dict[str, dict[str, list[Any]]]:
        """For each set in the last evaluation, the lists that metrics gathered, in row order."""
        return self._evaluator.listed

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
        with self._launch.running():
            stop = None
            while not (self.finished or stop):
                self._reseed("start")
                if self._plan.starts_epoch(self.step, self._feed.cursor):
                    self._call("on_epoch_start")
                self._call("on_step_start")
                epoch = self.epoch
                with explaining_memory("--micro_batch_size"):
                    step, stop, save = self._train()
                self._call("on_update" if step.updated else "on_skip", step)
                ruined = self.finished and not self.engine.weights_are_finite()
                if not ((self._guard.in_trouble or ruined) and self._recovery.recover()):
                    stop = self._after(step, self.epoch > epoch, stop, save)
                yield step
            self._launch.conclude(stop)

    def evaluate(self) -> dict[str, float]:
        """Score the evaluation sets now. Nothing is logged, and training goes on as if this had not happened."""
        if not self._evaluator.sets:
            raise UsageError("There is nothing to evaluate. Give --data.validation, or evals= to the Trainer.")
        self._recovery.load_for_scoring()
        return self._evaluate(self._evaluator.regular or self._evaluator.tests)

    def record(self, name: str, value: Tensor | float, reduce: Reduce = "mean") -> None:
        """Log a value, reduced by mean, sum, max or l2 over all calls and ranks since the last log."""
        self._tally.recorder.record(name, value, reduce)

    def stop(self) -> None:
        """Save and leave the loop at the end of this step. A later `fit` carries on."""
        self._control.raised.add("trainer.stop()")

    def file(self, name: str) -> Path:
        """Where a hook can write a file of its own in the run's folder."""
        if self.folder is None:
            raise UsageError(f"{name} has nowhere to go. Give the run an output_dir.")
        (self.folder.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder.path / name

    def _train(self) -> tuple[Step, str | None, bool]:
        """One step. Returns it, the reason to stop if any rank has one, and whether any wants a checkpoint."""
        engine, layout, began = self.engine, self.engine.layout, time.perf_counter()
        with self.clock("data"):
            share = self._feed.peek()
            barred = self._guard.bars(share.step)
            passes = [] if barred else plan_passes(share, self._feed, self._hooked)
            weight = sum(each.weight for each in passes) / layout.tensor
            tokens = sum(self.task.tokens(each.batch) for each in passes if each.weight) / layout.tensor
        with self.clock("waiting"):  # For the rank whose rows come last.
            total_weight = layout.sum(engine.tensor(weight)).clamp(min=1e-30)

        measured, losses = Recorder(self._tally.metrics), []
        for index, each in enumerate(passes):
            with engine.accumulating() if index + 1 < len(passes) else nullcontext():
                with self.clock("forward"):
                    loss = forward(engine, self.task, each, measured, seeds.derive(self.config.seed, share.step))
                with self.clock("backward"):  # Gradients are averaged over data ranks, so multiply back to get the sum.
                    engine.backward(loss * (each.weight * layout.data_ranks / total_weight).to(loss.dtype))
            losses.append(loss.detach())
            if each.weight:
                self._call("on_batch_end", each.batch, losses[-1])

        self._launch.count_step()
        self._reseed("update")
        with self.clock("optimizer"):
            flags = self._control.flags(share.step, self._launch.steps)
            reading = engine.read([weight, tokens, self._recovery.saving, *flags])
            weight, tokens, saving, *stops, save = reading.extra
            if reason := barred or ("" if weight else "it has no targets"):
                reading = reading._replace(loss=math.nan, grad_norm=math.nan)
            elif (reason := self._guard.judge(share.step, reading)) and not (reading.finite or reading.overflow):
                reason += f" ({blame(engine, share, passes, losses)})"
            used = self._schedules.current()
            engine.settle(reading, apply=not reason)
        if self._feed.advance():
            self._guard.forget()

        step = Step(share.step, reading.loss, reading.grad_norm, not reason, reason, bool(barred) or reading.overflow)
        self._tally.add(step, used, measured, round(tokens), time.perf_counter() - began, reading.overflow)
        self._logs.tick(step, self._tally.speed)
        if not saving:
            self._recovery.collect()
        return step, next((why for why, raised in zip(STOPS, stops, strict=True) if raised), None), bool(save)

    def _reseed(self, *where: int | str) -> None:
        """So that what hooks and optimizers draw depends only on the place in the run, and agrees between ranks."""
        seeds.reseed(seeds.derive(self.config.seed, self.step + 1, *where), self.engine.device)

    def _hooked(self, place: int, batch: Any) -> Any:
        self._reseed("hooks", place)
        for hook in self.hooks:
            with self._tally.recorder.listening():
                replacement = hook.on_batch_start(self, batch)
            batch = batch if replacement is None else replacement
        return batch

    def _after(self, step: Step, ends_epoch: bool, stop: str | None, save: bool) -> str | None:
        """Evaluate, log and save, as each is due. Returns the reason to stop, which a hook may have added."""
        config, number = self.config, step.number
        if not self.updates and (self.finished or self._tally.counters.skipped > 100 + self._guard.barred):
            raise TrainingError(f"All {plural(number, 'step')} were skipped, the last because {step.reason}.")
        if ends_epoch:
            self._call("on_epoch_end")

        scores: dict[str, float] = {}
        if self.finished or _due(number, config.eval.every) or (ends_epoch and config.eval.each_epoch):
            scores = self._evaluate(self._evaluator.regular)
        improved = self._best.update(number, scores) and bool(config.checkpoint.best)

        logged = self.finished or bool(scores) or _due(number, config.log.every)
        if logged:
            self._log(scores)
            self._tally.restart()
        # A signal or a hook may have raised a flag since the step's read. Asking again costs a collective.
        if self._world.size == 1 or ends_epoch or logged or overrides(self.hooks, "on_update", "on_skip"):
            stop = stop or min(set().union(*self._world.gather(self._control.raised.copy())), default=None)
        if stop and not logged:
            self._log({})  # Without a restart, so that later averages are those of an unbroken run.

        anchor = _due(number, config.checkpoint.every)
        if anchor or self.finished or stop or save or improved or _due(number, config.checkpoint.milestones):
            with self.clock("saving"):
                self._recovery.save(anchor, last=self.finished or bool(stop))
        elif self._recovery.saver and -number % (config.checkpoint.every or math.inf) <= 8:
            self._recovery.saver.expect()
        return stop

    def _evaluate(self, names: Sequence[str]) -> dict[str, float]:
        if not names:
            return {}
        self._call("on_eval_start")
        with self.clock("evaluation"):
            scores = self._evaluator.score(names)
        self._call("on_eval_end", scores)
        return scores

    def _log(self, scores: dict[str, float]) -> None:
        self.metrics = self._tally.report() | scores
        self._call("on_log", self.metrics)
        self.metrics = {key: value if isinstance(value, int) else float(value) for key, value in self.metrics.items()}
        self._logs.write(self.metrics)
        self._logs.say(self.metrics, last=self.finished)

    def _call(self, event: str, *arguments: Any) -> None:
        with self._tally.recorder.listening():
            for hook in self.hooks:
                getattr(hook, event)(self, *arguments)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
