"""A tiny model that adds five digits and shows its working: on-policy against off-policy."""

import itertools
import random
from pathlib import Path

import numpy as np
import transformers

from benchmarks.comparisons.intervals import difference
from benchmarks.comparisons.runs import SEEDS, last, read_rows, say_table, search_rate, train, write_rows

HELD_OUT = {"validation": 1000, "test": 2000}
FLAGS = (
    "--batch_size 64 --log.every 100 --loss.packed false --eval.each_epoch false --eval.micro_batch_size 250 "
    r"--eval.metrics exact_match --generate.max_new_tokens 48 --generate.answer_pattern =(\d+)$"
)
ARMS = {
    "off-policy": "",
    "on-policy": "--kd.on_policy 1 --kd.max_new_tokens 48",
    "on-policy, reverse KL": "--kd.on_policy 1 --kd.max_new_tokens 48 --kd.divergence reverse_kl",
}
TEACHER_STEPS, FIRST_STEPS, STEPS = 1700, 800, 300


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

    def start(self, seed: int) -> Path:
        """The student after training on the labels alone."""
        return self._from_scratch(f"start-{seed}", 2, 64, f"--max_steps {FIRST_STEPS} --optim.lr 3e-3 --seed {seed}")

    def _student(self, arm: str, rate: float, seed: int) -> Path:
        models = "--model.name", self.start(seed) / "model", "--teacher.name", self.teacher / "model"
        flags = (
            f"{ARMS[arm]} --max_steps {STEPS} --optim.lr {rate} --seed {len(SEEDS) + seed}"  # Other rows than before.
        )
        return self._train("distill", f"{arm.replace(',', '').replace(' ', '-')}-{rate:g}-{seed}", flags, *models)

    def arm(self, arm: str) -> tuple[float, np.ndarray]:
        """The best rate, and for each seed and test row whether the sum is right."""

        def errors(rate: float) -> float:
            return -last(self._student(arm, rate, SEEDS[0]), "eval/validation/exact_match")

        rate = search_rate(arm, errors, first=3e-3)
        return rate, np.array([_right(self._student(arm, rate, seed)) for seed in SEEDS])


def _right(run: Path) -> list[bool]:
    (file,) = (run / "predictions").glob("test-*.jsonl")
    return [row["prediction_match"] == row["reference_match"] for row in read_rows(file)]


def on_policy(data: Path, work: Path) -> None:
    study = Study(work / "arithmetic")
    arms = {arm: study.arm(arm) for arm in ARMS}
    before = np.array([_right(study.start(seed)) for seed in SEEDS])
    rows = [["the teacher itself", "", f"{100 * np.mean(_right(study.teacher)):.1f}", "", ""]]
    for arm, (rate, right) in {"before": (None, before), **arms}.items():
        by_seed = ", ".join(f"{100 * each:.1f}" for each in right.mean(axis=1))
        gap = difference(100 * right, 100 * arms["off-policy"][1]).text(1) if arm.startswith("on") else ""
        rows.append([arm, f"{rate:g}" if rate else "", f"{100 * right.mean():.1f}", by_seed, gap])
    say_table(["Student", "Rate", "Right answers", "By seed", "Less off-policy"], rows)
