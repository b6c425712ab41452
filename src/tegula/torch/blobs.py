"""Keeps a packed weight in one tensor of bytes, which is all that torch can trace, send or save.

A blob holds the kernels' own layout and lives only in memory. A record holds the format's original
arrays, and is what files get.
"""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tegula import ops  # noqa: F401  It registers the fast way to decode.
from tegula.compiler.semantics import Array
from tegula.dispatch import formulas
from tegula.errors import ArgumentError, CheckpointError
from tegula.quant import PackedSpec, PackedWeight
from tegula.quant.formats.base import dtype_named
from tegula.quant.slabs import HUGE_PAGES_FROM, on_huge_pages
from tegula.quant.weight import ALIGNMENT, from_arrays

RECORD_VERSION = 1
_LENGTH_BYTES = 8


def _contents(spec: PackedSpec, arrays: Mapping[str, Array]) -> tuple[dict[str, Any], int]:
    places, size = {}, 0
    for name, array in arrays.items():
        places[name] = [size, array.dtype.name, array.shape]
        size += array.nbytes + -array.nbytes % ALIGNMENT
    return {"shape": spec.shape, "format": spec.format, "group_size": spec.group_size, "arrays": places}, size


def _views(memory: Array, contents: Mapping[str, Any]) -> dict[str, Array]:
    return {
        name: memory[start:][: math.prod(shape) * kind.itemsize].view(kind).reshape(shape)
        for name, (start, dtype, shape) in contents["arrays"].items()
        for kind in [dtype_named(dtype)]
    }


def _spec(contents: Mapping[str, Any]) -> PackedSpec:
    return PackedSpec(contents["shape"], contents["format"], group_size=contents["group_size"])


@functools.lru_cache(maxsize=1024)
def spec_of(description: str) -> PackedSpec:
    return _spec(json.loads(description))


def as_blob(weight: PackedWeight) -> tuple[Tensor, str]:
    """The bytes, and the description that `weight_in` needs."""
    fields = {str(place): field for place, field in enumerate(weight.fields) if field is not None}
    contents, size = _contents(weight.spec, arrays := fields | weight.remainder)
    memory = np.zeros(size + ALIGNMENT, np.uint8) if size < HUGE_PAGES_FROM else on_huge_pages(size)
    memory = memory[-memory.ctypes.data % ALIGNMENT :][:size]
    for name, view in _views(memory, contents).items():
        view[...] = arrays[name]
    with torch.inference_mode(False):
        return torch.from_numpy(memory), json.dumps(contents | {"fields": len(weight.fields)})


def opened(memory: Array, description: str) -> PackedWeight:
    contents = json.loads(description)
    arrays = _views(memory, contents)
    fields = [arrays.pop(str(place), None) for place in range(contents["fields"])]
    return PackedWeight(spec_of(description), fields, arrays)


def weight_in(blob: Tensor, description: str) -> PackedWeight:
    """Shares the blob's memory. It is the same object each time, since the dispatcher's plans hang on it."""
    address, weight = vars(blob).get("_weight", (None, None))
    if address != blob.data_ptr():
        weight = opened(blob.numpy(), description)
        blob._weight = blob.data_ptr(), weight
    return weight  # type: ignore[no-any-return]


def share(blob: Tensor) -> None:
    """Moves a blob to shared memory. `share_memory_` would free the memory that its weights still view."""
    if not blob.is_shared():
        with torch.inference_mode(blob.is_inference()):
            blob.set_(torch.empty_like(blob).share_memory_().copy_(blob))
        vars(blob).pop("_weight", None)


def decode(weight: PackedWeight) -> Tensor:
    return torch.from_numpy(formulas.decoded(weight))


def as_record(weight: PackedWeight, transposed: bool, rows: int) -> Tensor:
    """The length of a JSON header, the header and the arrays, as `rows` rows of bytes."""
    contents, size = _contents(weight.spec, arrays := weight.export())
    header = json.dumps({"version": RECORD_VERSION, "transposed": transposed, **contents}).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % ALIGNMENT)
    header = len(header).to_bytes(_LENGTH_BYTES, "little") + header
    memory = np.zeros(math.ceil((len(header) + size) / rows) * rows, np.uint8)
    memory[: len(header)] = np.frombuffer(header, np.uint8)
    for name, view in _views(memory[len(header) :], contents).items():
        view[...] = arrays[name]
    return torch.from_numpy(memory.reshape(rows, -1))


def from_record(record: Tensor, label: str) -> tuple[PackedWeight, bool]:
    """The weight, and whether its tensor is the transpose."""
    memory = record.reshape(-1).numpy()
    end = _LENGTH_BYTES + int.from_bytes(memory[:_LENGTH_BYTES].tobytes(), "little")
    try:
        contents = json.loads(memory[_LENGTH_BYTES:end].tobytes())
        if (version := contents["version"]) == RECORD_VERSION:
            if any(dtype_named(dtype).hasobject for _, dtype, _ in contents["arrays"].values()):
                raise ArgumentError("it names a dtype that holds no numbers")
            return from_arrays(_spec(contents), _views(memory[end:], contents)), bool(contents["transposed"])
    except (ArgumentError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"{label} is damaged: {error}") from None
    raise CheckpointError(
        f"{label} has format version {version!r:.20}, and this Tegula reads {RECORD_VERSION}"
    )
