"""Plain tile kernels: a matrix product beside NumPy's, and what the safety checks cost."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import tegula.tile as ct
from tegula.bench import harness, user_kernels
from tegula.bench.harness import Result, normal

_TILE = (256, 256, 256)
_MOST_CHECK_COST = 1.03


def run() -> Iterator[Result]:
    for rows, columns, depth in ((512, 4096, 4096), (1000, 1000, 1000)):
        a, b, c = normal((rows, depth)), normal((depth, columns)), np.empty((rows, columns), np.float32)
        work, expected = f"a user's f32 matmul, {rows}x{columns}x{depth}", a @ b
        grid = (ct.cdiv(rows, _TILE[0]), ct.cdiv(columns, _TILE[1]))
        ours = partial(ct.launch, None, grid, user_kernels.matmul, (a, b, c, _TILE, True))
        yield harness.compare(work, ours, {"NumPy": partial(np.matmul, a, b, out=expected)}, 0.8)
        harness.check(work, c, expected, 1e-5)

    a, b, (q, k, v) = normal((1024, 1024)), normal((1024, 1024)), normal((3, 16, 1024, 64))
    cases = {
        "matmul": (user_kernels.matmul, (8, 8), (a, b), (128, 128, 64)),
        "attention": (user_kernels.attention, (16, 16), (q, k, v), 64),
    }
    for name, (kernel, grid, inputs, constant) in cases.items():
        outputs = {checked: np.empty_like(inputs[0]) for checked in (True, False)}
        runs = [
            partial(kernel.run, grid, (*inputs, out, constant, checked)) for checked, out in outputs.items()
        ]
        with_checks, without = harness.in_turns(runs, rounds=41, pause=0)
        yield harness.result_of(
            f"a user's {name} with its checks", "without them", with_checks, without, 1 / _MOST_CHECK_COST
        )
        harness.check(name, outputs[True], outputs[False], 0)
