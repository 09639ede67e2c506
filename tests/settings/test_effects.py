"""A flag that can have no effect is refused, and only such a flag."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import ROOT, TINY, records, trainer

PAIRS = "--model.name llama --data.train pairs.jsonl"
TEXT = "--model.tokenizer bytes --data.train prose.txt"
STUDENT = "--teacher.name llama --student.layers 1"
CYCLIC = "--schedule.name CyclicLR --schedule.args.base_lr 0 --schedule.args.max_lr 1"
COMMANDS = {
    "text": ("pretrain", TEXT),
    "demo": ("pretrain", "--model.tokenizer bytes"),
    "ids": ("pretrain", "--model.tokenizer bytes --data.train ids.npy --data.holdout 0"),
    "chat": ("finetune", PAIRS),
    "seq2seq": ("seq2seq", PAIRS),
    "classify": ("classify", f"{PAIRS} --data.text_column prompt --data.label_column topic"),
    "distil text": ("distill", f"{STUDENT} --data.train prose.txt"),
    "distil chat": ("distill", f"{STUDENT} --data.train pairs.jsonl"),
}
# A command, a flag that has no effect there, and what gives it one: more flags, or another command.
CASES = [
    ("text", "--schedule.floor 0.1 --schedule.name ExponentialLR --schedule.args.gamma 0.9", "text"),
    ("text", "--schedule.floor 0.2 --schedule.name constant", "--schedule.name wsd"),
    ("text", f"--optim.lr 1 {CYCLIC}", "text"),
    ("text", "--schedule.warmup_fraction 0.1 --schedule.warmup_steps 2", "--schedule.warmup_steps null"),
    ("text", "--beta2.init 0.9", "--beta2.c 0.8"),
    ("text", "--ramp.every 1", "--ramp.start 2"),
    ("text", "--ramp.start 8", "--batch_size 9"),
    ("text", "--guard.sigmas 3 --guard.spikes false", "--guard.spikes"),
    ("text", "--steps_per_epoch 5 --max_steps 9", "--eval.each_epoch"),
    ("text", "--checkpoint.best_mode max", "--eval.patience 2"),
    ("text", "--checkpoint.milestone_weights_only", "--checkpoint.milestones 5"),
    (
        "text",
        "--checkpoint.milestone_weights_only --checkpoint.milestones 5 --checkpoint.keep 0",
        "--checkpoint.keep 1",
    ),
    ("text", "--log.trackers tensorboard --log.tensorboard false", "--log.tensorboard"),
    ("text", "--log.project p", None),
    ("text", "--sample.prompts a --sample.tokens 0", "--sample.tokens 1"),
    ("text", "--sample.each_eval --log.tensorboard false", "--log.tensorboard"),
    ("chat", "--sample.temperature 0", "--sample.prompts a"),
    ("chat", "--sample.tokens 9", "--sample.prompts a"),
    ("text", "--model.from_scratch", "--model.name llama"),
    ("chat", "--lora.export merged", "--lora.rank 2"),
    ("distil text", "--kd.beta 0.5", "--kd.divergence jsd"),
    ("distil text", "--loss.z_loss 0.1 --kd.ce_weight 0", "--kd.ce_weight 0.1"),
    ("seq2seq", "--loss.packed", "chat"),
    ("classify", "--loss.packed false", "distil chat"),
    ("classify", "--loss.chunked false", "seq2seq"),
    ("text", "--data.shuffle_buffer 5", "--data.streaming"),
    ("text", "--data.shuffle_buffer 5 --data.streaming --shuffle false", "--shuffle"),
    ("chat", "--data.messages_column m --data.prompt_column prompt", None),
    ("distil text", "--data.train_on last", "distil chat"),
    ("distil text", "--data.chat_template plain", "distil chat"),
    ("distil text", "--data.template_args {mode}", None),
    ("chat", "--data.documents line", "text"),
    ("demo", "--data.documents line", "text"),
    ("distil chat", "--data.documents file", "distil text"),
    ("text", "--data.columns text", "--data.validation rows.csv"),
    ("chat", "--data.quoted false", None),
    ("text", "--data.token_dtype uint16", "ids"),
    ("ids", "--data.encoding cp1252", "text"),
    ("ids", "--data.special_tokens", "chat"),
    ("text", "--data.text_column prompt", "--data.validation pairs.jsonl"),
    ("text", "--data.config en", None),
    ("text", "--data.test.a.quoted true --data.test.a.path prose.txt", "--data.test.a.path rows.csv"),
    ("demo", "--data.documents line --data.train.path prose.txt --data.train.documents file", None),
]


@pytest.fixture(scope="module")
def _files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    save_model(folder / "llama")
    write_lines(folder / "pairs.jsonl", [{"prompt": "a" * n, "completion": "b", "topic": n % 2} for n in range(1, 21)])
    (folder / "rows.csv").write_text("text\none two\n")
    np.save(folder / "ids.npy", np.arange(900, dtype=np.uint16) % 250)
    return folder


@pytest.fixture
def preview(recipe, _files, tmp_path):
    shutil.copytree(_files, tmp_path, dirs_exist_ok=True)

    def run(command, flags, **options):
        name, own = COMMANDS[command]
        return recipe(f"{own} {flags} --preview 1", name, **options)

    return run


@pytest.mark.parametrize(("command", "flags", "cure"), CASES)
def test_a_flag_is_refused_until_it_has_an_effect(preview, capsys, command, flags, cure):
    assert preview(command, flags) == 2
    assert f"error: {flags.split()[0]} has no effect " in capsys.readouterr().err
    if cure:
        alone = f"--{flags.split('--')[1]}"
        assert (preview(cure, alone) if cure in COMMANDS else preview(command, f"{flags} {cure}")) == 0


@pytest.mark.parametrize(("command", "flags"), [("classify", "--loss.packed"), ("distil text", "--data.train_on all")])
def test_a_released_recipe_refuses_it_too(preview, capsys, command, flags):
    assert preview(command, flags, folder=ROOT / "tests/released/0.1.0/recipes") == 2
    assert "has no effect" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--eval.every 1", "--eval.each_epoch", "--eval.max_rows 2"])
def test_evaluation_needs_a_set(recipe, capsys, flag):
    assert recipe(f"{TINY} --data.train prose.txt --data.holdout 0 --max_steps 1 {flag}") == 2
    assert f"{flag.split()[0]} has no effect without a validation" in capsys.readouterr().err
    assert not Path("runs").exists()


def test_the_launchs_mode_and_layout_do_not_count(preview):
    training = "--optim.lr 0.1 --eval.every 2 --data.documents line --checkpoint.keep 1 --teacher.shard false"
    for mode in ("--eval.only", "--dry_run", "--parallel.timeout 5 --tune_allocator --alerts.quiet_minutes 1"):
        assert preview("distil text", f"{training} {mode}") == 0


def test_a_preset_gets_a_note_and_a_stored_config_none(preview, recipe, said):
    Path("mine.yaml").write_text("data: {train_on: last, columns: [a]}\nguard: {sigmas: 3}")
    flags = f"{COMMANDS['distil text'][1]} --data.seq_len 16 --max_steps 3 --stop_after 1 {QUICK}"
    assert recipe(f"{flags} --config mine.yaml --output_dir run", "distill") == 0
    assert said().count("has no effect") == 3 and "mine.yaml: data.train_on has no effect on plain text" in said()
    assert recipe("--config run/config.yaml --output_dir copy --preview 1", "distill") == 0
    assert recipe("--output_dir run --stop_after 1 --workers 0", "distill") == 0
    assert said().count("has no effect") == 3
    # A run that has such a setting is carried on by a command that repeats it, and by no other value.
    assert recipe(f"{flags} --output_dir run --data.train_on all", "distill") == 2
    assert recipe(f"{flags} --output_dir run --data.train_on last", "distill") == 0 and records("run")[-1]["step"] == 3


def test_a_presets_split_yields_to_a_file_and_an_empty_map_is_refused(recipe, capsys):
    Path("hub.yaml").write_text("data: {train: owner/name, split: train}")
    flags = "--model.tokenizer bytes --data.train prose.txt --prepare"
    assert recipe(f"{flags} --config hub.yaml") == 0
    assert recipe(f"{flags} --data.split train") == 2 and "--data.split has no effect" in capsys.readouterr().err
    assert recipe(f"{flags} --data.validation {{}}") == 2 and "is an empty map" in capsys.readouterr().err


OWN = """
from dataclasses import asdict, dataclass, replace
from toolkit import RecipeConfig, Settings, launch, setting
from toolkit.hooks import SampleConfig

@dataclass
class Adapters(Settings):
    rank: int = 0
    alpha: float = 1.0

@dataclass
class Config(RecipeConfig):
    sample: SampleConfig = setting(SampleConfig)
    lora: Adapters = setting(Adapters)

def main(config):
    {}

launch(main, Config)
"""


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("pass", 2),
        ("print(config.sample.tokens, config.optim.lr)", 2),
        ("print(config.sample.temperature)", 0),
        ("sample = config.sample; print(sample.temperature)", 0),
        ("print(getattr(config.sample, 'temperature'))", 0),
        ("print(asdict(config.sample))", 0),
        ("config.sample.prompts = ['a']", 0),
        ("replace(config.sample, prompts='a')", 0),
    ],
)
def test_a_recipe_may_give_a_flag_an_effect_of_its_own(recipe, tmp_path, code, status):
    Path("own.py").write_text(OWN.format(code))
    assert recipe("--sample.temperature 0.1 --lora.alpha 2", "own", tmp_path) == status


@pytest.mark.parametrize("folder", ["recipes", "tests/released/0.1.0/recipes"])
@pytest.mark.parametrize(("name", "flags"), [("distill", STUDENT), ("pretrain", "--model.name llama")])
def test_data_to_score_is_no_data_to_train_on(preview, recipe, capsys, folder, name, flags):
    flags += " --data.validation prose.txt --preview 1"
    assert recipe(flags, name, ROOT / folder) == 2 and "no --data.train" in capsys.readouterr().err
    assert recipe(f"{flags} --eval.only", name, ROOT / folder) == 0


def test_the_summary_says_when_beta2_first_moves(said):
    trainer({"max_steps": 1, "beta2.c": 0.8}).fit()
    assert "0.999, and first moves after 5,623 updates, which is past the end" in said()
    made = trainer({"max_steps": 9, "beta2.c": 0.8, "beta2.init": 0.7, "log.every": 1})
    after = {}
    for _ in made.steps():
        after[made.updates] = made.optimizer.param_groups[0]["betas"][1]
    assert "0.7, and first moves after 4 updates\n" in said()
    assert after[1] == after[4] == 0.7 < after[5]
