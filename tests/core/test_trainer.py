import math
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, default_collate

from tests.support import Tagging, finish, flat, network, records, rows, start, trainer
from toolkit import Engine, Hook, TrainingError, UsageError, record
from toolkit.metrics import Accuracy, Perplexity

SGD = {"optim": {"name": "sgd", "lr": 0.5, "max_grad_norm": 0}, "shuffle": False}


def plain_loss(model, batch):
    return F.cross_entropy(model(batch["x"]).flatten(0, 1), batch["y"].flatten())


class Seen(Hook):
    def __init__(self):
        self.steps = {}

    def on_batch_start(self, trainer, batch):
        self.steps.setdefault(trainer.step + 1, []).extend(batch["index"].tolist())


def test_equals_a_hand_written_loop():
    model, expected = network(), []
    groups = [
        {"params": [model[0].weight, model[3].weight]},
        {"params": [model[0].bias, model[3].bias], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)
    for t, batch in enumerate(list(DataLoader(rows(), batch_size=4)) * 2):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * (t + 1) / 3 if t < 3 else 0.001 + 0.009 * (1 + math.cos(math.pi * (t - 3) / 9)) / 2
        loss = plain_loss(model, batch)
        loss.backward()
        expected += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.7).item()]
        optimizer.step()
        optimizer.zero_grad()

    optim, schedule = (
        {"lr": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.7},
        {"name": "cosine", "warmup_steps": 3, "floor": 0.1},
    )
    ours = trainer({"epochs": 2, "shuffle": False, "optim": optim, "schedule": schedule})
    assert [value for step in ours.steps() for value in (step.loss, step.grad_norm)] == pytest.approx(
        expected, rel=1e-5
    )
    torch.testing.assert_close(flat(ours.model), flat(model))


@pytest.mark.parametrize("micro", [1, 2, 3, 5, 11])
def test_any_split_of_a_ragged_batch_gives_the_same_gradient(micro):
    model = network()
    plain_loss(model, default_collate(rows(11))).backward()
    ours = trainer({**SGD, "batch_size": 11, "micro_batch_size": micro}, data=rows(11))
    ours.fit()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.testing.assert_close((flat(model) - flat(ours.model)) / 0.5, gradient)


def test_a_function_is_weighted_by_rows_and_random_rows_ignore_the_split():
    class Noisy:
        def __len__(self):
            return 7

        def __getitem__(self, index):
            return torch.randn(6) + random.random(), torch.tensor(index % 4)

    def run(micro):
        ours = trainer(
            {**SGD, "batch_size": 7, "micro_batch_size": micro},
            data=Noisy(),
            task=lambda m, b: F.cross_entropy(m(b[0]), b[1]),
        )
        ours.fit()
        return flat(ours.model)

    torch.testing.assert_close(run(3), run(None))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_visits_every_row_once_with_the_ramp(workers):
    seen = Seen()
    ramp = {"start": 2, "increment": 3, "every": 2}
    ours = trainer(
        {"epochs": 2, "batch_size": 9, "ramp": ramp, "workers": workers, "schedule.name": "linear"}, hooks=[seen]
    )
    last = ours.fit()
    assert [len(step) for step in seen.steps.values()] == [2, 2, 5, 5, 8, 8, 9, 5]
    order = [index for step in seen.steps.values() for index in step]
    assert sorted(order[:22]) == sorted(order[22:]) == list(range(22)) and order[:22] != order[22:]
    assert last["train/lr"] == pytest.approx(1e-3 * (1 - (ours.updates - 1) / 8))


def test_limits_and_skip_batches():
    assert trainer({"max_steps": 100, "epochs": 1}).fit()["step"] == 6
    assert trainer({"max_steps": 8, "epochs": 5}).fit()["step"] == 8
    assert trainer({"epochs": 2, "steps_per_epoch": 4}, data=iter(lambda: rows(1)[0], None)).fit()["step"] == 8
    ours = trainer({"max_steps": 9, "skip_batches": "2-4,9"})
    assert [step.number for step in ours.steps() if not step.updated] == [2, 3, 4, 9]
    assert (ours.updates, ours.metrics["train/skipped"]) == (5, 4)


def test_breaking_stopping_and_evaluating_change_nothing():
    settings = {"max_steps": 12, "schedule.name": "cosine"}
    whole = trainer(settings, network(0.3))
    whole.fit()
    pieces = trainer({**settings, "stop_after": 5, "eval.every": 2}, network(0.3), evals={"a": rows(5)})
    for step in pieces.steps():
        torch.rand(3)
        if step.number == 3:
            break
    assert "eval/a/loss" in pieces.evaluate()
    assert [pieces.fit()["step"] for _ in range(3)] == [5, 10, 12]
    assert torch.equal(flat(pieces.model), flat(whole.model))


@pytest.mark.parametrize("poison", ["loss", "gradient"])
def test_a_non_finite_step_leaves_everything_untouched(poison, tmp_path, said):
    class Poisoned(Tagging):
        def loss(self, model, batch):
            if ours.step != 2:
                return plain_loss(model, batch)
            if poison == "loss":
                return plain_loss(model, {**batch, "x": batch["x"] * math.nan})
            return plain_loss(model, batch) + (model[1].weight * 0).sqrt().sum()

    def model():
        return nn.Sequential(nn.BatchNorm1d(3), *network())

    settings = {"max_steps": 5, "shuffle": False, "schedule.name": "linear", "beta2.c": 0.8}
    ours, skipping = (
        trainer({**settings, "output_dir": tmp_path}, model(), Poisoned()),
        trainer({**settings, "skip_batches": "3"}, model()),
    )
    ours.fit(), skipping.fit()
    torch.testing.assert_close(ours.model.state_dict(), skipping.model.state_dict(), rtol=0, atol=0)
    log = records(tmp_path)
    assert [each["train/skipped"] for each in log] == [0, 0, 1, 1, 1] and log[2]["train/grad_norm"] is None
    assert log[2]["train/lr"] == log[3]["train/lr"]
    assert "Step 3 was skipped" in said()


@pytest.mark.parametrize("steps", [3, 1000])
def test_a_run_that_only_skips_fails(steps):
    with pytest.raises(TrainingError):
        trainer({"max_steps": steps}, task=lambda model, batch: plain_loss(model, batch) * math.nan).fit()


def test_an_overflow_lowers_the_scale_and_holds_the_schedules():
    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    settings = {**SGD, "max_steps": 6, "schedule.name": "linear"}

    def steep(model, batch):
        return plain_loss(model, batch) * 4

    scaled = trainer(settings, task=steep, accelerator=accelerator)
    updated = [step.updated for step in scaled.steps()]
    overflows = updated.index(True)
    assert overflows and all(updated[overflows:]) and accelerator.scaler.get_scale() == 2.0 ** (127 - overflows)
    assert (scaled.metrics["train/overflows"], scaled.metrics["train/skipped"]) == (overflows, 0)
    plain = trainer({**settings, "skip_batches": f"1-{overflows}"}, task=steep)
    plain.fit()
    torch.testing.assert_close(flat(scaled.model), flat(plain.model))


def test_evaluation_is_exact_for_any_batch_size_and_cap():
    model, batch = network(0.5).eval(), default_collate(rows(13))
    loss, wanted = plain_loss(model, batch).item(), batch["y"] >= 0
    accuracy = (model(batch["x"]).argmax(-1) == batch["y"])[wanted].float().mean().item()

    class Iterable:
        def __iter__(self):
            return iter(rows(13) + rows(4))

    for size in (1, 4, 50):
        sets = {"list": rows(13) + rows(4), "iterable": Iterable()}
        scores = trainer(
            {"eval": {"micro_batch_size": size, "max_rows": 13}}, model, evals=sets, metrics=[Accuracy(), Perplexity()]
        ).evaluate()
        for name in sets:
            found = [scores[f"eval/{name}/{key}"] for key in ("loss", "accuracy", "perplexity")]
            assert found == pytest.approx([loss, accuracy, math.exp(loss)], rel=1e-5)


def test_hooks_run_in_order_and_can_replace_stop_and_record(tmp_path):
    events = []

    class Watcher(Hook):
        def on_batch_start(self, trainer, batch):
            events.append("batch_start")
            return {**batch, "y": torch.zeros_like(batch["y"])}

        def on_batch_end(self, trainer, batch, loss):
            events.append("batch_end")
            assert not batch["y"].any()
            for reduce in ("mean", "sum", "max", "l2"):
                trainer.record(reduce, 3.0 + trainer.step, reduce=reduce)

        def on_gradients(self, trainer):
            events.append("gradients")
            for parameter in trainer.model.parameters():
                parameter.grad.fill_(1)

        def on_update(self, trainer, step):
            events.append("update")
            assert step.grad_norm == pytest.approx(len(flat(trainer.model)) ** 0.5)
            if step.number == 2:
                trainer.stop()

    for name in ("run_start", "run_end", "epoch_start", "epoch_end", "eval_start", "eval_end", "log", "checkpoint"):
        setattr(Watcher, f"on_{name}", lambda self, *args, name=name: events.append(name))
    settings = {"max_steps": 9, "log.every": 0, "eval.each_epoch": True, "output_dir": tmp_path}
    ours = trainer(settings, data=rows(8), evals=rows(3), hooks=[Watcher()])
    last = ours.fit()
    step = ["batch_start", "batch_end", "gradients", "update"]
    assert events == [
        "run_start",
        "epoch_start",
        *step,
        *step,
        "epoch_end",
        "eval_start",
        "eval_end",
        "log",
        "checkpoint",
        "run_end",
    ]
    assert [last[f"train/{name}"] for name in ("mean", "sum", "max", "l2")] == [3.5, 7, 4, 5]
    assert not ours.finished and "eval/validation/loss" in last


def test_a_mean_recorded_by_the_task_ignores_the_split():
    class Recording(Tagging):
        def loss(self, model, batch):
            record("again", loss := plain_loss(model, batch))
            return loss

    last = trainer({"max_steps": 1, "batch_size": 9, "micro_batch_size": 2}, task=Recording()).fit()
    assert last["train/again"] == pytest.approx(last["train/loss"])


def test_passed_optimizer_and_scheduler():
    reference, model = network(), network()
    pairs = [
        (o := torch.optim.SGD(m.parameters(), 0.3, momentum=0.9), torch.optim.lr_scheduler.StepLR(o, 2, 0.5))
        for m in (reference, model)
    ]
    for batch in DataLoader(rows(), batch_size=4):
        plain_loss(reference, batch).backward()
        pairs[0][0].step(), pairs[0][1].step(), pairs[0][0].zero_grad()
    trainer({"shuffle": False, "optim.max_grad_norm": 0}, model, optimizer=pairs[1][0], scheduler=pairs[1][1]).fit()
    torch.testing.assert_close(flat(model), flat(reference))
    for flag, value in (("optim.lr", 1e-3), ("schedule.name", "constant")):
        with pytest.raises(UsageError, match=flag):
            trainer({flag: value}, model, optimizer=pairs[1][0], scheduler=pairs[1][1])


def test_engine_in_ones_own_loop():
    reference, model, batch = network(), network(), default_collate(rows(5))
    (2 * reference(batch["x"])).sum().backward()
    norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
    torch.optim.SGD(reference.parameters(), 0.1).step()
    engine = Engine(model, torch.optim.SGD(model.parameters(), 0.1), max_grad_norm=0.5)
    for _ in range(2):
        output = engine(batch["x"])
        engine.backward(output, torch.ones_like(output))
    assert engine.step() == (True, pytest.approx(norm.item()))
    torch.testing.assert_close(flat(model), flat(reference))
    engine.backward(engine(batch["x"]).sum() + math.inf)
    assert not engine.step()[0] and model[0].weight.grad is None


def test_precisions_follow_each_other_in_one_process():
    for precision, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        seen, model = set(), network().bfloat16()
        model[0].register_forward_hook(lambda module, args, output, seen=seen: seen.add(output.dtype))
        trainer({"precision": precision}, model).fit()
        assert seen == {dtype} and flat(model).dtype == torch.float32


def test_activation_checkpointing_recomputes_and_changes_nothing():
    def run(on):
        model, calls = nn.Sequential(network(0.3), nn.Linear(4, 4)), []
        model[0][0].register_forward_hook(lambda *_: calls.append(1))
        trainer({"activation_checkpointing": on}, model).fit()
        return flat(model), len(calls)

    (plain, once), (recomputed, twice) = run(False), run(True)
    assert torch.equal(plain, recomputed) and twice == 2 * once


def test_running_out_of_memory_names_the_flag():
    with pytest.raises(UsageError, match="--micro_batch_size"):
        trainer({}, task=lambda model, batch: torch.empty(2**58).sum()).fit()


def test_nothing_is_written_without_an_output_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer({"log.tensorboard": True}).fit()
    assert not list(tmp_path.iterdir())


def test_tensorboard_holds_each_step_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {
        "max_steps": 6,
        "shuffle": False,
        "output_dir": tmp_path,
        "log.tensorboard": True,
        "checkpoint.every": 2,
    }
    for step in trainer(settings).steps():
        if step.number == 3:
            break
    trainer(settings).fit()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in events] == [
        (r["step"], pytest.approx(r["train/loss"])) for r in records(tmp_path)
    ]
    assert len(events) == 6


def test_core_imports_no_model_or_data_library():
    code = (
        "import sys, toolkit.cli; assert 'torch' not in sys.modules; import toolkit.core.trainer; "
        "assert not {'transformers', 'datasets', 'toolkit.flags', 'toolkit.data', 'toolkit.models'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("cap", [None, 3])
def test_an_iterable_with_a_state_is_evaluated_from_its_start_each_time(cap):
    import datasets

    data = datasets.Dataset.from_list([{key: row[key].tolist() for key in "xy"} for row in rows(9)])
    sets = {"iterable": data.to_iterable_dataset().with_format("torch"), "list": rows(9)}
    ours = trainer({"eval.max_rows": cap}, evals=sets)
    for scores in (ours.evaluate(), ours.evaluate()):
        assert scores["eval/iterable/loss"] == pytest.approx(scores["eval/list/loss"])


def test_what_a_hook_draws_comes_from_the_seed():
    class Noise(Hook):
        def on_batch_start(self, trainer, batch):
            return {**batch, "x": batch["x"] + torch.randn(())}

    runs = [trainer({}, hooks=[Noise()]) for _ in range(2)]
    assert runs[0].fit()["train/loss"] == runs[1].fit()["train/loss"]


def test_a_script_exits_with_its_loop_still_open():
    code = "from tests.support import trainer; steps = trainer({'workers': 1}).steps(); next(steps)"
    finish(start(sys.executable, "-c", code, fresh=True), timeout=90)


def test_a_model_that_changes_with_its_mode_is_switched_back_after_an_evaluation():
    class Switching(torch.nn.Sequential):
        def train(self, mode=True):
            self.kernels = "training" if mode else "inference"
            return super().train(mode)

    model = Switching(*network())
    steps = trainer({"max_steps": 3, "eval.every": 1}, model, evals=rows(3)).steps()
    assert [model.kernels for _ in steps] == ["training"] * 3


def test_the_best_may_be_judged_on_a_set_with_a_slash_in_its_name(tmp_path):
    settings = {"max_steps": 2, "checkpoint.best": "loss", "output_dir": tmp_path}
    assert "eval/glue/sst2/loss" in trainer(settings, evals={"glue/sst2": rows(3)}).fit()
