"""What a 70B Llama's run on 512 ranks costs each rank in CPU time, with 1,024 open files.

    python benchmarks/ranks.py --ranks 512 --replicas 1
    python benchmarks/ranks.py --ranks 512 --replicas 64

It runs the Trainer on one rank at a time, as tests/scale/simulation.py describes. The pretrained files and the
checkpoints are sparse. No large tensor's values are computed, moved or hashed, so the times are those of planning.
"""

import argparse
import ctypes
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.scale.simulation import Rank, save_sparse, simulate
from toolkit import Task, TrainConfig, Trainer
from toolkit.checkpoint import store, tensor_file
from toolkit.console import log
from toolkit.core import trainer
from toolkit.hooks.speed import Speed
from toolkit.models import ModelConfig, load_model, load_tokenizer, pretrained

SHAPE = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
LARGE = 2**13  # Values.
PHASES = ("load", "step", "log", "evaluation", "save", "resume")


class WithoutValues(TorchDispatchMode):
    """An operation on many real numbers gives a tensor of the right shape, whose memory is never touched."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        kwargs = kwargs or {}
        if operation.is_view:
            return operation(*args, **kwargs)
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_large = any(each.numel() > LARGE and each.is_floating_point() and not each.is_meta for each in given)
        if operation is torch.ops.aten.zeros.default and torch.Size(args[0]).numel() > LARGE:
            return torch.empty(args[0], dtype=kwargs.get("dtype"), device=kwargs.get("device"))
        if not is_large or operation.namespace == "c10d" or "empty" in str(operation):
            return operation(*args, **kwargs)
        if operation._schema.is_mutable:
            return kwargs.get("out", args[0]) if operation._schema.returns else None
        args, kwargs = tree_map_only(torch.Tensor, partial(_like, device="meta"), (args, kwargs))
        device = kwargs.pop("device", None) or "cpu"
        return tree_map_only(torch.Tensor, partial(_like, device=device), operation(*args, **kwargs))


def _like(tensor: torch.Tensor, device: Any) -> torch.Tensor:
    made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return made if made.is_meta or made.numel() > LARGE else made.zero_()


def write_pretrained(layers: int) -> int:
    """In 30 files, as the real one comes. Returns its parameters."""
    config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=layers, vocab_size=128256, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    config.save_pretrained("llama")
    weights = model.state_dict()
    files = {name: f"model-{number * 30 // len(weights)}.safetensors" for number, name in enumerate(weights)}
    for file in set(files.values()):
        own = {name: weights[name] for name in weights if files[name] == file}
        save_sparse(tensor_file.save_file, own, Path("llama", file))
    Path("llama/model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return model.num_parameters()


def program(rank: Rank) -> None:
    settings = {"output_dir": "run", "max_steps": 9, "stop_after": 1, "batch_size": rank.size, "precision": "fp32"}
    settings |= {"eval.every": 1, "log.tensorboard": False, "tune_allocator": False, "workers": 0}
    run = TrainConfig.from_dict(settings | {"checkpoint.background": False, "guard.rollbacks": 0})
    config, data = ModelConfig(name="llama", tokenizer="bytes"), torch.ones(9 * rank.size, 16, dtype=torch.long)
    with WithoutValues():
        with rank.phase("load"):
            model = load_model(config, load_tokenizer(config), run, deferred=True)
            ours = Trainer(model, NextToken(), data, run, evals=data[: rank.size], hooks=[Speed()])
        ours.fit()
    assert ours.updates == ours.step


class NextToken(Task):
    couples_rows = True  # So that the split check, which compares values, is left out.

    def loss(self, model: Any, batch: torch.Tensor) -> torch.Tensor:
        return model(batch, labels=batch, use_cache=False).loss


def leave_values_alone() -> None:
    ctypes.CDLL(None).mallopt(-3, 4 * LARGE)  # M_MMAP_THRESHOLD: a large tensor gets new pages, which read as zeros.
    for name in ("all_gather_into_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single"):
        setattr(dist, name, lambda *arguments, **options: None)
    tensor_file.save_file = partial(save_sparse_if_large, tensor_file.save_file)
    store.sha256 = lambda path: "0" * 64
    pretrained.weights_digest = lambda *arguments, **options: "0" * 12
    trainer.refuse_what_cannot_fit = lambda *arguments: None


def save_sparse_if_large(save_file: Any, values: dict[str, torch.Tensor], path: Path) -> None:
    if path.name.startswith("state-"):
        save_file(values, path)
    else:
        save_sparse(save_file, values, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--only_main", action="store_true", help="Leave out the last rank, which does less.")
    given = parser.parse_args()
    log.setLevel("WARNING")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = folder
        parameters = write_pretrained(given.layers)
        leave_values_alone()
        found = simulate(program, given.ranks, given.replicas, plays_last=not given.only_main)
    print(f"{parameters / 1e9:.1f}B parameters on {given.replicas} x {given.ranks // given.replicas} ranks")
    print(f"{'':16}{'CPU seconds':>12}{'kB received':>13}{'files':>7}{'pieces':>8}")
    for role, (first, resumed) in found.items():
        for phase in PHASES:
            counts = (first if phase == "load" else resumed)[phase]
            figures = f"{counts['seconds']:12.2f}{counts['bytes'] / 1e3:13.1f}{counts['files']:7}{counts['pieces']:8}"
            print(f"{role:5}{phase:11}{figures}")
        seconds, connections = resumed["load"]["seconds"], first["gloo"]["connections"]
        print(f"{role}: {seconds:.2f} s to load at a resume; {connections} gloo connections")


if __name__ == "__main__":
    main()
