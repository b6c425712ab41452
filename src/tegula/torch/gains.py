"""Where our kernels are expected to beat torch's.

The answer depends on the CPU, the dtype and the sizes, and never on a measurement, so that a script
gives the same bits each time. Sizes count multiply-adds. A call of ours has a fixed cost of tens of
microseconds, which the work must repay.
"""

from typing import Any

import torch
from torch._C import _get_deterministic_algorithms
from torch.compiler import is_compiling

from tegula import dispatch
from tegula.dispatch import policies

_PLATFORM = dispatch.this_platform()
_NATIVE = {
    torch.bfloat16: {"avx512bf16", "amx-bf16", "bf16"},
    torch.float16: {"avx512fp16", "amx-fp16", "fullfp16"},
}
EMULATED = frozenset(dtype for dtype, features in _NATIVE.items() if features.isdisjoint(_PLATFORM.features))
"""The halves that this CPU cannot multiply. torch's products of them are several times slower than ours."""
# torch's BLAS is tuned for Intel's CPUs, and leaves bandwidth unused on AMD's.
_BEATS_BLAS = _PLATFORM.vendor == "amd"
_current_scope = policies.scope.get


def is_demanded() -> bool:
    """Whether the caller asks for something that only our kernels promise, whatever it costs."""
    if is_compiling():
        return bool(torch.are_deterministic_algorithms_enabled())
    if _get_deterministic_algorithms():
        return True
    scope = _current_scope()
    if not scope.settings:
        return bool(scope.overrides)
    asked = {name: value for _, pairs in scope.settings for name, value in pairs}
    return bool(scope.overrides or asked.get("deterministic") or asked.get("accumulate") == "float64")


def linear(dtype: Any, inputs: int, weight: Any, is_transposed: bool) -> bool:
    """`inputs` counts the elements of x, and `weight` is `[N, K]` unless it is transposed."""
    size = weight.numel()
    if size < 1 << 10:
        return False
    rows = inputs // weight.shape[not is_transposed]
    if dtype in EMULATED:
        return bool(rows * size >= (1 << 14 if is_transposed else 1 << 18))
    if dtype is not torch.float32 or is_transposed or not _BEATS_BLAS:
        return False
    return bool(size >= 1 << 18 and rows <= 128)


def convolution(dtype: Any, inputs: int, weight: Any) -> bool:
    return dtype in EMULATED and inputs * weight.numel() >= weight.shape[1] << 17


def attention(dtype: Any, queries: int, keys: int, width: int, is_fused: bool) -> bool:
    """`width` is the batch times the heads times their size. `is_fused` is about torch's side."""
    work = queries * keys * width
    if dtype in EMULATED:
        return work >= (1 << 16 if queries == 1 else 1 << 21 if is_fused else 1 << 17)
    if dtype is not torch.float32 or queries < 64:
        return False
    return work >= 1 << 23 and (_BEATS_BLAS or not is_fused)


def experts(dtype: Any, tokens: int) -> bool:
    """torch sorts, gathers and scatters in a dozen steps, which only its best products can make up for."""
    return dtype in EMULATED or tokens <= 16 or (dtype is torch.float32 and _BEATS_BLAS)
