import ctypes
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from runtime.samples import copy

import tegula
import tegula.tile as ct
from tegula import ops, quant
from tegula.runtime.arrays import address_of, as_numpy, as_torch, capsule_pointer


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
    "subclass": lambda x: x.view(np.recarray),
    "memoryview": lambda x: memoryview(x[::2]),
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


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, Producer, OldProducer])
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
        (np.ma.masked_equal(np.eye(4, 8, dtype=np.float32), 1), "masked array"),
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


def test_a_masked_array_is_refused_where_a_plain_one_has_been_before():
    x = np.ones((4, 32), np.float32)
    masked = np.ma.masked_array(x.copy(), np.eye(4, 32))
    calls = [ops.softmax, lambda y: ops.softmax(x, out=y), lambda y: quant.quantize(y, "q8_0")]
    for call in [*calls, lambda y: tegula.to_device(y, "cpu")]:
        for _ in range(12):
            call(x.copy())
        with pytest.raises(tegula.TegulaError, match="masked array"):
            call(masked)


def test_an_op_takes_a_memoryview():
    x, out = np.float32([[0, 1, 2]]), bytearray(12)
    expected = np.exp(x) / np.exp(x).sum()
    assert np.allclose(ops.softmax(memoryview(x)), expected)
    ops.softmax(x, out=memoryview(out).cast("f", (1, 3)))
    assert np.allclose(np.frombuffer(out, np.float32), expected)


class Elsewhere(Producer):
    """Labels NumPy's capsule with another device or version. The offsets are those of dlpack.h."""

    def __init__(self, array, device, *, has_host_view=True, major=1, flags=0):
        super().__init__(array)
        self.device, self.has_host_view, self.major, self.flags = device, has_host_view, major, flags

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, *, max_version, dl_device=None, copy=None):
        if dl_device and not self.has_host_view:
            raise BufferError("that needs a copy")
        array = self.array.copy() if dl_device and copy is not False else self.array
        capsule = array.__dlpack__(max_version=max_version)
        words = (ctypes.c_int32 * 11).from_address(capsule_pointer(capsule, b"dltensor_versioned"))
        words[0], words[6], words[10] = self.major, self.flags, dl_device[0] if dl_device else self.device
        return capsule


CPU, CUDA, CUDA_PINNED, METAL, ROCM_PINNED = 1, 2, 3, 8, 11


@pytest.mark.parametrize(
    ("device", "has_host_view"),
    [(METAL, True), (CUDA_PINNED, True), (CUDA_PINNED, False), (ROCM_PINNED, False)],
)
def test_memory_that_the_host_shares_with_a_gpu_is_written_in_place(device, has_host_view):
    out = np.zeros((4, 8), np.float32)
    copy(ct.partition(Elsewhere(out, device, has_host_view=has_host_view), (4, 8)), np.ones_like(out))
    assert out.all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": CUDA}, "must be in host memory"),
        ({"device": METAL, "has_host_view": False}, "must be in host memory"),
        ({"device": CPU, "major": 2}, r"version 2\.\d of DLPack"),
        ({"device": CPU, "flags": 2}, "read-only"),
    ],
)
def test_a_producer_that_cannot_be_written_in_place_is_refused(options, message):
    out = np.zeros((4, 8), np.float32)
    with pytest.raises(tegula.TegulaError, match=f"`out`.*{message}"):
        copy(ct.partition(Elsewhere(out, **options), (4, 8)), np.ones_like(out))
    assert not out.any()


def test_a_spec_is_row_major_unless_told_otherwise():
    assert tegula.Spec((2, 3, 4), "float32").strides == (12, 4, 1)
    assert tegula.Spec((2, 3), np.int16, (1, 2)).nbytes == 12


@pytest.mark.parametrize(
    "arguments", [((-1,), "int8"), ((2, 3), "int8", (1,)), ((2.5,), "int8"), ((2,), "int8", (0.5,)), (2, "x")]
)
def test_a_bad_spec_is_refused(arguments):
    with pytest.raises(tegula.TegulaError):
        tegula.Spec(*arguments)
