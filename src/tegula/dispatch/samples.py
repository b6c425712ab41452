"""Made-up inputs: the families on which precision claims are measured, and stand-ins for specs."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula.compiler import dtypes
from tegula.compiler.semantics import Array
from tegula.dispatch import placement
from tegula.dispatch.calls import describe, is_tensor, mapped
from tegula.runtime import timing
from tegula.runtime.arrays import Spec, is_array
from tegula.runtime.device_arrays import viewed

FAMILIES = ("normal", "wide", "outliers", "one_signed", "constant", "long", "spikes", "weight_mean")
CONSTANT_FAMILIES = ("constant", "long")
SPIKES = slice(5, None, 64)
"""The columns where that family's rows are large and its weights small."""
_OUTLIER_SHARE, _OUTLIER_SIZE, _SPIKE_SIZE = 0.01, 30.0, 3000.0
_CONSTANT, _LONG = 0.7, 1 << 15


@dataclass(frozen=True)
class Sampler:
    """What an op's `samples` function draws its inputs from."""

    rng: np.random.Generator
    family: str = "normal"

    def floats(self, shape: tuple[int, ...], dtype: Any = np.float32, *, scale: float = 1.0) -> Array:
        """Normal values; spread over four decades; with outliers; with none below zero; or all alike."""
        values = self.rng.standard_normal(shape) * scale
        if self.family == "wide":
            values *= 10.0 ** self.rng.uniform(-3, 1, shape)
        elif self.family in ("outliers", "weight_mean"):
            values *= np.where(self.rng.random(shape) < _OUTLIER_SHARE, _OUTLIER_SIZE, 1.0)
        elif self.family == "one_signed":
            values = np.abs(values)
        elif self.family in CONSTANT_FAMILIES:
            values = np.full(shape, _CONSTANT * scale)
        return np.asarray(values).astype(dtype)

    def rows(self, shape: tuple[int, ...], dtype: Any = np.float32, *, scale: float = 1.0) -> Array:
        """`floats`, to be multiplied with a `weight`."""
        values = self.floats(shape, dtype, scale=scale)
        if self.family == "spikes":
            values[..., SPIKES] = _SPIKE_SIZE * scale
        return values

    def weight(self, shape: tuple[int, ...], dtype: Any = np.float32, *, scale: float = 1.0) -> Array:
        """`[..., N, K]`: normal; with a mean of one deviation; small under the spikes; or all alike."""
        values = np.ones(shape) if self.family == "long" else self.rng.standard_normal(shape)
        if self.family == "spikes":
            values[..., SPIKES] /= _SPIKE_SIZE
        return np.asarray((values + (self.family == "weight_mean")) * scale).astype(dtype)

    def length(self, usual: int) -> int:
        """For an axis that is summed over."""
        return usual + _LONG * (self.family == "long")

    def normal(self, shape: tuple[int, ...], dtype: Any = np.float32, *, scale: float = 1.0) -> Array:
        """For inputs, such as gains, that stay normal in every family."""
        return Sampler(self.rng).floats(shape, dtype, scale=scale)


def materialize(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments as kernels on the host take them.

    A description becomes random floats, true flags, or zeros for integers, which are often indices.
    """
    rng = np.random.default_rng(0)

    def tensor(name: str, value: Any) -> Any:
        if isinstance(value, Spec):
            array = timing.strided_zeros(value.shape, value.dtype, value.strides)
            is_float = dtypes.as_dtype(value.dtype).is_float
            array[...] = rng.standard_normal(value.shape, np.float32) if is_float else value.dtype == bool
            return array
        if is_tensor(value):
            return value.example(rng)
        if isinstance(value, np.generic):
            return describe(name, value)
        return placement.to_host(viewed(value, name) if is_array(value) else value)

    return {name: mapped(functools.partial(tensor, name), value) for name, value in arguments.items()}
