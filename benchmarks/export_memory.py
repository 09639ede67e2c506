"""Peak anonymous memory of an export, as a share of the model: python benchmarks/export_memory.py FOLDER [CASE...]

FOLDER gets a model of about 1.5 GB in fp32 and a checkpoint of each kind, and needs 12 GB. Linux only.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import peft  # noqa: F401  Imported now, so that it does not count.
import torch
import transformers

from toolkit import TrainConfig, Trainer
from toolkit.cli import main as toolkit
from toolkit.models import Export, LoraConfig, ModelConfig, add_lora, load_model, load_tokenizer

CASES = ("full", "experts", "merged", "adapter", "plain")
BYTES = ModelConfig(tokenizer="bytes")


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(action):
    """How far anonymous memory rose, sampled every millisecond, and the CPU's seconds."""
    start, began, done = anonymous_bytes(), time.process_time(), threading.Event()
    peak = start

    def sample():
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, anonymous_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        action()
    finally:
        done.set()
        sampler.join()
    return {"added": peak - start, "seconds": time.process_time() - began}


def build(folder, case, width, layers):
    """The model to train. A LoRA base is stored in bf16, as most are."""
    if case == "plain":
        return torch.nn.Sequential(*(torch.nn.Linear(4 * width, 4 * width) for _ in range(layers)))
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"vocab_size": 32 * width, "tie_word_embeddings": True}
    if case == "experts":
        config = transformers.MixtralConfig(intermediate_size=width // 2, num_local_experts=8, **sizes)
    else:
        config = transformers.LlamaConfig(intermediate_size=4 * width, **sizes)
    if case in ("full", "experts"):
        return transformers.AutoModelForCausalLM.from_config(config)
    base = ModelConfig(name=str(folder / "base"))
    if not Path(base.name).exists():
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(base.name)
    model = load_model(base, load_tokenizer(BYTES), TrainConfig(precision="bf16"), frozen=True)
    add_lora(model, LoraConfig(rank=8, export=case), base)
    return model


def prepare(folder, case, width, layers):
    """A run that has stopped after one step. Returns its model's size in fp32."""
    model = build(folder, case, width, layers)
    last = [parameter for parameter in model.parameters() if parameter.requires_grad][-1]
    settings = {"max_steps": 2, "stop_after": 1, "batch_size": 1, "output_dir": str(folder / case), "optim.name": "sgd"}
    config = TrainConfig.from_dict(settings | {"log.tensorboard": False, "checkpoint.background": False})
    Trainer(model, lambda *_: last.sum(), [0, 1], config, optimizer=None, hooks=[Export()]).fit()
    return 4 * sum(parameter.numel() for parameter in model.parameters())


def export(folder, case, dtype):
    shutil.rmtree(folder / "export", ignore_errors=True)
    flags = ["--export.dtype", dtype] if dtype != "fp32" else []
    checkpoint = folder / case / "checkpoints/step-00000001"
    return measured(lambda: toolkit(["export", str(checkpoint), str(folder / "export"), *flags]))


def read_back(folder, case, width, layers):
    """Into a model that is in memory already."""
    model = build(folder, case, width, layers)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return measured(lambda: Export().load_export(model, folder / "export"))


def in_new_process(*arguments):
    command = [sys.executable, __file__, *sys.argv[1:], "--step", *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.step:
        step, case = args.step
        if step == "export":
            result = export(args.folder, case, args.dtype)
        else:
            result = (prepare if step == "prepare" else read_back)(args.folder, case, args.width, args.layers)
        print(json.dumps(result))
        return
    for case in args.cases:
        size = in_new_process("prepare", case)
        for step in ("export", "read"):
            result = in_new_process(step, case)
            print(json.dumps({"case": case, "step": step, "model": size, "share": result["added"] / size, **result}))


if __name__ == "__main__":
    main()
