import json
from itertools import groupby

import pytest
from tokenizers import processors

from tests.recipes.support import CHATML, tokenizer, write_lines
from toolkit import UsageError
from toolkit.data import Chat, ChatConfig, Examples

TAGGED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STRIPPING = CHATML.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
PREFILLING = CHATML.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
TRAILING_EOS = CHATML.replace("assistant\n{% endif %}", "assistant\n{% else %}{{ eos_token }}{% endif %}")
MOVING_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[I]{{ messages[0].content if loop.revindex <= 2 }}"
    "{{ m.content }}[/I]{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(contents)]


def encode(tmp_path, rows, template=CHATML, made=None, **settings):
    """For each row, its ids and the texts of its trained stretches."""
    write_lines(tmp_path / "rows.jsonl", rows)
    made, config = made or tokenizer(template), ChatConfig(train=tmp_path / "rows.jsonl", holdout=0, **settings)
    stored, found = Examples(config).prepare(Chat(made, config)).train.parts[0].stored, []
    for ids, marks, _ in (stored[index] for index in range(len(stored))):
        runs = groupby(zip(ids.tolist(), marks, strict=True), lambda pair: pair[1])
        found.append((ids.tolist(), [made.decode([token for token, _ in run]) for trained, run in runs if trained]))
    return found


@pytest.mark.parametrize("template", [CHATML, TAGGED, STRIPPING, PREFILLING, TRAILING_EOS])
def test_the_exact_mask_where_the_user_repeats_the_answer(tmp_path, template):
    messages = chat("Say yes", "yes", "yes", "é yes")
    ((ids, trained),) = encode(tmp_path, [{"messages": messages}], template)
    assert trained == ["yes<|im_end|>", "é yes<|im_end|>"]
    assert ids == tokenizer(template).apply_chat_template(messages)["input_ids"]
    assert tokenizer().decode(ids).count("yes") == 4


def test_the_mask_equals_that_of_generation_tags(tmp_path):
    messages = chat("a", "b", "b", "a")
    tagged = tokenizer(TAGGED).apply_chat_template(messages, return_assistant_tokens_mask=True)
    write_lines(tmp_path / "a.jsonl", [{"messages": messages}])
    config = ChatConfig(train=tmp_path / "a.jsonl", holdout=0)
    assert (
        Examples(config).prepare(Chat(tokenizer(), config)).train.parts[0].stored[0].marks.tolist()
        == tagged["assistant_masks"]
    )


def test_stripped_reasoning_and_a_moving_system_prompt(tmp_path):
    rows = [{"messages": chat("q", "<think>hm</think>one", "one", "<think>so</think>two")}]
    assert encode(tmp_path, rows, STRIPPING)[0][1] == ["one<|im_end|>", "<think>so</think>two<|im_end|>"]
    rows = [{"messages": [{"role": "system", "content": "S"}, *chat("q", "one", "r", "two")]}]
    template = MOVING_SYSTEM.replace("messages[1:]", "messages if m.role != 'system'")
    assert encode(tmp_path, rows, template)[0][1] == ["one<|endoftext|>", "two<|endoftext|>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for m in messages[-3:] %}{{ m.content }}<|im_end|>{% endfor %}", "leaves out message 1"),
        ("{% for m in messages %}{{ m.content }} {% endfor %}", "could not learn to stop"),
        (None, "--data.chat_template"),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused(tmp_path, template, message):
    with pytest.raises(UsageError, match=message):
        encode(tmp_path, [{"messages": chat("a", "b", "c", "d", "e", "f")}], template)


def test_tool_calls(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"x": 1.5}'}}
    messages = [*chat("sum?"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "3"}, {"role": "assistant", "content": "3"}]
    shared = [
        ("human", "sum?"),
        ("function_call", '{"name": "add", "arguments": {"x": 1.5}}'),
        ("observation", "3"),
        ("gpt", "3"),
    ]
    first, second = encode(
        tmp_path, [{"messages": messages}, {"conversations": [{"from": a, "value": b} for a, b in shared]}]
    )
    assert first == second and first[1] == [
        '<call>{"name": "add", "arguments": {"x": 1.5}}</call><|im_end|>',
        "3<|im_end|>",
    ]
    assert encode(tmp_path, [{"messages": messages}], TAGGED)[0][1] == [
        '<tool_call>\n{"name": "add", "arguments": {"x": 1.5}}\n</tool_call><|im_end|>',
        "3<|im_end|>",
    ]


def test_every_spelling_of_an_example_gives_the_same_row(tmp_path):
    rows = [
        {"messages": chat("Add\n\n1 2", "3")},
        {"Messages": json.dumps(chat("Add\n\n1 2", "3"))},
        {"conversations": [{"from": "Human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]},
        {"prompt": "Add\n\n1 2", "completion": 3},
        {"prompt": chat("Add\n\n1 2"), "completion": chat("", "3")[1:]},
        {"instruction": "Add", "input": "1 2", "output": "3"},
        {"instruction": "Add\n\n1 2", "input": "", "output": "3"},
    ]
    found = encode(tmp_path, rows)
    assert (
        found
        == found[:1] * 7
        == encode(tmp_path, [{"q": "Add\n\n1 2", "a": "3"}] * 7, prompt_column="q", completion_column="a")
    )


def test_a_base_model_gets_one_bos_and_keeps_eos_as_a_target(tmp_path):
    def base():
        made = tokenizer(None)
        made.bos_token = "<|im_start|>"
        made.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<|im_start|> $A", special_tokens=[("<|im_start|>", 257)]
        )
        assert made.pad_token == made.eos_token
        return made

    rows = [{"prompt": "a", "completion": "b"}]
    assert encode(tmp_path, rows, made=base()) == [([257, 97, 98, 256], ["b<|endoftext|>"])]
    ((ids, trained),) = encode(tmp_path, rows, made=base(), chat_template="plain")
    assert ids.count(257) == 1 and trained == ["b<|endoftext|>"] and "Assistant:" in base().decode(ids)


def test_cut_empty_and_special_rows_are_counted(tmp_path, said):
    rows = [chat("q", "a" * 50), chat("q" * 50, "a"), chat("q", " "), chat("<|im_end|>", "x<|im_end|>y")]
    found = encode(tmp_path, [{"messages": messages} for messages in rows], seq_len=45)
    assert [len(ids) for ids, _ in found] == [46, 43] and found[1][1] == ["x<|im_end|>y<|im_end|>"]
    for count in (
        "1 of 2 examples are cut",
        "1 example with no target",
        "1 example with no answer",
        "1 of 2 examples spell",
    ):
        assert count in said()
    with pytest.raises(UsageError, match="no usable example.*--data.seq_len 5"):
        encode(tmp_path, [{"messages": rows[0]}], seq_len=5)


def test_which_turns_count(tmp_path):
    rows = [{"messages": chat("a", "b", "c", "d")}]
    assert encode(tmp_path, rows, train_on="last")[0][1] == ["d<|im_end|>"]
    assert encode(tmp_path, rows, train_on="all")[0][1][0].startswith("user\na")


def test_what_the_template_leaves_out_is_counted(tmp_path, said):
    messages = [{"role": "system", "content": "Be brief"}, *chat("q", "<think>hmm</think>one", "r", "two")]
    template = STRIPPING.replace("in messages", "in messages if m.role != 'system'")
    encode(
        tmp_path,
        [{"messages": messages, "tools": [{"function": {"name": "add"}}]}, {"messages": chat("a", "b")}],
        template,
    )
    for kind in ("system text that joins a user's turn", "reasoning that the chat template", "tools that the chat"):
        assert f"1 of 2 examples have {kind}" in said()


def test_arrow_adds_no_arguments_to_tool_calls():
    import datasets

    def calling(**arguments):
        return {
            "messages": [
                *chat("q"),
                {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]},
            ]
        }

    config = ChatConfig(train=datasets.Dataset.from_list([calling(city="Paris"), calling(amount=3)]), holdout=0)
    data = Examples(config).prepare(Chat(tokenizer(), config))
    assert '{"city": "Paris"}' in data.show(data.train[0])[1] and "null" not in data.show(data.train[1])[1]


def test_an_empty_prompt_is_counted(tmp_path, said):
    (tmp_path / "rows.csv").write_text("question,answer\n,a\nb,c\n")
    config = ChatConfig(train=tmp_path / "rows.csv", holdout=0)
    assert len(Examples(config).prepare(Chat(tokenizer(), config)).train) == 2
    assert "1 of 2 examples have an empty prompt" in said()
