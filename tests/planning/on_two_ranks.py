"""Under DDP: gradients live in the buckets, and a rank with less memory makes both refuse."""

import copy

import pytest
import torch
import transformers

from tests.scripts.replicas import TwoHeads
from toolkit import Engine, TrainConfig, UsageError
from toolkit.distributed.world import join
from toolkit.models import ModelConfig, load_model
from toolkit.recipe import reporting
from toolkit.runtime import capacity


def accumulate():
    torch.manual_seed(0)
    model, steps = TwoHeads(), [["first", "second", "first"], ["first", "first"], ["second"]]
    plain = copy.deepcopy(model)
    engine = Engine(model, lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1))
    reference = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    storages = set()

    def one_pass(rows, head):
        engine.backward(engine.run(lambda model: model.loss(rows[engine.data_rank], head)))
        storages.update(each.grad.untyped_storage().data_ptr() for each in model.parameters() if each.grad is not None)

    for heads in steps:
        x = torch.randn(len(heads), 2, 3, 4)
        with engine.accumulating():
            for rows, head in zip(x[:-1], heads, strict=False):
                one_pass(rows, head)
        one_pass(x[-1], heads[-1])
        engine.step()
        sum(plain.loss(rows, head) for rows, head in zip(x, heads, strict=True)).backward()
        reference.step()
        reference.zero_grad()
    assert len(storages) == 1, "from the first pass on, all are in the one bucket"
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs)


def refuse_together():
    model = load_model(ModelConfig(), transformers.ByT5Tokenizer())
    capacity.capacity = lambda device: 10**6 if join().rank == 1 else 10**12
    with pytest.raises(UsageError, match=r"has 1\.00 MB, since 2 share this host.*cpu_fsdp\.yaml"):
        capacity.refuse_what_cannot_fit(model, {}, TrainConfig())


if __name__ == "__main__":
    with reporting():
        accumulate()
        refuse_together()
        print("all is well")
