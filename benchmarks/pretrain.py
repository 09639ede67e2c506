"""recipes/pretrain.py against transformers.Trainer: the same weights, rows, optimizer, precision and threads."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measure import ROOT, run, spread

SHAPES = {  # hidden size, layers, vocabulary, rows, tokens per row
    "large-vocabulary": (384, 6, 49152, 4, 512),
    "small-vocabulary": (256, 4, 4096, 8, 256),
    "gpt2-sized": (768, 12, 49152, 32, 1024),  # For a GPU.
}
LR, DECAY, WARM = 1e-3, 0.01, 3


def prepare(folder: Path, shape: str, text: str | None) -> None:
    """One model folder and one file of token ids, for both sides."""
    import numpy as np

    from toolkit.data.demo import python_text
    from toolkit.models import ModelConfig, load_model, load_tokenizer

    hidden, layers, vocabulary, *_ = SHAPES[shape]
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": hidden // 64}
    config = ModelConfig(tokenizer="bytes", overrides={**sizes, "vocab_size": vocabulary})
    tokenizer = load_tokenizer(config)
    load_model(config, tokenizer).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    content = Path(text).read_bytes() if text else "".join(python_text().texts).encode()
    np.save(folder / "ids.npy", np.frombuffer(content, np.uint8).astype(np.uint16))


def peer(folder: Path, shape: str, precision: str, steps: int, compiled: bool) -> None:
    import numpy as np
    import torch
    import transformers

    *_, rows, length = SHAPES[shape]
    ids = torch.from_numpy(np.load(folder / "ids.npy").astype(np.int64)).unfold(0, length + 1, length)
    data = [{"input_ids": row[:-1], "labels": row[:-1], "shift_labels": row[1:]} for row in ids[: rows * steps]]
    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *args: Any, **kwargs: Any) -> None:
            times.append(time.perf_counter())

    arguments = transformers.TrainingArguments(
        output_dir=str(folder / "peer"),
        max_steps=steps,
        per_device_train_batch_size=rows,
        learning_rate=LR,
        weight_decay=DECAY,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=precision == "bf16",
        use_cpu=not torch.cuda.is_available(),
        torch_compile=compiled,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Clock()])
    trainer.train()
    speed = rows * length / statistics.median(np.diff(times[:steps])[WARM - 1 :])
    on_gpu = {"gb": torch.cuda.max_memory_reserved() / 1e9} if torch.cuda.is_available() else {}
    print(json.dumps({"speed": speed, **on_gpu, "loss": trainer.state.log_history[steps - 1]["loss"]}))


def ours(folder: Path, shape: str, precision: str, steps: int, extra: list[str]) -> tuple[dict[str, float], float]:
    *_, rows, length = SHAPES[shape]
    with tempfile.TemporaryDirectory() as output:
        flags = (
            f"--model.name {folder}/model --data.train {folder}/ids.npy --data.holdout 0 --data.seq_len {length} "
            f"--data.cache_dir {folder}/cache --batch_size {rows} --max_steps {steps} --shuffle false --log.every 1 "
            f"--optim.lr {LR} --optim.weight_decay {DECAY} --schedule.name constant --schedule.warmup_steps 0 "
            f"--precision {precision} --sample.tokens 0 --output_dir {output}"
        )
        on_gpu = shutil.which("nvidia-smi") is not None
        peak = run([ROOT / "recipes/pretrain.py", *flags.split(), *extra, "--monitor.speed", on_gpu]).peak_gb
        records = [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]
    speed = statistics.median(record["speed/tokens_per_second"] for record in records[WARM:])
    return {"speed": speed, "loss": records[-1]["train/loss"]}, records[-1].get("memory/peak_gb", peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="A text file, read as bytes. Default: text that comes with Python.")
    parser.add_argument("--shape", choices=SHAPES, default="large-vocabulary")
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compiled", action="store_true", help="Also run both sides compiled.")
    parser.add_argument("--tuned", action="store_true", help="Also run the peer with the toolkit's allocator settings.")
    parser.add_argument("--role", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role:
        role, folder = args.role[0], Path(args.role[1])
        if role == "prepare":
            return prepare(folder, args.shape, args.text)
        return peer(folder, args.shape, args.precision, args.steps, compiled=role == "compiled")

    def theirs(role: str, **environment: str) -> tuple[dict[str, float], float]:
        done = run([__file__, *sys.argv[1:], "--role", role, folder], **environment)
        figures = json.loads(next(line for line in done.output.splitlines() if line.startswith('{"speed')))
        return figures, figures.get("gb", done.peak_gb)

    sides = {
        "transformers.Trainer": lambda: theirs("eager"),
        "toolkit": lambda: ours(folder, args.shape, args.precision, args.steps, []),
    }
    if args.compiled:
        sides["transformers.Trainer, compiled"] = lambda: theirs("compiled")
        sides["toolkit, compiled"] = lambda: ours(folder, args.shape, args.precision, args.steps, ["--compile"])
    if args.tuned:
        tuning = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
        sides["transformers.Trainer, tuned allocator"] = lambda: theirs("eager", **tuning)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run([__file__, *sys.argv[1:], "--role", "prepare", folder])  # Here it would count in every child's peak.
        rounds = [{side: measure() for side, measure in sides.items()} for _ in range(args.rounds)]
    print(f"{args.shape}, {args.precision}: median (lowest to highest) of {args.rounds} rounds")
    for side in sides:
        pairs = [(each[side], each["transformers.Trainer"]) for each in rounds]
        print(f"{side}: loss {pairs[0][0][0]['loss']:.4f} at step {args.steps}")
        print(f"  tokens/s {spread([own[0]['speed'] for own, _ in pairs], 0)}", end=", ")
        print(f"ratio {spread([own[0]['speed'] / other[0]['speed'] for own, other in pairs])}")
        print(f"  peak GB  {spread([own[1] for own, _ in pairs])}", end=", ")
        print(f"ratio {spread([own[1] / other[1] for own, other in pairs])}")
    return None


if __name__ == "__main__":
    main()
