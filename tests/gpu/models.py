"""Small models whose sizes CUDA's kernels accept, and a reference that shares no code with the toolkit."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.support import DEVICE, HIDDEN, assert_near
from tests.recipes.support import save_model
from toolkit import Engine
from toolkit.data import collate_rows
from toolkit.tasks import CausalLM

LAYERS = 2
SIZES = {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
GROUPED = {"intermediate_size": 2 * HIDDEN, "num_key_value_heads": 2}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
# The lengths of the documents in each row. They lie on both sides of the kernels' tiles of 64 and 128 tokens.
ROWS = ((130, 2, 67), (200,), (3, 64, 9, 33))
LIMITS = {"fp32": 1e-3, "bf16": 0.06, "fp16": 0.02}


def build(kind, seed=0, **fields):
    torch.manual_seed(seed)
    tokens = {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **SIZES | tokens | fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # At their first values, attention is nearly even, and a wrong mask would hardly show.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.6 / config.hidden_size**0.5)
    return model


def save(folder, kind="llama", auto="CausalLM", **fields):
    """In bf16, as most published models are."""
    save_model(folder, kind, auto, noise=0.03, **SIZES | fields).bfloat16().save_pretrained(folder)


def documents(rows=ROWS, vocabulary=256, seed=0):
    rng = np.random.default_rng(seed)
    return [[rng.integers(1, vocabulary, size=length) for length in lengths] for lengths in rows]


def batch_of(rows):
    def row(texts):
        return {
            "input_ids": np.concatenate(texts),
            "targets": np.concatenate([np.append(text[1:], -100) for text in texts]),
            "position_ids": np.concatenate([np.arange(len(text)) for text in texts]),
        }

    return collate_rows([row(texts) for texts in rows])


def reference_of(model, **fields):
    """The same weights in fp32, with transformers' plainest attention and experts."""
    config = copy.deepcopy(model.config)
    config.update(fields)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
    plain.load_state_dict(model.state_dict())
    return plain.to(DEVICE).eval()


def logits_apart(plain, rows):
    """Each document alone, on full logits. Returns them with their targets."""
    texts = [torch.as_tensor(text, device=DEVICE) for row in rows for text in row]
    logits = torch.cat([plain(input_ids=text[None], use_cache=False).logits[0, :-1] for text in texts])
    return logits, torch.cat([text[1:] for text in texts])


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


class Training:
    """A model on the device under a task, as the Trainer sets them up."""

    def __init__(self, model, precision, task=None, **options):
        self.model, self.task = model, task or CausalLM()
        optimizer, extra = torch.optim.SGD(model.parameters()), self.task.extra_modules()
        self.engine = Engine(model, optimizer, precision=precision, extra_modules=extra, **options)
        assert self.engine.device.type == DEVICE.type
        self.summary = "\n".join(self.task.setup(self.engine).values())
        print(self.summary)
        model.train()

    def run(self, rows):
        """The mean loss and each target's. Leaves the gradients in the model."""
        self.engine.discard()
        batch = self.task.to_device(batch_of(rows), self.engine.device)
        loss, outputs = self.engine.run(lambda model: self.task.loss(model, batch))
        self.backward(loss)
        return loss.detach(), outputs["losses"]

    def backward(self, loss):
        scale = 8192  # With it, fp16 neither underflows nor overflows here. A scaler would need some steps to find it.
        (loss * scale).backward()
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad /= scale


def assert_follows_the_reference(training, plain, rows, limit):
    losses = training.run(rows)[1]
    expected = F.cross_entropy(*logits_apart(plain, rows), reduction="none")
    expected.mean().backward()
    assert_near(losses - expected.mean(), expected - expected.mean(), limit, "the losses, less their mean,")
    assert_near(gradients(training.model), gradients(plain), limit, "the gradients")


class Operators(TorchDispatchMode):
    """Records each operator that runs, with the types of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        dtypes = [each.dtype for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        self.calls.append((str(function), dtypes))
        return function(*args, **kwargs)

    def attention(self):
        """For each forward call of an attention kernel, whether it was given the borders of documents."""
        kernels = ("varlen", "attention", "attn")
        calls = [(name, dtypes) for name, dtypes in self.calls if any(kernel in name for kernel in kernels)]
        return [torch.int32 in dtypes for name, dtypes in calls if "backward" not in name]
