"""A small process beside each rank, for what a rank cannot do once it is stopped or killed.

A stopped rank cannot end itself, and where it is alone on its node, its launcher would wait for it for ever. The reaper
kills it when the job has ended. It imports torch only once its rank has been silent for a while.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.distributed.vitals import is_stopped
from toolkit.liveness import within

if TYPE_CHECKING:
    from toolkit.distributed.peers import Peers

IN_LOOP, OUTSIDE, EXITING = b"l", b"o", b"x"
_LOOK_SECONDS = 0.25
_STORE_SECONDS = 5.0
_EXIT_SECONDS = 30.0  # At least, for Python to shut down.


@dataclass
class Orders:
    rank: int
    size: int
    pid: int
    launcher: int
    seconds: float
    port: int
    prefix: str
    reports_a_kill: bool
    """Gloo tells the other ranks at once. In a collective of NCCL's they would wait."""


class Reaper:
    """The rank's end of it."""

    def __init__(self, orders: Orders) -> None:
        reading, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        program = f"import sys; sys.path.insert(0, sys.argv[1]); import {__name__} as reaper; reaper.main(sys.argv[2])"
        command = [sys.executable, "-c", program, str(Path(__file__).parents[2]), json.dumps(asdict(orders))]
        self._process = subprocess.Popen(command, stdin=reading, stdout=subprocess.DEVNULL)
        os.close(reading)

    def beat(self, state: bytes) -> None:
        with suppress(OSError):
            os.write(self._pipe, state)

    def end(self) -> None:
        self._process.kill()


def main(argument: str) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):  # Those are meant for the rank.
        signal.signal(number, signal.SIG_IGN)
    sys.stderr = os.fdopen(os.dup(2), "w")
    os.dup2(1, 2)  # torch prints its C++ stack for a store that has gone.
    _Watch(Orders(**json.loads(argument))).run()
    os._exit(0)


class _Watch:
    def __init__(self, orders: Orders) -> None:
        self.orders, self._name = orders, f"rank {orders.rank} on {socket.gethostname()}"
        self._peers: Peers | None = None

    def run(self) -> None:
        orders, silent, state = self.orders, 0.0, OUTSIDE
        while os.getppid() == orders.pid:
            if select.select([sys.stdin], [], [], _LOOK_SECONDS)[0]:
                if not (beats := os.read(sys.stdin.fileno(), 4096)):
                    break
                silent, state = 0.0, EXITING if EXITING in state + beats else beats[-1:]
                continue
            silent += _LOOK_SECONDS  # And not the time that has passed, which a suspended job would find long.
            if silent < min(orders.seconds / 4 + 0.5, 15):
                continue
            if is_stopped(orders.launcher):
                silent = 0.0
            elif self._must_end(state, silent) and os.getppid() == orders.pid:
                os.kill(orders.pid, signal.SIGKILL)
                return
        if state == IN_LOOP and orders.reports_a_kill:
            self._report_kill()

    def _must_end(self, state: bytes, silent: float) -> bool:
        if state == EXITING:
            return silent > max(self.orders.seconds, _EXIT_SECONDS) and self._say(f"{self._name} froze as it exited.")
        peers = self._connect()
        is_alarmed = within(_STORE_SECONDS, peers.is_alarmed) if peers else None
        if peers and is_alarmed:
            return bool(within(_STORE_SECONDS, lambda: self._tell_failure(peers)))
        if is_alarmed is None:
            self._peers = None
            lost = f"{self._name} is stopped or frozen, and the rest of the job has ended or is out of reach."
            return silent > self.orders.seconds and not self._has_woken() and self._say(lost)
        return False

    def _has_woken(self) -> bool:
        return bool(select.select([sys.stdin], [], [], 0)[0]) or is_stopped(self.orders.launcher)

    def _tell_failure(self, peers: "Peers") -> bool:
        if not (failure := peers.failure()):
            return False
        if peers.is_first_on_node():
            print(failure.message, file=sys.stderr, flush=True)
            peers.wait_until_all_nodes_are_told(has_told=True)
        return True

    def _report_kill(self) -> None:
        from toolkit.distributed.peers import KILLED, RESUME, Failure

        if peers := self._connect():
            within(_STORE_SECONDS, lambda: peers.announce(Failure(f"error: {self._name} {KILLED}. {RESUME}")))
            within(_STORE_SECONDS, lambda: self._tell_failure(peers))

    def _connect(self) -> "Peers | None":
        from toolkit.distributed.peers import connect

        orders, timeout = self.orders, timedelta(seconds=_STORE_SECONDS)
        self._peers = self._peers or within(
            _STORE_SECONDS, lambda: connect(orders.port, orders.prefix, orders.rank, orders.size, timeout)
        )
        return self._peers

    def _say(self, message: str) -> bool:
        print(f"error: {message}", file=sys.stderr, flush=True)
        return True
