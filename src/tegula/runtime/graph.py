"""Records work as it runs, and replays it without going through Python for each launch."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tegula.errors import CaptureError
from tegula.runtime import recording, torch_capture
from tegula.runtime.program import Program
from tegula.runtime.recording import RecordedLaunch, Recording


class CapturedGraph:
    """What a capture recorded. It keeps its code, arrays and temporaries alive."""

    def __init__(self) -> None:
        self._recording = Recording(is_trace=False)
        self._parts: list[Program | Callable[[], None]] | None = None

    def __len__(self) -> int:
        return len(self._recording.steps)

    def replay(self) -> None:
        """Runs the work again, on what the same arrays hold now."""
        if self._parts is None:
            raise CaptureError("a graph can be replayed only after its capture has ended without an error")
        if self._tensors:
            if self._tensors.have_moved():
                raise CaptureError(
                    "a tensor was resized or moved after its capture, as by resize_ or share_memory_; "
                    "capture again"
                )
            self._tensors.note_writes()
        if (outer := recording.current()) is None:
            self._run(self._parts)
            return
        if outer.is_trace:
            recording.refuse_while_capturing("a graph's replay within a program")
        with recording.into(None):
            self._run(self._parts)
        outer.extend(self._recording)

    def _run(self, parts: list[Program | Callable[[], None]]) -> None:
        for part in parts:
            part.run(()) if isinstance(part, Program) else part()

    def _seal(self) -> None:
        parts: list[Any] = []
        for device, steps in itertools.groupby(self._recording.steps, _device_of):
            run: list[Any] = list(steps)
            parts += [Program(run)] if device else run
        self._tensors, self._parts = torch_capture.watch(self._recording), parts


def _device_of(step: recording.Step) -> str | None:
    return step.binding.device if isinstance(step, RecordedLaunch) else None


@contextlib.contextmanager
def capture() -> Iterator[CapturedGraph]:
    """Records this thread's launches, ops and torch operators while they run, and gives their graph."""
    if recording.is_capturing():
        raise CaptureError("a capture is already under way in this thread")
    graph, has_torch = CapturedGraph(), sys.modules.get("torch") is not None
    with recording.into(graph._recording), torch_capture.mode() if has_torch else contextlib.nullcontext():
        yield graph
    if graph._recording.tensors and not has_torch:
        raise CaptureError("torch was imported during the capture, so its operators were not recorded")
    graph._seal()
