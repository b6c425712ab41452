"""The ops' fake kernels. Contracts take only plain integers, and a compiler's sizes are symbols."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _like(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.new_empty(x.shape)


def _state(y: Tensor, state: Tensor | None, *shape: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(y.dtype, torch.float32) if state is None else state.dtype
    return _like(y), y.new_empty(shape, dtype=dtype)


def _image(x: Tensor, channels: Any, height: Any, width: Any) -> Tensor:
    if x.stride(-3) == 1 and x.shape[-3] > 1 and (x.shape[-2] != 1 or x.shape[-1] != 1):
        strides = (height * width * channels, 1, width * channels, channels)[-x.ndim :]
        return x.new_empty_strided((*x.shape[:-3], channels, height, width), strides)
    return x.new_empty(*x.shape[:-3], channels, height, width)


def _conv2d(
    x: Tensor,
    weight: Tensor,
    _: Any,
    stride: Sequence[int],
    padding: Any,
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    def side(axis: int) -> Any:
        reach = dilation[axis] * (weight.shape[axis - 2] - 1)
        added = {"same": reach, "valid": 0}.get(padding, 0) if isinstance(padding, str) else 2 * padding[axis]
        return (x.shape[axis - 2] + added - reach - 1) // stride[axis] + 1

    stride, dilation, padding = map(_pair, (stride, dilation, padding))
    return _image(x, weight.shape[0], side(0), side(1))


def _conv_transpose2d(x: Tensor, weight: Tensor, _: Any, *settings: Any) -> Tensor:
    stride, padding, extra, groups, dilation = map(_pair, settings)

    def side(axis: int) -> Any:
        reach = dilation[axis] * (weight.shape[axis - 2] - 1)
        return (x.shape[axis - 2] - 1) * stride[axis] - 2 * padding[axis] + reach + extra[axis] + 1

    return _image(x, weight.shape[1] * groups[0], side(0), side(1))


def _pair(value: Any) -> Any:
    if isinstance(value, str):
        return value
    return (value[0], value[-1]) if isinstance(value, Sequence) else (value, value)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())))


def _route(logits: Tensor, top_k: int, _: bool) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape), logits.new_empty(shape, dtype=torch.int64)


def _causal_conv1d(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _like(x), (x if rest[-1] is None else rest[-1]).new_empty(*x.shape[:2], weight.shape[1] - 1)


SHAPES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("gated", "layer_norm", "moe", "rms_norm", "rope", "softmax"), lambda x, *_: _like(x)),
    **{
        f"{name}_backward": lambda grad, x, *_: _like(x)
        for name in ("amax", "cross_entropy", "powi", "rope", "softmax")
    },
    **dict.fromkeys(("affine_", "write_pages"), lambda *_: None),
    "add_rms_norm": lambda x, *_: (_like(x), _like(x)),
    "attention": lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]),
    "attention_backward": lambda grad, q, k, v, *_: (_like(q), _like(k), _like(v)),
    "causal_conv1d": _causal_conv1d,
    "conv2d": _conv2d,
    "conv_transpose2d": _conv_transpose2d,
    "cross_entropy": lambda x, target, _, reduction: x.new_empty(target.shape if reduction == "none" else ()),
    "embedding": lambda ids, weight: weight.new_empty(*ids.shape, weight.shape[1]),
    "expert_linear": lambda x, weight, ids: x.new_empty(*ids.shape, weight.shape[1]),
    "gated_backward": lambda grad, gate, up, _: (_like(gate), _like(up)),
    "gated_delta_rule": lambda q, k, v, *rest: _state(v, rest[-1], q.shape[0], *q.shape[2:], v.shape[3]),
    "layer_norm_backward": lambda grad, x, weight, bias, _: (_like(x), _like(weight), _like(bias)),
    "linear": lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]),
    "matmul": _matmul,
    "paged_attention": lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]),
    "rms_norm_backward": lambda grad, x, weight, _: (_like(x), _like(weight)),
    "route": _route,
    "selective_scan": lambda u, delta, a, *rest: _state(u, rest[-1], u.shape[0], *a.shape),
    "ssd_scan": lambda x, dt, a, b, *rest: _state(x, rest[-1], x.shape[0], *x.shape[2:], b.shape[3]),
}
