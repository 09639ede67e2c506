"""What interface.yaml lists has been released, and must keep working. Add to that file, and never take from it."""

import inspect
import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from docs import reference
from tests.recipes.support import QUICK, save_model
from tests.support import TINY, records, trainer
from toolkit.cli import main as toolkit

RELEASED = yaml.safe_load((Path(__file__).parent / "interface.yaml").read_bytes())


def breaks(released, current):
    """The parameters with which a call that fits the released signature would fail, or mean something else."""
    old, new = (inspect.signature(eval(f"lambda {text[1:-1]}: 0")).parameters for text in (released, current))
    changed = [
        name for name, each in old.items() if name not in new or each.default not in (each.empty, new[name].default)
    ]
    moved = [
        a
        for a, b in zip(old, new, strict=False)
        if old[a].kind <= inspect.Parameter.VAR_POSITIONAL and (a, old[a].kind) != (b, new[b].kind)
    ]
    needed = [name for name, each in new.items() if name not in old and each.default is each.empty]
    return changed + moved + needed


@pytest.mark.parametrize(
    "current", ["(a, c=1)", "(b, a)", "(a, *, b=1)", "(a, b=2)", "(a, b=1, *, c)", "(a, c=0, b=1)"]
)
def test_a_break_is_told_from_an_addition(current):
    assert breaks("(a, b=1)", current) and not breaks("(a, b=1)", "(a, b=1, c=2, *, d=3)")


@pytest.mark.parametrize("package", reference.PACKAGES)
def test_names_and_arguments(package):
    module, listed = import_module(package), RELEASED["python"][package]
    names = []
    for entry in listed:
        name, signature = re.fullmatch(r"([\w.]+)(.*)", entry).groups()
        thing = reduce(getattr, name.split("."), module)
        assert not (signature and breaks(signature, reference.signature(thing))), entry
        names.append(name)
    members = [f"{name}.{member}" for name in module.__all__ for member in reference.MEMBERS.get(name, "").split()]
    assert {*module.__all__, *members} == set(names)


def test_attributes():
    made = trainer({})
    for thing, kind in ((made, "Trainer"), (made.engine, "Engine"), (next(made.steps()), "Step")):
        assert not [name for name in RELEASED["attributes"][kind] if not hasattr(thing, name)]


@pytest.mark.parametrize("name", reference.RECIPES)
def test_flags(name):
    assert {flag.name for flag in reference.recipe_flags(name)} == {*RELEASED["flags"]["all"], *RELEASED["flags"][name]}


@pytest.mark.parametrize(("command", "options"), RELEASED["commands"].items())
def test_commands(command, options, capsys):
    with pytest.raises(SystemExit, match="0"):
        toolkit([command, "--help"])
    assert set(options) <= set(re.findall(r"[-\w]+", capsys.readouterr().out))


def test_metric_keys_and_the_default_folder(recipe):
    """With another name for its folder, the same command would start over after an upgrade."""
    save_model("base")
    mixture = "--data.train.a prose.txt --data.train.b prose.txt --loss.z_loss 1e-5 --monitor.speed --monitor.health"
    assert recipe(f"{TINY} {mixture} --max_steps 1") == 0
    assert (
        recipe(f"{QUICK} --teacher.name base --student.layers 1 --data.train prose.txt --max_steps 1", "distill") == 0
    )
    assert {folder.name for folder in Path("runs").iterdir()} == set(RELEASED["metrics"])
    for folder, keys in RELEASED["metrics"].items():
        assert set(keys) <= set(records(Path("runs", folder))[-1])
