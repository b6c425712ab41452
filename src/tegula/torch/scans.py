"""Recurrent scans and their short convolutions.

transformers has no interface for them: a layer's forward calls functions of its modeling file. So an
accelerated layer gets a copy of that code in which those names mean our stand-ins, and the file itself
is not touched. A function is replaced only if its parameters are known and it passes a probe.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from tegula.torch import probes, swapping, transformers_internals
from tegula.torch.calls import is_autocasting, wants_gradients
from tegula.torch.findings import Finding
from tegula.torch.scan_functions import STAND_INS, StandIn

# These ask to keep packed sequences apart, which the function must do or refuse itself.
_PACKING = ("cu_seqlens", "seq_idx")


def _function_in(value: Any) -> Any:
    """With the `kernels` package installed, a replaceable function is wrapped in a module."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@functools.cache
def _replacement(name: str, stock: Any) -> Callable[..., Any] | None:
    stand_in: StandIn = STAND_INS[name]
    declared = inspect.signature(_function_in(stock)).parameters.values()
    theirs = {each.name: each.default for each in declared if each.kind is not each.VAR_KEYWORD}
    ours = {each.name: each.default for each in inspect.signature(stand_in.function).parameters.values()}
    # Theirs may lack our last parameters, or go on with more, and a call that gives those is left to it.
    if any(own != other for own, other in zip(ours.items(), theirs.items(), strict=False)):
        return None
    shared, foreign = ours.keys() & theirs.keys(), (*(theirs.keys() - ours.keys()), *_PACKING)
    function, count = stand_in.function, len(shared)

    def replacement(*arguments: Any, **named: Any) -> Any:
        is_known = len(arguments) <= count and all(named.get(name) is None for name in foreign)
        # transformers' chunked forms are far quicker to differentiate than a loop over the steps.
        if is_known and not wants_gradients(*arguments, *named.values()) and not is_autocasting():
            result = function(*arguments, **{name: x for name, x in named.items() if name in shared})
            if result is not None:
                return result
        return stock(*arguments, **named)

    return replacement if probes.agree(stand_in.op, stock, replacement, stand_in.cases) else None


class _Rebinding:
    """Copies the functions through which a class's methods reach a scan."""

    def __init__(self, stock: Any) -> None:
        self.replaced: set[str] = set()
        self.refused: set[str] = set()
        self._copies: dict[int, Any] = {}
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        own = {
            name: x
            for base in reversed(stock.__mro__)
            if base is not nn.Module
            for name, x in vars(base).items()
        }
        copies = {
            name: self._copy(x) for name, x in own.items() if isinstance(x, FunctionType) and name[:2] != "__"
        }
        self.methods = {
            name: self._while_current(copy, own[name])
            for name, copy in copies.items()
            if copy is not own[name]
        }

    def is_current(self) -> bool:
        """A copy has globals of its own, and would miss a later patch of the file's."""
        return all(scope.get(name) is value for scope, name, value in self._globals)

    def _while_current(self, copy: Any, original: Any) -> Callable[..., Any]:
        def method(*arguments: Any, **named: Any) -> Any:
            return (copy if self.is_current() else original)(*arguments, **named)

        return method

    def _global(self, name: str, value: Any, home: str) -> Any:
        function = _function_in(value)
        if not isinstance(function, FunctionType):
            return value
        if name in STAND_INS:
            replacement = _replacement(name, value)
            (self.replaced if replacement else self.refused).add(name)
            return replacement or value
        copy = self._copy(function) if function.__module__ == home else function
        return value if copy is function else copy

    def _copy(self, function: Any) -> Any:
        """The function itself if it reaches none. Decorators hold what they wrap in their closures."""
        if not isinstance(function, FunctionType):
            return function
        if id(function) in self._copies:
            return self._copies[id(function)]
        self._copies[id(function)] = function
        scope, cells = function.__globals__, function.__closure__ or ()
        used = {name: scope[name] for name in _names(function.__code__) if name in scope}
        names = {name: self._global(name, value, scope.get("__name__", "")) for name, value in used.items()}
        names = {name: value for name, value in names.items() if value is not used[name]}
        inner = [self._copy(_contents(cell)) for cell in cells]
        closure = tuple(c if x is _contents(c) else CellType(x) for c, x in zip(cells, inner, strict=True))
        if not names and all(new is old for new, old in zip(closure, cells, strict=True)):
            return function
        if names:
            self._globals += [(scope, name, value) for name, value in used.items()]
            # With the file's name, a compiler would look the globals up in the file.
            scope = {name: value for name, value in scope.items() if name != "__name__"} | names
        copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
        copy.__kwdefaults__ = function.__kwdefaults__
        self._copies[id(function)] = copy
        return copy


_rebinding = functools.cache(_Rebinding)


def methods(stock: Any) -> dict[str, Any]:
    return _rebinding(stock).methods


def recognize(module: nn.Module) -> Finding | None:
    stock = swapping.stock_class(module)
    files = [sys.modules.get(base.__module__) for base in stock.__mro__]
    if not any(STAND_INS.keys() & vars(file).keys() for file in files if file):
        return None
    found = _rebinding(stock)
    refusal = f"{', '.join(sorted(found.refused))} must stay, as ours computes something else" * bool(
        found.refused
    )
    if not found.replaced:
        return Finding("scan", refusal) if refusal else None
    if any("forward" in vars(each) for each in transformers_internals.hub_kernels(module)):
        return Finding("scan", "it runs kernels from the hub")
    if not found.is_current():
        return Finding("scan", "its file has been patched since its code was copied")
    if obstacle := swapping.obstacle(module):
        return Finding("scan", obstacle)
    kernels = {name: f"{STAND_INS[name].op}/tile_float32" for name in sorted(found.replaced)}
    if is_autocasting():
        kernels, refusal = {}, "under autocast its steps have dtypes of their own"
    return Finding("scan", note=refusal, apply=lambda: swapping.swap(module, methods), kernels=kernels.copy)
