"""Random mixtures of faults. Every run must end as the unbroken one does, with no hang and no traceback."""

import json
import random
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from tests.launch.faults import Run, Store, small_disk
from tests.recipes.support import save_model
from tests.support import final_weights, prose, records, without_speed

STEPS, FAULTS = 200, 10  # Of each run.
LAYOUTS = ("cpu", "cpu_ddp", "cpu_fsdp", "cpu_ddp+pipeline", "cpu_fsdp+context")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    (folder / "text.txt").write_text(prose(3000))
    save_model(folder / "teacher", noise=0.2)
    save_model(folder / "student", seed=1, num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module")
def store():
    store = Store()
    yield store
    store.server.stop()


@cache
def unbroken(folder, config):
    run = Run(folder, folder / f"whole-{config}", config, STEPS)
    run.launch()
    run.end(succeeds=True)
    return run.path


def cases():
    for seed in range(10):
        for config in LAYOUTS:
            in_ci = seed == 0 and config in ("cpu", "cpu_fsdp")
            yield pytest.param(
                config, seed, marks=[pytest.mark.matrix, pytest.mark.slow] if in_ci else [pytest.mark.soak]
            )


@pytest.mark.parametrize(("config", "seed"), list(cases()))
def test_a_run_outlives_a_mixture_of_faults(folder, store, config, seed):
    whole, disk = unbroken(folder, config), folder / f"{config}-{seed}"
    with small_disk(disk) as has_own_disk:
        run = Run(folder, disk, config, STEPS, store, random.Random(f"{config} {seed}"))
        try:
            run.suffer(FAULTS, has_own_disk)
            run.launch()
            run.end(succeeds=True)
        finally:
            print("\n".join(run.history))

        assert torch.equal(final_weights(run.path), final_weights(whole))
        ours, theirs = (load_file(each / "model/model.safetensors") for each in (run.path, whole))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert store.files(f"{disk.name}/checkpoints/step-{STEPS:08d}/manifest.json")
        if not run.faults["a flipped bit in metrics.jsonl"]:  # A kill may lose the records that waited for room.
            expected = {record["step"]: record for record in without_speed(records(whole))}
            logged = without_speed(records(run.path))
            assert logged == [expected[step] for step in sorted({record["step"] for record in logged})]
            assert len(logged) == STEPS or any("disk" in fault for fault in run.faults)
    print(f"FAULTS {json.dumps(run.faults)}")
