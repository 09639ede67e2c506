"""A conversation from a record. Each field that has a meaning in the usual formats is honoured or refused."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.examples.chat.messages import (
    Conversation,
    Message,
    joined,
    json_text,
    read_message,
    read_messages,
)
from toolkit.data.examples.extras import MEDIA, drop_unwanted, refuse_label_of_zero, refuse_media, truth
from toolkit.data.examples.forms import (
    Broken,
    Dropped,
    Notes,
    chosen_pair,
    column_pairs,
    lacks_answer,
    parsed,
    prompt_columns,
    text_of,
    with_empty_answer,
)
from toolkit.data.examples.token_rows import BESIDE_CAUSAL_IDS
from toolkit.data.prepared import find_sources
from toolkit.data.readers.records import Omissions, Schema, Values
from toolkit.data.readers.sources import reading
from toolkit.data.text.documents import text_schema
from toolkit.experiment.stored import current
from toolkit.migration.examples import Trait

PAIRS = [("prompt", "completion"), ("prompt", "response"), ("question", "answer")]
PAIRS += [("instruction", "output"), ("instruction", "response")]
_LISTS = [("messages",), ("conversations",)]
_RARER = [("conversation",), ("query", "response"), ("question", "response"), ("input", "output"), ("input_ids",)]
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_OTHERS = ("label", "kto_tag", "history", "chosen", "loss_scale")
_FOR_TEMPLATE = ("tools", "functions", "documents", "chat_template_kwargs")
BESIDE_A_PROMPT = (*_CONTEXTS, *_SYSTEMS, "history", *_FOR_TEMPLATE, *MEDIA)
_OPTIONAL = (*_CONTEXTS, *_SYSTEMS, *_OTHERS, *_FOR_TEMPLATE, *MEDIA, *BESIDE_CAUSAL_IDS)
_BAD_ANSWER = "example| marked as a bad answer"


def chat_schema(config: SourceConfig, takes_prompts: bool = False) -> Schema:
    """One that `takes_prompts` also has a choice for a prompt alone."""
    config.refuse_unused("prompt", "completion", "messages")
    if config.prompt_column or config.completion_column:
        choices = column_pairs(config, PAIRS)
    elif config.messages_column:
        choices = [(config.messages_column,)]
    else:
        choices = [*_LISTS, *PAIRS, *_RARER]
    flags = "--data.messages_column, or --data.prompt_column and --data.completion_column" + _or_prompts_alone()
    if not takes_prompts or config.messages_column:
        return Schema(choices, flags, optional=_OPTIONAL)
    prompts = prompt_columns(config, [*PAIRS, ("query", "response"), ("input", "output")])
    prompt = config.prompt_column or "prompt"
    return Schema([*choices, *prompts], "--data.prompt_column or --data.messages_column", _OPTIONAL, prompt, [prompt])


def as_pair_if_prompt(values: Values, config: SourceConfig, notes: Notes) -> Values:
    """A record that is a prompt alone gets an empty answer."""
    is_prompt = is_pair(values, config) and lacks_answer(values, config, chat_schema(config, takes_prompts=True))
    return with_empty_answer(values, config, notes) if is_prompt else values


def _or_prompts_alone() -> str:
    """The end of a sentence that names flags, in a recipe that could train on prompts alone."""
    stored = current()
    return "; for prompts alone, add --kd.on_policy 1" if stored and stored.asked.get("kd.on_policy") == 0 else ""


def holds_conversations(config: DataConfig) -> bool:
    """Whether the data's first record is a conversation or an instruction, and not a document."""
    train, evals = find_sources(config)
    source = (train + evals)[0]
    own, shard = source.config, source.shards[0]
    if own.text_column or own.prompt_column or own.completion_column or own.messages_column:
        return not own.text_column
    documents, flags = text_schema(own), "--data.text_column or --data.prompt_column" + _or_prompts_alone()
    either = Schema([*_LISTS, *PAIRS, *documents.choices, *_RARER], flags, (), "text")

    def read() -> bool:
        with reading(shard, own):
            first = next(shard.records(either, own, Omissions(own.skip_broken)), None)
        return first is not None and not documents.match(first.values)

    return source.read_once("holds conversations", read)


def is_tokenized(values: Values, config: SourceConfig) -> bool:
    return next(iter(values)) == "input_ids" and not (config.prompt_column or config.messages_column)


def is_pair(values: Values, config: SourceConfig) -> bool:
    if config.prompt_column or config.completion_column:
        return True
    return not config.messages_column and (next(iter(values)),) not in (*_LISTS, *_RARER)


def read_conversation(values: Values, config: SourceConfig, notes: Notes) -> Conversation:
    columns = chosen_pair(values, config) if is_pair(values, config) else (next(iter(values)),)
    fields = other_fields(values, columns)
    if columns != ("question", "answer"):  # Beside those, a label is more often that answer's class.
        drop_unwanted(fields, ["label"], _BAD_ANSWER)
        refuse_label_of_zero(fields)
    drop_unwanted(fields, ["kto_tag"], _BAD_ANSWER)
    messages = _pair(values, fields, config, notes) if len(columns) == 2 else read_messages(values[columns[0]], notes)
    if not messages:
        raise Dropped("example| with no answer")
    if "chosen" in fields and messages[-1].role != "assistant":
        raise Broken('it is a preference pair. Use recipes/dpo.py, or make its "chosen" answer the last message.')
    if (scale := fields.pop("loss_scale", "default")) != "default" and not truth(scale):
        raise Broken(f"it has a loss_scale of {str(scale)[:40]}. Use --data.train_on, or a weight of 0 on an answer.")
    return completed(messages, fields, notes)


def other_fields(values: Values, columns: Sequence[str]) -> Values:
    """Those that are not empty."""
    main = {column if column in values else column.partition(".")[0] for column in columns}
    fields = {name: value for name, value in values.items() if name not in main and value not in (None, "", [], {})}
    refuse_media(fields)
    return fields


# Each of these takes what it reads out of `fields`.


def completed(messages: list[Message], fields: Values, notes: Notes) -> Conversation:
    """With the record's system prompt, history, tools and template arguments."""
    systems = [message for message in messages[:1] if message.role == "system"]
    messages = [*_system(fields, systems, notes), *_history(fields, notes), *messages[len(systems) :]]
    conversation = Conversation(messages, _tools(fields, notes), _arguments(fields, notes))
    notes.unread += fields
    return conversation


def _pair(values: Values, fields: Values, config: SourceConfig, notes: Notes) -> list[Message]:
    prompt, answer = chosen_pair(values, config)
    return read_prompt(values, prompt, fields, config, notes) + read_side(values, answer, "assistant", notes)


def read_prompt(values: Values, column: str, fields: Values, config: SourceConfig, notes: Notes) -> list[Message]:
    prompt = [replace(message, in_prompt=True) for message in read_side(values, column, "user", notes)]
    users = [index for index, message in enumerate(prompt) if message.role == "user"]
    for name in _CONTEXTS:
        if name not in fields or not users:
            continue
        if config.prompt_column or not isinstance(values.get(column), str) or not isinstance(fields[name], str):
            notes.traits |= Trait.CONTEXT_COLUMN
        prompt[users[-1]] = joined(prompt[users[-1]], read_message("user", fields.pop(name), notes))
    return prompt


def read_side(values: Values, column: str, role: str, notes: Notes) -> list[Message]:
    value = values[column] if column in values else text_of(values, column)
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        with suppress(Broken):
            if _are_messages(listed := parsed(value)):
                notes.traits |= Trait.MESSAGES_AS_JSON_TEXT
                value = listed
    if _are_messages(listed := value if isinstance(value, list) else [value]):
        return read_messages(listed, notes)
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        raise Broken(f'"{column}" is a list of texts. Keep one of them, or write the list as JSON text.')
    if isinstance(value, list) and value and not any(isinstance(item, dict) and "type" in item for item in value):
        value = json_text(value)
    return [read_message(role, value, notes)]


def _are_messages(items: list[Any]) -> bool:
    keys = {str(key).lower() for item in items if isinstance(item, dict) for key in item}
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})


def _system(fields: Values, own: list[Message], notes: Notes) -> list[Message]:
    for name in reversed(_SYSTEMS):
        if name not in fields:
            continue
        message = read_message("system", fields.pop(name), notes)
        if own and message.content.strip() in own[0].content:
            continue
        if own or name != "system":
            notes.traits |= Trait.FURTHER_SYSTEM_PROMPT
        own = [joined(message, own[0]) if own else message]
    return own


def _history(fields: Values, notes: Notes) -> list[Message]:
    if isinstance(text := fields.get("history"), str) and not text.lstrip().startswith("["):
        return []  # Prose, such as a patient's history, is some other column.
    if not (history := parsed(fields.pop("history", None))):
        return []
    notes.traits |= Trait.HISTORY
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [{"human": question, "assistant": answer} for question, answer in history]
    if not isinstance(history, list) or not all(isinstance(turn, dict) for turn in history):
        raise Broken('its "history" is neither a list of [prompt, answer] pairs nor of messages.')
    return read_messages(history, notes)


def _tools(fields: Values, notes: Notes) -> list[dict[str, Any]]:
    tools = []
    for name in ("tools", "functions"):
        given = parsed(fields.pop(name, None)) or []
        for tool in map(parsed, given if isinstance(given, list) else [given]):
            if not isinstance(tool, dict):
                raise Broken(f'its "{name}" are not a list of objects.')
            notes.traits |= Trait.TOOLS
            tools.append(tool if name == "tools" or "function" in tool else {"type": "function", "function": tool})
    return tools


def _arguments(fields: Values, notes: Notes) -> dict[str, Any]:
    arguments = parsed(fields.pop("chat_template_kwargs", None)) or {}
    if not isinstance(arguments, dict):
        raise Broken('its "chat_template_kwargs" are not an object.')
    documents = fields.get("documents")
    if isinstance(documents, list) and all(isinstance(document, dict) for document in documents):
        arguments = {"documents": fields.pop("documents"), **arguments}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    if arguments:
        notes.traits |= Trait.TEMPLATE_ARGUMENTS
    return arguments
