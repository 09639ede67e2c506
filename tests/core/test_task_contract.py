"""A task that supplies the step: `prepare_step`, extra modules and the context."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from tests.support import Tagging, flat, network, records, rows, trainer, without_speed
from toolkit import ExtraModule, Hook, Row, Runner, StepContext, Task, UsageError, record
from toolkit.checkpoint.saved import Saved
from toolkit.metrics import Metric

SGD = {"optim": {"name": "sgd", "lr": 0.3, "max_grad_norm": 0, "weight_decay": 0}, "shuffle": False}


def noise(step, place, number):
    return torch.randn(3, 6, generator=torch.Generator().manual_seed(1000 * step + 10 * place + number))


class Augmenting(Tagging):
    """Drops every third row, and makes two of each other one, labelled by the model itself."""

    def prepare_step(self, context, rows):
        prepared = []
        for row in rows:
            record("index", row.data["index"])
            for number in range(2 if row.data["index"] % 3 else 0):
                x = row.data["x"] + noise(context.step, row.place, number)
                y = context.run(context.model, lambda model, x=x: model(x)).argmin(-1)
                prepared.append(Row(row.place, {"x": x, "y": y.where(row.data["y"] >= 0, -100)}))
        return prepared


class Projected(Task):
    """The model's output, through a trained projection, should match a frozen teacher's."""

    def __init__(self):
        self.teacher = nn.Sequential(network(0.5, seed=3), nn.Linear(4, 7))
        self.projection = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(3, affine=False, eps=1e3))

    def extra_modules(self):
        return {
            "teacher": ExtraModule(self.teacher, trained=False),
            "projection": ExtraModule(self.projection, trained=True),
        }

    def loss(self, model, batch):
        wanted = StepContext.current().run(self.teacher, lambda teacher: teacher(batch["x"]))
        return F.mse_loss(self.projection(model(batch["x"])), wanted)


@pytest.mark.parametrize("how", [{}, {"micro_batch_size": 3}, {"micro_batch_size": 1, "workers": 1}, "iterable"])
def test_prepared_steps_equal_a_plain_loop(how):
    model, data = network(), rows(20)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for step in range(1, 5):
        kept = [(place, row) for place, row in enumerate(data[5 * step - 5 : 5 * step]) if row["index"] % 3]
        x = torch.stack([row["x"] + noise(step, place, number) for place, row in kept for number in (0, 1)])
        counted = torch.stack([row["y"] >= 0 for _, row in kept for _ in (0, 1)])
        F.cross_entropy(model(x)[counted], model(x).argmin(-1)[counted]).backward()
        optimizer.step(), optimizer.zero_grad()

    settings = {**SGD, "batch_size": 5, **({} if how == "iterable" else how)}
    ours = trainer(settings, task=Augmenting(), data=iter(data) if how == "iterable" else data)
    assert ours.fit()["train/index"] == 17
    torch.testing.assert_close(flat(ours.model), flat(model))


def test_extra_modules_equal_a_plain_loop_and_resume_exactly(tmp_path):
    model, task = network(), Projected()
    optimizer = torch.optim.SGD([*model.parameters(), *task.projection.parameters()], 0.3, momentum=0.9)
    for batch in map(default_collate, (rows(20)[at : at + 4] for at in range(0, 20, 4))):
        F.mse_loss(task.projection(model(batch["x"])), task.teacher.eval()(batch["x"]).detach()).backward()
        optimizer.step(), optimizer.zero_grad()

    def run(folder, **more):
        settings = {**SGD, "optim": {**SGD["optim"], "args": {"momentum": 0.9}}, "output_dir": tmp_path / folder}
        ours = trainer({**settings, **more}, network(), Projected(), rows(20), evals=rows(5))
        ours.fit()
        return ours

    whole, _, resumed = run("whole"), run("parts", stop_after=2), run("parts")
    torch.testing.assert_close(flat(whole.model), flat(model))
    torch.testing.assert_close(whole.task.projection.state_dict(), task.projection.state_dict())
    assert torch.equal(flat(whole.task.teacher), flat(task.teacher))
    torch.testing.assert_close(resumed.task.projection.state_dict(), whole.task.projection.state_dict(), atol=0, rtol=0)
    assert without_speed(records(tmp_path / "parts")) == without_speed(records(tmp_path / "whole"))
    assert run("whole", **{"eval.only": True}).metrics["eval/validation/loss"] == whole.metrics["eval/validation/loss"]

    last = tmp_path / "whole/checkpoints/step-00000005"
    assert set(Saved(last).weights.names()) == set(model.state_dict())
    assert "teacher" not in "".join(path.read_text() for path in last.glob("*-index.json"))
    with pytest.raises(UsageError, match="other extra modules: projection.0.weight"):
        trainer({**SGD, "output_dir": tmp_path / "whole", "epochs": 2}, data=rows(20)).fit()


def test_a_group_stays_in_one_micro_batch_and_samples_get_dropout_of_their_own():
    class Pairs(Tagging):
        couples_rows = False

        def prepare_step(self, context, rows):
            return [[rows[0]] * 2, [rows[0]] * 2, rows[1], [], [rows[2]] * 5, rows[3]]

        def weight(self, batch):
            return len(batch["x"])

        def loss(self, model, batch):
            seen.append((batch["index"].tolist(), model(batch["x"]).detach()))
            return model(batch["x"]).mean()

    seen = []
    trainer({"max_steps": 1, "shuffle": False, "micro_batch_size": 3}, network(0.5), Pairs()).fit()
    assert [indices for indices, _ in seen] == [[0, 0], [0, 0, 1], [2] * 5, [3]]
    seen.clear()
    trainer({"max_steps": 1, "shuffle": False, "micro_batch_size": 2}, network(0.5), Pairs()).fit()
    assert seen[0][0] == seen[1][0] and not torch.equal(seen[0][1], seen[1][1])


def test_an_evaluation_prepares_its_rows_by_their_places_in_the_set():
    class Listed(Metric):
        def measure(self, outputs):
            return {"x": outputs["batch"]["x"][outputs["targets"] >= 0].sum(1).tolist()}

        def compute(self, totals):
            return {"rows": len(totals["x"])}

    class Watching(Augmenting):
        def prepare_step(self, context, rows):
            seen.append((context.training, context.step, context.model.training))
            return super().prepare_step(context, rows)

    found = []
    for size in (2, 9):
        seen, settings = [], {**SGD, "max_steps": 2, "eval.micro_batch_size": size}
        ours = trainer(settings, task=Watching(), evals=rows(9), metrics=[Listed()])
        found.append((ours.fit()["eval/validation/loss"], ours.listed["validation"]["x"]))
        assert seen[:2] == [(True, 1, True), (True, 2, True)] and set(seen[2:]) == {(False, 2, False)}
    assert found[0] == (pytest.approx(found[1][0]), found[1][1])


def test_a_step_whose_rows_are_all_dropped_is_counted_as_empty():
    class Dropping(Tagging):
        def prepare_step(self, context, rows):
            return [] if context.step == 2 else rows

    assert [step.kind for step in trainer({"max_steps": 3}, task=Dropping()).steps()] == ["updated", "empty", "updated"]


def test_a_dry_run_and_auto_go_through_prepare_step():
    ours = trainer({**SGD, "dry_run": True}, task=Augmenting())
    assert ours.fit()["speed/step_seconds"] > 0 and torch.equal(flat(ours.model), flat(network()))
    auto, plain = (trainer({**SGD, "micro_batch_size": size}, task=Augmenting()) for size in ("auto", None))
    auto.fit(), plain.fit()
    torch.testing.assert_close(flat(auto.model), flat(plain.model))


def test_a_runner_needs_no_trainer():
    model, x = network(0.5), torch.randn(5, 6)
    expected = copy.deepcopy(model).eval()(x)
    assert torch.equal(Runner(model)(x), expected) and not Runner(model)(x).requires_grad
    assert Runner(model, precision="bf16").run(lambda inside: inside[0](x)).dtype == torch.bfloat16


def test_each_engine_keeps_its_precision_when_another_is_made():
    seen, model = set(), network()
    model[0].register_forward_hook(lambda module, args, output: seen.add(output.dtype))
    first = Runner(model, precision="bf16")
    trainer({"precision": "fp32"})
    first(torch.randn(2, 6))
    assert seen == {torch.bfloat16}


def test_a_runner_takes_the_precision_in_use_and_leaves_it():
    accelerator = trainer({"precision": "bf16"}).accelerator
    assert Runner(network()).dtype == torch.bfloat16 and accelerator.mixed_precision == "bf16"
    trainer({"precision": "fp32"})
    with pytest.raises(UsageError, match="lost its precision"):
        trainer({}, accelerator=accelerator)


def test_nested_runs_leave_autocast_off():
    class Nesting(Projected):
        def prepare_step(self, context, rows):
            context.run(context.model, lambda model: context.run(self.projection, id))
            return rows

    trainer({"precision": "bf16", "max_steps": 1}, task=Nesting()).fit()
    assert not torch.is_autocast_enabled("cpu")


def test_a_reference_that_weights_only_would_leave_behind_is_refused(tmp_path):
    def run(reference):
        task = mistaken(extra_modules=lambda self: {"reference": ExtraModule(reference, trained=False)})
        settings = {"checkpoint": {"resume": tmp_path / "checkpoints/step-00000006", "weights_only": True}}
        return trainer(settings, network(), task).fit()

    trainer({"output_dir": tmp_path}).fit()
    with pytest.raises(UsageError, match="'reference' is a copy of the model"):
        run(network())
    assert run(network(seed=1))["step"] == 6


def test_a_resume_with_another_frozen_module_is_refused(tmp_path):
    def run(reference, **more):
        task = mistaken(extra_modules=lambda self: {"reference": ExtraModule(reference, trained=False)})
        return trainer({"output_dir": tmp_path, **more}, network(), task).fit()

    run(network(seed=1), stop_after=2)
    with pytest.raises(UsageError, match="frozen module 'reference' was"):
        run(network(seed=2))
    assert run(network(seed=1).bfloat16())["step"] == 6


def mistaken(**methods):
    return type("Mistaken", (Tagging,), methods)()


OTHER = nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (mistaken(prepare_step=lambda self, context, rows: None), "must return a list of Row"),
        (mistaken(prepare_step=lambda self, context, rows: [row.data for row in rows]), "must return a list of Row"),
        (mistaken(prepare_step=lambda self, context, rows: context.run(OTHER, id)), "Name it in extra_modules"),
        (mistaken(loss=lambda self, model, batch: StepContext.current().run(model, id)), "call a trained module dir"),
        (mistaken(extra_modules=lambda self: {"other": OTHER}), r"ExtraModule\(head, trained=True\)"),
        (Tagging, r"Pass an object of it: Tagging\(\)"),
        (nn.CrossEntropyLoss(), "a function of the model and a batch"),
    ],
)
def test_a_mistake_in_a_task_shows_the_right_form(task, message):
    with pytest.raises(UsageError, match=message):
        trainer({}, task=task).fit()


def test_extra_modules_that_would_go_wrong_silently_are_refused():
    model = network()
    with pytest.raises(UsageError, match="shares weights"):
        trainer({}, model, mistaken(extra_modules=lambda self: {"same": ExtraModule(model, trained=False)}))
    shared = mistaken(extra_modules=lambda self: {"first": ExtraModule(model[0].requires_grad_(False), trained=False)})
    assert trainer({}, model, shared).fit()["step"] == 6
    with pytest.raises(UsageError, match="optimizer has none of its parameters"):
        trainer({}, model, Projected(), optimizer=torch.optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"metrics": [lambda outputs: 1.0]}, r"got a function. Write a subclass of Metric whose measure\(self"),
        ({"metrics": Metric()}, "takes a list of Metric objects"),
        ({"hooks": [Hook]}, r"Pass an object of it: Hook\(\)"),
        ({"hooks": [print]}, "Write a subclass of Hook"),
    ],
)
def test_a_mistaken_metric_or_hook_shows_the_right_form(given, message):
    with pytest.raises(UsageError, match=message):
        trainer({}, **given)
