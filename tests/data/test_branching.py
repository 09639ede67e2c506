"""A branch with another mixture. The rows that it trains on are recorded, and compared with the files' lines."""

import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import ROOT, contents, final_weights, finish, records, start_launcher
from toolkit import Hook, TrainConfig, Trainer
from toolkit.data import Corpus, DataConfig
from toolkit.experiment.command import Command
from toolkit.experiment.stored import launching, read_stored
from toolkit.loader.permutation import permute, positions_of
from toolkit.models import ModelConfig, load_tokenizer

SOAK = pytest.mark.soak
BYTES = load_tokenizer(ModelConfig(tokenizer="bytes"))
SIZES = {"a": 60, "b": 45, "c": 30}
TINY = f"--model.tokenizer bytes --model.overrides.hidden_size 16 --data.seq_len 8 --sample.tokens 0 {QUICK}"
SOURCE = f"{TINY} --data.documents line --max_steps 8 --checkpoint.every 3 --batch_size 4 --output_dir source"
BRANCH = "--checkpoint.resume source/checkpoints/step-00000003 --schedule.name anneal --max_steps 9 --workers 0"


@pytest.fixture(autouse=True)
def _files(monkeypatch, tmp_path):
    """Three shards for each source. A line and its end token fill a row of 8."""
    monkeypatch.chdir(tmp_path)
    for name, size in SIZES.items():
        Path(name).mkdir()
        for shard, numbers in enumerate(np.array_split(np.arange(size), 3)):
            Path(name, f"{shard}.txt").write_text("".join(f"{name}{number:06d}\n" for number in numbers))


def mixture(text):
    """`a b` is joined, and `a1 b2` is weighted."""
    return {each[0]: {"path": each[0], "weight": int(each[1])} if each[1:] else each for each in text.split()}


class Recorder(Hook):
    """Passes that only check the run change no weights, and are not recorded."""

    def __init__(self):
        self.trained, self.last = [], []

    def loss(self, model, batch):
        self.last = re.findall(r"[abc]\d{6}", BYTES.decode(batch["input_ids"].flatten()))
        return model(torch.ones(1)).sum()

    def on_update(self, trainer, step):
        self.trained += self.last


def stage(folder, sources, data_settings, **settings):
    """The lines that a launch trains on, in order."""
    config = DataConfig(train=mixture(sources), seq_len=8, documents="line", **data_settings)
    settings = {"batch_size": 4, "log.tensorboard": False, "checkpoint.background": False} | settings
    data, recorder = Corpus(config).prepare(BYTES, shuffle=settings.get("shuffle", True)), Recorder()
    run = TrainConfig.from_dict({"output_dir": folder, **settings})
    trainer = Trainer(nn.Linear(1, 1), recorder.loss, data.train, run, collate=data.collate, hooks=[recorder])
    trainer.fit()
    return recorder.trained


def from_the_end_of(folder):
    return {"checkpoint.resume": str(max(Path(folder, "checkpoints").glob("step-*")))}


def assert_no_line_comes_early(lines):
    """Within a source, none comes again before all have come as often."""
    for name, size in SIZES.items():
        own = [line for line in lines if line[0] == name]
        for start in range(0, len(own), size):
            assert len(set(cycle := own[start : start + size])) == len(cycle), name


@pytest.mark.parametrize("length", [1, 2, 17, 1000, 2**40 + 5])
def test_a_permutation_has_an_inverse(length):
    positions = np.arange(min(length, 1000))
    assert positions_of(permute(positions, length, 3), length, 3).tolist() == positions.tolist()


@pytest.mark.parametrize("shuffle", [True, pytest.param(False, marks=SOAK)])
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    "stages",
    [
        ("a b", "c1 a2", "a c"),
        pytest.param(("a", "c1 a2", "a1 b1 c1"), marks=SOAK),
        pytest.param(("a2 b1", "b1 a1 c1", "c a"), marks=SOAK),
        pytest.param(("a b", "b1 c1", "b"), marks=SOAK),
        pytest.param(("a b", "c b a", "a3 c1"), marks=SOAK),
        pytest.param(("a", "b", "b1 a2"), marks=SOAK),
    ],
)
def test_a_source_that_stays_gives_all_its_rows_before_any_comes_again(stages, streaming, shuffle):
    data = {"streaming": streaming, "shuffle_buffer": 7, "holdout": 0}
    first = stage("first", stages[0], data, max_steps=5, shuffle=shuffle)
    second = stage("second", stages[1], data, max_steps=11, shuffle=shuffle, **from_the_end_of("first"))
    last = {"max_steps": 70, "shuffle": shuffle, **from_the_end_of("second")}
    third = stage("third", stages[2], data, **last)
    assert (len(first), len(second)) == (20, 24)
    assert {line[0] for line in third} == set(mixture(stages[2]))
    first = [line for line in first if line[0] in mixture(stages[1])]
    assert_no_line_comes_early(first + second + third)

    broken = [line for steps in (1, 9, 70) for line in stage("broken", stages[2], data, stop_after=steps, **last)]
    assert broken == third


@pytest.mark.parametrize("streaming", [False, True])
def test_an_epoch_of_a_branch_ends_when_every_row_has_come_once(streaming):
    data = {"streaming": streaming, "shuffle_buffer": 7, "holdout": 0}
    first = stage("first", "a b", data, epochs=1, stop_after=9)
    second = stage("second", "b c", data, **from_the_end_of("first"))
    counts = Counter(line for line in first + second if line[0] != "a")
    assert len(counts) == SIZES["b"] + SIZES["c"] and set(counts.values()) == {1}
    third = stage("third", "a c", data, epochs=2, **from_the_end_of("second"))
    assert len(third) == len(set(third)) == SIZES["a"] + SIZES["c"]


def weighted(**weights):
    return " ".join(f"--data.train.{n}.path {n} --data.train.{n}.weight {weight}" for n, weight in weights.items())


@pytest.mark.parametrize("flags", ["", pytest.param("--data.streaming --data.shuffle_buffer 5", marks=SOAK)])
def test_one_command_anneals_on_another_mixture(recipe, said, flags):
    assert recipe(f"{SOURCE} {flags} --data.train a") == 0
    before, command = contents("source"), f"{BRANCH} {weighted(a=1, b=3)}"
    assert recipe(f"{command} --output_dir branch") == 0
    assert contents("source") == before
    assert "a (3 files) goes on where it stood" in said() and "b: 75.0% of the rows" in said()

    assert recipe("--eval.only --output_dir source --checkpoint.resume branch/checkpoints/step-00000009") == 0
    assert f"{records('branch')[-1]['eval/a/loss']:.4f}" in said().rpartition("Scoring the weights")[2]

    assert recipe(f"{command} --output_dir broken --stop_after 2") == 0
    shutil.rmtree("source")
    assert recipe(f"{command} --output_dir broken --stop_after 2") == 0
    assert recipe("--output_dir broken --workers 1") == 0
    assert final_weights("broken").equal(final_weights("branch"))


@pytest.mark.parametrize("change", ["--data.train a", "--data.train.b b --data.train.a a"])
def test_a_branch_logs_no_source_under_the_name_of_another(recipe, change):
    assert recipe(f"{SOURCE} --data.train.a a --data.train.c c --log.every 8") == 0
    assert recipe(f"{BRANCH} {change} --log.every 9 --output_dir branch") == 0
    assert recipe(f"{BRANCH} {change} --log.every 1 --output_dir stepwise") == 0
    (last,), steps = records("branch"), records("stepwise")
    assert last["train/loss_avg"] == pytest.approx(np.mean([each["train/loss"] for each in steps]))
    assert last.get("train/a/tokens", 0) + last.get("train/b/tokens", 0) <= 6 * 4 * 8


def test_a_new_source_may_end_in_a_document_that_the_run_trains_on():
    data = {"holdout": 0.1}
    first = stage("first", "a", data, max_steps=3)
    Path("b/3.txt").write_text("a000001\n")
    settings = {"epochs": 1, **from_the_end_of("first")}
    with launching(read_stored(Command.of(TrainConfig.from_dict(settings)), None, None)):
        second = stage("second", "a b", data, **settings)
    expected = [f"{name}{number:06d}" for name, size in (("a", 54), ("b", 41)) for number in range(size)]
    assert Counter(first + second) == Counter([*expected, "a000001"])


def test_what_a_dropped_stream_held_out_is_not_trained_on():
    data = {"streaming": True, "shuffle_buffer": 7, "holdout": 0.1}
    stage("first", "a c", data, max_steps=3)
    Path("b/3.txt").write_text("".join(f"a{number:06d}\n" for number in range(10)))
    settings = {"epochs": 1, **from_the_end_of("first")}
    with launching(read_stored(Command.of(TrainConfig.from_dict(settings)), None, None)):
        second = stage("second", "b c", data, **settings)
    assert sorted(line for line in second if line[0] == "a") == [f"a{number:06d}" for number in range(6, 10)]


@pytest.mark.parametrize("streaming", [False, True])
def test_what_was_held_out_is_not_trained_on_where_a_new_source_has_it(recipe, streaming):
    data = {"streaming": streaming, "shuffle_buffer": 7, "holdout": 0.1}
    everything = {f"a{number:06d}" for number in range(SIZES["a"])}
    held = everything - set(stage("whole", "a", data, epochs=1))
    assert len(held) == 6
    first = stage("first", "a", data, max_steps=3)
    with Path("b/1.txt").open("a") as file:
        file.write("\n".join(held))
    settings = {"max_steps": 60, **from_the_end_of("first")}
    with launching(read_stored(Command.of(TrainConfig.from_dict(settings)), None, None)):
        second = stage("second", "b1 a1", data, **settings)
    assert {line for line in first + second if line[0] == "a"} == everything - held


@SOAK
@pytest.mark.parametrize("flags", ["", "--data.streaming"])
def test_a_branch_of_changing_weights_goes_on_from_its_own_first_checkpoint(recipe, flags):
    Path("mix.yaml").write_text("data: {train: {a: {path: a, weight: {1: 1, 3: 4}}, c: {path: c, weight: 1}}}")
    assert recipe(f"{SOURCE} {flags} --config mix.yaml") == 0
    command = f"{BRANCH} {weighted(b=1, a=1)} --checkpoint.keep 0"
    assert recipe(f"{command} --output_dir whole") == 0
    assert recipe(f"{command} --output_dir again --stop_after 2") == 0
    shutil.rmtree("again/checkpoints/step-00000005")
    assert recipe("--output_dir again") == 0
    assert final_weights("again").equal(final_weights("whole"))


@SOAK
def test_examples_go_on_too(recipe, said):
    save_model("base")
    for name, size in SIZES.items():
        write_lines(f"{name}/all.jsonl", [{"prompt": name, "completion": "x" * n} for n in range(1, size + 1)])
    first = f"--model.name base --data.train a/all.jsonl --data.holdout 0 --batch_size 10 --log.every 1 {QUICK}"
    assert recipe(f"{first} --output_dir source --stop_after 3", "finetune") == 0
    both = "--data.train.a a/all.jsonl --data.train.c c/all.jsonl"
    assert recipe(f"{BRANCH.replace('--max_steps 9', both)} --output_dir branch", "finetune") == 0
    assert recipe(f"{first} {both} --output_dir whole", "finetune") == 0
    assert [records("branch")[-1][key] for key in ("step", "train/tokens")] == [9, records("whole")[-1]["train/tokens"]]


@pytest.mark.parametrize(
    ("flags", "change", "message"),
    [
        ("", "--data.train a b", "a named source of its own"),
        pytest.param("", f"{weighted(a=1, b=1)} --data.validation c", "with the same holdout", marks=SOAK),
        pytest.param("", f"{weighted(a=1, b=1)} --data.seq_len 16", "seq_len was 8, is 16", marks=SOAK),
        pytest.param("", f"{weighted(a=1, b=1)} --data.streaming", "no longer gives the same rows", marks=SOAK),
        ("--data.streaming", f"{weighted(b=1, a=1)} edited", "other content in a/1.txt"),
        pytest.param("", "edited", "no longer gives the same rows", marks=SOAK),
    ],
)
def test_a_branch_that_would_lose_its_place_is_refused(recipe, capsys, flags, change, message):
    assert recipe(f"{SOURCE} {flags} --data.train a --stop_after 3") == 0
    if "edited" in change:
        Path("a/1.txt").write_text(Path("a/1.txt").read_text().replace("a000030", "z000030"))
    command = f"{BRANCH} {change.removesuffix('edited')} --output_dir branch"
    assert recipe(command) == 2 and message in (error := capsys.readouterr().err)
    assert "--checkpoint.restart_data" in error and not Path("branch/checkpoints").exists()


@pytest.mark.parametrize(
    ("layout", "flags"),
    [pytest.param("cpu_fsdp", "--data.streaming", marks=pytest.mark.matrix), pytest.param("cpu_ddp", "", marks=SOAK)],
)
def test_two_ranks_anneal_as_one_does(recipe, tmp_path, layout, flags):
    assert recipe(f"{SOURCE} {flags} --data.train a --optim.name sgd --optim.lr 0.3") == 0
    command = f"{BRANCH} {weighted(b=1, a=1)}"
    assert recipe(f"{command} --output_dir one") == 0
    finish(start_launcher(layout, ROOT / "recipes/pretrain.py", *command.split(), "--output_dir", "two", cwd=tmp_path))
    torch.testing.assert_close(final_weights("two"), final_weights("one"), atol=1e-5, rtol=0)
