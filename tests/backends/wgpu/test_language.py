"""The tests of the language and of the CPU's arithmetic, on wgpu with its optional features on and off."""

import pytest
from backends.borrowed import borrowed, launch_on_instead
from tile import (
    test_cutile_style,
    test_rounding,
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


globals().update(
    borrowed(
        without=_NEED_SUBNORMALS,
        RandomKernels=(6, 36),
        Examples=(10, 60),
        Operations=(6, 30),
        SafeLaunches=(10, 40),
        Programs=(10, 50),
        WholeKernels=(0, 4),
        Elementwise=(8, 40),
        Lowering=(4, 24),
        Products=(4, 24),
        Rounding=(2, 12),
    )
)


@pytest.fixture(autouse=True)
def no_subnormal_results(monkeypatch):
    draw = test_rounding.numbers
    monkeypatch.setattr(
        test_rounding, "numbers", lambda rng, dtype, low, high: draw(rng, dtype, max(low, -60), min(high, 60))
    )
