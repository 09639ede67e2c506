"""Let the launchers of a job end when one of them was killed.

Once its workers have succeeded, each launcher waits five minutes for all the others, and the first holds the job's
port meanwhile. Under a static rendezvous that barrier is in the store which the workers share, under torch's own keys.
"""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from toolkit.distributed.launcher import launcher

GRACE_SECONDS = 10.0  # From the end of a node's workers until its launcher is at the barrier.
_AT_BARRIER = "agent/terminal_state/num_members"
_BARRIER_IS_OPEN = "agent/terminal_state/last_member"
_KILLED = "launchers-killed"


class ExitBarrier:
    def __init__(self, launchers_store: dist.Store, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._store = dist.PrefixStore(f"{os.environ.get('TORCHELASTIC_RUN_ID')}/torchelastic", launchers_store)
        self._ended = f"workers-ended-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self._other_nodes = int(os.environ.get("GROUP_WORLD_SIZE", "1")) - 1
        self._pid, self._parent = os.getpid(), os.getppid()

    def leave(self) -> None:
        """Each rank calls it as its process exits."""
        if not self._other_nodes or os.getpid() != self._pid:
            return
        leads_node, is_orphan = os.environ.get("LOCAL_RANK") == "0", os.getppid() != self._parent
        with suppress(dist.DistError):  # The store has gone with the first launcher, and the barrier too.
            is_static = self._store.check(["role_info/0"])
            if leads_node and is_orphan:
                self._store.add(_KILLED, 1)
            self._store.add(self._ended, 1)
            if is_static and self.rank == 0:
                self._open_if_a_launcher_is_missing()
            elif not is_static and leads_node and not is_orphan:
                self._end_own_launcher_if_another_was_killed()

    def _open_if_a_launcher_is_missing(self) -> None:
        if not _comes_true(self._all_workers_have_ended):
            return
        # A launcher that was sent SIGTERM outlives its workers and then leaves, so only its absence tells.
        _comes_true(lambda: self._count(_AT_BARRIER) + self._count(_KILLED) >= self._other_nodes)
        if self._count(_AT_BARRIER) < self._other_nodes:
            self._store.set(_BARRIER_IS_OPEN, "yes")

    def _end_own_launcher_if_another_was_killed(self) -> None:
        if (parent := launcher()) and _comes_true(self._all_workers_have_ended) and self._count(_KILLED):
            os.kill(parent.pid, signal.SIGTERM)

    def _all_workers_have_ended(self) -> bool:
        return self._count(self._ended) >= self.size

    def _count(self, key: str) -> int:
        return self._store.add(key, 0)


def _comes_true(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + GRACE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
