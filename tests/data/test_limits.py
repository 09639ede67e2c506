"""Input past a limit is refused before it is worked on, and many sources need no more descriptors than one."""

import gzip
import json
import logging
import lzma
from pathlib import Path

import datasets
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.test_files import CHAT, TEXT, read, texts, write
from tests.data.test_token_files import TOKENIZER
from toolkit import UsageError, console
from toolkit.data import Corpus, DataConfig
from toolkit.data.config import SourceConfig
from toolkit.data.readers import records, tables, unpacking
from toolkit.data.readers.json_values import parse_json
from toolkit.data.readers.records import NESTING_LIMIT, Omissions
from toolkit.data.readers.sources import Source


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def nested(depth):
    return '{"a": [' * (depth // 2) + "1" + "]}" * (depth // 2)


@pytest.mark.parametrize("depth", [NESTING_LIMIT + 2, 600, 100_000])
def test_deep_nesting_is_refused_by_every_reader(depth):
    record = f'{{"messages": {nested(depth)}}}'
    pq.write_table(pa.table({"messages": pa.array([nested(depth)], pa.json_())}), "a.parquet")
    for name in (write("a.jsonl", record), write("a.json", f"[{record}]"), write("b.json", record), "a.parquet"):
        with pytest.raises(UsageError, match=f"nested more than {NESTING_LIMIT} deep"):
            read(name, CHAT)
    with pytest.raises(ValueError, match="nested more than"):
        parse_json(nested(depth))
    write("a.jsonl", f'{record}\n{{"messages": {nested(NESTING_LIMIT)}}}')
    found, omitted = read("a.jsonl", CHAT, skip_broken=True)
    assert found == [{"messages": json.loads(nested(NESTING_LIMIT))}] and omitted.counts["broken record"] == 1


def records_before_refusal(name):
    config, given = SourceConfig(path=name), 0
    with pytest.raises(UsageError, match="unpacks to more than"):
        for _ in Source("train", "train", config).shards[0].records(TEXT, config, Omissions()):
            given += 1
    return given


def test_a_file_that_unpacks_past_the_limit_is_refused_before_most_of_it_is_read(monkeypatch):
    lines = (json.dumps({"text": "a" * 2**16}) + "\n").encode() * 128
    packed = {"a.jsonl.gz": gzip.compress(lines), "a.jsonl.xz": lzma.compress(lines, preset=1)}
    packed["a.jsonl.zst"] = pa.compress(lines, "zstd", asbytes=True)
    pq.write_table(pa.table({"text": ["a" * 2**18] * 128}), "a.parquet", compression="zstd")
    pq.write_table(pa.table({"text": ["a" * 2**16] * 128}), "b", compression="none", use_dictionary=False)
    packed["b.parquet.gz"] = gzip.compress(Path("b").read_bytes())
    for name in ("a.parquet", *(write(*each) for each in packed.items())):
        monkeypatch.setattr(unpacking, "ANY_RATIO", 2**30)
        assert len(texts(name)) == 128
        monkeypatch.setattr(unpacking, "ANY_RATIO", 2**22)
        assert records_before_refusal(name) < 100


def test_a_large_row_is_refused_however_it_is_made_up(monkeypatch):
    for module in (records, tables):
        monkeypatch.setattr(module, "RECORD_LIMIT", 1000)
    rows = {"messages": [[{"content": "a" * 400}] * turns for turns in (2, 2, 3)]}
    pq.write_table(pa.table(rows), "a.parquet")
    for holder in ("a.parquet", datasets.Dataset.from_dict(rows)):
        with pytest.raises(UsageError, match="row 3: a record of more than"):
            read(holder, CHAT)
    with pytest.raises(UsageError, match="line 2: a record of more than"):
        texts(write("a.csv", 'text,note\n"' + 'a\n","' * 400 + '"'))


def test_prepared_sources_hold_no_descriptors():
    sources = {f"s{n}": write(f"{n}.txt", f"w{n + 5} w{n + 6} w{n + 7} " * 40) for n in range(12)}
    before = psutil.Process().num_fds()
    data = Corpus(DataConfig(train=sources, seq_len=8)).prepare(TOKENIZER)
    assert {row["source"] for row in data.train} == set(range(12))
    assert all(len(each[0]["targets"]) for each in data.evals.values())
    assert psutil.Process().num_fds() < before + 6


@pytest.mark.parametrize("on_terminal", [False, True])
def test_progress_reaches_the_log_file_and_stands_in_for_a_bar(monkeypatch, capsys, on_terminal):
    monkeypatch.setattr(console, "interactive", lambda: on_terminal)
    monkeypatch.setattr(console, "FIRST_PROGRESS", 0.0)
    write("a.txt", "w5 w6\n" * 9000)
    with console.log_file(Path("log")):
        Corpus(DataConfig(train="a.txt", cache_dir="cache")).prepare(TOKENIZER)
    level = logging.getLevelName(logging.DEBUG if on_terminal else logging.INFO)
    for work in ("reading", "tokenizing"):
        assert f"{level} {work} train: 100% 54.0k/54.0k" in Path("log").read_text()
    assert on_terminal or "tokenizing train: 100%" in capsys.readouterr().out
