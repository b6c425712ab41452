import mmap
import sys

import numpy as np
import pytest
from backends.guarded import guarded, launch_on
from backends.products import Size, matmul, nibble_matmul

import tegula.tile as ct
from tegula.backends.cpu.lower import lower
from tegula.backends.cpu.target import host


@ct.kernel
def softmax(out: ct.Partition, x):
    row = ct.load(x, out.index, out.tile_shape, padding_mode=ct.PaddingMode.NEG_INF)
    weights = ct.exp(row - ct.max(row, 1, keepdims=True))
    out.store(weights / ct.sum(weights, 1, keepdims=True))


def test_a_tile_of_minus_infinity_gives_a_one_hot_softmax():
    x, out = np.float32([[-np.inf] * 8191 + [0]]), np.ones((1, 8192), np.float32)
    launch_on("cpu", softmax, (ct.partition(out, (1, 16384)), x), None)
    np.testing.assert_array_equal(out, x == 0)


def test_subnormals_survive_in_kernels_and_after_them():
    x, out = np.float32([[0, -100]]), np.zeros((1, 2), np.float32)
    launch_on("cpu", softmax, (ct.partition(out, (1, 2)), x), None)
    assert 0 < out[0, 1] < np.finfo(np.float32).tiny
    assert sys.float_info.min / out[0, 0].item() / 2 > 0


@ct.kernel
def far_rows(out, x):
    ct.store(out, (0, 0), ct.load(x, (2, 0), (1, 8)))
    ct.store(out, (1, 0), ct.gather(x, (2, ct.arange(8, dtype=ct.int32)))[None, :])
    ct.store(out, (2, 0), ct.sum(ct.load(x, (0, 0), (4, 8)), 0, keepdims=True))


def test_offsets_do_not_wrap_at_32_bits():
    sparse = mmap.mmap(-1, 2**32 + 16, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    x, out = np.ndarray((3, 8), np.int16, sparse, strides=(2**31, 2)), np.zeros((3, 8), np.int16)
    x[2] = range(1, 9)
    launch_on("cpu", far_rows, (out, x))
    assert out.tolist() == [list(range(1, 9))] * 3


@ct.kernel
def walk(out, bounds):
    count, last = 0, ct.astype(0, bounds.dtype)
    for index in range(ct.gather(bounds, 0), ct.gather(bounds, 1), ct.gather(bounds, 2)):
        count, last = count + 1, index
    ct.scatter(out, 0, count.astype(bounds.dtype))
    ct.scatter(out, 1, last)


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        (np.int32, (-(2**31), 2**31 - 1, 2**30)),
        (np.int64, (-(2**63), 2**63 - 1, 2**62)),
        (np.int64, (2**63 - 1, -(2**63), -(2**62))),
        (np.int64, (2**63 - 1, -(2**63), 2**62)),
        (np.int32, (5, -5, -3)),
        (np.int32, (5, 9, -3)),
    ],
)
def test_a_range_can_span_its_whole_type(dtype, bounds, backend):
    out, steps = np.zeros(2, dtype), range(*bounds)
    launch_on(backend, walk, (out, np.array(bounds, dtype)))
    assert out.tolist() == [len(steps), steps[-1] if steps else 0]


@ct.kernel
def gather_by_a_part(out, x, place):
    sawtooth = ct.broadcast_to(ct.arange(16, dtype=ct.int32), (3, 16)).reshape((48,))
    ct.store(out, (0,), ct.gather(x, ct.extract(sawtooth, (1,), (6,))))
    ct.store(out, (1,), ct.gather(x, ct.extract(sawtooth, (2,), (6,))))
    ct.store(out, (2,), ct.gather(x, ct.extract(sawtooth, (place,), (6,))))


def test_extracted_indices_are_not_mistaken_for_neighbours():
    out = np.zeros(18, np.int32)
    launch_on("cpu", gather_by_a_part, (out, guarded(np.arange(16, dtype=np.int32)), 2))
    assert out.tolist() == [*range(6, 12), *[12, 13, 14, 15, 0, 1] * 2]


@ct.kernel
def gather_after_many_steps(out, x):
    indices = ct.arange(8, dtype=ct.int32)
    for _ in ct.static_iter(range(30)):
        indices = indices + indices - indices * 1
    ct.store(out, (0,), ct.gather(x, indices))


def test_shared_index_arithmetic_compiles_in_linear_time():
    out = np.zeros(8, np.int32)
    launch_on("cpu", gather_after_many_steps, (out, np.arange(8, dtype=np.int32)))
    assert out.tolist() == list(range(8))


@ct.kernel
def gather_by_suffix_sums(out, table, x, start):
    sums = ct.cumsum(ct.gather(x, ct.arange(12, dtype=ct.int32) + start), 0, reverse=True)
    ct.store(out, (0,), ct.cat((ct.gather(table, sums), ct.zeros((5,), ct.uint8)), 0))


def test_a_tile_in_registers_can_be_filled_backwards():
    table, out = np.arange(20, dtype=np.uint8), np.zeros(12, np.uint8)
    launch_on("cpu", gather_by_suffix_sums, (out, table, np.ones(26, np.uint64)[::2], 1))
    assert out.tolist() == list(range(12, 0, -1))


@ct.kernel
def rotate(out, x, turns, size: Size):
    a, b, c = (
        ct.load(x, (0, 0), (size, size)),
        ct.zeros((size, size), ct.int32),
        ct.ones((size, size), ct.int32),
    )
    for _ in range(turns):
        a, b, c = ct.transpose(b) + c, a, b
    ct.store(out, (0, 0), a + 10 * b + 100 * c)


@pytest.mark.parametrize("size", [3, 40])
def test_loop_variables_are_assigned_at_once(size, rng):
    x, out = rng.integers(0, 9, (size, size), np.int32), np.zeros((size, size), np.int32)
    a, b, c = x, np.zeros_like(x), np.ones_like(x)
    for _ in range(5):
        a, b, c = b.T + c, a, b
    launch_on("cpu", rotate, (out, x, 5, size))
    np.testing.assert_array_equal(out, a + 10 * b + 100 * c)


@ct.kernel
def swap_and_transpose(x, y):
    old_x, old_y = ct.load(x, (0, 0), (40, 40)), ct.load(y, (0, 0), (40, 40))
    ct.store(x, (0, 0), old_y)
    ct.store(y, (0, 0), old_x)
    ct.store(x, (0, 0), ct.transpose(ct.load(x, (0, 0), (40, 40))))


def test_a_load_keeps_what_it_saw_before_a_store(rng):
    before = rng.integers(0, 99, (2, 37, 37), np.int32)
    x, y = map(guarded, before)
    launch_on("cpu", swap_and_transpose, (x, y))
    np.testing.assert_array_equal([x, y], [before[1].T, before[0]])


@ct.kernel
def tally(totals, x):
    values = ct.load(x, (ct.bid(0),), (64,))
    ct.atomic_add(totals, ct.arange(64, dtype=ct.int32) % 2, values)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_atomics_lose_no_update_between_threads(dtype):
    totals = np.zeros(2, dtype)
    launch_on("cpu", tally, (totals, np.ones(64 * 20_000, dtype)), (20_000,))
    assert totals.tolist() == [640_000] * 2


@ct.kernel
def count_under_a_lock(lock, total):
    while ct.atomic_cas(lock, 0, 0, 1) != 0:
        pass
    ct.store(total, (0,), ct.load(total, (0,), (64,)) + 1)
    ct.atomic_xchg(lock, 0, 0)


def test_accesses_stay_between_an_acquire_and_a_release():
    total = np.zeros(64, np.int32)
    launch_on("cpu", count_under_a_lock, (np.zeros(1, np.int32), total), (20_000,))
    assert total.tolist() == [20_000] * 64


@ct.kernel
def shift(out, x):
    ct.prefetch(x, (0,), (4096,))
    ct.store(out, (0,), ct.load(x, (0,), (100,)) * 2)


def test_overlapping_arguments_are_read_before_they_are_written():
    line = guarded(np.arange(101, dtype=np.int32))
    launch_on("cpu", shift, (line[1:], line[:-1]))
    assert line.tolist() == [0, *range(0, 200, 2)]


@ct.kernel
def copy_between_members(arrays):
    old = ct.load(arrays[0], (0,), (50,))
    for place in range(len(arrays)):
        ct.store(arrays[place], (0,), old + 1)


def test_a_write_through_a_list_does_not_change_an_earlier_load():
    arrays = [guarded(np.zeros(size, np.int32)) for size in (50, 7, 33)]
    launch_on("cpu", copy_between_members, (arrays,))
    assert np.concatenate(arrays).tolist() == [1] * 90


def square(dtype):
    return np.zeros((64, 64), dtype)


def softmax_of(width):
    return softmax.specialize(ct.partition(square("f4"), (1, width)), square("f4"))


def matmul_of(size, depth, dtype="f4", wide="f4"):
    return matmul.specialize(ct.partition(square(wide), (size, size)), square(dtype), square(dtype), depth)


def one_scale_for(depth):
    operands = (square("i1"), square("f4"), np.zeros((8, 64, 4), np.uint8), square("f4"))
    return nibble_matmul.specialize(ct.partition(square("f4"), (32, 32)), *operands, None, depth, depth)


@pytest.mark.parametrize(
    ("make", "small", "large"),
    [
        (softmax_of, (256,), (16384,)),
        (matmul_of, (32, 32), (128, 32)),
        (matmul_of, (32, 32), (512, 256)),
        (matmul_of, (32, 64, "i1", "i4"), (256, 1024, "i1", "i4")),
        (one_scale_for, (128,), (4096,)),
    ],
)
def test_code_does_not_grow_with_the_tile(make, small, large):
    lengths = [lower(make(*sizes).kernel_ir, host()).text.count("\n") for sizes in (small, large)]
    assert lengths[1] < 1.5 * lengths[0]
