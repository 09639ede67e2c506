"""How fast the processes reach each other."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from toolkit.distributed.device import best_seconds
from toolkit.distributed.mesh import Mesh
from toolkit.distributed.team import Team
from toolkit.distributed.world import World


def link_speeds(world: World) -> dict[str, float]:
    """GB/s in an all-reduce over all ranks, which is as slow as the slowest, and to the better of two neighbours."""
    if world.size == 1:
        return {}
    values, speeds = _values(world.device), []
    for first in range(world.size if world.size > 2 else 1):
        pair = sorted({first, (first + 1) % world.size})
        group = dist.new_group(pair)
        if world.rank in pair:
            speeds.append(1 / best_seconds(partial(dist.all_reduce, values, group=group), world.device, 3))
            dist.destroy_process_group(group)
    everyone = 1 / best_seconds(lambda: dist.all_reduce(values), world.device, 3)
    return {"all-reduce": everyone * values.nbytes / 1e9, "pair": max(speeds) * values.nbytes / 1e9}


def layout_speeds(mesh: Mesh) -> dict[str, float]:
    """GB/s in what context and pipeline parallel send, among the processes that would send it."""
    transfers: dict[str, tuple[Callable[[], object], int]] = {}
    if mesh.sizes["context"] > 1:
        parts = _values(mesh.world.device, mesh.context.size).view(mesh.context.size, -1)
        transfers["all-to-all"] = partial(mesh.context.exchange, parts), parts.nbytes
    if mesh.sizes["pipeline"] > 1:
        values = _values(mesh.world.device)
        transfers["to the next stage"] = partial(_pass_on, mesh.team("pipeline"), values, values.clone()), values.nbytes
    return {name: size / best_seconds(send, mesh.world.device, 3) / 1e9 for name, (send, size) in transfers.items()}


def _values(device: torch.device, multiple_of: int = 1) -> torch.Tensor:
    return torch.zeros((2**22 if device.type == "cpu" else 2**26) // multiple_of * multiple_of, device=device)


def _pass_on(team: Team, sent: torch.Tensor, received: torch.Tensor) -> None:
    send = dist.P2POp(dist.isend, sent, group=team.group, group_peer=(team.member + 1) % team.size)
    receive = dist.P2POp(dist.irecv, received, group=team.group, group_peer=(team.member - 1) % team.size)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
