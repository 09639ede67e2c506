"""QLoRA and a quantised teacher on several ranks equal one process."""

import json

import pytest
import torch
import transformers

from tests.exports.support import FAMILIES
from tests.recipes.support import save_model
from tests.scripts import quantized
from tests.support import ROOT, final_weights, finish, flat, free_port, records, start_launcher

LAYOUTS = {  # config, processes, nodes, share of the packed bytes on a rank
    "fsdp": ("cpu_fsdp", 2, 1, 1 / 2),
    "ddp": ("cpu_ddp", 2, 1, 1),
    "uneven": ("cpu_fsdp", 3, 1, 1 / 3),
    "hsdp": ("multi_node_fsdp", 4, 2, 1 / 2),
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    save_model(folder / "base", "mixtral", noise=0.05, **FAMILIES["mixtral"], router_aux_loss_coef=0.0)
    save_model(folder / "teacher", "gpt2", noise=0.1, **FAMILIES["gpt2"])
    quantized.run_all(folder / "one")
    return folder / "one"


def losses(run):
    return [record["train/loss"] for record in records(run)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.matrix if name == "fsdp" else pytest.mark.soak) for name in LAYOUTS]
)
def test_a_layout_gives_the_same_run(name, reference):
    config, processes, nodes, share = LAYOUTS[name]
    out, options = reference.parent / name, ["--num_processes", processes, "--mixed_precision", "no"]
    if nodes > 1:
        options += ["--main_process_port", free_port()]
    script = ROOT / "tests/scripts/quantized.py", out, reference
    launchers = [
        start_launcher(config, *options, "--machine_rank", node, *script, CUDA_VISIBLE_DEVICES="")
        for node in range(nodes)
    ]
    for launcher in launchers:
        finish(launcher)

    held = [json.loads((out / f"held-{rank}.json").read_text()) for rank in range(processes)]
    assert held == pytest.approx([share] * processes, abs=0.01)
    for run in ("fp32", "moved"):
        assert losses(out / run) == pytest.approx(losses(reference / "fp32"), rel=1e-5)
        torch.testing.assert_close(final_weights(out / run), final_weights(reference / "fp32"), rtol=1e-4, atol=1e-6)
    assert losses(out / "bf16") == pytest.approx(losses(reference / "bf16"), rel=2e-3)
    assert final_weights(out / "stopped").equal(final_weights(out / "bf16"))
    exports = [transformers.AutoModelForCausalLM.from_pretrained(each / "fp32/model") for each in (out, reference)]
    torch.testing.assert_close(*map(flat, exports), rtol=1e-4, atol=1e-6)
