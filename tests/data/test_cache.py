"""The caches need no file locks, and digests are remembered only while that is safe."""

import errno
import fcntl
import inspect
import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest
from fsspec.implementations import http

from tests.recipes.support import read_lines, tokenizer, write_lines
from tests.support import finish, kill_tree, prose, start, wait_for
from toolkit import UsageError, digests, drafts, files, heartbeat
from toolkit.data import Corpus, DataConfig
from toolkit.data.cache import cached, content_key
from toolkit.data.readers import dataset_shards, shards
from toolkit.metrics import Scored

ENTRY = Path("cache/tokens/key")


@pytest.fixture(autouse=True)
def _without_locks(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "lockf", unsupported)
    monkeypatch.setattr(fcntl, "lockf", unsupported)


def _get(build):
    return cached(ENTRY, build, [], Path("cache")).folder


def _filling(letter, halfway=lambda: None):
    def build(draft):
        (draft / "first.bin").write_text(letter * 700)
        halfway()
        (draft / "second.bin").write_text(letter * 300)
        return {}

    return build


def _content(folder):
    return (folder / "first.bin").read_text() + (folder / "second.bin").read_text()


def _make_old(marker):
    for path in (*marker.iterdir(), marker):
        os.utime(path, (time.time() - 4000,) * 2)


def _left():
    return sorted(path.name for path in ENTRY.parent.iterdir())


def test_builders_that_come_at_once_build_once_however_long_it_takes(monkeypatch):
    monkeypatch.setattr(heartbeat, "INTERVAL", 0.01)
    monkeypatch.setattr(heartbeat, "SILENCE", 1.0)
    built = []
    build = _filling("a", lambda: (built.append(1), time.sleep(1.3)))
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda _: _content(_get(build)), range(6)))
    assert (found, built, _left()) == (["a" * 1000] * 6, [1], ["key"])


@pytest.mark.parametrize("wakes", ["during the other's build", "after it"])
def test_a_builder_that_freezes_is_passed_and_harms_no_one_when_it_wakes(wakes, monkeypatch):
    monkeypatch.setattr(heartbeat, "INTERVAL", 1000)
    monkeypatch.setattr(heartbeat, "SILENCE", 0.05)
    frozen, woken = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(_get, _filling("a", lambda: (frozen.set(), woken.wait())))
        frozen.wait()
        inodes = []

        def let_it_finish():
            woken.set()
            inodes.append((first.result() / "first.bin").stat().st_ino)

        second = _get(_filling("b", let_it_finish) if wakes != "after it" else _filling("b"))
        inodes.append((second / "first.bin").stat().st_ino)
        let_it_finish()
    assert _content(first.result()) == _content(second) == ("b" if wakes == "after it" else "a") * 1000
    assert len(set(inodes)) == 1 and _left() == ["key"]


def test_a_builder_whose_draft_was_deleted_begins_again():
    tries = []

    def lose_the_first_draft():
        tries.append(1)
        if len(tries) == 1:
            (marker,) = ENTRY.parent.iterdir()
            _make_old(marker)
            drafts.remove_abandoned(ENTRY.parent)

    assert _content(_get(_filling("a", lose_the_first_draft))) == "a" * 1000
    assert len(tries) == 2 and _left() == ["key"]


KILLED = """
import time
from pathlib import Path
from toolkit.drafts import drafting
from toolkit.files import whole_file
folder = Path("cache/tokens")
folder.mkdir(parents=True)
with drafting(folder / "key", bool) as draft, drafting(folder / "other", bool), whole_file(folder / "file"):
    (draft / "first.bin").write_text("half")
    Path("ready").touch()
    time.sleep(500)
"""


def test_what_a_killed_builder_left_is_deleted_and_not_waited_for(monkeypatch):
    monkeypatch.setattr(heartbeat.Listener, "pause", lambda self: pytest.fail("it waited"))
    Path("killed.py").write_text(KILLED)
    process = start(sys.executable, "killed.py", fresh=True)
    wait_for(Path("ready").exists, process)
    drafts.remove_abandoned(ENTRY.parent)
    assert len(_left()) == 3
    kill_tree(process)
    finish(process, succeeds=False)
    assert _content(_get(_filling("a"))) == "a" * 1000 and _left() == ["key"]


def test_a_draft_from_another_host_is_kept_until_it_is_old():
    marker = ENTRY.with_name(".other.0.partial")
    (marker / "00000000-999999999-00000000").mkdir(parents=True)
    _get(_filling("a"))
    assert _left() == [marker.name, "key"]
    _make_old(marker)
    _get(_filling("b"))
    assert _left() == ["key"]


def test_a_damaged_cache_is_built_again_beside_what_a_reader_has(said):
    damaged = _get(_filling("a"))
    (damaged / "second.bin").write_text("a")
    new = _get(_filling("b"))
    assert (_content(damaged), _content(new)) == ("a" * 701, "b" * 1000) and "is damaged" in said()
    assert _get(_filling("c")) == new
    shutil.rmtree(damaged)
    assert _get(_filling("c")) == new


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_may_have_readers_is_not_replaced(has_links, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", unsupported)
    write = partial(files.whole_file, Path("part"), replaces=False)
    with write() as slow, write() as quick:  # As from two hosts, where both have this process id.
        quick.write_text("quick")
        slow.write_text("slow")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("part", "quick")]


@pytest.fixture
def reads(monkeypatch):
    """What has been read whole for a digest, where every size is worth remembering."""
    found = []
    for owner, name in ((digests, "sha256"), (dataset_shards, "_rows_digest"), (shards.FileShard, "_read_digest")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real: found.append(given) or real(*given))
    monkeypatch.setattr(digests, "WORTH_REMEMBERING", 1000)
    monkeypatch.setattr(shards, "WORTH_REMEMBERING", 1000)
    monkeypatch.setattr(digests, "TICK", -1)
    return found


def _key(train, cache="cache", **more):
    return content_key(Corpus(DataConfig(train=train, **more)).train[0], Path(cache))


def _edit_in_place(path, old, new):
    """With the same size and time, as `rsync -t` may leave it."""
    stat = path.stat()
    time.sleep(0.02)
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("kind", ["small files", "saved"])
def test_a_digest_is_remembered_until_a_file_is_touched(kind, reads):
    texts = [f"mark{n} {prose(30, n)}" for n in range(10)]
    if kind == "saved":
        datasets.Dataset.from_dict({"text": texts}).save_to_disk("data")
    else:
        Path("data").mkdir()
        for number, text in enumerate(texts):
            Path(f"data/{number}.txt").write_text(text)
    first = _key("data")
    reads.clear()
    assert _key("data") == first and not reads
    _edit_in_place(next(Path("data").glob("*.arrow"), Path("data/4.txt")), b"mark4", b"MARK4")
    assert first != _key("data") == _key("data", "empty")


def test_the_digest_of_a_transformed_data_set_is_not_that_of_its_files(reads):
    datasets.Dataset.from_dict({"text": [prose(30, n) for n in range(10)]}).save_to_disk("data")
    whole = datasets.load_from_disk("data")
    upper = whole.with_transform(lambda rows: {"text": [text.upper() for text in rows["text"]]})
    keys = [_key(each) for each in ("data", whole, whole.select(range(9, -1, -1), keep_in_memory=True), upper)]
    assert keys[0] == keys[1] and len(set(keys)) == 3


@pytest.mark.skipif("Last-Modified" not in inspect.getsource(http), reason="this fsspec does not report the date")
def test_the_digest_of_a_url_is_remembered_by_its_date(reads):
    path = Path("a.txt")
    path.write_text(prose(20_000) + " end")

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        key = partial(_key, f"http://127.0.0.1:{server.server_port}/a.txt")
        try:
            first = key()
            assert key() == first and len(reads) == 2  # It may change again within that second.
            os.utime(path, (10**9, 10**9))
            assert key() == key() == first and len(reads) == 3
            path.write_text(prose(20_000) + " END")
            os.utime(path, (10**9, 10**9 + 1))
            assert key() != first
        finally:
            server.shutdown()


def test_a_column_that_is_too_new_for_the_library_is_named():
    datasets.Dataset.from_dict({"text": ["a"]}).save_to_disk("saved")
    info = Path("saved/dataset_info.json")
    info.write_text(info.read_text().replace('"Value"', '"Hologram"'))
    with pytest.raises(UsageError, match=r"^--data.train saved has a column of type Hologram, .* --upgrade datasets$"):
        Corpus(DataConfig(train="saved"))


def test_local_files_need_neither_datasets_nor_evaluate(monkeypatch):
    write_lines("a.jsonl", [{"text": prose(30, n)} for n in range(30)])
    datasets.Dataset.from_list(read_lines("a.jsonl")).to_parquet("a.parquet")
    datasets.Dataset.from_dict({"text": ["a"]}).save_to_disk("saved")
    for name in ("datasets", "evaluate"):
        monkeypatch.setitem(sys.modules, name, None)
    rows = [Corpus(DataConfig(train=name)).prepare(tokenizer()).train[0] for name in ("a.jsonl", "a.parquet")]
    assert rows[0]["input_ids"].tolist() == rows[1]["input_ids"].tolist()
    for name in ("saved", "owner/name"):
        with pytest.raises(UsageError, match=f"^--data.train {name} .*needs the datasets library. Run: pip install"):
            Corpus(DataConfig(train=name))
    with pytest.raises(UsageError, match="accuracy needs evaluate"):
        Scored(["accuracy"], texts=False)
