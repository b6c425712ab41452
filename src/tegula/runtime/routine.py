"""Repeats a function's launches on other arrays of the same form, without its Python.

Between two launches that stream a weight, the interpreter runs from cold caches, and can cost a fifth of the
time. A routine is a small graph whose array addresses are set anew for each run.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tegula import debug
from tegula.compiler import ir
from tegula.compiler.semantics import Array
from tegula.runtime import graph, native
from tegula.runtime.arrays import address_of
from tegula.runtime.native import pool, rerun
from tegula.runtime.specialization import Specialization

# Recording costs as much as some dozens of calls save, so a form must first show that it recurs.
CALLS_BEFORE_RECORDING = 8
_MOST_KEPT_BYTES = 64 << 10

_routines: weakref.WeakSet[Routine] = weakref.WeakSet()


class _Span(NamedTuple):
    place: int
    address: int
    low: int
    high: int
    is_written: bool

    @classmethod
    def of(cls, place: int, array: Array, is_written: bool) -> _Span:
        address, (low, high) = address_of(array), byte_bounds(array)
        return cls(place, address, low - address, high - address, is_written)

    def touches(self, other: _Span) -> bool:
        distance = other.address - self.address
        return distance + other.low < self.high and self.low < distance + other.high


class _Recording(NamedTuple):
    program: Array
    specializations: list[Specialization]
    kept: list[Array]
    """The temporaries and the fixed arrays."""


class Routine:
    """For a function that does nothing but launch, on its arguments and on temporaries that it fills.

    Its values are its arguments and then its outputs. From run to run, only the arrays among them may
    differ, and those only in where they lie and what they hold.
    """

    def __init__(self) -> None:
        self.recording: _Recording | None = None
        self._calls = 0

    def run(self, values: tuple[Any, ...]) -> bool:
        """Gives False, having done nothing, if writes may overlap or another thread is running it."""
        if (recording := self.recording) is None:
            return False
        outcome = native.runtime().rerun(recording.program, values)
        if outcome:
            raise recording.specializations[outcome[0]].failure(outcome[1])
        return outcome is None

    def is_due(self) -> bool:
        """Counts a call that ran without it."""
        self._calls += 1
        is_free = self._calls == CALLS_BEFORE_RECORDING and not graph.is_capturing()
        return is_free and not debug.enabled("nan-padding")

    def record(
        self, function: Callable[[], None], values: Sequence[Any], outputs: int, fixed: Sequence[Array]
    ) -> None:
        """Calls `function`. The last `outputs` values are written, and every run reads the arrays `fixed`."""
        with graph.capture() as captured:
            function()
        arrays = [(place, x) for place, x in enumerate(values) if isinstance(x, np.ndarray)]
        spans = [_Span.of(place, x, place >= len(values) - outputs) for place, x in arrays]
        spans += [_Span.of(rerun.FIXED, x, False) for x in fixed]
        # A view's address would not tell which of two overlapping arrays it was made from.
        is_ambiguous = any(a.touches(b) for a, b in itertools.combinations(spans, 2))
        if not is_ambiguous and all(x.size for _, x in arrays):
            self.recording = _relocatable(captured._steps, spans, fixed)
            _routines.add(self)


def _relocatable(
    steps: Sequence[graph.Step], spans: list[_Span], fixed: Sequence[Array]
) -> _Recording | None:
    moves, temporaries, specializations, launches = [], list[Array](), [], b""
    for step in steps:
        if not isinstance(step, graph.NativeStep):
            return None
        first_word = len(launches) // 8 + pool.ENTRY_WORDS + 1 + ir.GRID_RANK
        for bound in step.kept.arrays:
            if bound.is_listed or not bound.array.size:
                return None
            own = _Span.of(rerun.FIXED, bound.array, False)
            number = next((number for number, span in enumerate(spans) if span.touches(own)), None)
            if number is not None:
                moves.append((first_word + bound.slot, number, own.address - spans[number].address))
            elif bound.slot in step.specialization.written_slots:
                temporaries.append(bound.array)
            elif not any(np.may_share_memory(bound.array, each) for each in temporaries):
                return None  # No launch fills it, so it may hold what Python made of this call's values.
        specializations.append(step.specialization)
        launches += step.job
    if sum(array.nbytes for array in temporaries) > _MOST_KEPT_BYTES:
        return None
    words = itertools.chain((0, len(spans), len(moves), len(launches) // 8), *spans, *moves)
    program = np.concatenate([np.fromiter(words, np.int64), np.frombuffer(launches, np.int64)])
    return _Recording(program, specializations, [*temporaries, *fixed])


def forget_all() -> None:
    """Lets go of the code that routines hold. Each is recorded again if it is still in use."""
    for routine in list(_routines):
        routine.recording, routine._calls = None, 0
