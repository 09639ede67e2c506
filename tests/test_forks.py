"""A fork must look like a new interpreter, or tests of jobs would pass for the wrong reason."""

import os
import signal
import sys

import pytest

from tests.support import finish, start, start_launcher, wait_for

REPORT = """
import atexit, os, sys, threading
atexit.register(print, "at exit")
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
print(__name__, sys.argv, sys.path[0], os.getcwd(), os.environ["GIVEN"], os.getsid(0) == os.getpid())
print("toolkit" in sys.modules)
"""
RANK = """
import os, random, numpy, psutil, torch
parent = psutil.Process(os.getppid())
assert "launch" in parent.cmdline() and parent.environ()["GIVEN"] == "1" and "RANK" not in parent.environ()
assert os.getsid(0) == os.getpid()
with open(f"drawn-{os.environ['RANK']}", "w") as file:
    print(random.random(), numpy.random.random(), torch.rand((), dtype=torch.float64).item(), file=file)
"""


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('why')", "1 / 0"])
@pytest.mark.parametrize("arguments", [["code/program.py"], ["-m", "program"], ["-c", "{}"]])
def test_a_fork_prints_and_ends_as_a_new_interpreter_does(arguments, ending, tmp_path):
    source = REPORT + ending
    (tmp_path / "code").mkdir()
    for path in ("program.py", "code/program.py"):
        (tmp_path / path).write_text(source)

    def outcome(fresh):
        command = [each.replace("{}", source) for each in arguments]
        process = start(sys.executable, *command, "a b", cwd=tmp_path, fresh=fresh, GIVEN="1")
        lines = finish(process, succeeds=None).splitlines()
        return process.returncode, [line for line in lines if not line.startswith(" ")]  # Without the frames.

    assert outcome(fresh=False) == outcome(fresh=True)


def test_a_signal_ends_a_fork(tmp_path):
    process = start(sys.executable, "-c", "import time; open('ready', 'w'); time.sleep(60)", cwd=tmp_path)
    wait_for((tmp_path / "ready").exists, process)
    os.killpg(process.pid, signal.SIGTERM)
    assert finish(process, succeeds=False) == "" and process.returncode == -signal.SIGTERM


def test_ranks_see_their_launcher_and_draw_their_own_numbers(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    finish(start_launcher("cpu_ddp", "rank.py", cwd=tmp_path, GIVEN="1"))
    assert len({number for rank in (0, 1) for number in (tmp_path / f"drawn-{rank}").read_text().split()}) == 6
