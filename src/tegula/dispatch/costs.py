"""What a call costs, and the arithmetic in which kernels described as data state it."""

from __future__ import annotations

import ast
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from tegula.dispatch.calls import Call, require_known
from tegula.dispatch.platforms import Roofline
from tegula.errors import ArgumentError
from tegula.runtime.arrays import Spec

MAX_EXPRESSION_LENGTH = 500


@dataclass(frozen=True)
class Cost:
    flops: float
    bytes: float
    overhead: float = 2e-6
    """Seconds that do not depend on the size."""
    efficiency: float = 1.0
    """The share of the roofline that the kernel reaches. Integer kernels can pass its float32 rate."""

    @property
    def terms(self) -> tuple[float, float, float]:
        """The overhead, and the flops and bytes that would take as long at the roofline itself."""
        return self.overhead, self.flops / self.efficiency, self.bytes / min(self.efficiency, 1.0)

    def seconds(self, roofline: Roofline) -> float:
        overhead, flops, moved = self.terms
        # The two overlap, but never perfectly.
        return overhead + math.hypot(flops / roofline.flops_per_second, moved / roofline.bytes_per_second)


def rank_alike_everywhere(costs: Iterable[Cost]) -> bool:
    """Whether their order is the same under any roofline."""
    pairs = itertools.pairwise(sorted(cost.terms for cost in costs))
    return all(a <= b for low, high in pairs for a, b in zip(low, high, strict=True))


CostFunction = Callable[[Call], Cost]

_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "min": min,
    "max": max,
    "ceil": math.ceil,
    "floor": math.floor,
    "log2": math.log2,
    "sqrt": math.sqrt,
}


def parse(text: str) -> Callable[[Mapping[str, float]], float]:
    """Reads numbers, symbols, + - * / // % **, and min, max, ceil, floor, log2 and sqrt."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise ArgumentError(
            f"a cost expression has at most {MAX_EXPRESSION_LENGTH} characters, not {len(text)}"
        )

    def build(node: ast.expr) -> Callable[[Mapping[str, float]], float]:
        match node:
            case ast.Constant(int(number) | float(number)):
                return lambda symbols: float(number)
            case ast.Name(name):
                return lambda symbols: _symbol(name, symbols, text)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                function, parts = _OPERATORS[type(op)], [build(left), build(right)]
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                function, parts = _OPERATORS[type(op)], [build(operand)]
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                if not arguments or (len(arguments) > 1) != (name in ("min", "max")):
                    raise ArgumentError(
                        f"in the cost {text!r}, {name} cannot take {len(arguments)} arguments"
                    )
                function, parts = _FUNCTIONS[name], [build(argument) for argument in arguments]
            case _:
                raise ArgumentError(f"the cost {text!r} may hold only arithmetic, not {ast.unparse(node)!r}")
        return lambda symbols: float(function(*(part(symbols) for part in parts)))

    try:
        return build(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError) as error:
        raise ArgumentError(f"the cost {text!r} is not an arithmetic expression") from error


def _symbol(name: str, symbols: Mapping[str, float], text: str) -> float:
    require_known("symbol", name, symbols, f"in the cost {text!r}")
    return float(symbols[name])


def from_expressions(expressions: Mapping[str, Any]) -> CostFunction:
    """The symbols are the op's sizes, `nbytes`, and `<role>_nbytes` and `<role>_itemsize` for each tensor."""
    for name in expressions:
        require_known("part of a cost", name, (field.name for field in fields(Cost)))
    if not {"flops", "bytes"} <= expressions.keys():
        raise ArgumentError("a cost needs both `flops` and `bytes`")
    parsed = {name: parse(str(text)) for name, text in expressions.items()}

    def cost(call: Call) -> Cost:
        symbols: dict[str, float] = {"nbytes": call.nbytes, **call.sizes}
        for role, tensor in (call.tensors | dict(call.outputs)).items():
            symbols[f"{role}_nbytes"] = tensor.nbytes
            packed_size = tensor.nbytes / max(1, math.prod(tensor.shape))
            symbols[f"{role}_itemsize"] = tensor.itemsize if isinstance(tensor, Spec) else packed_size
        return Cost(**{name: evaluate(symbols) for name, evaluate in parsed.items()})

    return cost
