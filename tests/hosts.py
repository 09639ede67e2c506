"""Several hosts on one machine. Each has its own network, name and /etc/hosts, and all share the disk.

They are joined by a bridge, in a namespace of its own, and reach nothing else. Making them takes root.
"""

import shutil
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT, kill_tree, start

ON_HOST = ROOT / "tests/scripts/on_host/accelerate"
LINK, PORT = "net0", 29500


def ip(*words):
    subprocess.run(["ip", *map(str, words)], check=True, capture_output=True)


@dataclass
class Host:
    name: str
    address: str
    namespace: str
    names: Path
    """Its /etc/hosts."""
    pid: int
    """Of the process that keeps its name and its mounts."""
    jobs: list = field(default_factory=list)

    def ip(self, *words):
        ip("-n", self.namespace, *words)

    def set_link(self, is_up):
        self.ip("link", "set", LINK, "up" if is_up else "down")

    def accelerate(self, *arguments, **variables):
        """Start the command here, with no network variable set."""
        variables = {"GLOO_SOCKET_IFNAME": "", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", **variables}
        self.jobs.append(start(sys.executable, ON_HOST, *arguments, TEST_HOST=str(self.pid), **variables))
        return self.jobs[-1]

    def processes(self):
        """All that tests have started here, orphans included."""
        found, network = [], Path(f"/proc/{self.pid}/ns/net").readlink()
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid != self.pid and Path(f"/proc/{process.pid}/ns/net").readlink() == network:
                    found.append(process)
        return found

    def power_off(self):
        for job in self.jobs:
            if job.poll() is None:
                kill_tree(job)
        while left := self.processes():
            for process in left:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.1)


class Hosts(list):
    def resolve(self, to_loopback=(), knows_others=True):
        """Write each /etc/hosts. The hosts numbered in `to_loopback` have Debian's line for their own name."""
        for number, host in enumerate(self):
            lines = ["127.0.0.1 localhost", f"{'127.0.1.1' if number in to_loopback else host.address} {host.name}"]
            lines += [f"{other.address} {other.name}" for other in self if knows_others and other is not host]
            host.names.write_text("\n".join(lines) + "\n")

    def launch_on(self, node, config, *arguments, main=None, per_node=1, **variables):
        """`main` is the first node's address or name."""
        path = ROOT / "accelerate_configs" / f"{config}.yaml"
        options = ["--config_file", path, "--mixed_precision", "no", "--machine_rank", node]
        options += ["--num_machines", len(self), "--num_processes", per_node * len(self)]
        options += ["--main_process_ip", main or self[0].address, "--main_process_port", PORT]
        return self[node].accelerate("launch", *options, *arguments, **variables)

    def launch(self, config, *arguments, **options):
        return [self.launch_on(node, config, *arguments, **options) for node in range(len(self))]


def _add_namespace(stack, name):
    ip("netns", "add", name)
    stack.callback(ip, "netns", "delete", name)


def _add_host(stack, switch, number, folder):
    name, address, namespace = f"node{number}", f"10.77.0.{number + 1}", f"{switch}-{number}"
    _add_namespace(stack, namespace)
    ip("-n", switch, "link", "add", f"port{number}", "type", "veth", "peer", "name", LINK, "netns", namespace)
    ip("-n", switch, "link", "set", f"port{number}", "master", "bridge0", "up")
    ip("-n", namespace, "address", "add", f"{address}/24", "dev", LINK)
    for link in ("lo", LINK):
        ip("-n", namespace, "link", "set", link, "up")

    names, lookups = folder / f"{name}.hosts", folder / "nsswitch.conf"
    names.touch()
    lookups.write_text("passwd: files\ngroup: files\nhosts: files\n")  # No name server is asked.
    script = 'hostname "$0" && mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && echo && exec cat'
    command = [
        "ip",
        "netns",
        "exec",
        namespace,
        "unshare",
        "--uts",
        "--mount",
        "sh",
        "-c",
        script,
        name,
        names,
        lookups,
    ]
    keeper = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    if not keeper.stdout.readline():
        raise subprocess.CalledProcessError(keeper.wait(), command)
    host = Host(name, address, namespace, names, keeper.pid)
    stack.callback(host.power_off)
    return host


@pytest.fixture
def hosts(request, tmp_path_factory):
    """Two, or as many as an indirect parameter says. Each name resolves to its host's address everywhere."""
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("several hosts need the ip and unshare commands")
    switch, folder = f"toolkit-{uuid.uuid4().hex[:12]}", tmp_path_factory.mktemp("hosts")
    with ExitStack() as stack:
        try:
            _add_namespace(stack, switch)
            ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
            made = Hosts(_add_host(stack, switch, number, folder) for number in range(getattr(request, "param", 2)))
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error} {error.stderr}")
        made.resolve()
        yield made
