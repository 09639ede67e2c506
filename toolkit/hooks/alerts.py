"""Messages to a person, through Apprise URLs."""

import errno
import faulthandler
import logging
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from toolkit import liveness
from toolkit.console import log, printable
from toolkit.core.hook import Hook
from toolkit.core.step import Step
from toolkit.core.trainer import Trainer
from toolkit.errors import UsageError, import_extra
from toolkit.outbox import Outbox, close_together
from toolkit.settings import Settings, setting
from toolkit.side_channels import SideChannel, cause_of, is_outage, is_refusal

VARIABLE = "TOOLKIT_ALERTS"
FAREWELL = 3.0  # Seconds that the last message may hold up the end of the process.
_MEANWHILE = "The run goes on, and keeps the alerts until they can be sent."


@dataclass
class AlertConfig(Settings):
    """Messages to a chat or a webhook when the run starts, ends or is in trouble."""

    urls: str | list[str] | None = setting(None, secret=True)
    """Apprise URLs, such as slack://... or json://host/path. They are written nowhere; to keep them off the command
    line too, put them in TOOLKIT_ALERTS, separated by spaces."""
    quiet_minutes: float = setting(15.0, minimum=0)
    """The least time between two alerts of skipped steps, of spikes, or of rollbacks."""
    stall_minutes: float = setting(0.0, minimum=0)
    """Alert, and dump every rank's stacks to logs/, after this long without progress; 0 means never."""

    @property
    def targets(self) -> list[str]:
        given = self.urls or os.environ.get(VARIABLE, "")
        return given.split() if isinstance(given, str) else given


class Alerts(Hook):
    """Tells of the start, the end, a crash, failed saves, skips, spikes, rollbacks and stalls. It blocks no step."""

    evaluates = False

    def __init__(self, config: AlertConfig) -> None:
        self.config, self._services = config, _connect(config.targets) if config.targets else []
        self._outboxes: list[Outbox] = []
        """One for each service, so that a dead one delays no other. They last for a launch."""
        self._stacks = SideChannel("Writing the stacks of a stall", "dump")
        self._sent: dict[str, float] = {}
        self._held: Counter[str] = Counter()
        self._watching: threading.Event | None = None
        self._progress, self._idle = 0.0, False
        self._errors: _Errors | None = None

    def on_run_start(self, trainer: Trainer) -> None:
        self._idle = trainer.finished  # A finished run that is launched again is no news.
        planned = f" of {trainer.last_step}" if trainer.last_step else ""
        self._tell(trainer, "resumed" if trainer.step else "started", f"Step {trainer.step}{planned}.")

    def on_run_end(self, trainer: Trainer) -> None:
        shown = [
            f"{key} {value:.4g}" for key, value in trainer.metrics.items() if key.startswith(("train/loss", "eval/"))
        ]
        held = [f"{number} more alerts of {kind} were held back." for kind, number in self._held.items() if number]
        self._tell(
            trainer, "finished" if trainer.finished else "stopped", "\n".join([f"Step {trainer.step}.", *shown, *held])
        )

    def on_skip(self, trainer: Trainer, step: Step) -> None:
        if step.kind not in ("barred", "overflow"):
            kind = "spike" if step.kind == "spike" else "skipped step"
            self._limited(trainer, kind, f"Step {step.number} was skipped: {step.reason}.")

    def on_rollback(self, trainer: Trainer, origin: int) -> None:
        self._limited(trainer, "rollback", f"Rolled back from step {origin} to step {trainer.step}.")

    def on_step_start(self, trainer: Trainer) -> None:
        self._progress = time.monotonic()
        if self._services and self._errors is None:
            self._errors = _Errors(partial(self._limited, trainer, "error"))
            log.addHandler(self._errors)
        if self.config.stall_minutes and self._watching is None:
            self._watching = threading.Event()
            threading.Thread(target=self._watch, args=(trainer, self._watching), daemon=True, name="stalls").start()

    def on_eval_start(self, trainer: Trainer) -> None:
        self._progress = time.monotonic()

    def on_leave(self, trainer: Trainer, error: Exception | None) -> None:
        if self._errors:
            log.removeHandler(self._errors)
            self._errors = None
        if self._watching:
            self._watching.set()
        self._watching, world = None, trainer.world
        if error and self._services and not world.is_first("crash alert"):
            with liveness.no_timeout():
                time.sleep(FAREWELL)  # Leaving would end the rank that is sending it.
        elif error and self._services:
            ending = "".join(traceback.format_exception(error)).splitlines()[-12:]
            where = f"Step {trainer.step + 1}, on {socket.gethostname()}, rank {world.rank}:"
            self._tell(trainer, "crashed", "\n".join([where, *ending]), from_any_rank=True)
        outboxes, self._outboxes = self._outboxes, []
        close_together(outboxes, FAREWELL)

    def _watch(self, trainer: Trainer, done: threading.Event) -> None:
        limit, reported = self.config.stall_minutes * 60, 0.0
        while not done.wait(min(limit / 4, 5)):
            if time.monotonic() - self._progress > limit and reported != self._progress:
                reported, text = self._progress, f"No progress for {limit / 60:g} minutes, after step {trainer.step}."
                if trainer.folder and self._stacks.attempt(partial(_dump_stacks, trainer, text), now=True):
                    text += f" Each rank's stacks are in {trainer.folder.path / 'logs'}."
                else:
                    faulthandler.dump_traceback(2)
                log.warning("%s", text)
                self._limited(trainer, "stall", text)

    def _limited(self, trainer: Trainer, kind: str, text: str) -> None:
        now = time.monotonic()
        if kind in self._sent and now - self._sent[kind] < self.config.quiet_minutes * 60:
            self._held[kind] += 1
            return
        self._sent[kind], held = now, self._held.pop(kind, 0)
        self._tell(trainer, kind, f"{text} ({held} more since the last alert.)" if held else text)

    def _tell(self, trainer: Trainer, event: str, text: str, from_any_rank: bool = False) -> None:
        if not (from_any_rank or (trainer.accelerator.is_main_process and not self._idle)):
            return
        if not self._outboxes:
            names = (f"Sending to alert URL {number}" for number in range(1, len(self._services) + 1))
            self._outboxes = [Outbox(SideChannel(name, "alert", _MEANWHILE)) for name in names]
        title = f"{trainer.config.output_dir or 'Training'}: {event}"
        for service, outbox in zip(self._services, self._outboxes, strict=False):
            outbox.put(partial(_send, service, title, printable(text)))


class _Errors(logging.Handler):
    """Hands on the errors that a run outlives, such as saves that fail."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        super().__init__(logging.ERROR)
        self._tell = tell

    def emit(self, record: logging.LogRecord) -> None:
        self._tell(record.getMessage())


def _dump_stacks(trainer: Trainer, text: str) -> None:
    with trainer.file(f"logs/stacks-rank-{trainer.accelerator.process_index}.txt").open("a") as file:
        print(time.ctime(), text, file=file, flush=True)
        faulthandler.dump_traceback(file)


class Refused(Exception):
    """Sending this alert again would not help, and would hold up the later ones."""


_causes: ContextVar[list[Exception]] = ContextVar("causes")


def _note_cause(record: logging.LogRecord) -> bool:
    """Apprise tells why it failed only in its log, which has URLs in it. So that is read here, and goes no further."""
    error, causes = sys.exception(), _causes.get([])
    if error and is_outage(error):
        causes.append(OSError(errno.EIO, cause_of(error).partition(":")[0]))  # Without the error's own words.
    elif status := re.search(r"error=(\d{3})\b", record.getMessage()):
        cause = f"the service answered with status {status[1]}"
        causes.append(Refused(cause) if is_refusal(int(status[1])) else OSError(errno.EIO, cause))
    return False


def _send(service: Any, title: str, text: str) -> None:
    causes: list[Exception] = []
    _causes.set(causes)
    try:
        is_delivered = service.notify(body=text, title=title, body_format="text")
    except Exception:  # Its message could hold the URL.
        is_delivered = False
    if not is_delivered:
        raise causes[0] if causes else OSError(errno.EIO, "the service did not take the alert")


def _connect(urls: list[str]) -> list[Any]:
    apprise = import_extra("apprise", "alerts", "--alerts.urls")
    logging.getLogger("apprise").addFilter(_note_cause)
    services = []
    for number, url in enumerate(urls, 1):
        services.append(apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False)))
        if not services[-1].add(url):
            raise UsageError(f"Alert URL {number} is not one that Apprise knows. Write it as in json://host/path.")
    return services
