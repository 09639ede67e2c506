import copy

import pytest
import torch
import transformers

from tests.recipes.support import tokenizer
from tests.versions import SWITCH_TRANSFORMERS
from toolkit import Engine
from toolkit.tasks import LossConfig, Seq2Seq

SHARED = {
    "vocab_size": 259,
    "d_model": 16,
    "num_experts": 4,
    "pad_token_id": 256,
    "decoder_start_token_id": 257,
    "router_aux_loss_coef": 0.3,
    "router_z_loss_coef": 0.2,
}
SWITCH = {
    "d_kv": 4,
    "d_ff": 16,
    "num_heads": 2,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "num_sparse_encoder_layers": 1,
    "num_sparse_decoder_layers": 1,
}
NLLB = {
    **{
        f"{stack}_{size}": 2
        for stack in ("encoder", "decoder")
        for size in ("layers", "attention_heads", "sparse_step")
    },
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "encoder_layerdrop": 0.0,
    "decoder_layerdrop": 0.0,
}


def build(kind, **fields):
    torch.manual_seed(0)
    return transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(kind, **SHARED, **fields))


def example():
    return {
        "input_ids": torch.tensor([[5, 6, 7, 8, 9], [10, 11, 12, 256, 256]]),
        "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
        "labels": torch.tensor([[20, 21, -100, -100], [22, 23, 24, 25]]),
    }


def prepared(model, chunked=True, recompute=False):
    task = Seq2Seq(tokenizer(), 2, config=LossConfig(chunked=chunked))
    task.setup(Engine(model, torch.optim.SGD(model.parameters()), activation_checkpointing=recompute))
    assert (task.heads[model] is not None) == chunked
    return task, task.to_device({**example(), "references": ["a", "b"]}, model.device)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(("chunked", "recompute"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize(
    ("kind", "fields"), [pytest.param("switch_transformers", SWITCH, marks=SWITCH_TRANSFORMERS), ("nllb-moe", NLLB)]
)
def test_a_mixture_of_experts_trains_on_the_loss_of_transformers(kind, fields, chunked, recompute):
    model = build(kind, **fields)
    plain = copy.deepcopy(model)
    task, batch = prepared(model, chunked, recompute)
    plain.to(model.device)
    inputs = {key: batch[key] for key in example()}

    torch.manual_seed(1)
    loss, outputs = task.loss(model, batch)
    torch.manual_seed(1)
    expected = plain(**inputs, output_router_logits=True).loss
    loss.backward(), expected.backward()
    assert loss > outputs["losses"].mean() + 0.1
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-5)
    with torch.no_grad():
        torch.testing.assert_close(task.loss(model.eval(), batch)[0], plain.eval()(**inputs).loss)


def test_an_evaluation_leaves_the_experts_capacity_in_training_alone():
    model = build("nllb-moe", **NLLB)
    task, batch = prepared(model, chunked=False)
    torch.manual_seed(1)
    before = task.loss(model, batch)[0]
    task.loss(model.eval(), batch)
    torch.manual_seed(1)
    assert task.loss(model.train(), batch)[0] == before


def test_a_step_that_drops_every_layer_of_experts_has_no_router_loss():
    model = build("nllb-moe", **{**NLLB, "encoder_layerdrop": 1.0, "decoder_layerdrop": 1.0})
    task, batch = prepared(model)
    loss, outputs = task.loss(model, batch)
    torch.testing.assert_close(loss, outputs["losses"].mean())
