"""Pairs as people have them give the rows that the chat template gives."""

import csv
import json
from pathlib import Path

import pytest

from tests.data.real_templates import FOLDER, OWN, Reader, tokenizer_for
from tests.preferences.support import FLAGS, TEMPLATE, pairs, prepare
from tests.recipes.support import tokenizer, write_lines
from toolkit import UsageError
from toolkit.data import Examples, Preferences, PreferencesConfig


def user(text):
    return {"role": "user", "content": text}


def answer(text):
    return {"role": "assistant", "content": text}


SYSTEM, ASKED, GOOD, BAD = {"role": "system", "content": "Be brief."}, user("Sky?"), answer("Blue."), answer("Bad.")
EARLIER = [user("Hi"), answer("Hello")]
PAIR = {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Bad."}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(records, template=TEMPLATE, **settings):
        if not isinstance(records, str):
            write_lines("pairs.jsonl", records)
        path = records if isinstance(records, str) else "pairs.jsonl"
        config = PreferencesConfig(**{"train": path, "holdout": 0, **settings})
        return Examples(config).prepare(Preferences(tokenizer(template), config))

    return read


def texts(row):
    """For each side: all of it, and its targets."""
    decode = tokenizer().decode
    sides = (row, row["rejected"])
    return [(decode([*s["input_ids"], s["targets"][-1]]), decode(s["targets"][s["targets"] >= 0])) for s in sides]


def rendered(prompt):
    render = tokenizer(TEMPLATE).apply_chat_template
    return [(render([*prompt, side], tokenize=False), f"{side['content']}<|im_end|>") for side in (GOOD, BAD)]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        (PAIR, [ASKED]),
        ({" Prompt": "Sky?", "CHOSEN": "Blue.", "Rejected": "Bad.", "label": 0}, [ASKED]),
        ({"prompt": [*EARLIER, ASKED], "chosen": [GOOD], "rejected": [BAD]}, [*EARLIER, ASKED]),
        ({"prompt": [SYSTEM, ASKED], "chosen": "Blue.", "rejected": BAD}, [SYSTEM, ASKED]),
        ({"chosen": [*EARLIER, ASKED, GOOD], "rejected": [*EARLIER, ASKED, BAD]}, [*EARLIER, ASKED]),
        ({"prompt": "Sky?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]}, [ASKED]),
        ({"prompt": "Hi", "chosen": [*EARLIER, ASKED, GOOD], "rejected": [*EARLIER, ASKED, BAD]}, [*EARLIER, ASKED]),
        ({"prompt": [SYSTEM], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, [SYSTEM, ASKED]),
        ({"prompt": None, "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, [ASKED]),
        ({"messages": [ASKED, GOOD], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, [ASKED]),
        ({"system": "Be brief.", "question": "Sky?", "chosen": "Blue.", "rejected": "Bad."}, [SYSTEM, ASKED]),
        ({"instruction": "Say", "input": "Sky?", "chosen": "Blue.", "rejected": "Bad."}, [user("Say\n\nSky?")]),
        ({**PAIR, "history": [["Hi", "Hello"]]}, [*EARLIER, ASKED]),
        (
            {
                "conversations": [{"from": "human", "value": "Sky?"}],
                "chosen": {"from": "gpt", "value": "Blue."},
                "rejected": {"from": "gpt", "value": "Bad."},
            },
            [ASKED],
        ),
        (
            {
                "chosen": "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sky?\n\nAssistant: Blue.",
                "rejected": "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sky?\n\nAssistant: Bad.",
            },
            [*EARLIER, ASKED],
        ),
    ],
)
def test_each_layout_gives_the_templates_text_with_the_answer_as_its_targets(read, record, prompt):
    assert texts(read([record]).train[0]) == rendered(prompt)


@pytest.mark.soak
@pytest.mark.parametrize("name", OWN)
def test_under_a_real_template_each_side_is_the_row_that_fine_tuning_gives(tmp_path, name):
    source = (FOLDER / f"{name}.jinja").read_text("utf-8")
    made, prompt = tokenizer_for(source), [*EARLIER, ASKED]
    write_lines(tmp_path / "pairs.jsonl", [{"chosen": [*prompt, GOOD], "rejected": [*prompt, BAD]}])
    config = PreferencesConfig(train=str(tmp_path / "pairs.jsonl"), holdout=0)
    row = Examples(config).prepare(Preferences(made, config)).train[0]
    for side, message in ((row, GOOD), (row["rejected"], BAD)):
        expected = Reader(source, train_on="last")([*prompt, message])
        assert [made.decode(side["targets"][side["targets"] >= 0])] == expected.targets
        assert expected.text.startswith(made.decode(side["input_ids"]))


def test_a_table_and_named_columns(read):
    with Path("pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["good", "bad", "q"], [json.dumps([GOOD]), "Bad.", "Sky?"]])
    names = {"chosen_column": "good", "rejected_column": "bad", "prompt_column": "q"}
    assert texts(read("pairs.csv", **names).train[0]) == rendered([ASKED])
    nested = {"turn": {"q": "Sky?"}, "answers": {"good": "Blue.", "bad": "Bad."}}
    names = {"chosen_column": "answers.good", "rejected_column": "answers.bad", "prompt_column": "turn.q"}
    assert texts(read([nested], **names).train[0]) == rendered([ASKED])


@pytest.mark.parametrize("template", [TEMPLATE, None])
@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [("The sky is", " blue.", " black."), ("It is", " so", " so and so"), ("天是", "蓝的", "绿的")],
)
def test_two_texts_that_begin_alike_are_plain_text(read, template, prompt, chosen, rejected):
    row = read([{"chosen": prompt + chosen, "rejected": prompt + rejected}], template).train[0]
    end = tokenizer().eos_token
    assert texts(row) == [(prompt + side + end, side + end) for side in (chosen, rejected)]


def test_every_answer_after_the_sides_part_is_compared_or_only_the_last(read):
    record = {"chosen": [*EARLIER, ASKED, GOOD, user("Sea?"), answer("Too.")], "rejected": [*EARLIER, ASKED, BAD]}
    assert texts(read([record]).train[0])[0][1] == "Blue.<|im_end|>Too.<|im_end|>"
    assert texts(read([record], train_on="last").train[0])[0][1] == "Too.<|im_end|>"


def test_pairs_that_teach_nothing_are_counted(read, said):
    long = "Blue, " * 9
    records = [
        PAIR,
        PAIR | {"rejected": "Blue."},
        PAIR | {"rejected": [GOOD]},
        PAIR | {"rejected": " "},
        PAIR | {"chosen": f"{long}yes", "rejected": f"{long}no"},
        PAIR | {"prompt": long},
        PAIR | {"chosen": long},
    ]
    data = read(records, seq_len=40)
    assert [len(row["input_ids"]) for row in data.train] == [27, 40]
    for count in (
        "2 pairs whose answers are equal,",
        "1 pair with an empty answer",
        "1 pair whose answers are equal when cut at --data.seq_len 40",
        "1 pair whose prompt leaves no room",
        "1 of 2 examples are cut",
    ):
        assert count in said()


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "Sky?", "good": "Blue.", "bad": "Bad."}, "--data.chosen_column"),
        ({"ask": "Sky?", "chosen": "Blue.", "rejected": "Bad."}, "--data.prompt_column"),
        ({"chosen": [ASKED, GOOD], "rejected": [user("Sea?"), BAD]}, "do not begin with the same"),
        ({"chosen": [SYSTEM, ASKED, GOOD], "rejected": [SYSTEM, user("Sea?"), BAD]}, "part at message 2"),
        ({"prompt": "Sea?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, 'do not hold its "prompt"'),
        ({"prompt": [ASKED, GOOD], "chosen": "Blue.", "rejected": "Bad."}, "ends with an answer"),
        (PAIR | {"images": ["sky.png"]}, "only text"),
    ],
)
def test_what_is_no_pair_is_refused(read, record, cause):
    with pytest.raises(UsageError, match=cause):
        read([record])


def test_the_pairs_of_one_prompt_are_all_held_out_or_all_trained_on(read):
    records = [pair | {"prompt": f"Question {number % 20}?"} for number, pair in enumerate(pairs(80))]
    data = read(records, holdout=0.25)
    held, trained = (
        {texts(row)[0][0].partition("?")[0] for row in rows} for rows in (*data.evals.values(), data.train)
    )
    assert len(held) == 5 and len(trained) == 15 and not held & trained


def test_the_preview_shows_both_answers(recipe, said):
    prepare()
    write_lines("pairs.jsonl", [PAIR])
    assert recipe(f"{FLAGS} --preview 1", "dpo") == 0
    chosen, rejected = said().split("─── chosen")[1].split("─── rejected")
    assert "Sky?" in chosen and "⟦Blue.<|im_end|>⟧" in chosen and "⟦Bad.<|im_end|>⟧" in rejected
