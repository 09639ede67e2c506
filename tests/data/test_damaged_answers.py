"""No damaged answer of a teacher cache reaches a row, and damage costs only the part that it is in."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.data.damage import KINDS, damage, files_in
from tests.recipes.support import QUICK, save_model
from tests.support import ROOT, contents, final_weights, finish, prose, start_launcher
from toolkit import TrainConfig, TrainingError, UsageError
from toolkit.data import Corpus, DataConfig
from toolkit.models import ModelConfig, TeacherConfig, load_tokenizer, teacher_cache, teacher_parts
from toolkit.tasks import TeacherCache

RELEASED = ROOT / "tests/released/0.1.0/stored"
RUN = (
    "--model.name base --teacher.name base --teacher.top_k 4 --teacher.cache cache --data.train text.txt "
    f"--data.seq_len 16 --batch_size 32 --max_steps 4 --optim.name sgd --optim.lr 0.3 --sample.tokens 0 {QUICK}"
)


class Cache:
    """A filled cache in `good`, and its answers."""

    def __init__(self, monkeypatch, is_released):
        if is_released:
            shutil.copytree(RELEASED / "base", "base")
            shutil.copytree(RELEASED / "teacher-cache", "cache")
            shutil.copy(RELEASED / "text.txt", "text.txt")
        else:
            monkeypatch.setattr(teacher_cache, "PART_TARGETS", 600)
            save_model("base", noise=0.2)
            Path("text.txt").write_text(prose(300))
        self.tokenizer, self.scored, save = load_tokenizer(ModelConfig("base")), [], teacher_cache._save
        monkeypatch.setattr(teacher_cache, "_save", lambda path, data: (self.scored.append(path), save(path, data)))
        self.expected = self.answers()
        shutil.copytree("cache", "good")
        self.scored.clear()

    def reset(self, like="good"):
        shutil.rmtree("cache")
        shutil.copytree(like, "cache")
        self.scored.clear()

    def attached(self, name="base", temperature=1.0, seq_len=16):
        data = Corpus(DataConfig(train="text.txt", seq_len=seq_len)).prepare(self.tokenizer)
        config = TeacherConfig(name=name, top_k=name and 4, cache="cache")
        return TeacherCache(config, self.tokenizer, temperature, TrainConfig(batch_size=32, max_steps=1)).attach(data)

    def answers(self, **options):
        return _read(self.attached(**options))

    def assert_right(self, **options):
        """The release batched its rows otherwise, which moves the last bit."""
        np.testing.assert_allclose(self.answers(**options), self.expected, rtol=2e-3)


def _read(data):
    rows = [each[index] for each in (data.train, *data.evals.values()) for index in range(len(each))]
    return np.concatenate([row[key].ravel() for row in rows for key in row if key.startswith("teacher_")])


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["format 2", "format 1"])
def either(request, monkeypatch):
    return Cache(monkeypatch, request.param == "format 1")


@pytest.fixture
def cache(monkeypatch):
    return Cache(monkeypatch, is_released=False)


@pytest.fixture
def released(monkeypatch):
    return Cache(monkeypatch, is_released=True)


def _damage_each(cache, ways, seed, said):
    for number, name in enumerate(files_in("good")):
        for way in ways(number):
            cache.reset()
            told, is_part = said().count("is damaged"), name.name.startswith("part-")
            if not damage("cache" / name, way, seed):
                continue
            cache.assert_right(name="base" if is_part else None)
            lost = (
                [] if not is_part or (way, name.suffix) == ("delete", ".crc") else ["cache" / name.with_suffix(".npy")]
            )
            assert cache.scored == lost, (name, way)
            if way != "delete" and name.suffix != ".gz":  # A copy's header has bits that mean nothing.
                assert said().count("is damaged") == told + 1, (name, way)
            told = said().count("is damaged")
            cache.assert_right(name=None)
            assert said().count("is damaged") == told, (name, way)


def test_a_damaged_part_is_scored_again_and_any_other_file_costs_nothing(either, said):
    _damage_each(either, lambda number: ["flip" if number % 2 else KINDS[number // 2 % 5]], 0, said)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(1, 5))
def test_every_kind_of_damage_to_every_file(either, said, seed):
    _damage_each(either, lambda number: KINDS, seed, said)


@pytest.mark.parametrize("name", ["teacher.json", "train/rows.json", "train/ends.npy"])
def test_the_parts_vouch_for_a_file_that_is_lost_with_its_copy(cache, name):
    for way in ("flip", "empty"):
        cache.reset()
        damage(f"cache/{name}", way)
        damage(f"cache/{name}.gz", "truncate")
        cache.assert_right()
        assert cache.scored == []
    cache.assert_right(name=None)


@pytest.mark.parametrize(
    ("name", "other"),
    [("teacher.json", {"temperature": 2.0}), ("teacher.json", {"name": None}), ("train/rows.json", {"seq_len": 8})],
)
def test_they_do_not_vouch_for_other_settings_and_nothing_is_lost(cache, name, other):
    damage(f"cache/{name}", "empty")
    damage(f"cache/{name}.gz", "delete")
    before = contents("cache")
    with pytest.raises(UsageError, match=f"{Path(name).name}.* is damaged.* Give the "):
        cache.attached(**other)
    assert contents("cache") == before


def test_a_flipped_format_number_is_damage_and_no_reason_to_upgrade(cache):
    for copy in ("kept", "deleted"):
        cache.reset()
        path = Path("cache/teacher.json")
        path.write_text(path.read_text().replace('"format": 2', '"format": 3'))
        if copy == "deleted":
            damage("cache/teacher.json.gz", "delete")
        cache.assert_right()


def test_a_part_in_the_place_of_another_is_damage(cache):
    first, second = (Path(f"cache/train/part-00000{number}.npy") for number in (0, 1))
    second.write_bytes(first.read_bytes())
    cache.assert_right()
    assert cache.scored == [second]


def test_without_a_teacher_the_message_says_what_to_give(cache):
    damage("cache/train/part-000001.npy")
    with pytest.raises(UsageError, match=r"no usable answers for 1 part .* Add --teacher.name base"):
        cache.attached(name=None)
    assert Path("cache/train/part-000001.npy").exists()


def test_a_large_cache_is_read_whole_only_after_a_run_has_met_damage(cache, monkeypatch):
    monkeypatch.setattr(teacher_parts, "SMALL", 0)
    read, is_whole = [], teacher_parts.AnswerStore.is_whole
    monkeypatch.setattr(teacher_parts.AnswerStore, "is_whole", lambda *given: read.append(1) or is_whole(*given))
    parts = [Path(f"cache/train/part-00000{number}.npy") for number in (0, 1)]
    for part in parts:
        damage(part, "zeros", seed=1)
    data = cache.attached()
    assert read == []
    with pytest.raises(
        TrainingError, match=r"part-000000.npy is damaged. Run the same command with --teacher.name base"
    ):
        _read(data)
    with pytest.raises(UsageError, match="2 parts"):
        cache.attached(name=None)
    cache.assert_right()
    assert cache.scored == parts
    read.clear()
    cache.assert_right(name=None)
    assert read == []


def test_a_released_cache_gains_checksums_beside_its_files(released):
    old = files_in(RELEASED / "teacher-cache")
    assert all(("good" / name).read_bytes() == (RELEASED / "teacher-cache" / name).read_bytes() for name in old)
    added = {name.with_suffix(".crc") if name.name.startswith("part") else Path(f"{name}.gz") for name in old}
    assert set(files_in("good")) == {*old, *added}


def test_a_released_cache_that_is_read_only_opens(released, monkeypatch, said):
    released.reset(RELEASED / "teacher-cache")
    touch, before = Path.touch, contents("cache")

    def refusing(path, *arguments):
        if path.is_relative_to("cache"):
            raise OSError(30, "Read-only file system")
        touch(path, *arguments)

    monkeypatch.setattr(Path, "touch", refusing)
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    released.assert_right(name=None)
    assert contents("cache") == before and "has no checksums" in said()


@pytest.mark.parametrize("way", ["flip", "empty"])
def test_damage_from_before_the_migration_is_found_where_it_can_be(released, way):
    (evaluation,) = (each.name for each in Path("good").glob("eval-*"))
    for name in ("train/ends.npy", f"{evaluation}/ends.npy", f"{evaluation}/rows.json"):
        released.reset(RELEASED / "teacher-cache")
        damage(f"cache/{name}", way)
        released.assert_right(name=None)
    released.reset(RELEASED / "teacher-cache")
    damage("cache/train/part-000000.npy", "zeros" if way == "flip" else way, seed=1)
    released.assert_right()
    assert released.scored == [Path("cache/train/part-000000.npy")]


@pytest.mark.parametrize("name", ["teacher.json", "train/rows.json"])
def test_what_nothing_can_vouch_for_is_refused_and_kept(released, name):
    released.reset(RELEASED / "teacher-cache")
    damage(f"cache/{name}", "empty")
    before = contents("cache")
    with pytest.raises(UsageError, match=f"{Path(name).name}.* is damaged.* backup"):
        released.attached()
    assert contents("cache") == before


LARGE = f"""
import runpy
from toolkit.models import teacher_cache, teacher_parts

teacher_cache.PART_TARGETS, teacher_parts.SMALL = 100, 0
teacher_cache.TeacherCache.summary = lambda self: "cached"
runpy.run_path("{ROOT}/recipes/distill.py", run_name="__main__")
"""


@pytest.mark.matrix
def test_damage_that_a_worker_of_some_rank_meets_ends_the_job_and_the_same_command_mends_it(tmp_path):
    save_model("base", noise=0.2)
    Path("text.txt").write_text(prose(300))
    Path("large.py").write_text(LARGE)

    def launch(folder, succeeds=True):
        flags = f"{RUN} --workers 1 --checkpoint.every 1 --output_dir {folder}".split()
        return finish(start_launcher("cpu_fsdp", "large.py", *flags, cwd=tmp_path), succeeds)

    launch("unbroken")
    damage("cache/train/part-000005.npy")
    output = launch("broken", succeeds=False)
    assert "part-000005.npy is damaged. Run the same command" in output and "toolkit/" not in output
    assert "is damaged in part-000005.npy" in launch("broken")
    assert final_weights("broken").equal(final_weights("unbroken"))


@pytest.mark.soak
def test_a_flipped_bit_in_any_file_leaves_a_runs_weights_as_they_are(recipe, cache):
    assert recipe(f"{RUN} --output_dir unbroken", "distill") == 0
    for number, name in enumerate(files_in("good")):
        cache.reset()
        damage("cache" / name, seed=9)
        assert recipe(f"{RUN} --output_dir run{number}", "distill") == 0
        assert final_weights(f"run{number}").equal(final_weights("unbroken")), name
