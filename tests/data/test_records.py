"""Each field that has a meaning in the usual formats is honoured or refused."""

import json
import random
from collections import Counter

import pytest

from tests.data.real_templates import Reader, real
from tests.data.test_templates import answer, call, tool, user
from tests.recipes.support import CHATML, QUICK, save_model, tokenizer, write_lines
from toolkit.data import Chat, ChatConfig, Examples
from toolkit.data.examples.forms import Broken, Dropped

read = Reader(CHATML)
SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [user("oak?"), answer("acorn"), user("elm?"), answer("seed")]
DIG = {"name": "dig", "arguments": {"place": "v"}}


@pytest.mark.parametrize(
    "mark",
    [
        *({key: 0} for key in ("weight", "loss_mask", "loss_scale", "mask")),
        *({key: False} for key in ("loss", "train", "training")),
        {"loss_weight": 0.0},
        {"Weight": "0"},
        {"masked": True},
    ],
)
def test_a_turn_of_weight_0_is_context(mark):
    messages = [TURNS[0], answer("acorn", **mark), TURNS[2], answer("seed", weight=1)]
    assert read(messages).targets == ["seed<|im_end|>"] and read(messages).text == read(TURNS).text
    assert "acorn" not in "".join(Reader(CHATML, train_on="all")(messages).targets)
    assert Reader(CHATML, train_on="last")([*TURNS[:3], answer("seed", **mark)]).targets == ["acorn<|im_end|>"]


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "elm?", "input": "", "output": "seed", "history": [["oak?", "acorn"]], "system": "Be brief."},
        {"query": "elm?", "response": "seed", "history": '[["oak?", "acorn"]]', "system_prompt": "Be brief."},
        {"messages": TURNS[2:], "history": TURNS[:2], "system": "Be brief.", "label": True, "images": []},
        {"messages": [SYSTEM, *TURNS], "system": "Be brief.", "kto_tag": "true"},
        {"messages": [{key.title(): value for key, value in each.items()} for each in (SYSTEM, *TURNS)]},
        {"messages": [{**each, "content": [{"type": "text", "value": each["content"]}]} for each in (SYSTEM, *TURNS)]},
        {"messages": [SYSTEM, *TURNS[:3], answer(None, refusal="seed")]},
        {
            "conversation": [{"human": "oak?", "assistant": "acorn"}, {"human": "elm?", "assistant": "seed"}],
            "system": "Be brief.",
        },
    ],
)
def test_each_format_gives_the_same_row(record):
    assert read(**record)[:2] == read([SYSTEM, *TURNS])[:2]


@pytest.mark.parametrize(
    "turns",
    [
        [answer("On it.", tool_calls=json.dumps([DIG, DIG]))],
        [answer("On it.", tool_calls=[{"name": "dig", "parameters": '{"place": "v"}'}] * 2)],
        [{"from": "gpt", "value": "On it."}, {"from": "function_call", "value": json.dumps([DIG, DIG])}],
        [answer("On it."), *[{"role": "tool_call", "content": json.dumps(DIG)}] * 2],
    ],
)
def test_each_spelling_of_two_calls_gives_one_turn(turns):
    assert read([user("?"), *turns]).targets == [f"On it.{2 * f'<call>{json.dumps(DIG)}</call>'}<|im_end|>"]


def test_the_older_function_call_is_a_target():
    older = [user("?"), answer(None, function_call={**DIG, "arguments": '{"place": "v"}'})]
    older += [{"role": "function", "name": "dig", "content": "clay"}, answer("Clay.")]
    newer = [user("?"), answer("", tool_calls=[call("dig")]), {"role": "tool", "content": "clay"}, answer("Clay.")]
    plain, function = Reader(None, tokenizer(None), chat_template="plain"), {"name": "dig", "parameters": {}}
    expected = plain(newer, tools=[{"type": "function", "function": function}])
    assert plain(older, functions=[function])[:2] == expected[:2] and json.dumps(DIG) in expected.targets[0]


def test_an_object_is_json_text():
    state = {"open": True, "fault": None, "name": "é", "type": "gate"}
    for record in ({"messages": [user("?"), answer(state)]}, {"prompt": "?", "completion": state}):
        assert read(**record).targets == ['{"open": true, "fault": null, "name": "é", "type": "gate"}<|im_end|>']
    assert read([user("?"), answer([{"a": 1}, 2])]).targets == ['[{"a": 1}, 2]<|im_end|>']


@pytest.mark.parametrize(
    "data",
    [
        [{"text": "Bob"}, {"text": "Ann"}],
        {"type": "text", "value": "Bob", "required": True},
        {"type": "profile", "name": "Bob"},
        [{"type": "PER", "text": "Bob"}],
        [{"type": "file", "name": "a"}],
    ],
)
def test_data_that_looks_like_parts_of_a_message_stays_whole(data):
    assert read(instruction="?", output=data).targets == [f"{json.dumps(data)}<|im_end|>"]
    assert json.dumps(data) in read([user("?"), {"role": "tool", "content": data}, answer("a")]).context


def test_a_prompt_may_be_messages_whose_answers_count_only_where_all_do():
    assert read(prompt=json.dumps(TURNS[:3]), completion=json.dumps(TURNS[3:])).targets == ["seed<|im_end|>"]
    everything = Reader(CHATML, train_on="all")
    assert everything(prompt=TURNS[:3], completion=TURNS[3:]).targets == everything(TURNS).targets


def test_columns_and_fields_that_mean_something_else_are_named():
    found = read(question="Green?", answer="No", label=False, history="Has a cough")
    assert found.targets == ["No<|im_end|>"] and found.notices.split("\n") == [
        "does not read label",
        "does not read history",
    ]
    assert (
        'a message\'s "mood" that the chat template leaves out' in read([user("?"), answer("a", mood="calm")]).notices
    )


def test_results_inside_an_answer_come_between_its_calls_and_its_text():
    whole = answer("Clay.", tool_calls=[call("dig")], tool_responses=[{"name": "dig", "response": "clay"}])
    reader = real("gemma4")
    found = reader([user("?"), whole])
    assert found.text == reader.tokenizer.apply_chat_template([user("?"), whole], tokenize=False)
    assert found.targets[0].endswith("<|tool_response>") and found.targets[1:] == ["Clay.<turn|>"]


def test_two_system_prompts_are_both_kept():
    assert "system\nBe kind.\n\nBe brief.<" in read([SYSTEM, *TURNS], system="Be kind.").text


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": TURNS, "images": ["a.png"]}, '"images", and only text'),
        ({"prompt": "a", "completion": "b", "audio": "a.wav"}, '"audio", and only text'),
        ({"messages": [user([{"type": "image_url", "image_url": {}}]), TURNS[1]]}, "a part of type image_url"),
        ({"messages": [{**TURNS[0], "images": ["a.png"]}, TURNS[1]]}, '"images", and only text'),
        ({"messages": [TURNS[0], answer("a", weight=0.5)]}, "weight of 0.5"),
        ({"messages": [TURNS[0], answer("a", train_detail=[{"train": False}])]}, "parts of its text"),
        ({"messages": [{**TURNS[0], "training": True}, TURNS[1]]}, "train_on all"),
        ({"messages": [TURNS[0], answer("a", tool_calls=False)]}, "a tool call is not an object"),
        ({"messages": [TURNS[0], answer("", tool_calls=[{"function": {"arguments": {}}}])]}, "with a name"),
        ({"messages": [TURNS[0], answer("a", mask=True)]}, "may mean either"),
        ({"messages": [TURNS[0], answer("a", function_calls="f()")]}, 'leaves out the "function_calls"'),
        ({"messages": [TURNS[0], answer([{"type": "tool_use", "name": "f"}])]}, "a part of type tool_use"),
        ({"messages": TURNS, "label": 0}, "may mark a bad answer"),
        ({"messages": TURNS, "loss_scale": "last_round"}, "loss_scale"),
        ({"messages": TURNS, "history": [1]}, '"history" is neither'),
        ({"messages": TURNS, "documents": [{"text": "a"}]}, 'leaves out its "documents"'),
        ({"messages": TURNS[:3], "chosen": TURNS[3], "rejected": TURNS[1]}, "preference pair"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, 4]}, "must not be shifted"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3]}, "3 input_ids and 2 labels"),
        ({"input_ids": [1, 9999]}, "the id 9999"),
        ({"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}, "packed"),
    ],
)
def test_what_cannot_be_honoured_is_refused(record, reason):
    with pytest.raises(Broken, match=reason):
        read(**record)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, "bad answer"),
        ({"prompt": "a", "completion": "b", "label": "FALSE"}, "bad answer"),
        ({"messages": TURNS, "kto_tag": 0}, "bad answer"),
        ({"messages": [TURNS[0], answer("a", weight=0)]}, "weight of 0"),
        ({"messages": [TURNS[0], answer(" ", reasoning="hm")]}, "no answer"),
        ({"input_ids": [1, 2], "labels": [1, -100]}, "no answer"),
    ],
)
def test_a_record_with_nothing_to_learn_is_left_out(record, reason):
    with pytest.raises(Dropped, match=reason):
        read(**record)


def test_an_empty_answer_among_others_is_no_target():
    found = read([TURNS[0], answer(""), *TURNS[2:]])
    assert found.targets == ["seed<|im_end|>"] and "an empty answer" in found.notices


@pytest.mark.parametrize(
    "more",
    [
        {"labels": [-100, -100, 99, 100, 0], "attention_mask": [1, 1, 1, 1, 0]},
        {"completion_mask": "[0, 0, 1, 1, 0]"},
        {"assistant_masks": [0, 1, 1, 1, 0], "labels": [97, -100, 99, 100, 101]},
    ],
)
def test_rows_of_tokens_are_taken_as_they_are(more):
    found = read(input_ids=[97, 98, 99, 100, 101], **more)
    assert found[:2] == ("abcd" if "attention_mask" in more else "abcde", ["cd"])


def test_named_columns_keep_the_input_beside_them(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"instruction": "Add", "input": "1 2", "sum": "3"}])
    for columns, prompt in ((("instruction", "sum"), "Add\n\n1 2"), (("input", "sum"), "1 2")):
        config = ChatConfig(train=tmp_path / "a.jsonl", holdout=0, prompt_column=columns[0], completion_column="sum")
        data = Examples(config).prepare(Chat(tokenizer(), config))
        assert f"user\n{prompt}<|im_end|>" in data.show(data.train[0])[1]


def test_a_dot_reaches_inside_a_column(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"words": {"de": "Eiche", "en": "oak"}, "system": "Translate."}])
    config = ChatConfig(train=tmp_path / "a.jsonl", holdout=0, prompt_column="words.de", completion_column="words.en")
    data = Examples(config).prepare(Chat(tokenizer(), config))
    assert all(part in data.show(data.train[0])[1] for part in ("system\nTranslate.", "user\nEiche", "⟦oak<|im_end|>⟧"))


def test_the_summary_lists_unread_columns_and_counts_what_is_left_out(recipe, said):
    save_model("base")
    rows = [{"messages": TURNS, "id": 1, "context": "woods", "label": "trees"}, {"messages": TURNS, "label": False}]
    write_lines("rows.jsonl", rows)
    assert recipe(f"--model.name base --data.train rows.jsonl --data.holdout 0 {QUICK}", "finetune") == 0
    assert "unused columns: context, id, label" in said() and "1 example marked as a bad answer" in said()


def scrambled(rng, value):
    """The same record, with one value or key somewhere inside it replaced."""
    odd = [None, True, 0, -1, 0.5, "", " ", "[", "{}", "[[]]", "\ud800", "<|im_end|>", "<think>", [], [None], {}, [[1]]]
    odd += [{"type": "text"}, [{"type": None}], [{"type": []}], {"function": 1}, b"\x00", "zQ7k0endX9j", 2**70]
    if not (isinstance(value, list | dict) and value) or rng.random() < 0.15:
        return rng.choice(odd)
    if isinstance(value, list):
        index = rng.randrange(len(value))
        return [*value[:index], *[scrambled(rng, value[index])] * rng.choice([0, 1, 1, 1, 2]), *value[index + 1 :]]
    names = "role content reasoning tool_calls function_call refusal weight name history system tools label input"
    key = rng.choice([*value] * 6 + names.split())
    return {**value, key: scrambled(rng, value.get(key))}


@pytest.mark.parametrize("rounds", [400, pytest.param(20_000, marks=pytest.mark.soak)])
def test_a_damaged_record_gives_a_row_or_a_reason(rounds):
    rng, readers, outcomes = random.Random(0), [read, *map(real, ("qwen3", "gemma", "gptoss"))], Counter()
    parts = [{"type": "reasoning", "text": "hm"}, {"type": "text", "text": "seed"}]
    whole = [
        {"messages": [SYSTEM, user("?"), answer(None, tool_calls=[call("dig")]), {"role": "tool", "content": "a"}]},
        {"messages": [*TURNS[:3], answer(parts)], "tools": [tool("dig")], "chat_template_kwargs": {"a": 1}},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "documents": []},
        {"prompt": TURNS[:3], "completion": TURNS[3:]},
        {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "attention_mask": [1, 1, 1]},
    ]
    for _ in range(rounds):
        record = rng.choice(whole)
        for key in rng.choices(list(record), k=rng.choice([1, 2])):
            record = {**record, key: scrambled(rng, record[key])}
        try:
            outcomes[bool(rng.choice(readers).record(record).targets)] += 1
        except (Broken, Dropped) as reason:
            outcomes[type(reason)] += 1
    assert outcomes.keys() == {True, Broken, Dropped}
