"""The direction of imports, as docs/internals/architecture.md draws it. Typing-only and local imports count."""

import ast
import re
import tomllib

import networkx

from tests.support import ROOT

# From the bottom up. A module may import those of its own package, and of the layers below.
LAYERS = [
    {"shared"},
    {"distributed"},
    {"loader", "metrics", "optim"},
    {"migration"},
    {"checkpoint"},
    {"core"},
    {"evaluation", "experiment"},
    {"recovery"},
    {"runtime"},
    {"core.trainer"},
    {"data"},
    {"losses"},
    {"models"},
    {"harness", "hooks", "tasks"},
    {"commands"},
    {"planning"},
    {"cli"},
]
COMMANDS = {"config_files", "doctor", "flags", "plots", "recipe", "run", "starter"}
PAIR = {"toolkit.core.hook", "toolkit.core.trainer"}  # A hook's methods receive the trainer.


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(path): path for path in (ROOT / "toolkit").rglob("*.py") if path != ROOT / "toolkit/__init__.py"}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in FILES else node.module


GRAPH = networkx.DiGraph(
    (name, imported) for name, path in FILES.items() for imported in imports(path.read_text()) if imported in FILES
)


def owner(module):
    first = module.split(".")[1]
    if module == "toolkit.core.trainer":
        return "core.trainer"
    if (ROOT / "toolkit" / first).is_dir() or first == "cli":
        return first
    return "commands" if first in COMMANDS else "shared"


def test_imports_point_down():
    height = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    wrong = [
        f"{module} imports {imported}"
        for module, imported in GRAPH.edges
        if owner(module) != owner(imported)
        and height[owner(imported)] >= height[owner(module)]
        and {module, imported} != PAIR
    ]
    assert not wrong and len(GRAPH.edges) > 500


def test_the_only_circles_are_two_pairs():
    circles = [files for files in networkx.strongly_connected_components(GRAPH) if len(files) > 1]
    assert sorted(map(sorted, circles)) == [sorted(PAIR), ["toolkit.plots", "toolkit.run"]]


def test_no_module_goes_through_the_public_names():
    assert not [name for name, path in FILES.items() if "toolkit" in imports(path.read_text())]


def test_one_file_uses_accelerates_private_names():
    private = re.compile(r"\b(accelerator|AcceleratorState|PartialState)\._[a-z]")
    assert [name for name, path in FILES.items() if private.search(path.read_text())] == [
        "toolkit.distributed.internals"
    ]


def test_only_distributed_touches_process_groups():
    users = {owner(name) for name, path in FILES.items() if "torch.distributed" in imports(path.read_text())}
    assert users == {"distributed"}


def test_nothing_reaches_through_an_engine_from_above():
    above = [name for name in FILES if owner(name) in ("data", "losses", "models", "harness", "hooks", "tasks")]
    assert not [name for name in above if re.search(r"\b(engine|runner)\.layout\b", FILES[name].read_text())]


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {name for name, path in FILES.items() if path.name == "__init__.py"} <= set(listed)
