"""Removes what nothing reads, and computes scalars as early as their operands allow."""

from tegula.compiler import ir
from tegula.compiler.ir import Block, Op, Value
from tegula.compiler.opcodes import Effect, kinds_with

_ROOTS = kinds_with(Effect.WRITE, Effect.FENCE, Effect.REPORT, Effect.HINT)


def remove_dead_code(kernel: ir.KernelIR) -> None:
    owners = ir.owners(kernel)
    live: set[Value | Op] = set()
    pending: list[Value | Op] = [op for op in kernel.walk() if op.kind in _ROOTS]
    homes = {op: block for block in (kernel.entry, kernel.guard, kernel.body, *owners) for op in block.ops}
    while pending:
        item = pending.pop()
        if item in live:
            continue
        live.add(item)
        if isinstance(item, Op):
            pending += _needs_of_op(item)
            pending += [owners[homes[item]]] if homes[item] in owners else []
        elif owner := item.op or owners.get(item.block):
            pending += [owner, *_needs_of_value(item, owner)]
    for block in (kernel.entry, kernel.guard, kernel.body):
        _sweep(block, live)


def _needs_of_op(op: Op) -> list[Value]:
    """What an op needs to run at all, whichever of its results are read."""
    match op.kind:
        case "if":
            return list(op.operands)
        case "for":
            return list(op.bounds)
        case "while":
            return [op.condition, op.regions[0].results[0]]
    return [*op.operands, *(result for region in op.regions for result in region.results)]


def _needs_of_value(value: Value, owner: Op) -> list[Value]:
    if owner.kind == "if":
        return [arm.results[owner.results.index(value)] for arm in owner.regions]
    if owner.kind in ir.LOOPS:
        return [part for row in ir.carried(owner) if value in (row.param, row.result) for part in row]
    return []


def _sweep(block: Block, live: set[Value | Op]) -> None:
    block.ops = [op for op in block.ops if op in live]
    for op in block.ops:
        if op.kind == "if" or op.kind in ir.LOOPS:
            keep = [result in live for result in op.results]
            op.results = tuple(_kept(list(op.results), keep))
            for region in op.regions:
                region.results = _kept(region.results, keep)
            if op.kind in ir.LOOPS:
                op.operands = tuple(_kept(list(op.operands), keep))
                op.regions[0].params = _kept(op.regions[0].params, keep)
        for region in op.regions:
            _sweep(region, live)


def _kept(values: list[Value], keep: list[bool]) -> list[Value]:
    """Filters the last `len(keep)` values."""
    flags = [True] * (len(values) - len(keep)) + keep
    return [value for value, flag in zip(values, flags, strict=True) if flag]


def schedule_scalars_early(block: Block) -> None:
    """Makes a store's extent known before its tile is computed, so that loops can stop at it."""
    stage: dict[Op | None, int] = {}
    for place, op in enumerate(block.ops, start=1):
        stage[op] = max((stage.get(x.op, 0) for x in op.operands), default=0) if op.is_pure_scalar else place
        for region in op.regions:
            schedule_scalars_early(region)
    block.ops.sort(key=stage.__getitem__)
