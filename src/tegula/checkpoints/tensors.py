"""How a model's tensor is made from the stored ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tegula import quant
from tegula.compiler.semantics import Array
from tegula.errors import TegulaWarning
from tegula.quant import Checkpoint, PackedWeight, pieces

Shape: TypeAlias = tuple[int, ...]
Values: TypeAlias = Array | PackedWeight
Edit: TypeAlias = Callable[[Values], Values]
"""Undoes a change that a converter has made."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """Nothing is read until `read` or `packed` is called."""

    checkpoint: Checkpoint
    name: str
    scale: str | None = None
    """The stored tensor that multiplies it: one number, or one for each matrix of a stack."""
    appended: Tensor | None = None
    """Its rows follow this one's."""
    edits: tuple[Edit, ...] = ()

    @property
    def sources(self) -> list[str]:
        """The stored tensors that it uses."""
        own = [self.name, self.scale] if self.scale else [self.name]
        return own + (self.appended.sources if self.appended else [])

    def edited(self, *edits: Edit) -> Tensor:
        return replace(self, edits=self.edits + edits)

    def read(self) -> Values:
        values = self.checkpoint[self.name]
        if self.scale and ((factors := floats(self.checkpoint[self.scale])) != 1).any():
            values = floats(values, "a scale is stored beside them")
            values *= factors.reshape(-1, *[1] * (values.ndim - 1))
        if self.appended:
            values = _joined(values, self.appended.read())
        for edit in self.edits:
            values = edit(values)
        return values

    def packed(self, format: str | None = None) -> PackedWeight:
        """As `Checkpoint.packed`."""
        if self.sources == [self.name] and not self.edits:
            return self.checkpoint.packed(self.name, format)
        if isinstance(values := self.read(), PackedWeight):
            return values
        return quant.pack(values) if format is None else quant.quantize(values, format)


def floats(values: Values, reason: str = "a converter has rearranged them") -> Array:
    if not isinstance(values, PackedWeight):
        return values.astype(np.float32, copy=False)
    warnings.warn(f"some quantized weights are expanded to float32: {reason}", TegulaWarning, stacklevel=2)
    return values.dequantize()


def _joined(first: Values, second: Values) -> Values:
    if not isinstance(first, PackedWeight) and not isinstance(second, PackedWeight):
        return np.concatenate([first, second], -2)
    both = [part for part in (first, second) if isinstance(part, PackedWeight)]
    if len(both) == 2 and (joined := pieces.join_rows(both)):
        return joined
    return np.concatenate([floats(part, "their halves differ in format") for part in (first, second)], -2)


def reorder_rows(order: Callable[[int], Array]) -> Edit:
    """`order` takes the number of rows, and gives the stored index of each."""

    def edit(values: Values) -> Values:
        rows = order(values.shape[0])
        return pieces.take_rows(values, rows) if isinstance(values, PackedWeight) else values[rows]

    return edit


def reshape(shape: Shape) -> Edit:
    return lambda values: (floats(values) if isinstance(values, PackedWeight) else values).reshape(shape)


def subtract_one(values: Values) -> Values:
    """For a norm that multiplies by `1 + weight`, stored with the 1 added."""
    return floats(values) - 1
