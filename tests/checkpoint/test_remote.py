import errno
import hashlib
import random
import shutil
import socket
import sys
import uuid

import fsspec
import pytest
import torch
from fsspec.asyn import sync
from moto.server import ThreadedMotoServer

from tests.support import finish, flat, network, records, saved_steps, start, trainer, without_speed
from toolkit import TrainingError, UsageError
from toolkit.checkpoint import client
from toolkit.checkpoint.s3 import S3Client


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        variables |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_DEFAULT_REGION": "us-east-1"}
        for name, value in {**variables, "NO_PROXY": "127.0.0.1"}.items():
            patch.setenv(name, value)
        patch.setattr(client, "PAUSES", (0, 0))
        fs = fsspec.filesystem("s3", use_listings_cache=False)
        fs.mkdir("bucket")
        yield fs
    server.stop()


@pytest.fixture
def url(s3):
    return f"s3://bucket/{uuid.uuid4().hex}"


def run(folder, url, **changes):
    settings = {"max_steps": 8, "output_dir": folder, "checkpoint": {"every": 2, "keep": 2, "upload": url}, **changes}
    ours = trainer(settings, network(0.2))
    ours.fit()
    return ours


def test_a_run_resumes_on_an_empty_disk(tmp_path, s3, url):
    whole = run(tmp_path / "whole", None)
    run(tmp_path / "run", url, stop_after=5)
    shutil.rmtree(tmp_path / "run")
    assert torch.equal(flat(run(tmp_path / "run", url).model), flat(whole.model))
    assert without_speed(records(tmp_path / "run")) == without_speed(records(tmp_path / "whole"))
    assert [path[-1] for path in s3.ls(f"{url}/checkpoints")] == ["6", "8"]


@pytest.mark.parametrize("name", ["manifest.json", "weights-0.safetensors"])
def test_an_incomplete_upload_is_passed_over(tmp_path, s3, url, name, said):
    run(tmp_path / "first", url, stop_after=5)
    s3.rm_file(f"{url}/checkpoints/step-00000005/{name}")
    assert torch.equal(flat(run(tmp_path / "second", url).model), flat(run(tmp_path / "whole", None).model))
    assert "second/checkpoints/step-00000004." in said()


def test_failures_are_retried_and_the_manifest_goes_last(tmp_path, s3, url, monkeypatch):
    put, attempts = s3.put_file, []

    def flaky(source, target):
        assert not s3.exists(f"{target.rpartition('/')[0]}/manifest.json")
        attempts.append(target)
        if attempts.count(target) == 1:
            raise ConnectionResetError
        put(source, target)

    monkeypatch.setattr(s3, "put_file", flaky)
    run(tmp_path, url, max_steps=2)
    assert s3.exists(f"{url}/checkpoints/step-00000002/manifest.json") and len(attempts) == 2 * len(set(attempts)) > 0


def test_a_store_that_stays_down_is_loud_and_is_caught_up_later(tmp_path, s3, url, monkeypatch):
    def down(source, target):
        raise ConnectionResetError

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="not uploaded"):
        patch.setattr(s3, "put_file", down)
        run(tmp_path, url)
    assert saved_steps(tmp_path) == [6, 8]
    run(tmp_path, url)
    assert s3.exists(f"{url}/checkpoints/step-00000008/manifest.json")


def test_a_wrong_url_is_refused_before_training(tmp_path):
    with pytest.raises(UsageError, match="--checkpoint.upload"):
        run(tmp_path, "s4://bucket/run")


def test_a_mistyped_bucket_is_not_created(tmp_path, s3):
    with pytest.raises(UsageError, match="cannot be written"):
        run(tmp_path / "run", "s3://bukcet/run")
    assert not s3.exists("bukcet") and not (tmp_path / "run").exists()


@pytest.fixture
def requests(s3, monkeypatch):
    """Each as its method and arguments. `refuse` may raise in its place."""

    class Requests(list):
        def refuse(self, method, arguments):
            pass

    seen, call = Requests(), type(s3)._call_s3

    async def noting(self, method, *more, **arguments):
        seen.append((method, arguments))
        seen.refuse(method, arguments)
        return await call(self, method, *more, **arguments)

    monkeypatch.setattr(type(s3), "_call_s3", noting)
    monkeypatch.setattr(s3, "call_s3", lambda *more, **arguments: sync(s3.loop, noting, s3, *more, **arguments))
    return seen


def test_a_role_for_one_prefix_is_enough(tmp_path, s3, url, requests):
    prefix, written = url.removeprefix("s3://bucket/") + "/", set()

    def refuse(method, arguments):
        """S3 tells such a role that a key which is not there is forbidden."""
        keys = [each["Key"] for each in arguments.get("Delete", {}).get("Objects", [])]
        keys = keys or [arguments.get("Key") or arguments.get("Prefix", "")]
        if method == "list_multipart_uploads" or not all(key.startswith(prefix) for key in keys):
            raise PermissionError("Access Denied")
        if method in ("get_object", "head_object") and keys[0] not in written:
            raise PermissionError("Access Denied")
        written.update(keys if method == "put_object" else ())

    s3.pipe_file(f"{url}/checkpoints/step-00000001/state.json", b"of an upload that was killed")
    requests.refuse = refuse
    run(tmp_path / "run", url, stop_after=5)
    shutil.rmtree(tmp_path / "run")
    assert run(tmp_path / "run", url, stop_after=1).step == 6


def test_a_checkpoint_is_checked_and_then_deleted_in_two_requests(tmp_path, s3, url, requests):
    run(tmp_path, url, stop_after=2, **{"checkpoint.keep": 1, "guard.rollbacks": 0})
    requests.clear()
    run(tmp_path, url, stop_after=2, **{"checkpoint.keep": 1, "guard.rollbacks": 0})
    since_upload = [method for method, _ in requests]
    del since_upload[: -since_upload[::-1].index("put_object")]
    assert since_upload == ["head_object", "get_object", "delete_object", "delete_objects"]
    assert len(s3.ls(f"{url}/checkpoints")) == 1


def test_a_large_file_goes_on_from_the_part_that_failed(tmp_path, s3, url, requests, monkeypatch):
    monkeypatch.setattr(client, "PART", 1000)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1000)
    content, failed = random.Random(0).randbytes(6500), set()
    (tmp_path / "large").write_bytes(content)

    def refuse(method, arguments):
        which = method, arguments.get("PartNumber") or arguments.get("Range")
        if which in {("upload_part", 4), ("get_object", "bytes=3000-3999")} - failed:
            failed.add(which)
            raise ConnectionResetError

    requests.refuse, ours = refuse, S3Client(url)
    digest = hashlib.sha256(content).hexdigest()
    client.retrying(lambda: ours.put(tmp_path / "large", ours.path("large"), digest, lambda part: None))
    ours.get(ours.path("large"), tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content and len(failed) == 2
    parts = sorted(arguments["PartNumber"] for method, arguments in requests if method == "upload_part")
    assert parts == [1, 2, 3, 4, 4, 5, 6, 7]
    assert [arguments.get("Range") for _, arguments in requests].count("bytes=0-999") == 1


def test_the_parts_that_a_kill_left_are_removed(tmp_path, s3, url):
    keys = [f"{url.removeprefix('s3://bucket/')}/checkpoints/step-00000002/weights-0.safetensors", "another/run"]
    for key in keys:
        s3.call_s3("create_multipart_upload", Bucket="bucket", Key=key)
    run(tmp_path, url, max_steps=1)
    assert [each["Key"] for each in s3.list_multipart_uploads("bucket")] == ["another/run"]


@pytest.mark.slow
def test_python_exits_although_the_store_never_answers(tmp_path, s3, url):
    run(tmp_path / "run", url, stop_after=3)
    program = f"""
from tests.support import network, trainer
from toolkit.checkpoint import client
client.PATIENCE, client.SILENCE = 1, 2
trainer({{"output_dir": "run", "checkpoint.upload": "{url}"}}, network(0.2)).fit()
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        output = finish(start(sys.executable, "-c", program, cwd=tmp_path, AWS_ENDPOINT_URL=endpoint), False, 60)
    assert "not uploaded" in output and "did not answer" in output and saved_steps(tmp_path / "run") == [6, 8]


def test_a_service_without_bulk_deletes_is_pruned_too(s3, url, requests):
    def refuse(method, arguments):
        if method == "delete_objects":
            raise OSError(errno.ENOSYS, "Not implemented")

    s3.pipe({f"{url}/{name}": b"" for name in "abc"})
    requests.refuse, ours = refuse, S3Client(url)
    ours.delete([ours.path("a"), ours.path("b")])
    assert ours.names(ours.path()) == ["c"]


def test_google_storage_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(UsageError, match=r"accelerate-toolkit\[gcs\]"):
        run(tmp_path, "gs://bucket/run")
