"""`--eval.metrics` in the causal recipes, against transformers' `generate` and the metric libraries."""

import math
import re
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer

from tests.metrics.test_bridge import script  # noqa: F401
from tests.recipes.support import QUICK, read_lines, save_model, tokenizer, write_lines
from tests.support import ROOT, final_weights, finish, records, start_launcher, trainer, without_speed
from tests.tasks.plain import Plain
from toolkit import Task, liveness, record
from toolkit.checkpoint.saved import Saved
from toolkit.data import Chat, ChatConfig, Examples
from toolkit.metric_keys import usual_mode
from toolkit.metrics.bridge import Scored
from toolkit.metrics.pattern import AnswerPattern
from toolkit.tasks import AnswerConfig, Answers

RUN = f"--model.name base {QUICK} --log.every 1"
SCORE = f"{RUN} --data.test sums.jsonl --eval.only --output_dir scores"
FUNCTIONS = """
UNIT = 1

def size(prediction, reference):
    return len(prediction) * UNIT

def size_error(prediction, reference):
    return abs(len(prediction) - len(reference))

def sizes(predictions, references, inputs):
    return {"longest": max(map(len, predictions)), "asked": [len(each) for each in inputs]}

def accuracy(prediction, reference):
    return prediction == reference

def unnamed(a, b):
    return a == b

def number(prediction, reference):
    return float(prediction) == float(reference)

def nothing_if_wrong(prediction, reference):
    return 1 if prediction == reference else None

def fails_late(predictions, references):
    return 1 / (len(predictions) < 4)
"""
SUMS = [{"prompt": f"{'so ' * (n % 5)}{n}+{n % 3}?", "completion": f"it is = {n + n % 3}"} for n in range(11)]


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A model that is half-way to knowing the sums, so that its answers differ in length and in being right."""
    folder = tmp_path_factory.mktemp("taught")
    model, words = save_model(folder, attention_dropout=0.1), tokenizer()
    texts = [f"{prompt_text(row['prompt'])}{row['completion']}<|im_end|>" for row in SUMS[:7]]
    texts += [f"{prompt_text(row['prompt'])}no{' no' * n}<|im_end|>" for n, row in enumerate(SUMS[7:] * 2)][::3]
    texts += [f"{prompt_text(SUMS[8]['prompt'])}{'and on ' * 4}"]
    rows = [torch.tensor(words(text)["input_ids"]) for text in texts]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def finetune(recipe, taught):
    Path("base").symlink_to(taught)
    Path("own.py").write_text(FUNCTIONS)
    write_lines("sums.jsonl", SUMS)

    def run(flags, *more, name="finetune"):
        return recipe([*flags.split(), *more], name)

    return run


def prompt_text(prompt):
    return f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"


def generated(folder, conversations, most):
    """Each answer alone, and whether it was cut."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    stops, found = [words.eos_token_id, words.convert_tokens_to_ids("<|im_end|>")], []
    for messages in conversations:
        inputs = words.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=most, eos_token_id=stops, pad_token_id=0)
        ids = ids[0, inputs["input_ids"].shape[1] :].tolist()
        found.append((words.decode(ids, skip_special_tokens=True).strip(), ids[-1] not in stops))
    return found


def asked(rows):
    return [[{"role": "user", "content": row["prompt"]}] for row in rows]


def saved(folder, name="test", step=0):
    return read_lines(f"{folder}/predictions/{name}-step-{step:08d}.jsonl")


def answers(rows):
    return [(row["prediction"], row["cut"]) for row in rows]


def test_answers_and_scores_equal_those_of_the_libraries(finetune, script):  # noqa: F811
    metrics = f"--eval.metrics exact_match rouge own.py:size own:sizes {script('sizes', 'scripted')}"
    assert finetune(f"{SCORE} {metrics} --generate.max_new_tokens 14") == 0
    rows, scores, expected = saved("scores"), records("scores")[0], generated("base", asked(SUMS), 14)
    texts, references = [text for text, _ in expected], [row["completion"] for row in SUMS]
    assert answers(rows) == expected
    assert [(row["input"], row["reference"]) for row in rows] == [
        (prompt_text(row["prompt"]), row["completion"]) for row in SUMS
    ]
    rouge = RougeScorer(["rougeL"], use_stemmer=True)
    wanted = {
        "exact_match": fmean(map(str.__eq__, texts, references)),
        "rougeL": fmean(rouge.score(*pair)["rougeL"].fmeasure for pair in zip(references, texts, strict=True)),
        "size": fmean(map(len, texts)),
        "scripted": fmean(map(len, texts)),
        "longest": max(map(len, texts)),
        "asked": fmean(len(prompt_text(row["prompt"])) for row in SUMS),
        "answers_cut": sum(cut for _, cut in expected),
    }
    assert {key: scores[f"eval/test/{key}"] for key in wanted} == pytest.approx(wanted)
    assert 0 < wanted["exact_match"] < 1 and 0 < wanted["answers_cut"] < len(SUMS)


def test_a_pattern_finds_what_is_compared_and_what_it_misses_is_counted(finetune, said):
    rows = [{**row, "completion": f"= 99, or rather {row['completion']}"} for row in SUMS]
    rows[0]["completion"], rows[7]["completion"] = "0", "unknown"
    write_lines("sums.jsonl", rows)
    flags = f"{SCORE} --eval.metrics exact_match --generate.max_new_tokens 14"
    assert finetune(flags, "--generate.answer_pattern", r"= (\d+)") == 0
    found = [(re.findall(r"= (\d+)", text) or [None])[-1] for text, _ in generated("base", asked(rows), 14)]
    true = [row["completion"].split()[-1] for row in rows]
    scores = records("scores")[0]
    assert [row["prediction_match"] for row in saved("scores")] == found and found[0] == "0"
    assert scores["eval/test/exact_match"] == pytest.approx(fmean(a == b for a, b in zip(found, true, strict=True)))
    assert scores["eval/test/answers_unmatched"] == found.count(None) > 0
    assert scores["eval/test/references_unmatched"] == 2 and "finds nothing in 2 of 11 references" in said()
    assert "9 of 11 references are longer than --generate.max_new_tokens 14" in said()


def test_neither_batches_nor_the_length_of_rows_change_an_answer(finetune):
    flags = f"{SCORE} --eval.metrics own:size --generate.max_new_tokens 14"
    assert finetune(flags) == 0
    for number, more in enumerate(
        ["--generate.micro_batch_tokens 1", "--generate.micro_batch_tokens 150", "--data.seq_len 8"]
    ):
        assert finetune(f"{flags} --eval.micro_batch_size 3 {more} --output_dir {number}") == 0
        assert saved(number) == saved("scores")
    assert finetune(f"{flags} --eval.max_rows 4 --output_dir few") == 0
    assert saved("few") == saved("scores")[:4]


def test_held_out_examples_are_whole_and_their_own(finetune):
    """Records that are left out shift the rows, and `seq_len` cuts them."""
    rows = [each for row in SUMS for each in (row, {"prompt": "none", "completion": ""})]
    write_lines("rows.jsonl", rows)
    flags = f"{RUN} --data.train rows.jsonl --data.holdout 0.4 --eval.only --eval.metrics own:size --data.seq_len 38"
    assert finetune(f"{flags} --generate.max_new_tokens 2 --output_dir run") == 0
    by_input = {prompt_text(row["prompt"]): row for row in SUMS}
    held = [by_input[row["input"]] for row in saved("run", "validation")]
    assert [row["reference"] for row in saved("run", "validation")] == [row["completion"] for row in held]
    assert len(held) == 4

    # The loss, which knows nothing of questions, tells that these are the held-out ones.
    write_lines("held.jsonl", held)
    assert finetune(f"{RUN} --data.train held.jsonl --data.holdout 0 --data.seq_len 38 --optim.lr 0 --output_dir a "
                    "--model.overrides.attention_dropout 0") == 0  # fmt: skip
    assert records("a")[0]["train/loss"] == pytest.approx(records("run")[0]["eval/validation/loss"], rel=1e-5)


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_conversation_is_asked_for_its_last_answer(finetune, train_on):
    turns = [("system", "Add."), ("user", "1+1?"), ("assistant", "2"), ("user", "so 1+1?"), ("assistant", "it is = 2")]
    messages = [{"role": role, "content": content} for role, content in turns]
    write_lines("sums.jsonl", [{"messages": messages}, {"messages": messages[:4]}])
    assert finetune(f"{SCORE} --eval.metrics own:size --generate.max_new_tokens 12 --data.train_on {train_on}") == 0
    assert answers(saved("scores")) == generated("base", [messages[:4], messages[:2]], 12)
    assert [row["reference"] for row in saved("scores")] == ["it is = 2", "2"]


def test_rows_of_ids_are_asked_for_their_last_targets(finetune, said):
    words, row = tokenizer(), SUMS[1]
    prompt, answer = (words(text)["input_ids"] for text in (prompt_text(row["prompt"]), "it is = 2<|im_end|>\n"))
    text = {"input_ids": prompt, "labels": prompt}
    write_lines("sums.jsonl", [text, {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}])
    assert finetune(f"{SCORE} --eval.metrics own:size") == 0
    assert answers(saved("scores")) == generated("base", asked([row]), 128)
    assert saved("scores")[0]["reference"] == "it is = 2" and "1 of 2 examples have no prompt" in said()
    write_lines("sums.jsonl", [text])
    assert finetune(f"{SCORE} --eval.metrics own:size") == 2


def test_an_answer_ends_with_the_positions_of_the_model(finetune, said):
    save_model("short", "gpt2", max_position_embeddings=30, bos_token_id=None)
    assert finetune(f"{SCORE} --model.name short --eval.metrics own:size") == 0
    room = [30 - len(tokenizer()(prompt_text(row["prompt"]))["input_ids"]) for row in SUMS]
    expected = [
        generated("short", asked([row]), n)[0] if n > 0 else ("", True) for row, n in zip(SUMS, room, strict=True)
    ]
    assert answers(saved("scores")) == expected
    assert f"{sum(n <= 0 for n in room)} of 11 prompts fill the model's 30 positions" in said()


@pytest.mark.parametrize(
    "more",
    ["", pytest.param("--lora.rank 2 --lora.dropout 0.1 --activation_checkpointing true", marks=pytest.mark.soak)],
)
def test_training_is_what_it_would_have_been(finetune, more):
    flags = f"{RUN} --data.train sums.jsonl --data.holdout 0.3 --max_steps 3 --eval.every 1 --optim.lr 0.003 {more}"
    assert finetune(f"{flags} --output_dir plain") == 0
    scored = "--eval.metrics exact_match --generate.max_new_tokens 12 --data.test sums.jsonl --output_dir run"
    assert finetune(f"{flags} {scored}") == 0
    assert torch.equal(final_weights("run"), final_weights("plain")) and not Path("plain/predictions").exists()
    for ours, plain in zip(records("run"), without_speed(records("plain")), strict=True):
        assert plain.items() <= ours.items() and "eval/validation/exact_match" in ours
    assert answers(saved("run", step=3)) == generated("run/model", asked(SUMS), 12)


@pytest.mark.parametrize(("metric", "pick"), [("exact_match", max), ("size_error", min)])
def test_a_score_chooses_the_best_checkpoint(finetune, metric, pick):
    """Training on other answers makes those of the validation set worse."""
    write_lines("other.jsonl", [{**row, "completion": "x"} for row in SUMS])
    flags = f"{RUN} --data.train other.jsonl --data.validation sums.jsonl --max_steps 6 --eval.every 1"
    flags += " --optim.lr 0.004 --eval.metrics exact_match own:size_error --generate.max_new_tokens 12"
    assert finetune(f"{flags} --checkpoint.best {metric} --output_dir run") == 0
    scores = {record["step"]: record[f"eval/validation/{metric}"] for record in records("run")}
    best = Saved(Path("run/checkpoints/step-00000006")).manifest.best_step
    assert scores[best] == pick(scores.values()) != scores[6]
    assert answers(saved("run", "validation", best)) == generated("run/model", asked(SUMS), 12)


def test_another_pattern_scores_the_best_checkpoint_again(finetune, said):
    flags = f"{RUN} --data.train sums.jsonl --data.holdout 0.3 --max_steps 3 --eval.every 1 --stop_after 1"
    flags += " --eval.metrics exact_match --generate.max_new_tokens 12 --checkpoint.best exact_match --output_dir run"
    assert finetune(flags) == finetune(flags) == 0 and "scored again" not in said()
    assert finetune(flags, "--generate.answer_pattern", r"\d+") == 0 and "were scored again" in said()


@pytest.mark.parametrize("teacher", ["", "--teacher.cache cache --teacher.top_k 4"])
def test_a_student_is_scored(finetune, teacher):
    flags = f"{RUN} --teacher.name base {teacher} --data.train sums.jsonl --data.test sums.jsonl --max_steps 1"
    assert (
        finetune(f"{flags} --eval.metrics own:size --generate.max_new_tokens 9 --output_dir run", name="distill") == 0
    )
    assert answers(saved("run", step=1)) == generated("run/model", asked(SUMS), 9)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--eval.metrics exact_match --generate.answer_pattern (",
            "--generate.answer_pattern is no regular expression",
        ),
        ("--eval.metrics exact_match --generate.answer_pattern ####", "finds nothing in any reference"),
        (r"--eval.metrics exact_match --generate.answer_pattern -?\d+", "begins with - as --FLAG=VALUE"),
        ("--generate.answer_pattern is", "has no effect without --eval.metrics"),
        ("--generate.max_new_tokens 5", "has no effect without --eval.metrics"),
        ("--eval.metrics exact_match --data.holdout 0", "without a validation or test set"),
        ("--eval.metrics f1", "cannot score generated texts"),
        ("--eval.metrics absent.py:size", "absent.py does not exist"),
        ("--eval.metrics absent:size", "does not load"),
        ("--eval.metrics own.py:sise", "has no such function. Did you mean size"),
        ("--eval.metrics own.py:unnamed", "Name its parameters prediction and reference"),
        ("--eval.metrics own.py:accuracy", "Rename the function"),
        (r"--eval.metrics own.py:number --generate.answer_pattern \d+", "cannot score an empty answer"),
        ("--eval.metrics own.py:nothing_if_wrong", "returned None for a row"),
        ("--eval.metrics own.py:size --checkpoint.best size --generate.max_new_tokens 1", "Which way is better"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(finetune, capsys, flags, message):
    assert finetune(f"{RUN} --data.train sums.jsonl --output_dir run {flags}") == 2
    assert message in capsys.readouterr().err and not Path("run/metrics.jsonl").exists()


def test_plain_text_has_nothing_to_answer(finetune, capsys):
    flags = f"{RUN} --teacher.name base --data.train prose.txt --data.seq_len 16 --eval.metrics rouge"
    assert finetune(flags, name="distill") == 2 and "it is plain text" in capsys.readouterr().err


def test_a_metric_that_fails_late_costs_only_its_own_score(finetune, said):
    assert finetune(f"{SCORE} --eval.metrics own:fails_late own:size --generate.max_new_tokens 2") == 0
    scores = records("scores")[0]
    assert not math.isfinite(float(scores["eval/test/fails_late"] or "nan")) and scores["eval/test/size"] > 0
    assert "own:fails_late failed, so its scores are NaN: ZeroDivisionError" in said() and len(saved("scores")) == 11


def test_each_row_that_a_function_scores_is_progress_and_a_stall_ends_the_run():
    def judge(prediction):
        if prediction == "hangs":
            raise liveness.StalledError("No progress.")
        return 1

    metric = Scored([judge], texts=True)
    with liveness.watched("loop"):
        assert metric.compute({"prediction": ["a"] * 5}) == {"judge": 1}
        assert liveness.activities()[-1].count == 5
    with pytest.raises(liveness.StalledError):
        metric.compute({"prediction": ["hangs"]})


def test_a_plain_module_with_any_task_is_scored_by_a_function_from_python(finetune):
    class Sized(Task):
        def loss(self, model, batch):
            record("size", -1)
            return model(batch["input_ids"]).square().mean()

    def size(prediction):
        return len(prediction)

    write_lines("sums.jsonl", SUMS[::5])
    config, words, model = ChatConfig(test="sums.jsonl", seq_len=30), tokenizer(), Plain(259).eval()
    data = Examples(config, eval_only=True).prepare(Chat(words, config))
    metrics = [Answers(data.evals, [size], AnswerConfig(max_new_tokens=3))]
    run = trainer({"eval.only": True}, model, Sized(), collate=data.collate, evals=data.evals, metrics=metrics)
    scores, expected = run.fit(), []
    for row in SUMS[::5]:
        ids = words(prompt_text(row["prompt"]))["input_ids"]
        for _ in range(3):
            ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
        expected.append(words.decode(ids[-3:], skip_special_tokens=True).strip())
    assert run.listed["test"]["prediction"] == expected
    assert (scores["eval/test/size"], scores["eval/test/answers_size"]) == (-1, fmean(map(len, expected)))


def test_the_patterns_of_the_manual_find_what_it_says():
    table = (ROOT / "docs/guides/answers.md").read_text().partition("| Pattern | In | Finds |")[2].partition("\n\n")[0]
    rows = [re.findall("`(.+?)`", line) for line in table.splitlines()[2:]]
    assert len(rows) == 4
    for pattern, *texts, part in rows:
        assert {AnswerPattern(pattern).find(text) for text in texts} == {part}
    assert AnswerPattern(r"\d*").find("1, 22 and so on") == "22" and AnswerPattern("(a)|(b)").find("ab") == "b"


def test_the_direction_of_a_score_is_guessed_only_where_its_name_tells():
    names = {"min": "wer own_cer f1_error answers_cut", "max": "meteor rougeL recall", None: "answer better words"}
    for mode, own in names.items():
        assert {usual_mode(f"eval/test/{name}") for name in own.split()} == {mode}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "more"),
    [
        pytest.param("cpu_fsdp", "", marks=pytest.mark.matrix),
        pytest.param("cpu_fsdp", "--lora.rank 2", marks=pytest.mark.soak),
        pytest.param("cpu_ddp", "", marks=pytest.mark.soak),
        pytest.param("cpu_ddp", "--parallel.tensor 2", marks=pytest.mark.soak),
    ],
)
def test_two_ranks_give_the_answers_of_one(finetune, config, more):
    """The ranks have unlike numbers of batches. In the validation set one has none."""
    write_lines("one.jsonl", SUMS[8:9])
    flags = f"{RUN} --data.train sums.jsonl --data.validation one.jsonl --data.test sums.jsonl --max_steps 2"
    flags += " --eval.every 1 --optim.name sgd --optim.lr 0.01 --model.overrides.attention_dropout 0"
    flags += (
        " --eval.metrics own:size --generate.max_new_tokens 14 --generate.micro_batch_tokens 180 --checkpoint.best loss"
    )
    options = ["--num_processes", 2, "--mixed_precision", "no", ROOT / "recipes/finetune.py"]
    finish(start_launcher(config, *options, *f"{flags} {more} --output_dir two".split(), CUDA_VISIBLE_DEVICES=""))
    assert finetune(f"{flags} {more.replace('--parallel.tensor 2', '')} --output_dir one") == 0
    files = [{path.name: read_lines(path) for path in Path(run, "predictions").iterdir()} for run in ("one", "two")]
    assert files[0] == files[1] and len(files[0]) == 3
    assert records("one")[-1]["eval/test/size"] == records("two")[-1]["eval/test/size"]
