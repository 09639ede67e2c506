"""--model.quantize and --teacher.quantize through the recipes: resuming, exports, caches and layouts."""

import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests.exports.support import CHATS, FAMILIES, LORA, answer_loss, load, prepare
from tests.recipes.support import QUICK, save_model
from tests.support import ROOT, final_weights, finish, prose, records, start, without_speed
from toolkit.checkpoint.saved import Saved
from toolkit.models.generator import load_generator

QLORA = f"{LORA} --model.quantize nf4"
DISTIL = (
    "--model.name student --data.train short.txt --data.documents paragraph --data.seq_len 32 --batch_size 4 "
    f"--max_steps 2 --optim.name sgd --optim.lr 0.3 {QUICK}"
)
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def reported(run="run"):
    return records(run)[-1]["eval/validation/loss"]


def in_four_bits(folder, options):
    config = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # That kernel would round fp32 to bf16.
    return model


def exported(family, precision="fp32"):
    is_quick = family in ("gpt2", "mixtral") and precision == "fp32"
    return pytest.param(family, precision, marks=() if is_quick else pytest.mark.soak)


@pytest.mark.parametrize(("family", "precision"), [exported(f, p) for f in FAMILIES for p in ("fp32", "bf16")])
def test_both_exports_score_what_the_run_reported(recipe, family, precision):
    prepare(family, alike=True)
    flags, rel = f"{QLORA} --precision {precision} --output_dir run", 1e-5 if precision == "fp32" else 0.02
    assert recipe(flags, "finetune") == 0
    merged = load("run/model")
    assert {each.dtype for each in merged.parameters()} == {torch.float32}
    assert not Path("run/model/base_quantization.json").exists()
    assert answer_loss(merged, "run/model") == pytest.approx(reported(), rel=rel)

    assert recipe(f"{flags} --lora.export adapter", "finetune") == 0
    shutil.copytree("run/model", "elsewhere")
    assert answer_loss(load_generator("elsewhere")[0], "elsewhere") == pytest.approx(reported(), rel=rel)
    note = json.loads(Path("elsewhere/base_quantization.json").read_text())
    assert ("bitsandbytes" in note) == (family != "falcon" and not any("expert" in each for each in FAMILIES[family]))
    if family in ("gpt2", "llama") and precision == "fp32":
        as_told = peft.PeftModel.from_pretrained(in_four_bits("base", note["bitsandbytes"]), "elsewhere")
        assert answer_loss(as_told, "elsewhere") == pytest.approx(reported(), rel=rel)
        assert answer_loss(load("elsewhere", "adapter"), "elsewhere") != pytest.approx(reported(), rel=10 * rel)


def test_it_resumes_bit_for_bit_and_never_as_a_plain_run(recipe, capsys, said):
    prepare()
    flags = f"{QLORA} --lora.dropout 0.1 --activation_checkpointing --monitor.health --log.every 1"
    assert recipe(f"{flags} --output_dir whole", "finetune") == 0
    assert "are in nf4 and take" in said()
    assert recipe(f"{flags} --stop_after 1 --output_dir run", "finetune") == 0
    assert all(".lora_" in name for name in Saved(Path("run/checkpoints/step-00000001")).weights.names())
    assert recipe(f"{flags} --model.quantize null --output_dir run", "finetune") == 2
    assert " in nf4, is " in capsys.readouterr().err
    assert recipe(f"{LORA} --output_dir run", "finetune") == 0, "the run's own settings fill what is unset"
    assert final_weights("run").equal(final_weights("whole"))
    assert without_speed(records("run"))[-1] == without_speed(records("whole"))[-1]

    assert recipe(f"{LORA} --stop_after 1 --output_dir plain", "finetune") == 0
    start = "--checkpoint.resume plain/checkpoints/step-00000001 --checkpoint.weights_only --output_dir branch"
    for more in ("--output_dir plain", start):
        assert recipe(f"{QLORA} {more}", "finetune") == 2 and " in nf4" in capsys.readouterr().err


def test_a_finished_run_is_scored_again_from_what_it_has(recipe, capsys):
    prepare()
    assert recipe(f"{QLORA} --output_dir run", "finetune") == 0
    shutil.rmtree("run/checkpoints")
    assert recipe("--eval.only --output_dir run", "finetune") == 2
    assert "Score it as a model of its own" in capsys.readouterr().err


def test_a_model_that_is_trained_in_full_is_refused(recipe, capsys):
    prepare()
    distil = "--teacher.name base --data.train chats.jsonl"
    for flags, name in (
        (CHATS, "finetune"),
        ("--model.name base --data.train prose.txt", "pretrain"),
        (f"{distil} --model.name base", "distill"),
        (f"{distil} --student.layers 1", "distill"),
    ):
        assert recipe(f"{flags} --model.quantize nf4 --output_dir run", name) == 2
        assert "--model.quantize is for a frozen model" in capsys.readouterr().err


@pytest.fixture
def distill(recipe):
    Path("short.txt").write_text(prose(300))
    save_model("teacher", noise=0.2)
    save_model("student", seed=1)
    return lambda flags: recipe(f"{DISTIL} {flags}", "distill")


def perplexity(run):
    return records(run)[-1]["eval/validation/teacher_perplexity"]


def test_a_quantised_teacher_teaches_as_its_dequantised_copy_does(distill, capsys, said):
    copy, theirs = load("teacher"), in_four_bits("teacher", NF4)
    for name, layer in theirs.named_modules():
        if type(layer).__name__ == "Linear4bit":
            copy.get_submodule(name).weight.data = layer(torch.eye(layer.in_features)).detach().T.contiguous()
    shutil.copytree("teacher", "copy")
    copy.save_pretrained("copy")
    assert distill("--teacher.name copy --output_dir reference") == 0
    assert distill("--teacher.name teacher --teacher.quantize nf4 --output_dir run") == 0
    torch.testing.assert_close(final_weights("run"), final_weights("reference"), rtol=1e-4, atol=1e-6)
    assert perplexity("run") == pytest.approx(perplexity("reference"), rel=1e-5) and "are in nf4" in said()
    assert distill("--teacher.quantize null --max_steps 3 --output_dir run") == 2
    assert "another model or teacher" in capsys.readouterr().err
    assert distill("--teacher.quantize nf4 --max_steps 3 --output_dir reference") == 2
    assert "another model or teacher" in capsys.readouterr().err


def test_a_cache_never_mixes_a_quantised_teacher_with_the_plain_one(distill, capsys, said):
    teacher = "--teacher.name teacher --teacher.top_k 8"
    assert distill(f"{teacher} --teacher.cache plain-cache --output_dir plain") == 0
    assert distill(f"{teacher} --teacher.quantize nf4 --teacher.cache cache --output_dir run") == 0
    assert "quantize" not in json.loads(Path("plain-cache/teacher.json").read_text()), "as before the flag was there"
    assert perplexity("run") != pytest.approx(perplexity("plain"), rel=1e-3)
    assert distill("--teacher.cache cache --output_dir later") == 0 and "teacher in nf4, cached" in said()
    assert perplexity("later") == perplexity("run")

    for flags, message in (
        (f"{teacher} --teacher.cache cache --output_dir new", "Add --teacher.quantize nf4"),
        ("--teacher.quantize nf4 --teacher.cache plain-cache --output_dir new", "Drop --teacher.quantize"),
        ("--teacher.cache plain-cache --max_steps 3 --output_dir later", "another model or teacher"),
    ):
        assert distill(flags) == 2 and message in capsys.readouterr().err
    for path in Path("cache").glob("teacher.json*"):
        path.unlink()
    assert distill(f"{teacher} --teacher.cache cache --output_dir new") == 2, "its parts vouch for the quantised one"


@pytest.mark.matrix
def test_plain_lora_does_not_import_bitsandbytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare()
    program = (
        f"import runpy, sys; sys.argv = [{str(ROOT / 'recipes/finetune.py')!r}, *{LORA.split()!r}]\n"
        "runpy.run_path(sys.argv[0], run_name='__main__'); assert 'bitsandbytes' not in sys.modules"
    )
    Path("program.py").write_text(program)
    finish(start(sys.executable, "program.py", cwd=tmp_path))
