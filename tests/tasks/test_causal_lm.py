import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from toolkit import Engine, UsageError
from toolkit.data import collate_rows
from toolkit.data.rows import make_row
from toolkit.losses import head
from toolkit.models.lm.packing import Packing
from toolkit.tasks import CausalLM, LossConfig

VOCABULARY = 97
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
MODELS = {
    "llama": ({**LLAMA, "tie_word_embeddings": True}, Packing.FLAT),
    "gpt2": ({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, Packing.FLAT),
    "qwen3": ({**LLAMA, "head_dim": 8}, Packing.FLAT),
    "gemma2": ({**LLAMA, "head_dim": 8, "final_logit_softcapping": 3.0, "sliding_window": 4}, Packing.MASKED),
    "phi": (LLAMA, Packing.FLAT),
    "granite": ({**LLAMA, "logits_scaling": 8.0}, Packing.FLAT),
    "mixtral": ({**LLAMA, "num_local_experts": 4, "router_aux_loss_coef": 0.0}, Packing.FLAT),
    "mistral": ({**LLAMA, "sliding_window": 8}, Packing.FLAT),
    "bloom": ({}, Packing.APART),
    "lfm2": ({**LLAMA, "layer_types": ["conv", "full_attention"]}, Packing.APART),
}
ROWS = [[7, 2, 12], [21], [3, 3, 2, 5]]  # The lengths of the documents in each row.


def build(kind, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **MODELS.get(kind, [{}])[0], **more})
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # At their first values, a cap or a bias would hardly show.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def example():
    rng = np.random.default_rng(0)
    rows = [[rng.integers(VOCABULARY, size=length) for length in lengths] for lengths in ROWS]
    batch = collate_rows(
        [make_row(np.concatenate(row), np.cumsum([len(each) for each in row[:-1]], dtype=int)) for row in rows]
    )
    return batch, [torch.tensor(document) for row in rows for document in row]


def reference(model, documents, smoothing=0.0, z=0.0):
    """Each document alone, through the model's own forward pass."""
    device = model.device
    logits = torch.cat(
        [model(input_ids=each[None].to(device), use_cache=False).logits[0, :-1] for each in documents]
    ).float()
    targets = torch.cat([each[1:] for each in documents]).to(device)
    return (
        F.cross_entropy(logits, targets, label_smoothing=smoothing) + z * logits.logsumexp(1).square().mean(),
        logits,
        targets,
    )


def prepared(model, precision="fp32", recompute=False, **settings):
    engine = Engine(model, torch.optim.SGD(model.parameters()), precision=precision, activation_checkpointing=recompute)
    task = CausalLM(LossConfig(**settings))
    return task, task.setup(engine)["fast path"], engine


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("fast", [True, False])
def test_chunked_equals_full_logits_and_packed_equals_separate(kind, fast, monkeypatch):
    monkeypatch.setattr(head, "CHUNK", dict.fromkeys(head.CHUNK, VOCABULARY * 11))
    monkeypatch.setattr(head, "BLOCK", dict.fromkeys(head.BLOCK, VOCABULARY * 4))
    model, (batch, documents) = build(kind), example()
    plain = copy.deepcopy(model)
    task, notes, _ = prepared(model, recompute=fast, label_smoothing=0.1, z_loss=0.01, chunked=fast, packed=fast)
    assert (task.decoders[model].head is not None) == fast, notes
    way = MODELS[kind][1] if fast else Packing.APART
    assert task.decoders[model].packing == way, notes
    assert ("not packed" in notes) == (task.decoders[model].packing is Packing.APART)

    loss, outputs = task.loss(model, batch)
    expected, logits, targets = reference(plain.to(model.device), documents, 0.1, 0.01)
    (loss * 3).backward(), (expected * 3).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(outputs["losses"], F.cross_entropy(logits, targets, reduction="none").detach())
    assert torch.equal(outputs["predictions"], logits.argmax(1)) and task.weight(batch) == len(targets)
    torch.testing.assert_close(task.loss(model.eval(), batch)[0], F.cross_entropy(logits, targets))


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1.0), (torch.float16, 1024.0)])
def test_half_precision_stays_close(dtype, factor):
    model, (batch, documents) = build("phi"), example()
    plain, task = copy.deepcopy(model), prepared(model)[0]
    with torch.autocast(model.device.type, dtype):
        loss = task.loss(model, batch)[0]
    (loss * factor).backward(), (reference(plain.to(model.device), documents)[0] * factor).backward()
    ours, theirs = (torch.cat([each.flatten() for each in gradients(m).values()]) for m in (model, plain))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_the_full_logits_never_exist(monkeypatch):
    monkeypatch.setattr(head, "CHUNK", dict.fromkeys(head.CHUNK, 5000 * 8))
    model, (batch, _) = build("llama", vocab_size=5000, hidden_size=8), example()
    task, largest = prepared(model)[0], [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            largest[0] = max(largest[0], result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Watch():
        task.loss(model, batch)[0].backward()
    assert largest[0] <= 5000 * 8 < 5000 * task.weight(batch)


def test_a_mixture_of_experts_keeps_its_auxiliary_loss():
    model, ids = build("mixtral", router_aux_loss_coef=0.5), torch.randint(VOCABULARY, (2, 10))
    plain, task = copy.deepcopy(model), prepared(model)[0]
    loss = task.loss(model, collate_rows([make_row(row.numpy(), np.array([0])) for row in ids]))[0]
    ids = ids.to(model.device)
    output = plain.to(model.device)(input_ids=ids[:, :-1], output_router_logits=True)
    expected = F.cross_entropy(output.logits.flatten(0, 1), ids[:, 1:].flatten()) + 0.5 * output.aux_loss
    loss.backward(), expected.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "after", [lambda logits, extra: logits + extra, lambda logits, extra: logits.clamp(max=math.pi)]
)
def test_an_unknown_step_after_the_head_falls_back_and_says_so(after):
    model, (batch, documents) = build("llama"), example()
    model.extra = torch.nn.Parameter(torch.zeros(VOCABULARY))

    def alter(module, args, output):
        output.logits = after(output.logits, module.extra)

    model.register_forward_hook(alter)
    task, notes, _ = prepared(model)
    assert "full logits" in notes
    torch.testing.assert_close(task.loss(model, batch)[0], reference(model, documents)[0])


def test_a_slight_leak_is_caught_in_bf16_too():
    config = transformers.AutoConfig.for_model("lfm2", **{**SIZES, **MODELS["lfm2"][0], "hidden_size": 128})
    assert "would leak" in prepared(transformers.AutoModelForCausalLM.from_config(config), "bf16")[1]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_a_model_that_sees_ahead_is_refused(kind, precision):
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, "hidden_size": 64, "intermediate_size": 48})
    with pytest.raises(UsageError, match="see later ones"):
        prepared(transformers.AutoModelForCausalLM.from_config(config), precision)
