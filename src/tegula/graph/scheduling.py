"""Gives each value a place, and fuses what needs none. The result is a list of launches and op calls."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tegula.dispatch import registry
from tegula.graph import layouts, loop_nests, primitives, sorting, updates
from tegula.graph.fusion import MOST_OPERANDS, Fused, Steps
from tegula.graph.ir import VIEWS, Graph, Node
from tegula.graph.layouts import IOTA, Allocation, Order, View, typical
from tegula.graph.loop_nests import NestLaunch
from tegula.quant import PackedSpec, PackedWeight
from tegula.runtime.arrays import element_strides
from tegula.runtime.sizes import Extent, Size

# A reduction of so many elements to few results is split, so that threads share it.
_LONG_REDUCTION, _PARTS = 1 << 16, 16


class PackedView(NamedTuple):
    memory: View
    spec: PackedSpec
    opener: Callable[[Any], PackedWeight]


class OpCall(NamedTuple):
    op: str
    arguments: dict[str, Any]
    """With a `View` for each array."""
    outputs: tuple[View | None, ...]
    """For `out=`, so without the arguments that it updates."""

    def __str__(self) -> str:
        return f"{self.op}, then {self.arguments['epilogue']}" if "epilogue" in self.arguments else self.op


class Sort(NamedTuple):
    keys: View
    order: View
    selects: bool

    def __str__(self) -> str:
        return "select" if self.selects else "sort"


Task = NestLaunch | OpCall | Sort


def views_in(item: Any) -> Iterator[View]:
    """Of a task."""
    if isinstance(item, View):
        yield item
    elif isinstance(item, tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from views_in(part)


def argument_views(graph: Graph) -> list[View]:
    """Of the inputs, and then of the outputs that need arrays of their own."""
    fresh = graph.outputs[: len(graph.outputs) - len(graph.updated)]
    strides = [*(node.attrs["strides"] for node in graph.inputs), *graph.strides, *[None] * len(fresh)]
    return [
        layouts.strided(
            Allocation(node.dtype, argument=place, spec=primitives.packed_spec(node)),
            node.shape,
            strides[place],
        )
        for place, node in enumerate((*graph.inputs, *fresh))
    ]


def schedule(graph: Graph, arguments: Sequence[View], on_gpu: bool) -> list[Task]:
    return _Scheduler(graph, arguments, on_gpu).tasks


class _Scheduler:
    def __init__(self, graph: Graph, arguments: Sequence[View], on_gpu: bool) -> None:
        self.tasks: list[Task] = []
        self._on_gpu, self._users = on_gpu, graph.users()
        fresh, updated = arguments[len(graph.inputs) :], [arguments[number] for number in graph.updated]
        self._wishes = layouts.wishes(graph, [*fresh, *updated])
        self._values = {node: Fused.of(view) for node, view in zip(graph.inputs, arguments, strict=False)}
        self._places: dict[Node, View | None] = dict(zip(graph.outputs, fresh, strict=False))
        self._siblings = collections.defaultdict[Any, dict[int, Node]](dict)
        """For each call of an op, the nodes of its outputs."""
        self._readers: dict[Allocation, list[Node]] = {}
        """For each input that is updated, the nodes whose values may still read it."""
        pairs = list(zip(graph.outputs[len(fresh) :], updated, strict=True))
        for number, (node, view) in zip(graph.updated, pairs, strict=True):
            self._places |= updates.versions(graph.inputs[number], node, view)
            self._readers[view.buffer] = [graph.inputs[number]]
        for node in self._users:
            if node.kind == "call":
                self._siblings[_call_key(node)].setdefault(node.attrs["output"], node)
        shared = self._shared()
        for node in self._users:
            if node not in self._values and node.kind != "packed":
                self._define(node, self._lower(node))
                if node in shared and (not self._values[node].is_cheap or self._places.get(node)):
                    self._stored(node)
        for node, view in zip(graph.outputs, fresh, strict=False):
            self._write(view, self._values[node])
        # No other input changes before every new value is known.
        for node, view in pairs:
            if self._values[node].view != view:
                self._set_aside(node)
        for node, view in pairs:
            self._write(view, self._values[node])

    def _define(self, node: Node, value: Fused) -> None:
        self._values[node] = value
        for buffer in {view.buffer for view in value.views} & self._readers.keys():
            self._readers[buffer].append(node)

    def _set_aside(self, node: Node) -> None:
        self._values[node] = Fused.of(self._copy(node, layouts.temporary(node.shape, node.dtype)))

    def _vacate(self, target: View, writer: Node) -> None:
        """Before an input is overwritten, whatever still needs its old contents is stored elsewhere."""
        source = updates.predecessor(writer)
        same = self._siblings[_call_key(writer)].values() if writer.kind == "call" else [writer]
        readers = self._readers.get(target.buffer, [])
        for node in dict.fromkeys(readers):
            value = self._values[node]
            is_in_place = node is source and value.view == target and writer.inputs.count(node) == 1
            waiting = [
                x for x in self._users[node] if x not in self._values and not (is_in_place and x in same)
            ]
            if waiting and any(view.buffer is target.buffer for view in value.views):
                self._set_aside(node)
        readers.clear()

    def _start_from(self, source: Node, writer: Node, order: Order | None) -> View:
        """The place of a node that changes a part of `source`, with the contents of that."""
        target = self._home(writer, order)
        is_there = self._values[source].view == target
        self._vacate(target, writer)
        return target if is_there else self._copy(source, target)

    def _shared(self) -> set[Node]:
        """The nodes that more than one kernel reads."""
        kernel_of: dict[Node | None, Node | None] = {}
        shared = set()
        for node, users in reversed(self._users.items()):
            kernels = {
                kernel_of[user] if user and user.kind == "map" and user.shape == node.shape else user
                for user in users
            }
            if (len(kernels) > 1 and not _is_split(node, users)) or (None in users and len(users) > 1):
                shared.add(node)
            is_absorbed = node not in shared and all(user and user.kind == "map" for user in users)
            kernel_of[node] = kernels.pop() if is_absorbed and kernels else node
        return shared

    def _place(self, node: Node, order: Order | None = None) -> View | None:
        """Where a user needs the node to lie anyway."""
        if node not in self._places:
            user, *others = self._users[node]
            place = None
            if user is not None and not others and user.inputs.count(node) == 1:
                if user.kind in ("concat", "pad") and (user.kind == "concat" or node is user.inputs[0]):
                    if user.kind == "concat" or _has_margins(user):
                        place = _parts(user, self._home(user, order))[user.inputs.index(node)]
                elif user.kind == "scatter" and node is user.inputs[0]:
                    place = self._home(user, order)
                elif user.kind in ("reshape", "permute") and (outer := self._place(user)):
                    place = layouts.undone(user, outer)
            self._places[node] = place
        return self._places[node]

    def _home(self, node: Node, order: Order | None = None) -> View:
        order = self._wishes.get(node, order)
        place = self._place(node, order) or layouts.temporary(node.shape, node.dtype, order)
        self._places[node] = place
        return place

    def _launch(self, kernel: str, target: View, *values: Fused, **options: Any) -> View:
        if 0 not in target.shape:
            self.tasks.append(loop_nests.plan(kernel, target, values, self._on_gpu, **options))
        return target

    def _write(self, target: View, value: Fused) -> None:
        if value.view != target:
            self._launch("map", target, value)

    def _copy(self, node: Node, target: View) -> View:
        self._write(target, self._values[node])
        return target

    def _stored(self, node: Node, order: Order | None = None, fits: Callable[[View], bool] = bool) -> View:
        """A view of the node in memory. If it does not fit, a copy in `order`."""
        value = self._values[node]
        if value.view is None:
            if order is None and not self._place(node) and (core := value.unbroadcast()).shape != node.shape:
                stored = self._launch("map", layouts.temporary(core.shape, node.dtype, core.order), core)
                self._values[node] = Fused.of(stored.broadcast(node.shape))
            elif order is None or ((place := self._place(node)) and fits(place)):
                self._values[node] = Fused.of(self._copy(node, self._home(node, value.order)))
        if (view := self._values[node].view) and fits(view):
            return view
        view = self._copy(node, layouts.temporary(node.shape, node.dtype, order))
        self._values[node] = Fused.of(view)
        return view

    def _lower(self, node: Node) -> Fused:
        if node.kind in VIEWS:
            return self._view(node)
        result: Fused | View = getattr(self, f"_{node.kind}")(node)
        return Fused.of(result) if isinstance(result, View) else result

    def _constant(self, node: Node) -> View:
        value = node.attrs["value"]
        if spec := primitives.packed_spec(node):
            return layouts.strided(Allocation(node.dtype, constant=value, spec=spec), node.shape)
        value = value.copy() if min(value.strides, default=0) < 0 else value
        return layouts.strided(Allocation(node.dtype, constant=value), node.shape, element_strides(value))

    def _scalar(self, node: Node) -> Fused | View:
        value = node.attrs["value"]
        return View(IOTA, value, (), ()) if isinstance(value, Size) else Fused.constant(value, node.dtype)

    def _iota(self, node: Node) -> View:
        return layouts.strided(IOTA, node.shape)

    def _view(self, node: Node) -> Fused:
        source, change = node.inputs[0], _changer(node)
        if node.kind in ("broadcast", "window"):
            self._spread(source, node)
        found = self._values[source].viewed(change, node.shape)
        if found is None:
            # The copy is made in the old shape, straight into the place that the new one needs.
            view = self._place(source) or layouts.temporary(source.shape, source.dtype)
            if change(view) is None:
                view = layouts.temporary(source.shape, source.dtype)
            found = Fused.of(self._copy(source, view)).viewed(change, node.shape)
        assert found is not None
        return found

    def _spread(self, node: Node, user: Node) -> Fused:
        """What is read many times over is stored first, unless it is cheap."""
        is_repeated = math.prod(map(typical, user.shape)) > math.prod(map(typical, node.shape))
        if is_repeated and not self._values[node].is_cheap:
            self._stored(node)
        return self._values[node]

    def _joined(self, node: Node, inputs: Sequence[Node], finish: Callable[[Steps, list[int]], int]) -> Fused:
        while True:
            steps = Steps()
            numbers = [steps.include(self._spread(x, node), node.shape) for x in inputs]
            fused = steps.fused(finish(steps, numbers), node.shape)
            largest = max(inputs, key=lambda x: (len(self._values[x].arrays), len(self._values[x].steps)))
            if not fused.is_too_large or len(self._values[largest].steps) == 1:
                return fused
            self._stored(largest)

    def _map(self, node: Node) -> Fused | View:
        fused = self._joined(node, node.inputs, lambda steps, own: steps.add(node.name, own, node.dtype.name))
        # In a reduction's padding a divisor would be zero.
        if node.name in ("floordiv", "mod") and not primitives.number_in(node.inputs[1]):
            return self._launch("map", self._home(node, fused.order), fused)
        return fused

    def _gather(self, node: Node) -> Fused:
        source, *indices = node.inputs
        value = self._spread(source, node)
        # A formula is computed only where it is picked from, if it reads nothing but arrays.
        is_plain = len(value.arrays) == len(value.views) > 0 and not any(view.picked for view in value.views)
        if not is_plain or len(value.arrays) + len(indices) > MOST_OPERANDS:
            value = Fused.of(self._stored(source))
        return self._joined(node, indices, lambda steps, picks: steps.include(value, node.shape, picks))

    def _reduce(self, node: Node) -> View:
        value, axes, combiner = self._values[node.inputs[0]], node.attrs["axes"], node.attrs["function"]
        target, first = self._home(node, value.order), next(a for a in value.order or axes if a in axes)
        size, inner = value.shape[first], [a for a in value.order or axes if value.shape[a] != 1][-1:]
        # Results that are neighbours in memory share a block.
        blocks = math.prod(map(typical, node.shape)) // (1 if set(inner) <= set(axes) else _PARTS)
        is_long = math.prod(map(typical, value.shape)) >= _LONG_REDUCTION and blocks < _PARTS
        if is_long and isinstance(size, int) and (parts := math.gcd(size, _PARTS)) > 1:
            shape = (*value.shape[:first], parts, size // parts, *value.shape[first + 1 :])
            split = value.viewed(lambda view: view.reshape(shape), shape)
            assert split is not None
            merged = layouts.temporary(primitives.replaced(node.shape, first, parts), node.dtype, value.order)
            partial = merged.reshape((*node.shape[:first], parts, *node.shape[first:]))
            assert partial is not None
            serial = [axis + (axis >= first) for axis in axes]
            self._launch("reduce", partial, split, serial=serial, combiner=combiner)
            value, axes = Fused.of(merged), (first,)
        return self._launch("reduce", target, value, serial=axes, combiner=combiner)

    def _scan(self, node: Node) -> View:
        value, options = self._values[node.inputs[0]], {"combiner": node.attrs["function"]}
        return self._launch(
            "scan", self._home(node, value.order), value, serial=[node.attrs["axis"]], **options
        )

    def _concat(self, node: Node) -> View:
        target = self._home(node, self._values[node.inputs[0]].order)
        for part, place in zip(node.inputs, _parts(node, target), strict=True):
            self._copy(part, place)
        return target

    def _pad(self, node: Node) -> View:
        (x, filler), order = node.inputs, self._values[node.inputs[0]].order
        if _has_margins(node):
            for margin in _margins(node, target := self._home(node, order)):
                self._write(margin, self._values[filler]._replace(shape=margin.shape))
        else:
            target = self._start_from(filler, node, order)
        self._copy(x, _parts(node, target)[0])
        return target

    def _scatter(self, node: Node) -> View:
        x, news, *indices = node.inputs
        target = self._start_from(x, node, self._values[x].order)
        if sum(len(self._values[each].arrays) for each in node.inputs[1:]) > len(indices) + 2:
            for each in node.inputs[1:]:
                self._stored(each)
        picking, values = target.picking(len(indices)), [self._values[each] for each in node.inputs[1:]]
        serial = [axis for axis, size in enumerate(picking.shape) if size != news.shape[axis]]
        if 0 not in news.shape:
            self._launch("scatter", picking, *values, serial=serial, combiner=node.attrs["function"])
        return target

    def _argsort(self, node: Node) -> View:
        order = tuple(range(node.ndim))
        keys = self._stored(node.inputs[0], order, lambda view: view.is_dense_in(order))
        selects = sorting.selects(node.shape[-1], self._on_gpu)
        target = layouts.temporary(node.shape if selects else keys.shape, node.dtype)
        rows = math.prod(node.shape[:-1])
        if 0 not in node.shape:
            flat = [view.with_axes((rows, view.shape[-1]), (view.shape[-1], 1)) for view in (keys, target)]
            self.tasks.append(Sort(flat[0], flat[1], selects))
        return target.slice(node.ndim - 1, 0, node.shape[-1])

    def _call(self, node: Node) -> View:
        """The first of a call's nodes makes the call, and gives the others their values."""
        siblings, mutated = self._siblings[_call_key(node)], registry.definition_of(node.name).mutates
        if (first := siblings[node.attrs["output"]]) in self._values:
            return self._stored(first)
        roles, views = node.attrs["roles"], dict[str, View | None]()
        specs = primitives.outputs_of(node.attrs, node.inputs)
        for number, (name, spec) in enumerate(specs.items()):
            source = node.inputs[roles.index(name)] if name in mutated and spec is not None else None
            if spec is None:
                views[name] = None
            elif number not in siblings:
                spare = layouts.temporary(spec.shape, spec.dtype)
                views[name] = self._copy(source, spare) if source else spare
            elif source:
                views[name] = self._start_from(source, siblings[number], self._values[source].order)
            else:
                views[name] = target = self._output(siblings[number])
                self._vacate(target, siblings[number])
        inputs = [
            views[role] if role in mutated else self._argument(node, role, x)
            for role, x in zip(roles, node.inputs, strict=True)
        ]
        outputs = tuple(view for name, view in views.items() if name not in mutated)
        self.tasks.append(OpCall(node.name, primitives.arguments_of(node.attrs, inputs), outputs))
        for number, sibling in siblings.items():
            self._define(sibling, Fused.of(list(views.values())[number]))  # type: ignore[arg-type]
        return self._stored(first)

    def _argument(self, call: Node, role: str, x: Node) -> Any:
        if x.kind == "packed":
            return PackedView(self._stored(x.inputs[0]), x.attrs["spec"], x.attrs["opener"])
        order, view = layouts.order_for(call, role, x.ndim), self._values[x].view
        # A cache is large, and lies as its ops want it.
        if order is None or (view and view.buffer in self._readers):
            return self._stored(x)
        return self._stored(x, order, lambda view: layouts.suits(call, view, order, is_read=True))

    def _output(self, call: Node) -> View:
        order = layouts.order_for(call, None, call.ndim, self._wishes.get(call))
        place = self._place(call, order)
        if place and (order is None or place.buffer in self._readers or layouts.suits(call, place, order)):
            return place
        return layouts.temporary(call.shape, call.dtype, order)


def _is_split(node: Node, users: Sequence[Node | None]) -> bool:
    """Whether its users are slices that together read no more than it holds."""
    read = sum(math.prod(map(typical, x.shape)) if x and x.kind == "slice" else math.inf for x in users)
    return read <= math.prod(map(typical, node.shape))


def _call_key(node: Node) -> Any:
    return node.name, node.inputs, repr(node.attrs["settings"]), node.attrs["settings"].get("epilogue")


def _changer(node: Node) -> Callable[[View], View | None]:
    return lambda view: getattr(view, node.kind)(**node.attrs)


def _parts(node: Node, whole: View) -> list[View]:
    """Where the parts of a concatenation lie in it, or the inside of a padding."""
    if node.kind == "pad":
        for axis, count in enumerate(node.inputs[0].shape):
            whole = whole.slice(axis, node.attrs["starts"][axis], count, node.attrs["steps"][axis])
        return [whole]
    parts, axis = [], node.attrs["axis"]
    start: Extent = 0
    for part in node.inputs:
        parts.append(whole.slice(axis, start, part.shape[axis]))
        start += part.shape[axis]
    return parts


def _has_margins(pad: Node) -> bool:
    """Whether a padding is one number around a solid block, so that it can be written after its inside."""
    return primitives.number_in(pad.inputs[1]) is not None and set(pad.attrs["steps"]) == {1}


def _margins(pad: Node, whole: View) -> Iterator[View]:
    for axis, (start, count) in enumerate(zip(pad.attrs["starts"], pad.inputs[0].shape, strict=True)):
        yield whole.slice(axis, 0, start)
        yield whole.slice(axis, start + count, pad.shape[axis] - start - count)
        whole = whole.slice(axis, start, count)
