"""`TEGULA_DEBUG`: a level, or the names of the things to show on standard error."""

import os
import sys
from collections.abc import Callable

from tegula.errors import SettingError

_LEVELS = ("timings", "ir", "passes", "asm", "llvm")
_SWITCHES = ("graph", "nan-padding")


def enabled(topic: str) -> bool:
    words = os.environ.get("TEGULA_DEBUG", "").lower().replace(",", " ").split()
    topics: set[str] = set()
    for word in words:
        if word.isdecimal():
            topics.update(_LEVELS[: int(word)])
        elif word in _LEVELS + _SWITCHES:
            topics.add(word)
        else:
            choices = ", ".join(_LEVELS + _SWITCHES)
            raise SettingError(f"TEGULA_DEBUG has {word!r}; expected a level from 0 to 5 or any of {choices}")
    return topic in topics


def show(topic: str, title: str, text: Callable[[], str] = str) -> None:
    if enabled(topic):
        print(f"[tegula] {title}\n{text()}".rstrip(), file=sys.stderr)
