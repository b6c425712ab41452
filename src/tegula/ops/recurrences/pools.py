"""Recurrences over a packed batch, whose states lie in a pool with a slot for each sequence.

Their kernels take one step after another, in one order of operations, and a slot holds the state as the
kernel does. So a result's bits do not depend on how its sequence is cut into calls.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Cost, Op, Problem, Sampler
from tegula.dispatch.formulas import in_float64
from tegula.ops import contracts, loading, packing, tile_kernel
from tegula.ops.contracts import INTEGERS
from tegula.ops.views import temporary
from tegula.runtime.arrays import Spec

Scan = Callable[..., tuple[Array, Array]]


def problem(
    sizes: dict[str, int], y: Spec, shape: tuple[int, ...], states: Any, starts: Any, slots: Any, sources: Any
) -> Problem:
    """`shape` is that of one state."""
    kinds, count = ["float64" if y.dtype == np.float64 else "float32"], packing.sequences(starts)
    contracts.shaped(
        "states", states, kinds, (contracts.array("states", states, kinds, min_rank=1).shape[0], *shape)
    )
    contracts.shaped("slots", slots, INTEGERS, (count,))
    if sources is not None:
        contracts.shaped("sources", sources, INTEGERS, (count,))
    return Problem({"B": count, **sizes}, {"y": Spec(y.shape, y.dtype)})


def reference(
    scan: Scan, y: Array, states: Array, starts: Array, slots: Array, sources: Array | None
) -> tuple[Array, Array]:
    """`scan` takes one sequence's rows and its state, and gives their results and the new state."""
    y, states = np.zeros(y.shape), in_float64(states)
    for rows, slot, source in zip(
        packing.spans(starts), slots, slots if sources is None else sources, strict=True
    ):
        with np.errstate(all="ignore"):
            y[rows], state = scan(rows, np.zeros(states.shape[1:]) if source < 0 else states[source])
        if slot >= 0:
            states[slot] = state
    return y, states


@ct.kernel
def _check(rule: str, indices: ct.Unspecialized[Any], rows: ct.Tile) -> None:
    """`writers` starts as anything. It names the sequence that writes a slot if that sequence agrees."""
    starts, slots, sources, writers = indices
    packing.insist_on_rising(rule, starts, rows)
    count = slots.shape[0]
    for sequence in range(count):
        for array in (slots, sources):
            packing.insist(-1 <= packing.unchecked(array, sequence) < writers.shape[0], rule)
        if packing.entry(slots, sequence) >= 0:
            ct.store(writers, packing.entry(slots, sequence), sequence)
    for sequence in range(count):
        for array in (slots, sources):
            slot = packing.entry(array, sequence)
            writer = ct.load(writers, slot, ()) if slot >= 0 else sequence
            packing.insist(
                writer == sequence or not 0 <= writer < count or packing.entry(slots, writer) != slot, rule
            )


def define(
    first: str, flops: Callable[[Mapping[str, int]], float], **options: Any
) -> Callable[[Callable[..., Problem]], Op]:
    """`first` names an argument that has the rows."""

    def cost(call: Call) -> Cost:
        pool = call.arguments["states"]
        return Cost(
            flops(call.sizes), call.nbytes + pool.nbytes * (2 * call.sizes["B"] / max(1, pool.shape[0]) - 1)
        )

    def decorate(contract: Callable[..., Problem]) -> Op:
        def check(*arguments: Any, **named: Any) -> None:
            given = dict(zip(op.roles, arguments, strict=False)) | named
            slots, sources = given["slots"], given.get("sources")
            writers = temporary(given["states"].shape[0], np.int32, like=slots)
            indices = given["starts"], slots, slots if sources is None else sources, writers
            rule = (
                "`starts` must rise from 0 to the number of rows, `slots` and `sources` must be -1 or in "
                "`states`, and a slot that one sequence writes no other may use"
            )
            packing.require(op.name, rule, _check, indices, given[first].shape[0])

        op = dispatch.define(cost=cost, check_values=check, mutates=("states",), outputs=("y",), **options)(
            contract
        )
        return op

    return decorate


def register(op: Op, **declarations: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    precision = tile_kernel.float32_rounding(invariant=True)
    return tile_kernel.register(op, "tile", efficiency=0.6, precision=precision, **declarations)


def sample(draw: Sampler, dtype: str, *shape: int) -> dict[str, Any]:
    """For 42 rows."""
    return {
        "states": draw.normal((6, *shape), "float64" if dtype == "float64" else "float32"),
        "starts": np.array([0, 1, 38, 38, 40, 42]),
        "slots": np.array([4, 3, 2, -1, 1], np.int32),
        "sources": np.array([4, -1, 5, 5, 1], np.int32),
    }


class Sequence(NamedTuple):
    """The one of this block, which is `ct.bid(0)`."""

    begin: Any
    end: Any
    slot: Any
    source: Any

    def rows(self, array: ct.Array | None) -> Any:
        """Of `[1, T, ...]`."""
        return None if array is None else array.slice(1, self.begin, self.end)

    def state(self, states: ct.Array, index: tuple[Any, ...], shape: tuple[int, int]) -> ct.Tile:
        """A tile of its last two axes."""
        if self.source < 0:
            return ct.zeros(shape, states.dtype)
        return loading.matrix(states, (self.source, *index), shape, (states.ndim - 2, states.ndim - 1))

    def keep(self, states: ct.Array, index: tuple[Any, ...], state: ct.Tile) -> None:
        if self.slot >= 0:
            ct.store(states, (self.slot, *index), state.reshape((1,) * (states.ndim - 2) + state.shape))


def own_sequence(indices: Any) -> Sequence:
    (starts, slots, sources), number = indices, ct.bid(0)
    slot = packing.entry(slots, number)
    source = slot if sources is None else packing.entry(sources, number)
    return Sequence(packing.entry(starts, number), packing.entry(starts, number + 1), slot, source)


def batched(*arrays: Array | None) -> tuple[Any, ...]:
    """As a batch of one, which is how the code that they share with the plain scans reads them."""
    return tuple(None if x is None else x[None] for x in arrays)
