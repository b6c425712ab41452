"""LLVM IR to object code, and object code into this process."""

import ctypes
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from tegula.backends.cpu.target import Target
from tegula.compiler.errors import TileCompilerExecutionError

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))

# Holding the lock over a fork keeps the child from inheriting a half-done compile.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # Finalizers call LLVM too, under llvmlite's own lock alone. The last to be registered is taken first.
    for _each in (llvm.ffi.lib._lock._lock, _lock):
        os.register_at_fork(before=_each.acquire, after_in_parent=_each.release, after_in_child=_each.release)
_library_numbers = itertools.count()
_LIBRARIES_PER_ENGINE = 32


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # Windows has only the older linker, which wants ELF, and can put constants out of the code's 2 GiB reach.
    suffix, reloc, reach = ("-elf", "static", "large") if target.is_windows else ("", "pic", "small")
    return llvm.Target.from_triple(target.triple + suffix).create_target_machine(
        cpu=target.cpu, features=",".join(target.switches), opt=2, reloc=reloc, codemodel=reach, jit=True
    )


@functools.cache
def _optimizer(target: Target) -> Any:
    # Kernels arrive vectorized and blocked; LLVM's own attempts only cost compile time.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_interleaving = options.loop_unrolling = False
    return options


def _run_passes(module: Any, target: Target) -> None:
    with llvm.create_pass_builder(_machine(target), _optimizer(target)) as builder:
        passes = builder.getModulePassManager()
        try:
            passes.run(module, builder)
        finally:
            # llvmlite's `close` finds its base class's empty `_dispose` first, and would leak the passes.
            llvm.newpassmanagers.NewPassManager._dispose(passes)
            passes.detach()


def _optimized(text: str, target: Target, context: Any) -> Any:
    machine = _machine(target)
    try:
        module = llvm.parse_assembly(text, context)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        _run_passes(module, target)
        # The code generator ends the process if a faulty pass hands it invalid IR.
        module.verify()
    except RuntimeError as error:
        raise TileCompilerExecutionError(f"LLVM rejected the generated code: {error}") from error
    return module


def object_code(text: str, target: Target) -> bytes:
    # A context never frees its types and constants, so each compile gets its own.
    with _lock, llvm.create_context() as context, _optimized(text, target, context) as module:
        return bytes(_machine(target).emit_object(module))


def assembly(text: str, target: Target) -> str:
    with _lock, llvm.create_context() as context, _optimized(text, target, context) as module:
        return str(_machine(target).emit_assembly(module))


@functools.lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    """An engine keeps some 7 KB of every library that it ever held, so each serves only a few."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink maps a library in one piece, so its code can use short addresses.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32", suppress_errors=True)


class Library:
    """Loaded code. It is unloaded when the last reference to this object goes."""

    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with _lock:
            try:
                number = next(_library_numbers)
                engine = _engine(number // _LIBRARIES_PER_ENGINE)
                self._tracker = builder.link(engine, f"tegula{number}")
            except RuntimeError as error:
                raise TileCompilerExecutionError(f"the compiled code could not be loaded: {error}") from error
        # The finalizer holds the engine, which the cycle collector might otherwise close before its library.
        self._unload = weakref.finalize(self, lambda tracker, _: tracker.close(), self._tracker, engine)
        self._unload.atexit = False

    def address(self, name: str) -> int:
        return int(self._tracker[name])

    def keep_forever(self) -> None:
        """For code that threads may still be running when the interpreter exits."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, self._unload.peek())))
