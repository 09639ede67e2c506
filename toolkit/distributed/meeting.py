"""Before any process group exists: all ranks arrive, and find a network on which they reach each other.

Gloo and NCCL would wait in silence for a rank that they cannot reach. Here only the launcher's store is used, so every
node hears what is wrong.
"""

import itertools
import json
import os
import socket
import sys
import time
from contextlib import ExitStack, suppress
from datetime import timedelta

import torch.distributed as dist

from toolkit.console import log
from toolkit.distributed import network, process
from toolkit.errors import TrainingError, UsageError, some

CONNECT_SECONDS = 10.0  # For another host to answer.
QUIET_SECONDS = 20.0  # Of waiting for a rank, before each node says so.
_NO_PROBLEM = "none"
_NAME_ADVICE = (
    "A c10d rendezvous names its first node by host name. Where other nodes cannot resolve that, set PET_LOCAL_ADDR "
    "on each node to its own IP address."
)
_meetings = itertools.count()


def launcher_has_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def spans_nodes() -> bool:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1")) < int(os.environ.get("WORLD_SIZE", "1"))


class Meeting:
    """Every rank makes the same calls."""

    def __init__(self, timeout: timedelta) -> None:
        self.timeout, self._rounds = timeout, itertools.count()
        self._main, self._port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
        if launcher_has_store() and spans_nodes():
            self._reach_the_store()
        self.launchers_store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timeout))
        # The launcher's store outlives a restart, with the dead processes' addresses in it.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"attempt-{attempt}/{next(_meetings)}", self.launchers_store)
        self._node_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self._is_on_first_node = self.rank < self._node_size
        self._name = f"rank {self.rank} on {socket.gethostname()}"

    def hold(self, backend: str) -> None:
        """`backend` is that of the default process group."""
        self._claim_rank()
        if not self._is_on_first_node:
            self.store.compare_set("another node", "", network.source_address(self._main) or self._main)
        self._refuse(self._first_problem(process.lack_of_open_files(self.size, backend, launcher_has_store())))
        self.store.set("begun", "yes")
        if spans_nodes():
            destination = self.store.get("another node").decode() if self._is_on_first_node else self._main
            routed = network.interface_towards(destination)
            self._choose_for_gloo(routed)
            self._choose_for_nccl(routed, is_ours_to_choose=backend == "nccl" and not network.nccl_is_told())

    def _reach_the_store(self) -> None:
        """It listens already, and torch would go on trying until the timeout."""
        deadline = time.monotonic() + CONNECT_SECONDS
        while problem := _connection_problem(self._main, int(self._port)):
            if time.monotonic() > deadline:
                raise UsageError(
                    f"{socket.gethostname()} cannot reach the first node's launcher at {self._main}:{self._port} "
                    f"({problem}). If that launcher has failed, its output says why. {_NAME_ADVICE}"
                )
            time.sleep(1)

    def _claim_rank(self) -> None:
        if self.store.add(f"claims-of-rank-{self.rank}", 1) == 1:
            return
        if self.store.check(["begun"]):
            raise UsageError(
                f"The launcher at {self._main}:{self._port} belongs to a job that began without this process. If that "
                "is an earlier launch, let it exit, and then launch again on every node. Otherwise, give each job its "
                "own --main_process_port and each node its own --machine_rank."
            )
        raise UsageError(
            f"Two processes both believe they are rank {self.rank}. Give each node its own --machine_rank."
        )

    def _choose_for_gloo(self, routed: str | None) -> None:
        """It listens where the host's name resolves, which on Debian is 127.0.1.1."""
        if not self._first_unreachable(network.GLOO, network.gloo_address()):
            return
        if routed and not os.environ.get(network.GLOO):
            os.environ[network.GLOO] = routed
            log.info("The nodes cannot reach each other by their host names, so gloo uses %s.", routed)
        self._refuse(self._first_unreachable(network.GLOO, network.gloo_address()))

    def _choose_for_nccl(self, routed: str | None, is_ours_to_choose: bool) -> None:
        """Its own choice stands wherever it works, since the route to the first node may be a slower network."""
        if not self._first_unreachable(network.NCCL, network.nccl_address(), is_checked=is_ours_to_choose):
            return
        if routed and is_ours_to_choose:
            os.environ[network.NCCL] = f"={routed}"  # Without the sign, it is a prefix.
            log.info("The nodes cannot reach each other on the interface that NCCL would take, so it uses %s.", routed)
        address = network.interfaces()[routed][0] if routed else None
        self._refuse(self._first_unreachable(network.NCCL, address, is_checked=is_ours_to_choose))

    def _first_unreachable(self, variable: str, address: str | None, is_checked: bool = True) -> str | None:
        """Each rank listens at its `address`, and calls a rank of the next node at that one's."""
        given = os.environ.get(variable)
        advice = (
            f"Set {variable} on each node to an interface that the other nodes can reach, and let any firewall pass "
            f"all TCP ports there. On {socket.gethostname()} it is {given or 'unset'}, and the interfaces are "
            f"{network.describe_interfaces()}."
        )
        listeners, port, problem = dist.PrefixStore(f"listeners-{next(self._rounds)}", self.store), None, None
        with ExitStack() as stack:
            if is_checked and address:
                with suppress(OSError):
                    port = stack.enter_context(network.listen(address)).getsockname()[1]
            if is_checked and not port:
                problem = f"There is no usable network interface for {self._name}. {advice}"
            listeners.set(str(self.rank), json.dumps([self._name, address, port, advice]))

            name, address, port, advice = json.loads(listeners.get(str((self.rank + self._node_size) % self.size)))
            if address and port and not problem and (cause := _connection_problem(address, port)):
                problem = f"There is no way from {self._name} to {name} at {address} ({cause}). {advice}"
            return self._first_problem(problem)

    def _first_problem(self, own: str | None) -> str | None:
        """The same on every rank. Where there is none, this waits for all."""
        key = f"problem-{next(self._rounds)}"
        if own:
            self.store.compare_set(key, "", own)
        elif self.store.add(f"without-{key}", 1) == self.size:
            self.store.set(key, _NO_PROBLEM)
        self._wait_for(key)
        problem = self.store.get(key).decode()
        return None if problem == _NO_PROBLEM else problem

    def _wait_for(self, key: str) -> None:
        began, will_warn = time.monotonic(), os.environ.get("LOCAL_RANK") == "0" and spans_nodes()
        while not self.store.check([key]):
            waited = time.monotonic() - began
            if waited > self.timeout.total_seconds():
                raise TrainingError(f"{self._describe_absent()} It has waited for --parallel.timeout.")
            if will_warn and waited > QUIET_SECONDS:
                print(f"warning: {self._describe_absent()} {_NAME_ADVICE}", file=sys.stderr, flush=True)
                will_warn = False
            time.sleep(min(0.5, 0.005 + waited / 10))

    def _describe_absent(self) -> str:
        absent = [rank for rank in range(self.size) if not self.store.check([f"claims-of-rank-{rank}"])]
        who = f"rank {some(absent)}" if absent else "a rank that joined and has fallen silent"
        return f"The job at {self._main}:{self._port} still waits for {who}."

    def _refuse(self, problem: str | None) -> None:
        if not problem:
            return
        self.store.add("told", 1)
        deadline = time.monotonic() + QUIET_SECONDS
        # The store ends with the first node's launcher, and the others must have read the problem by then.
        while self._is_on_first_node and self.store.add("told", 0) < self.size and time.monotonic() < deadline:
            time.sleep(0.1)
        raise UsageError(problem)


def _connection_problem(address: str, port: int) -> str | None:
    try:
        socket.create_connection((address, port), CONNECT_SECONDS).close()
    except OSError as error:
        return error.strerror or str(error)
    return None
