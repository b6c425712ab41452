"""Quantized `linear` at 4096x4096 on int8 activations, beside ggml and ONNX Runtime."""

import contextlib
from collections.abc import Iterator
from functools import partial

import numpy as np

from tegula import dispatch
from tegula.bench import harness, quantized_peers
from tegula.bench.harness import Result
from tegula.bench.rotation import SIZE, Rotation
from tegula.ops.products.integers import INT8_ERROR
from tegula.quant import layout

KINDS = ("q4_0", "q4_k", "q6_k", "q8_0")


def measure(kind: str, rotation: Rotation, rows: int) -> Result:
    # A prompt's product is bound by arithmetic, so one weight is enough there.
    x, out, copies = (
        rotation.rows(rows),
        np.empty((rows, SIZE), np.float32),
        rotation.count if rows < 32 else 1,
    )
    weight, expected, work = (
        rotation.weight,
        rotation.expected(x),
        f"{kind} linear, {rows}x{SIZE}x{SIZE}, int8",
    )
    with contextlib.ExitStack() as stack, dispatch.policy(max_error=INT8_ERROR):
        start = partial(quantized_peers.ggml, x, weight.export()["blocks"], kind, copies)
        peers = {"ggml": stack.enter_context(start(repack=False))}
        if kind in quantized_peers.GGML_REPACKS:
            peers["ggml, repacked"] = stack.enter_context(start(repack=True))
        if kind.endswith("_0") and weight.layout is not None:
            parts = layout.to_parts(weight.layout, layout.Fields(*weight.fields))  # type: ignore[arg-type]
            peers["ONNX Runtime"] = quantized_peers.onnx_runtime(
                x, parts.codes, parts.scales, weight.layout.bits, copies
            )
        target = 1.2 if rows == 1 else 1.1 if kind == "q4_k" else 1.3
        ours, streamed = (
            partial(rotation.multiply, x, out, copies),
            copies * rotation.file_bytes if rows == 1 else 0,
        )
        result = harness.compare(work, ours, peers, target, rounds=5, or_streaming=streamed)
        for name, product in peers.items():
            harness.check(f"{work}, by {name}", product(), expected, 2 * INT8_ERROR)
    harness.check(work, out, expected, INT8_ERROR)
    return result.per(copies).doing(2 * rows * SIZE**2, rotation.file_bytes + 2 * x.nbytes, integers=True)


def run() -> Iterator[Result]:
    harness.peer("llama_cpp")
    for kind in KINDS:
        rotation = Rotation(kind)
        for rows in (1, 8, 512):
            yield measure(kind, rotation, rows)
