"""Defines `torch.ops.tegula.*` from the ops' contracts."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import torch

from tegula import ops
from tegula.dispatch import Op
from tegula.torch import blobs, gradients
from tegula.torch.shapes import SHAPES

_library = torch.library.Library("tegula", "FRAGMENT")

_TYPES = {"bool": "bool", "int": "int", "float": "float", "str": "str"}
_SIZES = ("stride", "padding", "output_padding", "dilation")
_RESULTS = {
    **dict.fromkeys(("add_rms_norm", "gated_backward", "route"), "(Tensor, Tensor)"),
    **dict.fromkeys(("causal_conv1d", "gated_delta_rule", "selective_scan", "ssd_scan"), "(Tensor, Tensor)"),
    "attention_backward": "(Tensor, Tensor, Tensor)",
    "layer_norm_backward": "(Tensor, Tensor?, Tensor?)",
    "rms_norm_backward": "(Tensor, Tensor?)",
}
_TRACEABLE = (torch.Tensor, bool, int, float, str, tuple, list, type(None))
PACKED_ROLES = {
    "embedding": ("weight",),
    "expert_linear": ("weight",),
    "linear": ("weight",),
    "moe": ("gate_up", "down"),
}


def _declaration(op: Op, parameter: inspect.Parameter) -> str:
    """Nothing is keyword-only, since torch cannot differentiate such arguments."""
    name, default, annotation = parameter.name, parameter.default, parameter.annotation
    if name in op.definition.mutates:
        kind = f"Tensor({'ab'[op.definition.mutates.index(name)]}!)"
    elif name in _SIZES:
        kind = "int[2]"
    elif name == "window":
        kind = "int?[]"
    else:
        text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        kind = _TYPES.get(text.removesuffix(" | None"), "Tensor")
    if default is parameter.empty:
        return f"{kind} {name}"
    if default is None:
        return f"{kind}? {name}=None"
    return f"{kind} {name}={json.dumps(default) if kind == 'str' else default}"


def with_defaults(op: Op, function: Callable[..., Any]) -> Callable[..., Any]:
    """torch leaves out the last arguments if they have their defaults."""
    defaults = [parameter.default for parameter in gradients.parameters(op.definition).values()]
    return lambda *arguments: function(*arguments, *defaults[len(arguments) :])


def _kernel(op: Any) -> Callable[..., Any]:
    parameters = gradients.parameters(op.definition)
    names = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    count, gives_results = len(parameters) - len(names), not op.definition.mutates

    def kernel(*arguments: Any) -> Any:
        values = [tuple(x) if type(x) is list else x for x in arguments]
        with torch.no_grad():
            result = op(*values[:count], **dict(zip(names, values[count:], strict=False)))
        return result if gives_results else None

    return kernel


def _refuse_gradients(name: str, keys: Any, *arguments: Any) -> None:
    overload = getattr(torch.ops.tegula, name).default
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments):
        raise gradients.refusal(name, "it works in place")
    with torch._C._AutoDispatchBelowAutograd():
        overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _define(op: Op, name: str, declarations: list[str]) -> None:
    results = "()" if op.definition.mutates else _RESULTS.get(op.name, "Tensor")
    _library.define(f"{name}({', '.join(declarations)}) -> {results}", tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, _kernel(op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"tegula::{name}", with_defaults(op, SHAPES[op.name]), lib=_library)
    if op.definition.mutates:
        _library.impl(name, functools.partial(_refuse_gradients, name), "Autograd", with_keyset=True)
        return

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        arguments, given = gradients.saved(ctx), len(ctx.needs_input_grad)
        needs = [*ctx.needs_input_grad, *[False] * (len(arguments) - given)]
        return tuple(gradients.gradients(op.name, arguments, needs, grads)[:given])

    def remember(ctx: Any, inputs: Any, output: Any) -> None:
        gradients.save(ctx, inputs)

    torch.library.register_autograd(f"tegula::{name}", backward, setup_context=remember, lib=_library)


def _define_on_blobs(op: Op, declarations: list[str]) -> None:
    """What a call on a `PackedTensor` comes down to. Each weight is a blob, with its description up front."""
    places = [list(gradients.parameters(op.definition)).index(role) for role in PACKED_ROLES[op.name]]

    def on_blobs(function: Callable[..., Any], opened: Callable[[Any, str], Any]) -> Callable[..., Any]:
        def run(descriptions: str, *arguments: Any) -> Any:
            values = list(arguments)
            for place, description in zip(places, descriptions.split("\n"), strict=True):
                values[place] = opened(values[place], description) if description else values[place]
            return function(*values)

        return run

    name = f"_packed_{op.name}"
    _library.define(f"{name}(str descriptions, {', '.join(declarations)}) -> Tensor")
    _library.impl(name, on_blobs(_kernel(op), blobs.weight_in), "CPU")
    fake = on_blobs(with_defaults(op, SHAPES[op.name]), _empty_floats)
    torch.library.register_fake(f"tegula::{name}", fake, lib=_library)


def _empty_floats(blob: Any, description: str) -> Any:
    return blob.new_empty(blobs.spec_of(description).shape, dtype=torch.float32)


def record(op: Any, arguments: Any, named: Any, options: Any) -> Any:
    """Runs a call of `tegula.ops` for torch's autograd or compiler."""
    if not torch.compiler.is_dynamo_compiling():
        run = functools.partial(op, *arguments, **named, **options)
        return gradients.recorded(op.definition, run, arguments, named, options["out"])
    values = (*arguments, *named.values())
    is_plain = all(x is None for x in options.values()) and op.name in SHAPES
    is_plain &= not any(name in named for name in gradients.EPILOGUE)
    if not is_plain or not all(isinstance(x, _TRACEABLE) for x in values) or not torch.is_tensor(values[0]):
        return _untraced(op, arguments, named | options)
    result = getattr(torch.ops.tegula, op.name)(*arguments, **named)
    return values[0] if op.name == "affine_" else result


def _untraced(op: Any, arguments: Any, named: Any) -> Any:
    return torch.compiler.disable(lambda: op(*arguments, **named))()


def _define_all() -> None:
    for name in ops.__all__:
        op = getattr(ops, name)
        declarations = [_declaration(op, each) for each in gradients.parameters(op.definition).values()]
        _define(op, name, declarations)
        if name == "conv2d":
            named = [each.replace("int[2] padding=0", 'str padding="valid"') for each in declarations]
            _define(op, "conv2d.padding", named)
        if name in PACKED_ROLES:
            _define_on_blobs(op, declarations)
    _library.define("_decode(Tensor blob, str description) -> Tensor")
    _library.impl(
        "_decode", lambda blob, description: blobs.decode(blobs.weight_in(blob, description)), "CPU"
    )
    torch.library.register_fake("tegula::_decode", _empty_floats, lib=_library)


_define_all()
