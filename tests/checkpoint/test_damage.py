"""A flipped bit, on this disk or in the store."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from tests.checkpoint.stores import flip, run
from tests.support import ROOT, flat
from toolkit import UsageError
from toolkit.checkpoint.store import FORMAT, Damaged, Manifest, damage

SMALL = Manifest(10, True, best_step=8, rollbacks=1, returns=[4], files={"state.json": {"size": 7, "sha256": "ab12"}})
RELEASED = min((ROOT / "tests/released/0.1.0/stored").rglob("manifest.json"))
FORMAT_DIGIT = len('{\n "format": ')


@pytest.fixture(scope="module")
def unbroken():
    return flat(run(None).model)


@pytest.mark.parametrize("text", [SMALL.to_json().encode(), RELEASED.read_bytes()], ids=["today's", "released"])
def test_every_flipped_bit_of_a_manifest_is_damage(text):
    assert Manifest.from_json(text, "here").format == json.loads(text)["format"]
    for bit in range(8 * len(text)):
        flipped = bytearray(text)
        flipped[bit // 8] ^= 1 << bit % 8
        with pytest.raises(Damaged):
            Manifest.from_json(bytes(flipped), "here")


def test_the_next_format_is_no_damage():
    with pytest.raises(UsageError, match="Upgrade"):
        Manifest.from_json(replace(SMALL, format=FORMAT + 1).to_json().encode(), "here")


def test_a_released_manifest_can_be_stripped():
    stripped = Manifest.from_json(RELEASED.read_bytes(), "here").without_optimizer()
    assert Manifest.from_json(stripped.to_json().encode(), "here") == stripped and stripped.format == 1


@pytest.mark.parametrize(("name", "place"), [("manifest.json", FORMAT_DIGIT), ("weights-0.safetensors", None)])
@pytest.mark.parametrize(("damaged", "resumed"), [("run", 5), ("far", 4), ("run far", 4)])
def test_a_damaged_copy_is_passed_over(tmp_path, far, unbroken, said, name, place, damaged, resumed):
    run(tmp_path / "run", far.url, stop_after=5)
    for where in damaged.split():
        flip(tmp_path / where / "checkpoints/step-00000005" / name, place)
    if damaged == "far":
        shutil.rmtree(tmp_path / "run")
    run(tmp_path / "run", far.url, stop_after=1)
    assert f"Resuming from {tmp_path}/run/checkpoints/step-0000000{resumed}." in said()
    assert "step-00000005 is damaged" in said() and "pgrade" not in said()
    assert not any(map(damage, far.folder.glob("checkpoints/*")))
    assert torch.equal(flat(run(tmp_path / "run", far.url).model), unbroken)


def test_a_store_of_only_damaged_checkpoints_is_not_started_over(tmp_path, far):
    run(tmp_path / "first", far.url, stop_after=5)
    for path in far.folder.glob("checkpoints/*/manifest.json"):
        flip(path)
    with pytest.raises(UsageError, match="No checkpoint .* can be resumed"):
        run(tmp_path / "second", far.url)


def test_a_damaged_checkpoint_is_not_uploaded(tmp_path, far, said):
    run(tmp_path / "run", stop_after=5)
    flip(tmp_path / "run/checkpoints/step-00000004/weights-0.safetensors")
    run(tmp_path / "run", far.url, stop_after=1, **{"checkpoint.keep": 0})
    assert far.steps()[-2:] == [5, 6] and 4 not in far.steps() and "so it is not uploaded" in said()


def test_a_flipped_bit_does_not_make_the_uploaded_config_someone_elses(tmp_path, far):
    run(tmp_path / "run", far.url, stop_after=5)
    flip(far.folder / "config.yaml", 3)
    assert run(tmp_path / "run", far.url).finished
