"""Token ids give the documents and targets that their writers meant, prepared and streamed alike."""

import gzip
import json
import random
import struct
from pathlib import Path

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.recipes.support import write_lines
from toolkit import UsageError
from toolkit.data import Corpus, DataConfig
from toolkit.data.readers import token_files
from toolkit.data.text import encoder, stream, tokens

BOS, EOS, PAD, SPARE = 1, 2, 3, 4
_RNG = random.Random(0)
TEXTS = [[_RNG.randrange(5, 300) for _ in range(_RNG.randrange(2, 20))] for _ in range(60)]
ENDED = [[*text, EOS] for text in TEXTS]


def tokenizer(**special):
    words = ["!", "<s>", "</s>", "<pad>", "<spare>", *(f"w{n}" for n in range(5, 300))]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "!"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": ["<spare>"], **special}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


TOKENIZER = tokenizer(pad_token="<pad>")


@pytest.fixture(autouse=True)
def _small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(token_files, "BLOCK", 50)
    for module in (stream, tokens):
        monkeypatch.setattr(module, "batched", lambda parts: encoder.batched(parts, 150))


def prepare(path, tokenizer=TOKENIZER, **settings):
    settings = {"holdout": 0, "seq_len": 4096, "cache_dir": "cache", **settings}
    return Corpus(DataConfig(train=path, **settings)).prepare(tokenizer, shuffle=False)


def lessons(rows):
    """Each target with all that the model has read of its document before it."""
    found, seen = [], []
    for row in rows:
        for token, target, position in zip(*(row[key].tolist() for key in ("input_ids", "targets", "position_ids"))):  # noqa: B905
            seen = [*seen, token] if position else [token]
            found += [(seen, target)] * (target != -100)
    return found


def expected(wanted, labels=None):
    pairs = zip(wanted, labels or wanted, strict=True)
    return [(ids[:at], ids[at]) for ids, own in pairs for at in range(1, len(ids)) if own[at] != -100]


def check(path, wanted, labels=None, **settings):
    """As prepared, streamed and scored, and with a part held out."""
    right = expected(wanted, labels)
    for streaming in (False, True):
        assert lessons(prepare(path, streaming=streaming, **settings).train) == right
        data = prepare(path, streaming=streaming, holdout=0.2, **settings)
        held, trained = lessons(data.evals["validation"]), lessons(data.train)
        assert held and (held + trained if streaming else trained + held) == right
    assert lessons(prepare(path, validation=path, **settings).evals["validation"]) == right


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<256i", magic, version, len(ids), *[0] * 253) + np.array(ids, dtype).tobytes()


def megatron(prefix, wanted, dtype="<u2", code=8, sentences=1):
    sequences = [piece for ids in wanted for piece in np.array_split(np.array(ids, dtype), sentences)]
    Path(f"{prefix}.bin").write_bytes(b"".join(piece.tobytes() for piece in sequences))
    places, borders = np.cumsum([0, *(piece.nbytes for piece in sequences)]), range(0, len(sequences) + 1, sentences)
    layout = f"<9sQBQQ{len(sequences)}i{len(sequences)}q{len(borders)}q"
    numbers = len(sequences), len(borders), *map(len, sequences), *places[:-1], *borders
    Path(f"{prefix}.idx").write_bytes(struct.pack(layout, b"MMIDIDX\0\0", 1, code, *numbers))


def test_llm_c_shards():
    Path("gpt2.bin").write_bytes(llm_c([each for text in TEXTS for each in (EOS, *text)]))
    check("gpt2.bin", [*ENDED[:-1], TEXTS[-1]])
    opened = [[BOS, *text] for text in TEXTS]
    Path("llama.bin.gz").write_bytes(gzip.compress(llm_c(np.concatenate(opened), 20240801, 7, "<u4")))
    check("llama.bin.gz", opened)


@pytest.mark.parametrize(("dtype", "code", "sentences"), [("<u2", 8, 1), ("<i4", 4, 2)])
def test_megatrons_index_gives_the_documents_and_the_type(dtype, code, sentences):
    megatron("corpus", TEXTS, dtype, code, sentences)
    check("corpus.bin", TEXTS)


def test_megatrons_pair_under_each_of_its_names(said):
    Path("d").mkdir()
    megatron("d/corpus", TEXTS)
    for path in ("d", "d/corpus", "d/corpus.*", ["d/corpus.bin", "d/corpus.idx"]):
        assert "60 documents" in prepare(path).train.parts[0].summary()
    assert "ignored" not in said()
    megatron("d/corpus", [np.concatenate(TEXTS)])  # The same ids must not be taken from the cache.
    assert "1 document," in prepare("d").train.parts[0].summary()


def test_dolma_shards():
    Path("d").mkdir()
    np.concatenate(ENDED).astype("<u4").tofile("d/part-0-00000.npy")
    with pytest.raises(UsageError, match=r"no NumPy header.*--data\.token_dtype"):
        prepare("d")
    check("d", ENDED, token_dtype="uint32")
    np.concatenate(TEXTS).astype("<u4").tofile("d/part-0-00000.npy")
    ends = np.cumsum([len(text) for text in TEXTS])
    index = "".join(f"{end - len(text)},{end},id,s3://a/b.gz,7\r\n" for text, end in zip(TEXTS, ends, strict=True))
    Path("d/part-0-00000.csv.gz").write_bytes(gzip.compress(index.encode()))
    check("d", TEXTS)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("a.bin", lambda data: data[:-2], "cut short"),
        ("a.bin", lambda data: data + data, "goes on after"),
        ("a.bin", lambda data: llm_c([5, 6], magic=20240522), "not of training tokens"),
        ("m.bin", lambda data: data[:-2], "cut short"),
        ("m.bin", lambda data: data + data, "goes on after"),
        ("m.idx", lambda data: data[:-8], "not a whole index"),
        ("m.idx", lambda data: data[:17] + b"\x04" + data[18:], "not a whole index|has the id"),
        ("m.idx", lambda data: b"TNTIDX\0\0" + data[8:], "not a whole index"),
    ],
)
def test_a_shard_that_disagrees_with_its_header_or_index_is_refused(name, change, message):
    Path("a.bin").write_bytes(llm_c(TEXTS[0]))
    megatron("m", TEXTS)
    Path(name).write_bytes(change(Path(name).read_bytes()))
    with pytest.raises(UsageError, match=message):
        prepare(name.replace(".idx", ".bin"))


@pytest.mark.parametrize("filler", [PAD, EOS, 0, SPARE, -100])
@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_is_neither_read_nor_trained_on(filler, side):
    wanted = [[BOS, *ids] for ids in ENDED]
    gaps = [[filler] * (23 - len(ids)) for ids in wanted]
    rows = [ids + gap if side == "right" else gap + ids for ids, gap in zip(wanted, gaps, strict=True)]
    np.save("a.npy", np.array(rows))
    write_lines("a.jsonl", [{"input_ids": row} for row in rows])
    for name in ("a.npy", "a.jsonl"):
        check(name, wanted)


def test_a_word_of_id_0_is_no_padding_and_labels_that_copy_the_ids_make_none_a_target(said):
    words = [[7, 8, 0, 0], [0, 0, 9, 7], [9, 7, 0]]
    write_lines("words.jsonl", [{"input_ids": row} for row in words])
    check("words.jsonl", words)
    write_lines("copied.jsonl", [{key: [*ids, PAD, PAD] for key in ("input_ids", "labels")} for ids in ENDED])
    check("copied.jsonl", ENDED)
    assert f"skipped {2 * len(ENDED)} padding tokens" in said()


def test_a_matrix_of_packed_text_loses_nothing():
    rows = np.concatenate(ENDED)[:600].reshape(-1, 20).copy()
    rows[::3, -1], rows[::3, -2], rows[1, -2:] = 0, 7, 9  # 0 is a word here, and a word may stand twice.
    np.save("a.npy", rows)
    assert lessons(prepare("a.npy").train) == expected(rows.tolist())


def test_labels_say_which_ids_are_targets(said):
    rng = random.Random(1)
    labels = [[each if number < 20 or rng.random() < 0.6 else -100 for each in ids] for number, ids in enumerate(ENDED)]
    labels[30] = [-100] * len(labels[30])
    rows = [{"input_ids": ids, "labels": own} for ids, own in zip(ENDED, labels, strict=True)]
    write_lines("a.jsonl", rows)
    padded = [{"input_ids": [7, *ids, 7], "labels": [7, *own, 7]} for ids, own in zip(ENDED, labels, strict=True)]
    write_lines("masked.jsonl", [row | {"attention_mask": [0, *[1] * (len(row["labels"]) - 2), 0]} for row in padded])
    write_lines("shifted.jsonl", [row | {"labels": [*row["labels"][1:], -100]} for row in rows])
    for name in ("a.jsonl", "masked.jsonl", "shifted.jsonl"):
        check(name, ENDED, labels)
    assert "with no target" in said()
    for streaming in (False, True):  # In short rows a document's context is cut, and its targets are the same.
        found = lessons(prepare("a.jsonl", seq_len=3, streaming=streaming).train)
        assert [(seen[-1], target) for seen, target in found] == [(a[-1], b) for a, b in expected(ENDED, labels)]
    for wrong in ({"labels": [5]}, {"labels": [5, 7, 6]}, {"attention_mask": [1, 1]}):
        write_lines("wrong.jsonl", [{"input_ids": [5, 6, 7], **wrong}])
        with pytest.raises(UsageError, match=f"line 1: its {next(iter(wrong))}"):
            prepare("wrong.jsonl")


def test_text_that_spells_its_bos_has_one():
    spelt = [" ".join(f"w{each}" for each in text) for text in TEXTS]
    Path("a.json").write_text(json.dumps(["<s>" * (number % 3) + text for number, text in enumerate(spelt)]))
    check("a.json", [[BOS, *ids] for ids in ENDED], special_tokens=True)


@pytest.mark.parametrize("name", ["a.bin", "m.bin", "a.npy"])
def test_a_stream_of_ids_resumes_at_any_row(name):
    Path("a.bin").write_bytes(llm_c(np.concatenate(ENDED)))
    megatron("m", TEXTS)
    np.save("a.npy", np.array([ids + [PAD] * (21 - len(ids)) for ids in ENDED]))
    first, second = (prepare(name, streaming=True, seq_len=32, holdout=0.1).train for _ in range(2))
    steps = [(lessons([row]), first.state_dict()) for row in first]
    for number, (_, state) in enumerate(steps, 1):
        second.load_state_dict(state)
        assert [lessons([row]) for row in second] == [own for own, _ in steps[number:]]
