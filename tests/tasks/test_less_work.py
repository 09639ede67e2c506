"""Work that a step leaves out, with the same result."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import flat, trainer
from tests.tasks.test_causal_lm import VOCABULARY, build, gradients, prepared, reference
from toolkit import Hook
from toolkit.data import answer_row, collate_rows
from toolkit.data.rows import make_row
from toolkit.models.lm import cpu_attention
from toolkit.tasks import CausalLM


class Calls(TorchDispatchMode):
    """Counts operators by their name and the shape of their first input."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        first = arguments[0] if arguments else None
        self.counts[operator.name(), getattr(first, "shape", None), getattr(first, "dtype", None)] += 1
        return operator(*arguments, **(options or {}))

    def of(self, name):
        return sum(count for (own, _, _), count in self.counts.items() if own == name)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 1e-2)]
)
@pytest.mark.parametrize(("length", "key_heads"), [(256, 4), (301, 2), (513, 1)])
def test_attention_in_blocks_of_keys_equals_the_formula(dtype, tolerance, length, key_heads):
    torch.manual_seed(0)
    inputs = [3 * torch.randn(2, length, heads, 8).transpose(1, 2).to(dtype) for heads in (4, key_heads, key_heads)]
    ours, theirs = (
        [each.to(kind).requires_grad_() for each in map(torch.clone, inputs)] for kind in (dtype, torch.float64)
    )
    query, key, value = (each.repeat_interleave(4 // each.shape[1], dim=1) for each in theirs)
    scores = (0.3 * query @ key.mT).masked_fill(torch.ones(length, length, dtype=torch.bool).triu(1), -torch.inf)
    found, expected, incoming = (
        cpu_attention.attend(*ours, 0.3),
        scores.softmax(-1) @ value,
        torch.randn(2, 4, length, 8),
    )
    for output in (found, expected):
        (output * incoming).sum().backward()
    for own, right in zip(
        (found, *(each.grad for each in ours)), (expected, *(each.grad for each in theirs)), strict=True
    ):
        assert (own - right).norm() < tolerance * right.norm()


def test_its_operator_tells_a_compiler_the_truth():
    inputs = [torch.randn(1, 260, heads, 8).transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]
    torch.library.opcheck(cpu_attention._forward, (*inputs, 0.3), test_utils=("test_schema", "test_faketensor"))
    inputs = [each.detach() for each in inputs]
    output, totals = cpu_attention._forward(*inputs, 0.3)
    torch.library.opcheck(
        cpu_attention._gradients, (output, *inputs, output, totals, 0.3), test_utils="test_faketensor"
    )


@pytest.mark.parametrize(("recompute", "calls"), [(False, 1), (True, 2), ("selective", 1)])
@pytest.mark.parametrize("lengths", [[300, 300], [300, 20, 400]])
def test_a_model_on_long_documents_gives_its_own_loss_and_gradients(lengths, recompute, calls):
    model, rng = build("llama"), np.random.default_rng(0)
    plain, task = copy.deepcopy(model), prepared(model, recompute=recompute)[0]
    texts = [rng.integers(VOCABULARY, size=length) for length in lengths]
    with Calls() as seen:
        loss = task.loss(model, collate_rows([make_row(text, np.array([0])) for text in texts]))[0]
        loss.backward()
    expected = reference(plain, list(map(torch.tensor, texts)))[0]
    expected.backward()
    torch.testing.assert_close((loss, gradients(model)), (expected, gradients(plain)), rtol=1e-4, atol=1e-5)
    if model.device.type == "cpu":
        assert seen.of("toolkit::cpu_attention") == 2 * calls * (len(lengths) - 1)


class Looking(Hook):
    def on_batch_end(self, trainer, batch, loss):
        """It might change a weight."""


def looking_at_a_layer(model):
    model.model.norm.register_forward_pre_hook(lambda module, inputs: None)
    return model


def test_weights_are_cast_once_a_step_unless_a_users_code_runs_between_passes():
    data = [answer_row([1, 2], [3 + number] * 3) for number in range(8)]
    settings = {"precision": "bf16", "micro_batch_size": 1, "max_steps": 2, "optim": {"name": "sgd", "lr": 0.5}}
    casts, weights = [], []
    for model, hooks in ((build("llama"), []), (build("llama"), [Looking()]), (looking_at_a_layer(build("llama")), [])):
        run = trainer(settings, model, CausalLM(), data, collate=collate_rows, hooks=hooks)
        with Calls() as seen:
            run.fit()
        casts.append(seen.counts["aten::_to_copy", model.model.layers[0].mlp.down_proj.weight.shape, torch.float32])
        weights.append(flat(model))
    assert casts == [2 * 2, 2 * 2 * 4, 2 * 2 * 4] and torch.equal(*weights[:2])


def test_a_step_of_one_pass_frees_its_casts_during_backward():
    casts, alive = [], []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            output = operator(*arguments, **(options or {}))
            if operator.name() == "aten::_to_copy" and isinstance(arguments[0], torch.nn.Parameter):
                casts.append(StorageWeakRef(output.untyped_storage()))
            if operator.name() == "aten::embedding_dense_backward":
                alive.append(sum(not each.expired() for each in casts))
            return output

    data = [answer_row([1, 2], [3, 4])] * 4
    run = trainer({"precision": "bf16"}, build("llama"), CausalLM(), data, collate=collate_rows)
    with Casts():
        run.fit()
    assert len(casts) >= 14 and alive == [0]
