"""A tiny model that adds five digits and shows its working: on-policy against off-policy."""

import itertools
import random
from pathlib import Path

import numpy as np
import transformers

from benchmarks.comparisons.intervals import difference
from benchmarks.comparisons.runs import SEEDS, last, read_rows, remembered, say_table, search_rate, train, write_rows

HELD_OUT = {"validation": 1000, "test": 2000}
FLAGS = (
    "--batch_size 64 --log.every 100 --loss.packed false --eval.each_epoch false --eval.micro_batch_size 250 "
    r"--eval.metrics exact_match --generate.max_new_tokens 48 --generate.answer_pattern =(\d+)$"
)
SAMPLING = "--kd.max_new_tokens 48 --kd.on_policy"
ARMS = {
    "off-policy": "",
    "half on-policy, reverse KL": f"{SAMPLING} 0.5 --kd.divergence reverse_kl",
    "on-policy, reverse KL": f"{SAMPLING} 1 --kd.divergence reverse_kl",
    "on-policy": f"{SAMPLING} 1",
}
TEACHER_STEPS, STEPS = 1700, 300
STARTS = {800: list(ARMS), 2000: list(ARMS)[:3]}  # The student's steps on labels alone, and the arms that follow those.


def problem(terms: list[int], rng: random.Random) -> dict[str, str]:
    """Each step adds any two neighbours, so there are 24 right workings: 3+8+5+9+1, =3+13+9+1=3+13+10=16+10=26."""
    lines = ["+".join(map(str, terms))]
    while len(terms) > 1:
        at = rng.randrange(len(terms) - 1)
        terms = [*terms[:at], terms[at] + terms[at + 1], *terms[at + 2 :]]
        lines.append("=" + "+".join(map(str, terms)))
    return {"prompt": lines[0], "completion": "".join(lines[1:])}


class Study:
    def __init__(self, work: Path) -> None:
        self.work, self.files, rng = work, {}, random.Random(0)
        rows = [problem(list(terms), rng) for terms in itertools.product(range(1, 10), repeat=5)]
        rng.shuffle(rows)
        for name, count in HELD_OUT.items():
            self.files[name], rows = write_rows(work / f"{name}.jsonl", rows[:count]), rows[count:]
        self.files["train"] = write_rows(work / "train.jsonl", rows)
        self.teacher = self._from_scratch(
            "teacher", layers=4, width=128, flags=f"--max_steps {TEACHER_STEPS} --optim.lr 2e-3"
        )

    def _train(self, recipe: str, name: str, flags: str, *more: object) -> Path:
        data = [part for role, file in self.files.items() for part in (f"--data.{role}", file)]
        return train(recipe, self.work / name, f"{FLAGS} {flags}", *data, *more)

    def _from_scratch(self, name: str, layers: int, width: int, flags: str) -> Path:
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
        folder = self.work / f"llama-{layers}x{width}"
        transformers.LlamaConfig(num_hidden_layers=layers, **sizes).save_pretrained(folder)
        return self._train(
            "finetune", name, f"--model.from_scratch --model.tokenizer bytes {flags}", "--model.name", folder
        )

    def start(self, steps: int, seed: int) -> Path:
        """The student after training on the labels alone."""
        flags = f"--max_steps {steps} --optim.lr 3e-3 --seed {seed}"
        return self._from_scratch(f"from-{steps}/start-{seed}", layers=2, width=64, flags=flags)

    def _student(self, steps: int, arm: str, rate: float, seed: int) -> Path:
        models = "--model.name", self.start(steps, seed) / "model", "--teacher.name", self.teacher / "model"
        order = len(SEEDS) + seed  # Another order of the rows than before.
        name = f"from-{steps}/{arm.replace(',', '').replace(' ', '-')}-{rate:g}-{seed}"
        return self._train(
            "distill", name, f"{ARMS[arm]} --max_steps {STEPS} --optim.lr {rate} --seed {order}", *models
        )

    def arm(self, steps: int, arm: str) -> tuple[float, list[Path]]:
        """The best rate, and the run of each seed."""

        def errors(rate: float) -> float:
            return -last(self._student(steps, arm, rate, SEEDS[0]), "eval/validation/exact_match")

        rate = search_rate(arm, errors, first=3e-3)
        return rate, [self._student(steps, arm, rate, seed) for seed in SEEDS]

    def right_when_sampled(self, run: Path) -> float:
        """The share of right sums at temperature 1, with plain transformers."""

        def compute() -> float:
            rows = read_rows(self.files["test"])
            tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
            model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
            prompts = tokenizer([row["prompt"] for row in rows], return_tensors="pt")  # All are equally long.
            transformers.set_seed(0)
            written = model.generate(
                **prompts, do_sample=True, top_k=None, max_new_tokens=48, pad_token_id=tokenizer.eos_token_id
            )
            texts = tokenizer.decode(written, skip_special_tokens=True)
            return float(
                np.mean([_sum(text) == _sum(row["completion"]) for text, row in zip(texts, rows, strict=True)])
            )

        return remembered(run.with_name(f"{run.name}-sampled.json"), compute)


def _sum(working: str) -> str:
    return working.rpartition("=")[2]


def _right(runs: list[Path]) -> np.ndarray:
    """For each run and test row, 100 if the likeliest working ends in the right sum."""
    files = [next((run / "predictions").glob("test-*.jsonl")) for run in runs]
    return 100 * np.array(
        [[_sum(row["prediction"]) == _sum(row["reference"]) for row in read_rows(file)] for file in files]
    )


def on_policy(data: Path, work: Path) -> None:
    study = Study(work / "arithmetic")

    def scores(runs: list[Path]) -> list[str]:
        right, sampled = _right(runs).mean(axis=1), [100 * study.right_when_sampled(run) for run in runs]
        return [f"{right.mean():.1f}", *(", ".join(f"{each:.1f}" for each in values) for values in (right, sampled))]

    for steps, names in STARTS.items():
        arms = {arm: study.arm(steps, arm) for arm in names}
        rows = [["the teacher itself", "", *scores([study.teacher]), ""]]
        rows.append([f"{steps:,} steps on labels", "", *scores([study.start(steps, seed) for seed in SEEDS]), ""])
        for arm, (rate, runs) in arms.items():
            gap = difference(_right(runs), _right(arms["off-policy"][1])).text(1) if arm != "off-policy" else ""
            rows.append([f"then {arm}", f"{rate:g}", *scores(runs), gap])
        say_table(["Student", "Rate", "Right answers", "By seed", "When sampled", "Less off-policy"], rows)
