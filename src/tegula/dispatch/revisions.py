"""A hash of a kernel's code, with every helper, tile kernel and constant of its package that it reaches.

It must be the same in every process, so it leaves out addresses, the order of sets, and all that can change.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

# A change down there recompiles every kernel alike, and says little about which is fastest.
_FOUNDATIONS = ("tegula.tile.", "tegula.runtime.", "tegula.compiler.", "tegula.backends.", "tegula.dispatch.")
_LITERALS = (bool, int, float, str, bytes, type(None), range, enum.Enum, np.dtype, np.generic)


def revision_of(*roots: Any) -> str:
    digest = hashlib.sha256()
    seen: dict[tuple[int, tuple[str, ...]], Any] = {}
    homes = (getattr(getattr(root, "func", root), "__module__", None) for root in roots)
    packages = {"tegula", *(str(home).partition(".")[0] for home in homes)}

    def is_foreign(item: Any) -> bool:
        if not isinstance(item, ModuleType | FunctionType | type):
            return False
        home = item.__name__ if isinstance(item, ModuleType) else str(item.__module__)
        return home.partition(".")[0] not in packages or f"{home}.".startswith(_FOUNDATIONS)

    def visit(item: Any, names: tuple[str, ...]) -> None:
        item = getattr(item, "__wrapped__", item) if callable(item) else item
        if isinstance(item, _LITERALS):
            digest.update(repr(item).encode())
        elif isinstance(item, frozenset):
            digest.update(repr(sorted(repr(x) for x in item if isinstance(x, _LITERALS))).encode())
        elif isinstance(item, tuple):  # Whether equal tuples are one object depends on the compiler.
            for part in item:
                visit(part, ())
        elif (key := (id(item), names if isinstance(item, ModuleType) else ())) not in seen:
            seen[key] = item
            names = tuple(_names(item.__code__)) if isinstance(item, FunctionType) else names
            for part in () if is_foreign(item) else _parts(item, names):
                visit(part, names)

    visit(roots, ())
    return digest.hexdigest()[:16]


def _parts(item: Any, names: tuple[str, ...]) -> Iterator[Any]:
    """`names` are those that the code may look up."""
    if isinstance(item, FunctionType):
        yield from (item.__code__, item.__defaults__, item.__kwdefaults__)
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                if not isinstance(cell.cell_contents, list | dict):
                    yield cell.cell_contents
        yield from _constants(item.__globals__, names)
    elif isinstance(item, ModuleType):
        yield from _constants(vars(item), names)
    elif isinstance(item, CodeType):
        yield from (item.co_code, item.co_names, item.co_consts)
    elif isinstance(item, functools.partial):
        yield from (item.func, item.args, item.keywords)
    elif isinstance(item, MethodType):
        yield item.__func__
    elif isinstance(item, property):
        yield item.fget
    elif isinstance(item, list | dict):
        yield from item.items() if isinstance(item, dict) else item
    elif isinstance(item, type):
        yield from (x for x in vars(item).values() if isinstance(x, FunctionType | property | staticmethod))
    elif dataclasses.is_dataclass(item):
        yield from (getattr(item, field.name, None) for field in dataclasses.fields(item))
    elif callable(item):
        yield type(item)


def _constants(namespace: dict[str, Any], names: tuple[str, ...]) -> Iterator[Any]:
    """A list or dict that is not named in capitals is taken for state, such as a cache."""
    for name in names:
        if name in namespace and (name.isupper() or not isinstance(namespace[name], list | dict)):
            yield namespace[name]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
