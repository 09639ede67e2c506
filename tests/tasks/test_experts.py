import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.tasks.test_attention import flat
from tests.tasks.test_causal_lm import LLAMA, build, example, reference
from toolkit import Engine, Runner
from toolkit.tasks import CausalLM

# Every expert takes every token, so that rounding cannot change a token's route.
SIZES = {**LLAMA, "head_dim": 8, "num_experts_per_tok": 4, "router_aux_loss_coef": 0.0}
MIXTURES = {
    "mixtral": SIZES,
    "qwen3_moe": {**SIZES, "num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": {**SIZES, "num_local_experts": 4},  # With biases, and transposed.
}


class GroupedProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "grouped_mm" in str(function):
            self.types.update(each.dtype for each in args[:2])
        return function(*args, **(kwargs or {}))


def one_pass(model, precision):
    engine, task = Engine(model, torch.optim.SGD(model.parameters()), precision=precision), CausalLM()
    lines = task.setup(engine)
    with GroupedProducts() as products:
        engine.run(lambda model: task.loss(model, example()[0])[0]).backward()
    return lines, products.types


@pytest.mark.parametrize("kind", MIXTURES)
def test_experts_multiply_in_bf16_and_train_fp32_weights(kind):
    model = build(kind, **MIXTURES[kind])
    plain = copy.deepcopy(model)
    lines, types = one_pass(model, "bf16")
    assert types == {torch.bfloat16} and lines["experts"] == "in bf16"
    reference(plain, example()[1])[0].backward()
    assert flat(model).dtype == torch.float32
    assert (flat(model) - flat(plain)).norm() < 0.04 * flat(plain).norm()


@pytest.mark.parametrize("seed", range(4))
def test_routing_in_bf16_is_not_taken_for_a_leak(seed):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 16, "num_experts_per_tok": 2}
    model = build("qwen3_moe", **{**MIXTURES["qwen3_moe"], **sizes})
    torch.manual_seed(seed)
    model.apply(model._init_weights)
    assert "without padding" in one_pass(model, "bf16")[0]["fast path"]


def test_sizes_that_bf16_cannot_take_stay_in_fp32_and_the_summary_says_so():
    lines, types = one_pass(build("qwen3_moe", **{**MIXTURES["qwen3_moe"], "moe_intermediate_size": 12}), "bf16")
    assert types == {torch.float32} and "not bf16" in lines["experts"]


def test_fp32_and_dense_models_are_left_alone():
    lines, types = one_pass(build("mixtral"), "fp32")
    assert types == {torch.float32} and "experts" not in lines
    assert "experts" not in one_pass(build("llama"), "bf16")[0]


def test_generating_casts_only_the_chosen_experts():
    model = build("qwen3_moe", **{**MIXTURES["qwen3_moe"], "num_experts": 16, "num_experts_per_tok": 2})
    ids, plain = torch.tensor([[3, 5]]), copy.deepcopy(model)
    engine = Engine(model, torch.optim.SGD(model.parameters()), precision="bf16")
    assert CausalLM().setup(engine)["experts"] == "in bf16"
    with GroupedProducts() as products:
        logits = engine.infer(lambda model: model(ids).logits)
    assert not products.types
    torch.testing.assert_close(logits.float(), plain(ids).logits, rtol=0, atol=0.05)


def test_a_frozen_base_in_bf16_keeps_its_own_implementation():
    model = build("mixtral").bfloat16()
    usual = model.config._experts_implementation
    assert CausalLM().choose_shortcuts(Runner(model, precision="bf16"))["experts"] == "in bf16"
    assert model.config._experts_implementation == usual
