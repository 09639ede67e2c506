"""What the loop asks of a training objective."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from toolkit.core.context import StepContext
from toolkit.core.engine import Engine, ExtraModule
from toolkit.devices import send
from toolkit.distributed.cuts import Cuts
from toolkit.distributed.features import Feature
from toolkit.errors import UsageError
from toolkit.loader.costs import Costing, Sides
from toolkit.loader.rows import Row
from toolkit.metrics import Metric

Loss = Tensor | tuple[Tensor, Mapping[str, Any]]


class Task:
    """Turns a model and a micro-batch into a loss. It is no module: only its `extra_modules` are trained or saved."""

    metrics: Sequence[Metric] = ()
    """Metrics that always go with this task."""
    scoring: Mapping[str, Any] = {}
    """The task's own settings that change its scores, such as those of a search."""
    identity: Mapping[str, Any] = {}
    """What a resume must find unchanged, such as a teacher."""
    couples_rows: bool | None = None
    """True where the loss is meant to depend on which rows share a micro-batch. None has that checked at start-up."""
    costing = Costing.PADDED

    def loss(self, model: Any, batch: Any) -> Loss:
        """The mean loss of the micro-batch, alone or with a dictionary of outputs for the metrics."""
        raise NotImplementedError

    def weight(self, batch: Any) -> float:
        """How many things the loss is the mean of; by default, rows. Called while the batch is on the CPU."""
        return count_rows(batch)

    def tokens(self, batch: Any) -> int:
        """Input tokens without padding, for the log. A row counts as one token where the batch has no `input_ids`."""
        if not (isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), Tensor)):
            return count_rows(batch)
        return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()

    def padded_tokens(self, batch: Any) -> Sides:
        """What `--micro_batch_tokens` counts: the inputs with their padding, and the tokens of a decoder."""
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        return ids.numel() if isinstance(ids, Tensor) else self.tokens(batch), 0

    def to_device(self, batch: Any, device: torch.device) -> Any:
        """The batch as `loss` receives it."""
        return send(batch, device)

    def prepare_step(self, context: StepContext, rows: list[Row]) -> Sequence[Row | list[Row]]:
        """The rows to collate, given this data rank's: sample, score or augment here. There may be more, or fewer.

        Every rank calls it once a step, also one that has no rows. A list among the result stays in one micro-batch.
        """
        return rows

    @property
    def prepares_steps(self) -> bool:
        """Without a `prepare_step` of its own, the loader collates ahead."""
        return type(self).prepare_step is not Task.prepare_step

    def extra_modules(self) -> Mapping[str, ExtraModule]:
        """Modules beside the model by name, such as a teacher, a reference or a projection. Called before `setup`."""
        return {}

    def split(self, model: Any, mesh: DeviceMesh) -> None:
        """Divide the model's layers over `mesh`, for tensor parallel."""
        raise UsageError(
            f"--parallel.tensor needs a task that can split its model, and {type(self).__name__} cannot. "
            "Use FSDP2 (accelerate_configs/fsdp.yaml), or override Task.split."
        )

    def layout_needs(self, model: Any) -> Sequence[Feature]:
        return [Feature.OTHER_TASK]

    def choose_cuts(self, whole: Any, count: int, device: torch.device) -> Cuts:
        raise NotImplementedError  # Only for a task whose `layout_needs` allow it.

    def setup(self, engine: Engine) -> Mapping[str, str]:
        """Called once on every rank, with the model on its device. Returns lines for the start-up summary."""
        return {}

    @property
    def reads_first_weights(self) -> bool:
        """Whether `setup` needs the run's first weights at a resume too. One of your own is taken to need them."""
        return not type(self).setup.__module__.startswith("toolkit.")

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values to keep in checkpoints."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


class FunctionTask(Task):
    def __init__(self, function: Callable[[Any, Any], Loss]) -> None:
        self.function = function

    def loss(self, model: Any, batch: Any) -> Loss:
        return self.function(model, batch)


def as_task(task: Task | Callable[[Any, Any], Loss]) -> Task:
    if isinstance(task, Task):
        return task
    if isinstance(task, type):
        raise UsageError(f"The task is a class. Pass an object of it: {task.__name__}().")
    if isinstance(task, torch.nn.modules.loss._Loss) or not callable(task):
        raise UsageError(
            f"The task must be a Task, or a function of the model and a batch, not a {type(task).__name__}. "
            "For example: lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])."
        )
    return FunctionTask(task)


def count_rows(batch: Any) -> int:
    """The length of the batch's first array, or of the batch itself where it is a list of other things."""
    if _is_array(batch):
        return len(batch)
    if not isinstance(batch, Mapping | list | tuple):
        raise _uncountable(batch)
    parts = list(batch.values() if isinstance(batch, Mapping) else batch)
    arrays = [part for part in parts if _is_array(part)]
    nested = [part for part in parts if isinstance(part, Mapping | list | tuple)]
    if arrays or nested:
        return count_rows((arrays or nested)[0])
    if isinstance(batch, Mapping):
        raise _uncountable(batch)
    return len(batch)


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "shape", ()))  # Of torch, NumPy, pandas or any other library.


def _uncountable(batch: Any) -> UsageError:
    return UsageError(
        f"Cannot tell how many rows a {type(batch).__name__} batch has. Use a Task that defines weight() and tokens()."
    )
