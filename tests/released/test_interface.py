"""What an interface.yaml lists has been released. It keeps working, unless the changelog gives the upgrade step."""

import inspect
import re
from functools import reduce
from importlib import import_module

import pytest
import yaml

from docs import generate
from tests.recipes.support import QUICK, save_model
from tests.released.support import RELEASES
from tests.support import ROOT, TINY, records, trainer
from toolkit import StepContext
from toolkit.cli import main as toolkit
from toolkit.models import Sample

LISTS = {release.name: yaml.safe_load((release / "interface.yaml").read_bytes()) for release in RELEASES}


def each_of(section):
    """A section's entries in every release, as (name, what is listed)."""
    return [
        pytest.param(*entry, id=f"{version}-{entry[0]}")
        for version, own in LISTS.items()
        for entry in own[section].items()
    ]


def unexplained(names, changelog=None):
    """Those of `names` that have no row in the changelog of the form | Removed `name` | The step to take |."""
    text = (ROOT / "CHANGELOG.md").read_text() if changelog is None else changelog
    rows = [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| Removed")]
    explained = {name for row in rows if len(row) > 1 for name in re.findall(r"`(?:--)?([^`]+)`", row[0])}
    return sorted(set(names) - explained)


def test_a_removal_needs_its_upgrade_step():
    changelog = "| Removed `--a.b` and `C.d` | Use `e` |\n| Removed `f` | |\n`g` is quicker."
    assert unexplained(["a.b", "C.d", "e", "f", "g"], changelog) == ["e", "f", "g"]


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


@pytest.mark.parametrize(("package", "listed"), each_of("python"))
def test_names_and_arguments(package, listed):
    module, broken = import_module(package), []
    for entry in listed:
        name, signature = re.fullmatch(r"([\w.]+)(.*)", entry).groups()
        thing = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
        if thing is None or (signature and breaks(signature, generate.signature(thing))):
            broken.append(name)
    assert not unexplained(broken)


@pytest.mark.parametrize(("kind", "names"), each_of("attributes"))
def test_attributes(kind, names):
    made = trainer({})
    things = (made, made.engine, next(made.steps()), StepContext(made.engine, 1, 0, True), Sample([1]))
    (thing,) = (each for each in things if type(each).__name__ == kind)
    assert not unexplained(f"{kind}.{name}" for name in names if not hasattr(thing, name))


@pytest.mark.parametrize(("name", "flags"), each_of("flags"))
def test_flags(name, flags):
    for each in generate.RECIPES if name == "all" else [name]:
        assert not unexplained(set(flags) - {flag.name for flag in generate.recipe_flags(each)})


@pytest.mark.parametrize(("command", "options"), each_of("commands"))
def test_commands(command, options, capsys):
    with pytest.raises(SystemExit, match="0"):
        toolkit([command, "--help"])
    assert not unexplained(set(options) - set(re.findall(r"[-\w.]+\w|-\w", capsys.readouterr().out)))


def test_metric_keys(recipe):
    """Those of later releases are in the last records of their stored runs."""
    save_model("base")
    mixture = "--data.train.a prose.txt --data.train.b prose.txt --loss.z_loss 1e-5 --monitor.speed --monitor.health"
    assert recipe(f"{TINY} {mixture} --max_steps 1 --output_dir pretrain") == 0
    student = "--teacher.name base --student.layers 1 --data.train prose.txt"
    assert recipe(f"{QUICK} {student} --max_steps 1 --output_dir distill", "distill") == 0
    for folder, keys in LISTS["0.1.0"]["metrics"].items():
        assert not unexplained(set(keys) - set(records(folder)[-1]))
