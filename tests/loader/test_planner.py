import itertools
import random

import numpy as np
import torch

from toolkit.distributed.mesh import DIMENSIONS, Mesh
from toolkit.distributed.world import World
from toolkit.loader.planner import Budget, MicroBatchPlanner


def test_rows_of_one_cost_are_dealt_as_numpy_splits_them():
    for rows, ranks in itertools.product(range(20), range(1, 7)):
        expected = [part.tolist() for part in np.array_split(np.arange(rows), ranks)]
        assert [list(MicroBatchPlanner(ranks).share(rank, rows)) for rank in range(ranks)] == expected


def test_every_group_is_planned_once_in_order_and_within_the_budget():
    rng = random.Random(0)
    for _ in range(300):
        costs, budget = rng.choices(range(1, 9), k=rng.randrange(30)), rng.randint(1, 20)
        micro_batches = MicroBatchPlanner(1, Budget(budget)).cut(costs)
        assert [*itertools.chain(*micro_batches)] == list(range(len(costs)))
        assert all(sum(costs[group] for group in groups) <= budget or len(groups) == 1 for groups in micro_batches)


def test_the_mesh_of_five_dimensions_answers_as_an_array_of_ranks_does():
    sizes = dict(zip(DIMENSIONS, (2, 3, 2, 2, 2), strict=True))
    ranks = np.arange(48).reshape(*sizes.values())
    meshes = [Mesh(World(rank, 48, torch.device("cpu")), sizes) for rank in range(48)]
    for data_rank, (replica, shard) in enumerate(itertools.product(range(3), range(2))):
        peers = [meshes[rank] for rank in ranks[:, replica, shard].flatten()]
        assert {(peer.data_rank, peer.data_size) for peer in peers} == {(data_rank, 6)}
        assert sum(peer.counts_rows for peer in peers) == 1
    assert [rank for rank, mesh in enumerate(meshes) if mesh.owns(torch.ones(1))] == [0, 24]  # One for each stage.
