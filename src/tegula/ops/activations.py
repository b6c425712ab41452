"""Activation functions, each as tile code and as a formula."""

import math
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula.compiler import semantics
from tegula.compiler.semantics import Array
from tegula.dispatch.formulas import primitive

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


@primitive("erf")
def erf(x: Array) -> Array:
    return np.asarray(semantics.TRANSCENDENTALS["erf"](x))


@primitive("sigmoid")
def sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)))


def formula(x: Any, name: str | None) -> Any:
    if name == "relu":
        return np.where(x <= 0, 0, x)
    if name == "silu":
        return x * sigmoid(x)
    if name == "gelu":
        return 0.5 * x * (1 + erf(x / math.sqrt(2)))
    if name == "gelu_tanh":
        return x * sigmoid(2 * _GELU_SLOPE * (x + _GELU_CUBIC * x**3))
    return x
