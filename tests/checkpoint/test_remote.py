import shutil
import uuid

import fsspec
import pytest
import torch
from moto.server import ThreadedMotoServer

from tests.support import flat, network, records, saved_steps, trainer, without_speed
from toolkit import TrainingError, UsageError
from toolkit.checkpoint import client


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
