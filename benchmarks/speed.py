"""Each workload beside its peers: separate processes that take turns, with the same weights, rows and optimizer."""

import argparse
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import yaml
from measure import ROOT, Finished, figure, run, spread
from pairs import write_pairs

HERE = Path(__file__).parent
WARM = 2  # Steps that are not timed.
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}  # What --tune_allocator sets.
AGREEMENT = {"fp32": 2e-3, "bf16": 3e-2}

Sides = dict[str, Callable[[], Finished]]


@dataclass
class Job:
    """What every side of a workload is given."""

    model: str | Path
    data: Path
    rows: int
    length: int
    steps: int
    lr: float
    precision: str

    def peer(self, script: str, *extra: object, **environment: str) -> Callable[[], Finished]:
        flags = [part for name, value in vars(self).items() for part in (f"--{name}", value)]
        return partial(run, [HERE / "peers" / f"{script}.py", *flags, *extra], **environment)

    def recipe(self, name: str, *extra: object) -> Callable[[], Finished]:
        flags = (
            f"--data.holdout 0 --data.seq_len {self.length} --batch_size {self.rows} --max_steps {self.steps} "
            f"--shuffle false --log.every 1 --optim.lr {self.lr} --optim.weight_decay 0.01 --schedule.name constant "
            f"--schedule.warmup_steps 0 --precision {self.precision} --sample.tokens 0"
        )
        return partial(recipe, name, "--model.name", self.model, "--data.train", self.data, *flags.split(), *extra)


def recipe(name: str, *flags: object) -> Finished:
    with tempfile.TemporaryDirectory() as folder:
        places = ("--output_dir", Path(folder, "run"), "--data.cache_dir", Path(folder, "tokens"))
        return run([ROOT / "recipes" / f"{name}.py", *flags, *places])


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        about = run([HERE / "inputs.py", "--precision", args.precision]).output
        machine, self.precision = (re.findall(rf"(?m)^{label} (.*)", about)[0] for label in ("machine", "precision"))
        self.peak, self.on_cpu = figure(about, "matrix peak"), machine.startswith("cpu")
        print(f"{machine}, {self.precision}: {self.peak / 1e9:,.0f} GFLOP/s in a large matrix product.")
        print(f"Medians of {args.rounds} rounds (lowest to highest). Ratios are to the first side, round by round.")

    def job(self, model: str | Path, data: Path, rows: int, length: int, steps: int, lr: float) -> Job:
        return Job(model, data, rows, length, self.args.steps or (steps if self.on_cpu else 30), lr, self.precision)

    def inputs(self, folder: Path, text: str, *model: object) -> float:
        """Fills `folder`, and returns the model's FLOPs per token."""
        flags = ("--precision", self.precision, "--folder", folder, "--text", self.args.data / text)
        return figure(run([HERE / "inputs.py", *flags, *model]).output, "flops per token")

    def compare(
        self, job: Job, sides: Sides, unit: str, per_step: int, flops: float = 0.0, checks_losses: bool = True
    ) -> None:
        sides = {name: side for name, side in sides.items() if self.on_cpu or "allocator" not in name}
        average = statistics.median if unit == "Tokens" else statistics.fmean  # Examples differ in length.
        rounds: list[dict[str, Finished]] = [{} for _ in range(self.args.rounds)]
        speeds: dict[str, list[float]] = {name: [] for name in sides}
        for each, (name, side) in product(rounds, sides.items()):
            each[name] = done = side()
            reference = figure(done.output, "pairs scored in") if "pairs scored in" in done.output else 0.0
            speeds[name].append(per_step / (average(done.step_seconds()[WARM - 1 :]) + reference / job.steps))
            print(f"  {name}: {speeds[name][-1]:,.2f}, {done.peak_gb:.2f} GB", file=sys.stderr, flush=True)
        peaks = {name: [each[name].peak_gb for each in rounds] for name in sides}
        first, expected = next(iter(sides)), next(iter(rounds[0].values())).losses
        print(f"| Side | {unit} per second | Ratio | Peak GB | Ratio | Loss at step {job.steps} | Of the matrix peak |")
        for name in sides:
            speed, peak = statistics.median(speeds[name]), statistics.median(peaks[name])
            faster, larger = ([a / b for a, b in zip(of[name], of[first], strict=True)] for of in (speeds, peaks))
            cells = [name, f"{speed:,.{2 if speed < 100 else 0}f}", spread(faster), f"{peak:.2f}"]
            cells += [f"{statistics.median(larger):.2f}", f"{rounds[0][name].losses[job.steps]:.4f}"]
            print("|", " | ".join([*cells, f"{speed * flops / self.peak:.0%}" if flops else ""]), "|", flush=True)
        if not checks_losses:
            return
        for name, done in rounds[0].items():
            worst = max(abs(done.losses[step] / loss - 1) for step, loss in expected.items())
            if not worst <= AGREEMENT[self.precision] and "cached" not in name:  # The top K are another objective.
                sys.exit(f"The losses of {name} and {first} differ by up to {worst:.1%}, so they do different work.")

    def _llama(self, folder: Path, hidden: int, layers: int, vocabulary: int, *batch: int) -> tuple[Job, float]:
        rows, length, steps = batch
        flops = self.inputs(folder, "shakespeare.txt", "--llama", hidden, layers, vocabulary, length)
        return self.job(folder / "model", folder / "ids.npy", rows, length, steps, 3e-4), flops

    def pretrain(self, folder: Path, shape: tuple[int, ...], every_side: bool = True) -> None:
        job, flops = self._llama(folder, *shape)
        sides = {"Trainer": job.peer("trainer"), "toolkit": job.recipe("pretrain")}
        if every_side:
            sides["Trainer, tuned allocator"] = job.peer("trainer", **TUNED)
            sides["Trainer, compiled"] = job.peer("trainer", "--compile")
            sides["toolkit, compiled"] = job.recipe("pretrain", "--compile")
        self.compare(job, sides, "Tokens", job.rows * job.length, flops)

    def loop(self, folder: Path) -> None:
        job, flops = self._llama(folder, 256, 4, 4096, 8, 256, 32)
        sides = {"bare loop": job.peer("bare"), "toolkit": job.recipe("pretrain")}
        self.compare(job, sides, "Tokens", job.rows * job.length, flops)

    def finetune(self, folder: Path) -> None:
        job = self.job(self.args.base, self.args.data / "gsm8k.jsonl", 8, 1024, 5, 2e-5)
        sides = {
            f"Trainer, {variant}": job.peer("trainer", "--variant", variant) for variant in ("padded", "flattened")
        }
        sides["SFTTrainer"] = job.peer("trainer", "--variant", "trl")
        sides["Trainer, flattened, tuned allocator"] = job.peer("trainer", "--variant", "flattened", **TUNED)
        self.compare(job, {**sides, "toolkit": job.recipe("finetune")}, "Examples", job.rows)

    def dpo(self, folder: Path, source: str, rank: int = 0, every_side: bool = False) -> None:
        """Every pair is trained on once, so each step bears its share of the reference pass."""
        job = self.job(self.args.instruct, folder / "pairs.jsonl", 4, 1024, 4, 1e-6)
        write_pairs(self.args.data / f"{source}.jsonl", job.data, job.rows * job.steps)
        theirs = partial(job.peer, "dpo", "--lora_rank", rank, "--precompute")
        before_the_export = ("--max_steps", job.steps + 1, "--stop_after", job.steps)  # The peer writes none.
        ours = partial(job.recipe, "dpo", "--lora.rank", rank, *before_the_export)
        sides = {
            "DPOTrainer, a pair a pass, tuned allocator": theirs("--micro_rows", 1, **TUNED),
            "DPOTrainer, a pair a pass, recomputing": theirs("--micro_rows", 1, "--recompute"),
            "toolkit, tuned allocator": ours("--tune_allocator"),
            "toolkit, a pair a pass, recomputing": ours("--micro_batch_size", 1, "--activation_checkpointing"),
        }
        if every_side:
            sides |= {"DPOTrainer": theirs(), "toolkit": ours()}
        # In bf16, rounding moves a difference of two long sums further than these few steps do.
        self.compare(job, sides, "Pairs", job.rows, checks_losses=self.precision == "fp32")

    def distill(self, folder: Path) -> None:
        self.inputs(folder, "wikitext2-valid.txt", "--model", self.args.student)
        job = self.job(folder / "model", folder / "ids.npy", 4, 256, 5, 1e-4)
        _shorten(job.data, job.rows * job.length * job.steps + 1)  # A cache is made for all of the data.
        teacher = ("--teacher.name", self.args.teacher)
        cached = job.recipe("distill", *teacher, "--teacher.top_k", 64, "--teacher.cache", folder / "cache")
        cached()
        sides = {
            "plain loop": job.peer("distillation", "--teacher", self.args.teacher),
            "plain loop, tuned allocator": job.peer("distillation", "--teacher", self.args.teacher, **TUNED),
            "toolkit, live": job.recipe("distill", *teacher),
            "toolkit, live, tuned allocator": job.recipe("distill", *teacher, "--tune_allocator"),
            "toolkit, cached": cached,
        }
        self.compare(job, sides, "Tokens", job.rows * job.length)

    def shakespeare(self, folder: Path) -> None:
        """Each round has another seed. Evaluation follows the last step, so time is scaled up from the steps before."""
        text, preset = self.args.data / "shakespeare.txt", ROOT / "recipes/configs/shakespeare.yaml"
        shares, rows = [], yaml.safe_load(preset.read_bytes())["batch_size"]
        print("| Seed | Side | Seconds | Tokens | Validation loss |")
        for seed in range(self.args.rounds):
            theirs = run([HERE / "peers/nanogpt.py", text, seed])
            ours = recipe("pretrain", "--config", preset, "--data.train", text, "--seed", seed, "--sample.tokens", 0)
            seconds = []
            for name, done, per_step in (("nanoGPT", theirs, 12 * 64), ("toolkit", ours, rows * 64)):
                last = max(done.times)
                seconds.append(statistics.fmean(done.step_seconds()[:-1]) * last)
                loss = figure(done.output, r"validation at step \d+: loss")
                print(f"| {seed} | {name} | {seconds[-1]:.1f} | {last * per_step:,} | {loss:.4f} |", flush=True)
            shares.append(seconds[1] / seconds[0])
        print(f"Share of the time: {spread(shares, 3)}")


def _shorten(path: Path, tokens: int) -> None:
    import numpy as np

    np.save(path, np.load(path)[:tokens])


# Shapes are hidden size, layers, vocabulary, rows, tokens per row, and steps on a CPU.
WORKLOADS: dict[str, Callable[[Bench, Path], None]] = {
    "large-vocabulary": partial(Bench.pretrain, shape=(384, 6, 49152, 4, 512, 6)),
    "small-vocabulary": partial(Bench.pretrain, shape=(256, 4, 4096, 8, 256, 16)),
    "long-rows": partial(Bench.pretrain, shape=(384, 6, 49152, 1, 5120, 3), every_side=False),
    "loop": Bench.loop,
    "finetune": Bench.finetune,
    "dpo-long-prompts": partial(Bench.dpo, source="dialogsum", every_side=True),
    "dpo-long-answers": partial(Bench.dpo, source="gsm8k"),
    "dpo-lora": partial(Bench.dpo, source="dialogsum", rank=16),
    "distill": Bench.distill,
    "shakespeare": Bench.shakespeare,
    "gpt2-sized": partial(Bench.pretrain, shape=(768, 12, 49152, 32, 1024, 3)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder with the files that docs/performance.md lists.")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, help="Default: all, but gpt2-sized only on a GPU.")
    parser.add_argument("--precision", choices=("auto", "bf16", "fp32"), default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help=f"Steps of each run, of which {WARM} are not timed.")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M", help="A model without a chat template.")
    parser.add_argument("--instruct", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A model with one.")
    parser.add_argument("--teacher", default="openai-community/gpt2")
    parser.add_argument("--student", default="distilbert/distilgpt2")
    args = parser.parse_args()
    if args.steps is not None and args.steps <= WARM:
        parser.error(f"--steps must be more than {WARM}.")
    bench = Bench(args)
    for name in args.only or [name for name in WORKLOADS if name != "gpt2-sized" or not bench.on_cpu]:
        print(f"\n{name}")
        with tempfile.TemporaryDirectory() as folder:
            WORKLOADS[name](bench, Path(folder))


if __name__ == "__main__":
    main()
