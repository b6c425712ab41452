"""Checks the IR's rules, so that a faulty pass fails here and not in a back end."""

from collections.abc import Sequence

from tegula.compiler import dtypes, ir, opcodes, semantics
from tegula.compiler.errors import TileInternalError
from tegula.compiler.ir import Block, Op, Type, Value

_FLAG = Type(dtypes.bool_)
_ADDRESS = Type(dtypes.int64)
_MOVES = ("select", "cast", "bitcast")


def verify(kernel: ir.KernelIR) -> None:
    shared = _verify_block(kernel.entry, set())
    for block in (kernel.guard, kernel.body):
        _verify_block(block, shared)


def _verify_block(block: Block, outer: set[Value]) -> set[Value]:
    defined = outer | set(block.params)
    for op in block.ops:
        if not defined.issuperset(op.operands):
            raise TileInternalError(
                f"invalid IR: `{op.kind}` uses a value before its definition", op.location
            )
        for region in op.regions:
            _verify_block(region, defined)
        if not _well_typed(op):
            operands, results = (", ".join(map(str, _types(values))) for values in (op.operands, op.results))
            raise TileInternalError(f"invalid IR: {op.kind}({operands}) -> ({results})", op.location)
        defined.update(op.results)
    if not defined.issuperset(block.results):
        raise TileInternalError("invalid IR: a region yields a value that it cannot see")
    return defined


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def _well_typed(op: Op) -> bool:
    positions = opcodes.positions(op.kind, len(op.operands))
    if positions is None or len(op.regions) != opcodes.OPCODES[op.kind].regions:
        return False
    if op.kind in semantics.ELEMENTWISE:
        return _elementwise_well_typed(op)
    if op.regions:
        return _regions_well_typed(op)
    operands = op.operands
    match op.kind:
        case "const":
            return bool(
                (op.attrs["value"].dtype, op.attrs["value"].shape) == (op.result.dtype.numpy, op.result.shape)
            )
        case "broadcast":
            pairs = zip(op.source.shape, op.result.shape, strict=False)
            return len(op.source.shape) in (0, len(op.result.shape)) and all(a in (1, b) for a, b in pairs)
        case "reshape":
            return op.source.size == op.result.size
        case "permute":
            return op.result.shape == tuple(op.source.shape[axis] for axis in op.attrs["axes"])
        case "extract" | "insert":
            return _types(op.indices) == [_ADDRESS] * len(op.source.shape)
        case "cat":
            return sum(part.size for part in operands) == op.result.size
        case "materialize":
            return op.source.type == op.result.type
        case "repack":
            return op.source.size * op.source.dtype.itemsize == op.result.size * op.result.dtype.itemsize
        case "lookup":
            return op.table.shape == (16,) and op.result.type == Type(op.table.dtype, op.codes.shape)
        case "mma" | "mma_scaled":
            x, y, acc = op.x.shape, op.y.shape, op.acc.shape
            if len(op.scales) != 2 * (op.kind == "mma_scaled"):
                return False
            return x[-1] == y[-2] and x[:-2] == y[:-2] and acc == (*x[:-1], y[-1]) == op.result.shape
        case "load" | "store":
            window = ir.Window.of(op)
            tile = op.result if op.kind == "load" else op.tile
            geometry = [_ADDRESS] * (1 + 2 * len(tile.shape))
            return _types(window.operands) == [Type(tile.dtype, is_memory=True), *geometry]
        case "gather" | "scatter" | "atomic":
            memory, offsets, *_ = operands
            tiles = [dtypes.int64, dtypes.bool_] + [memory.dtype] * (len(operands) - 3)
            return memory.type.is_memory and _types(operands[1:]) == [Type(t, offsets.shape) for t in tiles]
        case "check" | "assume":
            return _types(operands) == [_FLAG] + [_ADDRESS] * (len(operands) - 1)
        case "check_index":
            return all(operand.dtype.is_integer and not operand.shape for operand in operands)
    return op.kind != "check_divisor"


def _elementwise_well_typed(op: Op) -> bool:
    inputs = (op.x, op.y) if op.kind == "select" else op.operands
    if any(operand.shape != op.result.shape for operand in op.operands) or len(set(_types(inputs))) != 1:
        return False
    source, result = inputs[0].dtype, op.result.dtype
    if op.kind == "cast":
        return not (source.is_narrow_float or result.is_narrow_float) or dtypes.float32 in (source, result)
    if op.kind == "bitcast":
        return source.itemsize == result.itemsize
    expected = dtypes.bool_ if op.kind in semantics.COMPARISONS else source
    return result is expected and (op.kind in _MOVES or not source.is_narrow_float)


def _regions_well_typed(op: Op) -> bool:
    results = _types(op.results)
    params, yielded = _types(op.regions[0].params), _types(op.regions[0].results)
    operands = _types(op.operands)
    match op.kind:
        case "if":
            return operands == [_FLAG] and all(_types(arm.results) == results for arm in op.regions)
        case "for":
            return operands == [params[0]] * 3 + results and params[1:] == yielded == results
        case "while":
            return operands == yielded == [_FLAG, *results] and params == results
    scalars = [Type(result.dtype) for result in results]
    return params == scalars * 2 and yielded == scalars
