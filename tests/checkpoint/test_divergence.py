"""Two disks of one run, and a store that one of them could not reach."""

import gc
import shutil
import threading
import time
from functools import partial

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile

from tests.checkpoint.stores import flip, run, wait_until
from tests.support import contents, saved_steps
from toolkit import TrainingError
from toolkit.checkpoint import client
from toolkit.checkpoint.store import Damaged

LONG = {"max_steps": 40, "guard.patience": 2}


@pytest.fixture
def disk(tmp_path, far):
    """Launches in `tmp_path / name`. The disk "old" has stopped at step 4."""

    def launch(name, steps, url=far.url, **changes):
        return run(tmp_path / name, url, stop_after=steps, **LONG, **changes)

    launch("old", 4)
    return launch


def main_line(far):
    return {name: content for name, content in contents(far.folder).items() if "diverged-" not in str(name)}


def while_down(far, launch):
    far.state = "down"
    with pytest.raises(TrainingError, match="not uploaded"):
        launch()
    far.state = "up"


def test_another_historys_rollback_takes_nothing_from_this_disk(tmp_path, far, disk, said):
    disk("new", 7, poisoned=(6, 7))
    theirs = main_line(far)
    while_down(far, partial(disk, "old", 16))
    assert disk("old", 1).step == 21 and disk("old", 1).step == 22
    (branch,) = far.folder.glob("diverged-*")
    assert main_line(far) == theirs and saved_steps(branch)[-1] == 22 and "Downloading step-00000008" not in said()
    assert "store has work up to step 8" in said() and "its own up to step 20" in said()

    assert disk("for-ours", 1, f"{far.url}/{branch.name}").step == 23
    shutil.move(tmp_path / "old", tmp_path / "away")
    assert disk("old", 1).step == 9 and f"{branch.name} holds work that diverged" in said()


@pytest.mark.parametrize("poisoned", [(), (6, 7)])
def test_an_old_disk_takes_nothing_from_the_store(far, disk, poisoned, said):
    disk("new", 8, **{"checkpoint.milestones": 6})
    theirs, far.state = main_line(far), "down"
    ours = disk("old", 16, at={6: partial(setattr, far, "state", "up")}, poisoned=poisoned)
    (branch,) = far.folder.glob("diverged-*")
    assert main_line(far) == theirs and saved_steps(branch)[-1] == ours.step and said().count("have diverged") == 1


def test_a_rollback_that_no_checkpoint_has_yet_takes_nothing_either(tmp_path, far, disk):
    disk("new", 8)
    theirs = main_line(far)
    (tmp_path / "old/.toolkit/rollbacks.json").write_text(
        '[{"at": 7, "to": 4, "first": 5, "spikes": false, "shift": false}]'
    )
    assert disk("old", 2).step == 6 and main_line(far) == theirs


def test_a_copy_from_the_middle_of_a_launch_does_not_own_the_rest_of_it(tmp_path, far, disk):
    def copy():
        far.wait_for(6)
        wait_until(lambda: not any(thread.name == "upload" for thread in threading.enumerate()))
        shutil.copytree(tmp_path / "old", tmp_path / "copy")

    disk("old", 8, at={8: copy})
    theirs, far.state = main_line(far), "down"
    disk("copy", 10, at={8: partial(setattr, far, "state", "up")})
    assert main_line(far) == theirs


def test_what_another_disk_uploads_meanwhile_is_not_replaced(tmp_path, far, disk):
    shutil.copytree(far.folder, tmp_path / "elsewhere")
    disk("new", 2, str(tmp_path / "elsewhere"))
    step = "checkpoints/step-00000006"
    disk("old", 4, at={5: partial(shutil.copytree, tmp_path / "elsewhere" / step, far.folder / step)})
    for path in (tmp_path / "elsewhere" / step).iterdir():
        assert (far.folder / step / path.name).read_bytes() == path.read_bytes()


def test_a_save_that_was_never_uploaded_is_no_divergence(far, disk, said):
    while_down(far, partial(disk, "old", 4))
    assert disk("old", 2).step == 10 == far.steps()[-1] and "diverged" not in said()


def test_a_disk_that_is_only_behind_follows_the_store(far, disk, said):
    disk("new", 7, poisoned=(6, 7))
    assert disk("old", 2).step == 10 == far.steps()[-1] and "diverged" not in said()


@pytest.mark.parametrize("name", ["manifest.json", "weights-0.safetensors"])
def test_going_back_for_damage_during_an_outage_is_no_divergence(tmp_path, far, disk, name, said):
    disk("old", 2)
    flip(tmp_path / "old/checkpoints/step-00000006" / name)
    while_down(far, partial(disk, "old", 1))
    far.state = "down"
    disk("old", 5, at={8: partial(setattr, far, "state", "up")})
    assert far.steps()[-1] == 10 and "diverged" not in said()


def test_going_back_for_a_damaged_upload_is_no_divergence(far, disk, said):
    disk("old", 2)
    flip(far.folder / "checkpoints/step-00000006/weights-0.safetensors")
    assert disk("new", 1).step == 5
    while_down(far, partial(disk, "new", 3))
    disk("new", 2)
    assert far.steps()[-1] == 10 and "diverged" not in said()


@pytest.fixture
def at_close(monkeypatch):
    """A client of a store that takes a file only as it is closed, and the files that it has."""
    files = {}

    class File(AbstractBufferedFile):
        def _upload_chunk(self, final=False):
            if final:
                time.sleep(0.5)
                files[self.path] = self.buffer.getvalue()
            return final

    class AtClose(fsspec.AbstractFileSystem):
        protocol, cachable = "atclose", False

        def _open(self, path, mode, **options):
            return File(self, path, mode)

    fsspec.register_implementation("atclose", AtClose, clobber=True)
    monkeypatch.setattr(client, "PART", 10)
    return client.Client("atclose://run"), files


def test_a_large_file_has_longer_to_close(tmp_path, at_close, monkeypatch):
    ours, files = at_close
    (tmp_path / "large").write_bytes(bytes(4000))

    def after_part(number):
        if number == 399:
            monkeypatch.setattr(client, "SILENCE", 0.2)

    ours.put(tmp_path / "large", "large", None, after_part)
    assert files == {"large": bytes(4000)} and ours.last_activity <= time.monotonic()


def test_a_file_that_fails_is_not_committed(tmp_path, at_close):
    ours, files = at_close
    (tmp_path / "large").write_bytes(bytes(100))
    before = set(threading.enumerate())
    with pytest.raises(Damaged):
        ours.put(tmp_path / "large", "large", "another checksum", lambda number: None)
    wait_until(lambda: set(threading.enumerate()) <= before)
    gc.collect()
    assert not files
