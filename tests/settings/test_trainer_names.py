"""Each argument in the manual's table gets a message that names what the table gives for it."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from toolkit import RecipeConfig, TrainConfig, UsageError, setting
from toolkit.data import ChatConfig
from toolkit.flags import CommandLine
from toolkit.models import LoraConfig, ModelConfig
from toolkit.settings import setting_names
from toolkit.tasks import DPOConfig, LossConfig
from toolkit.unknown_settings import TRAINER_NAMES, TRAINER_ONLY


@dataclass
class Config(RecipeConfig):
    model: ModelConfig = setting(ModelConfig)
    data: ChatConfig = setting(ChatConfig)
    loss: LossConfig = setting(LossConfig)
    lora: LoraConfig = setting(LoraConfig)
    dpo: DPOConfig = setting(DPOConfig)


def manual(heading):
    text = (Path(__file__).parents[2] / "docs/guides/from-trainer.md").read_text("utf-8")
    table = text.partition(f"| `{heading}` | Here |\n|---|---|\n")[2].partition("\n\n")[0]
    for row in table.splitlines():
        theirs, ours = row.strip("| ").split(" | ")
        yield from ((name, ours) for name in re.findall(r"`(\w+)`", theirs) if name not in setting_names(Config))


def refusal(attempt):
    with pytest.raises(UsageError) as error:
        attempt()
    return str(error.value)


def messages(name, tmp_path):
    (path := tmp_path / "a.yaml").write_text(f"{name}: x\n")
    yield refusal(lambda: Config.from_dict({name: "x"})), '"'
    yield refusal(lambda: Config(**{name: "x"})), '"'
    yield refusal(lambda: CommandLine(Config, ["--config", str(path)], {})), '"'
    yield refusal(lambda: CommandLine(Config, [f"--{name}", "x"], {})), "--"


def test_trls_fields_and_defaults_are_as_the_manual_says():
    trl = pytest.importorskip("trl")
    fields = {
        field.name for config in (trl.SFTConfig, trl.DPOConfig, trl.ModelConfig) for field in dataclasses.fields(config)
    }
    assert {name for name, _ in manual("TRL's field")} <= fields
    assert (trl.SFTConfig.max_length, trl.SFTConfig.assistant_only_loss) == (1024, False)
    assert (trl.ModelConfig.lora_dropout, trl.ModelConfig.lora_target_modules) == (0.05, None)


@pytest.mark.parametrize(("heading", "least"), [("TrainingArguments", 45), ("TRL's field", 20), ("Axolotl's key", 20)])
def test_every_argument_in_the_manual_leads_to_its_row(tmp_path, heading, least):
    rows = list(manual(heading))
    assert len(rows) > least
    for name, row in rows:
        for message, opening in messages(name, tmp_path):
            if name in TRAINER_ONLY:
                assert TRAINER_ONLY[name] in message
            else:
                offered = re.search(rf"Did you mean {opening}([\w.]+)", message)
                assert offered and f"--{offered[1]}" in row, (name, message)


def test_every_setting_that_is_offered_exists(tmp_path):
    for name, (ours, _) in TRAINER_NAMES.items():
        assert all(opening + ours in message for message, opening in messages(name, tmp_path)), name


@pytest.mark.parametrize("values", [{"learning_rate": 1e-3}, {"optim": {"learning_rate": 1e-3}}, {"lr": 1e-3}])
def test_the_learning_rate_by_another_name(values):
    assert 'Did you mean "optim.lr"?' in refusal(lambda: TrainConfig.from_dict(values))


def test_a_section_that_the_config_lacks_is_not_offered():
    assert "data.train" not in refusal(lambda: TrainConfig.from_dict({"train_file": "a.txt"}))


def test_a_recipe_may_have_a_setting_of_such_a_name():
    @dataclass
    class Own(TrainConfig):
        learning_rate: float = 0.0

    assert Own(learning_rate=1).learning_rate == Own.from_dict({"learning_rate": 1}).learning_rate == 1
