"""One head's keys or values, whether they lie in one array or in pages."""

import math
from typing import Any, NamedTuple

import tegula.tile as ct
from tegula.compiler.semantics import Array
from tegula.ops import loading
from tegula.ops.attention.softmax import Options


class Piece(NamedTuple):
    """Some rows of one page, for the heads from `head` on."""

    array: ct.Array
    page: ct.Tile
    head: ct.Tile
    number: Any
    rows: int
    size: int

    def load(self, step: Any = 0, index: tuple[Any, Any] = (0, 0), ways: tuple[int, int] = (1, 1)) -> ct.Tile:
        """The piece is cut in so many `ways` down and across. It gives the part at `index`."""
        place = self.page, self.head + step, self.number * ways[0] + index[0], index[1]
        return loading.matrix(self.array, place, (self.rows // ways[0], self.size // ways[1]), (2, 3))

    def has_rows(self, way: Any, ways: int) -> Any:
        return (self.number * ways + way) * (self.rows // ways) < self.array.shape[2]

    def prefetch_share(self, share: Any, heads: int, ways: int, streams: int) -> None:
        """One of `heads * ways` shares. The piece is cut into `streams` runs, and each gets on a little."""
        count = self.rows // ways
        for offset in range(count):
            unit, part = divmod(share * count + offset, streams)
            for stream in ct.static_iter(range(streams)):
                row, head = divmod(unit + stream * (self.rows * heads // streams), heads)
                index = self.page, self.head + head, self.number * self.rows + row, part
                ct.prefetch(self.array, index, (1, 1, 1, self.size // streams))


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

    def piece_at(self, number: Any) -> Piece:
        if self.table is None:
            return Piece(
                self.array.slice(2, 0, self.length), self.batch, self.head, number, self.piece, self.size
            )
        page_size = self.array.shape[2]
        page, place = divmod(number, page_size // self.piece)
        valid = self.array.slice(2, 0, min(page_size, self.length - page * page_size))
        return Piece(
            valid, ct.load(self.table, (self.batch, page), ()), self.head, place, self.piece, self.size
        )

    def piece_and_next(self, number: Any) -> tuple[Piece, Piece]:
        return self.piece_at(number), self.piece_at(min(number + 1, (self.length - 1) // self.piece))

    def pieces_in(self, turn: Any, count: int) -> Any:
        """How many pieces of a tile of `count` rows hold a valid one."""
        return min(count // self.piece, ct.cdiv(self.length - turn * count, self.piece))

    def load(self, turn: Any, count: int, dtype: ct.DType) -> ct.Tile:
        if count == self.piece:
            return self.piece_at(turn).load().astype(dtype)
        tile = ct.zeros((count, self.size), dtype)
        for place in range(self.pieces_in(turn, count)):
            piece = self.piece_at(turn * (count // self.piece) + place).load()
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
