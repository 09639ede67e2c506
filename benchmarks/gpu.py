"""The pretraining recipe beside transformers.Trainer on one GPU in bf16: tokens per second, MFU and peak memory."""

import argparse
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from measure import ROOT, Failed, Finished, run
from ruamel.yaml import YAML

from toolkit.distributed.device import peak_speed
from toolkit.models import ModelConfig, load_model, load_tokenizer
from toolkit.models.flops import flops_per_token

HERE = Path(__file__).parent
SIDES = ("trainer", "toolkit", "trainer-compiled", "toolkit-compiled")
STEPS = {"gpt2-sized": 20, "1b": 8}
WARM = 3  # Steps that are not timed.
GPUS = 8  # The presets are for this many, and one GPU takes its share of a step.
LR = 1e-5  # Low, so that rounding does not drive the sides' losses apart.
AGREEMENT = 0.03
TARGET_RATIO, TARGET_MFU = 1.3, {"1b": 0.45}


@dataclass(frozen=True)
class Job:
    """What every side is given."""

    sizes: dict[str, Any]
    rows: int
    micro_rows: int
    length: int
    steps: int


class Measurement(NamedTuple):
    micro_rows: int
    speed: float
    """Tokens per second."""
    peak_gb: float
    losses: dict[int, float]


def job_of(preset: str, device: str) -> Job:
    settings = YAML(typ="safe").load(ROOT / "recipes/configs" / f"{preset}.yaml")
    sizes, rows = settings["model"]["overrides"], settings["batch_size"] // GPUS
    if device == "cpu":
        small = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 512}
        return Job({**small, "num_attention_heads": 2}, 4, 2, 64, WARM + 2)
    return Job(sizes, rows, settings["micro_batch_size"], settings["data"]["seq_len"], STEPS[preset])


def write_inputs(job: Job, folder: Path, device: torch.device) -> float:
    """The model and the token ids that all sides start from. Returns the FLOPs per token."""
    config = ModelConfig(tokenizer="bytes", overrides=job.sizes)
    tokenizer = load_tokenizer(config)
    with torch.device("meta"):
        architecture = load_model(config, tokenizer, seq_len=job.length).config
    torch.manual_seed(0)
    with device:  # A CPU would take half a minute to draw a billion weights.
        model = transformers.AutoModelForCausalLM.from_config(architecture, dtype=torch.float32)
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")

    # As uneven as words are, so that there is something to learn. With no end token, all is one document.
    words = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
    odds = 1 / np.arange(2, len(words) + 2)
    ids = np.random.default_rng(0).choice(words, job.rows * job.length * (job.steps + 1) + 1, p=odds / odds.sum())
    np.save(folder / "ids.npy", ids.astype(np.uint32))
    return flops_per_token(model, job.length)


def run_side(side: str, job: Job, folder: Path) -> Finished:
    model, data, compiling = folder / "model", folder / "ids.npy", ["--compile"] if "compiled" in side else []
    if side.startswith("trainer"):
        flags = (
            f"--rows {job.rows} --micro_rows {job.micro_rows} --length {job.length} --steps {job.steps} --lr {LR} "
            "--precision bf16"
        )
        return run([HERE / "peers/trainer.py", "--model", model, "--data", data, *flags.split(), *compiling])
    flags = (
        f"--batch_size {job.rows} --micro_batch_size {job.micro_rows} --data.seq_len {job.length} --data.holdout 0 "
        f"--max_steps {job.steps + 1} --optim.lr {LR} --optim.weight_decay 0.01 --schedule.name constant "
        "--schedule.warmup_steps 0 --shuffle false --log.every 1 --precision bf16"
    )
    with tempfile.TemporaryDirectory() as scratch:
        places = ["--model.name", model, "--data.train", data, "--output_dir", Path(scratch, "run")]
        places += ["--data.cache_dir", Path(scratch, "tokens")]
        return run([HERE / "unfinished.py", ROOT / "recipes/pretrain.py", *places, *flags.split(), *compiling])


def measure(side: str, job: Job, folder: Path) -> Measurement:
    try:
        done = run_side(side, job, folder)
    except Failed as failure:
        if "out of memory" not in str(failure).lower() or job.micro_rows == 1:
            raise
        print(f"{side} ran out of memory with {job.micro_rows} rows in a micro-batch.", flush=True)
        return measure(side, replace(job, micro_rows=job.micro_rows // 2), folder)
    seconds = statistics.median(done.step_seconds()[WARM - 1 :])
    return Measurement(job.micro_rows, job.rows * job.length / seconds, done.peak_gb, done.losses)


def verdicts(found: dict[str, Measurement], preset: str, mfu_per_speed: float) -> list[str]:
    """A line for each target that the measured sides can be held against."""
    ours = [each.speed for side, each in found.items() if side.startswith("toolkit")]
    theirs = [each.speed for side, each in found.items() if side.startswith("trainer")]
    if not ours or len(theirs) < 2:
        return ["The targets are judged where the toolkit and both Trainers have been measured."]
    ratio, mfu = max(ours) / max(theirs), max(ours) * mfu_per_speed
    lines = [f"{ratio:.2f} times the faster Trainer; the target is {TARGET_RATIO}: {_met(ratio >= TARGET_RATIO)}."]
    if target := TARGET_MFU.get(preset):
        lines.append(f"{mfu:.1%} MFU; the target is {target:.0%}: {_met(mfu >= target)}.")
    return lines


def _met(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def disagreements(found: dict[str, Measurement]) -> list[str]:
    first, problems = next(iter(found), ""), []
    for side, each in found.items():
        gaps = [abs(each.losses[step] / loss - 1) for step, loss in found[first].losses.items()]
        if not all(gap <= AGREEMENT for gap in gaps):
            problems.append(f"{side} and {first} do different work: losses {each.losses} and {found[first].losses}")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=STEPS)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="Ratios are to the first.")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries this script.")
    args = parser.parse_args()
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]  # Trainer would use all that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = first_gpu if args.device == "cuda" else ""
    if args.device == "cpu":
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
    elif not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no CUDA GPU.")
    transformers.utils.logging.disable_progress_bar()
    device, job = torch.device(args.device), job_of(args.preset, args.device)

    found: dict[str, Measurement] = {}
    problems = []
    with tempfile.TemporaryDirectory() as folder:
        flops = write_inputs(job, Path(folder), device)
        peak, source = peak_speed(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
        torch.cuda.empty_cache()
        print(f"{args.preset}: {job.rows} rows of {job.length} tokens a step, {flops / 1e9:.3g} GFLOP a token.")
        print(f"MFU is relative to {peak / 1e12:.3g} TFLOP/s, from {source}.")
        print("| Side | Micro-batch | Tokens per second | Ratio | MFU | Peak GB | Ratio | Last loss |", flush=True)
        for side in args.sides:
            try:
                found[side] = each = measure(side, job, Path(folder))
            except Failed as failure:  # The other sides are still worth their time.
                print(failure, flush=True)
                problems.append(f"{side} failed.")
                continue
            first = next(iter(found.values()))
            print(
                f"| {side} | {each.micro_rows} | {each.speed:,.0f} | {each.speed / first.speed:.2f} "
                f"| {each.speed * flops / peak:.1%} | {each.peak_gb:.1f} | {each.peak_gb / first.peak_gb:.2f} "
                f"| {each.losses[job.steps]:.4f} |",
                flush=True,
            )
    if problems := problems + disagreements(found):
        sys.exit("\n".join(problems))
    print(*verdicts(found, args.preset, flops / peak), sep="\n")


if __name__ == "__main__":
    main()
