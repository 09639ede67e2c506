"""The task contract and `save_state` under one launch, for comparison with one process: contract.py OUT"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import schedulefree
import torch
import torch.distributed.nn.functional as collectives
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.distributed.tensor import DTensor

from tests.support import network, rows, trainer
from tests.tasks.plain import Plain
from toolkit import Engine, ExtraModule, Row, Runner, StepContext, Task, UsageError
from toolkit.data import answer_row, collate_rows
from toolkit.optim import Beta2Config, ScheduleConfig, Schedules
from toolkit.tasks import CausalLM, Distillation

SGD = {"name": "sgd", "lr": 0.1, "args": {"momentum": 0.5}}


def blocks(dropout=0.0, seed=0):
    return nn.Sequential(network(dropout, seed), nn.Sequential(nn.Linear(4, 4)))


def whole(module):
    tensors = (each.full_tensor() if isinstance(each, DTensor) else each for each in module.parameters())
    return torch.cat([each.detach().flatten() for each in tensors]).tolist()


def own_loop(kind, steps, resume=None):
    """Its data and its dropout come from the global generator, which differs by rank."""
    model, accelerator = nn.Sequential(blocks(0.2), nn.BatchNorm1d(4)), None
    if kind == "scaler":
        accelerator = Accelerator(cpu=True)
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=2)
    optimizer = (schedulefree.AdamWScheduleFree if kind == "schedule-free" else torch.optim.AdamW)(
        model.parameters(), 0.1
    )
    if kind == "torch scheduler":
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    else:
        scheduler = Schedules(optimizer, 8, ScheduleConfig("cosine", warmup_steps=5), Beta2Config(init=0.5, c=0.8))
    engine = Engine(model, optimizer, scheduler=scheduler, max_grad_norm=0.5, accelerator=accelerator)
    torch.manual_seed(engine.accelerator.process_index)
    if resume:
        engine.accelerator.load_state(str(resume))
    for _ in steps:
        with engine.accumulating():
            engine.backward((engine(torch.randn(5, 6)) - torch.randn(5, 4)).square().mean())
        engine.backward((engine(torch.randn(5, 6)) - torch.randn(5, 4)).square().mean())
        engine.step()
    return engine


class Uneven(Task):
    """Ranks end up with different numbers of rows, and in the second step only the last row's has any."""

    def __init__(self):
        self.teacher, self.projection = blocks(0.5, seed=3), nn.Linear(4, 4)

    def extra_modules(self):
        return {
            "teacher": ExtraModule(self.teacher, trained=False),
            "projection": ExtraModule(self.projection, trained=True),
        }

    def split(self, model, mesh):
        """Its layers stay whole, and the ranks still share their rows."""

    def prepare_step(self, context, rows):
        x = torch.stack([row.data["x"] for row in rows]) if rows else torch.zeros(1, 3, 6)
        outputs = context.run(context.model, lambda model: model(x))
        shift = sum(context.gather(sum(row.data["index"] for row in rows))) / 100
        prepared = []
        for row, output in zip(rows, outputs, strict=False):
            copies = int(row.place == 4) if context.training and context.step == 2 else row.data["index"] % 4
            offset = output.sin() + (shift if context.training else 0)
            prepared += [Row(row.place, {"x": row.data["x"] * (1 + n), "offset": offset}) for n in range(copies)]
        return prepared

    def loss(self, model, batch):
        wanted = StepContext.current().run(self.teacher, lambda teacher: teacher(batch["x"]))
        return F.mse_loss(self.projection(model(batch["x"])), wanted + batch["offset"])


def contrastive(model, batch, gather=False):
    first, second = model(batch["x"][:, 0]), model(batch["x"][:, 1])
    if gather and torch.distributed.is_initialized():
        first, second = (torch.cat(collectives.all_gather(each)) for each in (first, second))
    return F.cross_entropy(first @ second.T, torch.arange(len(first)))


def refusal(settings, loss):
    try:
        trainer({"max_steps": 1, **settings}, blocks(), loss).fit()
    except UsageError as error:
        return str(error)
    return None


def uneven(out, data, tensor, **more):
    settings = {"batch_size": 5, "micro_batch_size": 2, "optim": SGD, "parallel.tensor": tensor, "shuffle": False}
    ours = trainer({**settings, "output_dir": out, **more}, blocks(), Uneven(), data, evals=rows(7))
    last = ours.fit()
    return [*whole(ours.model), *whole(ours.task.projection), last.get("eval/validation/loss")]


def run_all(out, tensor=1):
    report = {"uneven": uneven(out / "uneven", rows(21), tensor), "stream": uneven(None, iter(rows(21)), tensor)}
    uneven(out / "stopped", rows(21), tensor, stop_after=2)
    report["resumed"] = uneven(out / "stopped", rows(21), tensor)
    if tensor > 1:
        return report

    report["own loop"] = whole(own_loop("schedules", range(8)).model)
    own_loop("schedules", range(3)).accelerator.save_state(str(out / "state"))
    report["own loop resumed"] = whole(own_loop("schedules", range(3, 8), out / "state").model)

    engine = own_loop("schedules", range(1))
    if engine.accelerator.is_main_process and not engine.splits_weights:  # As many scripts do.
        engine.accelerator.save_state(str(out / "main alone"))

    def normed(folder, **more):
        settings = {"batch_size": 6, "optim": SGD, "output_dir": out / folder, **more}
        ours = trainer(settings, nn.Sequential(nn.BatchNorm1d(3), blocks()), Uneven(), rows(24))
        ours.fit()
        return whole(ours.model)

    normed("normed in parts", stop_after=2)
    report["batch statistics"] = [normed("normed"), normed("normed in parts")]

    @dataclass
    class Local:  # It cannot be pickled.
        x: torch.Tensor

    data, stack = [Local(row["x"]) for row in rows()], lambda rows: torch.stack([row.x for row in rows])
    trainer({"max_steps": 1}, blocks(), lambda model, x: model(x).mean(), data, collate=stack).fit()

    student, teacher, answers = Plain(), Plain(), [answer_row([1, 2], [3, 4])] * 2
    for each in (student, teacher):
        each.shift = nn.Parameter(torch.zeros(97))  # The start-up check puts noise into such weights for a moment.
        each.register_forward_hook(lambda module, args, logits: logits + module.shift)
    distilling = trainer({}, student, Distillation(CausalLM(), teacher), answers, collate=collate_rows)
    report["from an equal teacher"] = distilling.fit()["train/kd_loss"]

    gathering = trainer({"batch_size": 6, "max_steps": 3, "optim": SGD}, blocks(), lambda *a: contrastive(*a, True))
    gathering.fit()
    report["gathered"] = whole(gathering.model)
    report["refusals"] = [
        refusal({"batch_size": 6}, contrastive),
        refusal({"batch_size": 2}, contrastive),
        refusal({"batch_size": 8, "micro_batch_size": 2}, lambda *given: contrastive(*given, True)),
    ]
    runner = Runner(blocks(0.5, seed=gathering.accelerator.process_index))
    report["runner"] = runner(torch.ones(1, 6))[0].tolist()
    return report


if __name__ == "__main__":
    from toolkit.distributed.world import join
    from toolkit.recipe import reporting

    with reporting():
        found = run_all(Path(sys.argv[1]), int(sys.argv[2]))
        Path(sys.argv[1], f"report-{join().rank}.json").write_text(json.dumps(found))
