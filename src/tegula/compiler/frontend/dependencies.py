"""Records what a trace reads from Python that can change, so that a launch can tell when it has.

Inlined code reports each variable, attribute and item as it reads it. What plain Python reads cannot be seen,
so an object that is handed to it counts whole, and a function counts with all that its bytecode names.

Tegula's own code, NumPy and the standard library are taken not to change. Built-in kernels therefore have
no dependencies. Nor does an object that the trace made itself.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

MISSING = object()
PLAIN_PYTHON = sys.stdlib_module_names | {"ml_dtypes", "numpy"}

_VALUES = (int, str, bytes, range, slice, frozenset, type(None), np.dtype)
_ATOMS = (*_VALUES, float, complex, np.generic)
_IGNORE_CONTENTS = (operator.is_, operator.is_not, isinstance, type, callable, id)
_ONLY_WRITE = ("append", "extend", "add")


class Dependency(NamedTuple):
    """The trace stands for as long as `read(*arguments)` gives `value`, or something that `is_same`."""

    read: Callable[..., Any]
    arguments: tuple[Any, ...]
    value: Any
    is_same: Callable[[Any, Any], bool]


def have_changed(dependencies: Iterable[Dependency]) -> bool:
    """`runtime.native.staleness` does the same."""
    try:
        return any(
            (found := read(*arguments)) is not value and is_same(found, value) is not True
            for read, arguments, value, is_same in dependencies
        )
    except Exception:
        return True


def _is_same(found: Any, value: Any) -> bool:
    """Unlike `==`, this tells 1 from 1.0, 0.0 from -0.0, and one mutable object from another."""
    if found is value or type(found) is not type(value):
        return found is value
    if isinstance(value, tuple):
        return len(found) == len(value) and all(map(_is_same, found, value))
    if isinstance(value, np.generic):
        return bool(found.tobytes() == value.tobytes())
    if isinstance(value, float | complex):
        return repr(found) == repr(value)
    return isinstance(value, _VALUES) and bool(found == value)


def _elements(array: Any) -> Any:
    return (array.shape, array.dtype, array.tobytes()) if type(array) is np.ndarray else repr(array.tolist())


def _module_of(item: Any) -> str:
    if isinstance(item, FunctionType):
        return str(item.__globals__.get("__name__"))
    return str(item.__name__ if isinstance(item, ModuleType) else item.__module__)


def _is_own(item: Any) -> bool:
    """The benchmarks' kernels stand for users', and so must pay what those pay."""
    module = f"{_module_of(item)}."
    return module.startswith("tegula.") and not module.startswith("tegula.bench.")


def is_fixed(item: FunctionType | ModuleType | type) -> bool:
    return _is_own(item) or _module_of(item).partition(".")[0] in PLAIN_PYTHON


@functools.lru_cache(maxsize=1024)
def _dotted_names(code: CodeType) -> list[list[str]]:
    """Each outer variable that the code reads, followed by the attributes that it takes of it."""
    names: list[list[str]] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            names.append([instruction.argval])
            is_open = True
        elif is_open and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_open = False
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _dotted_names(each))
    return [*names, *inner]


class Recorder:
    """Each method is called just before the read that it describes, so a racing write is noticed later."""

    def __init__(self) -> None:
        self._found: dict[tuple[Any, ...], Dependency] = {}
        self._outside: dict[int, Any] = {}
        self._walked: dict[int, Any] = {}
        self._packages: set[str] = set()

    @property
    def dependencies(self) -> tuple[Dependency, ...]:
        return tuple(self._found.values())

    def adopt(self, item: Any) -> Any:
        """Marks an object that was there before the trace, and so can be changed after it."""
        if not isinstance(item, _ATOMS) and id(item) not in self._outside:
            self._outside[id(item)] = item
            if isinstance(item, functools.partial):
                self.adopt((item.func, item.args, item.keywords))
            elif isinstance(item, MethodType | BuiltinMethodType):
                self.adopt(item.__self__)
            for part in item if isinstance(item, tuple) else ():
                self.adopt(part)
        return item

    def _may_change(self, item: Any) -> bool:
        if isinstance(item, FunctionType | ModuleType | type):
            return not is_fixed(item)
        is_immutable = isinstance(item, tuple | enum.Enum) or _is_own(type(item))
        return not is_immutable and id(item) in self._outside

    def _record(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """Gives what was read, or MISSING if that failed."""
        try:
            value = read(*arguments)
        except Exception:  # The trace's own read fails too.
            return MISSING
        is_same = operator.eq if isinstance(value, MethodType | BuiltinMethodType) else _is_same
        dependency = Dependency(read, arguments, value, is_same)
        if have_changed([dependency]):
            # It is made anew for each read, so only its owner's state can vouch for it.
            self.whole(arguments[0])
            return value
        key = (read, *(each if type(each) in (str, int) else (id(each),) for each in arguments))
        self._found.setdefault(key, dependency)
        return self.adopt(value)

    def variable(self, function: FunctionType, name: str) -> Any:
        """Gives a function's closure variable or global, or MISSING."""
        read = _read if is_fixed(function) else self._record
        if name in (names := function.__code__.co_freevars):
            return self.adopt(read(getattr, (function.__closure__ or ())[names.index(name)], "cell_contents"))
        item = read(dict.get, function.__globals__, name, MISSING)
        return item if _is_own(function) else self.adopt(item)

    def inlined(self, function: FunctionType) -> None:
        """Reloading tools replace a function's parts in place."""
        self._packages.add(_module_of(function).partition(".")[0])
        self._signature(function)

    def _signature(self, function: FunctionType) -> None:
        if not is_fixed(function):
            self._record(getattr, function, "__code__")
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self.items(self._record(getattr, function, name))

    def member(self, kind: type, name: str) -> None:
        """A method, property or attribute of a class."""
        if any(name in vars(base) and not is_fixed(base) for base in kind.__mro__):
            self._record(getattr, kind, name, MISSING)

    def attribute(self, owner: Any, name: str) -> Any:
        """Gives the attribute, or MISSING. It reads nothing of an object that the trace made."""
        if self._may_change(owner):
            return self._record(getattr, owner, name, MISSING)
        self.member(type(owner), name)
        is_own_module = isinstance(owner, ModuleType) and _is_own(owner)
        return (
            self.adopt(_read(getattr, owner, name))
            if id(owner) in self._outside and not is_own_module
            else MISSING
        )

    def items(self, container: Any) -> None:
        """What a collection holds, but not the state of each thing in it."""
        if not self._may_change(container):
            return
        if isinstance(container, dict):
            for key in self._record(tuple, container):
                self._record(dict.get, container, key, MISSING)
        elif isinstance(container, list | collections.deque):
            for index in range(self._record(len, container)):
                self._record(operator.getitem, container, index)
        else:
            self.whole(container)

    def call(self, function: Any, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> None:
        """A call of something that is not inlined."""
        if function is getattr or function is hasattr:
            if len(arguments) > 1 and isinstance(arguments[1], str):
                self.attribute(*arguments[:2])
        elif function is operator.getitem or function is len or function is bool:
            if arguments and self._may_change(arguments[0]):
                self._record(function, *arguments)
        elif not any(function is each for each in _IGNORE_CONTENTS):
            self.whole(function, *arguments, *named.values())

    def evaluated(self, code: CodeType, scope: Mapping[str, Any]) -> None:
        """An expression that runs as plain Python."""
        self.whole(*self._named_by(code, lambda name: scope.get(name, MISSING)))

    def _named_by(self, code: CodeType, variable: Callable[[str], Any]) -> Iterator[Any]:
        for first, *attributes in _dotted_names(code):
            item = variable(first)
            for name in attributes:
                if (found := self.attribute(item, name)) is MISSING:
                    break
                item = found
            yield item

    def whole(self, *roots: Any) -> None:
        """All that plain Python could reach from these."""
        pending, made_here = list(roots), dict[int, Any]()
        while pending:
            item = pending.pop()
            if isinstance(item, _ATOMS) or item is MISSING:
                continue
            seen = self._walked if id(item) in self._outside else made_here
            if id(item) not in seen:
                seen[id(item)] = item
                pending += self._parts(item)

    def _is_library(self, item: FunctionType | ModuleType | type) -> bool:
        """An installed package is too large to walk, unless tile code comes from it."""
        module = _module_of(item)
        file = str(getattr(sys.modules.get(module), "__file__", None))
        is_installed = "site-packages" in file or "dist-packages" in file
        return is_fixed(item) or (is_installed and module.partition(".")[0] not in self._packages)

    def _parts(self, item: Any) -> Iterator[Any]:
        """Records an object's own state, and gives the objects that it leads to."""
        if isinstance(item, FunctionType):
            yield self.adopt(vars(item).get("__wrapped__"))
            if not self._is_library(item) and not is_generated(item):
                self._signature(item)
                yield from (item.__defaults__, item.__kwdefaults__)
                yield from self._named_by(item.__code__, functools.partial(self.variable, item))
        elif isinstance(item, ModuleType | type):
            for base in item.__mro__ if isinstance(item, type) else (item,):
                for name, value in {} if self._is_library(base) else dict(vars(base)).items():
                    is_method = isinstance(value, FunctionType) and not is_generated(value)
                    if is_method or not name[0] == name[-1] == "_":
                        self._record(getattr, item, name, MISSING)
                        yield self.adopt(value)
        elif isinstance(item, MethodType):
            yield from (item.__func__, item.__self__)
        elif isinstance(item, BuiltinMethodType):
            yield None if item.__name__ in _ONLY_WRITE else item.__self__
        elif isinstance(item, functools.partial):
            yield from (item.func, item.args, item.keywords)
        elif isinstance(item, property | staticmethod | classmethod):
            yield item.fget if isinstance(item, property) else item.__func__
        elif not _is_own(type(item)) or isinstance(item, tuple):
            yield type(item)
            yield from self._state(item)

    def _state(self, item: Any) -> Iterator[Any]:
        record = self._record if self._may_change(item) else _read
        if isinstance(item, tuple | list | dict | collections.deque):
            self.items(item)
            yield from list(item.values() if isinstance(item, dict) else item)
        elif isinstance(item, set | bytearray):
            record(frozenset if isinstance(item, set) else bytes, item)
        elif hasattr(type(item), "tolist"):
            record(_elements, item)
        elif not isinstance(item, enum.Enum):
            members = (pair for base in type(item).__mro__ for pair in vars(base).items())
            slots = [name for name, each in members if isinstance(each, MemberDescriptorType)]
            parts = [record(getattr, item, name, MISSING) for name in slots if not name.startswith("__")]
            if isinstance(fields := getattr(item, "__dict__", None), dict):
                self.items(record(getattr, item, "__dict__"))
                parts += fields.values()
            # One of a library's objects, such as a logger, leads to all the others.
            is_leaf = self._is_library(type(item)) and hasattr(type(item), "__weakref__")
            for part in parts:
                if not (is_leaf and self._is_library(type(part)) and hasattr(type(part), "__weakref__")):
                    yield part


def _read(read: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return read(*arguments)
    except Exception:
        return MISSING


def is_generated(function: FunctionType) -> bool:
    """Code that was made from a string, as a dataclass's methods are, has no source."""
    return function.__code__.co_filename == "<string>" and function.__name__.startswith("__")


_recorder: ContextVar[Recorder] = ContextVar("recorder")
recorder = _recorder.get


@contextlib.contextmanager
def recording() -> Iterator[Recorder]:
    token = _recorder.set(Recorder())
    try:
        yield recorder()
    finally:
        _recorder.reset(token)


def of_function(function: Callable[..., Any]) -> tuple[Dependency, ...]:
    """All that a call of plain Python could read, apart from its arguments."""
    own = Recorder()
    own._packages.add(str(getattr(function, "__module__", None)).partition(".")[0])
    own.whole(own.adopt(function))
    return own.dependencies
