"""Stand-ins for transformers' scan functions, with its parameters, and the cases that probe each.

A stand-in gives None for a call that it leaves to the original.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tegula import ops
from tegula.torch.calls import attempt
from tegula.torch.probes import Case, Draw

_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}
_WIDEST_FILTER = 32
_L2_EPS = 1e-6


class StandIn(NamedTuple):
    op: str
    function: Callable[..., Any]
    cases: Callable[[Draw], Iterable[Case]]


def _convolve(x: Tensor, weight: Tensor, bias: Any, activation: Any, state: Tensor | None) -> Any:
    if activation not in _ACTIVATIONS or weight.shape[-1] > _WIDEST_FILTER or x.itemsize > weight.itemsize:
        return None
    return attempt(ops.causal_conv1d, x, weight, bias, activation=_ACTIVATIONS[activation], state=state)


def _conv(
    hidden_states: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, dilation: int = 1
) -> Any:
    result = _convolve(hidden_states, weight, bias, activation, None) if dilation == 1 else None
    return None if result is None else result[0]


def _conv_cases(draw: Draw) -> Iterator[Case]:
    yield (draw(2, 3, 7), draw(3, 4), draw(3)), {"activation": "silu"}
    yield (draw(1, 3, 2), draw(3, 4)), {}


def _conv_step(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Any = None, activation: Any = None
) -> Any:
    """The cache may keep more inputs than the filter needs."""
    kept, needed = conv_state.shape[-1], weight.shape[-1] - 1
    if not 0 < needed <= kept:
        return None
    result = _convolve(hidden_states, weight, bias, activation, conv_state[..., -needed:])
    if result is None:
        return None
    conv_state.copy_(torch.cat([conv_state, hidden_states], -1)[..., -kept:])
    return result[0]


def _conv_step_cases(draw: Draw) -> Iterator[Case]:
    yield (draw(2, 3, 1), draw(2, 3, 4), draw(3, 4), draw(3)), {"activation": "silu"}
    yield (draw(1, 3, 2), draw(1, 3, 3), draw(3, 4)), {}


def _selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Any = None,
    z: Any = None,
    delta_bias: Any = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
) -> Any:
    """transformers has the steps on the last axis. The last two arguments only choose its algorithm."""
    u, delta, b, c, gate = (None if x is None else x.mT for x in (hidden_states, dt, B, C, z))
    options = {"d": D, "z": gate, "delta_bias": delta_bias, "softplus": delta_softplus}
    result = attempt(ops.selective_scan, u, delta, A, b, c, **options)
    if result is None:
        return None
    return (result[0].mT, result[1]) if return_last_state else result[0].mT


def _selective_scan_cases(draw: Draw) -> Iterator[Case]:
    inputs = draw(2, 3, 6), draw(2, 3, 6).abs(), -draw(3, 4).exp(), draw(2, 4, 6), draw(2, 4, 6)
    options = {"D": draw(3), "z": draw(2, 3, 6), "delta_bias": draw(3), "delta_softplus": True}
    yield inputs, options | {"return_last_state": True}
    yield inputs, {}


def _selective_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    z: Any = None,
) -> Any:
    u, delta, b, c, gate = (None if x is None else x.unsqueeze(1) for x in (hidden_states, dt, B, C, z))
    options = {"d": D, "z": gate, "delta_bias": dt_bias, "softplus": dt_softplus, "state": state}
    result = attempt(ops.selective_scan, u, delta, A, b, c, **options)
    if result is None:
        return None
    state.copy_(result[1])
    return result[0].squeeze(1)


def _selective_step_cases(draw: Draw) -> Iterator[Case]:
    inputs = draw(2, 3, 4), draw(2, 3), draw(2, 3).abs(), -draw(3, 4).exp(), draw(2, 4), draw(2, 4)
    yield inputs, {"D": draw(3), "z": draw(2, 3), "dt_bias": draw(3), "dt_softplus": True}
    yield inputs, {}


def _time_steps(dt: Tensor, bias: Any, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return functional.softplus(dt) if softplus else dt


def _ssd_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Any = None,
    dt_bias: Any = None,
    initial_states: Any = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
) -> Any:
    dt = _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    state = None if initial_states is None else initial_states.float()
    result = attempt(ops.ssd_scan, hidden_states.float(), dt, A, B, C, d=D, state=state)
    return result if return_final_states or result is None else result[0]


def _ssd_scan_cases(draw: Draw) -> Iterator[Case]:
    inputs = draw(2, 7, 4, 3), draw(2, 7, 4), -draw(4).exp(), draw(2, 7, 2, 5), draw(2, 7, 2, 5), 4
    options = {"D": draw(4), "dt_bias": draw(4), "dt_softplus": True, "dt_limit": (0.3, 1.2)}
    yield inputs, options | {"initial_states": draw(2, 4, 3, 5), "return_final_states": True}
    yield inputs, {}


def _ssd_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    z: Any = None,
) -> Any:
    """transformers broadcasts what we take once for each head."""
    spread = (dt.stride()[2:], A.stride()[1:], *(x.stride()[1:] for x in (D, dt_bias) if x is not None))
    if z is not None or any(not strides or any(strides) for strides in spread):
        return None
    d, bias = (None if x is None else x[:, 0] for x in (D, dt_bias))
    x, dt, b, c = (x.unsqueeze(1) for x in (hidden_states, _time_steps(dt[..., 0], bias, dt_softplus), B, C))
    result = attempt(ops.ssd_scan, x, dt, A[:, 0, 0], b, c, d=d, state=state)
    if result is None:
        return None
    state.copy_(result[1])
    return result[0].squeeze(1)


def _ssd_step_cases(draw: Draw) -> Iterator[Case]:
    decays = (-draw(4, 1, 1).exp()).expand(4, 3, 5)
    inputs = (
        draw(2, 4, 3, 5),
        draw(2, 4, 3),
        draw(2, 4, 1).expand(2, 4, 3),
        decays,
        draw(2, 2, 5),
        draw(2, 2, 5),
    )
    yield inputs, {"D": draw(4, 1).expand(4, 3), "dt_bias": draw(4, 1).expand(4, 3), "dt_softplus": True}


def _delta_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Any = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> Any:
    def prepared(x: Tensor) -> Tensor:
        x = x.float()
        if use_qk_l2norm_in_kernel:
            x = x * torch.rsqrt((x * x).sum(-1, keepdim=True) + _L2_EPS)
        return x if x.shape[2] == value.shape[2] else x.repeat_interleave(value.shape[2] // x.shape[2], 2)

    if query.dtype != value.dtype:
        return None
    state = None if initial_state is None else initial_state.float()
    result = attempt(ops.gated_delta_rule, prepared(query), prepared(key), value, g, beta, state=state)
    return result if output_final_state or result is None else (result[0], None)


def _delta_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Any = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> Any:
    return _delta_step(query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel)


def _delta_cases(draw: Draw) -> Iterator[Case]:
    rest = draw(2, 6, 4, 5), -draw(2, 6, 4).abs(), draw(2, 6, 4).sigmoid()
    options = {"initial_state": draw(2, 4, 3, 5), "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    # Small keys show the epsilon of the normalization.
    yield (draw(2, 6, 4, 3), draw(2, 6, 4, 3) / 1000, *rest), options
    yield (draw(2, 6, 4, 3), draw(2, 6, 4, 3) / 2, *rest), {}


STAND_INS = {
    "causal_conv1d_fn": StandIn("causal_conv1d", _conv, _conv_cases),
    "causal_conv1d_update": StandIn("causal_conv1d", _conv_step, _conv_step_cases),
    "mamba_selective_scan": StandIn("selective_scan", _selective_scan, _selective_scan_cases),
    "mamba_selective_state_update": StandIn("selective_scan", _selective_step, _selective_step_cases),
    "mamba2_chunk_scan": StandIn("ssd_scan", _ssd_scan, _ssd_scan_cases),
    "mamba2_selective_state_update": StandIn("ssd_scan", _ssd_step, _ssd_step_cases),
    "torch_chunk_gated_delta_rule": StandIn("gated_delta_rule", _delta_scan, _delta_cases),
    "torch_recurrent_gated_delta_rule": StandIn("gated_delta_rule", _delta_step, _delta_cases),
}
