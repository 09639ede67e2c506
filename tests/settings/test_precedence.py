"""A flag wins over a preset, and two spellings of a path are one run."""

import shutil
from pathlib import Path

import pytest
import yaml

from tests.settings.support import PRESETS, at, from_file, resolved
from tests.support import ROOT, TINY, records, trainer
from toolkit import RecipeConfig, UsageError
from toolkit.flags import CommandLine
from toolkit.paths import respelt

MUON = "optim: {name: muon, args: {momentum: 0.8}}"
WINS = [
    ("data: {holdout: 0.1}", "--data.validation v.txt", {"data.holdout": None}),
    ("data: {validation: v.txt}", "--data.holdout 0.1", {"data.validation": None}),
    ("data: {validation: v.txt}", "--data.holdout 0", {"data.validation": "v.txt"}),
    ("data: {validation: v.txt}", "--data.validation null", {"data.validation": None}),
    ("max_steps: 9", "--epochs 2", {"max_steps": None}),
    ("epochs: 2", "--max_steps 9", {"epochs": None}),
    ("epochs: 2", "--max_steps null", {"epochs": 2}),
    ("epochs: 2", "--max_steps 9 --epochs 3", {"epochs": 3, "max_steps": 9}),
    ("epochs: 2\nmax_steps: 9", "", {"epochs": 2, "max_steps": 9}),
    ("schedule: {warmup_steps: 5}", "--schedule.warmup_fraction 0", {"schedule.warmup_steps": None}),
    ("student: {layers: 2}", "--model.name m", {"student.layers": None}),
    ("model: {name: m, from_scratch: true}", "--student.layers 2", {"model.name": None, "model.from_scratch": False}),
    (MUON, "--optim.name sgd", {"optim.args": {}}),
    (MUON, "--optim.name sgd --optim.args.nesterov true", {"optim.args": {"nesterov": True}}),
    (MUON, "--optim.name Muon --optim.args.eps 1", {"optim.args": {"momentum": 0.8, "eps": 1}}),
    ("optim: {args: {momentum: 0.8, betas: [0.5, 0.6]}}", "--optim.name sgd", {"optim.args": {"momentum": 0.8}}),
    ("schedule: {name: wsd, args: {decay_fraction: 0.5}}", "--schedule.name cosine", {"schedule.args": {}}),
    ("schedule: {args: {decay_fraction: 0.5}}", "--schedule.name wsd", {"schedule.args": {"decay_fraction": 0.5}}),
    ("checkpoint: {best: loss, best_mode: min}", "--checkpoint.best accuracy", {"checkpoint.best_mode": None}),
    ("checkpoint: {best: loss, export: best}", "--checkpoint.best null", {"checkpoint.export": None}),
    ("ramp: {start: 4, every: 5}", "--ramp.start null", {"ramp.every": 1}),
    ("ramp: {start: 4, every: 5}", "--batch_size 2", {"ramp.start": None}),
    ("beta2: {c: 0.8, init: 0.5}", "--beta2.c 0", {"beta2.init": None}),
    ("kd: {divergence: jsd, beta: 0.1}", "--kd.divergence reverse_kl", {"kd.beta": 0.5}),
    ("teacher: {cache: c, top_k: 4}", "--teacher.cache null", {"teacher.top_k": None}),
    ("lora: {rank: 4, alpha: 1, targets: [a]}", "--lora.rank 0", {"lora.alpha": None, "lora.targets": []}),
    ("data: {prompt_column: q}", "--data.messages_column m", {"data.prompt_column": None}),
    ("data: {text_column: t}", "--data.prompt_column q", {"data.text_column": None}),
    ("data: {train: {a: x}}", "--data.train '{b: y}' --data.train.c z", {"data.train": {"b": "y", "c": "z"}}),
    ("data: {train: {a: x}}", "--data.train.b y", {"data.train": {"a": "x", "b": "y"}}),
]


@pytest.mark.parametrize(("preset", "flags", "expected"), WINS)
def test_a_flag_wins(tmp_path, preset, flags, expected):
    config = from_file(tmp_path, preset, flags, "finetune" if "lora" in preset else "distill")
    assert {name: at(config, name) for name in expected} == expected


def test_a_later_file_wins_and_what_it_sets_aside_is_said(tmp_path, said):
    (tmp_path / "a.yaml").write_text("epochs: 2\ndata.validation: v.txt")
    config = resolved(f"--config {PRESETS}/shakespeare.yaml --config {tmp_path}/a.yaml")
    assert (config.epochs, config.max_steps, config.data.holdout) == (2, None, None)
    assert f"epochs overrides max_steps of {PRESETS}/shakespeare.yaml" in said()


def test_a_flag_wins_over_a_recipes_defaults():
    defaults = {"max_steps": 4, "optim": {"name": "sgd", "args": {"momentum": 0.9}}}
    config = CommandLine(RecipeConfig, ["--epochs", "2", "--optim.name", "adamw"], defaults).config()
    assert (config.epochs, config.max_steps, config.optim.args) == (2, None, {})


def test_two_flags_that_exclude_each_other_are_still_refused():
    with pytest.raises(UsageError, match="--data.holdout has no effect beside --data.validation"):
        resolved(f"--config {PRESETS}/shakespeare.yaml --data.validation v.txt --data.holdout 0.2")


def test_a_resume_that_turns_something_off_drops_its_details(tmp_path):
    trainer({"output_dir": tmp_path, "stop_after": 1, "beta2.c": 0.8, "beta2.init": 0.5}).fit()
    assert trainer({"output_dir": tmp_path, "beta2.c": 0}).fit()["train/beta2"] == 0.999


def test_a_run_that_had_both_alternatives_keeps_them_until_the_flag_changes(recipe):
    Path("preset.yaml").write_text("max_steps: 3")
    flags = f"{TINY} --data.train prose.txt --config preset.yaml --output_dir run"
    assert recipe(f"{flags} --epochs 1 --max_steps 3 --stop_after 1") == 0
    assert recipe(f"{flags} --epochs 1") == 0 and records("run")[-1]["step"] == 3
    assert recipe(f"{flags} --epochs 2 --stop_after 1") == 0 and records("run")[-1]["step"] == 4


def test_every_spelling_of_a_path_carries_one_run_on(recipe, said, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("d").mkdir(), Path("prose.txt").rename("d/c.txt"), Path("link").symlink_to("d")
    spellings = ["d", "./d/", tmp_path / "d", "~/d", "link"]
    for path in spellings:
        assert recipe(f"{TINY} --max_steps 9 --stop_after 1 --data.train {path}") == 0
    (run,) = Path("runs").iterdir()
    assert records(run)[-1]["step"] == len(spellings) and "Changed settings" not in said()
    assert "changed on its way" not in (run / "config.yaml").read_text()
    checkpoint = run / "checkpoints/step-00000005"
    for path in (checkpoint, f"{checkpoint.resolve()}/"):
        assert recipe(f"--checkpoint.resume {path} --stop_after 1") == 0
    (branch,) = set(Path("runs").iterdir()) - {run}
    assert records(branch)[-1]["step"] == 7


def test_what_leads_elsewhere_or_is_no_path_keeps_its_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").touch(), Path("b.txt").touch(), Path("bpe").mkdir(), Path("a.csv").symlink_to("a.txt")
    for name, value, stored in [
        ("data.train", "b.txt", "a.txt"),
        ("data.train", "a.csv", "a.txt"),
        ("model.tokenizer", "./bpe", "bpe"),
        ("model.name", "./org/model", "org/model"),
        ("data.prefix", "./", "."),
    ]:
        assert respelt(name, value, stored) == value
    assert respelt("optim.args", {"amsgrad": "no"}, {"amsgrad": False}) == {"amsgrad": False}
    mixture = {"a": {"path": ["./a.txt", "./*.txt"], "weight": {1: 2}}, "b": "s3://me:secret@bucket/a"}
    stored = {"a": {"path": ["a.txt", "*.txt"], "weight": {"1": 2}}, "b": "s3://me:***@bucket/a"}
    assert respelt("data.train", mixture, stored) == mixture | {"a": {"path": ["a.txt", "*.txt"], "weight": {1: 2}}}


def test_a_home_is_expanded_where_no_shell_does(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert from_file(tmp_path, "model: {name: ~/base}").model.name == "/home/me/base"
    with pytest.raises(UsageError, match="no known user"):
        resolved("--output_dir ~nobody-at-all/run")


def test_a_format_1_run_is_found_by_other_spellings(recipe, tmp_path):
    shutil.copytree(ROOT / "tests/released/0.1.0/stored", tmp_path, dirs_exist_ok=True)
    run, folders = yaml.safe_load(Path("runs.yaml").read_bytes())["holdout"], set(Path("runs").iterdir())
    spellings = f"--model.name ./bert/ --data.train [{tmp_path}/labelled.jsonl]"
    assert recipe(f"{run['flags']} {spellings} --stop_after 1", "classify") == 0
    assert set(Path("runs").iterdir()) == folders and records(run["folder"])[-1]["step"] == 3
