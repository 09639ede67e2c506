"""Context and pipeline parallel follow one process, alone and with every other layout, through real recipes."""

import json
import re
from collections import defaultdict

import pytest
import torch
import transformers

from tests.scripts import parallel
from tests.support import ROOT, final_weights, finish, flat, records, start_launcher, without_speed
from tests.versions import TENSOR_PARALLEL

pytestmark = pytest.mark.slow

CONTEXT, PIPELINE, TENSOR = (f"--parallel.{name} 2" for name in ("context", "pipeline", "tensor"))
INTERLEAVED = f"{PIPELINE} --parallel.schedule interleaved"
# The first two round to bf16. In one process too, two splits of a step move Gemma 4's gradient norm by 4e-5.
ROUGH = {"bf16": 0.05, "muon": 2e-3, "gemma4": 2e-4}
MATRIX, SOAK = [pytest.mark.matrix], [pytest.mark.soak]
LAYOUTS = {  # config, processes, flags, cases, marks
    "context": ("cpu_ddp", 2, CONTEXT, "llama gemma3 odd-heads router live resumed", []),
    "pipeline": ("cpu_ddp", 2, PIPELINE, "llama gpt2 gemma3 lora frozen-head rollback resumed", []),
    "context-more": ("cpu_ddp", 2, CONTEXT, "gpt2 qwen3 lora cached unsliced-teacher dpo auto rollback bf16", MATRIX),
    "pipeline-more": ("cpu_ddp", 2, PIPELINE, "gemma2 gemma4 qwen3 experts cached auto muon bf16", MATRIX),
    "interleaved": ("cpu_ddp", 2, INTERLEAVED, "llama gpt2 odd-heads frozen-head one-row resumed", MATRIX),
    "three-slices": ("cpu_fsdp", 3, "--parallel.context 3", "llama odd-heads", MATRIX),
    "three-stages": ("cpu_ddp", 3, "--parallel.pipeline 3", "llama gemma4 muon", MATRIX),
    "context-and-ddp": ("cpu_ddp", 4, CONTEXT, "llama one-row on-policy", MATRIX),
    "context-and-fsdp": ("cpu_fsdp", 4, CONTEXT, "llama live resumed", MATRIX),
    "context-and-tensor": ("cpu_ddp", 4, f"{CONTEXT} {TENSOR}", "llama qwen3", [*MATRIX, TENSOR_PARALLEL]),
    "pipeline-and-ddp": ("cpu_ddp", 4, PIPELINE, "llama one-row resumed", MATRIX),
    "pipeline-and-fsdp": ("cpu_fsdp", 4, PIPELINE, "llama frozen-head bf16 resumed", MATRIX),
    "pipeline-and-tensor": ("cpu_ddp", 4, f"{PIPELINE} {TENSOR}", "llama qwen3", [*MATRIX, TENSOR_PARALLEL]),
    "pipeline-and-context": ("cpu_ddp", 4, f"{PIPELINE} {CONTEXT}", "llama gemma3", MATRIX),
    "interleaved-and-fsdp": ("cpu_fsdp", 4, INTERLEAVED, "llama gemma3 cached muon", SOAK),
    "compiled": ("cpu_ddp", 4, f"{PIPELINE} {CONTEXT} --compile", "gemma3", SOAK),
    "eight-with-replicas": ("cpu_fsdp", 8, PIPELINE, "llama resumed", SOAK),
    "eight": ("cpu_fsdp", 8, f"{PIPELINE} {CONTEXT}", "llama gemma3 lora resumed", SOAK),
    "eight-with-tensor": ("cpu_fsdp", 8, f"{INTERLEAVED} {TENSOR}", "llama qwen3", [*SOAK, TENSOR_PARALLEL]),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    parallel.make_inputs(folder := tmp_path_factory.mktemp("parallel"))
    return folder


def alone(case, inputs):
    if not (inputs / "one" / case).exists():
        parallel.run(case, inputs, inputs / "one")
    return inputs / "one" / case


def agree(found, expected, tolerance=1e-5):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(without_speed(found), without_speed(expected), strict=True):
        theirs.pop("memory/peak_gb", None), ours.pop("memory/peak_gb", None)
        exact = [key for key in theirs if tolerance <= 1e-5 or key.endswith(("loss", "grad_norm"))]
        assert ours.keys() == theirs.keys()
        assert {key: ours[key] for key in exact} == {key: close(theirs[key], tolerance) for key in exact}


def close(value, tolerance=1e-5):
    return value if value is None else pytest.approx(value, rel=tolerance, abs=1e-6, nan_ok=True)


def check_what_hooks_saw(run, processes):
    ranks = [json.loads((run / f"seen-{rank}.json").read_text()) for rank in range(processes)]
    by_data_rank, sums = {}, defaultdict(lambda: [0.0, 0.0])
    for seen in ranks:
        assert json.dumps(seen["steps"]) == json.dumps(ranks[0]["steps"])
        assert json.dumps(seen["losses"]) == json.dumps(by_data_rank.setdefault(seen["data rank"], seen["losses"]))
        assert seen["gradients"] == [close(norm) for _, kind, _, norm in seen["steps"] if kind != "barred"]
    for number, loss, weight in (each for losses in by_data_rank.values() for each in losses):
        sums[number][0] += loss * weight
        sums[number][1] += weight
    for number, kind, loss, _ in ranks[0]["steps"]:
        assert kind != "updated" or sums[number][0] / sums[number][1] == close(loss)
    return ranks


@pytest.mark.parametrize("name", [pytest.param(name, marks=layout[-1]) for name, layout in LAYOUTS.items()])
def test_a_layout_follows_one_process(name, inputs, tmp_path):
    config, processes, flags, cases, _ = LAYOUTS[name]
    cases = cases.split()
    expected = {case: alone("adam" if case == "resumed" else case, inputs) for case in cases}
    arguments = parallel.__file__, inputs, tmp_path, ",".join(cases), *flags.split()
    replicas = {"PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "2"} if "replicas" in name else {}
    output = finish(start_launcher(config, "--num_processes", processes, *arguments, **replicas), timeout=900)
    assert not replicas or "replicated x 2, FSDP2 x 2, pipeline x 2" in output
    assert "Warning" not in output

    for case, reference in expected.items():
        run, tolerance = tmp_path / case, ROUGH.get(case, 1e-5)
        agree(records(run), records(reference)[2 if case == "resumed" else 0 :], tolerance)
        torch.testing.assert_close(final_weights(run), final_weights(reference), rtol=0, atol=tolerance)
        ranks = check_what_hooks_saw(run, processes)
        if case in ("llama", "lora"):
            exported = (transformers.AutoModelForCausalLM.from_pretrained(each / "model") for each in (run, reference))
            torch.testing.assert_close(*map(flat, exported))
        if case == "rollback":
            assert [kind for _, kind, *_ in ranks[0]["steps"] if kind != "updated"] == ["nonfinite"] * 2 + [
                "barred"
            ] * 3
        if case == "llama" and "pipeline" in flags:
            assert "No samples are generated" in output and "Sample:" not in output
            assert all(0 <= each["speed/pipeline_fillers"] <= each["speed/pipeline_padding"] for each in records(run))
        if case == "qwen3" and flags == PIPELINE:  # It has no tied weights.
            assert sum(each["held"] for each in ranks) == len(final_weights(run))

    if "llama" in cases:  # This layout's checkpoint, with its momentum, goes on in one process.
        resume = "--checkpoint.resume", tmp_path / "llama/checkpoints/step-00000002"
        parallel.run("llama", inputs, tmp_path / "back", resume)
        agree(records(tmp_path / "back/llama"), records(expected["llama"])[2:])


@pytest.mark.parametrize(
    ("flags", "processes", "rank"),
    [
        pytest.param("--parallel.pipeline 3", 3, 1, marks=MATRIX),
        *(pytest.param("--parallel.pipeline 3", 3, rank, marks=SOAK) for rank in (0, 2)),
        *(pytest.param(flags, 2, rank, marks=SOAK) for flags in (CONTEXT, PIPELINE, INTERLEAVED) for rank in (0, 1)),
        pytest.param(PIPELINE, 4, 1, marks=SOAK),
    ],
)
def test_only_the_silent_rank_is_named(flags, processes, rank, inputs, tmp_path):
    arguments = parallel.__file__, inputs, tmp_path, "adam", *flags.split(), "--parallel.timeout", 0.1
    job = start_launcher("cpu_ddp", "--num_processes", processes, *arguments, HANGS=str(rank))
    (message,) = (line for line in finish(job, succeeds=False).splitlines() if line.startswith("error: "))
    assert re.findall(r"[Rr]ank (\d)", message) == [str(rank)] and "hang (" in message


@pytest.mark.matrix
def test_what_only_the_ranks_can_find_is_refused(tmp_path):
    finish(start_launcher("cpu_ddp", ROOT / "tests/scripts/parallel_limits.py", tmp_path))
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert "--parallel.context does not work with Lfm2ForCausalLM" in found["convolution"]
        assert "would leak into the next" in found["convolution"] and "it needs packed documents" in found["unpacked"]
        assert "different batches" in found["context's rows"] and "different batches" in found["pipeline's rows"]
        assert "only a part of the model" in found["a call"] and "without a Trainer" in found["engine"]
        assert found["a save"] == found["a call"] and "Build it anew" in found["a second trainer"]
        assert found["a passed optimizer"] == pytest.approx(0, abs=1e-6)
        assert found["tied copies differ by"] == 0 and found["with a frozen stage"] == pytest.approx(0, abs=1e-6)
        assert found["kinds of step"] == [["updated"] * 3 + ["empty", "updated"]] * 2
        assert found["recorded"][1] == pytest.approx(found["recorded"][0], rel=1e-5)
        assert found["slices' masks are alike"] is False and found["generators are alike"] is True
