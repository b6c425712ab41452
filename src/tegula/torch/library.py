"""What a call on a `PackedTensor` comes down to: an operator whose weights are blobs, described up front."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tegula.dispatch.pytorch.library import Overload
from tegula.torch import blobs
from tegula.torch.packed import KERNEL_DTYPES, PackedTensor, is_packed


def on_blobs(overload: Overload) -> Callable[..., Any]:
    """Defines the operator, and gives a function of the overload's arguments that calls it."""
    places = [place for place, role in enumerate(overload.kinds) if role in overload.op.definition.packed]
    name = f"_packed_{overload.op.name}" + ("" if overload.name == "default" else f"_{overload.name}")

    def opened(
        function: Callable[..., Any], weight: Callable[[Tensor, str], Any], descriptions: str, *values: Any
    ) -> Any:
        by_place = dict(zip(places, descriptions.split("\n"), strict=False))
        return function(
            *(weight(x, by_place[place]) if by_place.get(place) else x for place, x in enumerate(values))
        )

    overload.library.define(f"{name}(str descriptions, {overload.arguments}) -> {overload.results}")
    overload.library.impl(name, functools.partial(opened, overload.run, blobs.weight_in), "CPU")
    fake = functools.partial(opened, overload.fake, lambda _, description: blobs.spec_of(description))
    torch.library.register_fake(f"tegula::{name}", fake, lib=overload.library)
    operator = getattr(torch.ops.tegula, name).default

    def call(*arguments: Any) -> Any:
        values, descriptions = list(arguments), []
        for place, value in enumerate(arguments):
            if place in places:
                if isinstance(value, PackedTensor) and value.dtype not in KERNEL_DTYPES:
                    return NotImplemented
                fits = is_packed(value) and not value.transposed
                descriptions.append(value.description if fits else "")
                value = value.blob if fits else value
            values[place] = value.dequantize() if isinstance(value, PackedTensor) else value
        return operator("\n".join(descriptions), *values)

    return call


_library = torch.library.Library("tegula", "FRAGMENT")
_library.define("_decode(Tensor blob, str description) -> Tensor")
_library.impl("_decode", lambda blob, description: blobs.decode(blobs.weight_in(blob, description)), "CPU")
torch.library.register_fake(
    "tegula::_decode",
    lambda blob, description: blob.new_empty(blobs.spec_of(description).shape, dtype=torch.float32),
    lib=_library,
)
