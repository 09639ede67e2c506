"""Distillation keeps all that its task overrides."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.recipes.support import save_model, tokenizer
from tests.support import flat, trainer
from tests.tasks.test_batches import text_batch
from tests.tasks.test_causal_lm import build, example, gradients, reference
from toolkit import Engine, ExtraModule, Row, Task, UsageError
from toolkit.data import answer_row, collate_rows
from toolkit.loader.data import DataInfo
from toolkit.metrics import Accuracy
from toolkit.models.teacher_answers import RowsWithAnswers
from toolkit.tasks import CausalLM, Classification, Distillation, KDConfig, Seq2Seq

MEMBERS = [name for name in dir(Task) if not name.startswith("_")]
# Distillation adds to these. Each has a test of its own below.
EXTENDED = {
    "loss",
    "metrics",
    "scoring",
    "identity",
    "extra_modules",
    "setup",
    "weight",
    "to_device",
    "prepare_step",
    "layout_needs",
}


def prepared(task, student):
    extra = task.extra_modules()
    trained = nn.ModuleList([student, *(each.module for each in extra.values() if each.trained)])
    return task.setup(Engine(student, torch.optim.SGD(trained.parameters()), precision="fp32", extra_modules=extra))


@pytest.mark.parametrize("name", sorted(set(MEMBERS) - EXTENDED))
def test_every_other_member_of_task_is_the_wrapped_one(name):
    own = object()
    task = type("Own", (CausalLM,), {name: own})()
    assert getattr(Distillation(task, nn.Linear(1, 1)), name) is own


@pytest.mark.parametrize("base", [CausalLM, Classification])
def test_the_tasks_own_rows_weights_and_moves_pass_through(base):
    class Own(base):
        def prepare_step(self, context, rows):
            return "prepared", context, rows

        def weight(self, batch):
            return "weighed", batch

        def to_device(self, batch, device):
            return "moved", batch, device

    task = Distillation(Own(), nn.Linear(1, 1))
    assert task.prepares_steps and task.prepare_step("context", "rows") == ("prepared", "context", "rows")
    assert (task.weight("batch"), task.to_device("batch", "cpu")) == (("weighed", "batch"), ("moved", "batch", "cpu"))


def test_the_extended_members_keep_the_tasks_part():
    projection, teacher, accuracy = nn.Linear(2, 2), nn.Linear(6, 3), Accuracy()

    class Own(Classification):
        metrics, scoring, identity = (accuracy,), {"beams": 2}, {"rule": "a"}

        def extra_modules(self):
            return {"projection": ExtraModule(projection, trained=True)}

        def setup(self, engine):
            self.setups = getattr(self, "setups", 0) + 1
            return {"own": "line", **super().setup(engine)}

    task = Distillation(Own(), teacher)
    assert prepared(task, nn.Linear(6, 3)).keys() == {"teacher", "own"} and task.task.setups == 1
    assert task.metrics[0] is accuracy and len(task.metrics) == 2
    assert task.scoring.items() > Own.scoring.items() and task.identity.items() > Own.identity.items()
    assert [each.module for each in task.extra_modules().values()] == [projection, teacher]


def penalty(model):
    return model.get_input_embeddings().weight.square().mean()


class AddsPenalty(CausalLM):
    def loss(self, model, batch):
        loss, outputs = super().loss(model, batch)
        return loss + penalty(model), {**outputs, "own": 1}


class FromLogProbs(CausalLM):
    def loss(self, model, batch):
        return penalty(model) - self.log_probs(model, batch).sum() / self.weight(batch), {"own": 1}


class ScoresACopy(AddsPenalty):
    def loss(self, model, batch):
        return super().loss(model, dict(batch))


@pytest.mark.parametrize(("kind", "calls"), [(AddsPenalty, 1), (FromLogProbs, 1), (ScoresACopy, 2)])
def test_an_own_loss_takes_the_place_of_the_cross_entropy(kind, calls):
    student, teacher, (batch, documents) = build("llama"), build("gemma2"), example()
    plain, task = copy.deepcopy(student), Distillation(kind(), teacher, KDConfig(weight=0.7, ce_weight=0.2))
    prepared(task, student)
    seen = []
    student.register_forward_pre_hook(lambda *_: seen.append(1))
    loss, outputs = task.loss(student, batch)
    assert len(seen) == calls and outputs["own"] == 1 and task.couples_rows is None

    (entropy, ours, _), theirs = reference(plain.to(student.device), documents), reference(teacher, documents)[1]
    divergence = F.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="batchmean")
    expected = 0.2 * (entropy + penalty(plain)) + 0.7 * divergence
    loss.backward(), expected.backward()
    torch.testing.assert_close((loss, gradients(student)), (expected, gradients(plain)), rtol=1e-4, atol=1e-5)

    with torch.no_grad():
        loss, outputs = task.loss(student.eval(), batch)
    torch.testing.assert_close((loss, outputs["divergences"].mean()), (entropy + penalty(plain), divergence))


def test_an_override_that_changes_nothing_gives_the_same_loss_with_a_routers():
    class Same(CausalLM):
        def loss(self, model, batch):
            return super().loss(model, batch)

    def loss_of(task):
        student, task = build("mixtral", router_aux_loss_coef=0.5), Distillation(task, build("llama"))
        prepared(task, student)
        return task.loss(student, example()[0])[0]

    torch.testing.assert_close(loss_of(Same()), loss_of(CausalLM()))
    with pytest.raises(UsageError, match="would leave out the loss of Same"):
        Distillation(Same(), nn.Linear(1, 1), KDConfig(ce_weight=0))


def test_only_a_stock_loss_skips_the_check_of_the_split():
    class Outer(Distillation):
        def loss(self, model, batch):
            return super().loss(model, batch)

        def prepare_step(self, context, rows):
            return rows

    stock, outer = (kind(CausalLM(), nn.Linear(1, 1)) for kind in (Distillation, Outer))
    assert [each.couples_rows for each in (CausalLM(), stock, AddsPenalty(), outer)] == [False, False, None, None]
    assert not stock.prepares_steps and outer.prepares_steps


def test_a_wrapped_tasks_state_and_step_survive_a_stop(tmp_path):
    class Counting(CausalLM):
        steps = 0

        def prepare_step(self, context, rows):
            self.steps += 1
            return [Row(row.place, answer_row(row.data, [self.steps])) for row in rows]

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    def run(folder, **settings):
        task, prompts = Distillation(Counting(), build("gpt2")), [[1, token] for token in range(8)]
        settings |= {"max_steps": 4, "output_dir": str(tmp_path / folder)}
        ours = trainer(settings, build("llama"), task, prompts, collate=collate_rows)
        ours.fit()
        return task.task.steps, flat(ours.model)

    run("stopped", stop_after=2)
    (steps, weights), (_, unbroken) = run("stopped"), run("unbroken")
    assert steps == 4 and torch.equal(weights, unbroken)


@pytest.mark.parametrize("name", [name for name in dir(DataInfo) if not name.startswith("_")])
def test_rows_with_cached_answers_tell_all_that_their_data_does(name):
    member, own = getattr(DataInfo, name), object()
    data = type("Own", (DataInfo,), {name: (lambda *_: own) if callable(member) else own})()
    found = getattr(RowsWithAnswers(data, []), name)
    assert (found(*[None] * len(inspect.signature(found).parameters)) if callable(member) else found) is own


def test_an_encoder_decoder_is_distilled_and_still_writes_its_texts(tmp_path):
    student, teacher = (save_model(tmp_path, "t5", "Seq2SeqLM", seed=seed, noise=0.1).eval() for seed in (0, 1))
    batch = text_batch([[8, 9, 10], [11, 12, 13]])
    ours, theirs = student(**batch), teacher(**batch).logits.flatten(0, 1)
    divergence = F.kl_div(ours.logits.flatten(0, 1).log_softmax(1), theirs.softmax(1), reduction="batchmean")
    task = Distillation(Seq2Seq(tokenizer(), 2), teacher)
    prepared(task, student)
    batch = task.to_device({**batch, "references": ["a", "b"]}, student.device)
    torch.testing.assert_close(task.loss(student.train(), batch)[0].cpu(), 0.5 * ours.loss + 0.5 * divergence)
    outputs = task.loss(student.eval(), batch)[1]
    assert len(outputs["texts"]) == 2 and len(outputs["divergences"]) == 6
