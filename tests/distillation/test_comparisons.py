"""The arithmetic behind the manual's comparisons."""

import random

import numpy as np
import pytest
from scipy import stats

from benchmarks.comparisons import runs
from benchmarks.comparisons.arithmetic import problem
from benchmarks.comparisons.intervals import difference
from tests.support import TINY, saved_steps


def test_with_one_seed_the_interval_is_a_paired_t_tests():
    first, second = np.random.default_rng(0).normal(size=(2, 1, 30))
    assert difference(first, second)[1:] == pytest.approx(
        tuple(stats.ttest_rel(first[0], second[0]).confidence_interval())
    )


def test_the_interval_covers_the_truth_where_seeds_and_rows_both_vary():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(500):
        sizes = rng.integers(1, 50, 60)
        gaps = (0.3 + rng.normal(0, 0.1, (3, 1)) + rng.normal(0, 0.5, 60)) * sizes
        found = difference(gaps, np.zeros_like(gaps), sizes)
        covered += found.low < 0.3 < found.high
    assert 0.91 < covered / 500 < 0.98


@pytest.mark.parametrize(("best", "tried"), [(3e-4, 3), (3e-3, 5), (3e-5, 4), (3e-2, 6)])
def test_the_search_goes_on_until_the_best_rate_is_enclosed(best, tried):
    asked = []
    assert runs.search_rate("arm", lambda rate: asked.append(rate) or abs(np.log(rate / best)), first=3e-4) == best
    assert len(asked) == len(set(asked)) == tried


def test_every_line_of_a_working_has_the_same_sum():
    rows = [problem([3, 8, 5, 9, 1], random.Random(seed)) for seed in range(300)]
    assert len({row["completion"] for row in rows}) == 24
    lines = {line for row in rows for line in (row["prompt"] + row["completion"]).split("=")}
    assert {sum(map(int, line.split("+"))) for line in lines} == {26}


@pytest.mark.slow
def test_a_stopped_run_goes_on_and_a_finished_one_is_left(recipe, tmp_path, monkeypatch):
    flags = f"{TINY} --data.train prose.txt --max_steps 3"
    assert recipe(f"{runs.SHARED} {flags} --stop_after 2 --output_dir run") == 0 and saved_steps("run")[-1] == 2
    folder = runs.train("pretrain", tmp_path / "run", flags)
    assert "Resum" in (tmp_path / "run.log").read_text() and runs.last(folder, "train/tokens") > 0
    monkeypatch.delattr(runs.subprocess, "run")
    assert runs.train("pretrain", folder, flags) == folder
