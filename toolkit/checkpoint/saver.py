"""Save through `save_state`, write in the background, prune, and upload."""

import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import Tensor

from toolkit.checkpoint.contents import Snapshot, weights
from toolkit.checkpoint.remote import Remote
from toolkit.checkpoint.retention import CheckpointConfig, Surplus
from toolkit.checkpoint.store import Manifest, describe_file
from toolkit.checkpoint.tensors import Staging
from toolkit.console import log
from toolkit.core.engine import Engine
from toolkit.distributed.pieces import local
from toolkit.errors import TrainingError
from toolkit.files import sync
from toolkit.runtime.folder import RunFolder

MAX_FAILURES = 3  # Saves in a row that may fail before training on is pointless.

Retain = Callable[[list[Manifest]], Surplus]


@contextmanager
def through_hook(accelerator: Accelerator, register: Callable[..., Any], hook: Callable[..., None]) -> Iterator[None]:
    """Let `hook` stand in for Accelerate's handling of model and optimizer, which blocks and differs by layout."""
    shown = accelerator._models, accelerator._optimizers, accelerator.scaler
    accelerator._models, accelerator._optimizers, accelerator.scaler = [], [], None
    handle = register(hook)
    try:
        yield
    finally:
        handle.remove()
        accelerator._models, accelerator._optimizers, accelerator.scaler = shown


class Saver:
    """Every rank makes the same calls. One save is under way at a time."""

    def __init__(self, engine: Engine, folder: RunFolder, config: CheckpointConfig) -> None:
        self.engine, self.folder, self.config = engine, folder, config
        self.store, self.world = folder.store, engine.layout.world
        self.remote = Remote(config.upload, self.store) if config.upload and self.world.is_main else None
        self._writer, self._uploader = ThreadPoolExecutor(1, "save"), ThreadPoolExecutor(1, "upload")
        self._writing: Future[Path | str] | None = None
        self._upload: Future[str | None] | None = None
        self._uploading: int | None = None
        self._pruning = threading.Lock()
        self._retain: Retain = lambda manifests: Surplus([], [])
        self._failures = 0
        self._staging = Staging()
        self._warming: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def expect(self) -> None:
        """A save is near: have the memory for its copy made ready meanwhile."""
        if self.config.background and not (self._warming or self._writing):
            states = (value for state in self.engine.optimizer.state.values() for value in state.values())
            tensors = [each for each in (*weights(self.engine.model).values(), *states) if isinstance(each, Tensor)]
            self._warming = self._writer.submit(
                self._staging.warm, [local(t) for t in tensors if self.engine.layout.owns(t)]
            )

    def start(self, manifest: Manifest, state: dict[str, Any], retain: Retain, wait: bool) -> None:
        """Copy the state and have it written; or `wait` for it to be written from where it is."""
        engine, accelerator, draft = self.engine, self.engine.accelerator, self.store.draft(manifest.step)
        background = self.config.background and not wait
        staging = self._staging if background else None
        if self._warming:
            self._warming.result()
        self._staging.release()
        taken: list[Snapshot] = []
        problem = None

        def take(*_: Any) -> None:
            taken.append(Snapshot(engine.model, engine.optimizer, state, engine.layout.owns, staging))

        try:
            with through_hook(accelerator, accelerator.register_save_state_pre_hook, take):
                accelerator.save_state(str(draft))
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
            problem = str(error)
        self._writing = self._writer.submit(self._write, manifest, taken, problem, retain)
        if not background:
            self._writing.exception()

    def collect(self, must_succeed: bool = False) -> Path | None:
        """Wait for the save under way, if any, and return where it is."""
        writing, self._writing = self._writing, None
        outcome = writing.result() if writing else None
        if not isinstance(outcome, str):
            self._failures = 0 if outcome else self._failures
            return outcome
        self._failures += 1
        if must_succeed or self._failures >= MAX_FAILURES:
            raise TrainingError(f"{outcome} Make room in {self.store.root}, and run the same command again.")
        return None

    def _write(self, manifest: Manifest, taken: list[Snapshot], problem: str | None, retain: Retain) -> Path | str:
        """Returns the checkpoint's folder, or why there is none: the same on every rank."""
        world, draft = self.world.background or self.world, self.store.draft(manifest.step)
        files = {}
        try:
            if problem is None:
                written = taken.pop().write(draft, world.rank) + list(draft.glob(f"random_states_{world.rank}.pkl"))
                files = {path.name: describe_file(path) for path in written}
        except Exception as error:  # Whatever it is, the other ranks must hear of it.
            problem = str(error)
        reports = world.gather((problem, files))
        problem = next((problem for problem, _ in reports if problem), None)
        try:
            if problem is None:
                listed = {name: entry for _, files in reports for name, entry in files.items()}
                return world.on_main(lambda: self._commit(manifest, listed, retain))
        except OSError as error:
            problem = str(error)
        if world.is_main:
            shutil.rmtree(draft, ignore_errors=True)
        message = f"The checkpoint of step {manifest.step} could not be saved: {problem}. Earlier ones are unharmed."
        log.error("%s", message)
        return message

    def _commit(self, manifest: Manifest, files: dict[str, Any], retain: Retain) -> Path:
        for path in self.store.draft(manifest.step).iterdir():  # Objects registered with Accelerate.
            files[path.name] = files.get(path.name) or describe_file(path)
        if self.folder.metrics.exists():
            sync(self.folder.metrics)  # The log must not fall behind a checkpoint in a power cut.
        with self._pruning:  # The uploader must never judge the new set of checkpoints by the old rule.
            path, self._retain = self.store.commit(replace(manifest, files=files)), retain
        log.debug("Saved %s.", path)
        self._prune()
        self.upload(retain)
        return path

    def _prune(self) -> None:
        with self._pruning:
            found = self._retain(self.store.manifests())
            for action, manifests in ((self.store.remove, found.remove), (self.store.strip, found.strip)):
                for manifest in manifests:
                    if manifest.step != self._uploading:
                        action(manifest)

    def upload(self, retain: Retain) -> None:
        if self.remote:
            self._retain = retain
            self._upload = self._uploader.submit(self._mirror, self.remote)

    def _mirror(self, remote: Remote) -> str | None:
        """Upload what is missing, newest first. One that is pruned before its turn is never sent."""
        try:
            there = remote.manifests()
            while True:
                with self._pruning:
                    missing, retain = [m for m in self.store.manifests() if m not in there], self._retain
                    self._uploading = missing[-1].step if missing else None
                if not missing:
                    break
                remote.upload(missing[-1])
                there = [m for m in there if m.step != missing[-1].step] + missing[-1:]
            remote.prune(retain(there))
        except (TrainingError, OSError) as error:
            log.error("The upload failed, and will be tried again with the next checkpoint: %s", error)
            return str(error)
        finally:
            self._uploading = None
            self._prune()  # What was spared while it was being sent.
        return None

    def finish_uploads(self) -> str | None:
        """Wait for the uploads. Returns the last one's error, on every rank."""
        upload, self._upload = self._upload, None
        return self.world.on_main(lambda: upload.result() if upload else None)

    def drain(self) -> None:
        """Let a write end, without any collective: the loop is being left, perhaps by one rank alone."""
        if self._writing:
            self._writing.exception()
