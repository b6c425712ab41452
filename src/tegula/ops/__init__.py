"""Fused ops on NumPy arrays, torch tensors and any other DLPack producer.

Each takes any strides without a copy, gives back the kind of array that it was given, and accepts
`out=`, `kernel=` (an override for this call) and `expect=` (warns if another kernel runs).
"""

from tegula.dispatch.calls import packed_kinds
from tegula.ops.attention import attention
from tegula.ops.embedding import embedding
from tegula.ops.experts import expert_linear, moe
from tegula.ops.gated import gated
from tegula.ops.linear import linear
from tegula.ops.matmul import matmul
from tegula.ops.route import route
from tegula.ops.rms_norm import add_rms_norm, rms_norm
from tegula.ops.rope import rope
from tegula.quant import PackedSpec

__all__ = ["expert_linear", "matmul", "moe", "route", "add_rms_norm", "attention", "embedding", "gated", "linear", "rms_norm", "rope"]

packed_kinds["packed"] = PackedSpec
