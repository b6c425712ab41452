"""bitsandbytes' NF4 and FP4: a table entry times its block's largest magnitude.

Blocks run over the flattened tensor, so they may cross rows. A byte's first code is its high nibble.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tegula.compiler.semantics import Array
from tegula.errors import ArgumentError
from tegula.quant.formats.base import FLOATS, Expected, Flaw, Format, Reader, Shape, finite_rows, random_codes
from tegula.quant.layout import Layout, Parts
from tegula.quant.stored import Source, whole

NESTED = ("nested_absmax", "nested_quant_map", "nested_offset", "nested_block_size")
"""Under double quantization these decode `absmax`, which is then made of bytes."""

# fmt: off
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)
# fmt: on
_FP4 = tuple(
    float(np.float32(sign * size / 12)) for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)
)


def _absmax(arrays: Mapping[str, Source], blocks: Array) -> Array:
    first, last = int(blocks.flat[0]), int(blocks.flat[-1])
    stored: Array = arrays["absmax"][first : last + 1][blocks - first]
    if "nested_absmax" not in arrays:
        return stored
    nested_absmax, table, offset, size = (np.asarray(arrays[name]) for name in NESTED)
    with np.errstate(all="ignore"):
        return np.asarray(table[stored] * nested_absmax[blocks // size] + offset, np.float32)


@dataclass(frozen=True)
class Normalized(Format):
    table: tuple[float, ...]

    scale_dtype: ClassVar[Any] = np.float32

    def layout(self, depth: int) -> Layout:
        return Layout(4, self.layout_group(depth), table=self.table)

    def flaw(self, depth: int, group: int) -> Flaw | None:
        if 0 < group < 2**63:
            return None
        return "bad_group_size", f"{self.name} needs a positive block size, got {group}"

    def run(self, depth: int) -> int:
        return math.gcd(depth, self.group)

    def cut_at(self, shape: Shape) -> int:
        return self.run(shape[-1]) if math.prod(shape) % self.group else self.group

    def _blocks(self, depth: int, start: int, stop: int) -> Array:
        """The block that each run of these rows lies in."""
        return np.arange(start * depth, stop * depth, self.run(depth)).reshape(stop - start, -1) // self.group

    def expected(self, shape: Shape, arrays: Mapping[str, Source]) -> dict[str, Expected]:
        count, given = -(-math.prod(shape) // 2), arrays["codes"].shape
        blocks = -(-math.prod(shape) // self.group)
        codes = Expected(given if math.prod(given) == count else (count,), ("uint8",))
        if "nested_absmax" not in arrays:
            return {"codes": codes, "absmax": Expected((blocks,), FLOATS)}
        if (size := int(whole(arrays["nested_block_size"]))) <= 0:
            raise ArgumentError(f"`nested_block_size` must be positive, got {size}")
        return {
            "codes": codes,
            "absmax": Expected((blocks,), ("uint8",)),
            "nested_absmax": Expected((-(-blocks // size),), ("float32",)),
            "nested_quant_map": Expected((256,), ("float32",)),
            "nested_offset": Expected((), ("float32",)),
            "nested_block_size": Expected((), ("int64",)),
        }

    def unpack(self, shape: Shape, arrays: Mapping[str, Source]) -> Reader:
        depth, stream = shape[-1], arrays["codes"].reshape(-1)

        def read(start: int, stop: int) -> Parts:
            pairs = stream[start * depth // 2 : -(-stop * depth // 2)].astype(np.uint16)
            codes = (pairs >> 4 | (pairs & 15) << 8).view(np.uint8)[start * depth % 2 :]
            scales = _absmax(arrays, self._blocks(depth, start, stop))
            return Parts(codes[: (stop - start) * depth].reshape(-1, depth), scales)

        return read

    def remainder(self, shape: Shape, arrays: Mapping[str, Source]) -> dict[str, Array]:
        # Several bytes can decode to one absmax, so the bytes cannot be found again.
        kept = ("absmax", *NESTED) if "nested_absmax" in arrays else ()
        codes = arrays["codes"]
        return {name: whole(arrays[name]) for name in kept} | {
            "last_byte": codes.reshape(-1)[-1:].copy(),
            "codes_shape": np.array(codes.shape, np.int64),
        }

    def restore(self, shape: Shape, parts: Parts, remainder: Mapping[str, Array]) -> dict[str, Array]:
        codes, kept = parts.codes.reshape(-1), {name: array.copy() for name, array in remainder.items()}
        last_byte = kept.pop("last_byte", np.array([self.table.index(0)], np.uint8))
        if len(codes) % 2:
            codes = np.concatenate([codes, last_byte & 15])
        return {
            "codes": (codes[::2] << 4 | codes[1::2]).reshape(kept.pop("codes_shape", np.array([-1, 1]))),
            "absmax": parts.scales.reshape(-1)[:: self.group // self.run(shape[-1])],
            **kept,
        }

    def quantize(self, values: Source) -> Reader:
        depth, size, group = values.shape[-1], math.prod(values.shape), self.group
        order = np.argsort(self.table, kind="stable").astype(np.uint8)
        levels = np.array(self.table, np.float32)[order]
        bounds = (levels[:-1] + levels[1:]) / 2

        def read(start: int, stop: int) -> Parts:
            begin, end = start * depth // group * group, min(size, -(-stop * depth // group) * group)
            flat = finite_rows(values, begin // depth, -(-end // depth)).reshape(-1)[begin % depth :]
            flat = flat[: end - begin]
            blocks, tail = (
                flat[: len(flat) // group * group].reshape(-1, group),
                flat[len(flat) // group * group :],
            )
            absmax = np.abs(blocks).max(1)
            scaled = (blocks * (1 / np.maximum(absmax, 1e-38))[:, None]).reshape(-1)
            if len(tail):  # bitsandbytes divides here, and multiplies by the inverse above.
                absmax = np.append(absmax, np.maximum(np.abs(tail).max(), 1e-38))
                scaled = np.append(scaled, tail / absmax[-1])
            scaled = scaled[start * depth - begin : stop * depth - begin]
            ranks = np.zeros(len(scaled), np.uint8)
            for bound in bounds:
                ranks += (scaled > bound).view(np.uint8)
            codes = ranks if self.name == "nf4" else order[ranks]
            return Parts(codes.reshape(-1, depth), absmax[self._blocks(depth, start, stop) - begin // group])

        return read

    def example(self, shape: Shape, rng: np.random.Generator) -> Reader:
        absmax = rng.random(-(-math.prod(shape) // self.group), np.float32) + 0.5
        return lambda start, stop: Parts(
            random_codes(rng, (stop - start, shape[-1]), 4), absmax[self._blocks(shape[-1], start, stop)]
        )


FORMATS = (Normalized("nf4", 4, 64, _NF4), Normalized("fp4", 4, 64, _FP4))
