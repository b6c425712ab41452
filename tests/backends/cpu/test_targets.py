import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from backends.guarded import kernel_from
from backends.products import matmul, nibble_matmul
from backends.random_kernels import Program

import tegula.tile as ct
from tegula.backends.cpu.target import Target
from tegula.errors import SettingError

TESTS = Path(__file__).parents[2]
# The instructions for floats, for int8 by nibbles, for int16 by nibbles, and for a table of bytes.
INSTRUCTIONS = {
    "nehalem": ("mulps", "pmaddubsw", "pmaddwd", "pshufb"),
    "haswell": (r"vfmadd\d+ps.*ymm", "vpmaddubsw.*ymm", "vpmaddwd.*ymm", "vpshufb.*ymm"),
    "alderlake": (r"vfmadd\d+ps.*ymm", "vpdpbusd.*ymm", "vpdpwssd.*ymm", "vpshufb.*ymm"),
    "skylake-avx512": (r"vfmadd\d+ps.*zmm", "vpmaddubsw.*zmm", "vpmaddwd.*zmm", "vpshufb.*zmm"),
    "cascadelake": (r"vfmadd\d+ps.*zmm", "vpdpbusd.*zmm", "vpdpwssd.*zmm", "vpshufb.*zmm"),
    "cortex-a72": (r"fmla.*\.4s", "smull|smlal", "smull|smlal", "tbl"),
    "neoverse-n1": (r"fmla.*\.4s", "sdot", "smull|smlal", "tbl"),
}
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")


def square(dtype):
    return np.zeros((64, 64), dtype)


def nibble_assembly(cpu, dtype, table=None):
    operands = (square(dtype), square("f4"), np.zeros((8, 64, 4), np.uint8), square("f2"), table)
    return nibble_matmul.specialize(ct.partition(square("f4"), (1, 16)), *operands, 64, 32).assembly(cpu=cpu)


@pytest.mark.parametrize("cpu", INSTRUCTIONS)
def test_float_products_use_vector_multiply_adds(cpu):
    kernel = matmul.specialize(ct.partition(square("f4"), (12, 64)), square("f4"), square("f4"), 32)
    assert len(re.findall(INSTRUCTIONS[cpu][0], kernel.assembly(cpu=cpu))) >= 8


@pytest.mark.parametrize("cpu", INSTRUCTIONS)
def test_integer_products_use_dot_instructions(cpu):
    _, for_bytes, for_words, for_tables = INSTRUCTIONS[cpu]
    assert re.search(for_bytes, nibble_assembly(cpu, "i1"))
    with_table = nibble_assembly(cpu, "i2", np.zeros(16, np.int8))
    assert re.search(for_words, with_table)
    assert re.search(for_tables, with_table)


@pytest.mark.sampled(7)
@pytest.mark.parametrize("seed", range(3000, 3010))
@pytest.mark.parametrize("cpu", INSTRUCTIONS)
def test_random_kernels_compile_for_every_target(cpu, seed, tmp_path):
    program = Program(seed)
    kernel = kernel_from(program.source, tmp_path / "kernel.py")
    assert "blocks:" in kernel.specialize(*program.arguments()).assembly(cpu=cpu)


def run_python(*arguments, emulator=(), **environment):
    command = [*emulator, sys.executable, *arguments]
    done = subprocess.run(command, cwd=TESTS, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@on_x86
@pytest.mark.parametrize(("cpu", "first"), [("nehalem", 1000), ("x86-64", 2000)])
def test_random_kernels_agree_on_older_cpus(cpu, first):
    run_python("-m", "backends.random_kernels", str(first), str(first + 4), TEGULA_CPU=cpu)


@on_x86
@pytest.mark.full
@pytest.mark.parametrize("cpu", ["nehalem", "x86-64"])
def test_products_and_functions_are_right_on_older_cpus(cpu):
    files = (f"backends/cpu/test_{name}.py" for name in ("mma", "elementwise"))
    run_python("-m", "pytest", "-q", *files, TEGULA_CPU=cpu)


@on_x86
def test_a_cpu_without_avx_is_detected_and_meets_no_illegal_instruction(need):
    emulator = (need.program("qemu-x86_64"), "-cpu", "Nehalem")
    run_python("-m", "backends.random_kernels", "5", "6", emulator=emulator, TEGULA_CPU="")


def test_turning_a_feature_off_turns_off_those_that_need_it():
    target = Target.parse("cascadelake,-avx2")
    assert (target.vector_bits, target.has("avx512vnni"), target.has("avx")) == (128, False, True)


def test_an_unknown_cpu_is_refused_with_the_known_ones():
    with pytest.raises(SettingError, match=r"unknown CPU 'z80'.*haswell"):
        Target.parse("z80")
