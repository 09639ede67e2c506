"""Every row on Trainer in docs/guides/from-trainer.md, against transformers' own Trainer."""

import dataclasses
import inspect
import json
import os
import re
import runpy
from functools import cache
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support import ROOT, flat
from tests.versions import TRAINER_NAMES
from toolkit import TrainConfig, Trainer, UsageError
from toolkit.flags import CommandLine, flags_of
from toolkit.optim import OptimConfig, build_optimizer
from toolkit.tasks import Classification

PAGE = (ROOT / "docs/guides/from-trainer.md").read_text().partition("\n## TRL")[0]
Config = runpy.run_path(str(ROOT / "recipes/classify.py"))["Config"]
ROWS = [
    {"input_ids": ids, "labels": int(ids[0]) % 3}
    for ids in torch.randint(20, (14, 5), generator=torch.Generator().manual_seed(0))
]
# One run, as each side spells it. SGD without clipping shows a wrongly scaled gradient.
ARGUMENTS = {
    "max_steps": 10,
    "per_device_train_batch_size": 4,
    "train_sampling_strategy": "sequential",
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0,
    "lr_scheduler_type": "constant",
}
FLAGS = "--batch_size 4 --shuffle false --optim.name sgd --optim.lr 0.1 --optim.max_grad_norm 0"


def table(heading):
    """The cells of each row of the table whose first column has this heading."""
    lines = re.search(rf"(?m)^\| `{re.escape(heading)}` \|.*\n\|-.*\n((?:\|.*\n)+)", PAGE)[1].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def code(cell):
    return re.findall(r"`([^`]+)`", cell)


def flag_names(text):
    return {
        name.partition(".args.")[0] + ".args" if ".args." in name else name for name in re.findall(r"--([\w.]+)", text)
    }


def model():
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 20,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    config = transformers.LlamaConfig(**sizes, mlp_bias=True, num_labels=3, pad_token_id=0, initializer_range=0.3)
    return transformers.LlamaForSequenceClassification(config)


class Run(NamedTuple):
    weights: torch.Tensor
    rates: list[float]
    eval_loss: float


def ours(flags, length="--max_steps 10", **options):
    config = CommandLine(Config, f"{FLAGS} {length} --log.every 1 --log.tensorboard false {flags}".split(), {}).config()
    collate = transformers.default_data_collator
    trained = options.pop("model", None) or model()
    trainer = Trainer(trained, Classification(config.loss), ROWS, config, collate=collate, evals=ROWS, **options)
    rates = [trainer.metrics["train/lr"] for _ in trainer.steps()]
    return Run(flat(trained), rates, trainer.metrics.get("eval/validation/loss"))


@pytest.fixture(autouse=True, scope="module")
def _quick_parsing():
    """Each parse of flags reads the configs' source for the help texts."""
    with mock.patch.object(inspect, "getsource", cache(inspect.getsource)):
        yield


@pytest.fixture
def theirs(tmp_path):
    def run(arguments, **options):
        quiet = {"output_dir": tmp_path / "theirs", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
        trained = options.pop("model", None) or model()
        try:
            with mock.patch.dict(os.environ):
                args = transformers.TrainingArguments(**{**ARGUMENTS, **quiet, "use_cpu": True, **arguments})
                trainer = transformers.Trainer(trained, args, train_dataset=ROWS, eval_dataset=ROWS, **options)
                trainer.train()
                rates = [each["learning_rate"] for each in trainer.state.log_history if "learning_rate" in each]
                return Run(flat(trained), rates, trainer.evaluate()["eval_loss"])
        finally:  # Accelerate's state is shared by the whole process.
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()

    return run


def assert_same_weights(found, expected):
    assert (found.weights - expected.weights).norm() < 1e-4 * (expected.weights - flat(model())).norm()


# Rows that promise Trainer's numbers, by their first name: its arguments, and the flags that the row gives for them.
SAME_WEIGHTS = {
    "learning_rate": ({"learning_rate": 0.3, "max_grad_norm": 0.5}, "--optim.lr 0.3 --optim.max_grad_norm 0.5"),
    "weight_decay": ({"weight_decay": 0.2}, "--optim.weight_decay 0.2"),
    "optim": ({"optim_args": "momentum=0.5"}, "--optim.name sgd --optim.args.momentum 0.5"),
    "label_smoothing_factor": ({"label_smoothing_factor": 0.2}, "--loss.label_smoothing 0.2"),
    "activation_checkpointing": ({"activation_checkpointing": True}, "--activation_checkpointing"),
    "train_sampling_strategy": ({"train_sampling_strategy": "sequential"}, "--shuffle false"),
}
# Rows with a test of their own below.
TESTED = {
    *("num_train_epochs", "max_steps", "per_device_train_batch_size", "adam_beta1", "lr_scheduler_type"),
    *("warmup_steps", "optimizers"),
}
# Rows that only name a counterpart.
NAMED = {
    *("output_dir", "seed", "auto_find_batch_size", "bf16", "torch_compile", "average_tokens_across_devices"),
    *("logging_steps", "eval_strategy", "per_device_eval_batch_size", "do_eval", "save_steps", "save_only_model"),
    "eval_on_start",
    *("load_best_model_at_end", "resume_from_checkpoint", "ignore_data_skip", "dataloader_num_workers"),
    *("torch_empty_cache_steps", "fsdp", "ddp_timeout", "deepspeed"),
    *("train_dataset", "compute_loss_func", "compute_metrics", "callbacks"),
}


def test_every_row_has_a_check():
    rows = table("TrainingArguments") + table("Trainer(...)")
    assert sorted(code(row[0])[0] for row in rows) == sorted([*SAME_WEIGHTS, *TESTED, *NAMED])
    assert PAGE.count("\n|---") == 4


@TRAINER_NAMES
def test_every_name_exists_on_its_side():
    arguments = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    for there, _ in table("TrainingArguments"):
        assert set(code(there)) <= arguments
    for there, here in table("Trainer(...)"):
        assert set(code(there)) <= inspect.signature(transformers.Trainer).parameters.keys()
        assert {name for name in code(here) if not name.startswith("--")} <= inspect.signature(
            Trainer
        ).parameters.keys()
    known = {flag.name for flag in flags_of(Config())}
    assert flag_names(PAGE) - known == {"config_file"}  # That one is Accelerate's.
    examples = [flags for flags in code(PAGE.replace("```", "")) if flags.startswith("--") and " " in flags]
    CommandLine(Config, " ".join(examples).split(), {}).config()


def test_the_defaults_are_as_stated():
    there, here = transformers.TrainingArguments, TrainConfig()
    assert (there.num_train_epochs, there.seed, there.weight_decay, there.warmup_steps) == (3, 42, 0, 0)
    assert (there.save_total_limit, here.checkpoint.keep, here.seed, here.log.tensorboard) == (None, 3, 0, True)
    assert there.ddp_timeout == here.parallel.timeout * 60
    assert build_optimizer(model(), here.optim).defaults["weight_decay"] == 0.01
    assert len(ours("", length="").rates) == 4


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=TRAINER_NAMES) if name == "activation_checkpointing" else name for name in SAME_WEIGHTS],
)
def test_a_row_gives_the_same_weights(name, theirs):
    arguments, flags = SAME_WEIGHTS[name]
    row = next(row for row in table("TrainingArguments") if code(row[0])[0] == name)
    assert arguments.keys() <= set(code(row[0])) and flag_names(flags) <= flag_names(row[1])
    found, expected = ours(flags), theirs(arguments)
    assert_same_weights(found, expected)
    assert (found.eval_loss == pytest.approx(expected.eval_loss, rel=1e-4)) == (name != "label_smoothing_factor")


def test_the_length_of_a_run(theirs):
    assert_same_weights(ours("", length="--epochs 2"), theirs({"max_steps": -1, "num_train_epochs": 2}))
    assert len(theirs({"num_train_epochs": 1}).rates) == 10 and len(ours("--epochs 1").rates) == 4


def test_accumulation(theirs):
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    flags = "--micro_batch_size 2 --batch_size 6"
    averaging = model()
    averaging.accepts_loss_kwargs = False
    assert_same_weights(ours(flags), theirs(arguments, model=averaging))
    assert_same_weights(ours(f"{flags} --optim.lr 0.3", "--max_steps 2"), theirs({**arguments, "max_steps": 2}))


def test_adams_arguments(theirs):
    found = ours("--optim.name adamw --optim.weight_decay 0 --optim.args.betas [0.8,0.9] --optim.args.eps 0.01")
    assert_same_weights(
        found, theirs({"optim": "adamw_torch", "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 0.01})
    )


def test_a_vector_that_is_no_bias_or_norm_decays_only_there():
    scaled = model()
    scaled.layer_scale = torch.nn.Parameter(torch.ones(8))
    names = {parameter: name for name, parameter in scaled.named_parameters()}
    groups = build_optimizer(scaled, OptimConfig(weight_decay=0.1)).param_groups
    here = {names[parameter] for group in groups if group["weight_decay"] for parameter in group["params"]}
    assert set(transformers.Trainer.get_decay_parameter_names(None, scaled)) == here | {"layer_scale"}


def test_the_warm_up_is_one_step_ahead(theirs):
    there = theirs({"lr_scheduler_type": "linear", "warmup_steps": 0.32}).rates
    assert there[0] == 0
    assert ours("--schedule.name linear --schedule.warmup_steps 4").rates == pytest.approx(there[1:5] + there[4:])
    assert ours("--schedule.warmup_fraction 0.32").rates == ours("--schedule.warmup_steps 3").rates


def test_a_passed_optimizer_and_scheduler(theirs):
    def parts():
        trained = model()
        optimizer = torch.optim.SGD(trained.parameters(), lr=0.1, momentum=0.5)
        return trained, optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 2, 10)

    trained, optimizer, scheduler = parts()
    expected = theirs({}, model=trained, optimizers=(optimizer, scheduler))
    trained, optimizer, scheduler = parts()
    found = ours("--optim.name null --optim.lr null", model=trained, optimizer=optimizer, scheduler=scheduler)
    assert_same_weights(found, expected)


OPTIMIZERS = {name: code(here)[0] for there, here in table("optim") for name in code(there)}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_takes_the_same_steps_across_a_resume(name, theirs, tmp_path):
    flags = f"{OPTIMIZERS[name]} --optim.lr 0.003 --optim.weight_decay 0.1 --output_dir {tmp_path / 'ours'}"
    assert len(ours(f"{flags} --stop_after 3").rates) == 3
    found = ours(flags)
    assert len(found.rates) == 7
    assert_same_weights(found, theirs({"optim": name, "learning_rate": 0.003, "weight_decay": 0.1}))


def test_torchs_adafactor_takes_smaller_steps():
    torchs, trainers = (
        ours(f"{flags} --optim.lr 0.001") for flags in ("--optim.name adafactor", OPTIMIZERS["adafactor"])
    )
    assert (torchs.weights - flat(model())).norm() < 0.5 * (trainers.weights - flat(model())).norm()


def test_adafactor_is_refused_where_it_cannot_work():
    with pytest.raises(UsageError, match="relative_step false"):
        ours("--optim.name transformers.Adafactor --optim.lr null")
    sharded = torch.nn.Linear(2, 2)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        fully_shard(sharded, mesh=init_device_mesh("cpu", (2,)))
        for flags in (OPTIMIZERS["adafactor"], "--optim.name adafactor"):
            with pytest.raises(UsageError, match="cannot update weights that FSDP2"):
                build_optimizer(sharded, CommandLine(Config, flags.split(), {}).config().optim)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("row", table("lr_scheduler_type"), ids=lambda row: code(row[0])[0])
def test_a_schedule_gives_the_same_rates(row, theirs):
    names, arguments, flags = map(code, row)
    assert set(names) <= {kind.value for kind in transformers.SchedulerType}
    if not flags:
        assert row[2] == "No counterpart"
        return
    keywords = json.loads(arguments[0]) if arguments else {}
    expected = theirs({"lr_scheduler_type": names[0], "lr_scheduler_kwargs": keywords, "warmup_steps": 2})
    found = ours(f"--schedule.warmup_steps 2 --schedule.floor 0.1 {flags[0]}")  # Some recipes have a floor.
    first = 0 if names[0] == "constant" else 2
    assert found.rates[first:] == pytest.approx(expected.rates[first:])


def test_a_schedule_of_transformers_gives_the_same_weights_across_a_resume(theirs, tmp_path):
    flags = re.search(r"(?m)^--schedule.name transformers.*", PAGE)[0] + f" --output_dir {tmp_path / 'ours'}"
    ours(f"{flags} --stop_after 3")
    assert_same_weights(ours(flags), theirs({"lr_scheduler_type": "inverse_sqrt", "warmup_steps": 2}))
