"""A classifier cut to 2 layers, with 500 labels: what its teacher adds, and what hidden states add to that."""

import random
from pathlib import Path

import numpy as np

from benchmarks.comparisons.intervals import difference
from benchmarks.comparisons.runs import SEEDS, last, read_rows, say_table, search_rate, train, write_rows

ENCODER = "intfloat/e5-small-v2"
ROWS = {"labelled": 500, "validation": 400, "test": 1500, "unlabelled": 4500}
STEPS = 160  # Of 32 rows: one pass over all the rows, or ten over those with labels.
ARMS = {"labels": "", "teacher": "", "hidden states": "--kd.hidden_weight 1"}
FIRST_RATES = {"labels": 3e-4, "teacher": 1e-3, "hidden states": 1e-3}


class Study:
    def __init__(self, data: Path, work: Path) -> None:
        self.work, self.files = work, {}
        lines = (line.split("\t") for line in (data / "sst2.tsv").read_text().splitlines())
        rows = [{"text": text, "label": label} for text, label in dict(lines).items()]
        random.Random(0).shuffle(rows)
        for name, count in ROWS.items():
            own, rows = rows[:count], rows[count:]
            own = [{"text": row["text"]} for row in own] if name == "unlabelled" else own
            self.files[name] = write_rows(work / f"{name}.jsonl", own)
        self.teacher_rate = search_rate("the teacher", lambda rate: _errors(self._teacher(rate)), first=1e-4)
        self.teacher = self._teacher(self.teacher_rate)

    def _classify(self, name: str, flags: str, *more: object) -> Path:
        scored = "--data.validation", self.files["validation"], "--data.test", self.files["test"]
        flags = f"--eval.each_epoch false {flags}"
        return train("classify", self.work / name, flags, *scored, *more)

    def _teacher(self, rate: float) -> Path:
        """It knows the same 500 labels as the students, and no others."""
        flags = f"--model.name {ENCODER} --epochs 3 --optim.lr {rate}"
        return self._classify(f"uncut-{rate:g}", flags, "--data.train", self.files["labelled"])

    def _student(self, arm: str, rate: float, seed: int) -> Path:
        teacher = "--teacher.name", self.teacher / "model"
        labelled = "--data.train", self.files["labelled"]
        cutting = "--student.size 0.167 --student.prune depth --optim.lr 0 --max_steps 1 --eval.max_rows 1"
        start = "--model.name", self._classify("cut", cutting, *teacher, *labelled) / "model"
        data = labelled if arm == "labels" else (*labelled, self.files["unlabelled"], *teacher)
        flags = f"{ARMS[arm]} --max_steps {STEPS} --optim.lr {rate} --seed {seed}"
        return self._classify(f"{arm.replace(' ', '-')}-{rate:g}-{seed}", flags, *start, *data)

    def arm(self, arm: str) -> tuple[float, np.ndarray]:
        """The best rate, and for each seed and test row whether the class is right."""
        rate = search_rate(arm, lambda rate: _errors(self._student(arm, rate, SEEDS[0])), FIRST_RATES[arm])
        return rate, np.array([_right(self._student(arm, rate, seed)) for seed in SEEDS])

    def compare(self, first: str, second: str) -> None:
        arms = {name: self.arm(name) for name in (second, first)}
        rows = [["the teacher itself", f"{self.teacher_rate:g}", f"{100 * np.mean(_right(self.teacher)):.1f}", ""]]
        for name, (rate, right) in arms.items():
            by_seed = ", ".join(f"{100 * each:.1f}" for each in right.mean(axis=1))
            rows.append([name, f"{rate:g}", f"{100 * right.mean():.1f}", by_seed])
        gap = difference(100 * arms[first][1], 100 * arms[second][1]).text(1)
        say_table(["Trained with", "Rate", "Accuracy", "By seed"], [*rows, [f"{first} less {second}", "", gap, ""]])


def _errors(run: Path) -> float:
    return -last(run, "eval/validation/accuracy")


def _right(run: Path) -> list[bool]:
    (file,) = (run / "predictions").glob("test-*.jsonl")
    return [row["prediction"] == row["reference"] for row in read_rows(file)]


def unlabelled(data: Path, work: Path) -> None:
    Study(data, work / "classifier").compare("teacher", "labels")


def hidden(data: Path, work: Path) -> None:
    Study(data, work / "classifier").compare("hidden states", "teacher")
