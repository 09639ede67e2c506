"""The form of conversations and instructions."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from toolkit.console import plural
from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.examples.chat.encoding import SpecialTokens
from toolkit.data.examples.chat.messages import Conversation, Message
from toolkit.data.examples.chat.records import as_pair_if_prompt, chat_schema, is_pair, is_tokenized, read_conversation
from toolkit.data.examples.chat.rendering import Rendering
from toolkit.data.examples.chat.setup import note_setup, setup_of
from toolkit.data.examples.chat.stops import Stops
from toolkit.data.examples.chat.targets import fitted, last_answer, marked_tokens, targets_of
from toolkit.data.examples.chat.template import Template, reserved_arguments
from toolkit.data.examples.chat.tools_as_text import uses_tools, with_tools
from toolkit.data.examples.chat.turns import Turns
from toolkit.data.examples.forms import (
    Broken,
    Dropped,
    Encoded,
    Form,
    Notes,
    Question,
    Sets,
    length_limit,
)
from toolkit.data.examples.generation import stop_ids
from toolkit.data.examples.store import Example, Stored
from toolkit.data.examples.token_rows import TokenRows
from toolkit.data.hub import Repository
from toolkit.data.previews import show_prompt, show_row
from toolkit.data.readers.records import NOT_UNICODE, Schema, Values, is_unicode
from toolkit.data.rows import IGNORE, Row, answer_row, collate_rows, is_prompt_alone
from toolkit.data.vocabulary import Tokenizer
from toolkit.errors import UsageError
from toolkit.loaded_info import loaded_info
from toolkit.loader.costs import size_of
from toolkit.migration.examples import Trait
from toolkit.settings import SettingError, asked, derive, setting

_FILES = (".jinja", ".jinja2", ".j2", ".txt")
NO_TEMPLATE = "The model has no chat template for conversations. Give it one: --data.chat_template plain."
_TOOLS_AS_TEXT = "use tools, which the chat template lacks: it is extended by <tool_call> tags, in the export too"

# Both are made of plain text and EOS, so they need no new token.
_PLAIN = (
    "{% for m in messages %}{{ m.role | capitalize }}:{{ '\\n' }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ (call.function or call) | tojson }}{% endfor %}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)
_TOOLS = "{% if tools %}Tools:{{ '\\n' }}{{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
_JOINED = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"


@dataclass
class ChatConfig(DataConfig):
    """Where the data is, how to read it, and how a conversation becomes tokens and targets."""

    seq_len: int = setting(0, minimum=0)
    """Input tokens per row. A longer example is cut and counted, or in a given evaluation set scored in windows.
    0 means the model's limit; for plain text, 512."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """The tokens that count: every assistant turn, only the last one, or the whole conversation."""
    chat_template: str | None = None
    """plain, a Jinja file, or a model whose template to borrow. Unset: the model's own; without one, a prompt and its
    completion are simply joined."""
    template_args: dict[str, Any] = setting(dict)
    """Arguments of the chat template for all rows, one flag each: --data.template_args.enable_thinking false. A row's
    own chat_template_kwargs win."""


class Chat(Form):
    """The form of conversations and instructions. It sets the tokenizer's template, where the config names one.

    With `keeps_unlabelled`, a training record that does not end with an answer gives a row with only a `prompt`.
    """

    def __init__(self, tokenizer: Tokenizer, config: ChatConfig, *, keeps_unlabelled: bool = False) -> None:
        if keeps_unlabelled and config.train_on == "all":
            raise SettingError("data.train_on", "all leaves no prompt to sample an answer for. Drop it.")
        self.keeps_unlabelled = keeps_unlabelled
        if not tokenizer.is_fast or tokenizer.eos_token is None:
            raise UsageError("Fine-tuning needs a fast tokenizer with an end-of-text token. Set --model.tokenizer.")
        adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        bos = "{{ bos_token }}" if adds_bos else ""
        if config.chat_template:
            plain = config.chat_template.lower() == "plain"
            tokenizer.chat_template = bos + _TOOLS + _PLAIN if plain else _find_template(config.chat_template)
        self.config, self.train_on = config, config.train_on
        self.limit = length_limit(tokenizer, config, "seq_len")
        self._special, self._token_rows = SpecialTokens(tokenizer), TokenRows(tokenizer)
        self._has_template = bool(tokenizer.chat_template)
        self._joined = bos + _JOINED
        sources = tokenizer.chat_template or self._joined
        self._sources = dict(sources) if isinstance(sources, dict) else {"default": sources}
        self._train: Sequence[Stored] = ()
        words = {word for source in self._sources.values() for word in re.findall(r"\w+", source)}
        for name in config.template_args:
            if name in reserved_arguments(tokenizer) or name not in words:
                raise SettingError(f"data.template_args.{name}", "is no argument of this chat template. Drop it.")
        super().__init__(tokenizer, tokenizer.chat_template, self.limit, self.train_on, config.template_args)

    @cached_property
    def _turns(self) -> Turns:
        if (source := self._sources.get("default")) is None:
            raise UsageError("The model has several chat templates and no default. Give --data.chat_template.")
        return Turns(Template(self.tokenizer, source, self.config.template_args), self._special, self.train_on)

    @cached_property
    def _turns_with_tools(self) -> Turns:
        """A tokenizer may have a template of its own for tools. One that cannot say them at all is extended."""
        own = self._sources.get("tool_use")
        if not (source := own or (self._has_template and with_tools(self._turns.template))):
            return self._turns
        template = Template(self.tokenizer, source, self.config.template_args, needs_tools=bool(own))
        return Turns(template, self._special, self.train_on)

    def _stops(self) -> list[Stops]:
        return [self._turns.stops, *([self._turns_with_tools.stops] if "tool_use" in self._sources else [])]

    def turn_ends(self) -> list[int]:
        """The tokens that end a turn."""
        return self.tokenizer.convert_tokens_to_ids([token for stops in self._stops() for token in stops.tokens])

    def teach_stops(self, model: PreTrainedModel) -> None:
        """Make `generate` stop at the tokens that end a turn, and at none within one."""
        if not hasattr(model, "generation_config"):  # A plain module. `Samples` asks this Chat where to stop.
            return
        generation, to_ids = model.generation_config, self.tokenizer.convert_tokens_to_ids
        known = stop_ids(generation)
        inner = {None, *to_ids([token for stops in self._stops() for token in stops.inner])}
        ends = self.turn_ends()
        generation.eos_token_id = list(dict.fromkeys([*(stop for stop in known if stop not in inner), *ends]))
        generation._from_model_config = False
        if lora := loaded_info(model).lora:
            inputs = targets = np.empty(0, np.int64)
            for read, marked in map(Stored.distinct_ids, self._train):
                inputs, targets = np.union1d(inputs, read), np.union1d(targets, marked)
            lora.adapt_tokens(model, inputs, targets, set(generation.eos_token_id) - set(known))

    def schema(self, config: SourceConfig) -> Schema:
        return chat_schema(config, self.keeps_unlabelled)

    def encode(self, values: Values, config: SourceConfig, notes: Notes, scored: bool) -> Encoded:
        if self.keeps_unlabelled:
            values = as_pair_if_prompt(values, config, notes)
        if is_tokenized(values, config):
            if self.train_on != "assistant":
                raise UsageError(f"--data.train_on {self.train_on} has no effect on rows of input_ids. Drop it.")
            whole, content, prompt = self._token_rows.causal(values, notes), [str(values["input_ids"])], None
        else:
            conversation = self._read(values, config, notes)
            if self.keeps_unlabelled and not scored and (unanswered := _unanswered(conversation)):
                return self._prompt_alone(unanswered, config, notes)
            self._check_answers(conversation, notes)
            found = self._rendering(conversation, config, notes)
            enough = None if scored else self.limit.tokens + 1
            whole = marked_tokens(self._special, found, self.train_on == "all", enough)
            content = [message.words for message in conversation.messages]
            prompt = content[:-1] if self.keeps_unlabelled else None
        return Encoded(fitted(whole, self.limit, notes, scored), content, prompt)

    def _prompt_alone(self, conversation: Conversation, config: SourceConfig, notes: Notes) -> Encoded:
        """It is rendered with an answer, so that it ends exactly where a training row's prompt does."""
        messages = conversation.messages
        if not any(message.content.strip() for message in messages if not message.is_instruction):
            raise Dropped("example| with no prompt and no answer")
        answered = replace(conversation, messages=[*messages, Message("assistant", "a")])
        question = self._question(self._rendering(answered, config, notes))
        if not question or len(question.prompt) >= self.limit.tokens:
            raise Dropped(f"example| whose prompt leaves no room for an answer within {self.limit.cause}")
        notes.notices.append("have no answer, and get a sampled one")
        example = Example(np.array(question.prompt), np.zeros(len(question.prompt), np.uint8))
        return Encoded([example], [message.words for message in messages])

    def question(self, values: Values, config: SourceConfig) -> Question | None:
        if is_tokenized(values, config):
            return last_answer(self._token_rows.causal(values, Notes()))
        conversation = self._read(values, config, Notes())
        self._check_answers(conversation, Notes())
        return self._question(self._rendering(conversation, config, Notes()))

    def _question(self, found: Rendering) -> Question | None:
        """Its last answer that is a target. What precedes that is tokenized alone, as it would be at inference."""
        if not found.targets:
            return None
        start, end, _ = found.targets[-1]

        prompt, answer = (
            self._special.ids(found.text[part], found.blank[part]) for part in (slice(start), slice(start, end))
        )
        return Question(prompt, answer) if prompt else None

    def _rendering(self, conversation: Conversation, config: SourceConfig, notes: Notes) -> Rendering:
        has_own = "tool_use" in self._sources
        needs_tools = bool(conversation.tools) if has_own else uses_tools(conversation)
        turns = self._turns_with_tools if needs_tools else self._turns
        found = turns.find(conversation)
        notes.setup = setup_of(conversation)
        if turns is not self._turns and not has_own:
            notes.notices.append(_TOOLS_AS_TEXT)
        return self._checked(found, config, notes)

    def _checked(self, found: Rendering, config: SourceConfig, notes: Notes) -> Rendering:
        if not is_unicode(found.text):
            raise Broken(NOT_UNICODE)
        if not found.targets and self.train_on != "all":
            raise Dropped("example| with no answer")
        if config.special_tokens:
            found = replace(found, blank=found.text)
        elif found.blank != found.text:
            notes.notices.append("spell a special token, which stays text")
            notes.traits |= Trait.SPELT_SPECIAL_TOKEN
        if not found.is_plain:
            notes.traits |= Trait.REWRITTEN_TURNS
        notes.notices += sorted(found.notices)
        return found

    def _read(self, values: Values, config: SourceConfig, notes: Notes) -> Conversation:
        conversation = read_conversation(values, config, notes)
        if not self._has_template and (not is_pair(values, config) or len(conversation.messages) > 2):
            raise UsageError(NO_TEMPLATE)
        return conversation

    def _check_answers(self, conversation: Conversation, notes: Notes) -> None:
        messages = conversation.messages
        answers = [message for message in messages if message.role == "assistant"]
        if self.train_on != "all" and not any(answer.is_target for answer in answers):
            if any(answer.is_answer and not answer.in_prompt for answer in answers):
                raise Dropped("example| whose answers all have a weight of 0", Trait.MARKED_UNWANTED)
            raise Dropped("example| with no answer")
        if any(answer.trained and not (answer.is_answer or answer.in_prompt) for answer in answers):
            notes.notices.append("have an empty answer, which is no target")
            notes.traits |= Trait.EMPTY_ANSWER
        if any(message.role == "user" and not message.content.strip() for message in messages):
            notes.notices.append("have an empty prompt")
        if any(answer.calls or answer.reasoning or "</think>" in answer.content for answer in answers):
            notes.traits |= Trait.CALLS_OR_REASONING
        if Trait.ANSWER_IN_OLDER_FIELD in notes.traits and not any(answer.content.strip() for answer in answers):
            notes.traits |= Trait.NO_PLAIN_TEXT

    def finish(self, train: Sets, evals: Sets) -> None:
        self._train = list(train.values())
        note_setup(self.tokenizer, self.config.template_args, [stored.setup for stored in self._train])
        if any(_TOOLS_AS_TEXT in stored.notices for stored in self._train):
            source = self._turns_with_tools.template.source
            self.tokenizer.chat_template = self._sources | {"default": source} if len(self._sources) > 1 else source
        if (train or evals) and not asked(self.config, "seq_len"):
            derive(self.config, "seq_len", max(map(self._most_inputs, (*train.values(), *evals.values()))))

    def _most_inputs(self, stored: Stored) -> int:
        """An example's last token is no input. A prompt alone needs room for the start of an answer."""
        lengths = stored.lengths()
        return int(np.where(self.keeps_unlabelled and self.unlabelled(stored), lengths + 1, lengths - 1).max())

    def row(self, example: Example) -> Row:
        if self.keeps_unlabelled and not example.marks.any():
            return {"prompt": example.ids}
        targets = targets_of(example)
        return {"input_ids": example.ids[:-1], "targets": targets, "position_ids": np.arange(len(targets))}

    def size(self, example: Example) -> bytes:
        inputs = example.ids[:-1]
        return size_of(len(inputs), ids=inputs)

    def blank_row(self) -> Row:
        return answer_row([self.tokenizer.eos_token_id], [])

    def collate(self, rows: list[Row]) -> dict[str, Tensor]:
        return collate_rows(rows)

    def show(self, row: Row) -> tuple[str, str]:
        if is_prompt_alone(row):
            return show_prompt(self.tokenizer, row)
        ids, targets = row["input_ids"], row["targets"]
        differs = np.append((targets[:-1] != IGNORE) & (targets[:-1] != ids[1:]), False)
        heading, text = show_row(self.tokenizer, {**row, "targets": np.where(differs, np.roll(ids, -1), targets)})
        if differs.any():
            stops = " or ".join(self.tokenizer.convert_ids_to_tokens(np.unique(targets[differs]).tolist()))
            heading += f"; the end of {plural(int(differs.sum()), 'earlier turn')} is learnt as {stops}"
        return heading, text


def _unanswered(conversation: Conversation) -> Conversation | None:
    """The conversation without its empty last answers, unless it ends with a real one."""
    messages = list(conversation.messages)
    while messages and messages[-1].role == "assistant":
        if messages.pop().is_answer:
            return None
    return replace(conversation, messages=messages) if messages else None


def _find_template(name: str) -> str | dict[str, str]:
    if Path(name).is_file():
        return Path(name).read_text(encoding="utf-8-sig")
    template = None
    if not name.endswith(_FILES):
        with suppress(OSError, ValueError, UsageError):  # No template is worth running a model's code for.
            template = Repository(name).pinned().tokenizer().chat_template
    if not template:
        raise UsageError(f"--data.chat_template {name} is no file, and no model with a template. Try plain.")
    return template
