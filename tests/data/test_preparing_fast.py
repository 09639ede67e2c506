"""Outlines and several processes give the examples that a search of each conversation gives in one."""

import json
import os
import random
import sys
from pathlib import Path

import pytest

from tests.data.real_templates import OWN, Reader, real
from tests.recipes.support import CHATML, tokenizer
from tests.support import finish, start
from toolkit import UsageError
from toolkit.data import Chat, ChatConfig, Examples, processes
from toolkit.data.examples.chat import outlines, turns
from toolkit.data.examples.forms import Broken

PLAIN = [
    "oak",
    "Elm trees",
    "1.50",
    "dög 中文",
    "a\n\nb",
    "a\r\nb",
    'say "hi" \\',
    "x < y",
    "user",
    "a/b",
    "{",
    "Assistant:",
]
SIGNS = ["/no_think", "/think", "<think>hm</think>", "<|im_end|>", "</s>", "<tool_response>a</tool_response>", "<b>"]
SHAPES = [("user", "assistant"), ("system", "user", "assistant"), ("user", "assistant", "user", "assistant")]


def conversation(rng):
    def content():
        words = rng.choices(PLAIN, k=rng.randint(1, 3)) + rng.choices(SIGNS, k=rng.random() < 0.1)
        return " ".join(rng.sample(words, len(words))) + rng.choice([""] * 9 + ["\n"])

    return [{"role": role, "content": content()} for role in rng.choice(SHAPES)]


def outcome(reader, messages):
    try:
        return reader(messages)
    except Broken as problem:
        return str(problem)


def compare(make, monkeypatch, count):
    """Returns the number of searches that outlines left."""
    rng, searches, search = random.Random(0), [], turns._Search.result
    conversations, reader = [conversation(rng) for _ in range(count)], make()
    with monkeypatch.context() as patch:
        patch.setattr(turns._Search, "result", lambda self: searches.append(1) or search(self))
        found = [outcome(reader, each) for each in conversations]
    monkeypatch.setattr(outlines.Outlines, "find", lambda self, conversation: None)
    assert found == [outcome(reader, each) for each in conversations]
    return len(searches)


@pytest.mark.parametrize("name", OWN)
def test_outlines_change_no_example_of_any_template(name, monkeypatch):
    compare(lambda: real(name), monkeypatch, 40)


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
def test_outlines_spare_most_searches(train_on, monkeypatch):
    assert compare(lambda: Reader(CHATML, train_on=train_on), monkeypatch, 300) < 150


@pytest.mark.parametrize(
    "source",
    [
        CHATML.replace("{{ m.content }}", "{{ m.content.replace('oak', 'an oak') }}"),
        CHATML.replace("{{ m.content }}", "{{ m.content | tojson }}"),
        # The switch changes only the prompt, so the rendering would not show it.
        CHATML.replace("assistant\n{% endif %}", "assistant\n{{ 'Elm ' if 'a/b' in messages[-1].content }}{% endif %}"),
    ],
)
def test_a_template_that_reads_the_words_is_followed(source, monkeypatch):
    compare(lambda: Reader(source), monkeypatch, 300)


def prepare(folder, lines, **settings):
    Path(folder).mkdir()
    (path := Path(folder, "chats.jsonl")).write_text("\n".join(lines))
    config = ChatConfig(train=str(path), cache_dir=str(folder / "cache"), holdout=0, **settings)
    return Examples(config).prepare(Chat(tokenizer(), config)).train.parts[0].stored.entry


@pytest.fixture
def forked(monkeypatch):
    """Makes small data go through three processes."""

    def begin():
        monkeypatch.setattr(processes, "ALONE", 5)
        monkeypatch.setattr(processes, "_CHUNK_ITEMS", 7)
        monkeypatch.setattr(processes, "_processes", lambda: 3)

    return begin


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
class TestInProcesses:
    def test_the_cache_is_the_same(self, tmp_path, forked):
        rng = random.Random(0)
        lines = [json.dumps({"messages": conversation(rng)}) for _ in range(100)]
        lines[20] = json.dumps({"messages": [{"role": "user", "content": "alone"}]})
        lines[40] = json.dumps({"messages": [{"role": "robot", "content": "beep"}]})
        lines[60] = '{"prompt": 1.50, "completion": 2.0, "source": "x"}'
        alone = prepare(tmp_path / "alone", lines, skip_broken=True, seq_len=80)
        forked()
        several = prepare(tmp_path / "several", lines, skip_broken=True, seq_len=80)
        assert json.dumps(several.meta).replace("several", "alone") == json.dumps(alone.meta)
        assert alone.meta["losses"]["broken record"] == 1 and alone.meta["notices"]

    def test_a_broken_record_is_named_by_its_line(self, tmp_path, forked):
        lines = [json.dumps({"prompt": "a", "completion": str(number)}) for number in range(50)]
        lines[33] = json.dumps({"messages": [{"role": "robot", "content": "beep"}]})
        forked()
        with pytest.raises(UsageError, match=r"chats.jsonl, line 34: a message has the role 'robot'"):
            prepare(tmp_path / "several", lines)

    @pytest.mark.parametrize("skips", [False, True])
    @pytest.mark.parametrize("first", [0, 1])
    def test_the_first_broken_record_is_named_although_reading_runs_ahead(self, tmp_path, forked, skips, first):
        lines = [json.dumps({"prompt": "a", "completion": str(number)}) for number in range(50)]
        kinds = [json.dumps({"messages": [{"role": "robot", "content": "beep"}]}), "{"]
        lines[20], lines[23], lines[24] = kinds[first], kinds[1 - first], kinds[0]
        forked()
        try:
            message = prepare(tmp_path / "several", lines, skip_broken=skips).meta["first_broken"]
        except UsageError as error:
            message = str(error)
        assert "chats.jsonl, line 21: " in message

    def test_results_keep_their_order_and_an_error_comes_in_its_turn(self, forked):
        def work(number):
            if number == 60:
                raise UsageError("sixty")
            return number, os.getpid()

        forked()
        results = []
        with pytest.raises(UsageError, match=r"^sixty$"):
            results.extend(processes.map_in_processes(work, range(100)))
        assert [number for number, _ in results] == list(range(60)) and len({pid for _, pid in results}) == 4


KILLED = """
import itertools, os, signal, time
from toolkit.data import processes
processes.ALONE, processes._processes = 0, lambda: 2
for result in processes.map_in_processes(lambda number: os.urandom(10_000), itertools.count()):
    time.sleep(0.5)  # The workers are then stuck on a full pipe.
    os.kill(os.getpid(), signal.SIGKILL)
"""
KILLED_IN_TRAINING = """
import os, signal, time
from tests.support import trainer
rows = [os.urandom(60_000)] * 99
run = trainer({"workers": 1, "batch_size": 1}, task=lambda model, batch: model[0].weight.sum(), data=rows, collate=list)
for step in run.steps():
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks workers.")
@pytest.mark.parametrize("code", [KILLED, KILLED_IN_TRAINING], ids=["preparing", "training"])
def test_no_worker_outlives_a_killed_process(tmp_path, code):
    (script := tmp_path / "killed.py").write_text(code)
    job = start(sys.executable, script, fresh=True)
    finish(job, succeeds=False, timeout=60)  # It reads the output until every process has closed it.
    assert job.returncode == -9
