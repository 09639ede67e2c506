"""The reference's scores are a cache: read where they hold, and made again where they do not."""

import math
import os
import re
from pathlib import Path

import pytest
import torch

from tests.preferences.support import FLAGS, logged, pairs, prepare
from tests.recipes.support import save_model, write_lines
from tests.support import final_weights, records
from toolkit import TrainConfig, Trainer, UsageError
from toolkit.data import Examples, Preferences, PreferencesConfig
from toolkit.models import ModelConfig, load_model, load_tokenizer, reference
from toolkit.tasks import DPO, DPOConfig, ReferenceCache


@pytest.fixture
def scored(recipe, said, monkeypatch):
    """Runs a step in a new folder. Returns how many pairs it had to score."""
    monkeypatch.setattr(reference, "PART", 5)
    prepare()

    def run(flags=""):
        folder = f"run{len(list(Path().glob('run*')))}"
        assert recipe(f"{FLAGS} --max_steps 1 --data.cache_dir cache {flags} --output_dir {folder}", "dpo") == 0
        assert logged("train/loss", folder) == pytest.approx([math.log(2)], abs=1e-2 if "bf16" in flags else 1e-6)
        line = re.findall(r"the starting model: (.*)", said())[-1]
        return int(line.split()[0]) if "scored" in line else 0

    return run


def test_it_is_keyed_by_the_model_and_the_rows(scored):
    assert scored() == 12
    assert scored("--dpo.beta 0.5 --seed 3 --optim.lr 0.1 --batch_size 2") == 0
    assert scored("--lora.rank 2") == 0
    assert scored("--lora.rank 2 --model.quantize nf4") == 12
    assert scored("--precision bf16") == 12
    write_lines("more.jsonl", pairs(3, seed=1))
    assert scored("--data.validation more.jsonl") == 3
    assert scored("--data.seq_len 34") > 0
    save_model("base", template=Path("base/chat_template.jinja").read_text(), seed=1)
    assert scored() == 12


def test_only_a_lost_or_damaged_part_is_scored_again(scored):
    scored()
    first, second, _ = sorted(Path("cache/references").glob("*/*.json"))
    first.write_text(first.read_text().replace('"scores": [-', '"scores": [-1'))
    assert scored() == 5
    second.unlink()
    assert scored() == 5
    assert scored() == 0
    assert all(final_weights(f"run{number}").equal(final_weights("run0")) for number in (1, 2, 3))


def test_a_cache_that_cannot_be_written_ends_no_run(scored, said):
    Path("cache").mkdir()
    Path("cache/references").touch()
    assert scored() == scored() == 12
    assert "Caching the reference's scores failed" in said()


def test_the_scores_of_private_pairs_are_private(scored):
    Path("pairs.jsonl").chmod(0o600)
    scored()
    (folder,) = Path("cache/references").iterdir()
    assert folder.name.endswith(f"-{os.getuid()}") and not folder.stat().st_mode & 0o077


def test_a_dry_run_scores_and_stores_nothing(recipe, said):
    prepare()
    assert recipe(f"{FLAGS} --data.cache_dir cache --dry_run --output_dir run", "dpo") == 0
    assert "A usual step takes" in said() and not Path("cache/references").exists()


@pytest.mark.parametrize("flags", ["", "--dry_run"])
def test_scoring_alone_needs_the_reference_of_the_held_out_pairs_and_no_more(recipe, said, flags):
    prepare()
    assert recipe(f"{FLAGS} --data.holdout 0.25 --output_dir run", "dpo") == 0
    assert recipe(f"--eval.only {flags} --data.cache_dir other --output_dir run", "dpo") == 0
    assert re.findall(r"the starting model: (\d+) pairs scored", said())[-1] == "3"
    margin = records("run")[-1]["eval/validation/margin"]
    assert abs(margin) > 1e-3 and f"margin {margin:.4f}" in said().rpartition("3 pairs scored")[2]


def test_a_branch_of_an_adapter_may_have_another_seed(recipe):
    prepare()
    assert recipe(f"{FLAGS} --lora.rank 2 --stop_after 1 --output_dir run", "dpo") == 0
    branch = "--checkpoint.resume run/checkpoints/step-00000001 --checkpoint.restart_data --seed 1"
    assert recipe(f"{FLAGS} --lora.rank 2 {branch} --output_dir branch", "dpo") == 0


@pytest.fixture
def notebook(recipe):
    prepare()
    tokenizer, config = load_tokenizer(ModelConfig("base")), PreferencesConfig(train="pairs.jsonl", holdout=0)
    data = Examples(config).prepare(Preferences(tokenizer, config))
    model = load_model(ModelConfig("base"), tokenizer)

    def trainer(rows=data.train, task=None, **settings):
        run = TrainConfig.from_dict({"batch_size": 12, "max_steps": 1, "optim": {"lr": 0.01}, **settings})
        task = task or DPO(DPOConfig(), ReferenceCache(model, data, run))
        return Trainer(model, task, rows, run, collate=data.collate)

    return model, data, trainer


def test_a_model_that_was_trained_in_memory_is_not_taken_for_the_one_of_its_name(notebook):
    _, _, trainer = notebook
    for _ in range(2):
        assert trainer().fit()["train/loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_such_a_model_cannot_become_the_reference_of_the_run_that_it_resumes(notebook):
    _, _, trainer = notebook
    trainer(output_dir="run").fit()
    with pytest.raises(UsageError, match="the reference was"):
        trainer(output_dir="run", max_steps=2).fit()


def test_a_task_keeps_its_reference_for_a_second_trainer(notebook):
    _, _, trainer = notebook
    (first := trainer(output_dir="run")).fit()
    assert trainer(task=first.task, output_dir="run", max_steps=2).fit()["train/margin"] > 0.01


def test_rows_that_the_reference_has_not_seen_are_refused(notebook):
    model, data, trainer = notebook
    row = data.train[0]
    with pytest.raises(UsageError, match="has not scored a row"):
        trainer([row | {"input_ids": torch.tensor(row["input_ids"]).roll(1)}]).fit()
    with pytest.raises(UsageError, match="needs pairs"):
        ReferenceCache(model, data._replace(train=[row]), TrainConfig())
