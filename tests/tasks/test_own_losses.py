"""What transformers adds to the cross-entropy of a causal model or a classifier."""

import copy

import numpy as np
import pytest
import torch
import transformers

from tests.tasks.test_causal_lm import LLAMA, SIZES, VOCABULARY, build, gradients, prepared
from toolkit.data import collate_rows
from toolkit.data.rows import make_row
from toolkit.tasks import Classification

CAUSAL = {
    "bamba": {"z_loss_coefficient": 0.1, "mamba_n_heads": 4, "mamba_d_state": 4, "attn_layer_indices": [1]},
    "jetmoe": {"aux_loss_coef": 0.5, "kv_channels": 8},
    "olmoe": {"router_aux_loss_coef": 0.5, "num_experts": 4, "num_experts_per_tok": 2},
}


@pytest.mark.parametrize("kind", CAUSAL)
def test_a_causal_model_trains_on_the_loss_of_transformers(kind):
    model, ids = build(kind, **LLAMA, **CAUSAL[kind]), torch.randint(VOCABULARY, (2, 10))
    plain, task = copy.deepcopy(model), prepared(model)[0]
    batch = collate_rows([make_row(row.numpy(), np.array([0])) for row in ids])
    inputs, targets = ids[:, :-1].to(model.device), ids[:, 1:].contiguous().to(model.device)
    loss, outputs = task.loss(model, batch)
    expected = plain.to(model.device)(inputs, labels=inputs, shift_labels=targets, output_router_logits=True).loss
    loss.backward(), expected.backward()
    assert loss > outputs["losses"].mean() + 0.1
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-5)
    loss, outputs = task.loss(model.eval(), batch)
    torch.testing.assert_close(loss, outputs["losses"].mean())


def test_a_classifier_with_experts_has_the_loss_of_transformers():
    config = transformers.MixtralConfig(**SIZES, **LLAMA, pad_token_id=0, router_aux_loss_coef=0.5)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    batch = {"input_ids": torch.randint(1, VOCABULARY, (2, 10)), "labels": torch.tensor([0, 1])}
    torch.testing.assert_close(Classification().loss(model, batch)[0], model(**batch, output_router_logits=True).loss)
