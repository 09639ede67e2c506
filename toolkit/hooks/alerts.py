"""Messages to a person, through Apprise URLs."""

import faulthandler
import logging
import os
import queue
import socket
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import Any

from toolkit.console import log, printable
from toolkit.core.hook import Hook
from toolkit.core.step import Step
from toolkit.core.trainer import Trainer
from toolkit.errors import UsageError, import_extra
from toolkit.settings import Settings, setting

VARIABLE = "TOOLKIT_ALERTS"
FAREWELL = 3.0  # Seconds that the last message may hold up the end of the process.


@dataclass
class AlertConfig(Settings):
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
    """Tells of the start, the end, a crash, skips, spikes, rollbacks and stalls. Sending never blocks a step."""

    def __init__(self, config: AlertConfig) -> None:
        self.config, self._apprise = config, _connect(config.targets) if config.targets else None
        self._outbox: queue.Queue[tuple[str, str]] = queue.Queue(maxsize=100)
        self._sent: dict[str, float] = {}
        self._held: Counter[str] = Counter()
        self._watching: threading.Event | None = None
        self._progress, self._idle = 0.0, False
        if self._apprise:
            threading.Thread(target=self._deliver, daemon=True, name="alerts").start()

    def on_run_start(self, trainer: Trainer) -> None:
        self._idle = trainer.finished  # A finished run that is launched again is no news.
        self._tell(trainer, "resumed" if trainer.step else "started", f"Step {trainer.step} of {trainer.last_step}.")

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
        if self.config.stall_minutes and self._watching is None:
            self._watching = threading.Event()
            threading.Thread(target=self._watch, args=(trainer, self._watching), daemon=True, name="stalls").start()

    def on_eval_start(self, trainer: Trainer) -> None:
        self._progress = time.monotonic()

    def on_leave(self, trainer: Trainer, error: Exception | None) -> None:
        if self._watching:
            self._watching.set()
        self._watching, world = None, trainer.world
        if error and self._apprise and not world.is_first("crash alert"):
            time.sleep(FAREWELL)  # Leaving would end the rank that is sending it.
        elif error and self._apprise:
            ending = "".join(traceback.format_exception(error)).splitlines()[-12:]
            where = f"Step {trainer.step + 1}, on {socket.gethostname()}, rank {world.rank}:"
            self._tell(trainer, "crashed", "\n".join([where, *ending]), from_any_rank=True)
        deadline = time.monotonic() + FAREWELL
        while self._outbox.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.02)

    def _watch(self, trainer: Trainer, done: threading.Event) -> None:
        limit, reported = self.config.stall_minutes * 60, 0.0
        while not done.wait(min(limit / 4, 5)):
            if time.monotonic() - self._progress > limit and reported != self._progress:
                reported, text = self._progress, f"No progress for {limit / 60:g} minutes, after step {trainer.step}."
                if trainer.folder:
                    with trainer.file(f"logs/stacks-rank-{trainer.accelerator.process_index}.txt").open("a") as file:
                        print(time.ctime(), text, file=file, flush=True)
                        faulthandler.dump_traceback(file)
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
        if self._apprise and (from_any_rank or (trainer.accelerator.is_main_process and not self._idle)):
            try:
                self._outbox.put_nowait((f"{trainer.config.output_dir or 'Training'}: {event}", printable(text)))
            except queue.Full:
                log.warning("An alert (%s) was dropped: the earlier ones have not been delivered.", event)

    def _deliver(self) -> None:
        while True:
            title, text = self._outbox.get()
            try:
                delivered = self._apprise and self._apprise.notify(body=text, title=title, body_format="text")
            except Exception:  # Its message could hold the URL.
                delivered = False
            if not delivered:
                log.warning("An alert could not be delivered (%s). Check the URL and the network.", title)
            self._outbox.task_done()


def _connect(urls: list[str]) -> Any:
    apprise = import_extra("apprise", "alerts", "--alerts.urls")
    logging.getLogger("apprise").disabled = True  # It logs URLs.
    service = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False))
    for number, url in enumerate(urls, 1):
        if not service.add(url):
            raise UsageError(f"Alert URL {number} is not one that Apprise knows. Write it as in json://host/path.")
    return service
