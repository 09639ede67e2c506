"""How fast the processes reach each other."""

from functools import partial

import torch
import torch.distributed as dist

from toolkit.distributed.device import best_seconds
from toolkit.distributed.world import World


def link_speeds(world: World) -> dict[str, float]:
    """GB/s in an all-reduce over all ranks, which is as slow as the slowest, and to the better of two neighbours."""
    if world.size == 1:
        return {}
    values = torch.zeros(2**22 if world.device.type == "cpu" else 2**26, device=world.device)
    speeds = []
    for first in range(world.size if world.size > 2 else 1):
        pair = sorted({first, (first + 1) % world.size})
        group = dist.new_group(pair)
        if world.rank in pair:
            speeds.append(1 / best_seconds(partial(dist.all_reduce, values, group=group), world.device, 3))
            dist.destroy_process_group(group)
    everyone = 1 / best_seconds(lambda: dist.all_reduce(values), world.device, 3)
    return {"all-reduce": everyone * values.nbytes / 1e9, "pair": max(speeds) * values.nbytes / 1e9}
