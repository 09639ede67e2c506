"""Two ranks that are given different things, one case after another. Each refusal is printed."""

import os
import sys

import torch

from tests.support import network, rows, trainer
from toolkit import RecipeConfig, UsageError, launch

RANK = int(os.environ["RANK"])


def attempt(name, settings, **options):
    try:
        trainer({"max_steps": 4, "output_dir": name, **settings}, network(), **options).fit()
    except UsageError as error:
        print(f"{name}: {error}", flush=True) if RANK == 0 else None


def edited():
    data = rows()
    data[11]["y"] = torch.full((3,), RANK)
    return data


attempt("flags", {"optim.lr": 0.1 + RANK})
attempt("data", {}, data=edited())
attempt("scored", {}, evals=edited())
attempt("resumed", {"stop_after": 2, "workers": 0, "time_limit": 9 + RANK})
attempt("resumed", {}, data=edited() if RANK else rows())
sys.argv += ["--batch_size", str(8 + RANK)]
launch(lambda config: print("the recipe ran"), RecipeConfig)
