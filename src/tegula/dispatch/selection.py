"""Filters an op's kernels for a call, ranks the rest, and gives the reasons."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tegula.dispatch import filters, overrides, platforms, policies, records, registry
from tegula.dispatch.calls import (
    Call,
    Code,
    InvalidCall,
    InvalidDType,
    describe,
    is_tensor,
    show_call,
    suggestion,
)
from tegula.dispatch.costs import Cost
from tegula.dispatch.overrides import Override
from tegula.dispatch.platforms import Platform
from tegula.dispatch.policies import OBJECTIVES, Policy
from tegula.dispatch.receipts import Candidate, Receipt
from tegula.dispatch.registry import Band, Config, Definition, Kernel
from tegula.errors import ArgumentTypeError, TegulaError

_LOSSES = {
    "override": "the override names another",
    "oracle": "the oracle scored it lower",
    "objective": "another suits the objective better",
    "band": "it is in a lower band",
    "speed": "it is predicted to be slower, or its cost is unknown",
    "priority": "it has a lower priority",
}


@dataclass(frozen=True)
class Selection:
    receipt: Receipt
    call: Call | None = None
    admitted: tuple[Kernel, ...] = ()
    """The kernels that may run, best first."""
    config: Config | None = None
    is_asked_for: bool = False
    """Whether an override, an objective or an oracle made the choice."""
    is_tuned: bool = False
    invalid: InvalidCall | None = None


def bind(definition: Definition, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> dict[str, Any]:
    try:
        bound = definition.signature.bind(*arguments, **named)
    except TypeError as error:
        raise ArgumentTypeError(f"{definition.name}: {error}") from None
    bound.apply_defaults()
    return bound.arguments


def call_of(definition: Definition, described: Mapping[str, Any], regime: str | None = None) -> Call:
    try:
        for role, value in described.items():
            if is_tensor(value) and (flaw := getattr(value, "flaw", lambda: None)()):
                raise InvalidCall(flaw[0], f"`{role}`: {flaw[1]}")
        problem = definition.contract(**described)
        if regime is not None and regime not in definition.regimes:
            raise InvalidCall(
                Code.REGIME, f"it has no regime {regime!r}; {suggestion(regime, definition.regimes)}"
            )
    except InvalidCall as error:
        kind = InvalidDType if error.code is Code.DTYPE else InvalidCall
        raise kind(error.code, f"{definition.name}: {error}") from None
    return Call(
        definition.name, described, problem.sizes, problem.outputs, regime or problem.regime, problem.features
    )


def choose(
    definition: Definition,
    arguments: Mapping[str, Any],
    *,
    kernel: str | Kernel | None = None,
    regime: str | None = None,
    platform: Platform | None = None,
    explains: bool = False,
) -> Selection:
    """A `Kernel` object is final; a name is one override among the others."""
    registry.plugins()
    policy, platform = policies.scope.get().policy_for(definition.name), platform or platforms.this_platform()
    described = {name: describe(name, value) for name, value in arguments.items()}
    try:
        call = call_of(definition, described, regime)
    except InvalidCall as error:
        refused = tuple(
            _candidate(each, None, (error.code, str(error))) for each in definition.kernels.values()
        )
        receipt = _refusing(
            definition, show_call(definition.name, described), regime, str(error), refused, policy, platform
        )
        return Selection(receipt, invalid=error)
    override = (
        Override(call.op, kernel.name, "select")
        if isinstance(kernel, Kernel)
        else overrides.applicable(call, kernel)
    )
    if override is not None and override.choice in OBJECTIVES:
        policy, override = dataclasses.replace(policy, objective=override.choice), None
    return _Contest(definition, call, policy, platform, override, explains).selection()


def _candidate(kernel: Kernel, call: Call | None, refusal: filters.Refusal | None) -> Candidate:
    return Candidate(
        name=kernel.name,
        solution=kernel.solution,
        band=kernel.band.name.lower(),
        rejection_code=refusal and str(refusal[0]),
        diagnostic=refusal[1] if refusal else "",
        specialized=call is not None and call.regime in kernel.regimes,
        precision=kernel.precision,
    )


def _refusing(
    definition: Definition,
    call: str,
    regime: str | None,
    reason: str,
    candidates: tuple[Candidate, ...],
    policy: Policy,
    platform: Platform,
) -> Receipt:
    return Receipt(
        op=definition.name,
        call=call,
        regime=regime,
        selected=None,
        route=None,
        specialized=False,
        reason=reason,
        candidates=candidates,
        policy=policy,
        platform=platform,
    )


class _Contest:
    def __init__(
        self,
        definition: Definition,
        call: Call,
        policy: Policy,
        platform: Platform,
        override: Override | None,
        explains: bool,
    ) -> None:
        self.definition, self.call, self.policy, self.override = definition, call, policy, override
        kernels = list(definition.kernels.values())
        choice = override and override.choice
        self.forced = [k for k in kernels if k.name == choice] or [k for k in kernels if k.solution == choice]
        self.refusals = {
            kernel: filters.refusal(kernel, call, platform, policy, is_forced=kernel in self.forced)
            for kernel in kernels
        }
        able = [kernel for kernel in kernels if self.refusals[kernel] is None]
        self.costs = {kernel: self._cost(kernel, platform) for kernel in able}
        # Measuring the machine takes a moment, so a call does it only if times could decide.
        bands = [kernel.band for kernel in able]
        if explains or len(set(bands)) < len(bands) or policy.objective in ("latency", "throughput"):
            platform = dataclasses.replace(platform, roofline=platforms.roofline_of(platform))
        self.platform = platform
        self.scores = {kernel: self._score(kernel) for kernel in able}
        self.ranked = sorted(able, key=self._rank)

    def _cost(self, kernel: Kernel, platform: Platform) -> Cost | None:
        try:
            cost: Cost | None = kernel.cost and kernel.cost(self.call, platform)
        except (ArithmeticError, ValueError) as error:
            if isinstance(error, TegulaError):
                raise
            return None
        is_usable = (
            cost is not None and cost.efficiency > 0 and all(0 <= x < math.inf for x in vars(cost).values())
        )
        return cost if is_usable else None

    def _seconds(self, kernel: Kernel) -> float | None:
        cost, roofline = self.costs.get(kernel), self.platform.roofline
        return cost.seconds(roofline) if cost and roofline else None

    def _score(self, kernel: Kernel) -> dict[str, float | None]:
        seconds, cost = self._seconds(kernel), self.costs[kernel]
        # A time depends on the batch, so a choice that looked at it would not be invariant.
        speed = None if seconds is None or self.policy.deterministic else -seconds
        suitability = {
            "default": 0,
            "latency": speed,
            "throughput": None if speed is None or cost is None else speed + cost.overhead,
            "portability": None
            if kernel.band is Band.REFERENCE
            else (kernel.band is Band.PORTABLE) - kernel.platform.demands,
            "determinism": None
            if kernel.band is Band.REFERENCE
            else kernel.precision.invariant + kernel.precision.bit_stable,
            "debug": int(kernel.band is Band.REFERENCE),
        }
        oracle = self.definition.oracle
        return {
            "override": int(kernel in self.forced),
            "oracle": (oracle and oracle(self.call, kernel)) or 0,
            "objective": suitability[self.policy.objective],
            "band": int(kernel.band),
            "speed": speed,
            "priority": kernel.priority,
        }

    def _rank(self, kernel: Kernel) -> tuple[Any, ...]:
        return *(math.inf if key is None else -key for key in self.scores[kernel].values()), kernel.name

    def _deciding_key(self, winner: Kernel, loser: Kernel) -> str | None:
        return next(
            (key for key, score in self.scores[winner].items() if score != self.scores[loser][key]), None
        )

    def _why_it_won(self, winner: Kernel) -> str:
        if self.override is not None:
            return f"{self.override.source} names {self.override.choice}"
        if len(self.ranked) == 1:
            return "no other kernel can run this call"
        runner_up = self.ranked[1]
        return f"it beats {runner_up.name} on {self._deciding_key(winner, runner_up) or 'the order of their names'}"

    def _candidates(self, winner: Kernel | None, reason: str) -> tuple[Candidate, ...]:
        found = []
        for kernel in self.ranked:
            key = self._deciding_key(winner, kernel) if winner else "override"
            is_upset = winner is not None and self._rank(kernel) < self._rank(winner)
            loss = (
                "it measured slower"
                if is_upset
                else _LOSSES.get(key or "", "it ties, and its name comes later")
            )
            found.append(
                dataclasses.replace(
                    _candidate(kernel, self.call, None),
                    diagnostic=reason if kernel is winner else loss,
                    cost=self.costs[kernel],
                    predicted_seconds=self._seconds(kernel),
                    score=self.scores[kernel],
                )
            )
        return (*found, *(_candidate(kernel, self.call, why) for kernel, why in self.refusals.items() if why))

    def _rivals(self, admitted: list[Kernel]) -> list[Kernel]:
        """Those that a measurement may choose among: it replaces bands and predictions, not what was asked for."""
        keys = ("oracle",) if self.policy.objective in ("latency", "throughput") else ("oracle", "objective")
        level = [
            k for k in admitted if all(self.scores[k][key] == self.scores[admitted[0]][key] for key in keys)
        ]
        return [kernel for kernel in level if kernel is admitted[0] or kernel.band is not Band.REFERENCE]

    def selection(self) -> Selection:
        call, policy = self.call, self.policy
        admitted = [kernel for kernel in self.ranked if self.override is None or kernel in self.forced]
        if not admitted:
            reason = "every kernel was refused"
            if self.override is not None:
                causes = "; ".join(
                    f"{kernel.name}: {why[1]}" for kernel in self.forced if (why := self.refusals[kernel])
                )
                reason = f"{self.override.source} names {self.override.choice}, which was refused ({causes})"
            candidates = self._candidates(None, reason)
            return Selection(
                _refusing(self.definition, str(call), call.regime, reason, candidates, policy, self.platform),
                call,
            )
        winner, reason = admitted[0], self._why_it_won(admitted[0])
        config, rivals = winner.configs_for(call)[0], self._rivals(admitted)
        record = (
            records.find(call, rivals, self.platform)
            if policy.strategy != "predict" and not policy.deterministic
            else None
        )
        if record is not None:
            (winner, config), reason = record, "it measured fastest when this shape was tuned"
        receipt = Receipt(
            op=call.op,
            call=str(call),
            regime=call.regime,
            selected=winner.name,
            config=None if config is None else dict(config),
            route=f"{winner.solution}/{winner.name}/{call.regime}",
            specialized=call.regime in winner.regimes,
            reason=reason,
            candidates=self._candidates(winner, reason),
            policy=policy,
            platform=self.platform,
        )
        is_asked_for = (
            self.override is not None or policy.objective == "debug" or bool(self.scores[winner]["oracle"])
        )
        return Selection(
            receipt,
            call,
            (winner, *(k for k in rivals if k is not winner)),
            config,
            is_asked_for,
            record is not None,
        )
