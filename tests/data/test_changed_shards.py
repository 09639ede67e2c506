"""A stream's shard that has changed is refused at a resume. One that was only moved or copied is not."""

import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest

from tests.data.mock_hub import serving
from tests.recipes.support import tokenizer
from tests.support import TINY, final_weights, prose
from toolkit.data import Corpus, DataConfig
from toolkit.data.readers import dataset_shards, shards
from toolkit.data.text import shard_marks

BYTES = tokenizer()
RUN = (
    f"{TINY} --data.train data --data.streaming --data.holdout 0 --shuffle false "
    "--batch_size 4 --data.seq_len 64 --max_steps 4 --sample.tokens 0"
)


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for number in range(5):
        Path(f"data/{number}.txt").write_text(prose(9000, number)[: 300 if number < 2 else 30_000])


def _replace(path, change=str.upper):
    """With the same size and time stamp."""
    path = Path(path)
    stat = path.stat()
    path.write_text(change(path.read_text()))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size


def _one_letter(text):
    return f"{text[:5000]}#{text[5001:]}"


def _origin(train="data"):
    return Corpus(DataConfig(train=train, streaming=True, holdout=0, seq_len=16)).prepare(BYTES).train.origin


def test_a_resume_refuses_a_shard_that_was_read_or_is_yet_to_be_until_it_is_put_back(recipe, capsys):
    assert recipe(f"{RUN} --output_dir unbroken") == 0
    flags = f"{RUN} --output_dir run"
    assert recipe(f"{flags} --stop_after 2") == 0
    shutil.copytree("run", "restarted")
    for name in ("data/1.txt", "data/3.txt"):
        text = Path(name).read_text()
        _replace(name)
        assert recipe(flags) == 2
        error = capsys.readouterr().err
        assert f"({name} has changed)" in error and "--checkpoint.restart_data" in error
        Path(name).write_text(text)
    assert recipe(flags) == 0 and final_weights("run").equal(final_weights("unbroken"))
    _replace("data/3.txt")
    flags = f"{RUN} --output_dir restarted"
    assert recipe(f"{flags} --checkpoint.restart_data --stop_after 1") == 0 and recipe(flags) == 0


def test_one_letter_shows_in_a_small_stream_and_a_move_does_not(said):
    stored = _origin().decide({}, other_data=False)
    shutil.copytree("data", "moved")
    assert _origin("moved").changes(stored) == [] and "Copied" not in said()
    _replace("moved/2.txt", _one_letter)
    assert _origin("moved").changes(stored) == ["moved/2.txt has changed"]


def test_a_large_stream_is_sampled_and_only_where_a_file_was_touched(monkeypatch, said):
    monkeypatch.setattr(shard_marks, "HASHED", 0)
    monkeypatch.setattr(shards.FileShard, "digest", lambda *given: pytest.fail("it read a whole shard"))
    stored = _origin().decide({}, other_data=False)
    sampled, real = [], shards.FileShard._samples
    monkeypatch.setattr(shards.FileShard, "_samples", lambda self: sampled.append(self.name) or real(self))
    monkeypatch.setattr("toolkit.data.text.corpus.decision", stored.get)
    assert _origin().changes(stored) == [] and sampled == []
    _replace("data/2.txt", lambda text: text[:15_000] + text[15_000:].upper())
    _replace("data/3.txt", _one_letter)
    assert _origin().changes(stored) == ["data/2.txt has changed"]
    assert sorted(sampled) == ["data/2.txt", "data/3.txt"] and "since the last launch: data/3.txt." in said()


def test_a_server_without_tags_or_ranges_is_sampled():
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/data/{number}.txt" for number in range(5)]
        try:
            stored = _origin().decide({}, other_data=False)
            assert _origin(urls).changes(stored) == []
            _replace("data/2.txt")
            assert _origin(urls).changes(stored) == [f"{urls[2]} has changed"]
        finally:
            server.shutdown()


def test_a_servers_tag_shows_one_letter_without_any_reading(monkeypatch):
    monkeypatch.setattr(shards.FileShard, "_samples", lambda self: pytest.fail("it read a shard"))
    with serving(Path()) as (address, _):
        origin = partial(_origin, [f"{address}/any/data/resolve/main/{number}.txt" for number in range(5)])
        stored = origin().decide({}, other_data=False)
        assert origin().changes(stored) == []
        _replace("data/2.txt", _one_letter)
        assert origin().changes(stored) == [f"{address}/any/data/resolve/main/2.txt has changed"]


@pytest.mark.parametrize("kind", ["table", "iterable"])
def test_a_part_of_a_data_set_is_named(kind, monkeypatch):
    monkeypatch.setattr(dataset_shards, "_ROWS_PER_PART", 10)

    def origin(middle):
        parts = [[f"{word} {number}" for number in range(10)] for word in ("one", middle, "six")]
        if kind == "table":
            return _origin(datasets.Dataset.from_dict({"text": [text for part in parts for text in part]}))
        files = [f"{number}.parquet" for number in range(3)]
        for file, part in zip(files, parts, strict=True):
            datasets.Dataset.from_dict({"text": part}).to_parquet(file)
        return _origin(datasets.Dataset.from_parquet(files, streaming=True))

    stored = origin("two").decide({}, other_data=False)
    assert origin("two").changes(stored) == []
    assert origin("ten").changes(stored) == ["the train data set, part 2 has changed"]


def test_a_shard_that_cannot_be_read_now_keeps_its_mark(monkeypatch, said):
    stored = _origin().decide({}, other_data=False)
    monkeypatch.setattr("toolkit.data.text.corpus.decision", stored.get)
    origin = _origin()
    Path("data/2.txt").unlink()
    assert origin.decide({}, other_data=False)["shards"] == stored["shards"] and "data/2.txt (no such file" in said()
