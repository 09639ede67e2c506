"""Write flags.md and api.md from the source. Run by `make docs`."""

import inspect
import runpy
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from toolkit import Hook, Settings, Task
from toolkit.flags import Flag, flags_of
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
    "Trainer": "fit steps evaluate stop record file step updates epoch last_step finished export_step metrics listed",
    "Engine": "__call__ run accumulating backward step",
    "Runner": "__call__ run gather",
    "StepContext": "current run gather",
    "CausalLM": "log_probs",
    "Task": " ".join(name for name, member in vars(Task).items() if inspect.isfunction(member) and member.__doc__),
    "Hook": " ".join(name for name, member in vars(Hook).items() if inspect.isfunction(member)),
    "Settings": "from_dict to_dict",
    "RecipeConfig": "monitors require",
    "Run": "name config metrics seconds rollbacks state plot status",
    "Metric": "measure compute",
    "Corpus": "prepare",
    "Examples": "prepare",
    "Chat": "teach_stops",
    "Pairs": "teach_language",
    "Labelled": "model_fields",
    "DataConfig": "given has_validation",
    "ModelConfig": "pretrained",
    "TeacherCache": "attach",
    "Schedules": "step current state_dict load_state_dict",
}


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
    for (name, text), flags in uses.items():
        defaults: dict[str, list[str]] = defaultdict(list)
        for recipe, flag in flags.items():
            defaults["unset" if flag.default in (None, "", [], {}) else f"`{_yaml(flag.default)}`"].append(recipe)
        usual = max(defaults, key=lambda default: len(defaults[default]))
        others = [f"{default} in {', '.join(recipes)}" for default, recipes in defaults.items() if default != usual]
        kind = alternatives(next(iter(flags.values())).kind)[0]
        text += f" One of {', '.join(get_args(kind))}." if get_origin(kind) is Literal else ""
        text += f" *Only in {', '.join(flags)}.*" * (len(flags) < len(RECIPES))
        mark = {"experiment": "", "upkeep": "upkeep"}.get(kinds.get(name, ""), "launch")
        sections[name.rpartition(".")[0]].append(
            f"| `--{name}` | {'; '.join([usual, *others])} | {mark} | {_cell(text)} |"
        )
    lines = ["# Flags", "", GENERATED, ""]
    lines += ["Each flag is also a key of the YAML file given by `--config`, and a field of the config in Python."]
    lines += ["The defaults are the recipes'. A `TrainConfig` has a constant rate, no workers and no timed saves."]
    lines += ["A flag without a [kind](settings.md#runs-and-folders) is part of the experiment."]
    for section, rows in sections.items():
        lines += [
            "",
            f"## {section or 'The run'}",
            "",
            "| Flag | Default | Kind | Meaning |",
            "|---|---|---|---|",
            *rows,
        ]
    return "\n".join(lines) + "\n"


def api_page() -> str:
    lines = ["# Python interface", "", GENERATED, ""]
    lines += ["These are public, with the attributes that [extending](extending.md) names or a recipe uses."]
    lines += ["The fields of each config class are [flags](flags.md). Everything else may change in any release."]
    for package in map(import_module, PACKAGES):
        lines += ["", f"## {package.__name__}", "", "| Name | What |", "|---|---|"]
        for name in package.__all__:
            lines.append(_row(name, getattr(package, name)))
            for member in MEMBERS.get(name, "").split():
                lines.append(_row(f"{name}.{member}", getattr(getattr(package, name), member)))
    return "\n".join(lines) + "\n"


def _row(name: str, thing: Any) -> str:
    is_config = isinstance(thing, type) and issubclass(thing, Settings)
    text = " ".join((thing.__doc__ or "").split())
    if is_config and text.startswith(f"{name}("):  # What a dataclass writes for itself.
        text = "A section of settings."
    return f"| `{name}{'' if is_config else signature(thing)}` | {_cell(text)} |"


def signature(thing: Any) -> str:
    """Without types and `self`. Empty for what is not called."""
    if not callable(thing) or (isinstance(thing, type) and issubclass(thing, Exception)):
        return ""
    parameters = inspect.signature(thing).parameters.values()
    shown = [each for each in parameters if each.name != "self" and not each.name.startswith("_")]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in shown]))


def _yaml(value: Any) -> str:
    return ",".join(value) if isinstance(value, list) else str(value).lower() if isinstance(value, bool) else str(value)


def _cell(text: str) -> str:
    parts = text.replace("|", "\\|").split("`")  # Every other part is code, where nothing is markup.
    parts[::2] = [part.replace("<", "&lt;").replace("**", "\\*\\*").replace(".*.", ".\\*.") for part in parts[::2]]
    return "`".join(parts)


PAGES = {"flags.md": flags_page, "api.md": api_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), encoding="utf-8")
