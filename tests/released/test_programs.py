"""Users hold copies of the released recipes and examples. These are such copies, and are never edited."""

import re
from pathlib import Path

import pytest
import torch

from tests.recipes.support import QUICK, save_model, write_lines
from tests.released.support import HERE, RELEASES
from tests.support import TINY, flat, records, start
from tests.test_notebooks import execute, result

PAIRS = "--data.train pairs.jsonl"
COMMANDS = [
    ("pretrain", f"{TINY} --model.tokenizer bpe --model.overrides.vocab_size 300 --data.train prose.txt"),
    ("finetune", f"--model.name llama {PAIRS} --lora.rank 2"),
    ("dpo", "--model.name llama --data.train preferences.jsonl"),
    ("seq2seq", f"--model.name t5 {PAIRS}"),
    ("classify", f"--model.name bert {PAIRS} --data.text_column prompt --data.label_column completion"),
    ("distill", "--teacher.name llama --student.layers 1 --data.train prose.txt --data.seq_len 32"),
    ("distill", f"--teacher.name llama --student.layers 1 {PAIRS} --teacher.top_k 4 --teacher.cache cache"),
]


def label(value):
    return str(value.relative_to(HERE)) if isinstance(value, Path) else None


@pytest.mark.parametrize(
    ("script", "flags"),
    [(script, flags) for name, flags in COMMANDS for script in sorted(HERE.glob(f"*/recipes/{name}.py"))],
    ids=label,
)
def test_a_released_recipe_stops_resumes_and_trains_as_todays_does(recipe, script, flags):
    name = script.stem
    write_lines("preferences.jsonl", [{"prompt": "a" * n, "chosen": "x", "rejected": "y"} for n in range(1, 21)])
    save_model("llama"), save_model("t5", "t5", "Seq2SeqLM"), save_model("bert", "bert", "")
    write_lines("pairs.jsonl", [{"prompt": "a" * n, "completion": "xy"[n % 2]} for n in range(1, 21)])
    flags = f"{flags} --max_steps 3 --batch_size 4 {QUICK}"
    for _ in range(2):
        assert recipe(f"{flags} --stop_after 2", name, script.parent) == 0
    (released,) = Path("runs").iterdir()
    assert recipe(f"{flags} --output_dir today", name) == 0
    assert records(released)[-1]["eval/validation/loss"] == records("today")[-1]["eval/validation/loss"]
    assert (released / "model/model.safetensors").read_bytes() == Path("today/model/model.safetensors").read_bytes()


@pytest.mark.parametrize("script", sorted(HERE.glob("*/recipes/convolution.py")), ids=label)
def test_the_recipe_of_a_released_tutorial_learns(recipe, script):
    flags = "--data.train prose.txt --data.seq_len 32 --width 16 --gamma 2 --optim.lr 0.03 --max_steps 10"
    assert recipe(f"{flags} --eval.at_start --output_dir run", script.stem, script.parent) == 0
    before, after = (records("run")[index]["eval/validation/surprises"] for index in (0, -1))
    assert after < before / 2


@pytest.mark.parametrize("page", sorted(HERE.glob("*/manual/*.md")), ids=label)
def test_the_released_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("google-t5/t5-small", "t5", "Seq2SeqLM")
    names = {}
    torch.manual_seed(0)
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)
    models = [each for each in names.values() if isinstance(each, torch.nn.Module)]
    assert len(names) > 1 and all(flat(each).isfinite().all() for each in models)
    assert models or "0.1.0" not in page.parts


@pytest.mark.parametrize("release", RELEASES, ids=label)
@pytest.mark.parametrize(
    ("name", "cell", "low", "high"),
    [("own_parts", 2, 0, 0.05), ("own_loop", -1, 0.85, 1), ("two_processes", -1, 0, 0.02)],
)
@pytest.mark.slow
def test_the_released_notebooks_run(tmp_path, monkeypatch, release, name, cell, low, high):
    # Today's notebooks get new interpreters, which also show what the imports print.
    launch_kernel = "jupyter_client.provisioning.local_provisioner.launch_kernel"
    monkeypatch.setattr(launch_kernel, lambda command, **_: start(*command, cwd=tmp_path))
    assert low <= float(result(execute(name, tmp_path, home=release / "manual")[cell])) <= high
