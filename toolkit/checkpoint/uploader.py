"""Keep the remote store like the local one, from one thread that training never waits for."""

import atexit
import threading
import time
from functools import partial

from toolkit import liveness
from toolkit.checkpoint import client
from toolkit.checkpoint.client import StoreError
from toolkit.checkpoint.pruning import Pruner
from toolkit.checkpoint.remote import Listing, Outdated, Remote
from toolkit.checkpoint.store import Damaged, Manifest
from toolkit.console import log
from toolkit.errors import TrainingError, UsageError
from toolkit.side_channels import SideChannel, cause_of


class _Superseded(Exception):
    """The checkpoint that is being sent is no longer wanted."""


class Uploader:
    """There is no queue. Each try sends what the store lacks by then, newest first."""

    def __init__(self, remote: Remote, pruner: Pruner) -> None:
        self.remote, self.pruner, self.channel = remote, pruner, remote.channel
        self._pruning = SideChannel("Pruning the upload", "checkpoint", "Uploads go on, and the old checkpoints stay.")
        self._changed = threading.Condition()
        self._is_running = self._has_work = self._is_stopped = False
        self._retries = True
        self._ignores_pause = False
        self._must_list = self._has_tidied = False
        self._damaged: dict[int, tuple[Manifest, str]] = {}

    def begin(self) -> None:
        self.remote.stop_following()
        with self._changed:
            self._must_list |= not self._retries  # Another process may have run since the loop was left.
            self._is_stopped, self._retries = False, True

    def wake(self, now: bool = False) -> None:
        """There may be something to send. `now` cuts short the pause after a failure."""
        with self._changed:
            self._has_work = True
            self._ignores_pause |= now
            self._changed.notify_all()
            if not (self._is_running or self._is_stopped):
                self._is_running = True
                atexit.register(self._at_exit)
                threading.Thread(target=self._run, daemon=True, name="upload").start()
        if self.channel.is_failing:
            self._count_waiting()

    def stop(self) -> None:
        """Nothing more is sent, and nothing waits for the thread: not even Python's exit."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def stop_retrying(self) -> None:
        """The loop has been left. What is under way goes on for as long as it succeeds."""
        with self._changed:
            self._retries = False
            self._changed.notify_all()

    def finish(self) -> str | None:
        """Wait for as long as the upload gets further. Returns why it failed, if it did."""
        if self._is_stopped:
            return None
        self.stop_retrying()
        pauses, sent, since = iter(client.PAUSES), self.remote.parts_sent, time.monotonic()
        while True:
            self.wake(now=True)
            has_ended = self._wait(client.SILENCE)
            if not has_ended:
                self.stop()
            if self._is_up_to_date():
                return self._damage_of_newest()
            if not has_ended:
                self._failed(f"{self.remote.url} did not answer for {client.SILENCE:g} s")
                return self.channel.cause
            if self.remote.parts_sent > sent:
                pauses, sent, since = iter(client.PAUSES), self.remote.parts_sent, time.monotonic()
            pause = next(pauses, None)
            if pause is None or time.monotonic() - since > client.SILENCE:
                return self.channel.cause
            with liveness.no_timeout():
                time.sleep(pause)

    def _wait(self, silence: float) -> bool:
        """For the thread to end. False if the store has been silent for so many seconds."""
        began = time.monotonic()
        with liveness.no_timeout():
            while True:
                limit = min(silence, client.PATIENCE) if self._is_up_to_date() else silence  # Only pruning is left.
                with self._changed:
                    if self._changed.wait_for(lambda: not self._is_running, min(1.0, limit / 4)):
                        return True
                if time.monotonic() - max(began, self.remote.client.last_activity) > limit:
                    return False

    def _at_exit(self) -> None:
        """A program that fails, or breaks out of the loop, waits for a store that works."""
        self.stop_retrying()
        if not (self._is_stopped or self.channel.is_failing):
            self._wait(client.PATIENCE)

    def _is_up_to_date(self) -> bool:
        listing = self.remote.listing
        return listing is not None and not self._due(listing) and not self._abandoned(listing)

    def _abandoned(self, listing: Listing) -> list[Manifest]:
        return [each for each in list(listing.whole.values()) if each.is_abandoned(self.pruner.returns)]

    def _damage_of_newest(self) -> str | None:
        newest = self.pruner.kept.get(max(self.pruner.kept, default=0))
        if newest and self._is_damaged(newest):
            return f"{newest.name} is damaged on this disk ({self._damaged[newest.step][1]})"
        return None

    # In the thread

    def _run(self) -> None:
        while self._wait_for_turn():
            try:
                self._mirror()
            except Outdated:
                self._has_work = self._must_list = self._ignores_pause = True
            except Exception as error:
                self._has_work = self._must_list = True  # A call that failed may still have had its effect.
                is_ours = isinstance(error, TrainingError | UsageError)
                if not self._is_stopped:
                    self._failed(str(error).rstrip(".") if is_ours else cause_of(error))

    def _wait_for_turn(self) -> bool:
        with self._changed:
            while self._has_work and not self._is_stopped:
                is_due = self._retries and not self.channel.seconds_left
                if is_due or self._ignores_pause or not self.channel.is_failing:
                    self._has_work = self._ignores_pause = False
                    return True
                if not self._retries:
                    break
                self._changed.wait(self.channel.seconds_left)
            self._is_running = False
            atexit.unregister(self._at_exit)
            self._changed.notify_all()
            return False

    def _failed(self, cause: str) -> None:
        self._count_waiting()
        self.channel.failed(cause)

    def _count_waiting(self) -> None:
        sent = self.remote.listing.whole if self.remote.listing else {}
        with self.pruner.lock:
            self.channel.waiting = sum(sent.get(step) != each for step, each in self.pruner.kept.items())

    def _mirror(self) -> None:
        remote = self.remote
        listing = remote.listing
        if self._must_list or not listing:
            listing, self._must_list = remote.list(), False
            remote.use(listing)
        if not remote.is_checked:
            remote.check()
        if not self._has_tidied:
            remote.drop_unfinished_files()
            self._has_tidied = True
        while not self._is_stopped:
            for manifest in self._abandoned(listing):
                remote.remove(manifest.step, listing)
            due = self._due(listing)
            for manifest in due:
                self._upload(manifest, listing)
            self._prune(listing)
            if not due:
                self.channel.waiting = 0
                self.channel.worked()
                return

    def _due(self, listing: Listing) -> list[Manifest]:
        """The newest that the store lacks, and the best that goes with it."""
        with self.pruner.lock:
            kept = self.pruner.kept.values()
            lacking = {m.step: m for m in kept if listing.whole.get(m.step) != m and not self._is_damaged(m)}
        if not lacking:
            return []
        newest = lacking.pop(max(lacking))
        return [newest, *(each for each in lacking.values() if each.step == newest.best_step)]

    def _is_damaged(self, manifest: Manifest) -> bool:
        return manifest.step in self._damaged and self._damaged[manifest.step][0] is manifest

    def _upload(self, manifest: Manifest, listing: Listing) -> None:
        def is_wanted() -> bool:
            return self.pruner.kept.get(manifest.step) == manifest and not self._is_stopped

        def go_on() -> None:
            if not is_wanted():
                raise _Superseded

        try:
            with self.pruner.lock:
                go_on()
                self.pruner.spared = manifest.step
            self.remote.upload(manifest, listing, go_on)
            self.channel.worked()
        except _Superseded:
            pass
        except (Damaged, FileNotFoundError) as error:
            problem = str(error) if isinstance(error, Damaged) else "a file is missing"
            with self.pruner.lock:
                if is_wanted():  # Or a rollback has removed it meanwhile.
                    self._damaged[manifest.step] = manifest, problem
                    log.warning("%s is damaged (%s), so it is not uploaded.", manifest.name, problem)
        finally:
            self.pruner.spared = None
            if not self._is_stopped:
                self.pruner.prune()  # What was spared while it was being sent.

    def _prune(self, listing: Listing) -> None:
        """By the same rule. Checkpoints beyond this disk's newest stay, until the run has passed them."""
        with self.pruner.lock:
            kept, retain = dict(self.pruner.kept), self.pruner.retain
        newest = max(kept, default=-1)
        own = [each for each in list(listing.whole.values()) if each.step <= newest]
        if not own or self._is_stopped:
            return
        surplus, last = retain(own), max(each.step for each in own)
        steps = {each.step for each in surplus.remove} | (listing.folders - listing.whole.keys())
        jobs = [partial(self.remote.remove, step, listing) for step in sorted(steps - kept.keys()) if step < last]
        jobs += [partial(self.remote.strip, each, listing) for each in surplus.strip if kept.get(each.step) != each]
        self._pruning.waiting = len(jobs)
        if not jobs or self._pruning.seconds_left:
            return
        try:
            for job in jobs:
                job()
                self._pruning.waiting -= 1
        except StoreError as error:
            self._pruning.failed(str(error))
        else:
            self._pruning.worked()
