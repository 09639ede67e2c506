"""Messages, from the spellings of OpenAI, TRL, ShareGPT, LLaMA-Factory, ms-swift and Axolotl."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from toolkit.data.examples.extras import MEDIA, refuse_media, truth
from toolkit.data.examples.forms import (
    Broken,
    Notes,
    parsed,
)
from toolkit.data.readers.records import Values, as_text
from toolkit.migration.examples import Trait

REASONING = ("reasoning_content", "thinking", "reasoning")
_SAYING = {"content", "value", "tool_calls", "function_call", "function_calls", "tool_responses", "refusal"}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_WEIGHTS = ("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "mask", "train", "training")
_PARTIAL_WEIGHTS = ("train_detail", "train_details", "training_detail", "training_details")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_PART_FIELDS = {"type", "text", "value", "content", "cache_control", "annotations", "signature", "logprobs", "closed"}
_OTHER_PARTS = re.compile(r"(input_|output_)?(image|video|audio)(_url)?|input_file|tool_(use|call|result)|redacted_\w+")
_THOUGHT = re.compile(r"(?:\s*<think>)?+(.*?)</think>", re.DOTALL)  # A prompt may have opened it.


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[dict[str, Any], ...] = ()
    """Each has a `function` with a `name` and `arguments`, and may have an `id`."""
    trained: bool = True
    """False where the record gives it a weight of 0."""
    in_prompt: bool = False
    """Whether it is an answer that only leads up to those that are learnt."""
    other: dict[str, Any] = field(default_factory=dict)
    """Fields that go to the template as they are, such as a tool result's `name`."""

    @property
    def words(self) -> str:
        """Its content and its calls, by which copies are known."""
        return self.content + "".join(json_text(call["function"]) for call in self.calls)

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant" and bool(self.content.strip() or self.calls or self.other.get("function_calls"))

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")

    @property
    def is_result(self) -> bool:
        return self.role in ("tool", "ipython")

    @property
    def is_target(self) -> bool:
        return self.is_answer and self.trained and not self.in_prompt


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    """The template's."""


def json_text(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise Broken(f"a message holds something other than text ({error}).") from None


def reasoning_apart(message: Message) -> Message:
    """With a leading <think> block of the content as its reasoning."""
    if message.role != "assistant" or not (thought := _THOUGHT.match(message.content)) or "<think>" in thought[1]:
        return message
    reasoning = "\n\n".join(filter(None, [message.reasoning, thought[1].strip()]))
    return replace(message, content=message.content[thought.end() :].lstrip(), reasoning=reasoning)


def read_messages(value: Any, notes: Notes) -> list[Message]:
    turns = parsed(value) or []
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise Broken("the conversation is not a list of messages.")
    messages: list[Message] = []
    for turn in turns:
        fields = {str(key).strip().lower(): item for key, item in turn.items()}
        if not fields.keys() & {"role", "from"} and fields.keys() >= {"human", "assistant"}:
            refuse_media(fields)
            if fields.get("system"):
                messages.append(Message("system", as_text(fields["system"])))
            messages.append(read_message("user", fields["human"], notes))
            messages.append(read_message("assistant", fields["assistant"], notes))
            continue
        message = _message(fields, notes)
        if message.other.get("tool_responses"):
            notes.traits |= Trait.RESULTS_INSIDE_ANSWER
            messages += _results_apart(message)
        elif message.role != "call":
            messages.append(message)
        elif messages and messages[-1].role == "assistant" and messages[-1].trained == message.trained:
            messages[-1] = joined(messages[-1], message)  # These formats give each call of a turn a message.
        else:
            messages.append(replace(message, role="assistant"))
    return messages


def _results_apart(message: Message) -> list[Message]:
    """Gemma's form has calls, their results and the answer to those in one message."""
    other = dict(message.other)
    results = other.pop("tool_responses")
    if not isinstance(results, list) or not all(isinstance(each, dict) and "response" in each for each in results):
        raise Broken('its "tool_responses" are not a list of objects with a "response".')
    messages = [replace(message, content="", other=other)] if message.calls else []
    for result in results:
        content = result["response"] if isinstance(result["response"], str) else json_text(result["response"])
        messages.append(Message("tool", content, other={"name": as_text(result["name"])} if "name" in result else {}))
    if message.content:
        messages.append(Message(message.role, message.content, trained=message.trained))
    return messages


def read_message(role: str, content: Any, notes: Notes) -> Message:
    return _message({"role": role, "content": content}, notes)


def joined(first: Message, second: Message) -> Message:
    """One message with the role of the first."""
    content = "\n\n".join(filter(None, [first.content, second.content]))
    reasoning = "\n\n".join(filter(None, [first.reasoning, second.reasoning]))
    return replace(first, content=content, reasoning=reasoning, calls=first.calls + second.calls)


def _message(given: Values, notes: Notes) -> Message:
    if not given.keys() & _SAYING:
        raise Broken(f'a message has no "content" (found: {", ".join(given)}).')
    refuse_media(given)
    fields = {key: item for key, item in given.items() if item is not None and key not in MEDIA}
    name = str(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    if (role := _ROLES.get(name)) is None:
        raise Broken(f"a message has the role {name[:40]!r}; known are system, user, assistant and tool.")
    content = fields.pop("content", fields.pop("value", ""))
    trained, calls = _is_trained(fields, role, notes), fields.pop("tool_calls", [])
    if older := fields.pop("function_call", None):
        calls = calls or older
    if role == "call":
        apart = Message("assistant", content if isinstance(content, str) else json_text(content))
        apart = reasoning_apart(apart) if apart.content.lstrip().startswith("<think>") else apart
        content = [{"type": "reasoning", "text": apart.reasoning}]
        calls = apart.content or calls
    if refusal := fields.pop("refusal", None):
        content = content or refusal
    if older or refusal:
        notes.traits |= Trait.ANSWER_IN_OLDER_FIELD
    text, reasoning = _content(content, role, notes)
    thoughts = [_content(fields.pop(key), role, notes)[0] for key in REASONING if key in fields]
    reasoning = "\n\n".join(dict.fromkeys(filter(None, [*thoughts, reasoning])))
    message = Message(role, text, reasoning, _calls(calls), trained, other=fields)
    if role not in ("assistant", "call") and (message.calls or reasoning):
        raise Broken(f"a {role} message has {'tool calls' if message.calls else 'reasoning'}, as only an answer can.")
    return message


def _is_trained(fields: Values, role: str, notes: Notes) -> bool:
    """Takes the fields that say so out of `fields`."""
    if any(fields.get(key) for key in _PARTIAL_WEIGHTS):
        raise Broken("a message has weights for parts of its text. Give the row as input_ids and labels.")
    is_answer, trained = role in ("assistant", "call"), True
    if isinstance(fields.get("mask"), bool) and is_answer:
        raise Broken('an answer has a "mask" of true or false, which may mean either. Give it a "weight" of 0 or 1.')
    for key in (*_WEIGHTS, "masked"):
        if key not in fields:
            continue
        value = fields.pop(key)
        if (said := truth(value)) is None and is_answer:
            raise Broken(f"an answer has a {key} of {str(value)[:40]}, and only 0 and 1 can be honoured.")
        if said and not is_answer and key in ("train", "training"):
            raise Broken(f'a {role} message has "{key}": true. Remove that, and give --data.train_on all.')
        means_context = key == "masked"  # Each of the others says that by false.
        if said is means_context:
            trained = False
    if not trained:
        notes.traits |= Trait.MESSAGE_WEIGHT
    return trained


def _content(content: Any, role: str, notes: Notes) -> tuple[str, str]:
    """The text and the reasoning."""
    if isinstance(content, bytes):
        raise Broken("a message holds bytes where text should be.")
    if not isinstance(content, list | dict):
        return as_text(content), ""
    parts = content if isinstance(content, list) else [content]
    kinds = [_kind_of_part(part, may_lack_type=role != "tool" and isinstance(content, list)) for part in parts]
    if not any(kinds) and parts:
        notes.traits |= Trait.OBJECT_AS_CONTENT
        return json_text(content), ""
    texts, thoughts = list[str](), list[str]()
    for part, kind in zip(parts, kinds, strict=True):
        if kind not in (*_TEXT_PARTS, *REASONING):
            raise Broken(f"a message holds something other than text (a part of type {kind or 'unknown'}).")
        text = next((part[key] for key in ("text", "value", "content", kind) if isinstance(part.get(key), str)), None)
        if text is None:
            raise Broken(f"a part of a message has no text (found: {', '.join(map(str, part))}).")
        (thoughts if kind in REASONING else texts).append(text)
    if isinstance(content, dict):
        notes.traits |= Trait.OBJECT_AS_CONTENT
    return "".join(texts), "\n\n".join(thoughts)


def _kind_of_part(part: Any, may_lack_type: bool) -> str | None:
    """None for data that only looks like a part of a message."""
    if not isinstance(part, dict):
        return None
    names = {name for name, value in part.items() if value is not None}
    if names == {"text"} and may_lack_type:
        return "text"
    kind = str(part.get("type"))
    if kind in (*_TEXT_PARTS, *REASONING):
        return kind if names <= {*_PART_FIELDS, kind} else None
    is_attached = kind in ("file", "document") and bool(names & {kind, "source"})
    return kind if is_attached or _OTHER_PARTS.fullmatch(kind) else None


def _calls(value: Any) -> tuple[dict[str, Any], ...]:
    if (given := parsed(value)) is None:
        return ()
    calls = []
    for call in given if isinstance(given, list) else [given]:
        function = parsed(call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
            raise Broken("a tool call is not an object with a name.")
        arguments: Any = next((function[key] for key in ("arguments", "parameters", "args") if function.get(key)), {})
        rest = function.keys() - {"id", "type", "index", "name", "arguments", "parameters", "args"}
        if unknown := [key for key in rest if function[key] is not None]:
            raise Broken(f'a tool call has "{unknown[0]}", where only its name and arguments are read.')
        identity = {"id": as_text(call["id"])} if call.get("id") is not None else {}
        function = {"name": function["name"], "arguments": parsed(arguments) or {}}
        calls.append({**identity, "type": "function", "function": function})
    return tuple(calls)
