"""Moves the elementwise work that follows a product or a convolution into that kernel."""

from __future__ import annotations

import heapq
from typing import NamedTuple

from tegula.dispatch import registry
from tegula.graph import layouts, primitives
from tegula.graph.fusion import Steps
from tegula.graph.ir import Graph, Node
from tegula.graph.rewriting import rewrite

# With a packed weight's arrays, these keep a kernel within what a GPU can bind.
_MOST_OPERANDS = 3
_MOST_NODES = 48


class Tail(NamedTuple):
    """A call, and nodes after it that only the last of them shows to the rest of the graph."""

    call: Node
    views: dict[Node, tuple[Node, ...]]
    """For each node, the reshapes and permutations between the call and it."""


def fuse_epilogues(graph: Graph) -> Graph:
    users, taken = graph.users(), set[Node]()
    tails: dict[Node, Tail] = {}
    # Where two products meet, the later one takes the sum, since the other is ready by then.
    for node in reversed(users):
        if _takes_epilogue(node) and (tail := _tail_of(node, users, taken)):
            tails[list(tail.views)[-1]] = tail
            taken.update(tail.views)
    new: dict[Node, Node] = {}
    return rewrite(graph, lambda _, old: _fused(tails[old], new) if old in tails else None, new)


def _takes_epilogue(node: Node) -> bool:
    if node.kind != "call" or "epilogue" in node.attrs["settings"]:
        return False
    return "epilogue" in registry.definition_of(node.name).signature.parameters


def _is_outside(x: Node, views: dict[Node, tuple[Node, ...]]) -> bool:
    return x not in views and primitives.number_in(x) is None


def _tail_of(call: Node, users: dict[Node, list[Node | None]], taken: set[Node]) -> Tail | None:
    views: dict[Node, tuple[Node, ...]] = {}
    waiting, operands, best = [(call.serial, call)], set[Node](), 0
    while waiting and len(views) < _MOST_NODES:
        node = heapq.heappop(waiting)[1]
        paths = {views[x] for x in node.inputs if x in views} or {()}
        if node.kind == "map":
            operands.update(x for x in node.inputs if _is_outside(x, views))
            is_whole = all(x.shape == node.shape for x in node.inputs if x in views)
            fits = is_whole and len(paths) == 1
        else:
            fits = node is call or node.kind in ("reshape", "permute")
        if not fits or node in taken or len(operands) > _MOST_OPERANDS:
            break
        views[node] = (*paths.pop(), *([node] if node.kind in ("reshape", "permute") else []))
        if not waiting and node.kind == "map" and node.dtype == call.dtype:
            best = len(views)
        if None in users[node]:
            break
        for user in users[node]:
            if user and (user.serial, user) not in waiting:
                heapq.heappush(waiting, (user.serial, user))
    return Tail(call, dict(list(views.items())[:best])) if best else None


def _fused(tail: Tail, new: dict[Node, Node]) -> Node:
    call, steps = tail.call, Steps()
    # The product is rounded to its dtype first, as it would be in memory.
    wide = "float64" if call.dtype.name == "float64" else "float32"
    product = steps.read(call, wide)
    numbers = {call: product if wide == call.dtype.name else steps.add("cast", [product], call.dtype.name)}

    def number_of(x: Node, user: Node) -> int:
        if x in numbers:
            return numbers[x]
        if (number := primitives.number_in(x)) is not None:
            return steps.add("constant", (), x.dtype.name, number)
        operand = primitives.broadcast(new[x], user.shape)
        for view in reversed(tail.views[user]):
            if view.kind == "reshape":
                operand = primitives.reshape(operand, view.inputs[0].shape)
            else:
                operand = primitives.permute(operand, layouts.inverse(view.attrs["axes"]))
        return steps.read(known.setdefault((x, tail.views[user]), operand), x.dtype.name)

    known: dict[object, Node] = {}
    for node in list(tail.views)[1:]:
        inputs = [number_of(x, node) for x in node.inputs]
        numbers[node] = steps.add(node.name, inputs, node.dtype.name) if node.kind == "map" else inputs[0]
    arguments = primitives.arguments_of(call.attrs, [new[x] for x in call.inputs])
    result: Node = primitives.op(call.name, **arguments, epilogue=steps.formula, operands=steps.operands[1:])
    for view in list(tail.views.values())[-1]:
        result = primitives.build(view.kind, [result], view.attrs)
    return result
