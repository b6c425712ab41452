"""What `accelerate` found in a model, and how it says so."""

from __future__ import annotations

import collections
import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tegula import dispatch
from tegula.dispatch import Op
from tegula.runtime.arrays import Spec
from tegula.torch.packed import is_packed

SCHEMA_VERSION = 1
TORCH = "torch"
ROWS = {"decode": 1, "prompt": 512}
"""The numbers of tokens for which a report names kernels."""


class Finding(NamedTuple):
    """A recognizer's answer for one layer."""

    kind: str
    reason: str = ""
    """Why the layer is left alone, if it is."""
    apply: Callable[[], None] | None = None
    kernels: Callable[[], dict[str, str]] = dict
    note: str = ""


def spec(tensor: Any, *shape: int, dtype: Any = None) -> Any:
    """Of a weight, or of an input. Its dtype is by default the weight's."""
    if is_packed(tensor) and not shape:
        return tensor.packed.spec
    return Spec(shape or tensor.shape, str(dtype or tensor.dtype).removeprefix("torch."))


def kernel(has_gain: bool, op: Op, *arguments: Any, **named: Any) -> str:
    selected = dispatch.explain(op, *arguments, **named).selected if has_gain else None
    return f"{op.name}/{selected}" if selected else TORCH


@dataclass(frozen=True)
class Entry:
    name: str
    """As in `named_modules`."""
    type: str
    kind: str
    """One of linear, embedding, norm, attention, convolution, experts, scan and other."""
    kernels: Mapping[str, str] = field(default_factory=dict)
    """For each typical call, the op and its kernel, or "torch"."""
    format: str | None = None
    """Of a packed weight."""
    reason: str = ""
    """Why it is not replaced, or not quantized."""

    @property
    def replaced(self) -> bool:
        return any(name != TORCH for name in self.kernels.values())


@dataclass(frozen=True)
class Report:
    entries: tuple[Entry, ...]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __getitem__(self, name: str) -> Entry:
        return {entry.name: entry for entry in self.entries}[name]

    @property
    def replaced(self) -> list[Entry]:
        return [entry for entry in self if entry.replaced]

    @property
    def left(self) -> list[Entry]:
        return [entry for entry in self if not entry.replaced]

    def to_json(self) -> str:
        layers = [dataclasses.asdict(entry) | {"replaced": entry.replaced} for entry in self]
        return json.dumps({"schema_version": SCHEMA_VERSION, "layers": layers}, indent=2)

    def __str__(self) -> str:
        """Layers that differ only in their numbers share a line."""
        lines = []
        for title, entries in (("Replaced", self.replaced), ("Left to torch", self.left)):
            lines.append(f"{title}: {len(entries)} layers")
            lines += [
                f"  {count:4} x {line}" for line, count in collections.Counter(map(_line, entries)).items()
            ]
        return "\n".join(lines)


def _line(entry: Entry) -> str:
    name = re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.name) or "the model"
    kernels = [f"{call}: {name}" for call, name in entry.kernels.items() if entry.replaced]
    label = ", ".join(filter(None, (entry.type, entry.format)))
    return f"{name} ({label}): {'; '.join(filter(None, (', '.join(kernels), entry.reason)))}"
