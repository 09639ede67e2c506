"""SmolLM2-135M cut to 0.8, and trained on WikiText: how to cut it, and whether to keep the teacher."""

import random
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.comparisons.intervals import difference
from benchmarks.comparisons.runs import last, read_rows, remembered, say_table, search_rate, train, write_rows

TEACHER = "HuggingFaceTB/SmolLM2-135M"
CHARACTERS = {"train": 135_000, "validation": 20_000, "test": 45_000, "GSM8K": 25_000}
CUTS = {"importance": "--student.size 0.8", "even": "--student.layers 24"}
LOSSES = {"teacher": "", "labels": "--kd.weight 0 --kd.ce_weight 1"}
FLAGS = "--data.seq_len 256 --batch_size 4 --teacher.top_k 64"


class Study:
    def __init__(self, data: Path, work: Path) -> None:
        self.work = work
        articles = re.split(r"^ = [^=].* = $", (data / "wikitext2-valid.txt").read_text(), flags=re.MULTILINE)[1:]
        random.Random(0).shuffle(articles)
        fifth = len(articles) // 5
        problems = read_rows(data / "gsm8k.jsonl")
        texts = {
            "train": _paragraphs(articles[2 * fifth :]),
            "validation": _paragraphs(articles[:fifth]),
            "test": _paragraphs(articles[fifth : 2 * fifth]),
            "GSM8K": [f"{problem['question']}\n{problem['answer']}" for problem in problems],
        }
        self.files = {name: write_rows(work / f"{name}.jsonl", _some(texts[name], CHARACTERS[name])) for name in texts}

    def _distil(self, name: str, flags: str, *more: object) -> Path:
        data = "--data.train", self.files["train"], "--data.validation", self.files["validation"]
        teacher = "--teacher.name", TEACHER, "--teacher.cache", self.work / "cache"
        return train("distill", self.work / name, f"{FLAGS} {flags}", *data, *teacher, *more)

    def untrained(self, cut: str) -> Path:
        """Cut once, for all the runs that start from it."""
        return self._distil(cut, f"{CUTS[cut]} --optim.lr 0 --max_steps 1 --eval.max_rows 1")

    def trained(self, cut: str, loss: str) -> tuple[float, Path]:
        def run(rate: float) -> Path:
            start = "--model.name", self.untrained(cut) / "model"
            return self._distil(f"{cut}-{loss}-{rate:g}", f"{LOSSES[loss]} --epochs 1 --optim.lr {rate}", *start)

        rate = search_rate(f"{cut}, {loss}", lambda rate: last(run(rate), "eval/validation/loss"), first=3e-4)
        return rate, run(rate)

    def losses(self, run: Path | None, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Each text's summed loss and its targets, by a run's export or else by the teacher."""
        model, path = (run / "model", run.name) if run else (TEACHER, "uncut")
        found = remembered(self.work / f"{path}-{name}.json", partial(_score, model, self.files[name]))
        return np.array(found["sums"]), np.array(found["targets"])

    def loss(self, run: Path | None, name: str) -> str:
        sums, targets = self.losses(run, name)
        return f"{sums.sum() / targets.sum():.3f}"

    def gap(self, first: Path, second: Path, name: str) -> str:
        (ours, targets), (theirs, _) = self.losses(first, name), self.losses(second, name)
        return difference([ours], [theirs], targets).text(3)


def _paragraphs(articles: Iterable[str]) -> list[str]:
    lines = (line.strip() for article in articles for line in article.splitlines())
    return [line for line in lines if line and not line.startswith("=")]


def _some(texts: list[str], characters: int) -> list[dict[str, str]]:
    texts = random.Random(0).sample(texts, len(texts))
    return [{"text": text} for text in texts[: np.searchsorted(np.cumsum(list(map(len, texts))), characters)]]


@torch.no_grad()
def _score(name: Path | str, file: Path) -> dict[str, list[float]]:
    """With plain transformers, each text alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    encoded = [tokenizer(row["text"], return_tensors="pt").input_ids for row in read_rows(file)]
    encoded = [ids for ids in encoded if ids.numel() > 1]
    targets = [ids.numel() - 1 for ids in encoded]
    means = [model(ids, labels=ids).loss.item() for ids in encoded]
    return {"sums": np.multiply(means, targets).tolist(), "targets": targets}


def pruning(data: Path, work: Path) -> None:
    study = Study(data, work / "language")
    before, after = {cut: study.untrained(cut) for cut in CUTS}, {cut: study.trained(cut, "teacher") for cut in CUTS}
    rows = [["the teacher", "", study.loss(None, "test"), ""]]
    for cut, (rate, run) in after.items():
        rows.append([cut, f"{rate:g}", study.loss(before[cut], "test"), study.loss(run, "test")])
    gaps = study.gap(*before.values(), "test"), study.gap(after["importance"][1], after["even"][1], "test")
    say_table(["Cut", "Rate", "Loss before training", "Loss after"], [*rows, ["importance less even", "", *gaps]])


def teacher(data: Path, work: Path) -> None:
    study, sets = Study(data, work / "language"), ("test", "GSM8K")
    arms = {loss: study.trained("importance", loss) for loss in LOSSES}
    rows = [["the teacher itself", "", *(study.loss(None, name) for name in sets)]]
    rows += [[loss, f"{rate:g}", *(study.loss(run, name) for name in sets)] for loss, (rate, run) in arms.items()]
    gaps = [study.gap(arms["teacher"][1], arms["labels"][1], name) for name in sets]
    say_table(["Trained on", "Rate", "WikiText", "GSM8K"], [*rows, ["teacher less labels", "", *gaps]])
