"""A Tegula plugin. It adds the op `squared_relu`, and takes over `gated` for ReLU on float32 matrices.

Install it with `pip install examples/plugin`, then try `tegula plugins`, `tegula verify squared_relu`
and `tegula explain gated gate=f32[4,512] up=f32[4,512] activation=relu`.
"""

import numpy as np

import tegula.tile as ct
from tegula import Spec, dispatch
from tegula.dispatch import Code, InvalidCall, Precision, Problem

_ONE_ROUNDING = Precision(max_relative=1e-7, bit_stable=True, invariant=True)


def _reference(x):
    return np.maximum(x.astype(np.float64), 0) ** 2


@dispatch.define(
    reference=_reference,
    cost={"flops": "2 * M * N", "bytes": "nbytes"},
    samples=lambda draw: [{"x": draw.floats(shape)} for shape in [(3, 77), (2, 3000)]],
    batched=["x"],
)
def squared_relu(x):
    """`max(x, 0) ** 2` of a float32 matrix."""
    if not isinstance(x, Spec) or x.dtype != np.float32:
        raise InvalidCall(Code.DTYPE, f"`x` must be a float32 array, got {x}")
    if x.ndim != 2:
        raise InvalidCall(Code.DIMENSIONS, f"`x` must have 2 axes, got the shape {x.shape}")
    return Problem({"M": x.shape[0], "N": x.shape[1]}, {"y": Spec(x.shape, x.dtype)})


@ct.kernel
def _relu_times(out: ct.Partition, gate, up):
    opened = ct.maximum(ct.load(gate, out.index, out.tile_shape), 0.0)
    out.store(opened * ct.load(up, out.index, out.tile_shape))


@dispatch.register(
    squared_relu,
    name="example",
    solution="example_plugin",
    cost={"flops": "2 * M * N", "bytes": "nbytes", "efficiency": 0.8},
    precision=_ONE_ROUNDING,
    configs=lambda call: [{"width": 2048}, {"width": 256}],
    capturable=True,
)
def _squared_relu(x, *, out, width):
    _relu_times(ct.partition(out, (1, width)), x, x)


def _only_relu_on_matrices(call):
    if (activation := call.arguments["activation"]) != "relu":
        return Code.ARGUMENT, f"the activation is {activation}, but it computes only relu"
    if (rank := call.tensors["gate"].ndim) != 2:
        return Code.DIMENSIONS, f"`gate` has {rank} axes, but it takes 2"
    return None


# A kernel is in the plugin band unless it says otherwise, so it wins every call that it accepts.
@dispatch.register(
    "gated",
    name="example",
    solution="example_plugin",
    dtypes={"gate": ["float32"]},
    accepts=_only_relu_on_matrices,
    cost={"flops": "2 * N", "bytes": "nbytes", "efficiency": 0.8},
    precision=_ONE_ROUNDING,
    capturable=True,
)
def _gated(gate, up, *, activation, out):
    _relu_times(ct.partition(out, (1, 2048)), gate, up)
