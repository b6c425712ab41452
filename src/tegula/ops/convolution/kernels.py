"""A convolution as a matrix product whose left operand, the patches, is gathered a tile at a time.

Every output is one chain of multiply-adds, in the order of taps and then channels, whatever the tiles.
Weights are `[G, O, C, KH, KW]`, outputs `[N, G * O, H, W]`, and images dense `[N, H, W, G * C]`.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.ops import activations, gpu, loading, views
from tegula.ops.convolution.contract import Axis, grouped
from tegula.ops.epilogues import Epilogue, Operands, Output
from tegula.runtime import threads

# Heights are multiples of the 6 rows that a register block has.
_HEIGHTS, _WIDTHS, _DEPTH = (198, 102), (256, 128, 64), 256
# Copying an element into a tile takes about as long as this many multiply-adds.
_COPY_COST = 10
_EXACT_DEPTH, _FEW_CHANNELS = 32, 64
# Up to this width, a place in a line of few channels fits 32 bits.
_WIDEST_SPANNED = 1 << 24
# Planes smaller than this fill tiles badly one at a time, so the batch's images share them.
SMALL_PLANE = 512
_LARGEST_DEPTHWISE_MULTIPLIER = 4


def batched(x: Array, out: Output) -> tuple[Array, Output]:
    return (x, out) if x.ndim == 4 else (x[None], out.view(lambda array: array[None]))


def pixels_first(array: Array) -> Array:
    return array.transpose(0, 2, 3, 1)


def move(out: Array, source: Array) -> None:
    """Copies `[N, H, W, C]`, in tiles that suit a change of layout."""
    if is_flat(out, 1) and is_flat(source, 1):
        out, source = (array.reshape(len(array), 1, -1, array.shape[3]) for array in (out, source))
    views.copy(out, source, (128, out.shape[3] if 0 < out.shape[3] <= 4 else 32))


def is_flat(array: Array, axis: int) -> bool:
    """Whether `axis` and the next can be one, without a copy."""
    shape, strides = array.shape[axis : axis + 2], array.strides[axis : axis + 2]
    return 1 in shape or strides[0] == strides[1] * shape[1]


def channels_last(x: Array) -> Array:
    image = x.transpose(0, 2, 3, 1)
    if image.flags.c_contiguous:
        return image
    dense = np.empty(image.shape, x.dtype, like=x)
    move(dense, image)
    return dense


@ct.kernel
def _clear(out: ct.Partition) -> None:
    out.store(ct.zeros(out.tile_shape, out.dtype))


def _with_margins(x: Array, margins: list[int]) -> Array:
    """As `channels_last`, in a frame of zeros. One more line and column follow, for "same" padding."""
    (images, channels, height, width), (above, before) = x.shape, margins
    shape = images, height + 2 * above + 1, width + 2 * before + 1, channels
    framed = np.empty(shape, x.dtype, like=x)
    _clear(ct.partition(framed.reshape(-1), 4096))
    move(framed[:, above : above + height, before : before + width], x.transpose(0, 2, 3, 1))
    return framed


def _taps_first(weight: Array) -> Array:
    """Gives dense `[G, O, KH, KW, C]`."""
    ordered = weight.transpose(0, 1, 3, 4, 2)
    if ordered.flags.c_contiguous:
        return ordered
    dense = np.empty(ordered.shape, weight.dtype, like=weight)
    groups, outputs, high, wide, channels = ordered.shape
    if is_flat(ordered, 2) and not gpu.runs(weight):
        # With the taps on one axis, a filter is read in runs and turned in registers.
        shape = groups, outputs, high * wide, channels
        tile = 1, 1, min(high * wide, 256), channels if channels <= 4 else 64 if channels <= 64 else 256
        views.copy(dense.reshape(shape), ordered.reshape(shape), tile)
    else:
        views.copy(dense, ordered, (8, 1, 1, 256))
    return dense


_Lines = tuple[tuple[Any, ...], ...]


class _Line(NamedTuple):
    """An `Axis`, with the sizes of the input and the output along it."""

    stride: Any
    padding: Any
    dilation: Any
    inputs: Any
    outputs: Any


def _lines(axes: list[Axis], image: Array, out: Array) -> _Lines:
    """Plain tuples, since only those are launched without Python."""
    return tuple((*axes[place], image.shape[place + 1], out.shape[place + 1]) for place in (0, 1))


@ct.kernel
def _patches(
    out: ct.Partition,
    image: ct.IndexedWithInt64[ct.Array],
    weight: ct.Array,
    bias: ct.Array | None,
    lines: _Lines,
    channels: ct.Tile,
    depth: ct.Constant[int],
    spans_taps: ct.Constant[bool],
    is_ragged: ct.Constant[bool],
    is_framed: ct.Constant[bool],
    on_gpu: ct.Constant[bool],
    epilogue: ct.Constant[Epilogue],
    operands: Operands,
) -> None:
    """`out` is `[images, pixels, G, O]`, and `weight` has a run of neighbours in `image` on its last axis."""
    (batch, block, group, panel), (_, rows, _, columns) = out.index, out.tile_shape
    down, across = _Line(*lines[0]), _Line(*lines[1])
    working, run = activations.working_dtype(out.dtype), weight.shape[4]
    # Pixels past the end repeat the last, which is cheaper than masking them.
    pixel = batch * out.shape[1] + ct.minimum(
        block * rows + ct.arange(rows, dtype=ct.int32), out.shape[1] - 1
    )
    line = _quotient(pixel, across.outputs, on_gpu)
    number = _quotient(line, down.outputs, on_gpu)
    top = (line - number * down.outputs) * down.stride - down.padding
    left = (pixel - line * across.outputs) * across.stride - across.padding
    corner = (number.astype(ct.int64) * down.inputs + top) * across.inputs + left
    corner = corner * channels + group * run
    total = biases_of(bias, group, panel, (rows, columns), working)
    for i in range(weight.shape[2]):
        for j in range(weight.shape[3]):
            below, beside = i * down.dilation, j * across.dilation
            inside = _within(top + below, down.inputs)
            if not spans_taps:
                inside &= _within(left + beside, across.inputs)
            starts = ct.materialize(corner + (below.astype(ct.int64) * across.inputs + beside) * channels)[
                :, None
            ]
            inside = ct.materialize(inside)[:, None]
            for turn in range(ct.cdiv(run, depth)):
                along = (turn * depth + ct.arange(depth, dtype=ct.int32))[None, :]
                mask: Any = True if is_framed else inside
                if spans_taps and not is_framed:
                    mask &= _within((left * channels)[:, None] + along, across.inputs * channels)
                mask = mask & (along < run) if is_ragged else mask
                patch = ct.gather(image, starts + along, mask=mask, check_bounds=False)
                filters = loading.matrix(weight, (group, panel, i, j, turn), (columns, depth), (1, 4))
                total = ct.mma(patch.astype(working), filters.transpose().astype(working), total)
    epilogue.store(out, total, operands)


def _quotient(dividend: ct.Tile, divisor: ct.Tile, on_gpu: bool) -> ct.Tile:
    """Exact for 32-bit integers from zero up. On a CPU floats divide as vectors, and integers do not."""
    if on_gpu:
        return dividend // divisor
    return (dividend.astype(ct.float64) / divisor.astype(ct.float64)).astype(ct.int32)


def _within(place: ct.Tile, size: ct.Tile) -> ct.Tile:
    return (place >= 0) & (place < size)


def biases_of(
    bias: ct.Array | None, group: Any, panel: ct.Tile, shape: tuple[int, int], working: ct.DType
) -> ct.Tile:
    if bias is None:
        return ct.zeros(shape, working)
    return ct.broadcast_to(ct.load(bias, (group, panel), (1, shape[1])).astype(working), shape)


def _even_depth(run: int) -> int:
    """Cuts a run into equal parts, in few enough ways to bound the compiles."""
    return max(1, run) if run <= _EXACT_DEPTH else int(ct.cdiv(ct.cdiv(run, ct.cdiv(run, _DEPTH)), 8) * 8)


def tile_for(out: Array, images: int, pixels: int, outputs: int) -> tuple[int, int]:
    if gpu.runs(out):
        return gpu.SIDE, min(gpu.SIDE, views.power_of_two(outputs, 16))
    return _tile_on_cpu(images, pixels, outputs, threads.get_num_threads())


@functools.lru_cache(1024)
def _tile_on_cpu(images: int, pixels: int, outputs: int, thread_count: int) -> tuple[int, int]:
    """Large tiles share the copying of patches and weights, and small ones share the work among threads."""

    def time(tile: tuple[int, int]) -> float:
        down, across = ct.cdiv(pixels, tile[0]), ct.cdiv(outputs, tile[1])
        copying = _COPY_COST * (down * outputs + across * pixels)
        waiting = min(pixels, tile[0]) * min(outputs, tile[1]) * (thread_count - 1) / 2
        return float(images * (pixels * outputs + copying) + waiting)

    widest = views.power_of_two(outputs, 8)
    return min(((rows, min(columns, widest)) for rows in _HEIGHTS for columns in _WIDTHS), key=time)


def _fits_frame(axis: Axis, taps: int, inputs: int, outputs: int) -> bool:
    reach = (outputs - 1) * axis.stride + (taps - 1) * axis.dilation
    return 0 <= axis.padding <= taps and reach <= inputs + 2 * axis.padding


def _multiply_patches(out: Output, x: Array, weight: Array, bias: Array | None, axes: list[Axis]) -> None:
    groups, outputs, channels = weight.shape[:3]
    filters = _taps_first(weight)
    # A few channels make a short product, so the taps of a line, which are neighbours in memory, join it.
    spans_taps = groups == axes[1].dilation == 1 and channels < _FEW_CHANNELS and weight.shape[4] > 1
    spans_taps &= x.shape[3] < _WIDEST_SPANNED
    if spans_taps:
        filters = filters.reshape(*filters.shape[:3], 1, weight.shape[4] * channels)
    # Masks along those runs would cost more than a copy of the image that needs none.
    fits_frame = all(map(_fits_frame, axes, weight.shape[3:], x.shape[2:], out.array.shape[1:3]))
    if is_framed := spans_taps and channels > 0 and fits_frame:
        image = _with_margins(x, [axis.padding for axis in axes])
        axes = [axis._replace(padding=0) for axis in axes]
    else:
        image = channels_last(x)
    lines, result = _lines(axes, image, out.array), out.reshape(len(x), -1, groups, outputs)
    if all(is_flat(array, 0) for array in (result.array, *result.operands)):
        result = result.reshape(1, -1, groups, outputs)
    rows, columns = tile_for(x, len(result.array) * groups, result.array.shape[1], outputs)
    depth = gpu.SPAN if gpu.runs(x) else _even_depth(filters.shape[4])
    _patches(
        ct.partition(result.array, (1, rows, 1, columns)),
        image.reshape(-1),
        filters,
        None if bias is None else grouped(bias, 0, groups),
        lines,
        image.shape[3],
        depth,
        spans_taps,
        filters.shape[4] % depth != 0,
        is_framed,
        gpu.runs(x),
        *result.arguments,
    )


@ct.kernel
def _depthwise(
    out: ct.Array,
    image: ct.Array,
    weight: ct.Array,
    bias: ct.Array | None,
    lines: _Lines,
    lanes: ct.Constant[int],
    epilogue: ct.Constant[Epilogue],
    operands: Operands,
) -> None:
    """A block makes one line of an image. `weight` is `[KH, KW, C]`, and lanes run along the channels."""
    ct.require((image.shape[3] == out.shape[3]) & (weight.shape[2] == out.shape[3]))
    down, across = _Line(*lines[0]), _Line(*lines[1])
    number, line, working = ct.bid(0), ct.bid(1), activations.working_dtype(out.dtype)
    top = line * down.stride - down.padding
    for column in range(out.shape[2]):
        left = column * across.stride - across.padding
        for part in range(ct.cdiv(out.shape[3], lanes)):
            total = ct.zeros(lanes, working) if bias is None else ct.load(bias, part, lanes).astype(working)
            for i in range(weight.shape[0]):
                for j in range(weight.shape[1]):
                    y, x = top + i * down.dilation, left + j * across.dilation
                    if _within(y, image.shape[1]) & _within(x, image.shape[2]):
                        pixel = ct.load(image, (number, y, x, part), (1, 1, 1, lanes)).reshape(lanes)
                        tap = ct.load(weight, (i, j, part), (1, 1, lanes)).reshape(lanes)
                        total = ct.fma(pixel.astype(working), tap.astype(working), total)
            index = number, line, column, part
            ct.store(out, index, epilogue.apply(total[None, None, None], operands, index).astype(out.dtype))


def _multiply_depthwise(out: Output, x: Array, weight: Array, bias: Array | None, axes: list[Axis]) -> None:
    (channels, multiplier), image = weight.shape[:2], channels_last(x)
    lines = _lines(axes, image, out.array)
    lanes = min((64, 48, 32, 16, 8), key=lambda lanes: ct.cdiv(channels, lanes) * (lanes + 24))
    for own in range(multiplier):
        taps = channels_last(weight[None, :, own, 0])[0]
        biases = None if bias is None else bias[own::multiplier]
        part = out.view(operator.itemgetter((..., slice(own, None, multiplier))))
        arguments = part.array, image, taps, biases, lines, lanes, *part.arguments
        ct.launch(None, part.array.shape[:2], _depthwise, arguments)


def correlate(result: Output, x: Array, weight: Array, bias: Array | None, axes: list[Axis]) -> None:
    result = result.view(pixels_first)
    out = result.array
    groups, outputs, channels = weight.shape[:3]
    if groups > 1 and channels == 1 and outputs <= _LARGEST_DEPTHWISE_MULTIPLIER:
        multiply, fits = _multiply_depthwise, out.strides[3] == out.itemsize
    else:
        is_large = len(out) == 1 or out.shape[1] * out.shape[2] >= SMALL_PLANE
        multiply, fits = _multiply_patches, out.flags.c_contiguous or (is_flat(out, 1) and is_large)
    if not fits:
        result = result._replace(array=np.empty(out.shape, out.dtype, like=out))
    multiply(result, x, weight, bias, axes)
    if not fits:
        move(out, result.array)
