"""One head's keys and values, in blocks, whether they lie in one array or in pages."""

from typing import Any, NamedTuple

import tegula.tile as ct
from tegula.ops import loading, packing

_UNROLLED_PIECES = 4


class AttentionShape(NamedTuple):
    """The constants of a kernel."""

    tokens: int
    heads: int
    """A unit has so many tokens, each with so many of the query heads that share a key head."""
    units: int
    """The most units in a tile. They share each copy of a block."""
    few: int
    """So many tokens or fewer go one at a time."""
    is_invariant: bool
    """Whether those must have the bits of a whole unit."""
    is_short: bool
    """Whether there is but one segment."""
    has_one_mask: bool
    """Whether all rows of a tile have the same mask, as with padding."""
    has_mask_rows: bool
    """Whether neighbouring keys' entries of the mask are neighbours in memory."""
    skips_masked: bool
    """Whether a unit passes over a block that its mask hides."""
    terms: int
    """Tensor cores multiply only halves. For them a weight is a sum of so many, and the scale is late."""
    span: int
    """The features in one product of queries and keys."""
    keys: int
    period: int
    """The keys of a block, and the blocks of a segment."""
    piece: int
    """So many keys never cross a page."""
    size: int
    value_size: int
    registers: int = 0
    """The sums that fit there, if single tokens read the cache where it lies. The rest is for those."""
    neighbours: int = 1
    """The most heads that take turns, block by block, since they lie side by side in a page."""
    is_interleaved: bool = False
    """Whether they do so in each key, so that all of them must."""
    is_transposed: bool = False
    """Whether neighbouring keys are neighbours in memory."""
    page: Any = None
    """Its size, and the strides between the rows of its keys and of its values. Constants spare registers."""


class KeyBlocks(NamedTuple):
    """Only the keys from `first` to `length` exist."""

    k: ct.Array
    """`[pages, page size, H, size]`. Without a table, a sequence is one page."""
    v: ct.Array
    k_scale: Any
    v_scale: Any
    table: Any
    sequence: Any
    head: Any
    first: Any
    length: Any
    shape: AttentionShape

    def place(self, key: Any, keys: int) -> tuple[Any, Any, Any]:
        """The page, the index of the tile of `keys` in it, and its number of keys that exist.

        A tile with none gives way to the nearest that has one, whose weights will be zero.
        """
        key = min(max(key, self.first), self.length - 1)
        if self.table is None:
            return self.sequence, key // keys, self.length
        column, offset = divmod(key, self.k.shape[1])
        page = packing.entry(self.table, (self.sequence, column))
        return page, offset // keys, min(self.k.shape[1], self.length - key + offset)

    def places(self, block: Any) -> list[tuple[Any, Any, Any]]:
        keys, piece = self.shape.keys, self.shape.piece
        return [self.place(block * keys + at, piece) for at in range(0, keys, piece)]

    def with_head(self, head: Any) -> "KeyBlocks":
        fields: list[Any] = [*self[:6], head, *self[7:]]
        return KeyBlocks(*fields)

    def prefetch(self, block: Any) -> None:
        for page, index, _ in self.places(block):
            for array, size in ((self.k, self.shape.size), (self.v, self.shape.value_size)):
                ct.prefetch(array, (page, index, self.head, 0), (1, self.shape.piece, 1, size))

    def copy(
        self, array: ct.Array, block: Any, size: int, dtype: ct.DType, axis: int, part: Any = 0
    ) -> ct.Tile:
        """Keys, values or scales, with the keys along `axis`. `part` counts features by `size`.

        Keys that do not exist are zeros, or anything where their scores will be masked.
        """
        keys, piece = self.shape.keys, self.shape.piece

        def load(number: Any) -> ct.Tile:
            page, index, existing = self.place(block * keys + number * piece, piece)
            own = array if array is self.k and self.table is not None else array.slice(1, 0, existing)
            place = (page, index, self.head, part)[: array.ndim]
            rows = loading.matrix(own, place, (piece, size), (1, array.ndim - 1)).astype(dtype)
            return rows.transpose() if axis else rows

        if keys == piece:
            return ct.materialize(load(0))
        if keys <= _UNROLLED_PIECES * piece:
            return ct.cat([load(number) for number in range(keys // piece)], axis)
        whole = ct.zeros((size, keys) if axis else (keys, size), dtype)
        for number in range(keys // piece):
            whole = ct.insert(whole, (0, number) if axis else (number, 0), load(number))
        return whole
