import errno
import json
import multiprocessing
import os
import resource
import shutil
import signal
import threading
from itertools import count
from pathlib import Path

import pytest
import torch

from tests.support import contents, final_weights, flat, network, records, rows, saved_steps, trainer, without_speed
from toolkit import Hook, TrainingError, UsageError
from toolkit.checkpoint import tensor_file
from toolkit.checkpoint.store import damage, read_manifest


def run(folder, **changes):
    ours = trainer(
        {"max_steps": 6, "shuffle": False, "output_dir": folder, "checkpoint.every": 2, **changes}, network(0.2)
    )
    ours.fit()
    return ours


def killed_at(folder, number):
    """Runs in a child, which SIGKILLs itself before its nth change to the disk."""
    calls = count()

    def deadly(function):
        def wrapper(*args, **kwargs):
            if next(calls) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return wrapper

    for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
        setattr(os, name, deadly(getattr(os, name)))
    run(
        folder,
        max_steps=4,
        **{"checkpoint.keep": 1, "checkpoint.milestones": 2, "checkpoint.milestone_weights_only": True},
    )


@pytest.mark.slow
def test_a_kill_at_each_stage_of_a_save(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    run(tmp_path / "whole", max_steps=4)
    for number in count():
        folder = tmp_path / str(number)
        child = context.Process(target=killed_at, args=(folder, number))
        child.start(), child.join(120)
        if child.exitcode != -signal.SIGKILL:
            break
        assert not any(damage(path) for path in folder.glob("checkpoints/step-*"))
        run(folder, max_steps=4)
        assert torch.equal(final_weights(folder), final_weights(tmp_path / "whole"))
        assert without_speed(records(folder)) == without_speed(records(tmp_path / "whole"))
        assert not list(folder.glob("checkpoints/.*"))
    assert child.exitcode == 0 and number > 40


@pytest.mark.parametrize("harm", ["truncated", "missing", "flipped"])
def test_each_damaged_file_sets_its_checkpoint_aside(tmp_path, harm, said):
    whole = run(tmp_path / "whole")
    run(tmp_path / "base", stop_after=4)
    names = [path.name for path in (tmp_path / "base/checkpoints/step-00000004").iterdir()]
    assert len(names) == 7
    for name in names:
        folder = shutil.copytree(tmp_path / "base", tmp_path / name)
        path = folder / "checkpoints/step-00000004" / name
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.unlink() if harm == "missing" else path.write_bytes(data[:-9] if harm == "truncated" else data)
        assert torch.equal(flat(run(folder).model), flat(whole.model))
        assert (folder / "checkpoints/step-00000004.damaged").is_dir() and f"is damaged ({name}" in said()
        assert [each["step"] for each in records(folder)] == [1, 2, 3, 4, 5, 6]


def test_all_damaged_is_refused_every_time(tmp_path):
    run(tmp_path, stop_after=4)
    for path in tmp_path.glob("checkpoints/*/state.json"):
        path.write_text("")
    before = contents(tmp_path)
    for _ in range(2):
        with pytest.raises(UsageError, match="No checkpoint .* can be resumed"):
            run(tmp_path)
    assert contents(tmp_path) == before


def test_a_newer_format_is_refused_by_name(tmp_path):
    run(tmp_path, stop_after=4)
    (tmp_path / "checkpoints/step-00000004/manifest.json").write_text(json.dumps({"format": 7}))
    with pytest.raises(UsageError, match="format 7"):
        run(tmp_path)


def test_a_full_disk_is_loud_and_harms_nothing(tmp_path, said):
    big = torch.nn.Sequential(network(), torch.nn.Linear(4, 30_000))
    settings = {"max_steps": 9, "output_dir": tmp_path, "checkpoint.every": 2, "checkpoint.keep": 1}
    trainer({**settings, "stop_after": 2}, big).fit()
    before, limits = contents(tmp_path / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)

    class Fill(Hook):
        def on_run_start(self, trainer):
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))  # Writes past it fail, as on a full disk.

    try:
        with pytest.raises(TrainingError, match="could not be saved"):
            trainer(settings, big, hooks=[Fill()]).fit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path / "checkpoints") == before and "step 4 could not be saved" in said()
    assert trainer(settings, big).fit()["step"] == 9


def test_one_failed_save_does_not_end_the_run(tmp_path, monkeypatch, said):
    write = tensor_file.save_file

    def failing(values, path):
        if "00000004" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(values, path)

    monkeypatch.setattr(tensor_file, "save_file", failing)
    run(tmp_path)
    assert saved_steps(tmp_path) == [2, 6] and "the disk is full" in said()


def test_training_goes_on_during_a_save_and_does_not_alter_it(tmp_path, monkeypatch):
    write, later = tensor_file.save_file, threading.Event()

    def held(values, path):
        assert "00000003" not in str(path) or later.wait(60)
        write(values, path)

    monkeypatch.setattr(tensor_file, "save_file", held)
    for step in trainer({"max_steps": 9, "output_dir": tmp_path / "a", "checkpoint.every": 3}).steps():
        if step.number == 5:
            later.set()
            break
    trainer({"max_steps": 3, "output_dir": tmp_path / "b"}).fit()
    assert torch.equal(final_weights(tmp_path / "a"), final_weights(tmp_path / "b"))


def test_what_is_kept(tmp_path):
    keeping = {"keep": 2, "every": 1, "milestones": 4, "milestone_weights_only": True}
    run(tmp_path / "a", max_steps=11, checkpoint=keeping, **{"checkpoint.every": 1})
    assert saved_steps(tmp_path / "a") == [4, 8, 10, 11]
    milestone = tmp_path / "a/checkpoints/step-00000004"
    assert (
        read_manifest(milestone).weights_only and not list(milestone.glob("optimizer*")) and damage(milestone) is None
    )
    with pytest.raises(UsageError, match="only weights"):
        run(tmp_path / "b", **{"checkpoint.resume": milestone})
    run(tmp_path / "c", **{"checkpoint.keep": 0, "checkpoint.at_start": True})
    run(tmp_path / "d", **{"checkpoint.keep": 0, "checkpoint.every": 0, "checkpoint.minutes": 1e-9})
    assert (saved_steps(tmp_path / "c"), saved_steps(tmp_path / "d")) == ([0, 2, 4, 6], [1, 2, 3, 4, 5, 6])
    assert run(tmp_path / "e", time_limit=0).step == 1 == saved_steps(tmp_path / "e")[-1]


def test_someone_elses_files_are_never_cleaned(tmp_path):
    (tmp_path / "theirs/checkpoints/step-00000001").mkdir(parents=True)
    (tmp_path / "theirs/checkpoints/step-00000001/weights.bin").write_text("theirs")
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="no run of this toolkit"):
        run(tmp_path / "theirs")
    assert contents(tmp_path) == before

    run(tmp_path / "ours", stop_after=2)
    (tmp_path / "ours/checkpoints/step-00000002/notes.txt").write_text("mine")
    run(tmp_path / "ours", **{"checkpoint.keep": 1})
    assert saved_steps(tmp_path / "ours") == [6] and [
        path.read_text() for path in Path(tmp_path).rglob("notes.txt")
    ] == ["mine"]


def test_two_loops_in_one_process_cannot_share_a_folder(tmp_path):
    live = trainer({"output_dir": tmp_path}, data=rows()).steps()
    next(live)
    with pytest.raises(UsageError, match="in use"):
        run(tmp_path)
    live.close()


def test_a_new_best_that_fails_to_save_leaves_the_old_best(tmp_path, monkeypatch):
    write = tensor_file.save_file

    def failing(values, path):
        if "00000004" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(values, path)

    class Scores(Hook):
        def on_eval_end(self, trainer, metrics):
            metrics["eval/validation/loss"] = {2: 1.0, 4: 0.5}.get(trainer.step, 2.0)

    monkeypatch.setattr(tensor_file, "save_file", failing)
    settings = {"max_steps": 12, "eval.every": 2, "checkpoint": {"every": 2, "keep": 1, "best": "loss"}}
    (ours := trainer({**settings, "output_dir": tmp_path}, evals=rows(3), hooks=[Scores()])).fit()
    assert saved_steps(tmp_path) == [2, 12] and ours.export_step == 2


def test_a_checkpoint_that_cannot_be_pruned_does_not_fail_the_save_after_it(tmp_path, monkeypatch, said):
    def stuck(store, manifest):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr("toolkit.checkpoint.store.Store.remove", stuck)
    assert run(tmp_path, **{"checkpoint.keep": 1}).finished and saved_steps(tmp_path) == [0, 2, 4, 6]
    assert "Pruning failed: device or resource busy" in said() and "could not be saved" not in said()
