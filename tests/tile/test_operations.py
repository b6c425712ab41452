"""The language's functions against NumPy, beyond their examples."""

import numpy as np
import pytest
from tile.sources import kernel_from, run

import tegula.tile as ct

pytestmark = pytest.mark.usefixtures("backend")

# `t` is a (2, 6, 10) float32 tile of whole numbers with many ties, and `x` is its array.
SAME = {
    "ct.sum(t, (0, -1), keepdims=True)": "t.sum((0, -1), keepdims=True)",
    "ct.sum(t > 0, 1)": "(t > 0).sum(1)",
    "ct.prod(t, 1)": "t.prod(1)",
    "ct.min(t, (1, 2))": "t.min((1, 2))",
    "ct.max(ct.sqrt(t * t - 1), 1, propagate_nan=True)": "np.sqrt(t * t - 1).max(1)",
    "ct.argmax(t, 1)": "t.argmax(1)",
    "ct.argmin(t, keepdims=True)": "t.argmin(keepdims=True)",
    "ct.cumsum(t, 1, reverse=True)": "t[:, ::-1].cumsum(1)[:, ::-1]",
    "ct.scan(t, 2, lambda a, b: b if b != 0 else a, 0)": (
        "np.take_along_axis(t, np.maximum.accumulate((t != 0) * np.arange(10), 2), 2)"
    ),
    "ct.reduce((t, -t), 2, lambda a, b, c, d: (max(a, c), b + d), (-9, 0))[1]": "-t.sum(2)",
    "ct.permute(t, (2, 0, 1)).reshape((-1, 4))": "t.transpose(2, 0, 1).reshape(-1, 4)",
    "t[..., None, :] - t[:, :, :, None]": "t[..., None, :] - t[:, :, :, None]",
    "ct.cat((t, -t, t), 1)": "np.concatenate((t, -t, t), 1)",
    "t.extract((1, ct.bid(0) + 1, 1), (1, 3, 5))": "t[1:, 3:, 5:]",
    "t.insert((0, 1, 0), ct.zeros((2, 3, 10), ct.float32))": "t * (np.arange(6) < 3)[:, None]",
    "t @ t.transpose(1, 2)": "t @ t.swapaxes(1, 2)",
    "t @ ct.arange(10, dtype=ct.float32)": "t @ np.arange(10)",
    "t.astype(ct.int8) @ ct.ones((10, 3), ct.int8)": "t @ np.ones((10, 3))",
    "ct.matmul(t.astype(ct.float8_e5m2), ct.ones(10, ct.float8_e5m2)).astype(ct.float32)": (
        "t.sum(2).astype(ct.float8_e5m2.numpy)"
    ),
    "t // 2 * 10 + t % -3": "t // 2 * 10 + t % -3",
    "ct.uint8(3) << t.astype(ct.int32) * 128 + 1": "(t == 0) * 6",
    "ct.gather(x, (0, 0, ct.arange(2, dtype=ct.int32)), mask=1)": "t[0, 0, :2]",
    "t.astype(ct.int32) ** 3": "t**3",
    "(t * 90).astype(ct.int32).astype(ct.int8, saturate=True)": "np.clip(t * 90, -128, 127)",
    "ct.pack_to_bytes(t)": "t.ravel().view(np.uint8)",
    "ct.unpack_from_bytes(ct.pack_to_bytes(t.astype(ct.float4_e2m1fn)), ct.float4_e2m1fn).astype(ct.int8)": (
        "t.ravel()"
    ),
    "ct.load(x, (1, 1, 0), (4, 2, 3), order=(2, 1, 0))": "np.pad(t[:, 2:4, 4:8].T, ((0, 0), (0, 0), (0, 1)))",
    "ct.load(x, (1, 1, 0), (1, 4, 1), padding_mode=ct.PaddingMode.NEG_INF)": (
        "np.append(t[1, 4:, 0], [-np.inf] * 2).reshape(1, 4, 1)"
    ),
    "x.tiled_view((1, 3, 4), traversal_steps=(1, 2, 3)).load((1, 1, 2))": "t[1:, 2:5, 6:]",
    "ct.gather(x, (1, ct.arange(3, dtype=ct.uint8)[:, None], ct.arange(2, dtype=ct.int64)))": "t[1, :3, :2]",
    "ct.gather(x, (0, 0, ct.arange(4, dtype=ct.int8)), mask=ct.arange(4, dtype=ct.int8) > 1)": (
        "t[0, 0, :4] * [0, 0, 1, 1]"
    ),
}


@pytest.mark.parametrize("expression", SAME)
def test_an_expression_gives_what_numpy_gives(expression, rng):
    t = rng.integers(-3, 4, (2, 6, 10)).astype(np.float32)
    with np.errstate(invalid="ignore"):
        expected = eval(SAME[expression], {"np": np, "ct": ct, "t": t})
    body = f"t = ct.load(x, (0, 0, 0), (2, 6, 10))\nresult = {expression}\n"
    body += "ct.static_assert(result.shape == out.tile_shape, result)\nout.store(result)"
    out = np.full(expected.shape, 99.0)
    kernel_from("out, x", body)(ct.partition(out, out.shape), t)
    np.testing.assert_array_equal(out, expected.astype(np.float64))


@pytest.mark.parametrize(("element", "scale"), [("float8_e4m3fn", "float8_e8m0fnu"), ("int8", "float32")])
def test_a_scaled_product_scales_each_group(element, scale, rng):
    x, y = (rng.integers(-4, 5, shape).astype(getattr(ct, element).numpy) for shape in ((3, 64), (64, 8)))
    xs, ys = (
        (2.0 ** rng.integers(-2, 3, shape)).astype(getattr(ct, scale).numpy) for shape in ((3, 2), (2, 8))
    )
    tiles = "ct.load(x, (0, 0), (3, 64)), ct.load(xs, (0, 0), (3, 2)), "
    tiles += "ct.load(y, (0, 0), (64, 8)), ct.load(ys, (0, 0), (2, 8))"
    out = np.ones((3, 8), np.float32)
    kernel = kernel_from("out, x, xs, y, ys", f"out.store(ct.mma_scaled({tiles}, out.load()))")
    kernel(ct.partition(out, out.shape), x, xs, y, ys)
    x, xs, y, ys = (part.astype(np.float64) for part in (x, xs, y, ys))
    np.testing.assert_array_equal(out, 1 + (x * xs.repeat(32, 1)) @ (y * ys.repeat(32, 0)))


ATOMICS = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@pytest.mark.parametrize("name", ATOMICS)
def test_atomics_from_many_blocks_agree_through_indices_views_and_offsets(name, rng):
    body = f"""
        update, places = ct.load(x, ct.bid(0), 4), ct.arange(4, dtype=ct.int32)
        ct.atomic_{name}(a, places, update)
        b.tiled_view(4).atomic_store_{name}(0, update)
        c.get_raw_memory().atomic_{name}_offset(places, update, mask=places < 3)
    """
    x, start = rng.integers(0, 1 << 20, (5, 4), dtype=np.int32), rng.integers(0, 1 << 20, 4, dtype=np.int32)
    results = np.tile(start, (3, 1))
    run(kernel_from("x, a, b, c", body), x.ravel(), *results[:, :3], grid=(5,))
    expected = ATOMICS[name].reduce([start, *x])
    assert results.tolist() == [[*expected[:3], start[3]]] * 3


@pytest.mark.parametrize(
    "body", ["ct.load(x, 0, 8, check_bounds=False)", "ct.assume_divisible_by(x.shape[0], 4)"]
)
def test_the_interpreter_finds_a_false_promise(body, monkeypatch):
    run(kernel := kernel_from("x", body), np.zeros(8))
    monkeypatch.setenv("TEGULA_BACKEND", "interpreter")
    with pytest.raises(ct.TileError, match=r"not wholly inside|7 is not divisible by 4"):
        run(kernel, np.zeros(7))


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["max", "min"])
def test_an_extreme_is_nan_only_where_every_element_is(name, axis, backend, rng):
    x = rng.choice(np.array([np.nan, np.nan, np.inf, -np.inf, 1, 2], np.float32), (37, 37))
    x[:3], x[:, :3] = np.nan, np.nan
    x[1, 36], x[36, 1], x[2, 5], x[5, 2] = np.inf, np.inf, -np.inf, -np.inf
    out = np.zeros(37, np.float32)
    run(kernel_from("out, x", f"ct.store(out, 0, ct.{name}(ct.load(x, (0, 0), (37, 37)), {axis}))"), out, x)
    np.testing.assert_array_equal(out, getattr(np, f"nan{name}")(x, axis))
