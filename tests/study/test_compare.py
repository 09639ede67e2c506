"""`toolkit compare`, `toolkit plot`, and what `Run` gives them."""

import csv
import json
import math
import shutil
import subprocess
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.support import ROOT, Tagging, environment, network, records, rows, trainer
from toolkit import Hook, Run, TrainConfig, Trainer, UsageError, setting
from toolkit.cli import main as toolkit
from toolkit.core import step as step_module

RELEASED = ROOT / "tests/released/0.1.0/stored"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(folder, settings=None, **options):
    settings = {"output_dir": folder, "max_steps": 6, "eval.every": 2, "optim.lr": 0.01, **(settings or {})}
    trainer(settings, evals=rows(9, seed=5), **options).fit()


def table(*arguments):
    toolkit(["compare", *map(str, arguments), "--csv", "table.csv"])
    with Path("table.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


def settings_in(row):
    names = list(row)
    return {name: row[name] for name in names[names.index("rollbacks") + 1 :] if "/" not in name}


class Scripted(Hook):
    """Adds the given scores, by step."""

    def __init__(self, **scores):
        self.scores = scores

    def on_eval_end(self, trainer, metrics):
        metrics |= {f"eval/validation/{name}": values[trainer.step // 2] for name, values in self.scores.items()}


def test_it_shows_what_differs_beside_what_the_runs_logged(capsys):
    frozen = network()
    frozen[0].requires_grad_(False)
    train("a", {"optim.args.eps": 1e-6})
    train("b", {"optim.lr": 0.5, "stop_after": 5, "log.name": "fast"}, model=frozen)
    capsys.readouterr()
    found = table("a", "b", "./a")
    assert list(found) == ["a", "fast"]
    assert settings_in(found["a"]) == {"optim.lr": "0.01", "optim.args.eps": "1e-06"}
    assert settings_in(found["fast"]) == {"optim.lr": "0.5", "optim.args.eps": ""}
    for row, folder, state, trained in ((found["a"], "a", "finished", 180), (found["fast"], "b", "stopped", 68)):
        logged = records(folder)
        losses = {each["step"]: each["eval/validation/loss"] for each in logged if "eval/validation/loss" in each}
        assert (row["state"], row["parameters"], row["trained parameters"]) == (state, "180", str(trained))
        assert (int(row["step"]), int(row["tokens"])) == (logged[-1]["step"], logged[-1]["train/tokens"])
        assert float(row["eval/validation/loss last"]) == losses[max(losses)]
        assert float(row["eval/validation/loss best"]) == min(losses.values())
        assert losses[int(row["eval/validation/loss best step"])] == min(losses.values())
    printed = capsys.readouterr().out
    assert "5 of 6" in printed and f"{min(losses.values()):.4f} (" in printed and "batch_size" not in printed


def test_the_best_follows_each_metrics_direction_and_a_last_nan_shows(capsys):
    scores = Scripted(accuracy=[0.9, 0.2, 0.6, math.nan], mystery=[0, 1, 3, 2], errors=[0, 5, 1, 2])
    train("a", {"eval.at_start": True, "checkpoint.best": "errors", "checkpoint.best_mode": "min"}, hooks=[scores])
    row = {key.removeprefix("eval/validation/"): value for key, value in table("a")["a"].items()}
    assert [row[f"accuracy {part}"] for part in ("start", "best", "best step", "last")] == ["0.9", "0.6", "4", "nan"]
    assert (row["errors best"], row["mystery last"]) == ("1", "2") and "mystery best" not in row
    chosen = table("a", "--metric", "accuracy,train/lr")["a"]
    assert {key.partition(" ")[0] for key in chosen if "/" in key} == {"eval/validation/accuracy", "train/lr"}
    with pytest.raises(SystemExit, match="2"):
        table("a", "--metric", "train/los")
    assert "Did you mean train/loss?" in capsys.readouterr().err


def test_the_steps_of_the_scores_are_those_that_the_run_chose():
    settings = {"output_dir": "a", "max_steps": 6, "eval.every": 2, "optim.lr": 0.01, "checkpoint.best": "f1"}
    evals = {"validation": rows(), "test": rows(9, seed=5)}
    trainer(settings, evals=evals, hooks=[Scripted(f1=[0, 1, 1, 0])]).fit()
    row = table("a")["a"]
    assert records("a")[-1]["export_step"] == 4
    assert (row["eval/validation/f1 best step"], row["eval/test/loss last step"]) == ("4", "4")


def test_the_table_is_written_through_a_link():
    Path("table.csv").symlink_to("kept.csv")
    assert list(table(RELEASED / "lora")) == ["lora"] and Path("kept.csv").is_file()


def test_a_resumed_run_shows_each_value_that_it_trained_with():
    class Killed(Hook):
        def on_step_start(self, trainer):
            raise InterruptedError

    train("a", {"stop_after": 2})
    with pytest.raises(InterruptedError):
        train("a", {"optim.lr": 7.0}, hooks=[Killed()])
    assert table("a")["a"]["state"] == "failed"
    train("a", {"optim.lr": 0.002})
    train("b")
    train("branch", {"checkpoint.resume": "b/checkpoints/step-00000006", "max_steps": 8, "stop_after": 1})
    train("branch", {"max_steps": 8})
    found = table("a", "b", "branch")
    assert [row["optim.lr"] for row in found.values()] == ["0.01 -> 0.002", "0.01", "0.01"]
    assert [row["checkpoint.resume"] for row in found.values()] == ["", "", "b/checkpoints/step-00000006"]


class Poisoned(Tagging):
    def loss(self, model, batch):
        loss, _ = super().loss(model, batch)
        return loss * math.nan if model.training and 20 <= batch["index"][0] < 28 else loss


def test_time_is_that_of_the_steps_that_count(monkeypatch):
    """By a clock on which each step takes 3 seconds."""
    ticks = count(step=3.0)
    monkeypatch.setattr(step_module, "time", type("Clock", (), {"perf_counter": lambda: next(ticks)}))
    data, plain = [row for row in rows(99) if row["y"][0] >= 0], {"log.every": 4, "eval.every": 0, "max_steps": 10}
    train("a", plain | {"stop_after": 6}, data=data)
    train("a", plain, data=data)
    assert Run("a").seconds.to_dict() == pytest.approx({4: 12, 6: 18, 8: 24, 10: 30})
    train("branch", plain | {"checkpoint.resume": "a/checkpoints/step-00000006"}, data=data)
    assert Run("branch").seconds.to_dict() == pytest.approx({8: 6, 10: 12})

    data = [row | {"index": index} for index, row in enumerate(data)]
    train("back", plain | {"shuffle": False, "guard.patience": 2, "checkpoint.every": 2}, data=data, task=Poisoned())
    row = table("a", "back")["back"]
    assert (row["rollbacks"], row["skipped"], row["tokens"], row["step"]) == ("1", "3", "28", "10")
    assert float(row["seconds"]) == pytest.approx(30)
    for x, end in (("tokens", 28), ("time", 30)):
        axes = Run("back").plot(x=x).axes[0]
        assert axes.lines[0].get_xdata()[-1] == pytest.approx(end) and len(axes.patches) == 1


def test_runs_of_the_release_an_evaluation_and_a_run_that_has_logged_nothing(caplog):
    for name in ("finished", "lora"):
        shutil.copytree(RELEASED / name, name)
    train("scored", {"eval.only": True})
    next(trainer({"output_dir": "silent", "max_steps": 6, "log.every": 0}).steps())
    found = table("finished", "lora", "scored", "silent", RELEASED / "text.txt")
    assert "Left out" in caplog.text and [row["step"] for row in found.values()] == ["5", "2", "0", "1"]
    weights = load_file("finished/model/model.safetensors")
    assert int(found["finished"]["parameters"]) == sum(each.size for each in weights.values())
    first, second = records("lora")
    seconds = 17 / first["speed/tokens_per_second"] + 12 / second["speed/tokens_per_second"]
    assert float(found["lora"]["seconds"]) == pytest.approx(seconds) and found["lora"]["optim.args.momentum"] == "0.9"
    assert float(found["scored"]["eval/validation/loss last"]) == records("scored")[0]["eval/validation/loss"]
    assert Run("lora").config["lora"]["rank"] == 2
    for x in ("steps", "tokens", "time"):
        figure = Run("finished").plot(*map(Run, ("lora", "scored", "silent")), x=x, metrics="validation/loss")
        assert [len(line.get_xdata()) for line in figure.axes[0].lines] == [5, 0, 1]
    with pytest.raises(SystemExit, match="2"):
        table("finished", "misspelt")


@dataclass
class Config(TrainConfig):
    note: str = ""
    offset: float = 0.0
    hf_token: str = ""
    key: str = setting("", secret=True)
    extra: dict[str, str] = setting(dict)


def test_the_table_holds_no_formula_no_secret_and_no_escape(capsys):
    notes = ["=1+1", " @SUM(A1)", "-2+3", "a;=b\n\x1b[2Jé", "see https://me:hunter2@example.org/x?sig=hunter2"]
    for number, note in enumerate(notes):
        secret, name = f"hunter2-{number}", f"+{number}"
        own = {"note": note, "offset": -number, "hf_token": secret, "key": secret, "extra": {"api_key": secret}}
        config = Config.from_dict({"output_dir": name, "max_steps": 1, "log.tensorboard": False, **own})
        Trainer(network(), Tagging(), rows(), config).fit()
    capsys.readouterr()
    found = table(*(f"+{number}" for number in range(5)))
    assert list(found) == [f"'+{number}" for number in range(5)] and found["'+2"]["offset"] == "-2.0"
    assert [row["note"] for row in found.values()][:4] == ["'=1+1", "' @SUM(A1)", "'-2+3", "a;=b\n\\x1b[2Jé"]
    printed = capsys.readouterr().out
    assert "hunter2" not in printed + json.dumps(found) and "\x1b" not in printed and "example.org" in printed
    with pytest.raises(SystemExit, match="2"):
        toolkit(["compare", "--csv", "+0", "+1"])
    assert Run("+0").state == "finished"


def test_the_config_is_the_last_launchs_and_outlives_its_file(tmp_path, caplog):
    train("a", {"stop_after": 2, "optim.args.betas": [0.8, 0.9]})
    resumed = trainer({"output_dir": "a", "max_steps": 7})
    resumed.fit()
    assert Run("a").config == resumed.config.to_dict() and Run("a").config["optim"]["args"] == {"betas": [0.8, 0.9]}
    assert TrainConfig.from_dict(Run("a").config) == resumed.config
    (tmp_path / "a/config.yaml").write_bytes(b"\0{[")
    assert Run("a").config == resumed.config.to_dict() and "damaged" in caplog.text
    (tmp_path / "a/.toolkit/record.json").unlink()
    with pytest.raises(UsageError, match="no settings"):
        _ = Run("a").config


def test_compare_needs_no_torch():
    code = (
        f"import sys, toolkit.cli; toolkit.cli.main(['compare', '{RELEASED}/lora']); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env=environment())


def test_twenty_runs_can_be_told_apart(tmp_path):
    names = [f"recipe-{number * 7 % 20:08x}" for number in range(20)]
    for number, name in enumerate(names):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_text(f"log: {{}}\ncheckpoint: {{}}\noptim: {{lr: {number + 1}}}")
        losses = [5 - step / 1000 + (90 * (number == 3 and step == 501)) for step in range(1, 1001)]
        lines = [{"step": step, "train/loss_avg": loss, "health/$x": 1} for step, loss in enumerate(losses, 1)]
        (tmp_path / name / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert list(table(*sorted(names))) == names

    first, *others = map(Run, names)
    figure = first.plot(*others, metrics=["loss_avg", "$x"])
    figure.draw_without_rendering()
    axes, legend = figure.axes[0], figure.legends[0]
    assert len({(line.get_color(), line.get_linestyle()) for line in axes.lines}) == 20
    assert [text.get_text() for text in legend.get_texts()] == [
        f"{name[-8:]}: lr {n}" for n, name in enumerate(names, 1)
    ]
    box = legend.get_window_extent()
    assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
    assert all(not box.overlaps(each.bbox) and each.bbox.width > 400 for each in figure.axes)
    assert 5 < axes.get_ylim()[1] < 5.5 and "highest 94.5" in axes.get_title("right")
