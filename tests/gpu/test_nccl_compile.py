"""`--compile` under DDP and FSDP2, which is how the large presets run."""

import pytest

from tests.gpu.ranks import run_on_ranks
from tests.gpu.support import BF16, PRETRAIN, VARIABLE_LENGTH, assert_same_run, precision_in, write_data


@pytest.mark.parametrize("layout", ["fsdp", "ddp"])
def test_it_follows_one_process_in_fp32(recipe, layout):
    write_data()
    flags = f"{PRETRAIN} --loss.z_loss 1e-5"
    output = run_on_ranks(layout, f"{flags} {BF16} --compile --output_dir ranks")
    assert recipe(f"{flags} --precision fp32 --output_dir alone") == 0
    assert_same_run("ranks", "alone")
    assert precision_in(output) == "bf16, compiled" and VARIABLE_LENGTH in output
    assert "recompile_limit" not in output
