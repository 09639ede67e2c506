"""A remote store that a test can take down, hang and count, and a small run that uploads to it."""

import math
import threading
import time
from collections import Counter

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.support import Tagging, network, trainer
from toolkit import Hook, side_channels
from toolkit.checkpoint import client


class Far:
    """`state` is up, down or hung. It applies to the calls in `only`, or else to all."""

    def __init__(self, folder):
        self.folder, self.url = folder, f"far://{folder}"
        self.state, self.only, self.calls, self.failures = "up", None, Counter(), 0
        self.released = threading.Event()

    def enter(self, name):
        self.calls[name] += 1
        if self.state != "up" and (self.only is None or name in self.only):
            self.failures += 1
            if self.state == "hung":
                self.released.wait()
            raise ConnectionRefusedError(111, "Connection refused")

    def steps(self):
        return sorted(int(path.parent.name[5:]) for path in self.folder.glob("checkpoints/*/manifest.json"))

    def wait_for(self, step):
        wait_until(lambda: step in self.steps())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def far(tmp_path, monkeypatch):
    store, disk = Far(tmp_path / "far"), LocalFileSystem()

    class FarFileSystem(fsspec.AbstractFileSystem):
        protocol, cachable, root_marker = "far", False, "/"

    def passing_on(name):
        return lambda self, *arguments, **options: store.enter(name) or getattr(disk, name)(*arguments, **options)

    for name in ("ls", "size", "cat_file", "pipe_file", "put_file", "open", "rm_file", "rmdir", "makedirs"):
        setattr(FarFileSystem, name, passing_on(name))
    fsspec.register_implementation("far", FarFileSystem, clobber=True)
    monkeypatch.setattr(client, "PAUSES", (0, 0))
    monkeypatch.setattr(side_channels, "FIRST_PAUSE", 0.01)
    yield store
    store.released.set()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(client, "SILENCE", 1.0)
    monkeypatch.setattr(client, "PATIENCE", 0.5)


class At(Hook):
    """Calls `actions[step]` before that step, the first time only."""

    def __init__(self, actions):
        self.actions = dict(actions)

    def on_step_start(self, trainer):
        self.actions.pop(trainer.step + 1, lambda: None)()


def run(folder, url=None, at=(), poisoned=(), **changes):
    class Poisoned(Tagging):
        def loss(self, model, batch):
            return super().loss(model, batch)[0] * (math.nan if ours.step + 1 in poisoned else 1)

    settings = {"max_steps": 8, "output_dir": folder, "checkpoint": {"every": 2, "keep": 2, "upload": url}, **changes}
    ours = trainer(settings, network(0.2), Poisoned(), hooks=[At(at)])
    ours.fit()
    return ours


def flip(path, place=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 1
    path.write_bytes(content)
