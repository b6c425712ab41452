"""Times every kernel that may run one call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula.bench import harness
from tegula.dispatch import Op, accuracy, api, platforms, running, selection
from tegula.dispatch.op import resolved
from tegula.errors import TegulaError
from tegula.runtime.timing import Timing


@dataclass(frozen=True)
class Speed:
    call: str
    kernel: str
    median_seconds: float
    spread_seconds: float
    gb_per_s: float
    gflop_per_s: float
    roofline_share: float
    """It can pass 1: data may sit in the cache, and integers multiply faster than floats."""


def measure(op: Op, named: Mapping[str, Any]) -> list[Speed]:
    definition, rng = op.definition, np.random.default_rng(0)
    bound = selection.bind(definition, (), named)
    chosen = resolved(definition, bound)
    call, arguments = chosen.call, {name: api.materialize(value, rng) for name, value in bound.items()}
    assert call is not None
    expected, runs = accuracy.expected_of(definition, arguments), []
    for kernel in chosen.admitted:
        config = chosen.config if kernel is chosen.admitted[0] else kernel.configs_for(call)[0]
        run, outputs = running.prepared(definition, kernel, config, call, arguments)
        run()
        if problem := accuracy.excess(accuracy.errors(outputs, expected), chosen.receipt.policy.bounds):
            raise TegulaError(f"{kernel.name} is wrong on {call}: {problem}")
        runs.append(run)
    flops, moved = (
        ((cost := definition.cost(call)).flops, cost.bytes) if definition.cost else (0, call.nbytes)
    )
    roofline = platforms.roofline_of(platforms.this_platform())
    ideal = max(flops / roofline.flops_per_second, moved / roofline.bytes_per_second)
    timings = map(Timing, harness.in_turns(runs))
    return [
        Speed(
            str(call),
            kernel.name,
            t.median,
            t.spread,
            moved / t.median / 1e9,
            flops / t.median / 1e9,
            ideal / t.median,
        )
        for kernel, t in zip(chosen.admitted, timings, strict=True)
    ]
