"""Selection for symbolic sizes: the choice is made for their hints, and guarded on what it depends on."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tegula.dispatch import filters, records, selection, tuning
from tegula.dispatch.calls import Call, describe, leaves, mapped
from tegula.dispatch.registry import Band, Definition
from tegula.dispatch.selection import Contest, Selection
from tegula.runtime import recording, sizes, symbolic
from tegula.runtime.arrays import Spec
from tegula.runtime.symbolic import Guard, SymInt


def resolved(definition: Definition, arguments: Mapping[str, Any], kernel: Any) -> Selection:
    """As `selection.resolved`, for placeholders. The call that it gives has their sizes."""
    described = {name: mapped(symbolic.pinned, describe(name, value)) for name, value in arguments.items()}
    hints = {name: _with_sizes(value, symbolic.hint_of) for name, value in described.items()}
    with recording.into(None):
        chosen = selection.resolved(definition, hints, kernel=kernel)
        chosen = tuning.settled(definition, chosen, hints, kernel)
    try:
        call = selection.call_of(definition, described)
        _guard(chosen, call)
    except Exception:  # A contract or a filter may need real integers.
        _with_sizes(tuple(described.values()), symbolic.pinned)
        return chosen
    return dataclasses.replace(chosen, call=call)


def _with_sizes(value: Any, change: Callable[[Any], Any]) -> Any:
    def changed(x: Any) -> Any:
        if not isinstance(x, Spec):
            return x
        return Spec(tuple(map(change, x.shape)), x.dtype, tuple(map(change, x.strides)), x.device)

    return mapped(changed, value)


def _guard(chosen: Selection, call: Call) -> None:
    """Asks of the symbolic call all that was asked of the real one. Each answer leaves its guards."""
    contest, winner, real = chosen.contest, chosen.admitted[0], chosen.valid_call
    assert contest is not None
    policy, oracle = contest.policy, contest.definition.oracle

    def answers(call: Call) -> Iterator[Any]:
        yield (
            call.regime,
            call.features,
            list(call.outputs),
            winner.configs_for(call, contest.platform)[: None if chosen.is_tuned else 1],
        )
        for kernel in contest.refusals:
            refusal = filters.refusal(
                kernel, call, contest.platform, policy, is_forced=kernel in contest.forced
            )
            yield refusal is None and (
                not oracle or float(oracle(call, kernel, contest.platform) or 0) or True
            )

    if list(answers(call)) != list(answers(real)):
        raise ValueError("the sizes were told from integers")
    if policy.deterministic:
        return
    has_choices = len(chosen.admitted) > 1 or winner.configs is not None
    if policy.strategy == "autotune" or (policy.strategy == "auto" and has_choices and records.exist()):
        records.buckets(call)
    if sum(kernel.band is not Band.REFERENCE for kernel in contest.ranked) > 1 and not chosen.is_tuned:
        _guard_ranking(contest, call)


def _guard_ranking(contest: Contest, call: Call) -> None:
    """Costs are floats, which leave no guards. A winner at both ends of a range is taken to win within it."""
    variables = dict(_free_variables(call))
    for bits in (0, 2):
        steps = {name: 1 << max(0, (x.hint - 1).bit_length() - 1 - bits) for name, x in variables.items()}
        highs = {name: -(-x.hint // steps[name]) * steps[name] for name, x in variables.items()}
        lows = {name: high - steps[name] + 1 for name, high in highs.items()}
        if all(contest.winner_for(_at(call, end)) is contest.ranked[0] for end in (lows, highs)):
            for name, variable in variables.items():
                variable.require_within(lows[name], highs[name])
            return
    for variable in variables.values():
        int(variable)


def _symbols(call: Call) -> Iterator[SymInt]:
    specs = (x for x in leaves(call.arguments).values() if isinstance(x, Spec))
    extents: list[Any] = [extent for spec in specs for extent in spec.shape]
    return (extent for extent in extents if type(extent) is SymInt)


def _free_variables(call: Call) -> Iterator[tuple[str, SymInt]]:
    for extent in _symbols(call):
        for name in sizes.variables(extent.size):
            variable = extent.guards.variables[name]
            if (
                type(variable.size) is not int
                and Guard("==", variable.size - variable.hint) not in extent.guards
            ):
                yield name, variable


def _at(call: Call, values: Mapping[str, int]) -> Call:
    def evaluated(size: Any) -> Any:
        if type(size) is not SymInt:
            return size
        hints = {name: size.guards.variables[name].hint for name in sizes.variables(size.size)}
        return sizes.evaluate(size.size, hints | dict(values))

    return dataclasses.replace(
        call,
        arguments={name: _with_sizes(x, evaluated) for name, x in call.arguments.items()},
        outputs={name: _with_sizes(x, evaluated) for name, x in call.outputs.items()},
        sizes={name: evaluated(size) for name, size in call.sizes.items()},
    )
