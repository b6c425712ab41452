"""`linear` and `matmul` on floats."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from tegula import ops, quant
from tegula.bench import harness
from tegula.bench.harness import Result, normal
from tegula.runtime.arrays import as_torch

_SIZE = 4096
_MATMUL_SIZES = (256, 383, 512, 777, 1024, 1531, 2048, 4096)


def _is_native(torch: Any, dtype: str) -> bool:
    """Whether torch hands this half type to oneDNN, which it does only where the CPU makes that fast."""
    name = {"bf16": "_is_mkldnn_bf16_supported", "f16": "_is_mkldnn_fp16_supported"}[dtype]
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)())


def run() -> Iterator[Result]:
    torch = harness.peer("torch")
    weight = normal((_SIZE, _SIZE))
    packed = quant.pack(weight)
    for rows, target in ((512, 0.95), (16, 1.7)):
        x, out, expected = normal((rows, _SIZE)), *np.empty((2, rows, _SIZE), np.float32)
        peers = {
            "NumPy": partial(np.matmul, x, weight.T, out=expected),
            "torch": partial(torch.mm, as_torch(x), as_torch(weight).T, out=as_torch(expected)),
        }
        work = f"f32 linear, packed, {rows}x{_SIZE}x{_SIZE}"
        result = harness.compare(work, partial(ops.linear, x, packed, out=out), peers, target)
        harness.check(work, out, expected, 1e-5)
        yield result.doing(2 * rows * weight.size, weight.nbytes + 2 * x.nbytes)

    for dtype, name in ((ml_dtypes.bfloat16, "bf16"), (np.float16, "f16")):
        x, half = normal((512, _SIZE)).astype(dtype), weight.astype(dtype)
        left, right, work = as_torch(x), as_torch(half), f"{name} linear, 512x{_SIZE}x{_SIZE}"
        converting = partial(lambda a, b: (a.float() @ b.float().T).to(a.dtype), left, right)
        ours, direct = partial(ops.linear, x, half), partial(torch.nn.functional.linear, left, right)
        harness.check(work, ours(), converting(), 1e-2)
        result = harness.compare(work, ours, {"torch, by way of f32": converting}, 1.0, rounds=5)
        yield result.doing(2 * len(x) * half.size, half.nbytes + 2 * x.nbytes)
        if _is_native(torch, name):
            yield harness.compare(work, ours, {f"torch, with native {name}": direct}, None, rounds=3)
        else:
            yield harness.compare(work, ours, {"torch": direct}, 5, rounds=3)

    squares = []
    for size in _MATMUL_SIZES:
        (a, b), (out, expected) = normal((2, size, size)), np.empty((2, size, size), np.float32)
        peers = {
            "NumPy": partial(np.matmul, a, b, out=expected),
            "torch": partial(torch.mm, as_torch(a), as_torch(b), out=as_torch(expected)),
        }
        result = harness.compare(f"size {size}", partial(ops.matmul, a, b, out=out), peers, None, rounds=3)
        squares.append(result.doing(2 * size**3, 3 * a.nbytes))
        harness.check(f"matmul of size {size}", out, expected, 1e-5)
    yield harness.geometric_mean(f"f32 matmul, sizes {_MATMUL_SIZES[0]} to {_MATMUL_SIZES[-1]}", squares, 0.9)
