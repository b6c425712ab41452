"""Arrays that end at an unreadable page, and a way to run one kernel on both back ends."""

import ctypes
import importlib.util
import mmap
import os
from unittest import mock

import numpy as np

import tegula.tile as ct

LAYOUTS = ("dense", "dense", "dense", "transposed", "stepped", "reversed", "broadcast")


def guarded(values, *, at_start=False):
    """A dense copy whose first or last byte touches a page that faults."""
    values, page = np.asarray(values), mmap.PAGESIZE
    inner = -(-max(values.nbytes, 1) // page) * page
    raw = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for offset in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(raw.ctypes.data + offset), page, 0) == 0
    start = page if at_start else page + inner - values.nbytes
    array = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def laid_out(values, layout, *, at_start=False):
    """A guarded array of `values`. The layout "broadcast" repeats their first row."""
    match layout:
        case "transposed":
            return guarded(values.T, at_start=at_start).T
        case "stepped":
            return guarded(np.repeat(values, 2, -1), at_start=at_start)[..., 1 - at_start :: 2]
        case "reversed":
            return np.flip(guarded(np.flip(values), at_start=at_start))
        case "broadcast":
            return np.broadcast_to(guarded(values[:1], at_start=at_start), values.shape)
    return guarded(values, at_start=at_start)


@ct.kernel
def _soil(out, source):
    ones = ct.load(source, (0, 0), (512, 512)) - 1
    for _ in range(out.shape[0]):
        ones = ct.transpose(ones)
    ct.store(out, (0,), ct.min(ones, 0))


def soil_scratch():
    """Fills this thread's scratch memory with NaN, so that a read of an uncomputed element shows."""
    ct.launch(None, (1,), _soil, (np.zeros(1, np.int32), np.zeros((1, 1), np.int32)))


def launch_on(backend, kernel, arguments, grid=(1,)):
    with mock.patch.dict(os.environ, TEGULA_BACKEND=backend):
        if backend == "cpu":
            soil_scratch()
        ct.launch(None, grid, kernel, tuple(arguments))


def kernel_from(source, path):
    """The function `kernel` of `source`. Kernels are compiled from their text, so it needs a file."""
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.kernel
