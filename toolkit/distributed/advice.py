"""What to do when memory runs out, given what a launch already does to save it."""

import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from torch.optim import Optimizer

from toolkit.distributed.layout import Sizes
from toolkit.errors import UsageError
from toolkit.model_info import model_info

_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory", "Cannot allocate memory")
PLAN = "`toolkit plan` shows what fits."


@dataclass
class Advice:
    sizes: Sizes
    on_cpu: bool
    precision: str
    weights: Literal["trained", "adapted", "teacher", "whole teacher"] = "trained"
    """`adapted` ones are frozen, under LoRA. A `whole teacher` is kept out of FSDP2."""
    quantized: bool = False
    recompute: bool | str = False
    optimizer: str = ""
    """The name of its class."""
    can_slice: bool = False
    """Whether context parallel would take this model."""

    def consider(self, model: nn.Module, trained: bool, shard: bool = True) -> None:
        if trained:
            self.weights = "adapted" if model_info(model).reloads_frozen_weights else "trained"
        else:
            self.weights = "teacher" if shard else "whole teacher"
        self.quantized = any(not parameter.is_floating_point() for parameter in model.parameters())

    def for_weights(self) -> str:
        """Where the weights, the gradients or the optimizer's state are too much. No size of batch changes those."""
        steps = self._more_shards()
        if self.weights == "trained":
            if "8bit" not in self.optimizer.lower() and self.optimizer != "SGD":
                steps.append("use --optim.name adamw8bit")
            steps.append("fine-tune with --lora.rank 16")
        elif not self.quantized:
            steps.append(f"add --{'model' if self.weights == 'adapted' else 'teacher'}.quantize nf4")
            if self.precision == "fp32":
                steps.append("use --precision bf16")
        return _sentence(steps or ["choose a smaller model"])

    def for_pass(self, flag: str, rows: int | None, trains: bool) -> str:
        """Where a forward or backward pass of that many `rows` is too much."""
        steps = []
        if trains and self.recompute is not True:
            steps.append("set --activation_checkpointing true")
        if self.precision == "fp32":
            steps.append("use --precision bf16")
        if trains and self.can_slice and not self.on_cpu and self.sizes.replicate * self.sizes.shard > 1:
            steps.append("raise --parallel.context")
        others = _sentence([*steps, "lower --data.seq_len", *self._more_shards()])
        if rows == 1:
            return f"A micro-batch has only one row, so {flag} cannot help. {others}"
        return f"Lower {flag}: the result stays the same. If one row is too much: {others[0].lower()}{others[1:]}"

    def _more_shards(self) -> list[str]:
        sizes = self.sizes
        if self.weights == "whole teacher" and sizes.fsdp:
            return ["set --teacher.shard true"]
        if sizes.fsdp and sizes.replicate > 1:
            return ["shard over all nodes with accelerate_configs/multi_node_sharded.yaml"]
        if self.on_cpu:  # The processes of a host share its memory, so more of them gain nothing.
            is_copied = sizes.replicate > 1 and not sizes.fsdp
            return ["keep one copy of the model with accelerate_configs/cpu_fsdp.yaml"] if is_copied else []
        if sizes.fsdp:
            return [f"launch on more than {sizes.processes} GPUs" if sizes.processes > 1 else "launch on more GPUs"]
        if sizes.nodes > 1:
            return ["shard with accelerate_configs/multi_node_fsdp.yaml or multi_node_sharded.yaml"]
        return [f"shard {'' if sizes.replicate > 1 else 'over several GPUs '}with accelerate_configs/fsdp.yaml"]

    def while_loading(self) -> AbstractContextManager[None]:
        return self._explaining(f"It happened while loading. {self.for_weights()}")

    def while_training(
        self, rows: int | None = None, cause: str = "", flag: str = "--micro_batch_size"
    ) -> AbstractContextManager[None]:
        return self._explaining(f"{cause} {self.for_pass(flag, rows, trains=True)}")

    def while_scoring(self, flag: str, rows: int | None = None, cause: str = "") -> AbstractContextManager[None]:
        return self._explaining(f"{cause} {self.for_pass(flag, rows, trains=False)}")

    @contextmanager
    def _explaining(self, advice: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or any(m in str(error) for m in _MESSAGES)):
                raise
            frames = traceback.walk_tb(error.__traceback__)
            if any(isinstance(frame.f_locals.get("self"), Optimizer) for frame, _ in frames):
                advice = f"The optimizer's state does not fit, whatever the size of the batch. {self.for_weights()}"
            first_line = str(error).partition("\n")[0][:160]
            raise UsageError(f"Out of memory ({first_line}). {advice.strip()} {PLAN}") from error


def _sentence(steps: list[str]) -> str:
    text = ", or ".join(steps)
    return f"{text[0].upper()}{text[1:]}."
