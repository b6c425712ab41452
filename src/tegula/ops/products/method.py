"""What a way of multiplying must offer, and what the dispatcher is told about it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.dispatch import Code, Platform, Precision, Requirement
from tegula.ops import summation
from tegula.ops.products import tilings
from tegula.ops.views import temporary
from tegula.quant import tiles
from tegula.quant.layout import PANEL, UNIT, Fields, Layout

Arrays = tuple[Any, ...]
Config = dict[str, Any]
_REORDERED_WIDTH = 256


class Method(Protocol):
    """A frozen dataclass that kernels take as a constant. `require` and `multiply` are tile code."""

    @property
    def tile(self) -> tuple[int, int]: ...

    def rows(self, x: Array, weight: Arrays, owners: Array | None = None) -> Arrays:
        """What `multiply` reads of `x [M, K]`, as arrays of M rows. `owners` are their experts, if any."""

    def require(self, rows: Arrays, weight: Arrays) -> None: ...

    def multiply(self, rows: Arrays, weight: Arrays, row: Any, column: Any, expert: Any) -> ct.Tile:
        """One tile of the product. `expert` is None unless the weight is a stack."""


class ProductShape(NamedTuple):
    """A product as configurations see it."""

    rows: int
    weight: Any
    """A `Spec` or a `PackedSpec`."""

    @property
    def columns(self) -> int:
        return int(self.weight.shape[-2])

    @property
    def depth(self) -> int:
        return int(self.weight.shape[-1])

    @property
    def padded_depth(self) -> int:
        return int(ct.cdiv(self.weight.shape[-1], UNIT) * UNIT)

    def gpu_configs(self) -> list[Config]:
        """Every method takes the same ones there."""

        def fitted(tile: tuple[int, int], span: int) -> Config:
            span = tiles.span_for(self.weight.layout, self.padded_depth, span)
            return {"tile": (tile[0], PANEL) if self.weight.layout else tile, "span": span & -span}

        configs = tilings.gpu_configs(self.rows)
        return [fitted(**config) for config in configs] if hasattr(self.weight, "layout") else configs


def _period(layout: Layout | None, span: int, x: Array) -> tuple[int, ...]:
    return (summation.period(span, x.shape[-1], summation.run_length(span, x)),)


@dataclass(frozen=True, kw_only=True)
class Family:
    """A method before its tile sizes are chosen."""

    name: str
    build: Callable[..., Method]
    """Takes the weight's layout, if it has one, a tile, a span, the `periods`, and maybe folds."""
    periods: Callable[[Any, int, Array], tuple[int, ...]] = _period
    """Takes the layout, the span and the rows. It says how the iterations of a sum are grouped."""
    configs: Callable[[ProductShape, Platform], list[Config]]
    efficiency: Callable[[ProductShape, Platform], float]
    precision: Precision
    kinds: Collection[str]
    least_group: int | None = None
    """Set for methods that take only quantized weights."""
    regimes: Collection[str] = ("decode", "few_rows", "prompt")
    only_on: Requirement | None = None
    """The one platform that it runs on, and that its `configs` are for."""
    operand: Callable[[Arrays], Arrays] = tuple
    """The weight's arrays as the method reads them."""
    objection: Callable[[ProductShape, Platform], tuple[str, str] | None] = lambda shape, platform: None
    """Why it cannot make a product whose weight it does not refuse."""

    @property
    def placement(self) -> dict[str, Any]:
        """As a kernel's declarations."""
        return {"platform": self.only_on, "also_on": {}} if self.only_on else {}

    def method(
        self, x: Array, layout: Layout | None, tile: tuple[int, int], span: int, folds: int = 1, **tuning: int
    ) -> Method:
        return self.build(
            layout, tile, span, *self.periods(layout, span, x), *([folds] if folds > 1 else []), **tuning
        )

    def refusal(self, role: str, weight: Any) -> tuple[str, str] | None:
        if self.least_group is None:
            return None
        if weight.layout is None:
            return Code.FORMAT, f"`{role}` is {weight.format}, but it takes only quantized formats"
        if weight.layout.is_float8 and self.least_group > 1:
            return Code.FORMAT, f"`{role}` is {weight.format}, whose codes are not small integers"
        if weight.layout.group < self.least_group:
            message = f"`{role}` has a scale every {weight.layout.group} columns; it needs {self.least_group}"
            return Code.GROUP_SIZE, message
        return None


def stack_offset(panels: ct.Array, expert: Any, size: int = 1) -> Any:
    """Where an expert starts, in tiles of `size` panels. `expert` is its number and the stack's height."""
    return 0 if expert is None else expert[0] * (panels.shape[0] // expert[1] // size)


@ct.kernel
def _reorder(out: ct.Partition, x: ct.Array, order: ct.Array, owners: ct.Array | None) -> None:
    row, part = out.index
    owner = 0 if owners is None else ct.load(owners, row, ())
    out.store(ct.gather(x, (row, ct.load(order, (owner, part), out.tile_shape))))


def ordered(x: Array, weight: Arrays, owners: Array | None = None) -> Array:
    """The rows with their columns in the order of a quantized weight's fields."""
    if (order := Fields(*weight).order) is None:
        return x
    out = temporary(x.shape, x.dtype, like=x)
    _reorder(ct.partition(out, (1, _REORDERED_WIDTH)), x, order, owners)
    return out
