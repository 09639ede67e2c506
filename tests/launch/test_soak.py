"""SIGKILL at random moments. Run by `make soak`."""

import random
import time

import pytest
import torch

from tests.support import (
    ROOT,
    final_weights,
    finish,
    kill_tree,
    logged_steps,
    records,
    start_launcher,
    wait_for,
    without_speed,
)

FLAGS = (
    "--max_steps 700 --log.every 3 --checkpoint.every 4 --checkpoint.minutes 0.001 --checkpoint.keep 2 "
    "--checkpoint.best loss --guard.spikes --poison 50,51,52,130,301,302,303 --guard.rollbacks 9 --pause 0.01"
)


@pytest.mark.soak
@pytest.mark.parametrize(("config", "kills"), [("cpu", 34), ("cpu_ddp", 33), ("cpu_fsdp", 33)])
def test_a_run_killed_at_random_ends_like_the_unbroken_one(config, kills, tmp_path):
    def launch(name):
        return start_launcher(config, ROOT / "tests/scripts/small.py", *FLAGS.split(), "--output_dir", tmp_path / name)

    finish(launch("whole"), timeout=900)
    rng, run, inside_saves = random.Random(config), tmp_path / "broken", 0
    for kill in range(1, kills + 1):
        began, job = time.time(), launch("broken")
        # From the moment that it starts to use the folder, so that no kill is spent on Python's imports.
        wait_for(lambda: (run / ".toolkit").exists() and (run / ".toolkit").stat().st_mtime > began, job)  # noqa: B023
        # A fast machine must not reach the end before the last kill.
        moment, logs = time.time() + rng.uniform(0, 0.5 if config == "cpu" else 1.2), 200 * kill // kills
        wait_for(lambda: time.time() > moment or logged_steps(run) > logs, job)  # noqa: B023
        assert job.poll() is None, finish(job, succeeds=None)
        kill_tree(job)
        finish(job, succeeds=None)
        inside_saves += any(run.glob("checkpoints/.step-*"))
    reached = records(run)[-1]["step"]
    finish(launch("broken"), timeout=900)
    assert 100 < reached < 700
    assert torch.equal(final_weights(run), final_weights(tmp_path / "whole"))
    assert without_speed(records(run)) == without_speed(records(tmp_path / "whole"))
    print(f"\n{config}: {kills} kills up to step {reached}, {inside_saves} of them inside a save: identical")
