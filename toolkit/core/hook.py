"""Extras that plug into the loop."""

import copy
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from toolkit import seeds
from toolkit.core.step import Step
from toolkit.errors import checked_objects
from toolkit.loader.rows import MicroBatch
from toolkit.metrics.recorder import Recorder

if TYPE_CHECKING:
    from toolkit.core.trainer import Trainer


class Hook:
    """Override what you need. Hooks run on every rank, in list order, and may call `trainer.stop()`."""

    @property
    def evaluates(self) -> bool:
        """Whether it has work to do in an evaluation, so that one takes place even with no validation set."""
        kind = type(self)
        return kind.on_eval_start is not Hook.on_eval_start or kind.on_eval_end is not Hook.on_eval_end

    def on_run_start(self, trainer: "Trainer") -> None:
        """Before the first step of this launch, after any resume."""

    def on_run_end(self, trainer: "Trainer") -> None:
        """When the run has finished (`trainer.finished`) or stopped, and is saved."""

    def on_leave(self, trainer: "Trainer", error: Exception | None) -> None:
        """Whenever the loop is left: at its end, by `break` or by an error. Other ranks may not be with you here."""

    def on_epoch_start(self, trainer: "Trainer") -> None:
        """Before an epoch's first step."""

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """After an epoch's last step."""

    def on_step_start(self, trainer: "Trainer") -> None:
        """Before step `trainer.step + 1` takes its rows."""

    def on_batch_start(self, trainer: "Trainer", batch: Any) -> Any:
        """With each training micro-batch, on the CPU, before it is weighed. Return a batch to replace it."""

    def on_batch_end(self, trainer: "Trainer", batch: Any, loss: Tensor) -> None:
        """After a micro-batch's backward pass."""

    def on_gradients(self, trainer: "Trainer") -> None:
        """The gradient handler: the step's gradients are complete and unscaled, and not yet clipped.

        It is not called for a step that has none.
        """

    def on_update(self, trainer: "Trainer", step: Step) -> None:
        """After a step that changed the weights."""

    def on_skip(self, trainer: "Trainer", step: Step) -> None:
        """After a step that did not."""

    def on_rollback(self, trainer: "Trainer", origin: int) -> None:
        """After the run has gone back from step `origin`."""

    def on_eval_start(self, trainer: "Trainer") -> None:
        """Before an evaluation."""

    def on_eval_end(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        """After an evaluation. Values added to `metrics` are logged with it, and can choose the best checkpoint."""

    def on_log(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        """Before a step's metrics are written. Values added to `metrics` are written too."""

    def on_checkpoint(self, trainer: "Trainer", path: Path) -> None:
        """Once a checkpoint is complete on disk, which may be some steps after it was taken."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values to keep in checkpoints. The main process's are kept."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


class HookEvents:
    """Calls a trainer's hooks, in list order. What they `record` goes to `recorder`."""

    def __init__(self, trainer: "Trainer", recorder: Recorder) -> None:
        self._trainer, self._recorder = trainer, recorder

    def call(self, event: str, *arguments: Any) -> None:
        with self._recorder.listening():
            for hook in self._trainer.hooks:
                getattr(hook, event)(self._trainer, *arguments)

    def reseed(self, *where: int | str) -> None:
        """So that what hooks draw depends only on the place in the run, and agrees between ranks."""
        trainer = self._trainer
        seeds.reseed(seeds.derive(trainer.config.seed, trainer.step + 1, *where), trainer.engine.device)

    def start_batch(self, micro_batch: MicroBatch) -> Any:
        """Returns the batch as the hooks have left it."""
        self.reseed("hooks", *micro_batch.key)
        batch = micro_batch.batch
        with self._recorder.listening():
            for hook in self._trainer.hooks:
                if (replacement := hook.on_batch_start(self._trainer, batch)) is not None:
                    batch = replacement
        return batch

    def end_batch(self, batch: Any, loss: Tensor) -> None:
        self.call("on_batch_end", batch, loss)

    @property
    def between_passes(self) -> list[Hook]:
        """Those that act after each micro-batch."""
        return [hook for hook in self._trainer.hooks if hook.on_batch_end != MethodType(Hook.on_batch_end, hook)]

    @property
    def evaluate(self) -> bool:
        return any(hook.evaluates for hook in self._trainer.hooks)

    def start_evaluation(self) -> None:
        self.call("on_eval_start")

    def end_evaluation(self, scores: dict[str, float]) -> None:
        self.call("on_eval_end", scores)

    def add_trial_scores(self, scores: dict[str, float]) -> None:
        """For an evaluation that is not part of the run. Each hook's state is put back."""
        for hook in self._trainer.hooks:
            if hook.evaluates:
                state = copy.deepcopy(hook.state_dict())
                hook.on_eval_start(self._trainer)
                hook.on_eval_end(self._trainer, scores)
                hook.load_state_dict(state)

    def by_name(self) -> dict[str, Hook]:
        """Under the names that their states are saved by, so that adding one does not shift the others."""
        seen: Counter[str] = Counter()
        named = {}
        for hook in self._trainer.hooks:
            name = f"hooks/{type(hook).__name__}"
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name}-{seen[name]}"] = hook
        return named


def as_hooks(hooks: Sequence[Hook]) -> list[Hook]:
    return checked_objects("hooks", hooks, Hook, "that overrides a method such as on_update(self, trainer, step)")
