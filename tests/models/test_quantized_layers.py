"""Packed weights and their layers, against bitsandbytes' own."""

import hashlib

import bitsandbytes as bnb
import pytest
import torch
import transformers
from torch import nn

from toolkit.models import quantized_format
from toolkit.models.quantized_layers import as_packed, replace_weights

CPU = torch.device("cpu")


def values(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def quantized(layer):
    packed = quantized_format.pack(as_packed(layer, layer.weight), CPU)
    replace_weights(layer, {"weight": nn.Parameter(packed, requires_grad=False)})
    return layer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(256, 192), (3, 40, 48), (10, 22), (1, 64), (2, 2)])
def test_the_values_are_those_of_bitsandbytes(shape, dtype, monkeypatch):
    monkeypatch.setattr(quantized_format, "_AT_ONCE", 1024)
    weight = values(*shape).to(dtype)
    weight.view(-1)[64:128] = 0
    codes, state = bnb.functional.quantize_4bit(weight.float().flatten(), quant_type="nf4", compress_statistics=True)
    packed = quantized_format.pack(weight, CPU)
    assert len(packed) == quantized_format.packed_size(shape)
    assert packed[: len(codes)].equal(codes.flatten())
    expected = bnb.functional.dequantize_4bit(codes, state).view(shape)
    found = quantized_format.unpack(packed, shape, torch.float32)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)  # The mean of the scales is summed more exactly.
    assert quantized_format.unpack(packed, shape, dtype).equal(found.to(dtype))


def test_an_odd_number_of_values_is_packed_too():
    weight = values(7, 13)
    found = quantized_format.unpack(quantized_format.pack(weight, CPU), weight.shape, torch.float32)
    assert (found - weight).norm() < 0.12 * weight.norm()


def test_the_bytes_never_change():
    """Runs keep no copy of them, so a library that rounded otherwise would change the base under their adapters."""
    weight = (
        (torch.arange(512 * 320) ** 2 % 10_007 - 5003).view(512, 320) * (torch.arange(512)[:, None] % 37 + 1) / 2**20
    )
    packed = quantized_format.pack(weight, CPU)
    assert hashlib.sha256(packed.numpy().data).hexdigest()[:16] == "2e1fd2d2130ab578"


@pytest.mark.parametrize("kind", ["linear", "conv1d"])
def test_outputs_and_gradients_equal_those_of_its_layer(kind):
    matrix, bias = values(48, 128), values(48, seed=1)
    theirs = bnb.nn.Linear4bit(128, 48, compute_dtype=torch.float32, quant_type="nf4")
    theirs.load_state_dict({"weight": matrix, "bias": bias})
    theirs.to("cpu")
    ours = nn.Linear(128, 48) if kind == "linear" else transformers.Conv1D(48, 128)
    ours.load_state_dict({"weight": matrix if kind == "linear" else matrix.T, "bias": bias})
    shape, results = ours.weight.shape, []
    for layer in (quantized(ours), theirs):
        x = values(2, 5, 128, seed=2).requires_grad_()
        output = layer(x)
        output.backward(values(2, 5, 48, seed=3))
        results.append((output, x.grad, layer.bias.grad))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4)
    assert ours.weight.shape == shape
    torch.testing.assert_close(x @ as_packed(ours, ours.weight).T + bias, output, rtol=1e-5, atol=1e-4)


def test_a_cast_of_the_model_leaves_the_bytes_alone():
    layer = quantized(nn.Linear(64, 64))
    before = layer.weight_nf4.clone()
    assert layer.bfloat16().half().float().weight_nf4.equal(before)


def test_the_compiler_keeps_no_unpacked_weight_for_backward():
    layer, kept = quantized(nn.Linear(128, 96)), []
    compiled = torch.compile(lambda x: layer(x).sin(), backend="aot_eager", fullgraph=True)
    x, y = values(3, 128).requires_grad_(), values(3, 128).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        output = compiled(x)
    assert {(each.dtype, each.numel()) for each in kept} == {
        (torch.uint8, len(layer.weight_nf4)),
        (torch.float32, output.numel()),
    }
    output.sum().backward()
    layer(y).sin().sum().backward()
    torch.testing.assert_close(x.grad, y.grad)
