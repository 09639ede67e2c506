"""What only a CUDA GPU can show. Run by `make test-gpu`."""

from pathlib import Path

import pytest
import torch
import transformers

from tests.hooks.test_monitor import EVERYTHING
from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import ROOT, final_weights, finish, prose, records, start_launcher

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU and --gpu")

RUN = (
    "--model.tokenizer bytes --model.overrides.hidden_size 128 --model.overrides.num_key_value_heads 2 "
    "--data.train prose.txt --data.documents paragraph --data.seq_len 128 --batch_size 8 --micro_batch_size 3 "
    "--max_steps 12 --optim.name sgd --optim.lr 0.1 --log.every 1 --checkpoint.every 4 --sample.tokens 5"
)


def figures(run):
    return [records(run)[-1][key] for key in ("train/loss", "train/grad_norm", "eval/validation/loss")]


@pytest.fixture(autouse=True)
def _undo_determinism():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "flags",
    [
        "--precision bf16",
        "--precision fp16",
        "--precision bf16 --compile",
        "--precision bf16 --activation_checkpointing",
    ],
)
def test_half_precision_follows_fp32(recipe, capsys, flags):
    assert recipe(f"{RUN} --output_dir plain") == recipe(f"{RUN} {flags} --output_dir half") == 0
    assert figures("half") == pytest.approx(figures("plain"), rel=0.03)
    assert "without padding" in capsys.readouterr().out or torch.cuda.get_device_capability() < (8, 0)
    transformers.AutoModelForCausalLM.from_pretrained("half/model")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_deterministic_resume_is_bit_identical_with_every_diagnostic_on(recipe, precision, dropout):
    flags = f"{RUN} --deterministic --precision {precision} --optim.name muon --optim.lr 0.01"
    flags += f" --model.overrides.attention_dropout {dropout}"
    assert recipe(f"{flags} --output_dir whole") == 0
    for _ in range(3):
        assert recipe(f"{flags} {EVERYTHING} --stop_after 5 --output_dir parts") == 0
    assert torch.equal(final_weights("parts"), final_weights("whole"))


def test_a_real_overflow_lowers_the_scale(recipe):
    assert recipe(f"{RUN} --precision fp16 --loss.z_loss 10 --max_steps 40 --monitor.health --output_dir run") == 0
    last = records("run")[-1]
    assert last["train/overflows"] > 0 == last["train/skipped"]
    assert last["health/loss_scale"] == 2 ** (16 - last["train/overflows"])


@pytest.mark.parametrize(("config", "precision"), [("ddp", "bf16"), ("fsdp", "bf16"), ("fsdp", "fp16")])
def test_the_wrappers_on_nccl(recipe, tmp_path, config, precision):
    flags, processes = f"{RUN} --precision {precision}", min(2, torch.cuda.device_count())
    options = ("--num_processes", processes, ROOT / "recipes/pretrain.py", *flags.split(), "--output_dir", "wrapped")
    for _ in range(2):
        finish(start_launcher(config, *options, "--stop_after", 6, cwd=tmp_path))
    assert recipe(f"{flags} --output_dir alone") == 0
    assert figures("wrapped") == pytest.approx(figures("alone"), rel=0.03)


def test_running_out_of_memory_and_finding_what_fits(recipe, capsys):
    Path("long.txt").write_text(prose(400_000))
    flags = "--model.tokenizer bytes --model.overrides.hidden_size 1024 --model.overrides.num_hidden_layers 12 "
    flags += "--data.train long.txt --data.seq_len 1024 --batch_size 512 --max_steps 2 --precision bf16 --monitor.speed"
    assert recipe(f"{flags} --output_dir whole") == 2 and "--micro_batch_size" in capsys.readouterr().err
    assert recipe(f"{flags} --micro_batch_size auto --output_dir auto") == 0
    assert records("auto")[-1]["memory/peak_gb"] > 0.4 * torch.cuda.mem_get_info()[1] / 1e9
    torch.cuda.empty_cache()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("name", "model", "flags"),
    [
        ("finetune", ("llama", "CausalLM"), "--lora.rank 4"),
        ("seq2seq", ("t5", "Seq2SeqLM"), "--data.target_len 16 --eval.metrics exact_match"),
        ("classify", ("bert", ""), ""),
        ("distill", ("llama", "CausalLM"), "--teacher.name teacher"),
        ("distill", ("llama", "CausalLM"), "--teacher.name teacher --teacher.top_k 16 --teacher.cache cache"),
    ],
)
def test_every_recipe_in_half_precision_follows_fp32(recipe, name, model, flags, precision):
    save_model("base", *model), save_model("teacher", noise=0.1)
    rows = [
        {"prompt": "a" * n, "completion": "b" * (n % 7 + 1), "text": "c" * n, "label": "ab"[n % 2]}
        for n in range(1, 41)
    ]
    write_lines("rows.jsonl", rows)
    flags += f" --model.name base --data.train rows.jsonl --batch_size 8 --max_steps 4 --optim.name sgd {QUICK}"
    assert (
        recipe(f"{flags} --output_dir plain", name)
        == recipe(f"{flags} --precision {precision} --output_dir half", name)
        == 0
    )
    assert figures("half")[::2] == pytest.approx(figures("plain")[::2], rel=0.03)
