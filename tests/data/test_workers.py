"""A loader worker gets the cache's paths, and not its arrays."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.recipes.support import tokenizer, write_lines
from toolkit.data import Chat, ChatConfig, Corpus, DataConfig, Examples


@pytest.mark.parametrize("kind", ["text", "examples"])
def test_rows_that_were_read_are_sent_without_their_tokens(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines("a.jsonl", [{"text": f"{n} " * 200, "prompt": f"{n}?", "completion": "a" * 200} for n in range(30)])
    if kind == "text":
        data = Corpus(DataConfig(train="a.jsonl", holdout=0, cache_dir="cache")).prepare(tokenizer()).train
    else:
        config = ChatConfig(train="a.jsonl", holdout=0, cache_dir="cache")
        data = Examples(config).prepare(Chat(tokenizer(), config)).train
    rows = [data[index] for index in range(len(data))]
    sent = pickle.dumps(data)
    assert not any(path.read_bytes() in sent for path in _arrays_of_ids())
    np.testing.assert_equal(list(map(pickle.loads(sent).__getitem__, range(len(data)))), rows)


def _arrays_of_ids():
    found = [path for name in ("ids.bin", "train-tokens.bin") for path in Path("cache").rglob(name)]
    assert found
    return found
