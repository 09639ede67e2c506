"""Variable-length attention: on the CPU's own path, and on the GPU's with a stand-in for its kernel."""

import copy

import numpy as np
import pytest
import torch

from tests.tasks.flash import flash_on_the_cpu
from tests.tasks.test_causal_lm import LLAMA, VOCABULARY, build, example, gradients, prepared, reference
from toolkit.data import collate_rows
from toolkit.data.rows import make_row
from toolkit.models.lm.packing import Packing

MIXED = {**LLAMA, "head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
WINDOWS = {
    "mistral": {"sliding_window": 5},
    "phi3": {**LLAMA, "sliding_window": 1, "pad_token_id": 0},
    "starcoder2": {**LLAMA, "sliding_window": 11},
    "qwen2": {**MIXED, "use_sliding_window": True},
    "gemma3_text": MIXED,
    "olmo3": MIXED,
    "cohere2": MIXED,
}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
OTHERS = {
    "llama": {},
    "gpt2": {"num_attention_heads": 8},  # A head size of 4.
    "deepseek_v3": {**LATENT, "intermediate_size": 48, "num_key_value_heads": 4},
}


def flat(model):
    return torch.cat([each.flatten() for each in gradients(model).values()])


def with_eager_attention(model):
    plain = copy.deepcopy(model)
    plain.set_attn_implementation("eager")
    return plain


@pytest.mark.parametrize("kind", WINDOWS)
def test_a_sliding_window_keeps_the_fast_path_and_is_exact(kind):
    model, (batch, documents) = build(kind, **WINDOWS[kind]), example()
    plain, (task, notes, _) = with_eager_attention(model), prepared(model)
    assert task.decoders[model].packing is Packing.FLAT, notes
    loss, expected = task.loss(model, batch)[0], reference(plain, documents)[0]
    loss.backward(), expected.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", WINDOWS | OTHERS)
def test_the_gpus_branch_follows_each_document_alone(kind):
    model, (batch, documents) = build(kind, **(WINDOWS | OTHERS)[kind]), example()
    plain = with_eager_attention(model)
    with flash_on_the_cpu() as calls:
        task, notes, engine = prepared(model, "bf16", recompute=kind == "qwen2")
        assert task.decoders[model].packing is Packing.FLAT, notes
        calls.clear()
        loss = engine.run(lambda model: task.loss(model, batch)[0])
        layers = list(calls)
        loss.backward()
    reference(plain, documents)[0].backward()
    assert (flat(model) - flat(plain)).norm() < 0.04 * flat(plain).norm()

    config = model.config
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if kind in WINDOWS else "full"] * 2
    windows = [config.sliding_window - 1 if each == "sliding_attention" else -1 for each in kinds]
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    assert layers == [(0.0, window, heads) for window in windows]  # One call a layer, with no copies of the keys.


def test_dropout_and_equal_lengths_stay_in_the_kernel():
    model = build("gpt2", attn_pdrop=0.25)
    batch = collate_rows([make_row(np.arange(9) * step % VOCABULARY, np.array([0])) for step in (2, 3, 5)])
    with flash_on_the_cpu() as calls:
        task, notes, engine = prepared(model, "bf16")
        calls.clear()
        engine.run(lambda model: task.loss(model, batch)[0]).backward()
        assert calls == [(0.25, -1, 4)] * 2, notes
        engine.infer(lambda model: task.loss(model, batch))
        assert calls[2:] == [(0.0, -1, 4)] * 2


@pytest.mark.parametrize(
    ("kind", "config", "precision", "kernel", "reason"),
    [
        ("llama", {}, "fp32", {}, "it needs --precision bf16 or fp16"),
        ("gpt2", {"attn_pdrop": 0.1}, "bf16", {"takes_dropout": False}, "no backward pass with dropout"),
        ("mistral", {"sliding_window": 4096}, "bf16", {"window_error": 1}, "other values or gradients"),
        ("gemma2", {}, "bf16", {}, "eager|caps its scores"),
        ("llama4_text", {**LLAMA, "head_dim": 8, "intermediate_size_mlp": 48}, "bf16", {}, "in chunks"),
    ],
)
def test_the_summary_says_why_the_kernel_cannot_serve(kind, config, precision, kernel, reason):
    model = build(kind, **config)
    with flash_on_the_cpu(**kernel):
        task, notes, _ = prepared(model, precision)
    assert task.decoders[model].packing is Packing.MASKED
    assert any(part in notes.partition("not by variable-length attention: ")[2] for part in reason.split("|")), notes


def test_a_mask_that_a_layer_makes_itself_is_not_dropped():
    """Such as that of sparse attention, which shows only in rows longer than the probe's."""
    model, (batch, documents) = build("llama"), example()

    def forget_far_tokens(module, args, kwargs):
        length, given = kwargs["hidden_states"].shape[1], kwargs["attention_mask"]
        mask = torch.ones(1, 1, length, length, dtype=torch.bool).tril().triu(-15)
        return args, {**kwargs, "attention_mask": mask if given is None else mask & given}

    model.model.layers[0].self_attn.register_forward_pre_hook(forget_far_tokens, with_kwargs=True)
    task, notes, _ = prepared(model)
    assert "makes masks of its own" in notes
    torch.testing.assert_close(task.loss(model, batch)[0], reference(model, documents)[0])
