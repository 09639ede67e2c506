import json
import math
import re
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml

from tests.recipes.support import save_model
from tests.support import ROOT, TINY, contents, finish, prose, records, saved_steps, start, without_speed
from tests.versions import KERNELS_BY_DEFAULT
from toolkit.cli import main as toolkit
from toolkit.models import ModelConfig, load_model, load_tokenizer

TEXT = f"{TINY} --data.train prose.txt"


@pytest.mark.slow
def test_the_main_job_through_the_launcher(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    command = ("accelerate", "launch", ROOT / "recipes/pretrain.py", "--max_steps", 20)
    output = finish(start(*command, cwd=tmp_path, fresh=True))
    (run,) = (tmp_path / "runs").iterdir()
    assert re.fullmatch(r"pretrain-[0-9a-f]{8}", run.name)
    for word in (
        "parameters",
        "tokens/s",
        "left",
        "head and loss in chunks",
        "documents packed without padding, each attending to itself",
        "perplexity",
        "accuracy",
        "Sample:",
        f"{run.name}/model",
    ):
        assert word in output
    assert "Warning" not in output and "deprecated" not in output and "\r" not in output
    assert "1 thread\n" not in output or psutil.cpu_count(logical=False) == 1
    assert {path.name for path in run.iterdir()} >= {
        "config.yaml",
        "metrics.jsonl",
        "tensorboard",
        "logs",
        "checkpoints",
        "model",
    }
    assert records(run)[-1]["eval/validation/loss"] < math.log(4096) - 0.5
    generator = transformers.pipeline("text-generation", run / "model")
    assert len(generator("def f", max_new_tokens=8, min_new_tokens=8)[0]["generated_text"]) > 5


def test_evaluation_equals_plain_transformers_on_each_window(recipe):
    texts = [prose(words, seed=words) for words in (1, 2, 3, 30, 4, 1, 17)]
    Path("held.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    assert (
        recipe(f"{TEXT} --data.validation held.jsonl --max_steps 30 --loss.label_smoothing 0.1 --output_dir run") == 0
    )
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained("run/model"),
        transformers.AutoTokenizer.from_pretrained("run/model"),
    )
    nats = correct = count = 0
    for text in texts:
        ids = torch.tensor(tokenizer(text)["input_ids"] + [tokenizer.eos_token_id])
        for window in (ids[at : at + 33] for at in range(0, len(ids) - 1, 32)):
            logits = model(window[None, :-1]).logits[0]
            nats += F.cross_entropy(logits, window[1:], reduction="sum").item()
            correct, count = correct + (logits.argmax(1) == window[1:]).sum().item(), count + len(logits)
    text_bytes = sum(len(text.encode()) - 1 for text in texts)
    expected = {"loss": nats / count, "perplexity": math.exp(nats / count), "accuracy": correct / count}
    expected["bits_per_byte"] = nats / math.log(2) / text_bytes
    assert {key: records("run")[-1][f"eval/validation/{key}"] for key in expected} == pytest.approx(expected, rel=1e-5)

    before = contents("run")
    for source in ("--model.name run/model", f"{TINY} --checkpoint.resume run/checkpoints/step-00000030"):
        assert recipe(f"{source} --data.seq_len 32 --data.validation held.jsonl --eval.only --output_dir score") == 0
        assert records("score")[-1]["eval/validation/loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert contents("run") == before


def test_the_same_command_resumes_and_config_yaml_repeats_the_run(recipe, capsys):
    assert recipe(f"{TEXT} --max_steps 8 --log.every 1 --stop_after 3") == 0
    (run,) = Path("runs").iterdir()
    assert not (run / "model").exists()
    assert recipe(f"{TEXT} --max_steps 8 --log.every 1 --micro_batch_size 4") == 0
    assert "Resuming from" in capsys.readouterr().out and list(Path("runs").iterdir()) == [run]
    assert recipe(f"--output_dir again --config {run}/config.yaml") == 0
    assert without_speed(records("again")) == without_speed(records(run))

    before = contents(run)
    assert recipe(f"{TEXT} --max_steps 8 --log.every 1") == 0
    assert "finished at step 8" in capsys.readouterr().out and contents(run) == before
    assert recipe(f"{TEXT} --max_steps 2 --optim.lr 1e-3") == 0 and len(list(Path("runs").iterdir())) == 2


def test_continuing_a_model_and_taking_only_its_architecture(recipe):
    assert recipe(f"{TEXT} --max_steps 40 --output_dir first") == 0
    common = "--model.name first/model --data.train prose.txt --data.seq_len 32 --max_steps 1"
    assert (
        recipe(f"{common} --output_dir on")
        == recipe(f"{common} --model.from_scratch --model.overrides.hidden_size 16 --output_dir new")
        == 0
    )
    assert records("on")[0]["train/loss"] < 4 < 5.4 < records("new")[0]["train/loss"]


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_export_from_any_checkpoint_holds_the_trained_weights(recipe, kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    more = {"num_key_value_heads": 1, "intermediate_size": 8, "num_local_experts": 2} if kind == "mixtral" else {}
    transformers.AutoConfig.for_model(kind, **sizes, **more).save_pretrained("shape")
    flags = (
        "--model.name shape --model.from_scratch --model.tokenizer bpe "
        "--model.overrides.vocab_size 300 --data.train prose.txt --data.seq_len 16"
    )
    assert recipe(f"{flags} --max_steps 4 --checkpoint.every 2 --eval.every 2 --output_dir run") == 0
    toolkit(["export", "run/checkpoints/step-00000002", "early"])
    assert recipe("--model.name early --data.train prose.txt --data.seq_len 16 --eval.only --output_dir score") == 0
    assert records("score")[0]["eval/validation/loss"] == pytest.approx(
        records("run")[0]["eval/validation/loss"], rel=1e-6
    )
    with pytest.raises(SystemExit, match="2"):
        toolkit(["export", "run/checkpoints/step-00000004", "early"])


def test_the_best_model_is_exported_and_tested(recipe):
    Path("other.txt").write_text("ZQXJ" * 200)
    flags = "--data.validation other.txt --data.test other.txt --eval.every 2 --eval.patience 3 --checkpoint.best loss"
    assert recipe(f"{TEXT} {flags} --checkpoint.export best --checkpoint.keep 1 --max_steps 99 --output_dir run") == 0
    scores = {each["step"]: each["eval/validation/loss"] for each in records("run") if "eval/validation/loss" in each}
    best = min(scores, key=scores.get)
    assert saved_steps("run") == [best, best + 6] and records("run")[-1]["eval/test/loss"] == scores[best]
    assert (
        recipe("--model.name run/model --data.validation other.txt --data.seq_len 32 --eval.only --output_dir score")
        == 0
    )
    assert records("score")[0]["eval/validation/loss"] == pytest.approx(scores[best], rel=1e-6)


@KERNELS_BY_DEFAULT
def test_a_loaded_model_fetches_no_kernels(tmp_path):
    save_model(tmp_path)
    config = ModelConfig(str(tmp_path))
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).use_kernels
    assert not load_model(config, load_tokenizer(config)).use_kernels


@pytest.mark.slow
def test_compiled_equals_eager(recipe):
    Path("short.jsonl").write_text("\n".join(json.dumps({"text": prose(4, seed)}) for seed in range(60)))
    for name, flag in (("eager", ""), ("compiled", "--compile")):
        assert (
            recipe(
                f"{TINY} --data.train short.jsonl --data.holdout 0 --sample.tokens 0 --max_steps 3 "
                f"--optim.name sgd --output_dir {name} {flag}"
            )
            == 0
        )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    for key in ("train/loss", "train/grad_norm"):
        assert records("compiled")[-1][key] == pytest.approx(records("eager")[-1][key], rel=1e-5)
    transformers.AutoModelForCausalLM.from_pretrained("compiled/model")


def test_flags_win_over_the_file_wherever_they_stand(recipe):
    Path("a.yaml").write_text("max_steps: 7\noptim:\n  lr: 1e-4\n  args: {eps: 1e-6}\nlog.every: 3\n")
    assert recipe(f"--max_steps 1 --optim.args.betas [0.8,0.9] --config a.yaml {TEXT} --output_dir run") == 0
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["max_steps"], config["optim"]["lr"], config["log"]["every"]) == (1, 1e-4, 3)
    assert config["optim"]["args"] == {"eps": 1e-6, "betas": [0.8, 0.9]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max_step 3", "Did you mean --max_steps?"),
        ("--lr 3", "--optim.lr"),
        ("--config typo.yaml", "typo.yaml: optim.weight_dekay is not a setting. Did you mean weight_decay?"),
        ("--config none.yaml", "No such file"),
        ("--optim.name adamww", "Did you mean AdamW?"),
        ("--optim.args.beta 0.9", "Did you mean betas?"),
        ("--optim.args.eps -1", "Invalid epsilon"),
        ("--schedule.name cosin", "Did you mean cosine?"),
        ("--model.overrides.hiden_size 8", "Did you mean hidden_size?"),
        ("--model.overrides.hidden_size 30", "--model"),
        ("--model.name ./nowhere", "is not a folder"),
        ("--data.train proze.txt", "Did you mean prose.txt?"),
        ("--data.train empty.txt", "empty.txt is empty"),
        ("--batch_size 0", "--batch_size must be at least 1"),
        ("--batch_size many", "--batch_size must be a whole number"),
        ("--optim.lr nan", "--optim.lr must be a number"),
        ("--skip_batches 5-2", "--skip_batches"),
        ("--model.overrides.max_position_embeddings 16", "beyond the model's 16 positions"),
        ("--model.overrides.vocab_size 100", "embedding only 100"),
        ("--log.trackers wanbd", "Did you mean wandb?"),
        ("--checkpoint.best acuracy", "Did you mean eval/validation/accuracy?"),
        ("--parallel.pipeline 2", "does not divide the number of processes"),
        ("--ramp.every 5", "no effect without --ramp.start"),
        ("--data.train.speed prose.txt", "Rename it"),
        ("--data.validation.test prose.txt", "Rename it"),
        ("--parallel.tensor 2", "does not divide"),
        pytest.param(
            "--precision fp16", "fp16", marks=pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a CPU")
        ),
    ],
)
def test_a_mistake_gets_status_2_and_its_fix(recipe, capsys, flags, message):
    Path("typo.yaml").write_text("optim:\n  weight_dekay: 0.1\n")
    Path("empty.txt").write_text(" \n")
    assert recipe(f"{TEXT} {flags}") == 2
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error and not Path("runs").exists()


def test_help_explains_every_flag(recipe, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "2000")
    monkeypatch.setattr("toolkit.models.load_model", None)
    assert recipe("--help_all") == 0
    entries = re.split(r"\n  (?=--)", capsys.readouterr().out)[1:]
    assert len(entries) > 80 and all(
        re.search(r"\w+ \w+.*\.", entry.partition("  ")[2], re.DOTALL) for entry in entries
    )


@pytest.mark.parametrize("name", ["pretrain", "finetune", "dpo", "seq2seq", "classify", "distill"])
def test_help_shows_an_example_and_the_everyday_flags(recipe, capsys, name):
    assert recipe("--help", name) == 0
    out = capsys.readouterr().out
    shown = re.findall(r"(?m)^  (--[\w.]+)", out)
    example = re.search(rf"(?m)^accelerate launch recipes/{name}.py (.*)", out)[1]
    assert 18 <= len(shown) <= 25 and {"--help_all", *re.findall(r"--[\w.]+", example)} <= set(shown)


def test_help_shows_a_recipes_own_flags_first(recipe, capsys):
    source = (ROOT / "recipes/pretrain.py").read_text()
    own = 'class Own(LossConfig):\n    gamma: float = 2.0\n    """Of the focal loss."""\n\n@dataclass\nclass Config('
    Path("own.py").write_text(
        source.replace("class Config(", own).replace("LossConfig = setting(LossConfig", "Own = setting(Own")
    )
    assert recipe("--help", "own", ".") == 0
    out = capsys.readouterr().out
    assert re.findall(r"(?m)^  (--[\w.]+)", out)[2:4] == ["--loss.gamma", "--model.name"] and "--loss.z_loss" not in out


@pytest.mark.parametrize(
    ("preset", "millions"), [("shakespeare", 0.234), ("pretrain", 30), ("gpt2-sized", 124), ("1b", 1076)]
)
def test_a_preset_has_its_size_and_trains_when_made_small(recipe, preset, millions):
    path = ROOT / f"recipes/configs/{preset}.yaml"
    config = ModelConfig(tokenizer="bytes", overrides=yaml.safe_load(path.read_bytes())["model"]["overrides"])
    tokenizer = load_tokenizer(config)
    assert load_model(config, tokenizer, deferred=True).num_parameters() / 1e6 == pytest.approx(millions, rel=0.01)
    small = "--model.overrides.hidden_size 192 --model.overrides.intermediate_size 32 --model.overrides.vocab_size 257"
    assert (
        recipe(f"--config {path} {TINY} {small} --data.train prose.txt --max_steps 2 --compile false --precision fp32")
        == 0
    )
