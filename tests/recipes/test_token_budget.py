"""However rows are dealt to ranks and micro-batches, a run ends with the same weights."""

import random
from pathlib import Path

import pytest
import torch
import transformers

from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import ROOT, TINY, final_weights, finish, flat, records, rows, start_launcher, trainer
from tests.tasks.test_causal_lm import build
from toolkit import Hook, Row, TrainConfig, UsageError
from toolkit.data import answer_row, collate_rows
from toolkit.runtime import dry_run, preflight
from toolkit.tasks import CausalLM, Classification, Seq2Seq

SGD = "--optim.name sgd --optim.lr 0.1 --batch_size 7 --max_steps 4 --log.every 1 --data.holdout 0"
FLAGS = f"--model.name base --data.train rows.jsonl --data.validation rows.jsonl {SGD} {QUICK}"


def write_rows():
    rng, systems = random.Random(0), ["Answer as a pirate would, and be brief. " * 2, "Say it in French. " * 4]
    texts = ["".join(rng.choices("abc ", k=rng.choice([3, 9, 40]))) + "d" for _ in range(34)]
    pairs = zip(texts[::2], texts[1::2], strict=True)
    made = [{"system": rng.choice(systems), "prompt": prompt, "completion": answer} for prompt, answer in pairs]
    write_lines("rows.jsonl", made)
    return made


def watch(monkeypatch, task, measure):
    """What `measure` gives for each micro-batch of training and evaluation."""
    seen, scores = [], task.scores
    monkeypatch.setattr(
        task, "scores", lambda self, model, batch: seen.append(measure(batch)) or scores(self, model, batch)
    )
    return seen


def assert_same_run(first, second):
    torch.testing.assert_close(final_weights(first), final_weights(second), rtol=0, atol=2e-6)
    for ours, theirs in zip(records(first), records(second), strict=True):
        for key in ours.keys() & {"train/loss", "train/tokens", "eval/validation/loss"}:
            assert ours[key] == pytest.approx(theirs[key], rel=1e-5)


def test_a_budget_of_tokens_bounds_every_pass_and_changes_no_result(recipe, monkeypatch, said):
    write_rows(), save_model("base", noise=0.05)
    assert recipe(f"{FLAGS} --loss.packed false --output_dir plain", "finetune") == 0
    seen = watch(monkeypatch, CausalLM, lambda batch: batch["length"].tolist())
    for _ in range(2):
        assert recipe(f"{FLAGS} --micro_batch_tokens 400 --stop_after 2 --output_dir tokens", "finetune") == 0
    assert 350 < max(map(sum, seen)) <= 400 and "in micro-batches of up to 400 tokens" in said()
    assert_same_run("plain", "tokens")

    seen.clear()
    assert recipe(f"{FLAGS} --micro_batch_tokens 5 --workers 1 --output_dir alone", "finetune") == 0
    assert set(map(len, seen)) == {1}
    assert_same_run("plain", "alone")


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ("cpu_ddp", ""),
        ("cpu_fsdp", "--micro_batch_tokens 400"),
        pytest.param("cpu_ddp", "--micro_batch_tokens 300", marks=pytest.mark.matrix),
        pytest.param("cpu_fsdp", "--micro_batch_size 2", marks=pytest.mark.matrix),
    ],
)
def test_ranks_that_are_dealt_rows_by_cost_equal_one_process(recipe, config, flags):
    write_rows(), save_model("base", noise=0.05)
    job = start_launcher(
        config, ROOT / "recipes/finetune.py", *f"{FLAGS} {flags} --output_dir two".split(), cwd=Path.cwd()
    )
    assert recipe(f"{FLAGS} --loss.packed false --output_dir plain", "finetune") == 0
    finish(job)
    assert_same_run("plain", "two")


@pytest.mark.parametrize(("name", "task"), [("classify", Classification), ("seq2seq", Seq2Seq)])
def test_padding_counts_towards_the_budget(recipe, monkeypatch, name, task):
    made = write_rows()
    if name == "classify":
        write_lines("rows.jsonl", [{"text": row["prompt"], "label": number % 2} for number, row in enumerate(made)])
        save_model("base", "bert", "", pad_token_id=256)
    else:
        write_lines("rows.jsonl", [{"prompt": row["prompt"], "completion": row["completion"]} for row in made])
        save_model("base", "t5", "Seq2SeqLM")
    assert recipe(f"{FLAGS} --output_dir plain", name) == 0
    seen = watch(
        monkeypatch, task, lambda batch: batch["input_ids"].numel() + batch["labels"].numel() * (task is Seq2Seq)
    )
    assert recipe(f"{FLAGS} --micro_batch_tokens 130 --output_dir tokens", name) == 0
    assert 90 < max(seen) <= 130
    assert_same_run("plain", "tokens")


def test_rows_of_one_length_are_counted_and_the_flag_wins_over_a_presets_rows(recipe, monkeypatch, capsys):
    Path("preset.yaml").write_text("micro_batch_size: 1\n")
    flags = f"{TINY} --data.train prose.txt --max_steps 2 --batch_size 6 --micro_batch_tokens 100"
    seen = watch(monkeypatch, CausalLM, lambda batch: int(batch["length"].sum()))
    assert recipe(f"{flags} --config preset.yaml") == 0
    assert seen[:4] == [96] * 4 and max(seen) <= 100
    assert recipe(f"{flags} --micro_batch_size 2") == 2
    assert "takes the place of --micro_batch_size" in capsys.readouterr().err
    with pytest.raises(UsageError, match="takes the place"):
        TrainConfig(micro_batch_size="auto", micro_batch_tokens=9)


class Doubling(CausalLM):
    def prepare_step(self, context, rows):
        return [Row(row.place, row.data) for row in rows for _ in range(2)]


@pytest.mark.parametrize(("task", "wrap"), [(CausalLM, list), (CausalLM, iter), (Doubling, list)])
def test_rows_that_declare_no_length_are_measured(task, wrap):
    data, seen = [answer_row([1], [2 + number] * (1 + number * 7 % 20)) for number in range(16)], []

    class Lengths(Hook):
        def on_batch_start(self, trainer, batch):
            seen.append(int(batch["length"].sum()))

    settings = {"batch_size": 8, "optim": {"name": "sgd", "lr": 0.1}, "shuffle": False}
    plain = trainer(settings, build("llama"), task(), wrap(data), collate=collate_rows)
    settings["micro_batch_tokens"] = 40
    ours = trainer(settings, build("llama"), task(), wrap(data), collate=collate_rows, hooks=[Lengths()])
    assert ours.fit()["train/tokens"] == plain.fit()["train/tokens"] and 30 < max(seen) <= 40
    torch.testing.assert_close(flat(ours.model), flat(plain.model), rtol=0, atol=1e-6)


def test_a_loss_that_couples_rows_is_checked_under_a_budget_of_tokens_too():
    def coupled(model, batch):
        return model(batch["x"]).std()

    with pytest.raises(UsageError, match="drop --micro_batch_tokens"):
        trainer({"micro_batch_tokens": 2}, task=coupled, data=rows()).fit()


def test_a_task_that_couples_rows_gets_them_in_order(recipe, monkeypatch):
    made = write_rows()
    save_model("base")
    monkeypatch.setattr(CausalLM, "couples_rows", True)
    seen = watch(monkeypatch, CausalLM, lambda batch: batch["input_ids"])
    assert recipe(f"{FLAGS} --micro_batch_size 2 --shuffle false --stop_after 1", "finetune") == 0
    texts = transformers.AutoTokenizer.from_pretrained("base").batch_decode([row for ids in seen[-4:] for row in ids])
    assert all(f"user\n{row['prompt']}<" in text for row, text in zip(made[:7], texts, strict=True))


def test_auto_finds_the_tokens_that_fit_and_keeps_its_choice(recipe, monkeypatch, said):
    write_rows(), save_model("base", noise=0.05)
    seen = watch(monkeypatch, CausalLM, lambda batch: batch["length"].tolist())
    monkeypatch.setattr(dry_run, "peak_memory", lambda device: max(map(sum, seen)))
    for limit in (800, 10**6):
        monkeypatch.setattr(dry_run, "memory_limit", lambda device, limit=limit: limit)
        assert recipe(f"{FLAGS} --micro_batch_size auto --stop_after 2 --output_dir auto", "finetune") == 0
    longest = max(map(max, seen))
    fitting = int(0.85 * 800) // longest
    assert said().count(f"auto is {fitting * longest} tokens here") == 2 and "Changed settings" not in said()
    assert max(map(sum, seen)) == fitting * longest and max(map(len, seen)) > fitting
    assert recipe(f"{FLAGS} --output_dir plain", "finetune") == 0
    assert_same_run("plain", "auto")


def test_auto_and_a_dry_run_allow_for_short_rows_that_are_all_targets(recipe, monkeypatch, said):
    made = [{"prompt": "?" * 500, "completion": "a"}, *({"prompt": "?", "completion": f"{n:060}"} for n in range(31))]
    write_lines("rows.jsonl", made), save_model("base")
    seen = watch(monkeypatch, CausalLM, lambda batch: int(batch["length"].sum() + 10 * (batch["targets"] >= 0).sum()))
    monkeypatch.setattr(dry_run, "peak_memory", lambda device: max(seen))
    monkeypatch.setattr(dry_run, "memory_limit", lambda device: 16_000)
    flags = f"{FLAGS} --batch_size 32 --max_steps 1"
    for most in (16_000, 0.85 * 16_000):  # The second launch makes no search.
        seen.clear()
        assert recipe(f"{flags} --max_steps 2 --stop_after 1 --micro_batch_size auto", "finetune") == 0
        assert 6000 < max(seen) <= most and "tokens here" in said()
    seen.clear()
    assert recipe(f"{flags} --micro_batch_tokens 1100 --dry_run", "finetune") == 0
    foretold = max(seen)
    seen.clear()
    assert recipe(f"{flags} --micro_batch_tokens 1100 --output_dir run", "finetune") == 0
    assert 0.8 * foretold < max(seen) <= foretold


def test_measured_rows_count_their_padding_and_their_targets(recipe, monkeypatch):
    model = save_model("base", "t5", "Seq2SeqLM")
    ids, mask = torch.ones(20, dtype=torch.long), (torch.arange(20) < 2).long()
    data = [{"input_ids": ids, "attention_mask": mask, "labels": torch.ones(30, dtype=torch.long)}] * 8
    seen = watch(monkeypatch, Seq2Seq, lambda batch: len(batch["labels"]))
    task = Seq2Seq(transformers.AutoTokenizer.from_pretrained("base"), 30)
    run = trainer({"batch_size": 8, "micro_batch_tokens": 160, "max_tokens": 48}, model, task, data)
    assert run.last_step == 3
    run.fit()
    assert seen == [3, 3, 2] * 3


def test_a_trial_that_has_fitted_is_not_made_again(recipe, monkeypatch):
    write_lines("rows.jsonl", [{"prompt": "?" * (300 + number), "completion": "a"} for number in range(8)])
    save_model("base")
    trials, trial = [], dry_run.DryRun.try_longest_rows
    monkeypatch.setattr(dry_run.DryRun, "try_longest_rows", lambda *given: trials.append(1) or trial(*given))

    def is_tried(name, more=""):
        trials.clear()
        assert recipe(f"{FLAGS} --data.cache_dir cache --max_steps 1 --output_dir {name} {more}", "finetune") == 0
        return bool(trials)

    assert is_tried("first") and not is_tried("second") and not is_tried("rate", "--optim.lr 0.2")
    assert torch.equal(final_weights("first"), final_weights("second"))
    others = ["--micro_batch_size 2", "--model.attention eager", "--loss.chunked false", "--optim.args.momentum 0.9"]
    assert all(is_tried(f"other-{number}", more) for number, more in enumerate(others))
    for note in Path("cache/trials").iterdir():
        note.write_text("{")
    assert is_tried("damaged")
    monkeypatch.setattr(preflight, "memory_limit", lambda device: 1000)
    assert is_tried("less-memory")
