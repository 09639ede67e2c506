"""--activation_checkpointing selective: the same gradients, for memory and work between those of false and true."""

import gc
import re
from collections import Counter
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from tests.scripts import recomputing
from tests.support import TINY, finish, network, start_launcher
from tests.tasks.flash import flash_on_the_cpu
from tests.tasks.test_attention import flat
from tests.tasks.test_causal_lm import build, example, gradients, prepared
from tests.versions import TENSOR_PARALLEL
from toolkit import Engine, TrainConfig, UsageError
from toolkit.distributed.deferred import fill_whole
from toolkit.models import LoraConfig, ModelConfig, add_lora, load_model, load_tokenizer
from toolkit.tasks import CausalLM

WAYS = (False, "selective", True)
DROPOUT = {"resid_pdrop": 0.2, "embd_pdrop": 0.2}
CASES = {  # The architecture, its fields and the precision.
    "llama": ("llama", {}, "fp32"),
    "dropout after attention": ("gpt2", DROPOUT, "fp32"),
    "dropout in and after the flash kernel": ("gpt2", DROPOUT | {"attn_pdrop": 0.2}, "bf16"),
    "flash": ("llama", {}, "bf16"),
    "a norm after the last layer": ("gemma2", {}, "fp32"),
    "experts": ("mixtral", {"router_jitter_noise": 0.1}, "bf16"),
    "several passes in one autocast": ("bloom", {"hidden_dropout": 0.2}, "bf16"),
    "lora": ("llama", {"vocab_size": 257}, "bf16"),
}


class Made(TorchDispatchMode):
    """Which operators run, and which of the tensors that they make are still alive."""

    def __init__(self):
        super().__init__()
        self.calls, self._sizes = Counter(), {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        self.calls[function.name()] += 1
        given = {StorageWeakRef(each.untyped_storage()) for each in tree_leaves(args) if torch.is_tensor(each)}
        for each in filter(torch.is_tensor, tree_leaves(output)):
            if (storage := StorageWeakRef(each.untyped_storage())) not in given:
                self._sizes[storage] = each.untyped_storage().nbytes()
        return output

    def bytes_alive(self):
        gc.collect(1)
        return sum(size for storage, size in self._sizes.items() if not storage.expired())


def one_pass(model, how, precision="fp32", forward=None, backward=None):
    task, _, engine = prepared(model, precision, recompute=how)
    model.train()
    torch.manual_seed(1)
    with forward or nullcontext():
        loss = engine.run(lambda model: task.loss(model, example()[0])[0])
    kept = forward.bytes_alive() if forward else None
    with backward or nullcontext():
        loss.backward()
    return kept


def with_lora(model, folder, quantize=None):
    model.save_pretrained(folder)
    base = ModelConfig(str(folder), tokenizer="bytes", quantize=quantize)
    model = load_model(base, load_tokenizer(base), frozen=True, deferred=True)
    add_lora(model, LoraConfig(rank=2, dropout=0.2), base)
    fill_whole(model)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # At zero, the other half of an adapter would get no gradient.
            nn.init.normal_(parameter)
    return model


@pytest.mark.parametrize("case", CASES)
def test_the_gradients_are_those_without_it(case, tmp_path):
    kind, fields, precision = CASES[case]
    found = []
    for how in (False, "selective"):
        model = build(kind, **fields)
        if case == "lora":
            model = with_lora(model, tmp_path / str(how))
        with flash_on_the_cpu() if "flash" in case else nullcontext():
            one_pass(model, how, precision)
        found.append(gradients(model))
    torch.testing.assert_close(*found, rtol=0, atol=0)


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = (nn.Linear(8, 8, bias=False) for _ in range(3))

    def forward(self, x):
        y = self.first(x)
        y += x
        return self.last(self.second(torch.dropout(y.tanh(), 0.3, True)).relu_())


def test_plain_blocks_that_work_in_place_and_run_backward_twice():
    found = []
    for how in (False, "selective"):
        torch.manual_seed(0)
        model = nn.Sequential(InPlace(), InPlace())
        loss = Engine(model, torch.optim.SGD(model.parameters()), activation_checkpointing=how)(torch.randn(2, 3, 8))
        with Made() as made:
            loss.sum().backward(retain_graph=True)
        loss.square().sum().backward()
        found.append((gradients(model), made.calls["aten::mm"]))
    torch.testing.assert_close(*found, rtol=0, atol=0)  # No product was computed again.


def test_memory_and_work_lie_between_the_two_others():
    kept, work, attention = [], [], []
    for how in WAYS:
        with flash_on_the_cpu() as calls:
            flash = (torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward)
            counter = FlopCounterMode(display=False, custom_mapping=dict.fromkeys(flash, nothing))
            kept.append(one_pass(build("llama"), how, "bf16", Made(), counter))
            attention.append(len(calls))
        work.append(counter.get_total_flops())
    assert kept[0] > 2 * kept[1] and kept[1] > 1.2 * kept[2], kept
    widening, others = 2 * 32 * 48, 32 * (32 + 16 + 16 + 32)  # Gate and up; queries, keys, values and the output.
    assert (work[1] - work[0]) / (work[2] - work[0]) == pytest.approx(widening / (widening + others))
    assert attention[0] == attention[1] == attention[2] - 2


def test_a_quantised_layer_keeps_its_output_and_never_its_unpacked_weight(tmp_path):
    pytest.importorskip("bitsandbytes")
    found, kept, again = [], [], []
    for how in WAYS[:2]:
        model = build("llama", hidden_size=256, intermediate_size=512, num_hidden_layers=1, vocab_size=257)
        model = with_lora(model, tmp_path / str(how), "nf4")
        forward, backward = Made(), Made()
        kept.append(one_pass(model, how, "fp32", forward, backward))
        found.append(gradients(model))
        again.append(backward.calls["toolkit::nf4_linear"])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert again == [0, 2] and kept[1] < min(kept[0] / 2, 4 * 256 * 512)  # Less than one matrix of the MLP.


def nothing(*arguments, **options):
    return 0


def compiled_pass(model, how):
    """Returns how often each operator stands in the compiled backward graphs."""
    operators, compile = Counter(), torch.compile

    def backward(graph, inputs):
        operators.update(str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    backend = aot_autograd(
        fw_compiler=lambda graph, inputs: make_boxed_func(graph),
        bw_compiler=backward,
        partition_fn=min_cut_rematerialization_partition,
    )
    torch.compiler.reset()
    options, task = {"precision": "bf16", "compile": True, "activation_checkpointing": how}, CausalLM()
    with mock.patch.object(torch, "compile", partial(compile, backend=backend)), flash_on_the_cpu():
        engine = Engine(model.train(), torch.optim.SGD(model.parameters()), **options)
        task.setup(engine)
        torch.manual_seed(1)
        engine.run(lambda model: task.loss(model, example()[0])[0]).backward()
    return operators


@pytest.mark.parametrize(
    ("how", "products"),
    [pytest.param("selective", 2, marks=pytest.mark.slow), pytest.param(True, 6, marks=pytest.mark.soak)],
)
def test_compiled_blocks_recompute_the_same(how, products):
    model, plain = (build("llama", num_hidden_layers=1) for _ in range(2))
    operators = compiled_pass(model, how)
    with flash_on_the_cpu():
        one_pass(plain, False, "bf16")
    assert (flat(model) - flat(plain)).norm() < 0.01 * flat(plain).norm()
    if "__call__" in vars(transformers.GradientCheckpointingLayer):  # An older one recomputes outside the graph.
        products = 0
    assert operators["aten.mm.default"] == 2 * 7 + products  # Each of 7 layers has two in its backward pass.
    assert operators["aten._flash_attention_backward.default"]
    assert not operators["aten._flash_attention_forward.default"]


@pytest.mark.soak
@pytest.mark.parametrize("how", ["selective", True])
@pytest.mark.parametrize(("kind", "fields"), [("mixtral", {"router_aux_loss_coef": 1.0}), ("gpt2", DROPOUT)])
def test_compiled_blocks_keep_the_routers_loss_and_the_dropout(kind, fields, how):
    model, plain = build(kind, **fields), build(kind, **fields)
    compiled_pass(model, how), compiled_pass(plain, False)
    for name, gradient in gradients(plain).items():
        assert (gradients(model)[name] - gradient).norm() <= 0.01 * gradient.norm(), name


def test_the_flag_and_the_memory_report(recipe, said):
    flags = f"{TINY} --data.train prose.txt --max_steps 1 --sample.tokens 0 --monitor.memory"
    for number, value in enumerate(("false", "selective", "")):
        assert recipe(f"{flags} --activation_checkpointing {value} --output_dir run-{number}") == 0
    none, selective, full = map(float, re.findall(r"activations +([\d.]+) MB", said()))
    assert none > selective > full and "activation checkpointing (selective)" in said()


def test_another_value_is_refused():
    model = network()
    with pytest.raises(UsageError, match="must be true or false or selective, not 'some'"):
        TrainConfig(activation_checkpointing="some")
    with pytest.raises(UsageError, match="must be true or false or selective, not 'some'"):
        Engine(model, torch.optim.SGD(model.parameters()), activation_checkpointing="some")


@pytest.mark.parametrize(
    ("config", "tensor"),
    [
        pytest.param("cpu_fsdp", 1, marks=pytest.mark.matrix),
        pytest.param("cpu_ddp", 1, marks=pytest.mark.soak),
        pytest.param("cpu_ddp", 2, marks=[pytest.mark.soak, TENSOR_PARALLEL]),
    ],
)
def test_on_two_ranks(config, tensor):
    assert finish(start_launcher(config, recomputing.__file__, tensor)).count("equal gradients") == 2
