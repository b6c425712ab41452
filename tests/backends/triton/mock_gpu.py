"""Launches through Triton's own CUDA launcher, on a driver that is a mock.

    python -m backends.triton.mock_gpu FOLDER

The mock reads each launch's parameters as the compiled kernel declares them, and hands them to the
interpreter. Host tensors stand in for the GPU's. It needs its own process: Triton keeps its driver.
"""

import ctypes
import os
import re
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton

import tegula
import tegula.tile as ct
from tegula import ops
from tegula.backends.triton import compiled, interpreted
from tegula.backends.triton.tiles import stored_dtype

stream, launches, kernels = types.SimpleNamespace(cuda_stream=0), [], []


class Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_size_t),
    )


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Configuration), ctypes.POINTER(ctypes.c_void_p))
def on_launch(pointer, parameters):
    (source, kernel), configuration, arguments = kernels[-1], pointer.contents, []
    widths = re.findall(r"\.param \.[a-z](\d+) .*_param_\d+", kernel.asm["ptx"])
    for place, parameter in enumerate(source.parameters):
        dtype = np.dtype(np.uint64) if parameter.is_pointer else stored_dtype(parameter.dtype).numpy
        arguments.append(
            np.frombuffer(ctypes.string_at(parameters[place], int(widths[place]) // 8), dtype).item()
        )
    launches.append((list(configuration.grid), configuration.block[0], configuration.stream))
    interpreted.load(source)(configuration.grid[0], arguments)
    return 0


def install_driver(folder):
    own = Path(__file__).with_name("libcuda.c").read_text()
    texts = [path.read_text() for path in Path(triton.__file__).parent.glob("backends/nvidia/driver.*")]
    others = set(re.findall(r"\bcu[A-Z]\w+", "".join(texts))) - set(re.findall(r"\bcu[A-Z]\w+", own))
    stubs = "".join(f"int {name}{suffix}() {{ return 0; }}\n" for name in others for suffix in ("", "_v2"))
    (folder / "cuda.c").write_text(own + stubs)
    library = folder / "libcuda.so.1"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, folder / "cuda.c"], check=True
    )
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    ctypes.c_void_p.in_dll(ctypes.CDLL(library), "on_launch").value = ctypes.cast(
        on_launch, ctypes.c_void_p
    ).value


def pretend_to_torch():
    properties = types.SimpleNamespace(name="Mock H100", major=9, minor=0, multi_processor_count=132)
    empty, build = torch.empty, compiled.build

    def recording(source, hints, target):
        kernels.append((source, build(source, hints, target)))
        return kernels[-1][1]

    compiled.build = recording
    torch.empty = lambda *sizes, device=None, **named: empty(*sizes, **named)
    torch._C._cuda_getCurrentRawStream = lambda index: stream.cuda_stream
    mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        current_device=lambda: 0,
        get_device_capability=lambda index: (9, 0),
        get_device_properties=lambda index: properties,
        synchronize=lambda index: None,
    ).start()
    mock.patch.object(torch.version, "hip", None).start()


@ct.kernel
def scale_rows(out: ct.Partition, x, ids, flag, single, double: ct.ScalarFloat64[ct.Tile], long):
    row = ct.load(x, (ct.load(ids, out.index[0], ()), 0), out.tile_shape)
    out.store(ct.where(flag, row * single * double + long, 0))


def main(folder):
    install_driver(folder)
    pretend_to_torch()
    x = np.arange(12, dtype=np.float64).reshape(4, 3)
    out, source, ids = (
        tegula.to_device(each, "cuda") for each in (x * 0, x, np.array([3, 2, 1, 0, 0, 1, 4, 0]))
    )
    stream.cuda_stream = 0xABC0
    scale_rows(ct.partition(out, (1, 3)), source, ids[:4], True, 0.5, 0.1, -(2**40))
    np.testing.assert_array_equal(np.asarray(out), x[::-1] * 0.5 * 0.1 - 2**40)
    assert launches == [([4, 1, 1], 32, 0xABC0)]

    with np.testing.assert_raises_regex(IndexError, "tile index 4 on axis 0 of `x`"):
        scale_rows(ct.partition(out, (1, 3)), source, ids[4:], True, 0.5, 0.1, -(2**40))
    assert len(kernels) == 1

    a = np.random.default_rng(0).integers(-3, 4, (70, 48)).astype(np.float16)
    product = ops.matmul(tegula.to_device(a, "cuda"), tegula.to_device(a.T, "cuda"))
    np.testing.assert_array_equal(np.asarray(product), a @ a.T)
    print(tegula.runtime.devices.queue_of("triton").adapter.architecture, len(launches))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
