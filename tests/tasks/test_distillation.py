import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import flat, trainer
from tests.tasks.test_causal_lm import VOCABULARY, build, example, gradients, reference
from toolkit import Engine
from toolkit.data import collate_rows
from toolkit.data.rows import make_row
from toolkit.losses import head
from toolkit.losses.divergences import Distilling, TopK
from toolkit.tasks import CausalLM, Classification, Distillation, KDConfig

FORMULAS = {
    "forward_kl": lambda q, p: (p * (p / q).log()).sum(1),
    "reverse_kl": lambda q, p: (q * (q / p).log()).sum(1),
    "jsd": lambda q, p: (0.3 * p * (p / (0.3 * p + 0.7 * q)).log() + 0.7 * q * (q / (0.3 * p + 0.7 * q)).log()).sum(1),
    f"{__name__}.squared": lambda q, p: (q - p).square().sum(1),
}


def squared(student, teacher):
    return (student.exp() - teacher.exp()).square().sum(-1)


def prepared(student, teacher, **settings):
    task = Distillation(CausalLM(), teacher, KDConfig(**settings))
    task.setup(Engine(student, torch.optim.SGD(student.parameters()), extra_modules=task.extra_modules()))
    return task


@pytest.mark.parametrize("temperature", [1.0, 2.5])
@pytest.mark.parametrize("divergence", FORMULAS)
@pytest.mark.parametrize("padding", [(0, 7), (5, 0)])
def test_loss_and_gradients_equal_the_formula_on_full_logits(divergence, temperature, padding, monkeypatch):
    monkeypatch.setattr(head, "CHUNK", dict.fromkeys(head.CHUNK, VOCABULARY * 12))
    monkeypatch.setattr(head, "BLOCK", dict.fromkeys(head.BLOCK, VOCABULARY * 5))
    student = build("granite", vocab_size=VOCABULARY + padding[0])
    teacher = build("gemma2", vocab_size=VOCABULARY + padding[1], hidden_size=48, attention_dropout=0.5)
    plain, (batch, documents) = copy.deepcopy(student), example()
    task = prepared(
        student,
        teacher,
        weight=0.7,
        ce_weight=0.2,
        temperature=temperature,
        divergence=divergence,
        beta=0.3 if divergence == "jsd" else 0.5,
    )
    loss = task.loss(student, batch)[0]
    (entropy, ours, targets), theirs = reference(plain.to(student.device), documents), reference(teacher, documents)[1]
    apart = FORMULAS[divergence](*((each[:, :VOCABULARY] / temperature).softmax(1) for each in (ours, theirs)))
    expected = 0.2 * entropy + 0.7 * temperature**2 * apart.mean()
    loss.backward(), expected.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(student), gradients(plain), rtol=1e-4, atol=1e-5)
    assert all(parameter.grad is None for parameter in teacher.parameters())

    loss, outputs = task.loss(student.eval(), batch)
    scores = task.metrics[0].compute(task.metrics[0].measure(outputs))
    found = [loss.item(), *map(float, scores.values())]
    agreement = (ours.argmax(1) == theirs.argmax(1)).float().mean()
    assert found == pytest.approx(
        [each.item() for each in (entropy, F.cross_entropy(theirs, targets).exp(), apart.mean(), agreement)], rel=1e-4
    )


@pytest.mark.parametrize("divergence", FORMULAS)
def test_the_top_k_loss_equals_the_formula_with_one_extra_class(divergence):
    torch.manual_seed(0)
    logits, teacher, targets = (
        torch.randn(9, 30, requires_grad=True),
        (torch.randn(9, 30) * 2).softmax(1),
        torch.randint(30, (9,)),
    )
    top, ids = teacher.topk(4)

    def coarse(listed):
        return torch.cat([listed, 1 - listed.sum(1, keepdim=True)], dim=1)

    config = KDConfig(
        weight=1, ce_weight=0.5, temperature=2, divergence=divergence, beta=0.3 if divergence == "jsd" else 0.5
    )
    objective = Distilling(
        head.CrossEntropy(targets), TopK(ids, coarse(top).log(), torch.zeros(9)), config, config.function(), True
    )
    loss = head.summed_loss(head.Logits(logits), objective)
    expected = (
        0.5 * F.cross_entropy(logits, targets, reduction="sum")
        + 4 * FORMULAS[divergence](coarse((logits / 2).softmax(1).gather(1, ids)), coarse(top)).sum()
    )
    torch.testing.assert_close(
        (loss, *torch.autograd.grad(loss, logits)), (expected, *torch.autograd.grad(expected, logits))
    )


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
def test_identical_models_do_not_diverge(divergence):
    student = build("llama")
    loss = prepared(student, copy.deepcopy(student), ce_weight=0, divergence=divergence).loss(student, example()[0])[0]
    loss.backward()
    assert abs(loss.item()) < 1e-6 and max(each.abs().max() for each in gradients(student).values()) < 1e-6


def test_padding_and_the_split_change_nothing():
    rng = np.random.default_rng(0)
    data = [make_row(rng.integers(VOCABULARY, size=size), np.array([2])) for size in (5, 17, 9, 4, 12)]

    def run(micro):
        settings = {"batch_size": 5, "micro_batch_size": micro, "optim": {"name": "sgd", "lr": 1, "max_grad_norm": 0}}
        ours = trainer(settings, build("gemma2"), Distillation(CausalLM(), build("bloom")), data, collate=collate_rows)
        last = ours.fit()
        assert last["train/loss"] == pytest.approx(0.5 * last["train/ce_loss"] + 0.5 * last["train/kd_loss"], rel=1e-5)
        return flat(ours.model)

    torch.testing.assert_close(run(1), run(None))


def test_any_two_classifiers():
    torch.manual_seed(0)
    student, teacher = nn.Linear(6, 3), nn.Sequential(nn.Linear(6, 9), nn.Dropout(0.5), nn.Linear(9, 3))
    x, y, plain = torch.randn(8, 6), torch.randint(3, (8,)), copy.deepcopy(student)
    task = Distillation(Classification(), teacher, KDConfig(temperature=3))
    settings = {"batch_size": 8, "micro_batch_size": 3, "optim": {"name": "sgd", "lr": 1, "max_grad_norm": 0}}
    trainer(settings, student, task, list(zip(x, y, strict=True))).fit()
    divergence = F.kl_div((plain(x) / 3).log_softmax(1), (teacher.cpu()(x) / 3).softmax(1), reduction="batchmean")
    (0.5 * F.cross_entropy(plain(x), y) + 0.5 * 9 * divergence).backward()
    torch.optim.SGD(plain.parameters(), 1).step()
    torch.testing.assert_close(flat(student).cpu(), flat(plain))
