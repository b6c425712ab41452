"""The Walsh-Hadamard transform, which spreads a row's outliers over its columns before it is quantized."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Code, Cost, InvalidCall, Platform, Problem, Sampler
from tegula.ops import activations, contracts, gpu, tile_kernel, views
from tegula.ops.contracts import FLOATS
from tegula.ops.views import temporary
from tegula.runtime.arrays import Spec
from tegula.runtime.sizes import Size

_RUN = 64
# So many stages make one small product, which takes less time than their shuffles.
_STAGES = 4


def _factor(size: int, scale: float | None) -> float:
    return 1 / math.sqrt(size) if scale is None else float(scale)


def _formula(x: Array, *, block: int | None, scale: float | None) -> Any:
    size, y = block or x.shape[-1], x
    for stage in range(size.bit_length() - 1):
        pairs = y.reshape(-1, 2, 1 << stage)
        y = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1)
    return y.reshape(x.shape) * _factor(size, scale)


def _cost(call: Call) -> Cost:
    return Cost(call.sizes["M"] * call.sizes["K"] * int(call.sizes["block"]).bit_length(), call.nbytes)


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for dtype in FLOATS:
        yield {"x": draw.floats((2, 5, 128), dtype)}
    yield {"x": draw.floats((96, 7)).T, "block": 32, "scale": 1.0}
    yield {"x": draw.floats((2, 1 << 15 if draw.family == "long" else 8192))}
    yield {"x": draw.floats((3, 1))}


@dispatch.define(formula=_formula, cost=_cost, samples=_samples, batched=("x",))
def hadamard(x: Any, *, block: int | None = None, scale: float | None = None) -> Problem:
    """Each `block` of the last axis times Sylvester's Hadamard matrix, and times `scale`.

    `block` is a power of two that divides the axis, and by default the whole of it. `scale` is by default
    `1 / sqrt(block)`, with which the transform is its own inverse.
    """
    *rows, depth = contracts.array("x", x, FLOATS, min_rank=1).shape
    if block is not None and type(block) is not int:
        raise InvalidCall(Code.ARGUMENT, f"`block` must be an integer, got {block!r}")
    size = depth if block is None else block
    if not isinstance(size, Size) and (
        size < 1 or int(size).bit_count() != 1 or contracts.indivisible(depth, size)
    ):
        raise InvalidCall(
            Code.DIMENSIONS,
            f"blocks must be a power of two that divides the {depth} columns of `x`, got {size}",
        )
    if scale is not None:
        contracts.number("scale", scale)
    return Problem({"M": math.prod(rows), "K": depth, "block": size}, {"y": Spec(x.shape, x.dtype)})


@dispatch.gradient_of(hadamard, "x")
def _gradient(grad: Array, x: Array, *, block: int | None, scale: float | None, **_: Any) -> tuple[Array]:
    """The matrix is symmetric."""
    return (hadamard(grad, block=block, scale=scale),)


def _sylvester(size: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple((-1) ** (row & column).bit_count() for column in range(size)) for row in range(size))


@ct.kernel
def _butterflies(
    out: ct.Partition, x: ct.Array, factor: float, first: ct.Constant[int], last: ct.Constant[int]
) -> None:
    """Takes the stages whose pairs lie from `2**first` to below `2**last` apart in the flattened tile."""
    working = activations.working_dtype(x.dtype)
    values = ct.load(x, out.index, out.tile_shape).astype(working)
    out.prefetch()
    for stage in ct.static_iter(range(first, last, _STAGES)):
        size = 1 << min(_STAGES, last - stage)
        matrix = ct.astile(ct.static_eval(_sylvester(size)), dtype=working)
        parts = values.reshape((-1, size, 1 << stage) if stage else (-1, size))
        zeros = ct.zeros(parts.shape, working)
        values = ct.mma(matrix, parts, zeros) if stage else ct.mma(parts, matrix, zeros)
    out.store((values * factor).astype(out.dtype).reshape(out.tile_shape))


def _configs(call: Call, platform: Platform) -> list[dict[str, int]]:
    return [
        {"width": width}
        for width in ((512,) if platform.is_gpu and not gpu.is_triton(platform) else (4096, 2048))
    ]


@tile_kernel.register(
    hadamard, "tile", efficiency=0.5, configs=_configs, precision=tile_kernel.float32_rounding(invariant=True)
)
def _run(x: Array, *, block: int | None = None, scale: float | None = None, out: Array, width: int) -> None:
    """A block that is longer than a tile takes more passes, each over runs that lie further apart."""
    size, (result, finish) = int(block or x.shape[-1]), views.output_with_rank(out)
    source, done, working = views.with_rank(x), 1, np.float64 if x.dtype == np.float64 else np.float32
    while True:
        run = min(done, _RUN)
        count = min(size // done, width // run)
        is_last = done * count == size
        target = result if is_last else temporary(result.shape, working, like=x)
        stages = run.bit_length() - 1, (run * count).bit_length() - 1
        factor = _factor(size, scale) if is_last else 1.0
        if done == 1:
            across = min(width, views.power_of_two(int(source.shape[1])))
            _butterflies(
                ct.partition(target, (max(1, width // 4 // across), across)), source, factor, *stages
            )
        else:
            shape = source.shape[0], -1, done
            _butterflies(
                ct.partition(target.reshape(shape), (1, count, run)), source.reshape(shape), factor, *stages
            )
        if is_last:
            return finish()
        source, done = target, done * count
