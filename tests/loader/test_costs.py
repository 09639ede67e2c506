"""Rows dealt by cost: the step's rows stay the same, and the fullest rank has little more than the mean."""

import itertools
import random

import numpy as np
import pytest

from toolkit.loader.bins import balanced
from toolkit.loader.costs import SIZE, Costing, Costs, size_of, sizes_of
from toolkit.loader.planner import Budget, MicroBatchPlanner


def sizes_from(rows):
    return np.frombuffer(b"".join(size_of(len(row), ids=np.array(row)) for row in rows), SIZE)


def of_lengths(lengths):
    return sizes_of([(length, 0) for length in lengths])


def planned(planner, sizes):
    plans = [planner.plan(rank, len(sizes), sizes) for rank in range(planner.ranks)]
    assert {passes for _, passes in plans} == {max(len(own) for own, _ in plans)}
    return [own for own, _ in plans]


def distinct_tokens(rows):
    """Each start of a row is one token to compute."""
    return len({tuple(row[:length]) for row in rows for length in range(1, len(row) + 1)})


@pytest.mark.parametrize("costing", Costing)
@pytest.mark.parametrize("regroups", [True, False])
def test_every_row_is_planned_once_and_within_the_budget(costing, regroups):
    rng = random.Random(0)
    for _ in range(150):
        openings = [[rng.randrange(9)] * rng.choice([0, 40, 100]) for _ in range(3)]
        rows = [rng.choice(openings) + rng.choices(range(9), k=rng.randint(1, 90)) for _ in range(rng.randint(1, 30))]
        budget = rng.choice([Budget(), Budget(rows=rng.randint(1, 5)), Budget(tokens=rng.randint(1, 600))])
        planner = MicroBatchPlanner(rng.randint(1, 6), budget, costing, regroups)
        ranks = planned(planner, sizes_from(rows))
        micro_batches = list(itertools.chain(*ranks))
        places = list(itertools.chain(*micro_batches))
        assert (sorted(places) if regroups else places) == list(range(len(rows)))
        for own in micro_batches:
            lengths = [len(rows[place]) for place in own]
            tokens = len(own) * max(lengths) if costing is Costing.PADDED else sum(lengths)
            assert len(own) <= (budget.rows or len(rows)) and (len(own) == 1 or tokens <= (budget.tokens or tokens))
        if regroups and budget.tokens and len(micro_batches) < len(rows):
            assert len(set(map(len, ranks))) == 1, "no rank needs a filler"


@pytest.mark.parametrize(("ranks", "bound"), [(8, 1.03), (64, 1.05)])
@pytest.mark.parametrize("budget", [Budget(), Budget(rows=1), Budget(rows=2), Budget(tokens=2048)])
def test_the_fullest_rank_has_little_more_than_the_mean(ranks, bound, budget):
    """The lengths are spread as those of worked answers to short questions are."""
    rng, before, after = np.random.default_rng(0), [], []
    for _ in range(10):
        lengths = rng.lognormal(5.15, 0.35, 4 * ranks).astype(int)
        before.append(lengths.reshape(ranks, 4).sum(axis=1).max() * ranks / lengths.sum())
        shares = planned(MicroBatchPlanner(ranks, budget, Costing.PACKED, True), of_lengths(lengths))
        after.append(max(lengths[list(itertools.chain(*own))].sum() for own in shares) * ranks / lengths.sum())
    assert np.mean(after) < bound and np.mean(before) > 1.2


def test_small_cases_come_close_to_the_best_of_all_splits():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(100):
        loads = rng.integers(1, 100, 8)
        best = min(
            max(part := loads[list(half)].sum(), loads.sum() - part) for half in itertools.combinations(range(8), 4)
        )
        ratios.append(max(loads[own].sum() for own in balanced(loads, [4, 4])) / best)
    assert max(ratios) < 1.06 and np.mean(ratios) < 1.01


@pytest.mark.parametrize(
    ("ranks", "budget"), [(4, Budget()), (1, Budget(rows=8)), (2, Budget(rows=4)), (1, Budget(tokens=3900))]
)
def test_rows_that_share_a_prefix_stay_together(ranks, budget):
    rng = random.Random(0)
    common, prompts = [7] * 50, [rng.choices(range(99), k=350) for _ in range(4)]
    rows = [common + prompts[number % 4] + rng.choices(range(99), k=rng.randint(20, 100)) for number in range(32)]

    def work(regroups):
        shares = planned(MicroBatchPlanner(ranks, budget, Costing.SHARED, regroups), sizes_from(rows))
        return sum(distinct_tokens([rows[place] for place in own]) for own in itertools.chain(*shares))

    assert work(regroups=True) < (0.6 if budget.rows != 4 else 0.4) * work(regroups=False)


def test_the_work_of_a_shared_prefix_is_known_to_within_a_third():
    rng = random.Random(0)
    for shared in (32, 44, 45, 400, 5000):
        rows = [[1] * shared + [2 + row] + rng.choices(range(99), k=30) for row in range(2)]
        saved = sum(map(len, rows)) - Costs(sizes_from(rows), Costing.SHARED).work([0, 1])
        assert 0.69 * shared <= saved <= shared


def test_padded_rows_of_like_length_go_together():
    lengths = np.array([10, 500, 12, 480, 11, 490, 13, 470])
    shares = planned(MicroBatchPlanner(1, Budget(rows=4), Costing.PADDED, True), of_lengths(lengths))
    assert shares == [[[0, 2, 4, 6], [1, 3, 5, 7]]]


def test_each_side_of_a_pair_is_padded_by_itself():
    sizes = np.frombuffer(size_of(90, 10) + size_of(10, 90), SIZE)
    for tokens, expected in ((359, [[0], [1]]), (360, [[0, 1]])):
        assert planned(MicroBatchPlanner(1, Budget(tokens=tokens)), sizes) == [expected]
