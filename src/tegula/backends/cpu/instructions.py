"""The instruction choices of each target: register blocks, integer dot products, table lookups."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tegula.backends.cpu.emit import I8, I16, I32, U8, Ty, Val, concatenate
from tegula.backends.cpu.target import Target
from tegula.compiler.ranges import Range


def float_block(target: Target) -> tuple[int, int]:
    """Rows and vectors of accumulators: as many as leave registers for one row of each operand."""
    if target.registers == 32:
        return 6, 4
    return (6, 2) if target.has("fma") else (4, 2)


def integer_block(target: Target) -> tuple[int, int]:
    if target.has("avx512bw"):
        return 8, 1
    return (4, 4) if target.registers == 32 else (4, 2)


@dataclass(frozen=True)
class Dot:
    """Multiplies neighbours along K and adds them into the 32 bits that they occupy."""

    element: Ty
    """Four bytes or two 16-bit integers fill a lane."""
    step: Callable[[Val | None, Val, Val], Val]
    """Takes a partial sum, if there is one yet, then x and y."""
    max_steps: int = 1 << 30
    """How many steps a partial sum can take without overflow."""
    finish: Callable[[Val], Val] = lambda partial: partial

    @property
    def depth(self) -> int:
        return 32 // self.element.bits


def _within(values: Range, low: int, high: int) -> bool:
    return low <= values[0] and values[1] <= high


def choose_dot(target: Target, x: Range, y: Range) -> Dot:
    """The fastest instruction that is exact for operands in these ranges, which must fit int16."""
    x_signed, y_signed = (_within(values, -128, 127) for values in (x, y))
    x_unsigned, y_unsigned = (_within(values, 0, 255) for values in (x, y))
    lanes, bits = I32.of(target.lanes()), target.vector_bits
    has_vnni = target.has("avx512vnni") or (target.has("avxvnni") and bits == 256)
    if target.has("dotprod") and ((x_signed and y_signed) or (x_unsigned and y_unsigned)):
        sign = "s" if x_signed and y_signed else "u"
        return Dot(I8, _fused(f"llvm.aarch64.neon.{sign}dot.v4i32.v16i8", lanes))
    if target.has("ssse3") and ((x_signed and y_unsigned) or (x_unsigned and y_signed)):
        # These instructions take the unsigned bytes first.
        swap = x_signed and y_unsigned
        if has_vnni:
            return Dot(I8, _fused(f"llvm.x86.avx512.vpdpbusd.{bits}", lanes, swap))
        # pmaddubsw saturates at 16 bits, so it serves only while the ranges rule that out.
        if steps := 32767 // max(1, 2 * max(map(abs, x)) * max(map(abs, y))):
            multiply = _x86(bits, "ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512")
            step = _added(
                lambda a, b: a.code.call(multiply, I16.of(bits // 16), *((b, a) if swap else (a, b)))
            )
            return Dot(
                I8, step, steps, lambda sums: _multiply_pairs(target, sums, sums.code.const(1, sums.ty))
            )
    if has_vnni:
        return Dot(I16, _fused(f"llvm.x86.avx512.vpdpwssd.{bits}", lanes))
    return Dot(I16, _added(lambda a, b: _multiply_pairs(target, a, b)))


def _x86(bits: int, *names: str) -> str:
    return "llvm.x86." + names[(128, 256, 512).index(bits)]


def _fused(name: str, lanes: Ty, swap: bool = False) -> Callable[[Val | None, Val, Val], Val]:
    def step(total: Val | None, x: Val, y: Val) -> Val:
        return x.code.call(name, lanes, total or x.code.const(0, lanes), *((y, x) if swap else (x, y)))

    return step


def _added(multiply: Callable[[Val, Val], Val]) -> Callable[[Val | None, Val, Val], Val]:
    return lambda total, x, y: multiply(x, y) if total is None else multiply(x, y) + total


def _multiply_pairs(target: Target, x: Val, y: Val) -> Val:
    if target.is_x86:
        name = _x86(target.vector_bits, "sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512")
        return x.code.call(name, I32.of(target.lanes()), x, y)
    products = x.to(I32) * y.to(I32)
    return products.pick(range(0, x.ty.lanes, 2)) + products.pick(range(1, x.ty.lanes, 2))


def lookup(target: Target, table: Val, codes: Val) -> Val:
    """`table[codes % 16]`, for a table of 16 lanes and codes of one byte."""
    code, count = table.code, codes.ty.lanes
    codes &= 15
    shuffles_bytes = count % 16 == 0 and (target.has("ssse3") or target.has("neon"))
    if table.ty.bits == 16 and shuffles_bytes:
        low, high = (lookup(target, table.view(U8).pick(range(byte, 32, 2)), codes) for byte in (0, 1))
        return low.pick([lane // 2 + lane % 2 * count for lane in range(2 * count)], high).view(table.ty)
    if table.ty.bits == 8 and shuffles_bytes:
        width = next(width for width in (64, 32, 16) if width <= target.lanes(8) and count % width == 0)
        shuffle = _x86(8 * width, "ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512")
        name = shuffle if target.is_x86 else "llvm.aarch64.neon.tbl1.v16i8"
        # The x86 shuffle looks up within each 16 bytes.
        copies = table.pick([lane % 16 for lane in range(width)])
        parts = (codes.pick(range(start, start + width)) for start in range(0, count, width))
        return concatenate([code.call(name, table.ty.of(width), copies, part) for part in parts])
    if table.ty.bits == 32 and count % 8 == 0 and target.has("avx2"):
        halves = [table.pick(range(start, start + 8)).view(I32) for start in (0, 8)]
        pieces = []
        for start in range(0, count, 8):
            part = codes.pick(range(start, start + 8)).to(U8).to(I32)
            low, high = (code.call("llvm.x86.avx2.permd", I32.of(8), half, part) for half in halves)
            pieces.append((part > 7).select(high, low).view(table.ty))
        return concatenate(pieces)
    lanes = (codes.pick([lane]) for lane in range(count))
    return concatenate([code.emit(table.ty.of(1), f"extractelement {table}, {lane}") for lane in lanes])
