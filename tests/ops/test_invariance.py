"""Under the deterministic policy the fast products run, and a row has the same bits in any batch."""

import numpy as np
import pytest

from tegula import dispatch, ops, quant
from tegula.runtime import threads

COUNTS = (1, 3, 9, 40)


def assert_invariant(product, counts=COUNTS):
    """`product` takes a slice of the rows."""
    with threads.using(3):
        whole = product(slice(None))
    with threads.using(1):
        for count in counts:
            assert product(slice(5, 5 + count)).tobytes() == whole[5 : 5 + count].tobytes(), count


@pytest.mark.slow
@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("format", "depth", "group", "max_error", "kernel"),
    [
        ("q4_0", 576, None, 2e-2, "tile_int8"),
        ("q4_0", 2880, None, None, "tile_int16"),
        ("q4_k", 3072, None, 2e-2, "tile_int8"),
        ("q6_k", 18944, None, 1e-2, "tile_int8_fine"),
        ("nf4", 4096, None, None, "tile_int16"),
        ("affine4", 2040, 4, None, "tile_int16"),
        ("awq", 5120, -1, 2e-2, "tile_int8"),
        ("iq3_s", 2304, None, 2e-2, "tile_int8"),
        ("gptq4+order", 1024, None, None, "tile_int16"),
        ("fp8", 1024, None, 2e-2, "tile_dequantize"),
        ("bf16", 1000, None, None, "tile_packed"),
    ],
)
def test_linear(rng, format, depth, group, max_error, kernel):
    weight = quant.PackedSpec((64, depth), format, group_size=group).example(rng)
    x = rng.standard_normal((150, depth), np.float32)
    x[6], x[7, 3] = abs(x[6]), 500
    with dispatch.policy(deterministic=True, max_error=max_error):
        assert {dispatch.select(ops.linear, x[:count], weight).name for count in COUNTS} == {kernel}
        assert_invariant(lambda rows: ops.linear(x[rows], weight, activation="silu"))


@pytest.mark.slow
@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("format", "max_error", "kernel"),
    [("q4_k", 3e-2, "tile_int8"), ("mxfp4", None, "tile_packed"), ("bf16", None, "tile_packed")],
)
def test_a_mixture_of_experts(rng, format, max_error, kernel):
    stacks = [quant.PackedSpec(shape, format).example(rng) for shape in ((4, 512, 2304), (4, 2304, 256))]
    x, weights = rng.standard_normal((60, 2304), np.float32) / 20, rng.random((60, 2), np.float32)
    ids = rng.integers(0, 4, (60, 2))
    with dispatch.policy(deterministic=True, max_error=max_error):
        assert dispatch.select(ops.moe, x, *stacks, ids, weights).name == kernel
        assert_invariant(lambda rows: ops.moe(x[rows], *stacks, ids[rows], weights[rows]), (1, 2, 9))


@pytest.mark.parametrize("format", ["q4_0", "q6_k"])
def test_the_interpreter_gives_a_row_the_same_bits_alone(rng, monkeypatch, format):
    x, weight = rng.standard_normal((40, 512), np.float32), quant.PackedSpec((16, 512), format).example(rng)
    monkeypatch.setenv("TEGULA_BACKEND", "interpreter")
    with dispatch.policy(max_error=1.5e-2, deterministic=True):
        together, alone = (ops.linear(rows, weight, kernel="tile_int8") for rows in (x, x[-1:]))
    assert together[-1:].tobytes() == alone.tobytes()
