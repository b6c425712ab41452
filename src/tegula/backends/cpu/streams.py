"""Chooses the loops during which a kernel fetches what it needs next.

A softmax or a norm reads a row, computes on it, and writes it, and memory idles in the middle. So its loops
prefetch, element for element, the rows that the next block or iteration reads and writes. A kernel's own
prefetches are left to a product that follows, if that is long enough to hide them.
"""

from __future__ import annotations

import math

from tegula.backends.cpu import integer_mma, lookahead
from tegula.backends.cpu.plan import StoragePlan
from tegula.compiler import ir
from tegula.compiler.ir import Block, Op, Value

_SHORTEST_ROW_BYTES, _LARGEST_TILE_BYTES = 1 << 10, 128 << 10


def streams_in(plan: StoragePlan, block: Block) -> dict[Op, list[Op]]:
    """For each op that is a loop, the loads and stores whose next tiles it prefetches."""
    kinds = {op.kind for op in block.walk()}
    if "reduce" not in kinds or kinds & {"prefetch", *ir.PRODUCTS}:
        return {}
    passes = {op: tile for op in block.ops if (tile := _tile_of_loop(plan, op))}
    costs = {op: 2 + plan.cost(tile) * (plan.is_fused(tile) or tile.op is op) for op, tile in passes.items()}
    found: dict[Op, list[Op]] = {op: [] for op in passes}
    for access in block.ops:
        if access.kind in ("load", "store") and _is_long(access) and access.offset.block is block:
            alike = [op for op, tile in passes.items() if _long_sizes(tile) == _long_sizes(tile_of(access))]
            if len(alike) > 1:
                found[min(alike, key=lambda op: (len(found[op]) + 1) / costs[op])].append(access)
    return found


def left_to_products(block: Block) -> set[Op]:
    """The prefetches that the next product, or the last iteration of a loop of products, spreads out."""
    found, product = set(), None
    for op in reversed(block.ops):
        inner = [op, *(each for region in op.regions for each in region.walk())]
        if first := next((each for each in inner if each.kind in ir.PRODUCTS), None):
            product = first if op is first or op.kind == "for" else None
        elif op.kind == "prefetch" and product and _hides(product, op):
            found.add(op)
    return found


def _hides(product: Op, prefetch: Op) -> bool:
    rows, depth = product.x.shape[-2:]
    if integer_mma.applies(product):
        return rows >= integer_mma.TALL
    is_alike = math.prod(prefetch.attrs["shape"]) == product.result.size
    return product.kind == "mma" and depth >= lookahead.STEPS and (rows >= integer_mma.TALL or is_alike)


def tile_of(access: Op) -> Value:
    return access.result if access.kind == "load" else access.tile


def _tile_of_loop(plan: StoragePlan, op: Op) -> Value | None:
    if op.kind in ("reduce", "store"):
        return op.tiles[0] if op.kind == "reduce" else op.tile
    return op.result if op.kind in plan.fusable and op.result in plan.stored else None


def _long_sizes(tile: Value) -> list[int]:
    return [size for size in tile.shape if size > 1]


def _is_long(access: Op) -> bool:
    tile = tile_of(access)
    rows = [(size, stride) for size, stride in zip(tile.shape, access.strides, strict=True) if size > 1]
    if not rows or rows[-1][1].constant != 1:
        return False
    itemsize = tile.dtype.itemsize
    return rows[-1][0] * itemsize >= _SHORTEST_ROW_BYTES and tile.size * itemsize <= _LARGEST_TILE_BYTES
