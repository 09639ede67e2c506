"""Every recipe from a pretrained folder: bf16 without a flag, the same run as in fp32, and no wait for the device."""

from pathlib import Path

import pytest
import torch
import transformers

from tests.gpu.models import GROUPED, save
from tests.gpu.recipes import CASES, Case
from tests.gpu.support import (
    BF16,
    CHUNKED,
    DEVICE,
    NEEDS_BITSANDBYTES,
    NF4,
    PRETRAIN,
    TEXT,
    VARIABLE_LENGTH,
    WAIT,
    NoWaiting,
    assert_same_run,
    only_on_cuda,
    precision_in,
    write_data,
)
from tests.recipes.support import read_lines, write_lines
from tests.support import records
from tests.talk.support import greedy, save_talker, toolkit, user
from toolkit import Hook
from toolkit.models.generator import load_generator
from toolkit.models.quantized_format import pack, unpack

AUTO = {"seq2seq": transformers.AutoModelForSeq2SeqLM, "classify": transformers.AutoModelForSequenceClassification}


@pytest.mark.parametrize("name", CASES)
def test_the_default_follows_fp32(recipe, said, name):
    case = Case(name)
    assert recipe(case.flags("half", BF16), case.recipe) == 0
    summary = said()
    assert recipe(case.flags("full", "--precision fp32"), case.recipe) == 0
    assert_same_run("half", "full")
    assert (precision_in(summary), precision_in(said())) == ("bf16", "fp32")
    assert case.recipe == "classify" or CHUNKED in summary
    assert case.recipe in AUTO or VARIABLE_LENGTH in summary
    exported = AUTO.get(name, transformers.AutoModelForCausalLM).from_pretrained("half/model")
    assert all(parameter.isfinite().all() for parameter in exported.parameters())


def test_a_student_cut_from_its_teacher_learns_with_the_default_optimizer(recipe):
    write_data()
    save("teacher", num_hidden_layers=4, **GROUPED)
    flags = f"{TEXT} {BF16} --teacher.name teacher --student.layers 2 --max_steps 20 --log.every 1 --output_dir run"
    assert recipe(f"{flags} --optim.lr 1e-3 --activation_checkpointing", "distill") == 0
    assert records("run")[-1]["train/loss"] < 0.9 * records("run")[0]["train/loss"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, "") for name in CASES),
        ("finetune", "--micro_batch_size 1"),
        ("window", "--micro_batch_size 1"),
        ("lora", "--activation_checkpointing"),
        ("pretrain", "--model.overrides.attn_pdrop 0.1"),
        ("pretrain", "--data.train prose.txt"),  # One document, so rows of one length.
    ],
)
def test_no_micro_batch_waits_for_the_device(recipe, hooks, name, flags):
    case = Case(name)
    hooks.append(NoWaiting())
    assert recipe(case.flags("run", f"{BF16} {flags}"), case.recipe) == 0
    assert hooks[0].watched_steps == 2


@only_on_cuda("a wait")
def test_a_wait_would_be_noticed(recipe, hooks, capsys):
    class Reads(Hook):
        def on_batch_end(self, trainer, batch, loss):
            loss.item()

    write_data()
    hooks += [NoWaiting(), Reads()]
    assert recipe(f"{PRETRAIN} --output_dir run") == 1
    assert WAIT in capsys.readouterr().err and torch.cuda.get_sync_debug_mode() == 0


@NEEDS_BITSANDBYTES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_nf4_has_the_same_values_as_on_a_cpu(dtype):
    """An export rebuilds a run's base on whichever device it has."""
    weight = torch.randn(1031, 4100, generator=torch.Generator().manual_seed(0)).to(dtype)
    packed = pack(weight, DEVICE)
    assert packed.equal(pack(weight, torch.device("cpu")))
    found = unpack(packed.to(DEVICE), weight.shape, dtype).cpu()
    assert found.equal(unpack(packed, weight.shape, torch.float32).to(dtype))


@NEEDS_BITSANDBYTES
def test_qlora_follows_fp32_and_never_waits(recipe, hooks):
    case = Case("lora")
    hooks.append(NoWaiting())
    assert recipe(case.flags("half", f"{NF4} {BF16}"), case.recipe) == 0
    hooks.clear()
    assert recipe(case.flags("full", f"{NF4} --precision fp32"), case.recipe) == 0
    assert_same_run("half", "full")


def test_an_adapter_is_merged_on_the_device_as_the_export_merges_it(recipe):
    case = Case("lora")
    for form in ("merged", "adapter"):
        assert recipe(case.flags("run", f"{BF16} --lora.export {form}"), case.recipe) == 0
    (merged,) = Path("run/exports").iterdir()
    found, expected = load_generator("run/model")[0], transformers.AutoModelForCausalLM.from_pretrained(merged)
    assert found.device.type == DEVICE.type
    torch.testing.assert_close(found.cpu().state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_file_is_answered_and_resumed_on_the_device(tmp_path, monkeypatch, precision):
    monkeypatch.chdir(tmp_path)
    save_talker("model")
    texts = ["ab" * length for length in range(1, 12)]
    write_lines("prompts.jsonl", [{"prompt": text} for text in texts])
    command = ("generate", "model", "--prompts", "prompts.jsonl", "--tokens", 8, "--precision", precision)
    toolkit(*command, "--batch_size", 2)
    whole = Path("answers.jsonl").read_bytes()
    Path("answers.jsonl").write_bytes(whole[: len(whole) // 2])
    toolkit(*command, "--batch_size", 2)
    assert Path("answers.jsonl").read_bytes() == whole
    if precision == "fp32":
        toolkit(*command, "--temperature", 0, "-o", "greedy.jsonl")
        found = [row["completion"] for row in read_lines("greedy.jsonl")]
        assert found == [greedy("model", [user(text)], 8)[0] for text in texts]
