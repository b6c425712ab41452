"""Chooses the output tile of a float product."""

import functools
import heapq
from collections.abc import Mapping, Sequence
from typing import Any

import tegula.tile as ct
from tegula.dispatch import Platform
from tegula.dispatch.calls import kind_of
from tegula.ops import gpu, views
from tegula.quant.layout import PANEL
from tegula.runtime import symbolic, threads

# The heights are whole register blocks.
_TILES = ((264, 256), (264, 128), (132, 128), (1032, 128), (1032, 64), (96, 64), (36, 64))
# Each operand is fetched, and the right one repacked, once for each tile; these are the rows and
# columns of multiplying that cost as much.
_ROW_OVERHEAD, _COLUMN_OVERHEAD = 16, 6
_MANY_BLOCKS, _BRIEF_WORK = 256, 1 << 20
_WIDTHS, _WIDTH_OVERHEAD = (1024, 768, 512, 384, 256, 128), 128
_FEW_ROWS = 8
_BLOCKS_A_THREAD, _LEAST_WEIGHTS = 12, 1 << 14


def tall_configs(
    rows: int, columns: int, depth: int, batches: int, platform: Platform
) -> list[dict[str, Any]]:
    """A product of a few microseconds gains too little from a tile of its own to pay for the compile."""
    is_brief = symbolic.rounded_up(rows) * columns * depth * symbolic.rounded_up(batches) <= _BRIEF_WORK
    tiles = _TILES if is_brief else by_finishing_time(_TILES, rows, columns, batches)
    # CPUs with AVX-512 have a second-level cache of a megabyte or more.
    spans = (384, 256) if "avx512f" in platform.features else (256, 128)
    return [{"tile": tile, "span": span} for tile in tiles[:3] for span in spans]


def by_finishing_time(
    tiles: Sequence[tuple[int, int]], rows: int, columns: int, batches: int
) -> list[tuple[int, int]]:
    """Best first: large tiles waste least, but small ones share out evenly among threads."""
    rows, batches = symbolic.rounded_up(rows), symbolic.rounded_up(batches)
    return _ranked(tiles, rows, columns, batches, threads.get_num_threads())


@functools.lru_cache(1024)
def _ranked(
    tiles: Sequence[tuple[int, int]], rows: int, columns: int, batches: int, count: int
) -> list[tuple[int, int]]:
    def finishing_time(tile: tuple[int, int]) -> float:
        down, across = ct.cdiv(rows, tile[0]), ct.cdiv(columns, tile[1])
        if batches * down * across > _MANY_BLOCKS:
            return float(
                batches * (rows + down * _ROW_OVERHEAD) * (columns + across * _COLUMN_OVERHEAD) / count
            )
        busy = [0.0] * count
        for top in list(range(0, rows, tile[0])) * batches:
            for left in range(0, columns, tile[1]):
                height, width = min(tile[0], rows - top), min(tile[1], columns - left)
                heapq.heapreplace(busy, busy[0] + (height + _ROW_OVERHEAD) * (width + _COLUMN_OVERHEAD))
        return max(busy)

    return sorted(tiles, key=finishing_time)


def flat_tile(rows: int) -> tuple[int, int]:
    """For a few rows of dot products. A tile in registers would mask its missing rows, not skip them."""
    height = views.power_of_two(rows)
    return height, 16 if height <= 2 else max(16, 256 // height)


def across_configs(rows: int, columns: int) -> list[dict[str, Any]]:
    """For a few rows, and a right operand whose columns are neighbours in memory.

    Few of its rows at a time, each read far along, keep the hardware's prefetchers on track.
    """
    count = threads.get_num_threads()
    widths = sorted(_WIDTHS, key=lambda width: ct.cdiv(columns, width * count) * (width + _WIDTH_OVERHEAD))
    return [{"tile": (views.power_of_two(max(1, rows)), width), "span": 16} for width in widths[:2]]


def narrowed(configs: list[dict[str, Any]], shape: tuple[int, int, int], count: int) -> list[dict[str, Any]]:
    """Where one tile holds all rows, it is cut until `count` threads of unlike speeds can share evenly."""
    (rows, columns, depth), first = shape, dict(configs[0])
    # Two threads do best with the widest tiles, which stream fastest.
    wanted = min(_BLOCKS_A_THREAD * (count - 2), columns * depth // _LEAST_WEIGHTS)
    while (width := first["tile"][1] * first.get("folds", 1)) % (2 * PANEL) == 0:
        if columns >= wanted * width or rows > first["tile"][0]:
            break
        if (folds := first.pop("folds", 1)) > 2:
            first["folds"] = folds // 2
        elif folds == 1:
            first["tile"] = first["tile"][0], width // 2
    return [first, *(config for config in configs if config != first)]


def gpu_configs(rows: int) -> list[dict[str, Any]]:
    """Tiles that every GPU has room for."""
    if rows <= _FEW_ROWS:
        return [{"tile": (views.power_of_two(max(rows, 1)), PANEL), "span": span} for span in (128, 256)]
    heights = (32, gpu.SIDE) if rows <= 32 else (gpu.SIDE, 32)
    return [{"tile": (height, gpu.SIDE), "span": gpu.SPAN} for height in heights]


def _filling_first(
    tiles: Sequence[tuple[int, int]], sizes: tuple[int, int, int], platform: Platform
) -> list[tuple[int, int]]:
    """Of tiles that fall in size, the largest that leaves most cores a block comes first."""
    (rows, columns, batches), least = sizes, 3 * gpu.cores(platform) // 4
    fills = [batches * ct.cdiv(rows, down) * ct.cdiv(columns, across) >= least for down, across in tiles]
    first = fills.index(True) if any(fills) else len(tiles) - 1
    return [*tiles[first:], *tiles[:first][::-1]]


def dense_gpu_configs(
    sizes: Mapping[str, int], left: Any, right: Any, platform: Platform
) -> list[dict[str, Any]]:
    """For two plain arrays, whose long sums are kept in two totals."""
    rows, is_half = sizes["M"], gpu.are_halves(left, right) and gpu.has_tensor_cores(platform)
    if not gpu.is_triton(platform) or rows <= (1 if is_half else _FEW_ROWS) or kind_of(left) == "float64":
        return gpu_configs(rows)
    if rows <= 32:
        return [{"tile": (views.power_of_two(rows, 16), 32), "span": 128 if is_half else gpu.SPAN}]
    tiles = _filling_first(((128, 128), (64, 128), (64, 64)), (rows, sizes["N"], sizes.get("B", 1)), platform)
    return [{"tile": tile, "span": 64 if is_half else 16} for tile in tiles]


def tensor_core_configs(sizes: Mapping[str, int], platform: Platform) -> list[dict[str, Any]]:
    rows, columns, batches, depth = sizes["M"], sizes["N"], sizes.get("B", 1), sizes["K"]
    is_roomy = gpu.is_roomy(platform)
    if not gpu.has_tensor_cores(platform):
        return [{"tile": (32, 64), "span": gpu.SPAN, "warps": 4, "stages": 2}]
    if rows <= 32:
        tiles = [(views.power_of_two(rows, 16), width) for width in (64, 32)]
    else:
        # The largest leaves no registers for a second total.
        largest = [(128, 256)] * (is_roomy and depth <= gpu.TENSOR_CORE_RUN)
        tiles = [tile for tile in (*largest, (128, 128), (64, 128), (64, 64), (64, 32)) if tile[0] < 2 * rows]
    return [
        {
            "tile": tile,
            "span": 64 if min(tile) >= 128 or not is_roomy else 128 if rows > 32 else 256,
            "warps": 8 if min(tile) >= 128 else 4,
            "stages": 4 if is_roomy else 3,
        }
        for tile in _filling_first(tiles, (rows, columns, batches), platform)[:3]
    ]
