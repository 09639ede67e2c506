import pytest

from tests.support import ROOT, finish, start_launcher


@pytest.mark.matrix
def test_replicas_of_a_sharded_model_meet_once_a_step():
    output = finish(start_launcher("cpu_fsdp", ROOT / "tests/scripts/replicas.py"))
    assert output.count("equal to one process") == 2
