"""Records launches, and replays them without going through Python for each."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from tegula.errors import TegulaError
from tegula.runtime import native, threads
from tegula.runtime.devices import Queue
from tegula.runtime.native import state
from tegula.runtime.specialization import Specialization


class CaptureError(TegulaError):
    """Work that cannot be replayed was met while capturing, or a graph was used at the wrong time."""


class NativeStep(NamedTuple):
    job: bytes
    specialization: Specialization
    kept: Any
    """Whatever owns the memory that the job points at."""


class PythonStep(NamedTuple):
    run: Callable[[], None]


class DeviceStep(NamedTuple):
    queue: Queue
    launch: Any
    reports: bool


Step = NativeStep | PythonStep | DeviceStep

_recording: ContextVar[list[Step] | None] = ContextVar("recording", default=None)


def is_capturing() -> bool:
    return _recording.get() is not None


def refuse_while_capturing(what: str) -> None:
    if is_capturing():
        raise CaptureError(f"{what} cannot be captured, because a replay would not repeat it")


def perform(step: Step) -> None:
    if isinstance(step, PythonStep):
        step.run()
    elif isinstance(step, DeviceStep):
        step.queue.run([step.launch], reports=step.reports)
    else:
        _run_natively(step.job, [step])
    if (steps := _recording.get()) is not None:
        steps.append(step)


def _run_natively(jobs: bytes, steps: Sequence[NativeStep]) -> None:
    threads.refresh()
    if failure := native.runtime().replay(jobs):
        number, report = failure
        raise steps[number].specialization.failure(report)


class Graph:
    """Recorded launches. It keeps their code, arrays and temporaries alive."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._batches: list[Callable[[], None]] | None = None

    def __len__(self) -> int:
        return len(self._steps)

    def replay(self) -> None:
        """Runs the launches again, on what the same arrays hold now."""
        if self._batches is None:
            raise CaptureError("a graph can be replayed only after its capture has ended without an error")
        for batch in self._batches:
            batch()
        if (steps := _recording.get()) is not None:
            steps += self._steps

    def _seal(self) -> None:
        self._batches = []
        for place, run in itertools.groupby(self._steps, lambda step: getattr(step, "queue", type(step))):
            steps: list[Any] = list(run)
            if isinstance(place, Queue):
                launches, reports = [step.launch for step in steps], any(step.reports for step in steps)
                self._batches.append(functools.partial(place.run, launches, reports=reports))
            else:
                self._batches += [_batch(steps)] if place is NativeStep else [step.run for step in steps]


def _batch(steps: list[NativeStep]) -> Callable[[], None]:
    jobs = b"".join(step.job for step in steps)
    return lambda: _run_natively(jobs, steps)


@contextlib.contextmanager
def capture() -> Iterator[Graph]:
    """Records this thread's launches and ops while they run, and gives a graph that replays them."""
    if is_capturing():
        raise CaptureError("a capture is already under way in this thread")
    graph = Graph()
    token = _recording.set(graph._steps)
    _divert_launches(+1)
    try:
        yield graph
    finally:
        _divert_launches(-1)
        _recording.reset(token)
    graph._seal()


def _divert_launches(change: int) -> None:
    """While any capture is open, the native launcher hands every call back to Python."""
    shared = native.runtime().state
    # No call lies within this statement, so no other thread can run during it.
    shared[state.CAPTURES] += change
