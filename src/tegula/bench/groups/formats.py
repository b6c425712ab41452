"""One row through a 4096x4096 weight of each format, out of cache."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tegula import dispatch
from tegula.bench import harness
from tegula.bench.harness import Result
from tegula.bench.rotation import SIZE, Rotation
from tegula.ops.products.integers import INT8_ERROR
from tegula.runtime.arrays import as_torch

_GGUF = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q8_1", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4")
FORMATS = (*_GGUF, "affine4", "affine5", "affine6", "affine8", "nf4", "fp4", "awq")


def against_bandwidth(kind: str) -> Iterator[Result]:
    rotation = Rotation(kind)
    x, out = rotation.rows(1), np.empty((1, SIZE), np.float32)
    for label, max_error, target in (("int8", INT8_ERROR, 0.8), ("default accuracy", 1e-4, 0.6)):
        work, nbytes = f"{kind} linear, 1 row, {label}", rotation.count * rotation.file_bytes
        with dispatch.policy(max_error=max_error):
            result = harness.compare_with_reading(work, partial(rotation.multiply, x, out), nbytes, target)
        harness.check(work, out, rotation.expected(x), max_error)
        yield result.per(rotation.count).doing(2 * SIZE**2, rotation.file_bytes, integers=True)


def _against_own_library(kind: str) -> Result:
    """Their weight may stay in the cache, which only helps them."""
    rotation = Rotation(kind)
    x, out, arrays = rotation.rows(1), np.empty((1, SIZE), np.float32), rotation.weight.export()
    if kind == "nf4":
        name, library = "bitsandbytes", harness.peer("bitsandbytes")
        codes = as_torch(arrays["codes"]).reshape(-1, 1)
        table = library.functional.get_4bit_type("nf4", device="cpu")
        state = library.functional.QuantState(
            as_torch(arrays["absmax"]), (SIZE, SIZE), table, 64, "nf4", as_torch(x).dtype
        )
        theirs = partial(library.matmul_4bit, as_torch(x), codes.t(), state)
    else:
        name, mlx = "MLX", harness.peer("mlx.core")
        operands = [
            mlx.array(x),
            mlx.array(arrays["words"]),
            *(mlx.array(arrays[part].astype(np.float32)) for part in ("scales", "biases")),
        ]
        theirs = partial(
            lambda: np.asarray(
                mlx.quantized_matmul(*operands, bits=4, group_size=rotation.weight.spec.group_size)
            )
        )
    ours, others = harness.in_turns([partial(rotation.multiply, x, out), theirs], rounds=5)
    harness.check(kind, out, theirs(), 1e-2)
    return harness.result_of(
        f"{kind} linear, 1 row, default accuracy", name, [each / rotation.count for each in ours], others, 20
    )


def run() -> Iterator[Result]:
    for kind in FORMATS:
        yield from against_bandwidth(kind)
    for kind in ("nf4", "affine4"):
        yield _against_own_library(kind)
