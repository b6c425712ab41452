"""Chooses the tiles of the kernels in `segments`, and runs them for dense, paged and packed batches."""

import math
from typing import Any, NamedTuple

import numpy as np

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Platform
from tegula.ops import gpu, packing, tile_kernel
from tegula.ops.attention import paged, segments, softmax, varlen
from tegula.ops.attention.blocks import AttentionShape
from tegula.ops.attention.contract import DECODE_QUERIES
from tegula.ops.attention.in_place import LANES, STEP
from tegula.ops.attention.softmax import ScoreOptions
from tegula.ops.views import temporary
from tegula.runtime import symbolic

_SEGMENT, _KEYS, _ROWS, _DENSE_PIECE = 512, 64, 64, 32
_GPU_SPAN, _BLOCKS_A_GPU = 128, 256
_MOST_ROWS_IN_PLACE, _LONGEST_IN_PLACE = 16, 256
_BLOCKS_A_THREAD, _MOST_PARTS, _MOST_STORED = 4, 64, 1 << 22
# The sums of so many units, times the features of a key and a value, stay in the second-level cache.
_MOST_UNITS, _UNIT_FEATURES = 8, 1024
# The floats that a product of a few rows keeps in registers, by the lanes of one.
_REGISTERS = {16: 256, 8: 96, 4: 64}


class _Config(NamedTuple):
    """On a CPU only `keys` changes the bits."""

    rows: int
    keys: int
    blocks: int
    """So many keep the device busy."""
    queries: int | None = None
    """The tokens of a unit. A packed batch has as many as fill its rows, and single tokens as well."""
    parts: int = _MOST_PARTS
    registers: int = 0
    terms: int = 0


def _config_among(options: dict[str, Any]) -> _Config:
    return _Config(**{name: options.pop(name) for name in _Config._fields if name in options})


def span_for(q: Array) -> int:
    """A GPU's shared memory has no room for the operands of a very large head."""
    return _GPU_SPAN if gpu.runs(q) and q.shape[-1] > 2 * _GPU_SPAN else int(q.shape[-1])


def _largest_divisor(count: int, most: int) -> int:
    return max(each for each in range(1, most + 1) if count % each == 0)


def _shape(q: Array, k: Array, v: Array, options: ScoreOptions, config: _Config) -> AttentionShape:
    (rows, keys, _, queries), is_cpu, is_paged = config[:4], not gpu.runs(q), options.table is not None
    group, size, value_size = int(q.shape[2] // k.shape[2]), int(q.shape[3]), max(int(v.shape[3]), LANES)
    heads = (_largest_divisor if is_cpu else math.gcd)(group, rows // (queries or 1))
    tokens, period, mask = queries or rows // heads, max(1, _SEGMENT // keys), options.mask
    # On a GPU the order of a sum may follow the tile, so all tiles are alike.
    has_steps = is_cpu and queries in (None, 1)
    piece = symbolic.power_of_two_in(k.shape[1], keys) if is_paged else _DENSE_PIECE if has_steps else keys
    is_short = config.parts == 1 and tokens > 1 and not is_paged and bool(k.shape[1] <= period * keys)
    has_units = is_cpu and tokens > 1 and not (is_short and q.shape[1] <= tokens)
    shape = AttentionShape(
        tokens=tokens,
        heads=heads,
        units=max(1, min(_MOST_UNITS, _UNIT_FEATURES // (size + value_size))) if has_units else 1,
        few=0 if not has_steps else 1 if tokens > 1 else DECODE_QUERIES,
        is_invariant=queries is None,
        is_short=is_short,
        has_one_mask=mask is not None and bool(mask.strides[2] == 0 and (heads == 1 or mask.strides[1] == 0)),
        has_mask_rows=mask is not None and bool(mask.strides[3] == mask.itemsize),
        # `nan_if_empty` is for attention that was written out, which keeps every NaN.
        skips_masked=is_cpu and mask is not None and mask.dtype == bool and options.empty is None,
        terms=config.terms,
        span=span_for(q),
        keys=keys,
        period=period,
        piece=piece,
        size=size,
        value_size=value_size,
    )
    has_rows = has_steps and v.strides[3] == v.itemsize and v.shape[3] == value_size
    is_transposed = has_rows and is_paged and bool(k.strides[1] == k.itemsize)
    fits = not is_transposed or (size % STEP == 0 and size <= _LONGEST_IN_PLACE)
    if not (has_rows and fits and piece >= LANES and heads <= _MOST_ROWS_IN_PLACE):
        return shape
    steps = k.strides[3 if is_transposed else 1] // k.itemsize, v.strides[1] // v.itemsize
    is_interleaved = bool(abs(k.strides[2]) < abs(k.strides[1]))
    are_near = heads == group and config.parts > 1 and (is_paged or is_interleaved)
    return shape._replace(
        # Converting a key costs a single token as much as two more heads.
        few=rows // (heads + 2) if is_transposed and tokens > 1 else shape.few,
        registers=config.registers,
        neighbours=_largest_divisor(int(k.shape[2]), _MOST_UNITS) if are_near else 1,
        is_interleaved=is_interleaved,
        is_transposed=is_transposed,
        page=tuple(map(int, (k.shape[1], *steps))) if is_paged else None,
    )


def _launch(outputs: Any, q: Array, cache: Any, packed: Any, options: ScoreOptions, config: _Config) -> None:
    """Nothing here compares the size of a packed batch, so that one program serves them all."""
    (batches, count, heads, _), (k, v, *_), (starts, _) = q.shape, cache, packed
    shape = _shape(q, k, v, options, config)
    groups, inputs = heads // shape.heads, (tuple(options), tuple(shape))
    units = batches * -(-count // shape.tokens) * groups // config.blocks
    tokens = max(shape.tokens, shape.few) * symbolic.minimum(symbolic.maximum(units, 1), shape.units)
    tiles = batches * -(-count // tokens) if starts is None else count // tokens + options.lengths.shape[0]
    if config.parts == 1:
        ct.launch(None, (tiles, groups), segments.attend, (outputs, None, q, cache, *packed, tokens, *inputs))
        return
    capacity = k.shape[1] * (1 if options.table is None else options.table.shape[1])
    most, blocks = capacity // (shape.keys * shape.period) + 1, -(-config.blocks // tiles)
    parts = symbolic.minimum(most, -(-blocks // groups) if gpu.runs(q) else config.parts)
    kept = symbolic.minimum(most, _MOST_STORED // shape.value_size // heads // count // batches)
    sums = (temporary((kept * batches, count, heads, x), _working(q), like=q) for x in (shape.value_size, 2))
    stored = *sums, kept, parts, blocks
    arguments = outputs, stored, q, cache, *packed, tokens, *inputs
    ct.launch(None, (tiles, groups * parts), segments.attend, arguments)
    ct.launch(None, (tiles, groups), segments.merge, (outputs, stored, starts, (k.shape[1], tokens), *inputs))


def _working(q: Array) -> Any:
    return np.float64 if q.dtype == np.float64 else np.float32


@ct.kernel
def _running_totals(totals: ct.Unspecialized[ct.Array], lengths: ct.Unspecialized[ct.Array]) -> None:
    total = ct.zeros((), ct.int32)
    for sequence in range(lengths.shape[0]):
        ct.store(totals, sequence, total)
        total += packing.entry(lengths, sequence)


def attend_packed(
    q: Array,
    k: Array,
    v: Array,
    starts: Array,
    lengths: Array,
    block_table: Array | None = None,
    *,
    y: Array,
    lse: Array | None = None,
    causal: bool = True,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    **named: Any,
) -> None:
    """Fills in the result and, if there is an array for it, the log-sum-exp."""
    cache = [k, v, *(None if x is None else np.broadcast_to(x, k.shape[:-1]) for x in (k_scale, v_scale))]
    key_starts = None
    if block_table is None:
        cache = [None if x is None else x[None] for x in cache]
        key_starts = temporary(lengths.shape, np.int32, like=q)
        ct.launch(None, (1,), _running_totals, (key_starts, lengths))
    # An empty log-sum-exp lets both ops share a kernel.
    lse = temporary((0, q.shape[1]), _working(q), like=q) if lse is None else lse
    config = _config_among(named)
    options = softmax.options_for(q[None], k, causal=causal, lengths=lengths, table=block_table, **named)
    outputs = y[None], lse[None, :, :, None]
    _launch(outputs, q[None], tuple(cache), (starts, key_starts), ScoreOptions(*options), config)


def _attend_dense(q: Array, k: Array, v: Array, *, out: Array, **named: Any) -> None:
    config = _config_among(named)
    options = ScoreOptions(*softmax.options_for(q, k, **named))
    y, q, k, v = (x.swapaxes(1, 2) for x in (out, q, k, v))
    _launch((y, None), q, (k, v, None, None), (None, None), options, config)


def tiles(platform: Platform, size: int, itemsize: int) -> list[dict[str, Any]]:
    """For heads of `size`, whose products take operands of `itemsize`."""
    if not platform.is_gpu:
        blocks = 1 if platform.threads == 1 else _BLOCKS_A_THREAD * platform.threads
        shared = {"keys": _KEYS, "blocks": blocks, "registers": _REGISTERS[platform.lanes]}
        return [{"rows": rows, **shared} for rows in (_ROWS, 48)]
    if gpu.is_triton(platform) and gpu.has_tensor_cores(platform) and itemsize == 2 and size <= 256:
        return [{"rows": 64, "keys": 64 if size <= 128 else 32, "blocks": _BLOCKS_A_GPU, "terms": 2}]
    side = 32 if size * max(itemsize, 4) <= 512 else 16
    return [{"rows": side, "keys": side, "blocks": _BLOCKS_A_GPU}]


def _tiles_for(call: Call, platform: Platform) -> list[dict[str, Any]]:
    # A weight times a scale may be too small for a half.
    itemsize = max(call.arguments["q"].itemsize, 4 if "scales" in call.features else 2)
    return tiles(platform, max(call.sizes["D"], call.sizes["Dv"]), itemsize)


def _prompt_configs(call: Call, platform: Platform) -> list[dict[str, Any]]:
    """A unit's spare queries and keys cost as much as real ones."""
    configs = [each | {"queries": each["rows"], "parts": 1} for each in _tiles_for(call, platform)]
    if platform.is_gpu:
        return configs
    queries = min((64, 48, 32, 16), key=lambda size: ct.cdiv(call.sizes["Sq"], size) * (size + 6))
    keys = next((size for size in (16, 32) if call.sizes["Sk"] <= size), _KEYS)
    own = configs[0] | {"queries": queries, "keys": keys}
    return [own, *(each for each in configs if each != own)]


def _decode_configs(call: Call, platform: Platform) -> list[dict[str, Any]]:
    shared = _tiles_for(call, platform)[0] | {"rows": _MOST_ROWS_IN_PLACE, "queries": 1, "terms": 0}
    return [shared | {"parts": parts} for parts in (_MOST_PARTS, 1)]


PACKED: dict[str, Any] = {
    "efficiency": 0.7,
    "features": varlen.FEATURES,
    "configs": _tiles_for,
    "precision": tile_kernel.float32_rounding(invariant=True, bound=2e-5),
}


@tile_kernel.register(varlen.varlen_attention, "tile", **PACKED)
def _run_packed(*arguments: Any, out: Array, **options: Any) -> None:
    attend_packed(*arguments, y=out, **options)


paged.register_both(
    "tile_decode",
    efficiency=lambda call, platform: 0.5 if call.regime == "decode" else 0.3,
    regimes=["decode"],
    configs=_decode_configs,
    precision=tile_kernel.float32_rounding(invariant=False, bound=2e-5),
)(_attend_dense)
paged.register_both(
    "tile_prompt",
    efficiency=lambda call, platform: 0.75 * min(1, max(1, call.sizes["Sq"]) / 32),
    regimes=["prompt"],
    configs=_prompt_configs,
    precision=tile_kernel.float32_rounding(invariant=True, bound=2e-5),
)(_attend_dense)
