"""Secrets reach no file, tracker, alert or terminal, and private files stay private."""

import http.server
import os
import tempfile
import threading
from functools import partial
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import TINY, prose, saved_steps
from toolkit.access import Access
from toolkit.cli import main as toolkit
from toolkit.urls import scrubbed, without_secrets

TEXT = f"{TINY} --data.train prose.txt --max_steps 2"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:hunter2@host:22/a", "sftp://me:***@host:22/a"),
        ("ftp://me@x.org:p@ss@host/a", "ftp://me@x.org:***@host/a"),
        ("s3://KEY:se/cr/et@bucket/a", "s3://KEY:***@bucket/a"),
        ("https://ghp_token@host/a", "https://***@host/a"),
        ("zip://a.txt::https://token:x@host/a.zip", "zip://a.txt::https://***@host/a.zip"),
        (
            "https://host/a.jsonl?id=7&X-Amz-Signature=f00&sig=a%2Fb",
            "https://host/a.jsonl?id=7&X-Amz-Signature=***&sig=***",
        ),
        ("https://host/a?lang=en&page=2&t=abc&api_key=word", "https://host/a?lang=en&page=2&t=***&api_key=***"),
        ("http://host:8000/a@b", "http://host:8000/a@b"),
        ("hf://datasets/a/b@main/c", "hf://datasets/a/b@main/c"),
    ],
)
def test_what_is_hidden_of_a_url(url, shown, monkeypatch):
    monkeypatch.setattr("toolkit.urls._spellings", {})  # An earlier test's secret may be a part of this URL.
    assert without_secrets(url) == scrubbed(url) == without_secrets(shown) == shown


class Guarded(LocalFileSystem):
    """A folder behind a password, whose errors quote the URL."""

    protocol = "guarded"

    @classmethod
    def _strip_protocol(cls, path):
        if ":wrong-" in path:
            raise ValueError(f"no access to {path}")
        return LocalFileSystem._strip_protocol(path.partition("@host")[2] or path)


@pytest.fixture
def server(tmp_path):
    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_secrets_are_written_nowhere_and_a_renewed_one_resumes(recipe, server, tmp_path, capsys):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    write_lines("rows.jsonl", [{"text": prose(30, seed)} for seed in range(30)] + [{"text": ""}])

    def launch(secret, more=""):
        urls = f"--data.train {server}/rows.jsonl?token={secret} --checkpoint.upload guarded://me:{secret}@host{tmp_path}/far"
        return recipe(f"{TEXT} --log.tensorboard true --stop_after 1 --data.cache_dir cache {urls} {more}")

    assert launch("s3cr3t-a") == launch("s3cr3t-b") == 0
    assert launch("wrong-s3cr3t") == launch("s3cr3t-c", "stray") == 2
    (run,) = Path("runs").iterdir()
    assert saved_steps("far")[-1] == 2 and "token=***" in (run / "config.yaml").read_text()
    assert recipe(f"--output_dir {run} --max_steps 3") == 2
    output = "".join(capsys.readouterr())
    assert "s3cr3t" not in output and "Give the whole URL again" in output and "1 empty document" in output
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]


@pytest.mark.parametrize("mode", [0o700, 0o2770])
def test_an_export_keeps_its_folders_mode_and_group(recipe, mode):
    assert recipe(f"{TEXT} --output_dir run") == 0
    group = 1234 if os.geteuid() == 0 else os.getgroups()[-1]
    Path("out").mkdir(), os.chown("out", -1, group), Path("out").chmod(mode)
    toolkit(["export", "run/checkpoints/step-00000002", "out"])
    assert (Path("out").stat().st_mode & 0o7777, Path("out").stat().st_gid) == (mode, group)
    weights = Path("out/model.safetensors").stat()
    assert weights.st_mode & 0o777 == mode & 0o666 and (mode == 0o700 or weights.st_gid == group)


@pytest.mark.parametrize(("folder", "file"), [(0o755, 0o644), (0o755, 0o600), (0o700, 0o644)])
def test_what_is_made_from_data_is_as_private_as_the_data(recipe, monkeypatch, folder, file):
    with tempfile.TemporaryDirectory(dir="/tmp") as place:
        Path(place).chmod(0o755), monkeypatch.chdir(place), Path("data").mkdir(folder)
        write_lines("data/rows.jsonl", [{"text": prose(9, seed), "label": seed % 2} for seed in range(30)])
        Path("data/rows.jsonl").chmod(file), save_model("bert", "bert", ""), save_model("llama")
        flags = f"--data.train data/rows.jsonl --data.cache_dir cache --max_steps 1 {QUICK}"
        assert (
            recipe(f"{TINY} {flags} --model.tokenizer bpe --data.streaming --output_dir stream --checkpoint.upload up")
            == 0
        )
        assert recipe(f"{flags} --model.name bert --output_dir classes", "classify") == 0
        teacher = "--teacher.name llama --student.layers 1 --teacher.top_k 2 --teacher.cache answers"
        assert recipe(f"{flags} {teacher} --output_dir student", "distill") == 0
        for made in ("cache", "answers", "stream/checkpoints", "up/checkpoints", "classes/predictions"):
            files = [path for path in Path(made).rglob("*") if path.is_file() and path.stat().st_size]
            assert {is_public(path) for path in files} == {(folder, file) == (0o755, 0o644)}, made
        assert is_public(Path("classes/model/model.safetensors"))
        assert Access.of(Path("data/rows.jsonl")).everyone == is_public(Path("data/rows.jsonl"))


def is_public(path):
    return bool(path.stat().st_mode & 0o004) and all(each.stat().st_mode & 0o001 for each in path.resolve().parents)


def test_the_log_cannot_drive_a_terminal(recipe):
    assert recipe([*TEXT.split(), "--sample.prompts", "a\x1b[2Jb", "--output_dir", "run"]) == 0
    log = Path("run/logs/rank-0.log").read_text()
    assert "a\\x1b[2Jb" in log and "\x1b" not in log
