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
from weakref import WeakKeyDictionary

from accelerate import Accelerator
from torch import Tensor

from toolkit import migration
from toolkit.checkpoint.contents import Trained, all_weights
from toolkit.checkpoint.finder import verify
from toolkit.checkpoint.saved import Saved
from toolkit.checkpoint.snapshot import Snapshot, write_shared
from toolkit.checkpoint.store import MANIFEST, Manifest
from toolkit.console import log
from toolkit.distributed.internals import only_registered_objects
from toolkit.distributed.layout import Layout
from toolkit.distributed.pieces import Piece, local, piece_of
from toolkit.errors import UsageError
from toolkit.files import write_atomically

_by_trainer = ContextVar("by_trainer", default=False)
_engines: WeakKeyDictionary[Accelerator, int] = WeakKeyDictionary()


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def join_save_state(
    layout: Layout, trained: Trained, scheduler: Callable[[], Any], discard: Callable[[], None]
) -> None:
    """`scheduler` gives the Engine's, which may be set later. `discard` drops its pending gradients."""
    accelerator = layout.accelerator
    earlier = _engines.get(accelerator, 0)
    _engines[accelerator] = earlier + 1
    hooks = _EngineHooks(f"engine_{earlier}" if earlier else "engine", layout, trained, scheduler, discard)
    accelerator.register_save_state_pre_hook(hooks.save)
    accelerator.register_load_state_pre_hook(hooks.load)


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
class _EngineHooks:
    name: str
    layout: Layout
    trained: Trained
    scheduler: Callable[[], Any]
    discard: Callable[[], None]

    def save(self, models: Any, weights: Any, output_dir: str) -> None:
        if _by_trainer.get():
            return
        scheduler, world, folder = self.scheduler(), self.layout.world, Path(output_dir, self.name)
        if scheduler is not None and not isinstance(scheduler, Stateful):
            raise UsageError(f"save_state needs {type(scheduler).__name__} to have state_dict and load_state_dict.")
        state = {"groups": self.trained.hyperparameters(), "scheduler": scheduler.state_dict() if scheduler else None}
        snapshot = Snapshot(self.trained, state, self.layout.mesh.owns)
        folder.mkdir(exist_ok=True)
        ranks = world.gather_to_main(snapshot.write(folder, world.rank))
        files = world.on_main(lambda: write_shared(folder, ranks))
        world.on_main(lambda: write_atomically(folder / MANIFEST, Manifest(0, files=files).to_json()))

    def load(self, models: Any, input_dir: str) -> None:
        if _by_trainer.get():
            return
        scheduler, trained, folder = self.scheduler(), self.trained, Path(input_dir, self.name)
        if not folder.exists() and (earlier := migration.engine_weights(folder.parent)):
            self._load_weights_alone(folder.parent, earlier)
            return
        if problem := verify(self.layout.world, folder):
            raise UsageError(f"{folder} cannot be loaded: {problem}. Give a folder that save_state has written whole.")
        saved = Saved(folder)
        groups, schedule = saved.state["groups"], saved.state["scheduler"]
        if problem := saved.mismatch(trained.model) or saved.extra_mismatch(trained):
            raise UsageError(f"{folder} is of another model: {problem}. Build the Engine as it was then.")
        if len(groups) != len(trained.optimizer.param_groups) or (schedule is None) != (scheduler is None):
            raise UsageError(f"{folder} is of another optimizer or scheduler. Build the Engine as it was then.")
        self.discard()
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
            piece_of(tensor).fill(local(tensor), Piece.whole(tensor.shape), stored[name])
        log.warning("%s has no state of the Engine's optimizer or scheduler, so they stay as they are.", folder)
