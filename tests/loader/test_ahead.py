"""A stream that is read ahead gives the steps of one that is not."""

import json
import pickle
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.recipes.support import tokenizer, write_lines
from tests.support import prose
from toolkit import UsageError, seeds
from toolkit.data import Corpus, DataConfig, collate_rows
from toolkit.data.text import stream as streams
from toolkit.loader.loader import LoaderOptions
from toolkit.loader.opening import Batching
from toolkit.loader.plan import Plan
from toolkit.loader.planner import Budget

SEQ_LEN, ROWS = 64, 12
WEIGHTED = {"a": {"path": "a.jsonl", "weight": {1: 1, 3: 5}}, "b": {"path": "b.jsonl", "weight": 2}}


class Ranks:
    """The main process of two, which keeps what it has sent to the other."""

    data_rank, data_size, is_main = 0, 2, True

    def __init__(self):
        self.sent = []

    def scatter_data_ranks(self, values):
        self.sent.append(pickle.dumps(values[1]))
        return values[0]


class OtherRank:
    data_rank, data_size, is_main = 1, 2, False

    def __init__(self, main):
        self.sent = main.sent

    def scatter_data_ranks(self, values):
        return pickle.loads(self.sent.pop(0))


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_lines(f"{name}.jsonl", [{"text": prose(40, f"{name}{n}")} for n in range(9)])


def _stream(train=("a.jsonl", "b.jsonl"), shuffle=True):
    train = train if isinstance(train, dict) else list(train)
    config = DataConfig(train=train, streaming=True, holdout=0, seq_len=SEQ_LEN, shuffle_buffer=7)
    return Corpus(config).prepare(tokenizer(), shuffle=shuffle).train


def _loader(data, ranks=None, collate=collate_rows, ahead=True, steps=100, epochs=None):
    options = LoaderOptions(Plan(ROWS, max_steps=steps, epochs=epochs), seed=0, resumable=ahead)
    return Batching(ranks or Ranks(), collate, lambda batch: 1, collates_ahead=True).open(data, options, Budget(4))


def _take(loader):
    share = loader.peek()
    loader.advance()
    batches = [
        (each.places, {key: value.tolist() for key, value in each.batch.items()}) for each in share.micro_batches
    ]
    return share.step, batches, loader.cursor


def _noisy(rows):
    return {**collate_rows(rows), "noise": torch.rand(1) + random.random()}


@pytest.mark.parametrize("collate", [collate_rows, _noisy])
@pytest.mark.parametrize("train", [("a.jsonl", "b.jsonl"), WEIGHTED])
def test_steps_and_cursors_are_those_of_reading_on_demand(train, collate):
    found = {}
    for ahead in (False, True):
        ranks, found[ahead] = Ranks(), []
        loaders = [_loader(_stream(train), each, collate, ahead) for each in (ranks, OtherRank(ranks))]
        for number in range(16):  # Several passes.
            found[ahead].append([_take(loader) for loader in loaders])
            for loader in loaders:
                if number == 5:
                    loader.resize(Budget(5))
                if number == 9:  # A rollback.
                    loader.seek(3, found[ahead][2][0][2])
    assert found[True] == found[False]
    assert [step[0][0] for step in found[True]] == [*range(1, 11), *range(4, 10)]


def test_the_next_step_is_built_and_the_one_after_is_read_while_a_step_runs(monkeypatch):
    data, ranks, threads = _stream(WEIGHTED), Ranks(), []
    make_row = streams.make_row
    monkeypatch.setattr(streams, "make_row", lambda *row: threads.append(threading.get_ident()) or make_row(*row))
    loader = _loader(data, ranks)
    loader.peek()
    loader.stop_workers()
    assert data.turns["offset"] == 3 * ROWS + 1  # The reader looks one row further.
    assert len([each for each in threads if each != threading.get_ident()]) == 2 * (ROWS // 2 + 1)  # With a spare.
    assert max(map(len, ranks.sent)) < (ROWS // 2 + 1) * SEQ_LEN * 4 + 600


def test_the_thread_leaves_the_global_generators_alone(monkeypatch):
    users = set()
    for name in ("reseed", "restore"):
        monkeypatch.setattr(seeds, name, lambda *_: users.add(threading.get_ident()))
    for collate in (collate_rows, _noisy):
        loader = _loader(_stream(), collate=collate)
        for _ in range(8):
            _take(loader)
        loader.stop_workers()
    assert users == {threading.get_ident()}


def test_a_broken_record_stops_the_step_that_needs_it_and_no_earlier_one():
    with Path("b.jsonl").open("a") as file:
        file.write(json.dumps({"other": 1}) + "\n")
    reached = []
    for ahead in (False, True):
        loader = _loader(_stream(shuffle=False), ahead=ahead)
        with pytest.raises(UsageError, match=r"b\.jsonl, line 10"):
            list(iter(lambda loader=loader: _take(loader), None))
        reached.append(loader.step)
    assert reached[0] == reached[1] > 0


def test_nothing_is_read_past_the_end_of_the_run():
    data = _stream()
    loader = _loader(data, epochs=1)
    while loader.cursor["epoch"] == 0:
        _take(loader)
    loader.stop_workers()
    assert data.lanes[0].epoch == 0
    reference = _loader(_stream(), ahead=False)
    for _ in range(loader.step):
        _take(reference)
    np.testing.assert_equal([_take(loader), _take(loader)], [_take(reference), _take(reference)])
