"""The user's own code, which is part of an experiment."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.files import fingerprint

Code = dict[str, list[str]]
"""By file name, two digests: of its bytes, and of its syntax tree, which another Python may spell otherwise.

A module may hold secrets, so its text is not kept.
"""


class Module(NamedTuple):
    content: bytes
    tree: ast.AST | None


def recipe_modules(recipe: Sequence[Path], settings: Iterable[Any]) -> dict[str, Module]:
    """The recipe's files, and the modules beside it or in the current folder that they or the settings import."""
    homes = (Path(sys.argv[0]).resolve().parent, Path.cwd())
    waiting = [(path.name, path) for path in recipe]
    for value in settings:
        is_short = isinstance(value, str) and len(value.encode(errors="replace")) < 250  # Or no file has that name.
        if is_short and re.fullmatch(r"[\w.]+[.:]\w+", value) and not Path(value).exists():
            waiting += _local_files(re.split("[.:]", value), homes)
    modules: dict[str, Module] = {}
    while waiting:
        name, path = waiting.pop()
        if name not in modules:
            tree = _syntax_tree(content := path.read_bytes())
            modules[name] = Module(content, tree)
            for module in _imports(tree, package=Path(name).parent.parts) if tree else ():
                waiting += _local_files(module, homes)
    return modules


def code_of(modules: Mapping[str, Module]) -> Code:
    return {
        name: [fingerprint(content.hex()), fingerprint(ast.dump(tree) if tree else content.hex())]
        for name, (content, tree) in modules.items()
    }


def edited_files(before: Code | None, now: Code | None) -> list[str]:
    """Those of both that differ in more than comments, docstrings and layout."""
    return [name for name, digests in (now or {}).items() if set(digests).isdisjoint((before or {}).get(name, digests))]


def meaning_of(code: Mapping[str, list[str]] | None) -> dict[str, str]:
    return {name: digests[1] for name, digests in (code or {}).items()}


def _syntax_tree(content: bytes) -> ast.AST | None:
    try:
        return _WithoutDocstrings().visit(ast.parse(content))
    except (SyntaxError, ValueError):  # Importing it will say so.
        return None


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _imports(tree: ast.AST, package: Sequence[str]) -> Iterator[list[str]]:
    """The parts of each imported name, wherever the statement stands."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def _local_files(parts: Sequence[str], homes: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    for depth in range(1, len(parts) + 1) if parts[0] != "toolkit" else ():
        for name in ("/".join(parts[:depth]) + ending for ending in (".py", "/__init__.py")):
            if home := next((home for home in homes if (home / name).is_file()), None):
                yield name, home / name
