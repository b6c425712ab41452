"""The Triton back end against torch on the same GPU: cuBLAS or hipBLAS, and SDPA. A time is the mean of
ten calls that are queued together, and includes launching them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tegula import dispatch, ops
from tegula.bench import harness
from tegula.bench.harness import Result
from tegula.runtime import devices

_TARGET, _CALLS = 0.9, 10
_TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}
_SQUARES = (2048, 4096, 8192)
_LAYERS = ((4096, 14336, 4096), (4096, 4096, 14336), (16, 14336, 4096))
_PROMPTS = ((4, 32, 4096, 64), (4, 32, 4096, 128))
# torch rounds the softmax's weights to the inputs' dtype too.
_HALF_WEIGHTS_ERROR = 4e-3


def run() -> Iterator[Result]:
    torch = harness.peer("torch")
    harness.peer("triton")
    if not torch.cuda.is_available() or devices.choose("triton", allow_software=True).adapter.is_software:
        raise harness.MissingPeer("Triton has no CUDA or ROCm GPU")
    torch.manual_seed(0)
    for dtype in _TOLERANCES:
        yield from _products(torch, dtype)
    for dtype in ("float16", "bfloat16"):
        yield from _attention(torch, dtype)


def _normal(torch: Any, dtype: str, *shape: int) -> Any:
    return torch.randn(shape, dtype=getattr(torch, dtype), device="cuda")


def _compare(
    work: str, dtype: str, ours: Callable[[], Any], peer: str, theirs: Callable[[], Any], target: float | None
) -> Result:
    def queued(call: Callable[[], Any]) -> None:
        for _ in range(_CALLS):
            call()
        devices.synchronize()

    work = f"{dtype} {work}, on {devices.queue_of('triton').adapter.model}"
    harness.check(work, ours().float().cpu(), theirs().float().cpu(), _TOLERANCES[dtype])
    return harness.compare(work, partial(queued, ours), {peer: partial(queued, theirs)}, target).per(_CALLS)


def _products(torch: Any, dtype: str) -> Iterator[Result]:
    for size in _SQUARES:
        a, b = _normal(torch, dtype, 2, size, size)
        ours, theirs = partial(ops.matmul, a, b), partial(torch.mm, a, b)
        yield _compare(f"matmul of size {size}", dtype, ours, "torch", theirs, _TARGET)
    for rows, columns, depth in _LAYERS:
        x, weight = _normal(torch, dtype, rows, depth), _normal(torch, dtype, columns, depth) / depth**0.5
        ours, theirs = partial(ops.linear, x, weight), partial(torch.nn.functional.linear, x, weight)
        yield _compare(f"linear, {rows}x{columns}x{depth}", dtype, ours, "torch", theirs, _TARGET)


def _attention(torch: Any, dtype: str) -> Iterator[Result]:
    for shape in _PROMPTS:
        inputs, work = _normal(torch, dtype, 3, *shape), f"causal attention {shape}"
        ours = partial(ops.attention, *inputs, causal=True)
        theirs = partial(torch.nn.functional.scaled_dot_product_attention, *inputs, is_causal=True)
        with dispatch.policy(max_error=_HALF_WEIGHTS_ERROR):
            result = _compare(f"{work}, at torch's accuracy", dtype, ours, "torch SDPA", theirs, _TARGET)
        yield result
        yield _compare(f"{work}, at the default accuracy", dtype, ours, "torch SDPA", theirs, None)
