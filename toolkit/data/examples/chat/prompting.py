"""Put a conversation to a model as its training rows were put, and read what it writes as a message."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

from toolkit.data.examples.chat.encoding import SpecialTokens
from toolkit.data.examples.chat.messages import Conversation, Message
from toolkit.data.examples.chat.repairs import alternatives
from toolkit.data.examples.chat.setup import SYSTEM, noted_setup
from toolkit.data.examples.chat.stops import Stops
from toolkit.data.examples.chat.template import SAID, THOUGHT, USER, Template
from toolkit.data.examples.forms import Broken
from toolkit.data.readers.records import NOT_UNICODE, is_unicode
from toolkit.data.vocabulary import Tokenizer
from toolkit.errors import UsageError

NO_TEMPLATE = "the model has no chat template, so it takes only a bare text. Give it one with --data.chat_template."


class Prompter:
    """It has the system prompt and the template's arguments that the tokenizer notes, unless it is given others.

    A `raw` one passes a text on as it is, and so does that of a tokenizer with no template.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_args: Mapping[str, Any] | None = None,
        system: str | None = None,
        *,
        raw: bool = False,
        reads_special_tokens: bool = False,
    ) -> None:
        self.tokenizer, self.reads_special_tokens = tokenizer, reads_special_tokens
        self.has_template = bool(tokenizer.chat_template) and not raw
        noted = noted_setup(tokenizer) if self.has_template else {}
        trained_system = noted.pop(SYSTEM, "")
        self.system = trained_system if system is None else system
        self.arguments = noted | dict(template_args or {})
        self._special = SpecialTokens(tokenizer)
        sources = tokenizer.chat_template
        self._sources = sources if isinstance(sources, dict) else {"default": sources}

    @cached_property
    def _template(self) -> Template:
        if "default" not in self._sources:
            raise UsageError("The model has several chat templates and no default. Give --data.chat_template.")
        return Template(self.tokenizer, self._sources["default"], self.arguments)

    @cached_property
    def _template_for_tools(self) -> Template:
        if "tool_use" not in self._sources:
            return self._template
        return Template(self.tokenizer, self._sources["tool_use"], self.arguments, needs_tools=True)

    def stops(self, of_model: list[int]) -> set[int]:
        """The model's own stop tokens, with those that end a turn and without those that stand within one."""
        found = {*(of_model or [self.tokenizer.eos_token_id])} - {None}
        if self.has_template:
            with suppress(UsageError):  # A template that marks no end leaves it to the model.
                turn, to_ids = Stops(self._template), self.tokenizer.convert_tokens_to_ids
                found = found - set(to_ids(list(turn.inner))) | set(to_ids(turn.tokens))
        return found

    def completed(self, conversation: Conversation) -> Conversation:
        """With the system prompt and the arguments, where it has none of its own."""
        messages = conversation.messages
        if self.system and not messages[0].is_instruction:
            messages = [Message("system", self.system), *messages]
        return Conversation(messages, conversation.tools, self.arguments | conversation.arguments)

    def ids(self, conversation: Conversation, keeps_end: bool = False) -> list[int]:
        """Up to where the answer begins. Raises Broken. Only an encoder `keeps_end`, the token after a bare text."""
        conversation = self.completed(conversation)
        if not all(is_unicode(message.content) for message in conversation.messages):
            raise Broken(NOT_UNICODE)
        if self.has_template:
            return self._rendered_ids(conversation)
        if len(conversation.messages) > 1 or conversation.tools:
            raise Broken(NO_TEMPLATE)
        text, splits = conversation.messages[0].content, not self.reads_special_tokens
        ids = self.tokenizer(text, split_special_tokens=splits, verbose=False)["input_ids"]
        if not keeps_end and ids[-1:] == [self.tokenizer.eos_token_id]:
            ids = ids[:-1]
        return ids or [self.tokenizer.eos_token_id]

    def _rendered_ids(self, conversation: Conversation) -> list[int]:
        template = self._template_for_tools if conversation.tools else self._template
        conversation, text = _rendered(template, conversation)
        if not is_unicode(text):
            raise Broken(NOT_UNICODE)
        functions = (tool.get("function", tool) for tool in conversation.tools)
        names = [str(each.get("name", "")) for each in functions if isinstance(each, dict)]
        if not all(name in text or json.dumps(name) in text for name in names):
            raise Broken("the chat template leaves out its tools. Give one that has them with --data.chat_template.")
        if "documents" in conversation.arguments.keys() - template.words:
            raise Broken('the chat template leaves out its "documents". Put them into a message.')
        defused = conversation if self.reads_special_tokens else self._special.defused(conversation)
        if defused == conversation:
            return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        blank = template.render(defused, prompt=True)
        if len(blank) != len(text) or not self.tokenizer.is_fast:
            raise Broken("it spells a special token, which cannot be kept as text here. Add --data.special_tokens.")
        return self._special.ids(text, blank)

    def answer(self, text: str, arguments: Mapping[str, Any]) -> Message:
        """What the model wrote, without what the template itself puts around its reasoning and its words."""
        if not self.has_template:
            return Message("assistant", text)
        opening, _, closing = self._turn(Message("assistant", SAID), arguments).partition(SAID)
        for token in reversed(self._template.tokens_in(closing)):
            text = text.removesuffix(token)
        before, _, rest = self._turn(Message("assistant", SAID, THOUGHT), arguments).partition(THOUGHT)
        between, shows_both, _ = rest.partition(SAID)
        own_opening, own_closing = self._template.reasoning_tags
        if not shows_both:  # Training reads a <think> block where it stands, and no other tags.
            between = "" if "</think>" in own_closing else own_closing
        if not (between.strip() and between.strip() in text):
            return Message("assistant", text.removeprefix(opening))
        reasoning, _, content = text.partition(between.strip())
        for tag in (before, own_opening):
            reasoning = reasoning.lstrip().removeprefix(tag.strip())
        return Message("assistant", content.lstrip(), reasoning.strip())

    def _turn(self, answer: Message, arguments: Mapping[str, Any]) -> str:
        """What follows the prompt in the rendering of an answer."""
        prompt = self._template.probe(USER, prompt=True, **arguments)
        whole = self._template.probe(USER, answer, **arguments)
        return whole[len(self._template.shared_start(prompt, whole)) :]


def _rendered(template: Template, conversation: Conversation) -> tuple[Conversation, str]:
    """Under the repairs that training makes, where the template refuses the messages or drops a system prompt."""
    own = list(map(template.adapted, conversation.messages))
    problems = []
    for messages in chain([own], (repaired for repaired, _ in alternatives(own))):
        repaired = replace(conversation, messages=messages)
        try:
            text = template.render(repaired, prompt=True)
        except Broken as problem:
            problems.append(problem)
            continue
        if _has_every_instruction(template, repaired):
            return repaired, text
        problems.append(Broken("the chat template leaves out its system prompt."))
    raise problems[0]


def _has_every_instruction(template: Template, conversation: Conversation) -> bool:
    """Seen by marks in their place, since a template may trim or escape their words."""
    number = sum(message.is_instruction for message in conversation.messages)
    marked = [replace(each, content=SAID) if each.is_instruction else each for each in conversation.messages]
    return not number or template.render(replace(conversation, messages=marked), prompt=True).count(SAID) >= number
