"""Which direct method computes a convolution, with which tiles, and on which layout of the filters."""

from typing import Any

from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Platform
from tegula.ops.convolution import depthwise, layouts, patches, shallow
from tegula.ops.convolution.contract import Axis, Pair, axes_of, grouped, pair
from tegula.ops.convolution.filters import Filters, FilterSpec, pack
from tegula.ops.epilogues import Function, Operands, Output
from tegula.ops.views import temporary
from tegula.quant.weight import aligned_zeros


def _channels(call: Call) -> tuple[int, int, int]:
    """The groups, and the outputs and inputs of each."""
    groups = call.arguments["groups"]
    return groups, call.outputs["y"].shape[-3] // groups, call.tensors["x"].shape[-3] // groups


def configs(call: Call, platform: Platform) -> list[dict[str, Any]]:
    (groups, outputs, channels), weight = _channels(call), call.tensors["weight"]
    panel = weight.panel if isinstance(weight, FilterSpec) else 1
    if panel == 1 and depthwise.suits(groups, outputs, channels):
        return depthwise.configs(
            groups, weight.shape[3], pair("stride", call.arguments["stride"])[1], platform
        )
    if groups == 1 and call.op == "conv2d":
        settings = (call.arguments[name] for name in ("stride", "padding", "dilation"))
        across = axes_of(weight.shape[2:], *settings)[1]
        if found := shallow.configs(outputs, weight.shape[1:], across, panel, platform):
            return found
    taps = weight.shape[2] * weight.shape[3]
    return patches.configs(groups, call.sizes["M"], outputs, channels, taps, panel, platform)


def prepare(weight: Array, call: Call, platform: Platform) -> Any:
    groups, outputs, channels = _channels(call)
    if not weight.size:
        return None
    if not depthwise.suits(groups, outputs, channels):
        return pack(weight, groups, call.op == "conv_transpose2d", patches.panel_for(outputs, platform))
    # Other strides are all that these need.
    taps_first = aligned_zeros((*weight.shape[1:], weight.shape[0]), weight.dtype).transpose(3, 0, 1, 2)
    taps_first[...] = weight
    return taps_first


def batched(x: Array, out: Array, epilogue: Function, operands: Operands) -> tuple[Array, Output]:
    result = Output.of(out, epilogue, operands)
    return (x, result) if x.ndim == 4 else (x[None], result.view(lambda array: array[None]))


def correlate(
    result: Output, x: Array, filters: Filters, bias: Array | None, axes: list[Axis], tile: Pair, depth: int
) -> None:
    """Only a product has a `depth`."""
    result, groups = result.view(layouts.pixels_of), filters.array.shape[0]
    out, bias = result.array, None if bias is None else grouped(bias, 0, groups)
    if not (patches.fits(out) if depth else out.strides[3] == out.itemsize):
        result = result._replace(array=temporary(out.shape, out.dtype, like=out))
    if depth:
        patches.correlate(result, x, filters, bias, axes, tile, depth)
    else:
        (shallow if groups == 1 else depthwise).correlate(result, x, filters, bias, axes, tile)
    if result.array is not out:
        layouts.move(out, result.array)
