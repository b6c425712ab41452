"""A hash of a kernel's code, with every helper, tile kernel and constant of its package that it reaches."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

# A change down there recompiles every kernel alike, and says little about which is fastest.
_FOUNDATIONS = ("tegula.tile", "tegula.runtime", "tegula.compiler", "tegula.backends", "tegula.dispatch")


def revision_of(*roots: Any) -> str:
    digest, seen = hashlib.sha256(), set[int]()
    packages = {"tegula", *(str(getattr(root, "__module__", "")).partition(".")[0] for root in roots)}

    def is_own(module: str) -> bool:
        return module.partition(".")[0] in packages and not module.startswith(_FOUNDATIONS)

    def visit(item: Any, names: tuple[str, ...] = ()) -> None:
        item = getattr(item, "__wrapped__", item) if callable(item) else item
        if isinstance(item, bool | int | float | str | bytes | None):
            digest.update(repr(item).encode())
        elif isinstance(item, ModuleType):
            for name in names if is_own(item.__name__) else ():
                visit(vars(item).get(name))
        elif id(item) not in seen:
            seen.add(id(item))
            kept.append(item)
            if not isinstance(item, FunctionType) or is_own(item.__module__ or ""):
                for part, used in _parts(item):
                    visit(part, used)

    kept: list[Any] = []
    for root in roots:
        visit(root)
    return digest.hexdigest()[:16]


def _parts(item: Any) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """Each part, with the attribute names that the code may look up on it."""
    parts: list[Any] = []
    names: tuple[str, ...] = ()
    if isinstance(item, FunctionType):
        names = tuple(_names(item.__code__))
        parts = [item.__code__, item.__defaults__, item.__kwdefaults__]
        # What a closure holds in a list or set is state, such as a count of calls, and not code.
        reached = [
            *(cell.cell_contents for cell in item.__closure__ or ()),
            *map(item.__globals__.get, names),
        ]
        parts += [part for part in reached if not isinstance(part, list | set)]
    elif isinstance(item, CodeType):
        parts = [item.co_code, item.co_names, item.co_consts]
    elif isinstance(item, functools.partial):
        parts = [item.func, item.args, item.keywords]
    elif isinstance(item, tuple):
        parts = list(item)
    elif isinstance(item, dict):
        parts = list(item.items())
    elif dataclasses.is_dataclass(item) and not isinstance(item, type):
        parts = list(vars(item).values())
    return ((part, names) for part in parts)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
