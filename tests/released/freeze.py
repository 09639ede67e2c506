"""Write this version's folder in tests/released, once, as it is released: `python -m tests.released.freeze`."""

import re
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import yaml
from safetensors.torch import save_file

from docs import generate
from tests.recipes.support import write_lines
from tests.released.support import HERE, weights_at
from tests.support import ROOT, finish, records, start, start_launcher

INPUTS = ("base", "bert", "t5", "text.txt", "other.txt", "chats.jsonl", "chatml.jinja", "labelled.jsonl", "pairs.jsonl")
# With its usual eps, Adam turns the rounding of another machine into whole steps where a gradient is near 0.
COMMON = "--batch_size 2 --optim.lr 0.003 --optim.args.eps 1e-3 --log.every 1 --log.tensorboard false"
TEXT = "--data.train text.txt --data.seq_len 16 --sample.tokens 0"
CHATS = "--data.train chats.jsonl --data.chat_template chatml.jinja"
SIZES = {"vocab_size": 280, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
SMALL = " ".join(f"--model.overrides.{name} {size}" for name, size in SIZES.items())
MIXTURE = "--data.train.a.path text.txt --data.train.a.weight 2 --data.train.b.path other.txt --data.train.b.weight 1"
# Each run's recipe, flags and layout. Between them they store every kind of state. Each takes 5 steps.
RUNS = {
    "bpe": ("pretrain", f"{TEXT} {SMALL} --beta2.c 0.8 --eval.at_start", None),
    "token budget": ("pretrain", f"--model.name base {MIXTURE} --data.seq_len 16 --max_tokens 135", None),
    "stream": ("pretrain", f"--model.name base {TEXT} --data.streaming --data.shuffle_buffer 4", None),
    "8-bit state": ("pretrain", f"--model.name base {TEXT} --optim.name adamw8bit", None),
    "sharded": ("pretrain", f"--model.name base {TEXT}", "cpu_fsdp"),
    "pipeline": ("pretrain", f"--model.name base {TEXT} --seed 1", "cpu_ddp --parallel.pipeline 2"),
    "lora": ("finetune", f"--model.name base {CHATS} --lora.rank 2 --lora.export adapter", None),
    "qlora": ("finetune", f"--model.name base {CHATS} --lora.rank 2 --model.quantize nf4", None),
    "dpo": ("dpo", "--model.name base --data.train preferences.jsonl", None),
    "best": ("classify", "--model.name bert --data.train labelled.jsonl --eval.every 1 --checkpoint.best loss", None),
    "seq2seq": ("seq2seq", "--model.name t5 --data.train pairs.jsonl --data.holdout 0.2", None),
    "pruned": ("distill", f"--teacher.name base --student.size 0.7 --kd.hidden_weight 1 {TEXT}", None),
    "cached": (
        "distill",
        f"--teacher.name base --student.layers 1 {CHATS} --teacher.top_k 4 --teacher.cache cache",
        None,
    ),
}
# Those that the guides show, beside the members in the reference.
ATTRIBUTES = {
    "Trainer": ["config", "model", "task", "hooks", "engine", "optimizer", "accelerator", "clock"],
    "Engine": ["model", "optimizer", "scheduler", "accelerator", "device"],
    "Step": ["number", "loss", "grad_norm", "updated", "reason", "kind"],
    "StepContext": ["step", "seed", "training", "model", "device", "trial", "sharded"],
    "Sample": ["prompt", "tokens", "cut_off"],
}


def store_runs(folder):
    """Stop each run after step 2, and keep the weights that a copy of it reaches."""
    with tempfile.TemporaryDirectory() as scratch:
        work, ended, listed = Path(scratch, "stored"), Path(scratch, "ended"), {}
        for name in INPUTS:
            source = HERE / "0.1.0/stored" / name
            (shutil.copytree if source.is_dir() else shutil.copy)(source, work / name)
        pairs = [{"prompt": "a" * size, "chosen": "bb", "rejected": "c"} for size in range(1, 21)]
        write_lines(work / "preferences.jsonl", pairs)
        shutil.copytree(folder / "recipes", work / "recipes")

        def launch(recipe, flags, layout, cwd):
            config, *more = (layout or "").split() or [None]
            command = [f"recipes/{recipe}.py", *flags.split(), *more, "--workers", "0"]
            options = {"cwd": cwd, "XDG_CACHE_HOME": f"{scratch}/cache"}
            finish(
                start_launcher(config, *command, **options) if config else start(sys.executable, *command, **options)
            )

        for title, (recipe, flags, layout) in RUNS.items():
            length = "" if "--max_tokens" in flags else " --max_steps 5"
            before, flags = set(work.glob("runs/*")), f"{flags} {COMMON}{length}"
            launch(recipe, f"{flags} --stop_after 2", layout, work)
            (run,) = set(work.glob("runs/*")) - before
            listed[title] = {"recipe": recipe, "flags": flags, "folder": str(run.relative_to(work))}

        shutil.copytree(work, ended)
        (work / "ends").mkdir()
        for title, (recipe, _, layout) in RUNS.items():
            run = ended / listed[title]["folder"]
            launch(recipe, listed[title]["flags"], layout, ended)
            assert records(run)[-1]["step"] == 5, (title, records(run)[-1])
            save_file(weights_at(run, 5), work / "ends" / f"{run.name}.safetensors")
            listed[title]["last record"] = {
                key: value for key, value in records(run)[-1].items() if "speed/" not in key
            }
        (work / "runs.yaml").write_text(yaml.safe_dump(listed, width=120))
        # Logs and these files name the machine, and no resume needs them.
        left_out = shutil.ignore_patterns("recipes", "logs", "lock", "owner.json", "heartbeat.json")
        shutil.copytree(work, folder / "stored", ignore=left_out)


def copy_programs(folder):
    shutil.copytree(ROOT / "recipes", folder / "recipes", ignore=shutil.ignore_patterns("configs", "__pycache__"))
    shutil.copytree(ROOT / "docs/notebooks", folder / "manual")
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        if examples := re.findall(r"```python\n.*?```\n", page.read_text(), re.DOTALL):
            (folder / "manual" / page.name.lower()).write_text("\n".join(examples))
    tutorial = (ROOT / "docs/tutorials/own-architecture.md").read_text()
    (folder / "recipes/convolution.py").write_text("\n\n".join(re.findall(r"```py\n(.*?)```", tutorial, re.DOTALL)))


def list_interface(folder):
    flags = {recipe: [flag.name for flag in generate.recipe_flags(recipe)] for recipe in generate.RECIPES}
    shared = [name for name in flags["pretrain"] if all(name in each for each in flags.values())]
    listed = {
        "python": {
            package: [generate.entry(*each) for each in generate.public_names(package).items()]
            for package in generate.PACKAGES
        },
        "flags": {"all": shared}
        | {recipe: [each for each in own if each not in shared] for recipe, own in flags.items()},
        "commands": {
            name: [word for action in parser._actions[1:] for word in action.option_strings or [action.metavar]]
            for name, parser in generate.commands().items()
        },
        "attributes": ATTRIBUTES,
    }
    (folder / "interface.yaml").write_text(yaml.safe_dump(listed, width=120, sort_keys=False))


if __name__ == "__main__":
    release = HERE / tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    release.mkdir()
    copy_programs(release)
    list_interface(release)
    store_runs(release)
