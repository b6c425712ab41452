"""llvmlite's private names, and what it takes to call it safely beside forks and signals."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import llvmlite.binding as llvm

P = ParamSpec("P")
T = TypeVar("T")

_SIGNALS = signal.valid_signals()

call_lock = llvm.ffi.lib._lock._lock
"""llvmlite holds this during each call into LLVM, whichever package makes it."""

# Holding both over a fork keeps the child from inheriting a half-done compile.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    for _each in (call_lock, _lock):  # The last to be registered is taken first.
        os.register_at_fork(before=_each.acquire, after_in_parent=_each.release, after_in_child=_each.release)


def dispose_passes(passes: Any) -> None:
    """llvmlite's `close` finds its base class's empty `_dispose` first, and would leak the passes."""
    llvm.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """Runs `function` in one thread at a time, and Python's signal handlers only after it.

    An exception between two lines of llvmlite, such as Ctrl-C's, can make it free an object twice.
    """

    @functools.wraps(function)
    def guarded(*arguments: P.args, **named: P.kwargs) -> T:
        handlers: dict[int, Any] = {}
        arrived: list[tuple[int, FrameType | None]] = []
        is_inside = True

        def postpone(number: int, frame: FrameType | None) -> None:
            # This stays installed if another signal's handler raises while they are being put back.
            arrived.append((number, frame)) if is_inside else handlers[number](number, frame)

        with _lock:
            try:
                with contextlib.suppress(ValueError):  # Handlers run in the main thread alone.
                    for number in _SIGNALS:
                        if callable(handler := signal.getsignal(number)):
                            handlers[number] = handler
                            signal.signal(number, postpone)
                return function(*arguments, **named)
            finally:
                is_inside = False
                with contextlib.suppress(ValueError):
                    for each, handler in handlers.items():
                        signal.signal(each, handler)
                with contextlib.ExitStack() as stack:
                    for each, frame in reversed(arrived):
                        stack.callback(handlers[each], each, frame)

    return guarded
