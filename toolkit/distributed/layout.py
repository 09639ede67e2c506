"""How a model and its batches are spread over the processes: DDP, FSDP2, tensor parallel, and their combinations."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, ParallelismConfig, PartialState
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from toolkit.console import plural
from toolkit.distributed import launcher
from toolkit.distributed.blocks import blocks
from toolkit.distributed.pieces import Piece, local, piece_of
from toolkit.distributed.precision import DTYPES, adopt_accelerator, make_accelerator, resolve_precision
from toolkit.distributed.world import join
from toolkit.errors import UsageError
from toolkit.settings import SettingError, Settings, setting

Split = Callable[[Any, DeviceMesh], None]

_DIMS = ("dp_replicate", "dp_shard_cp", "tp")  # The names that Accelerate's FSDP2 path looks up.


@dataclass
class ParallelConfig(Settings):
    tensor: int = setting(1, minimum=1)
    """Processes that split each layer between them, by the model's own plan. The rest are data parallel."""
    pipeline: int = setting(1, minimum=1)
    """Pipeline stages. Only 1 is supported."""
    timeout: float = setting(30.0, minimum=0.01)
    """Minutes that a training step waits for a silent process before the job fails."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pipeline > 1:
            raise SettingError("pipeline", f"is not supported. {launcher.FSDP2} --parallel.tensor can be added to it.")


class Root(nn.Module):
    """What DDP and FSDP2 wrap. Any function of the model then runs with their hooks live."""

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self._device_type, self._dtype = model, device.type, dtype
        # A bare layer is no unit: it may return a view, and an in-place activation would then drop FSDP2's hook.
        self._no_split_modules = sorted({type(block).__name__ for block in blocks(model) if list(block.children())})

    def forward(self, function: Callable[[Any], Any]) -> Any:
        with nullcontext() if self._dtype == torch.float32 else torch.autocast(self._device_type, self._dtype):
            return function(self.model)


class Layout:
    def __init__(
        self, config: ParallelConfig | None = None, precision: str | None = None, accelerator: Accelerator | None = None
    ) -> None:
        config = config or ParallelConfig()
        self.world = world = join(config.timeout)
        self.device = world.device
        world.barrier()  # The patient wait for a rank that is still preparing data, before any that can time out.
        self.precision = resolve_precision(precision, world, accelerator)
        self.dtype = DTYPES[self.precision]
        self.accelerator = accelerator or make_accelerator(self.precision, world)
        adopt_accelerator(self.accelerator)

        self.fsdp = launcher.is_set("ACCELERATE_USE_FSDP") and dist.is_initialized()
        self.tensor = max(config.tensor, launcher.requested_size("tp"))
        if world.size % self.tensor:
            raise UsageError(
                f"--parallel.tensor {self.tensor} does not divide the number of processes, {world.size}. "
                f"Launch a multiple of {self.tensor}, with --config_file and --num_processes."
            )
        self.data_rank, self.tensor_rank = divmod(world.rank, self.tensor)
        self.data_ranks = world.size // self.tensor
        self.replicas = launcher.requested_size("dp_replicate") if self.fsdp else self.data_ranks
        self.shards = self.data_ranks // self.replicas
        if self.data_ranks % self.replicas or (
            self.fsdp and launcher.requested_size("dp_shard") not in (1, self.shards)
        ):
            raise UsageError(
                f"The sizes in the Accelerate config's parallelism_config do not multiply to {world.size} processes. "
                "Set parallelism_config_dp_replicate_size to the number of nodes, and leave dp_shard_size out."
            )
        self.splits_weights = self.fsdp or self.tensor > 1
        if self.splits_weights:
            self.mesh = init_device_mesh(
                self.device.type, (self.replicas, self.shards, self.tensor), mesh_dim_names=_DIMS
            )
            for group in self.mesh.get_all_groups():
                dist.distributed_c10d._set_pg_timeout(timedelta(minutes=config.timeout), group)
        self._place = dict(zip(_DIMS, (*divmod(self.data_rank, self.shards), self.tensor_rank), strict=True))

    def share(self, rows: int) -> int:
        """The most that one data rank gets of a step's rows."""
        return -(-rows // self.data_ranks)

    def describe(self) -> str:
        cpu = f"cpu, {plural(torch.get_num_threads(), 'thread')}"
        device = cpu if self.device.type == "cpu" else self.device.type
        if self.device.type == "cuda":
            device = torch.cuda.get_device_name(self.device)
        parts = {
            f"{'replicated' if self.fsdp else 'DDP'} x {self.replicas}": self.replicas > 1,
            f"FSDP2 x {self.shards}": self.fsdp,
            f"tensor parallel x {self.tensor}": self.tensor > 1,
        }
        used = ", ".join(part for part, on in parts.items() if on)
        return f"{device}; {self.world.size} processes ({used})" if used else device

    def prepare(self, model: nn.Module, split: Split | None = None) -> nn.Module:
        """Put the model on its devices, in place, and return the root to call it through.

        Every rank ends up with the main process's weights. Where weights are split, the others may start on `meta`.
        """
        root: Any = Root(model, self.device, self.dtype)
        if not self.splits_weights:
            return self.accelerator.prepare(root)
        if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
            raise UsageError("This model is already sharded by an earlier Trainer. Build it anew for each Trainer.")
        with self._weights_from_main(model) as retie:
            if self.tensor > 1 and split:
                split(model, self.mesh["tp"])
                retie()
            if self.fsdp:
                root = self._shard(root)
        return root

    def _shard(self, root: Root) -> nn.Module:
        """On a CPU, Accelerate turns an FSDP config into DDP without a word. Its FSDP2 path runs once told to."""
        state = self.accelerator.state
        plugin = getattr(state, "fsdp_plugin", None) or FullyShardedDataParallelPlugin()
        state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        state.fsdp_plugin, state.device_mesh = plugin, self.mesh
        state.parallelism_config = ParallelismConfig(
            dp_replicate_size=self.replicas, dp_shard_size=self.shards, tp_size=1
        )
        plugin.auto_wrap_policy = plugin.auto_wrap_policy or transformer_auto_wrap_policy
        # The model's own checkpointing keeps dropout's generator, and `_weights_from_main` does the loading.
        plugin.activation_checkpointing = plugin.cpu_ram_efficient_loading = False
        gathered = torch.bfloat16 if self.precision == "bf16" else None
        plugin.mixed_precision_policy = MixedPrecisionPolicy(param_dtype=gathered, reduce_dtype=torch.float32)
        policy = plugin.auto_wrap_policy, plugin.transformer_cls_names_to_wrap
        try:
            return self.accelerator.prepare(root)
        finally:  # It fills in this model's blocks, and a teacher has others.
            plugin.auto_wrap_policy, plugin.transformer_cls_names_to_wrap = policy

    @contextmanager
    def _weights_from_main(self, model: nn.Module) -> Iterator[Callable[[], None]]:
        """Let the block shard an empty model, then fill each rank's pieces, one tensor at a time."""
        whole = {name: parameter.detach() for name, parameter in model.named_parameters(remove_duplicate=False)}
        buffers = dict(model.named_buffers(remove_duplicate=False))
        # Loading can untie weights or keep some in fp32, which a rank that only built the model has not seen.
        aliases, dtypes = self.world.on_main(
            lambda: (_aliases(model), {n: t.dtype for n, t in (whole | buffers).items()})
        )

        def retie() -> None:
            for alias, name in aliases.items():
                if model.get_parameter(alias) is not model.get_parameter(name):
                    _assign(model, alias, model.get_parameter(name))

        for name in dict.fromkeys(aliases.values()):
            empty = torch.empty_like(whole[name], device="meta", dtype=dtypes[name])
            _assign(model, name, nn.Parameter(empty, model.get_parameter(name).requires_grad))
        retie()
        yield retie
        model.to_empty(device=self.device)
        retie()
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                tensor = self._broadcast(whole.pop(name), dtypes[name])
                piece_of(parameter).fill(local(parameter), Piece.whole(tensor.shape), tensor)
            for name, buffer in buffers.items():
                _assign(model, name, self._broadcast(buffer, dtypes[name]))

    def _broadcast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if self.world.is_main:
            tensor = tensor.to(self.device).contiguous()
        else:
            tensor = torch.empty(tensor.shape, dtype=dtype, device=self.device)
        dist.broadcast(tensor, src=0)
        return tensor

    def defer_sync(self, root: nn.Module) -> AbstractContextManager[Any]:
        # FSDP2 reduces after every pass: holding back would keep unsharded gradients in memory.
        return root.no_sync() if isinstance(root, DistributedDataParallel) else nullcontext()

    def finish_gradients(self, parameters: list[Tensor]) -> None:
        """Average over replicas where no wrapper does: DDP refuses a model that tensor parallel has split."""
        if self.fsdp or self.tensor == 1 or self.replicas == 1:
            return
        used = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
        dist.all_reduce(used, group=self.world.group)
        pending = []
        for parameter, anywhere in zip(parameters, used.tolist(), strict=True):
            if anywhere:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradient = local(parameter.grad).div_(self.replicas)
                pending.append(dist.all_reduce(gradient, group=self.mesh.get_group("dp_replicate"), async_op=True))
        for work in pending:
            work.wait()

    def reshard(self, root: nn.Module) -> None:
        """After a pass with no backward, FSDP2 would keep the gathered weights."""
        if self.fsdp:
            for module in root.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def owns(self, tensor: Tensor) -> bool:
        """Whether this rank is the first of those that hold its piece of `tensor`, and so counts or saves it."""
        divided = set()
        if isinstance(tensor, DTensor):
            names = tensor.device_mesh.mesh_dim_names or ()
            divided = {name for name, how in zip(names, tensor.placements, strict=True) if not how.is_replicate()}
        return all(index == 0 for name, index in self._place.items() if name not in divided)

    def sum(self, values: Tensor) -> Tensor:
        """Add up over all ranks, on the device and in place."""
        if self.world.size > 1:
            dist.all_reduce(values)
        return values

    def gather_data_ranks(self, value: Any) -> list[Any]:
        """One value for each data rank: tensor-parallel peers saw the same rows."""
        return self.world.gather(value)[:: self.tensor]


def splits_weights(config: ParallelConfig) -> bool:
    """Whether this launch will shard the model, so that only the main process needs to load it."""
    tensor = max(config.tensor, launcher.requested_size("tp"))
    return "LOCAL_RANK" in os.environ and (launcher.is_set("ACCELERATE_USE_FSDP") or tensor > 1)


def _aliases(model: nn.Module) -> dict[str, str]:
    """Each parameter's name, and the first name of the same parameter."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    return {name: first_names[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
