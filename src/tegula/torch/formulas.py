"""Each op written in torch's own ops. They are differentiated where an op has no backward kernel.

Arguments are in the contracts' order, and floats have at least 32 bits.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Formula = Callable[..., Any]

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
FORMULAS: dict[str, Formula] = {
    "matmul": torch.matmul,
    "softmax": lambda x: x.softmax(-1),
    "embedding": lambda ids, weight: functional.embedding(ids.long(), weight),
    "conv2d": functional.conv2d,
    "conv_transpose2d": functional.conv_transpose2d,
}


def _formula(function: Formula) -> Formula:
    FORMULAS[function.__name__] = function
    return function


def pull_back(formula: Formula, arguments: Sequence[Any], places: Sequence[int], grads: Sequence[Any]) -> Any:
    """The gradients of the arguments at `places`. They have a graph of their own if gradients are on."""
    keeps_graph, values = torch.is_grad_enabled(), list(arguments)
    with torch.enable_grad():
        for place in places:
            # An alias tells apart two arguments that are one tensor.
            x = values[place]
            values[place] = x.view_as(x) if keeps_graph and x.requires_grad else x.detach().requires_grad_()
        inputs, results = [values[place] for place in places], formula(*map(_widened, values))
        pairs = [
            (result, grad.to(result.dtype).expand_as(result))
            for result, grad in zip(results if isinstance(results, tuple) else (results,), grads, strict=True)
            if result is not None and grad is not None and result.requires_grad
        ]
        if not pairs:
            return [torch.zeros_like(x) for x in inputs]
        outputs, seeds = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, inputs, seeds, create_graph=keeps_graph, materialize_grads=True)


def _widened(value: Any) -> Any:
    return (
        value.float()
        if isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4
        else value
    )


@_formula
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return ACTIVATIONS[activation](functional.linear(x, weight, bias))


@_formula
def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](gate) * up


@_formula
def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    y = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
    return y if weight is None else y * weight


@_formula
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    return rms_norm(x + residual, weight, eps), x + residual


@_formula
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    y = rms_norm(x - x.mean(-1, keepdim=True), weight, eps)
    return y if bias is None else y + bias


@_formula
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = cos.shape[-1]
    turned, rest = x[..., : 2 * half], x[..., 2 * half :]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else (turned[..., :half], turned[..., half:])
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), rest], -1)


@_formula
def cross_entropy(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    rows, classes = logits.reshape(-1, logits.shape[-1]), target.reshape(-1).long()
    loss = functional.cross_entropy(rows, classes, ignore_index=ignore_index, reduction=reduction)
    return loss.reshape(target.shape) if reduction == "none" else loss


@_formula
def route(logits: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    ids = logits.detach().sort(dim=-1, descending=True, stable=True).indices[..., :top_k]
    return logits.gather(-1, ids).softmax(-1) if normalize else logits.softmax(-1).gather(-1, ids), ids


def _by_expert(rows: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    """`rows [M, top_k, K]`, each times the weight of its id."""
    y = rows.new_zeros(*ids.shape, weight.shape[1])
    for expert, matrix in enumerate(weight.unbind()):
        chosen = ids == expert
        if type(ids) is Tensor:
            y[chosen] = rows[chosen] @ matrix.T
        else:  # A compiler's stand-in has no values to select by.
            y = torch.where(chosen[..., None], rows @ matrix.T, y)
    return y


@_formula
def expert_linear(x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    return _by_expert(x[:, None].expand(*ids.shape, x.shape[1]), weight, ids)


@_formula
def moe(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, activation: str) -> Tensor:
    inner = gated(*expert_linear(x, gate_up, ids).chunk(2, -1), activation)
    return (_by_expert(inner, down, ids) * weights[..., None]).sum(1)


@_formula
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    window: Sequence[int | None] | None,
    softcap: float | None,
    alibi: Tensor | None,
    lengths: Tensor | None,
) -> Tensor:
    (_, heads, queries, size), keys = q.shape, torch.arange(k.shape[2], device=q.device)
    length = k.shape[2] if lengths is None else lengths.long()[:, None, None, None]
    distance = keys - (torch.arange(queries, device=q.device)[:, None] + length - queries)
    # Unused slots may hold NaNs, which a weight of zero would let through.
    k, v = (x.where(keys[:, None] < length, 0).repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (size**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi is not None:
        scores = scores + alibi.to(q.dtype)[:, None, None] * distance
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(q.dtype)
    (left, right), seen = window or (None, None), keys < length
    for side, limit in ((-distance, left), (distance, 0 if causal else right)):
        seen = seen if limit is None else seen & (side <= limit)
    scores = scores.where(seen, -torch.inf)
    has_keys = (scores != -torch.inf).any(-1, keepdim=True)
    return (scores.where(has_keys, 0).softmax(-1) * has_keys) @ v


@_formula
def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lengths: Tensor, *rest: Any
) -> Tensor:
    blocks = table.long().clamp(0, k_cache.shape[0] - 1)
    k, v = (cache[blocks].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    return attention(q, k, v, None, True, *rest, lengths)


@_formula
def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    length, width = x.shape[2], weight.shape[1]
    whole = functional.pad(x, (width - 1, 0)) if state is None else torch.cat([state.to(x.dtype), x], 2)
    y = sum(whole[..., tap : tap + length] * weight[:, tap, None] for tap in range(width))
    return ACTIVATIONS[activation](y if bias is None else y + bias[:, None]), whole[..., length:]


def _scan(step: Formula, state: Tensor, like: Tensor, *sequences: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for inputs in zip(*(x.unbind(1) for x in sequences), strict=True):
        y, state = step(state, *inputs)
        outputs.append(y)
    return torch.stack(outputs, 1) if outputs else like, state


@_formula
def selective_scan(
    u: Tensor,
    delta: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    softplus: bool,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    def step(state: Tensor, u: Tensor, delta: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.exp(delta[..., None] * a) * state + (delta * u)[..., None] * b[:, None]
        return (state * c[:, None]).sum(-1), state

    delta = delta if delta_bias is None else delta + delta_bias
    state = u.new_zeros(u.shape[0], *a.shape) if state is None else state
    y, state = _scan(step, state, u, u, functional.softplus(delta) if softplus else delta, b, c)
    y = y if d is None else y + d * u
    return y if z is None else y * functional.silu(z), state


@_formula
def ssd_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor | None, _: Any, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    def step(state: Tensor, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.exp(dt * a)[..., None, None] * state + (dt[..., None] * x)[..., None] * b[:, :, None]
        return (state * c[:, :, None]).sum(-1), state

    b, c = (each.repeat_interleave(x.shape[2] // b.shape[2], 2) for each in (b, c))
    state = x.new_zeros(x.shape[0], *x.shape[2:], b.shape[3]) if state is None else state
    y, state = _scan(step, state, x, x, dt, b, c)
    return y if d is None else y + d[:, None] * x, state


@_formula
def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    def step(
        state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        state = state * g.exp()[..., None, None]
        change = beta[..., None] * (v - (k[..., None] * state).sum(-2))
        state = state + k[..., None] * change[..., None, :]
        return (q[..., None] * state).sum(-2), state

    state = v.new_zeros(q.shape[0], *q.shape[2:], v.shape[3]) if state is None else state
    return _scan(step, state, v, q * (q.shape[3] ** -0.5 if scale is None else scale), k, v, g, beta)


@_formula
def powi_backward(grad: Tensor, x: Tensor, exponent: int) -> Tensor:
    return grad * exponent * x ** (exponent - 1) if exponent else grad * 0


@_formula
def amax_backward(grad: Tensor, x: Tensor) -> Tensor:
    sizes = (1,) * (x.ndim - grad.ndim) + grad.shape
    axes = [axis for axis, size in enumerate(sizes) if size == 1]
    if not axes:
        return grad
    is_peak = x == x.amax(axes, keepdim=True)
    return grad * is_peak / is_peak.sum(axes, keepdim=True)


@_formula
def softmax_backward(grad: Tensor, x: Tensor, y: Tensor | None) -> Tensor:
    y = x.softmax(-1) if y is None else y
    return y * (grad - (grad * y).sum(-1, keepdim=True))


def _backward_of(forward: Formula, *roles: str) -> None:
    def backward(grad: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        wanted = [list(inspect.signature(forward).parameters).index(role) for role in roles]
        places = [place for place in wanted if arguments[place] is not None]
        found = pull_back(forward, arguments, places, [torch.as_tensor(grad)])
        return tuple(map(dict(zip(places, found, strict=True)).get, wanted))

    FORMULAS[f"{forward.__name__}_backward"] = backward


_backward_of(attention, "q", "k", "v")
_backward_of(cross_entropy, "logits")
_backward_of(gated, "gate", "up")
_backward_of(layer_norm, "x", "weight", "bias")
_backward_of(rms_norm, "x", "weight")
_backward_of(rope, "x")
