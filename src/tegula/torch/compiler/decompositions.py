"""Which of torch's own decompositions run before a graph is translated."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tegula import torch_internals
from tegula.torch.compiler import fused_modules, layers, movement, pointwise, reductions, windows  # noqa: F401
from tegula.torch.compiler.rules import rule_for

aten = torch.ops.aten

# Beyond those that lead to torch's core ops.
_FURTHER = """
    _adaptive_avg_pool2d _native_batch_norm_legit _native_batch_norm_legit_functional
    _batch_norm_with_update_functional _batch_norm_no_update native_batch_norm native_batch_norm_backward
    native_group_norm_backward native_layer_norm_backward _weight_norm_interface
    _softmax_backward_data _log_softmax_backward_data native_dropout_backward addmv elu gelu_backward
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d linalg_vector_norm grid_sampler_2d
    permute_copy view_copy _fused_rms_norm _fused_rms_norm_backward tril_indices triu_indices
"""


def _attention_backward(
    grad: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, *rest: Any, **named: Any
) -> Any:
    """Our kernel needs neither of the forward's results, so they are not kept."""
    (dropout, causal), mask = rest, named.get("attn_mask")
    if dropout or (causal and not statically_known_true(q.shape[2] == k.shape[2])):
        return NotImplemented
    return torch.ops.tegula.attention_backward(
        grad, q, k, v, mask=mask, causal=causal, scale=named.get("scale")
    )


def _convolution_backward(grad: Any, x: Any, weight: Any, _: Any, *settings: Any) -> Any:
    """Both gradients are convolutions too: the weight's with the batch and the channels swapped."""
    stride, padding, dilation, is_transposed, extra, groups, needs = settings
    rank = weight.ndim - 2
    stride, padding, dilation = ([*each] * (rank // len(each)) for each in (stride, padding, dilation))
    if is_transposed or rank > 2 or (needs[1] and groups != 1) or any(extra) or not math.prod(grad.shape):
        return NotImplemented
    gradients: list[Any] = [None] * 3
    if needs[0]:
        axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
        left = [(size + 2 * margin - gap * (taps - 1) - 1) % step for size, taps, step, margin, gap in axes]
        if not all(isinstance(each, int) for each in left):
            return NotImplemented
        gradients[0] = aten.convolution(grad, weight, None, stride, padding, dilation, True, left, groups)
    if needs[1]:
        swapped = x.transpose(0, 1), grad.transpose(0, 1)
        wide = aten.convolution(*swapped, None, dilation, padding, stride, False, [0] * rank, 1).transpose(
            0, 1
        )
        gradients[1] = wide[(..., *map(slice, weight.shape[2:]))].contiguous()
    if needs[2]:
        gradients[2] = grad.sum([0, *range(2, grad.ndim)])
    return tuple(gradients)


def _on_floats(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """torch's own kernel resizes bytes in fixed point, and rounds otherwise than its decomposition does."""
    return lambda x, *rest, **named: (
        decomposition(x, *rest, **named) if x.is_floating_point() else NotImplemented
    )


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    further = torch_internals.get_decompositions([getattr(aten, name) for name in _FURTHER.split()])
    found = {**torch_internals.core_decompositions(), **further}
    found |= {op: _on_floats(each) for op, each in found.items() if op.name().startswith("aten::upsample_bi")}
    return {op: function for op, function in found.items() if rule_for(op) is None} | {
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
        aten.convolution_backward.default: _convolution_backward,
    }


def export_table() -> dict[Any, Callable[..., Any]]:
    """An exported program still has the ops that autograd would have taken apart."""
    return {
        op: each for op, each in torch.export.default_decompositions().items() if rule_for(op) is None
    } | table()
