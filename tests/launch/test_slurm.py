"""slurm.sh against stand-ins for SLURM's commands, and what a requeue does about uploads."""

import re
import signal
import sys
import threading
import time

import pytest

from tests.support import ROOT, finish, saved_steps, start, trainer, wait_for
from toolkit.checkpoint.remote import Remote
from toolkit.cli import main as toolkit
from toolkit.runtime import control

SCRIPT = ROOT / "accelerate_configs/slurm.sh"
# The run is a shell loop, which ends when the file `ends` has its exit status. Each pause is cut short.
STAND_INS = {
    "scontrol": '[ "$1" = show ] && { echo node0; exit; }\necho "$*" >> calls\n! rm busy 2>/dev/null',
    "squeue": '[ "$SLURM_TIME_FORMAT" = %s ] && cat limit',
    "srun": 'touch started\nuntil [ -s ends ]; do sleep 1; done\nexit "$(cat ends)"',
    "toolkit": '[ "$1" = status ] && exec cat status\necho "$*" >> calls\ncat answer > ends\n[ ! -e early ]',
    "stat": "cat file_system",
    "sleep": "PATH=${PATH#*:} exec sleep 0.05",
}


class Job:
    def __init__(self, folder, nodes=2, seconds_left=None, **files):
        self.folder, tools = folder, folder / "bin"
        tools.mkdir()
        for name, text in STAND_INS.items():
            (tools / name).write_text(f"#!/bin/bash\n{text}\n")
            (tools / name).chmod(0o755)
        if seconds_left is not None:
            files["limit"] = int(time.time()) + seconds_left
        for name, text in {"calls": "", "status": "state  stopped", **files}.items():
            (folder / name).write_text(str(text))
        command = (SCRIPT, ROOT / "accelerate_configs/multi_node.yaml", "run", "recipe.py")
        variables = {"SLURM_JOB_NUM_NODES": str(nodes), "SLURM_JOB_NODELIST": "node[0-1]", "SLURM_JOB_ID": "7"}
        shell = f'PATH="{tools}:$PATH" exec bash "$@" >output 2>&1'
        self.process = start("bash", "-c", shell, "sbatch", *command, cwd=folder, **variables)
        wait_for((folder / "started").exists, self.process)

    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def run_ends(self, status):
        (self.folder / "ends").write_text(str(status))

    def exit_status(self):
        try:
            finish(self.process, succeeds=None, timeout=120)
        finally:
            self.run_ends(1)
        return self.process.returncode


def test_the_script_asks_for_all_memory_and_a_long_lead():
    options = dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)", SCRIPT.read_text().partition("\nset ")[0], re.MULTILINE))
    assert options["mem"] == "0" and int(options["signal"].removeprefix("B:USR1@")) >= 900


@pytest.mark.parametrize(
    ("given", "calls"),
    [
        ({}, ["stop run --requeue", "requeue 7"]),
        ({"nodes": 1, "file_system": "lustre"}, ["stop run --requeue", "requeue 7"]),
        ({"nodes": 1, "file_system": "xfs"}, ["stop run", "requeue 7"]),
        ({"status": "state  finished\nstep   9"}, ["stop run --requeue"]),
        ({"status": "state  finished", "answer": 1}, ["stop run --requeue", "requeue 7"]),
        ({"answer": "", "early": ""}, ["stop run --requeue", "requeue 7"]),
        ({"busy": ""}, ["stop run --requeue", "requeue 7", "requeue 7"]),
        ({"answer": "", "seconds_left": 0}, ["stop run --requeue", "requeue 7"]),
    ],
    ids=["shared", "one node, shared", "local", "finished", "no export", "not live", "SLURM is busy", "slow stop"],
)
def test_the_signal_stops_the_run_and_requeues_it(given, calls, tmp_path):
    job = Job(tmp_path, **{"answer": 0, **given})
    job.process.send_signal(signal.SIGUSR1)
    assert (job.exit_status(), job.calls()) == (0, calls)


@pytest.mark.parametrize("status", [0, 3])
def test_a_run_that_ends_by_itself_is_not_requeued(status, tmp_path):
    job = Job(tmp_path)
    job.run_ends(status)
    assert (job.exit_status(), job.calls()) == (status, [])


def test_a_stop_that_outlasts_an_unknown_limit_is_requeued(tmp_path):
    job = Job(tmp_path, answer="")
    job.process.send_signal(signal.SIGUSR1)
    wait_for(job.calls, job.process)
    job.process.send_signal(signal.SIGTERM)
    assert (job.exit_status(), job.calls()[1:]) == (0, ["requeue 7"])


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGUSR1, signal.SIGTERM]], ids=["at once", "short job"])
def test_a_cancelled_job_lets_the_run_save_and_stays_cancelled(signals, tmp_path):
    """A job that is shorter than its lead gets the signal at its start, and must go on training."""
    job = Job(tmp_path, answer=0, seconds_left=600)
    for number in signals:
        job.process.send_signal(number)
        time.sleep(0.3)
    assert job.process.poll() is None
    job.run_ends(143)
    assert (job.exit_status(), job.calls()) == (143, [])


@pytest.fixture
def run_until(tmp_path, monkeypatch):
    """Trains with an upload, and gives `toolkit stop` each list of flags after step 2, when `once` has returned."""
    monkeypatch.setattr(control, "_POLL", 0)

    def run(*stops, once=lambda: True, **settings):
        ours = trainer(
            {"max_steps": 6, "output_dir": tmp_path / "run", "checkpoint.upload": str(tmp_path / "up"), **settings}
        )
        for step in ours.steps():
            for flags in stops if step.number == 2 else ():
                assert once()
                toolkit(["stop", str(tmp_path / "run"), *flags])
        return ours.step

    return run


def uploaded(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("up/checkpoints/*/manifest.json"))


def test_a_requeue_leaves_uploads_to_the_next_launch_and_keeps_a_planned_stop(run_until, tmp_path, monkeypatch):
    upload, is_sending, store_answers = Remote.upload, threading.Event(), threading.Event()

    def stalled_upload(*arguments):
        is_sending.set()
        store_answers.wait(60)

    monkeypatch.setattr(Remote, "upload", stalled_upload)
    assert run_until(["--at", "5"], ["--requeue"], once=lambda: is_sending.wait(60)) == 3
    assert saved_steps(tmp_path / "run")[-1] == 3 and not uploaded(tmp_path)
    assert any(thread.name == "upload" for thread in threading.enumerate())
    store_answers.set()
    monkeypatch.setattr(Remote, "upload", upload)
    assert run_until(**{"checkpoint.keep": 3}) == 5 and uploaded(tmp_path)[-2:] == [3, 5]


@pytest.mark.parametrize(
    ("stops", "settings"),
    [([[]], {}), ([["--requeue"], []], {}), ([["--requeue"]], {"max_steps": 3}), ([["--requeue"]], {"stop_after": 3})],
)
def test_any_other_end_waits_for_its_upload(stops, settings, run_until, tmp_path, monkeypatch):
    upload = Remote.upload
    monkeypatch.setattr(Remote, "upload", lambda *arguments: time.sleep(0.1) or upload(*arguments))
    assert run_until(*stops, **settings) == 3 == uploaded(tmp_path)[-1]


PROGRAM = """
import sys, time
from tests.support import trainer
from toolkit.checkpoint.remote import Remote
from toolkit.cli import main

upload, is_requeued = Remote.upload, sys.argv[1] == "requeue"
Remote.upload = lambda *arguments: time.sleep(3600 if is_requeued else 1) or upload(*arguments)
for step in trainer({"max_steps": 10**6, "output_dir": "run", "checkpoint.upload": "up"}).steps():
    if not is_requeued:
        break
    main(["stop", "run", "--requeue"])
"""


@pytest.mark.parametrize(("end", "sent"), [("requeue", []), ("break", [0])])
def test_python_exits_during_an_upload_only_for_a_requeue(end, sent, tmp_path):
    process = start(sys.executable, "-c", PROGRAM, end, cwd=tmp_path)
    finish(process, timeout=120)
    assert uploaded(tmp_path) == sent
