"""Sampling with the key-value cache, a frozen reference, and the manual's GRPO recipe."""

import copy
import re
import statistics

import pytest
import torch

from tests.gpu.models import GROUPED, Training, batch_of, build, documents, reference_of
from tests.gpu.recipes import Case
from tests.gpu.support import BF16, DEVICE, FP16, ON_CUDA, precision_in
from tests.recipes.support import read_lines
from tests.support import ROOT, final_weights, records
from toolkit import ExtraModule, Row, StepContext
from toolkit.models import sample
from toolkit.tasks import CausalLM

PROMPTS = [[5], [9, 8, 7, 6, 5, 4, 3, 2, 1, 2, 3], [3, 4, 5], [50, 60]]
ROWS = [Row(place, prompt) for place, prompt in enumerate(PROMPTS)]


def context_of(model, precision):
    return StepContext(Training(model, precision).engine, 1, 0, training=True)


@torch.no_grad()
def logits_of(plain, ids):
    return plain(input_ids=torch.tensor([ids], device=DEVICE), use_cache=False).logits[0]


@pytest.mark.parametrize("precision", sorted({"fp32", "bf16", FP16}))
@pytest.mark.parametrize(("kind", "fields"), [("llama", {}), ("mistral", {"sliding_window": 4})])
def test_greedy_samples_take_the_references_likeliest_token(kind, fields, precision):
    """Or, in half precision, one that is as likely up to rounding."""
    model = build(kind, **GROUPED, **fields)
    plain = reference_of(model)
    groups = sample(context_of(model, precision), ROWS, max_new_tokens=12, temperature=0)
    for prompt, (found,) in zip(PROMPTS, groups, strict=True):
        logits = logits_of(plain, prompt + found.tokens)[len(prompt) - 1 : -1]
        behind = logits.max(1).values - logits[range(len(logits)), found.tokens]
        assert behind.max() < (1e-3 if precision == "fp32" else 0.1) * logits.std()


@pytest.mark.parametrize(("options", "kept"), [({}, 16), ({"top_k": 3}, 3), ({"temperature": 0.5}, 16)])
def test_tokens_follow_the_models_distribution(options, kept):
    model, count = build("llama", vocab_size=16, **GROUPED), 4000
    logits = logits_of(reference_of(model), PROMPTS[2])[-1].cpu() / options.get("temperature", 1)
    (drawn,) = sample(context_of(model, "bf16"), ROWS[2:3], count=count, max_new_tokens=1, batch_size=1000, **options)
    likeliest = logits.topk(kept)
    counts = torch.tensor([each.tokens[0] for each in drawn]).bincount(minlength=16)[likeliest.indices]
    expected = count * likeliest.values.softmax(0)
    assert counts.sum() == count and ((counts - expected).square() / expected).sum() < 60  # Chi-square, 15 degrees.


def test_a_sample_does_not_depend_on_its_batch():
    context, options = context_of(build("llama", **GROUPED), "fp32"), {"max_new_tokens": 8, "count": 4, "top_p": 0.9}
    together, apart = sample(context, ROWS, **options), sample(context, ROWS[::-1], batch_size=3, **options)[::-1]
    ours, theirs = ([tuple(each.tokens) for group in groups for each in group] for groups in (together, apart))
    assert len(set(ours)) > 12
    assert sum(a != b for a, b in zip(ours, theirs, strict=True)) <= 1  # Rounding may reverse a near tie.


def test_a_frozen_copy_scores_as_the_model_does():
    """So a preference loss starts at ln 2, and a KL penalty at 0."""
    model = build("llama", **GROUPED)
    frozen, batch = copy.deepcopy(model), batch_of(documents())

    class WithReference(CausalLM):
        def extra_modules(self):
            return {"reference": ExtraModule(frozen, trained=False)}

    training = Training(model, "bf16", WithReference())
    ours = training.engine.run(lambda model: training.task.log_probs(model, batch))
    theirs = training.engine.runner(frozen).run(lambda frozen: training.task.log_probs(frozen, batch))
    assert ours.requires_grad and not theirs.requires_grad and ours.min() < -1
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


def test_scored_answers_do_not_depend_on_the_batch_or_change_training(recipe, said, tmp_path):
    (tmp_path / "own.py").write_text("def size(prediction):\n    return len(prediction)\n")
    case, common = Case("finetune"), f"{BF16} --deterministic --eval.every 2"
    scored = "--eval.metrics own.py:size --generate.max_new_tokens 16"
    for run, more in {"plain": "", "whole": scored, "split": f"{scored} --eval.micro_batch_size 1"}.items():
        assert recipe(case.flags(run, f"{common} {more}"), "finetune") == 0
    whole, split = (read_lines(f"{run}/predictions/validation-step-00000004.jsonl") for run in ("whole", "split"))
    assert whole == split and len(whole) == 6 and any(row["prediction"] for row in whole)
    assert torch.equal(final_weights("whole"), final_weights("plain")) and "without a key-value cache" not in said()


def test_the_manuals_grpo_recipe_learns(recipe, said, tmp_path):
    (tmp_path / "grpo.py").write_text(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/grpo.md").read_text(), re.S)[1]
    )
    steps = 150 if ON_CUDA else 60
    assert recipe(f"{BF16} --max_steps {steps} --log.every 1 --output_dir run", "grpo", tmp_path) == 0
    rewards = [record["train/reward"] for record in records("run")]
    assert statistics.fmean(rewards[:5]) < 0.25 and statistics.fmean(rewards[-5:]) > 0.5
    assert precision_in(said()) == "bf16"
