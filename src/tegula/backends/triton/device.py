"""Memory and launches. A storage is a torch tensor of bytes, and all work goes on torch's current stream."""

from __future__ import annotations

import contextlib
import math
import re
import subprocess
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from tegula.backends.device import Adapter, DeviceError, Operand
from tegula.backends.triton import compiled, internals, interpreted, reports
from tegula.backends.triton.source import Source, generate
from tegula.compiler import host, ir, semantics
from tegula.compiler.semantics import Array

_OLDEST_TRITON = (3, 6)
_MAX_BLOCKS = 2**31 - 1
_FEATURES = frozenset({"float16", "bfloat16", "float64", "int64"})

Start = Callable[[int, Sequence[Any]], None]
"""Queues a kernel, given its number of blocks and its arguments."""


class Launch(NamedTuple):
    source: Source
    start: Start
    blocks: int
    arguments: tuple[Any, ...]
    """All but the addresses of `failure` and `log`, which come last and are new for each run."""
    storages: list[Any]


class TritonProgram:
    def __init__(self, device: TritonDevice, kernel: ir.KernelIR) -> None:
        self._device = device
        self.generated = generate(kernel, device.adapter.vendor)
        self.source = self.generated.text
        self._constants = device.upload(np.frombuffer(self.generated.constants, np.uint8))
        self._check = host.HostChecks(kernel, host.block_checks(kernel))
        self._variants: dict[tuple[bool, ...], Start] = {}

    def prepare(self, grid: Sequence[int], arguments: Sequence[Any]) -> Launch:
        source, blocks = self.generated, math.prod(grid)
        if blocks > _MAX_BLOCKS:
            raise DeviceError(f"the grid {tuple(grid)} has {blocks} blocks, but a launch takes {_MAX_BLOCKS}")
        self._check(grid, arguments)
        storages = [self._constants]

        def address(operand: Operand) -> int:
            storages.append(operand.storage)
            return int(operand.storage.data_ptr() + operand.first)

        own = {"constants": self._constants.data_ptr(), "spare": self._device.spare.data_ptr()}
        for axis in range(ir.GRID_RANK):
            own[f"blocks{axis}"] = grid[axis] if axis < len(grid) else 1
            own[f"period{axis}"] = math.prod(grid[axis + 1 :])
        words = []
        for name, dtype, is_pointer, slot in source.parameters:
            value = own.get(name, 0) if slot is None else arguments[slot]
            if isinstance(value, list):
                storages.append(self._device.upload(np.array([*map(address, value)], np.int64)))
                value = storages[-1].data_ptr()
            elif isinstance(value, Operand):
                value = address(value)
            elif not is_pointer:
                value = semantics.literal(value, dtype).item() if dtype.is_float else int(value)
            words.append(value)
        hints = compiled.aligned(source, words)
        if hints not in self._variants:
            self._variants[hints] = self._device.load(source, hints)
        count = sum(parameter.name not in ("failure", "log") for parameter in source.parameters)
        return Launch(source, self._variants[hints], blocks, tuple(words[:count]), storages)


class TritonDevice:
    """The interpreter, on the CPU's memory. `GpuDevice` differs only in how it starts a kernel."""

    name = "triton"

    def __init__(self, place: Any, adapter: Adapter) -> None:
        self.place, self.adapter = place, adapter
        self.spare = self.allocate(8)

    def allocate(self, nbytes: int) -> Any:
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device=self.place)
        except RuntimeError as error:
            raise DeviceError(f"cannot allocate {nbytes} bytes on {self.adapter.model}: {error}") from error

    def write(self, storage: Any, start: int, data: Array) -> None:
        # torch warns of an array that it could not write.
        storage[start : start + data.size].copy_(torch.from_numpy(np.require(data, requirements=["C", "W"])))

    def upload(self, array: Array) -> Any:
        storage = self.allocate(array.nbytes)
        self.write(storage, 0, array.view(np.uint8))
        return storage

    def read(self, storage: Any, start: int, stop: int) -> Array:
        data = np.empty(stop - start, np.uint8)
        torch.from_numpy(data).copy_(storage[start:stop])
        return data

    def compile(self, kernel: ir.KernelIR) -> TritonProgram:
        return TritonProgram(self, kernel)

    def load(self, source: Source, hints: Sequence[bool]) -> Start:
        return interpreted.load(source)

    def run(self, launches: Sequence[Launch]) -> None:
        reporting = []
        for launch in launches:
            if launch.blocks:
                buffers = self._buffers(launch.source)
                launch.start(launch.blocks, (*launch.arguments, *(x.data_ptr() for x in buffers.values())))
                reporting += [(launch.source.sites, buffers)] * bool(buffers)
        for sites, buffers in reporting:
            words = {name: buffer.cpu().numpy() for name, buffer in buffers.items()}
            failure = reports.read_failure(sites, words["failure"]) if "failure" in words else None
            if "log" in words:
                reports.replay_prints(sites, words["log"], failure[0] if failure else math.inf)
            if failure:
                raise failure[1]

    def _buffers(self, source: Source) -> dict[str, Any]:
        kinds, buffers = {site.kind for site in source.sites}, {}
        if "check" in kinds:
            size = 1 + 2 * reports.detail_count(source.sites)
            buffers["failure"] = torch.full((size,), reports.NO_FAILURE, dtype=torch.int64, device=self.place)
        if "print" in kinds:
            buffers["log"] = torch.zeros(reports.LOG_WORDS, dtype=torch.int64, device=self.place)
        return buffers

    def synchronize(self) -> None:
        """The interpreter has finished by the time that `run` returns."""


class GpuDevice(TritonDevice):
    def __init__(self, index: int) -> None:
        # A tensor makes torch create the context that Triton's driver calls need.
        place, self._index = torch.empty(1, device=torch.device("cuda", index)).device, index
        self.target = compiled.GpuTarget(*internals.current_gpu(index))
        properties = torch.cuda.get_device_properties(index)
        limits = {"shared_bytes": self.target.shared_bytes, "processors": properties.multi_processor_count}
        version = 10 * properties.major + properties.minor
        vendor, architecture = self.target.vendor, self.target.architecture
        super().__init__(
            place, Adapter(vendor, architecture, version, properties.name, _FEATURES, False, limits)
        )

    def _current(self) -> contextlib.AbstractContextManager[Any]:
        """Triton loads and launches on whichever GPU is current."""
        is_current = torch.cuda.current_device() == self._index
        return contextlib.nullcontext() if is_current else torch.cuda.device(self._index)

    def load(self, source: Source, hints: Sequence[bool]) -> Start:
        kernel = compiled.build(source, hints, self.target)

        def start(blocks: int, arguments: Sequence[Any]) -> None:
            with self._current():
                kernel[blocks, 1, 1](*arguments)

        return start

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)


def open_device(allow_software: bool) -> TritonDevice:
    version = tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))
    if version < _OLDEST_TRITON:
        raise DeviceError(f"the triton back end needs Triton 3.6 or later, not {triton.__version__}")
    is_asked_for = internals.is_interpreter_asked_for()
    if torch.cuda.is_available() and not is_asked_for:
        try:
            return GpuDevice(torch.cuda.current_device())
        except (RuntimeError, AssertionError, OSError, subprocess.CalledProcessError) as error:
            raise DeviceError(
                f"Triton cannot start its driver, which needs a C compiler and Python's headers: {error}"
            ) from error
    if not (allow_software or is_asked_for):
        raise DeviceError(
            f"torch {torch.__version__} finds no CUDA or ROCm GPU; "
            "TRITON_INTERPRET=1 runs kernels in Triton's interpreter instead"
        )
    model = f"Triton {triton.__version__} interpreter"
    return TritonDevice(torch.device("cpu"), Adapter("any", "interpreter", 0, model, _FEATURES, True))
