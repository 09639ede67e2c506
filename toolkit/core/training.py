"""The parts of a run and where it stands. The loop, its launches and its checkpoints all work on this."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from toolkit import seeds
from toolkit.core.clock import Clock
from toolkit.core.config import TrainConfig
from toolkit.core.engine import Engine
from toolkit.core.guard import Guard
from toolkit.core.hook import Hook
from toolkit.core.meter import Tally
from toolkit.core.task import Task
from toolkit.distributed.allocator import keep_freed_memory
from toolkit.evaluation.best import Best
from toolkit.evaluation.evaluator import Evaluator
from toolkit.files import Access, fingerprint
from toolkit.loader.batches import Collate, Feed, indexed_length
from toolkit.metrics import Metric
from toolkit.optim import Schedules, build_optimizer
from toolkit.runtime.code import meaning_of
from toolkit.runtime.control import Control
from toolkit.runtime.folder import RunFolder
from toolkit.runtime.logs import Logs
from toolkit.runtime.stored import Stored


class Training:
    """Made from the Trainer's arguments. Of the `trainer` itself it knows only that hooks receive it."""

    def __init__(
        self,
        trainer: object,
        model: nn.Module,
        task: Task,
        data: Any,
        config: TrainConfig,
        collate: Collate | None,
        evals: Any,
        metrics: Sequence[Metric],
        hooks: list[Hook],
        optimizer: Optimizer | None,
        scheduler: Any,
        accelerator: Accelerator | None,
        stored: Stored,
    ) -> None:
        config.refuse_overridden(optimizer, scheduler)
        self._trainer, self.model, self.task, self.config, self.hooks = trainer, model, task, config, hooks
        self.folder = RunFolder(config.output_dir) if config.output_dir else None
        self.passed_optimizer, self.stored = optimizer is not None, stored
        self.metrics: dict[str, float] = {}
        data = [None] if data is None and config.eval.only else data
        self.plan = config.plan(indexed_length(data))
        if getattr(data, "endless", False):
            self.plan.refuse_endless_epochs()
        if config.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

        self.engine = engine = Engine(
            model,
            optimizer or partial(build_optimizer, config=config.optim),
            max_grad_norm=config.optim.max_grad_norm,
            handlers=[lambda _: self.call("on_gradients")],
            precision=config.precision,
            compile=config.compile,
            activation_checkpointing=config.activation_checkpointing,
            parallel=config.parallel,
            split=task.split,
            accelerator=accelerator,
        )
        config.precision = cast(Any, engine.layout.precision)  # So that the run's records have what it really was.
        self.world, self.clock = engine.layout.world, Clock(engine.device)
        if config.tune_allocator and engine.device.type == "cpu":
            keep_freed_memory()
        self.feed = Feed(
            data,
            collate,
            task.weight,
            engine.layout,
            sizes=self.plan.batch_size,
            micro=config.rows_per_pass,
            seed=config.seed,
            shuffle=config.shuffle,
            workers=config.workers,
        )
        total = self.plan.last_step(0, self.feed.cursor)
        self.schedules = engine.scheduler = Schedules(engine.optimizer, total, config.schedule, config.beta2, scheduler)
        with seeds.seeded(config.seed, engine.device):
            self.task_summary = task.setup(engine)
        metrics = [*metrics, *task.metrics]
        code = fingerprint(meaning_of(stored.command.code))
        self.evaluator = Evaluator(engine, task, evals, collate, metrics, config, code)
        if stored.effects:
            stored.effects.check_evaluation(bool(self.evaluator.regular), bool(self.evaluator.tests))
        self.origin = data.origin if hasattr(getattr(data, "origin", None), "decide") else None
        """The recipes' data says what was decided for it, and who may read it."""
        limits = (getattr(each, "access", None) for each in (self.origin, *self.evaluator.sets.values()))
        self.access = Access.to_all(each for each in limits if isinstance(each, Access))
        self.best = Best(config, self.evaluator)
        self.tally = Tally(metrics, engine.layout)
        self.guard = Guard(config.guard, config.skip_batches)
        self.control = Control(config, self.folder, self.world.is_main)
        self.logs = Logs(config, self.folder, engine.accelerator)

    @property
    def step(self) -> int:
        return self.feed.step

    @property
    def epoch(self) -> int:
        return self.plan.epochs_done(self.step, self.feed.cursor)

    @property
    def last_step(self) -> int | None:
        return self.schedules.total or None

    @property
    def finished(self) -> bool:
        return (
            self.plan.is_reached(self.step, self.feed.cursor)
            or self.feed.cursor.get("dry", False)
            or self.best.out_of_patience
        )

    @property
    def export_step(self) -> int:
        return (self.best.step if self.config.checkpoint.ends_with_best else None) or self.step

    def evaluate(self, names: Sequence[str]) -> dict[str, float]:
        if not names:
            return {}
        self.call("on_eval_start")
        with self.clock("evaluation"):
            scores = self.evaluator.score(names)
        self.call("on_eval_end", scores)
        return scores

    def call(self, event: str, *arguments: Any) -> None:
        with self.tally.recorder.listening():
            for hook in self.hooks:
                getattr(hook, event)(self._trainer, *arguments)
