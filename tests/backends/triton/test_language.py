"""The tests of the language and of the CPU's arithmetic, on Triton."""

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

_CONTENDED = [
    "test_atomics_lose_no_update_between_threads",
    "test_accesses_stay_between_an_acquire_and_a_release",
]


@pytest.fixture(autouse=True)
def triton_in_place_of_the_cpu(monkeypatch):
    launch_on_instead(monkeypatch, "triton")


class TestRandomKernels:
    sample = (12, 30)

    @pytest.mark.parametrize("seed", range(400))
    def test_triton_and_the_interpreter_agree(self, seed, tmp_path):
        random_kernels.check(seed, tmp_path)


class TestExamples(borrowed(test_examples, test_documentation, only_with_backend=True)):
    sample = (30, 100)


class TestOperations(borrowed(test_operations)):
    sample = (10, 25)


class TestSafeLaunches(borrowed(test_safe_launches)):
    sample = (15, 30)


class TestPrograms(borrowed(test_checks, test_control_flow, test_python_objects, only_with_backend=True)):
    sample = (20, 40)


class TestWholeKernels(borrowed(test_cutile_style)):
    sample = (1, 3)


class TestElementwise(borrowed(test_elementwise)):
    sample = (10, 30)


class TestLowering(borrowed(test_lower, without=_CONTENDED)):
    sample = (6, 15)


def test_blocks_that_run_together_lose_no_update(need):
    if need.device("triton").adapter.is_software:
        pytest.skip("the interpreter runs one block at a time")
    for dtype in ("int32", "float32"):
        test_lower.test_atomics_lose_no_update_between_threads(dtype)
    test_lower.test_accesses_stay_between_an_acquire_and_a_release()


class TestProducts(borrowed(test_mma)):
    sample = (6, 15)


class TestRounding(borrowed(test_rounding)):
    sample = (3, 8)
