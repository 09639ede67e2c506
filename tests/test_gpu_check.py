"""What `make test-gpu` relies on, and how it judges a part. None of this needs a GPU."""

import sys

import psutil
import pytest

from tests.gpu import __main__ as check
from tests.gpu.recipes import Case
from tests.support import ROOT, finish, records, start

WITHOUT = """
import runpy, sys
sys.modules.update(datasets=None, evaluate=None)
for command in sys.argv[1:]:
    sys.argv = command.split("|")
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_every_recipe_runs_on_local_files_without_datasets_and_evaluate(tmp_path, monkeypatch):
    """In a new interpreter, since this one has imported the toolkit beside them."""
    names, commands = ["pretrain", "finetune", "dpo", "distill", "seq2seq", "classify"], []
    monkeypatch.chdir(tmp_path)
    for name in names:
        case = Case(name, folder=name)
        flags = case.flags(f"{name}-run", "--max_steps 1 --workers 0 --eval.max_rows 1 --log.tensorboard false")
        commands.append("|".join([str(ROOT / "recipes" / f"{name}.py"), *flags.split()]))
    finish(start(sys.executable, "-c", WITHOUT, *commands, fresh=True, OMP_NUM_THREADS="1"))
    assert all(records(f"{name}-run")[-1]["eval/validation/loss"] > 0 for name in names)


def test_every_file_is_a_part_and_every_part_is_in_the_manual():
    files = {path.stem.removeprefix("test_").replace("_", "-") for path in (ROOT / "tests/gpu").glob("test_*.py")}
    assert files == set(check.TESTS) and check.PARTS[0] == "readme"
    assert not [part for part in check.PARTS if f"`{part}`" not in (ROOT / "docs/guides/gpu.md").read_text()]


def run_part(tmp_path, source):
    (tmp_path / "test_part.py").write_text(source)
    outcomes = tmp_path / "outcomes"
    command = [sys.executable, "-m", "pytest", str(tmp_path / "test_part.py"), *check.reporting(outcomes)]
    return check.run_part("part", command, outcomes, "cpu", seconds=60)


def test_a_part_that_only_skips_has_failed(tmp_path):
    result = run_part(tmp_path, "import pytest\ndef test_one(): pytest.skip('no')")
    assert not result.is_good and result.details == "1 skipped, nothing was checked"
    (tmp_path / "outcomes").unlink()
    assert run_part(tmp_path, "def test_one(): assert 1").is_good


def test_a_failure_is_printed_before_a_later_crash(tmp_path, capfd):
    source = "import os\ndef test_one():\n  print('the run said so')\n  assert 2 + 2 == 5\ndef test_two(): os._exit(0)"
    result, printed = run_part(tmp_path, source), capfd.readouterr().out
    assert not result.is_good and "test_one" in result.details
    assert "the run said so" in printed and "2 + 2 == 5" in printed


def test_a_part_past_its_limit_ends_with_what_it_started(tmp_path):
    script = f"sleep 600 & echo $! > {tmp_path}/child; wait"
    result = check.run_part("part", ["sh", "-c", script], tmp_path / "outcomes", "cpu", seconds=1)
    assert not result.is_good and "stopped at the limit of 1 s" in result.details
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
