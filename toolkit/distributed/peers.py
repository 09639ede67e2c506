"""What the ranks tell each other through the launcher's store: that they live, where they are, and why the job ends.

While all is well, a rank makes a fixed number of calls, however many ranks there are. Any call here blocks for ever
once a link is cut, so the watchdog makes them only from threads that it need not wait for.
"""

import json
import os
import socket
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from toolkit.errors import some
from toolkit.liveness import Kind

RESUME = "Run the same command again to carry on from the last checkpoint."
KILLED = "exited without an error message: it was killed, as for lack of memory, or it crashed or lost its link"
ANSWER_SECONDS = 3.0  # For a live rank to answer a roll call, or to print a failure.


class Failure(NamedTuple):
    message: str
    status: int = 1
    is_silence: bool = True
    """As opposed to an error, which the rank that met it has put into the run's status."""


@dataclass
class Report:
    host: str
    places: dict[str, str] = field(default_factory=dict)
    """Where the thread of each kind is."""
    collectives: dict[str, int] = field(default_factory=dict)
    """For each of its process groups, how many it has begun."""
    number: int = 0
    """Of the beat."""
    has_left: bool = False


class Peers:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.next_rank = (rank + 1) % size

    def beat(self, report: Report) -> None:
        self.store.set(f"beat/{self.rank}", json.dumps(asdict(report)))

    def beat_of(self, rank: int) -> Report:
        last = self.store.compare_set(f"beat/{rank}", "", "")  # Unlike `get`, it does not wait for a first one.
        return Report(**json.loads(last)) if last else Report("an unknown host")

    def count_progress(self, kind: Kind, has_moved: bool) -> int:
        """A number that rises when a thread of this kind has moved on any rank."""
        return self.store.add(f"progress/{kind}", int(has_moved))

    def is_alarmed(self) -> bool:
        """Whether the job is ending, by a roll call or a failure."""
        return self.store.check(["alarm"])

    def failure(self) -> Failure | None:
        return Failure(*json.loads(self.store.get("failure"))) if self.store.check(["failure"]) else None

    def announce(self, failure: Failure) -> Failure:
        """Returns the job's first."""
        first = self.store.compare_set("failure", "", json.dumps(failure))
        self.store.set("alarm", "yes")
        return Failure(*json.loads(first))

    def is_first_on_node(self) -> bool:
        return self.store.add(f"first on/{node()}", 1) == 1

    def wait_until_all_nodes_are_told(self, has_told: bool) -> None:
        """The store ends with the first node's launcher, which ends with the first of its ranks."""
        deadline, nodes = time.monotonic() + ANSWER_SECONDS, int(os.environ.get("GROUP_WORLD_SIZE", "1"))
        if has_told:
            self.store.add("nodes told", 1)
            self.store.set(f"told on/{node()}", "yes")
        while not self.store.check([f"told on/{node()}"]):
            time.sleep(0.05)
        while self.store.add("nodes told", 0) < nodes and time.monotonic() < deadline:
            time.sleep(0.05)

    def begin_roll_call(self) -> bool:
        """True on the one rank that is to `call_roll`."""
        self.store.set("alarm", "yes")
        return self.store.add("roll calls", 1) == 1

    def answer(self, report: Report) -> None:
        self.store.set(f"answer/{self.rank}", json.dumps(asdict(report)))
        self.store.add("answers", 1)

    def call_roll(self) -> tuple[dict[int, Report], dict[int, Report]]:
        """The reports of the ranks that answer, and the last beats of those that do not."""
        deadline = time.monotonic() + ANSWER_SECONDS
        while self.store.add("answers", 0) < self.size and time.monotonic() < deadline:
            time.sleep(0.05)
        present, absent = {}, {}
        for rank in range(self.size):
            if self.store.check([f"answer/{rank}"]):
                present[rank] = Report(**json.loads(self.store.get(f"answer/{rank}")))
            else:
                absent[rank] = self.beat_of(rank)
        return present, absent


_own_stores: list[dist.TCPStore] = []


def choose_port(in_launcher: bool) -> int:
    """On the main process: that of the launcher's store, which outlives every rank, or else of one in this process."""
    if in_launcher:
        return int(os.environ["MASTER_PORT"])
    _own_stores.append(dist.TCPStore(os.environ["MASTER_ADDR"], 0, is_master=True, wait_for_workers=False))
    return _own_stores[-1].port


def connect(port: int, prefix: str, rank: int, size: int, timeout: timedelta) -> Peers:
    """On a connection of its own to the first node."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], port, is_master=False, timeout=timeout)
    return Peers(dist.PrefixStore(prefix, store), rank, size)


def node() -> str:
    return os.environ.get("GROUP_RANK", socket.gethostname())


def waited_for(reports: Mapping[int, Report], only_groups: set[str] | None = None) -> list[int]:
    """The ranks that have not begun a collective which others have, and that wait for nobody themselves."""
    members: dict[str, dict[int, int]] = {}
    for rank, report in reports.items():
        for group, count in report.collectives.items():
            if only_groups is None or group in only_groups:
                members.setdefault(group, {})[rank] = count
    behind, ahead = set(), set()
    for counts in members.values():
        fewest, most = min(counts.values()), max(counts.values())
        behind |= {rank for rank, count in counts.items() if count < most}
        ahead |= {rank for rank, count in counts.items() if count > fewest}
    return sorted(behind - ahead or behind)


def name_ranks(reports: Mapping[int, Report]) -> str:
    return some(f"rank {rank} on {report.host}" for rank, report in reports.items())
