import gc
import json
import math
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

from tests.support import (
    ROOT,
    TINY,
    Tagging,
    final_weights,
    finish,
    flat,
    network,
    records,
    rows,
    start_launcher,
    trainer,
)
from tests.tasks.test_causal_lm import build
from toolkit import Hook
from toolkit.hooks import MonitorConfig, monitors
from toolkit.models.flops import flops_per_token
from toolkit.runtime import dry_run

EVERYTHING = (
    "--monitor.speed --monitor.health --monitor.memory --monitor.profile 2-3 --monitor.dump_batches 1 "
    "--monitor.dump_activations model.layers.*.mlp --monitor.gc_every 2 --alerts.stall_minutes 9"
)
RUN = f"{TINY} --data.train prose.txt --max_steps 4 --log.every 1 --eval.every 2 --micro_batch_size 1"


@pytest.mark.slow
def test_every_diagnostic_on_and_off_gives_the_same_weights(recipe):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = f"{RUN} --model.overrides.attention_dropout 0.1 --log.tensorboard true --activation_checkpointing"
    assert recipe(f"{flags} --output_dir off") == 0
    assert recipe(f"{flags} {EVERYTHING} --sample.each_eval --output_dir on") == 0
    assert torch.equal(final_weights("on"), final_weights("off")) and gc.isenabled()
    assert not [key for key in records("off")[-1] if key.startswith(("health/", "memory/", "speed/mfu"))]
    trace = json.loads(Path("on/profile/steps-2-3-rank-0.json").read_text())
    assert sum("Optimizer.step" in event.get("name", "") for event in trace["traceEvents"]) == 2
    assert len(list(Path("on/dumps").iterdir())) == 4
    assert [each.step for each in EventAccumulator("on/tensorboard").Reload().Tensors("samples/1/text_summary")] == [
        2,
        4,
    ]


@pytest.mark.slow
@pytest.mark.matrix
def test_the_figures_hold_under_sharding_and_a_slow_rank_is_named(recipe, tmp_path):
    script = tmp_path / "slow.py"
    script.write_text(
        "import os, runpy, time\nfrom toolkit.loader.loader import Loader\npeek = Loader.peek\n"
        "Loader.peek = lambda loader: (time.sleep(0.3 * int(os.environ['RANK']) * (loader._next is None)), "
        "peek(loader))[1]\n"
        f"runpy.run_path('{ROOT}/recipes/pretrain.py', run_name='__main__')"
    )
    flags = f"{RUN} {EVERYTHING} --optim.name sgd --eval.max_rows 1 --micro_batch_size auto"
    output = finish(start_launcher("cpu_fsdp", script, *flags.split(), "--output_dir", "two", cwd=tmp_path))
    assert "Rank 1 on" in output and "auto is 2" in output and Path("two/profile/steps-2-3-rank-1.json").exists()
    assert recipe(f"{flags} --output_dir one") == 0
    two, one = (
        {key: value for key, value in records(run)[-1].items() if key.startswith("health/")} for run in ("two", "one")
    )
    assert two == pytest.approx(one, rel=1e-5) and "health/grad_norm/model.layers.1" in one


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_flops_equal_torchs_counter(kind):
    model = build(kind)
    model.set_attn_implementation("eager")
    if kind == "mixtral":
        model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.randint(90, (2, 24))).logits.sum().backward()
    assert flops_per_token(model, 24) * 48 == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_speed_figures():
    class Slow(Tagging):
        def loss(self, model, batch):
            time.sleep(0.02)
            return super().loss(model, batch)

    last = trainer(
        {"max_steps": 3, "log.every": 0}, task=Slow(), hooks=(hooks := monitors(MonitorConfig(speed=True)))
    ).fit()
    assert last["speed/tflops"] == pytest.approx(6 * (6 * 16 + 16 * 4) * last["speed/tokens_per_second"] / 1e12)
    assert last["speed/mfu"] == pytest.approx(last["speed/tflops"] * 1e12 / hooks[0].peak)
    phases = sum(last[f"speed/{phase}_seconds"] for phase in ("data", "forward", "backward", "optimizer"))
    assert 0.06 <= last["speed/forward_seconds"] <= phases <= 12 / last["speed/tokens_per_second"]


def test_health_figures():
    model = network()
    Tagging().loss(model, default_collate(rows()[:4]))[0].backward()
    norms = [torch.cat([p.grad.flatten() for p in model[index].parameters()]).norm().item() for index in (0, 3)]
    settings = {
        "max_steps": 1,
        "shuffle": False,
        "optim": {"name": "muon", "lr": 0.1, "max_grad_norm": 0.01, "args": {"adamw_lr": 0.02}},
    }
    last = (ours := trainer(settings, hooks=monitors(MonitorConfig(health=True)))).fit()
    expected = {
        "grad_norm/0": norms[0],
        "grad_norm/3": norms[1],
        "grad_norm_clipped": 0.01,
        "lr/muon": 0.1,
        "lr/decay": 0.02,
    }
    expected["param_norm"] = flat(ours.model).norm().item()
    assert {key: last[f"health/{key}"] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_a_step_that_is_not_finite_names_its_rows_and_parameters():
    data = rows(8)
    data[6]["x"] = data[6]["x"] * math.nan
    reasons = [step.reason for step in trainer({"micro_batch_size": 1}, data=data).steps() if not step.updated]
    assert len(reasons) == 1 and "the loss of rows 6; the gradient of 0.weight, 0.bias, 3.weight, 3.bias" in reasons[0]


def test_memory_and_dumps_equal_direct_computations(tmp_path):
    model = nn.Sequential(nn.Linear(6, 50), nn.Linear(50, 4))
    expected, weights = model[0](default_collate(rows()[:4])["x"]).detach(), len(flat(model)) * 4
    hooks = monitors(MonitorConfig(memory=True, dump_activations=["0"]))
    trainer({"max_steps": 2, "shuffle": False, "output_dir": tmp_path}, model, hooks=hooks).fit()
    assert [hooks[0].sizes[key] for key in ("parameters", "gradients", "optimizer state")] == [
        weights,
        weights,
        2 * weights + 4 * 4,
    ]
    assert (hooks[0].activations["0"], hooks[0].activations["1"]) == (4 * 3 * 6 * 4, 4 * 3 * 50 * 4)
    (path,) = (tmp_path / "dumps").iterdir()
    assert torch.equal(load_file(path)["0"], expected) and load_file(path)["batch/index"].tolist() == [0, 1, 2, 3]


def test_a_skipped_batch_leaves_no_hook_behind_for_the_next_dump(tmp_path):
    hooks = monitors(MonitorConfig(dump_batches=2, dump_activations=["0"]))
    trainer({"max_steps": 2, "skip_batches": "1", "output_dir": tmp_path}, hooks=hooks).fit()
    (path,) = (tmp_path / "dumps").iterdir()
    assert [name for name in load_file(path) if not name.startswith("batch")] == ["0"]


def test_speed_is_monitored_on_a_batch_whose_rows_only_its_task_can_count():
    class Opaque(Tagging):
        def loss(self, model, batch):
            return super().loss(model, batch.inner)

        def weight(self, batch):
            return super().weight(batch.inner)

        def tokens(self, batch):
            return 5

    def collate(rows):
        return SimpleNamespace(inner=default_collate(rows))

    made = trainer({"max_steps": 2}, task=Opaque(), collate=collate, hooks=monitors(MonitorConfig(speed=True)))
    assert made.fit()["speed/tflops"] > 0 and made.metrics["train/tokens"] == 10


@pytest.mark.parametrize("name", ["adamw", "muon", "adagrad"])
def test_a_dry_run_takes_the_longest_rows_and_leaves_no_trace(tmp_path, name, said):
    class Sized(Tagging):
        def loss(self, model, batch):
            seen.append((batch["index"].tolist(), len(dry.optimizer.state)))
            return super().loss(model, batch)

        def tokens(self, batch):
            return 9 if 5 in batch["index"] else 1

    def model():
        return nn.Sequential(nn.BatchNorm1d(3), network(0.2))

    seen, settings = [], {"optim": {"name": name, "weight_decay": 0.1}}
    dry = trainer({**settings, "dry_run": True, "output_dir": tmp_path / "run"}, model(), Sized())
    assert (
        dry.fit()["memory/peak_gb"] > 0
        and any(indices.count(5) >= 3 and states == 6 for indices, states in seen)
        and "for 6 steps" in said()
    )
    assert not list(tmp_path.iterdir())
    dry.config.dry_run, plain = False, trainer(settings, model())
    dry.fit(), plain.fit()
    torch.testing.assert_close(dry.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_auto_finds_what_fits_and_keeps_its_choice(tmp_path, monkeypatch):
    largest, sizes = [0], []

    class Growing(Tagging):
        def loss(self, model, batch):
            largest[0] = max(largest[0], len(batch["x"]))
            return super().loss(model, batch)

    class Sizes(Hook):
        def on_batch_start(self, trainer, batch):
            sizes.append(len(batch["x"]))

    monkeypatch.setattr(dry_run, "peak_memory", lambda device: 200 + 100 * largest[0])
    settings = {"micro_batch_size": "auto", "batch_size": 20, "max_steps": 2, "stop_after": 1, "output_dir": tmp_path}
    for limit in (1000, 10**6):  # 85% of 1000 has room for 6 rows, which makes 4 passes of 5.
        monkeypatch.setattr(dry_run, "memory_limit", lambda device, limit=limit: limit)
        (ours := trainer(settings, task=Growing(), data=rows(40), hooks=[Sizes()])).fit()
    plain = trainer({"micro_batch_size": 5, "batch_size": 20, "max_steps": 2}, data=rows(40))
    plain.fit()
    assert largest[0] == 6 and sizes == [5] * 8 and torch.equal(flat(ours.model), flat(plain.model))


def test_auto_loses_no_row_of_a_generator():
    runs = [trainer({"micro_batch_size": size, "shuffle": False}, data=iter(rows())) for size in ("auto", 4)]
    assert runs[0].fit()["train/tokens"] == runs[1].fit()["train/tokens"] and torch.equal(
        *(flat(each.model) for each in runs)
    )
