import random

import numpy as np

from toolkit import TrainConfig
from toolkit.loader.order import Epochs
from toolkit.loader.permutation import permute


def test_a_permutation_of_any_length():
    for length in [*range(1, 70), 1000, 4097]:
        assert sorted(permute(np.arange(length), length, seed=length)) == list(range(length))


def test_rows_are_well_mixed():
    order = permute(np.arange(20_000), 20_000, seed=0)
    assert (
        abs(np.corrcoef(order, np.arange(20_000))[0, 1]) < 0.03 and abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.03
    )
    firsts = np.bincount([permute(np.array([0]), 5, seed)[0] for seed in range(1000)])
    assert firsts.min() > 150


def test_a_billion_rows_need_no_table_and_no_history():
    order = Epochs(10**9, seed=3, shuffle=True)
    both, _ = order.take({"epoch": 2, "offset": 512 * 10**6}, 1024, step=1)
    second, _ = order.take({"epoch": 2, "offset": 512 * 10**6 + 512}, 512, step=2)
    assert len(set(both)) == 1024 and both.max() < 10**9 and (both[512:] == second).all()


def test_the_planned_length_equals_a_simulation():
    rng = random.Random(0)
    for _ in range(200):
        size, length = rng.randint(1, 12), rng.randint(1, 60)
        ramp = {"start": rng.randint(1, size), "increment": rng.randint(1, 3), "every": rng.randint(1, 9)}
        config = TrainConfig.from_dict({"epochs": rng.randint(1, 4), "batch_size": size, "ramp": ramp})
        step = 0
        for _ in range(config.epochs):
            left = length
            while left > 0:
                left -= min(size, ramp["start"] + ramp["increment"] * (step // ramp["every"]))
                step += 1
        plan = config.plan(length)
        assert plan.last_step(0, {"epoch": 0, "offset": 0}) == step
        assert plan.rows_until(step) == sum(map(plan.batch_size, range(1, step + 1)))
