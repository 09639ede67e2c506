"""A tracker or an alert service that fails or hangs ends no run, and holds none up."""

import socket
import sys
import threading

import pytest
import torch
from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker

from tests.hooks.test_alerts import inbox  # noqa: F401
from tests.support import rows, saved_steps, trainer
from toolkit import Hook, side_channels
from toolkit.hooks.alerts import AlertConfig, Alerts
from toolkit.runtime import background_tracker, trackers


@pytest.fixture
def service(monkeypatch):
    """The tracker "fake". Its `trouble` is called with the name of each call and the step."""

    class Fake(GeneralTracker):
        name, requires_logging_directory, tracker = "fake", False, "the client"
        calls, threads, released = [], set(), threading.Event()
        trouble = staticmethod(lambda call, step: None)

        def __init__(self, project="own"):
            self.project = project

        def note(self, call, step=None, values=None):
            self.threads.add(threading.current_thread())
            self.trouble(call, step)
            self.calls.append((call, step, values))

        def start(self):
            self.note("start", values=list(sys.argv))

        def log(self, values, step=None, **more):
            self.note("log", step, values | more)

        def log_table(self, name):
            return f"logged {name}"

        def finish(self):
            self.note("finish")

        @classmethod
        def steps(cls):
            return [step for call, step, values in cls.calls if call == "log" and "train/loss" in values]

    monkeypatch.setitem(LOGGER_TYPE_TO_CLASS, "fake", Fake)
    yield Fake
    Fake.released.set()


def fit(folder=None, settings=None, **options):
    return trainer({"log.trackers": ["fake"], "output_dir": folder, **(settings or {})}, **options).fit()


def test_a_record_that_is_turned_down_costs_only_itself(service, tmp_path, said):
    service.trouble = staticmethod(lambda call, step: step == 4 and 1 / 0)
    fit(tmp_path, {"checkpoint.every": 4})
    assert service.steps() == [1, 2, 3, 5, 6] and 4 in saved_steps(tmp_path)
    assert said().endswith("Logging to fake missed 1 record: ZeroDivisionError: division by zero.")


@pytest.mark.parametrize("failing", ["start", "log"])
def test_records_wait_for_a_server_that_is_down(service, failing, said):
    def trouble(call, step):
        if call == failing and not service.released.is_set():
            tried.set()
            raise ConnectionRefusedError(111, "Connection refused")

    class Returns(Hook):
        def on_run_end(self, trainer):
            assert tried.wait(60)
            while "failed" not in said():
                tried.wait(0.01)
            service.released.set()

    tried, service.trouble = threading.Event(), staticmethod(trouble)
    fit(hooks=[Returns()])
    assert service.steps() == [1, 2, 3, 4, 5, 6] and service.calls[-1][0] == "finish"
    assert said().count("fake failed: the connection was refused") == 1 and "fake works again" in said()
    assert "missed" not in said()


@pytest.mark.parametrize(("hanging", "lost"), [("start", 6), ("log", 6), ("finish", 0)])
def test_a_tracker_that_hangs_holds_nothing_up(service, hanging, lost, tmp_path, monkeypatch, said):
    monkeypatch.setattr(trackers, "FAREWELL", 0.5)
    monkeypatch.setattr(background_tracker, "PATIENCE", 0.1)
    service.trouble = staticmethod(lambda call, step: call == hanging and service.released.wait(600))
    assert fit(tmp_path)["step"] == 6 and saved_steps(tmp_path)[-1] == 6 and len(service.steps()) == 6 - lost
    assert "fake failed: it has not answered" in said() and (f"missed {lost} records" in said()) == bool(lost)


def test_a_device_error_on_the_trackers_thread_ends_the_run(service, said):
    def trouble(call, step):
        if step == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    service.trouble = staticmethod(trouble)
    with pytest.raises(torch.OutOfMemoryError):
        fit()
    assert "fake failed" not in said()


def test_a_hook_reaches_the_tracker_through_accelerate(service, monkeypatch):
    class Logs(Hook):
        def on_run_start(self, trainer):
            value, accelerator = torch.ones(()), trainer.accelerator
            accelerator.log({"own": value}, step=0, log_kwargs={"fake": {"commit": False}})
            value += 1
            assert accelerator.get_tracker("fake", unwrap=True) == "the client"
            assert accelerator.get_tracker("fake").log_table("t") == "logged t"

    monkeypatch.setattr(sys, "argv", ["train.py", "--alerts.urls", "s3cr3t"])
    fit(hooks=[Logs()])
    assert service.calls[:2] == [("start", None, ["train.py"]), ("log", 0, {"own": 1, "commit": False})]
    assert len(service.threads) == 1 and len(sys.argv) == 3


def test_a_users_own_tracker_stays_the_users(service, monkeypatch, said):
    monkeypatch.setattr(side_channels, "FIRST_PAUSE", 0)
    service.trouble = staticmethod(lambda call, step: step in (2, 99) and 1 / 0)
    accelerator = Accelerator(log_with=service())
    accelerator.init_trackers("own")
    trainer({}, accelerator=accelerator).fit()
    assert service.steps() == [1, 3, 4, 5, 6] and "fake missed 1 record" in said()
    assert service.threads == {threading.current_thread()} and service.calls[-1][0] == "log"
    with pytest.raises(ZeroDivisionError):
        accelerator.log({"own": 1}, step=99)


def test_a_users_own_tracker_that_is_slow_is_left_out(service, monkeypatch, said):
    monkeypatch.setattr(trackers, "SLOW", 0.1)
    service.trouble = staticmethod(lambda call, step: step == 5 and service.released.wait(0.5))
    accelerator = Accelerator(log_with=service())
    accelerator.init_trackers("own")
    trainer({}, accelerator=accelerator).fit()
    assert 6 not in service.steps() and "for one record" in said()


def test_a_break_keeps_the_tracker_and_a_failure_finishes_it(service):
    paused = trainer({"log.trackers": ["fake"]})
    for step in paused.steps():
        if step.number == 2:
            break
    assert service.steps() == [1, 2]
    paused.fit()
    with pytest.raises(ZeroDivisionError):
        fit(task=lambda model, batch: 1 / 0, settings={"micro_batch_size": 4})
    assert [call for call, _, _ in service.calls[:8]] == ["start", *["log"] * 6, "finish"]
    assert service.calls[-1][0] == "finish"


def test_scores_that_a_later_launch_adds_reach_the_tracker(service, tmp_path):
    fit(tmp_path)
    service.calls.clear()
    fit(tmp_path, evals={"test": rows(4)})
    (_, step, scores) = service.calls[1]
    assert step == 6 and "eval/test/loss" in scores and "train/loss" not in scores and service.calls[2][0] == "finish"


def test_a_dead_alert_service_is_named_with_its_cause_and_delays_no_other(inbox, said):  # noqa: F811
    with socket.socket() as reserved:  # Bound, and not listening.
        reserved.bind(("127.0.0.1", 0))
        dead = f"json://127.0.0.1:{reserved.getsockname()[1]}/s3cr3t"
        trainer({"max_steps": 3}, hooks=[Alerts(AlertConfig([dead, inbox.url]))]).fit()
    assert [kind for kind, _ in inbox.messages] == ["started", "finished"] and "s3cr3t" not in said()
    assert said().count("alert URL 1 failed: the connection was refused") == 1
    assert said().endswith("Sending to alert URL 1 missed 2 alerts: the connection was refused.")


def test_an_alert_that_meets_a_busy_service_is_sent_later(inbox, monkeypatch, said):  # noqa: F811
    handler, statuses = inbox.RequestHandlerClass, [503]
    answer = handler.send_response
    monkeypatch.setattr(handler, "send_response", lambda self, code: answer(self, statuses.pop() if statuses else code))
    monkeypatch.setattr(side_channels, "FIRST_PAUSE", 0)

    class Waits(Hook):
        def on_run_end(self, trainer):
            for _ in range(6000):
                if "works again" not in said():
                    threading.Event().wait(0.01)

    trainer({"max_steps": 1}, hooks=[Waits(), Alerts(AlertConfig(inbox.url))]).fit()
    assert [kind for kind, _ in inbox.messages] == ["started", "started", "finished"]
    assert "failed: the service answered with status 503." in said() and "missed" not in said()
