"""The transposed convolution of images, as `torch.nn.functional.conv_transpose2d` defines it."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Code, InvalidCall, Problem, Sampler
from tegula.dispatch.formulas import primitive
from tegula.ops import epilogues, tile_kernel
from tegula.ops.contracts import FLOATS
from tegula.ops.convolution import contract, direct, layouts
from tegula.ops.convolution.contract import Axis, Pair, Sizes, grouped, pair
from tegula.ops.convolution.filters import Filters
from tegula.ops.epilogues import Function, Operands


def _geometry(
    x: Any, weight: Any, stride: Any, padding: Any, output_padding: Any, dilation: Any
) -> tuple[list[Axis], list[int]]:
    """The axes of the convolution that this one is the transpose of, and the output's height and width."""
    axes = list(map(Axis, pair("stride", stride, 1), pair("padding", padding), pair("dilation", dilation, 1)))
    plane = []
    for axis, size, taps, extra in zip(
        axes, x.shape[-2:], weight.shape[2:], pair("output_padding", output_padding), strict=True
    ):
        if extra >= max(axis.stride, axis.dilation):
            raise InvalidCall(
                Code.ARGUMENT,
                f"`output_padding` must be below the stride {stride} or the dilation {dilation}, "
                f"got {output_padding}",
            )
        plane.append((size - 1) * axis.stride + (taps - 1) * axis.dilation + 1 + extra - 2 * axis.padding)
    return axes, plane


@primitive("conv_transpose2d")
def _scattered(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Array:
    axes, plane = _geometry(x, weight, stride, padding, output_padding, dilation)
    padded = (size + 2 * axis.padding for size, axis in zip(plane, axes, strict=True))
    y, image = np.zeros((*x.shape[:-3], groups, weight.shape[1], *padded)), grouped(x, -3, groups)
    for tap, window in contract.taps(grouped(weight, 0, groups), axes, x.shape[-2:]):
        y[window] += np.einsum("gco,...gchw->...gohw", tap, image, optimize=True)
    top, left = (axis.padding for axis in axes)
    return contract.with_bias(y[..., top : top + plane[0], left : left + plane[1]], bias)


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    def sample(x: tuple[int, ...], weight: tuple[int, ...], *rest: Any, **options: Any) -> dict[str, Any]:
        return contract.sample(draw, x, weight, *rest) | options

    for dtype in FLOATS:
        yield sample((2, 35, 5, 7), (35, 21, 4, 4), 21, dtype, "channels-last", stride=2, padding=1)
    options = {"stride": (3, 2), "padding": (1, 0), "output_padding": (2, 1), "dilation": (1, 2)}
    yield sample((2, 6, 5, 4), (6, 5, 2, 3), 10, "float32", "planar", groups=2, **options)
    yield sample((7, 5, 6), (7, 1, 3, 3), 0, "float32", "reversed", groups=7, padding=3, dilation=2)
    fused = epilogues.sample(draw, (2, 5, 10, 8), -3)
    yield sample((2, 6, 5, 4), (6, 5, 2, 2), 5, "float32", "channels-last", stride=2, **fused)


@dispatch.define(formula=epilogues.after(_scattered), cost=contract.cost, samples=_samples)
def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    epilogue: Function = None,
    operands: Operands = (),
) -> Problem:
    """The transpose of `conv2d`, for `x [N, C, H, W]` or `[C, H, W]` and `weight [C, O / groups, KH, KW]`.

    An `x` with channels-last strides gives such a result, and is fastest.
    """
    contract.check_operands(x, weight, groups, is_transposed=True)
    plane = _geometry(x, weight, stride, padding, output_padding, dilation)[1]
    channels = weight.shape[0], weight.shape[1] * groups
    problem = contract.problem(x, weight, bias, channels, plane, x.shape[-2] * x.shape[-1])
    return epilogues.checked(problem, epilogue, operands)


def _phases(axis: Axis, taps: int, size: int) -> Iterator[tuple[slice, slice, Axis]]:
    """Outputs a stride apart meet the same taps. Gives those outputs, their taps, and a plain convolution."""
    common = math.gcd(axis.stride, axis.dilation)
    for first in range(min(axis.stride, size)):
        met = [tap for tap in range(taps) if (first + axis.padding - tap * axis.dilation) % axis.stride == 0]
        padding = (met[-1] * axis.dilation - first - axis.padding) // axis.stride if met else 0
        backwards = slice(met[-1], None, -axis.stride // common) if met else slice(0)
        yield slice(first, None, axis.stride), backwards, Axis(1, padding, axis.dilation // common)


@tile_kernel.register(
    conv_transpose2d,
    "tile",
    efficiency=0.7,
    configs=direct.configs,
    prepare={"weight": direct.prepare},
    dtypes={"weight": (*FLOATS, "packed")},
    features=epilogues.FEATURES,
    precision=tile_kernel.float32_rounding(invariant=True),
)
def _run(
    x: Array,
    weight: Any,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    epilogue: Function = None,
    operands: Operands = (),
    out: Array,
    tile: Pair,
    depth: int = 0,
) -> None:
    axes, plane = _geometry(x, weight, stride, padding, output_padding, dilation)
    x, result = direct.batched(x, out, epilogue, operands)
    # Every phase reads the image, so it is laid out once.
    image = layouts.dense_pixels(x).transpose(0, 3, 1, 2)
    filters = Filters.of(weight, groups, is_transposed=True)
    phases = itertools.product(*map(_phases, axes, weight.shape[2:], plane))
    for (lines, high, down), (columns, wide, across) in phases:
        own = result.view(operator.itemgetter((..., lines, columns)))
        taps = filters._replace(array=filters.array[:, :, high, wide])
        direct.correlate(own, image, taps, bias, [down, across], tile, depth)
