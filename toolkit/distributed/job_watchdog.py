"""The watchdog of one rank among several.

A rank that waits for another is no fault while any rank shows progress. When none does, or one's beats stop, a roll
call finds the rank to name. One thread talks to the store, and may block there. The other only watches, so it cannot.
"""

import atexit
import os
import re
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NoReturn

import torch.distributed as dist

from toolkit import liveness
from toolkit.distributed import internals, reaper, vitals
from toolkit.distributed.peers import (
    ANSWER_SECONDS,
    KILLED,
    RESUME,
    Failure,
    Peers,
    Report,
    name_ranks,
    waited_for,
)
from toolkit.distributed.team import point_to_point
from toolkit.distributed.watchdog import ADVICE, HOOK_SECONDS, KINDS, Watchdog
from toolkit.liveness import Kind, Silence, within

LOST_PEER = re.compile(r"gloo/transport|Dist(Network|Store)Error|ncclRemoteError")
_POLL_SECONDS = 0.5  # Between looks for another rank's failure.


class JobWatchdog(Watchdog):
    """That of one rank among several. It runs for as long as the process."""

    def __init__(
        self, timeout_minutes: float, peers: Peers, first_host: str, save_groups: set[str], orders: reaper.Orders | None
    ) -> None:
        super().__init__(timeout_minutes)
        self.peers, self._first_host, self._save_groups, self._orders = peers, first_host, save_groups, orders
        self.has_begun = False
        """Whether the loop has been entered."""
        self._heard: dict[Kind, int] = {}
        self._is_next_silent, self._leaving = False, threading.Event()
        self._reaper: reaper.Reaper | None = None
        self._pid, self._launcher = os.getpid(), os.getppid()
        # The program's own code, before and after the loop. It may keep the others waiting while it works.
        self._outside = vitals.Vitals(liveness.outside(), any_work_counts=True)
        self._messenger = threading.Thread(target=self._exchange, daemon=True, name="watch-peers")

    def start(self) -> None:
        self.peers.beat(Report(socket.gethostname()))
        self._messenger.start()
        threading.Thread(target=self._watch, daemon=True, name="watchdog").start()
        atexit.register(self._leave)

    def close(self) -> None:
        """Where the process goes on to join another job."""
        self._leave()
        if self._reaper:
            self._reaper.end()

    def _leave(self) -> None:
        """A thread that returns from the store while Python shuts down aborts the process."""
        if os.getpid() == self._pid:
            self._leaving.set()
            if self._reaper:
                self._reaper.beat(reaper.EXITING)
            self._messenger.join(3 * ANSWER_SECONDS)

    @contextmanager
    def _running(self) -> Iterator[None]:
        if self._orders and not self._reaper:
            self._reaper = reaper.Reaper(replace(self._orders, seconds=self.seconds))
        self.has_begun = True
        try:
            yield
        except Exception as error:
            if LOST_PEER.search(repr(error)):
                _ignore_sigterm()
            raise
        finally:
            if self._reaper:
                self._reaper.beat(reaper.OUTSIDE)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The other ranks wait for this one, so the body of a loop over `steps()` is watched as a hook is."""
        yield

    def _sign(self, kind: Kind) -> object:
        return self._moves[kind], self._heard.get(kind)

    def _watch(self) -> None:
        looked = 0.0
        while not self._leaving.wait(min(self.period, _POLL_SECONDS)):  # The period changes with the Trainer's config.
            if time.monotonic() - looked < self.period:
                continue
            looked = time.monotonic()
            if self._reaper:
                self._reaper.beat(reaper.IN_LOOP if self._is_watching else reaper.OUTSIDE)
            if vitals.is_stopped(self._launcher):  # Ctrl-Z stops only the launcher, and with it the store.
                self._moves.update(KINDS)
            if not self._is_watching and self._outside.has_moved():
                self._moves["loop"] += 1
            kind = self._stalled(any_work_counts=False)
            if kind or self._is_next_silent:
                self._end_after_roll_call(kind or "loop")

    def _exchange(self) -> None:
        """The thread that talks to the store."""
        peers, sent, silence, beats, beaten = self.peers, Counter[Kind](), Silence(), 0, 0.0
        with suppress(dist.DistError):  # The ranks may still save and stop without the first node's launcher.
            while True:
                if time.monotonic() - beaten >= self.period:
                    beats, beaten, moves = beats + 1, time.monotonic(), self._moves.copy()
                    peers.beat(Report(socket.gethostname(), self._places(), number=beats))
                    self._heard = {kind: peers.count_progress(kind, moves[kind] != sent[kind]) for kind in KINDS}
                    sent, next_beat = moves, peers.beat_of(peers.next_rank)
                    is_due = not next_beat.has_left and (self._is_watching or bool(next_beat.places))
                    silent = silence.seconds(next_beat.number if is_due else -beats, self.period)
                    self._is_next_silent = silent > self.seconds
                if peers.is_alarmed():
                    self._answer_and_end()
                if self._leaving.wait(min(self.period, _POLL_SECONDS)):
                    peers.beat(Report(socket.gethostname(), has_left=True))
                    return

    def _answer_and_end(self) -> NoReturn:
        places = {"loop": vitals.where(self._outside.activity), **self._places()}
        deadline, failure = time.monotonic() + 3 * ANSWER_SECONDS, None
        with suppress(dist.DistError):
            self.peers.answer(Report(socket.gethostname(), places, self._collectives()))
            while not (failure := self.peers.failure()) and time.monotonic() < deadline:
                time.sleep(0.1)
        if failure and not failure.is_silence:
            time.sleep(1)  # Its own error, if it meets one, still reaches this rank's log file.
        self._end(failure)

    def _collectives(self) -> dict[str, int]:
        """Among a pipeline's stages, counts tell nothing. There a rank is ahead if it waits, and otherwise behind."""
        counts = internals.collectives_begun()
        waits = vitals.waits_for_a_rank(self._outside.activity)
        return counts | dict.fromkeys(counts.keys() & point_to_point, int(waits))

    def fail(self, message: str, status: int) -> NoReturn:
        """End the job for this rank's error. Only the job's first failure is printed."""
        own = Failure(f"[{socket.gethostname()}, rank {self.peers.rank}] {message}", status, is_silence=False)
        _ignore_sigterm()
        if LOST_PEER.search(message):
            self._end_after_roll_call("loop", own)
        self._end(within(ANSWER_SECONDS, lambda: self.peers.announce(own)), own)

    def _end_after_roll_call(self, kind: Kind, lost: Failure | None = None) -> NoReturn:
        """`lost` is this rank's error from a broken connection."""

        def call_roll() -> Failure:
            if self.peers.begin_roll_call():
                return self.peers.announce(self._diagnose(kind, lost, *self.peers.call_roll()))
            while not (failure := self.peers.failure()):
                time.sleep(0.1)
            return failure

        self._end(within(3 * ANSWER_SECONDS, call_roll))

    def _diagnose(
        self, kind: Kind, lost: Failure | None, present: dict[int, Report], absent: dict[int, Report]
    ) -> Failure:
        if absent:
            place = next(iter(absent.values())).places.get("loop")
            seen = f" It was last seen {place}." if place else ""
            if all(report.has_left for report in absent.values()):
                what = "exited while the other ranks needed it. To stop from one rank, call trainer.stop()"
            elif lost:
                what = KILLED
            else:
                what = f"was silent {self._for_how_long()}: it is stopped or frozen, or its host or link is down"
            return Failure(f"error: {name_ranks(absent)} {what}.{seen} {RESUME}")
        if lost:
            return lost
        groups = self._save_groups if kind == "save" else None  # The loop may be going on, with its counts in flux.
        if stuck := {rank: present[rank] for rank in waited_for(present, groups)}:
            what = f"{name_ranks(stuck)} made no progress {self._for_how_long()}, while the others waited."
        else:
            stuck = present
            what = f"No rank made progress {self._for_how_long()}, and none is behind: {name_ranks(stuck)}."
        rank, report = next(iter(stuck.items()))
        who = "It" if len(stuck) == 1 else f"Rank {rank}"
        return Failure(f"error: {what} {who} was {report.places.get(kind) or report.places['loop']}. {ADVICE}")

    def _end(self, agreed: Failure | None, own: Failure | None = None) -> NoReturn:
        """Without an `agreed` failure, the store is out of reach."""
        self._ending.acquire()  # For good: a second thread stays here.
        if self._reaper:
            self._reaper.beat(reaper.EXITING)
        if agreed is None:
            self._tell(failure := own or Failure(f"error: {self._describe_lost_store()} {RESUME}"))
            self._exit(failure)
        tells = within(1, self.peers.is_first_on_node) is not False
        if tells:
            self._tell(agreed)
        within(HOOK_SECONDS + 1, lambda: self.peers.wait_until_all_nodes_are_told(tells))
        self._note(agreed)  # Again, since this rank's loop may have gone on meanwhile, and written a note of its own.
        self._exit(agreed)

    def _describe_lost_store(self) -> str:
        return (
            f"rank {self.peers.rank} on {socket.gethostname()} has lost contact with rank 0 on {self._first_host}, "
            "whose launcher does not answer. That node is down, or the link between the two is."
        )


def _ignore_sigterm() -> None:
    """A launcher sends it to the other ranks once one has ended, and this one has yet to say why."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
