"""How fast the run is, where its time goes, and which rank holds it up."""

import gc
import socket
import statistics
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from toolkit.console import log
from toolkit.core.hook import Hook
from toolkit.core.step import Step
from toolkit.core.task import count_rows
from toolkit.distributed.device import matrix_speed, peak_memory, peak_speed

if TYPE_CHECKING:
    from toolkit.core.trainer import Trainer

SLOWER, PERSISTENT = 1.5, 3  # A rank is named once it has taken this much longer than the others, for this many logs.


def flops_per_token(model: Any, seq_len: float) -> float:
    """6 * (matrix parameters that a token passes through, head included) + 12 * layers * hidden * seq_len."""
    config = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    experts = next((getattr(config, name) for name in _EXPERTS if getattr(config, name, None)), 1)
    active = getattr(config, "num_experts_per_tok", experts) / experts
    matrices = 0.0
    for path, module in model.named_modules():
        if not isinstance(module, nn.Embedding):
            routed = "experts" in path.split(".")
            matrices += sum(p.numel() for p in module.parameters(recurse=False) if p.ndim > 1) * (
                active if routed else 1
            )
    attention = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
    return 6 * matrices + 12 * attention * seq_len


_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


class Speed(Hook):
    """Logs TFLOP/s and utilisation per device, the seconds in each phase since the last log, and peak memory."""

    def on_run_start(self, trainer: "Trainer") -> None:
        layout = trainer.engine.layout
        self.peak, source = peak_speed(layout.device, layout.dtype)
        log.info("MFU is relative to %.3g TFLOP/s per device, from %s.", self.peak / 1e12, source)
        trainer.clock.waits = True
        self._seconds, self._rows, self._tokens = dict(trainer.clock.seconds), 0, 0
        self._slow: Counter[int] = Counter()

    def on_batch_end(self, trainer: "Trainer", batch: Any, loss: Tensor) -> None:
        self._rows, self._tokens = self._rows + count_rows(batch), self._tokens + trainer.task.tokens(batch)

    def on_log(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        layout, now = trainer.engine.layout, dict(trainer.clock.seconds)
        phases = ("data", "forward", "backward", "optimizer", "evaluation", "saving")
        spent, self._seconds = {phase: now.get(phase, 0.0) - self._seconds.get(phase, 0.0) for phase in phases}, now
        # A backward pass waits for the other ranks, so it says nothing of this one. Where weights are split, the
        # forward pass waits too, and a matrix product stands in for it.
        product = 1 / matrix_speed(layout.device, layout.dtype, repeats=1) if layout.splits_weights else 0.0
        own = spent["data"] + (0 if layout.splits_weights else spent["forward"])
        ranks = layout.world.gather(
            (spent, own, product, peak_memory(layout.device), self._rows, self._tokens, socket.gethostname())
        )
        times, owns, products, peaks, rows, tokens, hosts = zip(*ranks, strict=True)

        flops = flops_per_token(trainer.model, sum(tokens) / max(1, sum(rows))) * metrics["speed/tokens_per_second"]
        metrics["speed/tflops"] = flops / layout.world.size / 1e12
        metrics["speed/mfu"] = flops / layout.world.size / self.peak
        metrics |= {f"speed/{phase}_seconds": statistics.fmean(each[phase] for each in times) for phase in phases}
        metrics["memory/peak_gb"] = max(peaks) / 1e9
        noticeable = 0.1 * sum(metrics[f"speed/{phase}_seconds"] for phase in phases[:4])
        for rank in range(len(ranks) if len(ranks) > 1 else 0):
            usual, usual_product = (statistics.median(each[:rank] + each[rank + 1 :]) for each in (owns, products))
            slow = owns[rank] > max(SLOWER * usual, usual + noticeable) or products[rank] > SLOWER * usual_product
            self._slow[rank] = self._slow[rank] + 1 if slow else 0
            if self._slow[rank] == PERSISTENT:
                log.warning(
                    "Rank %d on %s has been much slower than the others for %d logs.", rank, hosts[rank], PERSISTENT
                )


class CollectGarbage(Hook):
    """All ranks collect garbage and empty the device's cache at the same steps, instead of each stalling the rest."""

    def __init__(self, every: int) -> None:
        self.every, self._was_on = every, False

    def on_step_start(self, trainer: "Trainer") -> None:
        self._was_on |= gc.isenabled()
        gc.disable()

    def on_update(self, trainer: "Trainer", step: Step) -> None:
        if step.number % self.every == 0:
            gc.collect()
            if trainer.engine.device.type != "cpu":
                torch.get_device_module(trainer.engine.device).empty_cache()

    on_skip = on_update

    def on_leave(self, trainer: "Trainer", error: Exception | None) -> None:
        if self._was_on:
            gc.enable()
