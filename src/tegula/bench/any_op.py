"""Times every kernel that may run one call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tegula.bench import harness
from tegula.dispatch import Cost, Op, accuracy, platforms, running, samples, selection
from tegula.errors import ArgumentError, TegulaError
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
    """Chosen first. A kernel whose result is wrong is an error, since its time would mean nothing."""
    definition = op.definition
    bound = selection.bind(definition, (), named)
    chosen = selection.resolved(definition, bound)
    call, arguments = chosen.valid_call, samples.materialize(bound)
    if running.is_empty(definition, call):
        raise ArgumentError(f"{call} computes nothing, so there is nothing to time")
    if definition.check_values:
        definition.check_values(**arguments)
    expected, runs = accuracy.expected_of(definition, arguments), []
    for kernel in chosen.admitted:
        config = (
            chosen.config
            if kernel is chosen.admitted[0]
            else kernel.configs_for(call, chosen.receipt.platform)[0]
        )
        run, outputs = running.prepared(definition, kernel, config, call, arguments)
        run()
        if problem := accuracy.excess(accuracy.errors(outputs, expected), chosen.receipt.policy.bounds):
            raise TegulaError(f"{kernel.name} is wrong on {call}: {problem}")
        runs.append(run)
    cost = definition.cost(call) if definition.cost else Cost(0, call.nbytes)
    flops, moved = cost.flops, cost.bytes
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
