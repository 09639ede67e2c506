"""Commands that make a model write: `chat` and `generate`."""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from toolkit.cli.commands import Commands, add_command
from toolkit.console import printable
from toolkit.errors import UsageError

_ANSWER_TOKENS, _TEXT_TOKENS, _BATCH_SIZE = 1024, 200, 16
_FORMAT_FLAGS = "--data.template_args.NAME VALUE, --data.chat_template and --data.special_tokens"
_READING_FLAGS = (
    "--data.prompt_column, .messages_column, .completion_column, .columns, .documents, .encoding, .quoted, "
    ".skip_broken, .config and .split"
)


def declare(commands: Commands) -> None:
    parser = add_command(commands, chat)
    parser.epilog = f"{_FORMAT_FLAGS} are as in the recipes."
    _declare_shared(parser, f"default: {_ANSWER_TOKENS}")

    parser = add_command(commands, generate)
    parser.epilog = f"{_FORMAT_FLAGS} are as in the recipes. So are, with --prompts, {_READING_FLAGS}."
    add = parser.add_mutually_exclusive_group().add_argument
    add("--prompt", default="The", help="The text to start from (default: The).")
    add("--prompts", metavar="FILE", help="Texts or conversations to answer. The same command resumes.")
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="Where the answers to --prompts go (default: answers.jsonl).")
    add("--batch_size", type=int, metavar="N", help=f"Prompts that are answered at once (default: {_BATCH_SIZE}).")
    _declare_shared(parser, f"default: {_TEXT_TOKENS}, or {_ANSWER_TOKENS} with --prompts")


def _declare_shared(parser: argparse.ArgumentParser, default_tokens: str) -> None:
    parser.set_defaults(flags=[])  # It receives the --data flags.
    add = parser.add_argument
    add("model", metavar="MODEL", help="A model's or an adapter's folder, a finished run's folder, or a Hub name.")
    add("--system", metavar="TEXT", help="The system prompt; '' for none (default: that of all training rows).")
    add("--tokens", type=int, metavar="N", help=f"Tokens to generate at most ({default_tokens}).")
    add("--temperature", type=float, default=0.8, help="0 always takes the likeliest token (default: 0.8).")
    add("--top_k", type=int, metavar="N", help="Sample among so many of the likeliest tokens.")
    add("--top_p", type=float, metavar="P", help="Sample among the likeliest tokens that have this much probability.")
    add("--seed", type=int, default=0, help="Another seed gives another text (default: 0).")
    add("--raw", action="store_true", help="Continue the text as it is, without the model's chat template.")
    precision = "The weights' type (default: fp32 with --prompts and for an adapter, and otherwise as stored)."
    add("--precision", choices=("fp32", "bf16", "fp16"), help=precision)
    add("--trust_remote_code", action="store_true", help="Let the Python code that comes with the model run.")


def chat(model: str, flags: list[str], tokens: int | None, **options: Any) -> None:
    """Talk to a model, in the format that it was trained in."""
    _check_sampling(tokens, options)
    with _ending_quietly():
        from toolkit.cli import model_loading, terminal

        with redirect_stdout(sys.stderr):
            data = model_loading.data_config(flags, reads_file=False)
            answerer = model_loading.load(model, data, tokens=tokens or _ANSWER_TOKENS, **options)
            if answerer.is_seq2seq:
                raise UsageError(f"{model} is an encoder-decoder, which holds no conversation. Use `toolkit generate`.")
            answerer.try_cache()
        terminal.converse(answerer)


def generate(
    model: str,
    flags: list[str],
    prompt: str,
    prompts: str | None,
    output: str | None,
    batch_size: int | None,
    tokens: int | None,
    **options: Any,
) -> None:
    """Let a model continue a text, answer it, or answer a file of prompts."""
    _check_sampling(tokens, options)
    if prompts is not None:
        path = Path(output or "answers.jsonl").expanduser()
        with _ending_quietly(f"Stopped. The same command goes on from what {path} has."):
            _answer_file(model, flags, prompts, path, batch_size, tokens=tokens or _ANSWER_TOKENS, **options)
    elif output is not None or batch_size is not None:
        raise UsageError("--output and --batch_size have no effect without --prompts. Add that, or drop them.")
    else:
        with _ending_quietly():
            _answer_text(model, flags, prompt, tokens=tokens or _TEXT_TOKENS, **options)


def _answer_text(model: str, flags: list[str], prompt: str, **options: Any) -> None:
    from toolkit import seeds
    from toolkit.cli import model_loading
    from toolkit.data.examples.forms import Broken
    from toolkit.models.generator import generate_text

    answerer = model_loading.load(model, model_loading.data_config(flags, reads_file=False), **options)
    sampling = answerer.sampling
    seeds.reseed(sampling.seed, answerer.model.device)
    narrowing = {name: options[name] for name in ("top_k", "top_p") if options[name] is not None}
    try:
        text = generate_text(
            answerer.model,
            answerer.tokenizer,
            prompt,
            sampling.tokens,
            sampling.temperature,
            answerer.prompter,
            eos_token_id=sorted(answerer.stops) or None,
            **narrowing,
        )
    except Broken as problem:
        raise UsageError(f"--prompt cannot be answered: {problem}") from None
    print(printable(text))


def _answer_file(model: str, flags: list[str], name: str, output: Path, batch_size: int | None, **options: Any) -> None:
    if batch_size is not None and batch_size < 1:
        raise UsageError(f"--batch_size must be at least 1, not {batch_size}.")
    from toolkit.cli import model_loading
    from toolkit.data.prompts import Prompts
    from toolkit.models.inference.answer_file import opened_answers
    from toolkit.models.inference.batch_job import BatchJob

    data = model_loading.data_config(flags, reads_file=True)
    prompts = Prompts(name, data)
    prompts.refuse_as_output(output)
    options["precision"] = options["precision"] or "fp32"  # In 16 bits, rounding lets the batch change an answer.
    with opened_answers(output, prompts.source.access) as answers:
        BatchJob(model_loading.load(model, data, **options), prompts, answers).run(batch_size or _BATCH_SIZE)


def _check_sampling(tokens: int | None, options: dict[str, Any]) -> None:
    temperature, top_k, top_p = options["temperature"], options["top_k"], options["top_p"]
    if (tokens is not None and tokens < 1) or not 0 <= temperature < math.inf:
        raise UsageError("--tokens must be at least 1, and --temperature at least 0.")
    if (top_k is not None and top_k < 1) or (top_p is not None and not 0 < top_p <= 1):
        raise UsageError("--top_k must be at least 1, and --top_p above 0 and at most 1.")
    if temperature == 0 and (top_k or top_p):
        raise UsageError("--top_k and --top_p have no effect at --temperature 0. Drop them, or raise that.")


@contextmanager
def _ending_quietly(after_interrupt: str = "") -> Iterator[None]:
    """At Ctrl-C, or when a pipe's reader has left, with the status that a shell gives for that signal."""
    try:
        yield
    except KeyboardInterrupt:
        print(printable(after_interrupt), file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more as it exits.
        sys.exit(141)
