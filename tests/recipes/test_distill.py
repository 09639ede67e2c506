import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import ROOT, contents, finish, prose, records, start_launcher
from tests.versions import TENSOR_PARALLEL
from toolkit.checkpoint.saved import Saved
from toolkit.models import teacher_cache

BASE = (
    "--model.name student --data.train short.txt --data.documents paragraph --data.seq_len 32 "
    "--batch_size 5 --max_steps 6 --optim.name sgd --optim.lr 0.3 --kd.temperature 2 "
    f"--log.every 1 {QUICK}"
)
LIVE = f"{BASE} --teacher.name teacher"
KEYS = (
    "train/loss",
    "train/grad_norm",
    "train/ce_loss",
    "train/kd_loss",
    "eval/validation/teacher_perplexity",
    "eval/validation/divergence",
    "eval/validation/agreement",
)


@pytest.fixture
def distill(recipe, monkeypatch):
    monkeypatch.setattr(teacher_cache, "PART_TARGETS", 400)
    Path("short.txt").write_text(prose(700))
    save_model(
        "teacher",
        "qwen3",
        noise=0.2,
        num_hidden_layers=4,
        hidden_size=48,
        vocab_size=264,
        head_dim=8,
        intermediate_size=32,
        num_key_value_heads=2,
    )
    save_model("student", seed=1)
    return lambda flags: recipe(flags, "distill")


def last(run):
    """A cache of the top tokens reports a bound of the divergence, under a name of its own."""
    record = records(run)[-1]
    is_cut = run in ("a", "b") or Path(f"{run}-cache").exists()
    return {key: record[key.replace("/divergence", "/top_k_divergence") if is_cut else key] for key in KEYS}


@pytest.mark.parametrize(("config", "cached"), [("cpu_ddp", False), ("cpu_fsdp", False), ("cpu_fsdp", True)])
@pytest.mark.slow
@pytest.mark.matrix
def test_two_ranks_equal_one(distill, tmp_path, config, cached):
    def flags(name):
        return (
            f"{LIVE} --micro_batch_size 2 --output_dir {name}"
            + f" --teacher.top_k 20 --teacher.cache {name}-cache" * cached
        )

    finish(start_launcher(config, ROOT / "recipes/distill.py", *flags("two").split(), cwd=tmp_path))
    assert distill(flags("one")) == 0
    assert last("two") == pytest.approx(last("one"), rel=1e-5)


def test_the_teacher_is_in_no_checkpoint_and_another_is_refused(distill, capsys):
    assert distill(f"{LIVE} --stop_after 2 --output_dir run") == 0
    saved, student = (
        Saved(Path("run/checkpoints/step-00000002")),
        transformers.AutoModelForCausalLM.from_pretrained("student"),
    )
    assert set(saved.weights.names()) == set(student.state_dict())
    assert distill(f"{BASE} --teacher.name student --output_dir run") == 2 and "teacher was" in capsys.readouterr().err


def test_tokenizers_that_disagree_are_refused_with_an_example(distill, capsys):
    tokenizer = json.loads(Path("teacher/tokenizer.json").read_text())
    tokenizer["model"]["vocab"].update(a=98, b=97)
    Path("teacher/tokenizer.json").write_text(json.dumps(tokenizer))
    assert distill(LIVE) == 2 and "id 97 is 'a' to the student and 'b' to the teacher" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
def test_a_student_from_the_teachers_layers_on_conversations(distill, kind):
    teacher = save_model(
        "teacher",
        kind,
        noise=0.1,
        num_hidden_layers=5,
        **({"head_dim": 8, "intermediate_size": 32, "num_key_value_heads": 2} if kind == "qwen3" else {}),
    )
    write_lines("chats.jsonl", [{"prompt": f"{number}?", "completion": str(number)} for number in range(9)])
    assert (
        distill(
            f"--teacher.name teacher --student.layers 3 --data.train chats.jsonl --optim.lr 0 --output_dir run {QUICK}"
        )
        == 0
    )
    student = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    stacks = [each.model.layers if kind == "qwen3" else each.transformer.h for each in (student, teacher)]
    torch.testing.assert_close(stacks[0].state_dict(), stacks[1][::2].state_dict())
    assert torch.equal(student.lm_head.weight, teacher.lm_head.weight) and 258 in student.generation_config.eos_token_id


def test_a_full_cache_gives_the_live_loss_without_the_teacher(distill, capsys):
    save_model("teacher", noise=0.2, hidden_size=48)
    other = "--seed 4 --batch_size 3"
    assert distill(f"{LIVE} {other} --output_dir live") == 0
    assert distill(f"{LIVE} --teacher.top_k 999 --teacher.cache cache --output_dir first") == 0
    output = capsys.readouterr().out
    assert "cover 100.0%" in output and "MB in cache" in output
    shutil.rmtree("teacher")
    before = contents("cache")
    assert distill(f"{BASE} {other} --teacher.cache cache --workers 1 --output_dir cached") == 0
    assert distill(f"{LIVE} {other} --teacher.cache cache --output_dir named") == 0
    assert last("cached") == last("named") == pytest.approx(last("live"), rel=1e-3) and contents("cache") == before


def test_the_teachers_pass_resumes(distill, monkeypatch):
    flags, save = f"{LIVE} --teacher.top_k 8", teacher_cache._save

    def interrupted(path, values):
        if path.name == "part-000003.npy":
            raise KeyboardInterrupt
        save(path, values)

    with monkeypatch.context() as patch:
        patch.setattr(teacher_cache, "_save", interrupted)
        assert distill(f"{flags} --teacher.cache parts --output_dir a") == 1
    done = contents("parts")
    assert (
        distill(f"{flags} --teacher.cache parts --output_dir a")
        == distill(f"{flags} --teacher.cache whole --output_dir b")
        == 0
    )
    assert done.items() < contents("parts").items() and last("a") == last("b")


def test_a_cache_refuses_what_it_was_not_made_for(distill, capsys):
    flags = f"{LIVE} --teacher.top_k 8 --teacher.cache cache --max_steps 1"
    assert distill(flags) == 0
    mistakes = {
        "--kd.temperature 1": "another temperature",
        "--teacher.top_k 9": "another top_k",
        "--teacher.name student": "another teacher",
        "--data.seq_len 16": "other rows",
        "--data.train prose.txt": "other rows",
        "--data.streaming": "A stream",
        "--model.tokenizer bytes": "another tokenizer",
        "--teacher.cache student": "holds other files",
    }
    for mistake, message in mistakes.items():
        assert distill(f"{flags} {mistake}") == 2 and message in capsys.readouterr().err
    Path("cache/teacher.json").write_text('{"format": 3}')
    assert distill(flags) == 2 and "format 3" in capsys.readouterr().err


@TENSOR_PARALLEL
@pytest.mark.soak
@pytest.mark.parametrize("cached", [False, True])
def test_a_student_that_tensor_parallel_splits_equals_a_whole_one(distill, tmp_path, cached):
    def flags(name):
        cache = f"--teacher.top_k 20 --teacher.cache {name}-cache" if cached else ""
        return f"{LIVE} --output_dir {name} {cache}"

    arguments = [*flags("two").split(), "--parallel.tensor", 2]
    finish(start_launcher("cpu_ddp", ROOT / "recipes/distill.py", *arguments, cwd=tmp_path))
    assert distill(flags("one")) == 0
    assert last("two") == pytest.approx(last("one"), rel=1e-5)
