"""A disk or a terminal that cannot be written ends no run."""

import json
import os
import resource
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import ROOT, environment, flat, records, trainer
from toolkit import Hook, appended_file
from toolkit.appended_file import AppendedFile
from toolkit.experiment.metrics_file import MetricsFile
from toolkit.hooks import dumps
from toolkit.hooks.dumps import Dumps
from toolkit.hooks.profiling import Profile
from toolkit.side_channels import say_losses


@contextmanager
def files_end_at(size):
    """The kernel then cuts a write short, as a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


class Blocks(Hook):
    """From step `first` to step `last`, something of the wrong kind has each of these names."""

    def __init__(self, names, first, last=None):
        self.names, self.first, self.last = names, first, last

    def on_step_start(self, trainer):
        for path in (trainer.folder.path / name for name in self.names):
            if trainer.step + 1 == self.first:
                is_file = path.is_file()
                if path.exists():
                    path.rename(f"{path}.away")
                path.mkdir() if is_file else path.touch()
            elif trainer.step == self.last:
                path.rmdir() if path.is_dir() else path.unlink()
                Path(f"{path}.away").rename(path)


def test_a_record_that_half_fits_is_taken_back_and_written_later(tmp_path, capsys):
    file = MetricsFile(tmp_path / "metrics.jsonl")
    file.write({"step": 1})
    with files_end_at(18):
        for step in (2, 3, 4):
            file.write({"step": step})
        while_full = records(tmp_path)
        file.rewind(3)
        file.amend({"step": 3, "score": 0.5})
    file.write({"step": 4, "again": 1})
    assert while_full == [{"step": 1}]
    assert records(tmp_path) == [{"step": 1}, {"step": 2}, {"step": 3, "score": 0.5}, {"step": 4, "again": 1}]


def test_what_is_kept_has_a_limit_and_the_rest_is_counted(tmp_path, monkeypatch, said, capsys):
    monkeypatch.setattr(appended_file, "MOST_KEPT", 6)
    file = AppendedFile(tmp_path / "log", "Writing it", "line")
    with files_end_at(1):
        for number in range(10):
            file.add(b"%d\n" % number)
    file.flush(now=True)
    say_losses()
    assert (tmp_path / "log").read_text() == "7\n8\n9\n" and "Writing it missed 7 lines: file too large." in said()


def test_logs_catch_up_once_they_can_be_written(tmp_path, said, capsys):
    names = ["metrics.jsonl", "tensorboard", "logs"]
    trainer({"output_dir": tmp_path, "log.tensorboard": True}, hooks=[Blocks(names, 2, 4)]).fit()
    assert [record["step"] for record in records(tmp_path)] == [1, 2, 3, 4, 5, 6]
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/tokens")
    assert [event.value for event in board] == [record["train/tokens"] for record in records(tmp_path)]
    assert all(f"step {step}/6" in (tmp_path / "logs/rank-0.log").read_text() for step in range(1, 7))
    assert said().count(" failed: ") == said().count("works again") == 3 and "missed" not in said()
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize("end", ["finishes", "stops", "fails"])
def test_the_last_lines_say_what_was_lost(tmp_path, said, end):
    class Ends(Hook):
        def on_step_start(self, trainer):
            if end == "fails" and trainer.step == 4:
                raise ZeroDivisionError

    settings = {"output_dir": tmp_path, "log.tensorboard": True, "max_steps": 4 if end == "finishes" else 9}
    blocks = Blocks(["metrics.jsonl", "tensorboard", "dumps", "profile"], first=2)
    hooks = [Ends(), blocks, Dumps(9), Profile([(3, 3)])]
    broken = trainer(settings | {"stop_after": 4 if end == "stops" else None}, hooks=hooks)
    with pytest.raises(ZeroDivisionError) if end == "fails" else nullcontext():
        broken.fit()
    assert broken.step == 4
    assert {line.partition(":")[0] for line in said().splitlines()[-4:]} == {
        "Writing metrics.jsonl missed 3 records",
        "Writing to TensorBoard missed 3 records",
        "Writing dumps missed 2 files",  # Step 4 has no targets.
        "Writing profiles missed 1 trace",
    }
    assert "missed 3 records" in (tmp_path / "logs/rank-0.log").read_text()


def test_a_device_error_in_a_dump_ends_the_run(tmp_path, monkeypatch, said):
    def save_file(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(dumps, "save_file", save_file)
    with pytest.raises(RuntimeError, match="CUDA error"):
        trainer({"output_dir": tmp_path}, hooks=[Dumps(1)]).fit()
    assert "Writing dumps" not in said()


SPEAKS = """
from toolkit.console import log
from toolkit.side_channels import say_losses
for number in range(5):
    log.info("line %d", number)
say_losses()
"""


@pytest.mark.parametrize("cause", ["the pipe is closed", "the disk is full"])
def test_a_terminal_that_is_gone_costs_no_traceback_and_no_exit_status(cause):
    if cause == "the pipe is closed":
        reader, output = os.pipe()
        os.close(reader)
    elif Path("/dev/full").exists():
        output = os.open("/dev/full", os.O_WRONLY)
    else:
        pytest.skip("needs /dev/full")
    ended = subprocess.run([sys.executable, "-c", SPEAKS], stdout=output, stderr=subprocess.PIPE, text=True, cwd=ROOT)
    os.close(output)
    first, last = ended.stderr.splitlines()
    assert ended.returncode == 0 and cause in first and last.endswith(f"missed 5 messages: {cause}.")


@pytest.mark.matrix
def test_a_real_disk_that_is_full_and_then_read_only(tmp_path):
    mount = f"mount -t tmpfs -o size=2m disk {tmp_path}"
    if subprocess.run(f"unshare -m {mount}", shell=True, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    command = ["unshare", "-m", "sh", "-c", f"{mount} && exec {sys.executable} -m tests.logs.on_small_disk {tmp_path}"]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment(), timeout=300)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
    found = json.loads(ended.stdout.splitlines()[-1])
    unbroken = trainer({"max_steps": 40})
    unbroken.fit()
    assert torch.equal(torch.tensor(found["weights"]), flat(unbroken.model))
    assert found["steps"] == found["board"] == list(range(1, 41)) and found["state"] == "finished"
    assert found["files"] == ["step-1-rank-0-pass-0.safetensors"]
    assert found["state when full"].startswith("failed (ZeroDivisionError")
    for name in ("metrics.jsonl", "to TensorBoard", "dumps", "profiles"):
        assert ended.stderr.count(f"Writing {name} failed: the disk is full.") == 1, ended.stderr
    assert "Writing metrics.jsonl failed: the folder is read-only." in ended.stderr
