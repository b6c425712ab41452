"""The scans against transformers' own CPU code, and against themselves at ten times the length."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tegula import ops
from tegula.bench import harness
from tegula.bench.harness import Result, Run

_STEPS, _LONGER, _ROUNDS = 1024, 10, 3
_TOLERANCE = 1e-4
_ABOUT_AS_FAST = 0.8


class _Scan(NamedTuple):
    op: Any
    arguments: Mapping[str, Any]
    over_time: tuple[str, ...]
    peers: Mapping[str, Run]


def _mamba(torch: Any, steps: int) -> _Scan:
    """A layer of mamba-130m."""
    scan = harness.peer("transformers.models.mamba.modeling_mamba").mamba_selective_scan
    u, delta, z = torch.randn(3, 1, steps, 1536)
    (b, c), a = torch.randn(2, 1, steps, 16), -torch.arange(1.0, 17).repeat(1536, 1)
    d, bias = torch.randn(1536), torch.randn(1536) - 4

    def peer(layout: Callable[[Any], Any]) -> Run:
        inputs = layout(u), layout(delta), a, layout(b), layout(c), d, layout(z), bias

        def run() -> Any:
            y, state = scan(*inputs, delta_softplus=True, return_last_state=True)
            return y.mT, state

        return run

    arguments = {"u": u, "delta": delta, "a": a, "b": b, "c": c, "d": d, "z": z, "delta_bias": bias}
    peers = {
        "transformers": peer(lambda x: x.mT.contiguous()),
        "transformers, channels last": peer(lambda x: x.mT),
    }
    return _Scan(ops.selective_scan, arguments | {"softplus": True}, ("u", "delta", "b", "c", "z"), peers)


def _mamba2(torch: Any, steps: int) -> _Scan:
    """A layer of mamba2-130m."""
    scan = harness.peer("transformers.models.mamba2.modeling_mamba2").mamba2_chunk_scan
    x, dt, a = torch.randn(1, steps, 24, 64), torch.rand(1, steps, 24) * 0.1, -torch.arange(1.0, 25)
    (b, c), d = torch.randn(2, 1, steps, 1, 128), torch.randn(24)
    peers = {
        f"transformers, chunks of {size}": functools.partial(
            scan, x, dt, a, b, c, size, d, return_final_states=True
        )
        for size in (32, 64)
    }
    return _Scan(
        ops.ssd_scan, {"x": x, "dt": dt, "a": a, "b": b, "c": c, "d": d}, ("x", "dt", "b", "c"), peers
    )


def _gated_delta(torch: Any, steps: int) -> _Scan:
    """A layer of Qwen3-Next."""
    scan = harness.peer("transformers.models.qwen3_next.modeling_qwen3_next").torch_chunk_gated_delta_rule
    q, k = torch.nn.functional.normalize(torch.randn(2, 1, steps, 32, 128), dim=-1)
    v, (g, beta) = torch.randn(1, steps, 32, 128), torch.rand(2, 1, steps, 32)
    arguments = {"q": q, "k": k, "v": v, "g": -0.2 * g, "beta": beta}
    peers = {
        f"transformers, chunks of {size}": functools.partial(
            scan, *arguments.values(), size, output_final_state=True
        )
        for size in (32, 64)
    }
    return _Scan(ops.gated_delta_rule, arguments, tuple(arguments), peers)


def _growth(torch: Any, scan: _Scan) -> Result:
    """One long scan against the same steps in ten pieces. Neither fits in the cache or allocates."""
    long = {
        name: torch.cat([x] * _LONGER, 1) if name in scan.over_time else x
        for name, x in scan.arguments.items()
    }
    whole = scan.op(**long)
    y, state = map(torch.empty_like, whole)

    def in_pieces() -> None:
        for start in range(0, _LONGER * _STEPS, _STEPS):
            piece = {name: long[name][:, start : start + _STEPS] for name in scan.over_time}
            scan.op(**long | piece, state=state if start else None, out=(y[:, start : start + _STEPS], state))

    work = f"{scan.op.name}, {_LONGER * _STEPS} steps"
    peers = {f"{_LONGER} scans of {_STEPS} steps": in_pieces}
    result = harness.compare(work, lambda: scan.op(**long, out=whole), peers, _ABOUT_AS_FAST, rounds=_ROUNDS)
    for got, expected in zip(whole, (y, state), strict=True):
        harness.check(work, got, expected, _TOLERANCE)
    return result


def run() -> Iterator[Result]:
    torch = harness.peer("torch")
    torch.manual_seed(0)
    for make, target in ((_mamba, 5), (_mamba2, 2), (_gated_delta, 2)):
        scan = make(torch, _STEPS)
        work, ours = f"{scan.op.name}, {_STEPS} steps", functools.partial(scan.op, **scan.arguments)
        for peer in scan.peers.values():
            for result, expected in zip(ours(), peer(), strict=True):  # type: ignore[call-overload]
                harness.check(work, result, expected, _TOLERANCE)
        yield harness.compare(work, ours, scan.peers, target, rounds=_ROUNDS)
        yield _growth(torch, scan)
