"""recipes/dpo.py equals a plain loop and TRL, however it is split or resumed."""

import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests.preferences.support import FLAGS, LR, ROWS, STEPS, as_messages, logged, pairs, plain_loop, prepare
from tests.recipes.support import read_lines, save_model, write_lines
from tests.support import ROOT, final_weights, finish, flat, records, start_launcher, without_speed
from toolkit import Engine
from toolkit.losses import head

WAYS = {"full": "", "lora": "--lora.rank 4", "qlora": "--lora.rank 4 --model.quantize nf4"}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def assert_equals_the_loop(model, **settings):
    expected = plain_loop(model, **settings)
    for name in expected[0]:
        assert logged(f"train/{name}") == pytest.approx([step[name] for step in expected], rel=1e-5, abs=1e-5), name
    assert abs(expected[-1]["margin"]) > 1e-3, "the model has moved"


@pytest.mark.parametrize(
    ("kind", "fields", "settings", "flags", "shares"),
    [
        ("llama", {}, {}, "", True),
        ("llama", {}, {"loss": "ipo", "beta": 0.5}, "--micro_batch_size 3", True),
        ("llama", {"attention_dropout": 0.5}, {"sft_weight": 0.3}, "--activation_checkpointing", True),
        ("gpt2", {}, {}, "", True),  # It has dropout, and learnt positions.
        ("mistral", {"sliding_window": 8, "num_key_value_heads": 2, "intermediate_size": 64}, {}, "", True),
        ("bloom", {}, {}, "", False),
        ("llama", {}, {}, "--loss.packed false --loss.chunked false", False),
    ],
)
def test_it_equals_a_plain_loop(recipe, said, kind, fields, settings, flags, shares):
    prepare(kind, **fields)
    own = " ".join(f"--dpo.{name} {value}" for name, value in settings.items())
    assert recipe(f"{FLAGS} {own} {flags} --output_dir run", "dpo") == 0
    assert ("a prefix runs once" in said()) == shares
    assert_equals_the_loop(model := load("base"), **settings)
    torch.testing.assert_close(flat(load("run/model")), flat(model), rtol=0, atol=1e-5)
    if not settings:
        assert logged("train/loss")[0] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize(("recompute", "calls"), [("false", 1), ("true", 2), ("selective", 2)])
def test_blocks_are_recomputed_although_dropout_is_off(recipe, monkeypatch, recompute, calls):
    prepare("opt", ffn_dim=64, word_embed_proj_dim=32)  # Its blocks apply their dropout themselves.
    attention, forward, passes = transformers.models.opt.modeling_opt.OPTAttention, [], []

    def count(*arguments, original=attention.forward, **options):
        forward.append(torch.is_grad_enabled())
        return original(*arguments, **options)

    def backward(*arguments, original=Engine.backward):
        passes.append(None)
        original(*arguments)

    monkeypatch.setattr(attention, "forward", count)
    monkeypatch.setattr(Engine, "backward", backward)
    assert recipe(f"{FLAGS} --activation_checkpointing {recompute} --output_dir run", "dpo") == 0
    assert sum(forward) == calls * 2 * len(passes) > 0
    assert_equals_the_loop(load("base"))


def test_lora_equals_a_plain_loop_through_peft(recipe):
    prepare()
    flags = f"{FLAGS} --lora.rank 4 --lora.export adapter"
    assert recipe(f"{flags} --optim.lr 0 --output_dir start", "dpo") == 0
    assert recipe(f"{flags} --output_dir run", "dpo") == 0
    assert_equals_the_loop(peft.PeftModel.from_pretrained(load("base"), "start/model", is_trainable=True))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["sigmoid", "ipo"])
def test_it_equals_trl(recipe, loss):
    import datasets
    import trl

    prepare()
    assert recipe(f"{FLAGS} --dpo.loss {loss} --dpo.beta 0.3 --output_dir run", "dpo") == 0
    arguments = trl.DPOConfig(
        "trl",
        beta=0.3,
        loss_type=[loss],
        max_steps=STEPS,
        per_device_train_batch_size=ROWS,
        learning_rate=LR,
        optim="sgd",
        max_grad_norm=0,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    data = datasets.Dataset.from_list([as_messages(pair) for pair in pairs()])
    trainer = trl.DPOTrainer(load("base"), load("base"), arguments, train_dataset=data)
    trainer.train()
    theirs = [record for record in trainer.state.log_history if "loss" in record]
    for name, their_name in (("loss", "loss"), ("margin", "rewards/margins"), ("chosen_reward", "rewards/chosen")):
        assert logged(f"train/{name}") == pytest.approx([each[their_name] for each in theirs], rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_neither_the_split_nor_a_resume_changes_the_run(recipe, said, way):
    prepare()
    flags = f"{FLAGS} {WAYS[way]} --data.cache_dir cache"
    assert recipe(f"{flags} --output_dir whole", "dpo") == 0
    assert logged("train/loss", "whole")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert recipe(f"{flags} --micro_batch_size 1 --output_dir split", "dpo") == 0
    assert logged("train/loss", "split") == pytest.approx(logged("train/loss", "whole"), abs=1e-5)
    torch.testing.assert_close(final_weights("split"), final_weights("whole"), rtol=0, atol=1e-5)

    assert recipe(f"{flags} --stop_after 1 --output_dir run", "dpo") == 0
    assert said().count("12 pairs scored in") == 1
    shutil.rmtree("cache/references")
    assert recipe(f"{flags} --output_dir run", "dpo") == 0
    assert said().count("12 pairs scored in") == 2
    assert final_weights("run").equal(final_weights("whole"))
    assert without_speed(records("run")) == without_speed(records("whole"))


def launched(config, way, marks):
    return pytest.param(config, way, marks=marks, id=f"{config}-{way}")


@pytest.mark.parametrize(
    ("config", "way"),
    [
        launched("cpu_fsdp", "full", pytest.mark.matrix),
        launched("cpu_fsdp", "qlora", pytest.mark.matrix),
        launched("cpu_fsdp", "lora", pytest.mark.soak),
        *(launched("cpu_ddp", way, pytest.mark.soak) for way in WAYS),
        launched("cpu_ddp", "tensor", pytest.mark.soak),
    ],
)
def test_two_ranks_equal_one_and_resume_its_run(recipe, config, way):
    prepare()
    # One rank gets a pair so long that it needs more passes for the reference, and one rank none of the last set.
    long = {"prompt": "a" * 1100, "chosen": "b", "rejected": "c"}
    write_lines("pairs.jsonl", [*pairs(STEPS * ROWS - 1), long])
    write_lines("held.jsonl", pairs(1, seed=1))
    flags = f"{FLAGS} {WAYS.get(way, '')} --data.validation held.jsonl --micro_batch_size 1"
    assert recipe(f"{flags} --output_dir whole", "dpo") == 0
    assert recipe(f"{flags} --stop_after 1 --output_dir run", "dpo") == 0
    layout = ["--parallel.tensor", 2] if way == "tensor" else []
    arguments = [
        *flags.split(),
        *layout,
        "--activation_checkpointing",
        "--data.cache_dir",
        "own",
        "--output_dir",
        "run",
    ]
    assert "13 pairs scored in" in finish(start_launcher(config, ROOT / "recipes/dpo.py", *arguments))
    for name in ("train/loss", "train/margin", "eval/validation/loss", "eval/validation/chosen_reward"):
        assert logged(name) == pytest.approx(logged(name, "whole"), abs=2e-5)
    torch.testing.assert_close(final_weights("run"), final_weights("whole"), rtol=0, atol=1e-5)


def test_evaluation_scores_against_the_starting_model(recipe):
    prepare()
    write_lines("held.jsonl", pairs(5, seed=1))
    flags = f"{FLAGS} --data.validation held.jsonl --eval.at_start --checkpoint.best accuracy --output_dir run"
    assert recipe(flags, "dpo") == 0
    assert logged("eval/validation/accuracy") == [0.5, 1.0]
    first, last = logged("eval/validation/loss")
    assert first == pytest.approx(math.log(2), abs=1e-6) and last < first - 0.01
    assert recipe("--eval.only --data.cache_dir other --output_dir run", "dpo") == 0
    assert records("run")[-1]["eval/validation/loss"] == pytest.approx(last, abs=1e-6)


def test_generated_answers_are_scored_against_the_chosen_ones(recipe):
    prepare()
    write_lines("held.jsonl", held := pairs(3, seed=1))
    scoring = "--data.validation held.jsonl --eval.metrics exact_match --generate.max_new_tokens 4"
    assert recipe(f"{FLAGS} {scoring} --output_dir run", "dpo") == 0
    assert logged("eval/validation/exact_match") == [0]
    (saved,) = Path("run/predictions").glob("*.jsonl")
    assert [row["reference"] for row in read_lines(saved)] == [pair["chosen"] for pair in held]


def test_other_weights_than_the_references_are_no_start(recipe, capsys):
    prepare()
    write_lines("chats.jsonl", [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs()])
    assert recipe(f"{FLAGS} --data.train chats.jsonl --stop_after 1 --output_dir sft", "finetune") == 0
    for how in ("weights_only", "restart_data"):
        start = f"--checkpoint.resume sft/checkpoints/step-00000001 --checkpoint.{how}"
        assert recipe(f"{FLAGS} {start} --output_dir {how}", "dpo") == 2
        assert "`toolkit export` it" in capsys.readouterr().err

    assert recipe(f"{FLAGS} --stop_after 1 --output_dir run", "dpo") == 0
    save_model("base", template=Path("base/chat_template.jinja").read_text(), seed=1)
    assert recipe(f"{FLAGS} --output_dir run", "dpo") == 2
    assert "another model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dpo.beta 0", "--dpo.beta must be above 0"),
        ("--dpo.loss hinge", "sigmoid"),
        ("--lora.rank 4 --lora.dropout 0.1", "DPO turns dropout off"),
        ("--loss.label_smoothing 0.1", "no part of DPO's loss"),
        ("--data.train_on all", "assistant"),
        ("--data.completion_column chosen", "--data.chosen_column"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(recipe, capsys, flags, cause):
    prepare()
    assert recipe(f"{FLAGS} {flags} --output_dir run", "dpo") == 2
    assert cause in capsys.readouterr().err


def test_the_full_logits_never_exist(recipe, monkeypatch):
    monkeypatch.setattr(head, "CHUNK", dict.fromkeys(head.CHUNK, 8 * 1009))
    prepare(vocab_size=1009)

    def most_rows_of_logits(flags):
        with torch.profiler.profile(record_shapes=True) as profile:
            assert recipe(f"{FLAGS} --stop_after 1 {flags}", "dpo") == 0
        shapes = [shape for event in profile.events() for shape in event.input_shapes if shape[-1:] == [1009]]
        return max(math.prod(shape[:-1]) for shape in shapes)

    weight_rows = 32  # The head's weight, transposed.
    assert most_rows_of_logits("--output_dir run") <= weight_rows < most_rows_of_logits("--loss.chunked false")


@pytest.mark.soak
@pytest.mark.parametrize("recompute", ["false", "true", "selective"])
def test_compiled_blocks_give_the_same_run(recipe, recompute):
    prepare()
    assert recipe(f"{FLAGS} --compile --activation_checkpointing {recompute} --output_dir run", "dpo") == 0
    assert_equals_the_loop(load("base"))
