"""A benchmark's requests, answered in batches on the device."""

import numpy as np
import pytest
import torch

from tests.gpu.models import GROUPED, Training, build, reference_of
from tests.gpu.support import DEVICE, FP16
from toolkit.harness.likelihoods import score
from toolkit.harness.requests import Continuation, Prompt
from toolkit.models import ModelConfig, load_tokenizer
from toolkit.models.lm.checks import choose_head
from toolkit.models.lm.decoder import Decoder

TEXTS = [np.random.default_rng(length).integers(1, 128, length) for length in (130, 67, 9, 3)]
PRECISIONS = sorted({"fp32", "bf16", FP16})


@torch.no_grad()
def logits_of(plain, ids):
    return plain(input_ids=torch.tensor([list(ids)], device=DEVICE), use_cache=False).logits[0].cpu()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_log_probabilities_equal_those_of_each_request_alone(precision):
    model = build("llama", **GROUPED)
    plain, engine = reference_of(model), Training(model, precision).engine
    batch = [Continuation(text[:-1], text[-2:]) for text in TEXTS]
    likeliest = logits_of(plain, TEXTS[1][:-1])[-1:].argmax(1).numpy()
    batch.append(Continuation(TEXTS[1][:-1], likeliest))  # It shares another's inputs.
    decoder = Decoder(head=choose_head(engine, wanted=True)[0], one_call=True)
    found = engine.infer(lambda model: score(model, decoder, batch))
    for each, (log_prob, _) in zip(batch, found, strict=True):
        logits = logits_of(plain, each.inputs)[-len(each.targets) :]
        expected = logits.log_softmax(1)[range(len(logits)), each.targets].sum()
        assert log_prob == pytest.approx(float(expected), rel=1e-3 if precision == "fp32" else 0.03)
    assert decoder.head and not found[0].is_greedy and (found[-1].is_greedy or precision != "fp32")


def test_padded_prompts_get_the_answers_of_each_alone():
    pytest.importorskip("lm_eval.models.utils_hf")
    from toolkit.harness.generating import generate

    model, tokenizer = build("llama", vocab_size=128, **GROUPED), load_tokenizer(ModelConfig(tokenizer="bytes"))
    plain, engine = reference_of(model), Training(model, "fp32").engine
    batch = [Prompt(text, 6, ["<never>"], {"do_sample": False, "num_beams": 1}, pads=True) for text in TEXTS]
    found = engine.infer(lambda model: generate(model, tokenizer, batch, DEVICE))
    for text, answer in zip(TEXTS, found, strict=True):
        written = []
        while len(written) < 6 and 0 not in written:
            written.append(int(logits_of(plain, [*text, *written])[-1].argmax()))
        assert answer.text == tokenizer.decode(written)
