"""`toolkit chat`."""

import io
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.recipes.support import CHATML, QUICK, read_lines, save_model, write_lines
from tests.support import environment
from tests.talk.support import greedy, refusal, save_parrot, save_talker, toolkit, typed, user
from toolkit.models.sampling import Sampler

CHAT = ("chat", "model", "--temperature", 0, "--tokens", 6)


def answer(content):
    return {"role": "assistant", "content": content}


@pytest.fixture
def prompts(monkeypatch):
    """Those that the model has been given, as bytes between its special tokens' ids."""
    seen, fill = [], Sampler.fill

    def spy(sampler, start, draws, before_call):
        names = {256: b"<eos>", 257: b"<", 258: b">"}
        seen.extend(b"".join(names.get(n) or bytes([n]) for n in draw.sample.prompt).decode() for draw in draws)
        fill(sampler, start, draws, before_call)

    monkeypatch.setattr(Sampler, "fill", spy)
    return seen


def test_a_piped_conversation_is_that_of_transformers(monkeypatch, capsys):
    save_talker("model")
    first = greedy("model", [user("oak?")], 6)[0]
    second = greedy("model", [user("oak?"), answer(first), user("two\nlines")], 6)[0]
    third = greedy("model", [user("elm?")], 6)[0]
    typed(monkeypatch, b"\xef\xbb\xbfoak?\r\n\ntwo\\\nlines\n/clear\nelm?")
    capsys.readouterr()
    toolkit(*CHAT)
    assert first and capsys.readouterr().out == f"{first}\n{second}\n{third}\n"


def test_characters_come_whole_and_control_codes_as_text(monkeypatch):
    save_parrot("model", "aé語🙂\x1b[2J\r\x9b".encode())
    pieces = []
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    monkeypatch.setattr(screen, "write", pieces.append)
    for tokens, expected in ((40, ["a", "é", "語", "🙂", "\\x1b", "[", "2", "J", "\\r", "\\x9b"]), (4, ["a", "é"])):
        typed(monkeypatch, b"hello")
        toolkit(*CHAT, "--tokens", tokens)
        assert list(filter(None, pieces)) == [*expected, "\n"]
        pieces.clear()


def test_the_oldest_exchanges_make_room(monkeypatch, capsys, prompts):
    save_parrot("model", b"ok", max_position_embeddings=90)
    typed(monkeypatch, b"a\nb\nc\nd <|im_end|>\n" + b"e" * 80)
    error = refusal(capsys, *CHAT, "--system", "S")
    system, turn, opened = "<system\nS>\n", "<user\n{}>\n<assistant\nok>\n", "<user\n{}>\n<assistant\n"
    assert prompts == [
        system + opened.format("a"),
        system + turn.format("a") + opened.format("b"),
        system + turn.format("a") + turn.format("b") + opened.format("c"),
        system + turn.format("c") + opened.format("d <|im_end|>"),
    ]
    assert "forgotten the oldest 2 exchanges" in error and "no room in the model's 90 positions" in error


def test_at_a_terminal_no_mistake_or_interrupt_ends_the_conversation(monkeypatch, capsys, prompts):
    save_parrot("model", b"abcd", max_position_embeddings=90)
    typed(monkeypatch, b"one\n" + b"e" * 80 + b"\n\xe9\ntwo\n")
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    choose, calls = Sampler._choose, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return choose(*arguments)

    monkeypatch.setattr(Sampler, "_choose", interrupted)
    capsys.readouterr()
    toolkit(*CHAT)
    out, err = capsys.readouterr()
    assert out == "ab\nabcd\n" and "leave no room" in err and "not utf-8 text" in err
    assert prompts[1:] == ["<user\none>\n<assistant\nab>\n<user\ntwo>\n<assistant\n"]


@pytest.mark.matrix
def test_a_real_terminal():
    save_parrot("model", b"Yes!")
    ours, theirs = pty.openpty()
    # A shell's background job ignores SIGINT, and its children would too.
    command = ["env", "--default-signal=INT", sys.executable, "-m", "toolkit.cli", *map(str, CHAT)]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment()) as process:
        os.close(theirs)

        def read_to_the_prompt():
            screen = b""
            while not screen.endswith(b">>> "):
                screen += os.read(ours, 4096)
            return screen

        try:
            assert b"Ctrl-D leaves" in read_to_the_prompt()
            os.write(ours, b"hello\n")
            assert b"Yes!\r\n" in read_to_the_prompt()
            while not select.select([ours], [], [], 0.2)[0]:  # Python misses a signal just before it waits for a key.
                process.send_signal(signal.SIGINT)
            assert b"Traceback" not in read_to_the_prompt()
            os.write(ours, b"\x04")
            assert process.wait(600) == 0
        finally:
            process.kill()
            os.close(ours)


@pytest.mark.parametrize("export", ["", "--lora.rank 2 --lora.export adapter"])
def test_a_model_is_prompted_as_it_was_trained(recipe, monkeypatch, capsys, prompts, export):
    save_model("base", template=None)
    Path("mine.jinja").write_text("{{ mood }}{{ pace }}{{ level }}" + CHATML)
    row = {"system": "Be kind.", "chat_template_kwargs": {"pace": "Slow.", "level": 3}, "completion": "b"}
    write_lines("chats.jsonl", [row | {"prompt": "a" * length} for length in (1, 2)])
    flags = f"--model.name base --data.train chats.jsonl --data.holdout 0 --max_steps 1 --batch_size 2 {QUICK} {export}"
    format_flags = "--data.chat_template mine.jinja --data.template_args.mood Calm."
    assert recipe(f"{flags} {format_flags} --output_dir run", "finetune") == 0
    toolkit("export", "run/checkpoints/step-00000001", "exported")
    for command in ("run", "exported", "run/model --system= --data.template_args.mood Wild."):
        typed(monkeypatch, b"a")
        toolkit("chat", *command.split(), "--tokens", 1)
        lacks_texts = "Give --data.template_args.mood, --data.template_args.pace, --system," in capsys.readouterr().err
        assert lacks_texts == (command == "exported")
    toolkit("generate", "run", "--prompts", "chats.jsonl", "--tokens", 1)
    asked = "<user\na>\n<assistant\n"
    trained = f"Calm.Slow.3<system\nBe kind.>\n{asked}"
    assert prompts[:4] == [trained, f"3{asked}", f"Wild.Slow.3{asked}", trained]
    assert read_lines("answers.jsonl")[0]["chat_template_kwargs"] == {"mood": "Calm.", "pace": "Slow.", "level": 3}
    published = b"".join(path.read_bytes() for folder in ("run/model", "exported") for path in Path(folder).iterdir())
    assert not any(text in published for text in (b"Be kind", b"Calm.", b"Slow."))
    if export:
        return

    # A system prompt that only some rows have is not the model's, and a later stage does not inherit the earlier's.
    write_lines("chats.jsonl", [row | {"prompt": "a"}, {"prompt": "c", "completion": "d"}])
    assert recipe(f"{flags} --model.name run/model --output_dir next", "finetune") == 0
    typed(monkeypatch, b"a")
    toolkit("chat", "next", "--tokens", 1)
    assert prompts[-1] == "<user\na>\n<assistant\n"


def test_what_cannot_chat_is_refused(recipe, monkeypatch, capsys, prompts):
    save_model("t5", "t5", "Seq2SeqLM")
    save_model("bare", template=None)
    assert "holds no conversation" in refusal(capsys, "chat", "t5")
    assert "--system needs a chat template" in refusal(capsys, "chat", "bare", "--system", "S")
    assert "is for reading the file" in refusal(capsys, "chat", "bare", "--data.encoding", "utf-16")
    flags = f"--model.name bare --data.train prose.txt --data.seq_len 8 --max_steps 2 --stop_after 1 {QUICK}"
    assert recipe(f"{flags} --output_dir run") == 0
    assert "toolkit export run/checkpoints/step-00000001" in refusal(capsys, "chat", "run")
    typed(monkeypatch, b"a\nb\n")
    toolkit("chat", "bare", "--tokens", 2)
    assert prompts == ["a", "b"] and "continues each message alone" in capsys.readouterr().err
