"""From the command to the start of step 1, against a script that only loads the model; and the `toolkit` command."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import ROOT, spread

BARE = """
import sys, torch, transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
print("ready", flush=True)
"""
RECIPE = """
import os, runpy, sys
import toolkit
def first_step(*arguments):
    print("ready", flush=True)
    os._exit(0)
toolkit.Trainer._take_step = first_step
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
TOOLKIT = Path(sys.executable).with_name("toolkit")


def seconds_until_ready(code: str, *arguments: object) -> float:
    began, lines = time.perf_counter(), []
    command = [sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        for line in job.stdout or ():
            if line == "ready\n":
                return time.perf_counter() - began
            lines.append(line)
    sys.exit("".join(lines))


def seconds_of(*command: object) -> float:
    began = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path, help="Data for recipes/finetune.py, such as gsm8k.jsonl.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        recipe = ROOT / "recipes/finetune.py", "--model.name", args.model, "--data.train", args.examples
        command, stopped = (*recipe, "--data.cache_dir", Path(folder, "cache"), "--output_dir"), Path(folder, "stopped")
        print(f"A first launch: {seconds_until_ready(RECIPE, *command, Path(folder, 'first')):.1f} s")
        seconds_of(sys.executable, *command, stopped, "--stop_after", 1)
        found: dict[str, list[float]] = {"The bare script": [], "A new run": [], "A resume": []}
        for number in range(args.rounds):
            found["The bare script"].append(seconds_until_ready(BARE, args.model))
            found["A new run"].append(seconds_until_ready(RECIPE, *command, Path(folder, str(number))))
            found["A resume"].append(seconds_until_ready(RECIPE, *command, stopped))
        for name, seconds in found.items():
            ratios = [own / bare for own, bare in zip(seconds, found["The bare script"], strict=True)]
            print(f"{name}: {statistics.median(seconds):.1f} s, {spread(ratios)} of the bare script's")
        for arguments in (["--help"], ["status", stopped]):
            print(f"toolkit {arguments[0]}: {spread([seconds_of(TOOLKIT, *arguments) for _ in range(args.rounds)])} s")


if __name__ == "__main__":
    main()
