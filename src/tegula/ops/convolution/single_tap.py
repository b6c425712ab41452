"""With one tap and no padding, a convolution is a product of the weights and the planes as they lie."""

from typing import Any

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Platform
from tegula.ops import activations, gpu, loading, summation
from tegula.ops.convolution import layouts
from tegula.ops.convolution.contract import Axis, grouped
from tegula.ops.epilogues import Epilogue, Operands, Output
from tegula.ops.products import tilings
from tegula.ops.views import temporary

_SMALLEST_PLANE = 128
# By the depth of a turn. A shallow product leaves room in the cache for longer runs of pixels.
_PLANE_TILES = {64: ((264, 400), (132, 208), (66, 208)), 128: ((264, 208), (132, 208), (66, 208), (132, 112))}


@ct.kernel
def _planes(
    out: ct.Partition,
    x: ct.Array,
    weight: ct.Array,
    bias: ct.Array | None,
    depth: ct.Constant[int],
    period: ct.Constant[int],
    is_short: ct.Constant[bool],
    epilogue: ct.Constant[Epilogue],
    operands: Operands,
) -> None:
    """`out` is `[N, G, O, pixels]`."""
    ct.require(x.shape[2] == weight.shape[2])
    (number, group, panel, block), (_, _, rows, columns) = out.index, out.tile_shape
    working = activations.working_dtype(out.dtype)

    def add(total: ct.Tile, turn: Any) -> ct.Tile:
        filters = loading.matrix(weight, (group, panel, turn), (rows, depth), (1, 2))
        pixels = loading.matrix(x, (number, group, turn, block), (depth, columns), (2, 3))
        return ct.mma(filters.astype(working), pixels.astype(working), total)

    epilogue.prefetch(out, operands)
    zeros = ct.zeros((rows, columns), working)
    total = add(zeros, 0) if is_short else summation.total(ct.cdiv(x.shape[2], depth), period, zeros, add)
    if bias is not None:
        total += ct.load(bias, (group, panel), (1, rows)).astype(working).transpose()
    epilogue.store(out, total, operands)


@ct.kernel
def _thin(out: ct.Partition, x: ct.Array, stride: ct.Constant[int]) -> None:
    """Keeps one column in `stride`. Reading them all, as vectors, beats picking them one at a time."""
    shape = out.tile_shape
    wide = ct.load(x, out.index, (*shape[:3], shape[3] * stride)).reshape((*shape, stride))
    out.store(ct.extract(wide, (0,) * 5, (*shape, 1)).reshape(shape))


def _thinned(x: Array, axes: list[Axis]) -> Array:
    """The pixels that a single tap sees, in dense planes."""
    down, across = axes[0].stride, axes[1].stride
    seen = x[:, :, ::down, ::across]
    if seen.strides[3] == x.itemsize and layouts.is_flat(seen, 2):
        return seen
    dense = temporary(seen.shape, x.dtype, like=x)
    _thin(ct.partition(dense, (1, 16, 16, 16)), *((x[:, :, ::down], 2) if across == 2 else (seen, 1)))
    return dense


def configs(call: Call, platform: Platform) -> list[dict[str, Any]]:
    """Empty, unless the call's planes are large and dense."""
    y, weight, groups = call.outputs["y"], call.tensors["weight"], call.arguments["groups"]
    pixels = y.shape[-2] * y.shape[-1]
    if pixels < _SMALLEST_PLANE or y.strides[-1] != 1:
        return []
    if platform.is_gpu:
        return [{"plane_tile": (gpu.SIDE, gpu.SIDE, gpu.SPAN)}]
    depth = 64 if weight.shape[1] <= 64 else 128
    count = call.sizes["M"] // pixels * groups
    tiles = tilings.by_finishing_time(_PLANE_TILES[depth], weight.shape[0] // groups, pixels, count)
    return [{"plane_tile": (*tile, depth)} for tile in tiles]


def fits(out: Array) -> bool:
    return out.strides[3] == out.itemsize and layouts.is_flat(out, 2)


def correlate(
    out: Output, x: Array, weight: Array, bias: Array | None, axes: list[Axis], tile: tuple[int, ...]
) -> None:
    """`weight` is `[G, O, C, 1, 1]`, and `tile` has filters, pixels and channels."""
    (groups, outputs, channels), (images, _, height, width) = weight.shape[:3], out.array.shape
    out = out.reshape(images, groups, outputs, height * width)
    planes = _thinned(x, axes).reshape(images, groups, channels, height * width)
    arrays = planes, weight[..., 0, 0], None if bias is None else grouped(bias, 0, groups)
    period = summation.period(tile[2], channels, summation.run_length(tile[2], x))
    sizes = tile[2], period, bool(0 < channels <= tile[2])
    _planes(ct.partition(out.array, (1, 1, *tile[:2])), *arrays, *sizes, *out.arguments)
