"""The chunked head at a real vocabulary, against the formulas on full logits in fp32."""

import pytest
import torch
import torch.nn.functional as F

from tests.gpu.models import (
    GROUPED,
    LIMITS,
    Training,
    batch_of,
    build,
    documents,
    gradients,
    logits_apart,
    reference_of,
)
from tests.gpu.support import CHUNKED, FP16, ON_CUDA, assert_near, only_on_cuda
from toolkit.tasks import CausalLM, Distillation, KDConfig, LossConfig

# On a GPU the logits take several chunks. GPT-2's vocabulary is odd, which some kernels cannot align.
VOCABULARY, ROWS = (50257, [[700, 300, 24]] * 12) if ON_CUDA else (1001, [[70, 30, 4]] * 2)
PRECISIONS = sorted({"fp32", "bf16", FP16})
HEADS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "bias": ("phi", {}),
    "scale": ("granite", {"logits_scaling": 0.5}),
    "cap": ("gemma2", {"head_dim": 32, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None}),
}
DIVERGENCES = {
    "forward_kl": lambda q, p: (p * (p / q).log()).sum(1),
    "reverse_kl": lambda q, p: (q * (q / p).log()).sum(1),
    "jsd": lambda q, p: (p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()).sum(1) / 2,
}


def model_of(head="tied", seed=0):
    kind, fields = HEADS[head]
    return build(kind, seed, vocab_size=VOCABULARY, **GROUPED, **fields)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_cross_entropy_with_smoothing_and_z_loss(head, precision):
    model, rows = model_of(head), documents(ROWS, VOCABULARY)
    plain = reference_of(model)
    training = Training(model, precision, CausalLM(LossConfig(label_smoothing=0.1, z_loss=0.01)))
    loss = training.run(rows)[0]
    logits, targets = logits_apart(plain, rows)
    expected = F.cross_entropy(logits, targets, label_smoothing=0.1) + 0.01 * logits.logsumexp(1).square().mean()
    expected.backward()
    assert CHUNKED in training.summary
    assert_near(loss, expected, LIMITS[precision] / 10, "the losses")
    assert_near(gradients(model), gradients(plain), LIMITS[precision], "the gradients")
    assert_near(model.lm_head.weight.grad, plain.lm_head.weight.grad, LIMITS[precision], "the head's gradients")


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_divergences_from_a_teacher(divergence, precision):
    student, teacher, rows = model_of(), model_of("cap", seed=1), documents(ROWS[:6], VOCABULARY)
    plain, plain_teacher = reference_of(student), reference_of(teacher).requires_grad_(False)
    settings = KDConfig(weight=1.0, ce_weight=0.0, temperature=0.5, divergence=divergence)
    loss = Training(student, precision, Distillation(CausalLM(), teacher, settings)).run(rows)[0]
    ours, theirs = ((logits_apart(each, rows)[0] / 0.5).softmax(1) for each in (plain, plain_teacher))
    expected = 0.5**2 * DIVERGENCES[divergence](ours, theirs).mean()
    expected.backward()
    assert_near(loss, expected, LIMITS[precision] / 2, "the losses")
    assert_near(gradients(student), gradients(plain), LIMITS[precision], "the gradients")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_log_probs_with_a_factor_for_each_target(precision):
    model, rows = model_of(), documents(ROWS, VOCABULARY)
    plain, training, batch = reference_of(model), Training(model, precision), batch_of(rows)
    found = training.engine.run(lambda model: training.task.log_probs(model, batch, temperature=0.7))
    found = found[(batch["targets"] >= 0).to(found.device)]
    logits, targets = logits_apart(plain, rows)
    expected, advantages = -F.cross_entropy(logits / 0.7, targets, reduction="none"), torch.randn_like(found)
    training.backward((advantages * found).mean())
    (advantages * expected).mean().backward()
    assert_near(found - expected.mean(), expected - expected.mean(), LIMITS[precision], "the values, less their mean,")
    assert_near(gradients(model), gradients(plain), LIMITS[precision], "the gradients")


@only_on_cuda("the allocator's peak")
def test_the_full_logits_never_exist():
    training, rows = Training(model_of(), "bf16"), documents(ROWS * 8, VOCABULARY)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    targets = len(training.run(rows)[1])
    assert torch.cuda.max_memory_allocated() - before < 2 * targets * VOCABULARY  # Their bytes in bf16.
