"""Gives each value a place, and fuses what needs none. The result is a list of launches and op calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tegula.graph import layouts, loop_nests, primitives
from tegula.graph.fusion import MOST_OPERANDS, Fused, Steps
from tegula.graph.ir import VIEWS, Graph, Node
from tegula.graph.layouts import IOTA, Buffer, Order, View, typical
from tegula.graph.loop_nests import Launch
from tegula.quant import PackedSpec, PackedWeight
from tegula.runtime.arrays import element_strides
from tegula.runtime.sizes import Extent, Size

# A reduction with few results and at least so many terms for each is split, so that threads share it.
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

    def __str__(self) -> str:
        return f"{self.op}, then {self.arguments['epilogue']}" if "epilogue" in self.arguments else self.op


class Sort(NamedTuple):
    keys: View
    order: View

    def __str__(self) -> str:
        return "sort"


Task = Launch | OpCall | Sort


def argument_views(graph: Graph) -> list[View]:
    """Of the inputs, and then of the outputs that need arrays of their own."""
    fresh = graph.outputs[: len(graph.outputs) - len(graph.updated)]
    strides = [*(node.attrs["strides"] for node in graph.inputs), *graph.strides, *[None] * len(fresh)]
    return [
        layouts.strided(Buffer(node.dtype, argument=place), node.shape, strides[place])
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
        self._calls: dict[Any, tuple[View | None, ...]] = {}
        updates = list(zip(graph.outputs[len(fresh) :], updated, strict=True))
        for number, (node, view) in zip(graph.updated, updates, strict=True):
            self._update_in_place(graph.inputs[number], node, view)
        shared = self._shared()
        for node in self._users:
            if node not in self._values and node.kind != "packed":
                self._values[node] = self._lower(node)
                if node in shared and (not self._values[node].is_cheap or self._places.get(node)):
                    self._stored(node)
        for node, view in zip(graph.outputs, fresh, strict=False):
            self._write(view, self._values[node])
        # No input changes before every new value is known.
        for node, view in updates:
            if self._values[node].view != view:
                self._values[node] = Fused.of(self._copy(node, layouts.temporary(node.shape, node.dtype)))
        for node, view in updates:
            self._write(view, self._values[node])

    def _update_in_place(self, old: Node, new: Node, view: View) -> None:
        """A cache that only a scatter or an overlay reads is changed where it lies."""
        node, place = new, view
        while place is not None and node.kind in ("reshape", "permute"):
            node, place = node.inputs[0], layouts.undone(node, place)  # type: ignore[assignment]
        if place is None or node.kind not in ("scatter", "pad"):
            return
        source, chain = node.inputs[node.kind == "pad"], [node]
        while source.kind in ("reshape", "permute"):
            source, chain = source.inputs[0], [source, *chain]
        if source is not old or any(
            self._users[a] != [b] for a, b in zip([old, *chain], chain, strict=False)
        ):
            return
        value: Fused | None = Fused.of(view)
        for step in chain[:-1]:
            value = value and value.viewed(_changer(step), step.shape)
        if value and value.view == place and node.inputs.count(node.inputs[node.kind == "pad"]) == 1:
            self._places[node] = place

    def _shared(self) -> set[Node]:
        """The nodes that more than one kernel reads."""
        kernel_of: dict[Node | None, Node | None] = {}
        shared = set()
        for node, users in reversed(self._users.items()):
            kernels = {
                kernel_of[user] if user and user.kind == "map" and user.shape == node.shape else user
                for user in users
            }
            if len(kernels) > 1 or (None in users and len(users) > 1):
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
        if primitives.packed_spec(node):
            return layouts.strided(Buffer(node.dtype, constant=value), node.shape)
        value = value.copy() if min(value.strides, default=0) < 0 else value
        return layouts.strided(Buffer(node.dtype, constant=value), node.shape, element_strides(value))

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
        size, terms = value.shape[first], math.prod(typical(value.shape[axis]) for axis in axes)
        is_long = terms >= _LONG_REDUCTION and math.prod(map(typical, node.shape)) < _PARTS
        if is_long and isinstance(size, int) and (parts := math.gcd(size, _PARTS)) > 1:
            shape = (*value.shape[:first], parts, size // parts, *value.shape[first + 1 :])
            split = value.viewed(lambda view: view.reshape(shape), shape)
            assert split is not None
            partial = layouts.temporary((*node.shape[:first], parts, *node.shape[first:]), node.dtype)
            serial = [axis + (axis >= first) for axis in axes]
            self._launch("reduce", partial, split, serial=serial, combiner=combiner)
            merged = partial.reshape(primitives.replaced(node.shape, first, parts))
            assert merged is not None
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
        (x, filler), target = node.inputs, self._home(node, self._values[node.inputs[0]].order)
        fill, inside = self._values[filler], _parts(node, target)[0]
        if not _has_margins(node):
            self._write(target, fill)
        else:
            for margin in _margins(node, target):
                self._write(margin, fill._replace(shape=margin.shape))
        self._copy(x, inside)
        return target

    def _scatter(self, node: Node) -> View:
        x, updates, *indices = node.inputs
        target = self._copy(x, self._home(node, self._values[x].order))
        if sum(len(self._values[each].arrays) for each in node.inputs[1:]) > len(indices) + 2:
            for each in node.inputs[1:]:
                self._stored(each)
        picking, values = target.picking(len(indices)), [self._values[each] for each in node.inputs[1:]]
        serial = [axis for axis, size in enumerate(picking.shape) if size != updates.shape[axis]]
        if 0 not in updates.shape:
            self._launch("scatter", picking, *values, serial=serial, combiner=node.attrs["function"])
        return target

    def _argsort(self, node: Node) -> View:
        order = tuple(range(node.ndim))
        keys = self._stored(node.inputs[0], order, lambda view: view.is_dense_in(order))
        target, rows = layouts.temporary(node.shape, node.dtype), (math.prod(node.shape[:-1]), node.shape[-1])
        if 0 not in node.shape:
            self.tasks.append(Sort(*(view.with_axes(rows, (rows[1], 1)) for view in (keys, target))))
        return target

    def _call(self, node: Node) -> View:
        key = node.name, node.inputs, repr(node.attrs["settings"]), node.attrs["settings"].get("epilogue")
        if key not in self._calls:
            inputs = [
                self._argument(node, *pair) for pair in zip(node.attrs["roles"], node.inputs, strict=True)
            ]
            self._calls[key] = tuple(
                self._output(node)
                if number == node.attrs["output"]
                else (None if spec is None else layouts.temporary(spec.shape, spec.dtype))
                for number, spec in enumerate(primitives.outputs_of(node.attrs, node.inputs))
            )
            self.tasks.append(
                OpCall(node.name, primitives.arguments_of(node.attrs, inputs), self._calls[key])
            )
        view: View | None = self._calls[key][node.attrs["output"]]
        assert view is not None
        return view

    def _argument(self, call: Node, role: str, x: Node) -> Any:
        if x.kind == "packed":
            return PackedView(self._stored(x.inputs[0]), x.attrs["spec"], x.attrs["opener"])
        order = layouts.order_for(call, role, x.ndim)
        return (
            self._stored(x)
            if order is None
            else self._stored(x, order, lambda v: layouts.suits(call, v, order))
        )

    def _output(self, call: Node) -> View:
        order = layouts.order_for(call, None, call.ndim, self._wishes.get(call))
        place = self._place(call, order)
        if place and (order is None or layouts.suits(call, place, order)):
            return place
        return layouts.temporary(call.shape, call.dtype, order)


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
