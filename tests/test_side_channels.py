"""The policy for side channels, by itself."""

import errno
import logging
import os
import socket
import threading
import urllib.request

import pytest
import torch
from safetensors.torch import save_file

from toolkit import side_channels
from toolkit.console import log
from toolkit.side_channels import SideChannel, cause_of, say_losses


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(side_channels, "time", clock := Clock())
    return clock


@pytest.fixture
def said():
    say_losses()
    lines, handler = [], logging.Handler(logging.INFO)
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    yield lines
    log.removeHandler(handler)
    say_losses()


def full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_channel_warns_once_pauses_ever_longer_and_says_when_it_works_again(clock, said):
    channel, tries = SideChannel("Writing it", "record"), []

    def write():
        tries.append(clock.now)
        if clock.now < 400:
            full()

    for clock.now in range(490):
        channel.attempt(write, loses=1)
    say_losses()
    say_losses()
    assert tries == [0, 1, 3, 7, 15, 31, 63, 127, 247, 367, 487, 488, 489]
    assert said == [
        "Writing it failed: the disk is full. The run goes on.",
        "Writing it works again.",
        "Writing it missed 487 records: the disk is full.",
    ]


def test_what_was_kept_and_written_later_is_not_lost(clock, said):
    kept, never = SideChannel("One", "record"), SideChannel("Two", "record")
    for channel in (kept, never):
        channel.waiting = 1
        assert not channel.attempt(full)
    assert not kept.attempt(list) and kept.attempt(list, now=True)
    kept.waiting = 0
    said.clear()
    say_losses()
    assert said == ["Two missed 1 record: the disk is full."]


def test_a_channel_that_comes_and_goes_does_not_fill_the_terminal(said):
    channel = SideChannel("It", "record")
    for action in [full, list] * 50:
        channel.attempt(action, loses=1, now=True)
    assert len(said) == 6 and channel.lost == 50


def test_threads_warn_once_and_lose_no_count(said):
    channel = SideChannel("It", "record")
    work = lambda: [channel.attempt(full, loses=1, now=True) for _ in range(500)]  # noqa: E731
    threads = [threading.Thread(target=work) for _ in range(4)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert len(said) == 1 and channel.lost == 2000


def wrapped(error):
    outer = OSError("could not write")
    outer.__cause__ = error
    return outer


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2 GiB"),
        torch.AcceleratorError("an illegal memory access was encountered"),
        torch.distributed.DistBackendError("a collective timed out"),
        RuntimeError("CUDA error: device-side assert triggered"),
        RuntimeError("MPS backend out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        MemoryError(),
        wrapped(RuntimeError("CUDA error: unspecified launch failure")),
        KeyboardInterrupt(),
    ],
    ids=repr,
)
def test_a_device_error_is_raised_and_not_reported(error, said):
    def write():
        raise error

    with pytest.raises(type(error)):
        SideChannel("It", "record").attempt(write, loses=1)
    say_losses()
    assert said == []


def test_an_error_that_is_being_handled_is_not_taken_for_the_cause(said):
    for earlier in (torch.OutOfMemoryError("CUDA out of memory"), FileNotFoundError(errno.ENOENT, "No such file")):
        try:
            raise earlier
        except Exception:
            assert not SideChannel("It", "record").attempt(lambda: {}["key"])
    assert said == ["It failed: KeyError: 'key'. The run goes on."] * 2


def test_the_cause_is_found_inside_the_errors_of_libraries(tmp_path):
    with socket.socket() as reserved:  # Bound, and not listening.
        reserved.bind(("127.0.0.1", 0))
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(OSError) as refused:
            direct.open(f"http://127.0.0.1:{reserved.getsockname()[1]}")
    with pytest.raises(Exception, match="os error") as absent:
        save_file({"a": torch.ones(1)}, tmp_path / "absent" / "file")
    assert cause_of(refused.value) == "the connection was refused"
    assert cause_of(absent.value) == "no such file or directory"
