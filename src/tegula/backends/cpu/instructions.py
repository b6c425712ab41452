"""The instruction choices of each target: register blocks, integer dot products, table lookups."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tegula.backends.cpu.emit import I8, I16, I32, U8, Ty, Val, concatenate
from tegula.backends.cpu.target import Target
from tegula.compiler.ranges import Range

# Sums that must be widened sooner than this cost more than multiplying wide from the start.
_LEAST_NARROW_STEPS = 4


def float_block(target: Target) -> tuple[int, int]:
    """Rows and vectors of accumulators: as many as leave registers for one row of each operand."""
    if target.registers == 32:
        return 6, 4
    return (6, 2) if target.has("fma") else (4, 2)


def float_unrolling(target: Target) -> int:
    """Given several steps at once, LLVM's Arm scheduler starts all their loads, and spills the sums."""
    return 4 if target.is_x86 else 1


def integer_block(target: Target, dot: Dot, rows: int, columns: int) -> tuple[int, int]:
    """Rows and vectors of partial sums."""
    if target.has("avx512bw"):
        return (8, 1) if columns <= target.lanes() else (6, 2)
    if target.has("avxvnni"):
        # A fused instruction needs no register for its product, and more chains to hide its latency.
        return 4, 3
    if target.has("dotprod") and dot.element == I8:
        # Twelve sums leave registers for their totals.
        return (6, 2) if rows > 4 else (4, 4)
    return 4, 2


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
    flips_y: bool = False
    """y must come with its top bits flipped, which adds the same to each; the caller takes that off again."""

    @property
    def depth(self) -> int:
        return 32 // self.element.bits


def choose_dot(target: Target, x: Range, y: Range) -> Dot:
    """The fastest instruction that is exact for operands in these ranges, which must fit int16."""
    largest = max(1, max(map(abs, x)) * max(map(abs, y)))
    choose = _x86_dot if target.is_x86 else _neon_dot
    return choose(target, byte_kinds(x), byte_kinds(y), largest)


def byte_kinds(values: Range) -> str:
    """`s` if they fit a signed byte, and `u` if they fit an unsigned one."""
    return "s" * (values[0] >= -128 and values[1] <= 127) + "u" * (values[0] >= 0 and values[1] <= 255)


def _x86_dot(target: Target, x: str, y: str, largest: int) -> Dot:
    """Its byte instructions take unsigned bytes, then signed ones."""
    lanes, bits = I32.of(target.lanes()), target.vector_bits
    pairings = {left + right for left in x for right in y}
    are_unlike, swap = bool(pairings & {"su", "us"}), "su" in pairings or pairings == {"ss"}
    if target.has("avx512vnni") or (target.has("avxvnni") and bits == 256):
        if pairings:
            return Dot(I8, _fused(f"llvm.x86.avx512.vpdpbusd.{bits}", lanes, swap), flips_y=not are_unlike)
        return Dot(I16, _fused(f"llvm.x86.avx512.vpdpwssd.{bits}", lanes))
    # pmaddubsw saturates at 16 bits, so it serves only while the ranges rule that out.
    if target.has("ssse3") and are_unlike and (steps := 32767 // (2 * largest)):
        multiply = _x86(bits, "ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512")
        step = _added(lambda a, b: a.code.call(multiply, I16.of(bits // 16), *((b, a) if swap else (a, b))))
        return Dot(I8, step, steps, lambda sums: _multiply_pairs(target, sums, sums.code.const(1, sums.ty)))
    return Dot(I16, _added(lambda a, b: _multiply_pairs(target, a, b)))


def _neon_dot(target: Target, x: str, y: str, largest: int) -> Dot:
    """Before i8mm, its byte instructions take two operands of one kind."""
    if target.has("i8mm") and {x, y} == {"s", "u"}:
        return Dot(I8, _fused("llvm.aarch64.neon.usdot.v4i32.v16i8", I32.of(4), swap=x == "s"))
    if target.has("dotprod") and x and y:
        kind = next((kind for kind in x if kind in y), x[0])
        return Dot(
            I8,
            _fused(f"llvm.aarch64.neon.{kind}dot.v4i32.v16i8", I32.of(4), swap=True),
            flips_y=kind not in y,
        )
    if "s" in x and "s" in y and (steps := 32767 // largest) >= _LEAST_NARROW_STEPS:
        return Dot(I8, _added(_multiply_long), steps, lambda sums: _add_pairs(_add_pairs(sums.to(I32))))
    return Dot(I16, _added(_multiply_long), finish=_add_pairs)


def _x86(bits: int, *names: str) -> str:
    return "llvm.x86." + names[(128, 256, 512).index(bits)]


def _fused(name: str, lanes: Ty, swap: bool = False) -> Callable[[Val | None, Val, Val], Val]:
    def step(total: Val | None, x: Val, y: Val) -> Val:
        return x.code.call(name, lanes, total or x.code.const(0, lanes), *((y, x) if swap else (x, y)))

    return step


def _added(multiply: Callable[[Val, Val], Val]) -> Callable[[Val | None, Val, Val], Val]:
    return lambda total, x, y: multiply(x, y) if total is None else multiply(x, y) + total


def _multiply_pairs(target: Target, x: Val, y: Val) -> Val:
    name = _x86(target.vector_bits, "sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512")
    return x.code.call(name, I32.of(target.lanes()), x, y)


def _multiply_long(x: Val, y: Val) -> Val:
    """Each product gets a lane twice as wide, so they fill two registers."""
    half = Ty("i", 2 * x.ty.bits, x.ty.lanes // 2)
    parts = (range(start, start + half.lanes) for start in (0, half.lanes))
    name = f"llvm.aarch64.neon.smull.{half.suffix}"
    return concatenate([x.code.call(name, half, x.pick(part), y.pick(part)) for part in parts])


def _add_pairs(x: Val) -> Val:
    return x.pick(range(0, x.ty.lanes, 2)) + x.pick(range(1, x.ty.lanes, 2))


def pinned(target: Target, value: Val) -> Val:
    """Keeps LLVM from regrouping or reordering what leads to `value`, either of which spills registers."""
    register = "v" if target.has("avx512bw") else "x" if target.is_x86 else "w"
    lanes = target.lanes(value.ty.bits)
    parts = (value.pick(range(start, start + lanes)) for start in range(0, value.ty.lanes, lanes))
    return concatenate(
        [value.code.emit(x.ty, f'call {x.ty} asm sideeffect "", "={register},0"({x})') for x in parts]
    )


def lookup(target: Target, table: Val, codes: Val) -> Val:
    """`table[codes % 16]`, for a table of 16 lanes and codes of one byte."""
    code, count = table.code, codes.ty.lanes
    codes &= 15
    shuffles_bytes = count % 16 == 0 and (target.has("ssse3") or target.has("neon"))
    if table.ty.bits == 16 and shuffles_bytes:
        low, high = (lookup(target, table.view(U8).pick(range(byte, 32, 2)), codes) for byte in (0, 1))
        return _interleaved(low, high).view(table.ty)
    if table.ty.bits == 8 and shuffles_bytes:
        width = next(width for width in (64, 32, 16) if width <= target.lanes(8) and count % width == 0)
        shuffle = _x86(8 * width, "ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512")
        name = shuffle if target.is_x86 else "llvm.aarch64.neon.tbl1.v16i8"
        # The x86 shuffle looks up within each 16 bytes.
        copies = table.pick([lane % 16 for lane in range(width)])
        parts = (codes.pick(range(start, start + width)) for start in range(0, count, width))
        return concatenate([code.call(name, table.ty.of(width), copies, part) for part in parts])
    if table.ty.bits == 32 and count % 16 == 0 and target.has("avx512bw"):
        parts = (codes.pick(range(start, start + 16)).to(U8).to(I32) for start in range(0, count, 16))
        name, words = "llvm.x86.avx512.permvar.si.512", table.view(I32)
        return concatenate([code.call(name, words.ty, words, part).view(table.ty) for part in parts])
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


def _interleaved(low: Val, high: Val) -> Val:
    """Words from their bytes. x86 interleaves within each 16 bytes, which LLVM must be shown."""
    count = low.ty.lanes
    halves = [
        low.pick(
            [lane // 16 * 16 + start + lane % 16 // 2 + lane % 2 * count for lane in range(count)], high
        ).view(I16)
        for start in (0, 8)
    ]
    return halves[0].pick(
        [lane // 16 * 8 + lane % 8 + lane // 8 % 2 * count // 2 for lane in range(count)], halves[1]
    )
