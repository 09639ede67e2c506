"""Three replicas, joined as hundreds would be: the collectives, and a run whose replicas share the writing."""

import os
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from tests.support import Tagging, flat, records, rows, trainer, without_speed
from toolkit import record
from toolkit.checkpoint.saved import Saved
from toolkit.distributed import process
from toolkit.distributed import world as worlds

worlds.BLOCK = 2
process.launcher_can_watch = lambda ranks: False
world = worlds.join()
assert world.watchdog._orders.port != int(os.environ["MASTER_PORT"])
assert world.gather(world.watchdog.peers.store.add("count", 1)) and world.watchdog.peers.store.add("count", 0) == 3
assert [group.size() for group in world.groups] == [[2, 2], [2], [1, 2]][world.rank]
for each in (world, world.background):
    assert each.gather(each.rank) == [0, 1, 2]
    assert each.gather_to_main(each.rank) == ([0, 1, 2] if each.is_main else [])
    assert each.combine(str(each.rank), "".join) == "012"
    assert each.scatter(["a", None, "c"] if each.is_main else None) == ["a", None, "c"][each.rank]
    assert each.any([each.rank == 0, each.rank == 1, each.rank == 2, False]) == [True, True, True, False]
    assert each.first_problem(f"on {each.rank}" if each.rank else None) == "on 1"


class Drifting(nn.Module):
    """Its buffer and its frozen weight differ between the replicas."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 60), nn.Tanh(), nn.Linear(60, 4))
        self.register_buffer("seen", torch.zeros(30))
        self.average = nn.Parameter(torch.zeros(30), requires_grad=False)

    def forward(self, x):
        self.seen.fill_(world.rank + 1)
        self.average.data.fill_(world.rank + 1)
        return self.layers(x)


class Recording(Tagging):
    def loss(self, model, batch):
        record("noise", batch["x"].double().sum() * 10.0 ** (5 * world.rank))
        return super().loss(model, batch)


def run(folder, **settings):
    settings |= {"output_dir": folder, "batch_size": 6, "max_steps": 6, "log.every": 3, "checkpoint.every": 2}
    ours = trainer(settings, Drifting(), Recording(), evals=rows(7))
    ours.fit()
    return ours


unbroken = run("unbroken")
run("resumed", stop_after=5)
assert torch.equal(flat(run("resumed").model), flat(unbroken.model))
if world.is_main:
    assert without_speed(records("resumed"))[-1] == without_speed(records("unbroken"))[-1]
    for step in (4, 6):  # One in the background, and one that was waited for.
        folder = Path(f"unbroken/checkpoints/step-{step:08d}")
        for kind in ("weights", "optimizer"):
            files = [load_file(folder / f"{kind}-{rank}.safetensors") for rank in range(3)]
            sizes = [
                sum(each.nbytes for name, each in file.items() if "layers" in name and each.ndim) for file in files
            ]
            assert sum(sizes) == {"weights": 664, "optimizer": 2 * 664}[kind] * 4 and max(sizes) - min(sizes) <= 2 * 240
        weights = Saved(folder).weights
        assert weights.read("seen").eq(1).all() and weights.read("average").eq(1).all()
    torch.testing.assert_close(
        {name: weights.read(name) for name in weights.names()}, dict(unbroken.model.state_dict()), rtol=0, atol=0
    )
    print("All cases passed")
world.leave()
