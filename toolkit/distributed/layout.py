"""How a launch spreads its work: DDP, FSDP2, tensor parallel or a combination, and in which precision."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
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
from toolkit.distributed.mesh import Mesh
from toolkit.distributed.precision import DTYPES, adopt_accelerator, make_accelerator, resolve_precision
from toolkit.distributed.replicas import Replicas
from toolkit.distributed.world import join
from toolkit.errors import UsageError
from toolkit.settings import SettingError, Settings, setting


@dataclass
class ParallelConfig(Settings):
    tensor: int = setting(1, minimum=1)
    """Processes that split each layer between them, by the model's own plan. The rest are data parallel."""
    pipeline: int = setting(1, minimum=1)
    """Pipeline stages. Only 1 is supported."""
    timeout: float = setting(30.0, minimum=0.01)
    """Minutes that a rank or a loader may show no progress, once training has begun, before the job ends."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pipeline > 1:
            raise SettingError("pipeline", f"is not supported. {launcher.FSDP2} --parallel.tensor can be added to it.")


@dataclass(frozen=True)
class Sizes:
    """A layout, without its processes."""

    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    fsdp: bool = False
    nodes: int = 1

    @property
    def processes(self) -> int:
        return self.replicate * self.shard * self.tensor

    @property
    def is_ddp(self) -> bool:
        """Whether torch's DDP wraps the model."""
        return self.replicate > 1 and not self.fsdp and self.tensor == 1

    def describe(self) -> str:
        """Nothing for one plain process."""
        used = []
        if self.replicate > 1:
            used.append(f"{'replicated' if self.fsdp else 'DDP'} x {self.replicate}")
        if self.fsdp:
            used.append(f"FSDP2 x {self.shard}")
        if self.tensor > 1:
            used.append(f"tensor parallel x {self.tensor}")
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
        dimensions = {"replicate": sizes.replicate, "shard": sizes.shard, "tensor": sizes.tensor}
        self.mesh = Mesh(self.world, dimensions, config.timeout)
        self.splits_layers = self.mesh.sizes["tensor"] > 1
        self.splits_weights = self.fsdp or self.splits_layers
        self.replicas = Replicas(self.mesh) if self.splits_weights and self.mesh.sizes["replicate"] > 1 else None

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

    def reshard(self, root: nn.Module) -> None:
        """After a pass with no backward, FSDP2 would keep the gathered weights."""
        if self.fsdp:
            for module in root.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()


def splits_weights(config: ParallelConfig) -> bool:
    """Whether this launch will shard the model, so that only the main process needs to load it."""
    return "LOCAL_RANK" in os.environ and (launcher.is_set("ACCELERATE_USE_FSDP") or tensor_size(config) > 1)


def tensor_size(config: ParallelConfig) -> int:
    return max(config.tensor, launcher.requested_size("tp"))


def requested_sizes(config: ParallelConfig, processes: int) -> Sizes:
    """What this launch's Accelerate config and flags ask for."""
    tensor = tensor_size(config)
    if processes % tensor:
        raise UsageError(
            f"--parallel.tensor {tensor} does not divide the number of processes, {processes}. "
            f"Launch a multiple of {tensor}, with --config_file and --num_processes."
        )
    data = processes // tensor
    if not (launcher.is_set("ACCELERATE_USE_FSDP") and dist.is_initialized()):
        return Sizes(replicate=data, tensor=tensor, nodes=launcher.nodes())
    replicate = launcher.requested_replicas()
    if data % replicate or launcher.requested_size("dp_shard") not in (1, data // replicate):
        raise UsageError(
            f"The sizes in the Accelerate config's parallelism_config do not multiply to {processes} processes. "
            "Set parallelism_config_dp_replicate_size to auto, for one replica a node, and leave dp_shard_size out."
        )
    return Sizes(replicate, data // replicate, tensor, fsdp=True, nodes=launcher.nodes())
