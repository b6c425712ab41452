"""How near the dispatcher's untuned choice for `linear` comes to the best of its kernels."""

import itertools
import statistics
from collections.abc import Iterator

import numpy as np

from tegula import dispatch, ops
from tegula.bench import harness
from tegula.bench.harness import Result
from tegula.dispatch import running, selection
from tegula.dispatch.selection import resolved
from tegula.ops.products.integers import INT8_ERROR
from tegula.quant import PackedSpec

_ROWS = (1, 3, 12, 40, 300)
_SHAPES = ((576, 1536), (2048, 2048))
_WEIGHTS = (
    (None, None),
    ("q4_0", None),
    ("q4_0", INT8_ERROR),
    ("q8_0", INT8_ERROR),
    ("q6_k", INT8_ERROR),
    ("nf4", None),
)


def run() -> Iterator[Result]:
    rng, definition, results = np.random.default_rng(0), ops.linear.definition, []
    for shape, (kind, max_error) in itertools.product(_SHAPES, _WEIGHTS):
        weight = PackedSpec(shape, kind).example(rng) if kind else rng.standard_normal(shape, np.float32)
        for rows in _ROWS:
            arguments = selection.bind(
                definition, (rng.standard_normal((rows, shape[1]), np.float32), weight), {}
            )
            with dispatch.policy(max_error=max_error, strategy="predict"):
                chosen = resolved(definition, arguments)
            assert chosen.call is not None
            prepared = [
                running.prepared(
                    definition,
                    kernel,
                    kernel.configs_for(chosen.call, chosen.receipt.platform)[0],
                    chosen.call,
                    arguments,
                )
                for kernel in chosen.admitted
            ]
            times = harness.in_turns([run for run, _ in prepared], rounds=5, pause=0)
            results.append(
                harness.result_of("", "the best kernel", times[0], min(times, key=statistics.median), 1 / 1.1)
            )
            expected = definition.reference(**arguments)
            for _, (out,) in prepared:
                harness.check(str(chosen.call), out, expected, 2 * (max_error or 1e-4))
    ninth = sorted(results, key=lambda result: result.ratio)[len(results) // 10]
    work = f"the untuned choice for linear, at worst in 9 of 10 of {len(results)} cases"
    yield Result(work, ninth.peer, ninth.seconds, ninth.peer_seconds, ninth.ratio, ninth.target)
