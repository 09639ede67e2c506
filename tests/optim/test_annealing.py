"""--schedule.name anneal, against a plain PyTorch loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import contents, flat, records
from toolkit import TrainConfig, Trainer
from toolkit.errors import UsageError

X = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
ROWS = [(x, x.sum().sin()[None]) for x in X]
SOURCE = {"max_steps": 12, "optim.lr": 0.05, "optim.weight_decay": 0.0, "optim.max_grad_norm": 0, "shuffle": False}
SOURCE |= {"batch_size": 4, "checkpoint.every": 1, "checkpoint.keep": 0, "log.every": 1, "log.tensorboard": False}
COSINE = {"schedule.name": "cosine", "schedule.warmup_steps": 3, "schedule.floor": 0.1}
ONE_CYCLE = {
    "schedule.name": "OneCycleLR",
    "schedule.args": {"max_lr": 0.1, "total_steps": 13, "cycle_momentum": False},
}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


def loss_of(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def train(folder, settings):
    model = network()
    Trainer(model, loss_of, ROWS, TrainConfig.from_dict({"output_dir": folder, **settings})).fit()
    return model


def branch(step, end, source="source", **more):
    start = f"{source}/checkpoints/step-{step:08d}"
    return {"checkpoint.resume": start, "schedule.name": "anneal", "max_steps": end, **more}


def rates(folder):
    return [record["train/lr"] for record in records(folder)]


@pytest.mark.parametrize(("schedule", "at"), [(COSINE, 6), (COSINE, 1), ({"schedule.name": "wsd"}, 6), (ONE_CYCLE, 6)])
def test_a_branch_keeps_the_optimizer_and_falls_from_where_it_stood(schedule, at):
    train("source", SOURCE | schedule)
    before = contents("source")
    model = train("branch", branch(at, at + 5))
    assert contents("source") == before

    expected = rates("source")[:at] + [rates("source")[at] * left / 5 for left in (5, 4, 3, 2, 1)]
    assert rates("branch") == pytest.approx(expected[at:])
    reference = network()
    optimizer = torch.optim.AdamW(reference.parameters(), weight_decay=0.0)
    for step, rate in enumerate(expected):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss_of(reference, torch.utils.data.default_collate(ROWS[4 * step : 4 * step + 4])).backward()
        optimizer.step()
    torch.testing.assert_close(flat(model), flat(reference), atol=1e-6, rtol=0)

    train("broken", branch(at, at + 5, stop_after=1))
    train("broken", branch(at, at + 5, stop_after=2))
    assert flat(train("broken", {})).equal(flat(model))


def test_steps_that_the_source_skipped_do_not_keep_the_rate_from_zero():
    train("source", SOURCE | {"skip_batches": "2-4"})
    train("branch", branch(6, 10))
    assert rates("branch") == pytest.approx([0.05, 0.0375, 0.025, 0.0125])


def test_a_longer_annealing_never_raises_the_rate():
    train("source", SOURCE)
    train("branch", branch(4, 8, stop_after=2))
    train("branch", {"max_steps": 11})
    assert rates("branch") == pytest.approx([0.05, 0.0375, 0.025, 0.02, 0.015, 0.01, 0.005])
    with pytest.raises(UsageError, match="has reached zero"):
        train("branch", {"max_steps": 12})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (branch(4, 8, **{"optim.lr": 0.01}), "--optim.lr has no effect"),
        (branch(4, 8, **{"schedule.warmup_steps": 2}), "--schedule.warmup_steps has no effect"),
        (branch(4, 8, **{"checkpoint.weights_only": True}), "goes on from a checkpoint's learning rate"),
        ({"schedule.name": "anneal"}, "goes on from a checkpoint's learning rate"),
        (branch(4, 3), "past --max_steps 3"),
        (branch(4, 4), "no step is left"),
    ],
)
def test_what_cannot_anneal_is_refused(settings, message):
    train("source", SOURCE | {"max_steps": 5})
    with pytest.raises(UsageError, match=message):
        train("branch", settings)
