"""Every layout equals one process, through real launchers."""

import json

import pytest
import torch
import transformers

from tests.scripts import layouts
from tests.support import ROOT, final_weights, finish, flat, free_port, records, start_launcher, without_speed
from tests.versions import TENSOR_PARALLEL

SCRIPT = ROOT / "tests/scripts/layouts.py"
LAYOUTS = {  # config, processes, tensor size, nodes, share of the parameters on a rank
    "ddp-2": ("cpu_ddp", 2, 1, 1, 1),
    "ddp-3": ("cpu_ddp", 3, 1, 1, 1),
    "fsdp": ("cpu_fsdp", 2, 1, 1, 0.5),
    "tensor": ("cpu_ddp", 2, 2, 1, 0.5),
    "tensor-and-ddp": ("cpu_ddp", 4, 2, 1, 0.5),
    "tensor-and-fsdp": ("cpu_fsdp", 4, 2, 1, 0.25),
    "two-nodes": ("multi_node", 2, 1, 2, 1),
    "two-nodes-fsdp": ("multi_node_fsdp", 4, 1, 2, 0.5),
}
FRESH = "tensor-and-fsdp"  # Ranks in new interpreters, which order sets differently. The Slurm test does DDP.


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    out = tmp_path_factory.mktemp("layouts") / "one"
    layouts.run_all(out)
    return out


def agree(found, expected, tolerance=1e-5):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(without_speed(found), without_speed(expected), strict=True):
        assert ours == {key: value and pytest.approx(value, rel=tolerance) for key, value in theirs.items()}


def sample(run):
    return (run / "logs/rank-0.log").read_text().partition("Sample:\n")[2].partition("\n20")[0]


def case(name):
    marks = [pytest.mark.quick if name == "ddp-2" else pytest.mark.slow]
    if name not in ("ddp-2", "fsdp"):
        marks.append(pytest.mark.matrix)
    if "tensor" in name:
        marks.append(TENSOR_PARALLEL)
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [case(name) for name in LAYOUTS])
def test_a_layout_gives_the_same_run(name, reference):
    config, processes, tensor, nodes, share = LAYOUTS[name]
    out, options = reference.parent / name, ["--num_processes", processes, "--mixed_precision", "no"]
    if nodes > 1:
        options += ["--main_process_port", free_port()]
    how = {"fresh": name == FRESH, "CUDA_VISIBLE_DEVICES": ""}
    launchers = [
        start_launcher(config, *options, "--machine_rank", node, SCRIPT, out, tensor, reference, **how)
        for node in range(nodes)
    ]
    output = "".join(finish(launcher) for launcher in launchers)
    assert output.count("step 3/3") == 1, "only the main process prints"
    assert all((out / f"sgd/logs/rank-{rank}.log").stat().st_size for rank in range(processes))

    reports = [json.loads((out / f"report-{rank}.json").read_text()) for rank in range(processes)]
    assert all(json.dumps(report["last"]) == json.dumps(reports[0]["last"]) for report in reports)
    assert [report["held"] for report in reports] == pytest.approx([share] * processes, abs=0.02)
    assert [report["loaded"] for report in reports] == [True] + [share == 1] * (processes - 1)
    assert reports[0]["units"] == (2 if "fsdp" in name else 0)

    for run in ("sgd", "stream", *["plain"] * (tensor == 1)):
        agree(records(out / run), records(reference / run))
    if tensor == 1:
        assert all(report["updated"] == [True, False, True, True] for report in reports)
        assert reports[0]["syncs"] == (0 if "fsdp" in name else 4)
    assert sample(out / "sgd") == sample(reference / "sgd") != ""
    exported = (transformers.AutoModelForCausalLM.from_pretrained(each / "sgd/model") for each in (out, reference))
    torch.testing.assert_close(*map(flat, exported))
    torch.testing.assert_close(final_weights(out / "muon"), final_weights(reference / "muon"), rtol=0, atol=1e-6)

    # One process's checkpoint resumed here, and this layout's resumed in one process.
    agree(records(out / "adam"), records(reference / "adam")[5:])
    layouts.language_model(out, "back", **{"checkpoint.resume": out / "sgd/checkpoints/step-00000005"})
    agree(records(out / "back"), records(reference / "sgd")[5:])
    resume = {"checkpoint.resume": out / "stream/checkpoints/step-00000002", "max_steps": None}
    layouts.language_model(out, "stream-back", data=layouts.stream(out), **resume)
    agree(records(out / "stream-back"), records(reference / "stream")[2:])
