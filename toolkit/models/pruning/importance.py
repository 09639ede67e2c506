"""How much each layer and each MLP neuron does on a sample of rows."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from toolkit.core.runner import Runner
from toolkit.errors import UsageError
from toolkit.models.pruning.cutting import Cut, Cutter
from toolkit.models.pruning.sample import Batch, Scorer, run_batches
from toolkit.models.pruning.shapes import Shape

_ABOVE_ALL = 3  # A layer's importance is at most 2.


class Importance(NamedTuple):
    layers: np.ndarray
    """One minus the mean cosine between each layer's input and output."""
    neurons: np.ndarray
    """(layers, neurons): the root mean square of each activation. It has no columns where the MLP is not known."""

    def keep(self, shape: Shape, cutter: Cutter) -> Cut:
        """The most important layers, and in each the most important neurons. Both stay in their order."""
        (depth, width), ranks = shape, self.layers.copy()
        if depth < cutter.depth:
            if attending := cutter.attending_layers:
                ranks[max(attending, key=ranks.__getitem__)] += _ABOVE_ALL
            ranks[cutter.fixed_layers] += 2 * _ABOVE_ALL
        layers = _highest(ranks, depth)
        return Cut(layers, [_highest(self.neurons[layer], width) for layer in layers] if width else None)


def _highest(values: np.ndarray, count: int) -> list[int]:
    return sorted(np.argsort(-values, kind="stable")[:count].tolist())


def measure_importance(cutter: Cutter, runner: Runner, scorer: Scorer, batches: list[Batch], bar: tqdm) -> Importance:
    """`runner` has a copy of the cutter's whole. Every rank calls this, and gets the same."""

    def of_batch(model: Any, batch: Batch) -> np.ndarray:
        """For each layer, the sums over tokens: of the cosine, and then of each neuron's square."""
        sums = torch.zeros(cutter.depth, 1 + (cutter.width or 0), device=runner.device)
        with ExitStack() as hooks:
            for layer, row in zip(cutter.layers(model), sums, strict=True):
                hooks.enter_context(layer.register_forward_hook(partial(_add_cosines, row[:1]), with_kwargs=True))
            for output, row in zip(cutter.mlp_outputs(model), sums, strict=False):
                hooks.enter_context(output.register_forward_pre_hook(partial(_add_squares, row[1:])))
            scorer.run(model, batch)
        return sums.cpu().numpy()

    own = sum(run_batches(runner, batches, of_batch, bar), np.zeros((cutter.depth, 1 + (cutter.width or 0))))
    means = runner.combine(own, partial(np.sum, axis=0)) / sum(batch["input_ids"].numel() for batch in batches)
    if not np.isfinite(means).all():
        raise UsageError("The teacher's activations are not finite. Try --precision bf16 or fp32.")
    return Importance(1 - means[:, 0], np.sqrt(means[:, 1:]))


def _add_cosines(total: Tensor, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    before = args[0] if args else kwargs["hidden_states"]
    after = output if isinstance(output, Tensor) else output[0]
    total += F.cosine_similarity(before.float(), after.float(), dim=-1).sum()


def _add_squares(total: Tensor, output: nn.Module, args: Any) -> None:
    total += args[0].flatten(0, -2).float().square().sum(dim=0)
