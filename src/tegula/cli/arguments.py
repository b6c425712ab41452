"""Reads an op's arguments as they are typed: `x=f32[1,4096] weight=q4_0[4096,4096] activation=silu`."""

import ast
import contextlib
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tegula.errors import ArgumentError

if TYPE_CHECKING:
    from tegula.dispatch import Op

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        help="Such as x=f32[1,4096] weight=q4_0[4096,4096] activation=silu. By default, a sample."
    ),
]
MaxError = Annotated[
    float | None, typer.Option(help="The relative error that a kernel may add. [default: 1e-4]")
]
Quantize = Annotated[
    str | None, typer.Option(help="Quantize the matrices as they load, such as q4_0 or q8_0.")
]
Device = Annotated[str, typer.Option(help="cpu, wgpu, or triton (also called cuda).")]
Exact = Annotated[bool, typer.Option("--exact", help="Do not round activations to int8.")]

_SHORT_NAMES = {
    "f32": "float32",
    "f64": "float64",
    "f16": "float16",
    "bf16": "bfloat16",
    "i32": "int32",
    "i64": "int64",
}
_WORDS = {"true": True, "false": False, "none": None}


def find_op(name: str) -> "Op":
    from tegula.dispatch.op import op_named

    return op_named(name.lower())


def parse_call(op: "Op", words: list[str] | None) -> dict[str, Any]:
    """A word without a name fills the next parameter."""
    import numpy as np

    from tegula.dispatch import Sampler
    from tegula.dispatch.calls import require_known

    definition = op.definition
    if not words:
        if definition.samples is None:
            raise ArgumentError(f"{op.name} has no sample inputs; name its arguments")
        return next(iter(definition.samples(Sampler(np.random.default_rng(0)))))
    parameters = list(definition.signature.parameters)
    found: dict[str, Any] = {}
    for word in words:
        name, _, text = word.rpartition("=")
        name = name.strip() or next((each for each in parameters if each not in found), "")
        if not name or name in found:
            raise ArgumentError(f"{word!r} is one argument too many; {op.name} takes {', '.join(parameters)}")
        require_known(f"argument of {op.name}", name, parameters)
        found[name] = _parse_value(text.strip())
    return found


def _parse_value(text: str) -> Any:
    from tegula.compiler import dtypes
    from tegula.dispatch.calls import require_known
    from tegula.quant import FORMATS, PackedSpec
    from tegula.runtime.arrays import Spec

    if "[" not in text:
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            value = ast.literal_eval(text)
            hash(value)  # A set or a dict is no op's argument; as text, the contract refuses it.
            return value
        return _WORDS.get(text.lower(), text)
    match = re.fullmatch(r"([\w-]+)\[((?:\s*\d{1,12}\s*[,x]?)*+)\]", text.lower())
    if match is None:
        raise ArgumentError(f"cannot read {text!r}; write a tensor like f32[8,4096] or q4_0[4096,4096]")
    kind, shape = _SHORT_NAMES.get(match[1], match[1]), tuple(map(int, re.findall(r"\d+", match[2])))
    plain = [dtype.name for dtype in dtypes.BY_NUMPY]
    packed = [f"packed-{name}" if name in _SHORT_NAMES else name for name in FORMATS]
    require_known("dtype or format", kind, [*_SHORT_NAMES, *plain, *packed])
    return Spec(shape, kind) if kind in plain else PackedSpec(shape, kind.removeprefix("packed-"))
