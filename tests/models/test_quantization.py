"""A quantised model against transformers' own 4-bit loading, and against a plain model with the same values."""

import copy
import sys

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

from tests.exports.support import FAMILIES, prepare
from tests.recipes.support import save_model
from toolkit import Engine, TrainConfig
from toolkit.errors import UsageError
from toolkit.model_info import model_info, parameter_count
from toolkit.models import LoraConfig, ModelConfig, add_lora, load_model, load_tokenizer, quantization, quantized_format
from toolkit.models.flops import flops_per_token

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
IDS = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(0))
QUICK_FAMILIES = ("mixtral", "mamba")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(quantize="nf4", settings=(), **options):
    base = ModelConfig(name="base", quantize=quantize)
    return load_model(base, load_tokenizer(base), TrainConfig.from_dict(dict(settings)), frozen=True, **options)


def adapted(model, *targets):
    """With adapters that have an effect."""
    add_lora(model, LoraConfig(rank=2, targets=list(targets)), ModelConfig(name="base"))
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = torch.randn(parameter.shape, generator=generator) * 0.1
    return model


def loss_and_gradients(model):
    torch.manual_seed(0)
    loss = model.train()(IDS, labels=IDS, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def packed(model):
    return {name: each for name, each in model.named_parameters() if each.dtype == torch.uint8}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_loss_and_gradients_equal_those_of_transformers_and_peft(family):
    """GPT-2 has Conv1D, biases and a tied head."""
    prepare(family)
    ours = adapted(loaded())
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        "base", quantization_config=transformers.BitsAndBytesConfig(**NF4), device_map="cpu", dtype=torch.float32
    )
    assert len(packed(theirs)) == len(packed(ours)) > 0
    theirs = peft.get_peft_model(
        theirs, peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
    ).base_model.model
    adapters = {name: each for name, each in ours.named_parameters() if each.requires_grad}
    assert not theirs.load_state_dict(adapters, strict=False).unexpected_keys
    expected = loss_and_gradients(theirs)
    torch.testing.assert_close(loss_and_gradients(ours), expected, rtol=1e-4, atol=1e-6)
    assert abs(loss_and_gradients(adapted(loaded(None)))["loss"] - expected["loss"]) > 1e-4


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK_FAMILIES else pytest.mark.soak) for name in FAMILIES]
)
def test_a_family_trains_as_it_would_on_the_dequantised_weights(family):
    prepare(family)
    ours, plain = loaded(), loaded(None)
    assert parameter_count(ours) == plain.num_parameters() and flops_per_token(ours, 8) == flops_per_token(plain, 8)
    assert any(".experts." in name for name in packed(ours)) == any("expert" in name for name in FAMILIES[family])
    for name in packed(ours):
        weight = plain.get_parameter(name.removesuffix("_nf4")).data
        if family == "gpt2":
            weight = weight.T
        both = bnb.functional.quantize_4bit(weight.flatten(), quant_type="nf4", compress_statistics=True)
        weight.copy_(bnb.functional.dequantize_4bit(*both).view(weight.shape))
    ours = copy.deepcopy(adapted(ours))
    torch.testing.assert_close(loss_and_gradients(ours), loss_and_gradients(adapted(plain)), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("family", "targets"), [("mixtral", []), ("mixtral", ["q_proj"])])
def test_backward_keeps_no_dequantised_weight(family, targets, monkeypatch):
    prepare(family)
    model, made, unpack = adapted(loaded(), *targets), [], quantized_format.unpack

    def watched(*arguments):
        weight = unpack(*arguments)
        made.append(StorageWeakRef(weight.untyped_storage()))
        return weight

    monkeypatch.setattr(quantized_format, "unpack", watched)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        loss = model.train()(IDS, labels=IDS, use_cache=False).loss
    assert len(made) == len(packed(model)) and all(each.expired() for each in made)
    assert not {each.shape for each in kept} & {(4, 96, 32), (4, 32, 96), (4, 32, 48), (4, 48, 32)}, "stacks of experts"
    loss.backward()
    assert all(each.expired() for each in made)


@pytest.mark.parametrize("mode", [True, "selective"])
def test_recomputing_changes_no_gradient(mode):
    prepare("mixtral")
    model = adapted(loaded())
    expected = loss_and_gradients(copy.deepcopy(model))
    Engine(model, torch.optim.SGD(model.parameters()), precision="fp32", activation_checkpointing=mode)
    calls = []
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(loss_and_gradients(model), expected, rtol=0, atol=0)
    assert len(calls) == 2


def test_a_block_takes_under_three_tenths_of_its_bf16_bytes():
    """With the sizes of SmolLM2-135M."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    save_model("base", num_hidden_layers=1, **sizes)
    blocks = [loaded(quantize, {"precision": "bf16"}).model.layers[0] for quantize in ("nf4", None)]
    ours, plain = (sum(each.untyped_storage().nbytes() for each in (*b.parameters(), *b.buffers())) for b in blocks)
    assert plain == 2 * 3_540_096 and 0.25 < ours / plain < 0.26


def test_the_bytes_do_not_depend_on_the_precision_and_show_on_meta():
    prepare()
    exact, half, deferred = loaded(), loaded(settings={"precision": "bf16"}), loaded(deferred=True)
    torch.testing.assert_close(packed(half), packed(exact), rtol=0, atol=0)
    assert half.dtype == torch.bfloat16 and all(each.is_meta for each in deferred.parameters())
    assert [each.nbytes for each in deferred.parameters()] == [each.nbytes for each in exact.parameters()]


def test_what_stays_unquantised_is_counted():
    prepare("qwen2_moe")
    model = loaded()
    left = {name.split(".")[-2] for name, each in model.named_parameters() if each.ndim > 1}
    assert left == {"embed_tokens", "lm_head", "gate"}
    plain = sum(each.numel() for each in model.parameters() if each.is_floating_point())
    share = 1 - plain / loaded(None).num_parameters()
    assert f"({share:.1%}) are in nf4" in model_info(model).remarks[0]
    assert "are not: embed_tokens, lm_head, gate, norms and biases" in model_info(model).remarks[0]


def test_shared_weights_and_those_kept_in_fp32_stay_unquantised():
    save_model("base", "t5", "Seq2SeqLM")
    names = {name.split(".")[-2] for name in packed(loaded(kind="Seq2SeqLM"))}
    assert names == {"q", "k", "v", "o", "wi"}, "transformers keeps wo in fp32"

    prepare()
    model = loaded(None, deferred=True)
    first, second = (layer.mlp.up_proj for layer in model.model.layers)
    second.weight = first.weight
    quantization.quantize(model)
    assert len(packed(model)) == 12 and second.weight is first.weight


def test_what_cannot_work_is_refused(monkeypatch):
    prepare()
    with pytest.raises(UsageError, match="--parallel.tensor does not work with a quantised model"):
        loaded(settings={"parallel.tensor": 2})
    with pytest.raises(UsageError, match="q_proj, which is quantised. Name the layer itself"):
        adapted(loaded(), "q_proj.weight")
    with monkeypatch.context() as patched:
        patched.setitem(sys.modules, "bitsandbytes.functional", None)
        with pytest.raises(UsageError, match=r"needs bitsandbytes. Run: pip install 'accelerate-toolkit\[qlora\]'"):
            loaded()


def test_a_folder_that_is_quantised_already_can_only_be_run():
    prepare()
    config = transformers.BitsAndBytesConfig(**NF4)
    theirs = transformers.AutoModelForCausalLM.from_pretrained("base", quantization_config=config, device_map="cpu")
    theirs.save_pretrained("base")
    base = ModelConfig(name="base")
    for attempt in (loaded, lambda: adapted(loaded(None)), lambda: load_model(base, load_tokenizer(base))):
        with pytest.raises(UsageError, match="base is quantised already"):
            attempt()
    torch.testing.assert_close(loaded(None, deferred=True)(IDS).logits, theirs(IDS).logits)
