"""Norms, rates and the loss scale."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from toolkit.core.hook import Hook
from toolkit.core.trainer import Trainer
from toolkit.distributed.blocks import blocks
from toolkit.model_info import whole_model


class Health(Hook):
    """Logs under `health/`. The figures stay on the device, and are taken only at steps that the interval logs."""

    def on_run_start(self, trainer: Trainer) -> None:
        model = whole_model(trainer.model)
        found = set(blocks(model))
        prefixes = [f"{name}." for name, module in model.named_modules() if module in found]
        self._layers: dict[str, list[str]] = defaultdict(list)
        for name, _ in model.named_parameters():
            block = next((prefix[:-1] for prefix in prefixes if name.startswith(prefix)), None)
            self._layers[block or name.rpartition(".")[0] or name].append(name)
        self._taken: tuple[int, Tensor, dict[str, float]] | None = None

    def on_gradients(self, trainer: Trainer) -> None:
        step, every, engine = trainer.step + 1, trainer.config.log.every, trainer.engine
        if step == trainer.last_step or (every and step % every == 0):
            gradients = {name: parameter.grad for name, parameter in trainer.model.named_parameters()}
            layers = ([g for n in names if (g := gradients.get(n)) is not None] for names in self._layers.values())
            squares = torch.stack([engine.squares(layer) for layer in layers])
            groups = enumerate(trainer.optimizer.param_groups)
            used = {f"health/lr/{group.get('name', index)}": float(group["lr"]) for index, group in groups}
            if trainer.accelerator.scaler:
                used["health/loss_scale"] = trainer.accelerator.scaler.get_scale()
            self._taken = step, squares, used

    def on_log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        engine, norm = trainer.engine, metrics["train/grad_norm"]
        weights: list[Tensor] = [each for each in trainer.model.parameters() if each.is_floating_point()]
        metrics["health/param_norm"] = math.sqrt(engine.sum(engine.squares(weights)))
        metrics["health/grad_norm_clipped"] = norm * engine.clipping(norm)
        if self._taken and self._taken[0] == trainer.step:
            norms = engine.sum(self._taken[1].clone()).sqrt().tolist()
            metrics |= {f"health/grad_norm/{layer}": value for layer, value in zip(self._layers, norms, strict=True)}
            metrics |= self._taken[2]
