"""Find what the assistant says in a conversation, as the tokenizer's own template renders it."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer

from toolkit.data.forms import Broken
from toolkit.errors import UsageError

Message = dict[str, Any]

_MARK = "zQ7marKer9Xj"  # Stands in for a message's content, to see where a template puts it.
_TODAY = datetime(2025, 1, 1)  # For templates that print the date: the same data must give the same tokens on any day.
_OTHER = "Give another with --data.chat_template, such as plain."


def left_out(messages: list[Message], tools: Any, text: str) -> set[str]:
    """The kinds of content that a rendering lacks. Judged by words, since templates trim and rearrange."""
    parts = [(f"{m['role']} text", m["content"]) for m in messages if m["role"] in ("system", "user", "assistant")]
    parts += [("reasoning", str(m[key])) for m in messages for key in ("reasoning_content", "thinking") if m.get(key)]
    parts += [
        ("tools", str(tool.get("function", tool).get("name", ""))) for tool in tools or () if isinstance(tool, dict)
    ]
    seen = set(re.findall(r"\w+", text))
    return {kind for kind, part in parts if any(word not in text for word in set(re.findall(r"\w+", part)) - seen)}


class Template:
    """Works from renderings alone, so a template needs no generation tags."""

    def __init__(self, tokenizer: Any, source: str | None = None) -> None:
        self.tokenizer, self.source = tokenizer, source
        specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")
        user, said = {"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}
        try:
            tails = [self.render(chat).partition(_MARK)[2] for chat in ([user, said], [user, said, user])]
        except Broken as error:
            raise UsageError(f"The chat template fails on the simplest conversation: {error} {_OTHER}") from None
        found = [self._special.match(tail.lstrip()) for tail in tails]
        if not found[0]:
            raise UsageError(
                "The chat template does not end the assistant's turn with one of this tokenizer's special tokens, "
                f"so the model could not learn to stop. {_OTHER}"
            )
        self.enders = list(dict.fromkeys(match.group() for match in found if match))

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=prompt,
                strftime_now=_TODAY.strftime,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise Broken(f"the chat template refuses it ({str(error).rstrip('.')}).") from None

    def spans(self, messages: list[Message], tools: Any, first: int = 0) -> tuple[str, list[tuple[int, int]], str]:
        """The text; each assistant turn from message `first` on, up to the token that ends it; and the text with
        the special tokens that the messages or tools spell overwritten."""
        text, (plain, plain_tools) = self.render(messages, tools), self._defused([messages, tools])
        blank = text if (plain, plain_tools) == (messages, tools) else self.render(plain, plain_tools)
        if len(blank) != len(text):
            raise Broken("the template treats a special token in its content in a way that cannot be followed.")
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i >= max(1, first)]
        return text, [self._span(plain, plain_tools, blank, index) for index in turns], blank

    def encode_literally(self, text: str, blank: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids and offsets, where only the special tokens that `blank` has too are tokens, and the others are text."""
        backend, stand_ins, real_ids = self._literal
        pieces, done = [], 0
        for match in self._special.finditer(blank):
            pieces += [text[done : match.start()], stand_ins[match.group()]]
            done = match.end()
        encoding = backend.encode("".join([*pieces, text[done:]]), add_special_tokens=False)
        return [real_ids.get(index, index) for index in encoding.ids], encoding.offsets

    @cached_property
    def _literal(self) -> tuple[Any, dict[str, str], dict[int, int]]:
        """A tokenizer that reads special tokens as text, and has for each a stand-in as long, of private characters."""
        backend: Any = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        specials = {index: token for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        stand_ins = {token.content: chr(0xF0000 + n) * len(token.content) for n, token in enumerate(specials.values())}
        backend.add_tokens(
            [
                AddedToken(
                    stand_ins[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
                for token in specials.values()
            ]
        )
        return backend, stand_ins, {backend.token_to_id(stand_ins[token.content]): i for i, token in specials.items()}

    def _defused(self, value: Any) -> Any:
        """With the spellings of special tokens overwritten, so that every one left is the template's."""
        if isinstance(value, dict):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._defused(item) for item in value]
        return self._special.sub(lambda match: "x" * len(match.group()), value) if isinstance(value, str) else value

    def _span(self, messages: list[Message], tools: Any, text: str, index: int) -> tuple[int, int]:
        start = next(
            (len(before) for before in self._lead_ups(messages, tools, index) if text.startswith(before)), None
        )
        if start is None:
            raise Broken(f"the template rewrites the conversation so that turn {index + 1} cannot be found exactly.")
        upto = self.render(messages[: index + 1], tools)
        end = self._last_ender(text, start, len(upto)) if text.startswith(upto) else None
        if end is None:  # The turn reads differently once others follow it, as when its reasoning is stripped.
            end = min((text.find(e, start) + len(e) for e in self.enders if e in text[start:]), default=None)
            if end is None or self._holds_later_turns(messages, tools, index, text[:end]):
                raise Broken(f"the template rewrites the conversation so that turn {index + 1} has no clear end.")
        for call in messages[index].get("tool_calls", ()):
            if call.get("function", call).get("name", "") not in text[start:end]:
                raise Broken("it has a tool call, which this chat template leaves out.")
        return start, end

    def _lead_ups(self, messages: list[Message], tools: Any, index: int) -> Iterator[str]:
        """What precedes a turn: the prompt that the model would get, or else all that stands before its content."""
        yield self.render(messages[:index], tools, prompt=True)
        marked = self.render([*messages[:index], {**messages[index], "content": _MARK}, *messages[index + 1 :]], tools)
        if marked.count(_MARK) == 1:
            yield marked.partition(_MARK)[0]

    def _last_ender(self, text: str, start: int, end: int) -> int | None:
        """The end of the special token that closes a turn, without the padding or second EOS that may follow it."""
        closing = list(self._special.finditer(text, start, end))
        if not closing or text[closing[-1].end() : end].strip():
            return None
        if (
            len(closing) > 1
            and closing[-2].group() in self.enders
            and not text[closing[-2].end() : closing[-1].start()].strip()
        ):
            closing.pop()
        return closing[-1].end()

    def _holds_later_turns(self, messages: list[Message], tools: Any, index: int, text: str) -> bool:
        later = [{**message, "content": _MARK} for message in messages[index + 1 :]]
        return not self.render([*messages[: index + 1], *later], tools).startswith(text)
