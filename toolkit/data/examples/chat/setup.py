"""What all of a model's training conversations had in common, so that it can be prompted in the same way."""

from collections.abc import Iterable, Mapping
from typing import Any

from toolkit.data.examples.chat.messages import Conversation
from toolkit.data.vocabulary import Tokenizer
from toolkit.loaded_info import tokenizer_info

Setup = dict[str, Any]
"""Arguments of the template by their names, and the system prompt under `SYSTEM`."""

SYSTEM = "system prompt"  # No argument can have this name.
_FIELD = "toolkit_chat_setup"
_LEFT_OUT = "(left out)"


def setup_of(conversation: Conversation) -> Setup:
    setup = {name: value for name, value in conversation.arguments.items() if name != "documents"}
    if conversation.messages[0].is_instruction:
        setup[SYSTEM] = conversation.messages[0].content
    return setup


def in_common(first: Setup | None, second: Setup) -> Setup:
    """`first` is None before there is any."""
    if first is None:
        return second
    return {name: value for name, value in first.items() if name in second and second[name] == value}


def is_shareable(name: str, value: object) -> bool:
    """A switch or a number is. A text may be private, and so may a list or a map."""
    return name == "reasoning_effort" or not isinstance(value, str | list | dict)


def note_setup(tokenizer: Tokenizer, template_args: Mapping[str, Any], of_sources: Iterable[Setup]) -> None:
    """The part that `is_shareable` is saved in tokenizer_config.json, so it goes wherever the template goes."""
    shared = None
    for setup in of_sources:
        shared = in_common(shared, setup)
    setup = tokenizer_info(tokenizer).chat_setup = {**template_args, **(shared or {})}
    tokenizer.init_kwargs.pop(_FIELD, None)  # That of an earlier stage.
    if setup:
        saved = {name: value if is_shareable(name, value) else _LEFT_OUT for name, value in setup.items()}
        tokenizer.init_kwargs[_FIELD] = saved


def noted_setup(tokenizer: Tokenizer) -> Setup:
    saved = {name: value for name, value in _saved_setup(tokenizer).items() if value != _LEFT_OUT}
    return saved | tokenizer_info(tokenizer).chat_setup


def lacking_setup(tokenizer: Tokenizer) -> list[str]:
    """The names of what the model was trained with, and is not known here."""
    return sorted(_saved_setup(tokenizer).keys() - noted_setup(tokenizer).keys())


def _saved_setup(tokenizer: Tokenizer) -> Setup:
    saved = tokenizer.init_kwargs.get(_FIELD)
    return saved if isinstance(saved, dict) else {}
