"""Run a rank's micro-batches through the task, in step with the other ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from toolkit import seeds
from toolkit.core.engine import Engine
from toolkit.core.task import Task, run_task
from toolkit.loader.batches import Feed, Share
from toolkit.metrics.recorder import Recorder


class Pass(NamedTuple):
    place: int
    batch: Any
    weight: float


def plan_passes(share: Share, feed: Feed, alter: Callable[[int, Any], Any] = lambda place, batch: batch) -> list[Pass]:
    """The micro-batches that have weight, and fillers of weight zero where other ranks would wait for a pass."""
    batches = ((place, alter(place, batch)) for place, batch in share.batches)
    weighed = (Pass(place, batch, float(feed.weigh(batch))) for place, batch in batches)
    passes = [each for each in weighed if each.weight > 0]
    if feed.layout.data_ranks > 1 and len(passes) < share.passes:
        filler = passes[-1].batch if passes else alter(-1, feed.filler(share))
        passes += [Pass(-1, filler, 0.0)] * (share.passes - len(passes))
    return passes


def forward(engine: Engine, task: Task, each: Pass, recorder: Recorder, seed: int, start: int = 0) -> Tensor:
    """One micro-batch's loss, measured into `recorder`. `start` is the number of rows before this step's."""
    seeds.reseed(seeds.derive(seed, each.place), engine.device)
    outputs: dict[str, Any] = {"weight": each.weight}
    with recorder.listening(each.weight):
        loss = engine.run(partial(run_task, task, batch=task.to_device(each.batch, engine.device), outputs=outputs))
    if each.weight:
        recorder.measure(outputs, start + each.place)
    return loss
