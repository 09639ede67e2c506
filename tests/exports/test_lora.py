import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests.exports.support import ANSWERS, CHATS, END, FAMILIES, LORA, answer_loss, load, prepare, prompt_ids
from tests.recipes.support import save_model, write_lines
from tests.support import ROOT, final_weights, finish, records, start_launcher
from tests.versions import PACKED_GPT_OSS
from toolkit.checkpoint.saved import Saved
from toolkit.cli import main as toolkit
from toolkit.errors import UsageError
from toolkit.models import LoraConfig, ModelConfig, add_lora, load_model, load_tokenizer, lora
from toolkit.models.generator import load_generator
from toolkit.models.trained_rows import lookalikes

TIED = {"tie_word_embeddings": True}
SOAK = pytest.mark.soak


def reported(run="run"):
    return records(run)[-1]["eval/validation/loss"]


def trained(step=3, run="run"):
    weights = Saved(Path(run, f"checkpoints/step-{step:08d}")).weights
    return {name: weights.read(name) for name in weights.names()}


def assert_both_forms_score_what_was_reported(recipe, flags, rel=1e-4):
    for form in ("merged", "adapter"):
        assert recipe(f"{flags} --lora.export {form} --output_dir run", "finetune") == 0
        assert answer_loss(load("run/model", form), "run/model") == pytest.approx(reported(), rel=rel)
    assert answer_loss(load_generator("run/model")[0], "run/model") == pytest.approx(reported(), rel=rel)


def adapted(family, *targets, **settings):
    """The names of what is trained."""
    prepare(family)
    base = ModelConfig(name="base")
    model = load_model(base, load_tokenizer(base), frozen=True)
    add_lora(model, LoraConfig(rank=2, targets=list(targets), **settings), base)
    return {name.partition(".lora_")[0] for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("family", "fields", "targets"),
    [
        ("llama", TIED, "q_proj,v_proj,embed_tokens,lm_head"),
        pytest.param("gpt2", {}, "all-linear,lm_head,wpe", marks=SOAK),
        pytest.param("llama", TIED, "lm_head", marks=SOAK),
        pytest.param("gemma3_text", {}, "embed_tokens", marks=SOAK),
        pytest.param("qwen3_moe", {}, "q_proj,gate_proj,up_proj,down_proj", marks=SOAK),
    ],
)
def test_the_export_scores_what_the_run_reported(recipe, family, fields, targets):
    base = prepare(family, alike=True, **fields)
    assert_both_forms_score_what_was_reported(recipe, f"{LORA} --lora.targets {targets}")
    assert reported() < answer_loss(base, "base") - 0.05


@pytest.mark.soak
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_the_default_targets(recipe, family, precision):
    prepare(family, alike=True)
    flags = f"{LORA} --precision {precision}"
    assert_both_forms_score_what_was_reported(recipe, flags, rel=1e-4 if precision == "fp32" else 0.02)
    assert any(".experts." in name for name in trained()) == any("expert" in name for name in FAMILIES[family])


def test_a_base_that_is_frozen_in_bf16_exports_what_it_scored(recipe):
    prepare("gemma3_text", alike=True)
    assert_both_forms_score_what_was_reported(recipe, f"{LORA} --precision bf16", rel=0.01)


def test_each_target_that_matches_nothing_is_named(recipe, capsys):
    prepare("phi3")
    assert recipe(f"{LORA} --lora.targets q_proj,o_proj,up_proj,down_proj,qkv_porj", "finetune") == 2
    assert "'q_proj', 'qkv_porj', 'up_proj'. " in (error := capsys.readouterr().err) and "qkv_proj" in error


@pytest.mark.parametrize(
    ("family", "target", "message"),
    [
        ("llama", "layers.7.self_attn.q_proj", "nothing to adapt"),
        ("llama", "self_attn", "nothing to adapt"),
        ("llama", "", "nothing to adapt"),
        ("llama", "layers.*q_proj", "must match a whole name"),
        ("llama", "*_proj", "no regular expression"),
        ("mamba", "out_proj", "incompatible"),
        ("mixtral", "w1", "Name both"),
    ],
)
def test_a_target_that_cannot_be_adapted_is_refused(recipe, family, target, message):
    with pytest.raises(UsageError, match=message):
        adapted(family, target, "lm_head")


def test_targets_are_spelt_as_in_peft(recipe):
    first = "model.layers.0"
    assert adapted("llama", "All-Linear") == adapted("llama") == adapted("llama", ".*_proj")
    assert len(adapted("llama")) == 14 and adapted("llama", "all-linear", "lm_head") - adapted("llama") == {"lm_head"}
    assert adapted("llama", "0.mlp.up_proj") == {f"{first}.mlp.up_proj"}
    assert adapted("mixtral", r".*\.0\..*(q_proj|w1|w3)") == {f"{first}.self_attn.q_proj", f"{first}.mlp.experts"}
    assert adapted("gpt_oss", "0.mlp.experts.down_proj") == {f"{first}.mlp.experts"}
    assert {name.rpartition(".")[2] for name in adapted("mamba")} == {"in_proj", "x_proj", "dt_proj"}
    theirs = peft.inject_adapter_in_model(peft.LoraConfig(target_modules="all-linear"), prepare("qwen2_moe"))
    assert adapted("qwen2_moe") == {name.partition(".lora_")[0] for name in theirs.state_dict() if ".lora_" in name}


@PACKED_GPT_OSS
def test_experts_learn_alike_packed_or_not_and_beside_dropout(recipe, said):
    prepare("gpt_oss", router_aux_loss_coef=0.0)
    flags = f"{LORA} --optim.name sgd --optim.lr 0.5"
    assert recipe(f"{flags} --output_dir run", "finetune") == 0 and "documents packed" in said()
    assert recipe(f"{flags} --loss.packed false --activation_checkpointing --output_dir apart", "finetune") == 0
    torch.testing.assert_close(trained(), trained(run="apart"), atol=1e-5, rtol=0)
    stacks = [tensor for name, tensor in trained().items() if ".experts." in name and "lora_B" in name]
    assert len(stacks) == 4 and all(tensor.any() for tensor in stacks)
    assert recipe(f"{flags} --lora.dropout 0.5 --lora.export adapter --output_dir dropped", "finetune") == 0
    assert not torch.allclose(final_weights("run"), final_weights("dropped"), atol=1e-4)


def test_rows_that_are_nearly_anothers_are_found():
    weight = torch.randn(3000, 96, generator=torch.Generator().manual_seed(0)) + 5  # All point much the same way.
    weight[7] = weight[2900] + 0.02 * weight[1].sub(5)
    weight[[11, 12]] = torch.tensor([[1e-20], [-1e-20]])
    assert lookalikes(weight, list(range(2000))) == lookalikes(weight.bfloat16(), list(range(2000))) == [7, 11, 12]


@pytest.mark.parametrize("fields", [TIED, pytest.param({}, marks=SOAK)], ids=["tied", "untied"])
def test_a_base_model_learns_to_end_its_turn(recipe, capsys, fields):
    base = prepare(alike=True, **fields)
    assert recipe(f"{LORA} --max_steps 50 --output_dir run", "finetune") == 0
    model, tokenizer = load("run/model"), transformers.AutoTokenizer.from_pretrained("run/model")
    for question, answer in ANSWERS.items():
        ids = torch.tensor([prompt_ids(tokenizer, question) + tokenizer(answer)["input_ids"]])
        assert model(ids).logits[0, -1].softmax(0)[END] > 0.5  # With frozen rows, 1 in 20 at most.
    changed = (model.lm_head.weight != base.lm_head.weight).any(dim=1).nonzero().flatten().tolist()
    assert changed == ([257, END] if fields else [END]) and model.config.tie_word_embeddings == bool(fields)


def test_rows_learn_alike_in_chunks_or_not_and_across_a_resume(recipe, said):
    prepare("cohere", alike=True)  # It scales its logits.
    flags = f"{LORA} --optim.name sgd --optim.lr 0.5"
    assert recipe(f"{flags} --output_dir run", "finetune") == 0 and "head and loss in chunks" in said()
    for more in ("--stop_after 1", ""):
        assert recipe(f"{flags} {more} --loss.chunked false --output_dir whole", "finetune") == 0
    torch.testing.assert_close(trained(), trained(run="whole"), atol=1e-6, rtol=0)
    assert [tensor.any(dim=1).tolist() for name, tensor in trained().items() if "row_" in name] == [[True, True]]


@pytest.mark.parametrize("optimizer", [pytest.param("adamw", marks=SOAK), "muon"])
def test_a_stored_run_gains_rows_and_experts_without_a_jump(recipe, monkeypatch, optimizer):
    prepare("gpt_oss", alike=True)
    flags = f"{LORA} --optim.name {optimizer} --log.every 1 --eval.every 1 --output_dir run"
    with monkeypatch.context() as patch:
        patch.setattr(lora._Lora, "adapt_tokens", lambda *_: None)
        assert recipe(f"{flags} --lora.targets q_proj,k_proj,v_proj,o_proj --stop_after 1", "finetune") == 0
    assert_both_forms_score_what_was_reported(recipe, f"{flags} --lora.targets all-linear")
    first, second = records("run")[:2]
    assert second["train/loss"] - second["train/aux_loss"] == pytest.approx(first["eval/validation/loss"], rel=1e-5)
    gained = [tensor for name, tensor in trained().items() if "row_" in name or ".experts." in name]
    assert len(gained) == 10 and all(tensor.any() for tensor in gained)


def test_new_data_adds_rows_to_those_of_the_run(recipe, capsys):
    prepare(alike=True, **TIED)
    assert recipe(f"{LORA} --max_steps 2 --output_dir run", "finetune") == 0
    write_lines("more.jsonl", [{"prompt": "a", "completion": "\u0280"}])  # Its first byte is 202.
    flags = f"{LORA} --data.train more.jsonl --checkpoint.restart_data"
    assert_both_forms_score_what_was_reported(recipe, flags)
    config = json.loads(Path("run/model/adapter_config.json").read_bytes())
    assert config["trainable_token_indices"] == {"model.embed_tokens": [257, END, 202]}
    shutil.rmtree("run/checkpoints"), capsys.readouterr()
    assert recipe("--eval.only --output_dir run", "finetune") == 0
    assert f"loss {reported():.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "targets"),
    [(TIED, "q_proj"), pytest.param({}, "embed_tokens", marks=SOAK), pytest.param(TIED, "lm_head", marks=SOAK)],
)
def test_added_tokens_are_trained_and_exported(recipe, fields, targets):
    prepare(vocab_size=257, **fields)
    assert_both_forms_score_what_was_reported(recipe, f"{LORA} --lora.targets {targets}")
    model = load("run/exports/step-00000003")
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        assert len(layer.weight) == 259 and not torch.allclose(layer.weight[257], layer.weight[END], atol=1e-4)


@pytest.mark.soak
@pytest.mark.parametrize("layout", ["cpu_fsdp", "cpu_ddp"])
def test_rows_and_experts_learn_alike_on_two_ranks(recipe, tmp_path, layout):
    prepare("gpt_oss", alike=True, router_aux_loss_coef=0.0, **TIED)
    flags = f"{LORA} --optim.name sgd --optim.lr 0.5"
    assert recipe(f"{flags} --output_dir run", "finetune") == 0
    assert recipe(f"{flags} --output_dir two --stop_after 1", "finetune") == 0
    finish(start_launcher(layout, ROOT / "recipes/finetune.py", *flags.split(), "--output_dir", "two", cwd=tmp_path))
    torch.testing.assert_close(trained(run="two"), trained(), atol=1e-5, rtol=0)
    assert answer_loss(load("two/model"), "two/model") == pytest.approx(reported("two"), rel=1e-4)


@pytest.mark.soak
def test_a_head_that_only_its_config_ties_gets_its_own_rows_under_fsdp(recipe, tmp_path):
    prepare(alike=True)
    config = json.loads(Path("base/config.json").read_bytes())
    Path("base/config.json").write_text(json.dumps(config | TIED))
    flags = f"{LORA} --output_dir run".split()
    finish(start_launcher("cpu_fsdp", ROOT / "recipes/finetune.py", *flags, cwd=tmp_path))
    assert answer_loss(load("run/model"), "run/model") == pytest.approx(reported(), rel=1e-4)


def test_a_pattern_with_a_comma_is_given_as_a_list(recipe):
    prepare()
    assert recipe([*LORA.split(), "--lora.targets", r"['.*\.\d{1,2}\.mlp.up_proj']", "--dry_run"], "finetune") == 0


def test_an_adapter_is_refused_an_override_that_it_cannot_carry(recipe, capsys):
    prepare()
    flags = f"{LORA} --model.overrides.rms_norm_eps 0.01 --output_dir run"
    assert recipe(f"{flags} --lora.export adapter", "finetune") == 2 and "rms_norm_eps" in capsys.readouterr().err
    assert recipe(flags, "finetune") == 0
    assert answer_loss(load("run/model"), "run/model") == pytest.approx(reported(), rel=1e-4)


def test_an_adapter_is_refused_more_positions_where_its_rotary_type_reads_them(recipe, capsys):
    prepare(rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4})
    assert recipe(f"{LORA} --lora.export adapter --model.overrides.max_position_embeddings 4096", "finetune") == 2
    assert "cannot carry --model.overrides.max_position_embeddings" in capsys.readouterr().err


def test_a_merged_model_that_is_still_tied_is_exported_again(recipe):
    prepare(**TIED)
    assert recipe(f"{LORA} --lora.targets lm_head --output_dir run", "finetune") == 0
    save_model("run/model", **TIED)
    assert recipe("--output_dir run", "finetune") == 0
    assert answer_loss(load("run/model"), "run/model") == pytest.approx(reported(), rel=1e-4)


def test_generate_answers_from_an_adapter_and_stops(recipe, capsys):
    prepare(alike=True)
    write_lines("chats.jsonl", [{"prompt": "blue?", "completion": "s"}])
    flags = f"{CHATS} --lora.rank 8 --optim.lr 0.02 --max_steps 15 --lora.export adapter --output_dir run"
    assert recipe(flags, "finetune") == 0
    capsys.readouterr()
    toolkit(["generate", "run", "--prompt", "blue?", "--temperature", "0"])
    assert capsys.readouterr().out == "blue?\ns\n"
