"""Other ways to say a conversation, for a template that refuses it or would leave a part of it out."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations

from toolkit.data.examples.chat.messages import Message, joined, reasoning_apart

Repair = Callable[[list[Message]], list[Message]]


def _usual_roles(messages: list[Message]) -> list[Message]:
    usual = {"developer": "system", "ipython": "tool"}
    return [replace(message, role=usual.get(message.role, message.role)) for message in messages]


def _reasoning_as_a_field(messages: list[Message]) -> list[Message]:
    return [*messages[:-1], reasoning_apart(messages[-1])]


def _numbered_calls(messages: list[Message]) -> list[Message]:
    """Each call gets an id in the strictest form, nine letters and digits. Its result gets that, and its name."""
    repaired, number = [], 0
    waiting: list[tuple[str | None, dict[str, str]]] = []
    for message in messages:
        if message.calls:
            ids = [f"call{(number + n) % 10**5:05d}" for n in range(len(message.calls))]
            number, pairs = number + len(ids), list(zip(message.calls, ids, strict=True))
            waiting = [(call.get("id"), {"tool_call_id": new, "name": call["function"]["name"]}) for call, new in pairs]
            message = replace(message, calls=tuple({**call, "id": new} for call, new in pairs))
        elif message.is_result and waiting:
            _, fields = waiting.pop(_answered([old for old, _ in waiting], message))
            message = replace(message, other=message.other | fields)
        repaired.append(message)
    return repaired


def _answered(ids: list[str | None], result: Message) -> int:
    """Which of the open calls a result is for: by its id, or else the first."""
    own = result.other.get("tool_call_id")
    return ids.index(str(own)) if own is not None and str(own) in ids else 0


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    repaired, index = [], 0
    while index < len(messages):
        message, index = messages[index], index + 1
        calls, results = list(message.calls), messages[index : index + len(message.calls)]
        if len(calls) < 2 or sum(result.is_result for result in results) < len(calls):
            repaired.append(message)
            continue
        for result in results:
            call = calls.pop(_answered([call.get("id") for call in calls], result))
            repaired += [replace(message, calls=(call,)), result]
            message = replace(message, content="", reasoning="")
        index += len(results)
    return repaired


def _calls_without_text(messages: list[Message]) -> list[Message]:
    def moved(message: Message) -> Message:
        apart = reasoning_apart(message)
        return joined(replace(apart, content=""), Message("assistant", reasoning=apart.content))

    return [moved(message) if message.calls else message for message in messages]


def _roles_alternating(messages: list[Message]) -> list[Message]:
    repaired = messages[:1]
    for message in messages[1:]:
        before = repaired[-1]
        is_same = (before.role, before.trained, before.in_prompt) == (message.role, message.trained, message.in_prompt)
        if is_same and not message.is_result and not before.calls:
            repaired[-1] = joined(before, message)
        else:
            repaired.append(message)
    return repaired


def _system_as_user(messages: list[Message], keep: int = 0) -> list[Message]:
    repaired, waiting = messages[:keep], None
    for message in messages[keep:]:
        if message.is_instruction:
            waiting = joined(waiting, message) if waiting else replace(message, role="user")
            continue
        if waiting and message.role == "user":
            message = replace(message, content=joined(waiting, message).content)
        elif waiting:
            repaired.append(waiting)
        repaired.append(message)
        waiting = None
    return [*repaired, waiting] if waiting else repaired


def _later_system_as_user(messages: list[Message]) -> list[Message]:
    return _system_as_user(messages, keep=1)


def _greeting_as_context(messages: list[Message]) -> list[Message]:
    first = next((index for index, message in enumerate(messages) if message.role == "user"), 0)
    greeting = [replace(each, in_prompt=True) if each.role == "assistant" else each for each in messages[:first]]
    return greeting + messages[first:]


UNPROMPTED = "open with an answer that has no prompt, and is only context"
_SYSTEM = "have system text that joins a user's turn, since the chat template has no place for it"

# With what the user is told. The mildest come first.
_REPAIRS: dict[Repair, str] = {
    _reasoning_as_a_field: "",
    _usual_roles: "",
    _numbered_calls: "",
    _greeting_as_context: UNPROMPTED,
    _one_call_a_turn: "have parallel calls that become turns of their own, as the chat template needs",
    _calls_without_text: "have text beside a call that counts as reasoning, as the chat template needs",
    _roles_alternating: "have messages of one role in a row that are joined, as the chat template needs",
    _later_system_as_user: _SYSTEM,
    _system_as_user: _SYSTEM,
}


def alternatives(messages: list[Message]) -> Iterator[tuple[list[Message], set[str]]]:
    """The messages under as few repairs as possible first, with the notices of those."""
    useful = [repair for repair in _REPAIRS if repair(messages) != messages]
    for size in range(1, len(useful) + 1):
        for chosen in combinations(useful, size):
            repaired = messages
            for repair in chosen:
                repaired = repair(repaired)
            yield repaired, {_REPAIRS[repair] for repair in chosen} - {""}
