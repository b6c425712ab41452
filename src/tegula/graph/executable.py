"""A scheduled graph on one device. Its tasks are recorded as a program, so that a run is one native call."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula.compiler.errors import KernelAssertionError
from tegula.dispatch import policies, profiling, running
from tegula.dispatch.op import op_named
from tegula.errors import ArgumentError
from tegula.graph import kernels, layouts, overwriting, scheduling, sorting
from tegula.graph.ir import Graph, GraphError
from tegula.graph.layouts import IOTA, Allocation, View
from tegula.graph.loop_nests import NestLaunch
from tegula.graph.progress import tracked
from tegula.graph.rewriting import variables_in
from tegula.graph.scheduling import OpCall, PackedView, Sort, Task, views_in
from tegula.lazy import cached_property
from tegula.ops import loop_nests, views
from tegula.ops.contracts import OutOfRangeError
from tegula.quant import PackedSpec, PackedWeight
from tegula.runtime import devices, placeholders, safety, sizes, symbolic
from tegula.runtime.arrays import Spec, is_array
from tegula.runtime.device_arrays import to_device, viewed
from tegula.runtime.tracing import Replayer

_KERNELS = {
    "map": loop_nests.map_,
    "reduce": kernels.reduce,
    "scan": kernels.scan,
    "scatter": kernels.scatter,
}


class Executable:
    """Takes the value of each variable, the inputs, and arrays for the outputs that update no input."""

    def __init__(
        self,
        graph: Graph,
        device: str = devices.HOST,
        variables: Sequence[str] | None = None,
        patience: int = 0,
    ) -> None:
        """`patience` is that of its `Replayer`."""
        self.graph, self.device = graph, device
        self.variables = (
            sorted(variables_in(*graph.nodes(), graph.strides)) if variables is None else variables
        )
        self.arguments = scheduling.argument_views(self.graph)
        self.tasks = scheduling.schedule(self.graph, self.arguments, devices.executor(device) != devices.HOST)
        if devices.executor(device) == devices.HOST:
            self.tasks = overwriting.in_place(self.tasks)
        last_uses = {view.buffer: number for number, task in enumerate(self.tasks) for view in views_in(task)}
        self._freed = collections.defaultdict[int, list[Allocation]](list)
        for buffer, number in last_uses.items():
            self._freed[number].append(buffer)
        self.constants = {b: to_device(b.constant, device) for b in last_uses if b.constant is not None}
        declared = [*map(sizes.variable, self.variables), *(view.shape for view in self.arguments)]
        packed = {len(self.variables) + n for n, view in enumerate(self.arguments) if view.buffer.spec}
        shapes = {place: shape for place, shape in enumerate(declared) if place not in packed}
        self.replayer = Replayer(self._run, shapes, patience=patience)  # type: ignore[arg-type]

    def __call__(self, *values: Any, tells_autograd: bool = True) -> None:
        """A caller that tells autograd of the writes itself can spare the search for them."""
        try:
            if profiling.active:
                self._run(*values)
            elif tells_autograd or not self.replayer.replay(values):
                self.replayer(*values)
        except KernelAssertionError as error:
            if loop_nests.BAD_INDEX not in str(error):
                raise
            raise OutOfRangeError(loop_nests.BAD_INDEX) from None

    @cached_property
    def weights(self) -> dict[Allocation, Any]:
        """The constants, and a stand-in for each input that is a packed weight."""
        rng, packed = np.random.default_rng(0), [x.buffer for x in self.arguments if x.buffer.spec]
        return self.constants | {b: to_device(b.spec.example(rng), self.device) for b in packed}

    def specs(self, variables: Mapping[str, int]) -> tuple[Any, ...]:
        """The arguments of a call at these sizes, as descriptions."""
        arrays = (
            self.weights[x.buffer] if x.buffer.spec else self.spec(x, variables) for x in self.arguments
        )
        return *(variables[name] for name in self.variables), *arrays

    def spec(self, view: View, variables: Mapping[str, int]) -> Spec:
        shape, strides = (
            [sizes.evaluate(size, variables) for size in part] for part in (view.shape, view.strides)
        )
        return Spec(shape, view.buffer.dtype, with_unit_strides(shape, strides), self.device)

    def _check_apart(self, arrays: Sequence[Any]) -> None:
        """A program makes this check natively, and leaves such a call to `_run`."""
        inputs = self.graph.inputs
        for written, other in itertools.product(self.graph.updated, range(len(inputs))):
            if (
                written != other
                and is_array(arrays[other])
                and safety.overlap(arrays[written], arrays[other])
            ):
                names = inputs[written].attrs["name"], inputs[other].attrs["name"]
                raise ArgumentError("`{}` is updated, so it cannot overlap `{}`".format(*names))

    def _run(self, *values: Any) -> None:
        count = len(self.variables)
        arrays = [viewed(x, "an argument") if is_array(x) else x for x in values[count:]]
        self._check_apart(arrays)
        like = next(filter(is_array, reversed(arrays)))
        run = Run(dict(zip(self.variables, values, strict=False)), dict(self.constants), like)
        for number, (view, array) in enumerate(zip(self.arguments, arrays, strict=True)):
            is_read_only = number < len(self.graph.inputs) and number not in self.graph.updated
            run.memory[view.buffer] = run.conformed(array, view, is_read_only)
        for number, task in enumerate(tracked(self.tasks, "Compiling")):
            run.perform(task)
            for buffer in self._freed.get(number, ()):
                run.memory.pop(buffer, None)


def is_like(weight: PackedWeight, spec: PackedSpec) -> bool:
    return dataclasses.replace(weight.spec, device=spec.device) == spec


def with_unit_strides(shape: Sequence[Any], strides: Sequence[Any]) -> list[Any]:
    """An axis of size 1 gets the stride that it would have in a dense array, as kernels expect."""
    found, outer = list(strides), 1
    for axis in reversed(range(len(shape))):
        if type(shape[axis]) is int and shape[axis] == 1:
            found[axis] = outer
        outer = found[axis] * shape[axis]
    return found


class Run:
    """The memory of one run, real or being recorded."""

    def __init__(self, variables: dict[str, Any], memory: dict[Allocation, Any], like: Any) -> None:
        self.memory, self._variables, self._like = memory, variables, like

    def _sizes(self, items: Sequence[sizes.Extent]) -> tuple[Any, ...]:
        return tuple([symbolic.evaluate(size, self._variables) for size in items])

    def conformed(self, array: Any, view: View, may_copy: bool) -> Any:
        """The argument, or a copy that has the strides which the schedule counts on."""
        if view.buffer.spec:
            if not is_like(array, view.buffer.spec):
                raise GraphError(f"expected {view.buffer.spec}, got {array.spec}")
            return array
        shape, strides = self._sizes(view.shape), self._sizes(view.strides)
        if array.shape != shape or array.dtype != view.buffer.dtype:
            raise GraphError(
                f"expected {view.buffer.dtype}{list(shape)}, got {array.dtype}{list(array.shape)}"
            )
        axes = zip(shape, strides, array.strides, strict=True)
        if all(step * array.itemsize == own or size == 1 for size, step, own in axes) or not array.size:
            return array
        if not may_copy:
            raise GraphError(f"an array that is written must have the strides {strides}")
        copy = placeholders.strided(
            np.empty(self._sizes([view.span]), array.dtype, like=array), shape, strides
        )
        views.copy(copy, array)
        return copy

    def array(self, view: View) -> Any:
        buffer = view.buffer
        if buffer is IOTA:
            return self._sizes((view.offset, *view.strides))
        if buffer not in self.memory:
            assert buffer.count is not None
            self.memory[buffer] = np.empty(self._sizes([buffer.count]), buffer.dtype, like=self._like)
        if buffer.spec:
            return self.memory[buffer]
        shape = self._sizes([*(size for size, _ in view.picked), *view.shape])
        strides = with_unit_strides(shape, self._sizes([*(step for _, step in view.picked), *view.strides]))
        return placeholders.strided(self.memory[buffer], shape, strides, *self._sizes([view.offset]))

    def _argument(self, item: Any) -> Any:
        if isinstance(item, PackedView):
            return item.opener(self.array(item.memory))
        if isinstance(item, View):
            return self.array(item)
        return tuple(map(self._argument, item)) if type(item) is tuple else item

    def perform(self, task: Task) -> None:
        if isinstance(task, OpCall):
            outputs = self._argument(task.outputs)
            arguments = {name: self._argument(item) for name, item in task.arguments.items()}
            op_named(task.op)(**arguments, out=running.as_result(outputs))
            return
        start = time.perf_counter()
        step: Callable[[Any], None] = self._launch if isinstance(task, NestLaunch) else self._sort
        step(task)
        if profiling.active:
            self._record(task, start)

    def _launch(self, task: NestLaunch) -> None:
        nest, extents = task.nest, self._sizes(task.extents)
        blocks = math.prod(ct.cdiv(extents[axis], nest.tile[axis]) for axis in nest.parallel)
        # A kernel's array has at least one axis.
        out, *operands = (
            self.array(x if x.shape or x.picked or x.buffer is IOTA else x.broadcast((1,)))
            for x in (task.target, *task.operands)
        )
        ct.launch(None, (blocks,), _KERNELS[task.kernel], (out, tuple(operands), extents, nest))

    def _sort(self, task: Sort) -> None:
        sort = sorting.select if task.selects else sorting.merge_sort
        sort(self.array(task.order), self.array(task.keys), layouts.typical(task.keys.shape[1]))

    def _record(self, task: NestLaunch | Sort, start: float) -> None:
        devices.synchronize()
        seconds, target = (
            time.perf_counter() - start,
            task.target if isinstance(task, NestLaunch) else task.keys,
        )
        arguments = {"out": Spec(self._sizes(target.shape), target.buffer.dtype)}
        policy, thread = policies.current_policy(), threading.get_ident()
        record = profiling.Record(profiling.FUSED, str(task), arguments, policy, start, seconds, thread)
        for records in profiling.active:
            records.append(record)
