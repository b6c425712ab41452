"""Kernels of `linear` that round the activations to integers, and multiply them with the packed codes.

For one group, `x . w = step * scale * (x_codes . w_codes) + sum(x) * offset`. The first term is an
integer dot product; the second is a small float product over the groups.
"""

import functools
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Code, Platform, Precision
from tegula.ops import tile_kernel, views
from tegula.ops.linear.contract import linear, store_result
from tegula.ops.linear.floats import is_quantized, padded_depth
from tegula.quant import PackedWeight, tiles
from tegula.quant.layout import PANEL, QUAD, UNIT, Fields, Layout

INT8_ERROR = 1.5e-2
_REGISTER_ROWS = 4
_PREFETCH_BYTES = 2048


@functools.cache
def _integer_tables(layout: Layout, bits: int) -> tuple[tuple[tuple[int, ...] | None, int, float], ...]:
    """The terms whose sum is a code's value. Each is `(table[code] - zero) * factor`, over unsigned bytes."""
    if layout.table is None:
        return ((None, layout.zero, 1.0),)
    values = np.array(layout.table)
    exact = next(
        (
            f
            for f in (1.0, 0.5)
            if np.ptp(values / f) < 256 and np.array_equal(values / f, np.rint(values / f))
        ),
        None,
    )
    factors = [exact] if exact else [float(np.ptp(values)) / 254 / 254**term for term in range(bits // 8)]
    terms = []
    for factor in factors:
        whole = np.rint(values / factor)
        values = values - whole * factor
        terms.append((tuple(int(entry) for entry in whole - whole.min()), -int(whole.min()), factor))
    return tuple(terms)


@ct.kernel
def _round_rows(codes: ct.Partition, steps: ct.Partition, sums: ct.Partition, x: ct.Array) -> None:
    """Each group of a row gets a step of its own. `sums` holds the rounded values' sum for each offset."""
    ct.require(codes.shape[1] % codes.tile_shape[1] == 0)
    largest = ct.static_eval(codes.dtype.limits[1])
    groups = ct.load(x, codes.index, codes.tile_shape).astype(ct.float32).reshape((steps.tile_shape[1], -1))
    # As integers, magnitudes compare in one instruction, and a NaN is the largest and so is not lost.
    peak = ct.bitcast(ct.max(ct.bitcast(groups, ct.int32) & 0x7FFFFFFF, 1, keepdims=True), ct.float32)
    step = ct.maximum(peak, 1e-30, propagate_nan=True) * (1 / largest)
    # Adding this leaves the nearest integer in the low bits, with no conversion.
    anchor = 1.5 * 2**23
    whole = ct.bitcast(ct.fma(groups, 1 / step, anchor), ct.int32) - ct.bitcast(anchor, ct.int32)
    codes.store(whole.astype(codes.dtype).reshape(codes.tile_shape))
    steps.store(step.reshape(steps.tile_shape))
    parts = whole.reshape((groups.shape[0], max(1, sums.tile_shape[1] // groups.shape[0]), -1))
    totals = (ct.sum(parts, 2).astype(ct.float32) * step).reshape((sums.tile_shape[1], -1))
    sums.store(ct.sum(totals, 1).reshape(sums.tile_shape))


@ct.kernel
def _multiply(
    out: ct.Partition,
    rounded: tuple[ct.Array, ct.Array, ct.Array],
    arrays: tuple[ct.Array, ...],
    bias: ct.Array | None,
    activation: ct.Constant[str | None],
    layout: ct.Constant[Layout],
    span: ct.Constant[int],
    group: ct.Constant[int],
) -> None:
    (codes, steps, sums), fields = rounded, Fields(*arrays)
    (row, panel), rows = out.index, out.tile_shape[0]
    units, offset_groups = span // group, span // min(layout.group, UNIT)
    tiles.require_whole_spans(layout, fields, span)
    ct.require(
        (codes.shape[1] % span == 0) & (steps.shape[1] % units == 0) & (sums.shape[1] % offset_groups == 0)
    )
    if rows <= _REGISTER_ROWS:
        ct.require((codes.shape[0] == rows) & (steps.shape[0] == rows) & (sums.shape[0] == rows))
    terms = ct.static_eval(_integer_tables(layout, codes.dtype.bitwidth))
    zero = ct.static_eval(sum(own * factor for _, own, factor in terms))
    total = ct.zeros(out.tile_shape, ct.float32)
    for turn in range(codes.shape[1] // span):
        ahead = ct.cdiv(_PREFETCH_BYTES * 8, span * PANEL * layout.bits)
        tiles.prefetch_block(layout, fields, panel, turn + ahead, span)
        block = tiles.load_block(layout, fields, panel, turn, span)
        left, left_steps = (
            ct.load(codes, (row, turn), (rows, span)),
            ct.load(steps, (row, turn), (rows, units)),
        )
        for table, _, factor in terms:
            right = block.codes if table is None else ct.lookup(ct.astile(table, dtype=ct.uint8), block.codes)
            total = ct.mma_scaled(
                left, left_steps, right, block.scales if factor == 1 else block.scales * factor, total
            )
        offsets = block.offsets
        if zero != 0:
            offsets = block.scales * -zero if offsets is None else offsets - block.scales * zero
        if offsets is not None:
            spread = ct.broadcast_to(
                offsets[:, None, :], (offsets.shape[0], offset_groups // offsets.shape[0], PANEL)
            )
            total = ct.mma(
                ct.load(sums, (row, turn), (rows, offset_groups)), spread.reshape((-1, PANEL)), total
            )
    store_result(out, total, bias, activation)


def _scratch(rows: int, columns: int, dtype: Any) -> Array:
    """Rows a multiple of the page size apart would all compete for the same cache sets."""
    return np.empty((rows, columns + 64 // np.dtype(dtype).itemsize * (rows > 1)), dtype)[:, :columns]


def _run(
    x: Array,
    weight: PackedWeight,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    out: Array,
    bits: int,
    group: int,
    rows: int,
    span: int,
    rounding_span: int,
) -> None:
    assert weight.layout is not None
    x, (result, finish) = views.with_rank(x), views.output_with_rank(out)
    depth, summed = -(-x.shape[1] // UNIT) * UNIT, min(weight.layout.group, UNIT)
    codes = _scratch(len(x), depth, np.int8 if bits == 8 else np.int16)
    steps, sums = (
        np.empty((len(x), depth // group), np.float32),
        np.empty((len(x), depth // summed), np.float32),
    )
    _round_rows(
        ct.partition(codes, (1, rounding_span)),
        ct.partition(steps, (1, rounding_span // group)),
        ct.partition(sums, (1, rounding_span // summed)),
        x,
    )
    _multiply(
        ct.partition(result, (rows, PANEL)),
        (codes, steps, sums),
        weight.fields,
        bias,
        activation,
        weight.layout,
        span,
        group,
    )
    finish()


def _configs(bits: int, group: int, call: Call) -> list[dict[str, Any]]:
    layout, depth, rows = call.tensors["weight"].layout, padded_depth(call), max(1, call.sizes["M"])
    choices = (
        [(rows, 32), (rows, 64)] if rows <= _REGISTER_ROWS else [(64, 768), (64, 384), (128, 512), (32, 768)]
    )
    shapes = dict.fromkeys((height, tiles.span_for(layout, depth, limit)) for height, limit in choices)
    shared = {"bits": bits, "group": group, "rounding_span": tiles.span_for(None, depth, 1024)}
    return [shared | {"rows": height, "span": span} for height, span in shapes]


def _has_whole_quads(call: Call) -> tuple[str, str] | None:
    if refusal := is_quantized(call):
        return refusal
    group = call.tensors["weight"].layout.group
    return (
        (Code.GROUP_SIZE, f"the weight's scales change every {group} columns, and it needs {QUAD}")
        if group < QUAD
        else None
    )


def _efficiency(bits: int, group: int, call: Call, platform: Platform) -> float:
    """How many times the float32 rate the dot instructions reach, less what scaling each group costs."""
    layout = call.tensors["weight"].layout
    terms = _integer_tables(layout, bits)
    largest = max(terms[0][0] or [(1 << layout.bits) - 1])
    has_dot = not {"avxvnni", "avx512vnni"}.isdisjoint(platform.features) or (
        "dotprod" in platform.features and largest < 128
    )
    speed = (
        2.6
        if bits == 8 and (has_dot or largest < 32)
        else 1.9
        if bits == 8 and largest < 64
        else 1.4
        if bits == 8
        else 1.45
    )
    scaled_every = min(layout.group, group)
    return 1.1 * speed / len(terms) * scaled_every / (scaled_every + 4)


# Where one value dominates each group of g, int8 adds an error of sqrt((g - 1) / 12) / 127.
_VARIANTS = {"tile_int16": (16, 32, 1e-4), "tile_int8_fine": (8, 16, 1e-2), "tile_int8": (8, 32, INT8_ERROR)}

for _name, (_bits, _group, _bound) in _VARIANTS.items():
    tile_kernel.register(
        linear,
        _name,
        efficiency=functools.partial(_efficiency, _bits, _group),
        dtypes={"weight": ["packed"]},
        priority=-_group,
        accepts=_has_whole_quads,
        configs=functools.partial(_configs, _bits, _group),
        precision=Precision(
            max_relative=_bound,
            bit_stable=True,
            notes=f"activations rounded to int{_bits}, {_group} at a time",
        ),
    )(_run)
