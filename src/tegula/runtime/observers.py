"""Tells profiles, reports and torch's profiler of each launch of a user's kernel."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tegula import torch_internals
from tegula.torch_internals import IS_PROFILING

if TYPE_CHECKING:
    from tegula.runtime.launcher import Launcher


class Launch(NamedTuple):
    kernel: Launcher
    grid: Any
    arguments: Sequence[Any]


Observer = Callable[[Launch], contextlib.AbstractContextManager[Any]]
"""Its context is entered around the launch."""

active: list[Observer] = []


@contextlib.contextmanager
def added(observer: Observer) -> Iterator[None]:
    """For every thread's launches."""
    active.append(observer)
    try:
        yield
    finally:
        active.remove(observer)


@contextlib.contextmanager
def around(launch: Launch) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for observer in tuple(active):
            stack.enter_context(observer(launch))
        if (torch := sys.modules.get("torch")) and torch_internals.profiler_globals[IS_PROFILING]:
            stack.enter_context(torch.profiler.record_function(launch.kernel.name))
        yield
