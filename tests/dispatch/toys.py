"""A small op with NumPy kernels, so that most tests of the dispatcher compile nothing."""

import numpy as np

from tegula import Spec, dispatch
from tegula.dispatch import Code, Cost, InvalidCall, Precision, Problem, Roofline

EXACT = Precision(max_relative=0, bit_stable=True, invariant=True)
X = np.arange(12, dtype=np.float32).reshape(3, 4)
ROW = X[:1]


def doubled(x, gain=None):
    return 2 * x.astype(np.float64) * (1 if gain is None else gain)


def double(x, gain=None):
    """Twice `x`."""
    if len(x.shape) != 2:
        raise InvalidCall(Code.DIMENSIONS, f"`x` must have 2 axes, got the shape {x.shape}")
    outputs = {"y": Spec(x.shape, getattr(x, "dtype", np.float32))}
    features = frozenset([] if gain is None else ["gain"])
    return Problem(
        dict(zip("MN", x.shape, strict=True)), outputs, "row" if x.shape[0] == 1 else "rows", features
    )


def seconds(overhead):
    return Cost(0, 0, overhead)


class Toy:
    ROOFLINE = Roofline(1e9, 1e9, measured=True)

    def __init__(self):
        self.now, self.ran = 0.0, []
        self.op = dispatch.define(
            reference=doubled,
            cost={"flops": "M * N", "bytes": "nbytes"},
            samples=lambda draw: [{"x": draw.floats((rows, 50))} for rows in (1, 4, 9)],
            regimes=("row", "rows"),
            in_place=("x",),
            batched=("x",),
        )(double)

    def add(self, name, *, takes=1e-3, result=lambda x: 2 * x, **declarations):
        def kernel(x, gain=None, **config):
            self.now += config.get("takes", takes)
            self.ran.append(name)
            return result(x)

        dispatch.register(self.op, name=name, **{"precision": EXACT, "band": "performant"} | declarations)(
            kernel
        )
        return self

    def runs(self, x=X, **named):
        """The name of the kernel that a call runs."""
        self.ran.clear()
        np.testing.assert_allclose(self.op(x, **named), 2 * x, rtol=0.02)
        return self.ran[-1] if self.ran else "reference"

    def explain(self, x=X, **named):
        return dispatch.explain(self.op, x, **named)

    def candidate(self, name, x=X, **named):
        return next(each for each in self.explain(x, **named).candidates if each.name == name)

    def order(self, x=X, **named):
        return [each.name for each in self.explain(x, **named).candidates if not each.rejection_code]
