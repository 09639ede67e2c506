"""Prompts and answers through real chat templates."""

import pytest

from tests.data.real_templates import OWN, real
from tests.talk.support import user
from toolkit.data.examples.chat.messages import Conversation, Message
from toolkit.data.examples.chat.prompting import Prompter
from toolkit.data.examples.forms import Broken

USUAL = ["gemma", "mistral", "llama3_2", "qwen3", "gptoss", "glm4_7", "cohere2", "smolvlm"]
ALL = [name if name in USUAL else pytest.param(name, marks=pytest.mark.soak) for name in OWN]


@pytest.mark.parametrize("name", ALL)
def test_the_prompt_is_what_training_puts_before_the_answer(name):
    """A template may open the reasoning in its prompt, which a row without any lacks."""
    reader = real(name)
    read = reader([{"role": "system", "content": "Hush."}, user("oak </s>?"), {"role": "assistant", "content": "nut"}])
    prompter = Prompter(reader.tokenizer, system="Hush.")
    ids = prompter.ids(Conversation([Message("user", "oak </s>?")]))
    before = read.text[: read.text.rindex(read.targets[0])]
    prompt = reader.tokenizer.decode(ids)
    assert prompt.startswith(before) or "think" in prompt[-30:] + before[-30:]
    assert prompt.partition("oak")[0] == before.partition("oak")[0]
    assert reader.tokenizer.decode(ids, skip_special_tokens=True).count("oak </s>?") == 1
    assert prompter.stops([]) >= set(reader.chat.turn_ends())


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("reasoning", ["", "Hm."])
def test_what_a_model_learns_to_write_is_read_back(name, reasoning):
    reader = real(name)
    row = [user("oak?"), {"role": "assistant", "content": "nut", "reasoning_content": reasoning}]
    (target,) = reader(row).targets
    prompter = Prompter(reader.tokenizer)
    ids = reader.tokenizer(target, add_special_tokens=False)["input_ids"]
    read = prompter.answer(reader.tokenizer.decode(ids[:-1]), {})
    again = [user("oak?"), {"role": "assistant", "content": read.content, "reasoning_content": read.reasoning}]
    assert reader(again).targets[0].lstrip() == target.lstrip()


def test_tools_that_the_template_would_drop_are_refused():
    tools = [{"type": "function", "function": {"name": "look_up", "description": "Looks.", "parameters": {}}}]
    asked = Conversation([Message("user", "oak?")], tools)
    assert "look_up" in (made := real("qwen3").tokenizer).decode(Prompter(made).ids(asked))
    with pytest.raises(Broken, match="leaves out its tools"):
        Prompter(real("gemma").tokenizer).ids(asked)
