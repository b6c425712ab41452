"""With one tap and no padding, a convolution is a product of the weights and the image as it lies."""

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.ops import activations, gpu, loading
from tegula.ops.convolution import kernels
from tegula.ops.convolution.contract import Axis, grouped
from tegula.ops.epilogues import Epilogue, Operands, Output
from tegula.ops.products import tilings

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
    epilogue: ct.Constant[Epilogue],
    operands: Operands,
) -> None:
    """`out` is `[N, G, O, pixels]`."""
    ct.require(x.shape[2] == weight.shape[2])
    (number, group, panel, block), (_, _, rows, columns) = out.index, out.tile_shape
    working = activations.working_dtype(out.dtype)
    total = kernels.biases_of(bias, group, panel, (columns, rows), working).transpose()
    for turn in range(ct.cdiv(x.shape[2], depth)):
        filters = loading.matrix(weight, (group, panel, turn), (rows, depth), (1, 2))
        pixels = loading.matrix(x, (number, group, turn, block), (depth, columns), (2, 3))
        total = ct.mma(filters.astype(working), pixels.astype(working), total)
    epilogue.store(out, total, operands)


@ct.kernel
def _pixels(
    out: ct.Partition,
    x: ct.Array,
    weight: ct.Array,
    bias: ct.Array | None,
    depth: ct.Constant[int],
    epilogue: ct.Constant[Epilogue],
    operands: Operands,
) -> None:
    """`out` is `[pixels, O]`, and there is one group."""
    ct.require(x.shape[1] == weight.shape[1])
    (block, panel), (rows, columns) = out.index, out.tile_shape
    working = activations.working_dtype(out.dtype)
    total = kernels.biases_of(bias, 0, panel, (rows, columns), working)
    for turn in range(ct.cdiv(x.shape[1], depth)):
        pixels = ct.load(x, (block, turn), (rows, depth))
        filters = ct.load(weight, (turn, panel), (depth, columns), order="F")
        total = ct.mma(pixels.astype(working), filters.astype(working), total)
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
    if seen.strides[3] == x.itemsize and kernels.is_flat(seen, 2):
        return seen
    dense = np.empty(seen.shape, x.dtype, like=x)
    _thin(ct.partition(dense, (1, 16, 16, 16)), *((x[:, :, ::down], 2) if across == 2 else (seen, 1)))
    return dense


def correlate(result: Output, x: Array, weight: Array, bias: Array | None, axes: list[Axis]) -> None:
    """`weight` is `[G, O, C, 1, 1]`."""
    out = result.array
    (groups, outputs, channels), images, pixels = weight.shape[:3], len(x), out.shape[2] * out.shape[3]
    operands = weight[..., 0, 0], None if bias is None else grouped(bias, 0, groups)
    if pixels >= _SMALLEST_PLANE and out.strides[3] == out.itemsize and kernels.is_flat(out, 2):
        depth = 64 if channels <= 64 else 128
        on_cpu = tilings.by_finishing_time(_PLANE_TILES[depth], outputs, pixels, images * groups)[0]
        tile, depth = ((gpu.SIDE, gpu.SIDE), gpu.SPAN) if gpu.runs(out) else (on_cpu, depth)
        result = result.reshape(images, groups, outputs, pixels)
        planes = _thinned(x, axes).reshape(images, groups, channels, pixels)
        _planes(ct.partition(result.array, (1, 1, *tile)), planes, *operands, depth, *result.arguments)
        return
    if x.strides[1] != x.itemsize:
        x, axes = x[:, :, :: axes[0].stride, :: axes[1].stride], [Axis(1, 0, 1)] * 2
    image, last, count = kernels.channels_last(x), out.transpose(0, 2, 3, 1), images * pixels
    if groups == 1 and image.shape[:3] == last.shape[:3] and last.flags.c_contiguous:
        result = result.view(kernels.pixels_first).reshape(count, outputs)
        tiles = ct.partition(result.array, kernels.tile_for(out, 1, count, outputs))
        depth = gpu.SPAN if gpu.runs(out) else 256
        _pixels(tiles, image.reshape(count, channels), operands[0][0], operands[1], depth, *result.arguments)
    else:
        kernels.correlate(result, image.transpose(0, 3, 1, 2), weight, bias, axes)
