"""A CPU kernel behind torch's CUDA flash operator, with that one's rules, so that the GPU's branch can run here."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch

from toolkit.models.lm import attention, packing, prefix_checks


def dense(query, key, value, borders, also, dropout, scale, left, seed):
    generator, outputs = torch.Generator().manual_seed(seed), []
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    for (first, last), (start, end) in zip(pairwise(borders.tolist()), pairwise(also.tolist()), strict=True):
        scores = torch.einsum("qhd,khd->hqk", query[first:last], key[start:end]) * scale
        behind = torch.arange(end - (last - first), end)[:, None] - torch.arange(start, end)  # The ends are aligned.
        weights = scores.masked_fill((behind < 0) | ((behind > left) & (left >= 0)), -torch.inf).softmax(-1)
        weights = weights * (torch.rand(weights.shape, generator=generator) >= dropout) / (1 - dropout)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, value[start:end]))
    return torch.cat(outputs).contiguous()


@contextmanager
def flash_on_the_cpu(takes_dropout=True, window_error=0):
    """Yields the (dropout, left window, key heads) of each forward call."""
    calls = []

    def forward(query, key, value, borders, also, longest, of_keys, dropout, causal, debug, **more):
        if query.dtype == torch.float32 or query.shape[2] % 8 or not query.shape[2] == key.shape[2] == value.shape[2]:
            raise RuntimeError("flash attention takes half precision, and one head size that is a multiple of 8")
        assert causal and more["window_size_right"] == 0 and all(each.stride(2) == 1 for each in (query, key, value))
        assert borders.dtype == torch.int32 and borders[-1] == len(query) and longest >= borders.diff().max()
        assert also.dtype == torch.int32 and also[-1] == len(key) and of_keys >= also.diff().max()
        left = more["window_size_left"]
        calls.append((dropout, left, key.shape[1]))
        seed = int(torch.randint(2**31, ())) if dropout else 0
        inputs = (each.float() for each in (query, key, value))
        with torch.autocast("cpu", enabled=False):
            output = dense(*inputs, borders, also, dropout, more["scale"], left + window_error * (left >= 0), seed)
        state, unused = torch.tensor([seed, 0], dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
        return output.to(query.dtype), torch.zeros(query.shape[1], len(query)), state, unused, query.new_empty(0)

    def backward(gradient, query, key, value, out, lse, borders, also, _, __, dropout, causal, state, unused, **more):
        if dropout and not takes_dropout:
            raise RuntimeError("this GPU has no backward pass with dropout")
        left = more["window_size_left"] + window_error * (more["window_size_left"] >= 0)
        # An operator's kernel runs below autograd, which this brings back.
        autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
        with autograd, torch.enable_grad(), torch.autocast("cpu", enabled=False):
            leaves = [each.detach().float().requires_grad_() for each in (query, key, value)]
            output = dense(*leaves, borders, also, dropout, more["scale"], left, state.tolist()[0])
            found = torch.autograd.grad(output, leaves, gradient.float())
        return tuple(each.to(query.dtype).contiguous() for each in found)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(attention, "takes_flash", lambda device: True),
        mock.patch.object(packing, "takes_flash", lambda device: True),
        mock.patch.object(prefix_checks, "takes_flash", lambda device: True),
    ):
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls
