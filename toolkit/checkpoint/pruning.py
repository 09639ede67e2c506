"""Add each new checkpoint to the local store, and remove those that the run no longer needs."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from toolkit.checkpoint.retention import Surplus
from toolkit.checkpoint.store import Manifest, Store
from toolkit.console import log
from toolkit.side_channels import SideChannel, cause_of

Retain = Callable[[list[Manifest]], Surplus]
"""Says which of a store's checkpoints may go."""


class Pruner:
    """For the main process. It reads the store once, so a save opens no checkpoint but those that it prunes."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.lock = threading.RLock()
        """The uploader holds it to read the fields below, so that it never judges new checkpoints by an old rule."""
        self.kept: dict[int, Manifest] = {}
        self.retain: Retain = lambda manifests: Surplus([], [])
        self.returns: Sequence[int] = ()
        """The step that each rollback went back to."""
        self.spared: int | None = None
        """The step that is being uploaded."""
        self._unwanted: dict[int, Manifest] = {}
        self._channel = SideChannel("Pruning", "checkpoint", "The new checkpoint is safe, and the old ones stay.")

    def stand_at(self, step: int, returns: Sequence[int], retain: Retain) -> None:
        """As a launch begins, and after a rollback. What rollbacks have abandoned is removed."""
        with self.lock:
            manifests = self.store.manifests()
            self.retain, self.returns = retain, returns
            self._unwanted = {each.step: each for each in manifests if each.is_abandoned(returns)}
            # A later one is damaged and could not be set aside. It must not count as the newest.
            self.kept = {each.step: each for each in manifests if each.step <= step and each.step not in self._unwanted}
            self._clear([])

    def commit_and_prune(self, manifest: Manifest, retain: Retain) -> Path:
        """Commit a finished draft, and prune by the new rule."""
        with self.lock:
            if unwanted := self._unwanted.get(manifest.step):
                self.store.remove(unwanted)
                del self._unwanted[manifest.step]
            path = self.store.commit(manifest)
            self.kept[manifest.step], self.retain = manifest, retain
        log.debug("Saved %s.", path)
        self.prune()
        return path

    def prune(self) -> None:
        with self.lock:
            surplus = self.retain(list(self.kept.values()))
            for manifest in surplus.remove:
                if manifest.step != self.spared:
                    self._unwanted[manifest.step] = self.kept.pop(manifest.step)
            self._clear([manifest for manifest in surplus.strip if manifest.step != self.spared])

    def _clear(self, to_strip: Sequence[Manifest]) -> None:
        """One that cannot be pruned does not hold up the others, and is tried again with the next save."""
        jobs = [(self._remove, each) for each in self._unwanted.values()] + [(self._strip, each) for each in to_strip]
        errors = []
        for action, manifest in jobs:
            try:
                action(manifest)
            except OSError as error:
                errors.append(error)
        self._channel.waiting = len(errors)
        if errors:
            self._channel.failed(cause_of(errors[0]))
        elif jobs:
            self._channel.worked()

    def _remove(self, manifest: Manifest) -> None:
        self.store.remove(manifest)
        del self._unwanted[manifest.step]

    def _strip(self, manifest: Manifest) -> None:
        try:
            self.store.strip(manifest)
            self.kept[manifest.step] = manifest.without_optimizer()
        except FileNotFoundError:  # The user has moved it away.
            del self.kept[manifest.step]
