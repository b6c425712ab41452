import ctypes
import re
import struct

import ml_dtypes
import numpy as np
import pytest
from backends.guarded import kernel_from
from backends.products import matmul, nibble_matmul
from backends.random_kernels import Program

import tegula.tile as ct
from tegula.backends.cpu import jit
from tegula.backends.cpu.target import Target, host
from tegula.errors import SettingError

# The instruction, and how often it stands in the innermost loop, which shows the register block.
FLOATS = {
    "nehalem": ("mulps.*xmm", 4 * 2 * 4),
    "haswell": ("vfmadd.*ymm", 6 * 2 * 4),
    "skylake-avx512": ("vfmadd.*zmm", 6 * 4 * 4),
    "cortex-a72": (r"fmla.*\.4s", 6 * 4),
    "neoverse-n1": (r"fmla.*\.4s", 6 * 4),
}
NIBBLES = {
    "nehalem": ("pmaddubsw.*xmm", 4 * 2 * 8),
    "haswell": ("vpmaddubsw.*ymm", 4 * 2 * 8),
    "alderlake": (r"\{vex\}\s+vpdpbusd.*ymm", 4 * 3 * 8),
    "skylake-avx512": ("vpmaddubsw.*zmm", 6 * 2 * 8),
    "cascadelake": ("vpdpbusd.*zmm", 6 * 2 * 8),
    "cortex-a72": (r"sm(ull|lal)2?\s.*\.8h", 4 * 2 * 8 * 2),
    "neoverse-n1": (r"sdot.*\[\d\]", 6 * 2 * 8),
    "neoverse-v2": ("smmla", 2 * 8 * 4),
}
# For int16 by nibbles, and for a table of bytes.
WORDS_AND_TABLES = {
    "nehalem": ("pmaddwd", "pshufb"),
    "haswell": ("vpmaddwd.*ymm", "vpshufb.*ymm"),
    "alderlake": ("vpdpwssd.*ymm", "vpshufb.*ymm"),
    "skylake-avx512": ("vpmaddwd.*zmm", "vpshufb.*zmm"),
    "cascadelake": ("vpdpwssd.*zmm", "vpshufb.*zmm"),
    "neoverse-n1": (r"smlal2?\s.*\.4s", "tbl"),
}
SPILL = r"mm\d+, -?\d*\(%rsp\)|st[rp]\s+q.*\[(sp|x29)"


def square(dtype):
    return np.zeros((192, 192), dtype)


def nibble_assembly(cpu, dtype, tile, table=None):
    operands = (square(dtype), square("f4"), np.zeros((24, 192, 4), np.uint8), square("f2"), table)
    return nibble_matmul.specialize(ct.partition(square("f4"), tile), *operands, 192, 32).assembly(cpu=cpu)


def multiplying(assembly, instruction):
    """From the first `instruction` to the last, in the busiest block that a later branch goes back to."""
    blocks = re.finditer(r"(?ms)^(\.?LBB\w+):.*?(?=^\.?LBB|\Z)", assembly)
    looping = (x[0] for x in blocks if re.search(rf"{re.escape(x[1])}\b", assembly[x.end(1) :]))
    busiest = max(looping, key=lambda block: len(re.findall(instruction, block)))
    found = list(re.finditer(instruction, busiest))
    return busiest[found[0].start() : found[-1].end()]


@pytest.mark.parametrize("cpu", FLOATS)
def test_a_float_product_keeps_its_block_in_registers(cpu):
    instruction, count = FLOATS[cpu]
    kernel = matmul.specialize(ct.partition(square("f4"), (24, 64)), square("f4"), square("f4"), 96)
    loop = multiplying(kernel.assembly(cpu=cpu), instruction)
    assert len(re.findall(instruction, loop)) == count
    assert not re.search(SPILL, loop)


@pytest.mark.parametrize(("cpu", "columns"), [("haswell", 12), ("skylake-avx512", 48), ("neoverse-n1", 12)])
def test_sums_of_an_odd_width_stay_in_vectors(cpu, columns):
    kernel = matmul.specialize(ct.partition(square("f4"), (24, columns)), square("f4"), square("f4"), 96)
    assert not re.search(
        rf"{SPILL}|insertps|mov\s+v\d+\.s", multiplying(kernel.assembly(cpu=cpu), FLOATS[cpu][0])
    )


@pytest.mark.parametrize("cpu", NIBBLES)
def test_an_integer_product_keeps_its_block_in_registers(cpu):
    instruction, count = NIBBLES[cpu]
    loop = multiplying(nibble_assembly(cpu, "i1", (24, 96)), instruction)
    assert len(re.findall(instruction, loop)) == count
    assert not re.search(SPILL, loop)


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_a_choice_in_place_is_no_masked_store(dtype):
    @ct.kernel
    def hide(x, count):
        row = ct.load(x, 0, 256, check_bounds=False)
        ct.store(x, 0, ct.where(ct.arange(256, dtype=ct.int32) < count, row, 7), check_bounds=False)

    hide.run((1,), (x := np.zeros(256, dtype), 100))
    assert x.tolist() == [0] * 100 + [7] * 156
    assert "maskmov" not in hide.specialize(x, 100).assembly(cpu="znver3")


@pytest.mark.parametrize("right", ["i1", "u1"])
@pytest.mark.parametrize("cpu", ["alderlake", "cascadelake", "neoverse-n1"])
def test_dot_instructions_take_whole_bytes_of_either_sign(cpu, right):
    kernel = matmul.specialize(ct.partition(square("i4"), (1, 16)), square("i1"), square(right), 4)
    assert re.search("vpdpbusd|sdot", kernel.assembly(cpu=cpu))


@pytest.mark.parametrize("cpu", WORDS_AND_TABLES)
def test_words_and_tables_use_vector_instructions(cpu):
    assembly = nibble_assembly(cpu, "i2", (1, 16), np.zeros(16, np.int8))
    assert all(re.search(instruction, assembly) for instruction in WORDS_AND_TABLES[cpu])


@pytest.mark.sampled(7)
@pytest.mark.parametrize("seed", range(3000, 3010))
@pytest.mark.parametrize("cpu", [*NIBBLES, "sapphirerapids", "znver4", "apple-m1"])
def test_random_kernels_compile_for_every_target(cpu, seed, tmp_path):
    program = Program(seed)
    kernel = kernel_from(program.source, tmp_path / "kernel.py")
    assert "blocks:" in kernel.specialize(*program.arguments()).assembly(cpu=cpu)


@pytest.mark.parametrize(
    ("cpu", "instruction", "count"),
    [
        ("sapphirerapids", "tdpbf16ps", 4),
        ("znver4", "vdpbf16ps", 6 * 4 * 4),
        ("neoverse-v1", "bfmmla", 6 * 4),
        ("sapphirerapids,-amx-tile", "vfmadd.*zmm", 6 * 4 * 4),
    ],
)
def test_bfloat16_is_multiplied_by_the_fastest_unit(cpu, instruction, count):
    halves = square(ml_dtypes.bfloat16)
    kernel = matmul.specialize(ct.partition(square("f4"), (96, 64)), halves, halves, 192)
    loop = multiplying(kernel.assembly(cpu=cpu), instruction)
    assert len(re.findall(instruction, loop)) == count
    assert not re.search(SPILL, loop)


def test_turning_a_feature_off_turns_off_those_that_need_it():
    target = Target.parse("cascadelake,-avx2")
    assert (target.vector_bits, target.has("avx512vnni"), target.has("avx")) == (128, False, True)


def test_an_unknown_cpu_is_refused_with_the_known_ones():
    with pytest.raises(SettingError, match=r"unknown CPU 'z80'.*haswell"):
        Target.parse("z80")


@pytest.mark.skipif(not host().has("amx-bf16"), reason="needs a CPU with AMX")
@pytest.mark.parametrize("shapes", [bytes(64), struct.pack("B15xH30xB15x", 1, 32, 8)], ids=["none", "ggml's"])
def test_the_shapes_that_another_library_gave_amx_s_registers_stay(shapes):
    text = "".join(
        f'define void @{name}(ptr %p) {{ call void asm sideeffect "{name} ($0)", "r"(ptr %p) ret void }}\n'
        for name in ("ldtilecfg", "sttilecfg")
    )
    library = jit.Library(jit.object_code(text, host()), ["ldtilecfg", "sttilecfg"], {})
    load, store = (
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address(f"{x}tilecfg")) for x in ("ld", "st")
    )
    ones, out, found = np.ones((32, 32), ml_dtypes.bfloat16), np.empty((32, 32), "f4"), bytearray(64)
    arguments = ct.partition(out, (32, 32)), ones, ones, 32
    assert "tdpbf16ps" in matmul.specialize(*arguments).assembly()
    load(shapes)
    matmul(*arguments)
    store((ctypes.c_char * 64).from_buffer(found))
    load(bytes(64))
    assert found == shapes and (out == 32).all()
