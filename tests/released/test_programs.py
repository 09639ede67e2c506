"""Users hold copies of the released recipes and examples. These are such copies, and are never edited."""

import re
from pathlib import Path

import pytest
import torch

from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import TINY, flat, records, start
from tests.test_notebooks import execute, result

HERE = Path(__file__).parent
PAIRS = "--data.train pairs.jsonl"
COMMANDS = [
    ("pretrain", f"{TINY} --model.tokenizer bpe --model.overrides.vocab_size 300 --data.train prose.txt"),
    ("finetune", f"--model.name llama {PAIRS} --lora.rank 2"),
    ("seq2seq", f"--model.name t5 {PAIRS}"),
    ("classify", f"--model.name bert {PAIRS} --data.text_column prompt --data.label_column completion"),
    ("distill", "--teacher.name llama --student.layers 1 --data.train prose.txt --data.seq_len 32"),
    ("distill", f"--teacher.name llama --student.layers 1 {PAIRS} --teacher.top_k 4 --teacher.cache cache"),
]


@pytest.mark.parametrize(("name", "flags"), COMMANDS)
def test_a_released_recipe_stops_resumes_and_trains_as_todays_does(recipe, name, flags):
    save_model("llama"), save_model("t5", "t5", "Seq2SeqLM"), save_model("bert", "bert", "")
    write_lines("pairs.jsonl", [{"prompt": "a" * n, "completion": "xy"[n % 2]} for n in range(1, 21)])
    flags = f"{flags} --max_steps 3 --batch_size 4 {QUICK}"
    for _ in range(2):
        assert recipe(f"{flags} --stop_after 2", name, HERE / "recipes") == 0
    (released,) = Path("runs").iterdir()
    assert recipe(f"{flags} --output_dir today", name) == 0
    assert records(released)[-1]["eval/validation/loss"] == records("today")[-1]["eval/validation/loss"]
    assert (released / "model/model.safetensors").read_bytes() == Path("today/model/model.safetensors").read_bytes()


@pytest.mark.parametrize("page", sorted(HERE.glob("manual/*.md")), ids=lambda page: page.name)
def test_the_released_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    torch.manual_seed(0)
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)
    assert flat(names.get("model") or names["student"]).isfinite().all()


@pytest.mark.parametrize(
    ("name", "cell", "low", "high"),
    [("own_parts", 2, 0, 0.05), ("own_loop", -1, 0.85, 1), ("two_processes", -1, 0, 0.02)],
)
@pytest.mark.slow
def test_the_released_notebooks_run(tmp_path, monkeypatch, name, cell, low, high):
    # Today's notebooks get new interpreters, which also show what the imports print.
    launch_kernel = "jupyter_client.provisioning.local_provisioner.launch_kernel"
    monkeypatch.setattr(launch_kernel, lambda command, **_: start(*command, cwd=tmp_path))
    assert low <= float(result(execute(name, tmp_path, home=HERE / "manual")[cell])) <= high
