"""`--export.dtype` rounds the weights, and nothing else."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.exports.support import CHATS, LORA, answer_loss, load, prepare
from tests.exports.test_check import damage_exports, editing
from tests.exports.test_streaming import export
from tests.recipes.support import save_model
from tests.support import ROOT, contents, records, saved_steps
from toolkit import UsageError
from toolkit.cli import main as toolkit

SOAK = pytest.mark.soak
FULL = f"{CHATS} --max_steps 1"


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("flags", "file"),
    [
        pytest.param(FULL, "model.safetensors", marks=SOAK),
        (LORA, "model.safetensors"),
        (f"{LORA} --lora.export adapter", "adapter_model.safetensors"),
    ],
)
def test_a_finished_run_is_exported_again_in_another_type(recipe, capsys, said, flags, file):
    prepare(alike=True, tie_word_embeddings=True)
    released = ROOT / "tests/released/0.1.0/recipes"
    assert recipe(flags, "finetune", released) == 0
    (run,) = Path("runs").iterdir()
    exact, steps = load_file(run / "model" / file), saved_steps(run)
    assert recipe(f"{flags} --export.dtype bf16", "finetune", released) == 0 and "outputs differ by" in said()
    assert_equal(load_file(run / "model" / file), {name: tensor.bfloat16() for name, tensor in exact.items()})
    assert saved_steps(run) == steps and [*Path("runs").iterdir()] == [run]
    before = contents(run / "model")
    assert recipe(f"--output_dir {run}", "finetune", released) == 0 and contents(run / "model") == before

    model = load(run / "model", "adapter" if "adapter" in file else "merged")
    assert model.dtype == (torch.float32 if "adapter" in file else torch.bfloat16)
    loss = answer_loss(model.float(), run / "model")
    assert loss == pytest.approx(records(run)[-1]["eval/validation/loss"], rel=0.01)
    shutil.rmtree(run / "checkpoints"), capsys.readouterr()
    assert recipe(f"--eval.only --output_dir {run}", "finetune", released) == 0
    assert f"loss {loss:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "auto", "kind", "dtype"),
    [("deepseek_v3", "CausalLM", "bf16", torch.bfloat16), ("t5", "Seq2SeqLM", "fp16", torch.float16)],
)
def test_what_transformers_keeps_in_fp32_stays(recipe, family, auto, kind, dtype):
    export(prepare(family) if auto == "CausalLM" else save_model("base", family, auto))
    toolkit(["export", "run/checkpoints/step-00000001", "out", "--export.dtype", kind])
    getattr(transformers, f"AutoModelFor{auto}").from_pretrained("run/model", dtype=dtype).save_pretrained("theirs")
    assert_equal(found := load_file("out/model.safetensors"), load_file("theirs/model.safetensors"))
    assert {tensor.dtype for tensor in found.values()} == {torch.float32, dtype}
    config = json.loads(Path("out/config.json").read_bytes())
    assert f"torch.{config['dtype']}" == f"torch.{config['torch_dtype']}" == str(dtype)


def test_a_plain_module_is_rounded_as_torch_would(recipe):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    model.register_buffer("mask", torch.full((2, 2), -torch.inf))
    export(model, **{"export.dtype": "fp16"})
    assert_equal(load_file("run/model/model.safetensors"), dict(model.half().state_dict()))


def test_a_weight_beyond_fp16_is_refused(recipe):
    model = prepare()
    model.lm_head.weight.data[200, 3] = -70_000
    with pytest.raises(UsageError, match=r"lm_head.weight holds -70000, .* --export.dtype bf16 or fp32"):
        export(model, **{"export.dtype": "fp16"})
    assert not [*Path("run").glob("*model*")]
    export(model, **{"export.dtype": "bf16"})
    assert load("run/model").lm_head.weight[200, 3] == torch.tensor(-70_000.0).bfloat16()


@pytest.mark.parametrize(
    ("flags", "harm", "message"),
    [
        (FULL, editing("config.json", rms_norm_eps=2e-5), "outputs are off"),
        pytest.param(FULL, editing("config.json", dtype="float16"), "another dtype", marks=SOAK),
        pytest.param(
            f"{LORA} --lora.export adapter", editing("adapter_config.json", lora_alpha=7.9), "are off", marks=SOAK
        ),
    ],
)
def test_no_fault_hides_behind_the_rounding(recipe, monkeypatch, capsys, flags, harm, message):
    prepare()
    damage_exports(monkeypatch, harm)
    assert recipe(f"{flags} --export.dtype bf16 --output_dir run", "finetune") == 1
    assert message in capsys.readouterr().err


def test_the_flag_is_refused_by_a_recipe_that_exports_nothing(recipe, capsys):
    code = (ROOT / "recipes/finetune.py").read_text()
    Path("mine.py").write_text(code.replace("Export(tokenizer), ", "").replace("Export, ", ""))
    assert recipe(f"{FULL} --export.dtype bf16", "mine", ".") == 2 and "no Export hook" in capsys.readouterr().err
