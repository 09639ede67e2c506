"""--max_tokens, against a plain PyTorch loop."""

import math
import shutil
import sys
from itertools import accumulate, cycle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from tests.support import ROOT, TINY, final_weights, finish, flat, prose, records, start_launcher, without_speed
from toolkit import Task, TrainConfig, Trainer, TrainingError, UsageError

_GENERATOR = torch.Generator().manual_seed(0)
# Longer and longer, so that no number of steps could be told from the first ones.
ROWS = [torch.randint(1, 9, (2 + index // 2 + index % 3,), generator=_GENERATOR) for index in range(24)]
BATCHES = [ROWS[first : first + 4] for first in range(0, 24, 4)]
SETTINGS = {"max_tokens": 400, "batch_size": 4, "shuffle": False, "log.every": 1, "log.tensorboard": False}
SETTINGS |= {"optim.name": "sgd", "optim.lr": 0.5, "optim.max_grad_norm": 0, "optim.weight_decay": 0.0}
COSINE = {"schedule.name": "cosine", "schedule.warmup_fraction": 0.2, "schedule.floor": 0.1}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def collate(rows):
    ids = pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0}


class Successor(Task):
    def loss(self, model, batch):
        ids = batch["input_ids"][batch["input_ids"] > 0]
        return F.cross_entropy(model(ids), (ids + 1) % 9)

    def weight(self, batch):
        return int((batch["input_ids"] > 0).sum())


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))


def made(folder, settings=None, data=ROWS, task=None, collate=collate, **options):
    config = TrainConfig.from_dict({"output_dir": str(folder), **SETTINGS, **(settings or {})})
    return Trainer(network(), task or Successor(), data, config, collate=collate, **options)


def train(folder, settings=None, **options):
    (trainer := made(folder, settings, **options)).fit()
    return trainer


def column(folder, key="train/lr"):
    return [record[key] for record in records(folder)]


def spans(limit):
    """The tokens before and after each step."""
    before = 0
    for batch in cycle(BATCHES):
        if before >= limit:
            return
        yield before, (before := before + sum(map(len, batch)))


def cosine_rates(limit, warmup):
    start = next(after for _, after in spans(limit) if after >= warmup)
    for before, after in spans(limit):
        fall = (1 + math.cos(math.pi * (before - start) / (limit - start))) / 2
        yield 0.5 * (min(1, after / warmup) if before < start else 0.1 + 0.9 * fall)


def plain_loop(rates):
    model = network()
    for rate, batch in zip(rates, cycle(BATCHES), strict=False):
        model.zero_grad()
        ids = torch.cat(batch)
        F.cross_entropy(model(ids), (ids + 1) % 9).backward()
        torch.optim.SGD(model.parameters(), rate).step()
    return flat(model)


class Stream:
    def __iter__(self):
        return iter(ROWS)


class Preparing(Successor):
    def prepare_step(self, context, rows):
        return rows


@pytest.mark.parametrize(
    ("micro", "options"), [(None, {}), (1, {}), (3, {"data": Stream()}), (2, {"task": Preparing()})]
)
def test_it_equals_a_plain_loop_on_any_split(micro, options):
    trainer = train("run", COSINE | {"micro_batch_size": micro}, **options)
    rates = list(cosine_rates(400, 80))
    assert column("run", "train/tokens") == [after for _, after in spans(400)]
    assert column("run") == pytest.approx(rates) and trainer.finished and trainer.last_step == len(rates)
    torch.testing.assert_close(flat(trainer.model), plain_loop(rates))


@pytest.mark.parametrize(
    "schedule",
    [
        COSINE | {"schedule.warmup_fraction": 0.25},
        {"schedule.name": "wsd", "schedule.warmup_steps": 2, "schedule.args": {"decay_fraction": 0.5}},
        {"schedule.name": "ExponentialLR", "schedule.warmup_fraction": 0.25, "schedule.args": {"gamma": 0.5}},
    ],
)
def test_with_rows_of_one_length_it_is_max_steps(schedule):
    data = [row[:2] for row in ROWS]
    train("tokens", schedule | {"max_tokens": 96}, data=data)
    train("steps", schedule | {"max_tokens": None, "max_steps": 12}, data=data)
    assert column("tokens") == pytest.approx(column("steps"), rel=1e-12) and len(set(column("steps"))) > 5


@pytest.mark.parametrize("name", ["cosine", "StepLR"])
def test_a_resume_at_each_step_changes_nothing(name):
    settings = {"schedule.name": name, "schedule.warmup_fraction": 0.4, "max_tokens": 200, "skip_batches": "6"}
    settings |= {"schedule.args": {"step_size": 1}} if name == "StepLR" else {}
    whole = train("whole", settings)
    while not (last := train("run", settings | {"stop_after": 1})).finished:
        pass
    assert without_speed(records("run")) == without_speed(records("whole"))
    assert torch.equal(flat(last.model), flat(whole.model))


def test_it_is_extended_and_changed_like_the_other_lengths():
    first = train("run", COSINE | {"max_tokens": 200}).step
    assert train("run", COSINE | {"max_tokens": 201}).step == first  # The last step went beyond both.
    with pytest.raises(UsageError, match="past --max_tokens 100"):
        train("run", COSINE | {"max_tokens": 100})
    train("run", COSINE)
    assert column("run") == pytest.approx([*cosine_rates(200, 40), *list(cosine_rates(400, 40))[first:]])

    def resume(**settings):
        config = TrainConfig(output_dir="run", **settings)
        Trainer(network(), Successor(), ROWS, config, collate=collate).fit()
        return records("run")[-1]

    assert resume(max_steps=15)["step"] == 15
    assert resume(max_tokens=700)["train/tokens"] == list(spans(700))[-1][1]
    assert column("run")[15:] == pytest.approx(list(cosine_rates(700, 40))[15:])


def test_the_warm_up_stays_as_first_resolved(caplog):
    train("run", COSINE | {"stop_after": 1})
    with pytest.raises(UsageError, match="fixed at 80 tokens"):
        train("run", COSINE | {"schedule.warmup_fraction": 0.5})
    train("run", COSINE | {"stop_after": 1})
    assert "warm-up stays" not in caplog.text
    train("run", COSINE | {"max_tokens": 800})
    assert "warm-up stays at 80 tokens" in caplog.text and column("run") == pytest.approx(list(cosine_rates(800, 80)))


def test_with_two_lengths_the_nearer_ends_the_run_and_the_rate():
    linear = {"schedule.name": "linear"}
    assert train("steps", linear | {"epochs": 1}).step == 6
    assert column("steps") == pytest.approx([0.5 * (1 - done / 6) for done in range(6)])
    train("tokens", linear | {"max_steps": 1000})
    assert column("tokens") == pytest.approx([0.5 * (1 - before / 400) for before, _ in spans(400)])


def test_annealing_falls_to_the_last_token():
    train("source", {"max_tokens": None, "max_steps": 3})
    branch = {"checkpoint.resume": "source/checkpoints/step-00000003", "schedule.name": "anneal"}
    train("branch", branch | {"stop_after": 2})
    train("branch", branch)
    befores = [before for before, _ in spans(400)][3:]
    assert column("branch") == pytest.approx([0.5 * (400 - before) / (400 - befores[0]) for before in befores])


def test_what_a_rollback_undoes_is_not_spent():
    class Poisoned(Successor):
        def loss(self, model, batch):
            return super().loss(model, batch) * (math.nan if trainer.step in (3, 4) else 1)

    trainer = made("run", {"guard.patience": 2, "checkpoint.every": 2, "schedule.name": "linear"}, task=Poisoned())
    trainer.fit()
    sizes = [sum(map(len, BATCHES[step % 6])) * (step not in (2, 3, 4)) for step in range(trainer.step)]
    spent = list(accumulate(sizes))
    assert trainer.folder.read("rollbacks") and column("run", "train/tokens") == spent and spent[-2] < 400 <= spent[-1]
    assert column("run") == pytest.approx([0.5 * (1 - before / 400) for before in [0, *spent[:-1]]])


def test_the_last_step_is_told_in_advance():
    data = [row[:2] for row in ROWS] * 20
    trainer = made("run", {"max_tokens": 301, "batch_size": 9, "ramp": {"start": 2, "increment": 2, "every": 3}}, data)
    told = {trainer.last_step, *(trainer.last_step for _ in trainer.steps())}
    assert told == {trainer.step} and trainer.step == 23


def test_a_count_that_cannot_work_is_refused():
    with pytest.raises(UsageError, match="ignores padding"):
        train("padded", collate=lambda rows: {"input_ids": collate(rows)["input_ids"]})
    with pytest.raises(UsageError, match="never be reached"):
        train("none", task=type("Uncounted", (Successor,), {"tokens": lambda self, batch: 0})())
    with pytest.raises(TrainingError, match="data ran out"):
        train("short", data=iter(ROWS))


def test_rows_that_are_cropped_at_random_are_not_taken_for_padding():
    class Cropped(list):
        def __getitem__(self, index):
            return super().__getitem__(index)[: int(torch.randint(1, 40, ()))]

    trainer = made("run", data=Cropped([torch.ones(40, dtype=torch.long)] * 200))
    assert trainer.last_step in (5, 6)  # Four rows of about 20 tokens in a step.
    assert trainer.fit()["train/tokens"] >= 400


def test_a_run_of_the_release_keeps_its_count(recipe):
    for name in ("base", "lora", "pairs.jsonl"):
        source = ROOT / "tests/released/0.1.0/stored" / name
        (shutil.copytree if source.is_dir() else shutil.copy)(source, name)
    assert recipe("--output_dir lora --max_tokens 60", "finetune") == 0
    *_, before, after = column("lora", "train/tokens")
    assert 29 < before < 60 <= after


def test_a_recipe_on_an_endless_stream(recipe, tmp_path, capsys):
    (tmp_path / "a.txt").write_text(prose(300))
    flags = f"{TINY} --data.train a.txt --data.streaming --data.holdout 0 --max_tokens 2.5e3 --output_dir run"
    assert recipe(flags) == 0
    assert "until 2,500 tokens, about 20 of 4 rows" in capsys.readouterr().out
    assert 2500 <= records("run")[-1]["train/tokens"] < 2500 + 128


@pytest.mark.matrix
def test_two_ranks_equal_one_and_take_its_run_over(tmp_path):
    train("one", COSINE | {"eval.at_start": True}, evals=ROWS[:5])
    train("two", COSINE | {"eval.at_start": True, "stop_after": 2}, evals=ROWS[:5])
    finish(start_launcher("cpu_ddp", __file__, "two", "fresh", cwd=tmp_path))
    for folder in ("two", "fresh"):
        for ours, theirs in zip(without_speed(records(folder)), without_speed(records("one")), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-5) and ours.get("train/lr") == theirs.get("train/lr")
        torch.testing.assert_close(final_weights(folder), final_weights("one"))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        assert train(name, COSINE | {"eval.at_start": True}, evals=ROWS[:5]).world.size == 2
