"""The loop."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.console import log, log_file, plural
from toolkit.core import seeds
from toolkit.core.batches import Collate, Feed
from toolkit.core.best import Best
from toolkit.core.config import TrainConfig
from toolkit.core.control import STOPS, Control
from toolkit.core.engine import Engine
from toolkit.core.evaluation import Evaluator
from toolkit.core.folder import RunFolder
from toolkit.core.guard import Guard
from toolkit.core.hook import Hook, Step, overrides
from toolkit.core.logs import Logs, find_record, say_scores
from toolkit.core.parallel import Layout
from toolkit.core.parallel.allocator import keep_freed_memory
from toolkit.core.parallel.sharing import claim
from toolkit.core.passes import explaining_memory, forward, plan_passes
from toolkit.core.plan import Plan
from toolkit.core.recovery import Recovery
from toolkit.core.summary import say_summary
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
            micro=config.micro_batch_size,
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
        self._launched = False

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
        if self.config.eval.only:
            self._only_evaluate()
            return
        with self._running():
            stop = None
            while not (self.finished or stop):
                if self._plan.starts_epoch(self.step, self._feed.cursor):
                    self._call("on_epoch_start")
                epoch = self.epoch
                with explaining_memory("--micro_batch_size"):
                    step, stop, save = self._train()
                self._call("on_update" if step.updated else "on_skip", step)
                ruined = self.finished and not self.engine.weights_are_finite()
                if not ((self._guard.in_trouble or ruined) and self._recovery.recover()):
                    stop = self._after(step, self.epoch > epoch, stop, save)
                yield step
            self._conclude(stop)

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

    def _train(self) -> tuple[Step, str | None, bool]:
        """One step. Returns it, the reason to stop if any rank has one, and whether any wants a checkpoint."""
        engine, began = self.engine, time.perf_counter()
        share, measured = self._feed.peek(), Recorder(self._tally.metrics)
        reason = self._guard.bars(share.step)
        passes = [] if reason else plan_passes(share, [(at, self._hooked(b)) for at, b in share.batches], self._feed)
        weight = sum(each.weight for each in passes) / engine.layout.tensor
        tokens = sum(self.task.tokens(each.batch) for each in passes if each.weight) / engine.layout.tensor
        total_weight = engine.layout.sum(engine.tensor(weight)).clamp(min=1e-30)

        for index, each in enumerate(passes):
            with engine.accumulating() if index + 1 < len(passes) else nullcontext():
                loss = forward(engine, self.task, each, measured, seeds.derive(self.config.seed, share.step))
                # Gradients are averaged over data ranks, so multiply back to get the sum.
                engine.backward(loss * (each.weight * engine.layout.data_ranks / total_weight).to(loss.dtype))
            if each.weight:
                self._call("on_batch_end", each.batch, loss.detach())

        self._steps_in_launch += 1
        saver = self._recovery.saver
        flags = self._control.flags(share.step, self._steps_in_launch)
        reading = engine.read([weight, tokens, bool(saver and saver.busy), *flags])
        weight, tokens, saving, *stops, save = reading.extra
        if reason or not weight:
            reading, reason = reading._replace(loss=math.nan, grad_norm=math.nan), reason or "it has no targets"
        reason = reason or self._guard.judge(share.step, reading)
        used = self._schedules.current()
        engine.settle(reading, apply=not reason)
        if self._feed.advance():
            self._guard.forget()

        step = Step(share.step, reading.loss, reading.grad_norm, not reason, reason)
        self._tally.add(step, used, measured, round(tokens), time.perf_counter() - began, reading.overflow)
        self._logs.tick(step, self._tally.speed, quietly=reading.overflow)
        if not saving:
            self._recovery.collect()
        return step, next((why for why, raised in zip(STOPS, stops, strict=True) if raised), None), bool(save)

    def _hooked(self, batch: Any) -> Any:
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
        if overrides(self.hooks, "on_update", "on_skip", "on_epoch_end", "on_eval_end", "on_log", "on_checkpoint"):
            stop = stop or ("trainer.stop()" if self._world.any("trainer.stop()" in self._control.raised) else None)
        if stop and not logged:
            self._log({})  # Without a restart, so that later averages are those of an unbroken run.

        anchor = _due(number, config.checkpoint.every)
        if anchor or self.finished or stop or save or improved or _due(number, config.checkpoint.milestones):
            self._recovery.save(anchor, last=self.finished or bool(stop))
        elif self._recovery.saver and -number % (config.checkpoint.every or math.inf) <= 8:
            self._recovery.saver.expect()
        return stop

    def _evaluate(self, names: Sequence[str]) -> dict[str, float]:
        if not names:
            return {}
        self._call("on_eval_start")
        scores = self._evaluator.score(names)
        self._call("on_eval_end", scores)
        return scores

    def _log(self, scores: dict[str, float]) -> None:
        self.metrics = self._tally.report() | scores
        self._call("on_log", self.metrics)
        self._logs.write(self.metrics)
        self._logs.say(self.metrics, last=self.finished)

    def _call(self, event: str, *arguments: Any) -> None:
        with self._tally.recorder.listening():
            for hook in self.hooks:
                getattr(hook, event)(self, *arguments)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Claim the folder, resume, and open what the loop needs; close it all however the loop is left."""
        with ExitStack() as stack:
            if self.folder:
                stack.enter_context(claim(self._world, self.folder))
            self._recovery.resume()
            if folder := self.folder:
                self.metrics = self._world.on_main(lambda: find_record(folder.metrics, self.step)[0])
            if self.finished:
                log.info("This run finished at step %d. Raise --max_steps or --epochs to train on.", self.step)
                say_scores(self.step, self.metrics)
            else:
                self._open(stack)
            if not self._launched:
                self._launched, self._steps_in_launch = True, 0
                self._call("on_run_start")
            self._recovery.begin()
            yield

    def _open(self, stack: ExitStack) -> None:
        if self.folder:
            stack.enter_context(log_file(self.folder.path / "logs" / f"rank-{self._world.rank}.log"))
        if not self._launched:
            say_summary(self, self._task_summary)
            self.model.train()
        stack.enter_context(self._control.listening())
        stack.callback(lambda: self._logs.close(for_good=not self._launched))
        stack.callback(self._recovery.drain)
        stack.callback(self._feed.rest)
        stack.callback(self.engine.discard)
        self._logs.open(self.step)
        self._logs.show_progress(self.step, self._plan.last_step(self.step, self._feed.cursor))

    def _conclude(self, stop: str | None) -> None:
        """End the launch. It does only what is still undone, since a kill may have come after the last checkpoint."""
        self._logs.hide_progress()
        if self.finished:
            self._score_what_remains()
        else:
            if self._recovery.saved_step != self.step:  # The stop came with a rollback.
                self._recovery.save(last=True)
            where = "Run the same command again to carry on." if self.folder else "Call fit() again to carry on."
            log.info("Stopped after step %d, by %s. %s", self.step, stop, where)
        self._tally.say_skips()
        self._control.obeyed(self.step)
        self._launched = False
        self._call("on_run_end")
        self._recovery.end()

    def _score_what_remains(self) -> None:
        if self._best.out_of_patience:
            log.info("Finished early: %s has not improved since step %s.", self._best.key, self._best.step)
        elif self._feed.cursor.get("dry") and self.step < (self._plan.last_step(0, self._feed.start) or 0):
            log.warning("The data ran out at step %d, short of the plan, and cannot be read again.", self.step)
        unscored = [name for name in self._evaluator.sets if f"eval/{name}/loss" not in self.metrics]
        scores = self._evaluate([name for name in unscored if name in self._evaluator.regular])
        if self.config.checkpoint.ends_with_best and self.folder:
            self._recovery.load_best()
        scores |= self._evaluate([name for name in unscored if name in self._evaluator.tests])
        if scores:
            self.metrics = {
                "step": self.step,
                **(self.metrics if self.metrics.get("step") == self.step else {}),
                **scores,
            }
            self._logs.write(self.metrics, amend=True)
            say_scores(self.step, scores)

    def _only_evaluate(self) -> None:
        if not self._evaluator.sets:
            raise UsageError("--eval.only has nothing to evaluate. Give --data.validation or --data.test.")
        step = self._recovery.load_for_scoring()
        say_summary(self, self._task_summary)
        self.metrics = {"step": step, **self._evaluate(list(self._evaluator.sets))}
        say_scores(step, self.metrics)
        self._world.on_main(lambda: self._logs.write_alone(self.metrics))


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
