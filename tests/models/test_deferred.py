"""Deferred weights, against the models that transformers loads and builds by itself."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.exports.support import FAMILIES
from tests.models.test_families import DBRX
from tests.models.test_vocabulary import BART
from tests.recipes.support import QUICK, save_model, tokenizer, write_lines
from tests.support import ROOT, finish, records, start_launcher
from toolkit import Engine, TrainConfig, UsageError
from toolkit.distributed import deferred
from toolkit.distributed.pieces import Piece
from toolkit.models import LoraConfig, ModelConfig, add_lora, initial_weights, load_model, load_tokenizer

ARCHITECTURES = {
    **{family: ("CausalLM", fields) for family, fields in FAMILIES.items()},
    "dbrx": ("CausalLM", DBRX),
    "jetmoe": ("CausalLM", {"num_key_value_heads": 2, "kv_channels": 8, "intermediate_size": 16}),
    "gpt_neo": ("CausalLM", {"num_layers": 2, "attention_types": [[["global", "local"], 1]]}),
    "t5": ("Seq2SeqLM", {"d_ff": 64, "d_kv": 8}),
    "bart": ("Seq2SeqLM", BART),
    "marian": ("Seq2SeqLM", {**BART, "pad_token_id": 257, "decoder_start_token_id": 257}),
    "bert": ("SequenceClassification", {"intermediate_size": 48}),
    "distilbert": ("SequenceClassification", {"hidden_dim": 48}),
    "roberta": ("SequenceClassification", {"intermediate_size": 48}),
    "big_bird": ("SequenceClassification", {"intermediate_size": 32}),
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(kind="CausalLM", *, seed=0, precision="fp32", frozen=False, deferred=True, **settings):
    config, run = ModelConfig("base", **settings), TrainConfig(seed=seed, precision=precision)
    return load_model(config, load_tokenizer(config), run, kind=kind, frozen=frozen, deferred=deferred)


def tensors(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def assert_same(model, reference):
    torch.testing.assert_close(tensors(model), tensors(reference), rtol=0, atol=0)
    assert dict(model.named_parameters()).keys() == dict(reference.named_parameters()).keys()  # So the ties are alike.
    assert [each.requires_grad for each in model.parameters()] == [e.requires_grad for e in reference.parameters()]


def pieces_of(shape):
    """As FSDP2 on three ranks cuts it, and as tensor parallel does, side by side or interleaved."""
    yield Piece.rows(shape, shape[0] // 3, 2 * shape[0] // 3 + 1)
    if len(shape) > 1 and shape[0] > 3:
        yield Piece(shape, [[(0, 1), (2, 4)], [(shape[1] // 2, shape[1])], *Piece.whole(shape[2:]).runs])


def assert_pieces_are_cut_from_the_whole(model):
    sources, wanted = (
        deferred.Sources(model),
        [(w, p) for w in model.parameters() if w.ndim for p in pieces_of(w.shape)],
    )
    assert all(weight.is_meta for weight in model.parameters()) and not any(each.is_meta for each in model.buffers())
    found = [sources[weight](piece).to(weight.dtype) for weight, piece in wanted]
    deferred.fill_whole(model)
    for (weight, piece), values in zip(wanted, found, strict=True):
        expected = weight.detach()
        for dim, runs in enumerate(piece.runs):
            expected = expected.index_select(dim, torch.cat([torch.arange(*run) for run in runs]))
        assert torch.equal(values, expected)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_every_architecture_loads_as_transformers_loads_it(family):
    kind, fields = ARCHITECTURES[family]
    save_model("base", family, kind, noise=0.05, **fields)
    model = load(kind)
    if family != "marian":  # Its tables of positions are computed, so it is loaded whole.
        assert_pieces_are_cut_from_the_whole(model)
    assert_same(model, getattr(transformers, f"AutoModelFor{kind}").from_pretrained("base"))


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_every_architecture_starts_from_its_own_distributions(family, monkeypatch, said):
    kind, fields = ARCHITECTURES[family]
    monkeypatch.setattr(initial_weights, "BLOCK", 100)
    reference = save_model("base", family, kind, **fields)
    model = load(kind, from_scratch=True)
    if family in ("llama", "gpt2", "mamba2", "mixtral", "t5"):
        assert_pieces_are_cut_from_the_whole(model)
    deferred.fill_whole(model)
    assert "whole model" not in said()
    assert dict(model.named_parameters()).keys() == dict(reference.named_parameters()).keys()
    for name, expected in tensors(reference).items():
        found, expected = tensors(model)[name].detach().double(), expected.detach().double()
        if not torch.equal(found, expected):
            error = 6 * expected.std() / expected.numel() ** 0.5
            assert abs(found.mean() - expected.mean()) < 1.5 * error and abs(found.std() - expected.std()) < error, name
            assert found.ndim < 2 or torch.equal((found == 0).all(-1), (expected == 0).all(-1)), name


def test_first_values_depend_on_the_seed_and_the_name_alone():
    save_model("base")
    first, deeper, other = (
        dict(load(from_scratch=True, deferred=False, **settings).named_parameters())
        for settings in ({}, {"overrides": {"num_hidden_layers": 3, "vocab_size": 300}}, {"seed": 1})
    )
    matrices = [name for name in first if "layers" in name and first[name].ndim == 2]
    assert all(
        torch.equal(first[name], deeper[name]) and not torch.equal(first[name], other[name]) for name in matrices
    )
    assert len({first[name][0, 0].item() for name in matrices}) == len(matrices)


def test_a_rank_draws_only_the_blocks_of_its_own_rows(monkeypatch):
    save_model("base")
    monkeypatch.setattr(initial_weights, "BLOCK", 64)
    model, blocks, draw = load(from_scratch=True), [], initial_weights._draw_block
    monkeypatch.setattr(initial_weights, "_draw_block", lambda *given: (blocks.append(given[1]), draw(*given)))
    weight = model.model.layers[0].self_attn.q_proj.weight
    values = deferred.source_of(model, weight)(Piece.rows(weight.shape, 9, 12))
    assert values.shape == (3, 32) and blocks == [4, 5]
    assert not torch.equal(values[1], values[2])


def test_a_rank_converts_only_its_own_experts(monkeypatch):
    save_model("base", "mixtral", **FAMILIES["mixtral"])
    model, stacked, stack = load(), [], torch.stack
    monkeypatch.setattr(torch, "stack", lambda each, **options: (stacked.extend(each), stack(each, **options))[1])
    weight = model.model.layers[0].mlp.experts.gate_up_proj
    deferred.source_of(model, weight)(Piece.rows(weight.shape, 1, 2))
    assert len(stacked) == 2


def test_weights_that_only_a_constructor_sets_are_not_lost(monkeypatch, said):
    save_model("base")
    layer = transformers.models.llama.modeling_llama.LlamaDecoderLayer
    construct = layer.__init__

    def with_more(self, *given):
        construct(self, *given)
        self.gain, self.mixing = torch.nn.Parameter(torch.full([3], 7.0)), torch.nn.Parameter(torch.rand(3, 3) + 1)

    monkeypatch.setattr(layer, "__init__", with_more)
    first, again = (load(from_scratch=True, deferred=False).model.layers[1] for _ in range(2))
    assert first.gain.eq(7).all() and first.mixing.ge(1).all() and torch.equal(first.mixing, again.mixing)
    assert "Only the model's constructor initialises model.layers.0.mixing" in said()


def rewrite(change):
    weights = {name: tensor.clone() for name, tensor in load_file("base/model.safetensors").items()}
    save_file(change(weights), "base/model.safetensors", metadata={"format": "pt"})


def as_bin(model):
    Path("base/model.safetensors").unlink()
    torch.save(model.state_dict(), "base/pytorch_model.bin")


def in_shards(model):
    Path("base/model.safetensors").unlink()
    model.save_pretrained("base", max_shard_size="20KB")


EMBEDDING = "model.embed_tokens.weight"
FORMS = {
    "pickled": as_bin,
    "in shards": in_shards,
    "in bf16 though the config says fp32": lambda _: rewrite(lambda w: {k: v.bfloat16() for k, v in w.items()}),
    "without the prefix": lambda _: rewrite(lambda w: {k.removeprefix("model."): v for k, v in w.items()}),
    "an equal head": lambda _: rewrite(lambda w: w | {"lm_head.weight": w[EMBEDDING].clone()}),
    "another head": lambda _: rewrite(lambda w: w | {"lm_head.weight": w[EMBEDDING] * 2}),
    "only the head": lambda _: rewrite(lambda w: {"lm_head.weight": w.pop(EMBEDDING)} | w),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_of_every_form_load_as_transformers_loads_them(form):
    FORMS[form](save_model("base", noise=0.05, tie_word_embeddings=True))
    model = load(precision="bf16", frozen=True)
    assert_pieces_are_cut_from_the_whole(model)
    assert_same(model, transformers.AutoModelForCausalLM.from_pretrained("base", dtype=torch.bfloat16))


@pytest.mark.parametrize("left_out", [None, "model.shared.weight"])
def test_four_copies_of_one_weight_are_tied_again(left_out):
    saved = save_model("base", "bart", "Seq2SeqLM", noise=0.05, **BART)
    rewrite(lambda _: {name: value.clone() for name, value in saved.state_dict().items() if name != left_out})
    assert_same(load("Seq2SeqLM", deferred=False), saved)


def test_old_names_are_renamed_by_transformers():
    saved = save_model("base", "bert", "SequenceClassification", noise=0.05, intermediate_size=48)
    rewrite(lambda w: {name.replace("LayerNorm.weight", "LayerNorm.gamma"): value for name, value in w.items()})
    assert_same(load("SequenceClassification", deferred=False), saved)


def test_loaded_weights_outlive_their_files():
    save_model("base")
    before, model = Path("base/model.safetensors").read_bytes(), load(deferred=False)
    first = model.lm_head.weight.detach().clone()
    save_model("base", noise=1.0)
    assert Path("base/model.safetensors").read_bytes() != before and torch.equal(model.lm_head.weight, first)


def test_adapters_start_alike_whether_the_base_is_deferred_or_rounded():
    save_model("base")
    models = [load(deferred=False), load(), load(precision="bf16", frozen=True)]
    for model in models:
        add_lora(model, LoraConfig(rank=2), ModelConfig("base"), seed=3)
        deferred.fill_whole(model)
    first, *others = ({name: w for name, w in model.named_parameters() if w.requires_grad} for model in models)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    assert all(weight.any() == ("lora_A" in name) for name, weight in first.items())
    down = torch.cat([weight for name, weight in first.items() if "q_proj.lora_A" in name])
    assert 0.9 < down.abs().max() * 32**0.5 <= 1  # peft's bound.


def engine_for(model):
    return Engine(model, lambda model: torch.optim.SGD(model.parameters()))


def test_a_copy_is_filled_like_its_original():
    saved = save_model("base", noise=0.05)
    model = load()
    twin = copy.deepcopy(model).to(torch.float32).bfloat16().float()
    for each in (model, twin):
        torch.testing.assert_close(engine_for(each).model.state_dict(), saved.state_dict(), rtol=0, atol=0)


CHANGES = {
    "data": lambda model: model.lm_head.weight.data.zero_(),
    "new data": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data * 2),
    "init": lambda model: torch.nn.init.normal_(model.lm_head.weight),
    "init that skips meta": lambda model: torch.nn.init.trunc_normal_(model.lm_head.weight),
    "the same on its data": lambda model: torch.nn.init.orthogonal_(model.lm_head.weight.data),
    "resize": lambda model: model.resize_token_embeddings(300, mean_resizing=False),
    "layer": lambda model: model.model.layers.append(copy.deepcopy(model.model.layers[0])),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_would_be_lost_is_refused(change):
    save_model("base")
    model = load()
    CHANGES[change](model)
    with pytest.raises(UsageError, match="weight .*Drop deferred=True"):
        engine_for(model)


def test_an_optimizer_with_state_from_deferred_weights_is_refused():
    save_model("base")
    model = load()
    with pytest.raises(UsageError, match="made its state from deferred weights"):
        Engine(model, torch.optim.Adagrad(model.parameters()))


def save_in_fp8(folder, in_text_config=False):
    """Returns what transformers makes of it on a CPU, where it dequantises."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if in_text_config:
        text, vision = {**sizes, "vocab_size": 259, "num_key_value_heads": 1}, {**sizes, "image_size": 28}
        save_model(folder, "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=1)
    else:
        save_model(folder, noise=0.05, tie_word_embeddings=True)
    weights, config = load_file(f"{folder}/model.safetensors"), json.loads(Path(folder, "config.json").read_text())
    for name in [name for name in weights if name.endswith("_proj.weight") and "vision" not in name]:
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 1e-3)
        weights[name] = (weights[name] * 1000).to(torch.float8_e4m3fn)
    save_file({name: each.clone() for name, each in weights.items()}, f"{folder}/model.safetensors", {"format": "pt"})
    config.get("text_config", config)["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    Path(folder, "config.json").write_text(json.dumps(config))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


dequantises = pytest.mark.skipif(torch.cuda.is_available(), reason="transformers dequantises only without a GPU")


@dequantises
@pytest.mark.parametrize("in_text_config", [False, True])
def test_quantised_files_are_dequantised_by_transformers(in_text_config):
    expected = save_in_fp8("base", in_text_config)
    assert_same(load(), expected)


@dequantises
@pytest.mark.matrix
def test_only_the_main_process_loads_a_model_that_must_be_whole(recipe):
    save_in_fp8("base").save_pretrained("plain")
    larger = tokenizer()
    larger.add_tokens(["<gate>"]), larger.save_pretrained("base"), larger.save_pretrained("plain")
    write_lines("rows.jsonl", [{"prompt": "<gate>" * length, "completion": "b"} for length in range(1, 9)])
    Path("noting.py").write_text(NOTING)
    flags = f"--data.train rows.jsonl --data.holdout 0 --lora.rank 2 --max_steps 2 --log.every 1 {QUICK}"
    script = ["noting.py", ROOT / "recipes/finetune.py", *flags.split()]
    finish(start_launcher("cpu_fsdp", *script, "--model.name", "base", "--output_dir", "two", cwd=Path.cwd()))
    assert [path.name for path in Path().glob("loaded-*")] == ["loaded-0"]
    assert recipe(f"{flags} --model.name plain --output_dir one", "finetune") == 0
    found, expected = ([each["train/loss"] for each in records(run)] for run in ("two", "one"))
    assert found == pytest.approx(expected, rel=1e-4)


NOTING = """
import os, pathlib, runpy, sys, transformers
load = transformers.AutoModelForCausalLM.from_pretrained
def noting(*args, **options):
    pathlib.Path("loaded-" + os.environ["RANK"]).touch()
    return load(*args, **options)
transformers.AutoModelForCausalLM.from_pretrained = noting
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
