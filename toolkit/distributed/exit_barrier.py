"""Let the launchers of a job end when one of them was killed.

Once its workers have succeeded, each launcher waits five minutes for all the others, and the first holds the job's
port meanwhile. Under a static rendezvous that barrier is in the store which the workers share, under torch's own keys.
"""

import os
import time
from contextlib import suppress

import torch.distributed as dist

GRACE_SECONDS = 10.0  # From the end of a node's workers until its launcher is at the barrier.
_AT_BARRIER = "agent/terminal_state/num_members"
_BARRIER_IS_OPEN = "agent/terminal_state/last_member"


class ExitBarrier:
    def __init__(self, launchers_store: dist.Store, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._store = dist.PrefixStore(f"{os.environ.get('TORCHELASTIC_RUN_ID')}/torchelastic", launchers_store)
        self._attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._other_nodes = int(os.environ.get("GROUP_WORLD_SIZE", "1")) - 1
        self._pid, self._launcher = os.getpid(), os.getppid()
        self._is_in_reach = self._other_nodes > 0 and self._store.check(["role_info/0"])

    def leave(self) -> None:
        """Each rank calls it as its process exits."""
        if not self._is_in_reach or os.getpid() != self._pid:
            return
        with suppress(dist.DistError):  # The store has gone with the first launcher, and the barrier too.
            if os.getppid() != self._launcher and os.environ.get("LOCAL_RANK") == "0":
                self._store.add("launchers-killed", 1)
            self._store.add(f"workers-ended-{self._attempt}", 1)
            if self.rank == 0:
                self._open_if_a_launcher_is_missing()

    def _open_if_a_launcher_is_missing(self) -> None:
        """One that was sent SIGTERM outlives its workers and then leaves, so only its absence tells."""
        deadline = time.monotonic() + GRACE_SECONDS
        while (missing := self._other_nodes - self._count(_AT_BARRIER)) > self._count("launchers-killed"):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        while missing and self._count(f"workers-ended-{self._attempt}") < self.size:
            if time.monotonic() > deadline:
                return  # Another node is still at work.
            time.sleep(0.05)
        if missing:
            self._store.set(_BARRIER_IS_OPEN, "yes")

    def _count(self, key: str) -> int:
        return self._store.add(key, 0)
