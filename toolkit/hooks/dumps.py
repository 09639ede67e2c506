"""The first batches, and chosen activations on them, as safetensors."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path

from toolkit.core.hook import Hook
from toolkit.core.step import Step
from toolkit.core.trainer import Trainer
from toolkit.distributed.features import Feature, require
from toolkit.distributed.layout import asked_ways
from toolkit.distributed.pieces import local
from toolkit.errors import UsageError, suggest
from toolkit.files import whole_file
from toolkit.side_channels import SideChannel


class Dumps(Hook):
    """Writes each micro-batch of the first `steps` to `dumps/`, with the outputs of the `modules` (names or globs)."""

    def __init__(self, steps: int, modules: Sequence[str] = ()) -> None:
        self.steps, self.patterns = steps, modules
        self._hooks, self._micro_batch = ExitStack(), 0
        self._caught: dict[str, Tensor] = {}
        self._calls: Counter[str] = Counter()
        self._channel = SideChannel("Writing dumps", "file")

    def on_run_start(self, trainer: Trainer) -> None:
        if self.patterns and trainer.engine.compiled:
            raise UsageError("--monitor.dump_activations would change what --compile builds. Drop one of them.")
        require(asked_ways(trainer.config.parallel), [Feature.ACTIVATION_DUMPS] if self.patterns else [])
        if trainer.folder is None:
            raise UsageError("Dumps have nowhere to go. Give the run an output_dir.")
        modules = dict(trainer.model.named_modules())
        for pattern in self.patterns:
            if not any(fnmatchcase(name, pattern) for name in modules):
                raise UsageError(f"--monitor.dump_activations {pattern} matches no module. {suggest(pattern, modules)}")
        self._modules = {n: m for n, m in modules.items() if any(fnmatchcase(n, pattern) for pattern in self.patterns)}

    def on_step_start(self, trainer: Trainer) -> None:
        self._micro_batch = 0
        if trainer.step < self.steps:
            for name, module in self._modules.items():
                self._hooks.enter_context(module.register_forward_hook(partial(self._catch, name)))

    def _catch(self, name: str, module: Any, args: Any, output: Any) -> None:
        if torch._C._current_graph_task_id() < 0:  # Not a recomputation in the backward pass.
            self._calls[name] += 1
            self._caught |= _tensors(name if self._calls[name] == 1 else f"{name}#{self._calls[name]}", output)

    def on_batch_end(self, trainer: Trainer, batch: Any, loss: Tensor) -> None:
        if trainer.step < self.steps:
            rank = trainer.accelerator.process_index
            name = f"dumps/step-{trainer.step + 1}-rank-{rank}-pass-{self._micro_batch}.safetensors"
            tensors = _tensors("batch", batch) | self._caught
            self._channel.attempt(lambda: _save(tensors, trainer.file(name)), loses=1)
            self._micro_batch, self._caught, self._calls = self._micro_batch + 1, {}, Counter()

    def on_gradients(self, trainer: Trainer) -> None:
        self.on_leave(trainer, None)

    def on_skip(self, trainer: Trainer, step: Step) -> None:
        self.on_leave(trainer, None)

    def on_leave(self, trainer: Trainer, error: Exception | None) -> None:
        self._hooks.close()
        self._caught, self._calls = {}, Counter()


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    with whole_file(path) as draft:
        save_file(tensors, draft)


def _tensors(name: str, tree: Any) -> dict[str, Tensor]:
    found = {}
    for path, leaf in tree_flatten_with_path(tree)[0]:
        if isinstance(leaf, Tensor):
            keys = (str(part).strip("[].'") for part in path)
            found["/".join([name, *keys])] = local(leaf).to("cpu", copy=True).contiguous()
    return found
