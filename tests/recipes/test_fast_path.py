"""What a run takes by default on a GPU, rehearsed on the CPU."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import yaml

from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import records
from tests.tasks.flash import flash_on_the_cpu
from toolkit.distributed import launcher, precision
from toolkit.distributed.world import join

RUN = (
    "--model.tokenizer bytes --model.overrides.hidden_size 32 --model.overrides.num_hidden_layers 2 "
    f"--data.train prose.txt --data.documents paragraph --data.seq_len 64 --batch_size 4 --max_steps 4 {QUICK}"
)


@pytest.mark.parametrize(
    ("device", "has_bf16", "asked", "told", "typed", "expected"),
    [
        ("cuda", True, None, None, [], "bf16"),
        ("cuda", True, None, "no", [], "bf16"),  # As plain `accelerate launch` says.
        ("cuda", True, None, "no", ["--mixed_precision", "no"], "fp32"),
        ("cuda", True, None, "fp16", [], "fp16"),
        ("cuda", True, "fp32", "bf16", [], "fp32"),
        ("cuda", False, None, "no", [], "fp32"),
        ("cpu", True, None, "no", [], "fp32"),
        ("cpu", True, "auto", "no", [], "bf16"),
    ],
)
def test_the_precision_that_a_launch_gets(monkeypatch, device, has_bf16, asked, told, typed, expected):
    monkeypatch.setattr(precision, "has_bf16", lambda device: has_bf16)
    monkeypatch.setattr(launcher, "launcher", lambda: launcher.Launcher(1, ["accelerate", "launch", *typed], {}))
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    if told:
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", told)
    assert precision.resolve_precision(asked, replace(join(), device=torch.device(device))) == expected


@pytest.fixture
def take_a_gpu(monkeypatch):
    """From the call on, the default precision is chosen as on a GPU that has bf16."""

    def take():
        usual = precision._default
        monkeypatch.setattr(precision, "has_bf16", lambda device: True)
        monkeypatch.setattr(precision, "_default", lambda device: usual(SimpleNamespace(type="cuda")))

    return take


def stored_precision():
    (run,) = Path("runs").iterdir()
    return yaml.safe_load((run / "config.yaml").read_text())["precision"], records(run)[-1]["step"]


def test_no_flags_give_bf16_variable_length_attention_and_the_chunked_head(recipe, take_a_gpu, said):
    take_a_gpu()
    with flash_on_the_cpu() as calls:
        assert recipe(RUN) == 0
    assert stored_precision() == ("bf16", 4) and len(calls) >= 2 * 4
    assert "head and loss in chunks" in said() and "without padding" in said()


def test_a_run_that_began_in_fp32_carries_on_in_it(recipe, take_a_gpu):
    assert recipe(f"{RUN} --stop_after 2") == 0
    take_a_gpu()
    assert recipe(RUN) == 0
    assert stored_precision() == ("fp32", 4)


class Graph(NamedTuple):
    trains: bool
    operators: str
    sizes: set
    """Of its inputs' dimensions, with "any" for a dynamic one."""


@pytest.fixture
def graphs(monkeypatch):
    """Each that the model's blocks compile."""
    made, compile_module = [], torch.nn.Module.compile

    def backend(graph, inputs):
        inputs = (node.meta["example_value"] for node in graph.graph.nodes if node.op == "placeholder")
        shapes = (each.shape for each in inputs if torch.is_tensor(each) and each.is_floating_point())
        sizes = {size if type(size) is int else "any" for shape in shapes for size in shape}
        made.append(Graph(torch.is_grad_enabled(), " ".join(str(node.target) for node in graph.graph.nodes), sizes))
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch.nn.Module, "compile", lambda self: compile_module(self, backend=backend))
    yield made
    torch.compiler.reset()


@pytest.mark.slow
def test_training_compiles_one_graph_of_a_fixed_length_and_checks_and_samples_none(recipe, graphs, said):
    with flash_on_the_cpu():
        flags = "--precision bf16 --compile --micro_batch_size auto --sample.tokens 9 --data.holdout 0"
        assert recipe(f"{RUN} {flags} --model.overrides.attention_dropout 0.1") == 0
    (only,) = graphs
    assert only.trains and 4 * 64 in only.sizes and "any" not in only.sizes and "_flash_attention" in only.operators
    assert "Sample:" in said()


def fine_tune(recipe, kind, **sizes):
    save_model("base", kind, intermediate_size=32, num_key_value_heads=2, sliding_window=8, **sizes)
    write_lines("rows.jsonl", [{"prompt": "a" * n, "completion": "b" * (n % 7 + 1)} for n in range(1, 17)])
    flags = f"--model.name base --data.train rows.jsonl --data.holdout 0 --batch_size 4 --max_steps 4 {QUICK}"
    with flash_on_the_cpu():
        for more in ("--output_dir plain", "--output_dir compiled --compile"):
            assert recipe(f"{flags} --precision bf16 {more}", "finetune") == 0
    assert records("compiled")[-1]["train/loss"] == pytest.approx(records("plain")[-1]["train/loss"], rel=1e-3)


@pytest.mark.slow
def test_lengths_that_vary_take_one_more_graph_with_a_window(recipe, graphs):
    fine_tune(recipe, "mistral")
    assert [(graph.trains, "any" in graph.sizes) for graph in graphs] == [(True, False), (True, True)]


@pytest.mark.slow
def test_compiled_experts_keep_the_grouped_product(recipe, graphs):
    fine_tune(recipe, "mixtral", num_local_experts=4)
    operators = " ".join(graph.operators for graph in graphs)
    assert "grouped_mm" in operators and "fallback" not in operators
