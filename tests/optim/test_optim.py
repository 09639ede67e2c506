import math

import pytest
import torch
from torch import nn

from tests.support import flat, network
from toolkit import UsageError
from toolkit.optim import Beta2Config, OptimConfig, ScheduleConfig, Schedules, build_optimizer


def trace(total, key="train/lr", steps=None, **options):
    optimizer = torch.optim.AdamW(network().parameters(), lr=2.0, betas=(0.9, 0.99))
    schedules, values = Schedules(optimizer, total, **options), []
    for _ in range(steps or total):
        values.append(schedules.current()[key])
        optimizer.step()
        schedules.step()
    return values


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("constant", lambda t: 2),
        ("cosine", lambda t: 0.2 + 1.8 * (1 + math.cos(math.pi * (t - 10) / 90)) / 2),
        ("linear", lambda t: 2 - 1.8 * (t - 10) / 90),
        ("wsd", lambda t: 2 if t < 80 else 2 - 1.8 * (t - 80) / 20),
    ],
)
def test_schedules_equal_their_formulas(name, formula):
    expected = pytest.approx([2 * (t + 1) / 10 if t < 10 else formula(t) for t in range(100)])
    assert trace(100, schedule=ScheduleConfig(name, warmup_fraction=0.1, floor=0.1)) == expected
    assert trace(100, schedule=ScheduleConfig(name, warmup_steps=10, warmup_fraction=0.5, floor=0.1)) == expected


def test_beta2():
    values = trace(101, "train/beta2", beta2=Beta2Config(0.95, 0.8))
    assert values[:43] == [0.95] * 43 and [values[43], values[100]] == pytest.approx([0.95066, 0.97488], abs=1e-5)
    assert trace(3, "train/beta2", beta2=Beta2Config(c=0.8)) == [0.99] * 3


def test_a_torch_scheduler_starts_after_the_warm_up():
    config = ScheduleConfig("steplr", warmup_steps=2, args={"step_size": 2, "gamma": 0.5})
    assert trace(7, schedule=config) == [1, 2, 2, 2, 1, 1, 0.5]


def test_norms_and_biases_get_no_decay():
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm((2, 3)))
    optimizer = build_optimizer(model, OptimConfig(weight_decay=0.3, args={"betas": [0.8, 0.9]}))
    decays = {parameter: group["weight_decay"] for group in optimizer.param_groups for parameter in group["params"]}
    assert [decays[parameter] for parameter in model.parameters()] == [0.3, 0, 0, 0]
    assert optimizer.defaults["fused"] and optimizer.defaults["betas"] == (0.8, 0.9)


def test_muon_equals_torchs_muon_beside_adamw():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 24), nn.Linear(24, 8), nn.Linear(8, 24), nn.Linear(24, 9))

    ours, theirs = model(), model()
    hidden, outer = [layer.weight for layer in theirs[1:4]], [theirs[0].weight, theirs[4].weight]
    groups = [{"params": outer}, {"params": [layer.bias for layer in theirs[1:]], "weight_decay": 0}]
    optimizers = [
        build_optimizer(ours, OptimConfig("MUON", lr=0.01)),
        torch.optim.Muon(hidden, lr=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), weight_decay=0.1),
    ]
    for _ in range(3):
        for first, second in zip(ours.parameters(), theirs.parameters(), strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (flat(ours) - flat(theirs)).norm() < 0.01 * (flat(theirs) - flat(model())).norm()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: build_optimizer(network(), OptimConfig("lbfgs")), "closure"),
        (lambda: trace(3, schedule=ScheduleConfig("ReduceLROnPlateau")), "needs a metric"),
        (lambda: trace(3, schedule=ScheduleConfig("StepLR")), "--schedule.args.step_size"),
        (lambda: trace(None, steps=1, schedule=ScheduleConfig("cosine")), "--max_steps"),
        (lambda: Schedules(torch.optim.SGD(network().parameters()), 3, beta2=Beta2Config(c=0.8)), "no betas"),
    ],
)
def test_what_cannot_work_is_refused(build, message):
    with pytest.raises(UsageError, match=message):
        build()
