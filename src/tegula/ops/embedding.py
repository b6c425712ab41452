"""Looks rows up in a table, plain or packed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch, quant
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Code, Cost, InvalidCall, Problem, Sampler
from tegula.dispatch.formulas import decoded
from tegula.ops import contracts, tile_kernel, views
from tegula.ops.contracts import FLOATS, INTEGERS
from tegula.ops.products import samples
from tegula.ops.views import temporary
from tegula.quant import PackedSpec, PackedWeight, tiles
from tegula.quant.layout import PANEL, UNIT, Fields, Layout
from tegula.runtime.arrays import Spec

_WIDTH = 1024
_SPAN = 256


def _reference(ids: Array, weight: Array | PackedWeight) -> Array:
    """It widens only the rows that it takes."""
    table = weight.dequantize() if isinstance(weight, PackedWeight) else weight
    return table[ids].astype(np.float64)


def _check_ids(ids: Array, weight: Array | PackedWeight) -> None:
    contracts.values_within("embedding", "ids", ids, 0, weight.shape[0] - 1)


def _cost(call: Call) -> Cost:
    row_bytes = call.tensors["weight"].nbytes / max(1, call.sizes["N"])
    return Cost(0, call.sizes["M"] * row_bytes + call.outputs["y"].nbytes)


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for dtype, ids in zip(FLOATS, ("int64", "int32", "int64", "uint8"), strict=True):
        yield {"ids": draw.rng.integers(0, 37, (2, 5)).astype(ids), "weight": draw.floats((37, 1100), dtype)}
    for name in samples.FORMATS:
        yield {"ids": draw.rng.integers(0, 37, 9), "weight": PackedSpec((37, 512), name).example(draw.rng)}
    yield {"ids": np.array(2), "weight": quant.pack(draw.floats((3, 45)))}


@dispatch.define(
    formula=lambda ids, weight: weight[ids],
    reference=_reference,
    packed=("weight",),
    cost=_cost,
    samples=_samples,
    regimes=("gather",),
    check_values=_check_ids,
    batched=("ids",),
)
def embedding(ids: Any, weight: Any) -> Problem:
    """`weight[ids]`. A packed table gives float32. An id outside the table raises an `IndexError`."""
    ids = contracts.array("ids", ids, INTEGERS)
    dtype = np.float32 if isinstance(weight, PackedSpec) else contracts.array("weight", weight, FLOATS).dtype
    if len(weight.shape) != 2:
        raise InvalidCall(Code.DIMENSIONS, f"`weight` must have 2 axes, got the shape {weight.shape}")
    sizes = {"M": ids.size, "N": weight.shape[0], "K": weight.shape[1]}
    return Problem(sizes, {"y": Spec((*ids.shape, weight.shape[1]), dtype)}, "gather")


@decoded.register
def _decoded(weight: PackedWeight) -> Array:
    """Gathering every row is many times faster than NumPy's decoding."""
    result, rows = np.empty(weight.shape, np.float32), np.arange(weight.shape[-2])
    for index in np.ndindex(weight.shape[:-2]):
        embedding(rows, weight[index[0]] if index else weight, out=result[index])
    return result


@ct.kernel
def _plain_rows(out: ct.Partition, ids: ct.Array, weight: ct.Array) -> None:
    row, column = out.index
    out.store(ct.load(weight, (ct.load(ids, row, ()), column), out.tile_shape))


@ct.kernel
def _packed_rows(
    out: ct.Partition,
    ids: ct.Array,
    count: ct.Tile,
    arrays: tuple[ct.Array, ...],
    layout: ct.Constant[Layout | None],
) -> None:
    (row, turn), span = out.index, out.tile_shape[1]
    wanted = ct.load(ids, row, ()).astype(ct.int64)
    # The rows that pad the last panel must fail the loads' bounds checks too.
    wanted = ct.where(wanted < count, wanted, -1)
    if layout is None:
        ct.require(arrays[0].shape[1] % (span * PANEL) == 0)
        block = ct.load(arrays[0], (wanted // PANEL, turn), (1, span * PANEL)).reshape((span, PANEL))
    else:
        tiles.require_whole_spans(layout, Fields(*arrays), span)
        block = tiles.dequantized(
            layout, tiles.load_block(layout, Fields(*arrays), wanted // PANEL, turn, span)
        )
    out.store(block.extract((0, wanted % PANEL), (span, 1)).reshape((1, span)).astype(ct.float32))


@ct.kernel
def _put_back(out: ct.Array, rows: ct.Array, order: ct.Array) -> None:
    row, part = ct.bid(0), ct.bid(1)
    exists = part * _SPAN + ct.arange(_SPAN, dtype=ct.int32) < order.shape[1]
    columns, values = ct.load(order, (0, part), (1, _SPAN)), ct.load(rows, (row, part), (1, _SPAN))
    ct.scatter(out, (row, columns), values, mask=exists)


@tile_kernel.register(
    embedding,
    "tile_plain",
    efficiency=0.8,
    dtypes={"weight": FLOATS},
    precision=tile_kernel.EXACT,
)
def _run(ids: Array, weight: Array, *, out: Array) -> None:
    rows, finish = views.output_with_rank(out)
    _plain_rows(ct.partition(rows, (1, _WIDTH)), views.with_rank(ids, 1), weight)
    finish()


@tile_kernel.register(
    embedding,
    "tile_packed",
    efficiency=0.1,
    dtypes={"weight": ["packed"]},
    precision=tile_kernel.float32_rounding(invariant=True, bound=1e-6),
)
def _run_packed(ids: Array, weight: PackedWeight, *, out: Array) -> None:
    rows, finish = views.output_with_rank(out)
    span = tiles.span_for(weight.layout, ct.cdiv(weight.shape[1], UNIT) * UNIT, _SPAN)
    order = Fields(*weight.fields).order if weight.layout else None
    decoded = rows if order is None else temporary(rows.shape, rows.dtype, like=rows)
    arguments = views.with_rank(ids, 1), weight.shape[0], weight.fields, weight.layout
    _packed_rows(ct.partition(decoded, (1, span)), *arguments)
    if order is not None:
        ct.launch(None, (rows.shape[0], ct.cdiv(rows.shape[1], _SPAN)), _put_back, (rows, decoded, order))
    finish()
