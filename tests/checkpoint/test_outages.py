"""A store that is down or hung, beside a run that must equal an unbroken one."""

import shutil
import threading
from functools import partial

import pytest
import torch

from tests.checkpoint.stores import run, wait_until
from tests.support import ROOT, contents, finish, flat, saved_steps, start_launcher
from toolkit import Run, TrainingError, UsageError, side_channels
from toolkit.checkpoint import client
from toolkit.checkpoint.store import Store, damage

TROUBLE = {"max_steps": 16, "poisoned": range(7, 12), "guard.patience": 5, "checkpoint.keep": 0}


@pytest.fixture(scope="module")
def unbroken():
    return flat(run(None).model)


@pytest.fixture(params=["down", "hung"])
def outage(request, far):
    """Call it to begin one."""
    if request.param == "hung":
        request.getfixturevalue("impatient")
    return partial(setattr, far, "state", request.param)


def mend(far):
    far.state = "up"


def test_a_resume_and_its_saves_do_without_the_store(tmp_path, far, outage, unbroken, said):
    run(tmp_path / "run", far.url, stop_after=3)
    outage()
    ours = run(tmp_path / "run", far.url, at={8: partial(mend, far)})
    assert torch.equal(flat(ours.model), unbroken) and far.steps() == [6, 8]
    assert said().count("Uploading failed") == 1 and "Uploading works again" in said()


def test_a_finished_run_that_cannot_upload_fails_and_is_caught_up(tmp_path, far, outage, said):
    with pytest.raises(TrainingError, match="not uploaded: .*(connection was refused|did not answer)"):
        run(tmp_path / "run", far.url, at={3: outage})
    side_channels.say_losses()
    assert saved_steps(tmp_path / "run") == [6, 8] and "Uploading missed 2 checkpoints" in said()
    mend(far)
    run(tmp_path / "run", far.url)
    assert far.steps() == saved_steps(far.folder) == [6, 8]


def test_without_a_local_checkpoint_the_launch_is_refused(tmp_path, far, outage):
    run(tmp_path / "first", far.url, stop_after=3)
    outage()
    with pytest.raises(UsageError, match="cannot be listed"):
        run(tmp_path / "second", far.url)
    assert not (tmp_path / "second").exists()


def test_a_download_that_fails_does_not_start_the_run_over(tmp_path, far, monkeypatch):
    run(tmp_path / "run", far.url, stop_after=5)
    shutil.rmtree(tmp_path / "run")
    get = client.Client.get

    def failing(self, source, target):
        far.state = "down" if "weights" in source else far.state
        get(self, source, target)

    monkeypatch.setattr(client.Client, "get", failing)
    with pytest.raises(TrainingError, match="none could be downloaded"):
        run(tmp_path / "run", far.url)
    assert not list(tmp_path.glob("run/checkpoints/*")) and far.steps()[-1] == 5


def test_a_newer_upload_that_cannot_be_fetched_leaves_the_local_checkpoint(tmp_path, far, unbroken, said):
    run(tmp_path / "run", far.url, stop_after=2)
    shutil.copytree(tmp_path / "run", tmp_path / "early")
    run(tmp_path / "run", far.url, stop_after=4)
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "early").rename(tmp_path / "run")
    far.state, far.only = "down", {"size"}
    ours = run(tmp_path / "run", far.url, at={8: partial(mend, far)})
    (branch,) = far.folder.glob("diverged-*")
    assert torch.equal(flat(ours.model), unbroken) and far.steps() == [4, 6] and saved_steps(branch)[-1] == 8
    assert "have diverged" in said()


def test_failures_do_not_queue(tmp_path, far, monkeypatch):
    monkeypatch.setattr(side_channels, "FIRST_PAUSE", 600)
    at = {1: lambda: (far.wait_for(0), setattr(far, "state", "down"))}
    with pytest.raises(TrainingError, match="not uploaded"):
        run(tmp_path / "run", far.url, at, max_steps=20, **{"checkpoint.every": 1})
    assert far.failures == 1 + 1 + len(client.PAUSES)  # The first, and those of the last upload.
    assert not any(thread.name == "upload" for thread in threading.enumerate())


def test_the_last_upload_goes_on_for_as_long_as_it_gets_further(tmp_path, far, monkeypatch):
    enter, sent = far.enter, []

    def every_other_file(name):
        enter(name)
        if name == "put_file" and far.calls[name] % 2 and far.calls[name] < 13:
            raise ConnectionResetError
        sent.append(name)

    monkeypatch.setattr(far, "enter", every_other_file)
    monkeypatch.setattr(side_channels, "FIRST_PAUSE", 600)
    run(tmp_path / "run", far.url, max_steps=1, **{"guard.rollbacks": 0})
    assert far.steps() == [1] and sent.count("put_file") == 6 + 2  # Each file once, the config and the metrics.


def test_a_store_that_cannot_delete_does_not_fail_the_run(tmp_path, far, said):
    far.only = {"rm_file"}
    run(tmp_path / "run", far.url, at={1: lambda: (far.wait_for(0), setattr(far, "state", "down"))})
    assert far.steps()[0] == 0 and far.steps()[-1] == 8 and said().count("Pruning the upload failed") == 1


def test_another_runs_store_is_left_alone_when_it_answers_late(tmp_path, far):
    run(tmp_path / "theirs", far.url, max_steps=2)
    run(tmp_path / "ours", stop_after=3)
    before, far.state = contents(far.folder), "down"
    with pytest.raises(TrainingError, match="holds another run"):
        run(tmp_path / "ours", far.url, at={5: partial(mend, far)})
    assert contents(far.folder) == before and saved_steps(tmp_path / "ours") == [6, 8]


def rolled_back_during(outage, folder, far):
    """Steps 6 to 10 are in the store when the run goes back to step 4, and it stops at step 5."""
    with pytest.raises(TrainingError, match="not uploaded"):
        run(folder, far.url, at={11: lambda: (far.wait_for(10), outage())}, stop_after=12, **TROUBLE)
    assert saved_steps(folder) == [2, 4, 5] and far.steps()[-1] == 10
    mend(far)


@pytest.mark.parametrize("has_note", [True, False])
def test_what_a_rollback_abandoned_in_the_store_is_never_resumed(tmp_path, far, outage, has_note, said):
    rolled_back_during(outage, tmp_path / "run", far)
    if not has_note:
        (tmp_path / "run/.toolkit/rollbacks.json").unlink()
    run(tmp_path / "run", far.url, stop_after=1, **TROUBLE)
    assert "checkpoints/step-00000005." in said() and "Downloading" not in said() and far.steps()[-1] == 6
    assert Run(tmp_path / "run").rollbacks == [(11, 4)]
    shutil.rmtree(tmp_path / "run")
    ours = run(tmp_path / "run", far.url, **TROUBLE)
    assert torch.equal(flat(ours.model), flat(run(None, max_steps=16, skip_batches="6-11").model))


def test_an_abandoned_upload_that_arrives_late_is_never_resumed(tmp_path, far, said):
    rolled_back_during(partial(setattr, far, "state", "down"), tmp_path / "run", far)
    late = shutil.copytree(far.folder / "checkpoints/step-00000010", tmp_path / "late")
    run(tmp_path / "run", far.url, stop_after=1, **TROUBLE)
    late.rename(far.folder / "checkpoints/step-00000010")
    shutil.rmtree(tmp_path / "run")
    assert run(tmp_path / "run", far.url, stop_after=1, **TROUBLE).step == 7 == far.steps()[-1]


def test_what_a_killed_upload_left_is_removed_and_nothing_else(tmp_path, far):
    run(tmp_path / "run", far.url, stop_after=3)
    (far.folder / "checkpoints/step-00000002/manifest.json").unlink()
    (far.folder / "checkpoints/step-00000002/notes.txt").write_text("mine")
    shutil.rmtree(tmp_path / "run")
    run(tmp_path / "run", far.url)
    assert [path.name for path in far.folder.glob("checkpoints/step-00000002/*")] == ["notes.txt"]


def test_a_large_file_goes_in_parts_both_ways(tmp_path, far, unbroken, monkeypatch):
    monkeypatch.setattr(client, "PART", 700)
    run(tmp_path / "run", far.url, stop_after=5)
    assert far.calls["open"] and damage(Store(far.folder / "checkpoints").path(5)) is None
    shutil.rmtree(tmp_path / "run")
    assert torch.equal(flat(run(tmp_path / "run", far.url).model), unbroken)


def test_a_stripped_milestone_is_not_sent_again(tmp_path, far):
    keeping = {"checkpoint.keep": 1, "checkpoint.milestones": 2, "checkpoint.milestone_weights_only": True}
    at = {step + 1: partial(far.wait_for, step) for step in (0, 2, 4)}
    run(tmp_path / "run", far.url, at, max_steps=6, **keeping)
    assert far.steps() == [2, 4, 6] and not list(far.folder.glob("checkpoints/step-00000004/optimizer*"))
    assert far.calls["put_file"] <= 4 * 8 and not any(map(damage, far.folder.glob("checkpoints/*")))


def test_a_save_costs_the_same_however_many_are_kept(tmp_path, far, monkeypatch):
    counts, operations = {}, []

    def counted(function):
        def wrapper(path=".", *arguments, **options):
            if "/run/checkpoints" in str(path):
                operations.append(path)
            return function(path, *arguments, **options)

        return wrapper

    def note(step):
        far.wait_for(step)
        wait_until(lambda: not any(thread.name == "upload" for thread in threading.enumerate()))
        counts[step] = len(operations), far.calls.total()

    for name in ("io.open", "os.open", "os.stat", "os.scandir", "os.listdir"):
        module, _, function = name.partition(".")
        monkeypatch.setattr(name, counted(getattr(__import__(module), function)))
    settings = {"checkpoint.every": 1, "checkpoint.keep": 0, "checkpoint.background": False}
    run(tmp_path / "run", far.url, {step + 1: partial(note, step) for step in range(20)}, max_steps=20, **settings)
    costs = [(counts[step][0] - counts[step - 1][0], counts[step][1] - counts[step - 1][1]) for step in range(3, 20)]
    assert len(set(costs)) == 1 and min(costs[0]) > 6 and len(far.steps()) == 20


@pytest.mark.matrix
def test_two_ranks_stay_in_step(tmp_path):
    output = finish(start_launcher("cpu_ddp", ROOT / "tests/checkpoint/on_two_ranks.py", cwd=tmp_path), timeout=120)
    assert "step 2 could not be saved: the disk is full" in output and "in the uploaded copy" in output
    assert saved_steps(tmp_path / "far") == [6, 8] and "Traceback" not in output


def test_a_rollback_to_what_only_the_store_has(tmp_path, far, said):
    settings = TROUBLE | {"checkpoint.every": 4}
    run(tmp_path / "run", far.url, stop_after=6, **settings)
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(TrainingError, match="needs a rollback.* once the store answers"):
        run(tmp_path / "run", far.url, at={11: partial(setattr, far, "state", "down")}, **settings)
    mend(far)
    ours = run(tmp_path / "run", far.url, **settings)
    assert torch.equal(flat(ours.model), flat(run(None, max_steps=16, skip_batches="6-11").model))
