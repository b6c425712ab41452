import ctypes
import gc
import re
import signal
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

import tegula
from tegula.backends.cpu import jit, llvmlite_compat
from tegula.backends.cpu.target import host
from tegula.compiler.errors import TileCompilerExecutionError

SEVEN = "define i64 @seven() { ret i64 7 }"


def seven():
    library = jit.Library(jit.object_code(SEVEN, host()), ["seven"], {})
    return ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("seven"))()


def test_the_lock_is_the_one_that_llvmlite_holds():
    seen = []
    callbacks = (lambda: seen.append(llvmlite_compat.call_lock._is_owned())), (lambda: None)
    llvm.ffi.register_lock_callback(*callbacks)
    try:
        llvm.get_host_cpu_name()
    finally:
        llvm.ffi.unregister_lock_callback(*callbacks)
    assert set(seen) == {True}


def test_passes_are_freed_once(monkeypatch):
    freed, free = [], llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger
    monkeypatch.setitem(
        llvm.ffi.lib._fntab, "LLVMPY_DisposeNewModulePassManger", lambda passes: freed.append(free(passes))
    )
    assert seven() == 7
    gc.collect()
    assert len(freed) == 1


def test_no_other_module_has_a_private_name_of_llvmlite():
    files = Path(tegula.__file__).parent.rglob("*.py")
    private = re.compile(r"\bllvm\.(ffi|newpassmanagers|[\w.]*\b_)")
    assert [path.name for path in files if private.search(path.read_text("utf-8"))] == ["llvmlite_compat.py"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_every_line_of_llvmlite_is_raised_only_after_it(number):
    def signal_at_each_line(frame, *_):
        if "llvmlite/binding" in Path(frame.f_code.co_filename).as_posix():
            signal.raise_signal(number)
            return signal_at_each_line
        return None

    code = jit.object_code(SEVEN, host())
    before, tracer = signal.signal(number, signal.default_int_handler), sys.gettrace()
    try:
        for step in (lambda: jit.object_code(SEVEN, host()), lambda: jit.Library(code, ["seven"], {})):
            with pytest.raises(KeyboardInterrupt) as caught:
                sys.settrace(signal_at_each_line)
                try:
                    step()
                finally:
                    sys.settrace(tracer)
            assert not any("binding" in entry.path.parts for entry in caught.traceback)
            assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    del caught
    gc.collect()
    assert seven() == 7


def test_a_module_that_is_rejected_goes_before_its_context():
    with pytest.raises(TileCompilerExecutionError, match="rejected"):
        jit.object_code("define i64 @f() {\n%a = add i64 %a, 1\nret i64 %a }", host())
    gc.collect()
    assert seven() == 7
