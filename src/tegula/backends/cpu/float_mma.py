"""`mma` as a register-blocked microkernel of multiply-adds."""

from __future__ import annotations

from tegula.backends.cpu import instructions, layout
from tegula.backends.cpu.emit import Slot, Val, concatenate
from tegula.backends.cpu.index import Index, Indices, along
from tegula.backends.cpu.loops import Span
from tegula.backends.cpu.memory import CACHE_LINE, Window
from tegula.backends.cpu.product import Lookahead, Product, each_matrix
from tegula.backends.cpu.tiles import Source, Tiles
from tegula.compiler.ir import Op

# A packed strip of y is read once for each block of rows, so it should stay in the second-level cache.
_STRIP_BYTES = 256 << 10
_CACHED_BYTES, _CACHED_SCRATCH_BYTES = 16 << 10, 32 << 10
_UNROLLED_DEPTH = 4


def lower(tiles: Tiles, op: Op, result: Window) -> None:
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
    while 2 * vectors * product.rows <= 8 and vectors * lanes < product.columns:
        vectors *= 2
    vectors = min(vectors, -(-product.columns // lanes))
    rows = max(rows, min(8, accumulators // vectors))
    # A last block of one or two rows has too few sums to hide their latency, so few rows are shared evenly.
    if product.rows <= 2 * rows:
        rows = -(-product.rows // -(-product.rows // rows))
    return rows, vectors * lanes


def _outer_products(product: Product, lanes: int) -> None:
    """Each step along K adds a column of x times a row of y."""
    tiles, element = product.tiles, product.result.element
    block = _register_block(product, lanes)
    is_shallow = product.depth <= _UNROLLED_DEPTH
    depth = None if is_shallow else product.useful_depth()
    x = product.staged(product.x, (product.needed_rows, depth), element)
    packs = not _reads_well(product, block)
    strip = product.columns
    if packs:
        strip = min(strip, max(1, _STRIP_BYTES * 8 // (product.depth * element.bits * block[1])) * block[1])
    calls = -(-product.rows // block[0]) * -(-product.columns // block[1])
    prefetched = (product.x, product.y) if product.rows > block[0] and not product.batch else ()
    arrays = (product.array_behind(operand) for operand in prefetched)
    lookaheads = [Lookahead(product, window, calls) for window in arrays if window]

    def multiply_strip(first: Index, count: int) -> None:
        y = _packed(product, first, count, block[1], depth) if packs else _shifted(product, first)

        def microkernel(rows: list[Index], column: Index, columns: int) -> None:
            streams = [stream for lookahead in lookaheads if (stream := lookahead.advance())]
            totals = product.start(rows, first.plus(column), columns)

            def step(position: list[Index], _: list[int]) -> None:
                for stream in streams:
                    stream(position[0])
                line = y(along((position[0], column), 1, columns)).to(element)
                for total, row in zip(totals, rows, strict=True):
                    total.set(x((row, position[0])).fma(line, total.get()))

            if is_shallow:
                tiles.loops.unrolled([Span(product.depth)], step)
            else:
                unroll = instructions.float_unrolling(tiles.target) if len(rows) == block[0] else 1
                tiles.loops.nest([Span(product.depth, 1, depth)], step, unroll=unroll)
            product.finish(rows, first.plus(column), [total.get() for total in totals])

        product.each_block(block, first, count, microkernel)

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
    # Panels of an array may compete for the same cache sets, which many passes over them would feel.
    is_in_panels = reach <= block[1] * y.dtype.itemsize and (
        product.rows <= 8 * block[0] or not plan.is_fused(y)
    )
    return is_in_panels or (reach * product.depth <= limit and y.size * y.dtype.itemsize <= 2 * limit)


def _packed(product: Product, first: Index, count: int, width: int, depth: Val | None) -> Source:
    """Copies `count` columns of y into panels of `width`, each contiguous along K."""
    tiles, element = product.tiles, product.result.element
    stagger = CACHE_LINE * 8 // element.bits
    shape = (-(-count // width), product.depth, width)
    panels = tiles.allocate(element, shape, (product.depth * width + stagger, width, 1))

    def placed(indices: Indices) -> Indices:
        panel, column = indices[1].divided(width)
        return panel, indices[0], column

    def write(indices: Indices, value: Val) -> None:
        panels.write(placed(indices), value.to(element))

    y, axis = _shifted(product, first), product.cheapest_axis(product.y)
    if product.depth < 4 or width % min(tiles.target.lanes(), 8):
        axis = 1
    needs = (depth, product.remaining(first))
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
        partials = [[Slot(code, zero.ty, zero) for _ in columns] for _ in rows]

        def step(position: list[Index], count: list[int]) -> None:
            def filled(value: Val) -> Val:
                return value.to(element).pick(
                    [min(lane, count[0]) for lane in range(lanes)], zero.pick(range(count[0]))
                )

            rights = [filled(y(along((position[0], column), 0, count[0]))) for column in columns]
            for row, slots in zip(rows, partials, strict=True):
                left = filled(x(along((row, position[0]), 1, count[0])))
                for right, slot in zip(rights, slots, strict=True):
                    slot.set(left.fma(right, slot.get()))

        tiles.loops.nest([Span(product.depth, lanes, depth)], step, unroll=2)
        totals = product.start(rows, starts[0], sizes[0])
        joined, count = _lane_sums([slot.get() for slots in partials for slot in slots]), len(columns)
        sums = [joined.pick(range(place * count, (place + 1) * count)) for place in range(len(rows))]
        product.finish(
            rows, starts[0], [total.get() + each for total, each in zip(totals, sums, strict=True)]
        )

    across = Span(product.columns, width, product.needed_columns)
    product.visit([across, Span(product.rows, height, product.needed_rows)], block)


def _lane_sums(vectors: list[Val]) -> Val:
    """One lane for each vector, holding the sum of that vector's lanes.

    Each stage folds two vectors into one with blends and one shuffle, which beats horizontal adds.
    """
    count, lanes = len(vectors), vectors[0].ty.lanes
    if count > lanes:
        return concatenate([_lane_sums(vectors[start : start + lanes]) for start in range(0, count, lanes)])
    for bit in (1 << stage for stage in range(lanes.bit_length() - 1)):
        kept = [lanes + lane if lane & bit else lane for lane in range(lanes)]
        crossed = [lanes + (lane ^ bit) if lane & bit else lane ^ bit for lane in range(lanes)]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.pick(kept, b) + a.pick(crossed, b) for a, b in pairs]
    return vectors[0].pick(range(count))
