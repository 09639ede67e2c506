"""`--kd.hidden_weight`."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.distillation.support import (
    ONE_STEP,
    SGD,
    assert_one_step_of_sgd,
    chat_prompt,
    divergence,
    ids_of,
    loaded,
    save_pair,
    write_pairs,
    write_texts,
)
from tests.recipes.support import save_model
from tests.support import records
from toolkit import UsageError
from toolkit.checkpoint.saved import Saved
from toolkit.tasks import CausalLM, Classification, Distillation, KDConfig

ONLY_STATES = f"--teacher.name teacher {ONE_STEP} --batch_size 8 --kd.ce_weight 0 --kd.weight 0.5 --kd.hidden_weight 3"


def run_alone(model, row, name):
    """A row's logits and each layer's states at its targets; for a classifier, at all its tokens."""
    if name == "classify":
        output = model(torch.tensor([ids_of(row["text"])]), output_hidden_states=True)
        return output.logits, [states[0] for states in output.hidden_states]
    answer = ids_of(row["completion"])
    if name == "seq2seq":
        output = model(
            torch.tensor([ids_of(row["prompt"])]), labels=torch.tensor([[*answer, 256]]), output_hidden_states=True
        )
        return output.logits[0], [states[0] for states in output.decoder_hidden_states]
    prompt = chat_prompt(row["prompt"])
    output = model(torch.tensor([prompt + answer]), output_hidden_states=True)
    return output.logits[0, len(prompt) - 1 :], [states[0, len(prompt) - 1 :] for states in output.hidden_states]


def expected_loss(student, teacher, rows, name, pairs, projections):
    distance = hidden = count = 0
    for row in rows:
        logits, ours = run_alone(student, row, name)
        with torch.no_grad():
            wanted, theirs = run_alone(teacher, row, name)
        cosines = [
            F.cosine_similarity(ours[a] @ each.T, theirs[b]) for (a, b), each in zip(pairs, projections, strict=True)
        ]
        hidden += (1 - torch.stack(cosines)).mean() * len(logits)
        distance += divergence(logits, wanted)
        count += len(logits)
    return (0.5 * distance + 3 * hidden) / count, hidden.item() / count


@pytest.mark.parametrize(
    ("name", "kind", "fields", "flags"),
    [
        ("distill", "llama", {}, "--micro_batch_size 3"),
        ("distill", "llama", {}, "--loss.packed false --activation_checkpointing true"),
        ("seq2seq", "t5", {}, "--micro_batch_size 3"),
        ("classify", "bert", {}, "--micro_batch_size 3"),
        ("classify", "bert", {"left": True}, ""),
        ("classify", "fnet", {"intermediate_size": 64, "hidden_dropout_prob": 0.0}, ""),
    ],
)
def test_a_step_equals_a_plain_loop(recipe, name, kind, fields, flags):
    """BERT needs padding on the right, whatever its tokenizer says, and FNet can have none."""
    fields = dict(fields)
    pads_left = fields.pop("left", False)
    save_pair(name, kind, **fields)
    if pads_left:
        file = Path("student/tokenizer_config.json")
        file.write_text(file.read_text().replace("{", '{"padding_side": "left",', 1))
    rows, file = (write_texts(), "texts.jsonl") if name == "classify" else (write_pairs(), "pairs.jsonl")
    assert recipe(f"{ONLY_STATES} --model.name student --data.train {file} {flags} --output_dir run", name) == 0

    student, projections = loaded("student", name), [(0.01 * torch.eye(48, 32)).requires_grad_() for _ in range(2)]
    loss, hidden = expected_loss(student, loaded("teacher", name), rows, name, [(1, 2), (2, 4)], projections)
    assert records("run")[0]["train/hidden_loss"] == pytest.approx(hidden, rel=1e-5)
    assert_one_step_of_sgd(student, loss, name=name)
    saved = Saved(Path("run/checkpoints/step-00000001"))
    for number, each in enumerate(projections):
        trained = saved._extra.read(f"hidden_projections.{number}.weight")
        torch.testing.assert_close(trained, each - 0.1 * each.grad, atol=1e-5, rtol=1e-4)
    assert b"projections" not in Path("run/model/model.safetensors").read_bytes()


def test_a_layer_that_was_cut_out_stands_in_for_those_dropped_after_it(recipe):
    save_model("teacher", noise=0.2, num_hidden_layers=9)
    rows = write_pairs()
    assert (
        recipe(f"{ONLY_STATES} --student.layers 5 --data.train pairs.jsonl --optim.lr 0 --output_dir run", "distill")
        == 0
    )
    pairs = [(2, 4), (3, 6), (4, 8), (5, 9)]  # It keeps the layers 0, 2, 4, 6 and 8.
    _, hidden = expected_loss(loaded("run/model"), loaded("teacher"), rows, "distill", pairs, [torch.eye(32)] * 4)
    assert records("run")[0]["train/hidden_loss"] == pytest.approx(hidden, rel=1e-5)


def test_it_alone_draws_the_states_together_and_leaves_the_scored_loss_plain(recipe):
    save_pair("distill")
    write_pairs(count=40)
    flags = f"--teacher.name teacher --model.name student --data.train pairs.jsonl {SGD} --eval.at_start"
    alone = "--kd.weight 0 --kd.ce_weight 0 --kd.hidden_weight 1 --optim.name adamw --optim.lr 0.01"
    assert recipe(f"{flags} {alone} --max_steps 30 --output_dir run", "distill") == 0
    assert recipe(f"{flags} --max_steps 1 --output_dir plain", "distill") == 0
    first, *_, last = records("run")
    assert last["eval/validation/hidden_loss"] < 0.6 * first["eval/validation/hidden_loss"]
    assert first["eval/validation/loss"] == records("plain")[0]["eval/validation/loss"]


def test_what_it_cannot_match_is_refused(tmp_path):
    config, model, plain = KDConfig(hidden_weight=1), save_model(tmp_path), torch.nn.Linear(2, 2)
    with pytest.raises(UsageError, match="Give Distillation student=model"):
        Distillation(CausalLM(), model, config)
    with pytest.raises(UsageError, match="needs transformers models, and Linear is not one"):
        Distillation(Classification(), plain, config, student=model)
