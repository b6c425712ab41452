"""The tests of the language and of the CPU's arithmetic, on Triton."""

import pytest
from backends.borrowed import borrowed, launch_on_instead
from backends.cpu import test_lower
from tile import (
    test_cutile_style,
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


globals().update(
    borrowed(
        without=_CONTENDED,
        RandomKernels=(12, 30),
        Examples=(30, 100),
        Operations=(10, 25),
        SafeLaunches=(15, 30),
        Programs=(20, 40),
        WholeKernels=(1, 3),
        Elementwise=(10, 30),
        Lowering=(6, 15),
        Products=(6, 15),
        Rounding=(3, 8),
    )
)


def test_blocks_that_run_together_lose_no_update(need):
    if need.device("triton").adapter.is_software:
        pytest.skip("the interpreter runs one block at a time")
    for dtype in ("int32", "float32"):
        test_lower.test_atomics_lose_no_update_between_threads(dtype)
    test_lower.test_accesses_stay_between_an_acquire_and_a_release()
