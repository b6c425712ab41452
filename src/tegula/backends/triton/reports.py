"""How a kernel tells the host of a failed check or a print: the writing, and then the reading."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tegula.backends.device import DeviceError
from tegula.backends.triton import memory
from tegula.backends.triton.elementwise import apply, bitcast, cast
from tegula.backends.triton.tiles import Tile, TritonWriter, positions
from tegula.compiler import dtypes
from tegula.compiler.errors import TileError
from tegula.compiler.ir import Op
from tegula.compiler.semantics import Array

NO_FAILURE = 2**63 - 1
LOG_WORDS = 1 << 21
_RUNNING = Tile("(fault == 0)", dtypes.bool_)


class Faults:
    """Triton cannot return from inside a loop. So a failed check is noted in `fault`, which masks every
    later access, and the block reports it and returns once it is outside all loops and branches.
    """

    def __init__(self, code: TritonWriter, sites: Sequence[Op]) -> None:
        self._code, self.sites = code, sites
        self._details = [f"detail{place}" for place in range(detail_count(sites))]
        self.is_possible = False
        """Whether a check may have failed since the block could last return."""
        if any(site.kind == "check" for site in sites):
            code.line("fault = tl.full((), 0, tl.int32)")
        for name in self._details:
            code.line(f"{name} = tl.full((), 0, tl.int64)")

    @property
    def conditions(self) -> list[Tile]:
        return [_RUNNING] * self.is_possible

    def check(self, op: Op, ok: Tile, *details: Tile) -> None:
        is_first = self._code.let(f"~{ok} & {_RUNNING}" if self.is_possible else f"~{ok}")
        self._code.line(f"fault = tl.where({is_first}, {self.sites.index(op) + 1}, fault)")
        for name, detail in zip(self._details, details, strict=False):
            self._code.line(f"{name} = tl.where({is_first}, {detail}, {name})")
        self.is_possible = True

    def settle(self) -> None:
        if self.is_possible:
            with self._code.block("if fault != 0:"):
                halves = [half for name in self._details for half in (name, f"{name} >> 32")]
                for place, part in enumerate(["fault", *halves]):
                    self._code.line(f"report(failure + {place}, block, {part})")
                self._code.line("return")
            self.is_possible = False

    def print(self, op: Op, *tiles: Tile) -> None:
        """The log's first word counts the others. A record is the block, the site and each element's bits."""
        code, size = self._code, 2 + sum(math.prod(tile.shape) for tile in tiles)
        start = code.name()
        mask = f", mask={_RUNNING}" * self.is_possible
        code.line(f'{start} = tl.atomic_add(log, {size}{mask}, sem="relaxed") + 1')
        fits = [Tile(f"({start} + {size} <= {LOG_WORDS})", dtypes.bool_), *self.conditions]
        site = Tile(f"tl.full((), {self.sites.index(op)}, tl.int32)", dtypes.int32)
        offset = 0
        for tile in (Tile("block", dtypes.int32), site, *tiles):
            address = Tile(f"(log + {start} + {offset})", dtypes.int64)
            for axis in range(len(tile.shape)):
                step = math.prod(tile.shape[axis + 1 :])
                address = memory.moved(code, address, apply(code, "mul", positions(tile.shape, axis), step))
            bits = cast(code, bitcast(code, tile, dtypes.unsigned_like(tile.dtype)), dtypes.int64)
            memory.store(code, address, memory.all_of(code, fits + memory.unpadded(code, tile.shape)), bits)
            offset += math.prod(tile.shape)


def detail_count(sites: Sequence[Op]) -> int:
    return max((len(site.details) for site in sites if site.kind == "check"), default=0)


def read_failure(sites: Sequence[Op], words: Array) -> tuple[int, TileError] | None:
    """The first block that failed, and its error."""
    if words[0] == NO_FAILURE:
        return None
    halves = words.astype(np.uint32)
    site = sites[halves[0] - 1]
    details = halves[1 : 2 * len(site.details) + 1].view(np.int64)
    return int(words[0] >> 32), site.attrs["site"].failure(details.tolist())


def replay_prints(sites: Sequence[Op], log: Array, last_block: float) -> None:
    """Prints in block order, as the CPU does."""
    if log[0] >= LOG_WORDS:
        raise DeviceError(f"a launch printed {log[0]} words, but the log holds {LOG_WORDS - 1}")
    records, place = [], 1
    while place <= log[0]:
        block, site, tiles = log[place], sites[log[place + 1]], []
        place += 2
        for x in site.operands:
            bits = log[place : place + x.size].astype(dtypes.unsigned_like(x.dtype).numpy)
            tiles.append(bits.view(x.dtype.numpy).reshape(x.shape))
            place += x.size
        records.append((block, site, tiles))
    for block, site, tiles in sorted(records, key=lambda record: record[0]):
        if block <= last_block:
            site.attrs["site"](*tiles)
