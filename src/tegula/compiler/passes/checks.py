"""Puts each check in the cheapest place that accepts and refuses the same launches.

In order of preference a check is proved, moved to the launcher, hoisted out of loops, or left.
An index that is monotonic in each loop counter and block index has its extremes at the corners
of their ranges, so checking the corners is exact.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from tegula.compiler import dtypes, ir
from tegula.compiler.builder import Builder
from tegula.compiler.errors import Location, TileValueError
from tegula.compiler.ir import Block, Op, Type, Value
from tegula.compiler.ranges import value_range

_MAX_VARIABLES = 4
_MONOTONIC = ("add", "sub", "mul", "neg", "min", "max", "floordiv", "ceildiv", "cast")


class KeptCheck(NamedTuple):
    location: Location | None
    reason: str


@dataclass(frozen=True)
class CheckReport:
    """How many of a kernel's bounds and division checks went each way."""

    proved: int
    at_launch: int
    hoisted: int
    in_place: int
    kept: tuple[KeptCheck, ...]
    """Why each hoisted or unmoved check is still inside the kernel."""

    def __str__(self) -> str:
        counts = f"{self.proved} proved, {self.at_launch} at launch, {self.hoisted} hoisted"
        reasons = (f"  line {kept.location and kept.location.line}: {kept.reason}" for kept in self.kept)
        return "\n".join([f"checks: {counts}, {self.in_place} in place", *reasons])


@dataclass(frozen=True)
class _Lift:
    """A check on its way out: the loops and branches that it has left, and what it now ranges over."""

    left: tuple[tuple[Op, Block], ...] = ()
    variables: tuple[Value, ...] = ()


def place_checks(builder: Builder, *, move: bool) -> CheckReport:
    builder.forget_shared()
    return _Placer(builder, move).run()


def _inputs(value: Value) -> set[Value]:
    """`value` and all that it is computed from by pure scalar ops."""
    found, pending = set(), [value]
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += value.operands if value.op and value.op.is_pure_scalar else ()
    return found


def _sources(value: Value) -> set[Value]:
    """The parameters, counters, block indices and loaded values that `value` depends on."""
    return {x for x in _inputs(value) if x.kind == "bid" or not (x.op and x.op.is_pure_scalar)}


def _monotonic(value: Value, variable: Value) -> bool:
    if value is variable:
        return True
    moving = [operand for operand in value.operands if variable in _inputs(operand)]
    if not moving:
        return True
    if value.kind not in _MONOTONIC or len(moving) > 1 or value.dtype not in (dtypes.int32, dtypes.int64):
        return False
    if value.kind.endswith("div") and moving[0] is not value.x:
        return False
    # Corners are evaluated in 64 bits, which shows a 32-bit overflow but not a 64-bit one.
    exact = value.dtype is dtypes.int32 or value_range(value) != dtypes.int64.limits
    return exact and _monotonic(moving[0], variable)


class _Placer:
    def __init__(self, builder: Builder, move: bool) -> None:
        self.builder, self.kernel, self.move = builder, builder.kernel, move
        self.owners = ir.owners(self.kernel)
        self.counts: Counter[str] = Counter()
        self.kept: list[KeptCheck] = []

    def run(self) -> CheckReport:
        self._visit(self.kernel.body)
        ways = {way: self.counts[way] for way in ("proved", "at_launch", "hoisted", "in_place")}
        return CheckReport(kept=tuple(self.kept), **ways)

    def _visit(self, block: Block) -> None:
        """Rebuilds `block`, so that a check hoisted into it lands just before the loop that it left."""
        ops, block.ops = block.ops, []
        for op in ops:
            for region in op.regions:
                self._visit(region)
            if op.kind == "check_index" or (op.kind == "check" and op.attrs["site"].role != "assertion"):
                self._place(op, block)
            else:
                block.ops.append(op)

    def _place(self, check: Op, block: Block) -> None:
        is_precondition = check.attrs["site"].role == "precondition"
        if (self.move or is_precondition) and self._is_proved(check):
            self.counts["proved"] += not is_precondition
            return
        lift, home, reason = _Lift(), block, "moving checks is switched off"
        if self.move or is_precondition:
            lift, home, reason = self._lift(check, block)
        if is_precondition:
            if home is not self.kernel.guard or lift.left:
                message = (
                    "a precondition may depend only on arguments and the grid, outside any loop or branch"
                )
                raise TileValueError(message, check.location)
        elif home is self.kernel.guard:
            self.counts["at_launch"] += 1
        else:
            self.counts["hoisted" if lift.left else "in_place"] += 1
            self.kept.append(KeptCheck(check.location, reason))
        self.builder.location = check.location
        with self.builder.inside(home):
            self._emit(check, lift)

    def _is_proved(self, check: Op) -> bool:
        if check.kind == "check":
            return check.condition.constant is True
        index, limit = check.operands
        low, high = value_range(index)
        if low >= 0 and high < value_range(limit)[0]:
            return True
        if index.kind == "bid":
            counts = (count for axis, count in self.builder.block_counts if axis == index.attrs["axis"])
            return any(self._equal(count, limit) for count in counts)
        loop = self.owners.get(index.block)
        if loop is None or loop.kind != "for" or index is not index.block.params[0]:
            return False
        start, stop, step = loop.bounds
        return value_range(start)[0] >= 0 and value_range(step)[0] > 0 and self._is_at_most(stop, limit)

    def _is_at_most(self, value: Value, limit: Value) -> bool:
        if self._equal(value, limit) or value_range(value)[1] <= value_range(limit)[0]:
            return True
        return value.kind == "min" and any(self._is_at_most(each, limit) for each in value.operands)

    def _equal(self, left: Value, right: Value) -> bool:
        left, right = self.builder.canonical(left), self.builder.canonical(right)
        if left is right or left.kind != "ceildiv" or right.kind != "ceildiv":
            return left is right
        return all(map(self._equal, left.operands, right.operands))

    def _lift(self, check: Op, block: Block) -> tuple[_Lift, Block, str]:
        """Moves out as far as is exact. Leaving a branch pays only if a loop or the grid is left too."""
        lift, best = _Lift(), (_Lift(), block)
        subject = check.condition if check.kind == "check" else check.index
        while True:
            owner = self.owners.get(block)
            if owner is None:
                counters = [x for x in _sources(subject) if x.kind == "bid"]
                counters.sort(key=lambda bid: bid.attrs["axis"])
            else:
                counters = block.params[:1] if owner.kind == "for" else []
            if reason := self._obstacle(check, lift, block, counters):
                return *best, reason
            used = tuple(x for x in counters if x in _inputs(subject))
            lift = dataclasses.replace(lift, variables=lift.variables + used)
            if owner is None or block.parent is None:
                return lift, self.kernel.guard, ""
            lift = dataclasses.replace(lift, left=(*lift.left, (owner, block)))
            block = block.parent
            best = (lift, block) if owner.kind == "for" else best

    def _obstacle(self, check: Op, lift: _Lift, block: Block, counters: list[Value]) -> str:
        owner = self.owners.get(block)
        if owner is not None and owner.kind not in ("for", "if"):
            return "it is inside a `while` loop, or a loop that can end early"
        scope = "the block" if owner is None else "a loop" if owner.kind == "for" else "a branch"

        def varies(value: Value) -> bool:
            return any(source.block is block for source in _sources(value))

        heads = ([left.condition] if left.kind == "if" else left.bounds for left, _ in lift.left)
        if any(map(varies, itertools.chain(*heads))):
            return f"whether it runs depends on {scope}"
        if check.kind == "check":
            return f"its operand is computed in {scope}" if any(map(varies, check.operands)) else ""
        index, limit = check.operands
        if varies(limit):
            return f"the array's extent is computed in {scope}"
        if any(source.block is block and source not in counters for source in _sources(index)):
            return f"the index is loaded from memory or carried through {scope}"
        if not all(_monotonic(index, counter) for counter in counters):
            return f"the index does not rise or fall steadily with {scope}"
        if len(lift.variables) + len(counters) > _MAX_VARIABLES:
            return "the index has too many variables"
        return ""

    def _emit(self, check: Op, lift: _Lift) -> None:
        builder = self.builder
        idle = builder.constant(False, dtypes.bool_)
        for owner, region in lift.left:
            idle = builder.map("or", idle, self._skips(owner, region))
        site = check.attrs["site"]
        if check.kind == "check":
            builder.append("check", [builder.map("or", idle, check.condition), *check.details], site=site)
            return
        limit = builder.cast(check.limit, dtypes.int64)
        # The length of a 64-bit range can wrap, and then its last counter is unknown.
        loops = (self.owners[x.block] for x in lift.variables if x.dtype is dtypes.int64)
        countable = [builder.map("lt", 0, self._trip_count(loop)) for loop in loops]
        for corner in itertools.product(*map(self._extremes, lift.variables)):
            fits = list(countable)
            index = self._widened(check.index, dict(zip(lift.variables, corner, strict=True)), fits)
            ok = builder.map("and", builder.map("le", 0, index), builder.map("lt", index, limit))
            for flag in fits:
                ok = builder.map("and", ok, flag)
            builder.append("check", [builder.map("or", idle, ok), index, limit], site=site)

    def _skips(self, owner: Op, region: Block) -> Value:
        builder = self.builder
        if owner.kind == "if":
            return builder.map("xor", owner.condition, region is owner.regions[0])
        start, stop, step = owner.bounds
        is_rising = builder.map("lt", 0, step)
        return builder.map(
            "select", is_rising, builder.map("le", stop, start), builder.map("le", start, stop)
        )

    def _trip_count(self, loop: Op) -> Value:
        start, stop, step = (self.builder.cast(bound, dtypes.int64) for bound in loop.bounds)
        return self.builder.map("ceildiv", self.builder.map("sub", stop, start), step)

    def _extremes(self, variable: Value) -> tuple[Value, Value]:
        builder = self.builder
        if variable.kind == "bid":
            count = builder.pure("num_blocks", (), Type(dtypes.int32), axis=variable.attrs["axis"])
            return builder.constant(0, dtypes.int64), builder.map("sub", builder.cast(count, dtypes.int64), 1)
        loop = self.owners[variable.block]
        start, _, step = (builder.cast(bound, dtypes.int64) for bound in loop.bounds)
        return start, builder.map(
            "add", start, builder.map("mul", builder.map("sub", self._trip_count(loop), 1), step)
        )

    def _widened(self, value: Value, corner: dict[Value, Value], fits: list[Value]) -> Value:
        """`value` at a corner, in 64 bits. `fits` gains a flag for each step that could have wrapped."""
        builder = self.builder
        if value in corner:
            return corner[value]
        if corner.keys().isdisjoint(_inputs(value)):
            return builder.cast(value, dtypes.int64)
        operands = [self._widened(operand, corner, fits) for operand in value.operands]
        wide = operands[0] if value.kind == "cast" else builder.map(value.kind, *operands)
        fits.append(builder.map("eq", builder.cast(builder.cast(wide, value.dtype), dtypes.int64), wide))
        return wide
