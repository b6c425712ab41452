import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tegula
from tegula import ops


@pytest.fixture
def caches():
    return np.full((2, 5, 4, 2, 8), 7, np.float16)


@pytest.mark.parametrize("kernel", ["tile", "reference"])
def test_tokens_land_in_their_slots_and_nothing_else_changes(rng, caches, kernel):
    rows, expected = rng.standard_normal((2, 4, 2, 8), np.float32), caches.copy()
    expected[:, 4, 3], expected[:, 0, 0], expected[:, 1, 2] = rows[:, 0], rows[:, 2], rows[:, 3]
    assert ops.write_pages(*caches, *rows, np.array([19, -1, 0, 6]), kernel=kernel) is None
    assert_array_equal(caches, expected)


def test_the_last_of_many_tokens_with_one_slot_stays(rng, caches):
    rows = rng.standard_normal((2, 500, 2, 8), np.float32)
    ops.write_pages(*caches, *rows, np.full(500, 9))
    assert_array_equal(caches[:, 2, 1], rows[:, -1].astype(np.float16))


def test_no_tokens_change_nothing(caches):
    ops.write_pages(*caches, *np.zeros((2, 0, 2, 8), np.float32), np.zeros(0, int))
    assert (caches == 7).all()


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ([0, 20], "`slots` must lie from -1 to 19, but holds 20"),
        ([0, -2], "`slots` must lie from -1 to 19, but holds -2"),
        ([0], r"`k` must have the shape \(1, 2, 8\), got \(2, 2, 8\)"),
        ([0.0, 1.0], "`slots` must be int32 or .*, got float64"),
    ],
)
def test_bad_slots_are_refused_before_any_write(caches, slots, message):
    with pytest.raises(tegula.TegulaError, match=f"write_pages: {message}"):
        ops.write_pages(*caches, *np.zeros((2, 2, 2, 8), np.float32), np.array(slots))
    assert (caches == 7).all()
