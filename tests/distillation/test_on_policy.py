"""`--kd.on_policy`, and rows that have no answer."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.distillation.support import (
    ONE_STEP,
    SGD,
    assert_one_step_of_sgd,
    chat_prompt,
    divergence,
    ids_of,
    loaded,
    save_pair,
    write_pairs,
)
from tests.recipes.support import save_model, write_lines
from tests.support import final_weights, records, without_speed
from toolkit import Row, StepContext, TrainConfig, Trainer, UsageError
from toolkit.core.engine import Engine
from toolkit.data import answer_row, collate_rows
from toolkit.models import sample
from toolkit.tasks import CausalLM, Distillation, KDConfig

PAIR = "--teacher.name teacher --model.name student --data.train pairs.jsonl --kd.max_new_tokens 6"
STUDENT, TEACHER = 2, 4  # Their layers.


def logits_of(model, prompt, answer, name):
    if name == "distill":
        return model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return model(torch.tensor([prompt]), labels=torch.tensor([answer])).logits[0]


@pytest.mark.parametrize("name", ["distill", "seq2seq"])
@pytest.mark.parametrize("share", [0.5, 1])
def test_a_step_equals_a_plain_loop_over_its_samples(recipe, drawn, name, share):
    """The last four rows have no answer, so the teacher writes those that the student does not."""
    save_pair(name)
    rows = write_pairs(answered=lambda number: number < 4)
    flags = f"{PAIR} {ONE_STEP} --shuffle false --batch_size 8 --micro_batch_size 3 --kd.on_policy {share}"
    assert recipe(f"{flags} --kd.weight 0.7 --kd.ce_weight 0.4 --output_dir run", name) == 0

    samples = {place: (writer, each) for _, place, writer, each in drawn}
    own = [each for writer, each in samples.values() if writer == STUDENT]
    assert len(own) == 8 * share and samples.keys() >= {4, 5, 6, 7} and len(samples) == 4 + 4 * share
    student, teacher = loaded("student", name), loaded("teacher", name)
    entropy = distance = count = 0
    for place, row in enumerate(rows):
        prompt = chat_prompt(row["prompt"]) if name == "distill" else ids_of(row["prompt"])
        if place in samples:
            assert samples[place][1].prompt == prompt
            answer = samples[place][1].tokens
        else:
            answer = [*ids_of(row["completion"]), 258 if name == "distill" else 256]
        logits = logits_of(student, prompt, answer, name)
        distance += divergence(logits, logits_of(teacher, prompt, answer, name).detach())
        entropy += 0 if place in samples else F.cross_entropy(logits, torch.tensor(answer), reduction="sum")
        count += len(answer)
    assert_one_step_of_sgd(student, (0.4 * entropy + 0.7 * distance) / count, name=name)

    (logged,) = records("run")
    assert logged["train/samples"] == len(own) and logged["train/samples_cut"] == sum(each.cut_off for each in own)
    assert logged["train/sample_tokens"] == pytest.approx(sum(len(each.tokens) for each in own) / len(own))
    assert logged.get("train/teacher_samples", 0) == len(samples) - len(own)
    assert ("train/accuracy" in logged) == (name == "distill" and share < 1)


@pytest.mark.parametrize("name", ["distill", "seq2seq"])
def test_samples_ignore_the_split_and_a_resume_is_bit_for_bit(recipe, drawn, name):
    save_pair(name)
    write_pairs(count=30, answered=lambda number: number % 4)
    flags = f"{PAIR} {SGD} --max_steps 4 --batch_size 6 --kd.on_policy 0.4 --kd.hidden_weight 1"

    def run(more):
        drawn.clear()
        assert recipe(f"{flags} {more}", name) == 0
        return sorted((step, place, writer, each.tokens) for step, place, writer, each in drawn)

    whole = run("--output_dir whole")
    assert run("--micro_batch_size 1 --output_dir split") == whole and len({str(each[3]) for each in whole}) > 8
    run("--stop_after 2 --output_dir resumed"), run("--output_dir resumed")
    assert torch.equal(final_weights("resumed"), final_weights("whole"))
    assert without_speed(records("resumed")) == without_speed(records("whole"))


def test_the_share_holds_in_every_step_and_on_average(recipe, drawn):
    save_pair("distill")
    write_pairs(count=50)
    flags = f"{PAIR} {SGD} --kd.max_new_tokens 1 --max_steps 40 --batch_size 5 --kd.on_policy 0.3 --data.holdout 0"
    assert recipe(f"{flags} --output_dir run", "distill") == 0
    counts = [record["train/samples"] for record in records("run")]
    assert set(counts) == {1, 2} and sum(counts) == pytest.approx(60, abs=9)
    assert {place for _, place, _, _ in drawn} == set(range(5))


def test_evaluation_uses_the_datas_own_answers_and_holds_out_no_prompt_alone(recipe):
    save_pair("distill")
    rows = write_pairs(count=60, answered=lambda number: number % 2)
    write_lines("answered.jsonl", rows[1::2])
    flags = f"--teacher.name teacher --model.name student {SGD} --optim.lr 0 --max_steps 1 --data.holdout 0.2"
    assert (
        recipe(f"{flags} --data.train pairs.jsonl --kd.on_policy 1 --kd.max_new_tokens 2 --output_dir on", "distill")
        == 0
    )
    assert recipe(f"{flags} --data.train answered.jsonl --output_dir off", "distill") == 0
    scores = [{key: value for key, value in records(run)[-1].items() if "eval/" in key} for run in ("on", "off")]
    assert scores[0] == scores[1] and len(scores[0]) > 4


@pytest.mark.parametrize("name", ["distill", "seq2seq"])
def test_a_held_out_prompt_is_not_trained_on_alone(recipe, capsys, name):
    save_pair(name)
    rows = write_pairs(count=20)
    write_lines("prompts.jsonl", [{"prompt": row["prompt"].upper()} for row in rows])
    flags = f"{PAIR} --kd.on_policy 1 --preview 99"
    assert recipe(f"{flags} --data.train pairs.jsonl prompts.jsonl --data.holdout 0.2", name) == 0
    printed = capsys.readouterr().out
    assert (
        sorted(printed.lower().count(row["prompt"] + ("<" if name == "distill" else "\n")) for row in rows)
        == [0] * 4 + [2] * 16
    )
    assert "left out 4 examples" in printed
    assert recipe(f"{flags} --data.train prompts.jsonl --data.validation pairs.jsonl", name) == 0
    assert "all of it is trained on" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["distill", "seq2seq"])
@pytest.mark.parametrize("column", ["answer", "Solution", "competion"])
def test_an_answer_under_another_name_is_not_lost(recipe, capsys, name, column):
    save_pair(name)
    write_lines("pairs.jsonl", [{"prompt": "a", "id": 1}, {"prompt": "b", column: "c"}])
    assert recipe(f"{PAIR} --kd.on_policy 1 --prepare", name) == 2
    assert f'line 2: "{column}" would be ignored' in capsys.readouterr().err


USER, EARLIER = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}


@pytest.mark.parametrize(
    ("file", "content", "flags"),
    [
        ("a.jsonl", [{"prompt": "hi"}], ""),
        ("a.jsonl", [{"Question": "hi", "id": 3}], ""),
        ("a.jsonl", [{"instruction": "hi", "input": "", "output": None}], ""),
        ("a.jsonl", [{"prompt": [USER]}], ""),
        ("a.jsonl", [{"messages": [USER]}], ""),
        ("a.jsonl", [{"messages": [USER, {"role": "assistant", "content": " "}]}], ""),
        ("a.jsonl", [{"task": {"text": "hi"}}], "--data.prompt_column task.text"),
        ("a.csv", "prompt\nhi\n\n", ""),
        ("a.csv", "Prompt;Response\nhi;\n", ""),
        ("a.txt", "hi\n\n", "--data.documents line"),
    ],
)
def test_a_prompt_alone_in_any_form(recipe, drawn, capsys, file, content, flags):
    save_pair("distill")
    Path(file).write_text(content) if isinstance(content, str) else write_lines(file, content)
    flags = f"{PAIR} {SGD} --kd.on_policy 1 --data.train {file} {flags}"
    assert recipe(f"{flags} --max_steps 1 --output_dir run", "distill") == 0
    assert [each.prompt for *_, each in drawn] == [chat_prompt("hi")]
    printed = capsys.readouterr()
    assert "1 of 1 example have no answer" in printed.err and "none is held out" in printed.out
    assert recipe(f"{flags} --preview 1", "distill") == 0 and "an answer to sample" in capsys.readouterr().out


def test_the_last_answer_of_a_conversation_is_sampled_and_shown_on_the_terminal_alone(recipe, drawn, capsys):
    save_pair("distill")
    turns = [USER, EARLIER, {"role": "user", "content": "private\x1b[2J"}]
    write_lines("pairs.jsonl", [{"messages": [*turns, {"role": "assistant", "content": "no"}]}, {"messages": turns}])
    assert recipe(f"{PAIR} {ONE_STEP} --kd.on_policy 1 --output_dir run", "distill") == 0
    expected = [*chat_prompt("hi"), *ids_of("yes"), 258, 10, *chat_prompt("private\x1b[2J")]
    assert [each.prompt for *_, each in drawn] == [expected] * 2
    printed = capsys.readouterr().out
    assert printed.count("The student's answer at step 1 (") == 2 and "private\\x1b[2J" in printed
    assert "private" not in Path("run/logs/rank-0.log").read_text()


def test_samples_fit_both_models_positions_and_vocabularies(recipe, drawn):
    save_model("teacher", "gpt2", noise=0.2, num_hidden_layers=4, n_positions=48, vocab_size=400)
    save_model("student", "gpt2", vocab_size=320)
    write_pairs(count=16, answered=lambda number: False)
    assert recipe(f"{PAIR} {ONE_STEP} --kd.max_new_tokens 99 --batch_size 16 --kd.on_policy 0.5", "distill") == 0
    assert max(len(each.prompt + each.tokens) for *_, each in drawn) == 48
    assert 300 < max(token for *_, each in drawn for token in each.tokens) < 320


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.train prose.txt", "A text file is one document"),
        ("--data.train_on all", "leaves no prompt"),
        ("--teacher.cache cache --teacher.top_k 4", "need the teacher itself"),
        ("--kd.weight 0", "--kd.on_policy has no effect without a --kd.weight above 0"),
        ("--kd.on_policy 50", "must be at most 1"),
        ("--kd.on_policy 0", "--kd.max_new_tokens has no effect without --kd.on_policy"),
        ("--data.train prompts.jsonl --data.completion_column reply", 'has a "reply"'),
        ("--data.train prompts.jsonl --data.holdout 0.2", "no training row has a label or an answer"),
    ],
)
def test_mistakes(recipe, capsys, flags, message):
    save_pair("distill")
    write_pairs(), write_pairs("prompts.jsonl", answered=lambda number: False)
    assert recipe(f"{PAIR} --kd.on_policy 1 {flags}", "distill") == 2 and message in capsys.readouterr().err


def test_a_dry_run_tries_the_longest_answers_that_may_come(recipe, drawn, monkeypatch):
    save_pair("distill")
    write_pairs(answered=lambda number: False)
    targets, weight = [], CausalLM.weight
    monkeypatch.setattr(CausalLM, "weight", lambda task, batch: targets.append(weight(task, batch)) or targets[-1])
    assert (
        recipe(f"{PAIR} {SGD} --kd.on_policy 1 --kd.max_new_tokens 900 --micro_batch_size auto --dry_run", "distill")
        == 0
    )
    assert set(targets) == {900} and not drawn


def test_a_mixture_of_prompts_and_answers_up_to_a_number_of_tokens(recipe):
    save_pair("distill")
    write_pairs(count=20), write_pairs("prompts.jsonl", count=9, answered=lambda number: False)
    sources = "--data.train.a.path pairs.jsonl --data.train.b.path prompts.jsonl"
    flags = f"--teacher.name teacher --model.name student {sources} {SGD} --kd.on_policy 0.5 --kd.max_new_tokens 6"
    assert recipe(f"{flags} --max_tokens 900 --workers 1 --output_dir run", "distill") == 0
    logged = records("run")
    assert logged[-2]["train/tokens"] < 900 <= logged[-1]["train/tokens"] and "eval/a/loss" in logged[-1]
    assert sum(each["train/a/tokens"] + each["train/b/tokens"] for each in logged) == logged[-1]["train/tokens"]
    assert not any("train/b/loss" in each for each in logged)


def test_prompts_alone_without_the_flag_get_a_hint(recipe, capsys):
    save_pair("distill"), write_pairs(answered=lambda number: False)
    assert recipe("--teacher.name teacher --model.name student --data.train pairs.jsonl", "distill") == 2
    assert "for prompts alone, add --kd.on_policy 1" in capsys.readouterr().err


class Plain(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Embedding(12, 8), torch.nn.Linear(8, 12))


def test_from_python_plain_modules_learn_from_prompts_alone():
    torch.manual_seed(0)
    student, teacher = Plain(), Plain()
    task = Distillation(CausalLM(), teacher, KDConfig(on_policy=1, max_new_tokens=8, divergence="reverse_kl"))
    config = TrainConfig.from_dict({"max_steps": 60, "optim.lr": 0.05})
    Trainer(student, task, [{"prompt": [token]} for token in range(12)], config, collate=collate_rows).fit()
    ids = torch.arange(12)
    assert divergence(student(ids), teacher(ids)) / 12 < 0.005 < 0.2 < divergence(Plain()(ids), teacher(ids)) / 12


def test_samples_are_never_taken_for_labels():
    def forgetful(rows):
        return collate_rows([{key: value for key, value in row.items() if key != "sampled"} for row in rows])

    class Own(CausalLM):
        def loss(self, model, batch):
            return -self.log_probs(model, batch).mean()

    config, rows = KDConfig(on_policy=0.5, max_new_tokens=2), [answer_row([1], [2, 3])] * 8
    with pytest.raises(UsageError, match="Let collate keep that field"):
        Trainer(
            Plain(), Distillation(CausalLM(), Plain(), config), rows, TrainConfig(epochs=1), collate=forgetful
        ).fit()
    with pytest.raises(UsageError, match="would train the loss of Own on samples"):
        Distillation(Own(), Plain(), config)


SMALL = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_layers": 2, "decoder_attention_heads": 4}


@pytest.mark.parametrize(
    ("kind", "fields", "forced"),
    [
        ("t5", {}, None),
        ("bart", {**SMALL, "decoder_start_token_id": 257}, 7),
        ("marian", {**SMALL, "decoder_start_token_id": 257, "pad_token_id": 257}, None),
    ],
)
def test_an_encoder_decoders_greedy_samples_equal_a_loop_over_each_prompt_alone(tmp_path, kind, fields, forced):
    model = save_model(tmp_path, kind, "Seq2SeqLM", noise=0.5, **fields).eval()
    model.generation_config.forced_bos_token_id = forced
    prompts, start = [[5], [9, 8, 7, 6, 5, 4], [3, 4, 5], [50, 60]], [257, *filter(None, [forced])]

    def alone(prompt, stop):
        tokens = []
        while len(tokens) < 8 and stop not in tokens:
            logits = model(
                torch.tensor([prompt]), decoder_input_ids=torch.tensor([start + tokens]), use_cache=False
            ).logits
            tokens.append(int(logits[0, -1].argmax()))
        return tokens

    unstopped = [alone(prompt, None) for prompt in prompts]
    stop = min(
        {token for tokens in unstopped for token in tokens[:7]}, key=lambda t: sum(t in each for each in unstopped)
    )
    expected = [alone(prompt, stop) for prompt in prompts]
    context = StepContext(Engine(model, torch.optim.SGD(model.parameters())), 1, 0, training=True)
    groups = sample(context, list(map(Row, range(4), prompts)), max_new_tokens=8, temperature=0, stop=stop)
    assert [each.tokens for (each,) in groups] == expected and len(set(map(len, expected))) > 1
