"""Conversations and instructions, with the loss on what the assistant says."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import transformers

from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.documents import as_text, is_unicode, text_schema
from toolkit.data.example_rows import Stored
from toolkit.data.forms import Broken, Dropped, Example, Form, chosen_pair, column_pairs, length_limit, text_of
from toolkit.data.prepared import find_sources
from toolkit.data.previews import show_row
from toolkit.data.records import Omissions, Schema
from toolkit.data.rows import IGNORE, collate_rows
from toolkit.data.sources import reading
from toolkit.data.turns import Message, Template, left_out
from toolkit.errors import UsageError
from toolkit.settings import asked, derive, setting

PAIRS = [("prompt", "completion"), ("prompt", "response"), ("question", "answer")]
PAIRS += [("instruction", "output"), ("instruction", "response")]
_FILES = (".jinja", ".jinja2", ".j2", ".txt")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function_call")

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
    seq_len: int = setting(0, minimum=0)
    """Input tokens per row. A longer example is cut and counted, or in a given evaluation set scored in windows.
    0 means the model's limit; for plain text, 512."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """The tokens that count: every assistant turn, only the last one, or the whole conversation."""
    chat_template: str | None = None
    """plain, a Jinja file, or a model whose template to borrow. Unset: the model's own; without one, a prompt and its
    completion are simply joined."""


def chat_schema(config: SourceConfig) -> Schema:
    config.refuse_unused("prompt", "completion", "messages")
    pairs = column_pairs(config, PAIRS)
    lists = [(config.messages_column,)] if config.messages_column else [("messages",), ("conversations",)]
    choices = (
        pairs
        if config.prompt_column or config.completion_column
        else lists
        if config.messages_column
        else lists + pairs
    )
    flags = "--data.messages_column, or --data.prompt_column and --data.completion_column"
    return Schema(choices, flags, optional=("input", "context", "system", "tools"))


def holds_conversations(config: DataConfig) -> bool:
    """Whether the data's first record is a conversation or an instruction, and not a document."""
    train, evals = find_sources(config)
    source = (train + evals)[0]
    own, shard = source.config, source.shards[0]
    if own.text_column or own.prompt_column or own.completion_column or own.messages_column:
        return not own.text_column
    documents = text_schema(own)
    either = Schema(
        [*chat_schema(own).choices, *documents.choices], "--data.text_column or --data.prompt_column", (), "text"
    )
    with reading(shard, own):
        first = next(shard.records(either, own, Omissions(own.skip_broken)), None)
    return first is not None and not documents.match(first.values)


class Chat(Form):
    """The form of conversations and instructions. It sets the tokenizer's template, where the config names one."""

    def __init__(self, tokenizer: Any, config: ChatConfig) -> None:
        if not getattr(tokenizer, "is_fast", False) or tokenizer.eos_token is None:
            raise UsageError("Fine-tuning needs a fast tokenizer with an end-of-text token. Set --model.tokenizer.")
        self._bos = "{{ bos_token }}" * (tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
        if config.chat_template:
            plain = config.chat_template.lower() == "plain"
            tokenizer.chat_template = self._bos + _TOOLS + _PLAIN if plain else _find_template(config.chat_template)
        self.config, self.limit, self.train_on = config, length_limit(tokenizer, config, "seq_len"), config.train_on
        self._inputs = self._targets = np.empty(0, np.int64)
        super().__init__(tokenizer, tokenizer.chat_template, self.limit, self.train_on)

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, None if self.tokenizer.chat_template else self._bos + _JOINED)

    def teach_stops(self, model: Any) -> None:
        """Make `generate` stop at the tokens that end a turn."""
        generation = model.generation_config
        known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        stops = [*known, *self.tokenizer.convert_tokens_to_ids(self.template.enders)]
        generation.eos_token_id = list(dict.fromkeys(stop for stop in stops if stop is not None))
        generation._from_model_config = False
        if hasattr(model, "lora"):
            from toolkit.models.lora import adapt_tokens  # That package imports this one.

            adapt_tokens(model, self._inputs, self._targets, set(generation.eos_token_id) - set(known))

    def schema(self, config: SourceConfig) -> Schema:
        return chat_schema(config)

    def encode(self, values: dict[str, Any], config: SourceConfig, notices: Counter[str]) -> Example:
        messages, first = self._conversation(values, config)
        tools = _parsed(values.get("tools")) or None
        text, spans, blank = self.template.spans(messages, tools, first)
        if not is_unicode(text):
            raise Broken("half of a surrogate pair, which is no character.")
        said = [
            m for m in messages[first:] if m["role"] == "assistant" and (m["content"].strip() or m.get("tool_calls"))
        ]
        if not (said and spans) and self.train_on != "all":
            raise Dropped("example| with no answer")
        if blank != text and not config.special_tokens:
            ids, offsets = self.template.encode_literally(text, blank)
            notices["spell a special token, which stays text"] += 1
        else:
            options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
            encoding = self.tokenizer(text, return_offsets_mapping=True, **options)
            ids, offsets = encoding["input_ids"], encoding["offset_mapping"]
        starts, ends = np.array(offsets).T
        marks = np.full(len(starts), self.train_on == "all")
        for start, end in spans[-1:] if self.train_on == "last" else spans:
            marks |= (ends > start) & (starts < end)
        marks[0] = False
        notices.update({"have an empty prompt" for m in messages if m["role"] == "user" and not m["content"].strip()})
        notices.update(f"have {kind} that the chat template leaves out" for kind in left_out(messages, tools, text))
        return Example(ids, marks)

    def fit(self, example: Example, notices: Counter[str], scored: bool) -> list[Example]:
        ids, marks, size = example.ids, example.marks, self.limit.tokens + 1
        if not marks[: None if scored else size].any():
            raise Dropped(f"example| with no target within {self.limit.cause}")
        if not marks[size:].any():
            return [Example(ids[:size], marks[:size])]
        if not scored:
            notices[f"are cut at {self.limit.cause}"] += 1
            return [Example(ids[:size], marks[:size])]
        notices[f"are scored in windows of {self.limit.cause}"] += 1
        windows, left = [], np.flatnonzero(marks)
        while len(left):  # Each target once, after at least half a window of context.
            end = min(left[-1] + 1, max(size, left[0] + size // 2))
            start = max(0, end - size)
            windows.append(Example(ids[start:end], marks[start:end] & (np.arange(start, end) >= left[0])))
            left = left[left >= end]
        return windows

    def content(self, values: dict[str, Any], config: SourceConfig) -> list[str]:
        messages = self._conversation(values, config)[0]
        return [message["content"] + str(message.get("tool_calls", "")) for message in messages]

    def settle(self, train: Sequence[Stored], evals: Sequence[Stored]) -> None:
        for stored in train:
            inputs, targets = stored.distinct_ids()
            self._inputs, self._targets = np.union1d(self._inputs, inputs), np.union1d(self._targets, targets)
        if not asked(self.config, "seq_len"):
            derive(self.config, "seq_len", max(int(stored.lengths().max()) for stored in (*train, *evals)) - 1)

    def _conversation(self, values: dict[str, Any], config: SourceConfig) -> tuple[list[Message], int]:
        """The messages, and the first that may be trained on."""
        main = {name: value for name, value in values.items() if name not in ("input", "context", "system", "tools")}
        is_pair = bool(config.prompt_column or config.completion_column) or len(main) > 1
        if not is_pair:
            messages, first = _messages(next(iter(main.values()))), 0
        else:
            prompt, completion = chosen_pair(values, config)
            extra = [
                text_of(values, name) for name in ("input", "context") if name in values and not config.prompt_column
            ]
            if isinstance(values.get(prompt), list):
                messages = _messages(values[prompt])
            else:
                messages = [{"role": "user", "content": "\n\n".join(filter(None, [text_of(values, prompt), *extra]))}]
            first, answer = len(messages), values.get(completion)
            messages += (
                _messages(answer)
                if isinstance(answer, list)
                else [{"role": "assistant", "content": text_of(values, completion)}]
            )
        if (system := text_of(values, "system")) and messages[0]["role"] != "system":
            messages, first = [{"role": "system", "content": system}, *messages], first + 1
        if not self.tokenizer.chat_template and (not is_pair or len(messages) > 2):
            raise UsageError(
                "The model has no chat template for conversations. Give it one: --data.chat_template plain."
            )
        return messages, first

    def row(self, example: Example) -> dict[str, Any]:
        ids, targets = example.ids, np.where(example.marks[1:], example.ids[1:], IGNORE)
        return {"input_ids": ids[:-1], "targets": targets, "position_ids": np.arange(len(targets))}

    def collate(self, rows: list[dict[str, Any]]) -> Any:
        return collate_rows(rows)

    def show(self, row: dict[str, Any]) -> tuple[str, str]:
        return show_row(self.tokenizer, row)


def _find_template(name: str) -> Any:
    if Path(name).is_file():
        return Path(name).read_text(encoding="utf-8-sig")
    try:
        template = transformers.AutoTokenizer.from_pretrained(name).chat_template if not name.endswith(_FILES) else None
    except (OSError, ValueError):
        template = None
    if not template:
        raise UsageError(f"--data.chat_template {name} is no file, and no model with a template. Try plain.")
    return template


def _parsed(value: Any) -> Any:
    """Tables and some APIs hold lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.strip() else value
    except ValueError:
        raise Broken(f"{value[:40]!r} is not the JSON that should stand there.") from None


def _messages(value: Any) -> list[Message]:
    """Messages in the form that templates expect, from that form or from ShareGPT's."""
    if not isinstance(turns := _parsed(value), list) or not all(isinstance(turn, dict) for turn in turns):
        raise Broken("the conversation is not a list of messages.")
    if not turns:
        raise Dropped("example| with no answer")
    messages = []
    for turn in turns:
        message = {key: item for key, item in turn.items() if item is not None}
        role = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
        if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES:
            raise Broken(f"a message has the role {role!r}; known are system, user, assistant and tool.")
        if not message.keys() & {"content", "value", "tool_calls"} and "content" not in turn:
            raise Broken(f'a message has no "content" (found: {", ".join(turn)}).')
        content = message.pop("content", message.pop("value", ""))
        if isinstance(content, list):
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
                raise Broken("a message holds something other than text.")
            content = "".join(part["text"] for part in content)
        if role == "function_call":
            role, content, message["tool_calls"] = "assistant", "", [{"type": "function", "function": _parsed(content)}]
        for call in message.get("tool_calls", ()):
            if not isinstance(call, dict) or not isinstance(function := call.get("function", call), dict):
                raise Broken("a tool call is not an object.")
            function["arguments"] = _parsed(function.get("arguments")) or {}
        messages.append({"role": role, "content": as_text(content), **message})
    return messages
