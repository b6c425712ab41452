"""The named families of inputs on which precision claims are measured."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula.compiler.semantics import Array

FAMILIES = ("normal", "wide", "outliers")
_OUTLIER_SHARE, _OUTLIER_SIZE = 0.01, 30.0


@dataclass(frozen=True)
class Sampler:
    """What an op's `samples` function draws its inputs from."""

    rng: np.random.Generator
    family: str = "normal"

    def floats(self, shape: tuple[int, ...], dtype: Any = np.float32, *, scale: float = 1.0) -> Array:
        """Normal values; or spread over four decades; or with one in a hundred thirty times as large."""
        values = self.rng.standard_normal(shape) * scale
        if self.family == "wide":
            values *= 10.0 ** self.rng.uniform(-3, 1, shape)
        elif self.family == "outliers":
            values *= np.where(self.rng.random(shape) < _OUTLIER_SHARE, _OUTLIER_SIZE, 1.0)
        return np.asarray(values).astype(dtype)

    def normal(self, shape: tuple[int, ...], dtype: Any = np.float32, *, scale: float = 1.0) -> Array:
        """For inputs, such as weights, that stay normal in every family."""
        return Sampler(self.rng).floats(shape, dtype, scale=scale)
