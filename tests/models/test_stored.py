"""`format-1` holds runs that the first release stopped after step 2 of 5, and its log of each one unbroken."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers

from tests.recipes.support import tokenizer
from tests.support import ROOT, records
from toolkit import TrainConfig
from toolkit.models import ModelConfig, load_model

STORED = Path(__file__).parent / "format-1"
WHOLE = json.loads((STORED / "whole-runs.json").read_bytes())


@pytest.fixture
def carry_on(recipe, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for name in ("base", "bert", "t5"):
        shutil.copytree(ROOT / "tests/released/0.1.0/stored" / name, name)
    shutil.copy(ROOT / "tests/released/0.1.0/stored/text.txt", ".")
    config = Path("base/config.json")
    config.write_text(config.read_text().replace("10000.0", "1000000.0"))

    def run(folder, name, flags=""):
        for more in ("--stop_after 1", ""):  # The second launch reads what the first has stored.
            assert recipe(f"--output_dir {folder} {flags} {more}", name) == 0
        return transformers.AutoConfig.from_pretrained(f"{folder}/model")

    return run


def goes_on_as_released(folder):
    return [each["train/loss"] for each in records(folder)] == pytest.approx(WHOLE[folder]["train/loss"], rel=1e-5)


def tokens_by_step(folder):
    """As released and now, for the steps after the stop."""
    logs = WHOLE[folder]["train/tokens"], [each["train/tokens"] for each in records(folder)]
    return [np.diff(log)[1:].tolist() for log in logs]


def test_a_run_keeps_the_rotary_base_that_its_override_gave_it(carry_on, said):
    settings = ModelConfig("base", overrides={"rope_parameters": {"rope_type": "linear", "factor": 2.0}})
    for folder, theta in (("rope", 1e4), ("new", 1e6)):  # From Python, with no recipe.
        model = load_model(settings, tokenizer(), TrainConfig(output_dir=folder))
        assert model.config.rope_parameters["rope_theta"] == theta
    assert carry_on("rope", "pretrain").rope_parameters["rope_theta"] == 1e4 and goes_on_as_released("rope")
    assert said().count("The run goes on as it was trained, with rope_parameters") == 3


def test_the_same_command_finds_a_run_whose_stored_override_has_more_keys(carry_on, recipe):
    Path("runs").mkdir()
    shutil.move("rope", folder := Path("runs/pretrain-00000000"))
    flags = "--model.name base --data.train text.txt --data.seq_len 16 --data.holdout 0.2 --max_steps 5 --batch_size 2"
    flags += " --optim.name sgd --optim.lr 0.3 --model.overrides.rope_parameters"
    for more in (["--stop_after", 1], [], []):
        assert recipe([*flags.split(), "{rope_type: linear, factor: 2.0}", *more]) == 0
    assert list(Path("runs").iterdir()) == [folder]
    assert [each["train/loss"] for each in records(folder)] == pytest.approx(WHOLE["rope"]["train/loss"], rel=1e-5)


def test_a_run_keeps_the_output_of_a_placeholder_and_no_longer_trains_it(carry_on, said):
    assert list(carry_on("unlabelled", "classify").id2label.values()) == ["-1", "0", "1"]
    assert "made a class of the placeholder -1" in said() and "were misread" in said()
    then, now = tokens_by_step("unlabelled")  # The rows labelled -1 are those of 3, 6, 9 and 12 tokens.
    assert now != then and all(
        before - after in (0, 3, 6, 9, 12, before) for before, after in zip(then, now, strict=True)
    )


@pytest.mark.parametrize(
    ("folder", "flags", "classes"),
    [("unlabelled", "--data.labels=-1,0,1", ["-1", "0", "1"]), ("signs", "", ["-1", "1"]), ("named", "", ["0", "1"])],
)
def test_a_run_whose_classes_were_true_goes_on_unchanged(carry_on, folder, flags, classes):
    assert list(carry_on(folder, "classify", flags).id2label.values()) == classes and goes_on_as_released(folder)


def test_a_run_that_dropped_the_context_goes_on_from_the_same_record(carry_on, said):
    carry_on("asked", "seq2seq")
    then, now = tokens_by_step("asked")  # A context adds 5 tokens, and each third row has a weight of 0.
    changes = {after - before for before, after in zip(then, now, strict=True)}
    assert changes <= {10, 5 - 3, 5 - 6, 5 - 9, 5 - 12} and "were misread" in said()
