"""Rank a teacher's layers and neurons on the data, and take the shape with the lowest loss."""

import copy
import gc
import math
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from toolkit.console import count, log, plural, progress_bar
from toolkit.core.config import TrainConfig
from toolkit.core.runner import Runner
from toolkit.data.prepared import Prepared
from toolkit.distributed.layout import Layout
from toolkit.distributed.world import join
from toolkit.models.pruning.cutting import Cut, Cutter
from toolkit.models.pruning.importance import measure_importance
from toolkit.models.pruning.sample import Batch, CausalScorer, ClassScorer, Scorer, draw_rows, run_batches
from toolkit.models.pruning.shapes import Shape


def choose_cut(cutter: Cutter, shapes: list[Shape], data: Prepared, run: TrainConfig, shard: bool) -> Cut:
    """Every rank calls it, and gets the same. The devices hold one model at a time, and none afterwards."""
    scorer: Scorer = CausalScorer() if cutter.whole.can_generate() else ClassScorer(data.collate)
    ranking, comparing = map(scorer.batches, join().on_main(lambda: draw_rows(data, run.seed)))
    if len(shapes) == 1:
        comparing = []

    layout = Layout(run.parallel, run.precision)

    def placed(model: Any) -> Runner:
        gc.collect()  # The last one has cycles.
        return Runner(copy.deepcopy(model), shard=shard, _layout=layout)

    ranked = "layers and neurons" if cutter.width else "layers"
    log.info("Ranking the teacher's %s on %s tokens of the training rows.", ranked, count(_tokens(ranking)))
    total = _tokens(ranking) + (1 + len(shapes)) * _tokens(comparing)
    with progress_bar(total=total, desc="pruning", unit="token", leave=False, delay=0.5) as bar:
        teacher = placed(cutter.whole)
        importance = measure_importance(cutter, teacher, scorer, ranking, bar)
        cuts = [importance.keep(shape, cutter) for shape in shapes]
        of_teacher = _loss(teacher, scorer, comparing, bar) if comparing else math.nan
        del teacher
        losses = [_loss(placed(cutter.model(cut)), scorer, comparing, bar) for cut in cuts if comparing]
    gc.collect()
    if not losses:
        return cuts[0]
    best = int(np.argmin(np.nan_to_num(losses, nan=math.inf)))
    _say_shapes(cutter, cuts, [of_teacher, *losses], best, _tokens(comparing))
    return cuts[best]


def _loss(runner: Runner, scorer: Scorer, batches: list[Batch], bar: tqdm) -> float:
    own = [losses.cpu().double().numpy() for losses in run_batches(runner, batches, scorer.losses(runner), bar)]
    sums = np.array([sum(each.sum() for each in own), sum(map(len, own))])
    total, targets = runner.combine(sums, partial(np.sum, axis=0))
    return float(total / max(1, targets))


def _tokens(batches: list[Batch]) -> int:
    return sum(batch["input_ids"].numel() for batch in batches)


def _say_shapes(cutter: Cutter, cuts: list[Cut], losses: list[float], best: int, tokens: int) -> None:
    whole = Cut(list(range(cutter.depth)))
    notes = ["the teacher", *("chosen" if number == best else "" for number in range(len(cuts)))]
    lines = [f"{'layers':>8}{'neurons':>9}{'size':>7}{'loss':>8}"]
    for cut, loss, note in zip([whole, *cuts], losses, notes, strict=True):
        width = len(cut.neurons[0]) if cut.neurons else cutter.width
        lines.append(f"{len(cut.layers):>8}{width:>9,}{cutter.share(cut):>7.3f}{loss:>8.3f}  {note}".rstrip())
    log.info(
        "The loss of %s before training, on %s tokens:\n%s", plural(len(cuts), "shape"), count(tokens), "\n".join(lines)
    )
