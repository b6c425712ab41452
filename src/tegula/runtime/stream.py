"""Runs work in order in the background."""

from __future__ import annotations

import concurrent.futures
import contextvars
import os
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from tegula.errors import TegulaError
from tegula.runtime import autograd, devices, recording

T = TypeVar("T")

_running_on: contextvars.ContextVar[Stream | None] = contextvars.ContextVar("stream", default=None)


class Future(concurrent.futures.Future[T]):
    """A standard future that can also be awaited."""

    was_seen = False

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_seen = True
        return error

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # It is slow to import, and whoever awaits has done so already.

        return asyncio.wrap_future(self).__await__()


class Stream:
    """A queue of work with a thread of its own."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._process = os.getpid()
        self._executor = concurrent.futures.ThreadPoolExecutor(1, "tegula-stream")
        self._failed: list[Future[Any]] = []
        self._latest: object = None

    def submit(self, function: Callable[..., T], /, *arguments: Any, **named: Any) -> Future[T]:
        """Queues a call. A future among the arguments, also in a tuple or list, stands for its result."""
        recording.refuse_while_capturing("work on a stream")
        if self._process != os.getpid():
            self._start()
        future: Future[T] = Future()
        failed = self._failed

        @autograd.for_another_thread
        def call() -> T:
            return function(*_resolved(arguments), **{k: _resolved(v) for k, v in named.items()})

        turn = self._latest = object()

        def batched() -> T:
            """A GPU's launches gather for as long as more work is waiting."""
            try:
                with devices.batch(flushes=False):
                    return call()
            finally:
                if self._latest is turn:
                    devices.flush()

        def work() -> None:
            if not future.set_running_or_notify_cancel():
                devices.flush()
                return
            _running_on.set(self)
            try:
                future.set_result(batched() if devices.opened else call())
            except BaseException as error:
                failed[:] = [*(earlier for earlier in failed if not earlier.was_seen), future]
                future.set_exception(error)

        # The work sees the policies and overrides that held where it was submitted.
        self._executor.submit(contextvars.copy_context().run, work)
        return future

    def synchronize(self) -> None:
        """Waits for all work so far. Raises the first error that nobody has taken from its future."""
        if _running_on.get() is self:
            raise TegulaError("work on a stream cannot wait for that stream")
        self.submit(devices.synchronize).result()
        while self._failed:
            if not (future := self._failed.pop(0)).was_seen:
                self._failed.clear()
                future.result()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.synchronize()


def _resolved(argument: Any) -> Any:
    if isinstance(argument, concurrent.futures.Future):
        return argument.result()
    if not isinstance(argument, tuple | list):
        return argument
    items = [_resolved(item) for item in argument]
    unchanged = all(new is old for new, old in zip(items, argument, strict=True))
    return argument if unchanged else getattr(argument, "_make", type(argument))(items)
