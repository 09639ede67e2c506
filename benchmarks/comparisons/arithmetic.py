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
FIRST_RATES = {800: 3e-3, 2000: 3e-4}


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

        rate = search_rate(arm, errors, FIRST_RATES[steps])
        return rate, [self._student(steps, arm, rate, seed) for seed in SEEDS]

    def habits(self, run: Path) -> dict[str, float]:
        """With plain transformers: the right sums at temperature 1, and where a working goes after a planted slip."""

        def compute() -> dict[str, float]:
            rows = read_rows(self.files["test"])
            right = np.array([int(_sum(row["completion"])) for row in rows])
            sampled = _sums_after([row["prompt"] for row in rows], run, do_sample=True, top_k=None)
            slipped = _sums_after([_with_a_slip(row) for row in rows], run, do_sample=False)
            found = {"sampled": sampled == right, "follows": slipped == right + 1, "recovers": slipped == right}
            return {name: 100 * float(each.mean()) for name, each in found.items()}

        return remembered(run.with_name(f"{run.name}-habits.json"), compute)


def _with_a_slip(row: dict[str, str]) -> str:
    """The prompt and the working's first line, whose last term is too high by one."""
    others, _, term = row["completion"].split("=")[1].rpartition("+")
    return f"{row['prompt']}={others}+{int(term) + 1}="


def _sums_after(prompts: list[str], run: Path, **search: object) -> np.ndarray:
    """-1 for a working that ends in no number."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model", padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    transformers.set_seed(0)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=48, pad_token_id=tokenizer.pad_token_id, **search)
    sums = map(_sum, tokenizer.decode(written, skip_special_tokens=True))
    return np.array([int(each) if each.isdecimal() and len(each) < 9 else -1 for each in sums])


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
        right = _right(runs).mean(axis=1)
        habits = [[study.habits(run)[name] for run in runs] for name in ("sampled", "follows", "recovers")]
        return [f"{right.mean():.1f}", *(", ".join(f"{each:.1f}" for each in values) for values in (right, *habits))]

    for steps, names in STARTS.items():
        arms = {arm: study.arm(steps, arm) for arm in names}
        rows = [["the teacher itself", "", *scores([study.teacher]), ""]]
        rows.append([f"{steps:,} steps on labels", "", *scores([study.start(steps, seed) for seed in SEEDS]), ""])
        for arm, (rate, runs) in arms.items():
            gap = difference(_right(runs), _right(arms["off-policy"][1])).text(1) if arm != "off-policy" else ""
            rows.append([f"then {arm}", f"{rate:g}", *scores(runs), gap])
        habits = "Right when sampled", "Follows a slip", "Recovers from it"
        say_table(["Student", "Rate", "Right answers", "By seed", *habits, "Less off-policy"], rows)
