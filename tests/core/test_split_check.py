"""A loss that would change with the split is refused at start-up, and no other is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import Tagging, contents, flat, network, rows, trainer
from toolkit import Task, UsageError, record

SPLIT = {"batch_size": 8, "micro_batch_size": 2, "max_steps": 2}


def contrastive(model, batch, noise=0.0):
    first, second = (model(batch["x"][:, view] + noise * torch.randn_like(batch["x"][:, 0])) for view in (0, 1))
    return F.cross_entropy(first @ second.T, torch.arange(len(first)))


class Meant(Task):
    couples_rows = True

    def loss(self, model, batch):
        return contrastive(model, batch)


@pytest.mark.parametrize("micro", [4, 2, 1, "auto-of-one"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_contrastive_loss_is_refused_and_nothing_is_written(micro, precision, tmp_path, monkeypatch):
    if micro == "auto-of-one":
        monkeypatch.setattr("toolkit.runtime.dry_run.memory_limit", lambda device: 0)
        micro = "auto"
    settings = {**SPLIT, "micro_batch_size": micro, "precision": precision, "output_dir": tmp_path / "run"}
    with pytest.raises(UsageError, match="changes with the split.*couples_rows = True"):
        trainer(settings, network(0.5), contrastive).fit()
    assert not contents(tmp_path)


def test_it_trains_unsplit_or_where_the_task_means_it():
    assert trainer({**SPLIT, "micro_batch_size": 8}, task=contrastive).fit()["step"] == 2
    assert trainer(SPLIT, task=Meant()).fit()["step"] == 2


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, batch: contrastive(model, batch, noise=0.3),
        lambda model, batch: contrastive(model, batch) if model.training else model(batch["x"]).mean(),
        lambda model, batch: model(batch["x"]).square().sum(),
        lambda model, batch: model(batch["x"]).std(dim=0).mean(),
        lambda model, batch: batch["x"][batch["y"] >= 0].square().mean() + 0 * model(batch["x"]).sum(),
    ],
    ids=["random views", "only in training", "a sum", "not finite for one row", "a mean over tokens, weighed by rows"],
)
@pytest.mark.filterwarnings("ignore:std")
def test_other_losses_that_depend_on_the_split(loss):
    data = [row for row in rows() if (row["y"] >= 0).any()]
    with pytest.raises(UsageError, match="changes with the split"):
        trainer(SPLIT, task=loss, data=iter(data)).fit()


@pytest.mark.parametrize("seed", range(12))
def test_a_loss_that_only_draws_random_numbers_passes(seed):
    def denoising(model, batch):
        level = torch.rand(len(batch["x"]), 1, 1) * 3
        return (model(batch["x"] + level * torch.randn_like(batch["x"])) * level).square().mean()

    settings = {**SPLIT, "max_steps": 1, "micro_batch_size": 1 + seed % 6}
    assert trainer(settings, network(seed=seed), denoising, rows(seed=seed)).fit()["step"] == 1


def test_the_check_changes_nothing_and_leaves_batch_statistics_and_a_routers_loss_alone():
    class Counting(Tagging):
        def __init__(self, checked):
            self.calls, self.couples_rows = torch.zeros(()), None if checked else False

        def loss(self, model, batch):
            self.calls += 1
            seen.append(len(batch["x"]))
            record("aux_loss", balance := batch["x"].mean(0).square().mean())
            return super().loss(model, batch)[0] * self.calls + balance

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    runs, lengths = [], []
    for checked in (True, False):
        seen, model = [], nn.Sequential(nn.BatchNorm1d(3), network(0.3))
        trainer(SPLIT, model, Counting(checked)).fit()
        runs.append(model), lengths.append(len(seen))
        assert max(seen) == 2
    assert lengths[0] == lengths[1] + 3 and torch.equal(*map(flat, runs))
    torch.testing.assert_close(runs[0].state_dict(), runs[1].state_dict(), rtol=0, atol=0)


def test_a_loss_that_cannot_be_tried_on_other_sizes_trains_with_a_warning(said):
    def fixed(model, batch):
        return model(batch["x"].view(2, 3, 6)).square().mean()

    assert trainer(SPLIT, task=fixed).fit()["step"] == 2 and "could not be checked (RuntimeError" in said()
