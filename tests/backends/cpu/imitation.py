"""Runs code that was generated for a CPU that no emulator here has, such as one with AVX-512.

    python -m backends.cpu.imitation CPU MODULE [ARGUMENT...]

The back end chooses its vector widths, register blocks and intrinsics for that CPU. Each intrinsic is then
replaced by the plain arithmetic that the vendor's manual gives for it, and LLVM splits the vectors up.
"""

import os
import re
import runpy
import sys
import tempfile

from tegula.backends.cpu import jit, target
from tegula.backends.cpu.emit import I8, I16, I32, U8, Function, Module, Ty, concatenate


def _sum_neighbours(products, count):
    first, *rest = (products.pick(range(start, products.ty.lanes, count)) for start in range(count))
    return sum(rest, first)


def _dot(x_type, y_type):
    def dot(x, y, total=0):
        return _sum_neighbours(x.to(x_type).to(I32) * y.to(y_type).to(I32), 32 // x_type.bits) + total

    return dot


def _saturating_pairs(x, y):
    return _sum_neighbours(x.to(U8).to(I32) * y.to(I32), 2).at_most(32767).at_least(-32768).to(I16)


def _permute(table, places):
    lanes = (places.pick([lane]) & table.ty.lanes - 1 for lane in range(places.ty.lanes))
    return concatenate([table.code.emit(table.ty.of(1), f"extractelement {table}, {lane}") for lane in lanes])


def _shuffle_bytes(table, places):
    starts = places.code.const([lane & -16 for lane in range(places.ty.lanes)], I8)
    return (places < 0).select(0, _permute(table, (places & 15) + starts))


MEANINGS = {
    "vpdpbusd": lambda total, x, y: _dot(U8, I8)(x, y, total),
    "vpdpwssd": lambda total, x, y: _dot(I16, I16)(x, y, total),
    "pmaddw": _dot(I16, I16),
    "pmaddubs": _saturating_pairs,
    "pshuf": _shuffle_bytes,
    "permvar": _permute,
}


def _definition(declaration):
    result, name, parameters = declaration.groups()
    types = [
        Ty("i", int(bits), int(lanes)) for lanes, bits in re.findall(r"(\d+) x i(\d+)", result + parameters)
    ]
    code = Function(Module(), f"llvm.x86.avx512.{name}", types[0], types[1:], internal=True)
    code.give(MEANINGS[name.partition(".")[0]](*code.params))
    code.line("unreachable")
    return str(code)


def portable(text):
    text = re.sub(r"declare (<[^>]*>) @llvm\.x86\.avx512\.([\w.]+)\((.*)\)", _definition, text)
    text = re.sub(r'call <[^>]*> asm sideeffect "", "=\w,0"\((.*)\)', r"freeze \1", text)
    return text.replace("@llvm.x86.avx512.", "@imitated.")


def main(cpu, module, *arguments):
    real, imitated, compile_for = target.host(), target.Target.parse(cpu), jit.object_code
    target._detected = lambda: imitated
    target.host.cache_clear()
    jit.object_code = lambda text, _: compile_for(portable(text), real)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEGULA_CACHE_DIR"] = folder
        sys.argv[1:] = arguments
        runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
