"""Writes LLVM IR as text. Values know their signedness and overload Python's operators."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tegula.backends.cpu.source_lines import SourceLines
from tegula.compiler.errors import Location

T = TypeVar("T")


class Ty(NamedTuple):
    kind: str
    """`i` signed, `u` unsigned, `f` float or `p` pointer."""
    bits: int
    lanes: int = 1

    def __str__(self) -> str:
        if self.lanes > 1:
            return f"<{self.lanes} x {self.of(1)}>"
        if self.kind == "f":
            return {16: "half", 32: "float", 64: "double"}[self.bits]
        return "ptr" if self.kind == "p" else f"i{self.bits}"

    def of(self, lanes: int) -> Ty:
        return Ty(self.kind, self.bits, lanes)

    @property
    def suffix(self) -> str:
        """How an overloaded intrinsic's name spells this type."""
        element = {"f": f"f{self.bits}", "p": "p0"}.get(self.kind, f"i{self.bits}")
        return element if self.lanes == 1 else f"v{self.lanes}{element}"


FLAG, U8, U16, U32, U64 = (Ty("u", bits) for bits in (1, 8, 16, 32, 64))
I8, I16, I32, I64 = (Ty("i", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Ty("f", bits) for bits in (16, 32, 64))
POINTER = Ty("p", 64)


def _operator(signed: str, unsigned: str, floating: str = "", *, swapped: bool = False) -> Callable[..., Val]:
    def apply(self: Val, other: Val | float) -> Val:
        left, right = self.code.alike(other, self) if swapped else self.code.alike(self, other)
        name = {"i": signed, "f": floating}.get(left.ty.kind, unsigned)
        result = FLAG.of(left.ty.lanes) if "cmp" in name else left.ty
        return self.code.emit(result, f"{name} {left}, {right.ref}")

    return apply


class Val:
    __slots__ = ("code", "ref", "ty")

    def __init__(self, code: Function, ty: Ty, ref: str) -> None:
        self.code, self.ty, self.ref = code, ty, ref

    def __str__(self) -> str:
        return f"{self.ty} {self.ref}"

    __add__ = __radd__ = _operator("add", "add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "mul", "fmul")
    __sub__ = _operator("sub", "sub", "fsub")
    __rsub__ = _operator("sub", "sub", "fsub", swapped=True)
    __truediv__ = _operator("sdiv", "udiv", "fdiv")
    __rtruediv__ = _operator("sdiv", "udiv", "fdiv", swapped=True)
    __mod__ = _operator("srem", "urem", "frem")
    __and__ = _operator("and", "and")
    __or__ = _operator("or", "or")
    __xor__ = _operator("xor", "xor")
    __lshift__ = _operator("shl", "shl")
    __rshift__ = _operator("ashr", "lshr")
    __lt__ = _operator("icmp slt", "icmp ult", "fcmp olt")
    __le__ = _operator("icmp sle", "icmp ule", "fcmp ole")
    __gt__ = _operator("icmp sgt", "icmp ugt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "icmp uge", "fcmp oge")
    eq = _operator("icmp eq", "icmp eq", "fcmp oeq")
    ne = _operator("icmp ne", "icmp ne", "fcmp une")

    def __neg__(self) -> Val:
        return self.code.emit(self.ty, f"fneg {self}") if self.ty.kind == "f" else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def select(self, chosen: Val | float, otherwise: Val | float) -> Val:
        chosen, otherwise = self.code.alike(chosen, otherwise)
        lanes = max(self.ty.lanes, chosen.ty.lanes)
        chosen, otherwise = chosen.spread(lanes), otherwise.spread(lanes)
        return self.code.emit(chosen.ty, f"select {self}, {chosen}, {otherwise}")

    def at_most(self, limit: Val | float) -> Val:
        """The minimum; a NaN in `self` stays."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Val | float) -> Val:
        return (self < limit).select(limit, self)

    def to(self, element: Ty) -> Val:
        """Converts each lane as C would."""
        source, result = self.ty, element.of(self.ty.lanes)
        sign = "s" if "i" in (source.kind, result.kind) else "u"
        if "p" in (source.kind, result.kind):
            name = "ptrtoint" if source.kind == "p" else "inttoptr"
        elif (source.kind == "f") != (result.kind == "f"):
            name = f"fpto{sign}i" if source.kind == "f" else f"{sign}itofp"
        elif source.bits == result.bits:
            return Val(self.code, result, self.ref)
        elif source.kind == "f":
            name = "fpext" if source.bits < result.bits else "fptrunc"
        else:
            name = "trunc" if source.bits > result.bits else "sext" if source.kind == "i" else "zext"
        return self.code.emit(result, f"{name} {self} to {result}")

    def view(self, element: Ty) -> Val:
        """The same bits as lanes of another type."""
        result = element.of(self.ty.bits * self.ty.lanes // element.bits)
        return self.code.emit(result, f"bitcast {self} to {result}")

    def spread(self, lanes: int) -> Val:
        return self if self.ty.lanes == lanes else self.pick([0] * lanes)

    def pick(self, lanes: Sequence[int], other: Val | None = None) -> Val:
        """Chooses lanes of `self` followed by `other`; -1 is a lane that nothing reads."""
        if list(lanes) == list(range(self.ty.lanes)):
            return self
        if len(lanes) == 1:
            source = other if other is not None and lanes[0] >= self.ty.lanes else self
            lane = lanes[0] % self.ty.lanes
            return (
                source
                if self.ty.lanes == 1
                else self.code.emit(self.ty.of(1), f"extractelement {source}, i32 {lane}")
            )
        first = self._as_vector()
        second = other._as_vector() if other else f"<{self.ty.lanes} x {self.ty.of(1)}> poison"
        mask = ", ".join(f"i32 {lane}" if lane >= 0 else "i32 poison" for lane in lanes)
        return self.code.emit(
            self.ty.of(len(lanes)), f"shufflevector {first}, {second}, <{len(lanes)} x i32> <{mask}>"
        )

    def _as_vector(self) -> str:
        if self.ty.lanes > 1:
            return str(self)
        single = f"<1 x {self.ty}>"
        return f"{single} {self.code.emit(self.ty, f'insertelement {single} poison, {self}, i32 0').ref}"

    def intrinsic(self, name: str, *others: Val | float) -> Val:
        """An LLVM intrinsic whose operands and result share one type."""
        operands = self.code.alike(self, *others)
        return self.code.call(f"llvm.{name}.{operands[0].ty.suffix}", operands[0].ty, *operands)

    def fma(self, factor: Val | float, addend: Val | float) -> Val:
        return self.intrinsic("fmuladd", factor, addend) if self.ty.kind == "f" else self * factor + addend

    def all(self) -> Val:
        return self if self.ty.lanes == 1 else self.view(Ty("u", self.ty.lanes)).eq(-1)

    def offset(self, count: Val | int, element: Ty = U8) -> Val:
        """This pointer, `count` elements further on."""
        step = count if isinstance(count, Val) else self.code.const(count)
        return self.code.emit(POINTER.of(step.ty.lanes), f"getelementptr {element.of(1)}, {self}, {step}")

    def load(self, ty: Ty) -> Val:
        return self.code.emit(ty, f"load {ty}, {self}, align 1")

    def store(self, value: Val) -> None:
        self.code.line(f"store {value}, {self}, align 1")


Result = TypeVar("Result", Val, None)
"""What a piece of generated code gives: a value, or only effects."""


def concatenate(parts: Sequence[Val]) -> Val:
    if len(parts) == 1:
        return parts[0]
    left, right = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    width = max(left.ty.lanes, right.ty.lanes)
    padded = [
        side.pick([lane if lane < side.ty.lanes else -1 for lane in range(width)]) for side in (left, right)
    ]
    return padded[0].pick([*range(left.ty.lanes), *range(width, width + right.ty.lanes)], padded[1])


class Slot:
    """A mutable variable. LLVM turns it into a register."""

    def __init__(self, code: Function, ty: Ty, initial: Val | None = None) -> None:
        # Between basic blocks, LLVM holds a vector lane by lane if it is wider than a register and its
        # length is no power of two. So such a one is kept in pieces.
        step = ty.lanes if ty.lanes.bit_count() == 1 else code.module.vector_bits // max(ty.bits, 8)
        pieces = (range(start, min(start + step, ty.lanes)) for start in range(0, ty.lanes, step))
        self.ty, self._pieces = ty, [(lanes, code.allocate(str(ty.of(len(lanes))))) for lanes in pieces]
        if initial is not None:
            self.set(initial)

    def get(self) -> Val:
        return concatenate([pointer.load(self.ty.of(len(lanes))) for lanes, pointer in self._pieces])

    def set(self, value: Val) -> None:
        for lanes, pointer in self._pieces:
            pointer.store(value.spread(self.ty.lanes).pick(lanes))


class SpilledSlot(Slot):
    """One that stays in memory. Left to spill by itself, LLVM also moves the others between registers."""

    def __init__(self, code: Function, initial: Val) -> None:
        self.ty, self._pointer = initial.ty, code.allocate(str(initial.ty))
        self.set(initial)

    def get(self) -> Val:
        return self._pointer.code.emit(self.ty, f"load volatile {self.ty}, {self._pointer}, align 1")

    def set(self, value: Val) -> None:
        self._pointer.code.line(f"store volatile {value}, {self._pointer}, align 1")


class LlvmModule:
    def __init__(self, vector_bits: int = 128, source_lines: SourceLines | None = None) -> None:
        self.vector_bits, self.source_lines = vector_bits, source_lines
        self.functions: dict[str, Function] = {}
        self.globals: dict[str, str] = {}

    def __str__(self) -> str:
        parts = [*self.globals.values(), *self.functions.values(), self.source_lines or ""]
        return "\n".join(map(str, parts))


class Function:
    def __init__(
        self,
        module: LlvmModule,
        name: str,
        result: Ty | None,
        params: Sequence[Ty],
        *,
        internal: bool = False,
    ) -> None:
        self.module, self.name, self.result, self._internal = module, name, result, internal
        self.params = [Val(self, ty, f"%p{place}") for place, ty in enumerate(params)]
        self.exclusive: set[int] = set()
        """Pointer parameters whose memory nothing else reaches."""
        self.before_return: Callable[[], None] = lambda: None
        self._numbers = itertools.count()
        self._mark = ""
        self._set_mark(None)
        self._allocations: list[str] = []
        self._blocks: dict[str, list[str]] = {}
        self.label = self.new_label()
        module.functions[name] = self

    def __str__(self) -> str:
        params = (
            f"{p.ty} {'noalias ' * (place in self.exclusive)}{p.ref}" for place, p in enumerate(self.params)
        )
        linkage, inlining = ("internal ", "noinline ") if self._internal else ("", "")
        scope = self.module.source_lines.scope(self.name) if self.module.source_lines else ""
        signature = f"{self.result or 'void'} @{self.name}({', '.join(params)})"
        lines = [f"define {linkage}{signature} {inlining}nounwind {scope} {{"]
        lines += [*self._allocations, f"br label %{next(iter(self._blocks))}"]
        for label, block in self._blocks.items():
            lines += [f"{label}:", *block]
        return "\n".join([*lines, "}"])

    def new_label(self) -> str:
        label = f"b{next(self._numbers)}"
        self._blocks[label] = []
        return label

    def line(self, text: str) -> None:
        self._blocks[self.label].append(text + self._mark)

    def _set_mark(self, location: Location | None) -> None:
        if self.module.source_lines:
            self._mark = self.module.source_lines.mark(self.name, location)

    def located(self, location: Location | None, write: Callable[..., T], *arguments: Any) -> T:
        """Attributes the code that a call writes to a line of the kernel."""
        outer = self._mark
        self._set_mark(location)
        try:
            return write(*arguments)
        finally:
            self._mark = outer

    def emit(self, ty: Ty, text: str) -> Val:
        result = Val(self, ty, f"%v{next(self._numbers)}")
        self.line(f"{result.ref} = {text}")
        return result

    def allocate(self, type_text: str) -> Val:
        pointer = Val(self, POINTER, f"%v{next(self._numbers)}")
        self._allocations.append(f"{pointer.ref} = alloca {type_text}, align 64")
        return pointer

    def initialize(self, pointer: Val, size: int) -> None:
        """Zeroes `size` bytes of a variable when the function is entered."""
        self.module.globals["memset"] = "declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)"
        self._allocations.append(f"call void @llvm.memset.p0.i64({pointer}, i8 0, i64 {size}, i1 false)")

    def const(self, number: Any, ty: Ty = I64) -> Val:
        """A constant, from one number for all lanes or from a sequence of them."""
        if isinstance(number, Sequence):
            if len(number) == 1:
                return self.const(number[0], ty.of(1))
            lanes = ", ".join(str(self.const(each, ty.of(1))) for each in number)
            return Val(self, ty.of(len(number)), f"<{lanes}>")
        if ty.lanes > 1:
            return Val(self, ty, f"splat ({self.const(number, ty.of(1))})")
        if ty.kind == "f":
            exact = float(np.float32(number)) if ty.bits == 32 else float(number)
            return Val(self, ty, f"0x{struct.pack('>d', exact).hex()}")
        half = 1 << ty.bits - 1
        return Val(self, ty, str((int(number) + half) % (2 * half) - half))

    def data(self, content: bytes) -> Val:
        name = f"@data{len(self.module.globals)}"
        escaped = "".join(f"\\{byte:02x}" for byte in content)
        definition = self.module.globals.setdefault(
            escaped, f'{name} = private constant [{len(content)} x i8] c"{escaped}", align 64'
        )
        return Val(self, POINTER, definition.split()[0])

    def alike(self, *operands: Val | float) -> list[Val]:
        """Makes numbers into constants, and scalars into vectors, to match the widest operand."""
        ty = max((x.ty for x in operands if isinstance(x, Val)), key=lambda ty: ty.lanes)
        return [x.spread(ty.lanes) if isinstance(x, Val) else self.const(x, ty) for x in operands]

    def call(self, callee: str | Val, result: Ty | None, *arguments: Val) -> Val:
        """Calls a function by pointer or by name. A name from outside the module is declared here."""
        if isinstance(callee, str) and callee not in self.module.functions:
            params = ", ".join(str(argument.ty) for argument in arguments)
            self.module.globals[callee] = f"declare {result or 'void'} @{callee}({params})"
        target = f"@{callee}" if isinstance(callee, str) else callee.ref
        text = f"call {result or 'void'} {target}({', '.join(map(str, arguments))})"
        if result is None:
            self.line(text)
            return self.const(0)
        return self.emit(result, text)

    def outlined(
        self, name: str, result: Ty | None, build: Callable[..., Val | None], *arguments: Val
    ) -> Val:
        """Calls a shared helper, so that rare and bulky code is compiled once."""
        name = ".".join([name, *(argument.ty.suffix for argument in arguments)])
        if name not in self.module.functions:
            helper = Function(
                self.module, name, result, [argument.ty for argument in arguments], internal=True
            )
            helper.give(build(*helper.params))
            helper.line("unreachable")
        return self.call(name, result, *arguments)

    def jump(self, label: str) -> None:
        self.line(f"br label %{label}")

    def branch(self, condition: Val, taken: str, otherwise: str, *, likely: bool | None = None) -> None:
        if likely is not None:
            condition = self.call("llvm.expect.i1", FLAG, condition, self.const(likely, FLAG))
        self.line(f"br {condition}, label %{taken}, label %{otherwise}")

    def give(self, value: Val | None) -> None:
        """Returns. Code written after this is unreachable."""
        self.before_return()
        self.line(f"ret {value or 'void'}")
        self.label = self.new_label()

    @contextlib.contextmanager
    def when(self, condition: Val, *, likely: bool | None = None) -> Iterator[None]:
        inside, after = self.new_label(), self.new_label()
        self.branch(condition, inside, after, likely=likely)
        self.label = inside
        yield
        self.jump(after)
        self.label = after

    def either(self, condition: Val, *arms: Callable[[], Result], likely: bool | None = None) -> Result:
        """Runs one of two arms and gives its value, if they have one."""
        labels, after = [self.new_label(), self.new_label()], self.new_label()
        self.branch(condition, labels[0], labels[1], likely=likely)
        incoming = []
        for self.label, arm in zip(labels, arms, strict=True):
            value = arm()
            incoming.append(f"[{value.ref if value else ''}, %{self.label}]")
            self.jump(after)
        self.label = after
        if value is None:
            return None
        return self.emit(value.ty, f"phi {value.ty} {', '.join(incoming)}")

    @contextlib.contextmanager
    def counting(self, start: Val | int, stop: Val | int, *, unroll: int = 1) -> Iterator[Val]:
        counter = Slot(self, I64, start if isinstance(start, Val) else self.const(start))
        body, after = self.new_label(), self.new_label()
        self.branch(counter.get() < stop, body, after)
        self.label = body
        index = counter.get()
        yield index
        counter.set(self.emit(I64, f"add nsw {index}, 1"))
        again = counter.get() < stop
        self.line(f"br {again}, label %{body}, label %{after}{self._unroll_hint(unroll)}")
        self.label = after

    def _unroll_hint(self, count: int) -> str:
        if count == 1:
            return ""
        node = f"!{len(self.module.globals)}"
        self.module.globals[node] = (
            f'{node} = distinct !{{{node}, !{{!"llvm.loop.unroll.count", i32 {count}}}}}'
        )
        return f", !llvm.loop {node}"
