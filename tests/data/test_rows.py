import json
import multiprocessing
import os
import random
import shutil
import signal
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from tests.support import TINY, prose, records
from toolkit import UsageError
from toolkit.data import Corpus, DataConfig
from toolkit.data.mixture import deal, dealt
from toolkit.data.readers.shards import FileShard
from toolkit.data.rows import IGNORE
from toolkit.data.text import encoder, stream, tokens
from toolkit.data.text.packing import PackedRows, Span, WindowRows
from toolkit.loader.order import Epochs
from toolkit.loader.planner import Budget, MicroBatchPlanner
from toolkit.loader.rows import Dealt
from toolkit.loader.splitter import Splitter
from toolkit.models import ModelConfig, load_tokenizer

BYTES = load_tokenizer(ModelConfig(tokenizer="bytes"))


def numbered(lengths):
    """Every token has an id of its own. Also returns each (input, target) pair that the documents hold."""
    starts = np.cumsum([0, *lengths[:-1]])
    pairs = [(token - 1, token) for token in range(sum(lengths)) if token not in starts]
    return Span(SimpleNamespace(ids=np.arange(sum(lengths)), starts=starts), 0, sum(lengths)), pairs


def pairs_of(rows):
    return [
        pair
        for row in rows
        for pair in zip(row["input_ids"].tolist(), row["targets"].tolist(), strict=True)
        if pair[1] != IGNORE
    ]


def test_every_target_appears_once_per_epoch():
    rng = random.Random(0)
    for _ in range(150):
        span, expected = numbered([rng.randint(2, 25) for _ in range(rng.randint(2, 12))])
        train, held = span.split(span.end - rng.randint(2, span.end // 2))
        seq_len, size, ranks = rng.randint(1, 12), rng.randint(1, 9), rng.randint(1, 5)
        data = PackedRows(train, seq_len)
        order, cursor, micro = (
            Epochs(len(data), rng.randrange(99), True),
            {"epoch": 0, "offset": 0},
            rng.choice([None, 1, 2]),
        )
        for epoch in range(2):
            seen = []
            while cursor["epoch"] == epoch:
                indices, cursor = order.take(cursor, size, 0)
                splitters = [
                    Splitter(data, list, MicroBatchPlanner(ranks, Budget(micro)), rank, 0) for rank in range(ranks)
                ]
                dealt = [each.deal(indices.tolist(), each.rank) for each in splitters]
                shares = [each.load_step(Dealt(1, len(indices), dealt[each.rank], [], cursor)) for each in splitters]
                assert {share.passes for share in shares} == {max(len(share.micro_batches) for share in shares)}
                seen += [row for share in shares for micro in share.micro_batches for row in micro.batch]
            assert sorted(pairs_of(seen) + pairs_of(WindowRows(held, seq_len))) == expected
        for row in seen:
            restarts = np.isin(row["input_ids"], span.tokens.starts[:]) | (np.arange(len(row["input_ids"])) == 0)
            assert ((row["position_ids"] == 0) == restarts).all() and len(restarts) <= seq_len


def test_evaluation_cuts_only_what_does_not_fit():
    rng = random.Random(1)
    for _ in range(150):
        lengths, seq_len = [rng.randint(1, 25) for _ in range(rng.randint(1, 9))] + [2], rng.randint(1, 12)
        span, _ = numbered(lengths)
        rows = list(WindowRows(span, seq_len))
        found = [
            each.tolist()
            for row in rows
            for each in np.split(row["input_ids"], np.flatnonzero(row["position_ids"] == 0)[1:])
        ]
        inputs = [
            list(range(start, start + length - 1)) for start, length in zip(span.tokens.starts[:], lengths, strict=True)
        ]
        assert found == [each[at : at + seq_len] for each in inputs for at in range(0, len(each), seq_len)]
        assert max(len(row["input_ids"]) for row in rows) <= seq_len


def trained(kind):
    text = prose(3000)
    if kind == "sentencepiece":  # It adds a space and a BOS in front, and merges across words.
        tokenizer = Tokenizer(models.BPE())
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefixed")
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    sample = [text[at : at + 99] for at in range(0, len(text), 99)]
    tokenizer.train_from_iterator(
        sample, trainers.BpeTrainer(vocab_size=150, special_tokens=["<s>", "</s>"], show_progress=False)
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("kind", ["byte-level", "prefixed", "sentencepiece"])
def test_a_long_document_in_parts_equals_the_tokenizers_own_encoding(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(encoder, "PART", 600)
    monkeypatch.setattr("toolkit.data.readers.plain_text.BLOCK", 1000)
    tokenizer, text = trained(kind), prose(9000, seed=1) + "lazy" * 900 + " " * 2000 + prose(500)
    (tmp_path / "a.txt").write_text(text)
    stored = Corpus(DataConfig(train=tmp_path / "a.txt", holdout=0)).prepare(tokenizer).train.parts[0].span.tokens
    assert stored.ids[:].tolist() == tokenizer(text)["input_ids"] + [1] * (kind == "sentencepiece")
    assert stored.starts[:].tolist() == [0]


def build(path, folder, die=False):
    if die:
        encoder.Encoder.encode = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    original = tokens._build
    tokens._build = lambda *args: (print(file=(folder.parent / "builds").open("a")), original(*args))[1]
    try:
        return Corpus(DataConfig(train=path, cache_dir=folder)).prepare(BYTES).train
    finally:
        tokens._build = original


def test_the_cache_is_built_once_and_follows_the_content(tmp_path):
    def builds():
        return len((tmp_path / "builds").read_text())

    (path := tmp_path / "a.txt").write_text(prose(200_000))
    folder, context = tmp_path / "cache", multiprocessing.get_context("fork")
    killed, jobs = (
        context.Process(target=build, args=(path, folder, True)),
        [context.Process(target=build, args=(path, folder)) for _ in range(3)],
    )
    killed.start(), killed.join(60)
    for job in jobs:
        job.start()
    assert [job.join(60) or job.exitcode for job in jobs] == [0, 0, 0] and builds() == 2

    first = build(path, folder)
    moved = path.rename(tmp_path / "b.txt")
    assert build(moved, folder).identity == first.identity and builds() == 2
    os.truncate(next(folder.glob("tokens/*/train-tokens.bin")), 10)
    assert build(moved, folder).identity == first.identity and builds() == 3
    moved.write_text(prose(200_000).replace("fox", "box", 1))
    assert build(moved, folder).identity != first.identity and builds() == 4


def test_a_moved_file_resumes_and_an_edited_one_is_refused(recipe, tmp_path, capsys):
    flags = f"{TINY} --max_steps 9 --stop_after 2 --output_dir run"
    assert recipe(f"{flags} --data.train prose.txt --prepare") == 0 and not (tmp_path / "run").exists()
    assert recipe(f"{flags} --data.train prose.txt") == 0
    shutil.move("prose.txt", "moved.txt")
    assert recipe(f"{flags} --data.train moved.txt") == 0 and records("run")[-1]["step"] == 4
    assert recipe(f"{flags} --data.train moved.txt --data.seq_len 16") == 2
    assert "seq_len was 32, is 16" in capsys.readouterr().err
    (tmp_path / "moved.txt").write_text(prose(3000, seed=1))
    assert recipe(f"{flags} --data.train moved.txt") == 2


def test_weights_hold_over_any_stretch():
    rng = random.Random(0)
    for _ in range(60):
        weights = [rng.choice([0, rng.random(), rng.random()]) for _ in range(rng.randint(0, 7))] + [0.1]
        rng.shuffle(weights)
        start, length = rng.choice([0, rng.randrange(10**10)]), rng.randint(1, 300)
        sources, turns = deal(np.arange(start, start + length), weights)
        for source, (weight, before) in enumerate(zip(weights, dealt(start, weights), strict=True)):
            mine = turns[sources == source]
            assert abs(len(mine) - length * weight / sum(weights)) <= 3 * bool(weight)
            assert mine.tolist() == list(range(before, before + len(mine)))


def two_sources(tmp_path, **settings):
    for name, words in (("a", 60), ("b", 300)):
        (tmp_path / f"{name}.txt").write_text(prose(words, seed=words))
    train = {"a": {"path": tmp_path / "a.txt", "weight": {1: 3, 21: 0}}, "b": {"path": tmp_path / "b.txt", "weight": 1}}
    return Corpus(DataConfig(train=train, seq_len=8, holdout=0, **settings)).prepare(BYTES).train


def test_a_weighted_source_cycles_and_reshuffles_whatever_the_batch_size(tmp_path):
    data = two_sources(tmp_path)

    def taken(size, steps):
        order, cursor, found = data.row_order(0, True), {"epoch": 0, "offset": 0}, []
        for step in range(1, steps + 1):
            indices, cursor = order.take(cursor, size, step)
            found += indices.tolist()
        return found

    order, length = taken(8, 60), len(data.parts[0])
    small, large = [i for i in order if i < length], [i for i in order if i >= length]
    assert order[:160] == taken(16, 10) and len(small) == 120 and min(order[160:]) >= length
    assert sorted(small[:length]) == sorted(small[length : 2 * length]) == list(range(length))
    assert small[:length] != small[length : 2 * length] and len(set(large[: len(data.parts[1])])) == len(data.parts[1])


@pytest.mark.parametrize("streaming", [False, True])
def test_a_mixture_is_logged_by_source_and_resumes(recipe, tmp_path, streaming, capsys):
    (tmp_path / "z.txt").write_text("Z" * 900)
    (tmp_path / "mix.yaml").write_text(
        "data:\n  train:\n    prose: {path: prose.txt, weight: 3}\n    zeds: {path: z.txt, weight: {1: 1, 7: 3}}\n"
    )
    stream_flags = "--data.streaming --data.shuffle_buffer 9" if streaming else ""
    flags = f"{TINY} --config mix.yaml {stream_flags} --log.every 3"
    assert recipe(flags) == 2 and "--max_steps" in capsys.readouterr().err
    assert recipe(f"{flags} --max_steps 12 --output_dir whole") == 0
    assert "zeds: 37.5% of the rows" in capsys.readouterr().out
    log = records("whole")
    assert [round(each["train/zeds/tokens"] / 32) for each in log] == [3, 3, 6, 6]
    assert (
        log[-1]["train/zeds/loss"] < log[-1]["train/prose/loss"]
        and log[-1]["eval/zeds/accuracy"] > log[-1]["eval/prose/accuracy"]
    )
    for _ in range(4):
        assert recipe(f"{flags} --max_steps 12 --stop_after 3 --output_dir parts") == 0
    assert [each["train/loss_avg"] for each in records("parts")] == [each["train/loss_avg"] for each in log]


def streamed(tmp_path, monkeypatch, **settings):
    """Six shards of documents whose tokens are all different."""
    monkeypatch.setattr(stream, "batched", lambda parts: encoder.batched(parts, 60))
    rng, token, expected = random.Random(0), 0, []
    (tmp_path / "shards").mkdir(exist_ok=True)
    for shard in range(6):
        with (tmp_path / f"shards/{shard}.jsonl").open("w") as file:
            for length in (rng.randint(2, 9) for _ in range(7)):
                print(json.dumps({"input_ids": list(range(token, token + length))}), file=file)
                expected, token = (
                    expected + [(each, each + 1) for each in range(token, token + length - 1)],
                    token + length,
                )
    config = DataConfig(train=tmp_path / "shards", streaming=True, seq_len=5, shuffle_buffer=6, **settings)
    return Corpus(config).prepare(BYTES, seed=3), expected


@pytest.mark.parametrize("holdout", [0, 0.01, 0.05, 0.3])
def test_a_stream_holds_every_target_once_and_reshuffles(tmp_path, monkeypatch, holdout):
    data, expected = streamed(tmp_path, monkeypatch, holdout=holdout)
    held, passes = pairs_of(data.evals.get("validation", [])), []
    for epoch in range(2):
        data.train.set_epoch(epoch)
        passes.append(pairs_of(data.train))
        assert sorted(passes[-1] + held) == expected and passes[-1] != sorted(passes[-1])
    assert passes[0] != passes[1] and bool(held) == bool(holdout)


def test_a_stream_resumes_at_any_row_rereading_one_shard_at_most(tmp_path, monkeypatch):
    whole, opened, records_of = streamed(tmp_path, monkeypatch, holdout=0)[0].train, [], FileShard.records
    states, rows = [], []
    for row in whole:
        states.append(whole.state_dict()), rows.append(row)
    for index, state in enumerate(states):
        again = streamed(tmp_path, monkeypatch, holdout=0)[0].train
        with monkeypatch.context() as patch:
            patch.setattr(
                FileShard, "records", lambda shard, *args: (opened.append(shard.name), records_of(shard, *args))[1]
            )
            again.load_state_dict(state), opened.clear()
            assert pairs_of(again) == pairs_of(rows[index + 1 :])
        assert len(opened) == 6 - state["lanes"][0]["place"]["shard"]


def test_three_resumes_in_a_row_of_a_shuffled_stream(recipe):
    flags = (
        f"{TINY} --data.train prose.txt --data.documents paragraph --data.streaming "
        "--data.shuffle_buffer 20 --batch_size 64 --epochs 2 --log.every 1"
    )
    assert recipe(flags) == 2  # The cosine schedule needs a length.
    flags += " --schedule.name constant --schedule.warmup_steps 2"
    assert recipe(f"{flags} --output_dir whole") == 0
    steps = records("whole")[-1]["step"]
    for stop in (3, steps // 2 - 3, 2, 99):  # The second stop is at an epoch's end.
        assert recipe(f"{flags} --output_dir parts --stop_after {stop}") == 0
    assert [each["train/loss"] for each in records("parts")] == [each["train/loss"] for each in records("whole")]


def test_a_passing_read_error_is_retried(tmp_path, monkeypatch, said):
    (data, expected), failures, records_of = streamed(tmp_path, monkeypatch, holdout=0), Counter(), FileShard.records

    def flaky(shard, *args):
        for index, record in enumerate(records_of(shard, *args)):
            if index == 5 and failures[shard.name] < 2:
                failures[shard.name] += 1
                raise ConnectionResetError
            yield record

    monkeypatch.setattr(stream, "PAUSES", (0, 0))
    monkeypatch.setattr(FileShard, "records", flaky)
    assert sorted(pairs_of(data.train)) == expected and said().count("Trying again") == 12


def test_weights_are_all_or_none():
    with pytest.raises(UsageError, match="no weight to b"):
        DataConfig(train={"a": {"path": "x", "weight": 1}, "b": "y"})
    with pytest.raises(UsageError, match=r"train\.a\.wieght is not a setting\. Did you mean weight"):
        DataConfig(train={"a": {"path": "x", "wieght": 1}})


def test_the_preview_marks_borders_and_targets_and_keeps_text_as_text(recipe, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"text": "ab\\u001b[31m"}\n{"text": "cd"}\n')
    assert recipe(f"{TINY} --data.train a.jsonl --data.holdout 0 --preview 3") == 0
    assert "───\na⟦b\\x1b[31m<|endoftext|>⟧\n───\nc⟦d<|endoftext|>⟧" in capsys.readouterr().out
    assert not (tmp_path / "runs").exists()
