"""Add each new checkpoint to the store, prune it, and mirror it to the remote one in the background."""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from toolkit.checkpoint.remote import Remote
from toolkit.checkpoint.retention import Surplus
from toolkit.checkpoint.store import Manifest, Store
from toolkit.console import log
from toolkit.errors import TrainingError

Retain = Callable[[list[Manifest]], Surplus]
"""Says which of a store's checkpoints may go."""


class Pruner:
    """For the main process. Pruning and uploading are one job, since neither may act on what the other is using."""

    def __init__(self, store: Store, remote: Remote | None) -> None:
        self.store, self.remote = store, remote
        self.is_postponed = False
        """While it is set, no upload begins, and nothing waits for one that is under way: not even Python's exit."""
        self._lock = threading.Lock()
        self._retain: Retain = lambda manifests: Surplus([], [])
        self._upload: Future[str | None] | None = None
        self._uploading: int | None = None
        if remote:
            atexit.register(self.finish_uploads)  # A program that fails, or breaks out of the loop, waits too.

    def commit_and_prune(self, manifest: Manifest, retain: Retain) -> Path:
        """Commit a finished draft, prune by the new rule, and start the upload."""
        with self._lock:  # The uploader must never judge the new set of checkpoints by the old rule.
            path = self.store.commit(manifest)
            self._retain = retain
        log.debug("Saved %s.", path)
        self._prune()
        self.upload(retain)
        return path

    def upload(self, retain: Retain) -> None:
        if self.remote and not self.is_postponed:
            self._retain = retain
            earlier, self._upload = self._upload, Future()
            arguments = (self.remote, earlier, self._upload)
            threading.Thread(target=self._mirror_in_turn, args=arguments, daemon=True, name="upload").start()

    def finish_uploads(self) -> str | None:
        """Wait for them. Returns the last one's error."""
        if self.is_postponed:
            return None
        upload, self._upload = self._upload, None
        return upload.result() if upload else None

    def _mirror_in_turn(self, remote: Remote, earlier: Future[str | None] | None, own: Future[str | None]) -> None:
        if earlier:
            earlier.exception()
        try:
            own.set_result(self._mirror(remote))
        except BaseException as error:
            own.set_exception(error)

    def _prune(self) -> None:
        with self._lock:
            surplus = self._retain(self.store.manifests())
            for action, manifests in ((self.store.remove, surplus.remove), (self.store.strip, surplus.strip)):
                for manifest in manifests:
                    try:
                        if manifest.step != self._uploading:
                            action(manifest)
                    except OSError as error:  # The new checkpoint is safe all the same.
                        log.warning("%s could not be pruned: %s", manifest.name, error)

    def _mirror(self, remote: Remote) -> str | None:
        """Upload what is missing, newest first. One that is pruned before its turn is never sent."""
        try:
            there = remote.manifests()
            while True:
                if self.is_postponed:
                    return None
                with self._lock:
                    missing = [manifest for manifest in self.store.manifests() if manifest not in there]
                    retain = self._retain
                    self._uploading = missing[-1].step if missing else None
                if not missing:
                    break
                newest = missing[-1]
                remote.upload(newest)
                there = [manifest for manifest in there if manifest.step != newest.step] + [newest]
            remote.prune(retain(there))
        except (TrainingError, OSError) as error:
            log.error("The upload failed, and will be tried again with the next checkpoint: %s", error)
            return str(error)
        finally:
            self._uploading = None
            self._prune()  # What was spared while it was being sent.
        return None
