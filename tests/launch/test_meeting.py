"""What a process does as it joins a job."""

import resource
import sys

import pytest

from tests.support import finish, start, start_launcher
from toolkit.distributed import network, process


@pytest.mark.parametrize(
    ("before", "after"), [((256, 4096), "(4096, 4096)"), ((256, 256), "(256, 256)")], ids=["soft", "hard"]
)
def test_a_low_soft_limit_of_open_files_is_raised(before, after):
    program = (
        f"from resource import *\nsetrlimit(RLIMIT_NOFILE, {before})\n"
        "from toolkit.distributed.world import join\njoin()\nprint(getrlimit(RLIMIT_NOFILE))"
    )
    assert after in finish(start(sys.executable, "-c", program))


def test_a_hard_limit_is_refused_only_where_it_cannot_serve_the_ranks(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 1024))
    assert process.lack_of_open_files(512, "nccl") is None
    assert process.launcher_can_watch(256) and not process.launcher_can_watch(512)
    assert "1,024 ranks needs at least 1,292" in process.lack_of_open_files(1024, "nccl")
    assert "512 ranks needs at least 1,260" in process.lack_of_open_files(512, "nccl", launcher_has_store=False)


def test_a_site_may_tell_nccl_its_interface_in_a_file(tmp_path, monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    (tmp_path / "nccl.conf").write_text("NCCL_DEBUG=WARN\n# NCCL_SOCKET_IFNAME=eth0\n")
    assert not network.nccl_is_told()
    (tmp_path / "nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME==bond0\n")
    assert network.nccl_is_told()


WORKERS = """
import os, resource, sys
from tests.support import rows, trainer
from toolkit.distributed.world import join

class Rows(list):
    def __getitem__(self, index):
        if os.getpid() != rank_pid and world.rank == 1:
            try:
                raise ConnectionResetError("a side effect")
            except OSError:
                sys.excepthook(*sys.exc_info())  # As multiprocessing's thread that hands over descriptors does.
            raise KeyError("the true cause")
        return super().__getitem__(index)

rank_pid, limit = os.getpid(), resource.RLIMIT_NOFILE
resource.prlimit(os.getppid(), limit, (300, 4096))
world = join()
print("the launcher has", resource.prlimit(os.getppid(), limit), flush=True)
trainer({"workers": 1, "max_steps": 3}, data=Rows(rows())).fit()
"""


@pytest.mark.matrix
def test_a_loader_worker_fails_with_its_true_cause_and_the_launcher_gets_more_files(tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    output = finish(start_launcher("cpu_ddp", tmp_path / "workers.py"), succeeds=False)
    report = output.partition(", rank 1] Traceback")[2]
    assert "the true cause" in report and "a side effect" not in report
    assert "the launcher has (4096, 4096)" in output
