"""Tests each kernel's results and claims against its op's float64 reference."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tegula.compiler.semantics import Array
from tegula.dispatch import accuracy, filters, platforms, registry, running, selection
from tegula.dispatch.calls import Call, describe, kind_of, require_known
from tegula.dispatch.policies import Policy
from tegula.dispatch.precision import BOUNDS, Precision
from tegula.dispatch.registry import Band, Config, Definition, Kernel
from tegula.dispatch.samples import FAMILIES, Sampler
from tegula.runtime import threads

_ANYTHING_GOES = Policy(max_error=float("inf"))


@dataclass
class Verdict:
    op: str
    kernel: str
    claim: Precision
    cases: int = 0
    worst: dict[str, float] = field(default_factory=lambda: dict.fromkeys(BOUNDS, 0.0))
    kinds: set[tuple[str, str]] = field(default_factory=set)
    """Each role with each dtype or format that it was tried on."""
    failures: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """A kernel that no sample reaches, such as one for another platform, has no cases and no failures."""
        return not self.failures


def verify(
    op: Any = None, *, kernel: str | None = None, limit: int | None = None, all_configs: bool = False
) -> list[Verdict]:
    """Runs kernels on their ops' samples, in every family of inputs. `limit` keeps a seeded choice of samples."""
    registry.plugins()
    definitions = registry.all_definitions().values() if op is None else [registry.definition_of(op)]
    if kernel is not None:
        require_known("kernel", kernel, (name for definition in definitions for name in definition.kernels))
    return [verdict for each in list(definitions) for verdict in _verify_op(each, kernel, limit, all_configs)]


def _verify_op(
    definition: Definition, only: str | None, limit: int | None, all_configs: bool
) -> list[Verdict]:
    kernels = [
        k
        for k in definition.kernels.values()
        if k.name == only or (only is None and k.band is not Band.REFERENCE)
    ]
    verdicts = {kernel: Verdict(definition.name, kernel.name, kernel.precision) for kernel in kernels}
    for family in FAMILIES if definition.samples and kernels else ():
        assert definition.samples is not None
        samples = list(definition.samples(Sampler(np.random.default_rng(FAMILIES.index(family)), family)))
        for sample in (
            samples if limit is None else random.Random(0).sample(samples, min(limit, len(samples)))
        ):
            arguments = selection.bind(definition, (), sample)
            case = _Case(definition, arguments)
            for kernel, verdict in verdicts.items():
                if (
                    filters.refusal(
                        kernel, case.call, platforms.this_platform(), _ANYTHING_GOES, is_forced=True
                    )
                    is None
                ):
                    for config in kernel.configs_for(case.call)[: None if all_configs else 1]:
                        problems = case.problems(kernel, config, verdict)
                        verdict.failures += [
                            f"{case.call} on {family} inputs: {problem}" for problem in problems
                        ]
    return list(verdicts.values())


def _same_bits(left: Sequence[Array], right: Sequence[Array]) -> bool:
    return all(a.tobytes() == b.tobytes() for a, b in zip(left, right, strict=True))


class _Case:
    def __init__(self, definition: Definition, arguments: Mapping[str, Any]) -> None:
        self.definition, self.arguments = definition, arguments
        self.call = self._call_of(arguments)
        self.expected = accuracy.expected_of(definition, arguments)

    def _call_of(self, arguments: Mapping[str, Any]) -> Call:
        return selection.call_of(
            self.definition, {name: describe(name, value) for name, value in arguments.items()}
        )

    def _run(self, kernel: Kernel, config: Config | None, arguments: Mapping[str, Any]) -> tuple[Array, ...]:
        run, outputs = running.prepared(self.definition, kernel, config, self._call_of(arguments), arguments)
        for output in outputs:
            output.view(f"u{output.itemsize}")[...] = np.iinfo(
                f"u{output.itemsize}"
            ).max  # An unwritten float shows as NaN.
        if any(output.size for output in outputs):
            run()
        return outputs

    def problems(self, kernel: Kernel, config: Config | None, verdict: Verdict) -> list[str]:
        verdict.cases += 1
        verdict.kinds |= {(role, kind_of(tensor)) for role, tensor in self.call.tensors.items()}
        try:
            return list(self._problems(kernel, config, verdict))
        except Exception as error:
            return [f"it raised {type(error).__name__}: {error}"]

    def _problems(self, kernel: Kernel, config: Config | None, verdict: Verdict) -> Iterator[str]:
        claim, results = kernel.precision, self._run(kernel, config, self.arguments)
        measured = accuracy.errors(results, self.expected)
        verdict.worst = {name: max(worst, measured[name]) for name, worst in verdict.worst.items()}
        if excess := accuracy.excess(measured, vars(claim)):
            yield excess
        if (claim.bit_stable or claim.invariant) and not _same_bits(
            results, self._run(kernel, config, self.arguments)
        ):
            yield "two runs gave different bits"
        if not claim.invariant:
            return
        for count in (1, 3):
            with threads.using(count):
                if not _same_bits(results, self._run(kernel, config, self.arguments)):
                    yield f"its bits changed on {count} threads"
        if (alone := self._last_row()) is not None:
            own_config = kernel.configs_for(self._call_of(alone))[0]
            if not _same_bits([result[-1:] for result in results], self._run(kernel, own_config, alone)):
                yield "a row's bits changed when it ran alone"

    def _last_row(self) -> dict[str, Any] | None:
        rows = {
            name: self.arguments[name] for name in self.definition.batched if self.arguments[name] is not None
        }
        if not rows or any(spec.ndim < 2 for spec in self.call.outputs.values()):
            return None
        return {**self.arguments, **{name: value[-1:] for name, value in rows.items()}}
