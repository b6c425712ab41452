"""A progress bar for compiles that turn out to be long."""

from __future__ import annotations

import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

_PATIENCE_SECONDS = 2.0


def tracked(items: Collection[T], description: str) -> Iterator[T]:
    """The items. A bar appears on a terminal once they have taken a while, and goes when they end."""
    pending, start = iter(items), time.monotonic()
    for done, item in enumerate(pending, 1):
        yield item
        if time.monotonic() - start > _PATIENCE_SECONDS and sys.stderr and sys.stderr.isatty():
            from rich import console, progress

            terminal = console.Console(stderr=True)
            yield from progress.track(
                pending, description, len(items), done, console=terminal, transient=True
            )
