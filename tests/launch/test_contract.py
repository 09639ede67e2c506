"""The task contract and `save_state` on several ranks, and the manual's GRPO recipe."""

import json
import re

import pytest
import torch

from tests.scripts import contract
from tests.support import ROOT, final_weights, finish, records, start_launcher, without_speed
from tests.versions import TENSOR_PARALLEL

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return contract.run_all(tmp_path_factory.mktemp("contract"))


@pytest.mark.parametrize(
    ("config", "processes", "tensor"),
    [
        ("cpu_ddp", 2, 1),
        ("cpu_fsdp", 2, 1),
        pytest.param("cpu_fsdp", 4, 2, marks=[pytest.mark.matrix, TENSOR_PARALLEL]),
    ],
)
def test_ranks_equal_one_process(config, processes, tensor, reference, tmp_path):
    finish(start_launcher(config, "--num_processes", processes, ROOT / "tests/scripts/contract.py", tmp_path, tensor))
    for rank in range(processes):
        report = json.loads((tmp_path / f"report-{rank}.json").read_text())
        for name in ("uneven", "stream", *(("gathered", "runner") if tensor == 1 else ())):
            assert report[name] == pytest.approx(reference[name], abs=1e-6), name
        assert report["resumed"] == report["uneven"]
        if tensor == 1:
            assert report["own loop resumed"] == report["own loop"]
            assert report["batch statistics"][0] == report["batch statistics"][1]
            assert report["from an equal teacher"] == pytest.approx(0, abs=1e-7)
            by_ranks, one_row_each, accumulated = report["refusals"]
            assert "gather the other ranks' rows" in by_ranks and "drop --micro" not in by_ranks
            assert "changes with the micro-batch size" in one_row_each and "drop --micro_batch_size" in accumulated
    assert reference["refusals"][:2] == [None, None]
    # The state that these ranks saved also opens in one process.
    assert tensor > 1 or contract.own_loop("schedules", range(0), tmp_path / "state").scheduler.updates == 3


def test_grpo_learns_the_same_on_two_ranks_and_across_a_stop(recipe, tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/grpo.md").read_text(), re.DOTALL)[1]
    assert len(code.splitlines()) < 80
    (tmp_path / "grpo.py").write_text(code)
    flags = "--log.every 1 --log.tensorboard false"
    assert recipe(f"{flags} --output_dir whole", "grpo", tmp_path) == 0
    rewards = [each["train/reward"] for each in records("whole")]
    assert sum(rewards[:5]) / 5 < 0.2 and sum(rewards[-5:]) / 5 > 0.6

    assert recipe(f"{flags} --output_dir parts --stop_after 23", "grpo", tmp_path) == 0
    assert recipe(f"{flags} --output_dir parts", "grpo", tmp_path) == 0
    assert torch.equal(final_weights("parts"), final_weights("whole"))
    assert without_speed(records("parts")) == without_speed(records("whole"))

    flags += " --optim.name sgd --optim.lr 0.5 --max_steps 12 --batch_size 15"
    assert recipe(f"{flags} --output_dir one", "grpo", tmp_path) == 0
    for config in ("cpu_ddp", "cpu_fsdp"):
        options = [*flags.split(), "--micro_batch_size", 20, "--output_dir", config]
        finish(start_launcher(config, "grpo.py", *options, cwd=tmp_path))
        torch.testing.assert_close(final_weights(config), final_weights("one"))
        for ours, theirs in zip(without_speed(records(config)), without_speed(records("one")), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)
