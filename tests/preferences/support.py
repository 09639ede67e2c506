"""Pairs, and DPO as its paper writes it: two whole rows a pair, full logits, and a second model."""

import copy
import random

import torch
import torch.nn.functional as F
import transformers

from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import records

# TRL also scores what a template writes after a turn's end token. This one writes nothing there.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STEPS, ROWS, LR = 3, 4, 0.02
FLAGS = (
    f"--model.name base --data.train pairs.jsonl --data.holdout 0 --batch_size {ROWS} --max_steps {STEPS} --shuffle "
    f"false --optim.name sgd --optim.lr {LR} --optim.weight_decay 0 --optim.max_grad_norm 0 --schedule.name constant "
    f"--schedule.warmup_steps 0 --log.every 1 --precision fp32 {QUICK}"
)


def pairs(count=STEPS * ROWS, seed=0):
    rng = random.Random(seed)

    def words(letters):
        return " ".join("".join(rng.choices(letters, k=3)) for _ in range(rng.randint(1, 5)))

    return [{"prompt": words("abcdef"), "chosen": words("abc"), "rejected": words("axy")} for _ in range(count)]


def as_messages(pair):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": role, "content": pair[name]}] for name, role in roles.items()}


def prepare(kind="llama", **fields):
    save_model("base", kind, template=TEMPLATE, noise=0.05, **fields)
    write_lines("pairs.jsonl", pairs())


def logged(name, run="run"):
    return [record[name] for record in records(run) if name in record]


def answer_log_probs(model, tokenizer, pair, side):
    messages = as_messages(pair)
    prompt = tokenizer.apply_chat_template(messages["prompt"], add_generation_prompt=True)["input_ids"]
    ids = torch.tensor(tokenizer.apply_chat_template(messages["prompt"] + messages[side])["input_ids"])
    log_probs = model(ids[None]).logits[0, :-1].log_softmax(dim=1)
    return log_probs.gather(1, ids[1:, None])[len(prompt) - 1 :, 0]


def plain_loop(model, beta=0.1, loss="sigmoid", sft_weight=0.0):
    """Trains `model` in place. Returns each step's means."""
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained("base"), copy.deepcopy(model.eval())
    optimizer, steps = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], LR), []
    for first in range(0, STEPS * ROWS, ROWS):
        values = []
        for pair in pairs()[first : first + ROWS]:
            own = [answer_log_probs(model, tokenizer, pair, side) for side in ("chosen", "rejected")]
            with torch.no_grad():
                theirs = [answer_log_probs(reference, tokenizer, pair, side) for side in ("chosen", "rejected")]
            chosen, rejected = own[0] - theirs[0], own[1] - theirs[1]
            margin = beta * (chosen.sum() - rejected.sum())
            if loss == "sigmoid":
                value = -F.logsigmoid(margin)
            else:
                value = (chosen.mean() - rejected.mean() - 1 / (2 * beta)) ** 2
            values.append(
                {
                    "loss": value - sft_weight * own[0].mean(),
                    "margin": margin,
                    "accuracy": (margin.sign() + 1) / 2,
                    "chosen_reward": beta * chosen.sum(),
                    "rejected_reward": beta * rejected.sum(),
                    "chosen_log_prob": own[0].sum(),
                    "rejected_log_prob": own[1].sum(),
                }
            )
        means = {name: sum(each[name] for each in values) / ROWS for name in values[0]}
        means["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append({name: mean.item() for name, mean in means.items()})
    return steps
