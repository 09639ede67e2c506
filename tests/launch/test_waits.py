"""Every wait of a real job has an end, the message names the silent rank, and the same command then resumes."""

import os
import signal
import socket
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from tests import hosts as namespaces
from tests.support import ROOT, final_weights, finish, logged_steps, start, start_launcher, wait_for
from toolkit import Run

pytestmark = [pytest.mark.slow, pytest.mark.matrix]
soak, hosts = pytest.mark.soak, namespaces.hosts
SCRIPT = ROOT / "tests/scripts/freezing.py"
TIMEOUT = 4  # Seconds.
FLAGS = ("--parallel.timeout", TIMEOUT / 60)
HERE = socket.gethostname()
NEEDS = {"worker": ("--workers", 1), "stream": ("--stream", "true"), "checkpoint": ("--checkpoint.every", 1)}


def run(config, folder, *flags, fault="::", **variables):
    command = (SCRIPT, *FLAGS, *flags, "--output_dir", folder / "run")
    variables |= {"FAULT": fault, "MARK": str(folder / "mark"), "OMP_NUM_THREADS": "1"}
    return start_launcher(config, *command, **variables) if config else start(sys.executable, *command, **variables)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    known = {}

    def weights(config, *flags):
        if (config, flags) not in known:
            folder = tmp_path_factory.mktemp("unbroken")
            finish(run(config, folder, *flags))
            known[config, flags] = final_weights(folder / "run")
        return known[config, flags]

    return weights


def is_gone(mark):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(mark.read_text())).status() == psutil.STATUS_ZOMBIE
    return True


def errors(output):
    """The launcher ends with a traceback of its own, which is no rank's."""
    assert "gloo/transport" not in output and 'toolkit/core/trainer.py", line' not in output, output
    return [line for line in output.splitlines() if line.startswith("error: ")]


def case(*values, marks=soak):
    return pytest.param(*values, marks=marks, id="-".join(map(str, values[:2])))


@pytest.mark.parametrize(
    ("config", "fault", "where"),
    [
        case("cpu_ddp", "hook:sleep:1", "in fault ("),
        case("cpu_ddp", "save:sleep:1", "saving a checkpoint", marks=()),
        case("cpu_ddp", "evaluation:stop:0", "stopped or frozen", marks=()),
        case("cpu_ddp", "step:kill:1", "killed", marks=()),
        *(case("cpu_ddp", f"{place}:stop:1", "stopped or frozen") for place in ("step", "hook", "save", "log", "exit")),
        *(
            case("cpu_ddp", f"{place}:sleep:0", "in fault (")
            for place in ("agreement", "log", "body", "export", "exit")
        ),
        case("cpu_ddp", "step:sleep:1", "running the model"),
        case("cpu_ddp", "evaluation:sleep:1", "running the model"),
        case("cpu_ddp", "hook:spin:0", "in fault ("),
        case("cpu_ddp", "save:sleep:0", "saving a checkpoint"),
        case("cpu_ddp", "save:kill:0", "killed"),
        case("cpu_ddp", "hook:quit:1", "trainer.stop()"),
        case("cpu_ddp", "export:stop:0", "stopped or frozen"),
        case("cpu_ddp", "stream:sleep:0", "waiting for its data"),
        case("cpu_ddp", "stream:stop:0", "stopped or frozen"),
        case("cpu_ddp", "worker:stop:1", "a loader worker that is stopped"),
        case("cpu_ddp", "worker:sleep:0", "waiting for its data"),
        case("cpu_fsdp", "step:sleep:1", "running the model"),
        case("cpu_fsdp", "evaluation:sleep:0", "running the model"),
        case("cpu_fsdp", "save:stop:1", "stopped or frozen"),
    ],
)
def test_a_silent_rank_is_named_and_the_job_resumes(config, fault, where, unbroken, tmp_path):
    place, _, rank = fault.split(":")
    flags = NEEDS.get(place, ())
    output = finish(run(config, tmp_path, *flags, fault=fault), succeeds=False, timeout=90)
    (message,) = errors(output)
    assert "sleep" not in fault or place == "exit" or output.count("on_leave got TrainingError") == 1
    assert message.startswith(f"error: rank {rank} on {HERE} ") and where in message
    assert f"rank {1 - int(rank)}" not in message and is_gone(tmp_path / "mark")
    if place != "exit":
        assert f"failed ({message.removeprefix('error: ')})" in Run(tmp_path / "run").status()
    finish(run(config, tmp_path, *flags))
    assert torch.equal(final_weights(tmp_path / "run"), unbroken(config, *flags))


@soak
@pytest.mark.parametrize("fault", ["hook:sleep:2", "step:stop:1", "save:sleep:1"])
def test_of_three_ranks_only_the_silent_one_is_named(fault, tmp_path):
    variables = {"FAULT": fault, "MARK": str(tmp_path / "mark")}
    job = start_launcher("cpu_ddp", "--num_processes", 3, SCRIPT, *FLAGS, "--output_dir", tmp_path / "run", **variables)
    (message,) = errors(finish(job, succeeds=False, timeout=90))
    assert message.startswith(f"error: rank {fault[-1]} on {HERE} ") and message.count("rank ") == 1


@soak
def test_a_kill_is_reported_to_ranks_that_no_broken_connection_would_wake(tmp_path):
    """As those in a collective of NCCL's. Here rank 0 sleeps, and the timeout is far off."""
    flags = ("--parallel.timeout", 5)
    job = run("cpu_ddp", tmp_path, *flags, fault="hook:declared:0", SECONDS_SLOW="1000", AS_ON_A_GPU="1")
    wait_for((tmp_path / "mark").exists, job)
    time.sleep(6)  # Until its reaper has heard that it is in the loop.
    (other,) = (each for each in psutil.Process(job.pid).children() if each.pid != int((tmp_path / "mark").read_text()))
    other.kill()
    (message,) = errors(finish(job, succeeds=False, timeout=90))
    assert message.startswith(f"error: rank 1 on {HERE} exited without an error message")


@soak
def test_a_hung_save_ends_a_job_that_trains_on_and_has_no_other_save_due(tmp_path):
    flags = ("--max_steps", 10**6, "--pause", 0.02, "--checkpoint.every", 0)
    job = run("cpu_ddp", tmp_path, *flags, fault="save:sleep:1")
    wait_for(lambda: logged_steps(tmp_path / "run") > 12, job)
    (tmp_path / "run/.toolkit/save.json").write_text("true")
    (message,) = errors(finish(job, succeeds=False, timeout=90))
    assert message.startswith("error: rank 1 ") and "saving a checkpoint" in message
    assert "saving a checkpoint" in Run(tmp_path / "run").status()


@pytest.mark.parametrize(
    ("fault", "where"),
    [case("worker:stop:0", "a loader worker that is stopped"), case("save:sleep:0", "saving a checkpoint")],
)
def test_one_process_ends_too(fault, where, unbroken, tmp_path):
    flags = NEEDS.get(fault.partition(":")[0], ())
    (message,) = errors(finish(run(None, tmp_path, *flags, fault=fault), succeeds=False, timeout=90))
    assert where in message and where in Run(tmp_path / "run").status() and is_gone(tmp_path / "mark")
    finish(run(None, tmp_path, *flags))
    assert torch.equal(final_weights(tmp_path / "run"), unbroken(None, *flags))


@pytest.mark.parametrize(
    "fault",
    [
        case("hook:declared:1", marks=()),
        *map(case, ("export:compute:0", "save:compute:1", "step:compute:1", "stream:compute:0", "exit:compute:0")),
        *map(case, ("worker:compute:1", "checkpoint:declared:0", "exit:declared:0")),
    ],
)
def test_long_work_is_not_cut_off(fault, tmp_path):
    flags = NEEDS.get(fault.partition(":")[0], ())
    finish(run("cpu_ddp", tmp_path, *flags, fault=fault, SECONDS_SLOW=str(2 * TIMEOUT)))
    assert (tmp_path / "mark").exists() and Run(tmp_path / "run").state == "finished"


@soak
@pytest.mark.parametrize("who", ["every process", "the launcher and its ranks", "the launcher"])
def test_a_suspended_job_goes_on(who, unbroken, tmp_path):
    """Ctrl-Z reaches only the launcher, since its ranks have sessions of their own."""
    job = run("cpu_ddp", tmp_path, "--pause", 0.2)
    wait_for(lambda: logged_steps(tmp_path / "run") > 3, job)
    launcher = psutil.Process(job.pid)
    family = [launcher, *([] if who == "the launcher" else launcher.children(recursive=who == "every process"))]
    for number in (signal.SIGSTOP, signal.SIGCONT):
        for process in family:
            os.kill(process.pid, number)
        time.sleep(4 * TIMEOUT if number == signal.SIGSTOP else 0)
    finish(job)
    assert torch.equal(final_weights(tmp_path / "run"), unbroken("cpu_ddp"))


def on_two_hosts(hosts, folder, fault="::"):
    command = (SCRIPT, *FLAGS, "--output_dir", folder / "run")
    return hosts.launch("multi_node", *command, FAULT=fault, MARK=str(folder / "mark"), SECONDS_SLOW="1")


def resumes(hosts, folder, unbroken):
    assert not any(host.processes() for host in hosts)
    for node in on_two_hosts(hosts, folder):
        finish(node)
    assert torch.equal(final_weights(folder / "run"), unbroken("cpu_ddp"))


@pytest.mark.parametrize("fault", [case("hook:stop:1"), *map(case, ("save:stop:0", "log:sleep:1", "step:kill:1"))])
def test_both_hosts_name_a_rank_that_is_alone_on_its_host(fault, hosts, unbroken, tmp_path):
    rank = int(fault[-1])
    for number, node in enumerate(on_two_hosts(hosts, tmp_path, fault)):
        found = errors(finish(node, succeeds=False, timeout=90))
        if "kill" not in fault or number != rank:  # There the launcher says which signal it was.
            assert len(found) == 1 and found[0].startswith(f"error: rank {rank} on node{rank} ")
    assert f"failed (rank {rank} on node{rank} " in Run(tmp_path / "run").status()
    resumes(hosts, tmp_path, unbroken)


@pytest.mark.parametrize("fault", [case("save:wait:1", marks=()), case("hook:wait:1"), case("step:wait:0")])
def test_a_cut_link_ends_both_sides(fault, hosts, unbroken, tmp_path):
    nodes = on_two_hosts(hosts, tmp_path, fault)
    wait_for((tmp_path / "mark").exists, nodes[0])
    hosts[1].set_link(False)
    (first,), (second,) = (errors(finish(node, succeeds=False, timeout=120)) for node in nodes)
    assert first.startswith("error: rank 1 on node1 was silent") and "lost contact with rank 0 on node0" in second
    assert "failed (rank 1 on node1 was silent" in Run(tmp_path / "run").status()
    hosts[1].set_link(True)
    resumes(hosts, tmp_path, unbroken)


@soak
@pytest.mark.parametrize("lost", [0, 1])
def test_a_host_that_vanishes_is_named(lost, hosts, unbroken, tmp_path):
    nodes = on_two_hosts(hosts, tmp_path, "hook:wait:0")
    wait_for((tmp_path / "mark").exists, nodes[0])
    hosts[lost].set_link(False)
    hosts[lost].power_off()
    (message,) = errors(finish(nodes[1 - lost], succeeds=False, timeout=120))
    assert f"rank {lost} on node{lost}" in message and message[7:] in Run(tmp_path / "run").status()
    hosts[lost].set_link(True)
    resumes(hosts, tmp_path, unbroken)
