"""What `freeze` stored for each release. Each run stopped after step 2 of 5. test_migration.py has those of 0.1.0."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.released.support import RELEASES, weights_at
from tests.support import ROOT, contents, records
from toolkit.cli import main as toolkit
from toolkit.models.teacher_cache import TeacherCache

RUNS = [
    pytest.param(release, run, id=f"{release.name}-{title}")
    for release in RELEASES[1:]
    for title, run in yaml.safe_load((release / "stored/runs.yaml").read_bytes()).items()
]


def distance(weights, others):
    assert weights.keys() == others.keys()
    return torch.cat([(weights[name] - others[name]).flatten() for name in weights]).norm()


@pytest.mark.parametrize(("release", "run"), RUNS)
def test_a_stored_run_ends_where_its_release_did(recipe, monkeypatch, release, run):
    """Its own command finds it, with the released recipe. Today's recipe then carries it on from its folder alone."""
    shutil.copytree(release / "stored", ".", dirs_exist_ok=True)
    monkeypatch.delattr(TeacherCache, "_load")
    folder, folders, cache = Path(run["folder"]), set(Path("runs").iterdir()), contents("cache")
    before, stopped = records(folder), weights_at(folder, 2)
    assert recipe(f"{run['flags']} --stop_after 1 --workers 0", run["recipe"], release / "recipes") == 0
    assert recipe(f"--output_dir {folder} --workers 0", run["recipe"], ROOT / "recipes") == 0
    assert set(Path("runs").iterdir()) == folders and cache == contents("cache")
    assert records(folder)[: len(before)] == before and (folder / "model/README.md").exists()
    expected = run["last record"]
    assert {key: records(folder)[-1][key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    end = load_file(f"ends/{folder.name}.safetensors")
    assert distance(weights_at(folder, 5), end) < 0.01 * distance(stopped, end)


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_the_commands_and_a_config_file_read_stored_runs(recipe, release, capsys):
    shutil.copytree(release / "stored", ".", dirs_exist_ok=True)
    runs = yaml.safe_load(Path("runs.yaml").read_bytes())
    toolkit(["compare", *(run["folder"] for run in runs.values())])
    assert capsys.readouterr().out.count(" stopped ") == len(runs)
    toolkit(["export", f"{runs['sharded']['folder']}/checkpoints/step-00000002", "exported"])
    torch.testing.assert_close(load_file("exported/model.safetensors"), weights_at(runs["sharded"]["folder"], 2))
    assert recipe(f"--config {runs['bpe']['folder']}/config.yaml --output_dir again --stop_after null") == 0
    assert records("again")[-1]["train/lr"] == pytest.approx(runs["bpe"]["last record"]["train/lr"])
