"""What a run says: on the terminal from the main process, and in each rank's log file."""

import atexit
import errno
import logging
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from toolkit.appended_file import AppendedFile
from toolkit.side_channels import SideChannel
from toolkit.urls import scrubbed

log = logging.getLogger("toolkit")

FIRST_PROGRESS, _LONGEST_SILENCE = 5.0, 300.0  # Seconds. Lines of progress come ever further apart, between these.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that data cannot drive the terminal, and without secrets."""
    return _CONTROL.sub(lambda match: repr(match.group())[1:-1], scrubbed(text))


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def interactive() -> bool:
    # Standard output decides: the launcher passes standard error through a pipe.
    return (not sys.stdout.closed and sys.stdout.isatty()) or "ipykernel" in sys.modules


class _Progress(tqdm):
    def __init__(self, **options: Any) -> None:
        self._shown = {key: options[key] for key in options.keys() & {"unit", "unit_scale"}}
        self._title, self._began, self._due = options.get("desc"), time.monotonic(), FIRST_PROGRESS
        super().__init__(file=sys.stdout, dynamic_ncols=True, disable=not (is_main() and interactive()), **options)

    def update(self, n: float | None = 1) -> bool | None:
        if self.disable:
            self.n += n or 0
        else:
            super().update(n)
        if self._title and (elapsed := time.monotonic() - self._began) >= self._due:
            self._due = elapsed + min(max(FIRST_PROGRESS, elapsed / 2), _LONGEST_SILENCE)
            line = self.format_meter(self.n, self.total or 0, elapsed, ncols=0, prefix=self._title, **self._shown)
            (log.info if self.disable else log.debug)("%s", line)
        return None


def progress_bar(**options: Any) -> tqdm:
    """A bar on the main process's terminal or notebook.

    One with a `desc` also logs a line now and then: to the log file, and in place of the bar where none is drawn.
    """
    return _Progress(**options)


def count(number: float) -> str:
    """1234567 as 1.23M."""
    return f"{number:,.0f}" if number < 10_000 else tqdm.format_sizeof(number).replace("G", "B")


def gigabytes(size: float) -> str:
    """Bytes as 1.23 GB, or 45.6 MB."""
    return re.sub(r"[A-Za-z]+", r" \g<0>", tqdm.format_sizeof(size, "B"))


def plural(number: int, noun: str) -> str:
    """Words that follow the noun stand after a bar, as in `row| with no text`."""
    noun, _, rest = noun.partition("|")
    return f"{number:,} {noun}{'' if number == 1 else 's'}{rest}"


_warned: set[tuple[str, object]] = set()


def warn_once(text: str, about: object = None) -> None:
    """For what a process may come across many times, such as a damaged file. Another `about` is news again."""
    if (text, about) not in _warned:
        _warned.add((text, about))
        log.warning("%s", text)


def show(text: str) -> None:
    """On the terminal alone. It is for rows of the data, which a log file's readers may not be meant to see."""
    log.info("%s", text, extra={"terminal_only": True})


class _Handler(logging.Handler):
    """They share a lock, since each may report its own failure through the others."""

    _shared_lock = threading.RLock()

    def createLock(self) -> None:
        self.lock = self._shared_lock


# A loader's worker may be forked while another thread holds it.
os.register_at_fork(after_in_child=_Handler._shared_lock._at_fork_reinit)  # type: ignore[attr-defined]


class _Terminal(_Handler):
    """Prints on the main process, and keeps what was said before a log file is open."""

    def __init__(self) -> None:
        super().__init__()
        self.unfiled: deque[logging.LogRecord] = deque(maxlen=200)
        meanwhile = "The run goes on, and its log file has the messages."
        self._output = SideChannel("Printing to standard output", "message", meanwhile)
        self._errors = SideChannel("Printing to standard error", "message", meanwhile)
        self._gone: list[TextIO] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.unfiled.append(record)
        if record.levelno < logging.INFO or not (is_main() or "from_any_rank" in vars(record)):
            return
        text, is_warning = record.getMessage(), record.levelno >= logging.WARNING
        if is_warning:
            text = f"{record.levelname.lower()}: {text}"
        if not is_main():
            text = f"[rank {os.environ['RANK']}] {text}"
        # Both streams end on one screen, but only standard output keeps its order with the bar.
        stream, channel = (sys.stderr, self._errors) if is_warning and not interactive() else (sys.stdout, self._output)
        if stream in self._gone:
            channel.lose(1)
        else:
            channel.attempt(lambda: self._print(printable(text), stream), loses=1, now=True)

    def _print(self, text: str, stream: TextIO) -> None:
        try:
            tqdm.write(text, file=stream)
            stream.flush()
        except OSError as error:
            if error.errno == errno.EPIPE:  # For good. Whatever else prints there must not fail either.
                self._gone.append(stream)
                _discard_output(stream)
            raise


def _discard_output(stream: TextIO) -> None:
    with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


@atexit.register
def _drop_unprinted() -> None:
    """Python exits with status 120 if it cannot flush these, as when they go to a file on a full disk."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (OSError, ValueError):
            _discard_output(stream)


class _Printable(logging.Formatter):
    """A log file is read on a terminal too."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


_terminal = _Terminal()
log.addHandler(_terminal)
log.setLevel(logging.DEBUG)
log.propagate = False


@contextmanager
def quietly() -> Iterator[None]:
    """For work whose messages have been given once already."""
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = False


class _LogFile(_Handler):
    def __init__(self, file: AppendedFile) -> None:
        super().__init__()
        self.file = file
        self.setFormatter(_Printable("%(asctime)s %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        if "terminal_only" not in vars(record):
            self.file.add(f"{self.format(record)}\n".encode(errors="backslashreplace"))

    def flush(self) -> None:
        with self._shared_lock:
            self.file.flush(now=True)


@contextmanager
def log_file(path: Path) -> Iterator[logging.Handler]:
    """Also write every message to `path`, starting with those of the start-up, and any error that ends the block."""
    handler = _LogFile(AppendedFile(path, f"Writing {path.parent.name}/{path.name}", "line"))
    earlier = list(_terminal.unfiled)
    log.addHandler(handler)
    for record in earlier:
        handler.handle(record)
    try:
        yield handler
    except Exception:
        log.debug("The run ended with an error.", exc_info=True)
        raise
    finally:
        log.removeHandler(handler)
        handler.file.channel.waiting = 0
        handler.close()
        _terminal.unfiled.clear()
