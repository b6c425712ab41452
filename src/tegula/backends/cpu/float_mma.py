"""`mma` as a register-blocked microkernel of multiply-adds."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from tegula.backends.cpu import instructions, layout, reductions
from tegula.backends.cpu.emit import FLAG, Slot, Val
from tegula.backends.cpu.index import ZERO, Index, Indices, along
from tegula.backends.cpu.lookahead import Lookahead
from tegula.backends.cpu.loops import Span, Stretch
from tegula.backends.cpu.memory import CACHE_LINE, Strided
from tegula.backends.cpu.product import Product, each_matrix
from tegula.backends.cpu.tiles import Source, Tiles
from tegula.compiler.ir import Op, Shape, without_shape_ops
from tegula.compiler.semantics import CHAINED_DEPTH

# A packed strip of y is read once for each block of rows, so it should stay in the second-level cache.
_STRIP_BYTES = 256 << 10
_CACHED_BYTES, _CACHED_SCRATCH_BYTES = 16 << 10, 32 << 10
_UNROLLED_DEPTH, _SHALLOW_DEPTH = 4, 64
_FEW_ROWS = 24
_FEW_PANELS = 64
"""In columns."""
# A chain of additions can be off by as many roundings. So a deeper product is summed from zero and added to
# its accumulator last, and a longer chain is cut into runs.
_LONGEST_CHAIN, _RUN = 384, 256


def lower(tiles: Tiles, op: Op, result: Strided) -> None:
    each_matrix(tiles, op, result, _multiply)


def _multiply(product: Product) -> None:
    lanes = product.tiles.target.lanes(product.result.element.bits)
    few_rows = product.rows <= (16 if product.depth >= 256 else 4)
    if product.depth >= lanes and (
        product.columns <= lanes // 4 or (few_rows and product.cheapest_axis(product.y) == 0)
    ):
        _dot_products(product, lanes)
    else:
        _outer_products(product, lanes)


def _register_block(product: Product, lanes: int) -> tuple[int, int]:
    rows, vectors = instructions.float_block(product.tiles.target)
    accumulators = rows * vectors
    # Split in two, three rows would keep all their factors for the second half, and spill.
    most = accumulators if product.rows == 3 and product.in_registers else 8
    while 2 * vectors * product.rows <= most and vectors * lanes < product.columns:
        vectors *= 2
    vectors = min(vectors, -(-product.columns // lanes))
    rows = max(rows, min(8, accumulators // vectors))
    # A last block of one or two rows has too few sums to hide their latency, so few rows are shared evenly.
    if product.rows <= 2 * rows:
        rows = -(-product.rows // -(-product.rows // rows))
    return rows, vectors * lanes


def _sums_from_zero(
    product: Product, zeros: list[Val], span: Span, add: Callable[[list[Slot], Index, Span], None]
) -> list[Val]:
    """`add` takes the sums to add to, the start of a run along K, and the steps of that run."""
    code = product.code

    def run(start: Index, steps: Span) -> list[Val]:
        slots = [Slot(code, zero.ty, zero) for zero in zeros]
        add(slots, start, steps)
        return [slot.get() for slot in slots]

    if span.size <= _LONGEST_CHAIN * span.block:
        return run(ZERO, span)
    totals = [Slot(code, zero.ty, zero) for zero in zeros]

    def add_run(starts: list[Index], sizes: list[int]) -> None:
        remaining = None if span.needed is None else span.needed - starts[0].first(code)
        for total, each in zip(totals, run(starts[0], Span(sizes[0], span.block, remaining)), strict=True):
            total.set(total.get() + each)

    product.tiles.loops.nest([span._replace(block=_RUN * span.block)], add_run, split=False)
    return [total.get() for total in totals]


def _outer_products(product: Product, lanes: int) -> None:
    """Each step along K adds a column of x times a row of y."""
    tiles, element = product.tiles, product.result.element
    block = _register_block(product, lanes)
    is_shallow = product.depth <= _UNROLLED_DEPTH
    starts_afresh = without_shape_ops(product.acc).kind == "const"
    is_chained = product.depth <= (_LONGEST_CHAIN if starts_afresh else CHAINED_DEPTH)
    depth = None if is_shallow else product.useful_depth()
    x = product.staged(product.x, (product.needed_rows, depth), element)
    packs = not _reads_well(product, block)
    strip = product.columns
    if packs:
        strip = min(strip, max(1, _STRIP_BYTES * 8 // (product.depth * element.bits * block[1])) * block[1])
    # An expert's tile is often nearly empty, and its few rows must fetch all of the next weights.
    usual_rows = min(product.rows, _FEW_ROWS) if product.has_masked_rows else product.rows
    calls = -(-usual_rows // block[0]) * -(-product.columns // block[1])
    shape, strides = _panel_layout(product, strip, block[1])
    cache, is_new = tiles.panel_caches.get(product.op), product.code.const(True, FLAG)
    nbytes = shape[0] * strides[0] * element.bits // 8
    panels: Strided | None
    if packs and cache and strip == product.columns and nbytes <= cache.capacity:
        pointer, is_new = cache.find(nbytes, [depth, product.needed_columns])
        panels = Strided(tiles.loops, tiles.target, pointer, element, shape, strides)
    else:
        cache, panels = None, tiles.allocate(element, shape, strides) if packs else None
    y_alone = is_new if cache or usual_rows < product.rows else None
    lookahead = Lookahead(
        product, calls, of_operands=product.rows > block[0] and not is_shallow, y_alone=y_alone
    )

    def multiply_strip(first: Index, count: int) -> None:
        y = _packed(product, panels, first, count, depth, is_new) if panels else _shifted(product, first)

        def microkernel(rows: list[Index], column: Index, columns: int, depth: Val | None = depth) -> None:
            stream = lookahead.advance()
            # LLVM takes a vector apart lane by lane if it spans registers and its length is no power of two.
            is_wide = columns > len(rows) * lanes  # The shorter side is the one kept in registers.
            width = columns if columns.bit_count() == 1 and not is_wide else lanes
            parts = [(column.plus(at), min(width, columns - at)) for at in range(0, columns, width)]

            def add(totals: list[Slot], start: Index, steps: Span) -> None:
                def step(position: list[Index], _: list[int]) -> None:
                    stream(at := start.plus(position[0]))
                    line = functools.cache(lambda left, size: y(along((at, left), 1, size)).to(element))
                    factor = functools.cache(lambda place: x((rows[place], at)))
                    pairs = list(itertools.product(range(len(rows)), range(len(parts))))
                    for place, part in sorted(pairs, key=lambda pair: pair[is_wide]):
                        total, right = totals[part * len(rows) + place], line(*parts[part])
                        total.set(factor(place).fma(right, total.get()))

                if is_shallow:
                    tiles.loops.unrolled([steps], step)
                else:
                    # Unrolled over vectors of two widths, LLVM spills the sums.
                    is_regular = len(rows) == block[0] and columns % width == 0
                    unroll = instructions.float_unrolling(tiles.target) if is_regular else 1
                    tiles.loops.nest([steps], step, unroll=unroll)

            def accumulators() -> list[Slot]:
                return [x for left, size in parts for x in product.start(rows, first.plus(left), size)]

            steps = Span(product.depth, 1, depth)
            if is_chained:
                add(totals := accumulators(), ZERO, steps)
                results = [total.get() for total in totals]
            else:
                zeros = [product.code.const(0, element.of(size)) for _, size in parts for _ in rows]
                sums = _sums_from_zero(product, zeros, steps, add)
                results = [total.get() + each for total, each in zip(accumulators(), sums, strict=True)]
            for number, (left, _) in enumerate(parts):
                product.finish(rows, first.plus(left), results[number * len(rows) : (number + 1) * len(rows)])

        def whole() -> None:
            with product.without_edges():
                product.each_block(block, first, count, functools.partial(microkernel, depth=None))

        partial = functools.partial(product.each_block, block, first, count, microkernel)
        # Minding edges takes some 200 scalar instructions a register block, which a shallow one would feel.
        if cache and product.depth <= _SHALLOW_DEPTH and (is_whole := product.is_whole()):
            tiles.loops.either(is_whole, whole, partial)
        else:
            partial()

    product.each_strip(strip, multiply_strip)


def _shifted(product: Product, first: Index) -> Source:
    """y, from the column `first` on."""
    return lambda indices: product.matrix(product.y)((indices[0], indices[1].plus(first)))


def _reads_well(product: Product, block: tuple[int, int]) -> bool:
    """Whether the microkernel can read y where it is, without a packed copy."""
    y, plan = product.y, product.tiles.plan
    if product.cheapest_axis(y) != 1:
        return False
    if product.rows <= block[0]:
        return True
    if not product.is_plain(y):
        return False
    downwards = along(layout.origin(y), len(y.shape) - 2, min(2, product.depth))
    steps = [
        layout.memory_steps(source, at, source in plan.stored)
        for source, at in layout.sources(plan, y, downwards)
    ]
    reach = max((2**40 if each is None else each[-1] for each in steps), default=0) * y.dtype.itemsize
    limit = _CACHED_BYTES if plan.is_fused(y) else _CACHED_SCRATCH_BYTES
    # Many panels of an array may compete for the same cache sets, which many passes over them would feel.
    is_in_panels = reach <= block[1] * y.dtype.itemsize and (
        product.rows <= 8 * block[0] or product.columns <= _FEW_PANELS or not plan.is_fused(y)
    )
    return is_in_panels or (reach * product.depth <= limit and y.size * y.dtype.itemsize <= 2 * limit)


def _panel_layout(product: Product, count: int, width: int) -> tuple[Shape, Shape]:
    """The shape and strides of `count` columns in panels of `width`, each contiguous along K."""
    stagger = CACHE_LINE * 8 // product.result.element.bits
    return (-(-count // width), product.depth, width), (product.depth * width + stagger, width, 1)


def _packed(
    product: Product, panels: Strided, first: Index, count: int, depth: Val | None, is_new: Val
) -> Source:
    """Copies `count` columns of y into the panels, unless they are there."""
    tiles, element, width = product.tiles, product.result.element, panels.shape[-1]

    def placed(indices: Indices) -> Indices:
        panel, column = indices[1].divided(width)
        return panel, indices[0], column

    def write(indices: Indices, value: Val) -> None:
        panels.write(placed(indices), value.to(element))

    y, axis = _shifted(product, first), product.cheapest_axis(product.y)
    if product.depth < 4 or width % min(tiles.target.lanes(), 8):
        axis = 1
    needs = (depth, product.remaining(first))
    with product.code.when(is_new), tiles.loops.entering(Stretch()):
        tiles.transfer((product.depth, count), needs, y, axis, write, 1, width, tiles.plan.cost(product.y))
    return lambda indices: panels.read(placed(indices))


def _dot_products(product: Product, lanes: int) -> None:
    """Both operands run along K in memory, so lanes follow K and are summed at the end."""
    tiles, code, element = product.tiles, product.code, product.result.element
    depth = product.useful_depth()
    if depth is not None:
        # Whole vectors are read, and stale scratch times a padding zero could be NaN.
        depth = (depth.at_least(1) + (lanes - 1)) & -lanes
    x, y = product.staged(product.x, (product.needed_rows, depth), element), product.matrix(product.y)
    height = min(product.rows, 4 if product.columns > 1 else 8)
    width = min(
        product.columns, 8 if height == 1 else 4 if height == 2 or tiles.target.registers == 32 else 2
    )

    def block(starts: list[Index], sizes: list[int]) -> None:
        columns = product.clamped(starts[0], sizes[0], product.columns, product.needed_columns)
        rows = product.clamped(starts[1], sizes[1], product.rows, product.needed_rows)
        zero = code.const(0, element.of(lanes))

        def add(partials: list[Slot], start: Index, steps: Span) -> None:
            def step(position: list[Index], count: list[int]) -> None:
                def filled(value: Val) -> Val:
                    return value.to(element).pick(
                        [min(lane, count[0]) for lane in range(lanes)], zero.pick(range(count[0]))
                    )

                at = start.plus(position[0])
                rights = [filled(y(along((at, column), 0, count[0]))) for column in columns]
                for place, row in enumerate(rows):
                    left = filled(x(along((row, at), 1, count[0])))
                    for right, slot in zip(rights, partials[place * len(columns) :], strict=False):
                        slot.set(left.fma(right, slot.get()))

            tiles.loops.nest([steps], step, unroll=2)

        zeros = [zero] * (len(rows) * len(columns))
        partials = _sums_from_zero(product, zeros, Span(product.depth, lanes, depth), add)
        totals = product.start(rows, starts[0], sizes[0])
        joined, count = reductions.across_lanes(partials, Val.__add__), len(columns)
        sums = [joined.pick(range(place * count, (place + 1) * count)) for place in range(len(rows))]
        product.finish(
            rows, starts[0], [total.get() + each for total, each in zip(totals, sums, strict=True)]
        )

    across = Span(product.columns, width, product.needed_columns)
    product.visit([across, Span(product.rows, height, product.needed_rows)], block)
