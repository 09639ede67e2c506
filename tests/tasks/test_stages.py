"""How a model is cut into stages or its rows into slices, and what each layout refuses. All in one process."""

import copy
import itertools
import random

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from tests.support import ROOT, Tagging, network, trainer
from tests.tasks.plain import Plain
from tests.tasks.test_causal_lm import LLAMA, build
from toolkit import Engine, UsageError
from toolkit.distributed import weightless
from toolkit.distributed.cuts import keep_stages, run_stage
from toolkit.distributed.features import WAYS, Feature
from toolkit.evaluation.set_metric import SetMetric
from toolkit.models.lm import attention
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.packing import Packing
from toolkit.models.lm.slice_checks import choose_slices
from toolkit.models.lm.staging import choose_cuts, even_borders
from toolkit.tasks import CausalLM, Distillation
from toolkit.tasks.wrapper import TaskWrapper

CPU = torch.device("cpu")
GEMMA4 = {**LLAMA, "head_dim": 8, "vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 16}
IDS = torch.arange(3, 17)[None]


def cut(model, count):
    return choose_cuts(weightless.on_meta(model), count, CPU)


def own_part(model, cuts, stage):
    keep_stages(part := copy.deepcopy(model), model, cuts, [stage], CPU)
    return part


def loss_of(model):
    return model(input_ids=IDS, use_cache=False).logits.square().mean()


@pytest.mark.parametrize(
    ("kind", "fields", "shared"),
    [
        ("llama", {}, ["model.embed_tokens.weight"]),
        ("qwen3", {}, []),
        ("gpt2", {}, ["transformer.wte.weight"]),
        ("granite", {"embedding_multiplier": 3.0}, []),
        ("gptj", {"rotary_dim": 4}, []),
        ("mixtral", {}, []),
        ("gemma4_text", GEMMA4, None),
    ],
)
def test_the_stages_gradients_add_up_to_the_models(kind, fields, shared):
    model = build(kind, num_hidden_layers=5, **fields)
    cuts = cut(model, 3)
    parts, handed = [own_part(model, cuts, stage) for stage in range(3)], None
    for stage, part in enumerate(parts):
        handed = run_stage(part, cuts, stage, handed, lambda part=part: loss_of(part)).flatten()
    handed.backward()
    loss_of(model).backward()

    held = [dict(part.named_parameters()) for part in parts]
    for name, parameter in model.named_parameters():
        found = sum(own[name].grad for own in held if name in own and own[name].grad is not None)
        torch.testing.assert_close(found, parameter.grad, rtol=1e-4, atol=1e-5 * float(parameter.grad.norm()) + 1e-9)
    if shared is not None:
        assert [name for name, _ in model.named_parameters() if sum(name in own for own in held) > 1] == shared


@pytest.mark.parametrize(("vocabulary", "count"), [(97, 2), (97, 4), (700, 2), (700, 3), (9000, 2)])
def test_stages_take_about_equal_flops_with_the_head(vocabulary, count):
    model = build("llama", num_hidden_layers=9, vocab_size=vocabulary)
    cuts, handed, flops = cut(model, count), None, []
    for stage in range(count):
        with FlopCounterMode(display=False) as counter:
            handed = run_stage(model, cuts, stage, handed, lambda: loss_of(model)).flatten()
        flops.append(counter.get_total_flops())
    block = flops[0] / len(cuts.blocks_of(0))
    assert max(flops) - min(flops) <= block or (not cuts.blocks_of(count - 1) and max(flops) == flops[-1])


def test_the_borders_are_the_most_even_of_all():
    rng = random.Random(0)
    for _ in range(50):
        costs, count = [rng.randint(1, 30) for _ in range(8)], rng.randint(1, 5)

        def squares(borders, costs=costs):
            return sum(sum(costs[start:stop]) ** 2 for start, stop in itertools.pairwise(borders))

        every = ([0, *inner, 8] for inner in itertools.combinations(range(1, 8), count - 1))
        assert squares(even_borders(costs, count)) == min(map(squares, every))


def test_the_copy_of_a_70b_model_takes_megabytes():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128256, **sizes))
    made = weightless.with_made_up_weights(weightless.on_meta(model), CPU)
    assert made.num_parameters() == model.num_parameters() > 70e9
    assert sum(each.untyped_storage().nbytes() for each in made.parameters()) < 100e6


def with_a_skip_connection():
    model, first = build("llama", num_hidden_layers=4), {}
    model.model.layers[0].register_forward_hook(lambda module, args, output: first.update(output=output))
    model.model.layers[3].register_forward_hook(lambda module, args, output: output + first.pop("output", 0))
    model.register_forward_pre_hook(lambda *arguments: first.clear())
    return model


def with_shared_blocks():
    model = build("llama")
    model.model.layers[1].mlp = model.model.layers[0].mlp
    return model


def with_shared_keys():
    kinds = ["sliding_attention", "full_attention"] * 2
    return build("gemma4_text", **GEMMA4, num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds)


@pytest.mark.parametrize(
    ("make", "count", "message"),
    [
        (with_a_skip_connection, 2, "the stages give other logits"),
        (with_shared_keys, 2, "pass on more than hidden states"),
        (with_shared_blocks, 2, "its blocks share weights"),
        (lambda: build("llama"), 4, "2 blocks and a head do not make 4 stages"),
    ],
)
def test_a_model_that_cannot_be_cut_is_refused(make, count, message):
    with pytest.raises(UsageError, match=message):
        cut(make(), count)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("strength", [0.0, 0.02])
def test_slices_find_a_weak_convolution_in_any_precision(precision, strength):
    model = build("llama")
    model.set_attn_implementation(attention.NAME)
    model.model.layers[0].register_forward_hook(lambda module, args, output: output + strength * output.roll(1, 1))
    engine = Engine(model, torch.optim.SGD(model.parameters()), precision=precision)
    assert choose_slices(engine, Decoder(Packing.FLAT))[1] == ("it mixes tokens outside attention" if strength else "")


class OwnLoss(CausalLM):
    def loss(self, model, batch):
        return super().loss(model, batch)


class OwnOptimizer(torch.optim.SGD):
    pass


def parts_for(feature):
    model, rope = build("llama"), {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    return {
        Feature.PLAIN_MODULE: lambda: {"model": Plain()},
        Feature.OTHER_TASK: lambda: {"model": network(), "task": Tagging()},
        Feature.OWN_STEP: lambda: {"task": OwnLoss()},
        Feature.EXTRA_MODULE: lambda: {"task": Distillation(CausalLM(), build("llama"))},
        Feature.ROUTER_LOSS: lambda: {"model": build("mixtral", router_aux_loss_coef=0.1)},
        Feature.LENGTH_DEPENDENT_ROPE: lambda: {"model": build("llama", rope_parameters=rope)},
        Feature.OTHER_OPTIMIZER: lambda: {"model": model, "optimizer": OwnOptimizer(model.parameters())},
        Feature.GENERATING: lambda: {"metrics": [SetMetric()]},
    }.get(feature)


@pytest.mark.parametrize("way", ["context", "pipeline"])
@pytest.mark.parametrize("feature", [each for each in Feature if parts_for(each)], ids=lambda feature: feature.name)
def test_a_trainer_refuses_what_the_table_does_and_nothing_else(feature, way):
    """What passes is stopped by the lack of a second process."""
    parts = {"model": build("llama"), "task": CausalLM()} | parts_for(feature)()
    with pytest.raises(UsageError) as refusal:
        trainer({f"parallel.{way}": 2}, **parts)
    expected = f"does not work with {feature.label}" if way in feature.refused_by else "does not divide the number"
    assert expected in str(refusal.value)


def test_a_wrapper_that_adds_to_the_loss_is_refused_a_pipeline():
    class Penalised(TaskWrapper):
        def loss(self, model, batch):
            return self.task.loss(model, batch)[0] + sum(each.square().sum() for each in model.parameters())

    with pytest.raises(UsageError, match="a loss or a prepare_step of your own"):
        trainer({"parallel.pipeline": 2}, build("llama"), Penalised(CausalLM()))


def test_the_manual_prints_the_table():
    manual = (ROOT / "docs/guides/parallel.md").read_text().replace("`", "").lower()
    for feature in Feature:
        cells = ["no" if way in feature.refused_by else "yes" for way in WAYS]
        assert f"| {feature.label} | {' | '.join(cells)} |".lower() in manual
