"""`mma` and `mma_scaled` on small integers, through the target's dot-product instructions.

A 32-bit lane owns one column and takes four neighbours along K at a time (a quad). A right
operand that is stored as `[K/4, N, 4]` therefore loads as whole vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from tegula.backends.cpu import amx, instructions
from tegula.backends.cpu.emit import F32, I8, I16, I32, U16, Slot, SpilledSlot, Val, concatenate
from tegula.backends.cpu.index import Index, Indices, along
from tegula.backends.cpu.instructions import Dot
from tegula.backends.cpu.lookahead import Lookahead
from tegula.backends.cpu.loops import Span, Stretch
from tegula.backends.cpu.memory import Strided
from tegula.backends.cpu.product import Product, each_matrix
from tegula.backends.cpu.tiles import Source, Tiles
from tegula.compiler.ir import Op
from tegula.compiler.ranges import value_range

_QUAD = 4
_TOP_BIT = 0x80
_UNSCALED_GROUP = 32
_LONGEST_UNROLLED_GROUP = 128
TALL = 48
"""Products of so many rows prefetch as they go. They are done by that row, since the rest may not exist."""

Quads = Callable[[Index, Index, int], list[Val]]
"""Takes a place along K, a first column and a count; gives one vector for each dot instruction."""


def applies(op: Op) -> bool:
    return op.x.dtype.is_integer and op.x.shape[-1] % _QUAD == 0


def lower(tiles: Tiles, op: Op, result: Strided) -> None:
    dot = instructions.choose_dot(tiles.target, value_range(op.x), value_range(op.y))
    each_matrix(tiles, op, result, lambda product: _Multiplication(product, dot).emit())


class _Multiplication:
    def __init__(self, product: Product, dot: Dot) -> None:
        self.product, self.dot, self.tiles = product, dot, product.tiles
        self.lanes = self.tiles.target.lanes()
        self.scales = product.op.scales
        self.group = (
            product.depth // self.scales[0].shape[-1]
            if self.scales
            else math.gcd(product.depth, _UNSCALED_GROUP)
        )
        rows, vectors = instructions.integer_block(self.tiles.target, dot, product.rows, product.columns)
        self.block = (min(rows, product.rows), vectors * self.lanes)
        self.packs = product.rows > self.block[0]
        self.on_amx = self.tiles.amx_use == "bytes" and amx.takes_bytes(
            product.op, self.tiles.target, self.tiles.plan
        )
        calls = TALL // (self.lanes if self.on_amx else self.block[0])
        self.lookahead = Lookahead(product, calls, of_operands=False, steps=self.group)
        every_row = (product.needed_rows, None)
        self.x = product.staged(product.x, every_row, dot.element)
        if self.scales:
            self.x_scale = product.staged(self.scales[0], every_row)
            y_scale = self.scales[1]
            self.y_scale = product.staged(y_scale, (None, None)) if self.packs else product.matrix(y_scale)

    def emit(self) -> None:
        self.product.each_strip(self.block[1], self._multiply_strip)

    def _multiply_strip(self, first: Index, count: int) -> None:
        """One register block's columns of y stay in the first-level cache while every row passes."""
        product = self.product
        strip, y = self._packed(first, count) if self.packs else (None, self._in_place(first))

        def microkernel(rows: list[Index], _: Index, __: int) -> None:
            totals, stream = product.start(rows, first, count), self.lookahead.advance()
            groups = [Span(product.depth // self.group)]
            is_short = groups[0].size <= 2 and product.in_registers
            # The partial sums take as many registers again.
            if not is_short and 2 * len(rows) * count >= self.tiles.target.registers * self.lanes:
                totals = [SpilledSlot(self.tiles.code, total.get()) for total in totals]

            def add_group(number: list[Index], _: list[int]) -> None:
                stream(start := number[0].times(self.group))
                sums = self._group_sums(rows, y, start, count)
                self._add(totals, self.x_scale if self.scales else None, rows, first, number[0], sums)

            (self.tiles.loops.unrolled if is_short else self.tiles.loops.nest)(groups, add_group)
            product.finish(rows, first, [total.get() for total in totals])

        if strip and self.on_amx:
            self._on_matrix_unit(first, strip, lambda rows: microkernel(rows, first, count))
        else:
            product.each_block(self.block, first, count, microkernel)

    def _add(
        self,
        totals: list[Slot],
        x_scale: Source | None,
        rows: list[Index],
        first: Index,
        group: Index,
        sums: list[Val],
    ) -> None:
        y_scale = self.y_scale(along((group, first), 1, sums[0].ty.lanes)) if self.scales else None
        for total, row, each in zip(totals, rows, sums, strict=True):
            if x_scale is None or y_scale is None:
                total.set(total.get() + each)
            else:
                total.set(each.to(F32).fma(x_scale((row, group)) * y_scale, total.get()))

    def _on_matrix_unit(self, first: Index, strip: Strided, rest: Callable[[list[Index]], None]) -> None:
        """It gives the very same sums. It cannot mask, so the rows after the last 16 go to `rest`."""
        product, code, height = self.product, self.tiles.code, self.block[0]
        needed = (
            code.const(product.rows)
            if product.needed_rows is None
            else product.needed_rows.at_most(product.rows)
        )
        assert product.x.op is not None
        extent = self.tiles.arrays[product.x.op].extents[0]
        whole = (needed if extent is None else needed.at_most(extent)).at_least(0) / self.lanes
        with code.counting(0, whole) as number, self.tiles.loops.entering(Stretch()):
            rows = [
                Index.of(number, product.rows // self.lanes).times(self.lanes).plus(n)
                for n in range(self.lanes)
            ]
            self._multiply_block(rows, first, strip)
        blocks = whole * (self.lanes // height), (needed + (height - 1)) / height
        with code.counting(*blocks) as number, self.tiles.loops.entering(Stretch()):
            start = Index.of(number, product.rows // height).times(height)
            rest(product.clamped(start, height, product.rows, product.needed_rows))

    def _multiply_block(self, rows: list[Index], first: Index, strip: Strided) -> None:
        """The rows' scales are copied side by side, since there are no registers for a pointer to each."""
        product, tiles = self.product, self.tiles
        scales = tiles.allocate(F32, shape := (len(rows), product.depth // self.group))

        def read(at: Indices) -> Val:
            return self.x_scale((rows[0].plus(at[0]), at[1]))

        tiles.transfer(shape, (None, None), read, 1, scales.write, 1, self.lanes, 1)
        totals, stream = product.start(rows, first, self.lanes), self.lookahead.advance()

        def add(group: Index, sums: list[Val]) -> None:
            stream(group.times(self.group))
            self._add(totals, scales.read, [Index((n,)) for n in range(len(rows))], first, group, sums)

        amx.each_group(product, rows[0], strip, add)
        product.finish(rows, first, [total.get() for total in totals])

    def _group_sums(self, rows: list[Index], y: Quads, start: Index, count: int) -> list[Val]:
        if self.group <= _LONGEST_UNROLLED_GROUP:
            return self._sums(rows, y, start, self.group, count)
        zero = self.tiles.code.const(0, I32.of(count))
        totals = [Slot(self.tiles.code, zero.ty, zero) for _ in rows]

        def add_part(offset: list[Index], depth: list[int]) -> None:
            sums = self._sums(rows, y, start.plus(offset[0]), depth[0], count)
            for total, each in zip(totals, sums, strict=True):
                total.set(total.get() + each)

        self.tiles.loops.nest([Span(self.group, _UNSCALED_GROUP)], add_part)
        return [total.get() for total in totals]

    def _sums(self, rows: list[Index], y: Quads, start: Index, depth: int, count: int) -> list[Val]:
        """For each row, its dot products with `count` columns over `depth` places from `start`."""
        dot, lanes = self.dot, self.lanes
        columns = range(0, count, lanes)
        partials: dict[tuple[int, int], Val] = {}
        sums: dict[tuple[int, int], Val] = {}
        steps, lefts = depth // dot.depth, [self._lefts(row, start, depth) for row in rows]
        for step in range(steps):
            quad, part = divmod(step * dot.depth, _QUAD)
            if part == 0:
                rights = [y(start.plus(quad * _QUAD), Index((c,)), min(lanes, count - c)) for c in columns]
                if dot.flips_y:
                    # One more column, of flipped zeros, collects what the flipping adds.
                    rights.append([self.tiles.code.const(_TOP_BIT, rights[0][0].ty)])
            for place, left in enumerate(map(next, lefts)):
                for column, right in enumerate(rights):
                    partial = dot.step(partials.get((place, column)), left, right[part // dot.depth])
                    partials[place, column] = instructions.pinned(self.tiles.target, partial)
            if (step + 1) % dot.max_steps == 0 or step + 1 == steps:
                sums = {
                    key: dot.finish(x) + sums[key] if sums else dot.finish(x) for key, x in partials.items()
                }
                partials.clear()
        if dot.flips_y:
            sums = {(place, column): x - sums[place, len(columns)] for (place, column), x in sums.items()}
        return [
            concatenate([sums[place, c] for c in range(len(columns))]).pick(range(count))
            for place in range(len(rows))
        ]

    def _lefts(self, row: Index, start: Index, depth: int) -> Iterator[Val]:
        """For each step, a row's neighbours along K in every lane."""
        dot, target = self.dot, self.tiles.target
        # Arm's dot products choose a lane of their operand, so one load serves four steps.
        chooses = target.has("dotprod") and dot.element == I8 and depth % (_QUAD * self.lanes) == 0
        length = dot.depth * (self.lanes if chooses else 1)
        for offset in range(0, depth, length):
            words = self.x(along((row, start.plus(offset)), 1, length)).view(I32).spread(self.lanes)
            # On Arm, LLVM would rebuild the one load from narrower ones.
            words = words if target.is_x86 else instructions.pinned(target, words)
            for lane in range(length // dot.depth):
                yield (words.pick([lane] * self.lanes) if chooses else words).view(dot.element)

    def _quads(self, at: Index, column: Index, count: int) -> list[Val]:
        lanes = order = list(range(_QUAD * self.lanes))
        if self.dot.depth < _QUAD and self.product.y.dtype.itemsize == 2:
            # Words that are made from bytes come out of each half of 16 bytes, so a half holds one pair.
            order = sorted(lanes, key=lambda lane: (lane // 16, lane % _QUAD // 2))
        indices = (
            at.plus([lane % _QUAD for lane in order]),
            column.plus([min(lane // _QUAD, count - 1) for lane in order]),
        )
        quads = self.product.matrix(self.product.y)(indices)
        if self.dot.depth == _QUAD:
            narrow = quads.to(self.dot.element)
            return [narrow ^ _TOP_BIT if self.dot.flips_y else narrow]
        pairs = [[lane for lane in lanes if order[lane] % _QUAD // 2 == half] for half in (0, 1)]
        if quads.ty.bits == 16:
            return [quads.pick(pair).to(I16) for pair in pairs]
        # Widening in place is one byte shuffle, where a conversion would have to cross the vector's halves.
        zero, is_signed = quads.code.const(0, quads.ty), quads.ty.kind == "i"
        spaced = [
            [pick for lane in pair for pick in ((len(lanes), lane) if is_signed else (lane, len(lanes)))]
            for pair in pairs
        ]
        wide = [quads.pick(picks, zero).view(I16 if is_signed else U16) for picks in spaced]
        return [(each >> 8 if is_signed else each).to(I16) for each in wide]

    def _in_place(self, first: Index) -> Quads:
        return lambda at, column, count: self._quads(at, first.plus(column), count)

    def _packed(self, first: Index, count: int) -> tuple[Strided, Quads]:
        """Decodes a strip of y once, into the order in which the microkernel reads it."""
        dot, vectors = self.dot, -(-count // self.lanes)
        width, parts = dot.depth * self.lanes, _QUAD // dot.depth
        strip = self.tiles.allocate(dot.element, (self.product.depth // _QUAD, vectors, parts, width))

        def place(at: Index, column: Index, part: int) -> tuple[Index, ...]:
            vector = Index((column.lanes[0] // self.lanes,))
            return at.divided(_QUAD)[0], vector, Index((part,)), Index(tuple(range(width)))

        def pack_group(start: list[Index], size: list[int]) -> None:
            for at in (start[0].plus(offset) for offset in range(0, size[0], _QUAD)):
                for column in range(0, count, self.lanes):
                    quads = self._quads(at, first.plus(column), min(self.lanes, count - column))
                    for part, vector in enumerate(quads):
                        strip.write(place(at, Index((column,)), part), vector)

        block = max(_UNSCALED_GROUP, math.gcd(self.group, _LONGEST_UNROLLED_GROUP))
        self.tiles.loops.nest([Span(self.product.depth, block)], pack_group)
        return strip, lambda at, column, _: [strip.read(place(at, column, part)) for part in range(parts)]
