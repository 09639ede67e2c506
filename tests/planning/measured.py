"""The peak of live tensor bytes in a recipe's real steps, from torch's profiler, beside what `toolkit plan` says.

    python -m tests.planning.measured RECIPE FLAGS...

It also runs under `accelerate launch`, where the main process prints both as JSON.
"""

import gc
import json
import os
import random
import runpy
import sys
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from unittest import mock

import torch
from torch._C._profiler import _EventType
from torch.profiler import ProfilerActivity, profile, record_function

from toolkit.core.step import TrainStep
from toolkit.distributed.layout import Sizes
from toolkit.distributed.world import join
from toolkit.planning.job import run_to_trainer
from toolkit.planning.plan import Devices, Plan

STEPS = 2  # The second has the optimizer's state beside it.


class Enough(BaseException):
    pass


def write_rows(folder, tokens, targets=0):
    """Files for each recipe, whose rows all have this length. Returns the flags for each, by its name."""
    rng = random.Random(1)

    def ids(count):
        return rng.choices(range(110, 250), k=count)

    records = {
        "pretrain": [{"input_ids": ids(rng.randint(tokens // 2, 2 * tokens))} for _ in range(16)],
        "finetune": [dict.fromkeys(("input_ids", "labels"), ids(tokens + 1)) for _ in range(16)],
        "dpo": [{"prompt": own, "chosen": "b" * tokens, "rejected": "c" * tokens} for own in "defghijklmnopqrs"],
        "classify": [{"input_ids": ids(tokens), "label": number % 2} for number in range(16)],
        "seq2seq": [{"input_ids": ids(tokens), "labels": ids(targets or tokens)} for _ in range(16)],
    }
    flags = {}
    for name, rows in records.items():
        path = Path(folder, f"{name}.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags[name] = f"--data.train {path} --data.seq_len {tokens} --data.holdout 0 --workers 0 --max_steps 3"
    flags["seq2seq"] += f" --data.target_len {targets or tokens}"
    flags["pretrain"] += " --tune_allocator false"
    return flags | {"distill": flags["finetune"]}


def measure(recipe, flags):
    """Returns the bytes, and the run's layout."""
    take, layouts, held = TrainStep.take, [], set()

    def marked(step):
        with record_function("a step"):
            result = take(step)
        layouts.append(step.executor.engine.layout)
        if len(layouts) == STEPS:
            layouts[0].world.barrier()
            plain = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
            held.update(each.untyped_storage().data_ptr() for each in plain if each.layout == torch.strided)
            raise Enough
        return result

    with (
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
        mock.patch.object(TrainStep, "take", marked),
        mock.patch.object(sys, "argv", [str(recipe), *flags]),
        suppress(Enough),
    ):
        runpy.run_path(str(recipe), run_name="__main__")
    return peak_in_steps(profiler, held if layouts[0].world.size > 1 else None), layouts[0].sizes


def peak_in_steps(profiler, held):
    """The profiler misses a free on one of gloo's threads. Given the addresses `held` at the end, it is left out."""
    events, changes, steps = list(profiler.profiler.kineto_results.experimental_event_tree()), [], []
    while events:
        event = events.pop()
        events += event.children
        if event.tag == _EventType.Allocation:
            changes.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
        elif event.name == "a step":
            steps.append(range(event.start_time_ns, event.end_time_ns))
    live, seen = {}, []
    for time, address, size in sorted(changes):
        if size > 0:
            live[address] = (time, size)
        elif address in live:
            seen += [live.pop(address), (time, size)]
    seen += [made for address, made in live.items() if held is None or address in held]
    times, sizes = zip(*sorted(seen), strict=True)
    return max(total for time, total in zip(times, accumulate(sizes), strict=True) if any(time in s for s in steps))


def planned(recipe, flags, sizes=None):
    sizes = sizes or Sizes()
    plan = Plan(run_to_trainer(Path(recipe), flags, on_cpu=True), on_cpu=True)
    outcome = plan.outcome(Devices.of_this_cpu(sizes.processes), sizes)
    assert not plan.training.failure, plan.training.failure
    return outcome


if __name__ == "__main__":
    torch.set_num_threads(1)
    recipe, *flags = sys.argv[1:]
    peak, sizes = measure(recipe, flags)
    peak = join().combine(peak, max) if sizes.pipeline > 1 else peak
    if os.environ.get("RANK", "0") == "0":
        print("measured:", json.dumps({"peak": peak, "sizes": vars(sizes)}), flush=True)
