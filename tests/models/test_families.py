"""Families that do something of their own."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.recipes.support import QUICK, save_model, write_lines
from toolkit.models import ModelConfig, load_model, load_tokenizer

FLAGS = f"--data.train rows.jsonl --data.holdout 0 --max_steps 2 --optim.lr 1e-2 --output_dir run {QUICK}"
DBRX = {"d_model": 32, "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 16, "moe_num_experts": 2, "moe_top_k": 2}}
DBRX |= {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}}


@pytest.fixture(autouse=True)
def _rows(recipe):
    write_lines("rows.jsonl", [{"prompt": "a" * length, "completion": "b"} for length in range(1, 9)])


def test_marian_is_exported_with_its_tables_of_positions(recipe):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    save_model("base", "marian", "Seq2SeqLM", pad_token_id=257, decoder_start_token_id=257, **sizes)
    assert recipe(f"--model.name base {FLAGS}", "seq2seq") == 0


def test_bigbird_goes_back_to_its_blocks_after_a_short_input():
    save_model("base", "big_bird", "SequenceClassification", intermediate_size=32, block_size=2, num_random_blocks=1)
    config, long = ModelConfig("base"), torch.arange(1, 65)[None]
    model = load_model(config, load_tokenizer(config), kind="SequenceClassification").eval()
    model(input_ids=long[:, :6]), model(input_ids=long)
    assert model.bert.attention_type == "block_sparse"
    fresh = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    torch.testing.assert_close(model(input_ids=long).logits, fresh(input_ids=long).logits, rtol=0, atol=0)


def test_experts_are_adapted_under_any_name(recipe):
    save_model("base", "jetmoe", num_key_value_heads=2, kv_channels=8, intermediate_size=16, num_local_experts=2)
    assert recipe(f"--model.name base --lora.rank 2 {FLAGS}", "finetune") == 0
    before, after = load_file("base/model.safetensors"), load_file("run/model/model.safetensors")
    experts = [name for name in before if "_linear." in name]
    assert len(experts) == 8 and not any(torch.equal(before[name], after[name]) for name in experts)


def test_experts_that_peft_cannot_reach_are_named(recipe, said):
    save_model("base", "dbrx", **DBRX)
    assert recipe(f"--model.name base --lora.rank 2 {FLAGS}", "finetune") == 0
    assert "experts.mlp.w1, so they stay frozen" in said()


def test_a_cut_gpt_neo_lists_only_its_own_layers(recipe):
    save_model("base", "gpt_neo", num_hidden_layers=4, num_layers=4, attention_types=[[["global", "local"], 2]])
    assert recipe(f"--teacher.name base --student.layers 2 {FLAGS}", "distill") == 0
    assert transformers.AutoConfig.from_pretrained("run/model").attention_types == [[["global", "local"], 1]]


def test_an_adapter_that_mamba_would_never_run_is_refused(recipe, capsys):
    save_model("base", "mamba")
    assert recipe(f"--model.name base --lora.rank 2 --lora.targets dt_proj {FLAGS}", "finetune") == 2
    assert "past any adapter" in capsys.readouterr().err
