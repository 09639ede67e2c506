"""Spread Python work on many small items over the cores, in forked processes."""

import gc
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from toolkit.distributed.process import end_with_parent
from toolkit.errors import UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")

ALONE = 2048  # Items that are worked on here first. So small data starts no process, and caches are warm in all.
_MOST_PROCESSES = 8  # More would wait for the one that reads.
_CHUNK_ITEMS, _CHUNK_BYTES = 256, 2**20


def map_in_processes(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """As `map`. Items and results must be picklable, and what `function` changes is lost."""
    items = iter(items)
    yield from map(function, islice(items, ALONE))
    if (processes := _processes()) < 2:
        yield from map(function, items)
        return
    chunks = _chunks(items)
    if (first := next(chunks, None)) is None:
        return
    workers: Any = DataLoader(  # It keeps the order, and a bounded queue.
        _Work(function),  # type: ignore[arg-type]
        batch_size=None,
        sampler=chain([first], chunks),
        num_workers=processes,
        collate_fn=lambda results: results,
        worker_init_fn=_start_worker,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # Or starting it would draw from the global one.
    )
    for result in chain.from_iterable(workers):
        if isinstance(result, UsageError):
            raise result
        yield result


def _processes() -> int:
    """Elsewhere than on Linux, a process would have to import the user's script anew."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(_MOST_PROCESSES, len(os.sched_getaffinity(0)))


def _start_worker(number: int) -> None:
    gc.freeze()  # A collection would copy every page that the fork shares.
    end_with_parent()


def _chunks(items: Iterator[Any]) -> Iterator[list[bytes | UsageError]]:
    """An error in reading takes its turn too, after the items that came before it."""
    chunk: list[bytes | UsageError] = []
    size = 0
    try:
        for item in map(pickle.dumps, items):
            chunk.append(item)
            size += len(item)
            if len(chunk) == _CHUNK_ITEMS or size > _CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
    except UsageError as error:
        chunk.append(UsageError(str(error)))
    if chunk:
        yield chunk


@dataclass
class _Work:
    function: Callable[[Any], Any]

    def __getitem__(self, chunk: list[bytes | UsageError]) -> list[Any]:
        results = []
        try:
            for item in chunk:
                results.append(item if isinstance(item, UsageError) else self.function(pickle.loads(item)))
        except UsageError as error:  # torch would put a traceback into the message.
            results.append(UsageError(str(error)))
        return results
