"""Tunes a kernel's configurations by measuring them."""

from __future__ import annotations

import functools
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from tegula.compiler.errors import TileValueError
from tegula.errors import TegulaError
from tegula.runtime import compilation, device_arrays, recording, timing
from tegula.runtime.arrays import Partitioned, address_of, is_array
from tegula.tile.kernels import Kernel

__all__ = ["Measurement", "TuningResult", "exhaustive_search"]

T = TypeVar("T")


@dataclass(frozen=True)
class Measurement(Generic[T]):
    config: T
    mean_us: float
    num_samples: int
    error_margin_us: float
    """Half the width of the mean's 95% confidence interval."""


@dataclass(frozen=True)
class TuningResult(Generic[T]):
    best: Measurement[T]
    successes: Sequence[Measurement[T]]
    """Fastest first."""
    failures: Sequence[tuple[T, type[BaseException], str]]

    def summary(self, *, top_k: int = 10, bottom_k: int = 2) -> str:
        shown = [*self.successes[:top_k], *self.successes[top_k:][::-1][:bottom_k][::-1]]
        lines = [f"{len(self.successes)} configurations ran, {len(self.failures)} failed"]
        lines += [f"{each.mean_us:12.1f} ± {each.error_margin_us:.1f} µs  {each.config}" for each in shown]
        lines += [f"failed: {config}: {message}".splitlines()[0] for config, _, message in self.failures]
        return "\n".join(lines)

    __str__ = summary


def exhaustive_search(
    search_space: Sequence[T],
    stream: Any,
    grid_fn: Callable[[T], tuple[int, ...] | None] | None,
    kernel: Kernel | Callable[[T], Kernel],
    args_fn: Callable[[T], tuple[Any, ...]],
    hints_fn: Callable[[T], dict[str, Any]] | None = None,
    *,
    quiet: bool = False,
    single_run_timeout_sec: float | None = None,
    flush_l2: bool = True,
    budget_sec: float = 1.0,
) -> TuningResult[T]:
    """Times a kernel under each configuration, on copies of its arrays.

    Without `grid_fn` the partitions give the grid. `budget_sec` bounds the timing, not the compiles.
    A configuration whose first run passes `single_run_timeout_sec` fails, once that run has ended.
    `flush_l2` is accepted and changes nothing.
    """
    compilation.refuse_if_forbidden("exhaustive_search would tune a kernel")
    recording.refuse_while_capturing("tuning")
    if hasattr(stream, "synchronize"):
        stream.synchronize()
    configs = list(search_space)
    runs: dict[int, Callable[[], None]] = {}
    failures: list[tuple[T, type[BaseException], str]] = []
    copies: dict[Any, Any] = {}
    for number, config in enumerate(configs):
        try:
            chosen = kernel if isinstance(kernel, Kernel) else kernel(config)
            chosen = chosen.replace_hints(**hints_fn(config)) if hints_fn else chosen
            grid, arguments = grid_fn and grid_fn(config), _copied(tuple(args_fn(config)), copies)
            chosen.compile(*arguments, grid=grid)
            run = functools.partial(chosen.run, grid, arguments)
            if timing.seconds_for(run) > (single_run_timeout_sec or math.inf):
                raise TimeoutError(f"one run took more than {single_run_timeout_sec} s")
            runs[number] = run
        except (TegulaError, TimeoutError) as error:
            failures.append((config, type(error), str(error)))
    if not runs:
        reason = f"the first failure was: {failures[0][2]}" if failures else "the search space is empty"
        raise TileValueError(f"no configuration ran; {reason}")
    successes = [
        _measurement(configs[number], each) for number, each in timing.race(runs, budget_sec).items()
    ]
    result = TuningResult(successes[0], successes, failures)
    if not quiet:
        print(result.summary(), file=sys.stderr)
    return result


def _measurement(config: T, measured: timing.Timing) -> Measurement[T]:
    micros = [1e6 * seconds for seconds in measured.samples]
    margin = 1.96 * statistics.pstdev(micros) / math.sqrt(len(micros))
    return Measurement(config, statistics.fmean(micros), len(micros), margin)


def _copied(argument: Any, copies: dict[Any, Any]) -> Any:
    """One array passed twice is copied once, so that an update in place stays one."""
    if isinstance(argument, Partitioned):
        return argument._replace(array=_copied(argument.array, copies))
    if isinstance(argument, tuple | list):
        return getattr(argument, "_make", type(argument))([_copied(item, copies) for item in argument])
    if hasattr(argument, "__dataclass_fields__") and any(map(is_array, vars(argument).values())):
        return type(argument)(**{name: _copied(item, copies) for name, item in vars(argument).items()})
    if not is_array(argument):
        return argument
    array = device_arrays.viewed(argument, "a tuned argument")
    key = (address_of(device_arrays.shadow_of(array)), array.shape, array.strides, array.dtype)
    if key not in copies and isinstance(array, np.ndarray):
        copies[key] = (array, timing.private_copy(array))
    elif key not in copies:
        copies[key] = (array, device_arrays.mirror(array.storage.queue, array.with_gaps()))
    return copies[key][1]
