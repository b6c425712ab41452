"""Inputs for each recurrence, with the arguments that run over time set apart."""

from typing import NamedTuple

import numpy as np

from tegula import ops


class Case(NamedTuple):
    op: object
    timed: dict
    fixed: dict
    axis: int = 1

    @property
    def arguments(self):
        return self.timed | self.fixed

    def run(self, steps=slice(None), **options):
        where = (slice(None),) * self.axis + (steps,)
        return self.op(**{name: x[where] for name, x in self.timed.items()} | self.fixed | options)


def _normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def _uniform(rng, *shape):
    return rng.random(shape, np.float32)


def causal_conv1d(rng, length, batches=2):
    fixed = {"weight": _normal(rng, 10, 4), "bias": _normal(rng, 10), "activation": "silu"}
    return Case(ops.causal_conv1d, {"x": _normal(rng, batches, 10, length)}, fixed, axis=2)


def selective_scan(rng, length, batches=2):
    timed = {name: _normal(rng, batches, length, 10) for name in ("u", "delta", "z")}
    timed |= {name: _normal(rng, batches, length, 4) for name in "bc"}
    fixed = {
        "a": -_uniform(rng, 10, 4),
        "d": _normal(rng, 10),
        "delta_bias": _normal(rng, 10) - 3,
        "softplus": True,
    }
    return Case(ops.selective_scan, timed, fixed)


def ssd_scan(rng, length, batches=2):
    timed = {"x": _normal(rng, batches, length, 4, 6), "dt": 0.2 * _uniform(rng, batches, length, 4)}
    timed |= {name: _normal(rng, batches, length, 2, 8) for name in "bc"}
    return Case(ops.ssd_scan, timed, {"a": -_uniform(rng, 4), "d": _normal(rng, 4)})


def gated_delta_rule(rng, length, batches=2):
    (q, k), (g, beta) = _normal(rng, 2, batches, length, 2, 8), _uniform(rng, 2, batches, length, 2)
    k /= np.linalg.norm(k, axis=3, keepdims=True)
    timed = {"q": q, "k": k, "v": _normal(rng, batches, length, 2, 6), "g": -0.1 * g, "beta": beta}
    return Case(ops.gated_delta_rule, timed, {})


def assert_close(results, expected, tolerance=2e-5):
    for result, truth in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, truth, rtol=tolerance, atol=tolerance, equal_nan=False)


def tensors(torch, case, names):
    return [torch.from_numpy(case.arguments[name]) for name in names.split()]
