"""What a job needs on each layout of some devices, and what would make it fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from toolkit.checkpoint.contents import weights
from toolkit.distributed.blocks import Recompute
from toolkit.distributed.device import capacity
from toolkit.distributed.layout import Sizes, data_size
from toolkit.errors import UsageError
from toolkit.loaded_info import loaded_info
from toolkit.model_info import parameter_count
from toolkit.models.tensor_parallel import checked_plan
from toolkit.planning.job import Job
from toolkit.planning.memory import Batch, Estimator, Memory
from toolkit.planning.optimizer import OptimizerNeeds, trace_optimizer
from toolkit.planning.passes import Subject
from toolkit.planning.skeleton import shorten
from toolkit.planning.stages import even_cuts
from toolkit.runtime.dry_run import HEADROOM
from toolkit.runtime.layout_check import refuse_unsupported
from toolkit.tasks import CausalLM

_UNSHARDABLE = "Adafactor"


@dataclass(frozen=True)
class Devices:
    count: int
    memory: float
    """Bytes in each GPU, or in each host of processes on CPUs."""
    per_node: int
    on_cpu: bool = False

    @classmethod
    def of_this_cpu(cls, processes: int) -> "Devices":
        return cls(processes, capacity(torch.device("cpu")), processes, on_cpu=True)

    @property
    def nodes(self) -> int:
        return math.ceil(self.count / self.per_node)


class Outcome(NamedTuple):
    sizes: Sizes
    batch: Batch
    memory: Memory
    room: float

    @property
    def total(self) -> float:
        return sum(self.memory.values())

    @property
    def verdict(self) -> Literal["fits", "tight", "does not fit"]:
        if self.total <= HEADROOM * self.room:
            return "fits"
        return "tight" if self.total <= self.room else "does not fit"


class Plan:
    """It takes the job's models apart."""

    def __init__(self, job: Job, on_cpu: bool) -> None:
        self.job, self.config, extra = job, job.config, job.task.extra_modules().values()
        parallel = self.config.parallel
        refuse_unsupported(job.model, job.task, self.config, job.optimizer)
        self.asked = Sizes(
            tensor=parallel.tensor, context=parallel.context, pipeline=parallel.pipeline, schedule=parallel.schedule
        )
        """The job's own flags, for one data rank."""
        cuts = even_cuts(job.model, self.asked) if parallel.pipeline > 1 else None
        trained = [job.model, *(each.module for each in extra if each.trained)]
        teachers = [each.module for each in extra if not each.trained]
        self.parameters = parameter_count(job.model)
        self.trained = sum(each.numel() for module in trained for each in module.parameters() if each.requires_grad)
        self.teachers = sum(map(parameter_count, filter(None, [*teachers, job.cached_teacher])))
        self.largest_tensor = 4 * max(each.numel() for module in (*trained, *teachers) for each in module.parameters())
        self._saved_weights = sum(each.nbytes for module in trained for each in weights(module).values())

        skeletons, frozen = list(map(shorten, trained)), list(map(shorten, teachers))
        subject = Subject(
            skeletons[0], job.task, self.batch, job.precision, on_cpu, frozen, skeletons[1:], job.cached_top_k
        )
        self.optimizer = trace_optimizer(skeletons, self.config.optim, job.optimizer, on_cpu)
        whole = [skeleton for skeleton in frozen if any(e.module is skeleton.model and not e.shard for e in extra)]
        self.training = Estimator(subject, self.optimizer, whole, cuts)
        self.caching = None
        if job.cached_teacher:
            teacher = shorten(job.cached_teacher)
            scoring = Subject(teacher, CausalLM(), self.batch, job.precision, on_cpu, trains=False)
            self.caching = Estimator(scoring, OptimizerNeeds("", {}), [] if job.shards_cached_teacher else [teacher])

    def batch(self, rows: int) -> object:
        return self.job.collate([self.job.row] * rows)

    @cached_property
    def row_tokens(self) -> int:
        return sum(self.job.task.padded_tokens(self.batch(1)))

    def flags_for(self, rows: int) -> list[str]:
        """Those that give passes of so many rows, in the unit that the job has."""
        budget = self.config.micro_batch_budget
        return [budget.flag, str(rows * self.row_tokens if budget.tokens else rows)]

    @cached_property
    def checkpoint_size(self) -> float:
        return self._saved_weights + self.training.state_size()

    @property
    def export_size(self) -> float:
        lora = loaded_info(self.job.model).lora
        values = self.trained if lora and lora.export == "adapter" else self.parameters - (self.trained if lora else 0)
        return values * (4 if self.config.export.dtype == "fp32" else 2)

    def host_memory(self, sizes: Sizes) -> float:
        """Beside the devices. A save copies each rank's share, and loading takes a tensor at a time in each process."""
        return max(self.checkpoint_size, sizes.processes * self.largest_tensor) / sizes.nodes

    def layouts(self, devices: Devices) -> Iterator[Sizes]:
        """From the fastest, as a rule, to the one that needs the least of each device."""
        count, nodes, asked = devices.count, devices.nodes, replace(self.asked, nodes=devices.nodes)
        data, groups = data_size(self.config.parallel, count), max(1, nodes // asked.pipeline)
        if asked.tensor > 1:
            checked_plan(self.job.model, asked.tensor)
        if asked.processes == 1 and count > 1:
            yield Sizes()
        if asked.tensor == 1 or self.can_shard:
            yield replace(asked, replicate=data)
        if self.can_shard and data * asked.context > 1:
            if 1 < groups < data and not data % groups:
                yield replace(asked, replicate=groups, shard=data // groups, fsdp=True)
            yield replace(asked, shard=data, fsdp=True)
        if asked.processes == 1 and (tensor := self.widest_tensor(devices)[0]) > 1:
            yield Sizes(1, count // tensor, tensor, fsdp=count > tensor, nodes=nodes)

    @property
    def can_shard(self) -> bool:
        return self.optimizer.name != _UNSHARDABLE

    def widest_tensor(self, devices: Devices) -> tuple[int, str]:
        """Within a node. Where that is 1, also why."""
        reason = "" if self.can_shard else "Adafactor cannot update weights that FSDP2 or tensor parallel has split."
        within = min(devices.count, devices.per_node)
        for size in range(within, 1, -1):
            if self.can_shard and not within % size:
                try:
                    checked_plan(self.job.model, size)
                except UsageError as error:
                    reason = str(error).partition(". ")[0] + "."
                else:
                    return size, ""
        return 1, reason

    def rows_per_rank(self, sizes: Sizes) -> int:
        return math.ceil(self.config.batch_size / (sizes.replicate * sizes.shard))

    def outcome(
        self, devices: Devices, sizes: Sizes, rows: int | None = None, recompute: Recompute | None = None
    ) -> Outcome:
        """`rows` and `recompute` are the job's own unless they are given."""
        recompute = self.config.activation_checkpointing if recompute is None else recompute
        if rows is None and self.config.micro_batch_size == "auto":
            return self.with_most_rows(devices, sizes, recompute)
        share = self.rows_per_rank(sizes)
        budget = self.config.micro_batch_budget.for_rows_of(self.row_tokens).for_passes(sizes.least_passes, share)
        rows = min(share, rows or budget.rows or share)
        batch = Batch(rows, rows < share, recompute, math.ceil(share / rows), rows * self.row_tokens)
        return Outcome(sizes, batch, self._peak(sizes, batch), self._room(devices, sizes))

    def with_most_rows(self, devices: Devices, sizes: Sizes, recompute: Recompute) -> Outcome:
        """With the largest power of two that fits, or else with one row."""
        best = self.outcome(devices, sizes, 1, recompute)
        while best.verdict == "fits" and best.batch.passes > sizes.least_passes and not self.training.failure:
            larger = self.outcome(devices, sizes, 2 * best.batch.rows, recompute)
            if larger.verdict != "fits":
                break
            best = larger
        return best

    def could_fit(self, devices: Devices, sizes: Sizes) -> bool:
        """Whether what stays between the steps leaves any room. It takes no trace."""
        return sum(self._peak(sizes, None).values()) < HEADROOM * self._room(devices, sizes)

    def _peak(self, sizes: Sizes, batch: Batch | None) -> Memory:
        phases = [each.peak(sizes, batch) for each in (self.training, self.caching) if each]
        return max(phases, key=lambda memory: sum(memory.values()))

    def _room(self, devices: Devices, sizes: Sizes) -> float:
        if not devices.on_cpu:
            return devices.memory
        return max(0.0, devices.memory - self.host_memory(sizes)) * sizes.nodes / sizes.processes
