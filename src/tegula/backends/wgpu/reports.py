"""How a failed check and a print reach the host.

A workgroup stops at its first failure, and leaves the details in a slot of its own. The header names the
launch and its lowest block that failed. Later launches of the batch see the header, and do nothing.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tegula.backends.device import DeviceError
from tegula.backends.wgpu.terms import word_count
from tegula.compiler import ir
from tegula.compiler.errors import TileError
from tegula.compiler.semantics import Array

HEADER_WORDS = 34
SLOT_WORDS = 1 << 19
LOG_BYTES = 1 << 26

STRUCT = """struct Report {
    launch: atomic<u32>, inverted_block: atomic<u32>,
    locks: array<atomic<u32>, 32>,
    slots: array<u32>,
}"""
# During a launch the word can change only from zero to its own id, so all threads agree.
SKIP_AFTER_FAILURE = (
    "let failed = atomicLoad(&report.launch);\n    if (failed != 0u) & (failed != launch.id) { return; }"
)

Read = Callable[[int, int], Array]
"""Gives the words from one place up to another."""


def slot_words(kernel: ir.KernelIR) -> int:
    """Zero if no block can fail."""
    return max((2 * len(op.details) + 1 for op in kernel.body.walk() if op.kind == "check"), default=0)


def failing(words: Sequence[str], stride: int) -> Iterator[str]:
    yield "atomicStore(&report.launch, launch.id);"
    yield "atomicMax(&report.inverted_block, ~block);"
    for number, word in enumerate(words):
        yield f"report.slots[group.x * {stride}u + {number}u] = {word};"


def failure(kernel: ir.KernelIR, groups: int, header: Array, read: Read) -> TileError:
    stride = slot_words(kernel)
    start = HEADER_WORDS + int(~header[1]) % groups * stride
    words = read(start, start + stride)
    check = kernel.sites()[words[0]]
    error: TileError = check.attrs["site"].failure(words[1:].view(np.int64)[: len(check.details)].tolist())
    return error


def show_prints(kernel: ir.KernelIR, read: Read, capacity: int) -> None:
    count, sites = int(read(0, 1)[0]), kernel.sites()
    words = read(1, min(count + 1, capacity))
    while words.size:
        op, words = sites[words[0]], words[1:]
        sizes = [tile.size * word_count(tile.dtype) for tile in op.operands]
        if sum(sizes) > words.size:
            break
        *parts, words = np.split(words, np.cumsum(sizes, dtype=np.int64))
        tiles = (
            part.astype(f"u{min(4, tile.dtype.itemsize)}").view(tile.dtype.numpy).reshape(tile.shape)
            for part, tile in zip(parts, op.operands, strict=True)
        )
        op.attrs["site"](*tiles)
    if count >= capacity:
        raise DeviceError(
            f"{kernel.name} ran, but printed more than the {4 * capacity} bytes that a launch can"
        )
