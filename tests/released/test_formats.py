"""`format-1` holds what the first release stored, and is never made anew. Each run in it stopped after step 2 of 5."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from tests.support import contents, flat, records
from toolkit.checkpoint.contents import Saved
from toolkit.cli import main as toolkit
from toolkit.tasks.teacher_cache import TeacherCache

RECIPES = {"stream": "pretrain", "lora": "finetune", "cached": "distill"}
HERE = Path(__file__).parent
RUNS = yaml.safe_load((HERE / "format-1/runs.yaml").read_bytes())
MENDED = ()  # Their training read tokens that are now read otherwise.


@pytest.fixture(autouse=True)
def _stored(tmp_path):
    shutil.copytree(HERE / "format-1", tmp_path, dirs_exist_ok=True)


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


@pytest.mark.parametrize("recipes", [HERE / "recipes", HERE.parent.parent / "recipes"], ids=["released", "current"])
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
        weights = Saved(folder / "checkpoints/step-00000005").weights
        reached = {name: weights.read(name) for name in weights.names()}
        torch.testing.assert_close(reached, load_file(f"ends/{folder.name}.safetensors"), rtol=0, atol=1e-5)
        assert records(folder)[-1]["eval/validation/loss"] == pytest.approx(run["validation loss"], rel=1e-5)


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
