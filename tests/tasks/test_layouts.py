"""Sampling, log-probabilities, a wrapped loss and a plain module give one process's run on two ranks."""

import pytest
import torch
from safetensors.torch import load_file

from tests.launch.test_layouts import agree, sample
from tests.support import final_weights, finish, records, start_launcher
from tests.tasks import on_ranks
from tests.versions import TENSOR_PARALLEL


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    out = tmp_path_factory.mktemp("one")
    on_ranks.run_all(out)
    return out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "tensor"),
    [("cpu_fsdp", 1), ("cpu_ddp", 1), pytest.param("cpu_ddp", 2, marks=[pytest.mark.soak, TENSOR_PARALLEL])],
)
@pytest.mark.matrix
def test_two_ranks_equal_one(config, tensor, reference, tmp_path):
    options = ["--num_processes", 2, "--mixed_precision", "no"]
    finish(start_launcher(config, *options, on_ranks.__file__, tmp_path, tensor, CUDA_VISIBLE_DEVICES=""))
    names = [run.name for run in reference.iterdir() if tensor == 1 or not run.name.startswith("plain")]
    for name in names:
        agree(records(tmp_path / name), records(reference / name), tolerance=1e-4)
        torch.testing.assert_close(final_weights(tmp_path / name), final_weights(reference / name))
    if tensor == 1:
        assert sample(tmp_path / "plain") == sample(reference / "plain") != ""
        torch.testing.assert_close(*(load_file(out / "plain/model/model.safetensors") for out in (tmp_path, reference)))
