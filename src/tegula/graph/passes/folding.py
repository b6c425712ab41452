"""Computes beforehand what depends on constants alone."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from tegula.compiler.semantics import Array
from tegula.dispatch import registry
from tegula.graph import evaluator, functions, primitives
from tegula.graph.elementwise import kind_of
from tegula.graph.ir import VIEWS, Graph, Node
from tegula.graph.layouts import typical
from tegula.graph.rewriting import rewrite, variables_in
from tegula.ops.convolution.contract import LARGEST_SETTING, margins
from tegula.quant import PackedWeight
from tegula.quant.weight import allocator

# A result may outgrow its operands up to so many elements. Past that it is cheaper to compute than to read.
_MOST_NEW_ELEMENTS = 1 << 16


def array_in(node: Node) -> Array | None:
    """The node's value, if that is known and plain."""
    if node.kind in ("scalar", "iota") and not variables_in(node):
        return np.asarray(evaluator.value_of(node, [], {}))
    if node.kind in VIEWS and not variables_in(node) and (source := array_in(node.inputs[0])) is not None:
        is_small = node.kind != "reshape" or source.flags.c_contiguous or source.size <= _MOST_NEW_ELEMENTS
        return np.asarray(evaluator.value_of(node, [source], {})) if is_small else None
    value = node.attrs["value"] if node.kind == "constant" else None
    return value if isinstance(value, np.ndarray) else None


def _count(node: Node) -> int:
    return math.prod(map(typical, node.shape))


def _has_pure_reference(call: Node) -> bool:
    """A reference takes ids and lengths on trust, so an op that checks them is left to the run."""
    definition = registry.definition_of(call.name)
    return definition.reference is not None and not (definition.mutates or definition.check_values)


def fold_constants(graph: Graph) -> Graph:
    def fold(node: Node, old: Node) -> Node | None:
        if node.kind == "broadcast":  # A map of broadcasts is remade as the broadcast of a new map.
            core = fold(node.inputs[0], old) if old.kind == "map" else None
            return core and primitives.broadcast(core, node.shape)
        arrays: list[Any] = [array_in(x) for x in node.inputs]
        if not arrays or any(x is None for x in arrays) or variables_in(node) or node.kind == "window":
            return None
        if node.kind == "packed":
            return primitives.constant(evaluator.value_of(node, arrays, {}))
        cores = [primitives.unbroadcast(x) for x in node.inputs]
        # Views of an iota and of a broadcast need no memory as they are.
        if node.kind in VIEWS and (cores[0].kind != "constant" or cores[0] is not node.inputs[0]):
            return None
        read = sum(_count(x) for x in cores if x.kind == "constant")
        if max(map(_count, (node, *node.inputs))) > read + _MOST_NEW_ELEMENTS:
            return None
        # An op's reference is right under any policy that a later call may have.
        if node.kind == "call" and not _has_pure_reference(node):
            return None
        try:
            value = evaluator.value_of(node, arrays, {})
        except (IndexError, ZeroDivisionError):
            return None  # The error belongs to the run.
        if node.kind not in VIEWS and value.size and value.tobytes() == value.flat[0].tobytes() * value.size:
            return primitives.broadcast(primitives.constant(np.asarray(value.flat[0])), node.shape)
        return primitives.constant(value)

    return rewrite(graph, fold)


def _owner(array: Any) -> int:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array)


def own_constants(graph: Graph, borrowed: Iterable[Array]) -> Graph:
    """Copies what still lies in these arrays. Done last, it spares the weights that packing has copied."""
    owners = set(map(_owner, borrowed))

    def owned(array: Array) -> Array:
        if _owner(array) not in owners:
            return array
        copy = allocator.get()(array.shape, array.dtype)
        copy[...] = array
        return copy

    def copied(value: Any) -> Any:
        if not isinstance(value, PackedWeight):
            return owned(value) if isinstance(value, np.ndarray) else value
        fields, kept = [x if x is None else owned(x) for x in value.fields], value.remainder.items()
        return PackedWeight(value.spec, fields, {name: owned(x) for name, x in kept})

    values = {id(x.attrs["value"]): x.attrs["value"] for x in graph.nodes() if x.kind == "constant"}
    copies = {key: primitives.constant(copied(value)) for key, value in values.items()}
    return rewrite(graph, lambda _, old: copies[id(old.attrs["value"])] if old.kind == "constant" else None)


def fold_paddings(graph: Graph) -> Graph:
    """A convolution pads by itself. It may skip the zeros, so its filters must be known to be finite."""

    def fold(node: Node, old: Node) -> Node | None:
        if node.name != "conv2d":
            return None
        arguments = primitives.arguments_of(node.attrs, node.inputs)
        x, weight = arguments["x"], array_in(arguments["weight"])
        pad = x.inputs[0] if x.kind == "reshape" else x
        if pad.kind != "pad" or primitives.number_in(pad.inputs[1]) != 0 or set(pad.attrs["steps"]) != {1}:
            return None
        inside, starts = pad.inputs[0], pad.attrs["starts"]
        if x is not pad:  # A signal, as an image of one line.
            if x.shape != (*pad.shape[:-1], 1, pad.shape[-1]):
                return None
            inside, starts = functions.unsqueeze(inside, -2), (*starts[:-1], 0, starts[-1])
        ends = [x.shape[axis] - inside.shape[axis] - starts[axis] for axis in (-2, -1)]
        added = (*starts[-2:], *ends)
        fits = inside.shape[:-2] == x.shape[:-2] and 0 not in inside.shape
        if not fits or variables_in(added) or weight is None or not np.isfinite(weight).all():
            return None
        own = margins(weight.shape[2:], arguments.get("padding", 0), arguments.get("dilation", 1))
        padding = tuple(map(operator.add, own, added))
        if max(padding) > LARGEST_SETTING:
            return None
        return primitives.op("conv2d", **arguments | {"x": inside, "padding": padding})

    return rewrite(graph, fold)


def fold_batch_norms(graph: Graph) -> Graph:
    """Moves a scale and a shift for each channel into the filters and the bias before them."""
    users = graph.users()

    def fold(node: Node, old: Node) -> Node | None:
        if node.kind != "map" or node.name not in ("mul", "add") or kind_of(node.dtype) != "f":
            return None
        for side in (0, 1):
            conv, factor, before = node.inputs[side], array_in(node.inputs[1 - side]), old.inputs[side]
            if factor is None or len(users[before]) > 1 or conv.shape != node.shape:
                continue
            if conv.kind == "reshape" and conv.inputs[0].shape == (*conv.shape[:-1], 1, *conv.shape[-1:]):
                # A signal, as an image of one line.
                if before.kind == "reshape" and len(users[before.inputs[0]]) > 1:
                    continue
                conv, factor = conv.inputs[0], np.atleast_1d(factor)[..., None, :]
            if conv.name == "conv2d" and (folded := _with_factor(conv, node.name, factor)):
                return primitives.reshape(folded, node.shape)
        return None

    return rewrite(graph, fold)


def _with_factor(conv: Node, operation: str, factor: Array) -> Node | None:
    arguments, channels = primitives.arguments_of(conv.attrs, conv.inputs), conv.shape[-3]
    weight = array_in(arguments["weight"])
    bias = array_in(arguments["bias"]) if "bias" in arguments else np.zeros(1, conv.dtype)
    is_per_channel = factor.size == 1 or factor.shape[-3:] == (factor.size, 1, 1)
    if weight is None or bias is None or "epilogue" in arguments:
        return None
    if not is_per_channel or not np.isfinite(factor).all():
        return None
    vector = np.broadcast_to(factor.reshape(-1), (channels,))  # type: ignore[arg-type]
    if operation == "add":
        return primitives.op("conv2d", **arguments | {"bias": primitives.constant(bias + vector)})
    with np.errstate(all="ignore"):
        scaled = weight * vector[:, None, None, None]
    # A filter that became zero or infinite would change what an infinite pixel gives.
    if not np.isfinite(scaled).all() or np.count_nonzero(scaled) != np.count_nonzero(weight):
        return None
    folded = {"weight": primitives.constant(scaled), "bias": primitives.constant(bias * vector)}
    return primitives.op("conv2d", **arguments | folded)
