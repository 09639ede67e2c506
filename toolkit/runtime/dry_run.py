"""Worst-case steps that change nothing: to see what fits, and how long the run will take."""

import copy
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from toolkit import seeds
from toolkit.console import log, plural
from toolkit.core.clock import Clock
from toolkit.core.context import StepContext
from toolkit.core.executor import Executor
from toolkit.core.runner import evaluating
from toolkit.devices import synchronize
from toolkit.distributed.device import failing_allocations, forget_peak, memory_limit, peak_memory
from toolkit.loader.data import data_info
from toolkit.loader.loader import Loader
from toolkit.loader.planner import Budget
from toolkit.loader.rows import Row
from toolkit.metrics.recorder import Recorder
from toolkit.runtime.trial_rows import Group, TrialRows

SAMPLE, PREPARED_SAMPLE = 256, 8  # Rows to judge by; fewer at first where the task prepares them.
HEADROOM = 0.85  # Of the device's memory. The rest is for fragmentation, evaluation and a checkpoint's buffers.
_LONGEST = "The longest {} row, of {:,} tokens, does not fit. --data.seq_len would cut it."


class _Figures(NamedTuple):
    peak: int
    limit: int
    step_seconds: float


class DryRun:
    """Every rank makes the same calls, on the same rows."""

    def __init__(self, executor: Executor, loader: Loader, sample: int = SAMPLE) -> None:
        self.engine, self.task, self.splitter = executor.engine, executor.task, loader.splitter
        self.executor, self.world = replace(executor, clock=Clock(self.engine.device)), self.engine.world
        self.context = StepContext(self.engine, loader.step + 1, loader.options.seed, training=True, trial=True)
        self._has_state = any(self.engine.optimizer.state.values())
        self.budget, self._info = loader.budget, loader.info
        self.micro_batch_size = 0  # Not known until the task has prepared some rows.

        for size in (PREPARED_SAMPLE, sample) if self.task.prepares_steps else (sample,):
            rows = self._read(loader.sample(size))
            groups = self._prepared(rows)
            if len(groups) > 1:
                break
        growth = sum(map(len, groups)) / len(rows)
        self.rows = TrialRows(self.task, self.splitter, groups, max(1, math.ceil(growth * loader.rows_per_rank)))
        self.micro_batch_size = self.rows.per_pass

    def _read(self, items: list[Any]) -> list[Row]:
        places = range(len(items))
        with seeds.seeded(0):
            return list(map(Row, places, self.splitter.read(items, 0, places)))

    def _prepared(self, rows: list[Row]) -> list[Group]:
        if not self.task.prepares_steps:
            return [[row] for row in rows]
        with self.undone():
            groups = self.executor.prepare(self.context, rows, Recorder())
        if len({tuple(sizes) for sizes in self.world.gather([len(group) for group in groups])}) > 1:
            return self.world.on_main(lambda: groups)  # The task has made something else of them on each rank.
        return groups

    def passes(self, groups: Sequence[Group], count: int = 1) -> float:
        """Forward and backward, leaving gradients of 0. Returns the seconds that each pass took."""
        if self.executor.least_passes > 1:  # Passes that overlap take the memory of a whole step's.
            count = math.ceil(self.rows.per_rank / sum(map(len, groups)))
        micro_batches, began = [self.rows.collate(groups)] * count, time.perf_counter()
        for _ in self.executor.forward_backward(self.context, micro_batches, self.engine.tensor(1.0), Recorder()):
            pass
        synchronize(self.engine.device)
        return (time.perf_counter() - began) / count

    def update(self) -> float:
        """A step of the optimizer at rate 0 on gradients of 0, which allocates its state and moves no weight."""
        began = time.perf_counter()
        if not self._has_state:  # State that is already there must stay as it is.
            self.engine.optimizer.zero_grad(set_to_none=False)
            self.engine.optimizer.step()
        synchronize(self.engine.device)
        self.engine.discard()
        return time.perf_counter() - began

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Put back all that the block's steps change."""
        engine, optimizer = self.engine, self.engine.optimizer
        engine.use_training_weights()
        groups = [dict(group) for group in optimizer.param_groups]
        task_state = copy.deepcopy(self.task.state_dict())
        for group in optimizer.param_groups:
            group.update(dict.fromkeys(group.keys() & {"lr", "weight_decay"}, 0.0))
        for module in engine.trained.modules:
            if not module.training:
                module.train()
        try:
            with seeds.seeded(0, engine.device), self._advising():
                yield
        finally:
            engine.discard()
            self.task.load_state_dict(task_state)
            for group, before in zip(optimizer.param_groups, groups, strict=True):
                group.clear()
                group.update(before)
            if not self._has_state:
                optimizer.state.clear()
            forget_peak(engine.device)

    def _advising(self, cause: str = "") -> AbstractContextManager[None]:
        return self.engine.advice.while_training(self.micro_batch_size, cause, self.budget.flag)

    def try_longest_rows(self, sets: Mapping[str, Any]) -> int:
        """Run out of memory now, if a long row would make the run do so hours from now. Returns the peak."""
        if not self.rows.groups:
            return 0
        tokens = self.rows.longest_tokens
        with self.undone(), failing_allocations(self.engine.device):
            with self._advising(_LONGEST.format("training", tokens)):
                self.passes(self.rows.usual(with_longest=True))
                self.update()
            for name, data in sets.items():
                for index in data_info(data).longest_rows():
                    self._try_evaluation(name, Row(0, data[index]))
            return peak_memory(self.engine.device)

    def _try_evaluation(self, name: str, row: Row) -> None:
        context = StepContext(self.engine, self.context.step, self.context.seed, training=False, trial=True)
        with evaluating(*self.engine.trained.modules), torch.compiler.set_stance("force_eager"):
            if groups := self.executor.prepare(context, [row], Recorder()):
                micro_batch = self.rows.collate(groups[:1])
                cause = _LONGEST.format(name, self.task.tokens(micro_batch.batch))
                with self.engine.advice.while_scoring("--eval.micro_batch_size", 1, cause):
                    list(self.executor.forward_each(context, [micro_batch], Recorder(), seed=0))

    def largest_budget(self) -> Budget:
        """In tokens where rows differ in length, so that one long row does not make every micro-batch small."""
        info, in_tokens = self._info, False
        if info.has_sizes and not self.task.prepares_steps:
            in_tokens = not info.sizes(info.longest_rows())["sides"][:, 1].any()  # A second side's cost differs.
        rows = self._most_longest_rows(in_tokens)
        if in_tokens and rows < self.rows.per_rank:
            return Budget(tokens=self.rows.tokens_in(self.rows.worst(rows)))
        passes = math.ceil(self.rows.per_rank / rows)
        return Budget(math.ceil(self.rows.per_rank / passes))  # The same number of passes, evenly filled.

    def _most_longest_rows(self, in_tokens: bool) -> int:
        """Grows the micro-batch while the memory that it took so far predicts a fit.

        Trying until memory runs out would not do: a rank that fails inside a collective leaves the others waiting.
        """
        device, most = self.engine.device, max(1, self.rows.per_rank // self.executor.least_passes)
        size, size_before, peak_before = 1, 0, 0
        # Uncompiled, which takes more memory if anything: each size would spend a graph, and make the last one dynamic.
        with self.undone(), torch.compiler.set_stance("force_eager"):
            self.passes(self.rows.worst(1))
            self.update()
            while True:
                forget_peak(device)
                self.passes(worst := self.rows.worst(size), count=2)  # The second runs beside the first's gradients.
                if in_tokens:
                    self.passes(self.rows.densest(self.rows.tokens_in(worst)))
                peak = peak_memory(device)
                self.engine.discard()
                room = HEADROOM * memory_limit(device) - peak
                if size_before:
                    bytes_per_row = max(1, peak - peak_before) / (size - size_before)
                    fits = size + math.floor(room / bytes_per_row)
                else:
                    fits = 2 if room > 0 else 1
                wanted = min(self.world.gather(min(2 * size, most, fits)))
                if wanted <= size:
                    break
                size, size_before, peak_before = wanted, size, peak
        return max(1, wanted)

    def report(self, last_step: int | None) -> dict[str, float]:
        """For --dry_run."""
        device, size, tokens = self.engine.device, self.micro_batch_size, self.budget.tokens
        fullest_passes = [self.rows.worst(), *([self.rows.densest(tokens)] if tokens else [])]
        with self.undone():
            forget_peak(device)
            for _ in range(2):  # The second has the optimizer's state beside it.
                for groups in fullest_passes:
                    self.passes(groups, count=2 if self.rows.per_rank > size else 1)
                update_seconds = self.update()
            usual = self.rows.usual()
            pass_seconds = min(self.passes(usual) for _ in range(2))
            own_seconds = pass_seconds * self.rows.per_rank / sum(map(len, usual)) + update_seconds
            ranks = self.world.gather(_Figures(peak_memory(device), memory_limit(device), own_seconds))
        fullest = max(ranks, key=lambda rank: rank.peak / rank.limit)
        seconds = max(rank.step_seconds for rank in ranks)
        rows = plural(max(map(self.rows.tokens_in, fullest_passes)), "token") if tokens else plural(size, "longest row")
        log.info(
            "Peak memory: %.2f GB of %.1f GB, with %s in a micro-batch.", fullest.peak / 1e9, fullest.limit / 1e9, rows
        )
        total = f", so {tqdm.format_interval(seconds * last_step)} for {plural(last_step, 'step')}" if last_step else ""
        left_out = "prepare_step, evaluation and saving" if self.task.prepares_steps else "evaluation and saving"
        log.info("A usual step takes about %.3g s%s, without %s.", seconds, total, left_out)
        return {"memory/peak_gb": fullest.peak / 1e9, "speed/step_seconds": seconds}
