"""Runs that sample, score a reference, distil and use a plain module, for any launcher: OUT TENSOR_SIZE."""

import sys
from pathlib import Path

import numpy as np

from tests.recipes.support import tokenizer
from tests.support import trainer
from tests.tasks.plain import Plain
from tests.tasks.test_causal_lm import build
from toolkit import ExtraModule, Row, StepContext, record
from toolkit.data import answer_row, collate_rows
from toolkit.data.rows import make_row
from toolkit.hooks import SampleConfig, Samples
from toolkit.metrics import Accuracy, Perplexity
from toolkit.models import Export, sample
from toolkit.tasks import CausalLM, Distillation

PROMPTS = [list(range(20, 20 + length)) for length in (1, 9, 3, 2, 6, 4)]


class Policy(CausalLM):
    def __init__(self, reference):
        super().__init__()
        self.reference = reference

    def extra_modules(self):
        return {"reference": ExtraModule(self.reference, trained=False)}

    def prepare_step(self, context, rows):
        options = {"max_new_tokens": 6, "stop": range(20), "batch_size": 3}
        ours = sample(context, rows, count=2, **options)
        theirs = sample(context, rows, module=self.reference, **options)
        return [
            Row(row.place, answer_row(each.prompt, each.tokens, advantage=sum(each.tokens) % 5 - 2.0))
            for row, own, other in zip(rows, ours, theirs, strict=True)
            for each in own + other
        ]

    def loss(self, model, batch):
        record("ids", batch["targets"].clamp(min=0).sum(), reduce="sum")
        ours = self.log_probs(model, batch)
        theirs = StepContext.current().run(self.reference, lambda reference: self.log_probs(reference, batch))
        total = (0.1 * (ours - theirs).square() - batch["advantage"][:, None] * ours).sum()
        return total / max(1, self.weight(batch))


class Unchanged(CausalLM):
    def loss(self, model, batch):
        return -self.log_probs(model, batch).sum() / max(1, self.weight(batch))


def run_all(out, tensor=1, plain=True):
    def run(name, model, task, data, batch_size=3, **options):
        settings = {"max_steps": 2, "batch_size": batch_size, "micro_batch_size": 2, "parallel.tensor": tensor}
        settings |= {"optim": {"name": "sgd", "lr": 0.1, "max_grad_norm": 0}, "output_dir": str(out / name)}
        trainer(settings, model, task, data, collate=collate_rows, **options).fit()

    rng = np.random.default_rng(0)
    packed = [make_row(rng.integers(97, size=size), np.array([size // 3])) for size in (5, 17, 9, 4, 12, 30)]
    run("policy", build("llama"), Policy(build("gemma2")), PROMPTS)
    run("one-prompt", build("llama"), Policy(build("gemma2")), PROMPTS, batch_size=1)
    run("distilled", build("llama"), Distillation(Unchanged(), build("gemma2")), packed, evals=packed[:3])
    if plain:
        run("plain-policy", Plain(), Policy(Plain(seed=1)), PROMPTS)
        hooks = [Samples(tokenizer(), SampleConfig(prompts="a", tokens=9)), Export(tokenizer())]
        run("plain", Plain(259), CausalLM(), packed, evals=packed[:3], metrics=[Perplexity(), Accuracy()], hooks=hooks)


if __name__ == "__main__":
    run_all(Path(sys.argv[1]), tensor=int(sys.argv[2]), plain=sys.argv[2] == "1")
