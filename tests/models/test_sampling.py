"""Samples follow the model's distribution, and depend on nothing but their own seed."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from tests.tasks.plain import Plain
from tests.tasks.test_causal_lm import LLAMA, VOCABULARY, build
from toolkit import Engine, Row, StepContext, UsageError, seeds
from toolkit.models import sample

PROMPTS = [[5], [9, 8, 7, 6, 5, 4, 3, 2, 1, 2, 3], [3, 4, 5], [3, 4, 5], [50, 60]]
ROWS = [Row(10 + index, prompt) for index, prompt in enumerate(PROMPTS)]
LONGROPE = {
    **LLAMA,
    "pad_token_id": 0,
    "max_position_embeddings": 64,
    "original_max_position_embeddings": 12,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4},
}


def context_of(model, step=3, seed=0):
    return StepContext(Engine(model, torch.optim.SGD(model.parameters()), precision="fp32"), step, seed, True)


def tokens(groups):
    return [[each.tokens for each in group] for group in groups]


def shapes_of_calls(model):
    shapes = []
    embedding = next(module for module in model.modules() if isinstance(module, nn.Embedding))
    embedding.register_forward_pre_hook(lambda module, args: shapes.append(tuple(args[0].shape)))
    return shapes


@pytest.mark.parametrize(
    ("kind", "fields", "cached"),
    [
        *((kind, {}, True) for kind in ("llama", "gpt2", "gemma2", "mixtral", "lfm2")),
        ("bloom", {}, False),
        ("phi3", LONGROPE, False),
        ("roberta", {"is_decoder": True, "intermediate_size": 48}, False),
        ("plain", {}, False),
    ],
)
def test_greedy_samples_equal_a_loop_over_each_prompt_alone(kind, fields, cached):
    model = Plain() if kind == "plain" else build(kind, **fields)
    context, stops = context_of(model), set(range(0, VOCABULARY, 6))
    shapes = shapes_of_calls(model)
    groups = sample(context, ROWS, max_new_tokens=7, stop=stops, temperature=0)
    assert (shapes[-1][1] == 1) == cached
    for prompt, (found,) in zip(PROMPTS, groups, strict=True):
        ids = list(prompt)
        for _ in range(7):
            output = model.eval()(torch.tensor([ids], device=context.device))
            ids.append(int(getattr(output, "logits", output)[0, -1].argmax()))
            if ids[-1] in stops:
                break
        assert (found.prompt, found.prompt + found.tokens, found.cut_off) == (prompt, ids, ids[-1] not in stops)


@pytest.mark.parametrize("kind", ["gpt2", "plain"])
def test_a_sample_depends_on_its_seed_step_place_and_number_alone(kind):
    model = Plain() if kind == "plain" else build(kind, resid_pdrop=0.5)
    context, options = context_of(model.train()), {"max_new_tokens": 9, "stop": range(10), "count": 3}
    before = seeds.capture()
    together = tokens(sample(context, ROWS, **options))
    np.testing.assert_equal(seeds.capture()[:2], before[:2])
    assert torch.equal(torch.get_rng_state(), before[2]) and all(module.training for module in model.modules())

    shapes = shapes_of_calls(model)
    assert tokens(sample(context, ROWS[::-1], batch_size=2, **options)) == together[::-1]
    assert max(rows for rows, _ in shapes) == 2
    assert tokens(sample(context, [Row(12, {"prompt": np.array(PROMPTS[2])})], **options)) == [together[2]]
    fewer = tokens(sample(context, ROWS, **options | {"count": 1, "max_new_tokens": 4}))
    assert fewer == [[group[0][:4]] for group in together]
    assert sample(context, [], **options) == []

    lengths = {len(answer) for group in together for answer in group}
    assert len(lengths) > 2 and together[2] != together[3] and together[0][0] != together[0][1]
    for other in (context_of(model, step=4), context_of(model, seed=1)):
        assert tokens(sample(other, ROWS, **options)) != together


class Fixed(nn.Module):
    def __init__(self, probabilities):
        super().__init__()
        self.logits = nn.Parameter(probabilities.log())

    def forward(self, ids):
        return self.logits.expand(*ids.shape, -1)


@pytest.mark.parametrize(
    ("options", "kept"), [({}, 70), ({"temperature": 2.0}, 70), ({"top_k": 3}, 3), ({"top_p": 0.3}, 2)]
)
def test_tokens_follow_the_whole_distribution_unless_asked(options, kept):
    order = torch.randperm(70, generator=torch.Generator().manual_seed(0))
    falling = 1 / torch.arange(1, 71)
    model = Fixed((falling / falling.sum())[order.argsort()])
    drawn = sample(context_of(model), ROWS[:1], count=500, max_new_tokens=20, batch_size=500, **options)[0]
    counts = torch.tensor([each.tokens for each in drawn]).flatten().bincount(minlength=70)[order]
    weights = falling[:kept] ** (1 / options.get("temperature", 1))
    expected = 10_000 * weights / weights.sum()
    chi_square = ((counts[:kept] - expected).square() / expected).sum()
    assert counts[kept:].sum() == 0 and chi_square < kept + 4 * math.sqrt(2 * kept)


def test_rounding_changes_no_token_of_a_large_flat_vocabulary():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(50_000, generator=generator)
    rounded = logits + 1e-3 * torch.linspace(-1, 1, 50_000)
    first, second = (
        tokens(sample(context_of(Fixed(each.softmax(0))), ROWS[:1], count=40, max_new_tokens=1))
        for each in (logits, rounded)
    )
    assert first == second


def test_a_prompt_runs_once_and_finished_answers_leave_the_batch():
    model = build("llama")
    context = context_of(model)
    sample(context, [], max_new_tokens=1)
    shapes = shapes_of_calls(model)
    (group,) = sample(context, ROWS[1:2], count=8, max_new_tokens=12, stop=range(20))
    assert sum(rows * length for rows, length in shapes) == 11 + sum(len(each.tokens) - 1 for each in group)


def test_the_model_gives_its_stop_tokens_and_its_limit_but_no_other_setting():
    model = build("gpt2", n_positions=13)
    context = context_of(model)
    free = sample(context, ROWS, max_new_tokens=6, stop=[])
    assert [len(group[0].tokens) for group in free] == [6, 2, 6, 6, 6] and all(group[0].cut_off for group in free)
    model.generation_config.update(eos_token_id=[free[0][0].tokens[2]], do_sample=True, top_k=1)
    (found,), *_ = sample(context, ROWS, max_new_tokens=6)
    assert found.tokens == free[0][0].tokens[:3] and not found.cut_off


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([Row(0, "text")], {}, "Tokenize it first"),
        ([Row(0, [])], {}, "is empty"),
        ([Row(0, {"ids": [1]})], {}, 'no "prompt"'),
        ([[1, 2]], {}, "rows that prepare_step received"),
        ([Row(0, [1] * 32)], {}, "leaves no room"),
        (ROWS, {"count": 0}, "count of at least 1"),
        (ROWS, {"temperature": -1}, "temperature"),
        (ROWS, {"top_k": 0}, "top_k"),
        (ROWS, {"top_p": 1.5}, "top_p"),
        (ROWS, {"stop": "\n"}, "stop must be token ids"),
    ],
)
def test_mistakes_are_named(rows, options, message):
    with pytest.raises(UsageError, match=message):
        sample(context_of(Plain(context_length=32)), rows, max_new_tokens=2, **options)
