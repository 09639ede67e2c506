"""A damaged note or log line is passed over with a message, and changes no result."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import TINY, final_weights, records, rows, trainer
from toolkit import Run
from toolkit.cli import main as toolkit
from toolkit.experiment import metrics_file, notes
from toolkit.experiment.folder import RunFolder

SETTINGS = {"max_steps": 8, "optim.lr": 0.125, "eval.every": 2}


def launch(folder, **settings):
    return trainer({"output_dir": folder, **settings}, evals=rows(6, seed=2)).fit()


def flipped(content, bit):
    return content[: bit // 8] + bytes([content[bit // 8] ^ 1 << bit % 8]) + content[bit // 8 + 1 :]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    launch(folder / "unbroken", **SETTINGS)
    launch(folder / "stopped", **SETTINGS, stop_after=5)
    return folder


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs / "stopped", tmp_path / "run")


@pytest.mark.parametrize("name", ["rollbacks", "record"])
def test_no_flipped_bit_gives_a_note_another_value(name):
    value = [{"at": 93, "to": 80, "first": 89, "spikes": False, "shift": False, "lr": 1e-05}]
    content = notes.encode(value).encode()
    for bit in range(8 * len(content)):
        try:
            assert notes.decode(name, flipped(content, bit)) == value  # As where 1e-05 becomes 1E-05.
        except ValueError:
            continue


@pytest.mark.parametrize(
    "content", [b"", b"\0" * 40, b"[]" * 3, b'{"state": 3}', b'[{"at": 1}]', b"[" * 100_000], ids=len
)
def test_a_run_whose_notes_are_all_damaged_is_read_and_resumed(runs, run, content, said, capsys):
    for name in (*notes.NAMES, "stop"):
        if name != "micro" or b"state" not in content:
            (run / f".toolkit/{name}.json").write_bytes(content)
    toolkit(["status", str(run)])
    assert "stopped (or it has" in capsys.readouterr().out and Run(run).rollbacks == [] and Run(run).name == "run"
    launch(run)  # Its settings come from the checkpoint.
    assert torch.equal(final_weights(run), final_weights(runs / "unbroken")) and Run(run).state == "finished"
    assert said().count("status.json is damaged") == said().count("record.json is damaged") == 1
    assert RunFolder(run).read("record")


def test_a_changed_digit_in_the_stored_settings_is_not_inherited(runs, run, said):
    for path in (run / ".toolkit/record.json", run / "config.yaml", *run.glob("launches/*/config.yaml")):
        assert "0.125" in path.read_text()
        path.write_text(path.read_text().replace("0.125", "0.135").replace("# toolkit config", "# toolkit cnnfig"))
    launch(run)
    assert torch.equal(final_weights(run), final_weights(runs / "unbroken")) and "record.json is damaged" in said()


def test_a_record_that_could_not_be_written_does_not_undo_a_change(run):
    before = (run / ".toolkit/record.json").read_bytes()
    launch(run, max_steps=10, stop_after=1)
    (run / ".toolkit/record.json").write_bytes(before)
    assert launch(run)["step"] == 10


def test_a_command_finds_its_default_folder_with_a_damaged_record(recipe):
    flags = f"{TINY} --data.train prose.txt --max_steps 2 --optim.lr 0.125"
    assert recipe(f"{flags} --stop_after 1") == 0
    (run,) = Path("runs").iterdir()
    for path in (run / ".toolkit/record.json", run / "config.yaml"):
        path.write_text(path.read_text().replace("0.125", "0.135"))
    assert recipe(flags) == 0
    assert list(Path("runs").iterdir()) == [run] and Run(run).state == "finished"


@pytest.mark.parametrize(
    ("number", "line"),
    [
        (0, b"\xff\0\0"),
        (2, b"17"),
        (3, b'{"stet": 4}'),
        (4, b'{"step": "5"}'),
        (4, b'{"step": 5, "train/loss_avg": []}'),
    ],
)
def test_a_damaged_line_is_passed_over(runs, run, number, line, said):
    lines = (run / "metrics.jsonl").read_bytes().split(b"\n")
    lines[number] = line
    (run / "metrics.jsonl").write_bytes(b"\n".join(lines))
    assert "step" in Run(run).status() and "has a damaged line" in said()
    launch(run)
    assert list(Run(run).metrics.index) == [step for step in range(1, 9) if step != number + 1]
    assert torch.equal(final_weights(run), final_weights(runs / "unbroken"))


def test_a_damaged_step_number_costs_only_its_own_record(run, said):
    logged = records(run)
    logged[1]["step"] = 6
    lost_by_a_kill = [logged[-1] | {"step": step} for step in (6, 3, 8)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in logged + lost_by_a_kill))
    launch(run)
    assert [each["step"] for each in records(run)] == [1, 6, 3, 4, 5, 6, 7, 8]
    assert list(Run(run).metrics.index) == [1, 3, 4, 5, 6, 7, 8] and "ignored: line 2." in said()


def test_flipped_bits_in_the_metrics_raise_nothing(run):
    content, rng = (run / "metrics.jsonl").read_bytes(), random.Random(0)
    for _ in range(150):
        (run / "metrics.jsonl").write_bytes(flipped(content, rng.randrange(8 * len(content))))
        assert len(Run(run).metrics) >= 3 and "checkpoints" in Run(run).status()


def test_a_plot_passes_damage_over_and_names_runs(run, tmp_path):
    launch(run, **{"log.name": "rollback"})
    launch(tmp_path / "branch", **{"checkpoint.resume": run / "checkpoints/step-00000005"})
    (run / "metrics.jsonl").write_bytes(b"\0" + (run / "metrics.jsonl").read_bytes())
    RunFolder(run).write("rollbacks", [{"at": 4, "to": 2}])
    figure = Run(run).plot(Run(tmp_path / "branch"))
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [
        "rollback",
        "branch",
        "skipped steps",
        "rollback",
    ]
    assert list(figure.axes[0].lines[0].get_xdata()) == [2, 3, 5, 6, 7, 8]  # Step 4 has no targets.


def test_a_set_does_not_replace_a_line_of_the_status(tmp_path):
    trainer({"output_dir": tmp_path, "max_steps": 2}, evals=dict.fromkeys(("step", "loss", "news"), rows(4))).fit()
    lines = dict(line.split(None, 1) for line in Run(tmp_path).status().splitlines())
    assert lines["step"] == "2 of 2 (100%)" and "tokens/s" in lines["loss"]
    assert lines["eval/step"] == lines["eval/loss"] == lines["news"]


def test_the_metrics_are_read_backwards_as_they_are_forwards(tmp_path, monkeypatch):
    rng, path = random.Random(0), tmp_path / "metrics.jsonl"
    for _ in range(100):
        monkeypatch.setattr(metrics_file, "_BLOCK", rng.randrange(1, 60))
        lines = [json.dumps({"step": step, "a" * rng.randrange(40): 1}) + "\n" for step in range(rng.randrange(6))]
        path.write_text("".join(lines) + '{"step": 9, "torn": 1}'[: rng.randrange(23)])
        for step, line in enumerate(lines):
            assert metrics_file.find_record(path, step) == (json.loads(line), len("".join(lines[: step + 1])))
        assert metrics_file.find_record(path)[1] == len("".join(lines))


def test_metrics_that_cannot_be_read_do_not_stop_a_resume(runs, run, said):
    (run / "metrics.jsonl").unlink(), (run / "metrics.jsonl").mkdir()
    assert "stopped" in Run(run).status() and Run(run).metrics.empty and "cannot be read: is a directory" in said()
    launch(run)
    assert torch.equal(final_weights(run), final_weights(runs / "unbroken"))
