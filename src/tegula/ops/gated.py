"""The gated activation of a feed-forward block."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Cost, Problem, Sampler
from tegula.ops import activations, contracts, tile_kernel, views
from tegula.ops.contracts import FLOATS
from tegula.runtime.arrays import Spec

_WIDTH = 2048


def _reference(gate: Array, up: Array, *, activation: str = "silu") -> Array:
    return np.asarray(activations.reference(gate.astype(np.float64), activation) * up.astype(np.float64))


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for dtype in FLOATS:
        for activation, shape in zip(activations.NAMES, [(3, 77), (2, 3, 2100), (5,), (1, 256)], strict=True):
            yield {
                "gate": draw.floats(shape, dtype),
                "up": draw.normal(shape, dtype),
                "activation": activation,
            }
    both = draw.floats((4, 3, 66)).swapaxes(0, 1)
    yield {"gate": both[..., ::2], "up": both[..., 1::2]}


@dispatch.define(
    reference=_reference,
    cost=lambda call: Cost(20 * call.sizes["N"], call.nbytes),
    samples=_samples,
    in_place=("gate", "up"),
    batched=("gate", "up"),
)
def gated(gate: Any, up: Any, *, activation: str = "silu") -> Problem:
    """`activation(gate) * up`, where the activation is "relu", "silu", "gelu" or "gelu_tanh"."""
    gate = contracts.array("gate", gate, FLOATS)
    contracts.shaped("up", up, [gate.dtype.name], gate.shape)
    contracts.choice("activation", activation, activations.NAMES)
    return Problem({"N": gate.size}, {"y": Spec(gate.shape, gate.dtype)})


@ct.kernel
def _gated(out: ct.Partition, gate: ct.Array, up: ct.Array, activation: ct.Constant[str]) -> None:
    working = activations.working_dtype(out.dtype)
    opened = activations.activate(ct.load(gate, out.index, out.tile_shape).astype(working), activation)
    out.store((opened * ct.load(up, out.index, out.tile_shape).astype(working)).astype(out.dtype))


@tile_kernel.register(gated, "tile", efficiency=0.7, precision=tile_kernel.float32_rounding(invariant=True))
def _run(gate: Array, up: Array, *, activation: str = "silu", out: Array) -> None:
    rows, finish = views.output_with_rank(out)
    _gated(ct.partition(rows, (1, _WIDTH)), views.with_rank(gate), views.with_rank(up), activation)
    finish()
