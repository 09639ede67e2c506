"""`toolkit plan`, against real runs and against arithmetic on well-known models."""

import json
import re
from pathlib import Path

import pytest
import transformers

from tests.planning.measured import measure, planned, write_rows
from tests.support import ROOT, TINY, finish, start_launcher
from toolkit.cli import main as toolkit
from toolkit.distributed.blocks import blocks
from toolkit.distributed.layout import Sizes
from toolkit.models import ModelConfig, load_tokenizer
from toolkit.planning import plan as planning
from toolkit.planning.job import run_to_trainer
from toolkit.planning.plan import Devices, Plan
from toolkit.planning.skeleton import Relay, Skeleton

RECIPES = ROOT / "recipes"
SMALL = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 5, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "vocab_size": 384}
CONFIGS = {
    "llama": SMALL,
    "mixtral": {**SMALL, "num_local_experts": 4},
    "gpt2": {"n_embd": 64, "n_layer": 5, "n_head": 4, "vocab_size": 384},
    "bert": SMALL,
    "t5": {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 4, "vocab_size": 384, "decoder_start_token_id": 0},
}
PRESETS = {  # The sizes in each model's config.json.
    "8b": {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936},
    "70b-qlora": {"model_type": "qwen2", "hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 152064},
}
soak = pytest.mark.soak


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(kind, recipe="finetune"):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    auto_class = {"seq2seq": transformers.AutoModelForSeq2SeqLM, "classify": transformers.AutoModel}
    auto_class.get(recipe, transformers.AutoModelForCausalLM).from_config(config).save_pretrained("base")
    load_tokenizer(ModelConfig(tokenizer="bytes")).save_pretrained("base")


def only_a_config(fields):
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps(fields))


def said(capsys, recipe, flags):
    toolkit(["plan", str(RECIPES / f"{recipe}.py"), *flags.split()])
    return capsys.readouterr().out


def real_flags(recipe, flags):
    named = "--teacher.name base" if recipe == "distill" else "--model.name base"
    return f"{named} --batch_size 4 --log.tensorboard false {write_rows('.', 64, 16)[recipe]} {flags}".split()


@pytest.mark.parametrize(
    ("recipe", "kind", "flags"),
    [
        ("finetune", "llama", "--precision bf16 --micro_batch_size 2"),
        pytest.param("finetune", "llama", "--lora.rank 4 --activation_checkpointing selective", marks=soak),
        pytest.param("finetune", "llama", "--lora.rank 4 --model.quantize nf4 --precision bf16", marks=soak),
        pytest.param("finetune", "llama", "--optim.name adamw8bit", marks=soak),
        pytest.param("pretrain", "mixtral", "--optim.name muon --activation_checkpointing", marks=soak),
        ("dpo", "llama", "--activation_checkpointing"),
        pytest.param("dpo", "llama", "--lora.rank 4 --precision bf16", marks=soak),
        pytest.param("distill", "gpt2", "--student.layers 2", marks=soak),
        pytest.param("classify", "bert", "--optim.name sgd", marks=soak),
        pytest.param("seq2seq", "t5", "--optim.name adafactor", marks=soak),
    ],
)
def test_the_plan_is_within_15_percent_of_a_real_run(recipe, kind, flags):
    save(kind, recipe)
    path, words = RECIPES / f"{recipe}.py", real_flags(recipe, flags)
    assert planned(path, words).total == pytest.approx(measure(path, words)[0], rel=0.15)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        pytest.param("cpu_fsdp", "--activation_checkpointing", marks=pytest.mark.matrix),
        pytest.param("cpu_fsdp", "--precision bf16 --micro_batch_size 1", marks=soak),
        pytest.param("cpu_ddp", "--micro_batch_size 1 --activation_checkpointing", marks=soak),
        pytest.param("cpu_ddp", "--parallel.tensor 2", marks=soak),
        pytest.param("cpu_ddp", "--parallel.context 2", marks=soak),
        pytest.param("cpu_fsdp", "--parallel.context 2 --micro_batch_size 2", marks=pytest.mark.matrix),
        pytest.param("cpu_ddp", "--parallel.pipeline 2", marks=pytest.mark.matrix),
        pytest.param("cpu_ddp", "--parallel.pipeline 2 --activation_checkpointing", marks=soak),
        pytest.param("cpu_ddp", "--parallel.pipeline 2 --parallel.schedule interleaved", marks=soak),
    ],
)
def test_the_plan_is_within_15_percent_on_two_ranks(config, flags):
    save("llama")
    path, words = RECIPES / "finetune.py", real_flags("finetune", flags)
    output = finish(start_launcher(config, ROOT / "tests/planning/measured.py", path, *words, cwd=Path.cwd()))
    found = json.loads(output.partition("measured:")[2].splitlines()[0])
    assert planned(path, words, Sizes(**found["sizes"])).total == pytest.approx(found["peak"], rel=0.15)


@soak
@pytest.mark.parametrize("flags", ["", "--activation_checkpointing", "--lora.rank 2 --micro_batch_size 1"])
def test_three_blocks_stand_for_all(flags, monkeypatch):
    only_a_config({"model_type": "llama", **SMALL, "num_hidden_layers": 9})
    words = f"--model.name base --data.seq_len 64 --precision bf16 {flags}".split()
    short = planned(RECIPES / "finetune.py", words).total
    monkeypatch.setattr(planning, "shorten", lambda model: Skeleton(model, dict.fromkeys(blocks(model), 1), Relay()))
    assert short == pytest.approx(planned(RECIPES / "finetune.py", words).total, rel=0.01)


@pytest.mark.parametrize(
    ("preset", "parameters", "places"),
    [
        ("8b", 8.19e9, [(4, 80), (8, 40)]),
        pytest.param("70b-qlora", 72.9e9, [(1, 80), (2, 48), (8, 24)], marks=pytest.mark.matrix),
    ],
)
def test_a_preset_fits_where_it_says(preset, parameters, places):
    only_a_config(PRESETS[preset])
    path = RECIPES / f"configs/{preset}.yaml"
    plan = Plan(run_to_trainer(RECIPES / "finetune.py", ["--config", str(path), "--model.name", "base"], False), False)
    assert plan.parameters == pytest.approx(parameters, rel=0.002)
    assert plan.checkpoint_size == pytest.approx(12 * plan.trained, rel=0.001)
    assert plan.export_size == 2 * plan.trained
    for count, size in places:
        assert f"of {size} GB" in path.read_text()
        sizes = Sizes(shard=count, fsdp=count > 1)
        assert plan.outcome(Devices(count, size * 1e9, 8), sizes).verdict == "fits"
        assert plan.outcome(Devices(count, size * 1e9 / 2, 8), sizes).verdict != "fits"
    assert [each.name for each in Path().rglob("*")] == ["base", "config.json"]


def test_the_sizes_on_disk_are_those_of_a_run(recipe):
    flags = f"{TINY} --data.train prose.txt --max_steps 1 --output_dir run --export.dtype bf16"
    flags += " --model.overrides.hidden_size 128"
    plan = Plan(run_to_trainer(RECIPES / "pretrain.py", flags.split(), True), True)
    assert not Path("run").exists() and recipe(flags) == 0
    for planned_size, folder in ((plan.checkpoint_size, "checkpoints/step-00000001"), (plan.export_size, "model")):
        size = sum(each.stat().st_size for each in Path("run", folder).glob("*.safetensors"))
        assert planned_size == pytest.approx(size, rel=0.02)


@soak
def test_what_is_said_to_make_it_fit_does(capsys):
    only_a_config(PRESETS["8b"])
    flags = "--gpu_memory 24 --model.name base --data.seq_len 1024"
    remedies = said(capsys, "finetune", f"--gpus 2 {flags}").partition("No layout fits")[2]
    found = re.findall(r"with (--.*) takes .*?(--config_file \S+).* --num_processes (\d+)", remedies)
    assert len(found) >= 2 and "GPUs: FSDP2" in remedies and "--lora.rank" in remedies
    for more, config, count in found:
        assert config in said(capsys, "finetune", f"--gpus {count} {flags} {more}").partition("Fits:")[2]


def test_context_parallel_is_named_where_one_row_does_not_fit(capsys):
    only_a_config({"model_type": "llama", **SMALL, "vocab_size": 260, "max_position_embeddings": 8192})
    flags = "--gpus 2 --model.name base --data.seq_len 8192 --batch_size 1 --activation_checkpointing"
    totals = re.search(r"^each GPU(.*)", said(capsys, "finetune", f"{flags} --gpu_memory 1"), re.MULTILINE)[1]
    flags += f" --gpu_memory {min(map(float, totals.split()))}"
    assert "and the flag --parallel.context 2)." in said(capsys, "finetune", flags).partition("No layout fits")[2]
    assert "context x 2" in said(capsys, "finetune", f"{flags} --parallel.context 2").partition("Fits:")[2]


def test_each_layout_that_fits_names_a_shipped_config(capsys):
    only_a_config({"model_type": "llama", **SMALL, "num_hidden_layers": 1})
    flags = "--gpus 4 --gpus_per_node 2 --gpu_memory 8 --teacher.name base --student.layers 1 --micro_batch_size 1"
    output = said(capsys, "distill", f"{flags} --data.train absent.txt --data.seq_len 16 --precision fp32")
    configs = re.findall(r"--config_file (\S+)", output)
    assert [Path(each).stem for each in configs[:4]] == [
        "single_gpu",
        *(f"multi_node{n}" for n in ("", "_fsdp", "_sharded")),
    ]
    assert all((ROOT / each).is_file() for each in configs) and "not counted" not in output
    assert re.search(r"^teacher +[\d.]+ ", output, re.MULTILINE)


def test_a_users_copy_is_planned_as_it_is_written(capsys):
    text = (ROOT / "tests/released/0.1.0/recipes/pretrain.py").read_text()
    own = "    model.model.layers.requires_grad_(False)\n    Trainer(\n"
    loss = "lambda model, batch: model(batch['input_ids']).logits.numpy(force=True)"
    Path("copy.py").write_text(text.replace("    Trainer(\n", own).replace("CausalLM(config.loss)", loss))
    toolkit(["plan", "copy.py", "--cpus", "1", *TINY.split()])
    output = capsys.readouterr().out
    assert "8,256 trained" in output and "Activations are not counted" in output


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("pretrain", "", "Give the GPUs"),
        ("pretrain", "--gpus 2 --cpus 2", "Give the GPUs"),
        ("pretrain", "--gpu_memory nan", "--gpu_memory must be above 0"),
        ("pretrain", "--gpus 12 --gpu_memory 80", "do not fill nodes of 8"),
        ("pretrain", "--gpu_memory 80 --batch_sise 3", "--batch_size"),
        ("finetune", "--gpu_memory 80", "needs --model.name"),
        ("absent", "--gpu_memory 80", "is not a recipe"),
    ],
)
def test_a_mistake_is_named(recipe, flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        said(capsys, recipe, flags)
    assert message in capsys.readouterr().err
