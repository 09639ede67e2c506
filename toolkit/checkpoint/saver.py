"""Write a checkpoint, while training goes on. It appears whole or not at all."""

import shutil
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from toolkit import liveness
from toolkit.access import Access, make_folder
from toolkit.checkpoint.ancestry import Ancestry
from toolkit.checkpoint.contents import Trained
from toolkit.checkpoint.pruning import Pruner, Retain
from toolkit.checkpoint.remote import Remote
from toolkit.checkpoint.save_state import save_registered
from toolkit.checkpoint.snapshot import Snapshot, Written, write_shared
from toolkit.checkpoint.staging import Staging
from toolkit.checkpoint.store import Manifest, Store, describe_file
from toolkit.checkpoint.uploader import Uploader
from toolkit.checkpoint.writers import Writer
from toolkit.devices import synchronize
from toolkit.disks import DiskFault, disk_fault, explaining_disk
from toolkit.distributed.layout import Layout
from toolkit.errors import TrainingError
from toolkit.files import sync
from toolkit.side_channels import cause_of


class _Fatal(NamedTuple):
    """An error that is no disk's. Like a disk's, it is handed on as a value, since the other ranks must hear of it."""

    cause: str


class Saver:
    """Every rank makes the same calls. One save is under way at a time.

    `metrics_file` is flushed before each checkpoint is committed, so that it does not fall behind one in a power cut.
    """

    def __init__(
        self, layout: Layout, trained: Trained, store: Store, remote: Remote | None, metrics_file: Path
    ) -> None:
        self.layout, self.trained, self.store, self.metrics_file = layout, trained, store, metrics_file
        self._pruner, self._writer = Pruner(store), Writer.among_replicas(layout.mesh)
        self._ancestry = remote.ancestry if remote else Ancestry(store)
        self._uploader = Uploader(remote, self._pruner) if remote else None
        self._thread, self._staging = ThreadPoolExecutor(1, "save"), Staging()
        self._writing: Future[Path | DiskFault] | None = None
        self._warming: Future[None] | None = None

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def warm_up(self) -> None:
        """Have the memory for a save's copy made ready meanwhile."""
        if not (self._warming or self._writing):
            self._warming = self._thread.submit(self._staging.warm, Snapshot(self.trained, {}, self._writer).tensors)

    def start(self, manifest: Manifest, state: dict[str, Any], retain: Retain, background: bool) -> None:
        """Copy the state and have it written in the `background`; or else write it now, from where it is.

        Either way, the state may change once this returns. `finish_save` waits until it is safe on the disk.
        """
        if self._warming:
            self._warming.result()
        snapshot = Snapshot(self.trained, state, self._writer)
        if background:
            snapshot.copy_to(self._staging)
        else:
            self.free_staging()
            synchronize(self.layout.device)  # The thread does not read on this one's stream.
        taken: Snapshot | DiskFault = snapshot
        try:
            save_registered(self.layout.accelerator, self.store.draft(manifest.step))
        except Exception as error:
            if not (fault := disk_fault(error, self.store.root)):
                raise
            taken = fault
        self._writing = self._thread.submit(self._write, manifest, taken, retain)
        if not background:
            is_read = snapshot.is_read
            self._writing.add_done_callback(lambda writing: is_read.set())  # It may fail before it has read all.
            is_read.wait()

    def wait(self) -> None:
        """Let a write end. It needs no other rank, so it serves one that leaves the loop alone."""
        if self._writing:
            self._writing.exception()

    def free_staging(self) -> None:
        """Give back the memory of the copy. No write may be under way."""
        warming, self._warming = self._warming, None
        if warming:
            warming.exception()
        self._staging.free()

    def finish_save(self) -> Path | DiskFault | None:
        """Wait for the save under way, if any. Returns where it is, or why it failed."""
        writing, self._writing = self._writing, None
        return writing.result() if writing else None

    def restrict_stores(self, access: Access) -> None:
        """Keep the checkpoints, and their copies on this machine, from those who may not read the data."""

        def restrict() -> None:
            if self._uploader:
                self._uploader.remote.access = access
            with explaining_disk(f"{self.store.root} could not be made", self.store.root.parent):
                make_folder(self.store.root, access)

        self.layout.world.on_main(restrict)

    def stand_at(self, step: int, returns: Sequence[int], retain: Retain) -> None:
        """As a launch begins, and after a rollback: drop what is abandoned, and send on what the remote store lacks."""

        def stand() -> None:
            self._ancestry.read()
            self._pruner.stand_at(step, returns, retain)
            if self._uploader:
                self._uploader.begin()
                self._uploader.wake()

        self.layout.world.on_main(stand)

    def postpone_uploads(self) -> None:
        if self._uploader:
            self._uploader.stop()

    def stop_retrying_uploads(self) -> None:
        if self._uploader:
            self._uploader.stop_retrying()

    def finish_uploads(self) -> str | None:
        """Wait for the uploads. Returns why they failed, on every rank."""
        return self.layout.world.on_main(lambda: self._uploader.finish() if self._uploader else None)

    def _write(self, manifest: Manifest, taken: Snapshot | DiskFault, retain: Retain) -> Path | DiskFault:
        """In the thread. Returns the same on every rank."""
        world = self.layout.world.background or self.layout.world
        with liveness.watched("save"):
            own = taken if isinstance(taken, DiskFault) else self._write_own(taken, manifest.step, world.rank)
            ranks = world.gather_to_main(own)
            outcome = world.on_main(lambda: self._commit(manifest, ranks, retain))
            if world.is_main and not isinstance(outcome, Path):
                shutil.rmtree(self.store.draft(manifest.step), ignore_errors=True)
        if isinstance(outcome, _Fatal):
            raise TrainingError(f"The checkpoint of step {manifest.step} could not be made: {outcome.cause}.")
        return outcome

    def _write_own(self, snapshot: Snapshot, step: int, rank: int) -> Written | DiskFault | _Fatal:
        draft = self.store.draft(step)
        try:
            written = snapshot.write(draft, rank)
            generators = draft / f"random_states_{rank}.pkl"  # From `save_state`. Only its writer can flush it.
            written.files[generators.name] = describe_file(generators)
        except Exception as error:
            return disk_fault(error, self.store.root) or _Fatal(cause_of(error))
        return written

    def _commit(
        self, manifest: Manifest, ranks: list[Written | DiskFault | _Fatal], retain: Retain
    ) -> Path | DiskFault | _Fatal:
        """On the main process, once all ranks have written: complete the draft, and give it its name."""
        if failures := [each for each in ranks if not isinstance(each, Written)]:
            return max(failures, key=lambda each: isinstance(each, _Fatal))
        draft = self.store.draft(manifest.step)
        with suppress(OSError):  # A log's trouble is not the checkpoint's.
            sync(self.metrics_file)
        try:
            files = write_shared(draft, [each for each in ranks if isinstance(each, Written)])
            for path in draft.iterdir():  # Objects registered with Accelerate.
                if path.name not in files:
                    files[path.name] = describe_file(path)
            manifest = replace(manifest, files=files, ancestry=self._ancestry.count_save())
            path = self._pruner.commit_and_prune(manifest, retain)
        except TrainingError as error:
            return _Fatal(str(error))
        except OSError as error:
            return disk_fault(error, self.store.root) or _Fatal(cause_of(error))
        if self._uploader:
            self._uploader.wake()
        return path
