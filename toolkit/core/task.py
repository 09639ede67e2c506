"""What the loop asks of a training objective."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from toolkit.errors import UsageError
from toolkit.metrics import Metric

if TYPE_CHECKING:
    from toolkit.core.engine import Engine

Loss = Tensor | tuple[Tensor, Mapping[str, Any]]


class Task:
    """Turns a model and a micro-batch into a loss. It is no module, so what it holds is not trained or saved."""

    metrics: Sequence[Metric] = ()
    """Metrics that always go with this task."""
    scoring: Mapping[str, Any] = {}
    """The task's own settings that change its scores, such as those of a search."""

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

    def to_device(self, batch: Any, device: torch.device) -> Any:
        """The batch as `loss` receives it."""
        return send_to_device(batch, device, non_blocking=device.type == "cuda")

    def split(self, model: Any, mesh: DeviceMesh) -> None:
        """Divide the model's layers over `mesh`, for tensor parallel."""
        raise UsageError(
            f"--parallel.tensor needs a task that can split its model, and {type(self).__name__} cannot. "
            "Use FSDP2 (accelerate_configs/fsdp.yaml), or override Task.split."
        )

    def setup(self, engine: "Engine") -> Mapping[str, str]:
        """Called once on every rank, with the model on its device. Returns lines for the start-up summary."""
        return {}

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


def run_task(task: Task, model: nn.Module, batch: Any, outputs: dict[str, Any]) -> Tensor:
    """The task's loss. Its other outputs go into `outputs`, past the wrappers that would copy or trace them."""
    result = task.loss(model, batch)
    loss, extra = result if isinstance(result, tuple) else (result, {})
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(f"The task must return its mean loss as a tensor of one value, and returned {found}.")
    outputs.update({name: value.detach() if isinstance(value, Tensor) else value for name, value in extra.items()})
    outputs.update(loss=loss.detach().reshape(()), batch=batch)
    return loss.sum(dtype=torch.promote_types(loss.dtype, torch.float32))  # Not a view, which FSDP2 warns of.


def count_rows(batch: Any) -> int:
    """The length of the batch's first array, or of the batch itself where it is a list of other things."""
    if getattr(batch, "shape", ()):
        return len(batch)
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else []
    for part in sorted(parts, key=lambda part: not getattr(part, "shape", ())):
        if getattr(part, "shape", ()) or isinstance(part, Mapping | list | tuple):
            return count_rows(part)
    if isinstance(batch, list | tuple):
        return len(batch)
    raise UsageError(f"Cannot tell how many rows a {type(batch).__name__} batch has. Use a Task that defines weight().")
