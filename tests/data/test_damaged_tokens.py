"""No damaged byte of the token cache reaches a row, whenever the damage comes."""

import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.data.damage import KINDS, damage, files_in
from tests.recipes.support import QUICK, save_model, tokenizer, write_lines
from tests.support import ROOT, TINY, final_weights, finish, prose, start_launcher
from toolkit import TrainingError, digests
from toolkit.data import Chat, ChatConfig, Corpus, DataConfig, Examples, entry
from toolkit.data.cache import cached
from toolkit.data.text import survey
from toolkit.models import ModelConfig, load_tokenizer

BYTES = tokenizer()
RUN = f"{TINY} --data.train a.jsonl --data.cache_dir cache --batch_size 8 --max_steps 4 --sample.tokens 0"


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines("a.jsonl", [{"text": prose(40, n), "prompt": f"{n}?", "completion": prose(9, n)} for n in range(60)])
    monkeypatch.setattr(digests, "WORTH_REMEMBERING", 1000)
    monkeypatch.setattr(digests, "TICK", -1)
    monkeypatch.setattr(survey, "_STRETCH", 32)


def _prepared(kind):
    if kind == "examples":
        config = ChatConfig(train="a.jsonl", cache_dir="cache")
        return Examples(config).prepare(Chat(BYTES, config))
    corpus = Corpus(DataConfig(train="a.jsonl", seq_len=256, cache_dir="cache"))
    bpe = ModelConfig(tokenizer="bpe", overrides={"vocab_size": 270})
    return corpus.prepare(load_tokenizer(bpe, corpus) if kind == "bpe" else BYTES)


def _everything(data):
    sets = [data.train, *data.evals.values()]
    rows = [
        [{key: np.asarray(values).tolist() for key, values in each[n].items()} for n in range(len(each))]
        for each in sets
    ]
    return rows, data.train.identity, data.train.origin.decide({}, other_data=False)


def _each_damage(kind, ways, seed, said):
    """Yields what is read from a cache with one damaged file, what should be, and whether the damage was told."""
    expected = _everything(_prepared(kind))
    shutil.copytree("cache", "good")
    for number, name in enumerate(files_in("good")):
        for way in ways(number):
            shutil.rmtree("cache")
            shutil.copytree("good", "cache")
            is_note_gone = way == "delete" and name.parts[0] == "digests"
            if damage("cache" / name, way, seed) and not is_note_gone:
                told = said().count("is damaged")
                assert _everything(_prepared(kind)) == expected, (name, way)
                yield name, way, said().count("is damaged") - told


@pytest.mark.parametrize("kind", ["bpe", "examples"])
def test_any_damaged_file_is_made_again_with_one_message(kind, said):
    found = list(_each_damage(kind, lambda number: ("flip", KINDS[1 + number % 4]), 0, said))
    assert [each for each in found if each[2] != 1] == [] and len(found) > 12
    folders = {"digests", "examples"} if kind == "examples" else {"digests", "surveys", "tokenizers", "tokens"}
    assert {name.parts[0] for name, _, _ in found} == folders


@pytest.mark.parametrize("kind", ["text", "examples"])
def test_a_large_cache_is_mended_when_the_damage_is_read(kind, said, monkeypatch):
    monkeypatch.setattr(entry, "SMALL", 0)
    found = list(_each_damage(kind, lambda number: ["flip"], 1, said))
    assert {told for name, _, told in found if name.name in ("train-tokens.bin", "ids.bin", "ends.bin")} == {1}


@pytest.mark.soak
@pytest.mark.parametrize("small", [0, entry.SMALL])
@pytest.mark.parametrize("kind", ["bpe", "examples"])
@pytest.mark.parametrize("seed", range(2, 7))
def test_every_kind_of_damage_to_every_file(kind, small, seed, said, monkeypatch):
    monkeypatch.setattr(entry, "SMALL", small)
    assert len(list(_each_damage(kind, lambda number: KINDS, seed, said))) > 25


def _numbers(values):
    def build(draft):
        (draft / "numbers.bin").write_bytes(values.tobytes())
        return {}

    return cached(Path("cache/numbers/key"), build, [], Path("cache"))


def test_a_launch_reads_nothing_of_a_large_file_and_a_row_only_its_blocks(monkeypatch):
    monkeypatch.setattr(entry, "SMALL", 10_000)
    _numbers(np.arange(100_000))
    checked, real = [], entry.block_checksums
    monkeypatch.setattr(entry, "block_checksums", lambda data: checked.append(len(data)) or real(data))
    numbers = _numbers(np.arange(0)).array("numbers", "<i8")
    assert checked == [] and numbers[510:514].tolist() == [510, 511, 512, 513] and checked == [8192]


def test_a_search_is_right_whichever_of_its_steps_are_damaged(monkeypatch):
    monkeypatch.setattr(entry, "SMALL", 0)
    values, rng = np.arange(0, 3 * 2**13, 3), random.Random(0)
    for _ in range(20):
        shutil.rmtree("cache", ignore_errors=True)
        stored = _numbers(values)
        with (stored.folder / "numbers.bin").open("r+b") as file:
            file.seek(8 * 2**9 * rng.randrange(1, 16))  # Where the first steps of every search land.
            file.write(rng.choice([0, 2**40]).to_bytes(8, "little"))
        wanted = tuple(sorted(rng.sample(range(-5, 3 * 2**13 + 5), 2)))
        found = stored.array("numbers", "<i8").searchsorted(wanted)
        assert found.tolist() == [(values < each).sum() for each in wanted]


def test_damage_that_comes_after_a_row_was_read_is_caught_too(said):
    data = _prepared("text")
    expected = _everything(data)
    damage(next(Path("cache").rglob("train-tokens.bin")), "zeros")
    assert _everything(data) == expected and said().count("is damaged") == 1


def test_a_process_that_cannot_mend_says_so_and_the_next_launch_does(monkeypatch):
    monkeypatch.setattr(entry, "SMALL", 0)
    data = _prepared("text")
    expected, sent = _everything(data), pickle.loads(pickle.dumps(data.train))
    damage(next(Path("cache").rglob("train-tokens.bin")))
    with pytest.raises(TrainingError, match=r"train-tokens.bin is damaged. Run the same command"):
        [sent[index] for index in range(len(sent))]
    again = _prepared("text")
    assert len(list(Path("cache").rglob("train-tokens.bin"))) == 2 and _everything(again) == expected


def test_data_that_was_edited_meanwhile_is_not_cached_under_the_old_key():
    data, text = _prepared("text"), Path("a.jsonl").read_text()
    expected = _everything(data)
    damage(next(Path("cache").rglob("train-tokens.bin")))
    Path("a.jsonl").write_text(text.replace('"text": "', '"text": "x', 1))
    with pytest.raises(TrainingError, match="now gives other tokens"):
        _everything(data)
    Path("a.jsonl").write_text(text)
    assert _everything(_prepared("text")) == expected


def test_a_disk_that_goes_on_damaging_ends_the_run():
    data = _prepared("text")
    with pytest.raises(TrainingError, match="its disk may be failing"):
        for seed in range(9):
            damage(max(Path("cache").rglob("train-tokens.bin"), key=lambda path: path.parent.name), seed=seed)
            _everything(data)


DAMAGING = f"""
import os, runpy
from pathlib import Path
from toolkit import Trainer
from toolkit.data import entry

entry.SMALL, fit = 0, Trainer.fit

def fit_and_damage(trainer):
    for _ in trainer.steps():
        if trainer.step == 1 and os.environ.get("RANK", "0") == "0":
            (path,) = [*Path("cache").rglob("train-tokens.bin"), *Path("cache").rglob("ids.bin")]
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))

Trainer.fit = fit_and_damage
try:
    runpy.run_path("{ROOT}/recipes/pretrain.py", run_name="__main__")
finally:
    entry.SMALL, Trainer.fit = 2**24, fit
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_that_meets_damage_goes_on_to_the_weights_of_an_unbroken_one(recipe, said, workers):
    Path("damaging.py").write_text(DAMAGING)
    flags = f"{RUN} --max_steps 8 --workers {workers}"
    assert recipe(f"{flags} --output_dir unbroken") == 0
    assert recipe(f"{flags} --output_dir broken", "damaging", ".") == 0
    assert final_weights("broken").equal(final_weights("unbroken")) and "is damaged, and is built again" in said()


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "kind", "auto"),
    [("finetune", "llama", "CausalLM"), ("classify", "bert", "MaskedLM"), ("seq2seq", "t5", "Seq2SeqLM")],
)
def test_examples_of_every_form_are_made_again_during_a_run(recipe, said, name, kind, auto):
    save_model("base", kind, auto)
    if name == "classify":
        write_lines("a.jsonl", [{"text": prose(5, n), "label": "abc"[n % 3]} for n in range(60)])
    else:
        write_lines("a.jsonl", [{"prompt": f"{n}?", "completion": prose(3, n)} for n in range(60)])
    Path("damaging.py").write_text(DAMAGING.replace("pretrain.py", f"{name}.py"))
    flags = f"--model.name base --data.train a.jsonl --data.cache_dir cache --batch_size 4 --max_steps 4 {QUICK}"
    assert recipe(f"{flags} --output_dir unbroken", name) == 0
    assert recipe(f"{flags} --output_dir broken", "damaging", ".") == 0
    assert final_weights("broken").equal(final_weights("unbroken")) and "is damaged, and is built again" in said()


@pytest.mark.matrix
def test_two_ranks_that_meet_damage_build_the_cache_once_and_go_on(tmp_path):
    Path("damaging.py").write_text(DAMAGING)
    flags = f"{RUN} --max_steps 8 --workers 1 --output_dir".split()
    finish(start_launcher("cpu_ddp", ROOT / "recipes/pretrain.py", *flags, "unbroken", cwd=tmp_path))
    output = finish(start_launcher("cpu_ddp", "damaging.py", *flags, "broken", cwd=tmp_path))
    assert final_weights("broken").equal(final_weights("unbroken"))
    assert "is damaged" in output and "Traceback" not in output
    assert len(list(Path("cache").rglob("train-tokens.bin"))) == 2


@pytest.mark.soak
@pytest.mark.parametrize("small", [0, entry.SMALL])
def test_a_flipped_bit_in_any_file_leaves_a_runs_weights_as_they_are(recipe, small, monkeypatch):
    monkeypatch.setattr(entry, "SMALL", small)
    flags = f"{RUN} --model.tokenizer bpe --model.overrides.vocab_size 300"
    assert recipe(f"{flags} --output_dir unbroken") == 0
    shutil.copytree("cache", "good")
    for number, name in enumerate(files_in("good")):
        shutil.rmtree("cache")
        shutil.copytree("good", "cache")
        damage("cache" / name, seed=small)
        assert recipe(f"{flags} --output_dir run{number}") == 0
        assert final_weights(f"run{number}").equal(final_weights("unbroken")), name
