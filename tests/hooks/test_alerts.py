import errno
import json
import math
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.core.test_guard import poisoned, run
from tests.support import TINY, contents, rows, trainer
from toolkit import Hook, UsageError
from toolkit.checkpoint import tensor_file
from toolkit.hooks import AlertConfig, alerts
from toolkit.hooks.alerts import Alerts


@pytest.fixture
def inbox(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.answering.wait(60)
            if message["title"].endswith(server.refuses):
                self.send_error(400)
                return
            server.messages.append((message["title"].rpartition(": ")[2], message["message"]))
            self.send_response(200), self.end_headers()

        def log_message(self, *args):
            pass

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.messages, server.answering, server.url = (
        [],
        threading.Event(),
        f"json://127.0.0.1:{server.server_port}/s3cr3t",
    )
    server.refuses = ()
    server.answering.set()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.answering.set(), server.shutdown(), server.server_close()


def test_each_kind_is_sent_once_and_the_rest_are_counted(inbox, tmp_path):
    run(
        tmp_path,
        lambda step: 50 if step == 70 else poisoned(90, 93, math.nan)(step),
        hooks=[Alerts(AlertConfig(inbox.url))],
    )
    assert [kind for kind, _ in inbox.messages] == ["started", "spike", "skipped step", "rollback", "finished"]
    assert "from step 93 to step 80" in inbox.messages[3][1] and "3 more alerts of skipped step" in inbox.messages[4][1]


def test_saves_that_fail_are_told_while_the_run_goes_on(inbox, tmp_path, monkeypatch):
    write = tensor_file.save_file

    def full_at_step_2(values, path):
        if "step-00000002" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(values, path)

    monkeypatch.setattr(tensor_file, "save_file", full_at_step_2)
    settings = {"max_steps": 4, "output_dir": tmp_path, "checkpoint": {"every": 2}}
    trainer(
        settings, data=[row for row in rows() if (row["y"] >= 0).any()], hooks=[Alerts(AlertConfig(inbox.url))]
    ).fit()
    assert [kind for kind, _ in inbox.messages] == ["started", "error", "finished"]
    assert "step 2 could not be saved" in inbox.messages[1][1]


def test_an_alert_that_the_service_refuses_does_not_hold_up_the_next(inbox, said):
    inbox.refuses = ("started",)
    with pytest.raises(ZeroDivisionError):
        trainer({}, task=lambda model, batch: 1 / 0, hooks=[Alerts(AlertConfig(inbox.url))]).fit()
    assert [kind for kind, _ in inbox.messages] == ["crashed"] and "status 400" in said()


def test_a_crash_has_its_host_rank_and_traceback(inbox):
    with pytest.raises(ZeroDivisionError):
        trainer({}, task=lambda model, batch: 1 / 0, hooks=[Alerts(AlertConfig(inbox.url))]).fit()
    kind, text = inbox.messages[-1]
    assert kind == "crashed" and f"{socket.gethostname()}, rank 0" in text and text.endswith("division by zero")


def test_a_stall_is_reported_with_the_stacks(inbox, tmp_path):
    class Stuck(Hook):
        def on_update(self, trainer, step):
            deadline = time.monotonic() + 60
            while "stall" not in dict(inbox.messages) and time.monotonic() < deadline:
                time.sleep(0.01)

    trainer(
        {"max_steps": 1, "output_dir": tmp_path}, hooks=[Alerts(AlertConfig(inbox.url, stall_minutes=0.02)), Stuck()]
    ).fit()
    assert (
        "No progress" in dict(inbox.messages)["stall"]
        and "on_update" in (tmp_path / "logs/stacks-rank-0.txt").read_text()
    )


def test_an_endpoint_that_never_answers_stops_nothing(inbox, monkeypatch):
    monkeypatch.setattr(alerts, "FAREWELL", 0)
    inbox.answering.clear()
    assert trainer({}, hooks=[Alerts(AlertConfig(inbox.url))]).fit()["step"] == 6 and not inbox.messages


def test_the_url_is_written_nowhere(inbox, recipe, capfd):
    assert (
        recipe(
            f"{TINY} --data.train prose.txt --max_steps 2 --log.tensorboard true --alerts.urls {inbox.url} "
            "--output_dir run"
        )
        == 0
    )
    assert [kind for kind, _ in inbox.messages] == ["started", "finished"]
    assert not [path for path, (data, _) in contents("run").items() if b"s3cr3t" in data]
    with pytest.raises(UsageError, match="URL 1") as error:
        Alerts(AlertConfig("nonsense://s3cr3t"))
    assert "s3cr3t" not in f"{error.value}{capfd.readouterr()}{AlertConfig(inbox.url)}"


def test_alerts_are_no_reason_to_evaluate(inbox, recipe, capsys):
    assert recipe(f"{TINY} --data.holdout 0 --eval.every 1 --max_steps 1 --alerts.urls {inbox.url}") == 2
    assert "--eval.every has no effect without a validation set" in capsys.readouterr().err


def test_the_start_of_a_run_of_unknown_length(inbox):
    trainer({}, data=iter(rows()), hooks=[Alerts(AlertConfig(urls=inbox.url))]).fit()
    assert inbox.messages[0] == ("started", "Step 0.")
