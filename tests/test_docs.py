import re

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, {})


def test_every_link_and_flag_exists(recipe, capsys):
    for name in ("pretrain", "finetune", "seq2seq", "classify", "distill"):
        recipe("--help", name)
    known = set(re.findall(r"--[\w.]*\w", capsys.readouterr().out))
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
        for flag in re.findall(r"--[a-z0-9]+\.[a-z_]+", page.read_text()):
            assert flag in known, (page.name, flag)
