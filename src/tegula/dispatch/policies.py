"""What the caller asks of a kernel. A `with` block holds for the thread or task that opened it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import numbers
import threading
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tegula.dispatch import pytorch, registry
from tegula.dispatch.calls import require_known
from tegula.errors import ArgumentError

if TYPE_CHECKING:
    from tegula.dispatch.op import Op

DEFAULT_MAX_ERROR = 1e-4
OBJECTIVES = ("default", "latency", "throughput", "portability", "determinism", "debug")
STRATEGIES = ("auto", "predict", "autotune")


@dataclass(frozen=True)
class Policy:
    max_error: float | None = None
    """The relative L2 error that a kernel may add. None is the default of 1e-4, and infinity is no bound."""
    max_ulp: float | None = None
    max_absolute: float | None = None
    accumulate: str = "float32"
    deterministic: bool = False
    """Unless a block sets it, it follows `torch.use_deterministic_algorithms`."""
    objective: str = "default"
    strategy: str = "auto"
    """`predict` ranks by cost, `autotune` measures, and `auto` uses a stored measurement if there is one."""
    tuning_budget: float = 0.5
    """Seconds of timing for one call's shape."""
    strict: bool = False
    """Forbids falling back to a reference."""

    def __post_init__(self) -> None:
        require_known("objective", self.objective, OBJECTIVES)
        require_known("strategy", self.strategy, STRATEGIES)
        require_known("accumulator", self.accumulate, ("float32", "float64"))
        for name in ("max_error", "max_ulp", "max_absolute", "tuning_budget"):
            bound = getattr(self, name)
            if bound is None and name != "tuning_budget":
                continue
            if not (isinstance(bound, numbers.Real) and float(bound) >= 0):
                raise ArgumentError(f"a policy's {name} must be a number that is not negative, got {bound!r}")
            object.__setattr__(self, name, float(bound))
        for name in ("deterministic", "strict"):
            if not isinstance(flag := getattr(self, name), bool):
                raise ArgumentError(f"a policy's {name} must be True or False, got {flag!r}")

    def to_plain(self) -> dict[str, Any]:
        """For JSON, which has no infinity."""
        return {name: "inf" if value == math.inf else value for name, value in vars(self).items()}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Policy:
        settings: dict[str, Any] = {name: math.inf if x == "inf" else x for name, x in plain.items()}
        return cls(**settings)

    @property
    def bounds(self) -> dict[str, float]:
        """By the name of the guarantee that must meet each."""
        relative = DEFAULT_MAX_ERROR if self.max_error is None else self.max_error
        asked = {"max_relative": relative, "max_ulp": self.max_ulp, "max_absolute": self.max_absolute}
        return {name: bound for name, bound in asked.items() if bound is not None and bound < math.inf}


@dataclass(frozen=True)
class Scope:
    """The `with` blocks that are open, outermost first."""

    settings: tuple[tuple[str | None, tuple[tuple[str, Any], ...]], ...] = ()
    overrides: tuple[tuple[str, str], ...] = ()
    is_whole: bool = False
    """Whether it already holds what is set for the process."""

    def policy_for(self, op: str | None) -> Policy:
        blocks = (pairs for target, pairs in self.settings if target in (None, op))
        settings = {name: value for pairs in blocks for name, value in pairs}
        settings.setdefault("deterministic", pytorch.is_deterministic())
        return Policy(**settings)


# A call's cache key holds the scope by address, so equal scopes should be one object.
_interned = functools.lru_cache(maxsize=256)(lambda scope: scope)
_OUTERMOST = _interned(Scope())
scope: ContextVar[Scope] = ContextVar("scope", default=_OUTERMOST)
_process = Scope(is_whole=True)
_changing = threading.Lock()


def whole_scope() -> Scope:
    """The open blocks, inside what is set for the process."""
    own = scope.get()
    return _process if own is _OUTERMOST else _inside(_process, own)


@functools.lru_cache(maxsize=256)
def _inside(outer: Scope, own: Scope) -> Scope:
    return (
        own if own.is_whole else Scope(outer.settings + own.settings, outer.overrides + own.overrides, True)
    )


@contextlib.contextmanager
def within(inner: Scope) -> Iterator[None]:
    token = scope.set(_interned(inner))
    try:
        yield
    finally:
        scope.reset(token)


def policy(*, op: Op | str | None = None, **settings: Any) -> contextlib.AbstractContextManager[None]:
    """Changes fields of the `Policy` inside a `with` block: for every op, or for `op` alone."""
    return _extended(settings=(_block(op, settings),))


def set_policy(*, op: Op | str | None = None, **settings: Any) -> None:
    """As `policy`, for every thread and beneath any block. With no settings it undoes earlier ones."""
    global _process
    target, pairs = _block(op, settings)
    with _changing:
        # A later value replaces an earlier one, also one that was set for a single op.
        kept = [
            (
                own,
                tuple(
                    pair
                    for pair in old
                    if target not in (None, own) or (settings and pair[0] not in settings)
                ),
            )
            for own, old in _process.settings
        ]
        _process = dataclasses.replace(_process, settings=tuple(x for x in (*kept, (target, pairs)) if x[1]))
    registry.invalidate()


def _block(
    op: Op | str | None, settings: Mapping[str, Any]
) -> tuple[str | None, tuple[tuple[str, Any], ...]]:
    for name in settings:
        require_known("policy setting", name, (field.name for field in dataclasses.fields(Policy)))
    Policy(**settings)
    return None if op is None else registry.definition_of(op).name, tuple(settings.items())


@contextlib.contextmanager
def _extended(*, settings: Any = (), overrides: Any = ()) -> Iterator[None]:
    outer = scope.get()
    with within(Scope(outer.settings + settings, outer.overrides + overrides, outer.is_whole)):
        yield


def override(target: Op | str, choice: str) -> contextlib.AbstractContextManager[None]:
    """Inside a `with` block, runs an op, or `"op.regime"`, with a kernel, a solution or an objective."""
    name = target if isinstance(target, str) else registry.definition_of(target).name
    check_override(name, choice)
    return _extended(overrides=((name, choice),))


def set_override(target: Op | str, choice: str | None) -> None:
    """As `override`, for every thread from now on, beneath any block. None takes it back."""
    global _process
    name = target if isinstance(target, str) else registry.definition_of(target).name
    check_override(name, choice or "default")
    with _changing:
        pairs = dict(_process.overrides) | {name: choice}
        # The last one that fits a call wins, so one for a regime comes after one for its op.
        _process = dataclasses.replace(
            _process, overrides=tuple(sorted((k, x) for k, x in pairs.items() if x))
        )
    registry.invalidate()


def check_override(target: str, choice: str, where: str = "") -> None:
    registry.plugins()
    op, dot, regime = target.partition(".")
    definition = registry.definition_of(op, where)
    if dot:
        require_known(f"regime of {op}", regime, definition.regimes, where)
    kernels = definition.kernels.values()
    choices = {*definition.kernels, *(kernel.solution for kernel in kernels), *OBJECTIVES}
    require_known(f"kernel, solution or objective for {op}", choice, choices, where)


def current_policy(op: Op | str | None = None) -> Policy:
    return whole_scope().policy_for(None if op is None else registry.definition_of(op).name)
