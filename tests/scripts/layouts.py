"""Several short runs under one launch, for comparison with one process: layouts.py OUT TENSOR [REFERENCE]"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_model
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from tests.support import Tagging, network, prose, rows, trainer
from toolkit import Hook, TrainConfig, Trainer
from toolkit.data import Corpus, DataConfig, collate_rows
from toolkit.data.rows import make_row
from toolkit.distributed.pieces import local
from toolkit.hooks import SampleConfig, Samples
from toolkit.metrics import Accuracy
from toolkit.models import Export, ModelConfig, load_model, load_tokenizer
from toolkit.tasks import CausalLM

SGD = {"name": "sgd", "lr": 0.3, "max_grad_norm": 1.0, "args": {"momentum": 0.5}}


def ragged(count, seed):
    rng = np.random.default_rng(seed)
    made = [make_row(rng.integers(9, size=rng.integers(6, 20)), rng.integers(1, 5, size=2)) for _ in range(count)]
    for row in made[3::5]:
        row["targets"][:] = -100
    return made


def language_model(out, name, tensor=1, data=None, hooks=(), **settings):
    """A tied Qwen3, whose query norms are whole parameters that see only one rank's heads."""
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "head_dim": 8,
        "tie_word_embeddings": True,
    }
    shape = out / f"shape-{name}-{torch.distributed.get_rank() if torch.distributed.is_initialized() else 0}"
    architecture = transformers.Qwen3Config(**sizes, num_attention_heads=4, num_key_value_heads=2)
    architecture.save_pretrained(shape)
    base = {
        "max_steps": 10,
        "batch_size": 5,
        "micro_batch_size": 1,
        "optim": SGD,
        "log.every": 1,
        "log.tensorboard": False,
    }
    config = TrainConfig.from_dict(
        {**base, "checkpoint.every": 5, "output_dir": out / name, "parallel.tensor": tensor, **settings}
    )
    chosen = ModelConfig(str(shape), from_scratch=True, tokenizer="bytes")
    tokenizer = load_tokenizer(chosen)
    if name.startswith("stream"):  # Its ranks read their pieces from files. In the other deferred runs they draw them.
        architecture.vocab_size = len(tokenizer)
        torch.manual_seed(0)
        save_model(transformers.Qwen3ForCausalLM(architecture), shape / "model.safetensors")
        architecture.save_pretrained(shape), tokenizer.save_pretrained(shape)
        chosen = ModelConfig(str(shape))
    model = load_model(chosen, tokenizer, config, deferred=name != "sgd")
    loaded = not any(parameter.is_meta for parameter in model.parameters())
    data = data(tokenizer) if data else ragged(21, 0)  # Each epoch ends with one row: fewer than there are ranks.
    evals = {"one": ragged(1, 1), "seven": ragged(7, 2)}
    hooks = [Export(tokenizer), *(hook(tokenizer) for hook in hooks)]
    ours = Trainer(
        model, CausalLM(), data, config, collate=collate_rows, evals=evals, metrics=[Accuracy()], hooks=hooks
    )
    last = ours.fit()
    held = sum(local(parameter).numel() for parameter in model.parameters()) / model.num_parameters()
    units = sum(isinstance(module, torch.distributed.fsdp.FSDPModule) for module in model.modules())
    return {"last": last, "held": held, "loaded": loaded, "units": units}


class KnownGradients(Hook):
    """Muon works in bf16 and magnifies rounding, so it is compared on gradients that are exactly the same."""

    def on_gradients(self, trainer):
        generator = torch.Generator().manual_seed(trainer.step)
        for parameter in trainer.model.parameters():
            whole = torch.randn(parameter.shape, generator=generator)
            if isinstance(parameter, DTensor):
                whole = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.grad = whole


def stream(out):
    def make(tokenizer):
        return (
            Corpus(DataConfig(train=str(out.parent / "prose.txt"), streaming=True, seq_len=16, holdout=0))
            .prepare(tokenizer)
            .train
        )

    return make


def plain_module(out):
    """Unused parameters, a NaN that only the first rank sees, and the count of DDP's synchronisations."""

    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = network(), nn.Linear(2, 2)

        def forward(self, x):
            return self.used(x)

    class Poison(Hook):
        def on_batch_start(self, trainer, batch):
            return {**batch, "x": batch["x"] * math.nan} if 5 in batch["index"] else None

    settings = {
        "max_steps": 4,
        "batch_size": 5,
        "micro_batch_size": 1,
        "shuffle": False,
        "optim": SGD,
        "output_dir": out / "plain",
    }
    ours, syncs = trainer(settings, Branches(), Tagging(), rows(), hooks=[Poison()]), []
    if isinstance(ours.engine._wrapped, nn.parallel.DistributedDataParallel):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        ours.engine._wrapped.register_comm_hook(
            None, lambda state, bucket: (syncs.append(1), allreduce_hook(None, bucket))[1]
        )
    return {"updated": [step.updated for step in ours.steps()], "syncs": len(syncs)}


def run_all(out, tensor=1, reference=None):
    from toolkit.distributed.world import join

    world = join()
    world.on_main(lambda: (out.parent / "prose.txt").exists() or (out.parent / "prose.txt").write_text(prose(50)))
    report = language_model(
        out, "sgd", tensor, hooks=[lambda tokenizer: Samples(tokenizer, SampleConfig("\x01", 6, 0))]
    )
    language_model(
        out,
        "muon",
        tensor,
        max_steps=3,
        optim={"name": "muon", "lr": 0.01, "max_grad_norm": 0},
        hooks=[lambda _: KnownGradients()],
    )
    language_model(out, "stream", tensor, stream(out), max_steps=None, epochs=1, **{"checkpoint.every": 2})
    adam = {"optim": {"lr": 0.01, "args": {"eps": 1e-4}}}
    language_model(
        out,
        "adam",
        tensor,
        **adam,
        **({"checkpoint.resume": reference / "adam/checkpoints/step-00000005"} if reference else {}),
    )
    if tensor == 1:
        report |= plain_module(out)
    (out / f"report-{world.rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    from toolkit.recipe import reporting

    with reporting():
        run_all(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
