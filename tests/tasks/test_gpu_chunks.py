"""The head's chunks as a GPU cuts and aligns them, on the CPU."""

from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F

from toolkit.losses import head
from toolkit.losses.divergences import Distilling, KDConfig, forward_kl
from toolkit.losses.head import CrossEntropy, Logits, summed_loss

WIDTH = 37


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("teacher_has_head", [True, False])
def test_distilling_equals_its_formula(monkeypatch, dtype, teacher_has_head):
    monkeypatch.setattr(head, "_kind", lambda device: "other")
    for sizes, value in ((head.CHUNK, 8 * WIDTH), (head.BLOCK, 5 * WIDTH), (head._FEWEST_ROWS, 20)):
        monkeypatch.setitem(sizes, "other", value)
    torch.manual_seed(0)
    states, weight, bias = (torch.randn(shape).requires_grad_() for shape in ((50, 8), (WIDTH, 8), WIDTH))
    theirs, targets = Logits(torch.randn(50, 4), torch.randn(WIDTH, 4)), torch.randint(WIDTH, (50,))
    teacher_logits = theirs.states @ theirs.weight.T

    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        teacher = theirs if teacher_has_head else Logits(teacher_logits)
        objective = Distilling(CrossEntropy(targets), teacher, KDConfig(), forward_kl, training=True)
        loss = summed_loss(Logits(states, weight, bias), objective)
    logits = F.linear(states, weight, bias)
    divergence = F.kl_div(logits.log_softmax(1), teacher_logits.softmax(1), reduction="sum")
    expected = (F.cross_entropy(logits, targets, reduction="sum") + divergence) / 2

    tolerance, leaves = 1e-5 if dtype == torch.float32 else 0.02, (states, weight, bias)
    ours, plain = ([each, *torch.autograd.grad(each, leaves)] for each in (loss, expected))
    for found, wanted in zip(ours, plain, strict=True):
        assert (found - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.slow
def test_the_compiled_loss_equals_its_formula_in_one_graph_for_any_number_of_targets(monkeypatch):
    monkeypatch.setattr(head, "_kind", lambda device: "other")
    monkeypatch.setattr(torch._dynamo.config, "error_on_recompile", True)
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    monkeypatch.setattr(head, "_compiled_score", cache(head._compiled_score.__wrapped__))
    torch.manual_seed(0)
    for count in (50, 23):
        states, weight = (torch.randn(shape).requires_grad_() for shape in ((count, 8), (WIDTH, 8)))
        targets = torch.randint(WIDTH, (count,))
        entropy = CrossEntropy(targets, smoothing=0.1, z_loss=0.01)
        loss = summed_loss(Logits(states, weight, cap=5.0), entropy, compiled=True)
        logits = 5 * torch.tanh(states @ weight.T / 5)
        expected = F.cross_entropy(logits, targets, label_smoothing=0.1, reduction="sum")
        expected = expected + 0.01 * logits.logsumexp(1).square().sum()
        ours, plain = ([each, *torch.autograd.grad(each, (states, weight))] for each in (loss, expected))
        torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)
        assert torch.equal(entropy.predictions, logits.argmax(1))
    assert graphs
