import copy
import math
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from tests.scripts import eight_bits as script
from tests.support import (
    ROOT,
    TINY,
    final_weights,
    finish,
    flat,
    network,
    records,
    start,
    start_launcher,
    trainer,
)
from tests.versions import TENSOR_PARALLEL
from toolkit import Engine, Hook, UsageError
from toolkit.checkpoint.saved import Saved
from toolkit.optim import OptimConfig, adamw8bit, build_optimizer, eight_bits
from toolkit.optim.adamw8bit import AdamW8Bit

torchao = pytest.importorskip("torchao.optim")
RUN = f"{TINY} --data.train prose.txt --optim.name adamw8bit --max_steps 6 --log.every 1"


def follow(make, first, gradients):
    weight = nn.Parameter(first.clone())
    optimizer = make([weight])
    for gradient in gradients:
        weight.grad = gradient.clone()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
    return weight.detach()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_tiny_gradients_take_the_same_steps_as_large_ones():
    """Those of a 70B model are near 1e-6. A power of two scales them without rounding."""
    first, gradients = noise(64, 128), [noise(64, 128, seed=seed) for seed in range(1, 20)]
    large, tiny = (
        follow(lambda weights: AdamW8Bit(weights, lr=0.01, eps=0.0), first, [each * scale for each in gradients])
        for scale in (1.0, 2.0**-24)
    )
    assert torch.equal(large, tiny) and not torch.equal(large, first)


def stored_state(folder, step):
    reader = Saved(Path(folder, f"checkpoints/step-{step:08d}"))._reader("optimizer")
    return {name: reader.read(name) for name in reader.names()}


def test_it_equals_torchaos_where_the_blocks_are_the_same(monkeypatch):
    monkeypatch.setattr(adamw8bit, "_AT_ONCE_ON_A_CPU", 1000)  # Several chunks, the last of them short.
    settings = {"lr": 2**-6, "betas": (0.875, 1 - 2**-7), "eps": 2**-20, "weight_decay": 0.125}  # Exact in fp32.
    gradients = noise(8, 40, 128)
    gradients += 0.01 * gradients.sign()  # No square is so small that torchao would round it to zero.
    ours = follow(lambda weights: AdamW8Bit(weights, **settings), noise(40, 128), gradients)
    theirs = follow(lambda weights: torchao.AdamW8bit(weights, **settings, block_size=64), noise(40, 128), gradients)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("signed", [True, False])
def test_each_value_takes_its_nearest_level(signed):
    code = eight_bits.code(signed, torch.device("cpu"))
    between = (code.levels[1:] + code.levels[:-1]) / 2
    drawn = torch.tanh(noise(20_000) * 10 ** (2 * noise(20_000, seed=1) - 2))
    values = torch.cat([code.levels, between * 1.0001, between * 0.9999, drawn, torch.tensor([-1.0, -0.0, 1e-40])])
    assert torch.equal(code.nearest(values).long(), (values[:, None] - code.levels).abs().argmin(1))
    assert code.nearest(torch.tensor([math.inf, -math.inf, math.nan])).max() == 255


@pytest.mark.parametrize("shape", [(9,), (9, 1), (5, 3), (7, 100), (3, 4, 70), (6, 10, 3, 3)])
def test_every_shape_stays_near_adamw(shape):
    first, gradients = noise(*shape), noise(30, *shape, seed=1) + noise(*shape, seed=2)
    if len(shape) == 4:
        first = first.to(memory_format=torch.channels_last)
    ours, plain = (follow(kind, first, gradients) - first for kind in (AdamW8Bit, torch.optim.AdamW))
    assert (ours - plain).norm() < 0.03 * plain.norm()


def test_a_rare_gradient_beside_large_ones_moves_its_weight_no_further_than_adamw():
    gradients = torch.ones(6, 64, 64)
    gradients[:, :, 0] = 0
    gradients[0, :, 0] = 1e-4
    kinds = (AdamW8Bit, torch.optim.AdamW, torchao.AdamW8bit)
    ours, plain, theirs = (follow(kind, torch.zeros(64, 64), gradients)[0, 0].abs() for kind in kinds)
    assert 0 < ours <= plain < theirs / 100


def test_the_compiled_update_has_one_graph_for_each_shape(monkeypatch):
    graphs, compile = [], torch.compile
    counting = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=counting, **options))
    models = [network(), network()]
    for model, update in zip(models, (adamw8bit._update, adamw8bit._compiled_update.__wrapped__()), strict=True):
        with mock.patch.object(adamw8bit, "_update", update):
            settings = {"max_steps": 4, "optim.name": "adamw8bit", "schedule.name": "cosine", "beta2.c": 0.8}
            trainer(settings | {"beta2.init": 0.1}, model).fit()
    assert len(graphs) == 2 and torch.equal(*map(flat, models))


def test_the_state_takes_under_three_tenths_of_adamws_in_memory_and_in_a_checkpoint(recipe, said):
    flags = f"{RUN} --model.overrides.hidden_size 64 --max_steps 1 --monitor.memory"
    sizes = {}
    for name in ("adamw8bit", "adamw"):
        assert recipe(f"{flags} --optim.name {name} --output_dir {name}") == 0
        sizes[name] = sum(tensor.nbytes for tensor in stored_state(name, 1).values() if tensor.ndim)
    weights = Saved(Path("adamw/checkpoints/step-00000001")).weights
    assert sizes["adamw8bit"] == sum(adamw8bit.state_bytes(weights.shape(name)) for name in weights.names())
    held = [float(line.split()[-2]) for line in said().splitlines() if line.startswith("  optimizer state")]
    assert 0.25 < sizes["adamw8bit"] / sizes["adamw"] < 0.3 and 0.25 < held[0] / held[1] < 0.3


def test_a_resume_is_exact_with_schedules_monitors_and_a_dry_run(recipe):
    flags = f"{RUN} --beta2.init 0.5 --beta2.c 0.8"
    assert recipe(f"{flags} --output_dir whole") == 0
    for _ in range(2):
        assert recipe(f"{flags} --dry_run --output_dir parts") == 0
        assert recipe(f"{flags} --stop_after 3 --monitor.memory --monitor.health --output_dir parts") == 0
    assert torch.equal(final_weights("parts"), final_weights("whole"))
    torch.testing.assert_close(stored_state("parts", 6), stored_state("whole", 6), rtol=0, atol=0)
    losses = [record["train/loss"] for record in records("whole") if "train/loss" in record]
    assert losses[-1] < losses[0]


def test_a_rollback_equals_skipping_the_same_steps(tmp_path, said):
    class Poison(Hook):
        def on_gradients(self, trainer):
            if trainer.step + 1 in (4, 5):
                next(trainer.model.parameters()).grad.fill_(math.nan)

    settings = {"max_steps": 8, "optim": {"name": "adamw8bit", "lr": 0.01}, "checkpoint.every": 2}
    faulty = trainer(settings | {"output_dir": tmp_path, "guard.patience": 2}, hooks=[Poison()])
    faulty.fit()
    clean = trainer(settings | {"skip_batches": "4-5"})
    clean.fit()
    assert "step 2" in said() and torch.equal(flat(faulty.model), flat(clean.model))


def test_torchs_state_dict_keeps_the_codes():
    model, other = network(), network()
    optimizer = AdamW8Bit(model.parameters())
    model(noise(3, 6)).sum().backward()
    optimizer.step()
    loaded = AdamW8Bit(other.parameters())
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(loaded.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize("names", [("adamw", "adamw8bit"), ("adamw8bit", "adamw")])
def test_the_state_of_another_optimizer_is_refused(tmp_path, names):
    def engine(name):
        return Engine(network(), lambda model: build_optimizer(model, OptimConfig(name)))

    first = engine(names[0])
    first.backward(first(noise(3, 6)).sum())
    first.step()
    first.accelerator.save_state(tmp_path)
    second = engine(names[1])
    with pytest.raises(UsageError, match="another optimizer"):
        second.accelerator.load_state(tmp_path)


def test_without_torchao_the_error_names_the_extra(recipe, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torchao.optim", None)
    assert recipe(RUN) == 2
    assert "pip install 'accelerate-toolkit[adamw8bit]'" in capsys.readouterr().err and not Path("runs").exists()


@pytest.mark.matrix
def test_torchao_is_imported_only_for_it_and_says_nothing(recipe):
    assert recipe(f"{TINY} --data.train prose.txt --max_steps 1 --output_dir base") == 0
    program = f"""
import runpy, sys
def run(flags):
    sys.argv = ["recipe", *flags.split()]
    runpy.run_path({str(ROOT / "recipes/finetune.py")!r}, run_name="__main__")
flags = "--model.name base/model --lora.rank 2 --data.train rows.jsonl --max_steps 1 --workers 0"
run(flags)
assert not [name for name in sys.modules if name.startswith("torchao")]
run(flags + " --optim.name adamw8bit")
assert sys.modules["torchao.utils"].__file__
"""
    Path("rows.jsonl").write_text("".join(f'{{"prompt": "a{n}", "completion": "b"}}\n' for n in range(20)))
    output = finish(start(sys.executable, "-c", program, fresh=True, CXX="/no/compiler"))
    assert "AdamW8Bit" in output and "torchao/" not in output and "_pytree" not in output


LAYOUTS = [
    pytest.param("cpu_fsdp", 2, 1, {}, id="fsdp", marks=pytest.mark.matrix),
    pytest.param("cpu_ddp", 2, 1, {}, id="ddp", marks=pytest.mark.soak),
    pytest.param("cpu_ddp", 2, 2, {}, id="tensor", marks=[pytest.mark.soak, TENSOR_PARALLEL]),
    pytest.param("cpu_fsdp", 4, 2, {}, id="tensor-and-fsdp", marks=[pytest.mark.soak, TENSOR_PARALLEL]),
    pytest.param("cpu_fsdp", 4, 1, {"PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "2"}, id="hsdp", marks=pytest.mark.soak),
]


@pytest.mark.parametrize(("config", "processes", "tensor", "variables"), LAYOUTS)
def test_every_layout_has_the_same_state_and_resumes_any_others(tmp_path, config, processes, tensor, variables):
    one, out = tmp_path / "one", tmp_path / "ranks"
    script.train(one)
    options = ["--num_processes", processes, "--mixed_precision", "no"]
    finish(start_launcher(config, *options, script.__file__, out, tensor, one, **variables))
    script.train(out / "to-one", **{"checkpoint.resume": out / "whole/checkpoints/step-00000002"})
    for run, reference in [("whole", one), ("from-one", one), ("to-one", one), ("bf16-parts", out / "bf16")]:
        assert torch.equal(final_weights(out / run), final_weights(reference)), run
        torch.testing.assert_close(stored_state(out / run, 4), stored_state(reference, 4), rtol=0, atol=0)
