import json
import random
import shutil
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import Tagging, contents, flat, network, records, rows, saved_steps, trainer, without_speed
from toolkit import Hook, UsageError
from toolkit.checkpoint import values
from toolkit.metrics import Accuracy

RICH = {
    "epochs": 3,
    "batch_size": 6,
    "micro_batch_size": 4,
    "ramp": {"start": 2, "every": 2},
    "schedule": {"name": "cosine", "warmup_fraction": 0.2},
    "beta2": {"c": 0.8, "init": 0.5},
    "checkpoint": {"every": 4},
}


class Drawing(Hook):
    """Has state, and draws from the global generator between steps."""

    def __init__(self):
        self.total = torch.zeros(())

    def on_epoch_start(self, trainer):
        self.total += torch.rand(()) * bool(trainer.step)

    def on_log(self, trainer, metrics):
        metrics["drawn"] = float(self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Counting(Tagging):
    calls = 0

    def loss(self, model, batch):
        self.calls += 1
        loss, outputs = super().loss(model, batch)
        return loss * (1 + self.calls / 100), outputs

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def rich(folder, **changes):
    model = nn.Sequential(nn.BatchNorm1d(3), network(0.3))
    return trainer(
        {**RICH, "output_dir": folder, **changes}, model, Counting(), hooks=[Drawing()], metrics=[Accuracy()]
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"workers": 1},
        {"optim.name": "muon"},
        {"schedule": {"name": "MultiStepLR", "warmup_steps": 2, "args": {"milestones": [3, 9]}}},
    ],
    ids=str,
)
def test_a_resume_is_bit_identical(tmp_path, changes):
    whole = rich(tmp_path / "whole", **changes, **{"log.every": 5})
    whole.fit()
    while (
        not (part := rich(tmp_path / "parts", stop_after=3, **changes, **{"log.every": 5})).fit() or not part.finished
    ):
        pass
    torch.testing.assert_close(part.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    logged = {each["step"]: each for each in without_speed(records(tmp_path / "parts"))}
    assert len(logged) == len(records(tmp_path / "parts"))
    assert all(logged[each["step"]] == each for each in without_speed(records(tmp_path / "whole")))


def test_a_resume_reads_no_earlier_row(tmp_path):
    class Watched(list):
        read = 0

        def __getitem__(self, index):
            self.read += 1
            return super().__getitem__(index)

    settings = {"max_steps": 51, "output_dir": tmp_path, "stop_after": 50}
    trainer(settings, data=rows(400)).fit()
    trainer(settings, data=(data := Watched(rows(400)))).fit()
    assert data.read == 4 + 2  # One step, and the first and last row to recognise the data.


def test_an_iterable_without_state_is_replayed_with_a_notice(tmp_path, said):
    class Shuffled:
        def __iter__(self):
            yield from random.sample(rows(), 22)

    whole = trainer({"epochs": 2}, data=Shuffled())
    whole.fit()
    for _ in range(3):
        part = trainer({"epochs": 2, "stop_after": 4, "output_dir": tmp_path}, data=Shuffled())
        part.fit()
    assert part.finished and torch.equal(flat(part.model), flat(whole.model)) and "read again" in said()


def test_a_datasets_iterable_resumes_by_its_own_state(tmp_path, said):
    import datasets

    def data():
        return (
            datasets.Dataset.from_list([{k: row[k].tolist() for k in "xy"} for row in rows()])
            .to_iterable_dataset(3)
            .with_format("torch")
        )

    whole = trainer({"epochs": 3}, data=data())
    whole.fit()
    for _ in range(9):
        part = trainer({"epochs": 3, "stop_after": 2, "output_dir": tmp_path}, data=data())
        part.fit()
    assert part.step == 18 and torch.equal(flat(part.model), flat(whole.model)) and "read again" not in said()


def test_changed_settings_are_listed_and_apply(tmp_path, said):
    base = {
        "max_steps": 10,
        "output_dir": tmp_path,
        "optim.lr": 0.1,
        "schedule": {"name": "linear", "warmup_fraction": 0.2},
    }
    trainer({**base, "stop_after": 4}).fit()
    trainer({**base, "max_steps": 22, "optim.lr": 0.2, "batch_size": 3}).fit()
    log = records(tmp_path)
    assert [each["train/lr"] for each in log[4:6]] == pytest.approx(
        [0.2 * (1 - (t - 2) / 20) for t in (4 - log[3]["train/skipped"], 5 - log[4]["train/skipped"])]
    )
    assert len(log) == 22 and log[4]["train/tokens"] - log[3]["train/tokens"] == 3
    for change in (
        "optim.lr was 0.1, is 0.2",
        "max_steps was 10, is 22",
        "batch_size was 4, is 3",
        "learning rate was to be",
    ):
        assert change in said()


def test_a_changed_rate_applies_to_passed_objects_too(tmp_path):
    def run(lr, steps):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return trainer(
            {"max_steps": steps, "output_dir": tmp_path, "shuffle": False},
            model,
            optimizer=optimizer,
            scheduler=scheduler,
        ).fit()

    assert [run(*each)["train/lr"] for each in ((1, 2), (1, 3), (3, 4))] == [0.5, 0.25, 0.375]


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"seed": 5}, {}, "seed was 0, is 5.*--checkpoint.restart_data"),
        ({}, {"data": rows(23)}, "--checkpoint.restart_data"),
        ({}, {"data": rows(seed=9)}, "--checkpoint.restart_data"),
        ({}, {"model": nn.Linear(6, 4)}, "another model"),
        ({"optim.name": "sgd"}, {}, "--checkpoint.weights_only"),
    ],
)
def test_another_run_is_refused(tmp_path, settings, options, message):
    trainer({"max_steps": 2, "output_dir": tmp_path}).fit()
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=message):
        trainer({"max_steps": 4, "output_dir": tmp_path, **settings}, **options).fit()
    assert contents(tmp_path) == before


def test_restarting_the_data_keeps_the_optimizer_and_happens_once(tmp_path):
    base = {"max_steps": 5, "shuffle": False, "output_dir": tmp_path, "checkpoint.restart_data": True}
    trainer({**base, "stop_after": 3}).fit()
    seen = []

    class Seen(Hook):
        def on_batch_start(self, trainer, batch):
            seen.extend(batch["index"].tolist())

    for _ in range(2):
        (last := trainer({**base, "stop_after": 1}, data=rows(30), hooks=[Seen()])).fit()
    assert seen == list(range(8)) and {int(state["step"]) for state in last.optimizer.state.values()} == {5}


def test_branching_leaves_the_first_run_untouched(tmp_path):
    first = rich(tmp_path / "first", **{"checkpoint.keep": 0})
    first.fit()
    before, source = contents(tmp_path / "first"), tmp_path / "first/checkpoints/step-00000008"
    for _ in range(2):  # The second launch goes on from the branch's own checkpoint.
        (branch := rich(tmp_path / "branch", stop_after=4, **{"checkpoint.resume": source})).fit()
    assert torch.equal(flat(branch.model), flat(first.model)) and records(tmp_path / "branch")[0]["step"] == 9
    fresh = rich(tmp_path / "fresh", **{"checkpoint.resume": source, "checkpoint.weights_only": True})
    assert next(fresh.steps()).number == 1
    with pytest.raises(UsageError, match="new --output_dir"):
        rich(tmp_path / "first", **{"checkpoint.resume": source}).fit()
    assert contents(tmp_path / "first") == before


def test_state_survives_as_json_and_tensors():
    state = {
        "plain": [1, 2.5, None, "x", (1, (2,)), {3}, float("inf")],
        "keys": {1: "a", "$x": Counter({2: 3}), (1, 2): deque([1], maxlen=4)},
        "bytes": [b"ab", b"", b"c"],
        "path": Path("a/b"),
    }
    tensors = {}
    text = json.dumps(values.encode({**state, "array": np.arange(3.0)}, tensors), allow_nan=False)
    back = values.decode(json.loads(text), tensors.get)
    assert back.pop("array").tolist() == [0, 1, 2] and back == state
    with pytest.raises(UsageError, match="object at state/thing"):
        values.encode({"thing": object()}, {})


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    """The fixture is `rich` stopped after step 5. Later formats must keep this test passing as it is."""
    shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "old/checkpoints/step-00000005")
    whole, resumed = rich(tmp_path / "whole"), rich(tmp_path / "old")
    whole.fit(), resumed.fit()
    assert records(tmp_path / "old")[0]["step"] == 6 and saved_steps(tmp_path / "old")[-1] == whole.step
    torch.testing.assert_close(flat(resumed.model), flat(whole.model), rtol=0, atol=1e-4)


def test_no_rollback_goes_back_across_a_restart_of_the_data(tmp_path, said):
    class Failing(Tagging):
        def loss(self, model, batch):
            return super().loss(model, batch)[0] * (torch.nan if 8 <= last.step <= 9 else 1)

    base = {"max_steps": 12, "shuffle": False, "output_dir": tmp_path, "checkpoint.every": 5, "guard.patience": 2}
    trainer({**base, "stop_after": 6}).fit()
    trainer({**base, "stop_after": 1, "checkpoint.restart_data": True}, data=rows(30)).fit()
    (last := trainer(base, task=Failing(), data=rows(30))).fit()
    assert last.finished and "Rolling back to step 6" in said()


def test_turning_the_beta2_schedule_off_applies(tmp_path):
    base = {"max_steps": 20, "output_dir": tmp_path, "optim.args": {"betas": [0.9, 0.5]}}
    assert trainer({**base, "stop_after": 15, "beta2.c": 0.8}).fit()["train/beta2"] > 0.8
    assert trainer({**base, "beta2.c": 0}).fit()["train/beta2"] == 0.5
