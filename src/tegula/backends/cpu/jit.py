"""LLVM IR to object code, and object code into this process."""

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from tegula.backends.cpu.target import Target
from tegula.compiler.errors import TileCompilerExecutionError

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))

# Holding the lock over a fork keeps the child from inheriting a half-done compile.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_library_numbers = itertools.count()


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=",".join(target.switches), opt=2, reloc="pic", codemodel="small", jit=True
    )


@functools.cache
def _optimizer(target: Target) -> Any:
    # Kernels arrive vectorized and blocked; LLVM's own attempts only cost compile time.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_interleaving = options.loop_unrolling = False
    return options


def _optimized(text: str, target: Target, context: Any) -> Any:
    machine = _machine(target)
    try:
        module = llvm.parse_assembly(text, context)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        with (
            llvm.create_pass_builder(machine, _optimizer(target)) as builder,
            builder.getModulePassManager() as passes,
        ):
            passes.run(module, builder)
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


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(suppress_errors=True)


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
                self._tracker = builder.link(_engine(), f"tegula{next(_library_numbers)}")
            except RuntimeError as error:
                raise TileCompilerExecutionError(f"the compiled code could not be loaded: {error}") from error

    def address(self, name: str) -> int:
        return int(self._tracker[name])

    def keep_forever(self) -> None:
        """For code that threads may still be running when the interpreter exits."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._tracker, _engine())))
