"""One run is one run, in the real wandb and MLflow. Nothing leaves this machine."""

import gzip
import json
import math
import os
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.core.test_guard import poisoned
from tests.core.test_guard import run as guarded_run
from tests.support import ROOT, TINY, finish, rows, saved_steps, start_launcher, trainer
from toolkit import Hook
from toolkit.runtime import background_tracker, trackers

pytestmark = pytest.mark.slow


@pytest.fixture
def mlflow_client(monkeypatch, tmp_path):
    """On a store in a folder, which is quicker to make than a database."""
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    for name, value in {"DISABLE_TELEMETRY": "true", "ALLOW_FILE_STORE": "true"}.items():
        monkeypatch.setenv(f"MLFLOW_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    return mlflow.MlflowClient()


def mlflow_runs(client, project):
    found = client.search_runs([client.get_experiment_by_name(project).experiment_id])
    return {run.info.run_name: run for run in found}, len(found)


def steps_of(client, run, key="train/tokens"):
    return [metric.step for metric in client.get_metric_history(run.info.run_id, key)]


def test_mlflow_has_one_run_through_a_resume_and_others_for_a_branch_and_a_copy(mlflow_client, tmp_path):
    settings = {"log.trackers": ["mlflow"], "log.project": "ours", "log.name": "first", "max_steps": 4}
    run = tmp_path / "run"
    trainer(settings | {"output_dir": run, "stop_after": 2}).fit()
    assert mlflow_runs(mlflow_client, "ours")[0]["first"].info.status == "KILLED"
    shutil.copytree(run, tmp_path / "copy")
    trainer({"output_dir": tmp_path / "branch", "checkpoint.resume": run / "checkpoints/step-00000002"}).fit()
    trainer({"output_dir": tmp_path / "copy", "log.name": "copy"}).fit()
    trainer({"output_dir": run.rename(tmp_path / "moved"), "max_steps": 5}, evals={"a+b": rows(4)}).fit()

    runs, count = mlflow_runs(mlflow_client, "ours")
    assert count == 3 and {run.info.status for run in runs.values()} == {"FINISHED"}
    assert {name: steps_of(mlflow_client, run) for name, run in runs.items()} == {
        "first": [1, 2, 3, 4, 5],
        "branch": [3, 4],
        "copy": [3, 4],
    }
    first = runs["first"].data
    assert first.params["max_steps"] == "4" and first.tags["changed.max_steps"] == "5 (after step 2)"
    assert "eval/a_b/loss" in first.metrics


def test_mlflow_has_one_run_through_a_rollback_and_a_hook_finds_it(mlflow_client, tmp_path):
    import mlflow

    class Tags(Hook):
        def on_run_end(self, trainer):
            mlflow.set_tag("own", "yes")

    settings = {"log.trackers": ["mlflow"], "log.project": "p", "max_steps": 12, "log.every": 4}
    guarded_run(tmp_path / "run", poisoned(5, 8, math.nan), hooks=[Tags()], **settings)
    runs, count = mlflow_runs(mlflow_client, "p")
    assert count == 1 and steps_of(mlflow_client, runs["run"]) == [4, 4, 8, 12]
    assert runs["run"].data.tags["own"] == "yes" and mlflow.active_run() is None


def test_the_runs_of_a_sweep_share_an_mlflow_experiment(mlflow_client, recipe):
    for rate in ("0.1", "0.2"):
        flags = f"--optim.lr {rate} --log.name lr-{rate} --log.trackers mlflow"
        assert recipe(f"{TINY} --data.train prose.txt --max_steps 1 {flags}") == 0
    runs, _ = mlflow_runs(mlflow_client, "pretrain")
    assert {name: run.data.params["optim.lr"] for name, run in runs.items()} == {"lr-0.1": "0.1", "lr-0.2": "0.2"}


@pytest.mark.matrix
def test_an_mlflow_server_that_comes_up_late_gets_every_record(mlflow_client, tmp_path, monkeypatch, said):
    from mlflow import MlflowClient
    from mlflow.server import app, handlers
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
    from werkzeug.serving import make_server

    store = SqlAlchemyStore(f"sqlite:///{tmp_path}/mlflow.db", str(tmp_path / "artifacts"))
    monkeypatch.setattr(handlers, "_tracking_store", store)
    reserved = socket.socket()  # Bound, and not listening.
    reserved.bind(("127.0.0.1", 0))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{reserved.getsockname()[1]}")
    server = make_server("127.0.0.1", 0, app, fd=reserved.fileno())

    class Starts(Hook):
        def on_run_end(self, trainer):
            reserved.listen()
            threading.Thread(target=server.serve_forever, daemon=True).start()

    settings = {"log.trackers": ["mlflow"], "log.project": "p", "output_dir": tmp_path / "run"}
    with reserved:
        trainer(settings | {"stop_after": 4}, hooks=[Starts()]).fit()
        trainer(settings | {"optim.lr": 0.5}).fit()
        runs, count = mlflow_runs(client := MlflowClient(), "p")
        steps = steps_of(client, runs["run"])
        server.shutdown(), server.server_close()
    assert said().count(" failed: ") == 1 and "mlflow failed: the connection was refused." in said()
    assert count == 1 and steps == [1, 2, 3, 4, 5, 6] and "missed" not in said()
    assert runs["run"].data.tags["changed.optim.lr"] == "0.5 (after step 4)"


@pytest.fixture
def wandb_launches(monkeypatch, tmp_path):
    """What an offline wandb has stored for each launch: the run's record, its charts' axes, and its rows."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    folders = dict.fromkeys(("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))
    quiet = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}
    machine = {"X_DISABLE_STATS": "true", "X_DISABLE_MACHINE_INFO": "true"}
    for name, value in (folders | quiet | machine).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")

    def read():
        wandb.teardown()
        files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
        return [list(_wandb_records(path)) for path in files]

    yield read
    wandb.teardown()


def _wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, of parts that each have a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, parts = Path(path).read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 2**15) in range(1, 7):
            place += left
            continue
        length, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        parts, place = parts + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def wandb_run(records):
    run = next(record.run for record in records if record.HasField("run"))
    return run.project, run.display_name, run.run_id


def wandb_steps(records):
    items = (item for record in records for item in record.history.item)
    return [json.loads(item.value_json) for item in items if (item.key or item.nested_key[0]) == "step"]


def test_wandb_has_one_run_through_a_resume_and_a_rollback_and_another_for_a_branch(wandb_launches, tmp_path):
    settings = {"log.trackers": ["wandb"], "log.project": "p", "log.name": "first", "max_steps": 12, "log.every": 4}
    guarded_run(tmp_path / "run", stop_after=2, **settings)
    branch = {"checkpoint.resume": shutil.copytree(tmp_path / "run/checkpoints/step-00000002", tmp_path / "kept")}
    guarded_run(tmp_path / "run", poisoned(5, 8, math.nan), **settings)
    guarded_run(tmp_path / "branch", max_steps=12, stop_after=1, **branch)

    first, resumed, branched = wandb_launches()
    assert wandb_run(first) == wandb_run(resumed) and wandb_run(first)[:2] == ("p", "first")
    assert wandb_run(branched)[:2] == ("p", "branch") and wandb_run(branched)[2] != wandb_run(first)[2]
    assert [wandb_steps(each) for each in (first, resumed, branched)] == [[2], [4, 4, 8, 12], [3]]
    assert ("*", "step") in [(record.metric.glob_name, record.metric.step_metric) for record in resumed]


class WandbServer(BaseHTTPRequestHandler):
    """As much of the service as the client needs to start, resume and log a run."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_json = "json" in self.headers.get("Content-Type", "")
        request = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body) if is_json else {}
        if self.path.endswith("/file_stream"):
            history = request.get("files", {}).get("wandb-history.jsonl", {})
            rows, start = self.server.runs[self.path.split("/")[-2]], history.get("offset", 0)
            rows[start : start + len(history.get("content", []))] = history.get("content", [])
            answer = {"exitcode": None, "limits": {}}
        else:
            answer = {"data": self.query(request.get("query", ""), request.get("variables") or {})}
        content = json.dumps(answer).encode()
        self.send_response(200), self.send_header("Content-Length", len(content)), self.end_headers()
        self.wfile.write(content)

    def query(self, text, variables):
        runs, name = self.server.runs, variables.get("name") or variables.get("id")
        if "upsertBucket" in text:
            runs.setdefault(name, [])
            project = {"id": "p", "name": "p", "entity": {"id": "e", "name": "e"}}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}, "inserted": True}}
        if "historyTail" in text:
            rows = runs.get(name)
            counts = {"historyLineCount": len(rows or []), "eventsLineCount": 0, "logLineCount": 0}
            texts = {"historyTail": json.dumps((rows or [])[-1:]), "eventsTail": "[]", "summaryMetrics": "{}"}
            bucket = {"id": name, "name": name, "config": "{}", "wandbConfig": '{"t": {}}', **counts, **texts}
            return {"model": {"id": "p", "name": "p", "bucket": None if rows is None else bucket}}
        if "createRunFiles" in text:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "u", "entity": "e", "username": "u", "flags": "{}", "teams": {"edges": []}}}

    def log_message(self, *arguments):
        pass


@pytest.mark.matrix
def test_wandb_online_takes_steps_that_go_back_and_a_dead_server_ends(wandb_launches, tmp_path, monkeypatch, said):
    server = ThreadingHTTPServer(("127.0.0.1", 0), WandbServer)
    server.runs = {}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    online = {"MODE": "online", "BASE_URL": f"http://127.0.0.1:{server.server_port}", "API_KEY": "0" * 40}
    for name, value in online.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1"), monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setattr(trackers, "FAREWELL", 60), monkeypatch.setattr(background_tracker, "PATIENCE", 60)
    settings = {"log.trackers": ["wandb"], "log.project": "p", "max_steps": 12, "log.every": 4}
    guarded_run(tmp_path / "run", stop_after=2, **settings)
    guarded_run(tmp_path / "run", poisoned(5, 8, math.nan), **settings)
    (history,) = ([json.loads(row) for row in rows] for rows in server.runs.values())
    assert [(row["_step"], row["step"]) for row in history] == list(enumerate([2, 4, 4, 8, 12]))

    class Dies(Hook):
        def on_update(self, trainer, step):
            if step.number == 1:
                server.shutdown()  # It still accepts connections, and never answers.

    monkeypatch.setattr(trackers, "FAREWELL", 5)
    guarded_run(tmp_path / "other", hooks=[Dies()], **settings)
    wandb_launches()  # As at Python's exit, which must not wait for the server either.
    server.server_close()
    assert "Logging to wandb failed" in said()


@pytest.mark.matrix
def test_a_job_ends_well_beside_a_silent_server_and_each_rank_tells_of_its_own_losses(tmp_path):
    pytest.importorskip("mlflow")
    output = finish(start_launcher("cpu_ddp", ROOT / "tests/logs/on_two_ranks.py", tmp_path), timeout=110)
    assert "Traceback" not in output and saved_steps(tmp_path)[-1] == 6
    assert "Logging to mlflow missed 6 records: it has not answered" in output
    assert output.count("[rank 1] warning: Writing logs/rank-1.log") == 2
