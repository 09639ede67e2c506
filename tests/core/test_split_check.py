"""A loss that would change with the split is refused at start-up, and no other is."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.support import Tagging, contents, flat, network, rows, trainer
from toolkit import Hook, Task, UsageError, record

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
    with pytest.raises(UsageError, match="changes with the micro-batch size.*couples_rows = True"):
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
    with pytest.raises(UsageError, match="changes with the micro-batch size"):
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
    assert lengths[0] == lengths[1] + 6 and torch.equal(*map(flat, runs))
    torch.testing.assert_close(runs[0].state_dict(), runs[1].state_dict(), rtol=0, atol=0)


def test_a_loss_that_cannot_be_tried_on_other_sizes_trains_with_a_warning(said):
    def fixed(model, batch):
        return model(batch["x"].view(2, 3, 6)).square().mean()

    assert trainer(SPLIT, task=fixed).fit()["step"] == 2 and "could not be checked (RuntimeError" in said()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_transformers_own_loss_on_padded_rows_is_refused_at_the_first_launch(precision):
    """A new model gives every token nearly the same loss, so the difference is small."""

    class Counting(Task):
        def loss(self, model, batch):
            return model(**batch).loss

        def weight(self, batch):
            return int((batch["labels"][:, 1:] >= 0).sum())

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=500, n_embd=32, n_layer=1, n_head=2))
    ids, masks = torch.randint(500, (32, 24)), torch.arange(24) < torch.randint(4, 25, (32, 1))
    data = [
        {"input_ids": x, "attention_mask": on.long(), "labels": x.where(on, -100)}
        for x, on in zip(ids, masks, strict=True)
    ]
    settings = {**SPLIT, "micro_batch_size": 4, "precision": precision}
    with pytest.raises(UsageError, match=r"a weight\(\) that counts them"):
        trainer(settings, model, lambda model, batch: model(**batch).loss, data).fit()
    assert trainer(settings, model, Counting(), data).fit()["step"] == 2


def test_a_small_coupled_term_in_bf16_and_one_beside_a_gradient_penalty_are_found():
    def penalised(model, batch):
        x = batch["x"].requires_grad_()
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return contrastive(model, batch) + gradient.square().mean()

    def slight(model, batch):
        return (model(batch["x"]) - 3).square().mean() + 0.1 * contrastive(model, batch)

    for loss in (penalised, slight):
        with pytest.raises(UsageError, match="changes with the micro-batch size"):
            trainer({**SPLIT, "precision": "bf16"}, task=loss).fit()


def test_the_rounding_of_a_teacher_in_bf16_is_not_taken_for_coupling():
    def rounded(model, batch):  # Its last bits depend on the batch, as those of a matrix product may.
        wanted = batch["x"][..., :4].bfloat16() * (1 + 2**-7 * (len(batch["x"]) > 1))
        return F.mse_loss(model(batch["x"]), wanted.float())

    assert trainer(SPLIT, task=rounded).fit()["step"] == 2


def test_a_model_that_moves_its_own_state_is_put_back_and_a_requeue_is_not_checked_again(tmp_path):
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.online, self.target = network(), network(seed=1).requires_grad_(False)
            self.register_buffer("centre", torch.zeros(()))

        def forward(self, x):
            calls.append(torch.is_grad_enabled())
            if self.training:
                self.centre = 0.9 * self.centre + 0.1
                for slow, fast in zip(self.target.parameters(), self.online.parameters(), strict=True):
                    slow.data.lerp_(fast.detach(), 1e-6)
            return self.online(x) + self.target(x) - self.centre

    unchecked, calls, settings = Tagging(), [], {**SPLIT, "max_steps": 3}
    unchecked.couples_rows = False
    (expected := trainer(settings, Averaging(), unchecked)).fit()
    trainer({**settings, "output_dir": tmp_path, "stop_after": 1}, Averaging()).fit()
    assert calls.count(False) == 6
    (resumed := trainer({**settings, "output_dir": tmp_path}, Averaging())).fit()
    torch.testing.assert_close(resumed.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert calls.count(False) == 6


def test_data_is_first_read_after_the_hooks_have_set_it_up():
    class Curriculum:
        first = None

        def __iter__(self):
            return iter(rows()[self.first :])

    class Teacher(Hook):
        def on_epoch_start(self, trainer):
            data.first = 6

        def on_batch_start(self, trainer, batch):
            seen.extend(batch["index"].tolist())

    data, seen = Curriculum(), []
    trainer(SPLIT, data=data, hooks=[Teacher()]).fit()
    assert seen == list(range(6, 22))


def test_a_loss_that_is_constant_at_the_start_is_still_checked():
    class Preferring(Tagging):
        """ln 2 for every row at first. It is a mean over rows, and inherits a weight that counts targets."""

        reference = network().requires_grad_(False)

        def loss(self, model, batch):
            return -F.logsigmoid((model(batch["x"]) - self.reference(batch["x"])).sum((1, 2))).mean()

    with pytest.raises(UsageError, match="changes with the micro-batch size"):
        trainer(SPLIT, task=Preferring()).fit()
    counted = type("Counted", (Preferring,), {"weight": Task.weight})
    assert trainer(SPLIT, task=counted()).fit()["step"] == 2


def test_a_loss_of_zero_is_checked_again_later():
    class Late(Task):
        def loss(self, model, batch):
            return contrastive(model, batch) * (ours.step > 1)

    ours = trainer({**SPLIT, "max_steps": 9}, task=Late())
    with pytest.raises(UsageError, match="changes with the micro-batch size"):
        ours.fit()
    assert ours.step == 2


class ByClass(Task):
    weights = torch.tensor([1.0, 9.0, 1.0, 1.0])

    def loss(self, model, batch):
        return nn.CrossEntropyLoss(self.weights)(model(batch["x"][:, 0]), batch["y"])


class ByClassAndSaysSo(ByClass):
    def weight(self, batch):
        return float(self.weights[batch["y"]].sum())


class ByRow(ByClass):
    def loss(self, model, batch):
        return F.cross_entropy(model(batch["x"][:, 0]), batch["y"], self.weights, reduction="none").mean()


def with_a_rare_class():
    return [{"x": row["x"], "y": int(row["index"] == 35)} for row in rows(40)]


@pytest.mark.parametrize(
    "task",
    [ByClass(), lambda model, batch: F.nll_loss(model(batch["x"][:, 0]), batch["y"], ByClass.weights)],
    ids=["cross_entropy", "nll_loss"],
)
def test_class_weights_are_refused_although_the_tried_rows_have_one_class(task):
    with pytest.raises(UsageError, match=r"class weights.*a weight\(\) that returns that sum"):
        trainer({**SPLIT, "shuffle": False}, task=task, data=with_a_rare_class()).fit()


@pytest.mark.parametrize("task", [ByClassAndSaysSo, ByRow])
def test_both_advised_ways_make_class_weights_ignore_the_split(task):
    models = {micro: network() for micro in (2, 8)}
    for micro, model in models.items():
        settings = {"batch_size": 8, "micro_batch_size": micro, "optim.name": "sgd", "optim.lr": 0.5}
        trainer(settings, model, task(), with_a_rare_class()).fit()
    torch.testing.assert_close(*map(flat, models.values()))
