"""Norms, known by the formula that their forward computes. Their names play no part."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from tegula import ops
from tegula.runtime import recording
from tegula.runtime.torch_internals import parameters_of
from tegula.torch import swapping, symbols
from tegula.torch.calls import PLAIN, attempt
from tegula.torch.findings import ROWS, Finding, kernel, spec
from tegula.torch.symbols import Symbol, Unknown

# Adding a tensor takes half as long as adding a number, and widens a half to float32 in the same step.
_ONE = torch.ones(1, dtype=torch.float32, device="cpu")


class Norm(NamedTuple):
    is_centered: bool
    eps: float
    weight: str | None
    offset: float
    """Added to the weight, as Gemma adds 1."""
    bias: str | None

    def term(self) -> Any:
        def symbol(name: str) -> Symbol:
            return Symbol(name, torch.float32)

        x = symbol("x") - symbol("x").mean(-1, True) if self.is_centered else symbol("x")
        y = x * (x.square().mean(-1, True) + self.eps).rsqrt()
        y = y * (symbol(f".{self.weight}") + self.offset) if self.weight else y
        return (y + symbol(f".{self.bias}") if self.bias else y).term


def _meaning(module: nn.Module, dtype: torch.dtype, facts: dict[str, Any]) -> Norm:
    result = symbols.trace(module, dtype, facts)
    if result.dtype != dtype:
        raise Unknown(f"it turns {dtype} into {result.dtype}")
    numbers, names = (
        sorted({0.0, *result.numbers()}),
        [None, *(x for x in facts if x in parameters_of(module))],
    )
    for choices in itertools.product((False, True), numbers, names, numbers, names):
        norm = Norm(*choices)
        is_ours = norm.eps >= 0 and (norm.is_centered or not norm.bias) and (norm.weight or not norm.offset)
        if is_ours and norm.term() == result.term:
            return norm
    raise Unknown("its formula is that of no norm that we have")


def _current(module: nn.Module, dtype: torch.dtype) -> Norm | None:
    """Traces again once anything that the forward read has changed, such as `eps` or `training`."""
    known = module.__dict__.setdefault("_tegula_norms", {})
    facts, norm = known.get(dtype, (None, None))
    if facts is not None and symbols.still_hold(module, facts):
        return norm  # type: ignore[no-any-return]
    facts = {}
    try:
        with recording.into(None):
            norm = _meaning(module, dtype, facts)
    except Unknown:
        norm = None
    known[dtype] = facts, norm
    return norm  # type: ignore[no-any-return]


def _norm(module: nn.Module, x: Any) -> Any:
    # A compiler fuses a norm with its neighbours, which it cannot do with ours.
    if type(x) not in PLAIN or is_dynamo_compiling() or not (norm := _current(module, x.dtype)):
        return None
    weight: Any = parameters_of(module)[norm.weight] if norm.weight else None
    # torch's result has the layout of its input, and callers rely on that.
    if not x.is_cpu or x.is_nested or x.layout is not torch.strided or not _is_row_major(x):
        return None
    if norm.offset:
        weight = torch.add(weight, _ONE, alpha=norm.offset)
    if norm.is_centered:
        bias = parameters_of(module)[norm.bias] if norm.bias else None
        return attempt(ops.layer_norm, x, weight, bias, norm.eps)
    return attempt(ops.rms_norm, x, weight, norm.eps)


def _is_row_major(x: Any) -> bool:
    if x.is_contiguous():
        return True
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


def methods(stock: Any) -> dict[str, Any]:
    return swapping.shortcut(stock, _norm)


def recognize(module: nn.Module) -> Finding | None:
    parameters = [x for x in parameters_of(module).values() if x is not None]
    is_named_so = "norm" in type(module).__name__.lower()  # It decides only what the report calls the layer.
    if list(module.children()) or len(parameters) > 2 or any(x.ndim != 1 for x in parameters):
        return Finding("norm", "it has parts that no norm of ours has") if is_named_so else None
    example = parameters[0] if parameters else torch.empty(1)
    try:
        if obstacle := swapping.obstacle(module):
            raise Unknown(obstacle)
        norm = _meaning(module, example.dtype, {})
    except Unknown as error:
        return Finding("norm", str(error)) if is_named_so else None

    def kernels() -> dict[str, str]:
        op = ops.layer_norm if norm.is_centered else ops.rms_norm
        return {"any": kernel(True, op, spec(example, ROWS["prompt"], len(example)))}

    return Finding("norm", "", lambda: swapping.swap(module, methods), kernels)
