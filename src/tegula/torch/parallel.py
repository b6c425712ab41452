"""Tensor parallelism: how each op's arguments may be sharded, and packed weights cut between ranks."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tegula import ops
from tegula.errors import ArgumentError, ArgumentTypeError
from tegula.quant import PackedWeight, pieces
from tegula.torch import library
from tegula.torch.packed import PackedTensor, is_packed

PARTIAL = "partial"
Way = tuple[Any, dict[str, Any]]
"""The sharded axis of the results, or PARTIAL, and that of each argument that is not replicated."""


def split(weight: Any, count: int, axis: int = 0) -> list[Any]:
    """Cuts a `PackedWeight` or a `PackedTensor` into `count` packed parts, by rows or by columns.

    Columns are cut between groups, so parts can differ in size by one group.
    """
    if is_packed(weight) and weight.ndim == 2:
        parts = split(weight.packed, count, 1 - axis if weight.transposed else axis)
        tensors = [PackedTensor(part, weight.dtype) for part in parts]
        return [tensor.t() for tensor in tensors] if weight.transposed else tensors
    if not isinstance(weight, PackedWeight) or len(weight.shape) != 2:
        raise ArgumentTypeError(f"expected a packed matrix, got {weight!r:.80}")
    if axis not in (0, 1):
        raise ArgumentError(f"`axis` must be 0 for rows or 1 for columns, got {axis!r}")
    step = pieces.column_step(weight) if axis else 1
    if not 1 <= count <= (groups := weight.shape[axis] // step):
        what = f"groups of {step} columns" if axis else "rows"
        raise ArgumentError(f"{groups} {what} cannot be split into {count} parts")
    ends = itertools.pairwise(-(-groups * part // count) * step for part in range(count + 1))
    return [
        pieces.take_columns(weight, *x) if axis else pieces.take_rows(weight, np.arange(*x)) for x in ends
    ]


def _linear(x: Any, weight: Any, bias: Any, activation: Any) -> Iterator[Way]:
    yield from ((axis, {"x": axis}) for axis in range(x.ndim - 1))
    yield x.ndim - 1, {"weight": 0, "bias": 0}
    if activation is None:
        yield PARTIAL, {"x": x.ndim - 1, "weight": 1, "bias": PARTIAL}


def _matmul(a: Any, b: Any) -> Iterator[Way]:
    if a.ndim >= 2 and b.ndim == 2:
        yield from ((axis, {"a": axis}) for axis in range(a.ndim - 1))
        yield a.ndim - 1, {"b": 1}
        yield PARTIAL, {"a": a.ndim - 1, "b": 0}


def _along(*roles: str, kept: int) -> Callable[..., Iterator[Way]]:
    """For ops that treat all but their last `kept` axes one element at a time."""
    return lambda first, *_: ((axis, dict.fromkeys(roles, axis)) for axis in range(first.ndim - kept))


def _attention(q: Any, k: Any, v: Any, mask: Any, *_: Any) -> Iterator[Way]:
    spread = (1,) * 4 if mask is None else (1,) * (4 - mask.ndim) + tuple(mask.shape)
    for axis, role in enumerate(("lengths", "alibi")):
        # Uneven shards would part queries from the keys that they share.
        if k.shape[axis] % q.mesh.size() == 0:
            own = {"mask": axis - 4 + mask.ndim} if spread[axis] > 1 else {}
            yield axis, dict.fromkeys(("grad", "q", "k", "v"), axis) | {role: 0} | own


_WAYS: dict[str, Callable[..., Iterator[Way]]] = {
    "add_rms_norm": _along("x", "residual", kept=1),
    "attention": _attention,
    "attention_backward": lambda grad, *arguments: _attention(*arguments),
    "gated": _along("gate", "up", kept=0),
    "gated_backward": _along("grad", "gate", "up", kept=0),
    "layer_norm": _along("x", kept=1),
    "linear": _linear,
    "matmul": _matmul,
    "rms_norm": _along("x", kept=1),
    "rope": lambda x, cos, *_: (
        (axis, {"x": axis}) for axis in range(x.ndim - 1) if ((1,) * x.ndim + cos.shape)[axis - x.ndim] == 1
    ),
    "softmax": _along("x", kept=1),
    "softmax_backward": _along("grad", "x", "y", kept=1),
}


def _strategies(name: str, *arguments: Any) -> list[Any]:
    """Every op can also run on gathered arguments."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    def placement(axis: Any) -> Any:
        return Replicate() if axis is None else Partial() if axis == PARTIAL else Shard(axis)

    op = getattr(ops, name)
    ways = library.with_defaults(op, _WAYS[name])(*arguments) if name in _WAYS else ()
    given = dict(zip(op.definition.signature.parameters, arguments, strict=False))
    count = len(getattr(torch.ops.tegula, name).default._schema.returns)
    absent = {"layer_norm_backward": ("x", "weight", "bias"), "rms_norm_backward": ("x", "weight")}
    present = [given.get(role) is not None for role in absent[name]] if name in absent else [True] * count
    return [
        (
            [placement(result) if is_present else None for is_present in present],
            [placement(axes.get(role)) if hasattr(x, "placements") else None for role, x in given.items()],
        )
        for result, axes in [(None, {}), *ways]
    ]


def _register() -> Any:
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
    from torch.distributed.tensor.experimental import register_sharding

    for name in ops.__all__:
        if not getattr(ops, name).definition.mutates:
            packet = getattr(torch.ops.tegula, name)
            for overload in (getattr(packet, each) for each in packet.overloads()):
                register_sharding(overload)(functools.partial(_strategies, name))
                # Otherwise a decision would be reused for a call that differs in a string or a float.
                DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[overload] = RuntimeSchemaInfo(0)
    return DTensor


SHARDED: type[Tensor] | None = _register() if torch.distributed.is_available() else None
