"""How a launch spreads its work: DDP, FSDP2, tensor parallel or a combination, and in which precision."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from toolkit.console import plural
from toolkit.distributed import launcher
from toolkit.distributed.agreement import refuse_disagreement
from toolkit.distributed.mesh import DIMENSIONS, Mesh
from toolkit.distributed.pipeline import STAGES_PER_RANK, Pipeline, Schedule
from toolkit.distributed.precision import DTYPES, adopt_accelerator, make_accelerator, resolve_precision
from toolkit.distributed.replicas import Replicas
from toolkit.distributed.world import join
from toolkit.errors import UsageError
from toolkit.settings import Settings, setting


@dataclass
class ParallelConfig(Settings):
    """How to divide a model or a row between ranks, beyond what the Accelerate config says."""

    tensor: int = setting(1, minimum=1)
    """Processes that split each layer between them, by the model's own plan. The rest are data parallel."""
    context: int = setting(1, minimum=1)
    """Processes that divide each row's tokens between them, for rows that are too long for one."""
    pipeline: int = setting(1, minimum=1)
    """Processes that each hold one stage of consecutive blocks, for slow links between them."""
    schedule: Schedule = "1f1b"
    """The pipeline's schedule. interleaved gives each process two stages: it idles half as long, and sends more."""
    timeout: float = setting(30.0, minimum=0.01)
    """Minutes that a rank or a loader may show no progress, once training has begun, before the job ends."""


@dataclass(frozen=True)
class Sizes:
    """A layout, without its processes."""

    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    fsdp: bool = False
    nodes: int = 1
    context: int = 1
    pipeline: int = 1
    schedule: Schedule = "1f1b"

    @property
    def processes(self) -> int:
        return self.replicate * self.shard * self.tensor * self.context * self.pipeline

    @property
    def shards(self) -> int:
        """FSDP2's of each weight. It shards over the context too."""
        return self.shard * self.context if self.fsdp else 1

    @property
    def copies(self) -> int:
        """Of each piece of a weight."""
        return self.replicate * self.shard * self.context // self.shards

    @property
    def stages(self) -> int:
        return self.pipeline * STAGES_PER_RANK[self.schedule] if self.pipeline > 1 else 1

    @property
    def least_passes(self) -> int:
        """How many micro-batches keep a data rank's processes busy."""
        return 2 * self.pipeline if self.pipeline > 1 else 1

    @property
    def splits_weights(self) -> bool:
        return self.fsdp or self.tensor > 1 or self.pipeline > 1

    @property
    def is_ddp(self) -> bool:
        """Whether torch's DDP wraps the model."""
        return self.copies > 1 and not self.splits_weights

    def describe(self) -> str:
        """Nothing for one plain process."""
        used = []
        if self.replicate > 1:
            used.append(f"{'replicated' if self.fsdp else 'DDP'} x {self.replicate}")
        if self.fsdp:
            used.append(f"FSDP2 x {self.shards}")
        if self.tensor > 1:
            used.append(f"tensor parallel x {self.tensor}")
        if self.context > 1:
            used.append(f"context parallel x {self.context}")
        if self.pipeline > 1:
            used.append(f"{'interleaved ' if self.schedule == 'interleaved' else ''}pipeline x {self.pipeline}")
        return ", ".join(used)


class Layout:
    def __init__(
        self, config: ParallelConfig | None = None, precision: str | None = None, accelerator: Accelerator | None = None
    ) -> None:
        config = config or ParallelConfig()
        self.world = join(config.timeout)
        self.device = self.world.device
        self.world.barrier()  # The patient wait for a rank that is still preparing data, before any that can time out.
        self.precision = resolve_precision(precision, self.world, accelerator)
        refuse_disagreement(self.world, {"the precision": self.precision}, "Give every node the same --precision.")
        self.dtype = DTYPES[self.precision]
        self.accelerator = accelerator or make_accelerator(self.precision, self.world)
        adopt_accelerator(self.accelerator)

        self.sizes = sizes = requested_sizes(config, self.world.size)
        self.fsdp, self.timeout_minutes = sizes.fsdp, config.timeout
        self.mesh = Mesh(self.world, {name: getattr(sizes, name) for name in DIMENSIONS}, config.timeout, sizes.fsdp)
        self.splits_layers, self.splits_weights = sizes.tensor > 1, sizes.splits_weights
        self.replicas = Replicas(self.mesh) if self.splits_weights and sizes.copies > 1 else None
        self.pipeline: Pipeline | None = None
        """Once the trained model is cut into stages."""

    def describe(self) -> str:
        if self.device.type == "cpu":
            device = f"cpu, {plural(torch.get_num_threads(), 'thread')}"
        elif self.device.type == "cuda":
            device = torch.cuda.get_device_name(self.device)
        else:
            device = self.device.type
        used = self.sizes.describe()
        return f"{device}; {self.world.size} processes ({used})" if used else device

    @contextmanager
    def watching(self) -> Iterator[None]:
        """End the job if it shows no progress within the block. Every rank must enter it."""
        watchdog = self.world.watchdog
        watchdog.set_timeout(self.timeout_minutes)
        with watchdog.watching(), self.mesh.without_timeouts():
            yield

    def no_sync(self, wrapped: nn.Module) -> AbstractContextManager[Any]:
        # Within a replica, FSDP2 reduces after every pass: holding back would keep unsharded gradients in memory.
        if isinstance(wrapped, DistributedDataParallel):
            return self.accelerator.no_sync(wrapped)
        return self.replicas.accumulating() if self.replicas else nullcontext()

    def finish_gradients(self, parameters: list[Tensor]) -> None:
        if self.replicas:
            self.replicas.finish(parameters)

    def copy_shared_gradients(self) -> None:
        """Once nothing but clipping will change them."""
        if self.pipeline:
            self.pipeline.copy_shared_gradients()

    def reshard(self, root: nn.Module) -> None:
        """After a pass with no backward, FSDP2 would keep the gathered weights."""
        if self.fsdp:
            for module in root.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()


def splits_weights(config: ParallelConfig) -> bool:
    """Whether this launch will shard the model, so that only the main process needs to load it."""
    is_split = launcher.is_set("ACCELERATE_USE_FSDP") or bool(asked_ways(config) & {"tensor", "pipeline"})
    return "LOCAL_RANK" in os.environ and is_split


def asked_sizes(config: ParallelConfig) -> dict[str, int]:
    """Of the dimensions within a data rank, by the flags or by the Accelerate config."""
    return {
        "tensor": config.tensor if config.tensor > 1 else launcher.requested_size("tp"),
        "context": config.context if config.context > 1 else launcher.requested_size("cp"),
        "pipeline": config.pipeline,
    }


def asked_ways(config: ParallelConfig) -> set[str]:
    return {name for name, size in asked_sizes(config).items() if size > 1}


def data_size(config: ParallelConfig, processes: int) -> int:
    asked = asked_sizes(config)
    if processes % (within := math.prod(asked.values())):
        flags = " times ".join(f"--parallel.{name} {size}" for name, size in asked.items() if size > 1)
        raise UsageError(
            f"{flags} does not divide the number of processes, {processes}. "
            f"Launch a multiple of {within}, with --config_file and --num_processes."
        )
    return processes // within


def requested_sizes(config: ParallelConfig, processes: int) -> Sizes:
    """What this launch's Accelerate config and flags ask for."""
    data, asked = data_size(config, processes), asked_sizes(config)
    sizes = Sizes(data, tensor=asked["tensor"], context=asked["context"], nodes=launcher.nodes())
    sizes = replace(sizes, pipeline=config.pipeline, schedule=config.schedule)
    if not (launcher.is_set("ACCELERATE_USE_FSDP") and dist.is_initialized()):
        return sizes
    replicate = launcher.requested_replicas(nodes_each=config.pipeline)
    if data % replicate or launcher.requested_size("dp_shard") not in (1, data // replicate):
        raise UsageError(
            f"The sizes in the Accelerate config's parallelism_config do not multiply to {processes} processes. "
            "Set parallelism_config_dp_replicate_size to auto, for one replica a node, and leave dp_shard_size out."
        )
    return replace(sizes, replicate=replicate, shard=data // replicate, fsdp=True)
