"""3x3 convolutions by Winograd's F(4x4, 3x3), which takes a quarter of the multiplies.

A patch of 6x6 pixels and a filter are each evaluated at 36 points. There, convolving is a matrix product over
the channels, and interpolating the products gives 4x4 outputs.
"""

import math
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Code, Platform, Precision
from tegula.ops import loading
from tegula.ops.convolution import layouts
from tegula.ops.convolution.contract import Axis, Pair, pair
from tegula.ops.epilogues import Epilogue, Operands, Output
from tegula.ops.views import temporary

_OUTPUTS, _TAPS, _SIDE, _POINTS = 4, 3, 6, 36
# With infinity, the points along one axis. These round less than the usual 0, 1 and 2.
_FINITE_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
_DEPTH, _WIDTH, _HEIGHTS = 32, 32, (6, 18, 24, 36, 48, 66)
# Transforming a filter takes as long as multiplying it with so many patches, and the other way round.
_FILTER_COST, _PATCH_COST = 14, 20
# An output has the rounding of its patch's largest products. Past this ratio that could break the claim.
_MOST_CANCELLED, _MOST_CHANNELS = 128, 1 << 14
PRECISION = Precision(
    max_relative=1e-3,
    bit_stable=True,
    notes="float32; an input's rounding reaches the 4x4 outputs of its patch",
)


def _transforms() -> tuple[Any, ...]:
    """For patches, filters and products."""
    points, last = np.array(_FINITE_POINTS), np.eye(_SIDE)[-1]
    others = [np.delete(points, place) for place in range(len(points))]
    patches = [*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]]
    divisors = np.prod(points[:, None] - others, axis=1, keepdims=True)
    filters = [*np.vander(points, _TAPS, increasing=True) / divisors, last[-_TAPS:]]
    products = np.transpose([*np.vander(points, _OUTPUTS, increasing=True), last[-_OUTPUTS:]])
    return tuple(tuple(tuple(map(float, row)) for row in matrix) for matrix in (patches, filters, products))


_OF_PATCHES, _OF_FILTERS, _OF_PRODUCTS = _transforms()


def _transformed(matrix: Any, square: ct.Tile) -> ct.Tile:
    """Applies `matrix` to the first two axes of `square`, and merges them."""
    left, (side, _, lanes) = ct.astile(matrix, dtype=ct.float32), square.shape
    count = left.shape[0]
    half = ct.mma(left, square, ct.zeros((side, count, lanes), ct.float32))
    whole = ct.mma(left, half.reshape((side, -1)), ct.zeros((count, count * lanes), ct.float32))
    return whole.reshape((-1, lanes))


def _place(patch: ct.Tile, height: Any, width: Any) -> tuple[Any, Any, Any]:
    """A patch's image, and its row and column among that image's patches."""
    line, column = divmod(patch, ct.cdiv(width, _OUTPUTS))
    return *divmod(line, ct.cdiv(height, _OUTPUTS)), column


def _square(image: ct.Array, number: Any, top: Any, left: Any, turn: Any, side: int) -> ct.Tile:
    """One turn's channels of `side` by `side` pixels, with zeros outside the image."""
    square = ct.zeros((side, side, _DEPTH), ct.float32)
    for y in range(max(top, 0), min(top + side, image.shape[1]) if number < image.shape[0] else 0):
        for x in range(max(left, 0), min(left + side, image.shape[2])):
            pixel = loading.matrix(image, (number, y, x, turn), (1, _DEPTH), (2, 3))
            square = ct.insert(square, (y - top, x - left, 0), pixel[None].astype(ct.float32))
    return square


@ct.kernel
def _evaluate_patches(patches: ct.Array, image: ct.Array, plane: Pair, padding: Pair) -> None:
    """`patches` is `[blocks, turns, points, patches of a block, channels of a turn]`."""
    ct.require(patches.shape[4] == _DEPTH)
    (block, row), (number, down, across) = divmod(ct.bid(0), patches.shape[3]), _place(ct.bid(0), *plane)
    top, left = down * _OUTPUTS - padding[0], across * _OUTPUTS - padding[1]
    for turn in range(patches.shape[1]):
        values = _transformed(_OF_PATCHES, _square(image, number, top, left, turn, _SIDE))
        ct.store(patches, (block, turn, 0, row, 0), values.reshape((1, 1, _POINTS, 1, _DEPTH)))


def _filters(weight: ct.Array, panel: ct.Tile, turn: Any) -> ct.Tile:
    """`weight` is `[O, C * 9]` or `[O, 9, C]`. It gives `[3, 3, channels * outputs]`."""
    if weight.ndim == 2:
        columns = loading.matrix(weight, (panel, turn), (_WIDTH, _DEPTH * _TAPS**2), (0, 1)).transpose()
        taps = ct.materialize(columns.astype(ct.float32)).reshape((_DEPTH, -1, _WIDTH)).permute((1, 0, 2))
    else:
        block = ct.load(weight, (panel, 0, turn), (_WIDTH, _TAPS**2, _DEPTH))
        taps = ct.materialize(block.permute((1, 2, 0)).astype(ct.float32))
    return taps.reshape((_TAPS, _TAPS, -1))


@ct.kernel
def _multiply(
    out: ct.Array,
    spoiled: ct.Array,
    patches: ct.Array,
    weight: ct.Array,
    bias: ct.Array | None,
    rows: ct.Constant[int],
    epilogue: ct.Constant[Epilogue],
    operands: Operands,
) -> None:
    """A block takes `rows` patches and a panel of filters. `out` is `[N, H, W, O]`."""
    ct.require((patches.shape[2] == _POINTS) & (patches.shape[3] == rows) & (patches.shape[4] == _DEPTH))
    block, panel = ct.bid(1), ct.bid(0)
    total = ct.zeros((_POINTS, rows, _WIDTH), ct.float32)
    for turn in range(patches.shape[1]):
        filters = _transformed(_OF_FILTERS, _filters(weight, panel, turn))
        own = ct.load(patches, (block, turn, 0, 0, 0), (1, 1, _POINTS, rows, _DEPTH))
        total = ct.mma(own.reshape((_POINTS, rows, _DEPTH)), filters.reshape((_POINTS, _DEPTH, -1)), total)
    signal, noise = ct.zeros(_WIDTH, ct.float32), ct.zeros(_WIDTH, ct.float32)
    steps = ct.arange(_OUTPUTS**2, dtype=ct.int32)[:, None]
    for row in range(rows):
        number, down, across = _place(block * rows + row, *out.shape[1:3])
        if number < out.shape[0]:
            square = ct.extract(total, (0, row, 0), (_POINTS, 1, _WIDTH)).reshape((_SIDE, _SIDE, _WIDTH))
            pixels = _transformed(_OF_PRODUCTS, square)
            outside = (down * _OUTPUTS + steps // _OUTPUTS >= out.shape[1]) | (
                across * _OUTPUTS + steps % _OUTPUTS >= out.shape[2]
            )
            signal += ct.sum(ct.where(outside, 0, pixels * pixels), 0)
            noise += ct.sum((square * square).reshape((_POINTS, _WIDTH)), 0)
            _store(out, (number, down, across, panel), pixels, bias, epilogue, operands)
    is_sound = (ct.sum(noise) <= _MOST_CANCELLED**2 * ct.sum(signal)) & (ct.sum(signal) < math.inf)
    ct.store(spoiled, (block, panel), ct.where(is_sound, 0.0, 1.0))


def _store(
    out: ct.Array,
    place: tuple[Any, ...],
    pixels: ct.Tile,
    bias: ct.Array | None,
    epilogue: Epilogue,
    operands: Operands,
) -> None:
    if bias is not None:
        pixels += ct.load(bias, place[3], _WIDTH).astype(ct.float32)
    pixels = pixels.reshape((1, _OUTPUTS, _OUTPUTS, _WIDTH))
    ct.store(out, place, epilogue.apply(pixels, operands, place).astype(out.dtype))


@ct.kernel
def _repair(
    out: ct.Array,
    spoiled: ct.Array,
    image: ct.Array,
    weight: ct.Array,
    bias: ct.Array | None,
    rows: ct.Tile,
    padding: Pair,
    epilogue: ct.Constant[Epilogue],
    operands: Operands,
) -> None:
    """Does a block again directly, if its products cancelled, or the transforms spread an infinity or NaN."""
    block, panel = ct.bid(1), ct.bid(0)
    for row in range(0 if ct.load(spoiled, (block, panel), ()) == 0 else rows):
        number, down, across = _place(block * rows + row, *out.shape[1:3])
        top, left = down * _OUTPUTS - padding[0], across * _OUTPUTS - padding[1]
        if number < out.shape[0]:
            pixels = ct.zeros((_OUTPUTS**2, _WIDTH), ct.float32)
            for turn in range(ct.cdiv(image.shape[3], _DEPTH)):
                taps = _filters(weight, panel, turn).reshape((-1, _WIDTH))
                for tap in range(_TAPS**2):
                    square = _square(image, number, top + tap // _TAPS, left + tap % _TAPS, turn, _OUTPUTS)
                    own = ct.extract(taps, (tap, 0), (_DEPTH, _WIDTH))
                    pixels = ct.mma(square.reshape((-1, _DEPTH)), own, pixels)
            _store(out, (number, down, across, panel), pixels, bias, epilogue, operands)


def refusal(call: Call, platform: Platform) -> tuple[str, str] | None:
    if platform.is_gpu:
        return Code.LIMIT, "its 36 accumulators are too large for a GPU's registers"
    if call.tensors["weight"].shape[1] > _MOST_CHANNELS:
        return Code.TRAIT, f"its sums over more than {_MOST_CHANNELS} channels could break its claim"
    settings = {pair(name, call.arguments[name]) for name in ("stride", "dilation")}
    if (
        call.tensors["weight"].shape[2:] != (_TAPS, _TAPS)
        or settings != {(1, 1)}
        or call.arguments["groups"] > 1
    ):
        return Code.TRAIT, "it takes only 3x3 filters, with `stride`, `dilation` and `groups` of 1"
    return None


def speedup(call: Call, platform: Platform) -> float:
    """Over the direct product, counting the transforms and what pads patches and channels."""
    *batch, _, height, width = call.outputs["y"].shape
    outputs, channels = call.tensors["weight"].shape[:2]
    count, panels = _patch_count(math.prod(batch), height, width), math.ceil(outputs / _WIDTH)
    rows, depth = configs(call, platform)[0]["rows"], math.ceil(channels / _DEPTH) * _DEPTH
    products = math.ceil(count / rows) * (rows + _FILTER_COST) * depth * panels * _WIDTH
    work = _POINTS * (products + count * (depth + panels * _WIDTH) * _PATCH_COST)
    return max(1, call.sizes["M"] * call.sizes["W"]) / max(1, work)


def _patch_count(images: int, height: int, width: int) -> int:
    return images * -(-height // _OUTPUTS) * -(-width // _OUTPUTS)


def configs(call: Call, platform: Platform) -> list[dict[str, int]]:
    *batch, outputs, height, width = call.outputs["y"].shape
    count, panels = _patch_count(math.prod(batch), height, width), ct.cdiv(outputs, _WIDTH)

    def time(rows: int) -> int:
        return int(ct.cdiv(ct.cdiv(count, rows) * panels, platform.threads) * (rows + _FILTER_COST))

    return [{"rows": rows} for rows in sorted(_HEIGHTS, key=time)[:3]]


def correlate(
    out: Output, image: Array, weight: Array, bias: Array | None, axes: list[Axis], rows: int
) -> None:
    """`out` is `[N, O, H, W]`, `image` dense `[N, H, W, C]`, and `weight` `[O, C, 3, 3]`."""
    out = out.view(layouts.pixels_of)
    result = out.array
    count, panels = _patch_count(*result.shape[:3]), math.ceil(len(weight) / _WIDTH)
    blocks, turns = ct.cdiv(count, rows), math.ceil(image.shape[3] / _DEPTH)
    patches = temporary((blocks, turns, _POINTS, rows, _DEPTH), np.float32, like=image)
    padding = axes[0].padding, axes[1].padding
    ct.launch(None, (blocks * rows,), _evaluate_patches, (patches, image, result.shape[1:3], padding))
    if weight.flags.c_contiguous:
        filters: Array = weight.reshape(len(weight), image.shape[3] * _TAPS**2)
    else:
        filters = layouts.dense_pixels(weight).reshape(len(weight), _TAPS**2, image.shape[3])
    spoiled = temporary((blocks, panels), np.float32, like=image)
    ct.launch(
        None, (panels, blocks), _multiply, (result, spoiled, patches, filters, bias, rows, *out.arguments)
    )
    ct.launch(
        None,
        (panels, blocks),
        _repair,
        (result, spoiled, image, filters, bias, rows, padding, *out.arguments),
    )
