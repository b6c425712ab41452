"""What the recurrences share: the rules of a state, two kernels for two precisions, and decays in a chunk."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Code, InvalidCall, Op, Precision, Problem
from tegula.errors import ArgumentError
from tegula.ops import contracts, gpu, loading, tile_kernel
from tegula.ops.contracts import FLOATS
from tegula.ops.summation import Tiles
from tegula.runtime import safety
from tegula.runtime.arrays import Spec

OUTPUTS = ("y", "state")
REGIMES = ("step", "sequence")
FEW_STEPS = 4
"""Up to here, taking one step after another beats a chunk's matrix products."""

AHEAD = 4
"""A single step's inputs are fetched so many steps before it."""

TRITON_PART = 32
"""A block's part of the state is an operand of products, and so has to fit in shared memory."""

_WIDE = Precision(
    max_relative=1e-10, bit_stable=True, invariant=True, accumulate="float64", notes="float64 state"
)

Run = Callable[..., None]


def problem(sizes: dict[str, int], y: Spec, state: Any, shape: tuple[int, ...], dtype: Any = None) -> Problem:
    """The new state has the old one's dtype. Without an old one it has `dtype`, or at least float32."""
    if state is not None:
        contracts.shaped("state", state, FLOATS, shape)
        dtype = state.dtype
    dtype = dtype or (np.float64 if y.dtype == np.float64 else np.float32)
    outputs = {"y": Spec(y.shape, y.dtype), "state": Spec(shape, dtype)}
    return Problem(sizes, outputs, lambda: "step" if sizes["L"] <= FEW_STEPS else "sequence")


def require_features(name: str, value: Spec) -> None:
    if value.shape[-1] == 0:
        raise InvalidCall(
            Code.DIMENSIONS, f"`{name}` must have a last axis of 1 or more, got the shape {value.shape}"
        )


def starting(state: Array | None, shape: tuple[int, ...], like: Array) -> Array:
    return np.zeros(shape, like.dtype, like=like) if state is None else state


def scan(
    step: Callable[..., tuple[Array, Array]], state: Array, like: Array, *sequences: Array
) -> tuple[Array, Array]:
    """The outputs of `step` along the second axis, in the shape of `like`, and the last state."""
    outputs = []
    for inputs in zip(*(np.swapaxes(x, 0, 1) for x in sequences), strict=True):
        y, state = step(state, *inputs)
        outputs.append(y)
    return np.stack(outputs, 1) if outputs else like, state


def register(op: Op, *, efficiency: float, bound: float = 1e-5, **declarations: Any) -> Callable[[Run], Run]:
    """Makes two kernels of a function that takes `working=`, the dtype in which it carries the state."""

    def decorate(run: Run) -> Run:
        def variant(is_wide: bool) -> Run:
            def kernel(*arguments: Any, out: tuple[Array, Array], state: Any = None, **named: Any) -> None:
                y, new = out
                if state is not None and state.shape == y.shape and safety.is_same_view(state, y):
                    raise ArgumentError(f"{op.name}: the first `out` overlaps `state`")
                working = ct.float64 if is_wide or 8 in (y.itemsize, new.itemsize) else ct.float32
                run(*arguments, out=out, state=state, working=working, **named)

            return kernel

        narrow = tile_kernel.float32_rounding(invariant=True, bound=bound)
        tile_kernel.register(op, "tile_float32", efficiency=efficiency, precision=narrow, **declarations)(
            variant(False)
        )
        tile_kernel.register(
            op, "tile_float64", efficiency=efficiency / 2, precision=_WIDE, priority=-1, **declarations
        )(variant(True))
        return run

    return decorate


def initial(old: ct.Array | None, new: ct.Partition, working: ct.DType) -> ct.Tile:
    """This block's matrix of the state: the last two axes of its tile."""
    shape = new.tile_shape[-2:]
    if old is None:
        return ct.zeros(shape, working)
    return loading.matrix(old, new.index, shape, (new.ndim - 2, new.ndim - 1)).astype(working)


def steps_of(
    array: ct.Array, batch: Any, turn: Any, head: Any, shape: tuple[int, int], part: Any = 0
) -> ct.Tile:
    """Some steps of one head of `[B, L, H, size]`, or a column of them if it is `[B, L, H]`.

    Single steps lie too far apart for a processor to foresee, so a later one is prefetched.
    """
    if shape[0] == 1:
        ct.prefetch(
            array, (batch, turn + AHEAD, head, part)[: array.ndim], (1, 1, 1, shape[1])[-array.ndim :]
        )
    if array.ndim == 3:
        return loading.matrix(array, (batch, turn, head), shape, (1, 2))
    return loading.matrix(array, (batch, turn, head, part), shape, (1, 3))


def sweep_rows(like: Array, size: int) -> int:
    """A CPU keeps one row of a state in registers between its uses, and a GPU all of them."""
    return size if gpu.runs(like) else 1


def sweep(
    state: ct.Tile, rows: int, sums: Tiles, update: Callable[..., tuple[ct.Tile, Tiles]], *vectors: ct.Tile
) -> tuple[ct.Tile, Tiles]:
    """One pass over a state, so many rows at a time.

    `update` takes those rows, the sums, and their elements of each vector `[1, size]`, or all of a `[1, 1]`.
    It gives the new rows and sums.
    """
    for at in range(state.shape[0] // rows):
        parts = [x if x.shape[1] == 1 else ct.extract(x, (0, at), (1, rows)) for x in vectors]
        own, sums = update(ct.extract(state, (at, 0), (rows, state.shape[1])), sums, *parts)
        state = ct.insert(state, (at, 0), own)
    return state, sums


def decays(logarithms: ct.Tile) -> tuple[ct.Tile, ct.Tile]:
    """For a column of log decays: `[i, j]`, what step i keeps of step j, and what it keeps of the old state.

    Each span is summed by itself, since a difference of running sums would cancel after a strong decay.
    """
    steps = ct.arange(logarithms.shape[0], dtype=ct.int32)
    later, earlier = steps[:, None], steps[None, :]
    spans = ct.cumsum(ct.where(later > earlier, logarithms, 0), 0)
    between = ct.exp2(ct.where(later >= earlier, spans * (1 / math.log(2)), -math.inf), flush_to_zero=True)
    return ct.materialize(between), ct.materialize(ct.exp(ct.cumsum(logarithms, 0)))
