"""Each workload beside its peers: processes that take one step in turn, with the same weights, rows and optimizer."""

import argparse
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import yaml
from measure import ROOT, Finished, Script, alternate, figure, run, spread
from pairs import write_pairs

HERE = Path(__file__).parent
WARM = 2  # Steps that are not timed.
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}  # What --tune_allocator sets.
AGREEMENT = {"fp32": 2e-3, "bf16": 3e-2}

Sides = dict[str, Callable[[], Script]]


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
    folder: Path

    def peer(self, script: str, *extra: object, **environment: str) -> Callable[[], Script]:
        flags = [part for name, value in vars(self).items() if name != "folder" for part in (f"--{name}", value)]
        return partial(Script, [HERE / "peers" / f"{script}.py", *flags, *extra], **environment)

    def recipe(self, name: str, *extra: object) -> Callable[[], Script]:
        """It stops before the export, since no peer writes one."""
        flags = (
            f"--data.holdout 0 --data.seq_len {self.length} --batch_size {self.rows} "
            f"--max_steps {self.steps + 1} --stop_after {self.steps} "
            f"--shuffle false --log.every 1 --optim.lr {self.lr} --optim.weight_decay 0.01 --schedule.name constant "
            f"--schedule.warmup_steps 0 --precision {self.precision} --sample.tokens 0"
        )
        return partial(
            recipe, self.folder, name, "--model.name", self.model, "--data.train", self.data, *flags.split(), *extra
        )


def recipe(folder: Path, name: str, *flags: object) -> Script:
    own = Path(tempfile.mkdtemp(dir=folder))
    places = ("--output_dir", own / "run", "--data.cache_dir", own / "tokens")
    return Script([ROOT / "recipes" / f"{name}.py", *flags, *places])


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        about = run([HERE / "inputs.py", "--precision", args.precision]).output
        machine, self.precision = (re.findall(rf"(?m)^{label} (.*)", about)[0] for label in ("machine", "precision"))
        self.peak, self.on_cpu = figure(about, "matrix peak"), machine.startswith("cpu")
        print(f"{machine}, {self.precision}: {self.peak / 1e9:,.0f} GFLOP/s in a large matrix product.")
        print("A lead is the first side's speed over this side's, with its lowest and highest in any one step.")

    def job(self, folder: Path, model: str | Path, data: Path, rows: int, length: int, steps: int, lr: float) -> Job:
        steps = self.args.steps or (steps if self.on_cpu else 30)
        return Job(model, data, rows, length, steps, lr, self.precision, folder)

    def inputs(self, folder: Path, text: str, *model: object) -> float:
        """Fills `folder`, and returns the model's FLOPs per token."""
        flags = ("--precision", self.precision, "--folder", folder, "--text", self.args.data / text)
        return figure(run([HERE / "inputs.py", *flags, *model]).output, "flops per token")

    def compare(self, job: Job, sides: Sides, unit: str, per_step: int, flops: float = 0.0, at_once: int = 5) -> None:
        """The first side runs beside `at_once` - 1 others at a time, as memory allows. On a GPU it is one other."""
        first, *others = (name for name in sides if self.on_cpu or "untuned" not in name)
        others = [name for name in others if re.search(self.args.sides, name)]
        size = at_once - 1 if self.on_cpu else 1
        print(f"| Side | {unit} per second | Lead | Peak GB | First's share | Loss at step {job.steps} | Of peak |")
        for start in range(0, len(others), size):
            names = [first, *others[start : start + size]]
            done = dict(zip(names, alternate([sides[name]() for name in names]), strict=True))
            ours = _seconds(done[first], job)
            for name, own in done.items():
                seconds, leads = _seconds(own, job), ""
                speed, by_step = (
                    per_step / statistics.fmean(seconds),
                    [a / b for a, b in zip(seconds, ours, strict=True)],
                )
                if name != first:
                    leads = f"{sum(seconds) / sum(ours):.2f} ({min(by_step):.2f} to {max(by_step):.2f})"
                cells = [name, f"{speed:,.{2 if speed < 100 else 0}f}", leads, f"{own.peak_gb:.2f}"]
                cells += [f"{done[first].peak_gb / own.peak_gb:.2f}", f"{own.losses[job.steps]:.4f}"]
                print("|", " | ".join([*cells, f"{speed * flops / self.peak:.0%}" if flops else ""]), "|", flush=True)
            self._refuse_other_losses(done, unit)

    def _refuse_other_losses(self, done: dict[str, Finished], unit: str) -> None:
        if unit == "Pairs" and self.precision == "bf16":  # Rounding moves a margin further than these few steps do.
            return
        (first, expected), *others = done.items()
        for name, own in others:
            worst = max(abs(own.losses[step] / loss - 1) for step, loss in expected.losses.items())
            if not worst <= AGREEMENT[self.precision] and "cached" not in name:  # The top K are another objective.
                sys.exit(f"The losses of {name} and {first} differ by up to {worst:.1%}, so they do different work.")

    def _llama(self, folder: Path, hidden: int, layers: int, vocabulary: int, *batch: int) -> tuple[Job, float]:
        rows, length, steps = batch
        flops = self.inputs(folder, "shakespeare.txt", "--llama", hidden, layers, vocabulary, length)
        return self.job(folder, folder / "model", folder / "ids.npy", rows, length, steps, 3e-4), flops

    def pretrain(self, folder: Path, shape: tuple[int, ...], compiles: bool = True) -> None:
        job, flops = self._llama(folder, *shape)
        tuned = partial(job.peer, "trainer", **TUNED)
        sides = {"toolkit": job.recipe("pretrain"), "Trainer": tuned(), "Trainer, untuned": job.peer("trainer")}
        if compiles:
            sides = {
                "toolkit, compiled": job.recipe("pretrain", "--compile"),
                "Trainer, compiled": tuned("--compile"),
            } | sides
        self.compare(job, sides, "Tokens", job.rows * job.length, flops)

    def loop(self, folder: Path) -> None:
        job, flops = self._llama(folder, 256, 4, 4096, 8, 256, 32)
        sides = {"toolkit": job.recipe("pretrain"), "bare loop": job.peer("bare")}
        self.compare(job, sides, "Tokens", job.rows * job.length, flops)

    def finetune(self, folder: Path, prefix: int = 0) -> None:
        """Every question follows the same `prefix` tokens of text."""
        job = self.job(folder, self.args.base, folder / "rows.jsonl", 8, 1024, 5 if prefix else 7, 2e-5)
        _write_questions(self.args.data, job, prefix)
        theirs, ours = partial(job.peer, "trainer", "--variant", **TUNED), partial(job.recipe, "finetune")
        sides = {
            "toolkit": ours("--tune_allocator"),
            "Trainer, a row a pass": theirs("padded", "--micro_rows", 1),
            "SFTTrainer, a row a pass": theirs("trl", "--micro_rows", 1),
            "toolkit, in smaller passes": ours("--tune_allocator", "--micro_batch_tokens", 2400 if prefix else 512),
            "toolkit, untuned": ours(),
            "Trainer, flattened": theirs("flattened"),
            "Trainer, padded": theirs("padded"),
            "SFTTrainer, padded": theirs("trl"),
        }
        if prefix:  # Its dense mask would be of all the step's tokens.
            del sides["Trainer, flattened"]
        self.compare(job, sides, "Examples", job.rows, at_once=2)

    def dpo(self, folder: Path, source: str, rank: int = 0) -> None:
        """Every pair is trained on once, so each step bears its share of the reference pass."""
        job = self.job(folder, self.args.instruct, folder / "pairs.jsonl", 4, 1024, 4, 1e-6)
        write_pairs(self.args.data / f"{source}.jsonl", job.data, job.rows * job.steps)
        theirs = partial(job.peer, "dpo", "--lora_rank", rank, "--precompute")
        ours = partial(job.recipe, "dpo", "--lora.rank", rank)
        sides = {
            "toolkit": ours("--tune_allocator"),
            "DPOTrainer, a pair a pass": theirs("--micro_rows", 1, **TUNED),
            "DPOTrainer, a pair a pass, recomputing": theirs("--micro_rows", 1, "--recompute"),
            "toolkit, a pair a pass, recomputing": ours("--micro_batch_size", 1, "--activation_checkpointing"),
        }
        self.compare(job, sides, "Pairs", job.rows)

    def distill(self, folder: Path) -> None:
        self.inputs(folder, "wikitext2-valid.txt", "--model", self.args.student)
        job = self.job(folder, folder / "model", folder / "ids.npy", 4, 256, 5, 1e-4)
        _shorten(job.data, job.rows * job.length * job.steps + 1)  # A cache is made for all of the data.
        teacher = ("--teacher.name", self.args.teacher)
        cached = job.recipe(
            "distill", *teacher, "--tune_allocator", "--teacher.top_k", 64, "--teacher.cache", folder / "cache"
        )
        alternate([cached()])
        sides = {
            "toolkit, live": job.recipe("distill", *teacher, "--tune_allocator"),
            "plain loop": job.peer("distillation", "--teacher", self.args.teacher, **TUNED),
            "plain loop, untuned": job.peer("distillation", "--teacher", self.args.teacher),
            "toolkit, cached": cached,
        }
        self.compare(job, sides, "Tokens", job.rows * job.length)

    def shakespeare(self, folder: Path) -> None:
        """The sides train different models. Evaluation follows the last step, so time is scaled up from the others."""
        text, preset = self.args.data / "shakespeare.txt", ROOT / "recipes/configs/shakespeare.yaml"
        shares, rows = [], yaml.safe_load(preset.read_bytes())["batch_size"]
        print("| Seed | Side | Seconds | Tokens | Validation loss |")
        for seed in range(3):
            theirs = run([HERE / "peers/nanogpt.py", text, seed])
            flags = ("--config", preset, "--data.train", text, "--seed", seed, "--sample.tokens", 0)
            (ours,) = alternate([recipe(folder, "pretrain", *flags)])
            seconds = []
            for name, done, per_step in (("nanoGPT", theirs, 12 * 64), ("toolkit", ours, rows * 64)):
                last = max(done.times)
                seconds.append(statistics.fmean(done.step_seconds()[:-1]) * last)
                loss = figure(done.output, r"validation at step \d+: loss")
                print(f"| {seed} | {name} | {seconds[-1]:.1f} | {last * per_step:,} | {loss:.4f} |", flush=True)
            shares.append(seconds[1] / seconds[0])
        print(f"Share of the time: {spread(shares, 3)}")


def _seconds(done: Finished, job: Job) -> list[float]:
    """Of each timed step, with its share of a reference pass."""
    reference = figure(done.output, "pairs scored in") if "pairs scored in" in done.output else 0.0
    return [seconds + reference / job.steps for seconds in done.step_seconds()[WARM - 1 :]]


def _write_questions(data: Path, job: Job, prefix: int) -> None:
    from transformers import AutoTokenizer

    tokenizer, text = AutoTokenizer.from_pretrained(job.model), (data / "shakespeare.txt").read_text(encoding="utf-8")
    opening = tokenizer.decode(tokenizer(text[: 10 * prefix])["input_ids"][:prefix])
    rows = map(json.loads, (data / "gsm8k.jsonl").read_text(encoding="utf-8").splitlines()[: job.rows * job.steps])
    job.data.write_text("".join(json.dumps(row | {"question": opening + row["question"]}) + "\n" for row in rows))


def _shorten(path: Path, tokens: int) -> None:
    import numpy as np

    np.save(path, np.load(path)[:tokens])


# Shapes are hidden size, layers, vocabulary, rows, tokens per row, and steps on a CPU.
WORKLOADS: dict[str, Callable[[Bench, Path], None]] = {
    "large-vocabulary": partial(Bench.pretrain, shape=(384, 6, 49152, 4, 512, 14)),
    "small-vocabulary": partial(Bench.pretrain, shape=(256, 4, 4096, 8, 256, 40)),
    "long-rows": partial(Bench.pretrain, shape=(384, 6, 49152, 1, 5120, 4), compiles=False),
    "loop": Bench.loop,
    "finetune": Bench.finetune,
    "shared-prefix": partial(Bench.finetune, prefix=400),
    "dpo-long-prompts": partial(Bench.dpo, source="dialogsum"),
    "dpo-long-answers": partial(Bench.dpo, source="gsm8k"),
    "dpo-lora": partial(Bench.dpo, source="dialogsum", rank=16),
    "distill": Bench.distill,
    "shakespeare": Bench.shakespeare,
    "gpt2-sized": partial(Bench.pretrain, shape=(768, 12, 49152, 32, 1024, 3)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder with the files that docs/reference/performance.md lists.")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, help="Default: all, but gpt2-sized only on a GPU.")
    parser.add_argument("--precision", choices=("auto", "bf16", "fp32"), default="auto")
    parser.add_argument("--sides", default="", help="A pattern for the sides to hold against the first. Default: all.")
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
