"""Records for an encoder-decoder, and what its export generates with."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.recipes.support import QUICK, read_lines, save_model, tokenizer, write_lines
from tests.support import prose, records
from toolkit import Engine, UsageError
from toolkit.data import Examples, Pairs, PairsConfig
from toolkit.data.config import SourceConfig
from toolkit.data.examples import fitting
from toolkit.data.examples.forms import Broken, Limit, Notes
from toolkit.tasks import Seq2Seq

BART = {
    **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("ffn_dim", 32), ("layers", 1))},
    **{"decoder_attention_heads": 4, "dropout": 0.0, "pad_token_id": 257, "decoder_start_token_id": 256},
    "forced_eos_token_id": None,
}
RUN = f"--model.name base --data.train rows.jsonl --data.validation rows.jsonl --eval.each_epoch false {QUICK}"
LEARN = f"{RUN} --max_steps 40 --optim.lr 0.01 --eval.metrics exact_match --output_dir run"


def prepared(rows, made=None, **settings):
    write_lines("rows.jsonl", rows)
    config = PairsConfig(train="rows.jsonl", holdout=0, **settings)
    return Examples(config).prepare(Pairs(made or tokenizer(), config))


def inputs_of(rows, **settings):
    return [tokenizer().decode(row["input_ids"]) for row in prepared(rows, **settings).train]


def letters(alphabet="abcdefghijklmnopqrstuvwxyz0123456789: ", unknown="[UNK]"):
    """Like BERT's, it has no end token."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *alphabet]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token=unknown))
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.decoder = decoders.Fuse()
    names = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)


def test_whatever_belongs_to_the_input_is_in_the_row(recipe):
    assert inputs_of([{"question": "Q", "Context": "C", "answer": "A"}], prefix="ask: ") == ["ask: Q\n\nC"]
    alpaca = {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["q", "a"]]}
    for settings in (
        {},
        {"prompt_column": "instruction"},
        {"prompt_column": "instruction", "completion_column": "output"},
    ):
        assert inputs_of([alpaca], **settings) == ["S\n\nq\n\na\n\nQ\n\nI"]
    assert inputs_of([{**alpaca, "history": '[["q", "a"]]', "input": None, "system": ""}]) == ["q\n\na\n\nQ"]
    assert inputs_of([{"input": "I", "output": "A"}]) == ["I"]
    assert inputs_of([{"context": "C", "q": "Q"}], prompt_column="Context", completion_column="q") == ["C"]


def test_a_marked_record_is_left_out_or_refused(recipe, said):
    marks = [{"label": False}, {"kto_tag": False}, {"weight": 0}, {"label": True}, {"label": 2}, {"images": []}]
    assert inputs_of([{"prompt": str(n), "completion": "A", **mark} for n, mark in enumerate(marks)]) == ["3", "4", "5"]
    assert "3 examples marked as bad or of weight 0" in said()
    for name, value in (
        ("images", ["a.png"]),
        ("weight", 0.5),
        ("label", 0),
        ("history", [[1, None]]),
        ("tools", [{"name": "f"}]),
    ):
        with pytest.raises(UsageError, match=f"rows.jsonl, line 1: .*{name}"):
            prepared([{"prompt": "Q", "completion": "A", name: value}])


def test_rows_of_ids_equal_their_texts_however_they_are_padded(recipe):
    made, texts = letters(), [{"source": "a b c d e", "target": "x y z"}, {"source": "f", "target": "g"}]
    for lengths in ({}, {"seq_len": 5, "target_len": 4}):
        expected = prepared(texts, made, **lengths)
        expected = expected.collate(list(expected.train))
        for side, pad, masked in (("right", -100, True), ("left", 0, False)):
            inputs = made([row["source"] for row in texts], padding=True, padding_side=side)
            labels = [ids + [pad] * (9 - len(ids)) for ids in made([row["target"] for row in texts])["input_ids"]]
            masks = inputs["attention_mask"] if masked else [None] * 2
            columns = zip(inputs["input_ids"], masks, labels, strict=True)
            data = prepared(
                [dict(zip(("input_ids", "attention_mask", "labels"), row, strict=True)) for row in columns],
                made,
                **lengths,
            )
            assert str(data.collate(list(data.train))) == str(expected)
    assert prepared([{"input_ids": [4], "labels": [-100, 5, 3]}], made).train[0]["labels"].tolist() == [-100, 5, 3]
    for row, message in (({"input_ids": [99]}, "the id 99"), ({"labels": [[1], [2, 3]]}, "not a flat list")):
        with pytest.raises(UsageError, match=message):
            prepared([{"input_ids": [4], "labels": [5], **row}], made)
    with pytest.raises(UsageError, match="prefix has no effect"):
        prepared([{"input_ids": [4], "labels": [5]}], made, prefix="x")


@pytest.mark.parametrize("unknown", ["[UNK]", None])
def test_what_the_tokenizer_cannot_spell_is_refused_unless_it_is_stray(recipe, said, unknown):
    braces = [{"source": f"gate {n}", "target": f"{{gate: {n}}}"} for n in range(4)]
    with pytest.raises(UsageError, match=r"4 of 4 examples .* \(such as '{' '}'\)"):
        prepared(braces, made := letters(unknown=unknown))
    prepared([braces[0], *({"source": "a", "target": str(n)} for n in range(99))], made)
    assert "1 of 100 examples have a target with characters that the tokenizer lacks" in said()
    made.add_tokens(["{", "}"])
    assert made.decode(prepared(braces, made).train[0]["labels"], skip_special_tokens=True) == "{gate: 0}"


def learnt(kind):
    model, trainer, split = {
        "bpe": (models.BPE(), trainers.BpeTrainer, pre_tokenizers.ByteLevel()),
        "wordpiece": (models.WordPiece(unk_token="[UNK]"), trainers.WordPieceTrainer, pre_tokenizers.Whitespace()),
    }[kind]
    backend = Tokenizer(model)
    backend.pre_tokenizer = split
    special = ["[UNK]", "[CLS]", "[SEP]"]
    backend.train_from_iterator(
        [prose(500), "a" * 64], trainer(vocab_size=70, special_tokens=special, show_progress=False)
    )
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
@pytest.mark.parametrize("trials", [12, pytest.param(400, marks=pytest.mark.soak)])
def test_a_long_text_gives_the_ids_of_the_whole(monkeypatch, kind, side, trials):
    monkeypatch.setattr(fitting, "_SHORT", 0), monkeypatch.setattr(fitting, "_MARGIN", 120)
    made, rng, config = learnt(kind), random.Random(0), SourceConfig(path="")
    made.truncation_side, fitter = side, fitting.Fitter(made)
    for seed in range(trials):
        sizes = rng.sample([1, 12, 40, 150, 400], k=rng.randint(1, 2))
        texts = [
            rng.choice(["", "a" * 501]) + prose(size, seed) + rng.choice(["", " " * 90, "a" * 333]) for size in sizes
        ]
        limit = Limit(rng.randint(8, 40), "the limit")
        expected = made(*texts, truncation=True, max_length=limit.tokens)
        assert fitter.inputs(texts, limit, config, Notes()) == expected, (seed, sizes)
        target = fitter.target(texts[0], limit, config)["input_ids"]
        assert target[: limit.tokens] == made(texts[0])["input_ids"][: limit.tokens]


def test_a_huge_row_is_not_tokenized_far_past_what_is_kept(recipe, monkeypatch):
    seen, encode = [], fitting.Fitter.encode

    def measured(fitter, config, **options):
        seen.append(sum(len(value) for value in options.values() if isinstance(value, str)))
        return encode(fitter, config, **options)

    monkeypatch.setattr(fitting.Fitter, "encode", measured), monkeypatch.setattr(fitting, "MOST_TOKENS", 2000)
    huge = {"source": "ab " * 10**6, "target": "cd " * 10**6}
    row = prepared([huge], seq_len=6, target_len=4).train[0]
    assert (bytes(row["input_ids"].tolist()), row["labels"].tolist()) == (b"ab ab ", [99, 100, 32, -100])
    with pytest.raises(UsageError, match=r"more than 2,000 tokens. Cut such rows with --data.seq_len"):
        prepared([huge])
    assert sum(seen) < 30_000
    monkeypatch.setattr(fitting, "_WIDEST", 5000)
    with pytest.raises(Broken, match="too long to tokenize whole"):
        fitting.Fitter(learnt("wordpiece")).inputs([" " * 10**6], Limit(9, ""), SourceConfig(path=""), Notes())


def bart(**generation):
    save_model("base", "bart", "Seq2SeqLM", **BART)
    settings = transformers.GenerationConfig.from_pretrained("base")
    settings.update(**generation), settings.save_pretrained("base")


def exported():
    return json.loads(Path("run/model/generation_config.json").read_text())


def test_settings_that_the_targets_contradict_are_dropped_and_the_others_kept(recipe, said):
    kept = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "max_length": 142}
    bart(**kept, min_length=56, no_repeat_ngram_size=1, forced_bos_token_id=0)
    write_lines("rows.jsonl", [{"source": letter, "target": letter * 2} for letter in "abcd"])
    assert recipe(f"{LEARN} --data.target_len 8", "seq2seq") == 0
    assert records("run")[-1]["eval/validation/exact_match"] == 1
    assert "min_length of 56 is dropped, since a target has only 3 tokens" in said()
    assert "early_stopping True, length_penalty 2.0, max_length 142, num_beams 4" in said()
    assert exported().items() >= kept.items()
    assert not exported().keys() & {"min_length", "max_new_tokens", "no_repeat_ngram_size", "forced_bos_token_id"}
    scoring = f"--model.name run/model --data.test rows.jsonl --eval.only --output_dir score {QUICK}"
    assert recipe(f"{scoring} --model.overrides.min_length 6 --model.overrides.max_length 6", "seq2seq") == 0
    assert {len(row["prediction"]) for row in read_lines(next(Path("score/predictions").iterdir()))} == {5}


@pytest.mark.parametrize(("own", "expected"), [({}, 129), ({"max_length": 20}, 129), ({"max_new_tokens": 40}, None)])
def test_an_export_has_room_for_its_targets(recipe, own, expected):
    bart(**own)
    write_lines("rows.jsonl", [{"source": "a", "target": "b" * 30}])
    flags = "--model.name base --data.train rows.jsonl --data.holdout 0 --data.target_len 32 --generate.beams 2"
    assert recipe(f"{flags} {QUICK} --output_dir run", "seq2seq") == 0
    assert (exported().get("max_length"), exported().get("max_new_tokens")) == (expected, own.get("max_new_tokens"))
    assert exported()["num_beams"] == 2


def test_special_tokens_in_the_targets_are_in_the_predictions_too(recipe):
    save_model("base", "t5", "Seq2SeqLM")
    targets = ["<|im_end|>a", "b<|im_end|>"]
    write_lines("rows.jsonl", [{"source": str(n), "target": text} for n, text in enumerate(targets)])
    assert recipe(f"{LEARN} --data.special_tokens --data.target_len 9", "seq2seq") == 0
    written = read_lines("run/predictions/validation-step-00000040.jsonl")
    assert [row["prediction"] for row in written] == [row["reference"] for row in written] == targets


@pytest.mark.parametrize("named", [{"eos_token_id": 3, "decoder_start_token_id": 2, "pad_token_id": 0}, {}])
def test_two_berts_learn_to_stop_at_their_separator(recipe, named):
    sizes = {"vocab_size": 42, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    parts = [transformers.BertConfig(**sizes, max_position_embeddings=limit) for limit in (40, 12)]
    torch.manual_seed(0)
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts, **named)
    transformers.EncoderDecoderModel(config).save_pretrained("base"), letters().save_pretrained("base")
    write_lines("rows.jsonl", [{"source": "a" * 30, "target": "xy"}, {"source": "b", "target": "z"}])
    assert recipe(f"{LEARN} --optim.lr 0.005", "seq2seq") == 0
    assert records("run")[-1]["eval/validation/exact_match"] == 1
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("run/model")
    assert letters().decode(model.generate(**letters()("b", return_tensors="pt"))[0]) == "[CLS][CLS]z[SEP]"


def test_a_blank_row_counts_for_nothing(recipe):
    model, form = save_model("base", "t5", "Seq2SeqLM"), Pairs(tokenizer(), PairsConfig())
    row, task = prepared([{"source": "a", "target": "b"}]).train[0], Seq2Seq(tokenizer(), 2)
    task.setup(Engine(model, torch.optim.SGD(model.parameters())))
    assert str(form.collate([form.blank_row(), row])) == str(form.collate([row]))
    blank = form.collate([form.blank_row()])
    assert task.weight(blank) == task.loss(model.train(), task.to_device(blank, model.device))[0] == 0
