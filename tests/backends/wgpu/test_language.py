"""The tests of the language and of the CPU's arithmetic, on wgpu with its optional features on and off."""

import pytest
from backends import random_kernels
from backends.borrowed import borrowed, launch_on_instead
from backends.cpu import test_elementwise, test_lower, test_mma
from compiler import test_checks, test_control_flow, test_python_objects
from tile import (
    test_cutile_style,
    test_documentation,
    test_examples,
    test_operations,
    test_rounding,
    test_safe_launches,
)

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

torch = test_cutile_style.torch

# Adapters may flush subnormals in arithmetic. `test_arithmetic.py` says what holds instead.
_NEED_SUBNORMALS = {
    "test_subnormals_survive_in_kernels_and_after_them",
    "test_flushing_zeroes_subnormal_operands_and_results",
    "test_special_floats_keep_their_meaning",
    "test_directed_square_roots_are_neighbours_around_the_true_one",
}


@pytest.fixture(autouse=True)
def wgpu_in_place_of_the_cpu(monkeypatch):
    launch_on_instead(monkeypatch, "wgpu")


class TestRandomKernels:
    sample = (6, 36)

    @pytest.mark.parametrize("seed", range(400))
    def test_wgpu_and_the_interpreter_agree(self, seed, tmp_path):
        random_kernels.check(seed, tmp_path)


class TestExamples(borrowed(test_examples, test_documentation, only_with_backend=True)):
    sample = (10, 60)


class TestOperations(borrowed(test_operations)):
    sample = (6, 30)


class TestSafeLaunches(borrowed(test_safe_launches)):
    sample = (10, 40)


class TestPrograms(borrowed(test_checks, test_control_flow, test_python_objects, only_with_backend=True)):
    sample = (10, 50)


class TestWholeKernels(borrowed(test_cutile_style)):
    sample = (0, 4)


class TestElementwise(borrowed(test_elementwise, without=_NEED_SUBNORMALS)):
    sample = (8, 40)


class TestLowering(borrowed(test_lower, without=_NEED_SUBNORMALS)):
    sample = (4, 24)


class TestProducts(borrowed(test_mma)):
    sample = (4, 24)


class TestRounding(borrowed(test_rounding, without=_NEED_SUBNORMALS)):
    sample = (2, 12)

    @pytest.fixture(autouse=True)
    def no_subnormal_results(self, monkeypatch):
        draw = test_rounding.numbers
        monkeypatch.setattr(
            test_rounding,
            "numbers",
            lambda rng, dtype, low, high: draw(rng, dtype, max(low, -60), min(high, 60)),
        )
