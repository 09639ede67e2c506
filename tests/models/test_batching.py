"""A row's score does not depend on the rows beside it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.recipes.support import tokenizer
from toolkit import Engine
from toolkit.data import Labelled, LabelledConfig, collate_rows
from toolkit.data.rows import make_row
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.packing import Packing
from toolkit.tasks import CausalLM, Classification

SIZES = {"vocab_size": 259, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 256}
LONGROPE = {
    "intermediate_size": 16,
    "eos_token_id": 256,
    "max_position_embeddings": 64,
    "original_max_position_embeddings": 16,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4},
}
CLASSIFIERS = {
    "xlnet": ({"d_head": 8, "d_inner": 16}, "on the left"),
    "bert": ({"intermediate_size": 16}, "on the right"),
    "gpt2": ({}, "on the right"),
    "llama": ({"intermediate_size": 16}, "on the"),
    "fnet": ({"intermediate_size": 16}, "none"),
    "phi3": (LONGROPE, "on the"),
}


def build(kind, auto, fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **fields, initializer_range=0.5)
    return getattr(transformers, f"AutoModelFor{auto}").from_config(config).eval()


@pytest.mark.parametrize("packing", [Packing.FLAT, Packing.MASKED, Packing.APART])
@pytest.mark.parametrize("one_call", [False, True])
def test_each_document_gets_the_rotary_frequencies_of_its_own_length(packing, one_call):
    model, task = build("phi3", "CausalLM", LONGROPE), CausalLM()
    task.setup(Engine(model, torch.optim.SGD(model.parameters())))
    task.decoders[model] = Decoder(packing, task.decoders[model].head, one_call)
    rng = np.random.default_rng(0)
    rows = [[rng.integers(256, size=size) for size in sizes] for sizes in ([5, 30], [17], [12, 9], [18])]
    batch = collate_rows(
        [make_row(np.concatenate(row), np.cumsum(list(map(len, row[:-1])), dtype=int)) for row in rows]
    )
    documents = [torch.tensor(ids) for row in rows for ids in row]
    alone = [F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none") for ids in documents]
    torch.testing.assert_close(task.loss(model, batch)[1]["losses"], torch.cat(alone), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_classifier_scores_each_row_as_it_would_alone(kind, side):
    fields, expected = CLASSIFIERS[kind]
    model, task, made = build(kind, "SequenceClassification", fields), Classification(), tokenizer()
    made.padding_side = side
    assert task.setup(Engine(model, torch.optim.SGD(model.parameters())))["padding"].startswith(expected)
    form, rng = Labelled(made, LabelledConfig()), np.random.default_rng(0)
    rows = [{"input_ids": rng.integers(256, size=size), "label": size % 2} for size in (9, 30, 2, 9, 16)]
    batch = form.collate([form.blank_row(), *rows])
    assert batch["attention_mask"][0, 0] == (side == "right") and task.weight(batch) == 5
    alone = torch.cat([model.eval()(torch.tensor(row["input_ids"])[None]).logits for row in rows])
    losses = task.loss(model, task.to_device(batch, model.device))[1]["losses"]
    torch.testing.assert_close(losses, F.cross_entropy(alone, batch["labels"], reduction="none"), atol=1e-4, rtol=1e-4)

    blank = form.collate([form.blank_row()] * 2)
    loss = task.loss(model, task.to_device(blank, model.device))[0]
    loss.backward()
    assert task.weight(blank) == loss == 0
