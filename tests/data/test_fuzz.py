"""Whatever is done to a file, reading it ends in rows or in a UsageError."""

import bz2
import gzip
import io
import json
import lzma
import random
import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.test_files import CHAT, call, read
from tests.data.test_token_files import ENDED, TEXTS, TOKENIZER, llm_c, megatron
from tests.versions import JSON_FEATURE
from toolkit import TrainingError, UsageError
from toolkit.data import Corpus, DataConfig
from toolkit.data.readers import plain_text
from toolkit.data.text import stream

PIECES = [
    *(
        b'"',
        b"\\",
        b",",
        b";",
        b"\t",
        b"\n",
        b"\r",
        b"[",
        b"]",
        b"{",
        b"}",
        b":",
        b" ",
        b"\0",
        b"\xff",
        b"\xef\xbb\xbf",
    ),
    *(b"null", b"true", b"NaN", b"-1", b"-100", b"1e999", b"0.5", b"9" * 30, b"9" * 5000, b"\\ud800", b"[]", b"{}"),
    *(b'"text"', b"text", b'"data"', b'"labels"', b"[" * 2000, b"\xff\xff\xff\x7f", b"\0" * 8, b'""', b"<s>"),
]
VALUES = [None, True, 0, -1, 2**70, 1.5, 1e300, "", "w5", "\ud800", [], [[]], [None], [1.5], [True], {}, {"a": None}]
PACKERS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
PACKERS[".zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)
SETTINGS = {
    "skip_broken": [False, True],
    "streaming": [False, True],
    "holdout": [0, 0, 0.3],
    "documents": ["file", "line", "paragraph"],
    "special_tokens": [False, False, True],
    "quoted": [None, None, True, False],
    "encoding": ["utf-8"] * 8 + ["utf-16", "latin-1", "shift_jis", "hex"],
    "token_dtype": [None] * 5 + ["uint16", "int32", "int64"],
    "columns": [[]] * 6 + [["id", "text"], ["text"]],
    "seq_len": [2, 16],
}
WORDS = [{"id": n, "text": f'w5 w{n + 6}, "w7"\nw8'} for n in range(6)]
IDS = [{"input_ids": ids, "labels": [-100, *ids[1:]], "attention_mask": [1] * len(ids)} for ids in ENDED[:6]]
CHATS = [{"messages": [{"role": "user", "content": "a"}, call(a=None, b=n)], "label": n % 2} for n in range(6)]


def samples():
    """Each file's content by its name. A file of ids comes before its index."""
    found = {"a.txt": "<s> w5 w6\n\nw7 w8\n" * 4, "w.json": json.dumps({"v": 1, "data": WORDS}, indent=1)}
    for name, rows in {"words": WORDS, "ids": IDS, "chats": CHATS}.items():
        found |= {f"{name}.jsonl": "\n".join(map(json.dumps, rows)), f"{name}.json": json.dumps(rows)}
        dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
        (dataset.class_encode_column("label") if name == "chats" else dataset).to_parquet("sample")
        pq.write_table(pq.read_table("sample"), "sample", compression="none")  # So that damage reaches the values.
        found[f"{name}.parquet"] = Path("sample").read_bytes()
    for name, separator in {"a.csv": ",", "a.tsv": "\t"}.items():
        found[name] = f"Title\n\nid{separator}text\n" + f'1{separator}"w5 ""w6""\nw7"\n2{separator}w8 w9\n' * 3
    flat = np.concatenate(ENDED[:6]).astype("<u2")
    for name, array in {
        "flat.npy": flat,
        "rows.npy": np.array([ids + [0] * (21 - len(ids)) for ids in ENDED[:6]]),
    }.items():
        np.save(file := io.BytesIO(), array)
        found[name] = file.getvalue()
    megatron("sample", TEXTS[:6])
    found |= {"a.bin": flat.tobytes(), "c.bin": llm_c(flat), "d.npy": flat.tobytes()}
    found |= {f"m{suffix}": Path(f"sample{suffix}").read_bytes() for suffix in (".bin", ".idx")}
    found["d.csv"] = f"0,5,a,b,1\n5,{len(flat)},a,b,2\n"
    return {name: content if isinstance(content, bytes) else content.encode() for name, content in found.items()}


def damaged(data, rng):
    for _ in range(rng.choice([0, 1, 1, 1, 2, 5])):
        at = rng.randrange(min(len(data), rng.choice([40, 200, 10**6, 10**6])) + 1)
        end, piece = at + rng.choice([0, 1, 1, 4, 40]), rng.choice([*PIECES, *[rng.randbytes(1)] * 12])
        cut, doubled, replaced = data[:at], data[:end] + data[at:], data[:at] + piece + data[end:]
        overwritten = data[:at] + piece[:8] + data[at + len(piece[:8]) :]
        data = rng.choice([cut, doubled, replaced, replaced, overwritten, overwritten, overwritten])
    return data


def altered(value, rng):
    """Valid JSON with a value of another kind somewhere."""
    if not value or not isinstance(value, list | dict) or rng.random() < 0.15:
        return rng.choice(VALUES)
    value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = altered(value[key], rng)
    return value


def write_case(files, rng):
    """Returns the file to read."""
    name = rng.choice(list(files))
    is_altered = name.endswith(".json") and rng.random() < 0.6
    data = json.dumps(altered(json.loads(files[name]), rng)).encode() if is_altered else damaged(files[name], rng)
    pair = next((pair for pair in (("m.bin", "m.idx"), ("d.npy", "d.csv")) if name in pair), ())
    for each in pair:
        content = data if each == name else files[each]
        Path("case", each + ".gz" * (each == "d.csv")).write_bytes(
            gzip.compress(content) if each == "d.csv" else content
        )
    if pair:
        return f"case/{pair[0]}"
    name = rng.choice(list(files)) if rng.random() < 0.05 else name
    if rng.random() < 0.15:
        suffix = rng.choice(list(PACKERS))
        name, data = name + suffix, damaged(PACKERS[suffix](data), rng)
    Path("case", name).write_bytes(data)
    return f"case/{name}"


def campaign(seeds, monkeypatch):
    monkeypatch.setattr(stream, "PAUSES", ())
    files, outcomes = samples(), {"rows": 0, "refused": 0}
    for seed in seeds:
        rng = random.Random(seed)
        shutil.rmtree("case", ignore_errors=True)
        Path("case").mkdir()
        monkeypatch.setattr(plain_text, "BLOCK", rng.choice([5, 2**18]))
        path, settings = write_case(files, rng), {name: rng.choice(options) for name, options in SETTINGS.items()}
        try:
            if "chats" in path:
                json.dumps(read(path, CHAT, skip_broken=settings["skip_broken"])[0], default=bytes.hex)
            else:
                data = Corpus(DataConfig(train=path, cache_dir="case/cache", **settings)).prepare(TOKENIZER)
                for row in (row for rows in (data.train, *data.evals.values()) for row in rows):
                    assert set(row["input_ids"]) <= set(range(300)) and set(row["targets"]) <= {*range(300), -100}
            outcomes["rows"] += 1
        except UsageError:
            outcomes["refused"] += 1
        except Exception as error:
            if not (isinstance(error, TrainingError) and "OSError" in str(error)):  # A stream retries a failed read.
                raise AssertionError(f"seed {seed}: {path} with {settings}") from error
    assert min(outcomes.values()) > len(seeds) / 8, outcomes


@JSON_FEATURE
def test_damaged_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    campaign(range(200), monkeypatch)


@pytest.mark.soak
@pytest.mark.parametrize("first", range(1000, 21_000, 2000))
@JSON_FEATURE
def test_many_damaged_files(tmp_path, monkeypatch, first):
    monkeypatch.chdir(tmp_path)
    campaign(range(first, first + 2000), monkeypatch)
