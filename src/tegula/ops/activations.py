"""Activation functions, each as tile code and as its float64 meaning."""

import math

import numpy as np

import tegula.tile as ct
from tegula.compiler import semantics
from tegula.compiler.semantics import Array

NAMES = ("relu", "silu", "gelu", "gelu_tanh")
_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def working_dtype(dtype: ct.DType) -> ct.DType:
    return ct.float64 if dtype == ct.float64 else ct.float32


def activate(x: ct.Tile, name: str | None) -> ct.Tile:
    if name == "relu":
        return ct.where(x < 0, 0, x)
    if name == "silu":
        return x / (1 + ct.exp(-x))
    if name == "gelu":
        return 0.5 * x * (1 + ct.erf(x * math.sqrt(0.5)))
    if name == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel for negative x.
        return x / (1 + ct.exp(x * (-2 * _GELU_SLOPE) * (1 + _GELU_CUBIC * x * x)))
    return x


def reference(x: Array, name: str | None) -> Array:
    with np.errstate(all="ignore"):
        if name == "relu":
            return np.maximum(x, 0)
        if name == "silu":
            return np.asarray(x / (1 + np.exp(-x)))
        if name == "gelu":
            return np.asarray(0.5 * x * (1 + semantics.TRANSCENDENTALS["erf"](x / math.sqrt(2))))
        if name == "gelu_tanh":
            return np.asarray(0.5 * x * (1 + np.tanh(_GELU_SLOPE * (x + _GELU_CUBIC * x**3))))
    return x
