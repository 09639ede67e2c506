"""The files at an fsspec URL, through calls that each end in time. No call moves more than one part of a file."""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

from fsspec.spec import AbstractBufferedFile

from toolkit import liveness
from toolkit.checkpoint.store import Damaged
from toolkit.errors import TrainingError, UsageError
from toolkit.file_systems import file_system
from toolkit.side_channels import cause_of
from toolkit.urls import without_secrets

T = TypeVar("T")

SILENCE = 60.0
"""Seconds after which a call is given up."""
PATIENCE = 15.0
"""Seconds that a launch, a rollback or an exit waits for a store that it can do without."""
PAUSES = (0.5, 1.5, 4.0)
"""Seconds before each retry, where the run is waiting for the store."""
PART = 8 * 2**20
_MOST_AT_ONCE = 16
_PARTS_AT_CLOSE = 8
"""Closing a file gets another SILENCE for each so many of its parts."""


class StoreError(TrainingError):
    """Its text is a clause."""

    is_passing = False
    """Whether it is worth trying again at once."""


def started(action: Callable[[], T]) -> Future[T]:
    """In a thread that Python's exit does not wait for, as it would for an executor's."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True, name="store").start()
    return future


def retrying(action: Callable[[], T]) -> T:
    for pause in PAUSES:
        try:
            return action()
        except StoreError as error:
            if not error.is_passing:
                raise
        with liveness.no_timeout():
            time.sleep(pause)
    return action()


def _discard(file: IO[bytes]) -> None:
    """To close a store's file would commit what it has so far, perhaps over the whole one of a later try."""
    if isinstance(file, AbstractBufferedFile):
        file.closed = True
        file.discard()
    else:
        file.close()


class Client:
    """What the store does wrong is a StoreError, and what this machine's disk does an OSError."""

    def __init__(self, url: str) -> None:
        self._url, self.url = url, without_secrets(url)
        self.last_activity = time.monotonic()

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        """At the first use, since some file systems connect as they are made."""

        def connect() -> tuple[Any, str]:
            try:
                return file_system(self._url, use_listings_cache=False)
            except UsageError:
                raise
            except (ImportError, ValueError) as error:
                raise UsageError(f"--checkpoint.upload {self.url} cannot be opened: {error}") from None

        return self.call(connect)

    @property
    def fs(self) -> Any:
        return self._opened[0]

    def path(self, *names: str) -> str:
        return "/".join((self._opened[1].rstrip("/"), *names))

    @property
    def is_local(self) -> bool:
        return "file" in self.fs.protocol

    # Calls

    def call(self, action: Callable[[], T]) -> T:
        return self._call_together([action], SILENCE)[0]

    def ask(self, calls: Callable[[], T], is_needed: bool) -> T:
        """For the thread that trains. What it can do without gets one short try, however many calls it makes."""
        return retrying(calls) if is_needed else self._call_together([calls], PATIENCE)[0]

    def call_each(self, actions: Iterable[Callable[[], T]]) -> Iterator[T]:
        """Several at once while the store keeps up. On a slow link they would all be late together."""
        actions, width = iter(actions), 1
        while batch := list(islice(actions, width)):
            began = time.monotonic()
            results = self._call_together(batch, SILENCE)
            if time.monotonic() - began > SILENCE / 8:
                width = max(1, width // 2)
            elif self.fs.async_impl:  # The others need not be safe for threads.
                width = min(2 * width, _MOST_AT_ONCE)
            yield from results

    def _call_together(self, actions: Sequence[Callable[[], T]], seconds: float) -> list[T]:
        futures = [started(action) for action in actions]
        with liveness.no_timeout():
            late = wait(futures, seconds).not_done
        if late:
            raise StoreError(f"{self.url} did not answer for {seconds:g} s")
        try:
            results = [future.result() for future in futures]
        except (TrainingError, UsageError):
            raise
        except Exception as error:  # Each client has errors of its own.
            failure = StoreError(f"{self.url} gave an error ({cause_of(error)})")
            failure.is_passing = not isinstance(error, PermissionError | FileNotFoundError | NotADirectoryError)
            raise failure from None
        self.last_activity = time.monotonic()
        return results

    # Folders and small files

    def names(self, folder: str) -> list[str]:
        return self.call(partial(self._names, folder))

    def _names(self, folder: str) -> list[str]:
        try:
            return [path.rstrip("/").rpartition("/")[2] for path in self.fs.ls(folder, detail=False)]
        except FileNotFoundError:
            return []

    def read(self, paths: Iterable[str]) -> list[bytes | None]:
        """None for a file that is not there."""
        return list(self.call_each(partial(self._read, path) for path in paths))

    def _read(self, path: str) -> bytes | None:
        try:
            return self.fs.cat_file(path)
        except FileNotFoundError:
            return None
        except PermissionError:  # A role that may list only one prefix is told so of a file that is not there.
            folder, _, name = path.rpartition("/")
            if name in self._names(folder):
                raise
            return None

    def write(self, path: str, content: bytes) -> None:
        self.call(partial(self.fs.pipe_file, path, content))

    def make_folder(self, path: str) -> None:
        if path.startswith("/"):  # Any other starts with a bucket, which needs no folders and which this would create.
            self.call(partial(self.fs.makedirs, path, exist_ok=True))

    def remove_folder(self, path: str) -> None:
        """If it is empty."""

        def remove() -> None:
            with suppress(OSError):
                self.fs.rmdir(path)

        if path.startswith("/"):
            self.call(remove)

    def delete(self, paths: Sequence[str]) -> None:
        def delete(path: str) -> None:
            with suppress(FileNotFoundError):
                self.fs.rm_file(path)

        list(self.call_each(partial(delete, path) for path in paths))

    # Files of any size

    def get(self, source: str, target: Path) -> None:
        """Each part has retries of its own, so a failure does not begin the file again."""
        size = retrying(lambda: self.call(partial(self.fs.size, source)))
        with target.open("wb") as file:

            def get_the_rest() -> None:
                first = file.tell()
                starts = range(first, size, PART)
                reads = (partial(self.fs.cat_file, source, start=at, end=min(at + PART, size)) for at in starts)
                try:
                    for part in self.call_each(reads):
                        file.write(part)
                except StoreError as error:
                    if not (error.is_passing and file.tell() > first):
                        raise

            while (before := file.tell()) < size:
                retrying(get_the_rest)
                if file.tell() == before:  # It has become shorter, which the caller's check will show.
                    break

    def put(self, source: Path, target: str, sha256: str | None, on_part: Callable[[int], None]) -> None:
        """A source that does not match `sha256` is Damaged. `on_part` hears of each part that has arrived."""
        size = source.stat().st_size
        if size > PART:
            self._put_in_parts(source, size, target, sha256, on_part)
            return
        list(self._parts(source, size, PART, sha256))
        self.call(partial(self.fs.put_file, str(source), target))
        on_part(0)

    def _put_in_parts(
        self, source: Path, size: int, target: str, sha256: str | None, on_part: Callable[[int], None]
    ) -> None:
        file: IO[bytes] = self.call(partial(self.fs.open, target, "wb"))

        def write(part: bytes) -> None:
            file.write(part)
            if self.is_local:  # Or a mount would send it all at the end, in one long call.
                file.flush()
                os.fsync(file.fileno())

        try:
            for number, part in enumerate(self._parts(source, size, PART, sha256)):
                self.call(partial(write, part))
                on_part(number)
        except BaseException:
            started(partial(_discard, file))  # This may hang too, and must not be left to the garbage collector.
            raise
        # Some stores, such as the Hub, send the whole file only now.
        extra = 0.0 if self.is_local else SILENCE * size / (_PARTS_AT_CLOSE * PART)
        self.last_activity = time.monotonic() + extra  # Whoever waits for the upload must not take this for silence.
        try:
            self._call_together([file.close], SILENCE + extra)
        finally:
            self.last_activity = min(self.last_activity, time.monotonic())

    def _parts(self, source: Path, size: int, part_size: int, sha256: str | None) -> Iterator[bytes]:
        digest = hashlib.sha256()
        with source.open("rb") as file:
            for start in range(0, size, part_size):
                part = file.read(min(part_size, size - start))
                digest.update(part)
                self.last_activity = time.monotonic()
                yield part
        if sha256 and digest.hexdigest() != sha256:
            raise Damaged(f"{source.name} does not match its checksum")

    def drop_unfinished(self, folder: str) -> None:
        """Remove the parts of files that were never completed, where a store keeps them out of sight."""
