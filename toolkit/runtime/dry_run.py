"""Worst-case steps that change nothing: to see what fits, and how long the run will take."""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from tqdm import tqdm

from toolkit import seeds
from toolkit.console import log, plural
from toolkit.core.passes import Pass, forward
from toolkit.core.runner import evaluating
from toolkit.core.training import Training
from toolkit.devices import synchronize
from toolkit.distributed.device import explaining_memory, failing_allocations, forget_peak, memory_limit, peak_memory
from toolkit.metrics.recorder import Recorder

SAMPLE = 256
HEADROOM = 0.85  # Of the device's memory. The rest is for fragmentation, evaluation and a checkpoint's buffers.
_LONGEST = "The longest {} row, of {:,} tokens, does not fit. --data.seq_len would cut it."


class Rehearsal:
    """Every rank makes the same calls."""

    def __init__(self, training: Training) -> None:
        self.training, self.engine, self.layout = training, training.engine, training.engine.layout
        feed, task = training.feed, training.task
        self.share = self.layout.share(training.config.batch_size)
        self.usual = feed.sample(SAMPLE)
        batches = [feed.splitter.load(0, 0, [item]) for item in self.usual]
        sizes = [(task.tokens(batch), task.weight(batch)) for batch in batches]
        usable = [index for index, (_, weight) in enumerate(sizes) if weight] or [0]
        # A batch is padded to its longest input and its longest target, which may be in different rows.
        ends = max(usable, key=sizes.__getitem__), max(usable, key=lambda index: sizes[index][::-1])
        self._worst = [self.usual[index] for index in ends]
        self._longest = sizes[ends[0]][0]
        self._fresh = not any(training.engine.optimizer.state.values())

    def worst(self, size: int) -> list[Any]:
        return [self._worst[index == 1] for index in range(size)]

    def passes(self, items: list[Any], count: int = 1) -> float:
        """Forward and backward, leaving the gradients. Returns the seconds that it took."""
        training, engine = self.training, self.engine
        batch, began = training.feed.splitter.load(0, 0, items), time.perf_counter()
        for index in range(count):
            with engine.accumulating() if index + 1 < count else nullcontext():
                engine.backward(forward(engine, training.task, Pass(0, batch, 0.0), Recorder(), seed=0) * 0)
        synchronize(engine.device)
        return time.perf_counter() - began

    def update(self) -> float:
        """A step of the optimizer at rate 0 on gradients of 0, which allocates its state and moves no weight."""
        began = time.perf_counter()
        if self._fresh:  # State that is already there must stay as it is.
            self.engine.optimizer.zero_grad(set_to_none=False)
            self.engine.optimizer.step()
        synchronize(self.engine.device)
        self.engine.discard()
        return time.perf_counter() - began

    @contextmanager
    def undone(self) -> Iterator[None]:
        training, optimizer = self.training, self.engine.optimizer
        self.engine.use_training_weights()
        groups = [dict(group) for group in optimizer.param_groups]
        task_state, was_training = copy.deepcopy(training.task.state_dict()), training.model.training
        for group in optimizer.param_groups:
            group.update(lr=0.0, **({"weight_decay": 0.0} if "weight_decay" in group else {}))
        try:
            with seeds.seeded(0, self.engine.device), explaining_memory("--micro_batch_size"):
                if not was_training:
                    training.model.train()
                yield
        finally:
            self.engine.discard()
            training.task.load_state_dict(task_state)
            for group, before in zip(optimizer.param_groups, groups, strict=True):
                group.clear()
                group.update(before)
            if self._fresh:
                optimizer.state.clear()
            forget_peak(self.engine.device)

    def try_longest_rows(self) -> None:
        """Run out of memory now, if a long row would make the run do so hours from now."""
        training, engine = self.training, self.engine
        size = min(training.config.rows_per_pass or self.share, self.share)
        usual = [self.usual[-1 - index % len(self.usual)] for index in range(size - 1)]
        with self.undone(), failing_allocations(engine.device):
            with explaining_memory("--micro_batch_size", _LONGEST.format("training", self._longest)):
                self.passes([self._worst[0], *usual])
                self.update()
            for name, data in training.evaluator.sets.items():
                if hasattr(data, "longest_row"):
                    batch = training.feed.splitter.collate([data[data.longest_row()]])
                    cause = _LONGEST.format(name, training.task.tokens(batch))
                    with evaluating(training.model), explaining_memory("--eval.micro_batch_size", cause):
                        forward(engine, training.task, Pass(0, batch, 0.0), Recorder(), seed=0)

    def largest_micro_batch(self) -> int:
        """Grows the micro-batch while the memory that it took so far predicts a fit.

        Trying until memory runs out would not do: a rank that fails inside a collective leaves the others waiting.
        """
        device, tried = self.engine.device, []
        with self.undone():
            self.passes(self.worst(1))
            self.update()
            size = 1
            while True:
                forget_peak(device)
                self.passes(self.worst(size), count=2)  # The second runs beside the first one's gradients.
                tried.append((size, peak_memory(device)))
                self.engine.discard()
                (before, less), (_, peak) = tried[-2:] if len(tried) > 1 else ((0, 0), tried[0])
                per_row = max(1, peak - less) / (size - before)
                room = HEADROOM * memory_limit(device) - peak
                fits = size + math.floor(room / per_row) if len(tried) > 1 else 1 + (room > 0)
                wanted = min(self.layout.world.gather(min(2 * size, self.share, fits)))
                if wanted <= size:
                    break
                size = wanted
        size = max(1, wanted)
        return -(-self.share // -(-self.share // size))  # The same number of passes, evenly filled.

    def dry_run(self) -> dict[str, float]:
        config, device = self.training.config, self.engine.device
        size = min(config.rows_per_pass or self.share, self.share)
        with self.undone():
            forget_peak(device)
            for _ in range(2):  # The second has the optimizer's state beside it.
                self.passes(self.worst(size), count=min(2, -(-self.share // size)))
                updating = self.update()
            usual = [self.usual[index * len(self.usual) // size % len(self.usual)] for index in range(size)]
            passing = min(self.passes(usual) for _ in range(2))
            figures = self.layout.world.gather((peak_memory(device), memory_limit(device), passing, updating))
        peak, limit = max(figures, key=lambda each: each[0] / each[1])[:2]
        seconds = max(passing * self.share / size + updating for *_, passing, updating in figures)
        steps = self.training.last_step
        log.info(
            "Peak memory: %.2f GB of %.1f GB, with %s in a pass.", peak / 1e9, limit / 1e9, plural(size, "longest row")
        )
        total = f", so {tqdm.format_interval(seconds * steps)} for {plural(steps, 'step')}" if steps else ""
        log.info("A usual step takes about %.3g s%s, without evaluation and saving.", seconds, total)
        return {"memory/peak_gb": peak / 1e9, "speed/step_seconds": seconds}
