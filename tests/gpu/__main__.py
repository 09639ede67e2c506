"""Check the toolkit on a CUDA GPU, in parts that each have a process and a time limit. See docs/guides/gpu.md."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent.parent
TESTS = (
    "readme",
    "attention",
    "losses",
    "pretrained",
    "fp16",
    "experts",
    "compile",
    "nccl",
    "nccl-compile",
    "resume",
    "sampling",
    "distillation",
    "harness",
    "memory",
)
BENCHMARKS = {
    "speed-gpt2": "gpt2-sized",
    "speed-1b": "1b --sides trainer toolkit",
    "speed-1b-compiled": "1b --sides trainer trainer-compiled toolkit-compiled",
}
PARTS = (*TESTS, *BENCHMARKS)
SECONDS = {"cuda": 295, "cpu": 1200}

_DESCRIBE = """
import sys
import accelerate, psutil, pytest, torch, transformers
import toolkit.recipe
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no CUDA GPU. `make test-gpu DEVICE=cpu` tries the check itself on a CPU.")
device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if sys.argv[1] == "cuda" else "A CPU"
versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, transformers, accelerate))
print(f"{device}; Python {sys.version.split()[0]}, {versions}")
"""


class Result(NamedTuple):
    part: str
    is_good: bool
    seconds: float
    details: str

    def __str__(self) -> str:
        return f"{self.part:<18} {'ok' if self.is_good else 'FAILED':<6} {self.seconds:4.0f} s  {self.details}".rstrip()


def environment(device: str) -> dict[str, str]:
    packages = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": packages, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Those that other packages bring only cost time.
    return {**variables, "CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else variables


def command(part: str, device: str, outcomes: Path) -> list[str]:
    if part in BENCHMARKS:
        return [sys.executable, "benchmarks/gpu.py", *BENCHMARKS[part].split(), "--device", device]
    file = f"tests/gpu/test_{part.replace('-', '_')}.py"
    return [sys.executable, "-m", "pytest", file, "--device", device, *reporting(outcomes)]


def reporting(outcomes: Path) -> list[str]:
    """pytest's options, so that tests/gpu/report.py does the printing."""
    plugins = ["-p", "tests.gpu.report", "-p", "no:cacheprovider"]
    return [*plugins, f"--outcomes={outcomes}", "-qq", "--no-summary", "--tb=short"]


def run_part(part: str, arguments: list[str], outcomes: Path, device: str, seconds: float) -> Result:
    began = time.monotonic()
    process = subprocess.Popen(arguments, cwd=ROOT, env=environment(device), start_new_session=True)
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        if process.poll() is None:
            _end(process)
    lines = outcomes.read_text().splitlines() if outcomes.exists() else []
    counts = Counter(line.partition(" ")[0] for line in lines)
    details = [f"{number} {outcome}" for outcome, number in sorted(counts.items())]
    checked_nothing = part not in BENCHMARKS and not counts["passed"] and not counts["failed"]
    if status is None:
        details.append(f"stopped at the limit of {seconds:g} s")
    elif status and not counts["failed"]:
        details.append(f"exit status {status}")
    elif checked_nothing:
        details.append("nothing was checked")
    failures = "".join(f"\n    {line}" for line in lines if line.startswith("failed "))
    is_good = status == 0 and not counts["failed"] and not checked_nothing
    return Result(part, is_good, time.monotonic() - began, ", ".join(details) + failures)


def _end(process: subprocess.Popen[bytes]) -> None:
    """With all that it started, which would keep the GPU's memory from the next part."""
    import psutil  # Only now, so that a Python without it gets the first check's message.

    with contextlib.suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGUSR2)  # A test then prints where it stands.
        time.sleep(1)
        for each in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
                deadline = time.monotonic() + 10
                while each.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.05)
    process.kill()
    process.wait()


def main() -> int:
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Default: all, in this order: {' '.join(PARTS)}.")
    parser.add_argument(
        "--device", choices=SECONDS, default="cuda", help="cpu tries the check itself, at a small size."
    )
    parser.add_argument("--seconds", type=float, help=f"The limit for each part. Default: {SECONDS['cuda']} on a GPU.")
    args = parser.parse_args()
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from: {', '.join(PARTS)}.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the part under way is ended too.

    if subprocess.run([sys.executable, "-c", _DESCRIBE, args.device], env=environment(args.device)).returncode:
        print(f"Nothing was checked, with {sys.executable}. PYTHON=PATH names another Python.", file=sys.stderr)
        return 2
    results = []
    for part in args.parts or PARTS:
        print(f"\n==== {part}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            outcomes, seconds = Path(folder, "outcomes"), args.seconds or SECONDS[args.device]
            results.append(run_part(part, command(part, args.device, outcomes), outcomes, args.device, seconds))
        print(results[-1], flush=True)
    print("\n==== All parts" + (", on a CPU: this shows nothing of a GPU" if args.device == "cpu" else ""))
    print(*results, sep="\n")
    return 0 if all(result.is_good for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
