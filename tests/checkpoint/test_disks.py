"""A disk that is full or read-only: the true cause, the right advice, and nothing lost."""

import errno
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from tests.checkpoint.stores import run
from tests.support import ROOT, environment, flat, saved_steps
from toolkit import TrainingError
from toolkit.checkpoint import saver, tensor_file
from toolkit.checkpoint.store import Store
from toolkit.recovery import checkpointer


class Disk:
    """While `number` is set, writing tensors fails with that error, as safetensors words it."""

    number = None


@pytest.fixture
def disk(monkeypatch):
    disk, write = Disk(), tensor_file.save_file

    def failing(values, path):
        if disk.number:
            raise Exception(f"Error while serializing: I/O error: {os.strerror(disk.number)} (os error {disk.number})")
        write(values, path)

    monkeypatch.setattr(tensor_file, "save_file", failing)
    return disk


def failing_from(disk, first, last):
    return {first: partial(setattr, disk, "number", errno.ENOSPC), last + 1: partial(setattr, disk, "number", None)}


@pytest.mark.parametrize(("seconds", "reminders"), [(300, 0), (0, 11)])
def test_a_disk_that_is_full_for_a_dozen_saves_ends_nothing(tmp_path, disk, said, monkeypatch, seconds, reminders):
    monkeypatch.setattr(checkpointer, "RETRY_SECONDS", seconds)
    every = 1 if seconds else 2  # The clock asks for those in between.
    settings = {"max_steps": 16, "checkpoint.every": every, "checkpoint.background": False}
    ours = run(tmp_path, at=failing_from(disk, 4, 15), **settings)
    assert torch.equal(flat(ours.model), flat(run(None, max_steps=16).model))
    assert said().count("could not be saved: the disk is full") == 1 and "after 12 failed saves" in said()
    assert said().count("Nothing has been saved for") == reminders and not list(tmp_path.glob("checkpoints/.*"))


def test_a_run_whose_start_was_not_saved_still_gets_a_way_back(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(checkpointer, "RETRY_SECONDS", 0)
    disk.number, settings = errno.ENOSPC, {"checkpoint.every": 0, "checkpoint.background": False, "guard.patience": 2}
    ours = run(tmp_path, at={1: partial(setattr, disk, "number", None)}, poisoned=(6, 7), **settings)
    assert torch.equal(flat(ours.model), flat(run(None, skip_batches="5-7").model))


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (errno.EACCES, "permission is denied.* Give this user access"),
        (errno.EIO, "input/output error.* Check the disk"),
    ],
)
def test_the_last_save_gives_its_cause_and_advice(tmp_path, disk, number, words):
    with pytest.raises(TrainingError, match=words) as raised:
        run(tmp_path, at={8: partial(setattr, disk, "number", number)}, **{"checkpoint.background": False})
    assert "Make room" not in str(raised.value) and "step 6 is unharmed" in str(raised.value)


@pytest.mark.parametrize(
    ("owner", "name"), [(saver, "Snapshot"), (saver, "save_registered"), (tensor_file, "save_file")]
)
def test_a_device_error_is_never_a_disks(tmp_path, monkeypatch, said, owner, name):
    def failing(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(RuntimeError, match="CUDA error") as raised:
        run(tmp_path, at={3: partial(monkeypatch.setattr, owner, name, failing)}, **{"checkpoint.background": False})
    assert "disk" not in said() + str(raised.value) and saved_steps(tmp_path)[-1] == 2


def test_a_rollback_on_a_disk_that_deletes_nothing(tmp_path, monkeypatch, said):
    def read_only(store, manifest):
        raise OSError(errno.EROFS, "Read-only file system")

    settings = {"max_steps": 16, "poisoned": range(7, 12), "guard.patience": 5, "checkpoint.keep": 0}
    with monkeypatch.context() as patch:
        patch.setattr(Store, "remove", read_only)
        run(tmp_path, stop_after=12, **settings)
    assert saved_steps(tmp_path)[-4:] == [5, 6, 8, 10]
    ours = run(tmp_path, **settings)
    assert "checkpoints/step-00000005." in said() and not list(tmp_path.glob("checkpoints/*.*"))
    assert torch.equal(flat(ours.model), flat(run(None, max_steps=16, skip_batches="6-11").model))


@pytest.mark.matrix
def test_on_a_real_disk(tmp_path):
    if subprocess.run(["unshare", "-m", "mount", "-t", "tmpfs", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("No tmpfs can be mounted.")
    command = ["unshare", "-m", sys.executable, ROOT / "tests/checkpoint/on_a_small_disk.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "All cases passed" in done.stdout, done.stdout + done.stderr
