"""Makes packed weights from floats, from each format's own arrays and from other packed weights."""

from __future__ import annotations

import itertools
import math
import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tegula.compiler.semantics import Array
from tegula.errors import ArgumentError, ArgumentTypeError, TegulaWarning
from tegula.quant.formats import BY_NAME, dense, ggml
from tegula.quant.formats.base import FLOATS, chunks, dtype_named
from tegula.quant.layout import Parts
from tegula.quant.stored import Source, Stored, rows_of, whole
from tegula.quant.weight import PackedSpec, PackedWeight, assemble, from_arrays, joined
from tegula.runtime.arrays import as_numpy

_DENSE_NAMES = {format.dtype: format.name for format in dense.FORMATS}


def _source(array: Any, name: str) -> Source:
    return array if isinstance(array, Stored) else as_numpy(array, name)


def _matrix(array: Any, name: str) -> Source:
    source = _source(array, name)
    if len(source.shape) not in (2, 3) or 0 in source.shape:
        raise ArgumentError(f"`{name}` must have 2 or 3 axes, none of them empty, got {source.shape}")
    return source


def pack(array: Any) -> PackedWeight:
    """Lays a float32, bfloat16 or float16 weight out for the kernels, in its own dtype."""
    values = _matrix(array, "array")
    if values.dtype.name not in FLOATS:
        raise ArgumentTypeError(f"`array` must be {' or '.join(FLOATS)}, got {values.dtype}")
    return quantize(values, _DENSE_NAMES[values.dtype.name])


def quantize(array: Any, format: str, *, group_size: int | None = None) -> PackedWeight:
    """Rounds a `[N, K]` or `[E, N, K]` array to the codes that the format's own tool would choose."""
    values = _matrix(array, "array")
    if values.dtype.name not in (*FLOATS, "float64"):
        raise ArgumentTypeError(f"`array` must hold floats, got {values.dtype}")
    spec = PackedSpec(values.shape, format, group_size=group_size)
    return assemble(spec, spec.description.quantize(values))


def from_gguf(blocks: Any, type_name: str) -> PackedWeight:
    """`blocks` is uint8, `[N, bytes a row]`. A type that Tegula lacks becomes float32, with a warning."""
    raw = _matrix(blocks, "blocks")
    if not isinstance(type_name, str):
        raise ArgumentTypeError(f"`type_name` must be a name such as 'Q4_K', got {type_name!r}")
    format = BY_NAME.get(type_name.lower())
    if isinstance(format, dense.Dense) and raw.dtype.name == format.dtype:
        return pack(raw)
    if raw.dtype != np.uint8:
        raise ArgumentTypeError(f"`blocks` must be uint8, got {raw.dtype}")
    if isinstance(format, dense.Dense):
        _count_blocks(raw, type_name, format.bits // 8)
        return pack(
            rows_of(raw, 0, math.prod(raw.shape[:-1])).reshape(raw.shape).view(dtype_named(format.dtype))
        )
    if not isinstance(format, ggml.Blocks):
        return pack(expand_gguf(raw, type_name))
    shape = (*raw.shape[:-1], _count_blocks(raw, type_name, format.size) * format.block)
    return from_arrays(PackedSpec(shape, format.name), {"blocks": raw})


def _count_blocks(raw: Source, type_name: str, size: int) -> int:
    if raw.shape[-1] % size:
        raise ArgumentError(f"a {type_name} row is made of blocks of {size} bytes, got {raw.shape[-1]} bytes")
    return raw.shape[-1] // size


def expand_gguf(raw: Source, type_name: str) -> Array:
    import gguf

    try:
        kind = gguf.GGMLQuantizationType[type_name.upper()]
        block, size = gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(np.zeros((1, size), np.uint8), kind)
    except (KeyError, NotImplementedError):
        raise ArgumentError(f"neither Tegula nor the gguf package decodes the type {type_name}") from None
    values = np.empty((*raw.shape[:-1], _count_blocks(raw, type_name, size) * block), np.float32)
    message = (
        f"{kind.name} weights are expanded to float32, which takes {4 * block / size:.0f} times the memory"
    )
    warnings.warn(message, TegulaWarning, stacklevel=3)
    rows = values.reshape(-1, values.shape[-1])
    for start, stop in chunks(*rows.shape):
        rows[start:stop] = gguf.dequantize(rows_of(raw, start, stop), kind)
    return values


def from_mlx(words: Any, scales: Any, biases: Any, *, bits: int, group_size: int) -> PackedWeight:
    """Takes what `mlx.core.quantize` returns in affine mode."""
    return from_arrays(*describe_mlx(words, scales, biases, bits, group_size))


def describe_mlx(
    words: Any, scales: Any, biases: Any, bits: int, group_size: int
) -> tuple[PackedSpec, Mapping[str, Source]]:
    arrays = {"words": _matrix(words, "words"), "scales": _matrix(scales, "scales")}
    if biases is not None:
        arrays["biases"] = _matrix(biases, "biases")
    *rows, count = arrays["words"].shape
    bits = PackedSpec((), "affine", bits=bits).bits or 0
    if bits > 0 and count * 32 % bits and f"affine{bits}" in BY_NAME:
        raise ArgumentError(f"a row of {count} `words` does not hold a whole number of {bits}-bit codes")
    shape = (*rows, max(1, count * 32 // max(1, bits)))
    return PackedSpec(
        shape, "affine", bits=bits, group_size=group_size, has_biases=biases is not None
    ), arrays


def from_nf4(
    codes: Any,
    absmax: Any,
    *,
    shape: Sequence[int],
    block_size: int,
    format: str = "nf4",
    nested_absmax: Any = None,
    nested_quant_map: Any = None,
    nested_offset: Any = 0.0,
    nested_block_size: int = 256,
) -> PackedWeight:
    """Takes what bitsandbytes' `quantize_4bit` returns. `format` may be `"fp4"`.

    Under double quantization `absmax` is uint8, and the `nested_` arguments decode it.
    """
    spec = PackedSpec(tuple(shape), format, group_size=block_size)
    if spec.format not in ("nf4", "fp4"):
        raise ArgumentError(f"`format` must be 'nf4' or 'fp4', got {format!r}")
    arrays = {"codes": _source(codes, "codes"), "absmax": _source(absmax, "absmax")}
    if nested_absmax is not None or nested_quant_map is not None:
        arrays |= nested_arrays(nested_absmax, nested_quant_map, nested_offset, nested_block_size)
    return from_arrays(spec, arrays)


def nested_arrays(absmax: Any, quant_map: Any, offset: Any, block_size: int) -> dict[str, Source]:
    return {
        "nested_absmax": whole(_source(absmax, "nested_absmax")),
        "nested_quant_map": whole(_source(quant_map, "nested_quant_map")),
        "nested_offset": np.array(float(offset), np.float32),
        "nested_block_size": np.array(operator.index(block_size), np.int64),
    }


def from_awq(qweight: Any, qzeros: Any, scales: Any) -> PackedWeight:
    """Takes a GEMM-layout layer: `[K, N / 8]`, `[K / group, N / 8]` and `[K / group, N]`."""
    return from_arrays(*describe_awq(qweight, qzeros, scales))


def describe_awq(qweight: Any, qzeros: Any, scales: Any) -> tuple[PackedSpec, Mapping[str, Source]]:
    given = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    arrays = {name: _matrix(array, name) for name, array in given.items()}
    (*stack, depth, words), groups = arrays["qweight"].shape, arrays["scales"].shape[-2]
    if depth % groups:
        raise ArgumentError(
            f"`scales` has {groups} groups, which do not divide the {depth} rows of `qweight`"
        )
    return PackedSpec((*stack, words * 8, depth), "awq", group_size=depth // groups), arrays


def _kind(weight: PackedWeight) -> tuple[Any, ...]:
    dtypes = [None if field is None else field.dtype for field in weight.fields]
    return weight.shape[1:], weight.spec.description, dtypes


def concatenate(weights: Iterable[PackedWeight]) -> PackedWeight | None:
    """Joins matrices along N, exactly. None unless they agree in K, format, group size and scale dtype."""
    weights = list(weights)
    if not weights:
        raise ArgumentError("there are no weights to concatenate")
    first = weights[0]
    if not all(
        isinstance(w, PackedWeight) and len(w.shape) == 2 and _kind(w) == _kind(first) for w in weights
    ):
        return None
    format, starts = first.spec.description, [0, *itertools.accumulate(w.shape[0] for w in weights)]

    def read(start: int, stop: int) -> Parts:
        spans = ((max(start - at, 0), min(stop, end) - at) for at, end in itertools.pairwise(starts))
        return joined(
            [w.parts(low, high) for w, (low, high) in zip(weights, spans, strict=True) if low < high]
        )

    kept = set.intersection(*(set(w.remainder) for w in weights)) if format.remainder_by_rows else ()
    group = min((format.cut_at(w.shape) for w in weights[:-1]), default=format.group)
    spec = PackedSpec((starts[-1], first.shape[1]), first.format, group_size=group)
    return assemble(spec, read, {name: np.concatenate([w.remainder[name] for w in weights]) for name in kept})
