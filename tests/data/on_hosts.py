"""Four ranks on two hosts, each of which is a name and a working folder. Each rank writes what it found."""

import json
import os
import pickle
import socket
import sys
from contextlib import suppress
from pathlib import Path

import datasets
import torch

from toolkit import UsageError, digests, heartbeat
from toolkit.data import Corpus, DataConfig, holds_conversations
from toolkit.data.readers import dataset_shards
from toolkit.distributed import once
from toolkit.distributed.world import join
from toolkit.metrics import Scored
from toolkit.models import ModelConfig, load_model, load_tokenizer

datasets.config.USE_PARQUET_EXPORT = False  # It would ask another host than the mock.
TOP, RANK = Path.cwd(), int(os.environ["RANK"])
HOST = "ab"[RANK // 2]
BYTES = load_tokenizer(ModelConfig(tokenizer="bytes"))
found, hashed = {}, []


def enter(folder):
    world.barrier()
    (TOP / folder).mkdir(exist_ok=True)
    os.chdir(TOP / folder)
    for name in [name for name in sys.modules if name.startswith("evaluate_modules")]:  # Of the last folder's cache.
        del sys.modules[name]
    sys.path_importer_cache.clear()


def prepared(train, **more):
    config = DataConfig(train=train, seq_len=16, cache_dir="cache", **more)
    assert not holds_conversations(config)
    data = Corpus(config).prepare(BYTES)
    scored = data.evals["validation"]
    return [dict(data.train.identity), scored[len(scored) - 1]["input_ids"].tolist()]


def from_the_hub(owner):
    config = ModelConfig(f"{owner}/model")
    tokenizer = load_tokenizer(config)
    model = load_model(config, tokenizer)
    weights = float(sum(parameter.detach().double().sum() for parameter in model.parameters()))
    url = f"{os.environ['HF_ENDPOINT']}/{owner}/files/resolve/main/train.jsonl"
    data = [prepared(f"{owner}/texts"), prepared(f"{owner}/streamed", streaming=True), prepared(url, streaming=True)]
    return [weights, tokenizer.chat_template, Scored([f"{owner}/agree"], texts=False).keys, *data, prepared(url)]


def attempt(name, action):
    hashed.clear()
    try:
        result = action()
    except UsageError as error:
        result = str(error)
    found[name] = {"result": result, "hashed": list(hashed)}


def hub():
    os.environ["HF_TOKEN"] = f"hf_made_up_for_rank_{RANK}"
    mapped = datasets.table._memory_mapped_arrow_table_from_file

    def on_this_host(path):
        if not Path(path).resolve().is_relative_to(Path.cwd()):
            raise FileNotFoundError(path)
        return mapped(path)

    def without_the_token(store, key, outcome):
        assert os.environ["HF_TOKEN"].encode() not in pickle.dumps(outcome)
        publish(store, key, outcome)

    datasets.table._memory_mapped_arrow_table_from_file = on_this_host
    publish, once._publish = once._publish, without_the_token
    enter("alone")
    if RANK == 0:
        attempt("alone", lambda: from_the_hub("alone"))
        attempt("typo alone", lambda: load_tokenizer(ModelConfig("alone/absent")))
    enter("shared")
    attempt("shared", lambda: from_the_hub("shared"))
    attempt("typo", lambda: load_tokenizer(ModelConfig("typo/absent")))
    enter(HOST)
    attempt("local", lambda: from_the_hub("local"))


def files():
    sha256, rows_digest = digests.sha256, dataset_shards._rows_digest
    digests.sha256 = lambda path: hashed.append(path.name) or sha256(path)
    dataset_shards._rows_digest = lambda rows: (len(rows) > 16 and hashed.append("rows")) or rows_digest(rows)
    enter("a")
    attempt("shared", lambda: prepared("corpus"))
    attempt("saved", lambda: prepared("saved"))
    attempt("object", lambda: prepared(datasets.load_from_disk("saved").select(range(40))))
    enter(HOST)
    attempt("local", lambda: prepared("corpus"))
    attempt("local again", lambda: prepared("corpus"))
    attempt("local saved", lambda: prepared("saved"))
    for name in ("longer.txt", "edited.txt", "edited-unseen.txt", "fewer", "saved-edited"):
        world.barrier()
        attempt(name, lambda name=name: prepared(name))

    world.barrier()
    if RANK == 0:  # One rank alone; then the file changes, and all come.
        Path("changing.txt").write_text("one two three. " * 50)
        attempt("before", lambda: prepared("changing.txt", holdout=0.1))
        Path("changing.txt").write_text("one two seven. " * 50)
    enter("a")
    attempt("after", lambda: prepared("changing.txt", holdout=0.1))

    world.barrier()
    once.HEAD_START, heartbeat.SILENCE = 0.1, 0.5
    if RANK == 3:
        attempt("last alone", lambda: prepared("corpus/0.txt"))
    attempt("large", lambda: len(once.once("large", lambda: hashed.append("large") or bytes(9_000_000))))

    def interrupted():
        raise KeyboardInterrupt

    if RANK == 0:
        with suppress(KeyboardInterrupt):
            once.once("left", interrupted)
    world.barrier()
    if RANK:
        attempt("left", lambda: once.once("left", lambda: RANK))


torch.set_num_threads(1)
if sys.argv[1] == "files" and RANK < 2:  # Before the ranks have met.
    os.chdir("a")
    attempt("unmet", lambda: prepared("corpus/1.txt"))
world = join()
socket.gethostname = lambda: HOST
once.HEAD_START = 200
{"hub": hub, "files": files}[sys.argv[1]]()
(TOP / f"found-{RANK}.json").write_text(json.dumps(found))
world.leave()
