"""Packed documents in the variable-length kernel, against each document alone in fp32 with eager attention."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.gpu.models import (
    GROUPED,
    LAYERS,
    LIMITS,
    NO_DROPOUT,
    Operators,
    Training,
    assert_follows_the_reference,
    build,
    documents,
    gradients,
    logits_apart,
    reference_of,
)
from tests.gpu.support import FP16, ON_CUDA, VARIABLE_LENGTH, assert_near, error

MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAST = {
    "llama": ("llama", {"intermediate_size": 256}),
    "grouped queries": ("llama", GROUPED),
    "one key for all heads of 128": ("llama", {**GROUPED, "num_key_value_heads": 1, "head_dim": 128}),
    "gpt2": ("gpt2", NO_DROPOUT),
    "qwen3": ("qwen3", {**GROUPED, "head_dim": 64}),
    "a short window": ("mistral", {**GROUPED, "sliding_window": 4}),
    "a window across tiles": ("mistral", {**GROUPED, "sliding_window": 100}),
    "a window longer than any row": ("phi3", {**GROUPED, "sliding_window": 2047}),
    "a window in some layers": ("qwen2", {**GROUPED, **MIXED, "use_sliding_window": True}),
    "gemma3": ("gemma3_text", {**GROUPED, **MIXED, "head_dim": 256}),
}
OTHERS = {
    "a head size that is no multiple of 8": ("llama", {**GROUPED, "head_dim": 12}),
    "a head size above 256": ("llama", {**GROUPED, "head_dim": 320}),
    "alibi": ("bloom", {}),
    "convolutions": ("lfm2", {**GROUPED, "layer_types": ["conv", "full_attention"]}),
}


def model_of(name, **more):
    kind, fields = (FAST | OTHERS)[name]
    return build(kind, **fields | more)


def assert_the_summary_is_true(training):
    with Operators() as operators:
        training.run(documents())
    if ON_CUDA:  # A CPU has no such kernel, and calls SDPA for each document.
        is_claimed = VARIABLE_LENGTH in training.summary
        assert (operators.attention() == [True] * LAYERS) == is_claimed, (operators.attention(), training.summary)
    else:
        assert operators.calls


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("precision", sorted({"bf16", FP16}))
def test_the_kernel_is_used_and_follows_the_reference(name, precision):
    model = model_of(name)
    plain, training = reference_of(model), Training(model, precision)
    assert_follows_the_reference(training, plain, documents(), LIMITS[precision])
    assert VARIABLE_LENGTH in training.summary
    assert_the_summary_is_true(training)


@pytest.mark.parametrize("name", OTHERS)
def test_what_the_kernel_may_not_serve_is_right_and_reported_truly(name):
    model = model_of(name)
    plain, training = reference_of(model), Training(model, "bf16")
    assert_follows_the_reference(training, plain, documents(), LIMITS["bf16"])
    assert_the_summary_is_true(training)


@pytest.mark.parametrize("name", ["grouped queries", "gpt2", "a window in some layers", "alibi", "convolutions"])
def test_fp32_is_exact(name):
    model = model_of(name)
    plain, training = reference_of(model), Training(model, "fp32")
    assert_follows_the_reference(training, plain, documents(), LIMITS["fp32"])
    assert_the_summary_is_true(training)


@pytest.mark.parametrize("name", ["grouped queries", "a short window"])
@pytest.mark.parametrize("rows", [[[70], [70], [70]], [[150]]], ids=["equal lengths", "one row"])
def test_batches_that_need_no_borders(name, rows):
    model = model_of(name)
    plain = reference_of(model)
    assert_follows_the_reference(Training(model, "bf16"), plain, documents(rows), LIMITS["bf16"])


@pytest.mark.parametrize("window", [3, 5])
def test_a_window_that_is_off_by_one_would_be_noticed(window):
    model, rows = model_of("a short window"), documents()
    right, wrong = reference_of(model), reference_of(model, sliding_window=window)
    for plain in (right, wrong):
        F.cross_entropy(*logits_apart(plain, rows)).backward()
    assert error(gradients(wrong), gradients(right)) > 3 * LIMITS["bf16"]


@pytest.mark.parametrize("name", ["grouped queries", "a window across tiles"])
def test_no_document_sees_another(name):
    training, rows = Training(model_of(name), "bf16"), documents()
    before = training.run(rows)[1]
    rows[0][0] = documents(seed=1)[0][0]
    after, changed = training.run(rows)[1], len(rows[0][0]) - 1
    assert torch.equal(after[changed:], before[changed:]) and not torch.equal(after[:changed], before[:changed])


def with_seed(training, seed):
    torch.manual_seed(seed)
    return training.run(documents())[1]


@pytest.mark.parametrize("name", ["llama", "grouped queries", "a window across tiles"])
def test_dropout_keeps_the_kernel_and_drops_as_much_as_the_reference(name):
    model = model_of(name, attention_dropout=0.2)
    plain, training = reference_of(model), Training(model, "bf16")
    ours = [with_seed(training, seed) for seed in range(6)]
    assert torch.equal(with_seed(training, 0), ours[0])
    with torch.no_grad():
        theirs = [F.cross_entropy(*logits_apart(plain.train(), documents()), reduction="none") for _ in range(6)]
    assert 0.8 < torch.stack(ours).std(0).mean() / torch.stack(theirs).std(0).mean() < 1.25
    assert VARIABLE_LENGTH in training.summary
    assert_the_summary_is_true(training)


def test_backward_drops_what_forward_dropped():
    """Scaling a channel of the values is the same as scaling it in the next layer, if both use one mask."""
    training = Training(model_of("llama", attention_dropout=0.5), "bf16")
    with_seed(training, 0)
    for layer in training.model.model.layers:
        values, output = layer.self_attn.v_proj.weight, layer.self_attn.o_proj.weight
        assert_near((values * values.grad).sum(1), (output * output.grad).sum(0), 0.05, "the two derivatives")


@pytest.mark.parametrize(("how", "dropout"), [(True, 0.5), ("selective", 0.5), ("selective", 0.0)])
def test_activation_checkpointing_repeats_the_dropout(how, dropout):
    model = model_of("a window across tiles", attention_dropout=dropout)
    recomputing, keeping = (
        Training(copy.deepcopy(model), "bf16", activation_checkpointing=how),
        Training(model, "bf16"),
    )
    assert_near(with_seed(recomputing, 0), with_seed(keeping, 0), 1e-3, "the losses")
    assert_near(gradients(recomputing.model), gradients(keeping.model), 0.02, "the gradients")


@pytest.mark.parametrize("name", ["grouped queries", "gpt2", "a short window", "a window across tiles"])
def test_a_shared_prefix_runs_once_in_the_kernel(name):
    model, seen = model_of(name), []
    plain, training = reference_of(model), Training(model, "bf16")
    prefix, *endings = documents([[200, 1, 30, 170, 5]])[0]
    rows = [
        [np.concatenate([prefix[:kept], ending])] for kept, ending in zip((200, 200, 60, 200), endings, strict=True)
    ]
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].numel()))
    with Operators() as operators:
        training.run(rows)
    assert seen[0] <= 200 + 206 and "a prefix runs once" in training.summary
    assert operators.attention() == [True] * LAYERS or not ON_CUDA
    assert_follows_the_reference(training, plain, rows, LIMITS["bf16"])
