"""Write the reference pages of flags, commands and the Python interface from the source. Run by `make docs`."""

import argparse
import inspect
import runpy
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from toolkit import Hook, Settings, Task
from toolkit.cli import build_parser
from toolkit.flags import Flag, flags_of, section_help, spelt
from toolkit.settings import alternatives

DOCS = Path(__file__).parent
RECIPES = ("pretrain", "finetune", "dpo", "seq2seq", "classify", "distill")
PACKAGES = (
    "toolkit",
    *(f"toolkit.{name}" for name in ("data", "models", "tasks", "metrics", "hooks", "optim", "harness")),
)
GENERATED = "<!-- Written by `make docs`. Edit the docstrings instead. -->"

# The public members. A class also has those of the public classes that it derives from.
MEMBERS = {
    "Trainer": (
        "fit steps evaluate stop record file no_timeout step updates epoch last_step finished export_step metrics "
        "listed"
    ),
    "Engine": "__call__ run accumulating backward step",
    "Runner": "__call__ run gather",
    "StepContext": "current run gather any",
    "CausalLM": "log_probs",
    "Task": " ".join(name for name, member in vars(Task).items() if inspect.isfunction(member) and member.__doc__),
    "Hook": " ".join(name for name, member in vars(Hook).items() if inspect.isfunction(member)),
    "Settings": "from_dict to_dict",
    "RecipeConfig": "monitors require needs_data",
    "Run": "name config metrics seconds rollbacks state plot status",
    "Metric": "measure compute",
    "Corpus": "prepare",
    "Examples": "prepare",
    "Chat": "teach_stops",
    "Pairs": "teach_language",
    "Labelled": "model_fields",
    "DataConfig": "given has_validation",
    "ModelConfig": "pretrained",
    "StudentConfig": "given needs_training_rows",
    "KDConfig": "uses_teacher",
    "TeacherCache": "attach",
    "Schedules": "step count current state_dict load_state_dict",
}
# What a section is for, where its class differs between recipes.
SEVERAL_CLASSES = {
    "": "The run's folder, length, batches and precision, and ways to try a run without training.",
    "eval": "When to evaluate, on how many rows, with which metrics, and on which benchmarks.",
    "data": "Where the training, validation and test data are, how to read them, and how they become rows.",
    "generate": "How the model generates the texts that --eval.metrics scores.",
}
RECEIVED = {"Sample", "StepContext"}  # Users are given these, and do not make them.


def recipe_config(recipe: str) -> Settings:
    names = runpy.run_path(str(DOCS.parent / "recipes" / f"{recipe}.py"))
    return names["Config"].from_dict(names["DEFAULTS"])


def recipe_flags(recipe: str) -> list[Flag]:
    return list(flags_of(recipe_config(recipe)))


def flags_page() -> str:
    uses: dict[tuple[str, str], dict[str, Flag]] = defaultdict(dict)
    for recipe in RECIPES:
        for flag in recipe_flags(recipe):
            uses[flag.name, flag.help][recipe] = flag
    kinds = {leaf.name: leaf.kind for recipe in RECIPES for leaf in recipe_config(recipe).leaves()}
    sections: dict[str, list[str]] = defaultdict(list)
    about: dict[str, dict[str, None]] = defaultdict(dict)
    for (name, text), flags in uses.items():
        defaults: dict[str, list[str]] = defaultdict(list)
        for recipe, flag in flags.items():
            defaults["unset" if flag.default in (None, "", [], {}) else f"`{spelt(flag.default)}`"].append(recipe)
        usual = max(defaults, key=lambda default: len(defaults[default]))
        others = [f"{default} in {', '.join(recipes)}" for default, recipes in defaults.items() if default != usual]
        kind = alternatives(next(iter(flags.values())).kind)[0]
        text += f" One of {', '.join(get_args(kind))}." if get_origin(kind) is Literal else ""
        text += f" *Only in {', '.join(flags)}.*" * (len(flags) < len(RECIPES))
        mark = kinds.get(name, "launch")  # A secret has no leaf.
        section = name.rpartition(".")[0]
        about[section] |= {section_help(flag.section): None for flag in flags.values()}
        sections[section].append(f"| `--{name}` | {'; '.join([usual, *others])} | {mark} | {_cell(text)} |")
    lines = ["# Flags", "", GENERATED, ""]
    lines += ["Each flag is also a key of the YAML file given by `--config`, and a field of the config in Python."]
    lines += ["The defaults are the recipes'. A `TrainConfig` has a constant rate, no workers and no timed saves."]
    lines += [
        "A flag's [kind](settings.md#runs-and-folders) says whether it starts a new run, and whether a resume keeps it."
    ]
    for section, rows in sections.items():
        text = SEVERAL_CLASSES[section] if len(about[section]) > 1 or not section else next(iter(about[section]))
        lines += ["", f"## {section or 'The run'}", "", _cell(text), ""]
        lines += ["| Flag | Default | Kind | Meaning |", "|---|---|---|---|", *rows]
    return "\n".join(lines) + "\n"


def commands_page() -> str:
    lines = ["# Commands", "", GENERATED, "", "`toolkit COMMAND --help` prints the same."]
    for name, parser in commands().items():
        lines += ["", f"## toolkit {name}", "", _cell(parser.description), "", "| Argument | Meaning |", "|---|---|"]
        for action in parser._actions:
            if action.dest != "help":
                value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
                typed = f"{', '.join(action.option_strings)} {value}".strip()
                choices = f" One of {', '.join(action.choices)}." if action.choices else ""
                lines.append(f"| `{typed}` | {_cell(action.help + choices)} |")
        if parser.epilog:
            lines += ["", _cell(parser.epilog)]
    return "\n".join(lines) + "\n"


def commands() -> dict[str, argparse.ArgumentParser]:
    (action,) = (each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    return action.choices


def public_names(package: str) -> dict[str, Any]:
    """With the public members of its classes, as Class.member."""
    module, found = import_module(package), {}
    for name in module.__all__:
        found[name] = thing = getattr(module, name)
        found |= {f"{name}.{member}": getattr(thing, member) for member in MEMBERS.get(name, "").split()}
    return found


def entry(name: str, thing: Any) -> str:
    """A name, with its signature if users call it."""
    is_config = isinstance(thing, type) and issubclass(thing, Settings)
    return name if is_config or name in RECEIVED else name + signature(thing)


def api_page() -> str:
    lines = ["# Python interface", "", GENERATED, ""]
    lines += ["These are public, with the attributes that [the guide](../guides/extending.md) names or a recipe uses."]
    lines += ["The fields of each config class are [flags](flags.md). Everything else may change in any release."]
    for package in PACKAGES:
        lines += ["", f"## {package}", "", "| Name | What |", "|---|---|"]
        for name, thing in public_names(package).items():
            text = " ".join((thing.__doc__ or "").split())
            if not text or text.startswith(f"{name}("):  # What a dataclass writes for itself.
                raise ValueError(f"{name} is public, and needs a docstring.")
            lines.append(f"| `{entry(name, thing)}` | {_cell(text)} |")
    return "\n".join(lines) + "\n"


def signature(thing: Any) -> str:
    """Without types and `self`. Empty for what is not called."""
    if not callable(thing) or (isinstance(thing, type) and issubclass(thing, Exception)):
        return ""
    parameters = inspect.signature(thing).parameters.values()
    shown = [each for each in parameters if each.name != "self" and not each.name.startswith("_")]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in shown]))


def _cell(text: str) -> str:
    parts = text.replace("|", "\\|").split("`")  # Every other part is code, where nothing is markup.
    parts[::2] = [part.replace("<", "&lt;").replace("**", "\\*\\*").replace(".*.", ".\\*.") for part in parts[::2]]
    return "`".join(parts)


PAGES = {"reference/flags.md": flags_page, "reference/commands.md": commands_page, "reference/api.md": api_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
