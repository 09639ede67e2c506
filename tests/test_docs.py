import json
import re
import runpy
import shlex
from pathlib import Path

import pyarrow.parquet
import pytest
import torch

from docs import generate
from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import ROOT, TINY, prose, records
from tests.test_tutorials import PAGES as TUTORIALS
from toolkit.cli import main as toolkit

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES.remove(ROOT / "docs/changelog.md")  # It names flags that are gone.
COMMAND = re.compile(r"(?m)^(?:accelerate launch|python) recipes/(\w+)\.py([^#\n]*)")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("google-t5/t5-small", "t5", "Seq2SeqLM")
    names = {}  # Later examples on a page build on earlier ones.
    torch.manual_seed(0)
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)


def test_every_link_and_flag_exists(recipe, capsys):
    for name in ("pretrain", "finetune", "dpo", "seq2seq", "classify", "distill"):
        recipe("--help_all", name)
    known = set(re.findall(r"--[\w.]*\w", capsys.readouterr().out))
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
        for flag in re.findall(r"--[a-z0-9]+\.[a-z_]+", page.read_text()):
            assert flag in known, (page.name, flag)


def test_the_first_page_links_to_every_page():
    index = (ROOT / "docs/index.md").read_text()
    names = [str(page.relative_to(ROOT / "docs")) for page in PAGES[1:] if page.name != "index.md"]
    assert not [name for name in names if f"]({name})" not in index]


@pytest.mark.parametrize("name", generate.PAGES)
def test_the_reference_is_current(name):
    assert (ROOT / "docs" / name).read_text() == generate.PAGES[name](), "Run `make docs`."


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page not in TUTORIALS and COMMAND.search(page.read_text())],
    ids=lambda page: page.name,
)
def test_the_commands_run(page, recipe):
    """For one step, in a folder from `toolkit init` where tiny models have the names of those on the Hub."""
    toolkit(["init", "."])
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        save_model(name, num_hidden_layers=4)
    for name in ("google-t5/t5-small", "with-braces"):
        save_model(name, "t5", "Seq2SeqLM")
    write_lines("pairs.jsonl", [{"source": "a" * length, "target": "b"} for length in range(1, 9)])
    Path("corpus").mkdir()
    for name in ("corpus.txt", "corpus/a.txt"):
        Path(name).write_text(prose(400))
    write_lines("chats.jsonl", [{"prompt": "a" * length, "completion": "b"} for length in range(1, 9)])
    write_lines("preferences.jsonl", [{"prompt": "a" * size, "chosen": "b", "rejected": "c"} for size in range(1, 9)])
    Path("run.yaml").write_text("data: {train: corpus.txt}")
    for name, content in re.findall(r"Save\sit\sas\s`(\w+\.yaml)`:\n\n```yaml\n(.*?)```", page.read_text(), re.DOTALL):
        Path(name).write_text(content)
    for script in re.findall(r"run\sit\sonce:\n\n```py\n(.*?)```", page.read_text(), re.DOTALL):
        write_lines("gsm8k.jsonl", [{"question": str(size), "answer": "<<1>>1"} for size in range(320)])
        Path("rule.py").write_text(script)
        runpy.run_path("rule.py", run_name="__main__")
    for name, flags in COMMAND.findall(page.read_text()):
        assert "://" not in flags, "These commands are run, so none may name a service. Write RECIPE for the script."
        short = "--sample.tokens 1" if name == "pretrain" else ""
        flags = shlex.split(f"{flags} --max_steps 1 {short} {QUICK}")
        assert recipe(flags, name) == 0, flags


def test_the_mixture_example_runs(recipe):
    Path("web").mkdir()
    with pyarrow.output_stream("web/a.jsonl.zst") as file:
        file.write(json.dumps({"text": prose(200)}).encode())
    pyarrow.parquet.write_table(pyarrow.table({"content": [prose(200, 1)]}), "code.parquet")
    Path("wiki.txt").write_text(prose(50, 2)), write_lines("held-out.jsonl", [{"text": prose(50, 3)}])
    Path("mix.yaml").write_text(
        re.search(r"```yaml\n(.*?)```", (ROOT / "docs/guides/data.md").read_text(), re.DOTALL)[1]
    )
    assert recipe(f"{TINY} --config mix.yaml --batch_size 10 --max_steps 1 --output_dir run") == 0
    assert [records("run")[0][f"train/{name}/tokens"] / 32 for name in ("web", "code")] == pytest.approx([8, 2], abs=1)
