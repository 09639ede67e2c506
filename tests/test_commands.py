import math

import pytest

from tests.core.test_guard import poisoned, run
from tests.recipes.support import save_model
from tests.support import ROOT, contents, records, rows, trainer
from toolkit import Run
from toolkit.cli import main as toolkit
from toolkit.experiment.folder import RunFolder


def test_status_follows_a_run_through_its_states(tmp_path, capsys):
    def status():
        capsys.readouterr()
        toolkit(["status", str(tmp_path)])
        return dict(line.split("  ", 1) for line in capsys.readouterr().out.splitlines())

    settings = {"max_steps": 10, "shuffle": False, "output_dir": tmp_path, "eval.every": 3}
    for step in trainer({**settings, "stop_after": 4}, evals=rows(3)).steps():
        assert "running (process" in status()["state"] and f" {step.number} of 10" in status()["step"]
    found = status()
    assert found["state"].strip() == "stopped" and "time left" in found and found["checkpoints"].endswith("4")
    assert f"{records(tmp_path)[2]['eval/validation/loss']:.4f} at step 3" in found["validation"]
    with pytest.raises(ZeroDivisionError):
        trainer(settings, task=lambda model, batch: 1 / 0).fit()
    assert "failed (ZeroDivisionError on rank 0" in status()["state"]
    RunFolder(tmp_path).write("status", {"state": "running"})  # What SIGKILL leaves.
    assert "failed (killed" in status()["state"]
    trainer(settings).fit()
    assert status()["state"].strip() == "finished" and "time left" not in status()


def test_the_table_and_the_plot(tmp_path):
    run(tmp_path / "$a_", poisoned(90, 93, math.nan)), run(tmp_path / "b")
    table, logged = Run(tmp_path / "$a_").metrics, records(tmp_path / "$a_")
    assert table["train/loss"].dropna().tolist() == [each["train/loss"] for each in logged if each["train/loss"]]
    axes = Run(tmp_path / "$a_").plot(Run(tmp_path / "b")).axes[0]
    assert axes.collections[0].get_offsets()[:, 0].tolist() == [89, 90, 91, 92, 93] and len(axes.lines) == 2
    shaded = axes.patches[0].get_path().get_extents(axes.patches[0].get_patch_transform())
    assert (shaded.x0, shaded.width) == (80, 13)
    toolkit(["plot", str(tmp_path / "$a_"), str(tmp_path / "b"), "-o", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="2"):
        toolkit(["plot", str(tmp_path)])


def test_generate_equals_plain_transformers(tmp_path, capsys):
    import torch

    from tests.recipes.support import tokenizer
    from toolkit.console import printable

    model = save_model(tmp_path, noise=0.3)
    capsys.readouterr()
    toolkit(["generate", str(tmp_path), "--prompt", "ab", "--tokens", "5", "--temperature", "0", "--raw"])
    expected = tokenizer().decode(
        model.generate(torch.tensor([[97, 98]]), max_new_tokens=5)[0], skip_special_tokens=True
    )
    assert capsys.readouterr().out == printable(expected) + "\n"


def test_init_writes_what_the_checkout_has_and_overwrites_nothing(tmp_path, capsys):
    mine = tmp_path / "recipes/pretrain.py"
    mine.parent.mkdir()
    mine.write_text("# mine")
    toolkit(["init", str(tmp_path)])
    assert f"Kept {mine}" in capsys.readouterr().out and mine.read_text() == "# mine"
    for name in ("recipes/distill.py", "recipes/configs/finetune.yaml", "accelerate_configs/slurm.sh"):
        assert (tmp_path / name).read_bytes() == (ROOT / name).read_bytes()
    before = contents(tmp_path)
    toolkit(["init", str(tmp_path)])
    assert contents(tmp_path) == before and "Wrote 0 files" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        toolkit(["init", str(mine)])
