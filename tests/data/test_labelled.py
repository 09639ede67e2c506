"""Records for a classifier: which labels are classes, and what they are called."""

import json
import random
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest

from tests.data.test_pairs import letters
from tests.recipes.support import QUICK, save_model, tokenizer, write_lines
from toolkit import UsageError
from toolkit.data import Examples, Labelled, LabelledConfig, Pairs, PairsConfig
from toolkit.data.config import SourceConfig
from toolkit.data.examples.forms import Broken, Dropped, Notes
from toolkit.data.examples.store import Example


def prepared(rows=None, head=(), made=None, **settings):
    """The classes, and each row's."""
    if rows:
        write_lines("rows.jsonl", rows)
    config = LabelledConfig(**{"train": "rows.jsonl", "holdout": 0, **settings})
    form = Labelled(made or tokenizer(), config, head)
    data = Examples(config).prepare(form)
    return form.labels, data


def labelled(labels):
    return [{"text": f"row {index}", "label": label} for index, label in enumerate(labels)]


def classes_of(found, **options):
    names, data = prepared(labelled(found), **options)
    return names, [row["label"] for row in data.train]


def test_a_placeholder_is_no_class_and_its_row_is_counted(recipe, said):
    placeholders = [-1, -1.0, "-100", "NaN", "#N/A", "n/a", "NA", "<NA>", "None", "NULL", "?", "-", "\\N"]
    assert classes_of([1, *placeholders, 0, None, float("nan"), " "]) == (["0", "1"], [1, 0])
    assert "13 examples with a placeholder for a label" in said() and "3 examples with no label" in said()
    assert classes_of(["none", "mild", "#VALUE!"]) == (["mild", "none"], [1, 0])


def test_a_label_that_is_named_is_a_class(recipe):
    assert classes_of([-1, 0, 1, "NaN"]) == (["0", "1"], [0, 1])
    assert classes_of([-1, 0, 1, "NaN"], labels=["-1", "0", "1"]) == (["-1", "0", "1"], [0, 1, 2])
    assert classes_of(["NA", "EU"], head=["eu", "na"]) == (["eu", "na"], [1, 0])
    for labels in ([-1, 1], [-2, -1, 0, 1]):
        with pytest.raises(UsageError, match=r"--data\.labels=-"):
            classes_of(labels)


@pytest.mark.parametrize("label", [[0, 2], ["a"], [], "[0, 1]", "['a', 'b']"])
def test_a_list_of_labels_is_refused(recipe, label):
    with pytest.raises(UsageError, match=r"line 2: its label is a list\. Multi-label classes are not supported"):
        classes_of([0, label])


@pytest.mark.parametrize("column", ["label", "Labels"])
def test_the_class_names_in_a_file_are_used(recipe, column):
    features = datasets.Features(
        {"text": datasets.Value("string"), column: datasets.ClassLabel(names=["US", "NA", "EU"])}
    )
    datasets.Dataset.from_dict({"text": list("abcd"), column: [0, 1, 2, -1]}, features).to_parquet("rows.parquet")
    write_lines("named.jsonl", labelled(["EU", "NA", "us"]))
    names, data = prepared(train="rows.parquet", validation="named.jsonl")
    assert names == ["US", "NA", "EU"] and [row["label"] for row in data.evals["validation"]] == [2, 1, 0]
    for options, expected in [
        ({"head": ["eu", "us", "na"]}, ["us", "na", "eu"]),
        ({"head": ["LABEL_0", "LABEL_1", "LABEL_2"]}, ["US", "NA", "EU"]),
        ({"head": ["0", "1", "2"]}, ["0", "1", "2"]),
        ({"labels": ["first", "second", "third"]}, ["first", "second", "third"]),
    ]:
        names, data = prepared(train="rows.parquet", **options)
        assert [names[row["label"]] for row in data.train] == expected


def test_other_columns_with_a_meaning_are_honoured_or_refused(recipe):
    rows = [{"text": "a", "label": False, "context": "b"}, {"text": "c", "label": True, "weight": 1}]
    data = prepared([*rows, {"text": "d", "label": True, "weight": 0}])[1]
    assert [tokenizer().decode(row["input_ids"]) for row in data.train] == ["a\n\nb", "c"]
    data = prepared([{**row, "context": "b"} for row in rows], pair_column="context")[1]
    assert [tokenizer().decode(row["input_ids"]) for row in data.train] == ["ab", "cb"]
    with pytest.raises(UsageError, match='it has "image"'):
        prepared([{**row, "image": "a.png"} for row in rows])


@pytest.mark.parametrize("side", ["left", "right"])
def test_rows_of_ids_equal_their_texts(recipe, side):
    made, texts = letters(), [{"text": "abcdefgh", "labels": 1}, {"text": "i", "labels": 0}]
    made.truncation_side = side
    ids = [{**made(row["text"], padding="max_length", max_length=12), "labels": row["labels"]} for row in texts]
    from_texts, from_ids = (list(prepared(rows, made=made, seq_len=6)[1].train) for rows in (texts, ids))
    assert str(from_ids) == str(from_texts)


def test_text_that_is_mostly_unknown_is_refused(recipe):
    with pytest.raises(UsageError, match="2 of 2 examples have an input that is mostly unknown"):
        prepared([{"text": "猫がa", "label": 0}, {"text": "犬", "label": 1}], made=letters())


@pytest.mark.parametrize("own_limit", [None, 300])
def test_preparing_rows_leaves_the_tokenizer_as_it_was_loaded(recipe, own_limit):
    made = tokenizer()
    if own_limit:
        made.backend_tokenizer.enable_truncation(own_limit)
    before = made.backend_tokenizer.to_str()
    prepared(labelled([0, 1]), made=made, seq_len=3)
    assert made.backend_tokenizer.to_str() == before


def test_an_exported_tokenizer_does_not_truncate(recipe):
    save_model("base", "bert", "")
    write_lines("rows.jsonl", labelled(["yes", "no", "no"]))
    flags = f"--model.name base --data.train rows.jsonl --data.holdout 0 --data.seq_len 3 --output_dir run {QUICK}"
    assert recipe(flags, "classify") == 0
    assert json.loads(Path("run/model/tokenizer.json").read_text())["truncation"] is None


def test_any_record_gives_a_row_or_our_own_error():
    values = [
        None,
        "",
        " ",
        "a b",
        "猫",
        "\ud800",
        0,
        1,
        -1,
        2**70,
        0.5,
        True,
        False,
        "9" * 5000,
        "[",
        "[4, 5]",
        "[[]]",
    ]
    values += [[], [4, 5, 3], [0, 0], [1, 1, 1], [-100], [2**70], [None], [["a", "b"]], [{"content": "a"}], {"a": 1}]
    made, rng, config, outcomes = letters(), random.Random(0), SourceConfig(path=""), Counter()
    for form in (Labelled(made, LabelledConfig(seq_len=4)), Pairs(made, PairsConfig(seq_len=4, target_len=2))):
        schema = form.schema(config)
        for _ in range(1500):
            columns = [
                *rng.choice([*schema.choices[:2], schema.choices[-1]]),
                *rng.sample(schema.optional, k=rng.randrange(3)),
            ]
            record = {name: rng.choice(values) for name in columns}
            try:
                (example,), content, _ = form.encode(record, config, Notes(), scored=False)
            except (Broken, Dropped) as outcome:
                outcomes[type(outcome)] += 1
            else:
                assert len(example.ids) == len(example.marks) > 0 and set(example.ids) <= set(range(len(made))), record
                outcomes[Example] += bool(content)
    assert min(outcomes[kind] for kind in (Broken, Dropped, Example)) > 50


@pytest.mark.parametrize("name", ["classify", "seq2seq"])
def test_bare_ids_are_refused_for_want_of_labels(recipe, capsys, name):
    save_model("base", "t5", "Seq2SeqLM")
    np.save("ids.npy", np.ones((4, 4), int))
    assert (
        recipe("--model.name base --data.train ids.npy --prepare", name) == 2 and "ids.npy" in capsys.readouterr().err
    )
