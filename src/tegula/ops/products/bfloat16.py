"""Methods that hand bfloat16 to `mma` unwidened, on CPUs that have instructions for it."""

import dataclasses
import functools
from typing import Any

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Code, Platform, Requirement
from tegula.ops import summation, views
from tegula.ops.products import floats, tilings
from tegula.ops.products.method import Arrays, Config, Family, ProductShape
from tegula.ops.tile_kernel import float32_rounding
from tegula.ops.views import temporary
from tegula.quant.layout import PANEL, UNIT

_TILES = ((256, 256), (256, 128), (128, 256), (128, 128), (128, 64))
_COPIED = (16, 256)
# 32 columns of the weight that are this deep stay in the first-level cache.
_SPAN = 512
# For each unit, how many times the float32 peak it reaches, and the fewest rows with which it gains.
_GAINS = {"amx-bf16": (4.0, 5), "bf16": (2.5, 8), "avx512bf16": (1.5, 16)}
PRECISION = dataclasses.replace(
    float32_rounding(invariant=False), notes="float32 sums, in which subnormals count as zero", by_dtype={}
)


def objection(platform: Platform) -> tuple[str, str] | None:
    return None if platform.bfloat16_unit else (Code.PLATFORM, "the CPU has no fast bfloat16 products")


def efficiency(rows: int, platform: Platform) -> float:
    gain, least = _GAINS[platform.bfloat16_unit or ""]
    return gain if rows >= least else 0.3


def run_length(span: int) -> int:
    """AMX rounds its accumulator every 32 terms, and the vector units far less often."""
    return summation.CHAIN * UNIT // span * span


def configs(rows: int, columns: int, depth: int, batches: int = 1) -> list[Config]:
    """The sums go to memory after each span, so spans are long. They are even, so that little is padding."""
    few = [(views.power_of_two(rows, 16), 128)]
    tiles = tilings.by_finishing_time(_TILES, rows, columns, batches) if rows > 64 else few
    units = max(1, ct.cdiv(depth, UNIT))
    spans = dict.fromkeys(ct.cdiv(units, ct.cdiv(units * UNIT, limit)) * UNIT for limit in (_SPAN, 2 * _SPAN))
    return [{"tile": tile, "span": span} for tile in tiles[:2] for span in spans]


@ct.kernel
def _copy(out: ct.Partition, x: ct.Array) -> None:
    out.store(ct.load(x, out.index, out.tile_shape, padding_mode=ct.PaddingMode.ZERO))


class _Plain(floats.OnFloats):
    def rows(self, x: Array, weight: Arrays, owners: Array | None = None) -> Arrays:
        """A copy in whole tiles, which every block reads where it lies. Its spare rows reach no output."""
        height, depth = (
            ct.cdiv(x.shape[0], self.tile[0]) * self.tile[0],
            ct.cdiv(x.shape[1], self.span) * self.span,
        )
        # One more cache line puts neighbouring rows into different sets.
        whole = temporary((height, depth + UNIT), x.dtype, like=x)[:, :depth]
        _copy(ct.partition(whole[: x.shape[0]], _COPIED), x)
        return (whole,)

    def require(self, rows: Arrays, weight: Arrays) -> None:
        ct.require((rows[0].shape[0] % self.tile[0] == 0) & (rows[0].shape[1] % self.span == 0))

    def multiply(self, rows: Arrays, weight: Arrays, row: Any, column: Any, expert: Any) -> ct.Tile:
        x, shape = rows[0], (self.tile[0], self.span)

        def add(total: ct.Tile, turn: Any) -> ct.Tile:
            return ct.mma(ct.load(x, (row, turn), shape), self.right(weight, turn, column, expert), total)

        return summation.total(ct.num_tiles(x, 1, shape), self.period, ct.zeros(self.tile, ct.float32), add)


class _Packed(_Plain):
    def right(self, weight: Arrays, turn: Any, column: Any, expert: Any) -> ct.Tile:
        count = self.tile[1] // PANEL
        panels = ct.load(weight[0], (column, turn), (count, self.span * PANEL))
        return panels.reshape((count, self.span, PANEL)).permute((1, 0, 2)).reshape((self.span, -1))


def _family(name: str, method: type[_Plain], kind: str) -> Family:
    def own_configs(shape: ProductShape, platform: Platform) -> list[Config]:
        return configs(shape.rows, shape.columns, shape.depth)

    return Family(
        name=name,
        build=functools.cache(method),
        periods=lambda layout, span, x: (summation.period(span, x.shape[-1], run_length(span)),),
        configs=own_configs,
        efficiency=lambda shape, platform: efficiency(shape.rows, platform),
        precision=PRECISION,
        kinds=[kind],
        regimes=["few_rows", "prompt"],
        only_on=Requirement(),
        objection=lambda shape, platform: objection(platform),
    )


PLAIN = _family("tile_bf16_dots", _Plain, "bfloat16")
PACKED = _family("tile_packed_bf16_dots", _Packed, "bf16")
