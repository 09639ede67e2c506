"""Rows that begin alike run those tokens once, and give what each row gives alone."""

import copy
import random
from contextlib import nullcontext

import pytest
import torch

from tests.tasks.flash import flash_on_the_cpu
from tests.tasks.test_causal_lm import VOCABULARY, build, gradients
from toolkit import Engine
from toolkit.data import answer_row, collate_rows
from toolkit.tasks import CausalLM


class Sharing(CausalLM):
    shares_prompts = True


def prepared(model, precision="fp32"):
    engine, task = Engine(model, torch.optim.SGD(model.parameters()), precision=precision), Sharing()
    return task, task.setup(engine)["fast path"], engine


def rows_that_begin_alike(seed):
    """Each keeps some of the one before: nothing, a part of its prompt or its answer, or all of it."""
    rng, rows, tokens = random.Random(seed), [], []
    for _ in range(6):
        kept = tokens[: rng.choice([0, 3, 7, 100])]
        tokens = kept + rng.choices(range(VOCABULARY), k=rng.choice([0, 1, 6]) if len(kept) > 2 else 9)
        cut = rng.randrange(1, len(tokens))
        rows.append(answer_row(tokens[:cut], tokens[cut:]))
    return rows


def weighted(log_probs):
    return sum((-1) ** index * (index + 1) * each.sum() for index, each in enumerate(log_probs))


def alone(model, row):
    targets = torch.tensor(row["targets"])
    log_probs = model(torch.tensor(row["input_ids"])[None]).logits[0].log_softmax(1)
    return log_probs[targets >= 0].gather(1, targets[targets >= 0, None])


@pytest.mark.parametrize(
    ("kind", "fields", "precision"),
    [("llama", {}, "fp32"), ("mistral", {"sliding_window": 4}, "fp32"), ("mistral", {"sliding_window": 4}, "bf16")],
)
def test_values_and_gradients_are_those_of_each_row_alone(kind, fields, precision):
    """In bf16, through the branch that a GPU takes."""
    model = build(kind, **fields)
    plain, tolerance = copy.deepcopy(model), 1e-5 if precision == "fp32" else 0.04
    with flash_on_the_cpu() if precision == "bf16" else nullcontext():
        task, notes, engine = prepared(model, precision)
        assert "a prompt runs once" in notes
        for seed in range(8):
            rows = rows_that_begin_alike(seed)
            found = engine.run(lambda model, rows=rows: task.log_probs(model, collate_rows(rows)))
            expected = [alone(plain, row) for row in rows]
            assert found.sum(1).tolist() == pytest.approx([each.sum().item() for each in expected], rel=tolerance)
            weighted(found).backward(), weighted(expected).backward()
    found, expected = (torch.cat([each.flatten() for each in gradients(of).values()]) for of in (model, plain))
    assert (found - expected).norm() < tolerance * expected.norm()


def test_the_model_sees_a_shared_token_once():
    model, seen = build("llama"), []
    task = prepared(model)[0]
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].tolist()))
    task.log_probs(model, collate_rows([answer_row([1, 2, 3], answer) for answer in ([4, 5, 0], [6, 0], [6, 7, 0])]))
    assert seen == [[[1, 2, 3, 4, 5, 6, 7]]]


def test_a_model_that_sharing_would_change_shares_nothing():
    model = build("llama")
    task = prepared(model)[0]

    def add_noise(module, arguments, options, output):  # Only where tokens are shared, so that packing still holds.
        shares = type(options.get("documents")).__name__ == "SharingDocuments"
        return (output[0] + torch.arange(output[0].shape[2]), None) if shares else output

    assert task.decoders[model].shares_prompts
    model.model.layers[0].self_attn.register_forward_hook(add_noise, with_kwargs=True)
    task, notes, _ = prepared(model)
    assert not task.decoders[model].shares_prompts and "sharing it gives other outputs" in notes
