"""Mixtures of experts: products in bf16, no wait for the device, and the gradients of a plain loop over experts."""

import pytest
import torch

from tests.gpu.models import (
    GROUPED,
    LAYERS,
    LIMITS,
    Operators,
    Training,
    assert_follows_the_reference,
    build,
    documents,
    reference_of,
)
from tests.gpu.recipes import Case
from tests.gpu.support import BF16, CHUNKED, FP16, ON_CUDA, VARIABLE_LENGTH, NoWaiting, assert_same_run

FAMILIES = {
    "mixtral": {**GROUPED, "num_local_experts": 4},
    "qwen3_moe": {**GROUPED, "num_experts": 4, "moe_intermediate_size": 64, "head_dim": 32},
}


def model_of(kind, chosen=2, **more):
    return build(kind, **FAMILIES[kind] | more, num_experts_per_tok=chosen, router_aux_loss_coef=0.0)


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize("precision", sorted({"fp32", "bf16", FP16}))
@pytest.mark.parametrize("chosen", [4, 2], ids=["all experts", "two of four"])
def test_they_follow_the_reference(kind, precision, chosen):
    """Rounding sends a few tokens to another expert, unless every token goes to all. So the limit is wider there."""
    model = model_of(kind, chosen)
    limit = 0.3 if chosen == 2 and precision != "fp32" else LIMITS[precision]
    plain = reference_of(model)
    assert_follows_the_reference(Training(model, precision), plain, documents(), limit)


@pytest.mark.parametrize("kind", FAMILIES)
def test_they_multiply_in_bf16(kind):
    training = Training(model_of(kind), "bf16")
    with Operators() as operators:
        training.run(documents())
    products = [(name, dtypes[:2]) for name, dtypes in operators.calls if "grouped_mm" in name]
    assert len(products) >= 2 * LAYERS
    assert all("fallback" not in name and dtypes == [torch.bfloat16] * 2 for name, dtypes in products), products
    assert {parameter.dtype for parameter in training.model.parameters()} == {torch.float32}


def test_the_start_up_check_takes_many_experts_for_no_leak():
    """Other tokens change the shape of each expert's product, and so perhaps its rounding."""
    sizes = {"hidden_size": 1024, "num_experts": 64, "moe_intermediate_size": 256, "num_hidden_layers": 4}
    summary = Training(model_of("qwen3_moe", **sizes if ON_CUDA else {}), "bf16").summary
    assert VARIABLE_LENGTH in summary and CHUNKED in summary


@pytest.mark.skipif(
    ON_CUDA and torch.cuda.get_device_capability()[0] not in (9, 10), reason="torch has no grouped kernel for this GPU"
)
@pytest.mark.parametrize("name", ["finetune", "lora"])
def test_no_micro_batch_waits_for_the_device(recipe, hooks, name):
    case = Case(name, kind="qwen3_moe", num_experts_per_tok=2, **FAMILIES["qwen3_moe"])
    hooks.append(NoWaiting())
    assert recipe(case.flags("run", BF16), case.recipe) == 0
    assert hooks[0].watched_steps == 2


def test_compiled_they_follow_fp32(recipe, compiler):
    case = Case("finetune", kind="qwen3_moe", num_experts_per_tok=4, **FAMILIES["qwen3_moe"])
    assert recipe(case.flags("compiled", f"{BF16} --compile"), case.recipe) == 0
    assert recipe(case.flags("plain", "--precision fp32"), case.recipe) == 0
    assert_same_run("compiled", "plain")
