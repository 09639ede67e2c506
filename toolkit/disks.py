"""Tell a disk's error from any other, whichever library met it, and say what mends it."""

import errno
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from toolkit.errors import TrainingError, UsageError
from toolkit.side_channels import cause_of, is_device_error, rust_os_error

_FROM_TORCH = re.compile(r"unexpected pos|PytorchStreamWriter|cannot be opened|open file failed|Parent directory")
_ADVICE = {
    errno.ENOSPC: "Make room in {}",
    errno.EDQUOT: "Make room in {} or raise the quota",
    errno.EROFS: "Make {} writable",
    errno.EACCES: "Give this user access to {}",
    errno.EPERM: "Give this user access to {}",
    errno.EFBIG: "Raise the limit on the size of a file (ulimit -f)",
}
_USUAL_ADVICE = "Check the disk that holds {}"


class DiskFault(NamedTuple):
    cause: str
    """A clause."""
    advice: str
    """A sentence without its full stop."""


def disk_fault(error: BaseException, folder: Path) -> DiskFault | None:
    """What kept a write to `folder` from succeeding. None if the error is no disk's."""
    if is_device_error(error) or isinstance(error, TrainingError | UsageError):
        return None
    if from_rust := rust_os_error(error):
        error = from_rust
    elif type(error) is RuntimeError and _FROM_TORCH.search(str(error)):  # torch.save drops the error's number.
        error = _try_writing(folder) or OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if not isinstance(error, OSError):
        return None
    cause = cause_of(error, after=error.__context__)
    if not error.errno:  # As transformers raises for a file that it does not find.
        return DiskFault(cause, "Fix that")
    return DiskFault(cause, _ADVICE.get(error.errno, _USUAL_ADVICE).format(folder))


def _try_writing(folder: Path) -> OSError | None:
    """A disk that takes this has been given room since."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(2**20))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return error
    return None


@contextmanager
def explaining_disk(failure: str, folder: Path, comfort: str = "") -> Iterator[None]:
    """For writes that the run cannot do without. `failure` begins the message, as in "X could not be written"."""
    try:
        yield
    except Exception as error:
        if fault := disk_fault(error, folder):
            sentences = (f"{failure}: {fault.cause}.", comfort, f"{fault.advice}, and run the same command again.")
            raise TrainingError(" ".join(filter(None, sentences))) from None
        raise
