import pytest

from tests.support import finish, start_launcher

SCRIPT = """
import torch.distributed as dist

from toolkit.distributed.once import once
from toolkit.recipe import join, reporting

with reporting():
    world = join()
    assert once("a question", lambda: f"a private row of rank {world.rank}") == "a private row of rank 0"
    store = dist.group.WORLD.get_group_store()
    values = [store.get(key) for key in store.list_keys() if "once" in key]
    assert any(len(value) > 50 for value in values) and not any(b"private" in value for value in values)
    print("answered in secret")
"""


@pytest.mark.matrix
def test_what_one_rank_answers_for_all_cannot_be_read_from_the_launchers_store(tmp_path):
    (tmp_path / "ask.py").write_text(SCRIPT)
    assert finish(start_launcher("cpu_ddp", tmp_path / "ask.py")).count("answered in secret") == 2
