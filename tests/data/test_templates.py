"""What is trained on, through real chat templates and small imitations of others."""

import json
import random
import re
from collections import Counter
from datetime import datetime

import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from tests.data.real_templates import FOLDER, NAMES, OWN, Reader, real, tokenizer_for
from tests.recipes.support import CHATML, QUICK, save_model, tokenizer, write_lines
from tests.support import prose
from toolkit import UsageError
from toolkit.data.examples.chat import encoding
from toolkit.data.examples.chat.template import Template
from toolkit.data.examples.forms import Broken

CHANNELS = (
    "{% for m in messages %}{% if m.role == 'user' %}<|ask|>{{ m.content }}<|next|>{% elif loop.last %}<|say|>"
    "{% if m.thinking %}aside:{{ m.thinking }}<|next|><|say|>{% endif %}aloud:{{ m.content }}<|over|>"
    "{% else %}<|say|>aloud:{{ m.content }}<|next|>{% endif %}{% endfor %}{{ '<|say|>' if add_generation_prompt }}"
)


def user(content):
    return {"role": "user", "content": content}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, value="v", **more):
    return {"type": "function", "function": {"name": name, "arguments": {"place": value}}, **more}


def tool(name):
    parameters = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}}
    function = {"name": name, "description": "Does it.", "parameters": {**parameters, "required": ["place"]}}
    return {"type": "function", "function": function}


def stops_of(reader):
    model = transformers.GenerationMixin()
    model.generation_config = transformers.GenerationConfig()
    reader.chat.teach_stops(model)
    return reader.tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id)


TWO_TURNS = [user("oak?"), answer("acorn"), user("elm?"), answer("seed")]


@pytest.mark.parametrize(
    ("name", "targets", "stops"),
    [
        ("llama3_2", ["acorn<|eot_id|>", "seed<|eot_id|>"], ["<|eot_id|>"]),
        ("llama3_1_v2", ["acorn<|eot_id|>", "seed<|eot_id|>"], ["<|eot_id|>"]),
        ("phi3", ["acorn<|end|>", "seed<|end|>"], ["<|end|>"]),
        ("mistral", [" acorn</s>", " seed</s>"], ["</s>"]),
        ("smolvlm", [" acorn<end_of_utterance>", " seed<end_of_utterance>"], ["<end_of_utterance>"]),
        ("olmo3_instruct", ["acorn<|im_end|>", "seed</s>"], ["</s>", "<|im_end|>"]),
        ("qwen3", ["acorn<|im_end|>", "<think>\n\n</think>\n\nseed<|im_end|>"], ["<|im_end|>"]),
        ("qwen3_5_nothink", ["acorn<|im_end|>", "seed<|im_end|>"], ["<|im_end|>"]),
        ("glm4_7", ["acorn<|user|>", "seed<|user|>"], ["<|user|>", "<|observation|>"]),
        ("gemma4_v10", ["acorn<turn|>", "seed<turn|>"], ["<turn|>", "<|tool_response>"]),
        (
            "cohere2",
            [f"{word}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>" for word in ("acorn", "seed")],
            ["<|END_OF_TURN_TOKEN|>"],
        ),
        (
            "gptoss",
            [f"<|channel|>final<|message|>{word}<|return|>" for word in ("acorn", "seed")],
            ["<|return|>", "<|call|>"],
        ),
    ],
)
def test_targets_and_stops_of_known_families(name, targets, stops):
    reader = real(name)
    assert reader(TWO_TURNS).targets == targets and stops_of(reader) == stops


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("qwen3", "<think>\nwhy\n</think>\n\nacorn<|im_end|>"),
        ("qwen3_5_nothink", "why\n</think>\n\nacorn<|im_end|>"),
        ("gemma4", "<|channel>thought\nwhy\n<channel|>acorn<turn|>"),
        ("gemma4_v10", "<|channel>thought\nwhy\n<channel|>acorn<turn|>"),
        ("deepseek_r1_distill", "why\n</think>\n\nacorn<\uff5cend▁of▁sentence\uff5c>"),
        ("llama3", "<think>\nwhy\n</think>\n\nacorn<|eot_id|>"),
    ],
)
def test_the_last_answers_reasoning_is_a_target_in_any_spelling(name, target):
    reader, parts = real(name), [{"type": "reasoning", "text": "why"}, {"type": "text", "text": "acorn"}]
    spellings = [answer("acorn", **{key: "why"}) for key in ("reasoning_content", "thinking", "reasoning")]
    for message in [*spellings, answer(parts)]:
        assert reader([user("oak?"), message]).targets == [target]
    assert "why" in reader([user("oak?"), answer("<think>\nwhy\n</think>\n\nacorn")]).targets[0]


@pytest.mark.parametrize(("name", "switch"), [("gemma4", "enable_thinking"), ("deepseekv3_v6", "thinking")])
def test_reasoning_that_a_template_drops_is_kept_unless_it_is_turned_off(name, switch):
    messages = [user("oak?"), answer("acorn", reasoning="why")]
    assert "why" in real(name, template_args={switch: True})(messages).targets[0]
    off = real(name, template_args={switch: False})(messages)
    assert "why" not in off.text and "reasoning that the chat template leaves out" in off.notices


def test_reasoning_that_the_prompt_has_opened():
    (target,) = real("deepseek_r1_distill")([user("oak?"), answer("why\n</think>\n\nacorn")]).targets
    assert target.startswith("why\n</think>\n\nacorn<")


def test_a_switch_that_the_template_takes_out_of_a_message():
    source = CHATML.replace("{{ m.content }}", "{{ m.content | replace('/no_think', '') | trim }}")
    read = Reader(source)([user("/no_think oak?"), answer("acorn"), user("elm? /no_think"), answer("seed")])
    assert read[:2] == Reader(CHATML)(TWO_TURNS)[:2]


class Words:
    """Makes the pieces of a record, each with a word of its own."""

    def __init__(self, rng):
        self.rng, self.of = rng, {"context": [], "target": [], "spare": [], "last": []}

    def __call__(self, kind, dressed=True):
        self.of[kind].append(word := f"w{sum(map(len, self.of.values()))}w")
        before = self.rng.choice(["", "", " ", "\n", "<b>", '"é" ', "</s>"])
        after = self.rng.choice(["", "", "?", "\n", "</b>", " 中", "<|im_end|>"])
        return before + word + after if dressed else word


def random_record(rng):
    """Returns the record, its words by what must become of them, and how many turns are trained."""
    new, messages, tools = Words(rng), [], []
    with_tools, with_reasoning = rng.random() < 0.4, rng.random() < 0.4
    if rng.random() < 0.4:
        messages.append({"role": rng.choice(["system", "system", "developer"]), "content": new("context")})
    for left in reversed(range(rng.choice([1, 1, 2, 3, 10]))):
        messages.append(user(new("context")))
        for _ in range(rng.choice([0, 1, 1, 2]) if with_tools else 0):
            calls = [call(new("target", False), new("target", False)) for _ in range(rng.choice([1, 1, 2]))]
            tools += [tool(each["function"]["name"]) for each in calls]
            messages.append(answer(new("spare") if rng.random() < 0.2 else None, tool_calls=calls))
            messages += [{"role": "tool", "content": new("context")} for _ in calls]
        weighted = left and rng.random() < 0.2
        more = {"weight": 0} if weighted else {}
        if with_reasoning and not weighted:
            more["reasoning_content"] = new("spare" if left else "target")
        messages.append(answer(new("context" if weighted else "target"), **more))
    return {"messages": messages, "tools": tools}, new.of


def check_random_records(names, each, seed):
    outcomes = Counter()
    for name in names:
        reader, rng = real(name), random.Random(f"{seed} {name}")
        stops = stops_of(reader)
        for _ in range(each):
            record, words = random_record(rng)
            try:
                read = reader(**record)
            except Broken as reason:
                outcomes[f"{name}: {reason}"] += 1
                continue
            outcomes["taken"] += 1
            trained, where = "".join(read.targets), (name, record, read)
            assert all(word in trained for word in words["target"]), where
            assert all(word in read.context and word not in trained for word in words["context"]), where
            assert all(word in trained or "leaves out" in read.notices for word in words["spare"]), where
            for target in read.targets:  # Generation would write all of it, and then stop.
                spelt = re.sub(r"</s>(?=w\d)|(?<=\dw)<\|im_end\|>(?=.)", "", target, flags=re.DOTALL)
                assert target.endswith(tuple(stops)) and sum(map(spelt.count, stops)) == 1, where
                assert not re.search(r"(?i)(?<!to=)\b(user|human)\b(?!\|>$)", target), where
    return outcomes


@pytest.mark.slow
def test_each_piece_of_a_random_conversation_is_a_target_or_context_or_counted():
    outcomes = check_random_records(OWN, 3, seed=0)
    assert outcomes["taken"] > 0.98 * outcomes.total(), outcomes


@pytest.mark.soak
def test_many_random_conversations_through_every_real_template():
    outcomes = check_random_records(NAMES, 40, seed=1)
    print(outcomes)
    assert outcomes["taken"] > 0.98 * outcomes.total()


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("_training")][::4])
def test_targets_equal_those_that_generation_tags_mark(name):
    """Apart from what the prompt gives already, and from the space after a turn's end."""
    reader = real(name)
    as_parts = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in TWO_TURNS]
    messages = as_parts if re.search("idefics|llava|smolvlm", name) else TWO_TURNS
    tagged = reader.tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    text = reader.tokenizer.decode(
        [each for each, mask in zip(*map(tagged.get, ("input_ids", "assistant_masks")), strict=True) if mask]
    )
    ours = [re.sub(r"<\|user\|>$|<\|return\|>$", "", target).strip() for target in reader(TWO_TURNS).targets]
    match = re.fullmatch(rf"(.*){re.escape(ours[0])}(.*){re.escape(ours[1])}(.*)", text, re.DOTALL)
    assert match and not re.search(r"\w", re.sub(r"<[^<>]*>|assistant|thought", "", "".join(match.groups()))), (
        text,
        ours,
    )


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_large_4", "gemma4_v10", "nemotron_3_nano"])
def test_the_text_is_the_templates_own_and_each_turn_follows_its_prompt(name):
    reader, tools = real(name), [tool("dig")]
    messages = [{"role": "system", "content": "Be brief."}]
    for number in range(12):
        result = {"role": "tool", "content": "same", "name": "dig", "tool_call_id": f"abcdefg{number:02}"}
        messages += [
            user("same"),
            answer("", tool_calls=[call("dig", id=result["tool_call_id"])]),
            result,
            answer("same"),
        ]
    read = reader(messages, tools=tools)
    assert read.text == reader.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    assert len(read.targets) == 24 and read.targets[:22] == read.targets[:2] * 11


def test_a_date_is_the_same_on_any_day():
    source = "{{ strftime_now('%d %b %Y, %-d.%-m.') }} {{ strftime_now('%Y')|int - 1 }}\n" + CHATML
    assert Reader(source)(TWO_TURNS).text.startswith("01 Jan 2025, 1.1. 2024\n<|im_start|>")
    assert "2025-01-01" in (text := real("gptoss")(TWO_TURNS).text) and f"{datetime.now():%Y-%m-%d}" not in text


@pytest.mark.parametrize(
    ("source", "targets"),
    [
        (
            "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ '<|a|>' if m.role == 'assistant' }}<|b|>"
            "{% endfor %}<|assistant|>{# <|user|> #}",
            ["acorn<|a|><|b|>", "seed<|a|><|b|>"],
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n\\n' if not loop.last }}{% endfor %}"
            "{{ '\\n\\nassistant:' if add_generation_prompt else eos_token }}",
            [" acorn</s>", " seed</s>"],
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
            "{{ '\\n---\\nassistant: ' if add_generation_prompt }}",
            ["acorn</s>", "seed</s>"],
        ),
    ],
    ids=["always adds a header", "ends only the last turn", "prompts in another way"],
)
def test_unusual_templates(source, targets):
    assert Reader(source)(TWO_TURNS).targets == targets


def test_tools_that_move_to_the_last_of_equal_prompts():
    source = (
        "{% set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}{% for m in messages %}"
        "{% if m.role == 'user' %}{{ tools[0].function.name if m == last }}<|ask|>{{ m.content }}<|say|>"
        "{% elif m.role == 'tool' %}<|got|>{{ m.content }}<|say|>"
        "{% else %}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}<|over|>{% endif %}{% endfor %}"
    ).replace("tools[0].function.name if", "tools[0].function.name if tools and")
    reader = Reader(source)
    messages = [user("more"), answer("a"), user("why"), answer("b"), user("more"), answer("c")]
    read = reader(messages, tools=[tool("dig")])
    assert read.targets == ["a<|over|>", "b<|over|>", "c<|over|>"]
    assert read.text == reader.tokenizer.apply_chat_template(messages, tools=[tool("dig")], tokenize=False)


@pytest.mark.parametrize("written", ["{{ 'args ' + c.function.arguments }}", "args {{ c.function.arguments }}"])
def test_arguments_are_json_text_for_a_template_that_prints_them(written):
    source = CHATML.replace("{{ call.function | tojson }}", "{{ c.function.name }} " + written).replace(
        "for call", "for c"
    )
    (target,) = Reader(source)([user("?"), answer(None, tool_calls=[call("dig")])]).targets
    assert target == '<call>dig args {"place": "v"}</call><|im_end|>'


def test_what_a_template_cannot_say_is_said_another_way_and_counted():
    system, gemma = {"role": "developer", "content": "Be brief."}, real("gemma")
    read = gemma([system, *TWO_TURNS])
    assert "user\nBe brief.\n\noak?" in read.text and "joins a user's turn" in read.notices
    read = gemma([user("oak"), user("or ash?"), answer("acorn")])
    assert "oak\n\nor ash?" in read.text and "joined" in read.notices

    calls = [call("dig", id="1"), call("saw", id="2")]
    results = [{"role": "tool", "content": f"did {n}", "tool_call_id": n} for n in "21"]
    read = real("llama3_1")([user("?"), answer(None, tool_calls=calls), *results, answer("ok")])
    assert re.findall(r"dig|saw|did \d", read.text) == ["saw", "did 2", "dig", "did 1"]
    with pytest.raises(Broken, match="single tool-calls"):
        real("llama3_1")([user("?"), answer(None, tool_calls=calls)])
    with pytest.raises(Broken, match="leaves out"):
        real("gptoss")([user("?"), answer(None, tool_calls=calls)])


def test_a_template_without_tools_is_exported_with_them(recipe, said):
    save_model("base", template=(FOLDER / "smollm2.jinja").read_text())
    messages = [user("?"), answer("", tool_calls=[call("dig")]), {"role": "tool", "content": "clay"}, answer("Clay.")]
    write_lines("rows.jsonl", [{"messages": messages, "tools": [tool("dig")]}])
    flags = f"--model.name base --data.train rows.jsonl --data.holdout 0 --output_dir run {QUICK}"
    assert recipe(f"{flags} --preview 1", "finetune") == 0 and recipe(flags, "finetune") == 0
    before, after = map(transformers.AutoTokenizer.from_pretrained, ("base", "run/model"))
    prompt = after.apply_chat_template(messages[:1], tools=[tool("dig")], tokenize=False, add_generation_prompt=True)
    assert json.dumps(tool("dig")) in prompt
    assert prompt + '⟦<tool_call>\n{"name": "dig", "arguments": {"place": "v"}}\n</tool_call><|im_end|>⟧' in said()
    assert after.apply_chat_template(TWO_TURNS) == before.apply_chat_template(TWO_TURNS)


def test_the_export_stops_where_a_turn_ends_and_not_inside_one(recipe):
    made = tokenizer_for(CHANNELS)
    inside = made.convert_tokens_to_ids("<|next|>")
    save_model("base", vocab_size=len(made), eos_token_id=[made.eos_token_id, inside])
    made.save_pretrained("base")
    turns = [user("a"), answer("x", thinking="hm"), user("b"), answer("y", thinking="so")]
    write_lines("rows.jsonl", [{"messages": turns}, {"messages": turns}, {"messages": [user("c"), *turns[1:2]]}])
    flags = "--data.train rows.jsonl --data.holdout 0 --max_steps 80 --batch_size 3 --optim.lr 1e-2 --output_dir run"
    assert recipe(f"--model.name base {flags} {QUICK}", "finetune") == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    for prompt, expected in (("c", "aside:hm<|next|><|say|>aloud:x<|over|>"), ("a", "aloud:x<|over|>")):
        inputs = made.apply_chat_template([user(prompt)], add_generation_prompt=True, return_tensors="pt")
        assert made.decode(model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]) == expected


def test_arguments_reach_the_template_from_the_flag_and_from_a_row():
    quick, empty = {"enable_thinking": False}, "<think>\n\n</think>\n\n"
    assert real("qwen3")(TWO_TURNS[:2], chat_template_kwargs=quick).targets == ["acorn<|im_end|>"]
    reader = real("qwen3", template_args=quick)
    assert reader(TWO_TURNS[:2]).targets == ["acorn<|im_end|>"]
    assert reader(TWO_TURNS[:2], chat_template_kwargs='{"enable_thinking": true}').targets[0].startswith(empty)
    assert (
        "template arguments that the chat template leaves out"
        in reader(TWO_TURNS, chat_template_kwargs={"x": 1}).notices
    )
    with pytest.raises(Broken, match="tokenize is not an argument"):
        reader(TWO_TURNS, chat_template_kwargs={"tokenize": True})
    with pytest.raises(UsageError, match="template_args.thinking is no argument"):
        real("qwen3", template_args={"thinking": False})


def test_reasoning_tags_that_are_special_tokens_stay_tokens():
    made = tokenizer((FOLDER / "qwen3.jinja").read_text())
    made.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]})
    read = Reader(None, made)([user("?"), answer("<think>why</think>acorn")])
    assert read.targets == ["<think>\nwhy\n</think>\n\nacorn<|im_end|>"] and "stays text" not in read.notices


def test_the_work_grows_linearly_with_the_turns(monkeypatch):
    reader, rendered, render = real("qwen3"), [], Template.render
    reader(TWO_TURNS)
    monkeypatch.setattr(
        Template, "render", lambda *given, **more: rendered.append(text := render(*given, **more)) or text
    )
    sizes = []
    for turns in (100, 400):
        assert len(reader(TWO_TURNS[:2] * turns).targets) == turns
        sizes.append(sum(map(len, rendered)))
        rendered.clear()
    assert sizes[1] < 4.4 * sizes[0]


@pytest.mark.parametrize("kind", ["bytes", "words", "no words"])
def test_a_long_text_in_parts_has_the_tokens_of_the_whole(monkeypatch, kind):
    backend = Tokenizer(models.BPE())
    if kind == "no words":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel() if kind == "bytes" else pre_tokenizers.Metaspace()
    text = prose(3000) + "a" * 9001 + " 中文" * 2000 + prose(2000, seed=1)
    backend.train_from_iterator(
        [text[:3000], "a" * 99, " 中文"], trainers.BpeTrainer(vocab_size=150, show_progress=False)
    )
    monkeypatch.setattr(encoding, "PART", 4096)
    blocks, whole = list(encoding._in_parts(backend, text)), backend.encode(text)
    assert len(blocks) > 4
    assert [(id, (start, end)) for block in blocks for id, start, end in block.tolist()] == list(
        zip(whole.ids, whole.offsets, strict=True)
    )


def test_a_row_is_not_tokenized_far_past_what_is_kept(monkeypatch):
    parts, in_parts = [], encoding._in_parts
    monkeypatch.setattr(encoding, "_in_parts", lambda *given: (parts.append(len(b)) or b for b in in_parts(*given)))
    reader = Reader(CHATML, seq_len=50)
    read = reader([user("?"), answer("word " * 10**6)])
    assert sum(parts) < 40_000 and read.targets == ["word " * 6 + "w"] and "are cut" in read.notices
    assert "are cut" in reader([user("?"), answer("a"), user("b" * 10**6), answer("c")]).notices
    assert "are cut" not in reader([user("?"), answer("a"), user("b" * 10**6)]).notices
