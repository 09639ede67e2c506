import pytest

from tests.support import ROOT, finish, start_launcher


@pytest.mark.matrix
def test_ranks_in_several_gloo_groups_agree_and_share_the_writing(tmp_path):
    launcher = start_launcher("cpu_ddp", "--num_processes", 3, ROOT / "tests/scale/in_blocks.py", cwd=tmp_path)
    output = finish(launcher)
    assert "All cases passed" in output and "TCPStore" not in output
