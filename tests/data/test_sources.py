"""A source gives the rows that were meant: those of its split, all of them, as they are written."""

import lzma
from pathlib import Path

import datasets
import pytest

from tests.recipes.support import write_lines
from toolkit import UsageError
from toolkit.data import Corpus, DataConfig
from toolkit.models import ModelConfig, load_tokenizer

BYTES = load_tokenizer(ModelConfig(tokenizer="bytes"))


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(names):
    """Each file holds its own name."""
    for name in names.split():
        (path := Path("d", name)).parent.mkdir(parents=True, exist_ok=True)
        write_lines(path, [{"text": f"-{name}"}]) if name.endswith("jsonl") else path.write_text(f"-{name}")


def texts(rows):
    """Without each one's first letter, which is no target."""
    targets = [target for row in rows for target in row["targets"].tolist() if target >= 0]
    return sorted("".join("\n" if target == 256 else chr(target) for target in targets).split())


def read(**settings):
    data = Corpus(DataConfig(**{"holdout": 0, **settings})).prepare(BYTES, shuffle=False)
    return {name: " ".join(texts(rows)) for name, rows in {"train": data.train, **data.evals}.items()}


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("train.jsonl", "valid.jsonl", "test.jsonl"),
        ("a.jsonl b.jsonl", "Dev.jsonl", "TEST.jsonl"),
        ("trainset.jsonl", "ValidationData.jsonl", "testset.jsonl"),
        ("reviews.jsonl", "devdata.jsonl", "held-out.jsonl"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"),
        ("reviews.jsonl", "reviews_val.jsonl", "reviews_test.jsonl"),
        ("train/a.txt train/b.txt", "validation/a.txt", "test/c.txt"),
        ("data/train-00000-of-00002-ab3f.jsonl extra.jsonl", "data/validation-0-of-1-c1.jsonl", "data/test-0-ee.jsonl"),
    ],
)
@pytest.mark.parametrize("split", [None, "train"])
def test_the_names_of_splits_are_honoured(train, validation, test, split):
    write(f"{train} {validation} {test}")
    assert read(train="d", validation="d", test="d", split=split) == {
        "train": train,
        "validation": validation,
        "test": test,
    }
    assert read(train="d/**/*") == {"train": train}


def test_a_topic_is_no_split_and_a_doubtful_name_is_refused():
    write(names := "dev/intro.md guide/test.md latest.txt test-notes.md the_test_of_time.txt")
    assert read(train="d") == {"train": names}
    write("maths.jsonl unit_test_questions.jsonl")
    with pytest.raises(UsageError, match="unit_test_questions.jsonl may be a split"):
        read(train="d")


def test_a_folder_to_score_is_never_scored_in_part_unasked():
    write("corpus.txt wiki_test.txt")
    with pytest.raises(UsageError, match="wiki_test.txt may be a split"):
        read(train="d")
    write("more/test.jsonl more/hard.jsonl")
    with pytest.raises(UsageError, match="hard.jsonl, which may or may not"):
        read(train="d/corpus.txt", test="d/more")
    assert read(train="d/corpus.txt", test="d/more/*")["test"] == "more/hard.jsonl more/test.jsonl"


def test_a_scored_file_is_not_trained_on_unless_it_is_given_for_both():
    write("a.jsonl b.jsonl c.jsonl")
    assert read(train="d", test="./d/b.jsonl") == {"train": "a.jsonl c.jsonl", "test": "b.jsonl"}
    assert read(train="d/b.jsonl", test="d") == {"train": "b.jsonl", "test": "a.jsonl c.jsonl"}
    assert read(train="d", test="d") == dict.fromkeys(("train", "test"), "a.jsonl b.jsonl c.jsonl")
    write("test.jsonl")
    with pytest.raises(UsageError, match="no split 'validation'"):
        read(train="d", validation="d")


def test_what_looks_like_data_is_read_or_refused():
    write("a.jsonl license_questions.jsonl README.md LICENSE.txt paper.pdf a.jsonl.md5")
    Path("d/b.jsonl.xz").write_bytes(lzma.compress(b'{"text": "-packed"}'))
    assert read(train="d") == {"train": "a.jsonl license_questions.jsonl packed"}
    for name in ("c.jsonl.br", "more.zip", "rows.xlsx", "part-00001"):
        write(name)
        with pytest.raises(UsageError, match=f"cannot be read: {name}"):
            read(train="d")
        Path("d", name).unlink()
    Path("d/b.jsonl.xz").write_bytes(lzma.compress(b'{"text": "-packed"}')[:-9])
    with pytest.raises(UsageError, match="b.jsonl.xz cannot be read"):
        read(train="d")


@pytest.mark.parametrize("settings", [{"split": "train"}, {"split": "extra"}, {"config": "default"}])
def test_a_split_of_a_folder_stays_as_written(settings):
    Path("d").mkdir()
    Path(f"d/{settings.get('split', 'train')}.csv").write_text("text,n\n0007,1\n01.50,2\n")
    Path("d/test.csv").write_text("text,n\n-NA,1\n")
    assert read(train="d", test="d", **settings) == {"train": "007 1.50", "test": "NA"}


def test_a_split_of_what_has_none_is_refused():
    datasets.Dataset.from_dict({"text": ["ab"]}).save_to_disk("saved")
    write("a.jsonl")
    for path in ("saved", "d", "d/a.jsonl"):
        with pytest.raises(UsageError, match="has no splits"):
            read(train=path, split="test")


def table(count=40):
    return datasets.Dataset.from_dict({"text": [f"-secret{n}" for n in range(count)], "n": list(range(count))})


@pytest.mark.parametrize("streaming", [False, True])
def test_a_data_set_gives_its_transformed_rows(streaming):
    for word in ("hidden", "gone"):  # The second must not be taken for the first in the cache.

        def redact(batch, word=word):
            return {"text": [f"-{word}{n}" for n in batch["n"]]}

        found = read(train=table().with_transform(redact), streaming=streaming)["train"]
        assert found.split() == sorted(f"{word}{n}" for n in range(40))
    with pytest.raises(UsageError, match='no "text" field'):
        read(train=table().with_format("numpy", columns=["n"]), streaming=streaming)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows,
        lambda rows: rows.skip(15),
        lambda rows: rows.take(15).map(lambda row: row),
        lambda rows: rows.shuffle(seed=0, buffer_size=5).skip(7),
        lambda rows: rows.filter(lambda row, index: index >= 15, with_indices=True),
        lambda rows: rows.map(lambda row, index: {"text": f"-{index}"}, with_indices=True),
        lambda rows: datasets.interleave_datasets([rows, table(9).to_iterable_dataset(4)]),
    ],
)
def test_a_streamed_data_set_gives_the_rows_that_iterating_it_gives(change):
    rows = change(table().to_iterable_dataset(4))
    assert read(train=rows, streaming=True)["train"].split() == sorted(row["text"][1:] for row in rows)
