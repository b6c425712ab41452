"""What the built-in kernels declare differently on GPUs: their tiles, their costs and their precision.

A kernel with no row here keeps what it declares for the CPU. No efficiency here has been measured.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

import tegula.tile as ct
from tegula.dispatch import Call, Code, Precision
from tegula.dispatch.calls import kind_of
from tegula.ops import views
from tegula.quant import tiles
from tegula.quant.layout import PANEL, UNIT
from tegula.runtime import devices
from tegula.runtime.devices import GPUS

Config = dict[str, Any]
Tiles = Callable[[Call, Sequence[Config]], Sequence[Config]]
"""Takes a call and its configurations on the CPU, and gives those for a GPU, best first."""

SIDE, SPAN = 64, 32
"""An output tile, and a depth along K, that every GPU has room for."""
_ROW_STEPS = {"wgpu": (64, 1024), "triton": (128, 1024, 4096)}


def runs(array: Any) -> bool:
    """Whether launches on this array run on a GPU."""
    return devices.executor(array.device) != devices.HOST


def row_step(array: Any) -> int:
    """How many columns of a row a block takes at once, or 0 on the CPU."""
    steps = _ROW_STEPS.get(devices.executor(array.device))
    return next((step for step in steps if step >= array.shape[-1]), steps[-1]) if steps else 0


def widest_float(array: Any) -> np.dtype[Any]:
    """What long sums beside this array are kept in: float64, unless its device has none."""
    name = devices.executor(array.device)
    has_float64 = name == devices.HOST or "float64" in devices.queue_of(name).adapter.features
    return np.dtype(np.float64 if has_float64 else np.float32)


class Row(NamedTuple):
    """Of the rows that match a kernel, a later one overrides an earlier one's fields."""

    ops: Collection[str]
    kernels: Collection[str] | None = None
    """None stands for all."""
    devices: Collection[str] = GPUS
    configs: Tiles | None = None
    efficiency: float | None = None
    precision: dict[str, Any] | None = None
    """The claims that change."""
    unfit: str | None = None
    """Why it does not run there."""


_FEW_ROWS, _MANY_BLOCKS = 8, 100
_KEYS_A_PART, _MOST_PARTS = 512, 16


def _fixed(*configs: Config) -> Tiles:
    return lambda call, on_cpu: configs


def _at_most(key: str, most: int) -> Tiles:
    return lambda call, on_cpu: [config | {key: min(config[key], most)} for config in on_cpu]


def _float_tile(rows: int) -> Config:
    if rows <= _FEW_ROWS:
        return {"tile": (views.power_of_two(max(rows, 1)), PANEL), "span": 128}
    return {"tile": (32 if rows <= 32 else SIDE, SIDE), "span": SPAN}


def _product(family: str, rows: int, weight: Any) -> Config:
    config = _float_tile(64 if family == "tile_invariant" else rows)
    if not hasattr(weight, "layout"):
        return config
    depth = ct.cdiv(weight.shape[-1], UNIT) * UNIT
    span = tiles.span_for(weight.layout, depth, config["span"])
    return {"tile": (config["tile"][0], PANEL) if weight.layout else config["tile"], "span": span & -span}


def _linear(family: str) -> Tiles:
    return lambda call, on_cpu: [_product(family, call.sizes["M"], call.tensors["weight"])]


def _experts(*, invariant: bool) -> Tiles:
    def configs(call: Call, on_cpu: Sequence[Config]) -> list[Config]:
        stacks = [call.tensors[role] for role in ("weight", "gate_up", "down") if role in call.tensors]
        rows = 32 if invariant else ct.cdiv(call.sizes["M"] * call.sizes["top_k"], max(1, call.sizes["E"]))
        families = [product["family"] for product in on_cpu[0]["products"]]
        pairs = zip(families, stacks, strict=True)
        return [{"products": [{"family": name, **_product(name, rows, stack)} for name, stack in pairs]}]

    return configs


def _decode(call: Call, on_cpu: Sequence[Config]) -> list[Config]:
    parts = max(1, min(call.sizes["Sk"] // _KEYS_A_PART, _MOST_PARTS))
    working_bytes = max(4, call.arguments["q"].itemsize)
    piece = 64 if max(call.sizes["D"], call.sizes["Dv"]) * working_bytes <= 512 else 16
    return [{"parts": each, "heads": 1, "piece": piece, "ways": 1} for each in dict.fromkeys((parts, 1))]


def _is_half(call: Call, *roles: str) -> bool:
    kinds = {kind_of(call.tensors[role]) for role in roles}
    return kinds <= {"float16", "f16"} or kinds <= {"bfloat16", "bf16"}


def _dots(call: Call, *roles: str) -> list[Config]:
    """For Triton. The largest tile that leaves most of a GPU's hundred or so cores a block comes first."""
    rows, columns, batches = call.sizes["M"], call.sizes["N"], call.sizes.get("B", 1)
    is_half, is_double = _is_half(call, *roles), kind_of(call.tensors[roles[0]]) == "float64"
    if rows <= (1 if is_half else _FEW_ROWS) or is_double:
        return [_float_tile(rows)]
    if rows <= 32:
        return [{"tile": (views.power_of_two(rows, 16), 32), "span": 128 if is_half else SPAN}]
    sizes = ((128, 256), (128, 128), (64, 128), (64, 64))[not is_half :]
    fills = [
        batches * ct.cdiv(rows, down) * ct.cdiv(columns, across) >= _MANY_BLOCKS for down, across in sizes
    ]
    first = fills.index(True) if any(fills) else len(sizes) - 1
    return [{"tile": tile, "span": 64 if is_half else 16} for tile in sizes[first:] + sizes[:first][::-1]]


def _prompt_on_triton(terms: int) -> Tiles:
    def configs(call: Call, on_cpu: Sequence[Config]) -> list[Config]:
        size = max(call.sizes["D"], call.sizes["Dv"])
        if not _is_half(call, "q"):
            side = 32 if size * call.tensors["q"].itemsize <= 1024 else 16
            return [{"queries": side, "keys": side}]
        shapes = (
            ((128, 64), (128, 128), (64, 64)) if size <= 128 else ((64, 32),) if size <= 256 else ((16, 16),)
        )
        return [{"queries": queries, "keys": keys, "terms": terms} for queries, keys in shapes]

    return configs


_LINEAR = ("tile_plain", "tile_invariant", "tile_packed", "tile_dequantize")
_LINEAR_ON_INTEGERS = ("tile_int16", "tile_int8_fine", "tile_int8")
_ATTENTION, _EXPERTS = ("attention", "paged_attention"), ("expert_linear", "moe")

ROWS = [
    *(Row(["linear"], [name], configs=_linear(name)) for name in (*_LINEAR, *_LINEAR_ON_INTEGERS)),
    # Their tiles follow the number of rows, and on a GPU the order of a sum follows the tile.
    Row(["linear"], ["tile_packed", "tile_dequantize"], precision={"invariant": False}),
    # GPUs have no 16-bit dot product, so dequantizing is the cheaper of the accurate ways.
    Row(["linear"], ["tile_dequantize"], efficiency=0.6),
    Row(["linear"], ["tile_int16"], efficiency=0.3),
    Row(["linear"], ["tile_int8_fine"], efficiency=0.7),
    Row(["linear"], ["tile_int8"], efficiency=0.8),
    Row(["matmul"], ["tile_plain"], configs=lambda call, on_cpu: [_float_tile(call.sizes["M"])]),
    Row(["matmul"], ["tile_invariant"], configs=_fixed(_float_tile(64))),
    Row(_EXPERTS, configs=_experts(invariant=False)),
    Row(_EXPERTS, ["tile_invariant"], configs=_experts(invariant=True)),
    Row(_ATTENTION, ["tile_prompt"], configs=_fixed({"queries": 32, "keys": 32})),
    Row(_ATTENTION, ["tile_half_weights"], configs=_fixed({"queries": 32, "keys": 32, "terms": 1})),
    Row(_ATTENTION, ["tile_decode"], configs=_decode),
    Row(["attention_backward"], configs=_fixed({"queries": 32, "keys": 32})),
    Row(["conv2d"], ["tile_winograd"], unfit="its 36 accumulators are too large for a GPU's registers"),
    # A block's part of the state is an operand of products, and so has to fit in shared memory.
    Row(["gated_delta_rule"], None, ["triton"], configs=_at_most("columns", 32)),
    Row(["ssd_scan"], None, ["triton"], configs=_at_most("rows", 32)),
    Row(["linear"], ["tile_plain"], ["triton"], configs=lambda call, on_cpu: _dots(call, "x", "weight")),
    Row(["matmul"], ["tile_plain"], ["triton"], configs=lambda call, on_cpu: _dots(call, "a", "b")),
    Row(_ATTENTION, ["tile_prompt"], ["triton"], configs=_prompt_on_triton(2)),
    Row(_ATTENTION, ["tile_half_weights"], ["triton"], configs=_prompt_on_triton(1), efficiency=0.9),
]


def row_for(op: str, kernel: str, device: str) -> Row:
    found = Row([op], [kernel], [device])
    for row in ROWS:
        if op in row.ops and device in row.devices and (row.kernels is None or kernel in row.kernels):
            found = found._replace(**{name: x for name in Row._fields[3:] if (x := getattr(row, name))})
    return found


def declarations(row: Row, on_cpu: dict[str, Any]) -> dict[str, Any]:
    """What differs from the CPU's declarations, but for the cost."""
    precision: Precision = dataclasses.replace(on_cpu["precision"], **row.precision or {})
    own_configs, retile = on_cpu.get("configs"), row.configs

    def configs(call: Call) -> Sequence[Config]:
        own = own_configs(call) if own_configs else []
        return retile(call, own) if retile else own

    changes: dict[str, Any] = {"precision": precision} | ({"configs": configs} if retile else {})
    if row.unfit:
        changes["accepts"] = lambda call, platform: (Code.LIMIT, row.unfit)
    return changes
