"""Follow each tutorial as a reader does, with tiny models, little data and a hundredth of the steps.

A `bash` block is run. A block after "Save this as `NAME`:" or "Add this to `NAME`:" is written there. The lines of a
`text` block must begin as lines that the commands before it printed, up to their first number.
"""

import io
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.recipes.support import save_model
from tests.support import ROOT, finish, prose, start
from toolkit.cli import main as toolkit

PAGES = [*sorted((ROOT / "docs/tutorials").glob("*.md")), ROOT / "docs/guides/cluster.md"]
BLOCK = re.compile(r"(?:(?:Save\sthis\sas|Add\sthis\sto)\s`([^`]+)`:\n\n)?```(\w*)\n(.*?)```", re.DOTALL)
LENGTH = re.compile(r"((?:max_steps|max_tokens|stop_after|checkpoint\.every):? )([\de]+)")
DOWNLOADS = {
    "shakespeare.txt": prose(3000),
    "wikitext.txt": prose(9000, seed=1),
    "sst2.tsv": "".join(f"{prose(4, seed).replace(chr(10), ' ')}\t0\n" for seed in range(12)),
}


def shortened(text):
    def divided(match):
        divisor = 500 if "tokens" in match[1] else 100
        return f"{match[1]}{max(1, int(float(match[2]) / divisor))}"

    return LENGTH.sub(divided, text)


def run(line, capsys, monkeypatch):
    """What the command prints."""
    program, *arguments = shlex.split(shortened(line))
    if program == "curl":
        name = arguments[arguments.index("-o") + 1]
        Path(name).write_text(DOWNLOADS[name])
        return ""
    if program == "toolkit":
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a fine film\n")))
        toolkit([*arguments, "--tokens", "5"] if arguments[0] == "chat" else arguments)
        return capsys.readouterr().out
    return finish(start(sys.executable if program == "python" else program, *arguments))


def beginning(line):
    return " ".join(re.split(r"\d", line)[0].split())


def is_printed(shown, printed):
    return any(" ".join(line.split()).startswith(beginning(shown)) for line in printed.splitlines())


def test_a_line_that_is_not_printed_is_noticed():
    assert is_printed("steps   600 of 8 rows", "a\nsteps 6 of 8 rows") and not is_printed("rounds 600", "steps 600")


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_reader_can_follow(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    toolkit(["init", "."])
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        save_model(name, num_hidden_layers=4)
    if page.parent.name == "guides":  # It takes this data as given.
        Path("corpus").mkdir()
        for name in ("shakespeare.txt", "corpus/a.txt"):
            Path(name).write_text(prose(9000))

    printed, commands = "", 0
    text = page.read_text()
    if "$ kill -9" in text:  # A stop stands in for the reader's kill. tests/launch has real ones.
        text = text.replace("--output_dir", "--stop_after 200 --output_dir", 1)
    for file, language, content in BLOCK.findall(text):
        if file:
            with Path(file).open("a") as saved:
                saved.write(shortened(content) + "\n\n")
        elif language == "bash":
            printed = "".join(run(line, capsys, monkeypatch) for line in content.splitlines())
            commands += 1
        elif language == "text":
            # The stand-in models are folders, which have no commit.
            shown = [line.partition(" (HuggingFaceTB")[0] for line in content.splitlines() if line != "..."]
            assert not [line for line in shown if not is_printed(line, printed)], printed
    assert commands >= 3
