"""Finds the syntax tree of a live function."""

import ast
import functools
import linecache
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType

from tegula.compiler.errors import TileSyntaxError

Definition = ast.FunctionDef | ast.Lambda

_definitions: dict[tuple[CodeType, str], Definition] = {}
_remembered: weakref.WeakKeyDictionary[FunctionType, list[str]] = weakref.WeakKeyDictionary()


def remember_source(function: FunctionType) -> None:
    """Reads the file now, so that an edit before the first launch cannot change the kernel."""
    linecache.checkcache(function.__code__.co_filename)
    _remembered[function] = linecache.getlines(function.__code__.co_filename, function.__globals__)


def definition_of(function: FunctionType) -> Definition:
    code = function.__code__
    key = (code, code.co_filename)
    if key not in _definitions:
        text = "".join(
            _remembered.get(function) or linecache.getlines(code.co_filename, function.__globals__)
        )
        candidates = _definitions_by_line(text).get((code.co_name, code.co_firstlineno))
        if not candidates:
            raise TileSyntaxError(
                f"cannot read the source of `{code.co_name}` from {code.co_filename}; "
                "tile code must come from a file, a notebook or IPython"
            )
        _definitions[key] = max(candidates, key=lambda node: _instructions_within(code, node))
    return _definitions[key]


@functools.lru_cache(maxsize=64)
def _definitions_by_line(text: str) -> dict[tuple[str, int], list[Definition]]:
    found: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef):
            first_line = (node.decorator_list[0] if node.decorator_list else node).lineno
            found.setdefault((node.name, first_line), []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
    return found


def _instructions_within(code: CodeType, node: Definition) -> int:
    """Tells apart lambdas that share a line."""
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    return sum(start < (line or 0, column or 0) < end for line, _, column, _ in code.co_positions())


def _own_nodes(nodes: Sequence[ast.AST], *opaque: type) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, (ast.FunctionDef, ast.Lambda, ast.comprehension, *opaque)):
            yield from _own_nodes(list(ast.iter_child_nodes(node)), *opaque)


def assigned_names(statements: Sequence[ast.AST]) -> list[str]:
    names = (
        node.id
        for node in _own_nodes(statements)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    )
    return list(dict.fromkeys(names))


def count_yields(statements: Sequence[ast.AST]) -> int:
    return sum(isinstance(node, ast.Yield) for node in _own_nodes(statements))


def has_return(statements: Sequence[ast.AST]) -> bool:
    return any(isinstance(node, ast.Return) for node in _own_nodes(statements))


def has_break(statements: Sequence[ast.AST]) -> bool:
    return any(isinstance(node, ast.Break) for node in _own_nodes(statements, ast.For, ast.While))
