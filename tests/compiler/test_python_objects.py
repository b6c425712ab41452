"""Dataclasses, enums, context managers, arrays and text as values in a kernel."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import importlib.util
import linecache
from typing import NamedTuple

import numpy as np
import pytest
from tile.sources import function_from, kernel_from, run

import tegula.tile as ct


@dataclasses.dataclass(frozen=True)
class Interval:
    low: object
    high: object = dataclasses.field(default=0)

    @property
    def width(self):
        return max(self.high - self.low, 0)

    def __or__(self, other):
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def __rmul__(self, factor):
        return Interval(self.low * factor, self.high * factor) if factor > 0 else Interval(0, 0)

    def __call__(self, number):
        return self.low <= number < self.high

    def __getitem__(self, side):
        return self.high if side else self.low


@dataclasses.dataclass(frozen=True)
class Metres:
    count: object

    def __str__(self):
        return f"{self.count} m"


class Pair(NamedTuple):
    first: object
    second: object


class Step(enum.Enum):
    DOUBLE = 2
    NEGATE = -1


@contextlib.contextmanager
def bracket(name, n):
    print("open", name)
    yield n + 1
    if n > 0:
        print("close", name)


class Announce:
    def __enter__(self):
        print("enter")

    def __exit__(self, *error):
        print("exit")


NAMES = {
    **{
        item.__name__: item
        for item in (Interval, Metres, Pair, Step, bracket, Announce, dataclasses, functools)
    },
    "THIRD": 1 / np.sqrt(9),
}
# `n` is 3, and is known only at run time.
PRINTED = {
    "dataclass property": ("print(Interval(n, 5).width, Interval(n).width)", "2 0"),
    "dataclass operators": (
        "span = n * (Interval(1, n) | Interval(n, 4))\nprint(span, span(n), span[n])",
        "Interval(low=3, high=12) 1 12",
    ),
    "dataclass equality": ("print(Interval(n, 1) == Interval(3, 1), Interval(n) != Interval(3))", "1 0"),
    "carried dataclass": (
        "s = Interval(0)\nfor i in range(n):\n  s = dataclasses.replace(s, high=s.high + i)\nprint(s.high)",
        "3",
    ),
    "dataclass text": ("print(Metres(n), f'{Metres(n)}', (Metres(n),))", "3 m 3 m (Metres(count=3),)"),
    "named tuple": ("p = Pair(1, 2)\nif n:\n  p = p._replace(second=n)\nprint(p.first, p.second)", "1 3"),
    "enum": ("print(Step.DOUBLE.value * n, Step(-1).name, Step.NEGATE is Step['NEGATE'])", "6 NEGATE True"),
    "partial": ("print(functools.partial(ct.sub, 10)(n))", "7"),
    "context managers": (
        "with bracket('a', n) as m, bracket('b', n - 3), Announce():\n  print(m)",
        "open a\nopen b\nenter\n4\nexit\nclose a",
    ),
    "break inside with": (
        "for i in range(n):\n  with bracket('a', i):\n    if i == 1:\n      break\n    print(i)",
        "open a\n0\nopen a\nclose a",
    ),
    "f-string": ("w = 4\nprint(f'{n:0{w}d}|{n / 2:.2f}|{w!r:>3}|{(n, \"s\")}')", "0003|1.50|  4|(3, 's')"),
    "joined text": ("print('<' + '-'.join(str(n + i) for i in range(2)) + repr(n))", "<3-43"),
    "static_eval sees tiles": ("t = ct.static_eval([n, n + 1][-1])\nprint(t)", "4"),
    "static_iter": ("for k, v in ct.static_iter({'a': n}.items()):\n  print(k, v)", "a 3"),
    "a NumPy float does not widen": ("print((ct.ones(1, ct.float16) * THIRD).dtype)", "float16"),
    "a dtype call is typed": (
        "print((ct.int32(1) / 2).dtype, ct.tfloat32(1).dtype, np.int8(n).dtype)\n"
        "print(ct.zeros(ct.int8(2), ct.int8))",
        "float32 tfloat32 int8\n[0, 0]",
    ),
    "a comprehension's own variable": (
        "fs = tuple(lambda: i for i in ct.static_iter(range(2)))\ni = 99\nprint(fs[0](), i)",
        "1 99",
    ),
    "a comprehension's view of others": (
        "k = 1\nfs = [lambda: k + i for i in (n,)]\nk = 5\nprint(fs[0]())",
        "8",
    ),
    "assignment in a comprehension": (
        "t = 0\nprint([(t := t + (i if n else 0)) for i in (1, n)][0], t)",
        "1 4",
    ),
    "a lambda from static_eval": ("k = 2\nf = ct.static_eval(lambda t: t * k)\nprint(f(n))", "6"),
    "a dead branch is not compiled": ("if n.dtype == ct.int8:\n  missing()\nprint(n)", "3"),
}


@pytest.mark.parametrize("name", PRINTED)
def test_a_python_object_behaves_as_on_the_host(name, backend, capsys):
    body, expected = PRINTED[name]
    run(ct.kernel(function_from("n", body, **NAMES)), 3)
    assert capsys.readouterr().out == expected + "\n"


def test_a_branch_chooses_which_array_is_written(backend):
    @ct.kernel
    def mark(a, b):
        target = a if ct.bid(0) % 2 else b.slice(0, 1, 6)
        ct.store(target, ct.bid(0), ct.bid(0) + 1)

    a, b = np.zeros(4, np.int32), np.zeros(12, np.int32)[::2]
    run(mark, a, b, grid=(4,))
    assert (a.tolist(), b.tolist()) == ([0, 2, 0, 4], [0, 1, 0, 3, 0, 0])
    assert mark.specialize(a, b).written == ("a", "b")


def test_a_loop_swaps_two_buffers(backend):
    @ct.kernel
    def ping_pong(source, target, turns):
        for _ in range(turns):
            ct.store(target, 0, ct.load(source, 0, 4) * 2)
            source, target = target, source

    a, b = np.arange(3, dtype=np.int32), np.zeros(3, np.int32)
    run(ping_pong, a, b, 3)
    assert (a.tolist(), b.tolist()) == ([0, 4, 8], [0, 8, 16])


def test_a_helper_returns_an_array_from_a_loop(backend):
    def first_long(arrays):
        for i in range(len(arrays)):
            if arrays[i].shape[0] > 2:
                return arrays[i]
        return arrays[0]

    @ct.kernel
    def copy(out, arrays):
        out.store(ct.load(first_long(arrays), 0, 4))

    out = np.zeros(4, np.int32)
    copy(ct.partition(out, 4), [np.full(size, size, np.int32) for size in (1, 3, 5)])
    assert out.tolist() == [3, 3, 3, 0]


def test_a_list_of_arrays_is_read_and_written_by_a_run_time_index(backend):
    @ct.kernel
    def double(sources, targets):
        source, target = sources[ct.bid(0)], targets[ct.bid(0)]
        for i in range(ct.num_tiles(source, 0, 4)):
            ct.store(target, i, ct.load(source, i, 4) * 2)

    sources = [np.arange(size, dtype=np.float32) for size in (9, 0, 3)]
    targets = [np.zeros_like(source) for source in sources]
    run(double, sources, targets, grid=(3,))
    assert [target.tolist() for target in targets] == [(2 * source).tolist() for source in sources]
    with pytest.raises(ct.BoundsError, match="index 3 is outside `sources`, a list of 3"):
        run(double, sources, [*targets, targets[0].copy()], grid=(4,))


def test_tuples_dataclasses_and_enums_are_arguments(backend):
    @ct.kernel
    def fill(out, span, pair, step: ct.Constant[Step]):
        out.store((ct.load(pair[0], 0, 2) + pair[1] + span.width) * step.value)

    out = np.zeros(2, np.int32)
    for step in Step:
        fill(ct.partition(out, 2), Interval(1, 5), (np.arange(2, dtype=np.int32), 10), step)
        assert out.tolist() == [14 * step.value, 15 * step.value]


def test_views_with_different_tile_shapes_do_not_merge():
    kernel = kernel_from("x, n", "view = x.tiled_view(2) if n else x.tiled_view(4)\nview.store(0, 1)")
    with pytest.raises(ct.TileTypeError, match="one type on both paths"):
        kernel.specialize(np.zeros(4, np.int32), 1)


def test_a_postponed_annotation_may_name_a_local_alias(backend):
    Size = ct.Constant[int]

    @ct.kernel
    def fill(out, size: Size):
        ct.store(out, 0, ct.ones(size, ct.int32))

    out = np.zeros(4, np.int32)
    run(fill.replace_hints(occupancy=ct.ByTarget(sm_100=2)), out, 3)
    assert out.tolist() == [1, 1, 1, 0]


def test_lambdas_that_share_a_line_stay_apart(backend):
    double, negate = (lambda t: t * 2), (lambda t: -t)
    out = np.zeros(1, np.int32)
    ct.kernel(lambda out, n: out.store(double(n) * 100 + negate(n)))(ct.partition(out, 1), 3)
    assert out[0] == 597


def test_a_kernel_and_its_helper_come_from_ipython_cells(need):
    shell = need.module("IPython.core.interactiveshell").InteractiveShell
    config = need.module("traitlets.config").Config({"HistoryManager": {"enabled": False}})
    session = shell(config=config, user_ns={"ct": ct, "out": (out := np.zeros(2, np.int32))})
    try:
        for factor in (2, 5):
            for cell in (
                f"%xmode Plain\ndef scaled(t):\n    return t * {factor}",
                "@ct.kernel\ndef fill(out):\n    out.store(scaled(ct.arange(2, dtype=ct.int32)))",
                "fill(ct.partition(out, 2))",
            ):
                session.run_cell(cell, store_history=True).raise_error()
            assert out.tolist() == [0, factor]
    finally:
        session.restore_sys_module_state()
        session.cleanup()


def test_editing_a_file_after_its_import_does_not_change_a_kernel(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("import tegula.tile as ct\n@ct.kernel\ndef fill(out):\n    out.store(1)\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(path.read_text().replace("(1)", "(200)"))
    linecache.checkcache(str(path))
    module.fill(ct.partition(out := np.zeros(1, np.int32), 1))
    assert out[0] == 1
