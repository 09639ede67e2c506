"""Traces of chosen steps, and what takes the memory."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toolkit.console import log
from toolkit.core.hook import Hook
from toolkit.core.step import Step
from toolkit.core.trainer import Trainer
from toolkit.distributed import selective
from toolkit.distributed.pieces import local
from toolkit.errors import UsageError
from toolkit.side_channels import SideChannel


class Profile(Hook):
    """Writes a torch profiler trace of each range of steps to `profile/`, for each rank."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self.ranges = list(ranges)
        self._active: tuple[Any, int, int] | None = None
        self._channel = SideChannel("Writing profiles", "trace")

    def on_run_start(self, trainer: Trainer) -> None:
        if trainer.folder is None:
            raise UsageError("A profile has nowhere to go. Give the run an output_dir.")

    def on_step_start(self, trainer: Trainer) -> None:
        step = trainer.step + 1
        if self._active is None and (ends := [last for first, last in self.ranges if first <= step <= last]):
            profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
            profiler.start()
            self._active = profiler, step, max(ends)

    def on_update(self, trainer: Trainer, step: Step) -> None:
        if self._active and step.number >= self._active[2]:
            self.on_leave(trainer, None)

    on_skip = on_update

    def on_leave(self, trainer: Trainer, error: Exception | None) -> None:
        if self._active:
            (profiler, first, _), self._active = self._active, None
            profiler.stop()
            rank = trainer.accelerator.process_index
            name = f"profile/steps-{first}-{max(first, trainer.step)}-rank-{rank}.json"
            self._channel.attempt(lambda: _export(profiler, trainer.file(name)), loses=1, now=True)


def _export(profiler: torch.profiler.profile, path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        draft = Path(folder, path.name)
        profiler.export_chrome_trace(str(draft))
        Path(folder, "probe").write_bytes(b" ")  # The profiler says nothing of a full disk, so this has to.
        draft.replace(path)
    log.info("The trace is in %s, for Perfetto or chrome://tracing.", path)


class Memory(Hook):
    """After a launch's first update, prints this rank's bytes in weights, gradients, optimizer state and activations.

    Activations are what a worst-case micro-batch keeps for its backward pass, under the module that kept it.
    The chunked head keeps none, but holds one more copy of its gradient until then.
    """

    def on_run_start(self, trainer: Trainer) -> None:
        self.sizes: dict[str, int] = {}
        self.activations: Counter[str] = Counter()

    def on_update(self, trainer: Trainer, step: Step) -> None:
        if self.sizes:
            return
        dry_run, model = trainer.dry_run(), trainer.model
        with dry_run.undone(), self._watching(model), torch.compiler.set_stance("force_eager"):
            dry_run.passes(dry_run.rows.worst())
            self.sizes = {
                "parameters": _bytes(model.parameters()),
                "gradients": _bytes(parameter.grad for parameter in model.parameters()),
                "optimizer state": _bytes(
                    value for state in trainer.optimizer.state.values() for value in state.values()
                ),
                "activations": self.activations.total(),
            }
        lines = [*self.sizes.items(), *((f"  {name}", size) for name, size in self.activations.most_common(12))]
        width = max(len(name) for name, _ in lines)
        log.info(
            "Memory on each rank:\n%s", "\n".join(f"  {name:<{width}} {size / 1e6:10,.2f} MB" for name, size in lines)
        )

    def _watching(self, model: Any) -> ExitStack:
        stack, inside = ExitStack(), ["(loss)"]
        seen: set[torch.UntypedStorage] = set()

        def enter(module: Any, args: Any) -> None:
            inside.append(names[module])
            seen.update(local(parameter).untyped_storage() for parameter in module.parameters(recurse=False))

        def leave(module: Any, args: Any, output: Any) -> None:
            inside.pop()

        def keep(tensor: Tensor) -> Tensor:
            storage = local(tensor).untyped_storage()
            if storage not in seen:
                seen.add(storage)
                self.activations[inside[-1]] += storage.nbytes()
            return tensor.detach()

        names = {module: re.sub(r"\.\d+\b", ".*", name) or "(model)" for name, module in model.named_modules()}
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor))
        stack.enter_context(selective.watching(keep))
        return stack


def _bytes(values: Iterable[Any]) -> int:
    return sum(local(value).nbytes for value in values if isinstance(value, Tensor) and not value.is_sparse)
