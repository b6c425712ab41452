"""Kernels of `linear` that multiply floats: plain weights, packed dense ones, and dequantized ones."""

from typing import Any

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Code, Platform
from tegula.ops import activations, tile_kernel, views
from tegula.ops.contracts import FLOATS
from tegula.ops.linear.contract import linear, store_result
from tegula.quant import PackedWeight, tiles
from tegula.quant.layout import PANEL, UNIT, Fields, Layout
from tegula.quant.weight import DENSE_PANELS

DENSE_FORMATS = ("f32", "bf16", "f16")


def padded_depth(call: Call) -> int:
    return int(ct.cdiv(call.sizes["K"], UNIT) * UNIT)


def is_quantized(call: Call) -> tuple[str, str] | None:
    weight = call.tensors["weight"]
    return (
        (Code.FORMAT, f"`weight` is {weight.format}, but it takes only quantized formats")
        if weight.layout is None
        else None
    )


@ct.kernel
def _plain(
    out: ct.Partition,
    x: ct.Array,
    weight: ct.Array,
    bias: ct.Array | None,
    activation: ct.Constant[str | None],
    depth: ct.Constant[int],
) -> None:
    ct.require(x.shape[1] == weight.shape[1])
    (row, column), (rows, columns) = out.index, out.tile_shape
    working = activations.working_dtype(out.dtype)
    total = ct.zeros(out.tile_shape, working)
    for turn in range(ct.num_tiles(x, 1, (rows, depth))):
        left = ct.load(x, (row, turn), (rows, depth)).astype(working)
        right = ct.load(weight, (turn, column), (depth, columns), order="F").astype(working)
        total = ct.mma(left, right, total)
    store_result(out, total, bias, activation)


def _tall_configs(call: Call) -> list[dict[str, Any]]:
    """Each output is one chain of multiply-adds in the order of K, whatever the tile."""
    rows, columns = call.sizes["M"], call.sizes["N"]
    shapes = (
        [(256, 128), (256, 256), (512, 128), (96, 64)]
        if rows * columns >= 1 << 17
        else [(96, 64), (256, 128)]
    )
    return [{"tile": tile, "depth": depth} for tile in shapes for depth in (256, 128)]


def _plain_configs(call: Call) -> list[dict[str, Any]]:
    rows = call.sizes["M"]
    if rows > 16:
        return _tall_configs(call)
    return [
        {"tile": (views.power_of_two(rows), columns), "depth": depth}
        for columns, depth in ((16, 4096), (16, 1024), (32, 512))
    ]


def _run_plain(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    out: Array,
    tile: tuple[int, int],
    depth: int,
) -> None:
    rows, finish = views.output_with_rank(out)
    _plain(ct.partition(rows, tile), views.with_rank(x), weight, bias, activation, depth)
    finish()


tile_kernel.register(
    linear,
    "tile",
    efficiency=0.85,
    dtypes={"weight": FLOATS},
    configs=_plain_configs,
    precision=tile_kernel.float32_rounding(invariant=False),
)(_run_plain)
tile_kernel.register(
    linear,
    "tile_invariant",
    efficiency=lambda call, platform: 0.84 if call.regime == "prompt" else 0.4,
    dtypes={"weight": FLOATS},
    regimes=["prompt"],
    configs=_tall_configs,
    precision=tile_kernel.float32_rounding(invariant=True),
)(_run_plain)


@ct.kernel
def _packed(
    out: ct.Partition,
    x: ct.Array,
    values: ct.Array,
    bias: ct.Array | None,
    activation: ct.Constant[str | None],
    span: ct.Constant[int],
) -> None:
    ct.require((values.shape[0] % DENSE_PANELS == 0) & (values.shape[1] % (span * PANEL) == 0))
    (row, column), (rows, columns) = out.index, out.tile_shape
    total = ct.zeros(out.tile_shape, ct.float32)
    for turn in range(ct.num_tiles(x, 1, (rows, span))):
        panels = ct.load(values, (column, turn), (columns // PANEL, span * PANEL)).reshape((-1, span, PANEL))
        right = panels.permute((1, 0, 2)).reshape((span, columns)).astype(ct.float32)
        total = ct.mma(ct.load(x, (row, turn), (rows, span)).astype(ct.float32), right, total)
    store_result(out, total, bias, activation)


def _packed_configs(call: Call) -> list[dict[str, Any]]:
    rows, widest = call.sizes["M"], PANEL * DENSE_PANELS
    if rows <= 4:
        shapes = [(rows, widest // min(2, rows))]
    else:
        shapes = (
            [(24, widest)]
            if rows <= 24
            else [tile for tile in dict.fromkeys(c["tile"] for c in _tall_configs(call))]
        )
    spans = dict.fromkeys(tiles.span_for(None, padded_depth(call), limit) for limit in (384, 192))
    return [{"tile": tile, "span": span} for tile in shapes for span in spans]


@tile_kernel.register(
    linear,
    "tile_packed",
    efficiency=0.9,
    dtypes={"weight": DENSE_FORMATS},
    configs=_packed_configs,
    precision=tile_kernel.float32_rounding(invariant=True),
)
def _run_packed(
    x: Array,
    weight: PackedWeight,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    out: Array,
    tile: tuple[int, int],
    span: int,
) -> None:
    rows, finish = views.output_with_rank(out)
    _packed(ct.partition(rows, tile), views.with_rank(x), weight.fields[0], bias, activation, span)
    finish()


@ct.kernel
def _dequantizing(
    out: ct.Partition,
    x: ct.Array,
    arrays: tuple[ct.Array, ...],
    bias: ct.Array | None,
    activation: ct.Constant[str | None],
    layout: ct.Constant[Layout],
    span: ct.Constant[int],
) -> None:
    fields = Fields(*arrays)
    tiles.require_whole_spans(layout, fields, span)
    (row, panel), rows = out.index, out.tile_shape[0]
    total = ct.zeros(out.tile_shape, ct.float32)
    for turn in range(ct.num_tiles(x, 1, (rows, span))):
        right = tiles.dequantized(layout, tiles.load_block(layout, fields, panel, turn, span))
        total = ct.mma(ct.load(x, (row, turn), (rows, span)).astype(ct.float32), right, total)
    store_result(out, total, bias, activation)


def _dequantizing_configs(call: Call) -> list[dict[str, Any]]:
    span = tiles.span_for(call.tensors["weight"].layout, padded_depth(call), 256)
    return [{"rows": rows, "span": span} for rows in (96, 48)]


def _dequantizing_efficiency(call: Call, platform: Platform) -> float:
    # Dequantizing a vector costs about as much as multiplying it with a dozen rows.
    rows = min(call.sizes["M"], 96)
    return 0.85 * max(rows, 1) / (rows + 12)


@tile_kernel.register(
    linear,
    "tile_dequantize",
    efficiency=_dequantizing_efficiency,
    dtypes={"weight": ["packed"]},
    accepts=is_quantized,
    regimes=["prompt"],
    configs=_dequantizing_configs,
    precision=tile_kernel.float32_rounding(invariant=True),
)
def _run_dequantizing(
    x: Array,
    weight: PackedWeight,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    out: Array,
    rows: int,
    span: int,
) -> None:
    result, finish = views.output_with_rank(out)
    _dequantizing(
        ct.partition(result, (rows, PANEL)),
        views.with_rank(x),
        weight.fields,
        bias,
        activation,
        weight.layout,
        span,
    )
    finish()
