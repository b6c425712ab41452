"""The least and greatest value that an integer tile can hold."""

from tegula.compiler import ir
from tegula.compiler.ir import Value

Range = tuple[int, int]

_MAX_DEPTH = 24


def value_range(value: Value) -> Range:
    known: dict[Value, Range] = {}

    def visit(value: Value, depth: int) -> Range:
        if value not in known:
            low, high = limits = value.dtype.limits
            inputs = [x for x in value.operands if not x.dtype.is_float and not x.type.is_memory]
            found = _derive(value, [visit(x, depth + 1) for x in inputs]) if depth < _MAX_DEPTH else None
            known[value] = found if found and low <= found[0] and found[1] <= high else limits
        return known[value]

    return visit(value, 0)


def _derive(value: Value, inputs: list[Range]) -> Range | None:
    """The range before wrapping, where it follows from those of the operands."""
    kind = value.kind
    if kind == "const":
        return int(value.attrs["value"].min()), int(value.attrs["value"].max())
    if kind == "iota":
        return 0, value.size - 1
    if kind in ("bid", "num_blocks"):
        return (0, 2**31 - 2) if kind == "bid" else (1, 2**31 - 1)
    if inputs and (kind in ir.SHAPE_OPS or kind in ("cast", "bitcast", "lookup", "materialize")):
        return inputs[0]
    if kind in ("cat", "select"):
        parts = inputs[1:] if kind == "select" else inputs
        return min(low for low, _ in parts), max(high for _, high in parts)
    return _derive_binary(kind, *inputs) if len(inputs) == 2 else None


def _derive_binary(kind: str, left: Range, right: Range) -> Range | None:
    (a, b), (c, d) = left, right
    match kind:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul":
            products = (a * c, a * d, b * c, b * d)
            return min(products), max(products)
        case "min":
            return min(a, c), min(b, d)
        case "max":
            return max(a, c), max(b, d)
        case "and" if a >= 0 or c >= 0:
            return 0, min(high for low, high in (left, right) if low >= 0)
        case "or" | "xor" if a >= 0 and c >= 0:
            return 0, (1 << max(b, d).bit_length()) - 1
        case "shr" if c >= 0:
            return min(a >> c, a >> d), max(b >> c, b >> d)
        case "shl" if a >= 0 and 0 <= c <= d < 64:
            return a << c, b << d
        case "mod" if c > 0:
            return 0, d - 1
        case "floordiv" if a >= 0 and c > 0:
            return a // d, b // c
    return None
