"""Rounds activations to 8 bits, with the scales that `scaled_matmul` takes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Code, Cost, InvalidCall, Precision, Problem, Sampler
from tegula.ops import contracts, gpu, tile_kernel, views
from tegula.ops.contracts import UP_TO_FLOAT32
from tegula.ops.views import temporary
from tegula.runtime.arrays import Spec

LARGEST = {"int8": 127.0, "float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
_SMALLEST_SCALE = 2.0**-126
_WIDTH = 1024


def _reference(x: Array, scale: Array | None = None, *, dtype: str = "int8", block: int | str = "row") -> Any:
    """Scales and quotients are rounded to float32, which decides the codes."""
    values, top, depth = x.astype(np.float32), np.float32(LARGEST[dtype]), x.shape[-1]
    with np.errstate(all="ignore"):
        if scale is None and isinstance(block, int):
            padded = np.pad(abs(values), [(0, 0)] * (x.ndim - 1) + [(0, -depth % block)])
            peaks = padded.reshape(*x.shape[:-1], -(-depth // block), block).max(-1)
        else:
            peaks = abs(values).max(None if block == "tensor" else -1, initial=0, keepdims=block == "row")
        scales = np.maximum(peaks / top, np.float32(_SMALLEST_SCALE)) if scale is None else scale.copy()
        spread = scales[..., np.arange(depth) // block] if isinstance(block, int) else scales
        quotients = np.clip(values / spread, -top, top)
        codes = np.rint(np.nan_to_num(quotients)) if dtype == "int8" else quotients
        return codes.astype(Spec((), dtype).dtype), np.asarray(scales)


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for dtype, code in zip(UP_TO_FLOAT32, LARGEST, strict=True):
        yield {"x": draw.floats((2, 5, draw.length(1100)), dtype), "dtype": code}
    yield {"x": draw.floats((7, 320)), "dtype": "float8_e4m3fn", "block": 128}
    yield {"x": draw.floats((77, 9)).T, "block": "tensor"}
    yield {"x": draw.floats((3, 50)), "scale": np.array(0.01, np.float32), "block": "tensor"}
    yield {"x": draw.floats((96,)), "block": 32}


@dispatch.define(
    reference=_reference,
    outputs=("codes", "scales"),
    cost=lambda call: Cost(4 * math.prod(call.sizes.values()), call.nbytes),
    samples=_samples,
)
def quantize_rows(x: Any, scale: Any = None, *, dtype: str = "int8", block: int | str = "row") -> Problem:
    """`x [..., K]` as codes of `dtype`, and the float32 scales that they are to be multiplied with.

    `dtype` is "int8", "float8_e4m3fn" or "float8_e5m2". `block` says what shares a scale: a "row", the
    whole "tensor", or so many neighbours in a row, up to 1,024, of which the last may be fewer. The scales
    then have the shape `[..., 1]`, `[]` or `[..., blocks]`. Each maps the largest magnitude to the largest
    code, and is a NaN or an infinity if that is. A `scale` of no axes, with `block="tensor"`, is used as it
    is.

    A code is `x / scale` in float32, rounded to the nearest, with ties to even, and clamped. There is no
    gradient.
    """
    *rows, depth = contracts.array("x", x, UP_TO_FLOAT32, min_rank=1).shape
    contracts.choice("dtype", dtype, LARGEST)
    if block not in ("row", "tensor") and (type(block) is not int or not 1 <= block <= _WIDTH):
        raise InvalidCall(
            Code.ARGUMENT, f"`block` must be 'row', 'tensor' or from 1 to {_WIDTH}, got {block!r}"
        )
    if scale is not None:
        contracts.shaped("scale", scale, ["float32"], ())
        if block != "tensor":
            raise InvalidCall(Code.ARGUMENT, f"a given `scale` needs `block='tensor'`, got {block!r}")
    shape = (
        (*rows, (depth + block - 1) // block)
        if isinstance(block, int)
        else (*rows, 1)
        if block == "row"
        else ()
    )
    return Problem(
        {"M": math.prod(rows), "K": depth}, {"codes": Spec(x.shape, dtype), "scales": Spec(shape, "float32")}
    )


def _magnitudes(values: ct.Tile) -> ct.Tile:
    """As integers they compare in one instruction, and a NaN is the largest."""
    return ct.bitcast(values.astype(ct.float32), ct.int32) & 0x7FFFFFFF


def _scale_for(peaks: ct.Tile, dtype: Any) -> ct.Tile:
    scales = ct.bitcast(peaks, ct.float32) / LARGEST[dtype.name]
    return ct.where(scales < _SMALLEST_SCALE, _SMALLEST_SCALE, scales)


def _codes(values: ct.Tile, scales: ct.Tile, dtype: Any) -> ct.Tile:
    quotients, top = values.astype(ct.float32) / scales, LARGEST[dtype.name]
    clamped = ct.where(quotients > top, top, ct.where(quotients < -top, -top, quotients))
    if dtype.is_float:
        return clamped.astype(dtype)
    # Adding this leaves the nearest integer in the low bits.
    return ct.bitcast(ct.where(clamped == clamped, clamped, 0) + 1.5 * 2**23, ct.int32).astype(dtype)


def _peak(x: ct.Array, row: Any) -> ct.Tile:
    peak = ct.zeros((), ct.int32)
    for part in range(ct.num_tiles(x, 1, (1, _WIDTH))):
        peak = ct.maximum(peak, ct.max(_magnitudes(ct.load(x, (row, part), (1, _WIDTH)))))
    return peak


@ct.kernel
def _by_blocks(codes: ct.Partition, scales: ct.Partition, x: ct.Array) -> None:
    blocks = ct.load(x, codes.index, codes.tile_shape).reshape((scales.tile_shape[1], -1))
    own = ct.materialize(_scale_for(ct.max(_magnitudes(blocks), 1, keepdims=True), codes.dtype))
    scales.store(own.reshape(scales.tile_shape))
    codes.store(_codes(blocks, own, codes.dtype).reshape(codes.tile_shape))


@ct.kernel
def _by_rows(codes: ct.Array, scales: ct.Array, x: ct.Array, is_given: ct.Constant[bool]) -> None:
    row = ct.bid(0)
    if is_given:
        scale = ct.load(scales, (0, 0), ())
    else:
        scale = _scale_for(_peak(x, row), codes.dtype)
        ct.store(scales, (row, 0), scale)
    for part in range(ct.num_tiles(x, 1, (1, _WIDTH))):
        ct.store(codes, (row, part), _codes(ct.load(x, (row, part), (1, _WIDTH)), scale, codes.dtype))


@ct.kernel
def _row_peaks(peaks: ct.Array, x: ct.Array) -> None:
    ct.store(peaks, (0, ct.bid(0)), ct.bitcast(_peak(x, ct.bid(0)), ct.float32))


@ct.kernel
def _tensor_scale(scale: ct.Array, peaks: ct.Array, dtype: ct.Constant[Any]) -> None:
    ct.store(scale, (0, 0), _scale_for(_peak(peaks, 0), dtype))


@tile_kernel.register(
    quantize_rows,
    "tile",
    efficiency=0.7,
    precision=Precision(max_relative=0, max_ulp=0, max_absolute=0, bit_stable=True, invariant=True),
    # A GPU's quotient may be a last bit off, which moves a rare code to its neighbour.
    on_gpus={"precision": Precision(max_relative=1e-4, bit_stable=True, invariant=True)},
)
def _run(
    x: Array,
    scale: Array | None = None,
    *,
    dtype: str = "int8",
    block: int | str = "row",
    out: tuple[Array, Array],
) -> None:
    (codes, finish_codes), (scales, finish_scales) = map(views.output_with_rank, out)
    rows = views.with_rank(x)
    if isinstance(block, int):
        count = max(1, (_WIDTH if gpu.runs(x) else _WIDTH // 2) // block)
        _by_blocks(ct.partition(codes, (1, count * block)), ct.partition(scales, (1, count)), rows)
    else:
        if scale is not None:
            views.copy(scales, scale.reshape(1, 1), (1,))
        elif block == "tensor":
            peaks = temporary((1, rows.shape[0]), np.float32, like=x)
            ct.launch(None, (rows.shape[0],), _row_peaks, (peaks, rows))
            ct.launch(None, (1,), _tensor_scale, (scales, peaks, getattr(ct, dtype)))
        ct.launch(None, (rows.shape[0],), _by_rows, (codes, scales, rows, block == "tensor"))
    finish_codes()
    finish_scales()
