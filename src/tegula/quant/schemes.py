"""Recognizes the quantized layers among a checkpoint's tensors, and checks them against its config."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tegula.errors import ArgumentError, CheckpointError
from tegula.quant.files import are_sizes, faulty, parse_json
from tegula.quant.make import describe_awq, describe_mlx, nested_arrays
from tegula.quant.stored import Source, Stored
from tegula.quant.weight import PackedSpec, check_arrays

Layer: TypeAlias = tuple[PackedSpec, Mapping[str, Source]]
Take: TypeAlias = Callable[[str], Stored]
"""Claims a tensor for the layer at hand."""

_STATE = ".quant_state.bitsandbytes__"
_STATE_LIMIT = 1 << 16
_BITSANDBYTES_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_ROTATIONS = ("hadamard_config", "rotation_config", "transform_config")
"""Weights that were rotated before they were rounded need their inputs rotated too."""


class Scheme(NamedTuple):
    method: str | None
    settings: dict[str, Any]


def scheme_of(config: Mapping[str, Any], path: Path) -> Scheme:
    """`path` is the config's."""
    settings = config.get("quantization") or config.get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path}: the quantization config must be an object, got {settings!r:.60}")
    if not settings:
        return Scheme(None, {})
    guess = "bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & set(settings) else "mlx"
    method = str(settings.get("quant_method", guess)).lower()
    version, bits = (
        str(settings.get("version", settings.get("format", "gemm"))).lower(),
        settings.get("bits", 4),
    )
    if method == "awq" and (version != "gemm" or bits != 4):
        method = f"awq with {bits} bits in the {version} layout"
    if method == "bitsandbytes" and settings.get("load_in_8bit"):
        method = "bitsandbytes with 8 bits"
    if method not in ("mlx", "awq", "bitsandbytes"):
        raise CheckpointError(
            f"{path}: the quantization scheme {method[:60]!r} is unsupported; "
            "Tegula reads MLX affine, 4-bit bitsandbytes and 4-bit GEMM AWQ"
        )
    if key := next(filter(settings.get, _ROTATIONS), None):
        raise CheckpointError(f"{path}: Tegula does not apply the quantization setting {key!r}")
    return Scheme(method, settings)


def _mlx(prefix: str, take: Take, scheme: Scheme) -> Layer:
    own = scheme.settings.get(prefix.removesuffix("."), True)
    if not scheme.method or not own:
        raise ArgumentError("it is quantized, but config.json gives it no bits and group size")
    settings = scheme.settings | (own if isinstance(own, dict) else {})
    if (mode := settings.get("mode", "affine")) != "affine":
        raise ArgumentError(f"the MLX mode {mode!r:.40} is unsupported; Tegula reads 'affine'")
    bits, group = settings.get("bits"), settings.get("group_size")
    if type(bits) is not int or type(group) is not int:
        raise ArgumentError(
            f"config.json needs integer bits and group_size, got {bits!r:.40} and {group!r:.40}"
        )
    words, scales, biases = (take(prefix + part) for part in ("weight", "scales", "biases"))
    return describe_mlx(words, scales, biases, bits, group)


def _awq(prefix: str, take: Take, scheme: Scheme) -> Layer:
    spec, arrays = describe_awq(*(take(prefix + part) for part in ("qweight", "qzeros", "scales")))
    group = scheme.settings.get("group_size", spec.group_size)
    # A row that is shorter than the group is one group.
    if (
        type(group) is not int
        or (spec.shape[-1] if group == -1 else min(group, spec.shape[-1])) != spec.group_size
    ):
        raise ArgumentError(f"its groups have {spec.group_size} weights, but config.json says {group!r:.40}")
    return spec, arrays


def _bitsandbytes(name: str, kind: str, take: Take, scheme: Scheme) -> Layer:
    stored = take(name + _STATE + kind)
    if stored.nbytes > _STATE_LIMIT:
        raise ArgumentError(f"its quant state has {stored.nbytes} bytes")
    state = parse_json(stored.read().tobytes(), f"{stored.path}: tensor {stored.name!r}")
    if (
        kind not in ("nf4", "fp4")
        or not are_sizes(state.get("shape"))
        or type(state.get("blocksize")) is not int
    ):
        raise ArgumentError(
            f"its quant state must give nf4 or fp4, a shape and a block size, got {state!r:.200}"
        )
    if (wanted := scheme.settings.get("bnb_4bit_quant_type", kind)) != kind:
        raise ArgumentError(f"it is {kind}, but config.json says {wanted!r:.40}")
    spec = PackedSpec(state["shape"], kind, group_size=state["blocksize"])
    layout, table = spec.description.layout(spec.shape[-1]), take(f"{name}.quant_map")
    assert layout and layout.table
    if table.shape != (16,) or not np.allclose(table.read(), layout.table, atol=1e-2):  # It may be in halves.
        raise ArgumentError(f"its quant_map is not the {kind} table")
    # For sharded training, the codes may be stored as if they were floats.
    codes = take(name)
    arrays: dict[str, Source] = {
        "codes": codes if codes.dtype == np.uint8 else codes.as_bytes(),
        "absmax": take(f"{name}.absmax"),
    }
    if "nested_blocksize" in state:
        offset, size = state.get("nested_offset"), state["nested_blocksize"]
        if not isinstance(offset, float) or not are_sizes([size]):
            raise ArgumentError(f"its quant state needs a nested offset and block size, got {state!r:.200}")
        arrays |= nested_arrays(take(f"{name}.nested_absmax"), take(f"{name}.nested_quant_map"), offset, size)
    return spec, arrays


def _method_of(tensor: Stored, tensors: Mapping[str, Stored], scheme: Scheme) -> str | None:
    """The scheme of the layer that this tensor gives away."""
    layer, _, part = tensor.name.rpartition(".")
    if _STATE in tensor.name:
        return "bitsandbytes"
    if part in ("qweight", "qzeros"):
        return "awq"
    if part == "weight" and tensor.dtype == np.uint32 and (scheme.method or f"{layer}.scales" in tensors):
        return "mlx"
    return "mlx" if part == "scales" and scheme.method == "mlx" and f"{layer}.biases" in tensors else None


def find_layers(tensors: Mapping[str, Stored], scheme: Scheme) -> dict[str, Layer | Stored]:
    """Each quantized layer appears once, as its weight. Other tensors appear as they are."""
    left, layers = dict(tensors), dict[str, Layer]()

    def take(name: str) -> Stored:
        if name not in left:
            raise ArgumentError(f"the tensor {name!r} is missing")
        return left.pop(name)

    for name, tensor in tensors.items():
        if name not in left or not (method := _method_of(tensor, tensors, scheme)):
            continue
        prefix, (weight, _, kind) = name[: name.rfind(".") + 1], name.partition(_STATE)
        weight = weight if method == "bitsandbytes" else prefix + "weight"
        try:
            if scheme.method not in (None, method):
                raise ArgumentError(f"it is stored as {method}, but config.json says {scheme.method}")
            if method == "bitsandbytes":
                layers[weight] = _bitsandbytes(weight, kind, take, scheme)
            else:
                layers[weight] = (_awq if method == "awq" else _mlx)(prefix, take, scheme)
            check_arrays(*layers[weight])
        except ArgumentError as error:
            raise CheckpointError(f"{tensor.path}: tensor {weight!r}: {error}") from None
    for name, tensor in left.items():
        if name in layers:
            raise faulty(tensor, "it is stored both plain and quantized")
        if (
            name.endswith(".weight")
            and tensor.dtype == np.uint8
            and (scheme.method or f"{name}.absmax" in left)
        ):
            raise faulty(tensor, "it holds codes, but no quant state says how to read them")
    return left | layers


def layer_names(names: Collection[str]) -> set[str]:
    """The names that `find_layers` gives for a sound checkpoint, from the stored names alone."""

    def owner(name: str) -> str:
        layer, _, part = name.rpartition(".")
        if _STATE in name or (part in _BITSANDBYTES_PARTS and layer in names):
            return name.partition(_STATE)[0] if _STATE in name else layer
        is_awq = part in ("qweight", "qzeros", "scales") and f"{layer}.qweight" in names
        is_mlx = part in ("scales", "biases") and f"{layer}.weight" in names
        return f"{layer}.weight" if is_awq or is_mlx else name

    return set(map(owner, names))
