"""Write a checkpoint, while training goes on. It appears whole or not at all."""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from toolkit.checkpoint.contents import Trained, weights
from toolkit.checkpoint.pruning import Pruner, Retain
from toolkit.checkpoint.remote import Remote
from toolkit.checkpoint.save_state import save_registered
from toolkit.checkpoint.snapshot import Snapshot, Written, write_shared
from toolkit.checkpoint.store import Manifest, Store, describe_file
from toolkit.checkpoint.tensors import Staging
from toolkit.console import log
from toolkit.distributed.layout import Layout
from toolkit.distributed.pieces import local
from toolkit.errors import TrainingError
from toolkit.files import Access, make_folder, sync

MAX_FAILURES = 3  # Saves in a row that may fail before training on is pointless.


class Failure(NamedTuple):
    """Handed on as a value, since the other ranks must hear of it."""

    message: str


class Saver:
    """Every rank makes the same calls. One save is under way at a time.

    `metrics_file` is flushed before each checkpoint is committed, so that it does not fall behind one in a power cut.
    """

    def __init__(
        self, layout: Layout, trained: Trained, store: Store, remote: Remote | None, metrics_file: Path
    ) -> None:
        self.layout, self.trained, self.store, self.metrics_file = layout, trained, store, metrics_file
        self._pruner = Pruner(store, remote)
        self._thread, self._staging = ThreadPoolExecutor(1, "save"), Staging()
        self._writing: Future[Path | Failure] | None = None
        self._warming: Future[None] | None = None
        self._failures = 0

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def warm_up(self) -> None:
        """Have the memory for a save's copy made ready meanwhile."""
        if not (self._warming or self._writing):
            tensors = [tensor for module in self.trained.modules for tensor in weights(module).values()]
            tensors += [value for state in self.trained.optimizer.state.values() for value in state.values()]
            own = [local(each) for each in tensors if isinstance(each, Tensor) and self.layout.mesh.owns(each)]
            self._warming = self._thread.submit(self._staging.warm, own)

    def start(self, manifest: Manifest, state: dict[str, Any], retain: Retain, background: bool) -> None:
        """Copy the state and have it written in the `background`; or else write it now, from where it is."""
        if self._warming:
            self._warming.result()
        self._staging.release()
        taken: Snapshot | Failure
        try:
            taken = Snapshot(self.trained, state, self.layout.mesh.owns, self._staging if background else None)
            save_registered(self.layout.accelerator, self.store.draft(manifest.step))
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
            taken = Failure(str(error))
        self._writing = self._thread.submit(self._write, manifest, taken, retain)
        if not background:
            self.wait()

    def wait(self) -> None:
        """Let a write end. It needs no other rank, so it serves one that leaves the loop alone."""
        if self._writing:
            self._writing.exception()

    def finish_save(self, must_succeed: bool = False) -> Path | None:
        """Wait for the save under way, if any, and return where it is."""
        if self._writing is None:
            return None
        writing, self._writing = self._writing, None
        outcome = writing.result()
        if isinstance(outcome, Path):
            self._failures = 0
            return outcome
        self._failures += 1
        if must_succeed or self._failures >= MAX_FAILURES:
            raise TrainingError(f"{outcome.message} Make room in {self.store.root}, and run the same command again.")
        return None

    def restrict_stores(self, access: Access) -> None:
        """Keep the checkpoints, and their copies on this machine, from those who may not read the data."""

        def restrict() -> None:
            remote = self._pruner.remote
            for root in (self.store.root, remote.local_root if remote else None):
                if root:
                    make_folder(root, access)

        self.layout.world.on_main(restrict)

    def upload(self, retain: Retain) -> None:
        """Send on what the remote store lacks."""
        self._pruner.upload(retain)

    def postpone_uploads(self, is_postponed: bool) -> None:
        self._pruner.is_postponed = is_postponed

    def finish_uploads(self) -> str | None:
        """Wait for the uploads. Returns the last one's error, on every rank."""
        return self.layout.world.on_main(self._pruner.finish_uploads)

    def _write(self, manifest: Manifest, taken: Snapshot | Failure, retain: Retain) -> Path | Failure:
        """In the thread. Returns the checkpoint's folder, the same on every rank."""
        world = self.layout.world.background or self.layout.world
        draft = self.store.draft(manifest.step)
        ranks = world.gather_to_main(taken if isinstance(taken, Failure) else _write_own(taken, draft, world.rank))
        try:
            return world.on_main(lambda: self._commit(manifest, ranks, retain))
        except OSError as error:
            if world.is_main:
                shutil.rmtree(draft, ignore_errors=True)
            message = f"The checkpoint of step {manifest.step} could not be saved: {error}. Earlier ones are unharmed."
            log.error("%s", message)
            return Failure(message)

    def _commit(self, manifest: Manifest, ranks: list[Written | Failure], retain: Retain) -> Path:
        """On the main process, once all ranks have written: complete the draft, and give it its name."""
        written = []
        for each in ranks:
            if isinstance(each, Failure):
                raise OSError(each.message)
            written.append(each)
        draft = self.store.draft(manifest.step)
        files = write_shared(draft, written)
        for path in draft.iterdir():  # Objects registered with Accelerate.
            if path.name not in files:
                files[path.name] = describe_file(path)
        if self.metrics_file.exists():
            sync(self.metrics_file)
        return self._pruner.commit_and_prune(replace(manifest, files=files), retain)


def _write_own(snapshot: Snapshot, draft: Path, rank: int) -> Written | Failure:
    try:
        written = snapshot.write(draft, rank)
        generators = draft / f"random_states_{rank}.pkl"  # From `save_state`. Only its writer can flush it.
        written.files[generators.name] = describe_file(generators)
    except Exception as error:
        return Failure(str(error))
    return written
