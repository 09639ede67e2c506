"""The ranks of a node divide Muon's matrices between them, and end with the weights of one process."""

import pytest
import torch

from tests.scripts import muon
from tests.support import finish, free_port, start_launcher


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("config", "nodes", "share"), [("cpu_ddp", 1, 0.35), ("cpu_fsdp", 1, 0.35), ("multi_node", 2, 0.55)]
)
def test_each_of_four_ranks_does_a_part(tmp_path, config, nodes, share):
    options = ["--num_processes", 4, "--mixed_precision", "no", "--main_process_port", free_port()]
    launchers = [
        start_launcher(config, *options, "--machine_rank", node, muon.__file__, tmp_path, CUDA_VISIBLE_DEVICES="")
        for node in range(nodes)
    ]
    (alone := tmp_path / "alone").mkdir()
    muon.main(alone)
    for launcher in launchers:
        finish(launcher)
    whole, expected = torch.load(alone / "0.pt", map_location="cpu")
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(4)]
    assert sum(flops for flops, _ in ranks) == nodes * whole and max(flops for flops, _ in ranks) <= share * whole
    for _, weights in ranks:
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)
