"""Data with `__len__` and `__getitem__`. Each rank loads its own rows, ahead in worker processes if asked."""

import atexit
import gc
import math
import pickle
import signal
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader

from toolkit import liveness
from toolkit.checksums import DamagedCache
from toolkit.distributed.process import end_with_parent
from toolkit.errors import TrainingError, UsageError
from toolkit.loader import handover
from toolkit.loader.digests import ends_digest, sample_digest
from toolkit.loader.loader import Loader, LoaderOptions
from toolkit.loader.order import Epochs
from toolkit.loader.rows import Dealt, Share
from toolkit.loader.splitter import Splitter


class IndexedLoader(Loader):
    length: int

    def __init__(self, data: Any, splitter: Splitter, options: LoaderOptions) -> None:
        super().__init__(data, splitter, options, start={"epoch": 0, "offset": 0})
        self.length = len(data)
        epochs = Epochs(min(self.length, options.limit or self.length), options.seed, options.shuffle)
        self._order = self.info.row_order(options.seed, options.shuffle) or epochs

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if self.info.identity is None:
            ends = [self.splitter.load([index]) for index in (0, self.length - 1)]
            identity["first and last row"] = ends_digest(ends)
            identity["a sample of rows"] = sample_digest(self.data, self.length)
        return identity

    def sample(self, limit: int) -> list[Any]:
        return [*self.info.longest_rows(), *range(0, self.length, math.ceil(self.length / limit))]

    def stop_workers(self) -> None:
        self.seek(self.step, self.cursor)

    def _deal(self, step: int, cursor: dict[str, Any]) -> Iterator[Dealt]:
        for number in count(step + 1):
            taken, cursor = self._order.take(cursor, self.plan.batch_size(number), number)
            indices = taken.tolist()
            yield Dealt(number, len(indices), dict(enumerate(indices)), indices, cursor)

    def _read(self) -> Generator[Share, None, None]:
        while True:
            with suppress(DamagedCache):
                yield from self._read_ahead()
            # Only this process can mend the cache. New workers then get the mended one.
            yield self.splitter.load_step(next(self._deal(self.step, self.cursor)))

    def _read_ahead(self) -> Generator[Share, None, None]:
        steps = self._deal(self.step, self.cursor)
        if not self.options.workers:
            yield from map(self.splitter.load_step, steps)
            return
        dataloader: Any = DataLoader(
            _Steps(self.splitter),  # type: ignore[arg-type]
            batch_size=None,
            sampler=steps,
            num_workers=self.options.workers,
            collate_fn=_unchanged,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # Or starting the loader would draw from the global one.
        )
        shares = iter(dataloader)
        stop = partial(_stop_workers, shares)
        atexit.register(stop)  # They ignore the SIGTERM that Python's own exit relies on.
        try:
            for share in map(handover.unpack, shares):
                if isinstance(share, Exception):
                    raise share
                yield share
        except liveness.StalledError:
            _kill_workers(shares)
            raise
        finally:
            atexit.unregister(stop)
            stop()


def _stop_workers(shares: Any) -> None:
    try:
        with liveness.working("waiting for its loader workers to end"):
            shares._shutdown_workers()
    finally:
        _kill_workers(shares)  # One that is frozen would outlive the job, and Python's exit would wait for it.


def _kill_workers(shares: Any) -> None:
    """torch's own way waits 10 seconds for a frozen worker, and for ever if that holds one of its locks."""
    if shares._worker_pids_set:  # Or torch would take their end for a crash.
        torch._C._remove_worker_pids(id(shares))
    shares._worker_pids_set, shares._shutdown = False, True
    for worker, queue in zip(shares._workers, shares._index_queues, strict=True):
        queue.cancel_join_thread()
        queue.close()
        worker.kill()
        worker.join(1)


@dataclass
class _Steps:
    """What a worker loads from."""

    splitter: Splitter

    def __getitem__(self, dealt: Dealt) -> handover.Packed:
        try:
            return handover.pack(self.splitter.load_step(dealt))
        except DamagedCache as error:
            return handover.pack(error)
        except (UsageError, TrainingError) as error:  # torch would put a traceback into the message.
            return handover.pack(UsageError(str(error)) if isinstance(error, UsageError) else TrainingError(str(error)))
        except Exception as error:
            try:
                pickle.dumps(type(error))
            except (pickle.PicklingError, AttributeError):  # torch sends the class, and would drop the error with it.
                raise RuntimeError(repr(error)) from error
            raise


def _unchanged(share: Any) -> Any:
    return share


def _start_worker(worker: int) -> None:
    gc.enable()  # The trainer may have turned it off for itself before the fork.
    end_with_parent()
    # A launcher signals the whole process tree, and a dead worker would crash the trainer before it has saved.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
