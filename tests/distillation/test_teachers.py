"""A teacher in classify.py and seq2seq.py."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.distillation.support import (
    CLASSES,
    ONE_STEP,
    SGD,
    assert_one_step_of_sgd,
    divergence,
    ids_of,
    loaded,
    save_pair,
    write_pairs,
    write_texts,
)
from tests.recipes.support import QUICK, read_lines, save_model, write_lines
from tests.support import final_weights, records
from toolkit import TrainConfig, Trainer, UsageError
from toolkit.tasks import Classification, Distillation, KDConfig, distillation_loss

PAIR = "--teacher.name teacher --model.name student"


@pytest.fixture
def classify(recipe):
    save_pair("classify")
    return lambda flags: recipe(flags, "classify")


def as_table(rows):
    return "Text\tLabel\n" + "".join("\t".join(row.values()) + "\n" for row in rows)


@pytest.mark.parametrize("form", ["absent", "placeholder", "short lines", "two files", "no header"])
def test_a_step_with_unlabelled_rows_equals_a_plain_loop(classify, capsys, form):
    rows, data = write_texts(labelled=lambda number: number < 3), "texts.jsonl"
    if form == "placeholder":
        write_lines(data, [{"label": blank} | row for row, blank in zip(rows, [-1, None, "", "NaN"] * 2, strict=True)])
    elif form == "short lines":
        Path(data := "texts.tsv").write_text(as_table(rows))
    elif form == "two files":
        write_lines("texts.jsonl", rows[:3])
        Path("more.txt").write_text("".join(f"{row['text']}\n" for row in rows[3:]))
        data += " more.txt --data.documents line"
    elif form == "no header":
        rows[3]["text"] += ", and, more"
        rows[4]["text"] += ", too"
        for file, part in (("a.tsv", rows[:3]), ("b.tsv", rows[3:])):
            Path(file).write_text(as_table(part).partition("\n")[2])
        data = "a.tsv b.tsv --data.columns text,label"
    flags = "--kd.temperature 2 --kd.weight 0.7 --kd.ce_weight 0.4 --batch_size 8 --micro_batch_size 2"
    assert classify(f"{PAIR} {ONE_STEP} {flags} --data.train {data} --output_dir run") == 0
    assert "5 of 8 examples have no label" in capsys.readouterr().err

    student, teacher, loss, right = loaded("student", "classify"), loaded("teacher", "classify"), 0, 0
    for row in rows:
        ids = torch.tensor([ids_of(row["text"])])
        logits = student(ids).logits
        loss += 0.7 * 4 * divergence(logits / 2, teacher(ids).logits.detach() / 2)
        if "label" in row:
            loss += 0.4 * F.cross_entropy(logits, label := torch.tensor([CLASSES["label2id"][row["label"]]]))
            right += int(logits.argmax() == label)
    assert_one_step_of_sgd(student, loss / 8, name="classify")
    assert records("run")[0]["train/accuracy"] == pytest.approx(right / 3)


def test_the_same_rows_are_held_out_and_their_unlabelled_copies_are_left_out(classify, capsys):
    rows = write_texts(count=60, labelled=lambda number: number % 2)
    write_lines("labelled.jsonl", rows[1::2])
    write_lines("texts.jsonl", [*rows, *({"text": row["text"].upper()} for row in rows[1::2])])
    flags = f"--model.name student {SGD} --optim.lr 0 --epochs 1 --data.holdout 0.2"
    assert classify(f"{flags} --data.train labelled.jsonl --output_dir alone") == 0
    assert classify(f"{flags} --teacher.name teacher --data.train texts.jsonl --output_dir taught") == 0
    printed = capsys.readouterr().out
    assert "left out 6 examples with no label or answer, whose text is held out" in printed and "78 examples" in printed
    assert records("taught")[-1]["eval/validation/loss"] == pytest.approx(records("alone")[-1]["eval/validation/loss"])
    assert 0 <= records("taught")[-1]["eval/validation/agreement"] <= 1
    assert (
        "kd." in Path("taught/model/README.md").read_text() and "kd." not in Path("alone/model/README.md").read_text()
    )


def test_with_no_weight_the_teacher_changes_nothing(classify):
    write_texts(count=30, labelled=lambda number: True)
    write_lines("texts.jsonl", [*read_lines("texts.jsonl"), {"text": "no label", "label": ""}])
    flags = f"--model.name student --data.train texts.jsonl {SGD} --batch_size 4 --epochs 1"
    assert classify(f"{flags} --output_dir alone") == 0
    assert classify(f"{flags} --teacher.name teacher --kd.weight 0 --kd.ce_weight 1 --output_dir taught") == 0
    torch.testing.assert_close(final_weights("taught"), final_weights("alone"))


def test_the_teachers_classes_count_by_name_in_any_order(classify):
    write_texts(count=40)
    flags = f"{PAIR} --data.train texts.jsonl {SGD} --max_steps 2"
    assert classify(f"{flags} --output_dir own") == 0
    assert classify(f"{flags} --data.labels maybe,no,yes --output_dir other") == 0
    for key in ("train/kd_loss", "eval/validation/teacher_perplexity"):
        assert records("other")[-1][key] == pytest.approx(records("own")[-1][key], rel=1e-5)


def test_bert_gets_the_token_types_that_its_student_has_no_use_for(recipe):
    save_pair("classify")
    save_model("student", "distilbert", "SequenceClassification", hidden_dim=32, **CLASSES)
    vocabulary = {token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abc"])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained("teacher")
    transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained("student")
    write_lines("pairs.jsonl", [{"premise": "a b", "hypothesis": "c c", "label": "yes"}])
    assert recipe(f"{PAIR} --data.test pairs.jsonl --eval.only --output_dir run", "classify") == 0
    inputs = transformers.AutoTokenizer.from_pretrained("teacher")("a b", "c c", return_tensors="pt")
    expected = loaded("teacher", "classify")(**inputs, labels=torch.tensor([1])).loss.exp().item()
    assert records("run")[0]["eval/test/teacher_perplexity"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--teacher.name base --model.name student", "does not classify yet"),
        (f"{PAIR} --data.labels no,yes,maybe,never", "has 3 classes, and the data 4"),
        (f"{PAIR} --data.label_column sentiment", '"label" would be ignored'),
        (f"{PAIR} --kd.on_policy 0.5", "which Classification has none of"),
        (f"{PAIR} --teacher.cache cache", "only a causal language model's teacher is cached"),
        ("--model.name student --kd.temperature 2", "--kd.temperature has no effect without --teacher.name"),
        ("--student.layers 2", "--teacher.name, to cut the student from"),
        (f"{PAIR} --student.size 0.5", "stands in place of --model.name"),
    ],
)
def test_mistakes(classify, capsys, flags, message):
    write_texts(count=40)
    save_model("base", "bert", auto="")
    assert classify(f"{flags} --data.train texts.jsonl") == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("as_mapping", [False, True])
def test_from_python_a_label_of_minus_one_counts_in_training_alone(as_mapping):
    torch.manual_seed(0)
    teacher, student, inputs = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3), torch.randn(64, 4)
    rows = [{"input": x, "labels": -1} if as_mapping else (x, -1) for x in inputs]
    scored = [{"input": x, "labels": label} for x, label in zip(inputs[:4], [0, -1, 2, -100], strict=True)]
    config = TrainConfig.from_dict({"epochs": 30, "optim.lr": 0.05})
    scores = Trainer(student, Distillation(Classification(), teacher, KDConfig()), rows, config, evals=scored).fit()
    assert divergence(student(inputs), teacher(inputs)) / 64 < 1e-3
    expected = F.cross_entropy(student(inputs[[0, 2]]), torch.tensor([0, 2]))
    assert scores["eval/validation/loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_an_encoder_decoders_teacher_writes_the_missing_targets(recipe, drawn, capsys):
    save_pair("seq2seq")
    write_pairs(count=24, answered=lambda number: number < 20)
    flags = f"{PAIR} --data.train pairs.jsonl {SGD} --epochs 1 --data.target_len 20 --data.holdout 0.1"
    assert recipe(f"{flags} --output_dir run", "seq2seq") == 0
    assert "4 of 24 examples have no target" in capsys.readouterr().err
    assert sum(record.get("train/teacher_samples", 0) for record in records("run")) == 4
    assert {writer for _, _, writer, _ in drawn} == {4} and max(len(each.tokens) for *_, each in drawn) == 20
    assert {"eval/validation/rougeL", "eval/validation/divergence"} <= records("run")[-1].keys()

    write_pairs("inputs.jsonl", answered=lambda number: False)
    assert recipe(f"{PAIR} --data.train inputs.jsonl {SGD} --kd.max_new_tokens 3 --output_dir only", "seq2seq") == 0
    assert transformers.GenerationConfig.from_pretrained("only/model").max_length == 129

    write_lines("nested.jsonl", [{"t": {"en": "a", "de": "b"}}, {"t": {"en": "c"}}])
    columns = "--data.prompt_column t.en --data.completion_column t.de --data.holdout 0"
    assert recipe(f"{PAIR} --data.train nested.jsonl {columns} --prepare", "seq2seq") == 0
    assert "1 of 2 examples have no target" in capsys.readouterr().err


def test_a_teachers_limit_is_not_put_down_to_the_student(recipe, capsys):
    save_model("short", max_position_embeddings=16), save_model("long")
    assert (
        recipe(f"--teacher.name short --model.name long --data.train prose.txt --data.seq_len 32 {QUICK}", "distill")
        == 2
    )
    assert "beyond the teacher's 16 positions. Lower it." in capsys.readouterr().err


@pytest.mark.parametrize("term", ["on_policy", "hidden_weight"])
def test_the_loss_of_logits_refuses_terms_that_need_the_models(term):
    logits = torch.zeros(2, 3)
    with pytest.raises(UsageError, match="Use the task Distillation"):
        distillation_loss(logits, logits, torch.zeros(2).long(), KDConfig(**{term: 1}))
