"""One head's keys or values, whether they lie in one array or in pages."""

import math
from typing import Any, NamedTuple

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.ops import loading
from tegula.ops.attention.softmax import Options


class Rows(NamedTuple):
    """Read in pieces of `piece` rows, none of which crosses a page. Rows past `length` are zeros."""

    array: ct.Array
    """`[B, H, Sk, size]`, or `[pages, H, page size, size]`."""
    table: Any
    batch: ct.Tile
    head: ct.Tile
    length: ct.Tile
    piece: int
    size: int

    def load_piece(self, number: Any) -> ct.Tile:
        if self.table is None:
            valid, index = self.array.slice(2, 0, self.length), (self.batch, self.head, number, 0)
        else:
            pieces = self.array.shape[2] // self.piece
            page, start = number // pieces, number // pieces * self.array.shape[2]
            valid = self.array.slice(2, 0, min(self.array.shape[2], self.length - start))
            index = (ct.load(self.table, (self.batch, page), ()), self.head, number - page * pieces, 0)
        return loading.matrix(valid, index, (self.piece, self.size), (2, 3))

    def prefetch_piece(self, number: Any) -> None:
        if number * self.piece < self.length:
            first = self.batch
            if self.table is not None:
                page, number = divmod(number, self.array.shape[2] // self.piece)
                first = ct.load(self.table, (self.batch, page), ())
            ct.prefetch(self.array, (first, self.head, number, 0), (1, 1, self.piece, self.size))

    def pieces_in(self, turn: Any, count: int) -> Any:
        """How many pieces of a tile of `count` rows hold a valid one."""
        return min(count // self.piece, ct.cdiv(self.length - turn * count, self.piece))

    def load(self, turn: Any, count: int, dtype: ct.DType) -> ct.Tile:
        if count == self.piece:
            return self.load_piece(turn).astype(dtype)
        tile = ct.zeros((count, self.size), dtype)
        for place in range(self.pieces_in(turn, count)):
            piece = self.load_piece(turn * (count // self.piece) + place)
            tile = ct.insert(tile, (place, 0), piece.astype(dtype))
        return tile


def keys_and_values(
    options: Options, q: ct.Array, k: ct.Array, v: ct.Array, batch: Any, head: Any, shape: tuple[int, ...]
) -> tuple[Rows, Rows]:
    """`shape` is the rows in a piece, the size of a key and the size of a value."""
    piece, size, value_size = shape
    ct.require((q.shape[3] == size) & (k.shape[3] == size) & (v.shape[3] == value_size))
    length = k.shape[2]
    if options.lengths is not None:
        length = ct.load(options.lengths, batch, ()).astype(length.dtype)
    place = options.table, batch, head, length, piece
    return Rows(k, *place, size), Rows(v, *place, value_size)


def piece_for(k: Array, table: Array | None, most: int) -> int:
    """The most rows that can be read at once."""
    return most if table is None else math.gcd(k.shape[2], most, 16)
