"""Which causal families take context and pipeline parallel. Launch it with accelerate_configs/cpu_ddp.yaml.

A tiny model of each takes a step on two ranks, and its gradients are held against each row alone in one process.
"""

import argparse
import copy
import gc
import logging
import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
import transformers
from families import TEXTS, TOLERANCE, each_alone, tiny
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from toolkit import Hook, TrainConfig, Trainer, UsageError
from toolkit.data import answer_row, collate_rows
from toolkit.distributed.world import join
from toolkit.recipe import reporting
from toolkit.tasks import CausalLM


class Gradients(Hook):
    def on_gradients(self, trainer: Trainer) -> None:
        self.own = {name: each.grad.clone() for name, each in trainer.model.named_parameters() if each.grad is not None}


def outcome(model: Any, expected: torch.Tensor, way: str) -> str:
    shapes = {name: each.shape for name, each in model.named_parameters() if each.requires_grad}
    rows, gradients = [answer_row(text[:1], text[1:]) for text in TEXTS], Gradients()
    config = TrainConfig.from_dict({"max_steps": 1, "batch_size": len(rows), f"parallel.{way}": 2})
    try:
        Trainer(model, CausalLM(), rows, config, collate=collate_rows, hooks=[gradients]).fit()
    except UsageError:
        return "Refused"
    first, second = join().gather(gradients.own)
    for ranks in (first | second, second | first):  # Both copies of what the ranks share.
        found = torch.cat([ranks.get(name, torch.zeros(shape)).flatten() for name, shape in shapes.items()])
        if not (found - expected).norm() < TOLERANCE * expected.norm():
            return "WRONG"
    return "Yes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), help="Default: all.")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    logging.disable(logging.WARNING)
    gc.freeze()  # Each Trainer would have the libraries' objects walked again.
    world, outcomes = join(), defaultdict(list)
    for family in parser.parse_args().families:
        expected = None
        with suppress(Exception):  # benchmarks/families.py lists these, and those whose training is random.
            model = tiny(family)
            once, again = (each_alone(copy.deepcopy(model))[1] for _ in range(2))
            expected = once if torch.equal(once, again) else None
        if expected is not None:
            found = [outcome(copy.deepcopy(model), expected, way) for way in ("context", "pipeline")]
            outcomes[tuple(found)].append(family)
            if world.is_main:
                print(family, *found, sep=": ", file=sys.stderr)
    if world.is_main:
        print(f"transformers {transformers.__version__}\n| Context | Pipeline | Families |")
        for found, families in sorted(outcomes.items(), key=lambda item: -len(item[1])):
            print("|", " | ".join(found), f"| {len(families)}: {', '.join(families)} |")
    if any("WRONG" in found for found in outcomes):
        raise UsageError("Some families' gradients differ from those of each row alone.")


if __name__ == "__main__":
    with reporting():
        main()
