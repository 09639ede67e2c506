import shutil
from pathlib import Path

import peft
import pytest
import sacrebleu
import torch
import torch.nn.functional as F
import transformers
from rouge_score.rouge_scorer import RougeScorer

from tests.recipes.support import QUICK, read_lines, save_model, write_lines
from tests.support import ROOT, final_weights, finish, flat, records, start_launcher
from toolkit.checkpoint.saved import Saved

ANSWERS = {"red?": "rose", "blue?": "the sea", "green?": "grass", "a very long question?": "no"}
WORDS = ["a cat", "dogs ran", "the sun", "it is up", "we go on it", "an owl", "red fox"]
CHATS = (
    "--model.name base --data.train chats.jsonl --data.validation chats.jsonl "
    f"--eval.each_epoch false --batch_size 4 {QUICK}"
)


@pytest.fixture
def chats(recipe):
    write_lines("chats.jsonl", [{"prompt": question, "completion": answer} for question, answer in ANSWERS.items()])
    return save_model("base", noise=0.05)


def answer_loss(model, tokenizer):
    """The mean loss of the answers, each conversation alone."""
    losses = []
    for question, answer in ANSWERS.items():
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)[
            "input_ids"
        ]
        ids = torch.tensor(prompt + tokenizer(answer + "<|im_end|>")["input_ids"])
        losses.append(
            F.cross_entropy(model(ids[None]).logits[0, len(prompt) - 1 : -1], ids[len(prompt) :], reduction="none")
        )
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize("name", ["finetune", "seq2seq", "classify", "distill"])
def test_a_recipe_says_what_it_needs_and_its_preset_parses(recipe, capsys, name):
    assert recipe("", name) == 2 and "For example:" in capsys.readouterr().err
    assert recipe(["--config", ROOT / f"recipes/configs/{name}.yaml"], name) == 2
    assert "This recipe needs --data.train" in capsys.readouterr().err


def test_a_tiny_model_overfits_and_stops_at_the_right_token(recipe, chats):
    assert recipe(f"{CHATS} --max_steps 120 --optim.lr 0.01 --log.every 1 --output_dir run", "finetune") == 0
    model, tokenizer = (
        auto.from_pretrained("run/model") for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    assert records("run")[0]["train/loss"] == pytest.approx(answer_loss(chats, tokenizer), rel=1e-5)
    for question, answer in ANSWERS.items():
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        said = model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(said) == f"{answer}<|im_end|>"


def test_lora_keeps_small_checkpoints_and_exports_both_ways(recipe, chats, capsys):
    flags = f"{CHATS} --max_steps 6 --lora.rank 2 --optim.lr 0.03"
    assert recipe(f"{flags} --output_dir merged", "finetune") == 0
    for _ in range(2):
        assert recipe(f"{flags} --lora.export adapter --stop_after 3 --output_dir adapter", "finetune") == 0
    assert torch.equal(final_weights("merged"), final_weights("adapter"))
    assert all("lora_" in name for name in Saved(Path("merged/checkpoints/step-00000006")).weights.names())
    tokenizer, expected = (
        transformers.AutoTokenizer.from_pretrained("adapter/model"),
        records("merged")[-1]["eval/validation/loss"],
    )
    assert expected < answer_loss(chats, tokenizer) - 0.1
    for model in (
        transformers.AutoModelForCausalLM.from_pretrained("merged/model"),
        peft.AutoPeftModelForCausalLM.from_pretrained("adapter/model"),
    ):
        assert answer_loss(model, tokenizer) == pytest.approx(expected, rel=1e-4)
    assert 258 in transformers.GenerationConfig.from_pretrained("merged/model").eos_token_id

    save_model("base", seed=1)
    assert (
        recipe(f"{flags} --max_steps 9 --output_dir merged", "finetune") == 2
        and "another model" in capsys.readouterr().err
    )


@pytest.mark.matrix
def test_lora_in_bf16_under_fsdp_resumes_in_one_process(recipe, chats, tmp_path):
    chats.lm_head.weight.data[250:] = chats.lm_head.weight.data[258].clone()  # So the turn's end gets a trained row.
    chats.save_pretrained("base")
    flags = f"{CHATS} --max_steps 4 --lora.rank 2 --optim.lr 0.01 --precision bf16"
    finish(
        start_launcher(
            "cpu_fsdp",
            ROOT / "recipes/finetune.py",
            *flags.split(),
            "--stop_after",
            2,
            "--output_dir",
            "mixed",
            cwd=tmp_path,
        )
    )
    assert recipe(f"{flags} --output_dir mixed", "finetune") == recipe(f"{flags} --output_dir alone", "finetune") == 0
    assert records("mixed")[-1]["eval/validation/loss"] == pytest.approx(
        records("alone")[-1]["eval/validation/loss"], rel=0.01
    )
    assert flat(transformers.AutoModelForCausalLM.from_pretrained("mixed/model")).dtype == torch.float32


SCRIPT = """
import datasets
import evaluate
class Shorter(evaluate.Metric):
    def _info(self):
        features = datasets.Features({"predictions": datasets.Value("string"), "references": datasets.Value("string")})
        return evaluate.MetricInfo(description="", citation="", features=features)
    def _compute(self, predictions, references):
        return {"letters": sum(map(len, predictions))}
"""


@pytest.mark.matrix
def test_seq2seq_scores_equal_the_scorers_on_one_and_two_ranks(recipe, tmp_path):
    model = save_model("base", "t5", "Seq2SeqLM")
    write_lines("pairs.jsonl", [{"translation": {"de": word.upper(), "en": f"{word} was here"}} for word in WORDS])
    Path("shorter.py").write_text(SCRIPT)
    flags = (
        "--data.validation pairs.jsonl --data.prompt_column translation.de "
        f"--data.completion_column translation.en --data.prefix x: --data.target_len 24 {QUICK}"
    )
    assert (
        recipe(
            f"{flags} --model.name base --data.train pairs.jsonl --data.test pairs.jsonl --batch_size 7 "
            "--max_steps 60 --optim.lr 0.01 --eval.each_epoch false --eval.every 20 "
            "--eval.metrics rouge bleu shorter.py --log.every 1 --output_dir run",
            "seq2seq",
        )
        == 0
    )
    log, tokenizer = records("run"), transformers.AutoTokenizer.from_pretrained("base")
    inputs = tokenizer([f"x:{word.upper()}" for word in WORDS], padding=True, return_tensors="pt")
    labels = tokenizer([f"{word} was here<|endoftext|>" for word in WORDS], padding=True, return_tensors="pt")
    assert log[0]["train/loss"] == pytest.approx(
        model(**inputs, labels=labels["input_ids"].masked_fill(labels["attention_mask"] == 0, -100)).loss.item(),
        rel=1e-5,
    )

    best = max(
        (each for each in log if "eval/validation/rougeL" in each),
        key=lambda each: (each["eval/validation/rougeL"], -each["eval/validation/loss"]),
    )
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained("run/model")
    texts = [text.strip() for text in tokenizer.batch_decode(exported.generate(**inputs), skip_special_tokens=True)]
    references, scorer = [f"{word} was here" for word in WORDS], RougeScorer(["rougeL"], use_stemmer=True)
    expected = {
        "rougeL": sum(scorer.score(a, b)["rougeL"].fmeasure for a, b in zip(references, texts, strict=True)) / 7,
        "bleu": sacrebleu.corpus_bleu(texts, [references]).score,
    }
    written = read_lines(f"run/predictions/test-step-{best['step']:08d}.jsonl")
    assert [(row["prediction"], row["reference"]) for row in written] == list(zip(texts, references, strict=True))
    assert expected["rougeL"] > 0.2 and log[-1]["eval/test/letters"] == sum(map(len, texts))

    # As in Flan-T5, the head is a weight of its own although the config ties it, and only one rank loads it.
    exported.lm_head.weight = torch.nn.Parameter(exported.lm_head.weight * 1.00001)
    exported.save_pretrained("run/model")
    scoring = f"{flags} --model.name run/model --eval.only --eval.metrics rouge,bleu --output_dir two"
    scoring += " --eval.micro_batch_size 2"
    finish(start_launcher("cpu_fsdp", ROOT / "recipes/seq2seq.py", *scoring.split(), cwd=tmp_path))
    for found, name in ((best, "validation"), (log[-1], "test"), (records("two")[0], "validation")):
        assert {key: found[f"eval/{name}/{key}"] for key in expected} == pytest.approx(expected)


def test_a_wrong_metric_is_refused_before_training(recipe, capsys):
    save_model("base", "t5", "Seq2SeqLM")
    write_lines("pairs.jsonl", [{"source": word, "target": word} for word in WORDS])
    for name, message in (
        ("rogue", "Did you mean rouge?"),
        ("f1", "cannot score generated texts"),
        ("none.py", "does not exist"),
    ):
        assert recipe(f"--model.name base --data.train pairs.jsonl --eval.metrics {name}", "seq2seq") == 2
        assert message in capsys.readouterr().err and not Path("runs").exists()


@pytest.mark.matrix
def test_classification_keeps_its_labels_and_scores_alike_on_two_ranks(recipe, tmp_path, capsys):
    save_model("base", "bert", "")
    rows = [
        (letter * size, label) for size in range(2, 9) for letter, label in (("a", "Good"), ("b", "bad"), ("c", "odd"))
    ]
    Path("train.csv").write_text(
        "Text;Label\n" + "".join(f"{text};{label}\n" for text, label in [*rows, ("aa", " good")])
    )
    Path("held.tsv").write_text("aaa\tgood\nbbb\tbad\nbbbb\tgood\nccc\todd\naaaa\tgood\n")
    Path("held.yaml").write_text("data:\n  validation: {path: held.tsv, columns: [text, label]}\n")
    flags = f"--config held.yaml --eval.each_epoch false {QUICK}"
    assert (
        recipe(
            f"{flags} --model.name base --data.train train.csv --max_steps 40 --optim.lr 0.003 --output_dir run",
            "classify",
        )
        == 0
    )
    classifier = transformers.pipeline("text-classification", "run/model")
    assert [each["label"] for each in classifier(["aaa", "bbb", "ccc"])] == ["Good", "bad", "odd"]
    finish(
        start_launcher(
            "cpu_ddp",
            ROOT / "recipes/classify.py",
            *f"{flags} --model.name run/model --eval.only --eval.micro_batch_size 2 --output_dir two".split(),
            cwd=tmp_path,
        )
    )
    for run in ("run", "two"):  # One good text is taken for bad: F1 is 2/3 for bad, 4/5 for good and 1 for odd.
        assert [records(run)[-1][f"eval/validation/{key}"] for key in ("accuracy", "f1")] == pytest.approx(
            [0.8, (2 / 3 + 0.8 + 1) / 3]
        )
    assert read_lines("run/predictions/validation-step-00000040.jsonl")[2] == {"prediction": "bad", "reference": "Good"}

    save_model("headed", "bert", "SequenceClassification", id2label={0: "odd", 1: "GOOD", 2: "bad"})
    write_lines(
        "pairs.jsonl", [{"premise": f"{label}", "hypothesis": "b", "label": label} for label in ("bad", 1, "good", 0.0)]
    )
    assert recipe(f"{QUICK} --model.name headed --data.train pairs.jsonl --output_dir kept", "classify") == 0
    assert transformers.AutoConfig.from_pretrained("kept/model").id2label == {0: "odd", 1: "GOOD", 2: "bad"}
    assert "odd (1), GOOD (2), bad (1)" in capsys.readouterr().out
    write_lines("other.jsonl", [{"text": "a" * n, "label": label} for n, label in enumerate((10, 2, 2), 1)])
    assert (
        recipe(f"{QUICK} --model.name headed --data.train other.jsonl", "classify") == 2
        and "--data.labels" in capsys.readouterr().err
    )
    for model, more in (("base", ""), ("headed", "--data.labels 2,10")):
        shutil.rmtree("numbers", ignore_errors=True)
        assert (
            recipe(f"{QUICK} --model.name {model} --data.train other.jsonl {more} --output_dir numbers", "classify")
            == 0
        )
        assert transformers.AutoConfig.from_pretrained("numbers/model").id2label == {0: "2", 1: "10"}


def test_a_data_sets_class_names_decide_over_its_numbers(recipe, capsys):
    import datasets

    save_model("headed", "bert", "SequenceClassification", id2label={0: "NO", 1: "YES"})
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["yes", "no"]))
    datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, 0, 1]}, features).save_to_disk("saved")
    assert recipe("--model.name headed --data.train saved --prepare", "classify") == 0
    assert "NO (1), YES (2)" in capsys.readouterr().out


def test_rouge_counts_words_in_any_script():
    from toolkit.metrics import Scored

    scores = Scored(["rouge"], texts=True).compute(
        {"prediction": ["кот сел", "猫が"], "reference": ["кот лёг.", "猫が"]}
    )
    assert scores["rouge1"] == 0.75
