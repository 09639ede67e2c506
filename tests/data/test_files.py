"""Files as other tools write them give the records that were meant, or a message that names the cause."""

import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from toolkit import UsageError
from toolkit.data.config import SourceConfig
from toolkit.data.records import MOST_UNREAD, Omissions, Schema
from toolkit.data.sources import Source, reading
from toolkit.models import ModelConfig, load_tokenizer

BYTES = load_tokenizer(ModelConfig(tokenizer="bytes"))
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
