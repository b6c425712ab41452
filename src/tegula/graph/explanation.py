"""Says what a compiled graph runs, on which kernels, in how much memory and in about what time."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tegula import dispatch
from tegula.dispatch import platforms
from tegula.dispatch.op import op_named
from tegula.graph.executable import Executable
from tegula.graph.ir import show_type
from tegula.graph.layouts import IOTA, View
from tegula.graph.scheduling import OpCall, PackedView, Sort, Task, views_in
from tegula.runtime import sizes


class Step(NamedTuple):
    work: str
    """An op with its epilogue, or a generated kernel with the functions fused into it."""
    kernel: str
    output: str
    seconds: float
    """Predicted."""


class ProgramReport(NamedTuple):
    steps: tuple[Step, ...]
    sizes: Mapping[str, int]
    arena_bytes: int
    live_bytes: int
    """The most that the steps' own temporaries hold at one time. An op's scratch memory comes on top."""
    weight_bytes: int

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def __str__(self) -> str:
        at = "".join(f", {name} = {value}" for name, value in self.sizes.items())
        lines = [
            f"a program of {len(self.steps)} steps{at}: arena {self.arena_bytes / 1e6:.2f} MB, "
            f"constants {self.weight_bytes / 1e6:.2f} MB, predicted time {1e3 * self.seconds:.3f} ms",
            f"{'count':>6} {'each µs':>9}  kernel: work -> output",
        ]
        for step, count in collections.Counter(self.steps).items():
            lines.append(f"{count:6} {1e6 * step.seconds:9.1f}  {step.kernel}: {step.work} -> {step.output}")
        return "\n".join(lines)


class Explanation(NamedTuple):
    programs: tuple[ProgramReport, ...]
    fallbacks: tuple[str, ...] = ()
    """Each op that torch ran between the programs, with the reason."""

    def __str__(self) -> str:
        left = [f"{count:6}  {text}" for text, count in collections.Counter(self.fallbacks).items()]
        return "\n".join([*map(str, self.programs), "left to torch:" if left else "no fallbacks", *left])


def describe(executable: Executable, variables: Mapping[str, int]) -> ProgramReport:
    values = executable.specs(variables)
    arena = executable.replayer.program(*values).arena_bytes(values)
    steps = tuple(_step(executable, task, variables) for task in executable.tasks)
    spans: dict[Any, list[int]] = {}
    for number, task in enumerate(executable.tasks):
        for view in views_in(task):
            spans.setdefault(view.buffer, [number, number])[1] = number
    changes = collections.Counter[int]()
    for buffer, (first, last) in spans.items():
        if buffer.count is not None:
            changes[first] += (held := sizes.evaluate(buffer.count, variables) * buffer.dtype.itemsize)
            changes[last + 1] -= held
    live, most = 0, 0
    for number in sorted(changes):
        most = max(most, live := live + changes[number])
    weights = sum(getattr(x, "spec", x).nbytes for x in executable.constants.values())
    return ProgramReport(steps, dict(variables), arena, most, weights)


def _step(executable: Executable, task: Task, variables: Mapping[str, int]) -> Step:
    def described(item: Any) -> Any:
        if isinstance(item, PackedView):
            return item.spec
        if isinstance(item, View):
            return (
                executable.weights[item.buffer].spec if item.buffer.spec else executable.spec(item, variables)
            )
        return tuple(map(described, item)) if type(item) is tuple else item

    if isinstance(task, OpCall):
        receipt = dispatch.explain(op_named(task.op), **{k: described(x) for k, x in task.arguments.items()})
        out = described(next(views_in((task.outputs, task.arguments))))
        seconds = receipt.candidates[0].predicted_seconds or 0.0
        return Step(str(task), str(receipt.selected), show_type(out.dtype, out.shape), seconds)
    moved = sum(described(view).nbytes for view in views_in(task) if view.buffer is not IOTA)
    out = described(task.order if isinstance(task, Sort) else task.target)
    passes = math.log2(max(2, out.shape[-1])) ** 2 if isinstance(task, Sort) and not task.selects else 1
    bandwidth = platforms.roofline_of(platforms.this_platform(executable.device)).bytes_per_second
    return Step(str(task), "generated", show_type(out.dtype, out.shape), passes * moved / bandwidth)
