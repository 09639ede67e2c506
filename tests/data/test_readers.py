import csv
import gzip
import io
import json
import socket

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from toolkit import UsageError
from toolkit.data import Corpus, DataConfig
from toolkit.data.readers import plain_text, records
from toolkit.models import ModelConfig, load_tokenizer

BYTES = load_tokenizer(ModelConfig(tokenizer="bytes"))
TEXTS = [
    "007",
    "NA",
    "null",
    "2024-01-02",
    'she said "hi", twice; ok',
    "two\nlines\tand a tab",
    "naïve <|endoftext|> 1.50",
]


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*args):
        pytest.fail("local data caused a network call")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)


def documents(path, **settings):
    """What training gets, as texts."""
    ids = Corpus(DataConfig(train=path, holdout=0, **settings)).prepare(BYTES).train.parts[0].span.tokens.ids[:]
    assert ids[-1] == 256
    return [bytes(each[:-1].tolist()).decode() for each in np.split(ids, np.flatnonzero(ids == 256)[:-1] + 1)]


def table(separator=",", header=("id", "text", "note"), **options):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, **{"lineterminator": "\n", **options})
    writer.writerows(
        ([header] if header else []) + [(index, text, ["1", "x,y", ""][index % 3]) for index, text in enumerate(TEXTS)]
    )
    return out.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


LINES = "".join(
    json.dumps({"text": text, "messy": [1, "a", None][index % 3]}) + "\n" for index, text in enumerate(TEXTS)
)
FILES = {
    "a.jsonl": LINES,
    "bom-crlf-blank.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "case.jsonl": LINES.replace('"text"', '" Text"'),
    "a.jsonl.gz": gzip.compress(LINES[:30].encode()) + gzip.compress(LINES[30:].encode()),
    "a.jsonl.zst": zstd(LINES.encode()),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "lines.json": LINES,
    "a.csv": table(),
    "a.csv.gz": gzip.compress(table().encode()),
    "bom-crlf.csv": "\ufeff" + table().replace("\n", "\r\n"),
    "semicolon.csv": table(";"),
    "tabs.csv": table("\t"),
    "a.tsv": table("\t"),
    "all-quoted.tsv": table("\t", quoting=csv.QUOTE_ALL),
    "title.csv": "Export of text, 2024\n,,\n\n" + table() + ",,\n\n",
    "spaced.csv": "id, text\n" + "".join('1, "{}"\n'.format(text.replace('"', '""')) for text in TEXTS),
    "padded.csv": table(header=("id", " TEXT ", "note")),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_text(tmp_path, name, monkeypatch):
    monkeypatch.setattr(plain_text, "BLOCK", 7)
    content = FILES[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert documents(tmp_path / name, cache_dir=tmp_path / "cache") == TEXTS


def test_parquet_datasets_and_urls(tmp_path):
    columns = {"Text": TEXTS, "other": list(range(len(TEXTS)))}
    (tmp_path / "repo/data").mkdir(parents=True)
    pq.write_table(pa.table(columns), tmp_path / "repo/data/part.parquet")
    card = "---\nconfigs:\n- config_name: main\n  data_files:\n  - split: early\n    path: data/*.parquet\n---\n"
    (tmp_path / "repo/README.md").write_text(card)
    dataset = datasets.Dataset.from_dict(columns)
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    fsspec.filesystem("memory").pipe_file("/corpus/a.jsonl", LINES.encode())
    for source in (
        tmp_path / "repo/data/part.parquet",
        dataset,
        tmp_path / "saved",
        "memory://corpus",
        "memory://corpus/*.jsonl",
    ):
        assert documents(source) == TEXTS
    assert documents(dataset.select([2, 0])) == ["null", "007"]
    assert documents(tmp_path / "repo", config="main", split="early") == TEXTS
    streamed = Corpus(DataConfig(train=tmp_path / "repo", config="main", split="early", streaming=True, holdout=0))
    assert BYTES.decode(next(iter(streamed.prepare(BYTES).train))["input_ids"][:6]) == "007<|endoftext|>NA"


def test_folders_and_globs_count_what_they_ignore(tmp_path, said):
    for name, text in {
        "b.txt": "two",
        "a/test-notes.md": "one",
        "c.py": "code",
        ".git/x.txt": "no",
        "d.txt": "\n",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert documents(tmp_path) == ["one", "two"]
    assert "ignored 2 files" in said() and "1 empty document" in said()
    assert documents(f"{tmp_path}/**/*.py") == ["code"]
    assert documents([tmp_path / "b.txt", tmp_path / "c.py"]) == ["two", "code"]


def test_a_text_file_is_one_document_unless_asked(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("\ufeffa\r\nb\r\n\r\n \r\nç".encode())
    assert documents(path) == ["a\nb\n\n \nç"]
    assert documents(path, documents="line") == ["a", "b", "ç"]
    assert documents(path, documents="paragraph") == ["a\nb", "ç"]
    path.write_bytes("ç".encode("cp1252"))
    with pytest.raises(UsageError, match=r"a\.txt is not utf-8.*--data\.encoding"):
        documents(path)
    assert documents(path, encoding="cp1252") == ["ç"]


def test_tables_without_a_header_or_quoting(tmp_path):
    (tmp_path / "a.csv").write_text(table(";", header=None))
    with pytest.raises(UsageError, match=r"--data\.columns"):
        documents(tmp_path / "a.csv")
    assert documents(tmp_path / "a.csv", columns="id,text,note") == TEXTS
    stray = ['"Hello," he said', "plain", 'a 5" disk', '"Quoted"', '"never closed']
    for chosen in (stray, stray[1:4], ['"opens', 'closes"']):
        (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t1\n" for text in chosen))
        assert documents(tmp_path / "a.tsv") == chosen


def test_numbers_in_json_stay_as_written(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": 1.50}\n{"body": 12}\n{"body": null}\n')
    assert documents(tmp_path / "a.jsonl", text_column="body") == ["1.50", "12"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}', "a.jsonl, line 3: not valid JSON"),
        (
            "a.jsonl",
            '{"text": "a"}\n{"body": "b", "id": 1}\n{"text": "c"}',
            r'line 2: no "text" field \(found: body, id\)',
        ),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud800"}\n{"text": "c"}', "line 2: half of a surrogate"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}\n{"text": "c"}', "line 2: a list"),
        ("a.csv", "id,text\n1,a\n2,b,unquoted\n3,c\n", "a.csv, line 3: 3 fields"),
    ],
)
def test_a_broken_line_is_named_or_skipped_and_counted(tmp_path, name, content, message, said):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        documents(tmp_path / name)
    for launches in (1, 2):  # The count is said again when the tokens come from the cache.
        assert (
            documents(tmp_path / name, skip_broken=True) == ["a", "c"] and said().count("1 broken record") == launches
        )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"text": "a"},\n{"text" "b"}]', "a.json, line 2: not valid JSON"),
        ("a.json", b'[{"text": "a"},', "not valid JSON"),
        ("a.csv", b'text\n"never closed\nb\n', "line 2: a quote"),
        ("a.txt.gz", gzip.compress(b"abc" * 999, mtime=0)[:-9], "cannot be read"),
        ("a.parquet", b"PAR1", "not a whole Parquet"),
        ("a.xlsx", b"PK", "cannot be read"),
        ("a.jsonl", b'{"text": "' + b"a" * 2000, "a record of more than"),
        ("a.bin", np.arange(60, dtype=np.uint32).tobytes(), r"--data\.token_dtype"),
        ("a.bin", np.array([1, 2, 999], dtype=np.uint16).tobytes(), "the id 999"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, name, content, message, monkeypatch):
    monkeypatch.setattr(records, "RECORD_LIMIT", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        documents(tmp_path / name)


def test_a_missing_local_path_asks_no_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in ("data/corpus", "nowhere/train.txt", "corpus"):
        with pytest.raises(UsageError, match="does not exist"):
            documents(name)


def test_token_ids_that_are_already_made(tmp_path):
    ids = [[*text.encode(), 256] for text in TEXTS]
    joined = np.concatenate(ids)
    np.save(tmp_path / "a.npy", joined)
    joined.astype(np.uint16).tofile(tmp_path / "a.bin")
    pq.write_table(pa.table({"input_ids": ids}), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"input_ids": each}) for each in ids))
    for name in ("a.npy", "a.bin", "a.parquet", "a.jsonl"):
        assert documents(tmp_path / name) == TEXTS
        tokens = Corpus(DataConfig(train=tmp_path / name, holdout=0)).prepare(BYTES).train.parts[0].span.tokens
        assert tokens.starts[:].tolist() == [0, *np.cumsum([len(each) for each in ids[:-1]])]


def test_special_tokens_count_only_on_request(tmp_path):
    (tmp_path / "a.txt").write_text("a<|endoftext|>b<|endoftext|>")
    assert documents(tmp_path / "a.txt") == ["a<|endoftext|>b<|endoftext|>"]
    assert documents(tmp_path / "a.txt", special_tokens=True) == ["a", "b"]


def test_a_stray_quote_costs_one_row_and_padding_is_dropped(tmp_path, said):
    (tmp_path / "a.csv").write_text('text\na\n"open\nb\nc\n')
    assert documents(tmp_path / "a.csv", skip_broken=True) == ["a", "b", "c"] and "1 broken record" in said()
    (tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": [97, 256, 256, 256], "attention_mask": [1, 1, 0, 0]}))
    assert documents(tmp_path / "a.jsonl") == ["a"]
