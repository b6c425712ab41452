"""Attention against torch's SDPA, and decoding against the speed of reading its cache."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tegula import ops
from tegula.bench import harness
from tegula.bench.harness import Result
from tegula.dispatch.running import allocator
from tegula.runtime.arrays import Spec

_TOLERANCE = 1e-5
_HEADS, _SHARED, _KEYS, _SIZE, _PAGE = 32, 8, 4096, 128, 16


def run() -> Iterator[Result]:
    torch = harness.peer("torch")
    torch.manual_seed(0)
    yield from _prompt(torch)
    yield from _decode(torch)


def _prompt(torch: Any) -> Iterator[Result]:
    """Both sides allocate their results. torch's backward also has what its forward saved."""
    sdpa, work = torch.nn.functional.scaled_dot_product_attention, "causal attention (1, 16, 1024, 64)"
    grad, *inputs = (torch.randn(1, 16, 1024, 64) for _ in range(4))
    harness.check(work, ops.attention(*inputs, causal=True), sdpa(*inputs, is_causal=True), _TOLERANCE)
    peers = {"torch SDPA": lambda: sdpa(*inputs, is_causal=True)}
    result = harness.compare(work, lambda: ops.attention(*inputs, causal=True), peers, 1.4)
    # Two products, each over the half of the keys that a query sees.
    yield result.doing(2 * grad.numel() * grad.shape[2], 4 * grad.nbytes)

    leaves = [x.clone().requires_grad_() for x in inputs]
    y = sdpa(*leaves, is_causal=True)

    def ours() -> Any:
        return ops.attention_backward(grad, *inputs, causal=True)

    def theirs() -> Any:
        return torch.autograd.grad(y, leaves, grad, retain_graph=True)

    for gradient, expected in zip(ours(), theirs(), strict=True):
        harness.check(f"{work}, backward", gradient, expected, _TOLERANCE)
    yield harness.compare(f"{work}, backward", ours, {"torch SDPA": theirs}, 1.0)


def _aligned(*shape: int) -> Any:
    """On a cache line, where torch too would put it."""
    return allocator(Spec(shape, np.float32))()


def _decode(torch: Any) -> Iterator[Result]:
    """One token through enough layers that no cache is still in the processor's when its turn comes."""
    sdpa, rng = torch.nn.functional.scaled_dot_product_attention, np.random.default_rng(0)
    work = f"decoding {_HEADS} heads over {_SHARED}, {_KEYS} keys of size {_SIZE}"
    layers = harness.OUT_OF_CACHE_BYTES // (2 * _SHARED * _KEYS * _SIZE * 4)
    caches = _aligned(layers, 2, 1, _SHARED, _KEYS, _SIZE)
    rng.standard_normal(dtype=np.float32, out=caches)
    q = rng.standard_normal((1, _HEADS, 1, _SIZE), np.float32)

    table, lengths = rng.permutation(_KEYS // _PAGE)[None].astype(np.int32), np.array([_KEYS])
    pages = _aligned(layers, 2, _KEYS // _PAGE, _PAGE, _SHARED, _SIZE)
    pages[:, :, table[0]] = caches[:, :, 0].swapaxes(2, 3).reshape(pages.shape)

    query, tensors = torch.from_numpy(q), [tuple(layer) for layer in torch.from_numpy(caches)]
    # With a group's heads as the queries of one head, SDPA too reads each key once.
    folded = query.reshape(1, _SHARED, -1, _SIZE)
    peers: dict[str, Callable[[], Any]] = {
        "torch SDPA": lambda: [sdpa(query, k, v, enable_gqa=True) for k, v in tensors],
        "torch SDPA, heads folded": lambda: [sdpa(folded, k, v) for k, v in tensors],
    }
    forms: dict[str, Callable[[], Any]] = {
        "dense": lambda: [ops.attention(q, k, v) for k, v in caches],
        "paged": lambda: [ops.paged_attention(q, k, v, table, lengths) for k, v in pages],
    }
    for form, ours in forms.items():
        for peer in peers.values():
            for result, expected in zip(ours(), peer(), strict=True):
                harness.check(f"{work}, {form}", result, expected.reshape(q.shape), _TOLERANCE)
        yield harness.compare_with_reading(f"{work}, {form}", ours, caches.nbytes, 0.7).per(layers)
    dense = harness.compare(f"{work}, dense", forms["dense"], peers, 1.7).per(layers)
    yield dense.doing(4 * _HEADS * _KEYS * _SIZE, caches.nbytes / layers)
