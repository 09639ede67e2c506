"""`0.1.0/stored` holds what the first release stored, in format 1. Each run in it stopped after step 2 of 5."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from tests.recipes.support import read_lines
from tests.released.support import weights_at
from tests.support import ROOT, contents, records
from toolkit.cli import main as toolkit
from toolkit.models.teacher_cache import TeacherCache

RECIPES = {"stream": "pretrain", "lora": "finetune", "cached": "distill"}
HERE = Path(__file__).parent / "0.1.0"
RUNS = yaml.safe_load((HERE / "stored/runs.yaml").read_bytes())
MENDED = (
    "cut targets",
    "misread template",
    "spelt tokens",
    "cached spelt tokens",
)  # Their training read tokens that are now read otherwise.


@pytest.fixture(autouse=True)
def _stored(tmp_path):
    shutil.copytree(HERE / "stored", tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(("run", "name"), RECIPES.items())
def test_a_stored_config_carries_its_run_on_to_where_the_release_did(recipe, monkeypatch, run, name):
    cache, before = contents("teacher-cache"), records(run)
    monkeypatch.delattr(TeacherCache, "_load")
    assert recipe(f"--config {run}/config.yaml --stop_after null", name) == 0
    assert records(run)[:2] == before and cache.items() <= contents("teacher-cache").items()
    for key in ("step", "train/loss", "train/tokens"):
        expected = [each[key] for each in read_lines(f"ends/{run}.jsonl")]
        assert [each[key] for each in records(run)] == pytest.approx(expected, rel=1e-4)
    exported = load_file(f"{run}/model/model.safetensors")
    torch.testing.assert_close(exported, load_file(f"ends/{run}.safetensors"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("recipes", [HERE / "recipes", ROOT / "recipes"], ids=["released", "current"])
@pytest.mark.parametrize("title", RUNS)
def test_the_same_command_finds_its_run_and_ends_where_the_release_did(recipe, monkeypatch, title, recipes):
    run, folders = RUNS[title], set(Path("runs").iterdir())
    folder, before = Path(run["folder"]), records(run["folder"])
    if title not in MENDED:
        monkeypatch.delattr(TeacherCache, "_load")
    for more in ("--stop_after 1", ""):  # The second launch reads what the first has stored.
        assert recipe(f"{run['flags']} {more}", run["recipe"], recipes) == 0
    assert set(Path("runs").iterdir()) == folders and (folder / "model/config.json").exists()
    assert records(folder)[:2] == before and [each["step"] for each in records(folder)] == [1, 2, 3, 4, 5]
    if title not in MENDED:
        reached = weights_at(folder, 5)
        torch.testing.assert_close(reached, load_file(f"ends/{folder.name}.safetensors"), rtol=0, atol=1e-5)
        assert records(folder)[-1]["eval/validation/loss"] == pytest.approx(run["validation loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("title", "message"),
    [
        ("bpe", "tokenizer was learnt from its held-out text too, which inflates"),
        ("streamed bpe", "tokenizer was learnt from its held-out text too, which inflates"),
        ("copies", "held out by this run are trained on too, which inflates"),
        ("spelt tokens", "were misread by an earlier version"),
        ("cut targets", "were misread by an earlier version"),
        ("misread template", "were misread by an earlier version"),
        ("holdout", ""),
    ],
)
def test_a_run_says_what_was_wrong_with_it(recipe, said, title, message):
    assert recipe(f"--output_dir {RUNS[title]['folder']}", RUNS[title]["recipe"]) == 0
    assert message in said() and bool(message) == ("inflates" in said() or "misread" in said())


@pytest.mark.parametrize(("title", "file"), [("holdout", "labelled.jsonl"), ("spelt tokens", "spelt.jsonl")])
def test_changed_data_is_still_refused_and_cannot_be_held_out_anew(recipe, capsys, title, file):
    Path(file).write_text(Path(file).read_text().partition("\n")[2])
    flags, name = f"--output_dir {RUNS[title]['folder']} --checkpoint.best null", RUNS[title]["recipe"]
    assert recipe(flags, name) == 2 and "other data" in capsys.readouterr().err
    assert recipe(f"{flags} --checkpoint.restart_data", name) == 2 and "may have been" in capsys.readouterr().err
    assert recipe(f"{flags} --checkpoint.restart_data --data.holdout 0", name) == 0


@pytest.mark.parametrize(
    ("cache", "data"),
    [
        ("chats-cache", "--data.train chats.jsonl --data.chat_template chatml.jinja"),
        ("teacher-cache", "--data.train text.txt --data.seq_len 16"),
    ],
)
def test_a_new_student_learns_from_an_old_cache_without_its_teacher(recipe, cache, data):
    before = contents(cache)
    shutil.move("base", "student")
    for _ in range(2):
        flags = f"--model.name student --teacher.cache {cache} {data} --max_steps 2 --stop_after 1 --output_dir new"
        assert recipe(f"{flags} --workers 0", "distill") == 0
    scores = records("new")[-1]  # The student is the teacher, two tiny steps on.
    assert scores["eval/validation/teacher_perplexity"] == pytest.approx(scores["eval/validation/perplexity"], rel=0.01)
    assert before.items() < contents(cache).items()


def test_a_run_that_trained_on_a_folders_test_file_says_so_and_goes_on_with_its_files_listed(recipe, said):
    lines = Path("labelled.jsonl").read_text().splitlines(keepends=True)
    (
        Path("d").mkdir(),
        Path("d/test.jsonl").write_text("".join(lines[:9])),
        Path("d/train.jsonl").write_text("".join(lines[9:])),
    )
    flags = f"--output_dir {RUNS['holdout']['folder']} --data.train"
    assert recipe(f"{flags} d", "classify") == 2 and "list all its files after --data.train" in said()
    assert recipe(f"{flags} d/test.jsonl d/train.jsonl", "classify") == 0


def test_misread_rows_are_scored_again_beside_the_old_ones(recipe):
    before, flags = contents("spelt-cache"), f"{RUNS['cached spelt tokens']['flags']} --max_steps 10"
    assert recipe(f"{flags} --output_dir old", "distill") == 0
    assert recipe(f"{flags} --teacher.cache fresh --output_dir new", "distill") == 0
    assert before.items() <= contents("spelt-cache").items()
    assert sum(len(np.load(path)) - 1 for path in Path("spelt-cache").glob("*/ends.npy")) == 20 + 4
    losses = [[each["train/kd_loss"] for each in records(run)] for run in ("old", "new")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3, abs=1e-6)


def test_a_run_on_records_that_are_now_left_out_takes_the_others_at_the_same_steps(recipe, said):
    """Record i has 22 + i inputs, and every third is marked as a bad answer."""
    for more in ("--stop_after 3", ""):
        assert recipe(f"--output_dir marked {more}", "finetune") == 0
    then, now = (
        np.diff([each["train/tokens"] for each in run]) for run in (read_lines("ends/marked.jsonl"), records("marked"))
    )
    is_bad = (then[1:] - 22) % 3 == 0
    assert is_bad.any() and now[1:].tolist() == np.where(is_bad, 0, then[1:]).tolist() and "were misread" in said()


def test_a_cache_keeps_its_answers_for_rows_that_a_template_read_right(recipe, monkeypatch):
    before = contents("mixed-cache")
    assert recipe("--output_dir mixed --stop_after 1", "distill") == 0
    assert before.items() <= contents("mixed-cache").items()
    (more,) = Path("mixed-cache").glob("more-*/ends.npy")
    assert len(np.load(more)) - 1 in (2, 3)  # Three rows have reasoning, and one may be held out.
    flags = "--config mixed/config.yaml --stop_after null --max_steps 6"
    assert recipe(f"{flags} --teacher.cache fresh --output_dir new", "distill") == 0
    assert recipe(f"{flags} --output_dir old", "distill") == 0
    losses = [[each["train/kd_loss"] for each in records(run)] for run in ("old", "new")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3, abs=1e-6)
    monkeypatch.delattr(TeacherCache, "_load")
    assert recipe("--output_dir mixed", "distill") == 0


def test_a_cache_of_a_misread_template_is_refused_other_rows(recipe, capsys):
    Path("mixed.jsonl").write_text(Path("mixed.jsonl").read_text().replace('"content": "22"', '"content": "222"'))
    assert recipe("--config mixed/config.yaml --output_dir new", "distill") == 2
    assert "made for other rows" in capsys.readouterr().err


def test_a_finished_run_keeps_its_export_until_it_is_extended(recipe, capsys):
    exported, loss = contents("finished/model"), records("finished")[0]["eval/validation/loss"]
    Path("finished/model/notes.md").write_text("mine")
    assert recipe("--output_dir finished") == 0 and exported.items() < contents("finished/model").items()
    shutil.copytree("finished", "bare", ignore=shutil.ignore_patterns("checkpoints"))
    for run in ("finished", "bare"):
        capsys.readouterr()
        assert recipe(f"--output_dir {run} --eval.only") == 0
        assert f"at step 1: loss {loss:.4f}" in capsys.readouterr().out
    assert recipe("--output_dir finished --max_steps 6 --checkpoint.export last") == 0
    assert {path.name for path in Path("finished/exports/step-00000001").iterdir()} == {p.name for p in exported}
    assert Path("finished/model/notes.md").read_text() == "mine"


def test_the_commands_read_a_stored_run(tmp_path, capsys):
    toolkit(["status", str(tmp_path / "stream")])
    assert "2 of 5" in capsys.readouterr().out
    toolkit(["export", str(tmp_path / "stream/checkpoints/step-00000002"), str(tmp_path / "exported")])
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported").config.hidden_size == 8


@pytest.mark.parametrize(
    ("path", "mark"),
    [
        ("cached/config.yaml", "format 1"),
        ("cached/checkpoints/step-00000002/manifest.json", '"format": 1'),
        ("teacher-cache/teacher.json", '"format": 1'),
    ],
)
def test_a_newer_format_is_refused_by_name(recipe, capsys, path, mark):
    Path(path).write_text(Path(path).read_text().replace(mark, f"{mark}7"))
    assert recipe("--config cached/config.yaml", "distill") == 2 and "format 17" in capsys.readouterr().err
