"""`format-1` holds what the first release stored, and is never made anew. Each run in it stopped after step 2 of 5."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

from tests.support import contents, flat, records
from toolkit.cli import main as toolkit
from toolkit.tasks.teacher_cache import TeacherCache

RECIPES = {"stream": "pretrain", "lora": "finetune", "cached": "distill"}


@pytest.fixture(autouse=True)
def _stored(tmp_path):
    shutil.copytree(Path(__file__).parent / "format-1", tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(("run", "name"), RECIPES.items())
def test_a_stored_run_carries_on_to_where_a_new_one_ends(recipe, monkeypatch, run, name):
    cache, before = contents("teacher-cache"), records(run)
    flags = f"--config {run}/config.yaml --stop_after null"
    assert recipe(f"{flags} --output_dir new" + " --teacher.cache new-cache" * (run == "cached"), name) == 0
    monkeypatch.delattr(TeacherCache, "_load")
    assert recipe(flags, name) == 0
    assert records(run)[:2] == before and contents("teacher-cache") == cache
    for key in ("step", "train/loss", "train/tokens"):
        assert [each[key] for each in records(run)] == pytest.approx([each[key] for each in records("new")], rel=1e-4)
    exported = (transformers.AutoModelForCausalLM.from_pretrained(f"{each}/model") for each in (run, "new"))
    torch.testing.assert_close(*map(flat, exported), rtol=0, atol=1e-4)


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
