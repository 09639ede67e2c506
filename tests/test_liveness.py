"""Who holds a run's folder, on file systems whose locks cannot tell."""

import errno
import json
import os
import shutil
import sys
import threading
import time

import psutil
import pytest

from tests.support import finish, kill_tree, saved_steps, start, trainer, wait_for
from toolkit import Run, TrainingError, UsageError
from toolkit.cli import main as toolkit
from toolkit.experiment import heartbeat, lock
from toolkit.experiment.folder import RunFolder

HOLDER = """
import errno, os, socket, sys, time
from toolkit.experiment import heartbeat, lock
from toolkit.experiment.folder import RunFolder

def lockf(*arguments):
    if sys.argv[2] == "none":
        raise OSError(errno.ENOSYS, "Function not implemented")

os.lockf, socket.gethostname, heartbeat.BEAT_SECONDS = lockf, lambda: sys.argv[3], 0.02
folder = RunFolder(sys.argv[1])
with lock.locked(folder):
    folder.write("status", {"state": "running"})
    while not folder.has("stop"):
        time.sleep(0.01)
    folder.write("status", {"state": "stopped"})
"""
HERE = os.uname().nodename
CASES = [("none", HERE), ("none", "elsewhere"), ("local", "elsewhere")]


def no_locks(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.fixture
def hold(tmp_path, monkeypatch):
    """Starts a process that holds tmp_path/run until it is asked to stop."""
    monkeypatch.setattr(lock, "PATIENCE", 0)
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.02)
    started = []

    def start_holder(locks, host):
        if locks == "none":
            monkeypatch.setattr(os, "lockf", no_locks)
        started.append(start(sys.executable, "-c", HOLDER, tmp_path / "run", locks, host))
        wait_for(lambda: RunFolder(tmp_path / "run").has("status"), started[-1])
        return started[-1]

    yield start_holder
    for process in started:
        if process.poll() is None:
            kill_tree(process)


@pytest.mark.parametrize(("locks", "host"), CASES)
def test_a_live_run_is_seen_steered_and_not_joined(locks, host, hold, tmp_path):
    holder, run = hold(locks, host), tmp_path / "run"
    assert Run(run).state == "running"
    with pytest.raises(UsageError, match="in use by a live run"):
        trainer({"output_dir": run}).fit()
    toolkit(["save", str(run)])
    assert RunFolder(run).read("save")
    toolkit(["stop", str(run)])
    finish(holder)
    assert Run(run).state == "stopped"


@pytest.mark.parametrize(("locks", "host"), CASES)
def test_a_killed_run_has_failed_and_its_folder_is_free(locks, host, hold, tmp_path, monkeypatch):
    holder, run = hold(locks, host), tmp_path / "run"
    kill_tree(holder)
    holder.wait()
    monkeypatch.setattr(heartbeat, "SILENCE_SECONDS", 3600 if host == HERE else 0.1)  # Here, nothing is watched.
    assert Run(run).state == "failed"
    with pytest.raises(SystemExit, match="2"):
        toolkit(["stop", str(run)])
    trainer({"output_dir": run, "max_steps": 2}).fit()
    assert Run(run).state == "finished"


def test_a_frozen_run_on_this_host_is_live_and_a_copy_of_its_folder_is_not(hold, tmp_path, monkeypatch):
    psutil.Process(hold("none", HERE).pid).suspend()
    monkeypatch.setattr(heartbeat, "SILENCE_SECONDS", 0.1)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert (Run(tmp_path / "run").state, Run(tmp_path / "copy").state) == ("running", "failed")


@pytest.mark.parametrize("text", ["", "[]", '{"pid": 1}', "\0\0"])
def test_an_old_or_damaged_heartbeat_holds_nothing_up(text, tmp_path, monkeypatch):
    trainer({"output_dir": tmp_path, "max_steps": 2, "stop_after": 1}).fit()
    monkeypatch.setattr(heartbeat, "SILENCE_SECONDS", 3600)
    path = RunFolder(tmp_path).heartbeat.path
    path.write_text(text)
    os.utime(path, (0, time.time() - 3600))
    trainer({"output_dir": tmp_path}).fit()
    assert saved_steps(tmp_path)[-1] == 2 and not path.exists()


def test_of_launches_at_the_same_moment_one_gets_the_folder(tmp_path):
    together, taken = threading.Barrier(8), []

    def take():
        together.wait()
        taken.append(heartbeat.Heartbeat(tmp_path / "heartbeat.json").take(lock_is_free=False))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heartbeat, "SILENCE_SECONDS", 5)
        threads = [threading.Thread(target=take) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(taken) == 8 and sum(holder is not None for holder in taken) == 1


def test_a_run_that_was_taken_for_dead_gives_way_without_saving(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.01)
    ours = trainer({"output_dir": tmp_path, "max_steps": 10**6, "checkpoint.every": 0})
    path = RunFolder(tmp_path).heartbeat.path
    with pytest.raises(TrainingError, match="another has taken over"):
        for step in ours.steps():
            if step.number == 2:
                path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "elsewhere"}))
            time.sleep(0.01)
            assert step.number < 3000
    assert saved_steps(tmp_path) == [0] and "elsewhere" in path.read_text()
