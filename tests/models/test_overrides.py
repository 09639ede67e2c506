"""What is trained is the model that was named, changed only as far as the overrides say."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.recipes.support import QUICK, save_model, tokenizer, write_lines
from toolkit import TrainConfig, UsageError
from toolkit.loaded_info import tokenizer_info
from toolkit.models import ModelConfig, StudentConfig, TeacherConfig, load_model, load_student, load_tokenizer

LINEAR = {"rope_type": "linear", "factor": 2.0}
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}


def loaded(overrides, seq_len=None, kind="CausalLM", **settings):
    config = ModelConfig("base", overrides=overrides, **settings)
    return load_model(config, load_tokenizer(config), seq_len=seq_len, kind=kind)


def rewrite_config(**fields):
    stored = json.loads(Path("base/config.json").read_text()) | fields
    Path("base/config.json").write_text(json.dumps({name: each for name, each in stored.items() if each is not None}))


def two_towers():
    text = {**SMALL, "vocab_size": 259, "head_dim": 8, "num_key_value_heads": 1, "max_position_embeddings": 99}
    vision = {**SMALL, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.save_pretrained("base"), tokenizer().save_pretrained("base")
    return model


SCALED = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e6}
SPELLINGS = {
    "new": {"rope_parameters": SCALED},
    "old": {"rope_parameters": None, "rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 4.0}},
    "both": {"rope_parameters": SCALED, "rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_rotary_override_changes_only_its_keys(recipe, spelling):
    save_model("base")
    rewrite_config(**SPELLINGS[spelling])
    for overrides, theta, factor in [
        ({"rope_parameters": LINEAR}, 1e6, 2),
        ({"rope_parameters": {"factor": 8.0}}, 1e6, 8),
        ({"rope_parameters.factor": 8.0}, 1e6, 8),
        ({"rope_scaling": {"type": "linear", "factor": 3.0}}, 1e6, 3),
        ({"rope_scaling": None}, 1e6, 1),
        ({"rope_theta": 500.0}, 500, 4),
        ({"rope_parameters": {"rope_theta": 500.0}}, 500, 4),
        ({"rms_norm_eps": 0.1}, 1e6, 4),
    ]:
        frequencies = loaded(overrides).model.rotary_emb.inv_freq
        torch.testing.assert_close(frequencies, theta ** -(torch.arange(0, 8, 2) / 8) / factor, msg=str(overrides))


def test_an_override_reaches_into_a_part_of_the_config(recipe):
    two_towers()
    expected = loaded({}).config.to_dict()
    expected["text_config"]["rope_parameters"]["full_attention"] |= LINEAR
    expected["text_config"]["max_position_embeddings"] = 198
    changes = {"text_config": {"rope_parameters": {"full_attention": LINEAR}, "max_position_embeddings": 198}}
    assert loaded(changes).config.to_dict() == expected
    assert tokenizer_info(load_tokenizer(ModelConfig("base", overrides=changes))).position_limits["seq_len"] == 198
    for wrong, message in [
        ({"max_position_embeddings": 5}, "Give it as --model.overrides.text_config.max_position_embeddings"),
        ({"text_config": {"hiden_size": 5}}, "text_config.hiden_size is not a field .* hidden_size"),
        ({"text_config": {"rope_parameters": LINEAR}}, "does not say which layers"),
    ]:
        with pytest.raises(UsageError, match=message):
            loaded(wrong)


def test_an_override_wins_over_what_else_the_file_says(recipe):
    save_model("base", "gpt2")
    rewrite_config(max_position_embeddings=1024)
    assert loaded({"n_positions": 64}, from_scratch=True).transformer.wpe.num_embeddings == 64
    save_model("base", "gemma2", **SMALL, head_dim=8, num_key_value_heads=1)
    for depth in (1, 5):
        types = loaded({"num_hidden_layers": depth}, from_scratch=True).config.layer_types
        assert types == (["sliding_attention", "full_attention"] * 3)[:depth]
    save_model("base", "bert", "SequenceClassification", id2label={0: "a", 1: "b", 2: "c"})
    assert loaded({"num_labels": 5}, kind="SequenceClassification").classifier.out_features == 5


def test_a_whole_number_serves_for_a_fraction(recipe):
    save_model("base", "mixtral", **SMALL, num_key_value_heads=1)
    assert loaded({"router_aux_loss_coef": 0}).config.router_aux_loss_coef == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_parameters": {"factor": 2.0}}, "no effect without a rope_type"),
        ({"rope_parameters": {"theta": 2.0}}, "Did you mean rope_theta"),
        ({"rope_parameters": 2}, "must be a map"),
        ({"sliding_window": 8}, "has no effect: Qwen2Config makes it None"),
        ({"dtype": "bfloat16"}, "Use --precision"),
        ({"top_p": 0.5}, "no effect without --model.overrides.do_sample"),
        ({"num_beams": "many"}, "must be a whole number"),
    ],
)
def test_an_override_that_cannot_apply_is_refused(recipe, overrides, message):
    save_model("base", "qwen2", **SMALL, num_key_value_heads=1)
    with pytest.raises(UsageError, match=message):
        load_model(ModelConfig("base", overrides=overrides), tokenizer())


def test_a_causal_models_generation_settings_are_shown_kept_and_overridden(recipe, said):
    save_model("base")
    own = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "eos_token_id": 256}
    transformers.GenerationConfig(**own).save_pretrained("base")
    flags = "--model.overrides.top_p 0.5 --model.overrides.eos_token_id 258 --data.seq_len 16 --max_steps 1"
    assert recipe(f"--model.name base --data.train prose.txt {flags} --sample.tokens 0 {QUICK} --output_dir run") == 0
    assert "do_sample True, temperature 0.6, top_p 0.5" in said() and "2,048 tokens" in said()
    exported = json.loads(Path("run/model/generation_config.json").read_text())
    assert exported.items() >= (own | {"top_p": 0.5, "eos_token_id": 258}).items()


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod."])
def test_weights_under_a_wrappers_names_are_refused(recipe, prefix):
    save_model("base")
    weights = {prefix + name: each for name, each in load_file("base/model.safetensors").items()}
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    with pytest.raises(UsageError, match=f"names such as {prefix}"):
        loaded({})


def test_a_student_is_cut_from_the_text_tower(recipe):
    whole = two_towers().model
    student = load_student(ModelConfig(), StudentConfig(2), TeacherConfig("base"), tokenizer(), TrainConfig()).model
    torch.testing.assert_close(student.vision_tower.state_dict(), whole.vision_tower.state_dict())
    assert len(student.language_model.layers) == 2
    torch.testing.assert_close(*(each.language_model.layers[-1].state_dict() for each in (student, whole)))


def test_positions_that_padding_takes_do_not_count(recipe, capsys):
    save_model("base", "roberta", "", max_position_embeddings=514, pad_token_id=1, intermediate_size=8)
    made = tokenizer()
    made.pad_token = made.convert_ids_to_tokens(1)
    made.save_pretrained("base")
    write_lines("rows.jsonl", [{"text": "ab" * 300, "label": 0}, {"text": "c", "label": 1}])
    flags = f"--model.name base --data.train rows.jsonl --data.holdout 0 {QUICK}"
    assert recipe(f"{flags} --data.seq_len 514", "classify") == 2
    assert "beyond the model's 512 positions" in capsys.readouterr().err
    assert recipe(flags, "classify") == 0 and "cut at the model's 512 positions" in str(capsys.readouterr())
    with pytest.raises(UsageError, match="beyond the model's 512 positions"):
        loaded({}, 513, "SequenceClassification")
