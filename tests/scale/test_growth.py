"""What a step, a log, an evaluation, a save and a resume cost each rank, as the ranks become four times as many."""

import json
import sys

import pytest

from tests.support import ROOT, finish, start

PHASES = ("step", "log", "evaluation", "save", "resume")


def resumed_launch(folder, ranks, replicas):
    folder.mkdir()
    finish(start(sys.executable, ROOT / "tests/scale/at_two_sizes.py", ranks, replicas, cwd=folder))
    return {role: launches[1] for role, launches in json.loads((folder / "counts.json").read_text()).items()}


@pytest.mark.matrix
@pytest.mark.parametrize("replicas", [(1, 1), (2, 8)], ids=["fully sharded", "hybrid"])
def test_only_the_main_process_pays_for_more_ranks(tmp_path, replicas):
    few, many = resumed_launch(tmp_path / "few", 16, replicas[0]), resumed_launch(tmp_path / "many", 64, replicas[1])
    assert all(few["last"]["resume"][what] > 0 for what in ("calls", "bytes", "files", "pieces"))
    for phase in PHASES:
        assert few["last"][phase]["calls"] > 100
        for what in ("calls", "bytes", "files", "pieces"):
            last, main = (many[role][phase].get(what, 0) / few[role][phase].get(what, 1) for role in ("last", "main"))
            assert last < 1.2 and main < 4.2, (phase, what, last, main)
    assert many["main"]["gloo"]["connections"] == 2 * (32 + 2) and many["last"]["gloo"]["connections"] == 2 * 32
