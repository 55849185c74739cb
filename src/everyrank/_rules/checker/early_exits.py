"""Names the statements at which ranks can have parted, by reading the code around the calls that did not fit.

Following every rank line by line would show it for certain, at several times the cost of the program.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator

from everyrank._rules.checker.calls import Line

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_WORDS = {ast.Break: "break", ast.Continue: "continue", ast.Return: "return", ast.ExceptHandler: "except"}
_MOST_SHOWN = 3


def describe(lines: Iterable[Line], source_of: Callable[[str], str]) -> list[str]:
    """`lines` are those of the calls and of their callers."""
    found: dict[Line, str] = {}
    for line in dict.fromkeys(lines):
        try:
            tree = ast.parse(source_of(line.file))
        except (SyntaxError, ValueError):  # The file has been edited since it was imported.
            continue
        for node in _exits(list(_enclosing(tree, line.number))):
            found[line._replace(number=node.lineno)] = _WORDS[type(node)]
    if not found or len(found) > _MOST_SHOWN:
        return []
    rows = [f"  {word:8}   {line}" for line, word in sorted(found.items())]
    return ["Their paths can have parted where only some ranks took this:", *rows]


def _enclosing(node: ast.AST, number: int) -> Iterator[ast.AST]:
    """Outermost first."""
    for child in ast.iter_child_nodes(node):
        # Some nodes, such as the cases of a `match`, have no lines of their own.
        if getattr(child, "lineno", number) <= number <= getattr(child, "end_lineno", number):
            yield child
            yield from _enclosing(child, number)


def _exits(around: list[ast.AST]) -> Iterator[ast.stmt | ast.ExceptHandler]:
    for node in reversed(around):
        if isinstance(node, _SCOPES):
            return
        if isinstance(node, ast.Try):
            yield from filter(_swallows, node.handlers)
        if isinstance(node, _LOOPS):
            yield from _jumps(node, own=True)
            return


def _jumps(node: ast.AST, *, own: bool) -> Iterator[ast.stmt]:
    """`own` says that no inner loop lies between, which would take a `break` or a `continue` for itself."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) or (own and isinstance(child, ast.Break | ast.Continue)):
            yield child
        elif not isinstance(child, _SCOPES):
            yield from _jumps(child, own=own and not isinstance(child, _LOOPS))


def _swallows(handler: ast.ExceptHandler) -> bool:
    return not isinstance(handler.body[-1], ast.Raise)
