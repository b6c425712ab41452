import copy
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from runtime.samples import adder

import tegula
import tegula.tile as ct
from tegula import Spec, dispatch, ops, quant
from tegula.errors import CaptureError
from tegula.runtime import native, placeholders, recording, sizes
from tegula.runtime.tracing import Replayer, Tracer, trace

N = sizes.variable("n")
add_one = adder(1)


def increment(y, x):
    add_one(ct.partition(y, (64,)), x)


def chain(out, x, steps=10):
    for _ in range(steps - 1):
        increment(temporary := np.empty(x.shape, x.dtype, like=x), x)
        x = temporary
    increment(out, x)


def vectors(count):
    return np.zeros(count, np.int32), np.arange(count, dtype=np.int32)


def test_one_program_takes_new_arrays_and_sizes_in_one_native_call(monkeypatch, python_launches):
    calls, run_program = [], native.runtime().run_program
    monkeypatch.setattr(native.runtime(), "run_program", lambda *x: calls.append(1) or run_program(*x))
    run = Replayer(chain, {0: (N,), 1: (N,)})
    run(*vectors(32))
    python_launches.clear()
    for count in (16, 48, 1 << 20, 64):
        run(*(arrays := vectors(count)))
        np.testing.assert_array_equal(arrays[0], arrays[1] + 10)
    assert (len(run.programs), len(calls), python_launches) == (1, 5, [])
    run(*(arrays := vectors(33)))
    assert len(run.programs) == 2 and arrays[0][-1] == 42


def test_temporaries_share_the_arena_by_liveness():
    spec = Spec((1 << 20,), np.int32)
    program = Replayer(chain, {0: (N,), 1: (N,)}).program(spec, spec)
    assert len(program.launches) == 10
    for count in (1 << 20, 1 << 24):
        assert program.arena_bytes((Spec((count,), np.int32),) * 2) == pytest.approx(2 * 4 * count, rel=1e-3)
    assert len(program.seconds(arrays := vectors(64))) == 10 and arrays[0][1] == 11


@ct.kernel
def mix(out: ct.Partition, a, b):
    indices = out.index[0] * 64 + ct.arange(64, dtype=ct.int32)
    out.store((3 * ct.gather(a, indices % a.shape[0]) + ct.gather(b, (indices * 7) % b.shape[0])) % 1009)


@pytest.mark.parametrize("seed", range(5))
def test_live_temporaries_stay_apart_at_other_sizes(seed):
    def tangle(out, x, y):
        rng, made = np.random.default_rng(seed), [x, y]
        for _ in range(30):
            a, b = (made[-1 - rng.integers(min(6, len(made)))] for _ in range(2))
            made.append(np.empty(made[rng.integers(2)].shape[0] * int(rng.integers(1, 4)), x.dtype, like=x))
            mix(ct.partition(made[-1], (64,)), a, b)
        for number, each in enumerate(made[-4:]):
            mix(ct.partition(out[number], (64,)), each[-16:], each)

    run = Replayer(tangle, {1: (N,), 2: (sizes.variable("m"),)})
    for first, second in [(256, 256), (4096, 256), (256, 8192)]:
        (out, expected), x, y = np.zeros((2, 4, 16), np.int32), vectors(first)[1] + 1, vectors(second)[1] + 5
        run(out, x, y)
        tangle(expected, x, y)
        np.testing.assert_array_equal(out, expected)
    assert len(run.programs) == 1


def test_threads_run_one_program_at_once():
    run, wrong = Replayer(chain, {0: (N,), 1: (N,)}), []
    run(*vectors(16))

    def work(number):
        out, x = vectors(4096 * number)
        for _ in range(200):
            x += number
            wrong.append(not run.replay((out, x)) or (out != x + 10).any())

    workers = [threading.Thread(target=work, args=(number,)) for number in range(1, 5)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, workers))
    assert wrong == [False] * 800


@ct.kernel
def fill(out: ct.Partition, number):
    out.store(number)


def test_integers_may_vary_and_other_constants_may_not():
    run = Replayer(lambda out, n, gain: fill(ct.partition(out, 4), (n * gain - 7) // 3 % 5), {1: N})
    out = np.zeros(4, np.int32)
    for n, gain in [(2, 2), (-9, 2), (100, 2), (1, 2), (100, 4)]:
        run(out, n, gain)
        assert out[0] == (n * gain - 7) // 3 % 5
    assert len(run.programs) == 2


@pytest.mark.parametrize("read", [int, float, hash, lambda n: len(range(n)), lambda n: n / 1, lambda n: n**1])
def test_python_that_reads_a_size_pins_it(read):
    def function(out, x):
        number = int(read(x.shape[0]))
        np.empty(x.shape, x.dtype, like=x)
        fill(ct.partition(out, 4), number)

    run, out = Replayer(function, {1: (N,)}), np.zeros(4, np.int32)
    for count in (5, 6, 5):
        run(out, np.empty(count))
        assert out[0] == count
    assert len(run.programs) == 2


def test_arguments_that_come_to_overlap_are_noticed():
    run, (out, x) = Replayer(increment), vectors(64)
    run(out, x)
    run(x, x)
    run(out, x)
    assert (x[0], out[0], len(run.programs)) == (1, 2, 2)
    memory = np.zeros(65, np.int32)
    with pytest.raises(tegula.tile.LaunchError, match="overlaps"):
        run(memory[1:], memory[:-1])
    out.flags.writeable = False
    with pytest.raises(tegula.tile.LaunchError, match="read-only"):
        run(out, x)


def test_a_written_argument_may_not_overlap_a_fixed_array():
    memory = np.zeros(65, np.int32)
    program = trace(lambda out: increment(out, memory[:-1]), (vectors(64)[0],), {})
    assert program.run((vectors(64)[0],)) and not program.run((memory[1:],))


@pytest.mark.parametrize(
    "function",
    [
        lambda out, x: increment(out, np.asarray(x)),
        lambda out, x: increment(out, np.cumsum(x)),
        lambda out, x: increment(np.empty(64, np.int32), x),
        lambda out, x: out.__setitem__(0, 1),
    ],
)
def test_what_a_program_could_not_repeat_is_refused(function):
    with pytest.raises(CaptureError):
        Replayer(function)(*vectors(64))


def test_it_keeps_no_argument_and_can_be_copied():
    run, arrays = Replayer(chain), vectors(64)
    run(*arrays)
    watched = list(map(weakref.ref, arrays))
    del arrays
    assert [each() for each in watched] == [None, None]
    copy.deepcopy(run)(*(arrays := vectors(64)))
    assert arrays[0][0] == 10


def layer(out, ids, table, weight, gain):
    x = ops.rms_norm(ops.embedding(ids, table), gain)
    with recording.labelled("product"):
        ops.linear(x, weight, activation="relu", out=out)


@pytest.mark.parametrize("packs", [lambda x: x, lambda x: quant.quantize(x, "q8_0")], ids=["plain", "q8_0"])
def test_ops_in_a_program_choose_as_they_do_outside(packs, rng):
    table, gain = rng.standard_normal((50, 64), np.float32), rng.standard_normal(64, np.float32)
    run = Replayer(layer, {0: (N, 32), 1: (N,)})
    for count in (49, 51, 53, 55, 3):
        arguments = rng.integers(0, 50, count), table, packs(rng.standard_normal((32, 64), np.float32)), gain
        out, expected = np.empty((2, count, 32), np.float32)
        run(out, *arguments)
        layer(expected, *arguments)
        np.testing.assert_array_equal(out, expected)
    assert len(run.programs) == 2 and run.programs[0].launches[-1].label == "product"
    with pytest.raises(IndexError, match="embedding: `ids`"):
        run(out, np.array([0, 50, 0]), *arguments[1:])
    with dispatch.override("linear", "reference"), pytest.raises(CaptureError, match="reference"):
        run(out, *arguments)


def test_tensors_are_arguments_like_any_other_and_fixed_ones_may_move(torch):
    fixed = torch.ones(64, dtype=torch.int32)
    run, out = Replayer(lambda out: increment(out, fixed)), torch.zeros(64, dtype=torch.int32)
    run(out.numpy().copy())
    run(out)
    assert (out[0], out._version, len(run.programs)) == (2, 1, 1)
    fixed.share_memory_().fill_(5)
    run(out)
    assert out[0] == 6
    with tegula.capture() as graph:
        Replayer(chain)(out, fixed)
    assert (out[0], len(graph)) == (15, 10) and out._version > 2


def random_view(rng, array):
    rank = array.ndim
    match rng.integers(5):
        case 0:
            ends = [None, None, -9, -2, -1, 0, 1, 2, 9]
            parts = [slice(*rng.choice(ends, 2), rng.choice([None, 1, 2, -1, -2])) for _ in range(rank)]
            return lambda x: x[(*parts[:1], ..., *parts[2:])]
        case 1:
            order = rng.permutation(rank)
            return lambda x: x.transpose(order.tolist())
        case 2:
            at = int(rng.integers(rank))
            return lambda x: x.reshape((*x.shape[:at], -1, *x.shape[at + 2 :]), copy=False)
        case 3:
            return lambda x: x[None, ..., -1]
    return lambda x: np.broadcast_to(x[:, None], (x.shape[0], 3, *x.shape[1:]))


def test_views_of_placeholders_are_numpys_wherever_their_guards_hold(rng):
    served = 0
    for _ in range(300):
        base = np.empty(rng.integers(2, 7, 3), np.int16)
        tracer, views, real = Tracer((base,), {0: tuple(map(sizes.variable, "abc"))}), [], base
        with tracer.running():
            (view,) = tracer.values
            for _ in range(3):
                step = random_view(rng, real)
                try:
                    changed = step(real)
                except ValueError:
                    with pytest.raises(ValueError):
                        step(view)
                    continue
                if changed.size:
                    real, view, views = changed, step(view), [*views, step]
        program = tracer.program([view.first, *view.shape, *view.strides])
        for other in (base, *(np.empty(rng.integers(2, 7, 3), np.int16) for _ in range(5))):
            if (found := program.evaluate((other,))) is None:
                assert other is not base
                continue
            real, served = other, served + (other.shape != base.shape)
            for step in views:
                real = step(real)
            assert found[: 1 + real.ndim] == [real.ctypes.data - other.ctypes.data, *real.shape]
            assert all(
                n == 1 or a == b
                for n, a, b in zip(real.shape, real.strides, found[1 + real.ndim :], strict=True)
            )
    assert served > 500


def test_placeholders_overlap_as_arrays_do(rng):
    base = np.empty((6, 12), np.float32)
    whole = placeholders.empty(base.shape, base.dtype, "cpu")
    for _ in range(500):
        ends = np.sort(rng.integers(0, (6, 12), (2, 2, 2)), axis=1) + np.array([[0], [1]])
        a, b = (tuple(slice(*pair, int(rng.choice([1, 1, 2]))) for pair in each.T.tolist()) for each in ends)
        assert np.shares_memory(whole[a], whole[b], max_work=-1) == np.shares_memory(base[a], base[b])


def test_a_strided_view_stays_inside_its_buffer():
    def function(out, flat):
        increment(out, placeholders.strided(flat, out.shape, (2,), 1))

    run, flat = Replayer(function, {0: (N,)}), np.arange(64, dtype=np.int32)
    for each in (run, function):
        each(out := np.zeros(32, np.int32), flat)
        np.testing.assert_array_equal(out, flat[1::2] + 1)
        with pytest.raises(ValueError):
            each(np.zeros(48, np.int32), flat)


def test_checks_of_values_hold_inside_a_program(rng):
    def attend(out, q, cache, table, lengths):
        ops.paged_attention(q, cache, cache, table, lengths, out=out)

    def loss(out, logits, before):
        increment(target := np.empty(before.shape, np.int32, like=before), before)
        ops.cross_entropy(logits, target, out=out)

    run, cache = Replayer(attend), rng.standard_normal((3, 16, 1, 16), np.float32)
    arguments = (*np.ones((2, 1, 1, 1, 16), np.float32), cache, np.array([[2, 3]], np.int32))
    run(*arguments, np.array([16], np.int32))
    for length, name in [(17, "block_table"), (33, "lengths"), (-1, "lengths")]:
        with pytest.raises(IndexError, match=name):
            run(*arguments, np.array([length], np.int32))
    run, out = Replayer(loss), np.empty((), np.float32)
    run(out, cache[0, :2, 0], np.array([14, -101], np.int32))
    assert out == ops.cross_entropy(cache[0, :2, 0], np.array([15, -100]))
    with pytest.raises(IndexError, match="target"):
        run(out, cache[0, :2, 0], np.array([15, -101], np.int32))


def test_a_check_of_values_that_needs_python_is_refused(monkeypatch):
    monkeypatch.setattr(ops.embedding.definition, "check_values", lambda ids, weight: ids.min())
    run = Replayer(lambda out, ids, weight: ops.embedding(ids, weight, out=out))
    with pytest.raises(CaptureError, match="embedding checks its values in Python"):
        run(np.empty((2, 4)), np.zeros(2, int), np.ones((3, 4)))


def test_a_huge_arena_is_not_kept():
    def function(out, x):
        increment(part := np.empty(1 << 27, np.int32, like=x)[:64], x)
        increment(out, part)

    run = Replayer(function)
    run.program(*vectors(64))
    tracemalloc.start()
    try:
        run(*vectors(64))
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 1 << 20 and peak > 1 << 29
