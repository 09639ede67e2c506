"""A small model's run on many ranks. It writes what each phase took, on the ranks and replicas that it is given."""

import json
import sys
import threading
from pathlib import Path

import torch
from torch import nn

from tests.scale.simulation import simulate
from tests.support import ROOT, Tagging, rows, trainer
from toolkit.checkpoint import writers
from toolkit.hooks import speed
from toolkit.metrics import Accuracy

TOOLKIT = str(ROOT / "toolkit")


def program(rank):
    def count_calls(frame, event, argument):
        if event in ("call", "c_call") and frame.f_code.co_filename.startswith(TOOLKIT):
            rank.count("calls for the manifest" if frame.f_code.co_filename.endswith("store.py") else "calls")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 256), nn.Sequential(nn.Linear(256, 256)), nn.Linear(256, 4))
    settings = {"output_dir": "run", "max_steps": 9, "stop_after": 1, "log.every": 2, "eval.every": 1}
    settings |= {"batch_size": 2 * rank.size, "checkpoint.background": False, "guard.rollbacks": 0}
    data = rows(2)[:1] * 2 * rank.size
    ours = trainer(settings, model, Tagging(), data * 9, evals=data, metrics=[Accuracy()], hooks=[speed.Speed()])
    sys.setprofile(count_calls), threading.setprofile(count_calls)
    ours.fit()
    assert ours.updates == ours.step > 0


writers.MOST_WRITERS = 2  # So that a few replicas reach it.
speed.matrix_speed = lambda *arguments, **options: 1.0
speed.peak_speed = lambda *arguments: (1.0, "a guess")
Path("counts.json").write_text(json.dumps(simulate(program, *map(int, sys.argv[1:]))))
