"""What each way to save memory saves, and what it costs in loss and time: fine-tuning SmolLM2-135M on GSM8K."""

import argparse
import json
import re
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import measure

from toolkit import Run

MODEL = "HuggingFaceTB/SmolLM2-135M"
PLAIN = "plain"
VARIANTS = {
    PLAIN: "",
    "adamw8bit": "--optim.name adamw8bit",
    "selective": "--activation_checkpointing selective",
    "recomputed": "--activation_checkpointing true",
    "lora": "--lora.rank 16 --optim.lr 3e-4",
    "qlora": "--lora.rank 16 --optim.lr 3e-4 --model.quantize nf4",
}
PARTS = ("parameters", "gradients", "optimizer state", "activations")


class Result(NamedTuple):
    megabytes: list[float]
    """Of each of `PARTS`."""
    loss: float
    """On the held-out rows, at the end."""
    step_seconds: list[float]


def write_rows(source: Path, folder: Path, held_out: int) -> None:
    rows = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()]
    lines = [json.dumps({"prompt": row["question"], "completion": row["answer"]}) + "\n" for row in rows]
    (folder / "validation.jsonl").write_text("".join(lines[:held_out]), encoding="utf-8")
    (folder / "train.jsonl").write_text("".join(lines[held_out:]), encoding="utf-8")


def train(name: str, folder: Path, common: str) -> Result:
    data = ["--data.train", folder / "train.jsonl", "--data.validation", folder / "validation.jsonl"]
    flags = f"{common} {VARIANTS[name]}".split()
    finished = measure.run([measure.ROOT / "recipes/finetune.py", *data, "--output_dir", folder / name, *flags])
    sizes = (re.findall(rf"^  {part} +([\d,.]+) MB", finished.output, re.MULTILINE)[0] for part in PARTS)
    loss = Run(folder / name).metrics["eval/validation/loss"].dropna().iloc[-1]
    # The memory report follows the first step, and so falls into the first interval.
    return Result([float(size.replace(",", "")) for size in sizes], loss, finished.step_seconds()[1:])


def row(name: str, result: Result, plain: Result) -> str:
    sizes = (f"{own:,.0f} ({own / theirs:.2f})" for own, theirs in zip(result.megabytes, plain.megabytes, strict=True))
    ratios = [own / theirs for own, theirs in zip(result.step_seconds, plain.step_seconds, strict=True)]
    time = f"{statistics.median(result.step_seconds):.2f} ({statistics.median(ratios):.2f})"
    return f"| {name} | {' | '.join(sizes)} | {result.loss:.4f} ({result.loss / plain.loss:.3f}) | {time} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds gsm8k.jsonl.")
    parser.add_argument("--only", nargs="+", choices=list(VARIANTS)[1:], help="Beside the plain run.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch_size", type=int, default=2)
    parser.add_argument("--held_out", type=int, default=30, help="Rows that the loss is measured on.")
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    common = (
        f"--model.name {args.model} --data.chat_template plain --max_steps {args.steps} --batch_size {args.batch_size} "
        f"--precision {args.precision} --optim.lr 1e-4 --log.every 1 --log.tensorboard false --monitor.memory "
        "--sample.tokens 0 --workers 0 --guard.rollbacks 0"
    )
    print("Megabytes, held-out loss and the median step's seconds; in brackets, the ratio to the plain run.\n")
    print(f"| Run | {' | '.join(part.capitalize() for part in PARTS)} | Loss | Step |")
    print("|---" * (len(PARTS) + 3) + "|")
    results = {}
    for name in [PLAIN, *(args.only or list(VARIANTS)[1:])]:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(args.data / "gsm8k.jsonl", Path(folder), args.held_out)
            results[name] = train(name, Path(folder), common)
        print(row(name, results[name], results[PLAIN]), flush=True)


if __name__ == "__main__":
    main()
