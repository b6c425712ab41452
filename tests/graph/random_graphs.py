"""Seeded graphs of every primitive, with a symbolic size."""

import random

import numpy as np

from tegula.graph import functions as f
from tegula.graph import primitives as p
from tegula.graph.ir import Graph
from tegula.runtime import sizes

N = sizes.variable("n")


class Grower:
    """Values stay small whole numbers and halves, so that sums are exact and no comparison is close."""

    def __init__(self, seed):
        self.draw, self.rng, self.inputs = random.Random(seed), np.random.default_rng(seed), []
        shape = [self.draw.choice([1, 2, 3, 5, 8, 17, 32, 70]) for _ in range(self.draw.randint(1, 3))]
        shape.insert(self.draw.randint(0, len(shape)), N)
        self.pool = [self.fresh(tuple(shape))]

    def fresh(self, shape):
        if self.draw.random() < 0.3 and all(isinstance(size, int) for size in shape):
            return p.constant(self.values(shape))
        self.inputs.append(p.input_(f"x{len(self.inputs)}", shape, "float32"))
        return self.inputs[-1]

    def values(self, shape):
        return np.asarray(self.rng.integers(-4, 5, shape), np.float32)

    def partner(self, x):
        alike = [y for y in self.pool if y.shape == x.shape]
        shape = tuple(size if self.draw.random() < 0.6 else 1 for size in x.shape)
        return self.draw.choice(alike) if self.draw.random() < 0.5 else self.fresh(shape)

    def indices(self, shape, size):
        spread = p.apply("abs", p.apply("mul", p.cast(self.fresh(shape), "int64"), 7))
        return p.apply("mod", spread, size)

    def grow(self):
        draw = self.draw
        x = self.pool[-1] if draw.random() < 0.7 else draw.choice(self.pool)
        axis = draw.randrange(x.ndim)
        size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
        is_small = f.count(sizes.evaluate(n, {"n": 40}) for n in x.shape) < 50_000
        steps = [
            *[lambda: p.apply(draw.choice(["add", "sub", "max", "min"]), x, self.partner(x))] * 4,
            lambda: p.apply("mul", x, draw.choice([-1, 0.5, 2])),
            lambda: p.apply("where", p.apply("lt", x, self.partner(x)), x, self.partner(x)),
            lambda: p.cast(p.cast(x, draw.choice(["int32", "bool", "bfloat16", "float64"])), "float32"),
            lambda: p.apply("add", x, p.cast(f.positions(x, axis), "float32")),
            *[lambda: p.permute(x, draw.sample(range(x.ndim), x.ndim))] * 2,
            lambda: p.reshape(x, (*before, f.count(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])),
            lambda: p.reshape(x, (*before, 2, size // 2, *after)) if size % 2 == 0 else x,
            lambda: f.flip(x, axis),
            lambda: p.slice_(x, axis, 0, (size + 1) // 2, 2),
            lambda: p.reduce(
                x, draw.choice(["add", "max", "min"]), draw.sample(range(x.ndim), min(2, x.ndim))
            ),
            lambda: p.reduce(x, "add", [axis]),
            lambda: p.scan(x, draw.choice(["add", "max"]), axis),
            lambda: f.take_along(x, f.argsort(x, axis, draw.random() < 0.5), axis),
            lambda: f.take(x, self.indices((3,), size), axis),
            lambda: f.take_along(x, self.indices((*before, 2, *after), size), axis),
            lambda: f.put_along(
                x, self.indices(x.shape, size), p.broadcast(self.partner(x), x.shape), axis, "add"
            ),
            lambda: f.index_put(
                x, [*[None] * axis, self.indices((2,), size)], self.fresh((*before, 2, *after)), None
            ),
            lambda: f.overlay(x, self.fresh((*before, 1, *after)), axis, size - 1),
            lambda: f.matmul(x, self.fresh((x.shape[-1], 5)), self.fresh((5,))),
        ]
        growing = [
            lambda: p.concat(x, p.broadcast(self.partner(x), x.shape), axis=axis),
            lambda: f.pad(x, [draw.randint(0, 1) for _ in x.shape], [draw.randint(0, 2) for _ in x.shape], 3),
            lambda: p.broadcast(f.unsqueeze(x, axis), (*before, 2, size, *after)),
            lambda: p.window(f.pad(x, [0] * x.ndim, p.replaced([0] * x.ndim, axis, 2), 0), axis, 2, 2, 2),
        ]
        grown = draw.choice(steps + growing * (is_small and x.ndim < 5))()
        self.pool.append(
            p.apply("min", p.apply("max", grown, -64), 64) if grown.kind in ("reduce", "scan") else grown
        )


def random_graph(seed):
    """The graph, and a function that makes its inputs at a size."""
    grower = Grower(seed)
    for _ in range(grower.draw.randint(4, 12)):
        grower.grow()
    outputs = (grower.pool[-1], *grower.draw.sample(grower.pool, 2))

    def inputs(n):
        return [grower.values([sizes.evaluate(size, {"n": n}) for size in x.shape]) for x in grower.inputs]

    return Graph(tuple(grower.inputs), outputs), inputs
