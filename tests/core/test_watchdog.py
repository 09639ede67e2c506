"""What counts as progress, and what one process does without any."""

import bdb
import os
import signal
import sys
import threading
import time

import psutil
import pytest
import torch

from tests.support import flat, rows, trainer
from toolkit import Hook, Run, TrainingError, liveness
from toolkit.distributed import watchdog
from toolkit.distributed.peers import Report, waited_for
from toolkit.distributed.vitals import Vitals
from toolkit.side_channels import SideChannel

SECONDS = 0.6
SHORT = {"max_steps": 4, "parallel.timeout": SECONDS / 60}


class At2(Hook):
    def __init__(self, action):
        self.action = action

    def on_update(self, trainer, step):
        if step.number == 2:
            self.action(trainer)


def compute(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def test_a_hang_is_raised_with_its_place_and_the_run_resumes(tmp_path):
    def hang(trainer):
        time.sleep(600)

    settings = {**SHORT, "output_dir": str(tmp_path), "checkpoint.every": 1}
    with pytest.raises(TrainingError, match=r"no progress for 0.6 seconds .* in \S*hang \(.*test_watchdog.py"):
        trainer(settings, hooks=[At2(hang)]).fit()
    assert Run(tmp_path).state == "failed" and "no progress" in Run(tmp_path).status()
    resumed, unbroken = trainer({**settings, "parallel.timeout": 30}), trainer({"max_steps": 4})
    resumed.fit(), unbroken.fit()
    assert torch.equal(flat(resumed.model), flat(unbroken.model))


def test_a_side_channel_that_hangs_is_left_and_the_run_goes_on(monkeypatch, said):
    def hang_and_train_on(trainer):
        SideChannel("A tracker", "record").attempt(lambda: time.sleep(600))
        compute(2 * SECONDS)

    exits = []
    monkeypatch.setattr(watchdog, "UNWIND_SECONDS", SECONDS / 2)
    monkeypatch.setattr(watchdog.Watchdog, "_exit", lambda self, failure: exits.append(failure))
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    assert trainer(SHORT, hooks=[At2(hang_and_train_on)]).fit()["step"] == 4
    assert not exits and "A tracker failed" in said()


@pytest.mark.slow
def test_a_stopped_worker_ends_the_run_and_is_killed(tmp_path):
    class Freezing(list):
        def __getitem__(self, index):
            if torch.utils.data.get_worker_info():
                (tmp_path / "pid").write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGSTOP)
            return super().__getitem__(index)

    with pytest.raises(TrainingError, match="a loader worker that is stopped") as raised:
        trainer({**SHORT, "parallel.timeout": 2 / 60, "workers": 1}, data=Freezing(rows())).fit()
    pid = int((tmp_path / "pid").read_text())
    assert f"process {pid}" in str(raised.value) and not psutil.pid_exists(pid)


def declared(trainer):
    with trainer.no_timeout():
        time.sleep(2 * SECONDS)


def at_a_breakpoint(trainer):
    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            time.sleep(2 * SECONDS)
            self.set_continue()

    Debugger().runcall(lambda: None)


@pytest.mark.parametrize("action", [declared, at_a_breakpoint, lambda trainer: compute(2 * SECONDS)])
def test_one_process_may_take_its_time(action):
    assert trainer(SHORT, hooks=[At2(action)]).fit()["step"] == 4


def test_a_paused_loop_is_left_alone_and_does_not_shield_another():
    paused = trainer(SHORT)
    steps = paused.steps()
    next(steps)
    time.sleep(2 * SECONDS)
    with pytest.raises(TrainingError, match="no progress"):
        trainer(SHORT, hooks=[At2(lambda trainer: time.sleep(600))]).fit()
    assert [step.number for step in steps] == [2, 3, 4]
    assert not liveness.activities() and signal.getsignal(signal.SIGURG) == signal.SIG_DFL


def moves_during(work):
    """Whether a rank among several would count `work` as alive, once it is under way."""
    seen = []

    def look(vitals):
        for _ in range(5):
            time.sleep(0.1)
            seen.append(vitals.has_moved())

    with liveness.watched("loop"):
        looking = threading.Thread(target=look, args=(Vitals(liveness.activities()[0], any_work_counts=False),))
        work(looking)
        looking.join()
    return any(seen[2:])


def spin(looking):
    looking.start()
    while looking.is_alive():
        pass


def idle(looking):
    looking.start()
    looking.join()


def compiling(looking):
    def backend(graph, inputs):
        spin(looking)
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.zeros(1))


def reporting_elsewhere(looking):
    looking.start()
    while looking.is_alive():
        other = threading.Thread(target=liveness.progress)
        other.start(), other.join()


@pytest.mark.parametrize(
    ("work", "is_alive"),
    [
        (spin, False),
        (liveness.working("computing")(spin), True),
        (liveness.working("writing")(idle), False),
        (liveness.no_timeout()(idle), True),
        (compiling, True),
        (reporting_elsewhere, False),
    ],
)
def test_what_counts_as_alive(work, is_alive):
    assert moves_during(work) == is_alive


def test_a_hung_save_is_judged_by_its_own_group_since_the_loop_goes_on():
    reports = {0: Report("a", collectives={"all": 70, "save": 3}), 1: Report("b", collectives={"all": 71, "save": 2})}
    assert waited_for(reports, {"save"}) == [1]


def test_the_time_of_a_suspension_does_not_count(monkeypatch):
    clock = iter([0, 1, 2, 1000, 1001, 1002])
    monkeypatch.setattr(liveness, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    silence = liveness.Silence()
    assert [silence.seconds(sign, period=1) for sign in "aaaab"] == [0, 1, 3, 4, 0]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([{"all": 5}, {"all": 4}, {"all": 5}], [1]),
        ([{"all": 5}, {"all": 5}], []),
        # Rank 2 has not reached the group of all, because it waits for rank 3 in their own.
        ([{"all": 5, "a": 9}, {"all": 5, "a": 9}, {"all": 4, "b": 9}, {"all": 4, "b": 8}], [3]),
        # Each waits for the other.
        ([{"all": 5, "save": 2}, {"all": 4, "save": 3}], [0, 1]),
    ],
)
def test_the_rank_to_name_is_the_one_that_waits_for_nobody(counts, expected):
    assert waited_for({rank: Report("host", collectives=own) for rank, own in enumerate(counts)}) == expected
