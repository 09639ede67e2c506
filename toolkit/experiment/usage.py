"""Which settings a recipe's own code touches. The toolkit cannot know what those do."""

import ast
from collections.abc import Collection, Iterable, Iterator

_ADDS = ("append", "extend", "update")


class Usage:
    """Found by names alone, so it errs towards "may". `sections` are those of the recipe's config."""

    def __init__(self, trees: Iterable[ast.AST], sections: Collection[str]) -> None:
        self._sections = sections
        self.names: set[str] = set()
        """Every name that the code uses, defines or imports."""
        self._read: set[str] = set()
        self._set: set[str] = set()
        self._handed_on: set[str] = set()
        for tree in trees:
            ours = set(_imported_from_toolkit(tree))
            for node in ast.walk(tree):
                self._visit(node, ours)

    def may_read(self, name: str) -> bool:
        return self._is_among(name, self._read)

    def may_set(self, name: str) -> bool:
        return self._is_among(name, self._set)

    def _is_among(self, name: str, found: set[str]) -> bool:
        parts = name.split(".")
        return (len(parts) > 1 and parts[0] in self._handed_on) or name in found or parts[-1] in found

    def _visit(self, node: ast.AST, ours: set[str]) -> None:
        match node:
            case ast.Name(id=name) | ast.FunctionDef(name=name) | ast.alias(name=name):
                self.names.add(name)
            case ast.Attribute(value=ast.Attribute(attr=section), attr="to_dict" | "__dict__"):
                self._handed_on.add(section)
            case ast.Attribute():
                self.names.add(node.attr)
                (self._set if isinstance(node.ctx, ast.Store) else self._read).add(self._name(node.value, node.attr))
            case ast.Subscript(value=ast.Attribute(value=owner, attr=field), ctx=ast.Store()):
                self._set.add(self._name(owner, field))
            case ast.Call(func=ast.Attribute(value=ast.Attribute(value=owner, attr=field), attr=how)) if how in _ADDS:
                self._set.add(self._name(owner, field))
            case ast.Call(func=ast.Name(id="replace") | ast.Attribute(attr="replace"), args=[owner]):
                self._set.update(self._name(owner, keyword.arg) for keyword in node.keywords if keyword.arg)
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(field)), *_]):
                self._read.add(self._name(owner, field))
            case ast.Call(func=ast.Name(id="setattr"), args=[owner, ast.Constant(value=str(field)), _]):
                self._set.add(self._name(owner, field))
            case ast.Call() if _root(node.func) not in ours:  # Someone else's code gets a whole section.
                arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
                self._handed_on.update(each.attr for each in arguments if isinstance(each, ast.Attribute))

    def _name(self, owner: ast.AST, field: str) -> str:
        """With its section, where the code shows that."""
        if isinstance(owner, ast.Attribute) and owner.attr in self._sections:
            return f"{owner.attr}.{field}"
        return field


def _imported_from_toolkit(tree: ast.AST) -> Iterator[str]:
    yield "toolkit"
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "toolkit":
            yield from (alias.asname or alias.name for alias in node.names)


def _root(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
