"""What all of a model's training conversations had in common, so that it can be prompted in the same way."""

from collections.abc import Iterable, Mapping
from typing import Any

from toolkit.data.examples.chat.messages import Conversation
from toolkit.data.vocabulary import Tokenizer

Setup = dict[str, Any]
"""Arguments of the template by their names, and the system prompt under `SYSTEM`."""

SYSTEM = "system prompt"  # No argument can have this name.
_FIELD = "toolkit_chat_setup"


def setup_of(conversation: Conversation) -> Setup:
    setup = {name: value for name, value in conversation.arguments.items() if name != "documents"}
    if conversation.messages[0].role in ("system", "developer"):
        setup[SYSTEM] = conversation.messages[0].content
    return setup


def in_common(first: Setup | None, second: Setup) -> Setup:
    """`first` is None before there is any."""
    if first is None:
        return second
    return {name: value for name, value in first.items() if name in second and second[name] == value}


def note_setup(tokenizer: Tokenizer, template_args: Mapping[str, Any], of_sources: Iterable[Setup]) -> None:
    """It is saved in tokenizer_config.json, so it goes wherever the template goes."""
    shared = None
    for setup in of_sources:
        shared = in_common(shared, setup)
    tokenizer.init_kwargs.pop(_FIELD, None)  # That of an earlier stage.
    if setup := {**template_args, **(shared or {})}:
        tokenizer.init_kwargs[_FIELD] = setup


def noted_setup(tokenizer: Tokenizer) -> Setup:
    noted = getattr(tokenizer, "init_kwargs", {}).get(_FIELD)
    return dict(noted) if isinstance(noted, dict) else {}
