"""Makes an interpolation pick its columns first, so that most of its work reads whole rows."""

from __future__ import annotations

from tegula.graph import functions as f
from tegula.graph import primitives as p
from tegula.graph.ir import Graph, Node
from tegula.graph.layouts import typical
from tegula.graph.rewriting import rewrite


def split_gathers(graph: Graph) -> Graph:
    """A lone gather is left whole, since its second step would only copy."""
    users = graph.users()

    def rule(node: Node, old: Node) -> Node | None:
        return _split(node) if node.kind == old.kind == "gather" and len(users[old.inputs[0]]) > 1 else None

    return rewrite(graph, rule)


def _split(node: Node) -> Node | None:
    """Where the first index alone varies along an axis of the result, and repeats what it picks."""
    source, first, *others = map(p.unbroadcast, node.inputs)
    lead, source = node.inputs[0].shape[: 1 + len(others)], f.with_rank(source, node.inputs[0].ndim)
    axes = [axis - first.ndim for axis, size in enumerate(first.shape) if size != 1]
    if not others or len(axes) != 1 or source.shape[: len(lead)] != lead:
        return None
    (axis,), count = axes, node.shape[axes[0]]
    if typical(count) <= typical(lead[0]) or any(
        f.with_rank(x, source.ndim).shape[axis] != 1 for x in (source, *others)
    ):
        return None
    rows = f.squeeze(f.swap_axes(source, 0, axis), [0])
    narrow = p.gather(
        p.broadcast(rows, (*lead[1:], *p.replaced(node.shape, node.ndim + axis, lead[0]))), *others
    )
    return f.take(_split(narrow) or narrow, p.reshape(first, (count,)), axis)
