"""Writes WGSL line by line, and links it with the parts of the library that it names."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Any, TypeVar, cast

T = TypeVar("T")

_NAME = re.compile(r"[A-Za-z_]\w*")
_DEFINITION = re.compile(r"^(?:fn|const|struct) (\w+)", re.MULTILINE)


@dataclass(frozen=True)
class ShaderTarget:
    """What a shader may use. The defaults are those of every WebGPU adapter."""

    subgroups: bool = False
    float16: bool = False
    float64: bool = False
    packed_dots: bool = False
    threads: int = 256
    workgroup_bytes: int = 16384
    binding_bytes: int = 1 << 27
    unrolls: bool = True
    """Whether the driver should see the bounds of short loops. A software driver is slow to compile them."""


class ShaderWriter:
    """The body of one function."""

    def __init__(self, target: ShaderTarget, definitions: dict[str, str] | None = None) -> None:
        self.target = target
        self.definitions = {} if definitions is None else definitions
        self.lines: list[str] = []
        self.is_uniform = True
        """Whether every thread of the workgroup gets here, or none."""
        self._scopes: list[dict[Hashable, Any]] = [{}]
        self._count = 0

    def indented(self, text: str) -> str:
        return "    " * len(self._scopes) + text

    def line(self, text: str) -> None:
        self.lines.append(self.indented(text))

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def remembered(self, key: Hashable, make: Callable[[], T]) -> T:
        for scope in self._scopes:
            if key in scope:
                return cast(T, scope[key])
        self._scopes[-1][key] = made = make()
        return made

    def let(self, text: str) -> str:
        """Names an expression that reads nothing mutable, so that equal ones can share the name."""
        return text if text.isalnum() else self.remembered(text, lambda: self.snapshot(text))

    def snapshot(self, text: str) -> str:
        name = self.fresh("v")
        self.line(f"let {name} = {text};")
        return name

    def var(self, text: str) -> str:
        name = self.fresh("w")
        self.line(f"var {name} = {text};")
        return name

    @contextlib.contextmanager
    def block(self, header: str, *, uniform: bool = False) -> Iterator[None]:
        """`uniform` promises that the header gives every thread the same answers."""
        self.line(f"{header} {{".lstrip())
        outer, self.is_uniform = self.is_uniform, self.is_uniform and uniform
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.is_uniform = outer
        self.line("}")

    def when(self, *conditions: str) -> contextlib.AbstractContextManager[None]:
        tests = " & ".join(f"({condition})" for condition in conditions if condition)
        return self.block(f"if {tests}" if tests else "")

    @contextlib.contextmanager
    def count(self, iterations: int | str, *, uniform: bool = False) -> Iterator[str]:
        if iterations == 1:
            with self.block("", uniform=uniform):
                yield "0u"
            return
        counter, stop = self.fresh("n"), f"{iterations}u" if isinstance(iterations, int) else iterations
        start = "0u" if self.target.unrolls else "hidden_zero"
        with self.block(f"for (var {counter} = {start}; {counter} < {stop}; {counter}++)", uniform=uniform):
            yield self.snapshot(counter)


@functools.cache
def _library() -> dict[str, str]:
    """Blank lines part the definitions."""
    files = resources.files(__package__).joinpath("library").iterdir()
    texts = (re.sub(r"(?m)^//.*\n", "", file.read_text("utf-8")) for file in files)
    parts = (part.strip() for text in texts for part in text.split("\n\n"))
    return {match[1]: part for part in parts if (match := _DEFINITION.match(part))}


def linked(text: str, definitions: dict[str, str]) -> str:
    known = _library() | definitions
    needed: dict[str, str] = {}
    pending = [text]
    while pending:
        for name in sorted((known.keys() & set(_NAME.findall(pending.pop()))) - needed.keys()):
            needed[name] = known[name]
            pending.append(known[name])
    return "\n\n".join([text, *needed.values()]) + "\n"
