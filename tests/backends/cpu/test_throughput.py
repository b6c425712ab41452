"""The prompt kernels' inner loops, on llvm-mca's models of CPUs that are not here."""

import re
import subprocess
import sys
from unittest import mock

import ml_dtypes
import numpy as np
import platformdirs
import pytest

from tegula import dispatch, ops, quant
from tegula.backends.cpu.target import Target
from tegula.ops.linear import _linear

ITERATIONS = 40
# Of these instructions, a core can start so many in a cycle. llvm-mca's own peaks for Zen 4 are too low.
PEAKS = {"znver4": 1, "neoverse-v2": 4}


@pytest.fixture(scope="module")
def cycles(need):
    """Of one iteration. Debian 12's llvm-mca knows neither CPU, so `.ci/run` installs another."""
    program = need.program(str(platformdirs.user_cache_path("tegula-tests") / "llvm/bin/llvm-mca"))

    def count(loop, cpu):
        target = Target.parse(cpu)
        command = [program, f"-mtriple={target.triple}", f"-mcpu={target.cpu}", f"-iterations={ITERATIONS}"]
        report = subprocess.run(command, input=loop, capture_output=True, text=True, check=True).stdout
        return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / ITERATIONS

    return count


def prompt_kernel(kind, cpu):
    """The product that `linear` would launch on that CPU, traced but not compiled."""
    dtype, module = ml_dtypes.bfloat16 if kind == "bf16" else np.float32, sys.modules[_linear.__module__]
    x, weight = (
        np.ones((256, 1024), dtype),
        quant.PackedSpec((256, 1024), kind).example(np.random.default_rng(0)),
    )
    with dispatch.policy(max_error=1.5e-2):
        choice = dispatch.select(ops.linear, x, weight, platform=dispatch.Platform.of_cpu(cpu))
    config = choice.receipt.config | {"tile": tuple(choice.receipt.config["tile"])}
    with mock.patch.object(module, "_linear") as launch, mock.patch.object(module, "mending"):
        choice.kernel.function(x, weight, out=np.empty((256, 256), dtype), **config)
    return _linear.specialize(*launch.call_args.args)


def busiest_loop(assembly, instruction):
    """Of the innermost loops with the most of it, the shortest: the others are for edges."""
    assembly = re.sub(r" +(#|//) .*", "", assembly)
    labels = {found[1]: found.start() for found in re.finditer(r"^(\.LBB\w+):", assembly, re.MULTILINE)}
    jumps = [(labels[found[1]], found.end()) for found in re.finditer(r"[ \t](\.LBB\w+)\n", assembly)]
    loops = [(start, end) for start, end in jumps if start < end]
    inner = (assembly[a:b] for a, b in loops if not any(a <= c and d < b for c, d in loops))
    return max(inner, key=lambda loop: (loop.count(f"\t{instruction}\t"), -len(loop)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("cpu", "kind", "instruction", "share"),
    [
        ("znver4", "q4_0", "vpdpbusd", 0.7),
        ("znver4", "f32", "vfmadd231ps", 0.7),
        ("neoverse-v2", "f32", "fmla", 0.7),
        ("neoverse-v2", "bf16", "bfmmla", 0.7),
        # Scaling a group's sums takes three more instructions on the same pipes, which leaves 57% and 73%.
        ("neoverse-v2", "q4_0", "smmla", 0.4),
        ("neoverse-v2,-i8mm", "q4_0", "sdot", 0.6),
    ],
)
def test_a_prompt_loop_comes_near_its_peak(cycles, cpu, kind, instruction, share):
    loop = busiest_loop(prompt_kernel(kind, cpu).assembly(cpu=cpu), instruction)
    assert loop.count(f"\t{instruction}\t") / cycles(loop, cpu) >= share * PEAKS[Target.parse(cpu).cpu]
