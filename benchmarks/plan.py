"""`toolkit plan` against the peak of live tensor bytes in real steps on a CPU, which torch's profiler gives.

    python -m benchmarks.plan [WORD ...]

It runs the cases whose names have any of the words, or all. It downloads four small models.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import transformers

from tests.planning.measured import planned, write_rows
from tests.support import ROOT, finish, start, start_launcher
from toolkit.distributed.layout import Sizes

SMOL = "--model.name HuggingFaceTB/SmolLM2-135M --batch_size 2"
GPT2 = "--model.name distilbert/distilgpt2 --batch_size 4"
TEACHER = "--teacher.name distilbert/distilgpt2 --student.layers 2 --batch_size 4"
T5 = "--model.name google-t5/t5-small --batch_size 4"
BERT = "--model.name distilbert/distilbert-base-uncased --batch_size 4"
EXPERTS = "--model.name experts --model.from_scratch --model.tokenizer bytes --batch_size 4"
LLAMA = "--model.tokenizer bytes --model.overrides.hidden_size 384 --model.overrides.num_hidden_layers 8 --batch_size 4"
LORA, BF16, RECOMPUTE = "--lora.rank 16", "--precision bf16", "--activation_checkpointing"

CASES = {  # The recipe, its flags, and the Accelerate config of two processes.
    "SmolLM2-135M": ("finetune", SMOL, None),
    "SmolLM2-135M, bf16, accumulating": ("finetune", f"{SMOL} {BF16} --micro_batch_size 1", None),
    "SmolLM2-135M, adamw8bit, recomputing": ("finetune", f"{SMOL} --optim.name adamw8bit {RECOMPUTE}", None),
    "SmolLM2-135M, LoRA": ("finetune", f"{SMOL} {LORA}", None),
    "SmolLM2-135M, LoRA, bf16, selective": ("finetune", f"{SMOL} {LORA} {BF16} {RECOMPUTE} selective", None),
    "SmolLM2-135M, QLoRA, bf16, recomputing": (
        "finetune",
        f"{SMOL} {LORA} {BF16} {RECOMPUTE} --model.quantize nf4",
        None,
    ),
    "SmolLM2-135M, FSDP2, bf16": ("finetune", f"{SMOL} {BF16}", "cpu_fsdp"),
    "SmolLM2-135M, FSDP2, QLoRA, recomputing": (
        "finetune",
        f"{SMOL} {LORA} {RECOMPUTE} --model.quantize nf4",
        "cpu_fsdp",
    ),
    "distilgpt2": ("pretrain", GPT2, None),
    "distilgpt2, DDP, accumulating": ("pretrain", f"{GPT2} --micro_batch_size 1", "cpu_ddp"),
    "distilgpt2, FSDP2, recomputing": ("pretrain", f"{GPT2} {RECOMPUTE}", "cpu_fsdp"),
    "distilgpt2, live teacher": ("distill", TEACHER, None),
    "distilgpt2, sharded teacher, FSDP2": ("distill", TEACHER, "cpu_fsdp"),
    "distilgpt2, cached teacher": ("distill", f"{TEACHER} --teacher.top_k 16 --teacher.cache cache", None),
    "t5-small": ("seq2seq", T5, None),
    "t5-small, Adafactor, bf16": ("seq2seq", f"{T5} {BF16} --optim.name adafactor", None),
    "t5-small, FSDP2": ("seq2seq", T5, "cpu_fsdp"),
    "distilbert": ("classify", BERT, None),
    "distilbert, DDP, recomputing": ("classify", f"{BERT} {RECOMPUTE}", "cpu_ddp"),
    "Qwen3-MoE 27M": ("pretrain", EXPERTS, None),
    "Qwen3-MoE 27M, FSDP2, bf16": ("pretrain", f"{EXPERTS} {BF16}", "cpu_fsdp"),
    "Llama 14M, Muon": ("pretrain", f"{LLAMA} --optim.name muon", None),
    "Llama 14M, tensor parallel": ("pretrain", f"{LLAMA} --parallel.tensor 2", "cpu_ddp"),
    "Llama 14M, FSDP2, recomputing": ("pretrain", f"{LLAMA} {RECOMPUTE} --micro_batch_size 1", "cpu_fsdp"),
}


def compare(recipe: str, flags: str, config: str | None, folder: Path) -> tuple[float, float]:
    sizes = {"hidden_size": 256, "num_hidden_layers": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "head_dim": 64}
    transformers.Qwen3MoeConfig(**sizes, **experts).save_pretrained(folder / "experts")
    flags = flags.replace("name experts", f"name {folder / 'experts'}")
    path, words = ROOT / f"recipes/{recipe}.py", f"{flags} {write_rows(folder, 128, 32)[recipe]}".split()
    command = (ROOT / "tests/planning/measured.py", path, *words)
    process = start_launcher(config, *command, cwd=folder) if config else start(sys.executable, *command, cwd=folder)
    found = json.loads(finish(process, timeout=900).partition("measured:")[2].splitlines()[0])
    return planned(path, words, Sizes(**found["sizes"])).total, found["peak"]


def main(words: list[str]) -> None:
    os.environ["TESTS_FORK"] = "1"  # Each process is forked from one that has imported torch.
    print("| Case | Planned, GB | Measured, GB | Difference |\n|---|---|---|---|")
    for name, case in CASES.items():
        if not words or any(word in name for word in words):
            with tempfile.TemporaryDirectory() as folder:
                plan, peak = compare(*case, Path(folder))
            print(f"| {name} | {plan / 1e9:.3f} | {peak / 1e9:.3f} | {plan / peak - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
