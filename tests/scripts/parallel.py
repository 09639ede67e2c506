"""Real recipes, one after another in one launch: parallel.py INPUTS OUT CASES [the layout's flags]"""

import json
import math
import os
import runpy
import sys
import time
from pathlib import Path
from unittest.mock import patch

import torch

from tests.recipes.support import save_model, write_lines
from tests.support import ROOT, prose
from toolkit import Hook, RecipeConfig
from toolkit.distributed.pieces import local
from toolkit.distributed.world import World, joined

COMMON = "--max_steps 4 --batch_size 5 --log.every 1 --log.tensorboard false --workers 0 --data.cache_dir @cache"
SGD = "--optim.name sgd --optim.lr 0.1 --optim.args.momentum 0.5"
TEXT = "--data.train @text.jsonl --data.seq_len 31 --data.validation @held.jsonl"
CHATS = "--data.train @chats.jsonl --data.validation @chats.jsonl --eval.max_rows 7"
MIXED = "--data.train.a @text.jsonl --data.train.b @held.jsonl --data.seq_len 31 --data.holdout 0"
CACHE = "--teacher.cache %answers --teacher.top_k 8"
SAMPLING = "--kd.on_policy 0.5 --kd.max_new_tokens 4 --eval.metrics exact_match --generate.max_new_tokens 3"
CASES = {
    "llama": f"pretrain --model.name @llama {TEXT} {SGD} --checkpoint.every 2 --monitor.health --sample.tokens 4",
    "gpt2": f"pretrain --model.name @gpt2 {MIXED} {SGD} --micro_batch_size 1 --sample.tokens 0",
    "gemma3": f"finetune --model.name @gemma3 {CHATS} {SGD} --activation_checkpointing true",
    "gemma2": f"pretrain --model.name @gemma2 {TEXT} {SGD} --sample.tokens 0",
    "gemma4": f"finetune --model.name @gemma4 {CHATS} {SGD} --optim.lr 0.001 --micro_batch_size 1",
    "qwen3": f"pretrain --model.name @qwen3 --model.from_scratch {TEXT} {SGD} --data.streaming --sample.tokens 0",
    "odd-heads": f"finetune --model.name @odd {CHATS} {SGD} --micro_batch_tokens 200 --loss.z_loss 0.01",
    "router": f"finetune --model.name @mixtral {CHATS} {SGD} --micro_batch_size 1",
    "experts": f"finetune --model.name @mixtral {CHATS} {SGD} --model.overrides.router_aux_loss_coef 0",
    "lora": f"finetune --model.name @llama {CHATS} {SGD} --lora.rank 2 --activation_checkpointing selective",
    "frozen-head": f"finetune --model.name @wide {CHATS} {SGD} --lora.rank 2 --checkpoint.best loss --eval.every 2",
    "cached": f"distill --model.name @llama --teacher.name @gemma2 {CACHE} {TEXT} {SGD}",
    "live": f"distill --model.name @llama --teacher.name @qwen3 --kd.hidden_weight 1 {CHATS} {SGD}",
    "on-policy": f"distill --model.name @llama --teacher.name @qwen3 {SAMPLING} {CHATS} {SGD}",
    "unsliced-teacher": f"distill --model.name @llama --teacher.name @gemma2 {TEXT} {SGD}",
    "dpo": f"dpo --model.name @llama --data.train @pairs.jsonl --data.holdout 0 {SGD}",
    "one-row": f"finetune --model.name @llama {CHATS} {SGD} --batch_size 1",
    "auto": f"finetune --model.name @llama {CHATS} {SGD} --micro_batch_size auto --monitor.memory --monitor.speed",
    "rollback": f"finetune --model.name @llama {CHATS} {SGD} --max_steps 6 --checkpoint.every 2 --guard.patience 2",
    "adam": f"finetune --model.name @llama {CHATS} --optim.lr 0.003 --optim.args.eps 1e-3 --checkpoint.every 2",
    "muon": f"finetune --model.name @llama {CHATS} --optim.name muon --optim.lr 0.003 --checkpoint.every 2",
    "bf16": f"finetune --model.name @gemma3 {CHATS} {SGD} --precision bf16",
}
CASES["resumed"] = f"{CASES['adam']} --checkpoint.resume @one/adam/checkpoints/step-00000002"


def make_inputs(folder):
    sizes = {"num_hidden_layers": 5, "intermediate_size": 48, "num_key_value_heads": 2, "noise": 0.05}
    windows = {"head_dim": 8, "sliding_window": 6, "bos_token_id": None}
    kinds = ["sliding_attention", "full_attention"] * 2 + ["full_attention"]
    save_model(folder / "llama", tie_word_embeddings=True, **sizes)
    save_model(folder / "wide", vocab_size=4096, **sizes)  # Its head is a stage by itself.
    save_model(folder / "odd", **sizes | {"hidden_size": 24, "num_attention_heads": 3, "num_key_value_heads": 1})
    save_model(folder / "qwen3", "qwen3", seed=1, head_dim=8, **sizes | {"num_key_value_heads": 4})
    save_model(folder / "gemma2", "gemma2", **sizes, **windows)
    save_model(folder / "gemma3", "gemma3_text", layer_types=kinds, **sizes | {"num_key_value_heads": 1}, **windows)
    per_layer = {"vocab_size_per_layer_input": 259, "hidden_size_per_layer_input": 16, "initializer_range": 0.3}
    save_model(folder / "gemma4", "gemma4_text", layer_types=kinds, **per_layer, **sizes, **windows)
    save_model(folder / "mixtral", "mixtral", num_local_experts=4, router_aux_loss_coef=0.5, **sizes)
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    save_model(folder / "gpt2", "gpt2", num_hidden_layers=4, bos_token_id=256, noise=0.05, **dropout)
    for name, count in (("text", 90), ("held", 11)):
        write_lines(folder / f"{name}.jsonl", [{"text": prose(1 + n * 7 % 11, count + n)} for n in range(count)])
    prompts = [f"{'Answer in few words. ' * (n % 3 > 0)}{prose(1 + n % 4, n)}?" for n in range(23)]
    answers = [f"{prose(1 + n * 5 % 7, -n)}." for n in range(24)]
    write_lines(
        folder / "chats.jsonl", [{"prompt": p, "completion": a} for p, a in zip(prompts, answers[:23], strict=True)]
    )
    pairs = [{"prompt": p, "chosen": answers[n], "rejected": answers[n + 1]} for n, p in enumerate(prompts)]
    write_lines(folder / "pairs.jsonl", pairs)


class Observer(Hook):
    """Notes what hooks see on this rank. In the case `rollback`, the last block gives NaN at steps 3 and 4.

    The rank that $HANGS names stops in step 3.
    """

    def __init__(self, case):
        self.case, self.seen = case, {"losses": [], "gradients": [], "steps": []}

    def on_run_start(self, trainer):
        self.seen["held"] = sum(local(each).numel() for each in trainer.model.parameters())

        def poison(module, args, output):
            return output * math.nan if module.training and trainer.step in (2, 3) else output

        def hang(module, args):
            if trainer.step == 2:
                time.sleep(600)

        if self.case == "rollback":
            trainer.model.model.layers[-1].register_forward_hook(poison)
        if os.environ.get("HANGS") == str(trainer.world.rank):
            for block in trainer.model.model.layers:
                block.register_forward_pre_hook(hang)

    def on_batch_end(self, trainer, batch, loss):
        self.seen["losses"].append([trainer.step + 1, float(loss), trainer.task.weight(batch)])

    def on_gradients(self, trainer):
        gradients = [each.grad for each in trainer.engine.trained.parameter_names() if each.grad is not None]
        self.seen["gradients"].append(math.sqrt(trainer.engine.sum(trainer.engine.squares(gradients))))

    def on_update(self, trainer, step):
        self.seen["steps"].append([step.number, step.kind, step.loss, step.grad_norm])

    on_skip = on_update

    def on_run_end(self, trainer):
        self.seen["data rank"] = trainer.engine.data_rank
        trainer.file(f"seen-{trainer.world.rank}.json").write_text(json.dumps(self.seen))


def run(case, inputs, out, flags=()):
    recipe, *own = CASES[case].split()
    words = [word.replace("@", f"{inputs}/").replace("%", f"{out}/") for word in (*COMMON.split(), *own)]
    path, monitors = str(ROOT / "recipes" / f"{recipe}.py"), RecipeConfig.monitors
    with (
        patch.object(sys, "argv", [path, *words, *map(str, flags), "--output_dir", str(out / case)]),
        patch.object(RecipeConfig, "monitors", lambda self: [*monitors(self), Observer(case)]),
        patch.object(World, "leave", World.barrier),
    ):
        runpy.run_path(path, run_name="__main__")


if __name__ == "__main__":
    inputs, out, cases, *flags = sys.argv[1:]
    torch.set_num_threads(1)
    for case in cases.split(","):
        run(case, Path(inputs), Path(out), flags)
    joined().leave()
