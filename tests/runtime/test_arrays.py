import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from runtime.samples import copy

import tegula
import tegula.tile as ct
from tegula.runtime.arrays import address_of, as_numpy, as_torch


class Producer:
    """Offers an array through DLPack alone."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self):
        return self.array.__dlpack__()


VIEWS = {
    "transposed": lambda x: x.T,
    "every second column": lambda x: x[:, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "one column": lambda x: x[:, 3:4],
    "empty": lambda x: x[:0],
    "masked": np.ma.masked_array,
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "DLPack": lambda x: Producer(x[::-1, 1::2]),
    "old DLPack": lambda x: OldProducer(x.T),
}


def copied(source, out):
    """The first launch goes through Python, and the later ones need not."""
    for _ in range(3):
        out[...] = 0
        copy(ct.partition(out, (4, 8)), source)
        yield out


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_reads_as_its_contiguous_copy(view, backend, rng):
    source = VIEWS[view](rng.random((9, 22), np.float32))
    expected = np.array(getattr(source, "array", source))
    for out in copied(source, np.empty(expected.shape, np.float32)):
        assert np.array_equal(out, expected)


@pytest.mark.parametrize("wrap", [np.asarray, Producer, OldProducer])
def test_writes_land_in_the_callers_memory_and_nowhere_else(wrap):
    whole = np.zeros((6, 10), np.float32)
    copy(ct.partition(wrap(whole[:, ::2]), (4, 8)), np.ones((6, 5), np.float32))
    assert whole.tolist() == [[1, 0] * 5] * 6


@pytest.mark.parametrize("wrap", [lambda x: x, Producer])
def test_a_read_only_map_is_read_but_never_written(wrap, tmp_path):
    x = np.arange(40, dtype=np.float32).reshape(5, 8)
    x.tofile(tmp_path / "x")
    mapped = wrap(np.memmap(tmp_path / "x", np.float32, "r", shape=x.shape))
    assert all(np.array_equal(out, x) for out in copied(mapped, np.empty_like(x)))
    with pytest.raises(ct.LaunchError, match="`out`, which is read-only"):
        copy(ct.partition(mapped, (4, 8)), x)


def test_offsets_past_32_bits_reach_the_right_row(tmp_path):
    sparse = np.memmap(tmp_path / "sparse", np.int8, "w+", shape=(2**31 + 8,))
    rows = np.lib.stride_tricks.as_strided(sparse, (3, 8), (2**30, 1))
    rows[2] = 7
    for out in copied(rows, np.empty((3, 8), np.int8)):
        assert out.tolist() == [[0] * 8, [0] * 8, [7] * 8]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64", "bool", "float8_e4m3fn"])
def test_tensors_of_each_dtype_are_shared(dtype, torch):
    x = (torch.arange(60).reshape(6, 10) % 3).to(getattr(torch, dtype))[1:].T
    view = as_numpy(x, "x")
    assert (address_of(view), view.dtype.name) == (x.data_ptr(), dtype)
    assert as_torch(view).data_ptr() == x.data_ptr()
    for out in copied(x, torch.empty(10, 5, dtype=x.dtype)):
        assert torch.equal(out.float(), x.float())


def test_parameters_launch_natively(torch, python_launches):
    weight = torch.nn.Parameter(torch.randn(5, 9, dtype=torch.bfloat16))
    out = np.empty((5, 9), ml_dtypes.bfloat16)
    list(copied(weight, out))
    python_launches.clear()
    assert all(torch.equal(as_torch(each), weight) for each in copied(weight, out))
    assert not python_launches


@pytest.mark.parametrize("wrap", [Producer, OldProducer])
def test_a_view_keeps_its_owner_alive_and_then_lets_go(wrap):
    owner = np.ones(4)
    alive, view = weakref.ref(owner), as_numpy(wrap(owner), "x")
    del owner
    gc.collect()
    assert alive() is not None
    del view
    assert alive() is None


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.zeros((4, 8), np.complex64), "dtype complex64"),
        (np.zeros((4, 8), ">f4"), "dtype >f4"),
        (np.zeros((4, 8), object), "dtype object"),
        (np.zeros((4, 8), "U0"), "dtype"),
        (np.zeros((4, 8), "f4,i1")["f0"], "not whole elements"),
        (Producer(np.zeros((4, 8), np.complex64)), "dtype"),
        (Producer(np.zeros((4, 8), object)), "DLPack"),
        ({}, "is a dict"),
        (tegula.Spec((4, 8), np.float32), "no memory"),
    ],
)
def test_bad_arrays_are_refused_by_name(bad, message):
    out = np.empty((4, 8), np.float32)
    list(copied(np.ones_like(out), out))
    with pytest.raises(tegula.TegulaError, match=f"`x` .*{message}"):
        copy(ct.partition(out, (4, 8)), bad)


@pytest.mark.parametrize("kind", ["meta", "sparse", "complex", "negated"])
def test_tensors_without_plain_memory_are_refused(kind, torch):
    x = torch.ones(4, 8)
    bad = {
        "meta": x.to("meta"),
        "sparse": x.to_sparse(),
        "complex": x.cfloat(),
        "negated": torch.complex(x, x).conj().imag,
    }[kind]
    out = torch.empty(4, 8)
    list(copied(x, out))
    list(copied(torch.complex(x, x).imag, out))
    with pytest.raises(tegula.TegulaError, match="`x`"):
        copy(ct.partition(out, (4, 8)), bad)


def test_a_spec_is_row_major_unless_told_otherwise():
    assert tegula.Spec((2, 3, 4), "float32").strides == (12, 4, 1)
    assert tegula.Spec((2, 3), np.int16, (1, 2)).nbytes == 12


@pytest.mark.parametrize(
    "arguments", [((-1,), "int8"), ((2, 3), "int8", (1,)), ((2.5,), "int8"), ((2,), "int8", (0.5,)), (2, "x")]
)
def test_a_bad_spec_is_refused(arguments):
    with pytest.raises(tegula.TegulaError):
        tegula.Spec(*arguments)
