"""Runs a small module's forward on symbols, to learn exactly what it computes.

A symbol has a dtype, but no shape and no values, so the formula that comes out holds for every input.
Only the arithmetic of norms is understood. Anything else raises `Unknown`.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from tegula.runtime.torch_internals import parameters_of
from tegula.torch import swapping

MISSING = "<missing>"
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_FUNCTIONS = ("add", "sub", "mul", "div", "pow", "square", "sqrt", "rsqrt", "mean", "rms_norm", "layer_norm")
_NAMES = {*_FUNCTIONS, *_CASTS, "to", "type", "type_as", "dtype", "torch", "nn", "functional", "F", "super"}
_NAMES |= {"float16", "float32", "float64", "weight", "bias"}


class Unknown(Exception):
    """The message says what could not be followed."""


class Symbol:
    """`term` is a name, or a tuple of an operation and its operands. Sums and products are sorted."""

    def __init__(self, term: Any, dtype: torch.dtype, least_bytes: int = 0) -> None:
        self.term, self.dtype, self.least_bytes = term, dtype, least_bytes or dtype.itemsize

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function.__name__ not in _FUNCTIONS or not isinstance(arguments[0], cls):
            raise Unknown(f"it uses {function.__name__}")
        return getattr(arguments[0], function.__name__)(*arguments[1:], **named or {})

    def __bool__(self) -> bool:
        raise Unknown("it branches on its input")

    def __eq__(self, other: object) -> bool:
        raise Unknown("it compares its input")

    def _of(self, *term: Any) -> Symbol:
        return Symbol(term, self.dtype, self.least_bytes)

    def _with(self, operation: str, other: Any) -> Symbol:
        if not isinstance(other, Symbol | int | float):
            raise Unknown(f"it computes with a {type(other).__name__}")
        other = other if isinstance(other, Symbol) else Symbol(float(other), self.dtype, self.least_bytes)
        operands = [
            operand
            for term in (self.term, other.term)
            for operand in (term[1:] if isinstance(term, tuple) and term[0] == operation else (term,))
            if (operation, operand) not in (("*", 1.0), ("+", 0.0))
        ]
        term = (operation, *sorted(operands, key=repr)) if len(operands) != 1 else operands[0]
        return Symbol(
            term, torch.promote_types(self.dtype, other.dtype), min(self.least_bytes, other.least_bytes)
        )

    def add(self, other: Any) -> Symbol:
        return self._with("+", other)

    def mul(self, other: Any) -> Symbol:
        return self._with("*", other)

    def sub(self, other: Any) -> Symbol:
        return self.add(other * -1)

    def div(self, other: Any) -> Symbol:
        return self.mul(other**-1)

    def pow(self, exponent: Any) -> Symbol:
        if isinstance(self.term, tuple) and self.term[0] == "**" and self.term[2] == 0.5:
            return self._of("**", self.term[1], exponent / 2)
        return self * self if exponent == 2 else self._of("**", self.term, float(exponent))

    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul
    __sub__, __truediv__, __pow__ = sub, div, pow

    def __rtruediv__(self, other: Any) -> Symbol:
        return self.pow(-1).mul(other)

    def _in_place(self, other: Any) -> Symbol:
        raise Unknown("it works in place")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _in_place

    def square(self) -> Symbol:
        return self * self

    def sqrt(self) -> Symbol:
        return self.pow(0.5)

    def rsqrt(self) -> Symbol:
        return self.pow(-0.5)

    def mean(self, dim: Any = None, keepdim: bool = False) -> Symbol:
        if dim not in (-1, (-1,), [-1]) or not keepdim:
            raise Unknown("it averages over something other than the last axis")
        return self._of("mean", self.term)

    def rms_norm(self, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Symbol:
        if len(normalized_shape) != 1:
            raise Unknown("it normalizes over several axes")
        # Halves are normalized in float32, whose epsilon is the default.
        eps = torch.finfo(torch.promote_types(self.dtype, torch.float32)).eps if eps is None else eps
        y = self.mul(self.square().mean(-1, True).add(eps).rsqrt())
        return y if weight is None else y.mul(weight).to(self.dtype)

    def layer_norm(self, *arguments: Any, **named: Any) -> Symbol:
        raise Unknown("torch's own fused kernel is as fast")

    def to(self, dtype: Any) -> Symbol:
        if (
            not isinstance(dtype, torch.dtype)
            or not dtype.is_floating_point
            or dtype.itemsize < self.least_bytes
        ):
            raise Unknown(f"it converts to {dtype}")
        return Symbol(self.term, dtype, self.least_bytes)

    type = to

    def type_as(self, other: Symbol) -> Symbol:
        return self.to(other.dtype)

    def __getattr__(self, name: str) -> Any:
        if name in _CASTS:
            return lambda: self.to(_CASTS[name])
        raise (AttributeError if name.startswith("__") else Unknown)(f"it uses {name}")

    def numbers(self) -> Iterator[Any]:
        pending = [self.term]
        while pending:
            if isinstance(term := pending.pop(), tuple):
                pending += term
            elif not isinstance(term, str) and math.isfinite(term):
                yield term


def fact(module: nn.Module, name: str) -> Any:
    """All that a trace learns from one attribute."""
    parameter = parameters_of(module).get(name)
    return vars(module).get(name, MISSING) if parameter is None else (parameter.dtype, parameter.ndim)


def still_hold(module: nn.Module, facts: dict[str, Any]) -> bool:
    parameters, attributes = parameters_of(module), module.__dict__
    for name, value in facts.items():
        now = fact(module, name) if name in parameters else attributes.get(name, MISSING)
        if now is not value and (type(now) is not type(value) or now != value):
            return False
    return True


def _check_code(function: Any, module: nn.Module) -> None:
    """State outside the module could change the formula after it has been traced."""
    if not isinstance(function, FunctionType):
        raise Unknown("its forward is no Python function")
    outside = inspect.getclosurevars(function)
    strange = {
        name for name in function.__code__.co_names if name not in _NAMES and not hasattr(module, name)
    }
    strange |= {name for name, value in outside.globals.items() if not isinstance(value, ModuleType)}
    if strange := strange | (outside.nonlocals.keys() - {"__class__"}):
        raise Unknown(f"it uses {', '.join(sorted(strange))}")


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, bool | int | float | str | torch.dtype)


def trace(module: nn.Module, dtype: torch.dtype, facts: dict[str, Any]) -> Symbol:
    """The result for the input `"x"`. A parameter is its name after a dot. `facts` gets what was read."""
    stock = swapping.stock_class(module)

    def read(shadow: Any, name: str) -> Any:
        if name == "__class__":
            return type(shadow)
        facts[name] = fact(module, name)
        if name in parameters_of(module) or name in vars(module) or not hasattr(stock, name):
            value = getattr(module, name)
            if isinstance(value, nn.Parameter) and value.ndim == 1 and value.is_floating_point():
                return Symbol(f".{name}", value.dtype, min(value.dtype.itemsize, dtype.itemsize))
        elif callable(value := object.__getattribute__(shadow, name)):
            for each in (vars(base)[name] for base in stock.__mro__[:-1] if name in vars(base)):
                if each is not nn.Module.forward:
                    _check_code(getattr(each, "__func__", each), module)
            return value
        if not _is_constant(value):
            del facts[name]
            raise Unknown(f"it reads {name}, a {type(value).__name__}")
        return value

    def write(shadow: Any, name: str, value: Any) -> None:
        raise Unknown(f"it sets {name}")

    shadow = object.__new__(
        type(stock)(stock.__name__, (stock,), {"__getattribute__": read, "__setattr__": write})
    )
    try:
        result = shadow.forward(Symbol("x", dtype))
    except (AttributeError, TypeError, ValueError, RuntimeError, ArithmeticError) as error:
        raise Unknown(f"its forward cannot be followed ({error})") from None
    if not isinstance(result, Symbol):
        raise Unknown("it does not give one tensor")
    return result
