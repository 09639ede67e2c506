"""Jobs across hosts, which are network namespaces."""

import signal

import pytest
import torch

from tests import hosts as namespaces
from tests.launch.test_jobs import ENDLESS, SMALL
from tests.launch.test_layouts import agree
from tests.support import ROOT, TINY, final_weights, finish, logged_steps, records, saved_steps, trainer, wait_for
from toolkit import Run, UsageError
from toolkit.cli import main as toolkit

pytestmark = [pytest.mark.slow, pytest.mark.matrix]
soak, hosts, LINK = pytest.mark.soak, namespaces.hosts, namespaces.LINK
DOCTOR = ("-m", "toolkit.doctor", "--output_dir")
BEFORE_THE_BARRIER_ENDS = 150  # Seconds. A launcher that misses another would wait for 300.
C10D = ("--rdzv_backend", "c10d")  # Accelerate ignores that key of a config file.
SHARDED = ("--parallelism_config_dp_replicate_size", 1)


def small_after(folder, lines):
    """The small recipe, with some lines before it."""
    path = folder / "recipe.py"
    path.write_text(f"from tests.scripts.small import *\n{lines}\nlaunch(main, Config, DEFAULTS)\n")
    return path


@pytest.mark.parametrize(
    ("config", "options", "to_loopback", "per_node", "layout"),
    [
        ("multi_node", (), [0, 1], 1, "DDP x 2"),
        ("multi_node_fsdp", SHARDED, [], 1, "FSDP2 x 2"),
        pytest.param("multi_node_fsdp", (), [0, 1], 2, "replicated x 2, FSDP2 x 2", marks=soak),
    ],
    ids=["ddp", "fsdp", "hsdp"],
)
def test_two_hosts_equal_one_process(config, options, to_loopback, per_node, layout, hosts, recipe, tmp_path):
    flags = f"{TINY} --data.train prose.txt --max_steps 4 --log.every 1 --optim.name sgd --optim.lr 0.1".split()
    hosts.resolve(to_loopback)
    command = (*options, ROOT / "recipes/pretrain.py", *flags, "--output_dir", "two")
    nodes = hosts.launch(config, *command, main="node0", per_node=per_node, cwd=tmp_path)
    output = "".join(map(finish, nodes))
    assert layout in output and (f"gloo uses {LINK}" in output) == bool(to_loopback)
    assert recipe([*flags, "--output_dir", "one"]) == 0
    agree(records("two"), records("one"))
    torch.testing.assert_close(final_weights("two"), final_weights("one"))


@soak
@pytest.mark.parametrize("to_loopback", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("how", ["by address", "by name", "c10d"])
def test_the_doctor_joins_wherever_names_resolve_to_loopback(how, to_loopback, hosts, tmp_path):
    hosts.resolve(to_loopback, knows_others=how != "by address")
    options = C10D if how == "c10d" else ()
    nodes = hosts.launch("multi_node", *options, *DOCTOR, tmp_path, main=None if how == "by address" else "node0")
    output = "".join(finish(node, succeeds=None) for node in nodes)  # On a busy machine, it finds a rank slow.
    assert "2 ranks joined, on 2 hosts" in output and ("All is well" in output or "is slow" in output)


@soak
@pytest.mark.parametrize("hosts", [3], indirect=True)
def test_three_hosts_each_with_a_second_network_that_leads_nowhere(hosts, tmp_path):
    """As Docker's bridge does. Their names resolve to it."""
    for host in hosts:
        host.ip("link", "add", "br0", "up", "type", "bridge")
        host.ip("address", "add", "10.88.0.1/24", "dev", "br0")
        host.names.write_text(f"127.0.0.1 localhost\n10.88.0.1 {host.name}\n")
    output = "".join(map(finish, hosts.launch("multi_node", SMALL, "--max_steps", 2, "--output_dir", tmp_path)))
    assert f"gloo uses {LINK}" in output and saved_steps(tmp_path)[-1] == 2


@pytest.mark.parametrize("interface", ["lo", pytest.param("eth9", marks=soak)])
def test_an_interface_that_the_user_set_is_kept_and_every_node_says_what_is_wrong(interface, hosts, tmp_path):
    nodes = [
        hosts.launch_on(0, "multi_node", *DOCTOR, tmp_path),
        hosts.launch_on(1, "multi_node", *DOCTOR, tmp_path, GLOO_SOCKET_IFNAME=interface),
    ]
    for node in nodes:
        output = finish(node, succeeds=False)
        assert "Set GLOO_SOCKET_IFNAME" in output and f"On node1 it is {interface}" in output
        assert f"{LINK} ({hosts[1].address})" in output


@soak
def test_c10d_with_a_name_that_others_cannot_resolve_says_what_to_set(hosts, tmp_path):
    hosts.resolve(knows_others=False)
    command = ("multi_node", *C10D, SMALL, "--max_steps", 2, "--parallel.timeout", 0.5, "--output_dir", tmp_path)
    for node in hosts.launch(*command):
        assert "set PET_LOCAL_ADDR" in finish(node, succeeds=False)
    for node in [hosts.launch_on(number, *command, PET_LOCAL_ADDR=hosts[number].address) for number in (0, 1)]:
        finish(node)


@pytest.mark.parametrize(
    ("first_interface", "given", "expected"),
    [
        (None, "", ""),
        ("ib0", "", f"={LINK}"),
        pytest.param("docker0", "", "", marks=soak),
        pytest.param("ib0", "^lo", "^lo", marks=soak),
    ],
)
def test_nccl_is_given_an_interface_only_where_its_own_leads_nowhere(first_interface, given, expected, hosts, tmp_path):
    script = tmp_path / "meet.py"
    script.write_text(
        "import datetime, os\nfrom toolkit.distributed.meeting import Meeting\n"
        "Meeting(datetime.timedelta(minutes=2)).hold('nccl')\nprint(f\"<{os.environ['NCCL_SOCKET_IFNAME']}>\")\n"
    )
    for number, host in enumerate(hosts if first_interface else []):
        host.ip("link", "add", first_interface, "type", "veth", "peer", "name", "loose")
        host.ip("address", "add", f"10.{88 + number}.0.1/24", "dev", first_interface)
        for link in (first_interface, "loose"):
            host.ip("link", "set", link, "up")
    for node in hosts.launch("multi_node", script, NCCL_SOCKET_IFNAME=given):
        assert f"<{expected}>" in finish(node)


@soak
def test_a_program_that_makes_the_default_group_itself_gets_a_network_for_ours(hosts, tmp_path):
    """As on GPUs, where NCCL finds its way and gloo does not."""
    lines = f"""import torch.distributed as dist
os.environ["GLOO_SOCKET_IFNAME"] = "{LINK}"
dist.init_process_group("gloo")
del os.environ["GLOO_SOCKET_IFNAME"]"""
    hosts.resolve([0, 1])
    nodes = hosts.launch("multi_node", small_after(tmp_path, lines), "--max_steps", 2, "--output_dir", tmp_path / "run")
    assert f"gloo uses {LINK}" in "".join(map(finish, nodes))


@pytest.mark.parametrize(
    ("victim", "number", "is_static"),
    [
        (1, signal.SIGKILL, True),
        pytest.param(1, signal.SIGTERM, True, marks=soak),
        pytest.param(0, signal.SIGKILL, True, marks=soak),
        pytest.param(0, signal.SIGTERM, True, marks=soak),
        pytest.param(1, signal.SIGKILL, False, marks=soak),
    ],
)
def test_a_job_that_loses_a_launcher_ends_and_is_launched_again(victim, number, is_static, hosts, tmp_path):
    command = ("multi_node", *(() if is_static else C10D), SMALL, *ENDLESS, "--output_dir", tmp_path)
    nodes = hosts.launch(*command)
    wait_for(lambda: logged_steps(tmp_path) > 3, nodes[0])
    nodes[victim].send_signal(number)
    finish(nodes[1 - victim], succeeds=is_static, timeout=BEFORE_THE_BARRIER_ENDS)
    stopped = saved_steps(tmp_path)[-1]
    assert stopped == records(tmp_path)[-1]["step"] > 3
    finish(nodes[victim], succeeds=False)
    for node in hosts.launch(*command, "--max_steps", stopped + 2):
        finish(node)
    assert [each["step"] for each in records(tmp_path)] == list(range(1, stopped + 3))


def test_a_run_is_steered_from_another_host_that_cannot_see_its_lock(hosts, tmp_path, monkeypatch):
    run = tmp_path / "run"
    command = ("multi_node", small_after(tmp_path, "os.lockf = lambda *arguments: None"), *ENDLESS, "--output_dir", run)
    nodes = hosts.launch(*command)
    wait_for(lambda: logged_steps(run) > 3, nodes[0])
    assert "running (process" in Run(run).status() and "on node0" in Run(run).status()

    late = finish(hosts.launch_on(1, *command), succeeds=False)
    assert "a job that began without this process" in late and "both believe" not in late
    monkeypatch.setattr("toolkit.experiment.lock.PATIENCE", 0)
    with pytest.raises(UsageError, match="in use by a live run"):
        trainer({"output_dir": run}).fit()

    toolkit(["save", str(run)])
    wait_for(lambda: max(saved_steps(run), default=0) > 0, nodes[0])
    toolkit(["stop", str(run)])
    assert "by `toolkit stop`" in "".join(map(finish, nodes))
    assert Run(run).state == "stopped" and saved_steps(run)[-1] == records(run)[-1]["step"]


@soak
def test_a_run_whose_host_went_down_shows_as_failed_and_resumes_on_another(hosts, tmp_path):
    command = (SMALL, *ENDLESS, "--checkpoint.every", 2, "--output_dir", tmp_path)
    nodes = hosts.launch("multi_node", *command)
    wait_for(lambda: logged_steps(tmp_path) > 8, nodes[0])
    for host in hosts:
        host.power_off()
    assert Run(tmp_path).state == "failed"
    hosts.reverse()
    last = logged_steps(tmp_path) + 2
    assert "Resuming from" in "".join(map(finish, hosts.launch("multi_node", *command, "--max_steps", last)))
    assert Run(tmp_path).state == "finished"


@soak
def test_a_hard_limit_of_open_files_on_one_node_is_refused_on_both(hosts, tmp_path):
    lines = "import resource\nif os.environ['RANK'] == '1':\n    resource.setrlimit(resource.RLIMIT_NOFILE, (120, 120))"
    for node in hosts.launch("multi_node", small_after(tmp_path, lines), "--output_dir", tmp_path / "run"):
        output = finish(node, succeeds=False)
        assert "node1 allows 120" in output and "ulimit -Hn" in output
