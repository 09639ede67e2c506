"""Nothing that is held out or scored was trained on, by the model or by its tokenizer."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest

from tests.recipes.support import QUICK, read_lines, save_model, tokenizer, write_lines
from tests.support import TINY, contents, final_weights, prose, records
from toolkit import TrainConfig, Trainer, UsageError
from toolkit.data import Corpus, DataConfig, Examples, Labelled, LabelledConfig, holdout
from toolkit.models import ModelConfig, load_model, load_tokenizer
from toolkit.tasks import CausalLM

BYTES = load_tokenizer(ModelConfig(tokenizer="bytes"))
BPE = f"{TINY} --model.tokenizer bpe --model.overrides.vocab_size 300 --max_steps 3"
CLASSIFY = f"--model.name base --data.train rows.jsonl --output_dir run --batch_size 100 {QUICK}"


def sentences(numbers):
    return [f"This is sentence number {number:05d} of a longer text" for number in numbers]


def texts_of(rows):
    """The whole documents in rows of bytes."""
    ids = np.concatenate([[rows[0]["input_ids"][0]], *(row["targets"] for row in rows)])
    return re.findall(r"number (\d{5})", bytes(ids[(ids >= 0) & (ids < 256)].tolist()).decode())


@pytest.mark.parametrize("block", [1000, 2**18])
def test_the_default_holdout_equals_the_same_split_as_two_files(recipe, said, monkeypatch, block):
    monkeypatch.setattr("toolkit.data.readers.plain_text.BLOCK", block)
    text = prose(3000 + block % 7) + " zqxj" * 200
    Path("all.txt").write_text(text)
    assert recipe(f"{BPE} --data.train all.txt --output_dir one") == 0
    cut = int(re.search(r"all after the first ([\d,]+) characters", said())[1].replace(",", ""))
    assert cut == len(text) - round(len(text) * 0.05)
    Path("a.txt").write_text(text[:cut]), Path("b.txt").write_text(text[cut:])
    assert recipe(f"{BPE} --data.train a.txt --data.validation b.txt --output_dir two") == 0
    assert Path("one/model/tokenizer.json").read_text() == Path("two/model/tokenizer.json").read_text()
    assert final_weights("one").equal(final_weights("two"))
    scores = [{key: value for key, value in records(run)[-1].items() if "eval/" in key} for run in ("one", "two")]
    assert scores[0] == scores[1] and len(scores[0]) == 4


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("documents", ["file", "line"])
def test_the_tokenizer_learns_nothing_from_held_out_text(tmp_path, streaming, documents):
    odd = "".join(f"zqxj zqxj zqxj {number}\n" for number in range(20))
    (tmp_path / "a.txt").write_text(odd + prose(3000) if streaming else prose(3000) + "\n" + odd)

    def learnt(holdout):
        corpus = Corpus(DataConfig(train=tmp_path / "a.txt", streaming=streaming, documents=documents, holdout=holdout))
        made = load_tokenizer(ModelConfig(overrides={"vocab_size": 330}), corpus)
        return made, corpus.prepare(made)

    made, data = learnt(None)
    held = "".join(made.decode(row["input_ids"]) for row in data.evals["validation"])
    assert "zqxj" in held and not [token for token in made.get_vocab() if "zq" in token]
    assert [token for token in learnt(0)[0].get_vocab() if "zq" in token]


@pytest.mark.parametrize("form", ["text", "streamed", "input_ids", "flat", "two sources", "two streams"])
def test_copies_of_a_document_fall_on_one_side(tmp_path, form):
    texts = sentences([*range(60), *range(60)])
    path, ids = tmp_path / "a.jsonl", [[*text.encode(), 256] for text in texts]
    write_lines(path, [{"input_ids": each} for each in ids] if form == "input_ids" else [{"text": t} for t in texts])
    if form == "flat":
        np.save(path := tmp_path / "a.npy", np.concatenate(ids))
    train = path
    if form.startswith("two"):
        write_lines(tmp_path / "b.jsonl", [{"text": text} for text in texts[::-1]])
        train = {"a": path, "b": tmp_path / "b.jsonl"}
    data = Corpus(DataConfig(train=train, streaming="stream" in form, seq_len=9999)).prepare(BYTES, shuffle=False)
    trained, held = set(texts_of(list(data.train))), {n for rows in data.evals.values() for n in texts_of(list(rows))}
    assert held and not held & trained and len(held | trained) == 60


def test_a_corpus_that_repeats_itself_keeps_most_of_its_documents(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"text": text} for text in sentences(range(40))] * 30)
    data = Corpus(DataConfig(train=tmp_path / "a.jsonl", seq_len=9999)).prepare(BYTES)
    assert len(set(texts_of(list(data.train)))) == 37 and len(texts_of(list(data.evals["validation"]))) == 3
    assert "87 more that repeat them" in data.evals["validation"].summary()


def test_sentences_that_repeat_inside_a_document_are_refused_or_counted(tmp_path):
    (path := tmp_path / "a.txt").write_text("\n".join(sentences(range(400)) * 5))
    with pytest.raises(UsageError, match="repeats itself.*--data.documents"):
        Corpus(DataConfig(train=path)).prepare(BYTES)
    assert Corpus(DataConfig(train=path, documents="line")).prepare(BYTES).evals
    (tmp_path / "b.txt").write_text("\n".join(sentences(range(300, 700))))
    sets = Corpus(DataConfig(train=path, validation=tmp_path / "b.txt")).prepare(BYTES).evals
    assert "25% of its sentences are trained on" in sets["validation"].summary()


def test_copies_of_an_example_fall_on_one_side_and_shared_ones_are_counted(tmp_path, said):
    rng = random.Random(0)
    for trial in range(25):
        texts = [rng.choice([str.upper, str.lower])(f"row {rng.randrange(40)}") for _ in range(rng.randint(30, 120))]
        for name, own in (("a", texts[:20]), ("b", texts[20:])):
            write_lines(tmp_path / f"{name}.jsonl", [{"text": t, "label": n % 2} for n, t in enumerate(own)])
        sources = {name: tmp_path / f"{name}.jsonl" for name in "ab"}
        config = LabelledConfig(train=sources, holdout=[None, 0.2][trial % 2])
        data = Examples(config).prepare(Labelled(tokenizer(), config))
        trained, held = (
            [bytes(row["input_ids"].tolist()).lower() for rows in sets for row in rows]
            for sets in ([data.train], data.evals.values())
        )
        assert held and not set(held) & set(trained) and len(held) + len(trained) == len(texts)

    write_lines(tmp_path / "a.jsonl", [{"text": f"row {n}", "label": n % 2} for n in range(9)])
    write_lines(tmp_path / "b.jsonl", [{"text": f"row {n}", "label": n % 2} for n in range(7, 12)])
    config = LabelledConfig(train=sources["a"], validation=sources["a"], test=sources["b"])
    sets = Examples(config).prepare(Labelled(tokenizer(), config)).evals
    assert "2 of 5 examples are in the training data too" in said() and "2 of them trained on" in sets["test"].summary()
    assert "only checks overfitting" in sets["validation"].summary()
    sets = Corpus(DataConfig(train=sources["a"], validation=sources["a"], test=sources["b"])).prepare(BYTES).evals
    assert (
        "2 of them trained on" in sets["test"].summary() and "only checks overfitting" in sets["validation"].summary()
    )


@pytest.mark.parametrize("remembered", [2**17, 150])
def test_examples_that_were_trained_on_are_never_held_out_later(recipe, monkeypatch, capsys, remembered):
    monkeypatch.setattr(holdout, "SAMPLE", remembered)
    save_model("base", "bert", "")
    trained, seen = set(), []
    prepare = Examples.prepare
    monkeypatch.setattr(Examples, "prepare", lambda *given: seen.append(prepare(*given)) or seen[-1])

    def launch(step, numbers, more=""):
        write_lines("rows.jsonl", [{"text": f"row {n}", "label": n % 2} for n in numbers])
        seen.clear()
        status = recipe(f"{CLASSIFY} --max_steps {step} --checkpoint.restart_data {more}", "classify")
        if status == 0:
            held = {row["input_ids"].tobytes() for row in seen[0].evals.get("validation", ())}
            assert not held & trained and (held or more)
            trained.update(row["input_ids"].tobytes() for row in seen[0].train)
        return status

    stages = [range(400), range(1, 400), range(800, 0, -1), range(2000, 2400)]
    assert [launch(step, numbers) for step, numbers in enumerate(stages, 1)] == [0] * 4
    assert launch(5, range(2000, 2400), "--data.holdout 0") == 0
    before = contents("run")
    assert launch(6, range(2000, 2400), "--data.holdout 0.1") == 2 and contents("run") == before
    assert "trained on the part of rows.jsonl" in capsys.readouterr().err


@pytest.mark.parametrize("documents", ["file", "line"])
def test_text_that_was_trained_on_is_never_held_out_later(recipe, monkeypatch, documents):
    trained, prepared, prepare = set(), [], Corpus.prepare
    monkeypatch.setattr(Corpus, "prepare", lambda *given: prepared.append(prepare(*given)) or prepared[-1])

    def launch(step, numbers):
        Path("a.txt").write_text("\n".join(sentences(numbers)))
        flags = f"--data.train a.txt --data.documents {documents} --max_steps {step} --checkpoint.restart_data"
        status = recipe(f"{TINY} {flags} --output_dir run")
        if status == 0:
            held = set(texts_of(list(prepared[-1].evals["validation"])))
            assert held and not held & trained
            trained.update(texts_of(list(prepared[-1].train)))
        return status

    stages = [range(400), range(1, 400), range(1, 600), range(2000, 2400)]
    assert [launch(step, numbers) for step, numbers in enumerate(stages, 1)] == [0] * 4
    assert launch(5, range(2000, 2300)) == 2


def test_data_that_python_prepared_is_checked_too(tmp_path):
    def run(step, numbers):
        (tmp_path / "a.txt").write_text("\n".join(sentences(numbers)))
        data = Corpus(DataConfig(train=tmp_path / "a.txt", seq_len=16)).prepare(BYTES)
        settings = {"max_steps": step, "output_dir": tmp_path / "run", "checkpoint.restart_data": True}
        model = load_model(ModelConfig(overrides={"hidden_size": 16}), BYTES)
        options = {"collate": data.collate, "evals": data.evals}
        Trainer(model, CausalLM(), data.train, TrainConfig.from_dict(settings), **options).fit()

    run(1, range(400)), run(2, range(1000, 1400))
    with pytest.raises(UsageError, match="were trained on the part"):
        run(3, range(300))


def test_a_changed_stream_cannot_hold_out_what_it_may_have_trained_on(recipe, capsys):
    flags = f"{TINY} --data.train prose.txt --data.streaming --output_dir run --checkpoint.restart_data"
    assert recipe(f"{flags} --max_steps 1") == recipe(f"{flags} --max_steps 2 --seed 1") == 0
    branch = "--checkpoint.resume run/checkpoints/step-00000002 --checkpoint.weights_only"
    assert recipe(f"{TINY} --data.train prose.txt {branch}") == 2
    Path("prose.txt").write_text(prose(3000)[2000:])
    assert recipe(f"{flags} --max_steps 3") == 2 and "may have been trained on" in capsys.readouterr().err
    assert recipe(f"{flags} --max_steps 3 --data.holdout 0") == 0


def test_scoring_a_training_file_says_that_it_scores_a_part(recipe, said):
    save_model("base", "bert", "")
    write_lines("rows.jsonl", [{"text": f"row {n}", "label": n % 2} for n in range(200)])
    assert recipe(f"{CLASSIFY} --eval.only", "classify") == 0
    assert "Only the held-out part" in said() and "--data.test" in said()
    assert recipe("--model.name base --data.test rows.jsonl --eval.only --output_dir run", "classify") == 0
    assert len(read_lines("run/predictions/test-step-00000000.jsonl")) == 200
    assert json.loads(Path("run/metrics.jsonl").read_text()).keys() >= {"eval/test/accuracy"}
