"""Reads a GGUF header. `gguf.GGUFReader` takes seconds over a vocabulary, and believes its counts."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tegula.errors import CheckpointError
from tegula.quant.files import are_sizes, check_extents, faulty, opened, siblings
from tegula.quant.formats import BY_NAME, ggml
from tegula.quant.formats.base import dtype_named
from tegula.quant.stored import Stored

MAGIC = b"GGUF"
HEADER_LIMIT = 128 << 20
COUNT_LIMIT = 1 << 22
"""Of the items in a list. Vocabularies reach a few hundred thousand."""
DEPTH_LIMIT = 8
CONFIG_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
"""For each field of a decoder's config.json, its key below the architecture's name."""

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
_PLAIN |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


class Tensor(NamedTuple):
    stored: Stored
    """The values, or for a block type the bytes of each row."""
    shape: tuple[int, ...]
    block_type: str | None


class _Header:
    """Every length is checked against what is left of the file before anything is read or allocated."""

    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self.path, self.file, self.size = path, file, size
        self.left, self.place = min(size, HEADER_LIMIT), "the header"

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is truncated or damaged: {self.place} {problem}")

    def take(self, length: int) -> bytes:
        if length > self.left or len(data := self.file.read(length)) < length:
            raise self.damaged(f"needs {length} more bytes, and the header has room for {self.left}")
        self.left -= length
        return data

    def integer(self, length: int) -> int:
        return int.from_bytes(self.take(length), "little")

    def count(self, least_bytes: int) -> int:
        if (count := self.integer(8)) > min(COUNT_LIMIT, self.left // least_bytes):
            raise self.damaged(f"claims {count} items in a file of {self.size} bytes")
        return count

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind in _NUMBERS:
            code = f"<{count}{_NUMBERS[kind]}"
            return list(struct.unpack(code, self.take(struct.calcsize(code))))
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind != _ARRAY:
            raise self.damaged(f"has the unknown value type {kind}")
        if depth == DEPTH_LIMIT:
            raise self.damaged("is nested too deeply")
        return [self.values(self.integer(4), self.count(1), depth + 1) for _ in range(count)]

    def metadata(self, count: int) -> dict[str, Any]:
        found = {}
        for _ in range(count):
            key = self.string()
            self.place = f"key {key[:100]!r}"
            found[key] = self.values(self.integer(4), 1)[0]
            self.place = f"the entry after {self.place}"
        return found

    def tensor(self) -> Tensor:
        import gguf

        name = self.string()
        self.place = f"tensor {name[:100]!r}"
        if (axes := self.integer(4)) > 4:
            raise self.damaged(f"claims {axes} axes")
        sizes, number, offset = [self.integer(8) for _ in range(axes)], self.integer(4), self.integer(8)
        shape = tuple(reversed(sizes))
        if not are_sizes(sizes):
            raise self.damaged(f"claims the shape {shape}")
        kind = next((kind for kind in gguf.GGML_QUANT_SIZES if kind == number), None)
        if kind is None:
            raise CheckpointError(f"{self.path}: {self.place} has the unsupported type number {number}")
        if kind.name in _PLAIN:
            return Tensor(Stored(self.path, name, offset, shape, dtype_named(_PLAIN[kind.name])), shape, None)
        ours = BY_NAME.get(kind.name.lower())
        block, size = (
            (ours.block, ours.size) if isinstance(ours, ggml.Blocks) else gguf.GGML_QUANT_SIZES[kind]
        )
        if not shape or 0 in shape or shape[-1] % block:
            raise self.damaged(f"has the shape {shape}, which {kind.name} blocks of {block} do not fill")
        rows = (*shape[:-1], shape[-1] // block * size)
        return Tensor(Stored(self.path, name, offset, rows, np.dtype(np.uint8)), shape, kind.name)


def _read_one(path: Path) -> tuple[dict[str, Any], list[Tensor]]:
    with opened(path) as (file, size):
        header = _Header(path, file, size)
        if header.take(4) != MAGIC:
            raise CheckpointError(f"{path} is not a GGUF file: it does not begin with {MAGIC.decode()}")
        if (version := header.integer(4)) not in (2, 3):
            kind = f"version {version}" if version & 0xFFFF else "big-endian"
            raise CheckpointError(f"{path} is {kind} GGUF; Tegula reads little-endian versions 2 and 3")
        tensor_count, key_count = header.count(24), header.count(13)
        metadata = header.metadata(key_count)
        tensors = [header.tensor() for _ in range(tensor_count)]
        end = file.tell()
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment & alignment - 1:
        raise CheckpointError(f"{path}: general.alignment must be a power of two, got {alignment!r:.40}")
    for tensor in tensors:
        if tensor.stored.offset % alignment:
            raise faulty(tensor.stored, f"its offset {tensor.stored.offset} is no multiple of {alignment}")
        tensor.stored.offset += end + -end % alignment
    check_extents((tensor.stored for tensor in tensors), size)
    # The gguf package gives Q8_1 blocks 40 bytes, and ggml 36. Only the room they take tells which.
    for stored in (tensor.stored for tensor in tensors if tensor.block_type == "Q8_1"):
        after = min((t.stored.offset for t in tensors if t.stored.offset > stored.offset), default=size)
        if after - stored.offset >= stored.nbytes + alignment:
            raise faulty(stored, "its Q8_1 blocks are not the 36 bytes long that ggml makes them")
    return metadata, tensors


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The key-values and the tensors of a file, or of the whole set if it is one of several."""
    metadata, found = _read_one(path)
    if (count := metadata.get("split.count", 1)) not in (0, 1):
        if len(shards := siblings(path)) != count:
            raise CheckpointError(f"{path} is one of {count!r:.40} shards, but its name does not say so")
        headers = [_read_one(shard) for shard in shards]
        metadata, found = headers[0][0], [tensor for _, tensors in headers for tensor in tensors]
    tensors: dict[str, Tensor] = {}
    for tensor in found:
        if tensors.setdefault(tensor.stored.name, tensor) is not tensor:
            raise faulty(tensor.stored, "it appears twice")
    return metadata, tensors
