"""Tiny teachers and students, and rows for them."""

import random
from pathlib import Path

import torch
import transformers

from tests.recipes.support import QUICK, save_model, write_lines

SGD = f"--optim.name sgd --optim.lr 0.1 --optim.max_grad_norm 0 --optim.weight_decay 0 --log.every 1 {QUICK}"
ONE_STEP = f"{SGD} --schedule.name constant --schedule.warmup_fraction 0 --max_steps 1 --data.holdout 0"
CLASSES = {"id2label": {0: "no", 1: "yes", 2: "maybe"}, "label2id": {"no": 0, "yes": 1, "maybe": 2}}
AUTO = {"distill": "CausalLM", "classify": "SequenceClassification", "seq2seq": "Seq2SeqLM"}
KINDS = {"distill": "llama", "classify": "bert", "seq2seq": "t5"}


def save_pair(name, kind=None, **fields):
    """A teacher of four layers, and a narrower student of two, for the recipe of that name."""
    kind = kind or KINDS[name]
    fields |= {"pad_token_id": 256, **CLASSES} if name == "classify" else {}
    deeper = {"num_hidden_layers": 4, "hidden_size": 48, **({"num_decoder_layers": 4} if kind == "t5" else {})}
    save_model("teacher", kind, AUTO[name], noise=0.2, **fields, **deeper)
    save_model("student", kind, AUTO[name], noise=0.05, seed=1, **fields)


def loaded(folder, name="distill"):
    return getattr(transformers, f"AutoModelFor{AUTO[name]}").from_pretrained(folder).eval()


def words(number, seed=""):
    rng = random.Random(f"{seed}{number}")
    return "".join(rng.choices("abcdefgh ", k=rng.randint(2, 12))) + str(number)


def write_pairs(path="pairs.jsonl", count=8, answered=lambda number: True):
    rows = [{"prompt": words(n)} | ({"completion": words(n, "answer")} if answered(n) else {}) for n in range(count)]
    write_lines(path, rows)
    return rows


def write_texts(path="texts.jsonl", count=8, labelled=lambda number: True):
    labels = list(CLASSES["label2id"])
    rows = [{"text": words(n)} | ({"label": labels[n % 3]} if labelled(n) else {}) for n in range(count)]
    write_lines(path, rows)
    return rows


def ids_of(text):
    return list(text.encode())


def chat_prompt(text):
    return [257, *ids_of(f"user\n{text}"), 258, *ids_of("\n"), 257, *ids_of("assistant\n")]


def divergence(student, teacher):
    """Forward KL, summed over positions."""
    return torch.nn.functional.kl_div(
        student.log_softmax(-1), teacher.log_softmax(-1), log_target=True, reduction="sum"
    )


def assert_one_step_of_sgd(student, loss, folder="run", name="distill"):
    """The export is `student` after a step on `loss`, and that step moved it."""
    loss.backward()
    exported, moved = dict(loaded(Path(folder, "model"), name).named_parameters()), 0.0
    for key, parameter in student.named_parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        torch.testing.assert_close(exported[key], parameter - 0.1 * gradient, atol=2e-6, rtol=1e-5, msg=key)
        moved = max(moved, float(gradient.abs().max()))
    assert moved > 1e-2
