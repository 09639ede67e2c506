"""An adapter's folder as a model. The reference is peft's own merge."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.exports.support import CHATS, FAMILIES, LORA, answer_loss, load, prepare
from tests.recipes.support import QUICK, save_model, tokenizer, write_lines
from tests.support import ROOT, final_weights, finish, records, start_launcher
from toolkit.cli import main as toolkit
from toolkit.data.hub import Repository
from toolkit.errors import UsageError
from toolkit.loaded_info import loaded_info
from toolkit.models import ModelConfig, load_model, load_tokenizer
from toolkit.models.adapters import load_merged
from toolkit.models.teachers import teacher_files

SOAK = pytest.mark.soak
TIED = {"tie_word_embeddings": True}
SGD = "--optim.name sgd --optim.lr 0.3 --max_steps 3"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def save_adapter(base, folder="adapter", config=None, seed=1, **settings):
    """As plain peft saves one, with no tokenizer. Returns peft's merge of it."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(base, config or peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05 * parameter.requires_grad)
    model.save_pretrained(folder)
    return model.merge_and_unload().eval()


def with_plain_copy(family="llama", **settings):
    """base, adapter, and in merged what peft makes of the two."""
    prepare(family)
    merged = save_adapter(load("base"), **settings)
    merged.save_pretrained("merged")
    tokenizer().save_pretrained("merged")
    return merged


def ours(name="adapter", **options):
    config = ModelConfig(name=name)
    return load_model(config, load_tokenizer(config), **options).eval()


def edit(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_bytes()) | fields))


def assert_same_weights(found, expected, atol=1e-6):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=atol, rtol=0)


def reported(run):
    return records(run)[-1]["eval/validation/loss"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"task_type": "CAUSAL_LM"}),
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {"modules_to_save": ["lm_head", "norm"], "trainable_token_indices": [3, 258]}),
        (
            "llama",
            {"config": peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])},
        ),
        ("gpt2", {"bias": "all", "fan_in_fan_out": True}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}),
        pytest.param("llama", {"init_lora_weights": "pissa"}, marks=SOAK),
        *(pytest.param(family, {}, marks=SOAK) for family in FAMILIES if "mamba" not in family),
    ],
)
def test_a_plain_peft_adapter_loads_as_peft_merges_it(family, settings):
    merged = with_plain_copy(family, **settings)
    assert_same_weights(model := ours(), merged, atol=1e-5)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_same_weights(load_merged(Repository("adapter")), merged, atol=1e-5)


def test_a_deferred_model_holds_nothing_and_its_identity_covers_base_and_adapter():
    def identity():
        model = ours(deferred=True)
        assert all(parameter.is_meta for parameter in model.parameters())
        return loaded_info(model).identity["all first weights"]

    with_plain_copy()
    seen = [identity(), loaded_info(ours("base")).identity["all first weights"]]
    shutil.copytree("base", "moved")
    edit("adapter/adapter_config.json", base_model_name_or_path="moved")
    assert identity() == seen[0]
    edit("adapter/adapter_config.json", lora_alpha=3)
    seen.append(identity())
    save_model("moved", seed=5)
    seen.append(identity())
    save_adapter(load("moved"), lora_alpha=3, seed=2)
    seen.append(identity())
    assert len(set(seen)) == 5


def test_an_adapter_on_an_adapter_has_both_merged_in():
    with_plain_copy()
    expected = save_adapter(load("merged"), "second", seed=2)
    edit("second/adapter_config.json", base_model_name_or_path="adapter")
    assert_same_weights(ours("second"), expected)
    edit("adapter/adapter_config.json", base_model_name_or_path="second")
    with pytest.raises(UsageError, match="its own base"):
        ours("second")


@pytest.mark.parametrize("fields", [{}, TIED])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [259, 260]},
        pytest.param({"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}, marks=SOAK),
        pytest.param({"modules_to_save": ["embed_tokens", "lm_head"]}, marks=SOAK),
    ],
)
def test_tokens_that_were_added_for_an_adapter_keep_their_rows(fields, settings):
    prepare(**fields)
    larger, base = tokenizer(), load("base")
    larger.add_tokens(["<new>", "<newer>"])
    base.resize_token_embeddings(len(larger), mean_resizing=False)
    merged = save_adapter(base, **settings)
    larger.save_pretrained("adapter")
    assert_same_weights(ours(), merged)
    assert load_tokenizer(ModelConfig(name="adapter")).encode("<newer>") == [260]


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        ({"vocab_size": 257, **TIED}, ""),
        pytest.param({"vocab_size": 257}, "--precision bf16", marks=SOAK),
        pytest.param(TIED, "--lora.targets q_proj,lm_head", marks=SOAK),
        pytest.param({}, "--model.quantize nf4", marks=SOAK),
    ],
)
def test_a_runs_adapter_is_its_merged_export_and_a_second_one_exports_merged(recipe, capsys, fields, flags):
    prepare(alike="vocab_size" not in fields, **fields)
    for form in ("merged", "adapter"):
        assert recipe(f"{LORA} {flags} --lora.export {form} --output_dir first", "finetune") == 0
    assert_same_weights(ours("first/model"), load("first/exports/step-00000003"))

    second = f"{LORA} {flags} --model.name first/model --output_dir second"
    assert recipe(f"{second} --lora.export adapter", "finetune") == 2
    assert "is an adapter itself" in capsys.readouterr().err
    assert recipe(f"{second} --stop_after 1", "finetune") == 0 and recipe(second, "finetune") == 0
    toolkit(["export", "second/checkpoints/step-00000003", "again"])
    shutil.rmtree("base")
    assert not Path("second/model/adapter_config.json").exists()
    assert_same_weights(load("again"), load("second/model"), atol=0)
    rel = 0.02 if "bf16" in flags else 1e-4
    assert answer_loss(load("second/model"), "second/model") == pytest.approx(reported("second"), rel=rel)
    assert reported("second") < reported("first")


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("finetune", "--model.name {}"),
        pytest.param("finetune", "--model.name {} --lora.rank 2", marks=SOAK),
        pytest.param("finetune", "--model.name {} --lora.rank 2 --model.quantize nf4", marks=SOAK),
        ("distill", "--teacher.name {} --student.layers 1"),
        pytest.param("distill", "--teacher.name base --model.name {}", marks=SOAK),
        pytest.param(
            "distill", "--teacher.name {0} --model.name base --teacher.cache {0}-cache --teacher.top_k 259", marks=SOAK
        ),
    ],
)
def test_training_from_an_adapter_is_training_from_its_merge(recipe, name, flags):
    with_plain_copy()
    common = f"{CHATS.removeprefix('--model.name base')} {SGD}"
    for start in ("adapter", "merged"):
        assert recipe(f"{common} {flags.format(start)} --output_dir from-{start}", name) == 0
    assert_same_weights(load("from-adapter/model"), load("from-merged/model"), atol=1e-5)
    assert not Path("from-adapter/model/adapter_config.json").exists()


@pytest.mark.parametrize(
    ("layout", "flags"),
    [
        pytest.param("cpu_fsdp", "--lora.rank 2", marks=pytest.mark.matrix),
        pytest.param("cpu_fsdp", "", marks=SOAK),
        pytest.param("cpu_fsdp", "--lora.rank 2 --model.quantize nf4", marks=SOAK),
        pytest.param("cpu_ddp", "--parallel.tensor 2", marks=SOAK),
    ],
)
def test_each_rank_merges_its_own_pieces(recipe, tmp_path, layout, flags):
    with_plain_copy()
    alone = flags.replace("--parallel.tensor 2", "")
    assert recipe(f"{CHATS} {SGD} {alone} --model.name merged --output_dir one", "finetune") == 0
    command = f"{CHATS} {SGD} {flags} --model.name adapter --output_dir two".split()
    finish(start_launcher(layout, ROOT / "recipes/finetune.py", *command, cwd=tmp_path))
    assert_same_weights(load("two/model"), load("one/model"), atol=1e-5)


def test_a_classifier_starts_from_a_language_models_adapter_or_from_its_own(recipe):
    merged = with_plain_copy()
    fields = {"id2label": {0: "a", 1: "b", 2: "c"}, "pad_token_id": 256}
    assert_same_weights(ours(kind="SequenceClassification", fields=fields).model, merged.model)

    base = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    classifier = save_adapter(base, "classifier", task_type="SEQ_CLS")
    assert_same_weights(ours("classifier", kind="SequenceClassification", fields=fields), classifier)
    with pytest.raises(UsageError, match="generates no text"):
        load_merged(Repository("classifier"))


@SOAK
def test_an_encoder_decoders_adapter_is_trained_on(recipe):
    save_model("base", "t5", "Seq2SeqLM")
    base = transformers.AutoModelForSeq2SeqLM.from_pretrained("base")
    assert_same_weights(save_adapter(base, task_type="SEQ_2_SEQ_LM"), ours(kind="Seq2SeqLM"))
    write_lines("pairs.jsonl", [{"prompt": f"{n}?", "completion": f"{n}!"} for n in range(8)])
    flags = f"--model.name adapter --data.train pairs.jsonl --data.holdout 0 {SGD} {QUICK} --output_dir run"
    assert recipe(flags, "seq2seq") == 0 and final_weights("run").isfinite().all()


def test_a_changed_adapter_or_base_is_refused(recipe, capsys):
    prepare()
    assert recipe(f"{LORA} --lora.export adapter --output_dir first", "finetune") == 0
    second = f"{LORA} --model.name first/model --output_dir second --stop_after 1"
    assert recipe(second, "finetune") == 0
    assert recipe("--output_dir first --max_steps 4", "finetune") == 0
    assert recipe(second, "finetune") == 2 and "for another model" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        toolkit(["export", "second/checkpoints/step-00000001", "wrong"])
    assert "first/exports/step-00000003" in capsys.readouterr().err and not Path("wrong").exists()
    assert recipe(f"{second} --model.name first/exports/step-00000003", "finetune") == 0

    save_model("base", seed=3)
    with pytest.raises(UsageError, match="no longer the model"):
        ours("first/model")
    shutil.rmtree("base")
    with pytest.raises(UsageError, match="base, which is not a folder"):
        ours("first/model")


def without_a_tensor():
    tensors = load_file("adapter/adapter_model.safetensors")
    save_file(dict(sorted(tensors.items())[1:]), "adapter/adapter_model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_a_tensor, "finds no weights for"),
        (lambda: save_model("base", num_hidden_layers=1), "has no place for"),
        (lambda: save_model("base", hidden_size=16), "size mismatch"),
        (lambda: Path("adapter/adapter_model.safetensors").unlink(), "Copy the whole folder"),
        (lambda: Path("adapter/adapter_model.safetensors").write_text("version https://git-lfs"), "cannot be loaded"),
        (lambda: Path("adapter/adapter_config.json").write_text("{"), "cannot be read as JSON"),
        (lambda: edit("adapter/adapter_config.json", base_model_name_or_path=None), "names no base"),
        (lambda: edit("adapter/adapter_config.json", num_virtual_tokens=4), "cannot be merged"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(damage, message):
    with_plain_copy()
    damage()
    with pytest.raises(UsageError, match=message):
        ours()


def test_a_plan_takes_an_adapter(recipe, capsys):
    with_plain_copy()
    printed = []
    for name in ("adapter", "merged"):
        toolkit(
            ["plan", str(ROOT / "recipes/finetune.py"), "--model.name", name, "--data.seq_len", "32", "--cpus", "1"]
        )
        printed.append(capsys.readouterr().out.splitlines()[-3:])
    assert printed[0] == printed[1] and printed[0]


@pytest.mark.parametrize("name", ["gpt2", "owner/gpt2"])
def test_a_teachers_adapter_is_told_from_another_on_the_same_base_from_the_hub(name):
    prepare()
    known = []
    for seed in (1, 2):
        save_adapter(load("base"), seed=seed)
        edit("adapter/adapter_config.json", base_model_name_or_path=name)
        known.append(teacher_files("adapter"))
    assert known[0]["teacher"] != known[1]["teacher"]
