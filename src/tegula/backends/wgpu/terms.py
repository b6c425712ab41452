"""One element in a thread's register, and each exact elementwise op on it.

Small integers are held widened to a word, narrow floats as their bits, and 64-bit types as two words.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from tegula.backends.wgpu.code import ShaderWriter
from tegula.compiler import dtypes, semantics
from tegula.compiler.decompositions import narrow_floats, transcendental
from tegula.compiler.decompositions.element import Element
from tegula.compiler.dtypes import DType

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
DIVISIONS = ("floordiv", "ceildiv", "mod")


def word_count(dtype: DType) -> int:
    return 2 if dtype.itemsize == 8 else 1


def type_name(dtype: DType) -> str:
    if dtype.itemsize == 8:
        return "vec2u"
    return "f32" if dtype is dtypes.float32 else {"bool": "bool", "int": "i32"}.get(dtype.kind, "u32")


@final
@dataclass(frozen=True, eq=False)
class Term(Element):
    code: ShaderWriter
    text: str
    dtype: DType

    flushes_subnormals, has_fast_float64 = True, False

    def __str__(self) -> str:
        return self.text

    def apply(self, kind: str, *others: Term) -> Term:
        return apply(kind, self, *others)

    def __invert__(self) -> Term:
        return self.made(f"!{self}")

    def made(self, text: str, dtype: DType | None = None) -> Term:
        return Term(self.code, self.code.let(text), dtype or self.dtype)

    def constant(self, number: float) -> Term:
        return constant(self.code, number, self.dtype)

    def where(self, condition: Term, other: Term | float) -> Term:
        return self.made(f"select({self}, {self.like(other)}, {condition})")

    def polynomial(self, coefficients: Sequence[float]) -> Term:
        """In float64 it is a loop, since each step takes long to compile."""
        code, (highest, *rest) = self.code, map(self.constant, reversed(coefficients))
        if self.dtype is dtypes.float32:
            text = functools.reduce(
                lambda total, number: f"fma({total}, {self}, {number})", rest, highest.text
            )
            return self.made(f"kept({text})")
        total, table = Variable(highest), code.var(f"array({', '.join(map(str, rest))})")
        with code.count(f"{len(rest)}u + hidden_zero") as step:
            total.set(total.get().fma(self, self.made(f"{table}[{step}]")))
        return total.get()

    def to(self, dtype: DType) -> Term:
        return self if dtype is self.dtype else self.made(_cast(self, dtype), dtype)

    def view(self, dtype: DType) -> Term:
        return from_words(self.code, self.words, dtype)

    @property
    def words(self) -> list[str]:
        """Its bits, with zeros above them."""
        if self.dtype.itemsize == 8:
            return [f"{self}.x", f"{self}.y"]
        if type_name(self.dtype) == "u32":
            return [self.text]
        if self.dtype.kind == "int" and self.dtype.bitwidth < 32:
            return [f"(bitcast<u32>({self}) & {(1 << self.dtype.bitwidth) - 1}u)"]
        return [f"u32({self})" if self.dtype is dtypes.bool_ else f"bitcast<u32>({self})"]


def from_words(code: ShaderWriter, words: Sequence[str], dtype: DType) -> Term:
    """The words must have zeros above the element's bits, and read nothing mutable."""
    name, text = type_name(dtype), words[0]
    if name == "vec2u":
        text = f"vec2u({words[0]}, {words[1]})"
    elif name == "bool":
        text = f"{text} != 0u"
    elif name != "u32":
        text = _wrapped(f"bitcast<{name}>({text})", dtype)
    return Term(code, code.let(text), dtype)


def words_of(values: semantics.Array) -> semantics.Array:
    """The words of each element in turn."""
    flat = np.ascontiguousarray(values).reshape(-1)
    return flat.view(f"u{min(4, flat.itemsize)}").astype(np.uint32)


def constant(code: ShaderWriter, number: Any, dtype: DType) -> Term:
    value = number if isinstance(number, np.ndarray) else semantics.literal(number, dtype)
    words, name = [f"{word}u" for word in words_of(value)], type_name(dtype)
    if name == "vec2u":
        return from_words(code, words, dtype)
    if name == "f32":
        is_plain = np.isfinite(value) and abs(value) >= np.finfo(np.float32).tiny
        text = f"{value.item()!r}f" if is_plain else f"float_from({words[0]})"
    else:
        text = {"bool": str(value.item()).lower(), "i32": f"i32({value.item()})", "u32": words[0]}[name]
    return Term(code, code.let(text), dtype)


def _wrapped(text: str, dtype: DType) -> str:
    spare = 32 - dtype.bitwidth
    if spare <= 0:
        return text
    return f"(({text}) << {spare}u) >> {spare}u" if dtype.kind == "int" else f"({text}) & {dtype.limits[1]}u"


def apply(kind: str, *operands: Term) -> Term:
    """Any elementwise op but the casts and the transcendentals."""
    x, y = operands[0], operands[-1]
    if kind == "select":
        return y.where(x, operands[1])
    if x.dtype.is_float and kind == "mod":
        return _float_mod(x, y)
    if x.dtype.is_float and kind == "ne":
        return ~apply("eq", x, y)
    if x.dtype is dtypes.bool_:
        if kind in ("and", "or", "eq", "ne", "xor"):
            return x.made(f"{x} {_SIGNS['ne' if kind == 'xor' else kind]} {y}")
        return apply(kind, *(flag.to(dtypes.uint32) for flag in operands)).to(dtypes.bool_)
    if kind in DIVISIONS:
        return divide(kind, x, y)
    if x.dtype.is_float:
        text = (_on_floats if x.dtype is dtypes.float32 else _on_doubles)(kind, *operands)
    else:
        text = (_on_longs if x.dtype.itemsize == 8 else _on_words)(kind, x, y)
    return x.made(text, dtypes.bool_ if kind in semantics.COMPARISONS else x.dtype)


def _on_floats(kind: str, *operands: Term) -> str:
    listed = ", ".join(map(str, operands))
    if kind in ("add", "sub", "mul"):
        # A compiler would take x - x for zero.
        left = f"kept({operands[0]})" if kind == "sub" else operands[0]
        return f"kept({left} {_SIGNS[kind]} {operands[1]})"
    if kind in ("fma", "floor", "ceil", "rint"):
        return f"kept({'round' if kind == 'rint' else kind}({listed}))"
    return f"float_{kind}({listed})"


def _on_doubles(kind: str, *operands: Term) -> str:
    x, listed = operands[0], ", ".join(map(str, operands))
    if kind == "sub":
        return str(x + -operands[1])
    if kind not in ("add", "mul", "div", "sqrt", "fma"):
        return f"double_{kind}({listed})"
    if not x.code.target.float64:
        return str(x * operands[1] + operands[2]) if kind == "fma" else f"soft_{kind}({listed})"
    natives = [f"native({operand})" for operand in operands]
    text = f" {_SIGNS[kind]} ".join(natives) if kind in _SIGNS else f"{kind}({', '.join(natives)})"
    return f"native_bits({text})"


def _on_words(kind: str, x: Term, y: Term) -> str:
    name = type_name(x.dtype)
    match kind:
        case "add" | "sub" | "mul":
            return _wrapped(f"{x} {_SIGNS[kind]} {y}", x.dtype)
        case "neg":
            return _wrapped(f"{name}() - {x}", x.dtype)
        case "abs":
            return _wrapped(f"abs({x})", x.dtype)
        case "min" | "max":
            return f"{kind}({x}, {y})"
        case "shr" if name == "i32":
            return f"{x} >> min(bitcast<u32>({y}), 31u)"
        case "shl" | "shr":
            return _wrapped(f"bitcast<{name}>(word_{kind}(bitcast<u32>({x}), bitcast<u32>({y})))", x.dtype)
    return f"({x} {_SIGNS[kind]} {y})"


def _on_longs(kind: str, x: Term, y: Term) -> str:
    is_signed = x.dtype.kind == "int"
    less = "long_less" if is_signed else "long_below"
    match kind:
        case "add" | "sub" | "mul":
            return f"long_{kind}({x}, {y})"
        case "neg" | "abs":
            return f"long_{kind}({x})" if is_signed or kind == "neg" else x.text
        case "min" | "max":
            return f"select({x}, {y}, {less}({y}, {x}) == {str(kind == 'min').lower()})"
        case "shl" | "shr":
            return f"long_{kind}{'_signed' * (is_signed and kind == 'shr')}({x}, long_count({y}))"
        case "eq" | "ne":
            return f"{'!' * (kind == 'ne')}all({x} == {y})"
        case "lt" | "le":
            return f"{less}({x}, {y})" if kind == "lt" else f"!{less}({y}, {x})"
    return f"{x} {_SIGNS[kind]} {y}"


def divide(kind: str, x: Term, y: Term, known: int | None = None) -> Term:
    """With Python's rounding. `known` is the divisor, if it is a constant."""
    if known is not None and known > 0 and known & (known - 1) == 0:
        quotient, remainder = x >> known.bit_length() - 1, x & (known - 1)
    else:
        size, fields = ("long", ("xy", "zw")) if x.dtype.itemsize == 8 else ("word", ("x", "y"))
        both = x.code.let(f"{size}_{'floor_' * (x.dtype.kind == 'int')}divide({x}, {y})")
        quotient, remainder = (x.made(_wrapped(f"{both}.{field}", x.dtype)) for field in fields)
    result = remainder if kind == "mod" else quotient
    return result + remainder.ne(0).to(x.dtype) if kind == "ceildiv" else result


def outlined(name: str, function: Callable[..., Term], dtype: DType, *operands: Term) -> str:
    """A call of a WGSL function that gives a `dtype`, so that a shader has its code once."""
    outer = operands[0].code
    if name not in outer.definitions:
        code = ShaderWriter(outer.target, outer.definitions)
        params = [Term(code, letter, x.dtype) for letter, x in zip("ab", operands, strict=False)]
        code.line(f"return {function(*params)};")
        listed = ", ".join(f"{param}: {type_name(param.dtype)}" for param in params)
        outer.definitions[name] = "\n".join(
            [f"fn {name}({listed}) -> {type_name(dtype)} {{", *code.lines, "}"]
        )
    return f"{name}({', '.join(map(str, operands))})"


def expand(kind: str, x: Term, *others: Term) -> Term:
    """A transcendental. WGSL's own have loose bounds, or none."""
    function = _circular if kind in transcendental.CIRCULAR else transcendental.evaluate
    return x.made(outlined(f"{kind}_{x.dtype}", functools.partial(function, kind), x.dtype, x, *others))


def _circular(kind: str, x: Term) -> Term:
    size, width = x.abs(), "float" if x.dtype is dtypes.float32 else "double"
    angle = x.code.let(f"reduced_angle({size.at_least(0.5).to(dtypes.float64)})")
    is_small = size < math.pi / 4
    r = x.made(f"{width}_nearest({angle}.size, {angle}.exponent, {angle}.sign)").where(is_small, size)
    result = transcendental.circular(kind, r, x.made(f"{angle}.quarter", dtypes.uint32).where(is_small, 0))
    if kind != "cos":
        result = result.where(x < 0, -result).where(size < 1e-10, x)
    return result.where(~(size < math.inf), math.nan)


def _float_mod(x: Term, y: Term) -> Term:
    wide = f"double_remainder({x.to(dtypes.float64)}, {y.to(dtypes.float64)})"
    rest = x.made(wide, dtypes.float64).to(x.dtype)
    return rest.where((rest < 0).ne(y < 0) & rest.ne(0), rest + y).copy_sign(y)


def _cast(x: Term, dtype: DType) -> str:
    source, name = x.dtype, type_name(dtype)
    if source is dtypes.float16 and x.code.target.float16:
        # Only this way: the other way, adapters choose how to round.
        return f"kept(unpack2x16float({x}).x)"
    if source.is_narrow_float or dtype.is_narrow_float:
        return outlined(f"{source}_to_{dtype}", lambda x: narrow_floats.cast(x, dtype), dtype, x)
    if dtype is dtypes.bool_:
        return str(x.ne(0))
    if source is dtypes.bool_:
        return str(constant(x.code, 0, dtype).where(x, 1))
    if source.is_float:
        return _from_float(x, dtype)
    is_signed = source.kind == "int"
    if source.itemsize == 8:
        if dtype.is_float:
            width = "float" if dtype is dtypes.float32 else "double"
            return f"{width}_nearest({x.abs()}, 0, {x.words[1] if is_signed else '0u'})"
        return x.text if name == "vec2u" else _wrapped(f"bitcast<{name}>({x}.x)", dtype)
    if dtype is dtypes.float64:
        return f"word_to_double(bitcast<u32>(abs({x})), {f'bitcast<u32>({x})' if is_signed else '0u'})"
    if name == "vec2u":
        return f"long_from({x})" if is_signed else f"vec2u({x}, 0u)"
    return f"kept(f32({x}))" if dtype.is_float else _wrapped(f"bitcast<{name}>({x})", dtype)


def _from_float(x: Term, dtype: DType) -> str:
    if dtype.is_float:
        return f"float_to_double({x})" if dtype is dtypes.float64 else f"double_to_float({x})"
    low, high = dtype.limits
    if 8 in (x.dtype.itemsize, dtype.itemsize):
        below, above = (constant(x.code, size, dtypes.uint64) for size in (-low, high))
        whole = x.made(f"double_to_long({x.to(dtypes.float64)}, {below}, {above})", dtypes.uint64)
        return whole.to(dtype).text
    if dtype is dtypes.uint32:
        return f"float_to_unsigned({x})"
    return f"bitcast<{type_name(dtype)}>(clamp(float_to_signed({x}), i32({low}), i32({high})))"


class Variable:
    """A thread's own mutable element."""

    def __init__(self, initial: Term) -> None:
        self._model, self.name = initial, initial.code.var(initial.text)

    def get(self) -> Term:
        return Term(self._model.code, self._model.code.snapshot(self.name), self._model.dtype)

    def set(self, value: Term) -> None:
        value.code.line(f"{self.name} = {value};")
