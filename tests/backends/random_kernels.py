"""Seeded random kernels whose results are exact, so that two back ends must agree to the last bit.

`python -m backends.random_kernels FIRST STOP` checks a range of seeds.
"""

import contextlib
import math
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from backends.guarded import LAYOUTS, kernel_from, laid_out, launch_on

import tegula.tile as ct

FLOATS = ("float32", "float32", "float32", "float32", "float64", "float16", "bfloat16")
INTEGERS = ("int32", "int32", "int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64")
DTYPES = (*FLOATS, *INTEGERS, "bool_")
SIZES = (1, 1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 16, 17, 24, 32, 33, 40, 64, 70, 130)
LARGEST_TILE = 6000


@dataclass
class Variable:
    name: str
    shape: tuple
    dtype: str
    is_small: bool = False
    """Whether it holds only small whole numbers, whose sums are exact in any order."""

    def __str__(self):
        return self.name


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.seed, self.pick = seed, self.random.choice
        self.lines, self.tiles, self.counters, self.indent = [], [], ["one"], 1
        self.arrays, self.aliases = [], {}
        for _ in range(self.random.randint(1, 2)):
            self.statement(2)
        self.store()

    @property
    def source(self):
        names = ", ".join(["one", *map(str, self.arrays)])
        return "\n".join(["import tegula.tile as ct", "@ct.kernel", f"def kernel({names}):", *self.lines, ""])

    def arguments(self):
        choose, rng, made = random.Random(self.seed).choice, np.random.default_rng(self.seed), {}
        for array in self.arrays:
            low = 0 if array.dtype.startswith(("u", "b")) else -7
            values = rng.integers(low, 2 if array.dtype == "bool_" else 8, array.shape)
            layout = choose(LAYOUTS if array.is_small else LAYOUTS[:-1])
            values = values.astype(getattr(ct, array.dtype).numpy)
            made[array.name] = laid_out(values, layout, at_start=choose((False, False, True)))
            if array.name in self.aliases:
                made[array.name] = made[self.aliases[array.name]][:: choose((1, -1))]
        return [1, *made.values()]

    def chance(self, probability):
        return self.random.random() < probability

    def line(self, text):
        self.lines.append("    " * self.indent + text)

    @contextlib.contextmanager
    def block(self, header):
        self.line(header)
        tiles, counters = list(self.tiles), list(self.counters)
        self.indent += 1
        yield
        self.indent -= 1
        self.tiles, self.counters = tiles, counters

    def define(self, text, shape, dtype, is_small=False):
        tile = Variable(f"t{len(self.lines)}", tuple(shape), dtype, is_small)
        self.line(f"{tile} = {text}")
        self.tiles.append(tile)
        return tile

    def size(self, beside=()):
        return self.pick([size for size in SIZES if size == 1 or size * math.prod(beside) <= LARGEST_TILE])

    def shape(self):
        if self.tiles and self.chance(0.5) and (shape := self.pick(self.tiles).shape):
            return shape
        sizes = []
        for _ in range(self.pick((1, 2, 2, 2, 2, 3, 4))):
            sizes.append(self.size(sizes))
        return tuple(self.random.sample(sizes, len(sizes)))

    def place(self, count):
        """An index below `count`: a constant, or known only at run time."""
        last = self.pick((count - 1, self.random.randrange(count)))
        return f"({self.pick(self.counters)} + {last}) % {count}" if self.chance(0.4) else str(last)

    def array(self, shape, dtype, *, is_written):
        """Arrays that are never written keep their small numbers."""
        fitting = [a for a in self.arrays if (len(a.shape), a.dtype) == (len(shape), dtype)]
        fitting = [a for a in fitting if not (a.is_small and is_written)]
        twin = self.pick(fitting) if fitting and self.chance(0.5) else None
        if twin and (twin.is_small or self.chance(0.8)):
            return twin
        extents = tuple(self.pick((size, 2 * size, self.random.randint(1, 2 * size + 1))) for size in shape)
        is_small = not (is_written or twin) and self.chance(0.7)
        self.arrays.append(Variable(f"a{len(self.arrays)}", twin.shape if twin else extents, dtype, is_small))
        if twin:
            self.aliases[self.arrays[-1].name] = twin.name
        return self.arrays[-1]

    def window(self, shape, dtype, *, is_written):
        axes = range(len(shape))
        order = tuple(self.random.sample(axes, len(shape)) if self.chance(0.2) else axes)
        array = self.array([shape[order.index(axis)] for axis in axes], dtype, is_written=is_written)
        counts = [-(-array.shape[axis] // size) for axis, size in zip(order, shape, strict=True)]
        return array, _tuple(map(self.place, counts)), order

    def coordinates(self, shape):
        """One tile of indices an axis. No two elements name the same place, and some lie outside."""
        lines = []
        for axis, size in enumerate(shape):
            step = self.pick((1, 1, 1, 2, -1))
            start = f"{self.pick(self.counters)} + {self.pick((-3, -1, -1, 1)) + (size if step < 0 else 0)}"
            upright = tuple(size if other == axis else 1 for other in range(len(shape)))
            lines.append(f"(ct.arange({size}, dtype=ct.int32) * {step} + ({start})).reshape({upright})")
        return _tuple(lines)

    def tile(self, shape, dtype, depth):
        shape = tuple(shape)
        known = [tile for tile in self.tiles if tile.shape == shape]
        if known and self.chance(0.45):
            tile = self.pick([tile for tile in known if tile.dtype == dtype] or known)
            return tile if tile.dtype == dtype else self.define(f"{tile}.astype(ct.{dtype})", shape, dtype)
        if not shape:
            return self.pick((self.reduce, self.element))(shape, dtype, depth - 1)
        if depth <= 0 or math.prod(shape) > LARGEST_TILE:
            return self.pick((*[self.load] * 6, self.gather, self.count, self.constant))(shape, dtype, 0)
        makers = [self.load, self.cast, self.where, self.broadcast, self.permute, self.reshape, self.extract]
        makers += [self.insert, self.cat, self.gather, self.lookup, self.repack, *[self.arithmetic] * 4]
        makers += [self.reduce, self.reduce, self.scan] * (dtype != "bool_")
        makers += [self.mma] * 6 * (len(shape) in (2, 3) and dtype in ("float32", "float64", "int32"))
        makers += [self.mma_scaled] * 3 * (len(shape) in (2, 3) and dtype == "float32")
        makers += [self.bit_fields] * 3 * (dtype.startswith("u") and bool({2, 4, 8} & set(shape)))
        return self.pick(makers)(shape, dtype, depth - 1)

    def small(self, shape, dtype, depth):
        tile = self.tile(shape, dtype, depth)
        if tile.is_small or dtype not in FLOATS:
            return tile
        return self.define(f"ct.floor(ct.minimum(ct.maximum({tile}, -7), 7))", shape, dtype, True)

    def load(self, shape, dtype, depth):
        array, index, order = self.window(shape, dtype, is_written=False)
        padding = self.pick(("NEG_INF", "NAN")) if dtype in FLOATS and self.chance(0.15) else "ZERO"
        text = f"ct.load({array}, {index}, {shape}, order={order}, padding_mode=ct.PaddingMode.{padding})"
        return self.define(text, shape, dtype, array.is_small and padding == "ZERO")

    def count(self, shape, dtype, depth):
        text = f"(ct.arange({math.prod(shape)}, dtype=ct.int32) % 7).reshape({shape}).astype(ct.{dtype})"
        return self.define(text, shape, dtype, True)

    def constant(self, shape, dtype, depth):
        numbers = tuple(self.random.choices((0, 1) if dtype == "bool_" else range(8), k=min(shape[-1], 70)))
        row = f"ct.astile({numbers}, dtype=ct.{dtype})" if len(numbers) == shape[-1] else f"ct.{dtype}(one)"
        return self.define(f"ct.broadcast_to({row}, {shape})", shape, dtype, True)

    def gather(self, shape, dtype, depth):
        is_indirect = depth > 0 and self.chance(0.5)
        array = self.array((8,) if is_indirect else shape, dtype, is_written=False)
        indices = self.tile(shape, self.pick(INTEGERS), depth) if is_indirect else self.coordinates(shape)
        mask = self.tile(shape, "bool_", depth) if self.chance(0.3) else None
        text = f"ct.gather({array}, {indices}, mask={mask}, padding_value=ct.{dtype}(1))"
        return self.define(text, shape, dtype, array.is_small)

    def cast(self, shape, dtype, depth):
        source = self.pick(DTYPES)
        tile = self.tile(shape, source, depth)
        if dtype == "bool_":
            other = self.tile(shape, source, depth)
            return self.define(f"{tile} {self.pick(('<', '<=', '==', '!=', '>'))} {other}", shape, dtype)
        return self.define(f"{tile}.astype(ct.{dtype})", shape, dtype, tile.is_small and dtype in FLOATS)

    def arithmetic(self, shape, dtype, depth):
        forms = [
            "{} + {}",
            "{} - {}",
            "{} * {}",
            "ct.minimum({}, {})",
            "ct.maximum({}, {})",
            "-{}",
            "abs({})",
        ]
        bitwise = ["{} & {}", "{} | {}", "{} ^ {}", "~{}"]
        if dtype in FLOATS:
            forms += ["{} / (abs({}) + 1)", "ct.sqrt(abs({}))", "ct.ceil({} / 3)", "{} % (abs({}) + 2)"]
        else:
            forms += [
                *bitwise,
                "{} << {}",
                "{} >> {}",
                "{} // ({} | 1)",
                "{} % ({} | 1)",
                "{} // 4",
                "{} % 5",
            ]
        form = self.pick(bitwise if dtype == "bool_" else forms)
        operands = [self.tile(shape, dtype, depth) for _ in range(form.count("{}"))]
        return self.define(form.format(*operands), shape, dtype)

    def where(self, shape, dtype, depth):
        operands = [self.tile(shape, each, depth) for each in ("bool_", dtype, dtype)]
        return self.define(f"ct.where{_tuple(operands)}", shape, dtype)

    def moved(self, form, source_shape, shape, dtype, depth):
        tile = self.tile(source_shape, dtype, depth)
        return self.define(form.format(tile), shape, dtype, tile.is_small)

    def broadcast(self, shape, dtype, depth):
        source = [self.pick((1, size)) for size in shape][self.pick((0, 0, 1)) :]
        return self.moved(f"ct.broadcast_to({{}}, {shape})", source, shape, dtype, depth)

    def permute(self, shape, dtype, depth):
        axes = tuple(self.random.sample(range(len(shape)), len(shape)))
        source = [shape[axes.index(axis)] for axis in range(len(shape))]
        return self.moved(f"ct.permute({{}}, {axes})", source, shape, dtype, depth)

    def reshape(self, shape, dtype, depth):
        source = [math.prod(shape)]
        for _ in range(self.pick((0, 1, 1, 2))):
            source[-1:] = [part := self.divisor(source[-1]), source[-1] // part]
        return self.moved(f"ct.reshape({{}}, {shape})", source, shape, dtype, depth)

    def divisor(self, size):
        return self.pick([part for part in range(1, size + 1) if size % part == 0])

    def extract(self, shape, dtype, depth):
        counts = [self.pick((1, 1, 2, 3)) for _ in shape]
        source = [size * count for size, count in zip(shape, counts, strict=True)]
        form = f"ct.extract({{}}, {_tuple(map(self.place, counts))}, {shape})"
        return self.moved(form, source, shape, dtype, depth)

    def element(self, shape, dtype, depth):
        source = self.shape()
        form = f"ct.extract({{}}, {_tuple(map(self.place, source))}, {(1,) * len(source)}).reshape(())"
        return self.moved(form, source, shape, dtype, depth)

    def insert(self, shape, dtype, depth):
        counts = [self.divisor(size) for size in shape]
        whole = self.tile(shape, dtype, depth)
        part = self.tile([size // count for size, count in zip(shape, counts, strict=True)], dtype, depth)
        return self.define(f"ct.insert({whole}, {_tuple(map(self.place, counts))}, {part})", shape, dtype)

    def cat(self, shape, dtype, depth):
        axis = self.random.randrange(len(shape))
        first = self.random.randint(1, shape[axis])
        sizes = [size for size in (first, shape[axis] - first) if size]
        if len(sizes) == 1:
            return self.define(f"ct.materialize({self.tile(shape, dtype, depth)})", shape, dtype)
        parts = [self.tile((*shape[:axis], size, *shape[axis + 1 :]), dtype, depth) for size in sizes]
        return self.define(f"ct.cat({_tuple(parts)}, {axis})", shape, dtype)

    def lookup(self, shape, dtype, depth):
        table, codes = self.tile((16,), dtype, depth), self.tile(shape, self.pick(INTEGERS), depth)
        return self.define(f"ct.lookup({table}, {codes})", shape, dtype, table.is_small)

    def repack(self, shape, dtype, depth):
        source = self.pick(INTEGERS)
        count, rest = divmod(math.prod(shape) * getattr(ct, dtype).itemsize, np.dtype(source).itemsize)
        if rest or dtype not in INTEGERS:
            return self.reshape(shape, dtype, depth)
        tile = self.tile((count,), source, depth)
        text = f"ct.unpack_from_bytes(ct.pack_to_bytes({tile}), ct.{dtype}).reshape({shape})"
        return self.define(text, shape, dtype)

    def bit_fields(self, shape, dtype, depth):
        axis = self.pick([axis for axis, size in enumerate(shape) if size in (2, 4, 8)])
        words = self.tile(shape[:axis] + shape[axis + 1 :], dtype, depth)
        bits = getattr(ct, dtype).bitwidth // shape[axis]
        return self.define(f"ct.bit_fields({words}, {bits}, {axis})", shape, dtype)

    def reduce(self, shape, dtype, depth):
        axis = self.random.randint(0, len(shape))
        name = self.pick(("sum", "sum", "max", "min", "argmax", "argmin"))
        source = self.pick(DTYPES[:-1]) if name.startswith("arg") or dtype == "bool_" else dtype
        make = self.small if name == "sum" else self.tile
        tile = make((*shape[:axis], self.size(shape), *shape[axis:]), source, depth)
        return self.define(f"ct.{name}({tile}, {axis}).astype(ct.{dtype})", shape, dtype)

    def scan(self, shape, dtype, depth):
        tile, axis = self.small(shape, dtype, depth), self.random.randrange(len(shape))
        text = f"ct.cumsum({tile}, {axis}, reverse={self.chance(0.5)})"
        if dtype in INTEGERS and self.chance(0.5):
            # The latest element that is not zero: associative, but the order matters.
            text = (
                f"ct.scan({tile}, {axis}, lambda a, b: ct.where(b != 0, b, a), 0, reverse={self.chance(0.5)})"
            )
        return self.define(f"{text}.astype(ct.{dtype})", shape, dtype)

    def mma(self, shape, dtype, depth):
        *batch, rows, columns = shape
        inner = self.size((*batch, max(rows, columns)))
        floats = ("float32", "float32", "float16", "bfloat16") if dtype == "float32" else (dtype,)
        kinds = (
            self.random.choices(("int8", "uint8", "int16"), k=2)
            if dtype == "int32"
            else [self.pick(floats)] * 2
        )
        x = self.small((*batch, rows, inner), kinds[0], self.pick((0, depth)))
        y = self.small((*batch, inner, columns), kinds[1], self.pick((0, depth)))
        return self.define(f"ct.mma({x}, {y}, {self.small(shape, dtype, depth)})", shape, dtype)

    def mma_scaled(self, shape, dtype, depth):
        *batch, rows, columns = shape
        groups, group = self.pick((1, 2, 3)), self.pick((4, 8, 12, 32))
        left, right = self.random.choices(("int8", "uint8", "int16"), k=2)
        x = self.tile((*batch, rows, groups * group), left, depth // 2)
        y = self.tile((*batch, groups * group, columns), right, depth)
        x_scale = self.small((*batch, rows, groups), dtype, depth // 2)
        y_scale = self.small((*batch, groups, columns), self.pick((dtype, "float16")), depth // 2)
        acc = self.small(shape, dtype, depth)
        return self.define(f"ct.mma_scaled({x} % 64, {x_scale}, {y} & 15, {y_scale}, {acc})", shape, dtype)

    def any_tile(self, dtypes=DTYPES):
        return self.tile(self.shape(), self.pick(dtypes), self.random.randint(1, 3))

    def statement(self, depth):
        simple = [self.store, self.store, self.update, self.scatter, self.atomic]
        self.pick(simple + [self.loop, self.loop, self.loop, self.branch] * (depth > 0))(depth - 1)

    def store(self, depth=0, tile=None):
        tile = tile or self.any_tile()
        array, index, order = self.window(tile.shape, tile.dtype, is_written=True)
        self.line(f"ct.store({array}, {index}, {tile}, order={order})")

    def update(self, depth):
        shape, dtype = self.shape(), self.pick(DTYPES)
        array, index, order = self.window(shape, dtype, is_written=True)
        self.define(f"ct.load({array}, {index}, {shape}, order={order})", shape, dtype)
        self.line(f"ct.store({array}, {index}, {self.arithmetic(shape, dtype, 2)}, order={order})")

    def scatter(self, depth):
        tile = self.any_tile()
        array = self.array(tile.shape, tile.dtype, is_written=True)
        mask = self.tile(tile.shape, "bool_", 1) if self.chance(0.4) else None
        self.line(f"ct.scatter({array}, {self.coordinates(tile.shape)}, {tile}, mask={mask})")

    def atomic(self, depth):
        tile = self.any_tile(("int32", "int64", "uint32", "float32", "float64"))
        names = ("add", "xchg") if tile.dtype in FLOATS else ("add", "xchg", "min", "max", "and", "or", "xor")
        array = self.array(tile.shape, tile.dtype, is_written=True)
        text = f"ct.atomic_{self.pick(names)}({array}, {self.coordinates(tile.shape)}, {tile})"
        self.store(tile=self.define(text, tile.shape, tile.dtype))

    def variables(self):
        """Tiles of one type that a loop or branch will assign, and may therefore swap."""
        first = self.any_tile()
        values = [first, *(self.tile(first.shape, first.dtype, 1) for _ in range(self.random.randint(0, 2)))]
        return [self.define(value, first.shape, first.dtype) for value in values]

    def assign(self, variables, depth):
        if self.chance(0.5):
            self.statement(depth)
        shape, dtype = variables[0].shape, variables[0].dtype
        makers = (self.tile, self.arithmetic, self.permute, self.insert, lambda *_: self.pick(variables))
        values = [self.pick(makers)(shape, dtype, 2) for _ in variables]
        self.line(f"{_tuple(variables)} = {_tuple(values)}")

    def loop(self, depth):
        variables, counter = self.variables(), f"k{len(self.lines)}"
        is_while, turns = self.chance(0.25), self.pick(("one - 1", "one + 1", "one + 2", "3"))
        if is_while:
            self.line(f"{counter} = 0")
        with self.block(f"while {counter} < {turns}:" if is_while else f"for {counter} in range({turns}):"):
            self.counters.append(counter)
            self.assign(variables, depth)
            if is_while:
                self.line(f"{counter} += 1")
        for variable in variables:
            self.store(tile=variable)

    def branch(self, depth):
        variables = self.variables()
        for header in (f"if {self.pick(self.counters)} == {self.pick((0, 1))}:", "else:")[
            : self.pick((1, 2))
        ]:
            with self.block(header):
                self.assign(variables, depth)
        for variable in variables:
            self.store(tile=variable)


def _tuple(items):
    return f"({', '.join(map(str, items))},)"


def check(seed, folder):
    program = Program(seed)
    kernel = kernel_from(program.source, folder / f"kernel_{seed}.py")
    expected, found = program.arguments(), program.arguments()
    launch_on("interpreter", kernel, expected)
    launch_on("cpu", kernel, found)
    for array, want, got in zip(program.arrays, expected[1:], found[1:], strict=True):
        wide = np.float64 if array.dtype in FLOATS else want.dtype
        message = f"{array} differs with seed {seed}:\n{program.source}"
        np.testing.assert_array_equal(got.astype(wide), want.astype(wide), message)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for number in range(*map(int, sys.argv[1:])):
            check(number, Path(temporary))
