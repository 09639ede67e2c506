"""One live run holds a folder: by a POSIX lock, and by a heartbeat for file systems whose locks cannot tell."""

import errno
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from toolkit.errors import UsageError
from toolkit.experiment import notes
from toolkit.experiment.folder import OWN_NAMES, RunFolder
from toolkit.experiment.heartbeat import Holder
from toolkit.side_channels import cause_of

PATIENCE = 8.0  # Seconds, for workers whose launcher was killed to save and leave.

_LOCKED = (errno.EACCES, errno.EAGAIN)
_held: set[Path] = set()  # A POSIX lock does not keep out the process that holds it.


def is_live(folder: RunFolder) -> bool:
    if folder.private.resolve() in _held:
        return True
    try:
        with (folder.private / "lock").open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in _LOCKED or folder.heartbeat.is_alive(lock_is_free=False)
    return folder.heartbeat.is_alive(lock_is_free=True)


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """Hold the folder against other runs. The lock dies with this process, and its children do not inherit it."""
    folder.refuse_foreign_files()
    was_run = folder.is_run()
    absent = [folder.path / name for name in OWN_NAMES if not (folder.path / name).exists()]
    made = [path for path in (folder.path, *folder.path.parents) if not path.exists()]
    folder.refused = False
    try:
        folder.private.mkdir(parents=True, exist_ok=True)
        key = folder.private.resolve()
        if key in _held:
            raise _in_use(folder)
        file = (folder.private / "lock").open("ab")
    except OSError as error:
        raise UsageError(f"--output_dir {folder.path} cannot be written: {cause_of(error)}. Choose another.") from None
    with file, folder.heartbeat.beating(_take(folder, file.fileno())):
        _held.add(key)
        for note in notes.NAMES:  # So that damage is reported, also in one that this launch only replaces.
            folder.read(note)
        folder.erase("requeue")  # Like "stop now", it was meant for a launch that is gone.
        if folder.read("stop") == 0:
            folder.erase("stop")
        try:
            yield
        finally:
            _held.discard(key)
            folder.drop_unwritten()  # They must not overwrite those of the next holder.
            if folder.refused and not was_run:  # Or the next launch would resume what this one downloaded.
                _remove(absent, then_if_empty=made)


def sign(folder: RunFolder) -> None:
    """Name this process as the holder, for a launch that finds the folder in use."""
    folder.write("owner", f"process {os.getpid()} on {socket.gethostname()}")


def _take(folder: RunFolder, lock: int) -> Holder:
    deadline = time.monotonic() + PATIENCE
    while not (holder := _try_to_take(folder, lock)):
        if time.monotonic() > deadline:
            raise _in_use(folder)
        time.sleep(0.1)
    return holder


def _try_to_take(folder: RunFolder, lock: int) -> Holder | None:
    try:
        os.lockf(lock, os.F_TLOCK, 0)
    except OSError as error:
        return None if error.errno in _LOCKED else folder.heartbeat.take(lock_is_free=False)
    return folder.heartbeat.take(lock_is_free=True)


def _in_use(folder: RunFolder) -> UsageError:
    return UsageError(
        f"{folder.path} is in use by a live run ({folder.read('owner', 'just starting')}). End it with "
        f"`toolkit stop {folder.path}`, or choose another --output_dir. If both are ranks of one job, each believes "
        "it is rank 0: start them with `accelerate launch --config_file`."
    )


def _remove(paths: list[Path], then_if_empty: list[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    with suppress(OSError):
        for path in then_if_empty:
            path.rmdir()
