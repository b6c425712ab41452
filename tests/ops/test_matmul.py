import numpy as np
import pytest

from tegula import ops

SHAPES = [
    ((7,), (7,)),
    ((7,), (2, 7, 5)),
    ((2, 30, 7), (7,)),
    ((3, 300), (300, 1100)),
    ((301, 270), (270, 33)),
    ((2, 1, 3, 20, 9), (4, 1, 9, 18)),
    ((2, 1, 2, 1, 2, 3, 4), (2, 1, 2, 1, 4, 5)),
    ((0, 3, 4), (4, 5)),
    ((3, 0), (0, 5)),
]


@pytest.mark.sampled(10)
@pytest.mark.parametrize(("left", "right"), SHAPES)
@pytest.mark.parametrize("order", ["CC", "CF", "FC"])
def test_any_ranks_and_transpositions_match_torch(need, rng, left, right, order):
    torch = need.module("torch")
    a, b = (
        np.asarray(rng.standard_normal(shape, np.float32), order=own)
        for shape, own in zip((left, right), order, strict=True)
    )
    expected = (torch.from_numpy(a).double() @ torch.from_numpy(b).double()).numpy()
    np.testing.assert_allclose(ops.matmul(a, b), expected, atol=1e-4, strict=False)
    np.testing.assert_allclose(ops.matmul(a, b, kernel="reference"), expected, atol=1e-5)
    assert ops.matmul(a, b).shape == expected.shape


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ((2, 3), (4, 5), "`b` must have 3 rows"),
        ((2, 3, 4), (5, 4, 3), "must broadcast"),
        ((), (3,), "at least 1 axes"),
    ],
)
def test_shapes_that_do_not_fit_are_named(left, right, message):
    with pytest.raises(ValueError, match=f"matmul: .*{message}"):
        ops.matmul(np.ones(left, np.float32), np.ones(right, np.float32))
