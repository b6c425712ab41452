"""A Python float keeps all its digits beside float64, and is a float32 beside anything narrower."""

import math

import numpy as np
import pytest
from tile.sources import function_from, kernel_from, run

import tegula
import tegula.tile as ct

FACTORS = [
    "gain",
    "-gain",
    "1 / gain",
    "gain * 0.3 + 0.1",
    "gain / n",
    "n * 0.1",
    "abs(gain) ** 0.5 if gain < 1 else gain",
    "0.1 if n > 2 else 0.2",
    "0.7 if n > 5 else 1 if n > 4 else gain",
    "min(gain, 0.3)",
    "math.sqrt(gain)",
    "float(gain)",
]


def scaled(factor, gain, dtype, device="cpu"):
    kernel = kernel_from(
        "out, x, gain, n", f"ct.store(out, 0, (ct.load(x, 0, 2) * ({factor})).astype(out.dtype))"
    )
    out, x = (tegula.to_device(np.ones(2, each), device) for each in (np.float64, dtype))
    for _ in range(2):
        run(kernel, out, x, gain, 3)
    return tegula.to_device(out, "cpu")[0]


@pytest.mark.parametrize("gain", [0.1, np.float64(1e300)])
@pytest.mark.parametrize("factor", FACTORS)
def test_beside_float64_a_float_is_exact(factor, gain, backend):
    expected = eval(factor, {"gain": gain, "n": 3, "math": math})
    assert scaled(factor, gain, np.float64) == pytest.approx(expected, rel=4e-16 * ("**" in factor), abs=0)


def test_a_float_is_exact_on_a_gpu(gpu):
    assert scaled("-gain", 0.1, np.float64, gpu) == -0.1


@pytest.mark.parametrize(
    "statement",
    [
        "ct.store(out, 0, gain)",
        "ct.store(out, 0, ct.full(1, gain, ct.float64))",
        "ct.store(out, 0, ct.float64(gain))",
        "ct.store(out, 0, ct.where(ct.load(out, 0, 1) == 0, gain, ct.load(out, 0, 1)))",
        "ct.store(out, 0, ct.gather(out, ct.arange(1, start=5, dtype=ct.int32), padding_value=gain))",
        "ct.atomic_add(out, (0,), gain)",
        "for i in range(out.shape[0]):\n  if i == 0:\n    ct.store(out, i, gain * 2 / 2)",
    ],
)
def test_every_way_into_float64_is_exact(statement, backend):
    run(kernel_from("out, gain", statement), out := np.zeros(1), 0.1)
    assert out[0] == 0.1


@pytest.mark.parametrize(
    ("factor", "dtype"),
    [("gain", np.float32), ("gain", np.float16), ("gain", np.int32), ("ct.float32(gain)", np.float64)],
)
def test_elsewhere_a_float_is_a_float32(factor, dtype, backend):
    assert scaled(factor, 0.1, dtype) == float(np.float32(0.1))


def test_a_kernel_without_float64_tiles_has_no_float64():
    kernel = kernel_from("x, gain", "ct.store(x, 0, ct.load(x, 0, 2) * (gain * 0.1 if gain > 0 else 1))")
    assert "float64" not in kernel.specialize(np.zeros(2, np.float32), 0.1).ir


@pytest.mark.parametrize("number", [0.1, np.float64(1e300)])
def test_globals_and_constants_are_exact(number, backend):
    body = (
        "ct.store(out, 0, ct.astile((1, 0), dtype=ct.float64) * A + ct.astile((0, 1), dtype=ct.float64) * b)"
    )
    run(ct.kernel(function_from("out, b: ct.Constant", body, A=number)), out := np.zeros(2), number)
    assert out.tolist() == [number, number]
