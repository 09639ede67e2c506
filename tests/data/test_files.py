"""Files as other tools write them give the records that were meant, or a message that names the cause."""

import gzip
import json
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import TINY
from tests.versions import JSON_FEATURE
from toolkit import UsageError
from toolkit.data.config import SourceConfig
from toolkit.data.readers import json_files, plain_text
from toolkit.data.readers.records import MOST_UNREAD, Omissions, Schema
from toolkit.data.readers.sources import Source, reading

TEXT = Schema([("text",)], "--data.text_column", plain_text="text")
CHAT = Schema([("messages",)], "--data.messages_column", optional=("tools", "images", "label"))
LINES = '{"text": "The tide is out."}\n{"text": "The gate is shut."}\n'
TWO = ["The tide is out.", "The gate is shut."]


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(path, schema=TEXT, **settings):
    """Each record's values, and what was left out."""
    config = SourceConfig(path=path, **settings)
    found, omitted = [], Omissions(config.skip_broken)
    for shard in Source("train", "train", config).shards:
        with reading(shard, config):
            for values, _ in shard.records(schema, config, omitted):
                found.append(
                    {key: "".join(each) if hasattr(each, "__next__") else each for key, each in values.items()}
                )
    return found, omitted


def texts(path, **settings):
    return [values["text"] for values in read(path, **settings)[0]]


def each_holder(dataset):
    dataset.to_parquet("rows.parquet")
    dataset.save_to_disk("saved")
    return "rows.parquet", dataset, "saved"


def test_class_names_are_given_by_whatever_holds_them():
    names = ["spam", "ham", "eggs"]
    features = datasets.Features({"text": datasets.Value("string"), "Label": datasets.ClassLabel(names=names)})
    dataset = datasets.Dataset.from_dict({"text": list("abcd"), "Label": [2, 0, -1, None]}, features)
    for holder in each_holder(dataset):
        found = read(holder, Schema([("text", "label")], ""))[0]
        assert [values["label"] for values in found] == ["eggs", "spam", None, None]
        shard = Source("train", "train", SourceConfig(path=holder)).shards[0]
        assert shard.class_names("label") == names and shard.class_names("text") == []
    table = pq.read_table("rows.parquet")
    pq.write_table(table.set_column(1, "Label", pa.array([0, 1, 2, 3])), "more.parquet")
    with pytest.raises(UsageError, match="row 4: the class 3, where only 3 have names"):
        read("more.parquet", Schema([("label",)], ""))


def call(**arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@JSON_FEATURE
def test_tool_conversations_come_back_from_parquet_as_they_were_written():
    rows = [
        {"messages": [{"role": "user", "content": "007"}, call(z=None, a=0.1, b=[1, None])], "tools": [{"b": 1}]},
        {"messages": [{"role": "user", "content": "null"}, call(city="Oslo", n=2)], "tools": [{"a": {"c": None}}]},
    ]
    write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    for holder in ("rows.jsonl", *each_holder(datasets.Dataset.from_list(rows, on_mixed_types="use_json"))):
        assert json.dumps(read(holder, CHAT)[0]) == json.dumps(rows)


def test_arrows_fillers_are_dropped_and_written_nulls_are_not():
    rows = [
        {"messages": [None, {"role": "user", "content": "a"}], "tools": {"unit": None, "x": 0.5}},
        {"messages": [{"role": "assistant", "name": "b"}], "tools": {"unit": None, "x": 2.0}},
    ]
    for holder in each_holder(datasets.Dataset(pa.Table.from_pylist(rows))):
        assert read(holder, CHAT)[0] == rows
    kinds = {"messages": pa.map_(pa.string(), pa.float32()), "tools": pa.list_(pa.date32())}
    pq.write_table(pa.table({"messages": [[("b", 0.1), ("a", None)]], "tools": [[1]]}, pa.schema(kinds)), "a.parquet")
    assert json.dumps(read("a.parquet", CHAT)[0]) == '[{"messages": {"b": 0.1, "a": null}, "tools": ["1970-01-02"]}]'


def test_an_optional_column_is_never_fragile():
    features = datasets.Features({"messages": datasets.Value("string"), "images": datasets.List(datasets.Image())})
    image = {"bytes": b"no decoder takes this", "path": None}
    table = pa.table({"messages": ["a", "b"], "images": [[image], None]}, features.arrow_schema)
    for holder in each_holder(datasets.Dataset(table)):
        assert [values["images"] for values in read(holder, CHAT)[0]] == [[{"bytes": image["bytes"]}], None]
    assert read(write("a.csv", "messages,label\na,1\nb\n"), CHAT)[0][1] == {"messages": "b", "label": ""}


def test_every_reader_names_the_columns_that_it_leaves():
    columns = {"id": [1], "Text": ["a"], "url": ["b"]}
    write("a.jsonl", '{"Text": "a", "id": 1}\n{"Text": "a", "url": "b"}')
    write("a.json", '{"id": 1, "data": [{"Text": "a", "url": "b"}]}')
    write("a.csv", "id,Text,url,\n1,a,b,\n")
    for holder in ("a.jsonl", "a.json", "a.csv", *each_holder(datasets.Dataset.from_dict(columns))):
        assert read(holder)[1].unread == {"id", "url"}
    write("many.jsonl", "\n".join(json.dumps({"text": "a", f"key{n}": n}) for n in range(500)))
    assert len(read("many.jsonl")[1].unread) == MOST_UNREAD


@pytest.mark.parametrize("streaming", [False, True])
def test_the_summary_of_a_corpus_names_its_unread_columns(recipe, said, streaming):
    write("a.jsonl", json.dumps({"text": "The tide is out. " * 9, "title": "Tides", "labels": [1]}))
    write("v.csv", "text,url\nThe gate is shut.,x\n")
    flags = f"{TINY} --data.train a.jsonl --data.validation v.csv --data.streaming {streaming} --max_steps 1"
    assert recipe(flags) == 0 and "(unused columns: labels, title)" in said() and "(unused columns: url)" in said()


ROWS = [{"text": text} for text in TWO]
SAVED = {
    "a.jl": LINES,
    "joined.jsonl": "\ufeff" + LINES.replace("\n{", "\n\ufeff{"),
    "joined-without-line-ends.jsonl": "".join("\ufeff" + json.dumps(row) for row in ROWS),
    "joined.json": "".join("\ufeff" + json.dumps([row]) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1.5, "tags": ["a"], "data": ROWS, "more": [{"n": 1}]}, indent=1),
    "wrapped-alone.json": json.dumps({"sentences": ROWS}),
    "joined.csv": "".join(f'\ufeff"id","text"\n1,{text}\n' for text in TWO),
    "joined-column.csv": "".join(f"\ufefftext\n{text}\n" for text in TWO),
    "notes.csv": "Sentences,,\nSaved,2024-01-02,\n,,\nid,text,note\n" + "".join(f"1,{text},\n" for text in TWO),
    "title.tsv": "Sentences, 2024\nid\ttext\n" + "".join(f"1\t{text}\n" for text in TWO),
    "title.csv": "Sentences, January 2024\ntext,label\n" + "".join(f"{text},1\n" for text in TWO),
    "comment.csv": "# Source: a shop,by hand\n\ntext,label\n" + "".join(f"{text},1\n" for text in TWO),
    "title-column.csv": "Sentences\n\ntext\n" + "\n".join(TWO),
    "years.csv": "text,2023,2024\n" + "".join(f"{text},1,2\n" for text in TWO),
}


@pytest.mark.parametrize("block", [3, 2**18])
@pytest.mark.parametrize("name", SAVED)
def test_wrapped_joined_and_titled_files_give_their_records(monkeypatch, name, block):
    monkeypatch.setattr(plain_text, "BLOCK", block)
    assert texts(write(name, SAVED[name])) == TWO


def test_named_columns_find_their_header_below_a_title():
    assert texts(write("a.csv", SAVED["title.csv"]), columns="text,label") == TWO


def test_what_only_resembles_a_pointer_or_records_is_text():
    page, code = "Track it:\n```\nouts:\n- md5: 1\n```\n", '{"name": "addon"}'
    assert texts(write("a.md", page)) == [page] and texts(write("src/a.py", code).replace("a.", "*.")) == [code]


def test_a_wrapped_list_may_be_larger_than_a_record(monkeypatch):
    monkeypatch.setattr(json_files, "RECORD_LIMIT", 100)
    monkeypatch.setattr(plain_text, "BLOCK", 16)
    assert texts(write("a.json", json.dumps({"data": ROWS * 20}))) == TWO * 20
    with pytest.raises(UsageError, match="a record of more than"):
        texts(write("a.json", json.dumps({"text": "a" * 300})))


def test_a_packed_parquet_file_is_read_whether_it_is_packed_inside_or_outside():
    pq.write_table(pa.table({"text": TWO}), "inside.parquet.gz", compression="gzip")
    write("outside.parquet.gz", gzip.compress(Path("inside.parquet.gz").read_bytes()))
    assert texts("inside.parquet.gz") == texts("outside.parquet.gz") == TWO


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,type,body\n1,image,cat\n2,text,Hi\n", r'no "text" field \(found: id, type, body\)'),
        ("a.csv", ",type,body\n\na,image,cat\n\nb,Text,\n", r"found: , type, body.*Line 5 has"),
        ("a.csv", 'id,body\na,"one\n\ntext\ntwo"\nb,c\n', r"found: id, body"),
        ("a.csv", "id,body\na,x;text;y\nb,c\n", r"found: id, body"),
        ("a.csv", "word\nimage\ntext\nsound\n", r"found: word"),
        ("a.csv", "1,text,Hi\n2,image,cat\n", "may be data and not a header"),
        ("a.csv", "text,Hi,3\nimage,cat,4\ntext,Ho,5\n", "may be data and not a header"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "under both 'train' and 'test'"),
        ("a.json", json.dumps({"body": "Hello", "replies": ROWS}), r"found: body, replies"),
        ("a.json", json.dumps({"data": [{"body": "a"}]}), r"found: body"),
        ("a.json", (json.dumps({"data": ROWS}) + "\n") * 2, r"line 1: no \"text\" field \(found: data"),
        ("a.jsonl", '{"text": "a", "text": "b"}', '"text" stands twice'),
        ("a.jsonl", '{"text": [{"role": "user", "role": "assistant"}]}', '"role" stands twice'),
        ("a.jsonl", '{"text": "a"} {"text": "b"}', "more follows"),
        ("a.jsonl", json.dumps(ROWS), r"must be named \.json"),
        ("a.csv", "```csv\ntext,label\na,b\n```\n", "Markdown fence"),
        ("a.jsonl", f"// Saved today\n{LINES}", "Expecting value at '// Saved today'"),
        ("a.csv", "a1,text,It is out.\na2,image,A photo.\na3,text,It is in.\n", "may be data and not a header"),
        ("a.txt", json.dumps([ROWS, ROWS], indent=1), "holds JSON"),
        ("a.txt", "Sentences\nid|text\n\n1|a\n2|b\n", "holds a table"),
        ("a.txt", LINES, "holds JSON"),
        ("download", "\ufeff" + json.dumps(ROWS, indent=2), "holds JSON"),
        ("a.log.gz", gzip.compress(json.dumps(ROWS * 9000).encode(), mtime=0), "holds JSON"),
        ("a.txt", '{"error": "Repository not found"}', "holds JSON"),
        ("a.dat", "id\ttext\n1\ta\n2\tb\n", "holds a table"),
        ("a.txt", gzip.compress(b"abc", mtime=0), r"packed with gzip.*Add \.gz"),
        ("a.bin", gzip.compress(b"abcd", mtime=0), "packed with gzip"),
        ("a.parquet", LINES, "not a Parquet file"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_guess_that_could_be_wrong_is_a_message(name, content, message):
    with pytest.raises(UsageError, match=message):
        texts(write(name, content))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.parquet", "a.bin", "a.npy", "a.jsonl.zst", "a"])
def test_what_stands_in_for_a_file_is_named_under_any_suffix(name):
    stand_ins = {
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 1234\n": "git lfs pull",
        "/annex/objects/SHA256E-s12--ab.txt\n": "git annex get",
        "outs:\n- md5: 1f\n  size: 12\n  path: a.txt\n": "dvc pull",
        "\n<!DOCTYPE html>\n<html><body>Sign in</body></html>": "is a web page",
        '<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>': "server's reply.*AccessDenied",
        "404: Not Found": "server's reply",
    }
    for content, message in stand_ins.items():
        with pytest.raises(UsageError, match=message):
            texts(write(name, content), skip_broken=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.html", "<!DOCTYPE html>\n<html></html>"),
        ("a.md", '{"title": "Tides"}\n\nThe tide is out.'),
        ("a.txt", '["Hello," he said.]'),
        ("a.txt", "[1] A note.\n[2] Another."),
        ("a.txt", "Images, text, sound\nOne, two, three\nA, b, c\n"),
        ("a.txt", "Not found anywhere, he went home."),
    ],
)
def test_text_that_only_resembles_those_is_text(name, content):
    assert texts(write(name, content)) == [content]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "latin-1"])
@pytest.mark.parametrize("saved", ["utf-16", "utf-16-le", "utf-32-be"])
def test_a_wrong_encoding_is_refused_without_a_guess(saved, encoding):
    write("a.txt", TWO[0].encode(saved))
    with pytest.raises(UsageError, match=r"--data\.encoding") as refusal:
        texts("a.txt", encoding=encoding)
    assert not re.search(r"cp\d|utf-16|latin", str(refusal.value).replace(encoding, ""))
    assert texts("a.txt", encoding=saved) == TWO[:1]


def test_a_url_is_read_by_its_path_whatever_its_query(tmp_path):
    write("a.jsonl.gz", gzip.compress(LINES.encode()))
    write("get", LINES)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            root = f"http://127.0.0.1:{server.server_port}"
            for rest in ("a.jsonl.gz?download=true", "a.jsonl.gz?name=b.txt", "a.jsonl.gz#top"):
                assert texts(f"{root}/{rest}") == TWO
            with pytest.raises(UsageError, match="holds JSON"):
                texts(f"{root}/get?file=a.jsonl")
            with pytest.raises(UsageError, match="does not exist"):
                texts(f"{root}/b.jsonl?download=true")
        finally:
            server.shutdown()


def test_a_linked_folder_is_read_once(said):
    write("d/own/a.txt", "own")
    write("far/b.txt", "far")
    for link, target in {"d/far": "../far", "d/again": "own", "d/up": "..", "far/back": "../d", "d/o": "o"}.items():
        Path(link).symlink_to(target)
    for path in ("d", "d/**/*.txt", "d/[afo]*/*.txt"):
        assert texts(path) == ["far", "own"]
    assert "ignored 1 file, hidden or with no supported suffix: o" in said()


def test_a_file_that_was_not_fetched_is_not_passed_over():
    write("d/a.txt", "here")
    Path("d/b.txt").symlink_to("../.git/annex/objects/ab/cd")
    for path in ("d", "d/*.txt", "d/b.txt"):
        with pytest.raises(UsageError, match="b.txt is a link.*git annex get"):
            texts(path)
    Path("d/b.txt").unlink()
    write("d/b.txt.dvc", "outs:")
    for path in ("d", "d/b.txt"):
        with pytest.raises(UsageError, match="b.txt is not there.*dvc pull"):
            texts(path)
