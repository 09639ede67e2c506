"""Small tasks of each kind, whose scores change with any log-probability or generated character."""

from pathlib import Path

import pytest

from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import prose

METRICS = """
import zlib


def choices(doc, results):
    log_probs = [log_prob for log_prob, _ in results]
    weighted = sum(place * log_prob for place, log_prob in enumerate(log_probs, 1))
    return {"acc": log_probs.index(max(log_probs)) == doc["label"], "surprise": -weighted}


def first_two(docs):
    return docs.select(range(2))


def texts(doc, results):
    return {"checksum": zlib.crc32((doc["question"] + results[0]).encode()) % 1000, "characters": len(results[0])}
"""
SHARED = """
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: {folder}/test.jsonl, train: {folder}/train.jsonl}}}}
test_split: test
training_split: train
doc_to_text: "{{{{question}}}}:"
"""
CHOICES = """
output_type: multiple_choice
doc_to_target: label
process_results: !function scores.choices
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: surprise, aggregation: mean, higher_is_better: false}
"""
WRITES = """
output_type: generate_until
doc_to_target: answer
process_results: !function scores.texts
metric_list:
  - {metric: checksum, aggregation: mean, higher_is_better: true}
  - {metric: characters, aggregation: mean, higher_is_better: true}
"""
TASKS = {
    "pick": CHOICES + "doc_to_choice: choices\n",
    "letters": CHOICES + "doc_to_choice: [A, B, C]\nnum_fewshot: 3\n",  # The choices share their inputs.
    "plain": "output_type: multiple_choice\ndoc_to_choice: choices\ndoc_to_target: label\n",
    "next": "output_type: loglikelihood\ndoc_to_target: letter\ntarget_delimiter: ''\n",
    "rolling": "output_type: loglikelihood_rolling\ndoc_to_target: text\nnum_fewshot: 0\n",
    "write": WRITES + "num_fewshot: 1\ngeneration_kwargs: {until: [e, 'o '], max_gen_toks: 8}\n",
}
RUN = f"--model.name base --data.train prose.txt --data.seq_len 32 --batch_size 4 --sample.tokens 0 {QUICK}"


def base(kind="llama", **fields):
    return save_model("base", kind, noise=0.3, max_position_embeddings=64, **fields)


def write_task(name, body, folder="tasks"):
    folder = Path(folder).resolve()
    if not folder.exists():
        folder.mkdir()
        (folder / "scores.py").write_text(METRICS)
        write_lines(folder / "test.jsonl", map(document, range(7)))
        write_lines(folder / "train.jsonl", map(document, range(100, 120)))
    (folder / f"{name}.yaml").write_text(SHARED.format(name=name, folder=folder) + body)
    return str(folder / f"{name}.yaml")


def write_tasks(*names, folder="tasks"):
    """Returns the value for --eval.tasks."""
    return ",".join(write_task(name, TASKS[name], folder) for name in names or TASKS)


def document(number):
    return {
        "question": prose(1 + number % 5, number),
        "choices": [prose(1 + place, number + 50 * place) for place in range(3)],
        "label": number % 3,
        "answer": "fox",
        "letter": "aeo "[number % 4],
        "text": prose(1 + 9 * (number % 5), number),
    }


def harness_scores(model, tasks, **options):
    """From the call that the `lm_eval` command makes, without its slow index of the built-in tasks."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False, include_path=options.pop("include_path", None))
    found = lm_eval.simple_evaluate(
        model="hf",
        model_args={"pretrained": str(model), **options.pop("model_args", {})},
        tasks=tasks.split(","),
        device="cpu",
        batch_size=1,
        bootstrap_iters=0,
        task_manager=manager,
        **options,
    )
    return keyed(found["results"])


def keyed(results):
    return {
        f"eval/{task}/{key.removesuffix(',none')}": value
        for task, values in results.items()
        for key, value in values.items()
        if "," in key and "stderr" not in key
    }


def of_tasks(record):
    others = ("eval/validation/", "eval/test/")
    return {key: value for key, value in record.items() if key.startswith("eval/") and not key.startswith(others)}


def assert_same_scores(record, expected, rel=1e-4):
    found = {key: value for key, value in of_tasks(record).items() if not key.endswith("/answers_cut")}
    assert expected and found == pytest.approx(expected, rel=rel)
