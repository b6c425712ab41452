"""One kernel traced for one signature: its IR, what is known about it, and its code on demand."""

from __future__ import annotations

import ctypes
import os
import struct
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tegula import debug
from tegula.backends.cpu import jit, lower
from tegula.backends.cpu.target import Target, host
from tegula.compiler import effects
from tegula.compiler.ir import LOOPS, Kernel, Op
from tegula.compiler.passes.checks import CheckReport
from tegula.compiler.printer import format_kernel
from tegula.runtime import compilation, disk, native
from tegula.runtime.native import pool
from tegula.runtime.signature import Signature

_PrintCallback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_size_t))


@dataclass
class Timings:
    """Seconds. A stage that did not have to run took none."""

    front_end: float
    back_end: float = 0.0
    load: float = 0.0


class _Code:
    def __init__(self, loaded: compilation.Loaded, print_callback: Any) -> None:
        self._kept = (loaded.library, print_callback)
        self.entry_points = (loaded.library.address("blocks"), loaded.library.address("guard"))
        self.arena_bytes: int = loaded.header["arena_bytes"]


# Signatures that trace to the same IR share their code.
_code_by_text: weakref.WeakValueDictionary[str, _Code] = weakref.WeakValueDictionary()


class Specialization:
    """What `kernel.specialize` and `kernel.compile` give."""

    def __init__(
        self,
        kernel: Kernel,
        signature: Signature,
        call: str,
        names: dict[int, str],
        checks: CheckReport,
        seconds: float,
    ) -> None:
        self.name = kernel.name
        self.memory_key = signature
        self.checks = checks
        self.timings = Timings(seconds)
        self.kernel_ir = kernel
        self._call = call
        self._code: _Code | None = None
        memories = effects.written_memory(kernel)
        self.written_slots = frozenset(
            slot for slot, param in enumerate(kernel.entry.params) if param in memories
        )
        self.written = tuple(names[slot] for slot in sorted(self.written_slots))
        """The arguments that the kernel writes."""
        self._sites = kernel.sites()
        self._prints = any(op.kind == "print" for op in self._sites)

    def __repr__(self) -> str:
        return f"<specialization {self._call}>"

    @property
    def ir(self) -> str:
        return format_kernel(self.kernel_ir)

    @property
    def disk_key(self) -> str:
        return compilation.disk_key(self.ir, host())

    @property
    def is_cached(self) -> bool:
        """Whether a launch would need no back-end compile."""
        in_memory = self._code is not None or self.ir in _code_by_text
        return in_memory or disk.read(self.disk_key, touch=False) is not None

    def assembly(self, cpu: str | None = None) -> str:
        """For this machine, or for any CPU that `TEGULA_CPU` could name."""
        target = host() if cpu is None else Target.parse(cpu)
        return jit.assembly(lower.lower(self.kernel_ir, target).text, target)

    def dump(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the IR into `folder`, and gives the file's path."""
        stem = "".join(letter if letter.isalnum() else "_" for letter in self.name)
        path = Path(folder) / f"{stem}-{self.disk_key[:16]}.tileir"
        path.parent.mkdir(parents=True, exist_ok=True)
        disk.write_atomically(path, self.ir.encode() + b"\n")
        return path

    def load(self) -> _Code:
        if self._code is None:
            with compilation.lock:
                text = self.ir
                # Code that prints calls back to its own specialization.
                shared = None if self._prints else _code_by_text.get(text)
                self._code = _code_by_text[text] = self._code or shared or self._obtain(text)
        return self._code

    def _obtain(self, text: str) -> _Code:
        callback = _printer(self._sites)
        imports = {
            lower.POLL_SYMBOL: native.runtime().poll,
            lower.PRINT_SYMBOL: ctypes.cast(callback, ctypes.c_void_p).value or 0,
        }
        loaded = compilation.obtain(
            compilation.disk_key(text, host()), self._build, ("blocks", "guard"), imports
        )
        self.timings.back_end, self.timings.load = loaded.back_end_seconds or 0.0, loaded.load_seconds
        totals = compilation.totals
        totals.compiles += loaded.back_end_seconds is not None
        totals.disk_hits += loaded.back_end_seconds is None
        totals.back_end_seconds += self.timings.back_end
        totals.load_seconds += self.timings.load
        stages = ", ".join(
            f"{stage.replace('_', ' ')} {1000 * seconds:.1f} ms"
            for stage, seconds in vars(self.timings).items()
        )
        debug.show("timings", f"{self._call}: {stages}")
        debug.show("asm", f"{self.name} in assembly", self.assembly)
        return _Code(loaded, callback)

    def _build(self) -> disk.Entry:
        compilation.refuse_if_forbidden(f"{self._call} is not compiled")
        lowered = lower.lower(self.kernel_ir, host())
        debug.show("llvm", f"{self.name} in LLVM IR", lambda: lowered.text)
        header = {"call": self._call, "cpu": host().cpu, "arena_bytes": lowered.arena_bytes}
        return disk.Entry(header, jit.object_code(lowered.text, host()))

    def entry(self, written_mask: int, *, with_code: bool = True) -> bytes:
        """The record by which native code runs this specialization; see `native.pool`."""
        if not with_code:
            return struct.pack(f"{pool.ENTRY_WORDS}q", 0, 0, 0, 0, 0, written_mask)
        code, body = self.load(), self.kernel_ir.body
        # With no work to share, a kernel that prints stays on one thread, and its lines come in order.
        work = 0 if self._prints else min(max(1, effects.work_of(body)), 1 << 40)
        is_open_ended = any(op.kind in LOOPS for op in body.walk())
        return struct.pack(
            f"{pool.ENTRY_WORDS}q", *code.entry_points, code.arena_bytes, work, is_open_ended, written_mask
        )

    def failure(self, report: bytes) -> BaseException:
        site, *details = struct.unpack(f"{pool.FAILURE_WORDS}q", report)
        if site == pool.OUT_OF_MEMORY:
            return MemoryError(f"no memory for the tiles of {self.name}")
        check = self._sites[site]
        return check.attrs["site"].failure(details[: len(check.operands) - 1])  # type: ignore[no-any-return]


def _printer(sites: Sequence[Op]) -> Any:
    def show(site: int, addresses: Any) -> None:
        op = sites[site]
        raw = (
            ctypes.string_at(addresses[place], x.size * x.dtype.itemsize)
            for place, x in enumerate(op.operands)
        )
        op.attrs["site"](
            *(
                np.frombuffer(data, x.dtype.numpy).reshape(x.shape)
                for data, x in zip(raw, op.operands, strict=True)
            )
        )

    return _PrintCallback(show)
