"""Context and pipeline parallel from Python, on two ranks: parallel_limits.py OUT"""

import json
import sys
from pathlib import Path

import torch

from tests.scripts.layouts import ragged
from tests.support import trainer
from tests.tasks.test_causal_lm import build
from toolkit import Engine, Hook, ParallelConfig, UsageError, record
from toolkit.data import collate_rows
from toolkit.distributed.world import join
from toolkit.recipe import reporting
from toolkit.tasks import CausalLM, LossConfig


def make(way, model, loss=None, **options):
    settings = {"max_steps": 2, "micro_batch_size": 1, **({f"parallel.{way}": 2} if way else {})}
    return trainer(settings, model, CausalLM(loss), ragged(8, 0), collate=collate_rows, **options)


def refusal(action):
    try:
        action()
    except UsageError as error:
        return str(error)


class OwnTokens(Hook):
    def on_batch_start(self, trainer, batch):
        return {**batch, "input_ids": batch["input_ids"] + trainer.world.rank}


def with_a_passed_optimizer():
    """The largest difference from DDP in a weight that this stage holds. A group is empty on the first stage."""

    def trained(way):
        model = build("llama")
        norm = model.model.norm.weight
        groups = [{"params": [norm], "lr": 0.5}, {"params": [each for each in model.parameters() if each is not norm]}]
        make(way, model, optimizer=torch.optim.SGD(groups, lr=0.1)).fit()
        return dict(model.named_parameters())

    whole = trained(None)
    return max(float((each - whole[name]).detach().abs().max()) for name, each in trained("pipeline").items())


def tied_copies(world):
    """How far they are apart, after a hook that does something else on each stage."""

    class Noise(Hook):
        def on_gradients(self, trainer):
            for each in trainer.model.parameters():
                if each.grad is not None:
                    each.grad.data.add_(torch.randn_like(each) + world.rank)

    make("pipeline", model := build("llama"), hooks=[Noise()]).fit()
    first, last = world.gather(model.lm_head.weight.detach())
    return float((first - last).abs().max())


def with_a_frozen_stage(world):
    """The difference from DDP in the gradient norm, where a hook freezes the first stage and waits for the others."""

    class Freeze(Hook):
        def on_run_start(self, trainer):
            for name, each in trainer.model.named_parameters():
                each.requires_grad_("layers.1" in name)

        def on_gradients(self, trainer):
            world.barrier()

    def norm(way, frozen_at_once):
        model = build("qwen3")
        for name, each in model.named_parameters():
            each.requires_grad_("layers.1" in name or not frozen_at_once)
        return make(way, model, hooks=[Freeze()]).fit()["train/grad_norm"]

    expected = norm(None, True)
    return max(abs(norm("pipeline", at_once) / expected - 1) for at_once in (True, False))


def recorded(way):
    def note(module, args, output):
        record("largest", output.max(), reduce="max")
        record("total", output.square().sum(), reduce="sum")

    ours = make(way, model := build("llama"))
    for block in model.model.layers:
        block.register_forward_hook(note)
    metrics = ours.fit()
    return [metrics["train/largest"], metrics["train/total"]]


def kinds_of_step(way):
    """The fourth row has no targets."""
    settings = {"max_steps": 5, "batch_size": 1, "shuffle": False, f"parallel.{way}": 2}
    return [
        step.kind for step in trainer(settings, build("llama"), CausalLM(), ragged(8, 0), collate=collate_rows).steps()
    ]


def dropout(world):
    model, masks, draws = build("gpt2", embd_pdrop=0.5), [], []

    class Draw(Hook):
        def on_batch_end(self, trainer, batch, loss):
            draws.append(float(torch.rand(())))

    ours = make("context", model, hooks=[Draw()])
    model.transformer.drop.register_forward_hook(lambda module, args, output: masks.append((output == 0).tolist()))
    ours.fit()
    (masks_0, draws_0), (masks_1, draws_1) = world.gather((masks, draws))
    return {"slices' masks are alike": masks_0 == masks_1, "generators are alike": draws_0 == draws_1 != []}


if __name__ == "__main__":
    with reporting():
        world, staged = join(), ParallelConfig(pipeline=2)
        found = {
            "convolution": refusal(lambda: make("context", build("lfm2"))),
            "unpacked": refusal(lambda: make("pipeline", build("llama"), LossConfig(packed=False))),
            "context's rows": refusal(lambda: make("context", build("llama"), hooks=[OwnTokens()]).fit()),
            "pipeline's rows": refusal(lambda: make("pipeline", build("llama"), hooks=[OwnTokens()]).fit()),
            "a call": refusal(lambda: make("pipeline", build("llama")).model(torch.zeros(1, 3, dtype=torch.long))),
            "a save": refusal(lambda: make("pipeline", build("llama")).model.save_pretrained(sys.argv[1])),
            "a second trainer": refusal(lambda: make(None, make("pipeline", build("llama")).model)),
            "engine": refusal(lambda: Engine(build("llama"), lambda model: None, parallel=staged)),
            "a passed optimizer": with_a_passed_optimizer(),
            "tied copies differ by": tied_copies(world),
            "with a frozen stage": with_a_frozen_stage(world),
            "recorded": [recorded(None), recorded("pipeline")],
            "kinds of step": [kinds_of_step("context"), kinds_of_step("pipeline")],
            **dropout(world),
        }
        Path(sys.argv[1], f"{world.rank}.json").write_text(json.dumps(found))
