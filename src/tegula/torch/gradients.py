"""The ops' gradients: from a backward kernel where one gives them, and else from the op's formula."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tegula.dispatch.registry import Definition
from tegula.dispatch.running import as_outputs
from tegula.errors import ArgumentError
from tegula.quant import PackedWeight
from tegula.runtime.arrays import as_torch
from tegula.torch import blobs
from tegula.torch.formulas import ACTIVATIONS, FORMULAS, pull_back

_library = torch.ops.tegula

# How many of an op's first arguments its backward op gives the gradients of.
_FROM_KERNEL = {"attention": 3, "cross_entropy": 1, "gated": 2, "layer_norm": 3, "rms_norm": 2}
_FROM_KERNEL |= {"rope": 1, "softmax": 1}

EPILOGUE = ("epilogue", "operands")


def parameters(definition: Definition) -> dict[str, Any]:
    """Those that torch sees. No schema can hold a function."""
    return {name: x for name, x in definition.signature.parameters.items() if name not in EPILOGUE}


def _linear(arguments: Sequence[Any], needs: Sequence[bool], grad: Tensor) -> list[Any]:
    x, weight, bias, activation = arguments
    if activation:
        (grad,) = pull_back(ACTIVATIONS[activation], [_library.linear(x, weight, bias)], [0], [grad])
    rows, inputs = (each.unsqueeze(0).flatten(0, -2) for each in (grad, x))
    return [
        _library.matmul(rows, weight.to(x.dtype)).reshape(x.shape) if needs[0] else None,
        _library.matmul(rows.T, inputs).to(weight.dtype) if needs[1] else None,
        rows.sum(0, dtype=torch.promote_types(x.dtype, bias.dtype)).to(bias.dtype) if needs[2] else None,
        None,
    ]


def gradients(name: str, arguments: Sequence[Any], needs: Sequence[bool], grads: Sequence[Any]) -> list[Any]:
    """One for each of the op's arguments, which are all given, in order."""
    places = [place for place, need in enumerate(needs) if need]
    if name == "linear":
        return _linear(arguments, needs, grads[0])
    if max(places) < _FROM_KERNEL.get(name, 0):
        found = dict(enumerate(as_outputs(getattr(_library, f"{name}_backward")(grads[0], *arguments))))
    else:
        found = dict(zip(places, pull_back(FORMULAS[name], arguments, places, grads), strict=True))
    return [found[place] if place in places else None for place in range(len(arguments))]


def save(context: Any, arguments: Sequence[Any]) -> None:
    context.settings = [None if isinstance(x, Tensor) else x for x in arguments]
    context.save_for_backward(*(x if isinstance(x, Tensor) else None for x in arguments))


def saved(context: Any) -> list[Any]:
    pairs = zip(context.saved_tensors, context.settings, strict=True)
    return [setting if tensor is None else tensor for tensor, setting in pairs]


def refusal(name: str, cause: str) -> ArgumentError:
    return ArgumentError(
        f"{name}: an argument requires a gradient, which would be lost, because {cause}; "
        "detach the argument, or call the op under torch.no_grad()"
    )


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, name: str, run: Callable[[], Any], *arguments: Any) -> Any:
        context.op = name
        save(context, arguments)
        return run()

    @staticmethod
    def backward(context: Any, *grads: Any) -> tuple[Any, ...]:
        if context.op not in FORMULAS:
            raise refusal(context.op, "the op has no derivative")
        arguments = list(map(_as_tensor, saved(context)))
        return None, None, *gradients(context.op, arguments, context.needs_input_grad[2:], grads)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, PackedWeight):
        return blobs.decode(value)
    return as_torch(value.copy()) if isinstance(value, np.ndarray) else value


def recorded(definition: Definition, run: Callable[[], Any], arguments: Any, named: Any, out: Any) -> Any:
    """Runs a call of `tegula.ops` so that autograd records it."""
    name, bound = definition.name, definition.signature.bind(*arguments, **named)
    bound.apply_defaults()
    values = [bound.arguments[each] for each in parameters(definition)]
    if bound.arguments.get("epilogue"):
        raise refusal(name, "an epilogue has no derivative")
    if definition.mutates or out is not None:
        raise refusal(name, "it works in place" if definition.mutates else "the call has `out=`")
    if not isinstance(next(x for x in values if isinstance(x, Tensor | np.ndarray)), Tensor):
        raise refusal(name, "the result has the kind of the first array, which is no tensor")
    return _Recorded.apply(name, run, *values)
