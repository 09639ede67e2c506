"""Two replicas under FSDP2, in a loop of one's own whose passes use different weights."""

import copy
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from toolkit import Engine
from toolkit.recipe import reporting


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
        self.first, self.second = nn.Linear(4, 1), nn.Linear(4, 1)

    def loss(self, x, head):
        return getattr(self, head)(self.blocks(x)).square().mean()


def main():
    os.environ["PARALLELISM_CONFIG_DP_REPLICATE_SIZE"] = "2"
    torch.manual_seed(0)
    model, heads = TwoHeads(), ["first", "first", "first", "second"]
    plain, x = copy.deepcopy(model), torch.randn(len(heads), 2, 3, 4)
    engine = Engine(model, lambda model: torch.optim.SGD(model.parameters(), lr=1.0))

    def one_pass(number):
        engine.backward(engine.run(lambda model: model.loss(x[number, engine.data_rank], heads[number])))

    with engine.accumulating():
        one_pass(0)
    engine.discard()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        with engine.accumulating():
            for number in range(3):
                one_pass(number)
        assert all_reduce.call_count == 0
        one_pass(3)
        assert all_reduce.call_count == 6  # All but the first head, during backward.
    engine.step()

    sum(plain.loss(rows, head) for rows, head in zip(x, heads, strict=True)).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs - theirs.grad)
    print("equal to one process")


if __name__ == "__main__":
    with reporting():
        main()
