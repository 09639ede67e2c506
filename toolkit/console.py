"""What a run says: on the terminal from the main process, and in each rank's log file."""

import logging
import os
import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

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
    return sys.stdout.isatty() or "ipykernel" in sys.modules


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


def plural(number: int, noun: str) -> str:
    """Words that follow the noun stand after a bar, as in `row| with no text`."""
    noun, _, rest = noun.partition("|")
    return f"{number:,} {noun}{'' if number == 1 else 's'}{rest}"


class _Terminal(logging.Handler):
    """Prints on the main process, and keeps what was said before a log file is open."""

    def __init__(self) -> None:
        super().__init__()
        self.unfiled: deque[logging.LogRecord] = deque(maxlen=200)

    def emit(self, record: logging.LogRecord) -> None:
        self.unfiled.append(record)
        if record.levelno < logging.INFO or not is_main():
            return
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        text = printable(f"{record.levelname.lower()}: " * warning + record.getMessage())
        try:
            # Both streams end on one screen, but only standard output keeps its order with the bar.
            tqdm.write(text, file=sys.stdout if interactive() else stream)
            stream.flush()
        except OSError:  # A closed terminal must not end a run; the log file has the message.
            pass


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


@contextmanager
def log_file(path: Path) -> Iterator[None]:
    """Also write every message to `path`, starting with those of the start-up, and any error that ends the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_Printable("%(asctime)s %(levelname)s %(message)s"))
    for record in _terminal.unfiled:
        handler.handle(record)
    log.addHandler(handler)
    try:
        yield
    except Exception:
        log.debug("The run ended with an error.", exc_info=True)
        raise
    finally:
        log.removeHandler(handler)
        handler.close()
        _terminal.unfiled.clear()
