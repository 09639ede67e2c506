"""The terminal's side of `toolkit chat`. Standard output has the answers, and standard error all else."""

import io
import sys
from contextlib import suppress

from toolkit.console import plural, printable
from toolkit.data.examples.forms import Broken
from toolkit.errors import UsageError
from toolkit.models.inference.answerer import Answerer
from toolkit.models.inference.chat_session import ChatSession

_HELP = "Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D leaves. A line that ends in \\ goes on."


def converse(answerer: Answerer) -> None:
    """Until the input ends. Where that is no terminal, Ctrl-C or a message that cannot be answered ends it too."""
    is_typed, session = sys.stdin.isatty(), ChatSession(answerer)
    _prepare_streams(is_typed)
    if not answerer.prompter.has_template:
        _note("With no chat template, the model continues each message alone.")
    if answerer.prompter.system:
        _note(f"System prompt: {answerer.prompter.system}")
    if is_typed:
        _note(_HELP)
    while True:
        try:
            text = _read(is_typed)
            if text is None or text.strip() == "/exit":
                return
            if text.strip() == "/clear":
                session.history.clear()
                _note("The conversation is forgotten.")
            elif text.strip():
                _answer(session, text, answerer.sampling.tokens)
        except KeyboardInterrupt:
            if not is_typed:
                raise
            _note("")
        except Broken as problem:
            if not is_typed:
                raise UsageError(f"A message cannot be answered: {problem}") from None
            _note(f"That message cannot be answered: {problem}")


def _prepare_streams(is_typed: bool) -> None:
    """Bytes that are no text then spoil one message or one character, and not the conversation."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if is_typed:
        with suppress(ImportError):
            import readline  # With it, `input` edits lines and recalls them.

            readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.


def _read(is_typed: bool) -> str | None:
    """A message; None at the end of the input."""
    lines: list[str] = []
    while True:
        try:
            line = _line("... " if lines else ">>> ", is_typed)
        except EOFError:
            if is_typed:
                _note("")
            return "\n".join(lines) or None
        if any("\udc80" <= character <= "\udcff" for character in line):
            raise Broken(f"it is not {sys.stdin.encoding} text.")
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            return "\n".join(lines)


def _line(prompt: str, is_typed: bool) -> str:
    if is_typed and sys.stdout.isatty():
        return input(prompt)
    if is_typed:
        print(prompt, end="", file=sys.stderr, flush=True)
    return input().removeprefix("\ufeff").removesuffix("\r")


def _answer(session: ChatSession, text: str, most_tokens: int) -> None:
    draw, dropped = session.prepare(text)
    if dropped:
        _note(f"The conversation no longer fits, so the model has forgotten the oldest {plural(dropped, 'exchange')}.")
    try:
        session.answer(text, draw, show=lambda piece: print(printable(piece), end="", flush=True))
    finally:
        print(flush=True)
    if draw.sample.cut_off:
        limit = f"--tokens {most_tokens}" if draw.most_tokens == most_tokens else "the model's positions"
        _note(f"The answer is cut at {limit}.")


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
