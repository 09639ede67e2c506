"""How the toolkit's checkpoints and Accelerate's `save_state` and `load_state` work together.

In a loop of one's own, those calls carry an Engine through a hook, in the format of any other checkpoint. A Trainer
writes its Engine in the background, and calls them only for the generators and the objects that the user registered.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable
from weakref import WeakMethod, WeakSet, ref

from accelerate import Accelerator
from torch import Tensor

from toolkit import migration
from toolkit.checkpoint.contents import Trained, all_weights
from toolkit.checkpoint.finder import verify
from toolkit.checkpoint.saved import Saved
from toolkit.checkpoint.snapshot import Snapshot, write_shared
from toolkit.checkpoint.store import MANIFEST, Manifest
from toolkit.checkpoint.writers import Writer
from toolkit.console import log
from toolkit.distributed.internals import held_as_prepared, only_registered_objects
from toolkit.distributed.mesh import Mesh
from toolkit.distributed.pieces import fill_from_whole
from toolkit.errors import UsageError
from toolkit.files import write_atomically

_by_trainer = ContextVar("by_trainer", default=False)
_hooked: WeakSet[Accelerator] = WeakSet()


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def join_save_state(accelerator: Accelerator, state: "EngineState") -> None:
    """The accelerator keeps `state` until `free_memory`, as it keeps what it has prepared."""
    held_as_prepared(accelerator).append(state)
    if accelerator in _hooked:
        return
    _hooked.add(accelerator)
    owner = ref(accelerator)  # Weak, so that dropping an Engine frees its memory at once.

    def engines(directory: str) -> Iterator[tuple[EngineState, Path]]:
        for number, each in enumerate([] if _by_trainer.get() else held_as_prepared(owner())):
            yield each, Path(directory, f"engine_{number}" if number else "engine")

    def save(models: Any, weights: Any, output_dir: str) -> None:
        for each, folder in engines(output_dir):
            each.save(folder)

    def load(models: Any, input_dir: str) -> None:
        for each, folder in engines(input_dir):
            each.load(folder)

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def save_registered(accelerator: Accelerator, folder: Path) -> None:
    with _without_engines(accelerator):
        accelerator.save_state(str(folder))


def load_registered(accelerator: Accelerator, folder: Path) -> None:
    with _without_engines(accelerator):
        accelerator.load_state(str(folder))


@contextmanager
def _without_engines(accelerator: Accelerator) -> Iterator[None]:
    token = _by_trainer.set(True)
    try:
        with only_registered_objects(accelerator):
            yield
    finally:
        _by_trainer.reset(token)


@dataclass
class EngineState:
    """What `save_state` carries of an Engine."""

    trained: Trained
    scheduler: Any
    mesh: Mesh
    splits_weights: bool
    discard: WeakMethod[Callable[[], None]]
    """Drops the Engine's pending gradients."""

    def save(self, folder: Path) -> None:
        """Where no weights are split, the main process has all of them, and needs no other."""
        scheduler, world = self.scheduler, self.mesh.world
        if scheduler is not None and not isinstance(scheduler, Stateful):
            raise UsageError(f"save_state needs {type(scheduler).__name__} to have state_dict and load_state_dict.")
        if not (self.splits_weights or world.is_main):
            return
        state = {"groups": self.trained.hyperparameters(), "scheduler": scheduler.state_dict() if scheduler else None}
        folder.mkdir(exist_ok=True)
        written = Snapshot(self.trained, state, Writer(self.mesh.owns)).write(folder, world.rank)
        ranks = world.gather_to_main(written) if self.splits_weights else [written]
        if world.is_main:
            write_atomically(folder / MANIFEST, Manifest(0, files=write_shared(folder, ranks)).to_json())

    def load(self, folder: Path) -> None:
        scheduler, trained = self.scheduler, self.trained
        self.mesh.world.barrier()  # The main process may still be saving.
        if not folder.exists() and (earlier := migration.engine_weights(folder.parent)):
            self._load_weights_alone(folder.parent, earlier)
            return
        if problem := verify(self.mesh.world, folder):
            raise UsageError(f"{folder} cannot be loaded: {problem}. Give a folder that save_state has written whole.")
        saved = Saved(folder)
        groups, schedule = saved.state["groups"], saved.state["scheduler"]
        if problem := saved.mismatch(trained.model) or saved.extra_mismatch(trained):
            raise UsageError(f"{folder} is of another model: {problem}. Build the Engine as it was then.")
        if len(groups) != len(trained.optimizer.param_groups) or (schedule is None) != (scheduler is None):
            raise UsageError(f"{folder} is of another optimizer or scheduler. Build the Engine as it was then.")
        if discard := self.discard():
            discard()
        saved.load_trained(trained)
        for group, values in zip(trained.optimizer.param_groups, groups, strict=True):
            group.update({key: value for key, value in values.items() if key not in ("fused", "foreach")})
        if scheduler is not None:
            scheduler.load_state_dict(schedule)

    def _load_weights_alone(self, folder: Path, stored: Mapping[str, Tensor]) -> None:
        wanted = all_weights(self.trained.model)
        if any(name not in stored or stored[name].shape != tensor.shape for name, tensor in wanted.items()):
            raise UsageError(f"{folder} is of another model. Build the Engine as it was then.")
        for name, tensor in wanted.items():
            fill_from_whole(tensor, stored[name])
        log.warning("%s has no state of the Engine's optimizer or scheduler, so they stay as they are.", folder)
