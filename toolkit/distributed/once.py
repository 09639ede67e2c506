"""Work that one process of a job does for all that ask, such as hashing a corpus or asking the Hub.

This is no collective. Whoever claims a question in the job's key-value store answers it, and the others wait only while
that process shows that it lives. So any of the ranks may ask, at any time. Anyone who can reach that store can read and
write it, so answers are encrypted and authenticated with the job's secret.
"""

import base64
import pickle
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from toolkit import liveness
from toolkit.distributed.world import join, joined
from toolkit.errors import TrainingError, UsageError
from toolkit.files import fingerprint
from toolkit.heartbeat import Listener, beating
from toolkit.urls import scrubbed

T = TypeVar("T")
Receipt = TypeVar("Receipt")

HEAD_START = 10.0
"""Seconds that the main process gets to claim a question. It has the log, and its files are the job's reference."""
_PIECE = 2**22  # The store refuses a value of over 8 MB.


def has_peers() -> bool:
    world = joined()
    return world is not None and world.size > 1 and dist.is_initialized()


def once(question: object, action: Callable[[], T], prefers_main: bool = True) -> T:
    """The result of `action`, or its error, from one of the processes that ask.

    `question` is made of JSON values. A rank's nth asking goes with the others' nth, so asking again is answered anew.
    """
    if not has_peers() or dist.group.WORLD is None:
        return action()
    store, rank = dist.PrefixStore("once", dist.group.WORLD.get_group_store()), dist.get_rank()
    key = fingerprint(question)
    try:
        key += f"/{store.add(f'{key}/asked by {rank}', 1)}"
        if prefers_main and rank != 0:
            _wait_for_main(store, key)
        is_claimed = store.add(f"{key}/claims", 1) == 1
        outcome = None if is_claimed else _wait_for_outcome(store, key)
    except dist.DistError:  # The process that held the store has ended.
        is_claimed, outcome = False, None
    if is_claimed:
        return _answer(store, key, action)
    if outcome is None:
        return action()
    result, error = outcome
    if error:
        raise error
    return result


def _wait_for_main(store: dist.Store, key: str) -> None:
    """Not again once it has failed to come, as where only other ranks make data."""
    listener = Listener()
    while not (store.check([f"{key}/claims"]) or store.check(["main is absent"])):
        if listener.waited > HEAD_START:
            store.set("main is absent", "")
        listener.pause()


def _answer(store: dist.Store, key: str, action: Callable[[], T]) -> T:
    try:
        with beating(lambda: store.add(f"{key}/beats", 1)), liveness.working("working for all ranks"):
            result = action()
    except Exception as error:  # A library's own errors may not survive pickling.
        kind = next((kind for kind in (UsageError, TrainingError) if isinstance(error, kind)), OSError)
        _publish(store, key, (None, kind(scrubbed(str(error)))))
        raise
    _publish(store, key, (result, None))
    return result


def _publish(store: dist.Store, key: str, outcome: tuple[object, Exception | None]) -> None:
    encrypted = _cipher().encrypt(pickle.dumps(outcome))
    starts = range(0, len(encrypted), _PIECE)
    with suppress(dist.DistError):
        for number, start in enumerate(starts):
            store.set(f"{key}/{number}", encrypted[start : start + _PIECE])
        store.set(f"{key}/pieces", str(len(starts)))


def _wait_for_outcome(store: dist.Store, key: str) -> tuple[Any, Exception | None] | None:
    """None if the process that works on it goes silent."""
    listener = Listener()
    while not store.check([f"{key}/pieces"]):
        if listener.is_silent(store.add(f"{key}/beats", 0)):
            return None
        listener.pause()
    pieces = range(int(store.get(f"{key}/pieces")))
    return pickle.loads(_cipher().decrypt(b"".join(store.get(f"{key}/{number}") for number in pieces)))


def _cipher() -> Any:
    from cryptography.fernet import Fernet  # One process alone never needs it.

    return Fernet(base64.urlsafe_b64encode(join().secret))


def download_once(
    question: object,
    download: Callable[[Receipt | None], T],
    describe: Callable[[T], Receipt],
    reuse: Callable[[Receipt], T | None],
) -> T:
    """Something that a library downloads into a cache, which the hosts may or may not share.

    One process downloads it and describes it in a receipt, from which the others `reuse` its files. That gives None on
    a host that lacks them, and then one process there downloads what the receipt names.
    """
    if not has_peers():
        return download(None)
    own: list[T] = []

    def fetch(wanted: Receipt | None) -> Receipt:
        own.append(download(wanted))
        return describe(own[0])

    first = once(question, lambda: fetch(None))
    found = own[0] if own else reuse(first)
    if found is None:
        of_host = once([question, socket.gethostname()], lambda: fetch(first), prefers_main=False)
        found = own[0] if own else reuse(of_host)
    return download(first) if found is None else found
