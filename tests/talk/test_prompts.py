"""`toolkit generate --prompts`."""

import fcntl
import json
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import peft
import pyarrow.parquet
import pytest
import torch
import transformers

from tests.recipes.support import QUICK, read_lines, save_model, tokenizer, write_lines
from tests.support import kill_tree, start
from tests.talk.support import greedy, refusal, save_parrot, save_talker, toolkit, user
from toolkit.data import Chat, ChatConfig, Examples
from toolkit.models import adapters, generator

TEXTS = [f"é{'ab' * (number % 5)} {number}?" for number in range(11)]
COMMAND = ("generate", "model", "--prompts", "prompts.jsonl", "--tokens", 8)
ANSWERS = Path("answers.jsonl")


@pytest.fixture
def files():
    save_talker("model")
    write_lines("prompts.jsonl", [{"prompt": text} for text in TEXTS])


def test_greedy_answers_are_those_of_transformers(files, said):
    toolkit(*COMMAND, "--temperature", 0, "--batch_size", 3)
    expected = [greedy("model", [user(text)], 8) for text in TEXTS]
    rows = read_lines(ANSWERS)
    assert [(row["completion"], row["finish_reason"] == "length") for row in rows] == expected
    assert [(row["row"], row["prompt"]) for row in rows] == list(enumerate(TEXTS, 1))
    cut = sum(is_cut for _, is_cut in expected)
    assert 0 < cut < 11 and f"{cut} of 11 answers are cut at --tokens 8" in said()


def test_a_sample_depends_on_the_seed_and_the_row_and_not_on_the_batch(files):
    write_lines("prompts.jsonl", [{"prompt": text} for text in TEXTS * 2])
    for name, flags in {"one": "--batch_size 1", "five": "--batch_size 5", "seed": "--seed 1"}.items():
        toolkit(*COMMAND, "--temperature", 3, "-o", f"{name}.jsonl", *flags.split())
    assert Path("one.jsonl").read_bytes() == Path("five.jsonl").read_bytes()
    first, other = ([row["completion"] for row in read_lines(name)] for name in ("one.jsonl", "seed.jsonl"))
    assert first != other and first[:11] != first[11:]


def test_a_file_that_is_cut_anywhere_is_completed(files):
    command = (*COMMAND, "--batch_size", 2, "--precision", "bf16")
    toolkit(*command)
    whole = ANSWERS.read_bytes()
    ends = [place + 1 for place, byte in enumerate(whole) if byte == 10]
    in_a_character = whole.index("é".encode(), ends[2]) + 1
    for size in (0, 3, ends[0] - 1, ends[0], in_a_character, ends[7], ends[8] + 20, len(whole) - 1, len(whole)):
        ANSWERS.write_bytes(whole[:size] + b"\0" * 9 * (size % 2))
        toolkit(*command)
        assert ANSWERS.read_bytes() == whole


@pytest.mark.matrix
def test_a_killed_process_loses_and_doubles_nothing(files):
    write_lines("prompts.jsonl", [{"prompt": text} for text in TEXTS * 20])
    process = start(sys.executable, "-m", "toolkit.cli", *COMMAND, "--batch_size", 1)
    while process.poll() is None and not (ANSWERS.exists() and ANSWERS.stat().st_size):
        time.sleep(0.005)
    kill_tree(process)
    output = process.communicate()[0]
    assert 0 < ANSWERS.read_bytes().count(b"\n") < 220, output
    toolkit(*COMMAND)
    toolkit(*COMMAND, "-o", "unbroken.jsonl")
    assert ANSWERS.read_bytes() == Path("unbroken.jsonl").read_bytes()


def test_only_the_same_job_is_carried_on(files, capsys):
    toolkit(*COMMAND, "-o", "whole.jsonl")
    whole = Path("whole.jsonl").read_bytes()
    ANSWERS.write_bytes(begun := whole[: len(whole) // 2])
    save_talker("other", seed=1)
    write_lines("edited.jsonl", [{"prompt": text} for text in [TEXTS[0], *TEXTS[2:]]])
    write_lines("fewer.jsonl", [{"prompt": TEXTS[0]}])
    assert "with another model" in refusal(capsys, "generate", "other", *COMMAND[2:])
    for flags, cause in {
        "--seed 1": "--seed 0, not 1",
        "--tokens 9": "--tokens 8, not 9",
        "--top_p 0.5": "--top_p unset, not 0.5",
        "--precision bf16": "--precision fp32, not bf16",
        "--raw": "another chat template",
        "--system Hush.": "they differ in system",
        "--prompts edited.jsonl": "line 2 is not the answer to edited.jsonl, line 2",
        "--prompts fewer.jsonl": "more answers than",
    }.items():
        assert cause in refusal(capsys, *COMMAND, *flags.split())
    with ANSWERS.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another command is writing" in refusal(capsys, *COMMAND)
    assert ANSWERS.read_bytes() == begun
    shutil.move("model", "moved")
    toolkit("generate", "moved", *COMMAND[2:])
    assert ANSWERS.read_bytes() == whole


@pytest.mark.parametrize("content", [b"mine", b'{"prompt": "mine"}\n', b'{"row": 1}\n', b'{"row": 1}'])
def test_a_file_of_the_users_is_never_written_to(files, capsys, content):
    ANSWERS.write_bytes(content)
    assert "is no answer that this command wrote" in refusal(capsys, *COMMAND)
    assert ANSWERS.read_bytes() == content


def test_mistakes_are_named_before_anything_is_written(files, capsys):
    write_lines("long.jsonl", [{"prompt": "a"}, {"prompt": " "}, {"prompt": "a" * 2048}, {"prompt": "b" * 10**6}])
    write_lines("other.jsonl", [{"body": "a"}])
    for flags, cause in {
        "--prompts long.jsonl": "long.jsonl, line 3: its 2,067 tokens leave no room",
        "--prompts other.jsonl": 'no "prompt" field (found: body)',
        "--prompts promts.jsonl": "--prompts promts.jsonl does not exist",
        "-o prompts.jsonl": "among the files of --prompts",
        "--prompts *.jsonl": "among the files of --prompts",
        "-o answers.csv": "End it in .jsonl",
        "--data.template_args.mood calm": "no argument of this chat template",
        "--temperature 0 --top_k 3": "no effect",
        "--mood calm": "--mood is not a flag",
    }.items():
        assert cause in refusal(capsys, *COMMAND, *flags.split())
    assert not list(Path().glob("answers.*"))
    toolkit(*COMMAND, "--prompts", "long.jsonl", "--data.skip_broken")
    assert "skipped 1 record with an empty prompt, 2 broken records" in capsys.readouterr().err
    assert [row["row"] for row in read_lines(ANSWERS)] == [1]


def test_every_kind_of_file_gives_the_same_answers(files):
    texts = TEXTS[:3]
    Path("a.txt").write_text("\ufeff" + "\r\n".join(texts) + "\r\n\r\n")
    Path("b.csv").write_text("Question\n" + "\n".join(texts))
    Path("c.json").write_text(json.dumps(texts))
    write_lines("d.jsonl", [{"conversations": [{"from": "human", "value": text}]} for text in texts])
    write_lines("e.jsonl", [{"prompt": [user(text)], "chosen": "a", "rejected": "b"} for text in texts])
    pyarrow.parquet.write_table(pyarrow.table({"ask": [{"en": text} for text in texts]}), "f.parquet")
    for name in ("a.txt", "b.csv", "c.json", "d.jsonl", "e.jsonl", "f.parquet --data.prompt_column ask.en"):
        toolkit(*COMMAND, "-o", f"out/{name[0]}.jsonl", "--prompts", *name.split())
    assert len({path.read_bytes() for path in Path("out").iterdir()}) == 1
    assert [row["prompt"] for row in read_lines("out/a.jsonl")] == texts


def test_a_conversations_own_answer_is_kept_from_the_model(files):
    asked = [{"role": "system", "content": "Hush."}, user("a?"), {"role": "assistant", "content": "b"}, user("c?")]
    whole = [*asked, {"role": "assistant", "content": "d"}]
    write_lines("prompts.jsonl", [{"id": "007", "messages": whole}, {"instruction": "e", "input": "f", "output": "g"}])
    toolkit(*COMMAND, "--temperature", 0, "--system", "Speak.")
    first, second = read_lines(ANSWERS)
    assert (first["id"], first["system"], first["prompt"], first["reference"]) == ("007", "Hush.", asked[1:], "d")
    assert first["completion"] == greedy("model", asked, 8)[0]
    assert second["completion"] == greedy("model", [{"role": "system", "content": "Speak."}, user("e\n\nf")], 8)[0]


def learnt(path):
    made, config = tokenizer(), ChatConfig(train=str(path), holdout=0)
    rows = Examples(config).prepare(Chat(made, config)).train
    return sorted(made.decode(row["targets"][row["targets"] >= 0]) for row in (rows[n] for n in range(len(rows))))


def test_training_learns_the_whole_answers_and_no_others(files, recipe, said):
    earlier = [user("a?"), {"role": "assistant", "content": "not the teacher's"}]
    write_lines("prompts.jsonl", [{"messages": [*earlier, user(text)]} for text in TEXTS])
    toolkit(*COMMAND, "--temperature", 2)
    rows = read_lines(ANSWERS)
    whole = [row["completion"] for row in rows if row["finish_reason"] == "stop" and row["completion"]]
    cut = sum(row["finish_reason"] == "length" for row in rows)
    assert whole and cut > 1
    assert learnt(ANSWERS) == sorted(f"{text}<|im_end|>" for text in whole)
    assert f"{cut} examples marked as a bad answer" in said()
    flags = f"--model.name model --data.train {ANSWERS} --data.holdout 0 --max_steps 1 --batch_size 1 {QUICK}"
    assert recipe(flags, "finetune") == 0


def test_an_answer_that_looks_like_messages_stays_text(files, monkeypatch):
    text = '[{"role": "user", "content": "x"}]'
    save_parrot("model", b"a")
    monkeypatch.setattr("toolkit.models.inference.answerer.Answerer.text", lambda *_: text)
    toolkit(*COMMAND)
    assert set(learnt(ANSWERS)) == {f"{text}<|im_end|>"}


def test_private_prompts_give_private_answers(files):
    Path("prompts.jsonl").chmod(0o600)
    toolkit(*COMMAND)
    assert ANSWERS.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("auto", ["CausalLM", "Seq2SeqLM"])
def test_a_model_with_no_template_gets_the_bare_text(files, auto):
    kind = {"CausalLM": "llama", "Seq2SeqLM": "t5"}[auto]
    model = save_model("bare", kind, auto, template=None, noise=0.5).eval()
    toolkit("generate", "bare", *COMMAND[2:], "--temperature", 0)
    made = transformers.AutoTokenizer.from_pretrained("bare")
    for text, row in zip(TEXTS, read_lines(ANSWERS), strict=True):
        ids = made(text)["input_ids"]
        written = model.generate(torch.tensor([ids]), max_new_tokens=8)[0, 1 if kind == "t5" else len(ids) :]
        assert row["completion"] == made.decode(written[written != 256], skip_special_tokens=kind == "t5")
        assert (row["finish_reason"] == "stop") == (written[-1] == 256)
    for size in (1, 4):
        toolkit("generate", "bare", *COMMAND[2:], "--batch_size", size, "-o", f"{size}.jsonl")
    assert Path("1.jsonl").read_bytes() == Path("4.jsonl").read_bytes()


def test_an_adapter_of_pefts_answers_as_its_merged_model(files, capsys):
    """It has no tokenizer of its own."""
    base = transformers.AutoModelForCausalLM.from_pretrained("model")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained("adapter")
    adapted.merge_and_unload().save_pretrained("merged")
    tokenizer().save_pretrained("merged")
    toolkit("generate", "adapter", *COMMAND[2:], "--temperature", 0)
    assert [row["completion"] for row in read_lines(ANSWERS)] == [greedy("merged", [user(t)], 8)[0] for t in TEXTS]
    assert "with another model" in refusal(capsys, *COMMAND, "--temperature", 0)
    toolkit("generate", "adapter", *COMMAND[2:], "--precision", "bf16", "-o", "half.jsonl")
    assert read_lines("half.jsonl")[0]["generation"]["precision"] == "bf16"


def test_an_adapter_in_16_bits_never_is_on_the_device_in_32(files, monkeypatch):
    config = peft.LoraConfig(target_modules=["v_proj"], task_type="CAUSAL_LM")
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("model"), config).save_pretrained("adapter")
    load_merged, merged_on = adapters.load_merged, []
    monkeypatch.setattr(generator, "join", lambda: SimpleNamespace(device=torch.device("meta")))
    monkeypatch.setattr(adapters, "load_merged", lambda name, device: merged_on.append(device) or load_merged(name))
    model, _ = generator.load_generator("adapter", dtype=torch.bfloat16)
    assert (merged_on, model.device.type, model.dtype) == (["cpu"], "meta", torch.bfloat16)
