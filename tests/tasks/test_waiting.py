"""Nothing in a micro-batch waits for the device. `meta` stands in for a GPU, since no value can be read from it."""

import traceback

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.tasks.flash import flash_on_the_cpu
from tests.tasks.test_attention import WINDOWS
from tests.tasks.test_causal_lm import LLAMA, SIZES, VOCABULARY, build, example
from toolkit import Engine
from toolkit.data import collate_rows
from toolkit.data.rows import make_row
from toolkit.metrics import Accuracy, BitsPerByte, Perplexity
from toolkit.metrics.recorder import Recorder
from toolkit.models import LoraConfig, ModelConfig, add_lora, load_model
from toolkit.tasks import CausalLM, Classification, Distillation, LossConfig, Seq2Seq

META = torch.device("meta")
BYTES = torch.ones(VOCABULARY)


class BlockingCopies(TorchDispatchMode):
    """Fails where a tensor on the host meets the device, other than through `send`."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        from_host = any(torch.is_tensor(each) and each.is_cpu and each.ndim for each in tree_leaves(args))
        if from_host and torch.is_tensor(result) and result.is_meta:
            assert any(frame.name == "send" for frame in traceback.extract_stack()), f"{function} copies, and waits"
        return result


@pytest.fixture(autouse=True)
def _no_autocast_on_meta(monkeypatch):
    is_enabled, autocast = torch.is_autocast_enabled, torch.autocast.__init__
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *device: device != ("meta",) and is_enabled(*device))

    def on_the_cpu(self, device_type, *args, **kwargs):
        autocast(self, "cpu", *args, **kwargs)

    monkeypatch.setattr(torch.autocast, "__init__", on_the_cpu)


def run_unread(model, task, batch, metrics=(), others=()):
    """One micro-batch, as the executor runs it. Returns the summary's lines."""
    with flash_on_the_cpu():
        engine = Engine(model, torch.optim.SGD(model.parameters()), precision="bf16")
        lines = task.setup(engine)
        for module in (model, *others):
            module.to(META, torch.bfloat16)
        recorder = Recorder(metrics)
        with BlockingCopies(), recorder.listening():
            batch = task.to_device(batch, META)
            loss, outputs = task.loss(model.train(), batch)
            recorder.measure({**outputs, "loss": loss.detach(), "weight": 1.0, "batch": batch}, 0)
            loss.backward()
    assert loss.is_meta and any(each.grad is not None for each in model.parameters())
    return lines


EXPERTS = {**LLAMA, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
CAUSAL = {
    "llama": {},
    "gpt2": {"attn_pdrop": 0.1},
    "gemma3_text": WINDOWS["gemma3_text"],
    "mistral": {},
    "mixtral": {"router_aux_loss_coef": 0.1},
    "qwen3_moe": EXPERTS,
}


@pytest.mark.parametrize("kind", CAUSAL)
@pytest.mark.parametrize("rows", ["ragged", "equal", "one"])
def test_a_causal_model(kind, rows):
    row = make_row(np.arange(12), np.array([0]))
    batch = {"ragged": example()[0], "equal": collate_rows([row] * 3), "one": collate_rows([row])}[rows]
    metrics = [Accuracy(), Perplexity(), BitsPerByte(BYTES)]
    lines = run_unread(build(kind, **CAUSAL[kind]), CausalLM(LossConfig(z_loss=0.1)), batch, metrics)
    assert "without padding" in lines["fast path"]


def test_lora_and_a_teacher(tmp_path):
    teacher, config = build("llama", vocab_size=384), ModelConfig(name=str(tmp_path))
    teacher.save_pretrained(tmp_path)
    student = load_model(config, transformers.ByT5Tokenizer())
    add_lora(student, LoraConfig(rank=2), config)
    run_unread(student, Distillation(CausalLM(), teacher), example()[0], others=[teacher])


def padded(lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": mask * 5, "attention_mask": mask}


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "modernbert", "llama"])
@pytest.mark.parametrize("lengths", [(3, 7), (5, 5)])
def test_a_classifier(kind, lengths):
    ids = {"pad_token_id": 0, "cls_token_id": 1, "sep_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **LLAMA, **ids)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    run_unread(model, Classification(), {**padded(lengths), "labels": torch.tensor([0, 1])}, [Accuracy()])


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder(kind):
    sizes = {"d_model": 32, "d_ff": 32, "num_layers": 1, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.AutoConfig.for_model(kind, **sizes, vocab_size=VOCABULARY, decoder_start_token_id=0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    batch = {**padded((3, 7)), "labels": torch.tensor([[4, 5, 6], [7, -100, -100]])}
    run_unread(model, Seq2Seq(transformers.ByT5Tokenizer(), 4), batch)
