"""Find what the assistant must write in a conversation, as the tokenizer's own template renders it.

A turn begins where the template's prompt ends, and runs through the first token that would stop generation.
"""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher

from toolkit.data.examples.chat.encoding import SpecialTokens
from toolkit.data.examples.chat.marks import Places, cautious_places, marked
from toolkit.data.examples.chat.messages import Conversation, Message, reasoning_apart
from toolkit.data.examples.chat.outlines import Outlines
from toolkit.data.examples.chat.rendering import Rendering, Span
from toolkit.data.examples.chat.repairs import UNPROMPTED, alternatives
from toolkit.data.examples.chat.stops import Stops
from toolkit.data.examples.chat.template import Template
from toolkit.data.examples.forms import Broken

_FULL_HISTORY = 16  # Messages. After more, a prompt is rendered from the last exchange alone, to keep the time linear.
_OTHER = "Give a template that can say it with --data.chat_template, such as plain."
# Fields that hold a part of the conversation, which only their own templates read.
_SAID_ELSEWHERE = ("function_calls", "functions", "tools", "tool_plan", "reasoning_details")


class Turns:
    """Works from renderings alone, so a template needs no generation tags."""

    def __init__(self, template: Template, special: SpecialTokens, train_on: str) -> None:
        self.template, self.stops, self.special, self.train_on = template, Stops(template), special, train_on
        self._outlines = Outlines(template, self.stops.tokens, self._search)

    def find(self, conversation: Conversation) -> Rendering:
        return self._outlines.find(conversation) or self._search(conversation)

    def _search(self, conversation: Conversation) -> Rendering:
        messages = list(map(self.template.adapted, conversation.messages))
        try:
            return _Search(self, replace(conversation, messages=messages)).result()
        except Broken:
            for repaired, notices in alternatives(messages):
                with suppress(Broken):
                    found = _Search(self, replace(conversation, messages=repaired)).result()
                    return replace(found, notices=found.notices | notices, is_plain=False, follows_words=True)
            raise


class _Search:
    """One conversation's. It raises Broken for whatever would be lost or trained wrongly."""

    def __init__(self, turns: Turns, conversation: Conversation) -> None:
        self.template, self.stops, self.train_on = turns.template, turns.stops, turns.train_on
        self.real, self.defused = conversation, turns.special.defused(conversation)
        text = self.template.render(conversation)
        self.text = text if self.defused == conversation else self.template.render(self.defused)
        if len(self.text) != len(text):
            raise Broken("the template treats a special token in its content in a way that cannot be followed.")
        self.found = Rendering(text, self.text, is_plain=self.stops.is_plain)
        self.marked = marked(self.defused)
        self.places = Places(self.template.render(self.marked))
        if self.places.text != self.text:
            self.marked = marked(self.defused, cautious=True)
            self.places = cautious_places(self.template, self.defused)
        if self.places.text != self.text:
            raise Broken("the template rewrites the messages, so that the answers cannot be found exactly.")

    def result(self) -> Rendering:
        messages, found = self.real.messages, self.found
        self._check_nothing_is_lost()
        wanted = [index for index, message in enumerate(messages) if message.is_target]
        if wanted[:1] == [0]:
            found.notices.add(UNPROMPTED)
            del wanted[0]
        chosen = set(wanted[-1:] if self.train_on == "last" else wanted)
        last_user = 0
        for index, message in enumerate(messages):
            last_user = index if message.role == "user" else last_user
            is_excluded = self.train_on == "all" and not message.trained
            if message.is_answer and index and (index in chosen or is_excluded):
                (found.excluded if is_excluded else found.targets).append(self._span(index, last_user))
            elif is_excluded and (own := self.places.own(index)):
                found.excluded.append(Span(min(own), max(own)))
            if message.reasoning.strip() and (index, "reasoning") not in self.places.of:
                self._left_out("reasoning")
        return found

    def _left_out(self, kind: str) -> None:
        self.found.notices.add(f"have {kind} that the chat template leaves out")

    def _check_nothing_is_lost(self) -> None:
        """What the model cannot write or be shown at inference either is counted. Anything else is refused."""
        messages = self.defused.messages
        for index, (message, with_marks) in enumerate(zip(messages, self.marked.messages, strict=True)):
            has_begin, has_end = ((index, part) in self.places.of for part in ("begin", "end"))
            self._check_fields(index, message)
            if (has_begin and has_end) or not message.content.strip() or with_marks.content == message.content:
                continue
            if index == len(messages) - 1 and reasoning_apart(message) != message:
                raise Broken(f"the chat template leaves out the answer's reasoning. {_OTHER}")
            if message.role == "assistant" and (has_end or "</think>" in message.content):
                self._left_out("reasoning")
            elif message.calls:
                self._left_out("text beside a call")
            else:
                raise Broken(f"the chat template leaves out message {index + 1} ({message.role}). {_OTHER}")
        functions = (tool.get("function", tool) for tool in self.defused.tools)
        if any(isinstance(each, dict) and not _has(self.text, each.get("name", "")) for each in functions):
            self._left_out("tools")
        if "documents" in self.real.arguments.keys() - self.template.words:
            raise Broken('the chat template leaves out its "documents". Put them into a message, or rename the column.')
        if self.real.arguments.keys() - self.template.words:
            self._left_out("template arguments")
        names = {call["function"]["name"] for message in messages for call in message.calls}
        if not all(_has(self.text, name) for name in names):
            raise Broken(f"it has a tool call, which this chat template leaves out. {_OTHER}")

    def _check_fields(self, index: int, message: Message) -> None:
        ids = {"id", "tool_call_id", *(["name"] if message.is_result else [])}
        for name in message.other.keys() - self.template.words - ids:
            if message.other[name] in ("", [], {}):
                continue
            if name in _SAID_ELSEWHERE:
                raise Broken(
                    f'the chat template leaves out the "{name}" of message {index + 1}. Give one that reads it.'
                )
            self._left_out(f'a message\'s "{name[:40]}"')

    def _span(self, index: int, last_user: int) -> Span:
        message, history = self.defused.messages[index], self._history(index, last_user)
        start = self._start(index, history)
        span = self._to_the_stop(index, start)
        if not all(start <= place <= span.end for place in self.places.own(index)[-1:]):
            raise Broken(f"the chat template ends the turn of message {index + 1} before all of it is said. {_OTHER}")
        self._check_calls(message, self.text[start : span.end])
        if message.reasoning.strip() and (index, "reasoning") not in self.places.of:
            is_last = index == len(self.real.messages) - 1
            if is_last and self.template.chosen_mode(self.real) is not False:
                return self._with_reasoning(index, history, span)
        return span

    def _history(self, index: int, last_user: int) -> Conversation:
        messages = self.marked.messages
        if index <= _FULL_HISTORY or messages[last_user].role != "user" or (index - 1, "end") not in self.places.of:
            return replace(self.marked, messages=messages[:index])
        first = index - 1  # Of the last exchange: a call and its results, or the prompt.
        while first > last_user and messages[first].role != "assistant":
            first -= 1
        system = [message for message in messages[: min(2, last_user)] if message.is_instruction]
        return replace(
            self.marked, messages=[*system, messages[last_user], *messages[max(first, last_user + 1) : index]]
        )

    def _anchored(self, prompt: str) -> tuple[int, str]:
        """Where a prompt's last words stand in the text, and what follows them in the prompt."""
        places = Places(prompt)
        key = max((key for key in places.of if key[1] == "end" and key in self.places.of), default=None)
        return (self.places.of[key], places.text[places.of[key] :]) if key else (0, places.text)

    def _start(self, index: int, history: Conversation) -> int:
        tails = []
        for at, tail in map(self._anchored, self.template.prompts(history)):
            if self.text.startswith(tail, at):
                return at + len(tail)
            self.found.is_plain, self.found.follows_words = False, True
            tails.append((at, tail))
        # The prompt has a part that this turn lacks, such as an opened <think>. The turn begins after what they share.
        at, tail = tails[0]
        same = at + len(self.template.shared_start(tail, self.text[at : at + len(tail)]))
        until = min([*self.places.own(index), self.places.next_message(index, same)])
        for call in self.defused.messages[index].calls[:1]:
            until = name.start() if (name := _word(call["function"]["name"]).search(self.text, same, until)) else until
        theirs = [unit for unit in self.template.unit.finditer(tail) if unit[0].strip()]
        ours = [unit for unit in self.template.unit.finditer(self.text, at, until) if unit[0].strip()]
        matcher = SequenceMatcher(None, [unit[0] for unit in theirs], [unit[0] for unit in ours], autojunk=False)
        if not (blocks := matcher.get_matching_blocks()[:-1]):
            return max(at, until) if self.places.own(index) else at
        their_end = theirs[blocks[-1].a + blocks[-1].size - 1].end()
        start = ours[blocks[-1].b + blocks[-1].size - 1].end()
        shared = self.template.shared_start(tail[their_end:], self.text[start:until])
        return start + len(shared) - len(shared.lstrip())

    def _to_the_stop(self, index: int, start: int) -> Span:
        ending = self.stops.call if self.real.messages[index].calls else self.stops.answer
        limit = self.places.next_message(index, start)
        if stop := self.stops.pattern.search(self.text, start, limit):
            return Span(start, stop.end())
        self.found.is_plain = False
        if index == len(self.real.messages) - 1 and ending.open_end and self.text.endswith(ending.open_end[0]):
            unwanted, added = ending.open_end
            self.found.replace(len(self.text) - len(unwanted), len(self.text), added, added)
            return Span(start, len(self.found.text))
        self.found.follows_words = True
        said = max([start, *self.places.own(index)])
        if ending.in_history and (end := self.text.rfind(ending.in_history, said, limit)) >= 0:
            is_token = ending.in_history in self.template.tokens
            return Span(start, self.text.find(ending.in_history, said) if is_token else end, ending.token)
        raise Broken(f"the chat template gives the turn of message {index + 1} no clear end. {_OTHER}")

    def _check_calls(self, message: Message, turn: str) -> None:
        for name, number in Counter(call["function"]["name"] for call in message.calls).items():
            if max(len(_word(name).findall(turn)), turn.count(json.dumps(name))) < number:
                raise Broken(f"it has a tool call, which this chat template leaves out of its turn. {_OTHER}")
        for arguments in (call["function"]["arguments"] for call in message.calls):
            if isinstance(arguments, dict) and not all(_has(turn, key) for key in arguments):
                self._left_out("a call's arguments")

    def _with_reasoning(self, index: int, history: Conversation, span: Span) -> Span:
        """The template drops the last answer's reasoning, which the model has to write. So it goes after the prompt."""
        opening, closing = self.template.reasoning_tags
        prompts = list(map(self._anchored, self.template.prompts(history)))
        if opened := [(at, tail) for at, tail in prompts if tail.rstrip().endswith(opening.strip())]:
            (at, tail), opening = opened[0], ""
        else:
            at, tail = span.start, ""
        tags = (re.escape(tag.strip()) for tag in self.template.reasoning_tags)
        empty_block = re.compile(r"\s*(?:{})?\s*{}\s*".format(*tags)).match(self.text, span.start)
        answer = empty_block.end() if empty_block else span.start
        same = len(self.template.shared_start(tail, self.text[at : span.start]))
        real, defused = (
            tail[same:] + opening + each.messages[index].reasoning.strip() + closing
            for each in (self.real, self.defused)
        )
        self.found.replace(at + same, answer, real, defused)
        self.found.notices.add("have reasoning that goes before the last answer, where the chat template would drop it")
        self.places.of[index, "reasoning"] = at + len(tail)
        return Span(at + len(tail), span.end + len(real) - (answer - at - same), span.stop)


def _word(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])")


def _has(text: str, name: object) -> bool:
    """Also as JSON may escape it."""
    return str(name) in text or json.dumps(str(name))[1:-1] in text
