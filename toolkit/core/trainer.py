"""The loop. Read `steps` first."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit import liveness, seeds
from toolkit.access import make_folder
from toolkit.checkpoint.save_state import Stateful
from toolkit.console import log
from toolkit.core.clock import Clock
from toolkit.core.config import TrainConfig, is_multiple
from toolkit.core.engine import Engine, trained_modules
from toolkit.core.guard import Guard
from toolkit.core.hook import Hook, HookEvents, as_hooks
from toolkit.core.step import Step, TrainStep
from toolkit.core.task import Loss, Task, as_task
from toolkit.distributed.process import deterministic_kernels, keep_freed_memory
from toolkit.errors import UsageError
from toolkit.evaluation.best import Best
from toolkit.evaluation.evaluator import Evaluator
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.history import History
from toolkit.experiment.stored import inherit_stored_settings
from toolkit.loader.data import access_to, indexed_length
from toolkit.loader.loader import LoaderOptions
from toolkit.loader.opening import Batching
from toolkit.loader.splitter import Collate
from toolkit.metrics.metric import Metric, as_metrics
from toolkit.metrics.recorder import Reduce
from toolkit.optim import Schedules, build_optimizer
from toolkit.recovery.identity import Identity
from toolkit.recovery.parts import connect_recovery
from toolkit.recovery.position import RunPosition
from toolkit.recovery.preloading import preload
from toolkit.recovery.trainer_state import TrainerState
from toolkit.runtime.baseline import Baseline
from toolkit.runtime.capacity import refuse_what_cannot_fit
from toolkit.runtime.dry_run import DryRun
from toolkit.runtime.executors import choose_executor
from toolkit.runtime.final_scores import FinalScores
from toolkit.runtime.launch import Launch
from toolkit.runtime.layout_check import refuse_unsupported
from toolkit.runtime.logs import Logs, say_scores
from toolkit.runtime.meter import Meter
from toolkit.runtime.preflight import Preflight
from toolkit.runtime.split_check import SplitCheck
from toolkit.runtime.summary import parameter_counts, say_summary
from toolkit.runtime.watching import note_silence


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
        config, stored = inherit_stored_settings(config)
        config.refuse_overridden(optimizer, scheduler)
        task, metrics = as_task(task), as_metrics(metrics)
        self.config, self.model, self.task, self.hooks = config, model, task, as_hooks(hooks)
        self.folder = RunFolder(config.output_dir) if config.output_dir else None
        self._metrics: dict[str, float] = {}
        data = [None] if data is None and config.eval.only else data
        plan, extra_modules = config.plan(indexed_length(data)), task.extra_modules()

        # The model, on its devices. The optimizer is built once it is there, and its schedules below.
        refuse_unsupported(model, task, config, optimizer, evals, metrics)
        refuse_what_cannot_fit(model, extra_modules, config, optimizer, accelerator)
        preloaded = None if task.reads_first_weights else preload(model, config, self.folder)
        self.engine = engine = Engine(
            model,
            optimizer or (lambda model: build_optimizer(model, config.optim, trained_modules(extra_modules).values())),
            max_grad_norm=config.optim.max_grad_norm,
            handlers=[lambda model: self._events.call("on_gradients")],
            precision=config.precision,
            compile=config.compile,
            activation_checkpointing=config.activation_checkpointing,
            parallel=config.parallel,
            split=task.split,
            accelerator=accelerator,
            extra_modules=extra_modules,
            _cut=task.choose_cuts,
        )
        self.accelerator, self.optimizer, self.world = engine.accelerator, engine.optimizer, engine.world
        config.precision = engine.layout.precision  # So that the run's records have what it really was.
        with deterministic_kernels(config.deterministic), seeds.seeded(config.seed, engine.device):
            self._task_summary = task.setup(engine)

        # The step.
        self.clock, mesh = Clock(engine.device), engine.layout.mesh
        executor = choose_executor(engine, task, self.clock)
        batching = Batching(mesh, collate, task.weight, not task.prepares_steps, task.costing, executor.least_passes)
        options = LoaderOptions(plan, config.seed, config.shuffle, config.workers)
        self._loader = loader = batching.open(data, options, config.micro_batch_budget, task.couples_rows is False)
        engine.scheduler = Schedules(
            engine.optimizer, loader.last_step(), config.schedule, config.beta2, scheduler, max_tokens=config.max_tokens
        )
        metrics = [*metrics, *as_metrics(task.metrics)]
        self._meter = Meter(metrics, mesh, scales_loss=engine.accelerator.scaler is not None)
        self._guard, self._events = Guard(config.guard, config.skip_batches), HookEvents(self, self._meter.recorder)
        self._split_check = SplitCheck(executor, loader, stored.code_digest)
        self._train_step = TrainStep(executor, loader, self._guard, self._meter.metrics, self._events)

        # Evaluation.
        evaluator = Evaluator(evals, config.eval, executor, batching, metrics, self._events, loader, stored.code_digest)
        if stored.effects:
            stored.effects.check_evaluation(bool(evaluator.regular), bool(evaluator.tests), self._events.evaluate)
        self._evaluator, self._best = evaluator, Best(config.checkpoint, evaluator)

        # Checkpoints, and the rest of the run's folder.
        count_tokens = None if task.prepares_steps else task.tokens
        position = RunPosition(loader, engine.scheduler, self._best, config.checkpoint.ends_with_best, count_tokens)
        self._position = position
        self._access = access_to([data, *evaluator.sets.values()])
        self._history = History(stored)
        self._identity = identity = Identity(engine, task.identity, loader, stored.decisions)
        state = TrainerState(engine, loader, self._stateful_parts, identity, self._history, config, self._meter.restart)
        on_checkpoint = partial(self._events.call, "on_checkpoint")
        self._checkpointer, self._resume, self._rollback, self._weights = connect_recovery(
            config.checkpoint, self.folder, state, position, self._guard, self._best, self._access, on_checkpoint
        )
        self._resume.preloaded = preloaded
        self._logs = Logs(config.log, config, self.folder, engine.accelerator, self._history.tracking)
        self._launch = Launch(self.folder, position, engine, loader, self._logs, self._checkpointer)
        self._preflight = Preflight(executor, loader, evaluator, identity, stored.code_digest)
        self._baseline = Baseline(self.folder, evaluator, self._meter, self._logs, self._checkpointer)
        self._final_scores = FinalScores(self.folder, position, self._best, evaluator, self._weights, self._logs)

    # The loop

    def fit(self) -> dict[str, float]:
        """Train until the run finishes or is stopped. Returns the last step's metrics."""
        for _ in self.steps():
            pass
        return self._metrics

    def steps(self) -> Iterator[Step]:
        """The same loop as `fit`, a step at a time. After a `break`, calling it again carries on."""
        if self.config.tune_allocator and self.engine.device.type == "cpu":
            keep_freed_memory()
        with deterministic_kernels(self.config.deterministic), self.engine.layout.watching():
            if self.config.eval.only:
                self._only_evaluate()
            elif self.config.dry_run:
                self._only_dry_run()
            else:
                yield from self._train()

    def _train(self) -> Iterator[Step]:
        if not self._launch.is_under_way:
            self._preflight.compare_ranks(trains=True)
            self._best.check(rows=self.config.batch_size)
        if self.config.checkpoint.weights_only and not self._resume.has_restored:
            self._preflight.refuse_copies_of_the_model()
        on_leave = self.world.watchdog.ensuring(partial(self._events.call, "on_leave"))
        with self._launch.holding_the_folder(on_leave):
            self._begin()
            stop = None
            while not self.finished and not stop:
                epoch = self.epoch
                step = self._take_step()
                if checkpoint := self._rollback.target(step):
                    stop = self._roll_back(checkpoint)
                else:
                    stop = self._evaluate_log_and_save(step, ends_epoch=self.epoch > epoch)
                with self.world.watchdog.paused():
                    yield step
            self._end(stop)

    def _begin(self) -> None:
        launch, after_a_break = self._launch, self._launch.is_under_way
        self.world.watchdog.on_silence = partial(note_silence, self.world, self.folder)
        with self.engine.advice.while_loading():
            self._resume.run()
        if self.folder:
            self._metrics = launch.last_record(self.folder)
        if self.finished:
            log.info(
                "This run finished at step %d. Raise --max_steps, --epochs or --max_tokens to train on.", self.step
            )
        elif after_a_break:
            launch.open_log_file()
            launch.open_for_training()
        else:
            self._choose_micro_batch_size(remember_in=self.folder)
            self._preflight.try_longest_rows(self._task_summary)
            launch.open_log_file()
            self._say_summary()
            launch.open_for_training()
            for module in self.engine.trained.modules:
                module.train()
        if not after_a_break:
            self._events.call("on_run_start")
            self._check_what_hooks_may_prepare()
        launch.accept()
        if self.folder:
            notes = self._identity.notes() | {"parameters": parameter_counts(self.engine.model)}
            self._history.record_launch(self.world, self.folder, self.step, self.config, not self.finished, notes)
        if not (after_a_break or self.finished):
            self._metrics = self._baseline.take(self.step, self._metrics)
        self._checkpointer.save_start_or_upload()

    def _check_what_hooks_may_prepare(self) -> None:
        if self._best.is_from_hooks:
            self._best.check_hooks(self.step, rows=self.config.batch_size)
            self._weights.refresh_best(self.step)
        if self._loader.length and not self.finished:
            self._split_check.run()

    def _take_step(self) -> Step:
        self._events.reseed("start")
        self.engine.use_training_weights()
        if self._position.starts_epoch:
            self._events.call("on_epoch_start")
        self._events.call("on_step_start")
        self._split_check.run()  # An iterable is first read here, once the hooks have set its epoch up.
        with self.engine.advice.while_training(self._loader.micro_batch_size, flag=self.config.micro_batch_budget.flag):
            step, measured = self._train_step.take()
        self._meter.add(step, measured)
        self._launch.count_step()
        self._logs.tick(step, self._meter.speed, self.last_step)
        self._events.call("on_update" if step.updated else "on_skip", step)
        return step

    def _roll_back(self, checkpoint: Path) -> str | None:
        """Returns the reason to stop, if there is one."""
        origin = self.step
        self._rollback.go_back(checkpoint)
        self._logs.rewind(self.step)
        self._events.call("on_rollback", origin)
        return self._launch.sync_requests(self.config.stop_after, self.config.time_limit).stop

    def _evaluate_log_and_save(self, step: Step, ends_epoch: bool) -> str | None:
        """Each as it is due. Returns the reason to stop, if there is one."""
        config = self.config
        if not self.updates:
            self._guard.refuse_only_skipping(step.number, self._meter.counters.skipped, step.reason, self.finished)
        if ends_epoch:
            self._events.call("on_epoch_end")

        scores, is_best = {}, False
        evaluates = self._evaluator.is_due(step.number, ends_epoch, is_last=self.finished)
        if evaluates:
            scores = self._evaluator.evaluate(self._evaluator.regular, step.number)
            is_best = self._best.update(step.number, scores) and bool(config.checkpoint.best)

        logs = evaluates or self.finished or is_multiple(step.number, config.log.every)
        if logs:
            self._log(scores)
            self._meter.restart()
        requests = self._launch.sync_requests(config.stop_after, config.time_limit)
        if requests.stop and not logs:
            self._log({})  # The meter keeps its totals, so that later averages are those of an unbroken run.

        with self.clock("saving"):
            if not requests.is_writing:  # Only then, so that no rank waits for a background save.
                self._checkpointer.finish_save()
            self._checkpointer.save_if_due(wanted=is_best or requests.save, last=self.finished or bool(requests.stop))
        return requests.stop

    def _end(self, stop: str | None) -> None:
        self._logs.hide_progress()
        self.engine.use_evaluation_weights()
        if self._checkpointer.saved_step != self.step:  # A rollback or an interrupt came in the way.
            self._checkpointer.save(last=True)
        if self.finished:
            self._metrics = self._final_scores.complete(self._metrics, trained_now=self._launch.steps > 0)
        else:
            self._launch.say_stop(stop)
        self._meter.say_skips()
        self._launch.end()
        self._events.call("on_run_end")
        self._checkpointer.finish_uploads()

    def _log(self, scores: dict[str, float]) -> None:
        self._metrics = self._meter.report() | scores
        self._events.call("on_log", self._metrics)
        self._metrics = {key: value if isinstance(value, int) else float(value) for key, value in self._metrics.items()}
        self._logs.write(self._metrics)
        self._logs.say(self._metrics, last=self.finished)

    # Evaluation, and the launches that train nothing

    def evaluate(self) -> dict[str, float]:
        """Score the validation sets now; if there are none, the test sets. Hooks see the scores. Nothing is logged."""
        if not self._evaluator.sets:
            raise UsageError("There is nothing to evaluate. Give --data.validation, or evals= to the Trainer.")
        with deterministic_kernels(self.config.deterministic), self.engine.layout.watching():
            step = self._load_for_scoring()
            return self._evaluator.evaluate(self._evaluator.regular or self._evaluator.tests, step)

    def _load_for_scoring(self) -> int:
        """Returns the step of the model's weights."""
        if self._resume.has_restored:
            return self.export_step if self.finished else self.step
        with liveness.working("loading weights"):
            return self._weights.load_for_scoring(self.config.eval.only, self.hooks)

    def _only_evaluate(self) -> None:
        if not self._evaluator.sets:
            raise UsageError("--eval.only has nothing to evaluate. Give --data.validation or --data.test.")
        self._preflight.compare_ranks(trains=False)
        step = self._load_for_scoring()
        self._say_summary()
        self._metrics = {"step": step, **self._evaluator.evaluate(list(self._evaluator.sets), step)}
        say_scores(step, self._metrics)
        self.world.on_main(lambda: self._logs.write_alone(self._metrics))

    def _only_dry_run(self) -> None:
        self._best.check(rows=self.config.batch_size)
        self._choose_micro_batch_size(remember_in=None)
        self._split_check.run()
        self._say_summary()
        self._metrics = self.dry_run().report(self.last_step)

    def _choose_micro_batch_size(self, remember_in: RunFolder | None) -> None:
        if self.config.micro_batch_size == "auto":
            budget = self._preflight.choose_budget(remember_in)
            self.config.micro_batch_size, self.config.micro_batch_tokens = budget.rows, budget.tokens

    def _say_summary(self) -> None:
        sets, prepared = self._evaluator.sets, self.task.prepares_steps
        say_summary(self.config, self.engine, self._loader, self._position, sets, self._task_summary, prepared)

    def _stateful_parts(self) -> dict[str, Stateful]:
        """Under the names that checkpoints have them by."""
        parts: dict[str, Stateful] = {"meter": self._meter, "guard": self._guard, "best": self._best, "task": self.task}
        return {**parts, "split check": self._split_check, **self._events.by_name()}

    # For hooks and notebooks

    @property
    def step(self) -> int:
        """Batches consumed so far."""
        return self._position.step

    @property
    def updates(self) -> int:
        """Steps that changed the weights."""
        return self._position.updates

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self._position.epoch

    @property
    def last_step(self) -> int | None:
        """The step that the run is planned to end with, where that is known. Under max_tokens it is an estimate."""
        return self._position.last_step

    @property
    def finished(self) -> bool:
        """Whether the run has reached its end, as opposed to having been stopped on the way."""
        return self._position.finished

    @property
    def export_step(self) -> int:
        """The step whose weights a finished run ends with."""
        return self._position.export_step

    @property
    def metrics(self) -> dict[str, float]:
        """Those of the last logged step."""
        return self._metrics

    @property
    def listed(self) -> dict[str, dict[str, list[Any]]]:
        """For each set in the last evaluation, the lists that metrics gathered, in row order."""
        return self._evaluator.listed

    def record(self, name: str, value: Tensor | float, reduce: Reduce = "mean") -> None:
        """Log a value, reduced by mean, sum, max or l2 over all calls and ranks since the last log."""
        self._meter.recorder.record(name, value, reduce)

    def stop(self) -> None:
        """Save and leave the loop at the end of this step. A later `fit` carries on."""
        self._launch.control.stop_called = True

    def no_timeout(self) -> AbstractContextManager[None]:
        """A `with` block for a hook's long work. `--parallel.timeout` does not cut it off while the process lives."""
        return liveness.no_timeout()

    def file(self, name: str) -> Path:
        """Where a hook can write a file of its own in the run's folder."""
        if self.folder is None:
            raise UsageError(f"{name} has nowhere to go. Give the run an output_dir.")
        self.folder.path.mkdir(parents=True, exist_ok=True)
        make_folder((self.folder.path / name).parent, self._access)  # It may come to hold rows.
        return self.folder.path / name

    def dry_run(self) -> DryRun:
        """For the toolkit's own diagnostics, which try steps that change nothing."""
        return self._preflight.dry_run()
