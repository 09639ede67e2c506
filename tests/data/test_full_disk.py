"""A cache that cannot be written gives the true cause."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, finish, start


@pytest.mark.matrix
def test_a_full_or_read_only_disk_is_named_at_every_write_and_leaves_nothing_in_the_way(tmp_path):
    probe = ["unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True, check=False).returncode:
        pytest.skip("a small disk needs a mount namespace")
    output = finish(start("unshare", "--mount", sys.executable, ROOT / "tests/data/on_small_disk.py", cwd=tmp_path))
    found = json.loads((tmp_path / "found.json").read_text())
    for kind in ("corpus", "examples", "teacher"):
        *failures, last = found[kind]
        assert last == "done" and len(failures) > 3
        assert [each for each in failures if "cannot be written: the disk is full" not in each] == []
        assert "the folder is read-only" in found[f"{kind}, damaged and read-only"]
    assert found["released, read-only"] == found["released, full"] == "done"
    assert "Traceback" not in output and "Adding checksums to the teacher cache failed: the disk is full" in output
