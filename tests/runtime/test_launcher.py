import ctypes
import dataclasses
import random
import sys
from typing import Annotated

import numpy as np
import pytest
from runtime.samples import check, copy, new_adder, pick

import tegula
import tegula.tile as ct
from tegula.runtime import launcher

Static = Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(0,), static_stride_dims=(0,))]
NUMBERS = [0, 1, -1, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63, 0.0, -0.0, 1.0, True, False]
OTHERS = [None, "a", "b", np.dtype("f4"), np.float32(1), (1, 2), (1, 2.0), ((1,), 2), (), [1]]


def random_view(draw, memory, rank, torch):
    """Most views share a few forms, so that keys collide often."""
    flat = draw.choice(memory).view(draw.choice(["i4"] * 6 + ["f4", "i2"]))[draw.choice([500, 500, 504]) :]
    shape = [draw.choice([16] * 6 + [0, 1, 2, 6, 8]) for _ in range(rank)]
    strides = [16, 1][-rank:]
    if draw.random() < 0.3:
        strides = [draw.choice([-1, 0, 1, 2, 16]) for _ in shape]
    if 1 in shape and draw.random() < 0.3:
        strides[shape.index(1)] = 2**31
    view = np.lib.stride_tricks.as_strided(flat, shape, [step * flat.itemsize for step in strides])
    if min(strides) >= 0 and draw.random() < 0.2:
        return torch.from_numpy(view)
    if draw.random() < 0.05:
        view.flags.writeable = False
    return view


def random_launch(draw, memory, torch):
    rank = draw.choice([1, 1, 2])
    out = random_view(draw, memory, rank, torch)
    x = out if draw.random() < 0.2 else random_view(draw, memory, rank, torch)
    grid = draw.choice([(1,)] * 4 + [(2,), (2, 2), (0,), (1, 1, 1, 1), (-1,), None])
    if draw.random() < 0.6:
        out = ct.partition(out, (draw.choice([8, 8, 16]),) * rank, prefix=draw.random() < 0.1)
        grid = draw.choice([None] * 4 + [grid])
    if draw.random() < 0.1:
        x = ct.partition(x, (8,) * rank)
    return grid, (out, x, draw.choice(NUMBERS + OTHERS) if draw.random() < 0.5 else 1)


def mark(out):
    if isinstance(out, ct.Partition):
        out.store(1)
    else:
        ct.store(out, (0,) * out.ndim, ct.full((1,) * out.ndim, 1, out.dtype))


def plain(out, x, extra):
    mark(out)


def exact(out, x: Static, extra: ct.Constant):
    mark(out)


def wide(out: ct.IndexedWithInt64[ct.Array], x, extra: ct.ScalarInt64[int]):
    mark(out)


class Recorder:
    """Stands in for a specialization. Its code reports a failure at once, which shows who was chosen."""

    def __init__(self, signature, guard):
        self.memory_key, self.written_slots, self.guard = signature, {0}, guard

    def entry(self, mask, with_code=True):
        return np.array([with_code, self.guard, 0, 1, 0, mask, 0, id(())], np.int64).tobytes()

    def failure(self, report):
        return LookupError(self.memory_key)


@pytest.mark.parametrize("function", [plain, exact, wide])
@pytest.mark.parametrize("constant_grid", [False, True])
def test_native_code_accepts_refuses_and_specializes_as_python_does(
    function, constant_grid, torch, python_launches
):
    kernel, made = ct.kernel(function, constant_grid=constant_grid), {}
    guard = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_size_t, ctypes.c_size_t)(
        lambda job, context: jobs.append(ctypes.string_at(job, 8 * 6)) or 1
    )
    address = ctypes.cast(guard, ctypes.c_void_p).value
    kernel._specialization = lambda key, _: made.setdefault(key, Recorder(key, address))
    kernel.specializations = made.values

    def outcome(launch):
        jobs.clear()
        try:
            launch()
        except (LookupError, tegula.TegulaError) as error:
            return type(error), error.args[0] if jobs else str(error), list(jobs)
        return None

    draw, jobs = random.Random(function.__name__), []
    memory = [np.zeros(2000, np.int32) for _ in range(4)]
    hits = refusals = 0
    for _ in range(2500):
        grid, arguments = random_launch(draw, memory, torch)
        expected = outcome(lambda: kernel._finish(False, grid, arguments))  # noqa: B023
        python_launches.clear()
        assert outcome(lambda: kernel.run(grid, arguments)) == expected, (grid, arguments)  # noqa: B023
        hits += not python_launches
        refusals += expected is not None and expected[0] is not LookupError
    assert hits > 50
    assert refusals > 100


@ct.kernel
def fill(out: ct.Partition, value=3, offset: ct.Constant = 0):
    out.store(value + offset)


@pytest.mark.parametrize(
    "launch",
    [
        lambda y: fill(ct.partition(y, (8,)), 3, 0),
        lambda y: fill(ct.partition(y, (8,))),
        lambda y: fill(ct.partition(y, (8,)), offset=1, value=2),
        lambda y: ct.launch(None, [2], fill, [ct.partition(y, (8,)), 3, 0]),
        lambda y: (y.fill(3), copy(ct.partition(y, (8,)), y)),
    ],
    ids=["plain", "defaults", "keywords", "lists", "in place"],
)
def test_repeat_launches_stay_native(launch, python_launches, monkeypatch):
    for _ in range(4):
        launch(np.zeros(16, np.int32))
    python_launches.clear()
    monkeypatch.setitem(sys.modules, "a_later_import", sys)
    y = np.zeros(16, np.int32)
    launch(y)
    assert y.tolist() == [3] * 16
    assert not python_launches


def test_an_in_place_call_and_a_plain_one_do_not_share_code():
    @ct.kernel
    def write_then_read(a, b):
        ct.store(a, (0,), 5)
        ct.store(a, (1,), ct.load(b, (0,), ()))

    for _ in range(3):
        a, b = np.zeros(2, np.int32), np.zeros(2, np.int32)
        ct.launch(None, (1,), write_then_read, (a, a))
        assert a.tolist() == [5, 5]
        ct.launch(None, (1,), write_then_read, (a, b))
        assert a.tolist() == [5, 0]


@pytest.mark.parametrize("frozen", [True, False])
def test_a_constant_is_not_mistaken_for_an_earlier_one_at_its_address(frozen):
    @dataclasses.dataclass(frozen=frozen, unsafe_hash=True)
    class Setting:
        value: int

    @ct.kernel
    def put(out: ct.Partition, setting: ct.Constant):
        out.store(setting.value)

    y, setting = np.zeros(4, np.int32), Setting(0)
    for value in [1, 1, 1, 2, 2, 1, 2]:
        if frozen:
            del setting
            setting = Setting(value)
        else:
            setting.value = value
        put(ct.partition(y, (4,)), setting)
        assert y[0] == value


def test_probes_for_fresh_but_equal_constants_are_bounded(monkeypatch):
    @ct.kernel
    def named(out: ct.Partition, name):
        out.store(1)

    monkeypatch.setattr(launcher, "_MAX_PROBES", 8)
    for _ in range(30):
        named(ct.partition(np.zeros(4), (4,)), "".join(["a", "b"]))
    assert 0 < len(named._probes) <= 8
    assert len(named.specializations()) == 1


def test_a_sweep_of_sizes_compiles_a_bounded_number_of_variants():
    add = new_adder()
    for size in range(1, 513):
        check(add, size)
    assert len(add.specializations()) <= 5


def test_the_back_end_can_be_switched_after_a_kernel_is_warm(monkeypatch, python_launches):
    add = new_adder()
    for _ in range(3):
        check(add)
    python_launches.clear()
    monkeypatch.setenv("TEGULA_BACKEND", "interpreter")
    check(add)
    assert python_launches
    monkeypatch.setenv("TEGULA_BACKEND", "abacus")
    with pytest.raises(tegula.TegulaError, match="abacus"):
        check(add)


def test_launches_and_failures_leave_reference_counts_alone():
    out, table, good, bad = np.zeros(4096), np.ones(4096), np.zeros(1, np.int32), np.ones(1, np.int32)

    def both():
        ct.launch(None, (1,), pick, (out, table, good))
        with pytest.raises(IndexError):
            ct.launch(None, (1,), pick, (out, table, bad))

    def counts():
        return [sys.getrefcount(x) for x in (out, bad, *pick._probes, *pick._probes.values())]

    both()
    both()
    before = counts()
    for _ in range(50):
        both()
    assert counts() == before


@pytest.mark.parametrize("block", [0, 100, 255])
def test_a_failure_on_any_thread_is_raised_and_the_pool_goes_on(block, four_threads):
    out, table, ids = np.zeros(256 * 4096), np.ones(4096), np.zeros(256, np.int32)
    for _ in range(20):
        ids[block] = 77
        with pytest.raises(ct.BoundsError, match="77"):
            ct.launch(None, (256,), pick, (out, table, ids))
        ids[block] = out[:] = 0
        ct.launch(None, (256,), pick, (out, table, ids))
        assert out.all()


def test_tiles_that_cannot_be_allocated_raise_and_later_launches_work(python):
    python("""
        import resource

        @ct.kernel
        def running_sum(out: ct.Partition, x):
            out.store(ct.cumsum(ct.load(x, out.index, out.tile_shape), 0))

        def launch(size):
            running_sum(ct.partition(y, (size,)), x)
            assert y[-1] == 16

        x, y = np.ones(16), np.zeros(16)
        running_sum.compile(ct.partition(y, (1 << 22,)), x)
        launch(1 << 10)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (4 << 20), limits[1]))
        try:
            launch(1 << 22)
            sys.exit("it found the memory")
        except MemoryError as error:
            assert "running_sum" in str(error)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        for size in (1 << 10, 1 << 22, 1 << 10):
            launch(size)
    """)


def test_a_kernel_can_be_launched_while_another_prints(monkeypatch):
    @ct.kernel
    def speak():
        print(ct.bid(0))

    class Output(list):
        def write(self, text):
            check(add, 1 << 20)
            self.append(text)

        def flush(self):
            pass

    add, output = new_adder(), Output()
    monkeypatch.setattr(sys, "stdout", output)
    for _ in range(3):
        ct.launch(None, (2,), speak, ())
    assert "".join(output).split() == ["0", "1"] * 3


def test_an_error_while_printing_stops_the_launch_and_is_raised(monkeypatch):
    @ct.kernel
    def speak():
        print(ct.bid(0))

    class Closed(list):
        def write(self, text):
            self.append(text)
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stdout", output := Closed())
    for _ in range(3):
        with pytest.raises(BrokenPipeError):
            ct.launch(None, (5,), speak, ())
    assert len(output) == 3
