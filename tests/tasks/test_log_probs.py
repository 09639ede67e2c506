"""Each target's log-probability, with a gradient that is known only later."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.recipes.support import save_model, tokenizer
from tests.tasks.test_causal_lm import VOCABULARY, build, example, gradients, prepared
from toolkit import Engine, ExtraModule
from toolkit.losses import head
from toolkit.models import LoraConfig, ModelConfig, add_lora, load_model
from toolkit.tasks import CausalLM


def expected_log_probs(model, batch, documents, temperature=1.0):
    """Each document alone, on full logits."""
    values = []
    for ids in documents:
        ids = ids.to(model.device)
        logits = model(input_ids=ids[None, :-1]).logits[0] / temperature
        values.append(logits.log_softmax(1).gather(1, ids[1:, None])[:, 0])
    wanted = (batch["targets"] >= 0).to(model.device)
    return torch.zeros(wanted.shape, device=model.device).masked_scatter(wanted, torch.cat(values))


def preference(log_probs):
    """Each target's gradient depends on all the others, and has either sign."""
    first, second, third = log_probs.sum(1) / 50
    return (first - second).sigmoid() * third + log_probs[:, ::2].exp().sum()


def assert_exact(model, temperature=1.0, **settings):
    (batch, documents), plain = example(), copy.deepcopy(model)
    task = prepared(model, **settings)[0]
    found = task.log_probs(model, batch, temperature)
    expected = expected_log_probs(plain.to(model.device), batch, documents, temperature)
    preference(found).backward(), preference(expected).backward()
    torch.testing.assert_close((found, gradients(model)), (expected, gradients(plain)), rtol=1e-4, atol=1e-5)
    return task.decoders[model]


@pytest.mark.parametrize(("kind", "temperature"), [("llama", 1), ("gemma2", 0.7), ("granite", 2), ("phi", 1)])
@pytest.mark.parametrize("chunked", [True, False])
def test_values_and_gradients_equal_those_of_full_logits(kind, temperature, chunked, monkeypatch):
    monkeypatch.setattr(head, "CHUNK", dict.fromkeys(head.CHUNK, VOCABULARY * 11))
    monkeypatch.setattr(head, "BLOCK", dict.fromkeys(head.BLOCK, VOCABULARY * 4))
    decoder = assert_exact(build(kind), temperature, chunked=chunked, label_smoothing=0.1)
    assert (decoder.head is not None) == chunked


def test_with_lora_and_trained_rows_in_the_head(tmp_path):
    save_model(tmp_path, vocab_size=257, noise=0.1)
    config = ModelConfig(str(tmp_path))
    model = load_model(config, tokenizer())
    add_lora(model, LoraConfig(rank=2), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)
    assert assert_exact(model).head and all(each.grad.any() for each in model.lm_head.row_changes.parameters())


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1.0), (torch.float16, 1024.0)])
def test_half_precision_stays_close(dtype, factor):
    model, (batch, documents) = build("phi"), example()
    plain, task = copy.deepcopy(model), prepared(model)[0]
    with torch.autocast(model.device.type, dtype):
        found = task.log_probs(model, batch)
    for log_probs in (found, expected_log_probs(plain.to(model.device), batch, documents)):
        (preference(log_probs) * factor).backward()
    ours, theirs = (torch.cat([each.flatten() for each in gradients(m).values()]) for m in (model, plain))
    assert found.dtype == torch.float32 and (ours - theirs).norm() < 0.05 * theirs.norm()


def test_neither_the_model_nor_a_reference_has_full_logits(monkeypatch):
    monkeypatch.setattr(head, "CHUNK", dict.fromkeys(head.CHUNK, 5000 * 8))
    model, reference = (build(kind, vocab_size=5000, hidden_size=8) for kind in ("llama", "gemma2"))
    (batch, documents), sizes = example(), []

    class WithReference(CausalLM):
        def extra_modules(self):
            return {"reference": ExtraModule(reference, trained=False)}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    task = WithReference()
    engine = Engine(model, torch.optim.SGD(model.parameters()), precision="fp32", extra_modules=task.extra_modules())
    task.setup(engine)
    with Watch():
        theirs = engine.runner(reference).run(lambda reference: task.log_probs(reference, batch))
        preference(task.log_probs(model, batch) - theirs).backward()
    assert max(sizes) <= 5000 * 8 < 5000 * task.weight(batch)
    torch.testing.assert_close(theirs, expected_log_probs(reference, batch, documents))


def test_a_batch_without_targets_has_zero_gradients():
    model, (batch, _) = build("llama"), example()
    found = prepared(model)[0].log_probs(model, {**batch, "targets": torch.full_like(batch["targets"], -100)})
    found.sum().backward()
    assert not found.any() and not any(each.any() for each in gradients(model).values())
