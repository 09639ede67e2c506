"""Documents that begin alike run those tokens once, and give what each gives alone."""

import copy
import random
from contextlib import nullcontext

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from tests.support import trainer
from tests.tasks.flash import flash_on_the_cpu
from tests.tasks.test_causal_lm import VOCABULARY, build, gradients, prepared, reference
from toolkit.data import answer_row, collate_rows
from toolkit.data.rows import make_row
from toolkit.models.lm import attention
from toolkit.tasks import CausalLM

SHARES = "a prefix runs once"
PREFIX = list(range(1, 13))


def texts_that_begin_alike(seed):
    """Each keeps some of an earlier one: nothing, a part, or all of it. They come in any order."""
    rng, texts = random.Random(seed), [[]]
    for _ in range(7):
        kept = rng.choice(texts)[: rng.choice([0, 3, 9, 14, 100])]
        texts.append(kept + rng.choices(range(VOCABULARY), k=rng.choice([0, 1, 6]) if len(kept) > 2 else 18))
    return rng.sample(texts[1:], 7)


def rows_that_begin_alike(seed):
    cuts = random.Random(seed)
    return [
        answer_row(text[: (cut := cuts.randrange(1, len(text)))], text[cut:]) for text in texts_that_begin_alike(seed)
    ]


def weighted(log_probs):
    return sum((-1) ** index * (index + 1) * each.sum() for index, each in enumerate(log_probs))


def alone(model, row):
    targets = torch.tensor(row["targets"])
    log_probs = model(torch.tensor(row["input_ids"])[None]).logits[0].log_softmax(1)
    return log_probs[targets >= 0].gather(1, targets[targets >= 0, None])


def tokens_seen(model):
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].numel()))
    return seen


def three_answers():
    return collate_rows([answer_row(PREFIX, answer) for answer in ([6, 7, 0], [4, 5, 0], [6, 0])])


@pytest.mark.parametrize(
    ("kind", "fields", "precision"),
    [
        ("llama", {}, "fp32"),
        ("gpt2", {}, "fp32"),
        ("mixtral", {}, "fp32"),
        ("mistral", {"sliding_window": 4}, "fp32"),
        ("mistral", {"sliding_window": 4}, "bf16"),
        ("llama", {}, "bf16"),
    ],
)
def test_log_probs_and_gradients_are_those_of_each_row_alone(kind, fields, precision):
    """In bf16, through the branch that a GPU takes."""
    model = build(kind, **fields)
    plain, tolerance = copy.deepcopy(model), 1e-5 if precision == "fp32" else 0.04
    with flash_on_the_cpu() if precision == "bf16" else nullcontext():
        task, notes, engine = prepared(model, precision)
        assert SHARES in notes
        seen, given = tokens_seen(model), 0
        for seed in range(8):
            rows = rows_that_begin_alike(seed)
            found = engine.run(lambda model, rows=rows: task.log_probs(model, collate_rows(rows)))
            expected = [alone(plain, row) for row in rows]
            assert found.sum(1).tolist() == pytest.approx([each.sum().item() for each in expected], rel=tolerance)
            weighted(found).backward(), weighted(expected).backward()
            given += sum(len(row["input_ids"]) for row in rows)
    found, expected = (torch.cat([each.flatten() for each in gradients(of).values()]) for of in (model, plain))
    assert (found - expected).norm() < tolerance * expected.norm() and sum(seen) < 0.8 * given


@pytest.mark.parametrize(("chunked", "recompute"), [(True, False), (False, False), (True, True), (True, "selective")])
def test_packed_documents_share_targets_too(chunked, recompute):
    model = build("llama")
    plain = copy.deepcopy(model)
    task = prepared(model, recompute=recompute, chunked=chunked, label_smoothing=0.1, z_loss=0.01)[0]
    for seed in range(4):
        texts = texts_that_begin_alike(seed)
        packed = [texts[:3], texts[3:]]
        rows = [make_row(np.concatenate(row), np.cumsum([len(each) for each in row[:-1]])) for row in packed]
        loss, outputs = task.loss(model, collate_rows(rows))
        expected, logits, targets = reference(plain, list(map(torch.tensor, texts)), 0.1, 0.01)
        loss.backward(), expected.backward()
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(outputs["losses"], F.cross_entropy(logits, targets, reduction="none").detach())
        assert torch.equal(outputs["predictions"], logits.argmax(1))
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-5)


def test_the_model_sees_a_shared_token_once_whatever_the_order():
    model = build("llama")
    task, seen = prepared(model)[0], tokens_seen(model)
    task.loss(model, three_answers())
    assert seen == [len(PREFIX) + 4]


def matrix_flops(task, model, rows):
    with FlopCounterMode(display=False) as counter:
        task.loss(model, collate_rows(rows))[0].backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("first_target", [1, 96])
def test_rows_that_share_three_quarters_take_at_most_two_fifths_of_the_products(first_target):
    rng, model = random.Random(0), build("llama", vocab_size=1000)
    task, prefix = prepared(model)[0], rng.choices(range(1000), k=96)

    def rows(start):
        texts = [start() + rng.choices(range(1000), k=33) for _ in range(8)]
        return [answer_row(text[:first_target], text[first_target:]) for text in texts]

    unrelated = rows(lambda: rng.choices(range(1000), k=96))
    full = matrix_flops(task, model, unrelated)
    if first_target == 1:
        assert matrix_flops(task, model, rows(lambda: prefix)) <= 0.4 * full
    else:  # The head runs for the answers alone, and so on both sides.
        head = 3 * 2 * 8 * 33 * 32 * 1000
        assert matrix_flops(task, model, rows(lambda: prefix)) - head <= 0.4 * (full - head)
    assert matrix_flops(prepared(model, packed=False)[0], model, unrelated) == full


def test_rows_that_share_little_are_laid_out_as_ever(monkeypatch):
    model = build("llama")
    task = prepared(model)[0]
    monkeypatch.setattr(attention.SharingDocuments, "__init__", None)
    seen = tokens_seen(model)
    task.loss(model, collate_rows([answer_row(PREFIX[:7], [answer] * 3) for answer in range(20, 24)]))
    task.loss(model, collate_rows([answer_row(PREFIX, [answer] * 200) for answer in range(20, 22)]))
    assert seen == [4 * 9, 2 * 211]


def with_lora_dropout():
    return peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"], lora_dropout=1e-6), build("llama"))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: build("llama", attention_dropout=0.1), "its own dropout"),
        (lambda: build("gpt2", resid_pdrop=0.1), "its own dropout"),
        (with_lora_dropout, "its own dropout"),
        (lambda: build("mixtral", router_aux_loss_coef=0.01), "the router's loss"),
    ],
)
def test_under_dropout_or_a_routers_loss_only_evaluation_shares(make, reason):
    model = make()
    task, notes, _ = prepared(model)
    assert "in training, a prefix runs again" in notes and reason in notes and model.training
    seen = tokens_seen(model)
    task.loss(model, three_answers()), task.loss(model.eval(), three_answers())
    assert seen == [3 * len(PREFIX) + 5, len(PREFIX) + 4]


def test_a_model_that_sharing_would_change_shares_nothing():
    model = build("llama")

    def add_noise(module, arguments, options, output):  # Only where tokens are shared, so that packing still holds.
        shares = isinstance(options.get("documents"), attention.SharingDocuments)
        return (output[0] + torch.arange(output[0].shape[2]), None) if shares else output

    model.model.layers[0].self_attn.register_forward_hook(add_noise, with_kwargs=True)
    task, notes, _ = prepared(model)
    seen = tokens_seen(model)
    task.loss(model.eval(), three_answers())
    assert "sharing it gives other outputs" in notes and seen == [3 * len(PREFIX) + 5]


def test_a_kernel_with_a_wrong_gradient_for_fewer_queries_is_not_used(monkeypatch):
    right = attention.SharingDocuments.all_at_once

    def wrong(self, query, key, value, options):
        return right(self, query, key.detach() + 0 * key, value, options)

    monkeypatch.setattr(attention.SharingDocuments, "all_at_once", wrong)
    with flash_on_the_cpu():
        notes = prepared(build("llama"), "bf16")[1]
    assert "without padding" in notes and "a prefix runs again for each row that has it: the kernel gives" in notes


def test_a_subclass_that_changes_targets_gets_a_loss_for_each():
    class Relabelled(CausalLM):
        def scores(self, model, batch):
            scores = super().scores(model, batch)
            return scores._replace(targets=torch.arange(len(scores.targets)))

    model, task = build("llama"), Relabelled()
    task.decoders = prepared(model)[0].decoders
    rows = [answer_row([0], [*PREFIX, answer]) for answer in (4, 5)]
    logits = torch.cat([model(torch.tensor(row["input_ids"])[None]).logits[0] for row in rows])
    expected = F.cross_entropy(logits, torch.arange(len(logits)))
    torch.testing.assert_close(task.loss(model, collate_rows(rows))[0], expected)


def test_a_dry_runs_copies_of_the_longest_row_each_take_their_memory():
    model, rows = build("llama"), [answer_row([first] * 9, [1] * first) for first in range(1, 9)]
    dry = trainer({"dry_run": True}, model, CausalLM(), rows, collate=collate_rows)
    seen = tokens_seen(model)
    dry.fit()
    assert max(seen) == 4 * 16
