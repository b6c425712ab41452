"""Measures the kernels and configurations that could run a call, and keeps the winner."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tegula.dispatch import accuracy, records, running
from tegula.dispatch.calls import NoKernelError
from tegula.dispatch.registry import Config, Definition, Kernel
from tegula.dispatch.selection import Selection
from tegula.runtime import compilation, timing

log = logging.getLogger("tegula.dispatch")


class Trial(NamedTuple):
    kernel: Kernel
    config: Config | None
    timing: timing.Timing | None
    dropped: str | None = None
    """Why it was not timed."""


def measure(definition: Definition, selection: Selection, arguments: Mapping[str, Any]) -> list[Trial]:
    """Fastest first, then those that were dropped. The caller's arrays are left as they are."""
    call, policy = selection.call, selection.receipt.policy
    assert call is not None
    compilation.refuse_if_forbidden(f"{call} is not tuned")
    expected = accuracy.expected_of(definition, arguments)
    # Every kernel's default comes before any kernel's variants, in case the budget runs out.
    columns = ([(kernel, config) for config in kernel.configs_for(call)] for kernel in selection.admitted)
    entrants = [entrant for row in itertools.zip_longest(*columns) for entrant in row if entrant]
    runs: dict[int, Callable[[], None]] = {}
    dropped, spent = [], 0.0
    for number, (kernel, config) in enumerate(entrants):
        if runs and spent > policy.tuning_budget:
            dropped.append(Trial(kernel, config, None, "the time budget ran out"))
            continue
        copies = {
            name: timing.private_copy(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()
        }
        run, outputs = running.prepared(definition, kernel, config, call, copies)
        compiling, start = compilation.stats(), time.perf_counter()
        try:
            run()
            spent += time.perf_counter() - start - _compile_seconds_since(compiling)
            problem = accuracy.excess(accuracy.errors(outputs, expected), policy.bounds)
        except Exception as error:
            problem = f"it raised {type(error).__name__}: {error}"
        if problem:
            log.warning("tuning %s dropped %s %s: %s", call, kernel.name, config or "", problem)
            dropped.append(Trial(kernel, config, None, problem))
        else:
            runs[number] = run
    timings = timing.race(runs, max(0.0, policy.tuning_budget - spent))
    return [Trial(*entrants[number], measured) for number, measured in timings.items()] + dropped


def _compile_seconds_since(before: compilation.Stats) -> float:
    now = compilation.stats()
    return now.front_end_seconds + now.back_end_seconds - before.front_end_seconds - before.back_end_seconds


def tune(definition: Definition, selection: Selection, arguments: Mapping[str, Any]) -> list[Trial]:
    trials = measure(definition, selection, arguments)
    best = trials[0]
    if selection.call is None or best.timing is None:
        causes = "; ".join(f"{trial.kernel.name}: {trial.dropped}" for trial in trials)
        raise NoKernelError(f"tuning {selection.call} dropped every kernel ({causes})")
    records.keep(
        selection.call,
        selection.admitted,
        selection.receipt.platform,
        best.kernel,
        best.config,
        best.timing.median,
    )
    definition.plans.clear()
    return trials
