"""What a call owes to torch once that is loaded: its switch for determinism, its autograd, its compiler.

`tegula.torch` does the work. It is a higher layer, and is loaded only by a call that needs it.
"""

import sys
from collections.abc import Callable
from typing import Any


def is_deterministic() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch._C._get_deterministic_algorithms()


def must_record(torch: Any, arguments: tuple[Any, ...], named: dict[str, Any], out: Any) -> bool:
    """Whether the call is part of a graph: a compiler's, or one of derivatives."""
    if torch.compiler.is_dynamo_compiling():
        return True
    arguments = (
        (*arguments, *[x for value in named.values() if type(value) in (tuple, list) for x in value])
        if named
        else arguments
    )
    if torch.autograd.forward_ad._current_level >= 0:
        tensors = (x for x in (*arguments, *named.values()) if isinstance(x, torch.Tensor))
        if any(torch.autograd.forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            return True
    outputs = out if type(out) is tuple else (out,)
    return bool(torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments, *outputs, **named))


def recorded(op: Callable[..., Any], arguments: Any, named: Any, **options: Any) -> Any:
    # A statement, since torch's compiler carries one out but cannot follow `importlib`.
    from tegula.torch import library

    return library.record(op, arguments, named, options)
