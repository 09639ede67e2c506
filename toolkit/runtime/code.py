"""The user's own code, which is part of an experiment."""

import ast
import sys
import tokenize
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import toolkit
from toolkit.urls import without_secrets


def recipe_code(main: Callable[..., Any]) -> dict[str, str]:
    """The text of the recipe, and of the modules that it has imported from its folder or the current one, by name."""
    script = Path(sys.argv[0]).resolve()
    homes = (script.parent, Path.cwd())
    installed = [Path(place).resolve() for place in (sys.prefix, sys.base_prefix, *toolkit.__path__)]
    installed = [place for place in installed if not script.is_relative_to(place)]
    files = {script.name: script}
    if own := main.__globals__.get("__file__"):
        files[Path(own).name] = Path(own).resolve()
    for module in list(sys.modules.values()):
        name = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(name, str) or "-packages" in name or any(map(Path(name).is_relative_to, installed)):
            continue
        if home := next(filter(Path(name).is_relative_to, homes), None):
            files[str(Path(name).relative_to(home))] = Path(name)
    return {name: _read(path) for name, path in files.items() if path.suffix == ".py" and path.is_file()}


def _read(path: Path) -> str:
    with tokenize.open(path) as file:
        return without_secrets(file.read())


def edited_files(before: Mapping[str, str] | None, now: Mapping[str, str] | None) -> list[str]:
    """Those of both that differ in more than comments, docstrings and layout."""
    before, now = before or {}, now or {}
    return [name for name in now if before.get(name, now[name]) != now[name] and bare(before[name]) != bare(now[name])]


def bare(text: str) -> str:
    """Code without its comments, docstrings and layout."""
    try:
        return ast.dump(_WithoutDocstrings().visit(ast.parse(text)))
    except SyntaxError:  # Written for another Python.
        return text


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node
