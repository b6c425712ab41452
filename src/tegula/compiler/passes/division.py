"""Makes integer division by zero an error, except in padding that no store can reach."""

from tegula.compiler import dtypes, ir
from tegula.compiler.builder import Builder
from tegula.compiler.demand import Demand
from tegula.compiler.errors import DivisionError
from tegula.compiler.ir import Block, Type, Value


def check_divisions(builder: Builder) -> None:
    if any(op.kind == "check_divisor" for op in builder.kernel.walk()):
        builder.forget_shared()
        _check_block(builder, builder.kernel.body, Demand(builder.kernel))


def _check_block(builder: Builder, block: Block, demand: Demand) -> None:
    ops, block.ops = block.ops, []
    for op in ops:
        for region in op.regions:
            _check_block(builder, region, demand)
        if op.kind != "check_divisor":
            block.ops.append(op)
            continue
        divisor, quotient = op.divisor, op.quotient
        builder.location = op.location
        with builder.inside(block):
            fine = builder.map("ne", divisor, 0)
            for axis, extents in enumerate(demand.extents(quotient)):
                fine = builder.map("or", fine, _beyond(builder, divisor.shape, axis, extents))
            site = ir.CheckSite(DivisionError, lambda: "integer division by zero", op.location, "division")
            builder.append("check", [all_true(builder, fine)], site=site)


def _beyond(builder: Builder, shape: ir.Shape, axis: int, extents: tuple[Value, ...] | None) -> Value:
    beyond = builder.constant(bool(extents), dtypes.bool_, shape)
    for extent in extents or ():
        past = builder.map("le", builder.broadcast(extent, shape), builder.iota(shape, axis, dtypes.int64))
        beyond = builder.map("and", beyond, past)
    return beyond


def all_true(builder: Builder, flags: Value) -> Value:
    if flags.kind == "broadcast":
        return all_true(builder, flags.source)
    flag = Type(dtypes.bool_)
    while flags.shape:
        with builder.region() as both:
            both.results = [builder.map("and", both.add_param(flag), both.add_param(flag))]
        operands = [flags, builder.constant(True, dtypes.bool_)]
        result = Type(dtypes.bool_, flags.shape[:-1])
        flags = builder.append("reduce", operands, [result], [both], axis=len(result.shape)).result
    return flags
